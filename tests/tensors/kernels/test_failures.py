"""How a kernel's failure is put into words, and how often it is reported."""

import warnings

import pytest

from dtype_bridge.tensors.kernels import failures


def test_the_cause_is_the_innermost_error_on_one_line():
    outer, middle = RuntimeError("at line 3"), KeyError("x")
    outer.__cause__, middle.__cause__ = middle, ValueError("too  much\n  memory")
    assert failures.cause_of(outer) == "ValueError: too much memory"


def test_a_compilers_own_message_is_preferred_to_its_quote_of_the_source():
    error = RuntimeError("def kernel(): ...")
    error.error_message = "no such type"
    assert failures.cause_of(error) == "RuntimeError: no such type"


def test_a_long_message_is_cut():
    assert failures.cause_of(ValueError("a" * 400)) == "ValueError: " + "a" * 300


def test_only_an_error_about_a_file_points_to_tritons_cache():
    assert failures.cause_of(OSError(13, "Denied", "/cache")).endswith("see TRITON_CACHE_DIR)")
    assert failures.cause_of(OSError(12, "No memory")) == "OSError: [Errno 12] No memory"


def test_each_key_warns_once_until_that_is_forgotten(monkeypatch):
    monkeypatch.setattr(failures, "_warned", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for key, message in ("a", "first"), ("a", "repeated"), ("b", "other"):
            failures.warn_once(key, message, FutureWarning)
        failures.forget_warnings()
        failures.warn_once("a", "again", FutureWarning)
    assert [str(warning.message) for warning in caught] == ["first", "other", "again"]
    assert {(each.category, each.filename) for each in caught} == {(FutureWarning, __file__)}


def test_a_warning_that_is_an_error_is_raised_every_time(monkeypatch):
    monkeypatch.setattr(failures, "_warned", set())
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(FutureWarning):
            failures.warn_once("a", "again", FutureWarning)
