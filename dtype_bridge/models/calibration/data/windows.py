"""Cuts text and tokens into the windows that a language model is calibrated on."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from dtype_bridge.dtypes.errors import ArgumentError

_CHARACTERS_A_TOKEN = 16  # No tokenizer needs more on average, so no more text is tokenized.
_Item = TypeVar("_Item")
Window = tuple[int, ...]


def spread(items: Sequence[_Item], count: int) -> list[_Item]:
    """Returns up to `count` evenly spaced items: [0, 3, 6] for 3 of range(10)."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def cut_tokens(tokens: Sequence[int], length: int) -> list[Window]:
    return [tuple(tokens[start : start + length]) for start in range(0, len(tokens), length)]


class WindowCutter:
    """Tokenizes texts, and cuts them into windows of at most `length` tokens.

    `count` is how many windows are wanted. It only limits how much of a long text is tokenized.
    """

    def __init__(self, tokenizer: Any, length: int, count: int) -> None:
        self._tokenizer = tokenizer
        self._length = length
        self._count = count
        # Any short text shows which special tokens the tokenizer puts before and after a prompt.
        # For BERT, "a" gives [CLS] a [SEP] with the mask [1, 0, 1]: prefix [CLS], and suffix [SEP].
        framed = tokenizer("a", return_special_tokens_mask=True)
        is_special = framed["special_tokens_mask"]
        text_start = is_special.index(0) if 0 in is_special else len(is_special)
        self._special_prefix = tuple(framed["input_ids"][:text_start])
        self._special_suffix = tuple(
            itertools.compress(framed["input_ids"][text_start:], is_special[text_start:])
        )

    def _tokens(self, text: str) -> list[int]:
        """Returns the text's tokens, with no special tokens added.

        Of a text far longer than `count` windows, only `count` evenly spaced stretches are used.
        """
        stretch_characters = _CHARACTERS_A_TOKEN * self._length  # Enough to fill one window.
        if len(text) > stretch_characters * self._count:
            starts = spread(range(0, len(text), stretch_characters), self._count)
            text = "\n".join(text[start : start + stretch_characters] for start in starts)
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _with_special_tokens(self, tokens: Sequence[int]) -> list[Window]:
        """Cuts the tokens into windows, each between the tokenizer's special tokens."""
        room = max(self._length - len(self._special_prefix) - len(self._special_suffix), 1)
        return [
            self._special_prefix + window + self._special_suffix
            for window in cut_tokens(tokens, room)
        ]

    def of_text(self, text: str) -> list[Window]:
        """Returns a text's windows. Raises if most of its tokens are the unknown token."""
        tokens = self._tokens(text)
        if tokens.count(self._tokenizer.unk_token_id) > len(tokens) / 2:
            raise ArgumentError(f"The tokenizer knows few of the words of {text!r:.60}.")
        return self._with_special_tokens(tokens)

    def of_chat(self, text: str) -> list[Window]:
        """Returns the windows of a chat that its template has rendered as `text`.

        The template has put special tokens at the start, so only the later windows get them added.
        """
        tokens = self._tokens(text)
        first_window = cut_tokens(tokens[: self._length], self._length)  # A list of one, or none.
        return first_window + self._with_special_tokens(tokens[self._length :])
