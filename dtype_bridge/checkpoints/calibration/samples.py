"""From a file or a list of texts, chats or tokens, to the windows that a model is calibrated on."""

import itertools
import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.companions import is_for_preprocessing
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.calibration.batches import copied
from dtype_bridge.plumbing.json_files import PathLike, as_path

_SAMPLES, _LENGTH = 128, 512
_FEW_TOKENS = 2048  # With fewer, a range is likely to miss values that the model makes in use.
_CHARACTERS_A_TOKEN = 16  # No tokenizer needs more on average, so no more text is tokenized.
_MAX_FILE_BYTES = 2 << 30
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names.
_Item = TypeVar("_Item")
Window = dict[str, Tensor]  # A model's keyword arguments.


class CalibrationData(NamedTuple):
    given: PathLike | Iterable[Any]
    samples: int | None  # The most windows.
    length: int | None  # The most tokens in each.


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    """Returns up to `count` of the items, from all over the sequence."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _records_in(path: Path) -> list[Any]:
    """Returns the one text of a text file, or the records of a JSONL or JSON file."""
    if not path.is_file():
        raise CheckpointError(f"{path} is no file. Calibration takes a file of text or of JSONL.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise CheckpointError(f"{path} is larger than 2 GiB. A few megabytes of it are enough.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}.") from error
    if "\0" in text:
        raise CheckpointError(f"{path} is not UTF-8 text: it holds NUL bytes.")
    has_json_suffix = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not has_json_suffix and not text.lstrip().startswith('{"'):
        return [text]
    records: list[Any] = []
    decoder, position, text = json.JSONDecoder(), 0, text.strip()
    try:
        while position < len(text):
            record, position = decoder.raw_decode(text, position)
            records.append(record)
            while text[position : position + 1].isspace():
                position += 1
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSONL: {error}.") from error
    is_one_array = len(records) == 1 and isinstance(records[0], list) and not _is_chat(records[0])
    return records[0] if is_one_array else records


def _is_chat(record: object) -> bool:
    if not isinstance(record, list) or not record:
        return False
    return all(isinstance(turn, Mapping) and turn.keys() & {"role", "from"} for turn in record)


def _content_of(record: Any) -> Any:
    """Returns a record's text, chat or tokens, under the names that data sets give them."""
    if not isinstance(record, Mapping):
        return record
    if "input_ids" in record:
        tokens = torch.atleast_2d(torch.as_tensor(record["input_ids"]))
        is_real = torch.as_tensor(record.get("attention_mask", True)).bool().expand(tokens.shape)
        return tuple(row[real] for row, real in zip(tokens, is_real, strict=True))
    for key in "messages", "conversations", "conversation", "text":
        if record.get(key) is not None:
            return record[key]
    if "prompt" in record:
        return record["prompt"] + record.get("completion", type(record["prompt"])())
    raise CheckpointError(
        f"A record has {', '.join(map(str, record))}, but no messages, text, prompt or input_ids."
    )


class _Windows:
    """Cuts each record into windows of a model's tokens."""

    def __init__(self, folder: Path, length: int, count: int) -> None:
        self.folder, self.length, self.count = folder, length, count
        self._tokenizer: Any = None

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            # From a config alone, transformers makes a tokenizer that knows no word.
            files = [file.name for file in self.folder.iterdir() if is_for_preprocessing(file)]
            if not set(files) - {"generation_config.json"}:
                raise CheckpointError(
                    f"{self.folder} has no tokenizer. Add it, or calibrate on tokens."
                )
            try:
                self._tokenizer = require("transformers", None).AutoTokenizer.from_pretrained(
                    self.folder
                )
            except (OSError, ValueError) as error:
                raise CheckpointError(
                    f"{self.folder} has no tokenizer that loads: {error}"
                ) from error
        return self._tokenizer

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _of_text(self, text: str) -> list[list[int]]:
        """Each window has the tokens that the tokenizer puts around a prompt."""
        size = _CHARACTERS_A_TOKEN * self.length
        if len(text) > size * self.count:
            starts = _spread(range(0, len(text), size), self.count)
            text = "\n".join(text[start : start + size] for start in starts)
        tokens = self._tokens(text)
        if tokens.count(self.tokenizer.unk_token_id) > len(tokens) / 2:
            raise CheckpointError(f"The tokenizer of {self.folder} knows few of the text's words.")
        framed = self.tokenizer("a", return_special_tokens_mask=True)
        is_special = framed["special_tokens_mask"]
        first = is_special.index(0) if 0 in is_special else len(is_special)
        before = framed.input_ids[:first]
        after = list(itertools.compress(framed.input_ids[first:], is_special[first:]))
        room = max(self.length - len(before) - len(after), 1)
        return [
            before + tokens[start : start + room] + after for start in range(0, len(tokens), room)
        ]

    def _of_chat(self, turns: list[Mapping[str, Any]]) -> list[list[int]]:
        if self.tokenizer.chat_template is None:
            raise CheckpointError(f"The data has chats, and {self.folder} has no chat template.")
        messages = [
            turn
            if "role" in turn
            else {"role": _ROLES.get(turn["from"], turn["from"]), "content": turn.get("value")}
            for turn in turns
        ]
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception as error:  # A template raises whatever it likes.
            raise CheckpointError(
                f"The chat template refuses {messages!r:.120}: {error}"
            ) from error
        beginning = text[: _CHARACTERS_A_TOKEN * self.length]
        tokens = self._tokens(beginning)
        return [tokens[: self.length]]

    def of(self, content: Any) -> list[list[int]]:
        """A long text gives several windows. A chat or a row of tokens gives its beginning."""
        if isinstance(content, str):
            return self._of_text(content) if content.strip() else []
        if _is_chat(content):
            return self._of_chat(content)
        if isinstance(content, tuple) and all(isinstance(row, Tensor) for row in content):
            return [window for row in content for window in self.of(row)]
        try:
            tokens = torch.atleast_2d(torch.as_tensor(content))
        except (TypeError, ValueError, RuntimeError):
            tokens = None
        if tokens is None or tokens.dim() > 2 or (tokens.numel() and tokens.is_floating_point()):
            raise CheckpointError(f"A sample is a text, a chat or tokens, not {content!r:.80}.")
        return [row for row in tokens[:, : self.length].tolist() if row]


def windows_of(data: CalibrationData, folder: Path, model: Any) -> list[Window]:
    """Returns the batches for a transformers model whose tokenizer is in `folder`."""
    if getattr(model, "main_input_name", None) != "input_ids":
        raise CheckpointError("This model takes no text. Use models.convert(model, batches=...).")
    for name, value in ("samples", data.samples), ("length", data.length):
        if value is not None and (type(value) is not int or value < 1):
            raise CheckpointError(f"{name} is a whole number from 1 up, not {value!r}.")
    count, length = data.samples or _SAMPLES, data.length or _LENGTH
    if positions := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        length = min(length, positions - 2)  # RoBERTa's first two positions are not for tokens.

    cutter = _Windows(folder, length, count)
    if isinstance(data.given, str | os.PathLike):
        records = _records_in(as_path(data.given))
    elif isinstance(data.given, Tensor | Mapping):
        records = [data.given]
    elif isinstance(data.given, Iterable):
        records = [copied(record) for record in data.given]
    else:
        raise CheckpointError(
            f"calibration is a file or a list of samples, not {data.given!r:.80}."
        )
    rows = [row for record in _spread(records, count) for row in cutter.of(_content_of(record))]
    rows = _spread(rows, count)

    tokens, vocabulary = sum(map(len, rows)), model.get_input_embeddings().num_embeddings
    if not tokens:
        raise CheckpointError("The calibration data holds no text.")
    if not all(0 <= token < vocabulary for row in rows for token in row):
        raise CheckpointError(f"The calibration data has tokens outside the model's {vocabulary}.")
    if tokens < _FEW_TOKENS:
        warnings.warn(
            f"Calibration has only {tokens} tokens, so static scales may clip and GPTQ gains "
            f"little. Give it {_FEW_TOKENS} at the least, and better ten times as many.",
            stacklevel=4,
        )
    keywords = (
        ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    )
    return [dict.fromkeys(keywords, torch.tensor([row], device="cpu")) for row in rows]
