from pathlib import Path

import pytest

from dtype_bridge import ArgumentError
from dtype_bridge.plumbing.json_files import as_path, read_json, write_whole


def test_a_path_may_begin_at_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    assert as_path("~/b") == as_path(Path("~/b")) == Path("/home/a/b")


@pytest.mark.parametrize("path", ["", None, 3])
def test_what_is_no_path(path):
    with pytest.raises(ArgumentError, match="A path is needed"):
        as_path(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it_and_a_key_may_be_repeated(tmp_path, encoding):
    (tmp_path / "a").write_text('{"\xe9": [1], "\xe9": [1], "nan": NaN}', encoding=encoding)
    assert read_json(tmp_path / "a")["\xe9"] == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1, "a": 2}', "'a' is given twice"),
        ('{"a": 2, "a": 1}', "'a' is given twice"),
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not a list"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(ArgumentError, match=f"bad .*{message}"):
        read_json(tmp_path / "bad")


def test_a_missing_or_huge_file_is_not_read(tmp_path):
    with pytest.raises(ArgumentError, match="no file"):
        read_json(tmp_path / "a")
    with open(tmp_path / "a", "w") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(ArgumentError, match="larger than 256 MiB"):
        read_json(tmp_path / "a")


def test_a_write_follows_a_link_and_keeps_the_mode(tmp_path):
    write_whole(tmp_path / "file", "old")
    (tmp_path / "file").chmod(0o600)
    (tmp_path / "link").symlink_to("file")
    write_whole(tmp_path / "link", "new")
    assert (tmp_path / "file").read_text() == "new"
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_a_write_that_fails_names_its_path_and_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError) as caught:
        write_whole(tmp_path / "folder", "text")
    assert caught.value.filename == str(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
