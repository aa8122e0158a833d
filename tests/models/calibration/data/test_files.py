import json
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch.utils.data import IterableDataset

import dtype_bridge as db
from dtype_bridge.models.calibration.data.files import records_of

CHAT = [{"role": "user", "content": "a"}]


def records(given, most=3):
    return [located.record for located in records_of(given, most)]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "\ufeffone\ntwo", [{"text": "one\ntwo"}]),
        ("a.md", "[1]", [{"text": "[1]"}]),
        ("a.txt", ' {"a": 1}\n{"a": 2}', [{"a": 1}, {"a": 2}]),
        ("a.JSONL", '\n{\n"a": 1\n} \n\n "b" 7\n[2][3]\n', [{"a": 1}, "b", 7, [2], [3]]),
        ("a.ndjson", "[1, 2]\n[3]", [[1, 2], [3]]),
        ("a.json", '[{"a": 1}, "b"]', [{"a": 1}, "b"]),
        ("a.json", '{"a": 1}', [{"a": 1}]),
        ("a.json", json.dumps(CHAT), [CHAT]),
        ("a.json", " ", []),
        ("a.CSV", 'a,b\r\n1,"x\ny"\r\n', [{"a": "1", "b": "x\ny"}]),
        ("a.png", "\0", [{"image": "a.png"}]),
        ("a.wav", "\0", [{"audio": "a.wav"}]),
    ],
)
def test_a_file_gives_its_records_with_its_folder(name, text, expected, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    for given in tmp_path / name, str(tmp_path / name), [tmp_path / name], tmp_path:
        assert records_of(given, 1) == [(record, tmp_path) for record in expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\xff", "a.txt is not UTF-8 text: 'utf-8' codec"),
        ("a.txt", b"a\0", "holds NUL bytes"),
        ("a.jsonl", b'{"a": 1}\n{"a"', "not valid JSONL: .*line 2"),
        ("a.jsonl", b"[" * 200_000, "not valid JSONL"),
        ("a.csv", b"text\n" + b"a" * 200_000, "not valid CSV"),
        ("a.pdf", b"", "holds no images, audio, text or JSONL"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(db.ArgumentError, match=message):
        records(tmp_path)


def test_a_file_may_have_2_gib_at_most():
    def file_of(size):
        stat = SimpleNamespace(st_size=size)
        return SimpleNamespace(stat=lambda: stat, read_text=lambda encoding: "read")

    from dtype_bridge.models.calibration.data.files import _text_of

    assert _text_of(file_of(2 * 1024**3)) == "read"
    with pytest.raises(db.ArgumentError, match="larger than 2 GiB"):
        _text_of(file_of(2 * 1024**3 + 1))


@pytest.mark.parametrize(
    ("names", "chosen", "left_out"),
    [
        ("b.txt a/c.md .d.txt .git/e.txt", [{"text": "a/c.md"}, {"text": "b.txt"}], None),
        ("a.txt b.pdf", [{"text": "a.txt"}], "b.pdf."),
        ("a.txt b.pdf c.png", [{"image": "c.png"}], "a.txt and 1 more files."),
        ("a.txt b.pdf c.csv d.md e.wav", [{"audio": "e.wav"}], "a.txt and 3 more files."),
        ("a.png b/metadata.csv", [], None),
    ],
)
def test_a_folder_gives_its_metadata_or_else_its_media_or_else_its_texts(
    names, chosen, left_out, tmp_path, recwarn
):
    folder = tmp_path / ".hidden"
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    assert records(folder) == chosen
    expected = [f"Calibration leaves out {folder}/{left_out}"] if left_out else []
    assert [str(warning.message) for warning in recwarn] == expected


@pytest.mark.parametrize("given", [torch.ones(2, 3), numpy.ones((2, 3)), {"text": "a"}, CHAT])
def test_an_array_a_dict_or_a_chat_is_one_record(given):
    ((record, folder),) = records_of(given, 3)
    assert record is given and folder == Path()


class Endless(IterableDataset):
    def __len__(self):
        return 9

    def __iter__(self):
        buffer = torch.zeros(())
        while True:
            yield buffer.add_(1)


def test_a_list_is_taken_whole_and_a_stream_is_copied_up_to_the_limit():
    tensors = list(torch.arange(5))
    for given in tensors, tuple(tensors):
        assert list(map(id, records(given))) == list(map(id, tensors))
    assert records(Endless()) == records(iter(Endless())) == [1, 2, 3]
    assert records({7}) == [7]


def test_a_data_set_is_not_read_ahead():
    rows = records_of(range(5, 10**12), 3)
    assert (len(rows), rows[20]) == (10**12 - 5, (25, Path()))


@pytest.mark.parametrize(
    ("given", "message"), [(5, "a folder or a list, not 5"), ("gone", "no file or folder gone")]
)
def test_what_holds_no_records_is_refused(given, message):
    with pytest.raises(db.ArgumentError, match=message):
        records(given)
