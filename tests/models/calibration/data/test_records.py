import json
from pathlib import Path

import numpy
import pytest
import torch
from processors import picture

import dtype_bridge as db
from dtype_bridge.models.calibration.data.media import Media
from dtype_bridge.models.calibration.data.records import (
    DataRecord,
    Turn,
    from_json,
    is_chat,
    record_of,
)

FOLDER = Path("data")


def read(given):
    return record_of(given, FOLDER)


def image(given):
    return Media("image", given, FOLDER)


def audio(given):
    return Media("audio", given, FOLDER)


def said(content, role="user"):
    return {"role": role, "content": content}


def turn(*parts, role="user", **others):
    return Turn(role, list(parts), others)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, DataRecord()),
        ("red", DataRecord("red")),
        ("see a.png", DataRecord("see a.png")),
        ("see\na.png", DataRecord("see\na.png")),
        ("a.png", DataRecord(media=[image("a.png")])),
        (
            {"text": " ", "content": "a", "caption": "b", 3: 0},
            DataRecord("a", unused=["caption", "3"]),
        ),
        ({"sentence": ["a", 7], "tags": [], "meta": {}, "id": None}, DataRecord("a\n7")),
        ({"text": 7}, DataRecord("7")),
        ({"prompt": "a", "completion": "b"}, DataRecord("ab")),
        ({"prompt": "a"}, DataRecord("a")),
        ({"prompt": "a", "text": "b"}, DataRecord("b", unused=["prompt"])),
        ({"completion": "b"}, DataRecord(unused=["completion"])),
        ({"system": "a"}, DataRecord(unused=["system"])),
        ({"file_name": "a.wav", "transcript": "b"}, DataRecord("b", [audio("a.wav")])),
        (
            {"audios": ["c"], "images": ["a", "b"]},
            DataRecord(media=[image("a"), image("b"), audio("c")]),
        ),
        ({"sampling_rate": 8}, DataRecord(media=[audio({"sampling_rate": 8})])),
        ([3, 4], DataRecord(token_rows=[[3, 4]])),
        ([], DataRecord()),
        (torch.tensor([[3, 4], [5, 6]]), DataRecord(token_rows=[[3, 4], [5, 6]])),
        (numpy.array([3, 4]), DataRecord(token_rows=[[3, 4]])),
        (
            {
                "input_ids": [[3, 4], [5, 6]],
                "attention_mask": [[0, 0], [0, 1]],
                "labels": 1,
                "text": "a",
            },
            DataRecord(token_rows=[[6]], unused=["text"]),
        ),
    ],
)
def test_texts_media_and_tokens_are_found_under_their_usual_names(given, expected):
    assert read(given) == expected


def test_a_picture_a_waveform_and_a_file_with_a_space_are_media(tmp_path):
    (tmp_path / "a b.png").touch()
    for given, kind in (
        (picture(0), "image"),
        (torch.ones(5), "audio"),
        (f"{tmp_path}/a b.png", "image"),
    ):
        (media,) = read(given).media
        assert media.kind == kind and media.given is given


def test_a_column_with_no_name_is_not_taken_for_another_field():
    """pandas writes its index so."""
    assert read({"": "0", "text": "red"}) == DataRecord("red", unused=["one with no name"])


ANSWER = turn("b", role="assistant")


@pytest.mark.parametrize(
    ("given", "turns", "is_instruction"),
    [
        ({"question": "a"}, [turn("a")], True),
        ({"input": "a", "output": "b"}, [turn("a"), ANSWER], True),
        ({"prompt": "a", "context": "c", "chosen": "b"}, [turn("a\n\nc"), ANSWER], True),
        ({"query": 3, "answer": 0}, [turn("3"), turn("0", role="assistant")], True),
        ({"problem": "a", "system_prompt": "s"}, [turn("s", role="system"), turn("a")], True),
        ({"prompt": [said("a")], "completion": "b"}, [turn("a"), ANSWER], False),
        ({"prompt": "a", "completion": [said("b", "assistant")]}, [turn("a"), ANSWER], True),
        (
            [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}],
            [turn("a"), ANSWER],
            False,
        ),
        ({"conversation": json.dumps([said("a")])}, [turn("a")], False),
        ([{"role": None, "content": "a", "name": "n", "id": ""}], [turn("a", name="n")], False),
        ([said(None)], [turn()], False),
        (
            [said(["a", "", {"text": "b"}, {"type": "input_text", "text": "c"}])],
            [turn(*"abc")],
            False,
        ),
        ([said({"é": 1}, "tool")], [turn('{"é": 1}', role="tool")], False),
    ],
)
def test_a_chat_is_found_or_made_of_a_prompt_and_its_response(given, turns, is_instruction):
    assert read(given) == DataRecord(turns=turns, is_instruction=is_instruction)


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "image", "image": "a", "path": "b"}, image("a")),
        ({"type": "image", "image": None, "path": "b"}, image("b")),
        ({"type": "audio", "url": "c"}, audio("c")),
        ({"type": "image", "base64": "QQ=="}, image("data:,QQ==")),
        ({"type": "image_url", "image_url": {"url": "d"}}, image({"url": "d"})),
        ({"type": "input_audio", "input_audio": {"data": "QQ=="}}, audio("data:,QQ==")),
    ],
)
def test_a_part_of_a_turn_may_hold_its_media(part, expected):
    record = read([said([part])])
    assert record.turns == [turn(expected)] and record.all_media == [expected]


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        ("a", [image(1), image(2), audio(3), "a"]),
        ("a<audio>\nb<image>c", [image(2), "a", audio(3), "b", image(1), "c"]),
        ("<image><image><image>a<audio>", [image(1), image(2), "<image>a", audio(3)]),
        (
            ["a", {"type": "audio"}, {"type": "image", "base64": None}],
            [image(2), "a", audio(3), image(1)],
        ),
    ],
)
def test_a_records_media_fill_their_places_and_the_rest_begin_the_users_turn(content, parts):
    record = read(
        {"messages": [said("s", "system"), said(content), said("z")], "images": [1, 2], "audio": 3}
    )
    assert record == DataRecord(turns=[turn("s", role="system"), turn(*parts), turn("z")])


def test_with_no_user_the_media_go_to_the_first_turn():
    record = read({"messages": [said("a", "tool"), said("b", "assistant")], "image": 1})
    assert record.turns == [turn(image(1), "a", role="tool"), ANSWER]


def test_options_go_to_the_template_and_the_rest_is_named():
    options = {"tools": "[1]", "documents": "[]", "chat_template_kwargs": '{"think": true}'}
    record = read({"messages": [said(["a", {"type": "video"}])], "text": "b", **options})
    assert record.template_options == {"think": True, "tools": [1]}
    assert (record.text, record.unused) == ("", ["parts of the type video", "text"])


@pytest.mark.parametrize(
    ("record", "is_blank"),
    [
        (DataRecord(" \n", turns=[turn()], unused=["id"]), True),
        (DataRecord("a"), False),
        (DataRecord(media=[image(1)]), False),
        (DataRecord(turns=[turn(), turn("a")]), False),
        (DataRecord(turns=[turn(tool_calls=[1])]), False),
        (DataRecord(token_rows=[[0]]), False),
    ],
)
def test_a_record_is_blank_if_nothing_would_reach_the_model(record, is_blank):
    assert record.is_blank is is_blank


def test_only_a_list_of_turns_with_roles_is_a_chat():
    assert is_chat([said("a"), {"from": "gpt"}])
    assert not any(map(is_chat, [[], (said("a"),), [said("a"), {"content": "b"}], ["role"]]))


def test_only_a_string_of_valid_json_is_parsed():
    deep = "[" * 200_000
    assert [from_json(given) for given in ("[1]", "[1", b"[1]", deep)] == [[1], "[1", b"[1]", deep]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *[
            (given, "(?s)A sample is a text.* as batches=")
            for given in ([0.5], [[[1]]], [[1], [1, 2]], ["a"], object(), torch.ones(2, 3))
        ],
        ({"input_ids": [1, 2], "attention_mask": [1, 1, 1]}, "A sample is"),
        ({"file_name": "a.mp4"}, "a.mp4 is named as no image"),
        ({"messages": ["a"]}, r"turns with roles, not \['a'\]"),
        ({"messages": [said([{"type": "image"}])], "audio": 1}, "one more image than"),
    ],
)
def test_a_bad_record_is_refused(given, message):
    with pytest.raises(db.ArgumentError, match=message):
        read(given)
