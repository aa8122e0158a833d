import copy
from types import SimpleNamespace

import pytest
from processors import PARTS_TEMPLATE, tokenizer

import dtype_bridge as db
from dtype_bridge.models.calibration.data.chats import Template
from dtype_bridge.models.calibration.data.media import Media
from dtype_bridge.models.calibration.data.records import DataRecord, Turn

IMAGE = Media("image", "a.png")


def rendered(render, *parts, options=None, **others):
    """`render` is a Jinja template, or a function of the one message and the options."""
    if isinstance(render, str):
        owner = tokenizer(render)
    else:

        def apply_chat_template(messages, tokenize, **options):
            assert tokenize is False
            return render(*messages, **options)

        owner = SimpleNamespace(apply_chat_template=apply_chat_template)
    record = DataRecord(turns=[Turn("user", list(parts), others)], template_options=options or {})
    return Template(owner).rendered(record)


def test_texts_are_joined_for_a_template_that_takes_a_string():
    chat = rendered("{{ messages[0].content }}", "a ", "b")
    assert chat == ([{"role": "user", "content": "a \nb"}], "a \nb", [])


def test_a_template_that_takes_parts_gets_them_and_media_always_come_so():
    assert rendered(PARTS_TEMPLATE, "a", "b").text == "<s> user a b </s>"
    (message,), text, left_out = rendered(lambda message: str(message["content"]), IMAGE, "a")
    assert message["content"] == [{"type": "image", "image": IMAGE}, {"type": "text", "text": "a"}]
    assert "a.png" in text and not left_out


def test_a_template_that_prints_the_list_of_parts_is_not_given_one():
    def render(message):
        return message["content"][:3] if isinstance(message["content"], str) else str(message)

    assert rendered(render, "abcdef")[1:] == ("abc", ["text of the user"])


@pytest.mark.parametrize(
    ("show", "expected"),
    [(lambda arguments: arguments["color"], "red"), (lambda text: text + "!", '{"color": "red"}!')],
)
def test_a_calls_arguments_are_given_as_a_dict_or_else_as_they_were(show, expected):
    calls = [
        "odd",
        {"function": "f"},
        {"function": {}},
        {"function": {"arguments": '{"color": "red"}'}},
    ]
    before = copy.deepcopy(calls)
    chat = rendered(
        lambda turn: show(turn["tool_calls"][3]["function"]["arguments"]), tool_calls=calls
    )
    assert chat[1:] == (expected, []) and calls == before


def test_a_template_that_takes_either_gets_the_dict_and_is_not_tried_further():
    seen = []
    calls = [{"function": {"arguments": "[1]"}}]
    chat = rendered(lambda turn: seen.append(turn) or str(turn.get("tool_calls")), tool_calls=calls)
    assert chat.text == "[{'function': {'arguments': [1]}}]" and len(seen) == 2


def test_whatever_changes_nothing_in_the_text_is_named_as_left_out():
    def render(message, needed, shown="", ignored=""):
        return f"a {needed}{shown}{message.get('name')}"

    options = {"needed": 1, "ignored": 2, "shown": 3}
    chat = rendered(render, " a\n", "z", options=options, weight=4, name=5, id=6)
    assert chat[1:] == ("a 135", ["text of the user", "ignored", "weight", "id"])


def test_the_form_that_loses_least_is_chosen():
    def render(message):
        return "nothing" if isinstance(message["content"], str) else message["content"][0]["text"]

    assert rendered(render, "a", name="n")[1:] == ("a", ["name"])


def test_a_chat_that_no_form_fits_is_refused_with_the_first_error():
    errors = iter(map(KeyError, ["first", "second", "third", "fourth"]))

    def render(message):
        raise next(errors)

    with pytest.raises(db.ArgumentError, match="template refuses .*: 'first'") as raised:
        rendered(render, "a")
    assert raised.value.__cause__.args == ("first",)
