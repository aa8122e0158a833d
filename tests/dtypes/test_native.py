import runpy
import sys
from pathlib import Path

import pytest

import dtype_bridge as db
from dtype_bridge.dtypes import native


def test_the_header_is_installed():
    assert Path(db.get_include(), "dtype_bridge/data_type.h").is_file()


@pytest.mark.parametrize("change", [-1, 1])
def test_an_extension_of_another_version_is_refused(monkeypatch, change):
    monkeypatch.setattr(native.extension, "INTERFACE", native.extension.INTERFACE + change)
    with pytest.raises(db.MissingLibraryError, match="another version. Build it"):
        runpy.run_path(native.__file__)


def test_a_missing_extension_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "dtype_bridge._C", None)
    with pytest.raises(db.MissingLibraryError, match="does not load. Build it"):
        runpy.run_path(native.__file__)
