import itertools

import pytest
from processors import WORDS, tokenizer

import dtype_bridge as db
from dtype_bridge.models.calibration.data.windows import WindowCutter, cut_tokens, spread


@pytest.mark.parametrize(
    ("count", "expected"),
    [(0, ""), (1, "a"), (3, "ace"), (5, "abcef"), (7, "abcdefg"), (9, "abcdefg")],
)
def test_items_are_taken_at_even_steps(count, expected):
    assert "".join(spread("abcdefg", count)) == expected


def test_the_last_window_has_what_is_left():
    assert cut_tokens([*range(7)], 3) == [(0, 1, 2), (3, 4, 5), (6,)] and cut_tokens([], 3) == []


class Letters:
    """Each character is a token, and a prompt is put between `before` and `after`."""

    unk_token_id = "?"

    def __init__(self, before="", after=""):
        self.before, self.after = before, after

    def __call__(
        self, text, add_special_tokens=True, return_special_tokens_mask=False, verbose=True
    ):
        assert return_special_tokens_mask or not verbose
        framed = self.before + text + self.after if add_special_tokens else text
        result = {"input_ids": list(framed)}
        if return_special_tokens_mask:
            result["special_tokens_mask"] = [int(letter in "<[]>") for letter in framed]
        return result


def joined(windows):
    return " ".join(map("".join, windows))


@pytest.mark.parametrize(
    ("before", "after", "length", "expected"),
    [
        ("", "", 3, "abc def g"),
        ("<", "", 5, "<abcd <efg"),
        ("<[", "]>>", 9, "<[abcd]>> <[efg]>>"),
        ("<[", ">", 2, " ".join(f"<[{letter}>" for letter in "abcdefg")),
    ],
)
def test_each_window_of_a_text_has_the_special_tokens_of_a_prompt(before, after, length, expected):
    assert joined(WindowCutter(Letters(before, after), length, 9).of_text("abcdefg")) == expected


def test_a_tokenizer_that_has_only_special_tokens_for_the_trial_puts_them_first():
    def special_only(text, **options):
        return {"input_ids": [5, 6], "special_tokens_mask": [1, 1]}

    special_only.unk_token_id = None
    assert WindowCutter(special_only, 3, 9).of_text("any") == [(5, 6, 5), (5, 6, 6)]


def test_the_first_window_of_a_chat_gets_no_more_special_tokens():
    cutter = WindowCutter(Letters("<", ">"), 5, 9)
    assert joined(cutter.of_chat("[abcdefghi")) == "[abcd <efg> <hi>"
    assert (joined(cutter.of_chat("[ab")), cutter.of_chat("")) == ("[ab", [])


@pytest.mark.parametrize(
    ("letters", "extra", "kept"),
    [("abc", "", ["abc"]), ("abc", "d", [*"abc"]), ("abcdefg", "", [*"ace"])],
)
def test_of_a_long_text_16_characters_for_each_wanted_token_are_read(letters, extra, kept):
    def stretched(letters):
        return "".join(letter * 16 * 5 for letter in letters)

    windows = WindowCutter(Letters(), length=5, count=3).of_text(stretched(letters) + extra)
    assert "".join(itertools.chain(*windows)) == "\n".join(map(stretched, kept))


def test_a_text_is_refused_if_more_than_half_its_tokens_are_unknown():
    cutter = WindowCutter(Letters(), 9, 9)
    assert joined(cutter.of_text("a??b?c")) == "a??b?c"
    with pytest.raises(db.ArgumentError, match="knows few of the words of 'a"):
        cutter.of_text("a???b?c")


def test_a_real_tokenizer_begins_each_window_with_its_token():
    windows = WindowCutter(tokenizer(), 3, 9).of_text("red green blue")
    assert [[WORDS[n] for n in each] for each in windows] == [
        ["<s>", "red", "green"],
        ["<s>", "blue"],
    ]
