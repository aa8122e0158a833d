"""What a record holds, under the names that data sets give their fields.

A record is one item of the calibration data, usually a dict of fields. A chat is a list of turns,
and a turn's parts are its texts and its media, which are images and recordings. To take a field is
to remove it from those that are left to read.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy
import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.data.media import Media, kind_of_file

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names.
_CHATS = "messages", "conversations", "conversation"
_PROMPTS = "prompt", "instruction", "question", "problem", "query"
_CONTEXTS = "input", "context"
_RESPONSES = "completion", "response", "output", "answer", "solution", "chosen"
_TEXTS = "text", "content", "sentence", "transcription", "transcript", "caption"
_FOR_THE_TEMPLATE = "tools", "documents"
_MEDIA_FIELDS = "image", "images", "audio", "audios", "file_name"
_PART_KINDS: dict[str, Literal["image", "audio"]] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
}
_MARKERS = re.compile(r"<(?:image|audio)>\n?")  # Where LLaVA's records want their media.
Part = str | Media


class Turn(NamedTuple):
    role: str
    parts: list[Part]
    others: dict[str, Any]  # Such as its tool calls.


@dataclass
class DataRecord:
    """A text, a chat or rows of tokens. A text may come with media, and a chat has its own."""

    text: str = ""
    media: list[Media] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    is_instruction: bool = False  # Its turns were fields, and make a text if there is no template.
    template_options: dict[str, Any] = field(default_factory=dict)
    token_rows: list[list[int]] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # The fields that mean nothing to us.

    @property
    def all_media(self) -> list[Media]:
        parts = [part for turn in self.turns for part in turn.parts]
        return self.media + [part for part in parts if isinstance(part, Media)]

    @property
    def is_blank(self) -> bool:
        has_turns = any(turn.parts or turn.others for turn in self.turns)
        return not (self.text.strip() or self.media or has_turns or self.token_rows)


def is_chat(given: object) -> bool:
    """Returns whether this is a nonempty list of turns, each with a "role" or a "from"."""
    if not isinstance(given, list) or not given:
        return False
    return all(isinstance(turn, Mapping) and turn.keys() & {"role", "from"} for turn in given)


def _is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list | dict) and not value)


def from_json(value: object) -> Any:
    """Parses a string of JSON, in which data sets hold tools. Anything else stays as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _token_rows(given: object, mask: object = True) -> list[list[int]]:
    """Returns the rows of tokens without their padding, and without the empty ones.

    `mask` is an attention mask, or True if there is no padding. Raises unless `given` is one row of
    integers, or several.
    """
    try:
        tokens = torch.atleast_2d(torch.as_tensor(given))
        is_real = torch.as_tensor(mask).bool().expand(tokens.shape)
    except (TypeError, ValueError, RuntimeError):
        tokens = None
    # An empty list becomes a floating tensor, so only one that has values is refused for that.
    if tokens is None or tokens.dim() > 2 or (tokens.numel() and tokens.is_floating_point()):
        raise ArgumentError(
            f"A sample is a text, a chat, tokens, an image or a recording, not {given!r:.80}. "
            "Inputs that are ready go to models.convert as batches=."
        )
    rows = [row[real].tolist() for row, real in zip(tokens, is_real, strict=True)]
    return [row for row in rows if row]


def _content_of(part: Mapping[str, Any], part_type: str) -> object:
    """Returns the image or recording in a part of a turn, or None if it only marks a place.

    For {"type": "image", "image": "cat.png"} that is "cat.png", and for {"type": "image"} it is
    None. Content in base64 is returned as a data URL.
    """
    keys = part_type, "path", "url", "base64"
    key = next((key for key in keys if part.get(key) is not None), None)
    if key is None:
        return None
    given = part[key]
    if isinstance(given, Mapping) and "data" in given:  # As in OpenAI's input_audio.
        return f"data:,{given['data']}"
    return f"data:,{given}" if key == "base64" else given


class _FieldReader:
    """Takes the fields of one record, so that what is left at the end can be named."""

    def __init__(self, fields: Mapping[str, Any], folder: Path) -> None:
        self._fields = {key: value for key, value in fields.items() if not _is_empty(value)}
        self._folder = folder
        self._record = DataRecord()

    def _take(self, *keys: str) -> Any:
        """Removes and returns the first of these fields that the record has, or None."""
        for key in keys:
            if key in self._fields:
                return self._fields.pop(key)
        return None

    def _take_media(self) -> None:
        """Moves the images and recordings to the record. Raises for a file of an unknown type."""
        for key in _MEDIA_FIELDS:
            value = self._take(key)
            if value is None:
                continue
            singular = key.rstrip("s")  # "images" holds the same kind of media as "image".
            # The kind is "image" or "audio". For "file_name", the file's suffix tells which.
            kind = kind_of_file(Path(value)) if key == "file_name" else _PART_KINDS[singular]
            if kind is None:
                raise ArgumentError(f"{value} is named as no image or recording that is read.")
            items = value if isinstance(value, list) else [value]
            self._record.media += [Media(kind, item, self._folder) for item in items]

    def _pop_media(self, kind: str) -> Media:
        """Removes and returns the record's next image or recording, for a place in its chat.

        Raises if the record has none of this kind left.
        """
        for index, media in enumerate(self._record.media):
            if media.kind == kind:
                return self._record.media.pop(index)
        raise ArgumentError(f"A chat has a place for one more {kind} than its record holds.")

    def _text_parts(self, text: str) -> Iterator[Part]:
        """Splits a text at its <image> and <audio> markers, and yields the media in their places.

        "Look: <image> What is it?" yields "Look: ", the record's next image, and " What is it?".
        Each image or recording is used once, and is removed from the record's `media`. A marker for
        which none is left stays in the text.
        """
        text_start = 0  # Where the text that is not yet yielded begins.
        for marker in _MARKERS.finditer(text):
            kind = marker.group().strip("<>\n")  # "image" or "audio".
            has_media_left = any(media.kind == kind for media in self._record.media)
            if has_media_left:
                yield text[text_start : marker.start()]
                yield self._pop_media(kind)
                text_start = marker.end()
        yield text[text_start:]

    def _media_part(self, part: Mapping[str, Any], part_type: str) -> Media:
        """Returns the image or recording in a part of a turn.

        A part that only marks a place, as {"type": "image"} does, gets the record's next one.
        """
        kind = _PART_KINDS[part_type]
        content = _content_of(part, part_type)
        if content is None:
            return self._pop_media(kind)
        return Media(kind, content, self._folder)

    def _parts(self, part: Any) -> Iterator[Part]:
        """Yields the texts and media in one item of a turn's content.

        An item is a string, or a dict such as {"type": "text", "text": "Hi"}. One of an unknown
        type yields nothing, and is noted in the record's `unused`.
        """
        if not isinstance(part, Mapping):
            text = part if isinstance(part, str) else json.dumps(part)
            yield from self._text_parts(text)
            return
        part_type = part.get("type") or "text"
        if part_type in _PART_KINDS:
            yield self._media_part(part, part_type)
        elif isinstance(part.get("text"), str):
            yield from self._text_parts(part["text"])
        elif "type" in part:
            self._record.unused.append(f"parts of the type {part_type}")
        else:  # A tool's result.
            yield json.dumps(part, ensure_ascii=False)

    def _turn(self, given: Mapping[str, Any]) -> Turn:
        """Returns a message as a Turn. It has role and content, or ShareGPT's from and value."""
        others = {key: value for key, value in given.items() if not _is_empty(value)}
        role = others.pop("role", None) or others.pop("from", "user")
        content_key = "content" if "content" in others else "value"
        content = others.pop(content_key, [])
        items = content if isinstance(content, list) else [content]
        parts: list[Part] = []
        for item in items:
            parts += self._parts(item)
        nonempty_parts = [part for part in parts if isinstance(part, Media) or part]
        return Turn(_ROLES.get(role, role), nonempty_parts, others)

    def _prompt_messages(self, prompt: Any) -> list[Mapping[str, Any]]:
        """Returns a prompt as turns. A plain prompt becomes one user turn, with any context field.

        The record is then marked `is_instruction`, so that a model with no chat template can take
        it as plain text.
        """
        if is_chat(prompt):
            return list(prompt)
        context = self._take(*_CONTEXTS)
        content = prompt if context is None else f"{prompt}\n\n{context}"
        self._record.is_instruction = True
        return [{"role": "user", "content": content}]

    def _response_messages(self) -> list[Mapping[str, Any]]:
        """Takes the record's response, if it has one, and returns it as turns."""
        response = self._take(*_RESPONSES)
        if response is None:
            return []
        if is_chat(response):
            return list(response)
        return [{"role": "assistant", "content": response}]

    def _messages(self) -> list[Mapping[str, Any]]:
        """Returns the record's chat, or makes one of its prompt and response.

        It is empty if the record has neither chat nor prompt. Raises if a field that is named as a
        chat holds none.
        """
        chat = from_json(self._take(*_CHATS))
        if chat is not None:
            if not is_chat(chat):
                raise ArgumentError(f"A chat is a list of turns with roles, not {chat!r:.80}.")
            return list(chat)
        prompt = self._take(*_PROMPTS, *_CONTEXTS)  # A context alone serves as the prompt.
        if prompt is None:
            return []
        return self._prompt_messages(prompt) + self._response_messages()

    def _take_template_options(self) -> dict[str, Any]:
        """Removes and returns the chat template's keywords, with any tools and documents."""
        options = dict(from_json(self._take("chat_template_kwargs")) or {})
        for key in _FOR_THE_TEMPLATE:
            value = from_json(self._take(key))
            if value:
                options[key] = value
        return options

    def _take_chat(self) -> None:
        """Moves the chat and its template options to the record, if the fields hold a chat.

        Images and recordings for which the chat has no marker go to the user's first turn.
        """
        record = self._record
        messages = self._messages()
        if not messages:
            return
        system = self._take("system", "system_prompt")
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        record.turns = [self._turn(message) for message in messages]
        turns_of_user = (turn for turn in record.turns if turn.role == "user")
        first_of_user = next(turns_of_user, record.turns[0])
        first_of_user.parts[:0] = record.media  # They go before its text.
        record.media = []
        record.template_options = self._take_template_options()

    def _take_text(self) -> None:
        """Sets the record's text. It stays empty if the fields make a chat instead.

        A prompt and its completion are one text, as they are in training. Otherwise the text is a
        field such as "text" or "caption", or else a "prompt" that has no response.
        """
        prompt = self._fields.get("prompt")
        completion = self._fields.get("completion")
        if isinstance(prompt, str) and isinstance(completion, str):
            self._record.text = self._take("prompt") + self._take("completion")
            return
        has_chat = any(key in self._fields for key in _CHATS)
        if has_chat:
            return
        text = self._take(*_TEXTS)
        has_response = any(key in self._fields for key in _RESPONSES)
        is_lone_prompt = isinstance(prompt, str) and not has_response
        if text is None and is_lone_prompt:
            text = self._take("prompt")
        if isinstance(text, list):
            text = "\n".join(map(str, text))
        self._record.text = str(text or "")

    def record(self) -> DataRecord:
        """Returns the record: its tokens, or else its media with a text or a chat.

        The fields that are left over are named in its `unused`.
        """
        record = self._record
        if "input_ids" in self._fields:
            mask = self._fields.pop("attention_mask", True)  # True: no token is padding.
            record.token_rows = _token_rows(self._take("input_ids"), mask)
            self._take("labels")  # They are the tokens again.
        else:
            self._take_media()
            self._take_text()
            if not record.text:
                self._take_chat()
        record.unused += [str(key) or "one with no name" for key in self._fields]
        return record


def _names_a_media_file(text: str) -> bool:
    """Returns whether a string is the path of an image or a recording, and not a text.

    With no space in it, it counts as a path even if there is no such file.
    """
    if "\n" in text or not kind_of_file(Path(text)):
        return False
    return os.path.isfile(text) or " " not in text


def _field_for(given: object) -> str | None:
    """Returns the field name under which to read a bare item, such as "text" for a sentence.

    It is None for anything else, such as a dict that has its own fields, or a list of tokens.
    """
    if isinstance(given, str):
        return "file_name" if _names_a_media_file(given) else "text"
    if is_chat(given):
        return "messages"
    if hasattr(given, "getexif"):  # An image of Pillow's.
        return "image"
    if isinstance(given, Mapping) and "sampling_rate" in given:
        return "audio"
    if isinstance(given, Tensor | numpy.ndarray) and given.ndim == 1:  # A waveform, or tokens.
        return "audio" if torch.as_tensor(given).is_floating_point() else "input_ids"
    return None


def record_of(given: Any, folder: Path) -> DataRecord:
    """Returns what one item of the data holds. Its relative paths start at `folder`."""
    if given is None:
        return DataRecord()
    key = _field_for(given)
    if key is not None:
        return _FieldReader({key: given}, folder).record()
    if isinstance(given, Mapping):
        return _FieldReader(given, folder).record()
    return DataRecord(token_rows=_token_rows(given))  # This raises unless it is tokens.
