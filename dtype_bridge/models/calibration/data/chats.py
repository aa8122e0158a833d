"""Puts a chat through a model's template, and finds out what the template leaves out."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.data.records import DataRecord, Part, Turn, from_json

Message = dict[str, Any]


def _with_parsed_arguments(turn_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a turn's fields, with each tool call's JSON string of arguments parsed."""
    parsed = copy.deepcopy(dict(turn_fields))
    for call in parsed.get("tool_calls", ()):
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and "arguments" in function:
            function["arguments"] = from_json(function["arguments"])
    return parsed


def texts_of(turn: Turn) -> list[str]:
    return [part for part in turn.parts if isinstance(part, str)]


def _typed(part: Part) -> dict[str, Part]:
    """Returns a part of a turn as the dict that templates take, with its type."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": part.kind, part.kind: part}


def _without(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}


def _message(turn: Turn, in_parts: bool, parses_arguments: bool) -> Message:
    """Returns a turn as a template takes it, such as {"role": "user", "content": "Hi"}.

    With `in_parts`, the content is a list such as [{"type": "text", "text": "Hi"}], in which an
    image or a recording is still an unread Media. With `parses_arguments`, the arguments of tool
    calls are dicts instead of JSON strings.
    """
    content: str | list[dict[str, Any]] = "\n".join(texts_of(turn))
    if in_parts:
        content = [_typed(part) for part in turn.parts]
    others = _with_parsed_arguments(turn.others) if parses_arguments else turn.others
    return {"role": turn.role, "content": content, **others}


def _turns_missing_from(text: str, turns: list[Turn]) -> list[str]:
    """Returns a phrase such as "text of the system" for each turn that is not whole in `text`."""
    missing = []
    for turn in turns:
        if any(part.strip() not in text for part in texts_of(turn)):
            missing.append(f"text of the {turn.role}")
    return missing


class RenderedChat(NamedTuple):
    messages: list[Message]  # In the form that the template takes.
    text: str
    left_out: list[str]  # What the template passed over.


class Template:
    """The chat template of `owner`, which is a tokenizer or a processor.

    Some templates take a turn's content as one string, and some as a list of parts.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def _text(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        return str(self._owner.apply_chat_template(messages, tokenize=False, **options))

    def _renders_same_text(
        self, text: str, messages: list[Message], options: Mapping[str, Any]
    ) -> bool:
        """Returns whether the template renders these messages and options as exactly `text`."""
        try:
            return self._text(messages, options) == text
        except Exception:  # Such as for a missing field that the template needs.
            return False

    def _left_out(self, record: DataRecord, messages: list[Message], text: str) -> list[str]:
        """Returns what the text lacks: turns, options such as tools, and fields of the turns.

        `messages` are the record's turns as the template was given them, and `text` is what it made
        of them. A result is, for example, ["text of the system", "tools"].
        """
        options = record.template_options
        left_out = _turns_missing_from(text, record.turns)
        # The template ignores an option or a field if removing it leaves the text the same.
        for key in options:
            if self._renders_same_text(text, messages, _without(options, key)):
                left_out.append(key)
        # A turn's `others` are its fields besides role and content, such as "tool_calls".
        turn_fields = dict.fromkeys(key for turn in record.turns for key in turn.others)
        for key in turn_fields:
            without_field = [_without(message, key) for message in messages]
            if self._renders_same_text(text, without_field, options):
                left_out.append(key)
        return left_out

    def rendered(self, record: DataRecord) -> RenderedChat:
        """Tries the chat in each form, and returns the one of which the template keeps the most.

        A turn's content is one string or a list of parts, and a tool call's arguments are parsed or
        left as they are. Raises if the template refuses every form.
        """
        results: list[RenderedChat] = []
        errors = []
        part_forms = [True] if record.all_media else [False, True]  # Media need parts.
        for in_parts, parses_arguments in itertools.product(part_forms, [True, False]):
            messages = [_message(turn, in_parts, parses_arguments) for turn in record.turns]
            try:
                text = self._text(messages, record.template_options)
            except Exception as error:  # A template raises whatever it likes.
                errors.append(error)
                continue
            # A template that expects a string prints a list of parts as Python would.
            printed_the_list = in_parts and "'type': 'text'" in text
            if printed_the_list and results:  # Such a form is kept only if no other has worked.
                continue
            left_out = self._left_out(record, messages, text)
            results.append(RenderedChat(messages, text, left_out))
            if not left_out:
                break
        if not results:
            raise ArgumentError(
                f"The chat template refuses {messages!r:.120}: {errors[0]}"
            ) from errors[0]
        return min(results, key=lambda result: len(result.left_out))
