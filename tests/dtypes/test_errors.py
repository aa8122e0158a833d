import pytest

import dtype_bridge as db
from dtype_bridge.dtypes import errors


def test_the_errors_have_their_usual_bases():
    bases = {
        db.UnknownTypeError: ValueError,
        db.NoEquivalentError: ValueError,
        db.MissingLibraryError: ImportError,
    }
    for error, base in bases.items():
        assert issubclass(error, base) and issubclass(error, db.DTypeBridgeError)


@pytest.mark.parametrize(
    ("context", "raised"),
    [(errors.naming, db.UnknownTypeError), (errors.errors_about, errors.CheckpointError)],
)
def test_only_our_own_errors_get_their_place(context, raised):
    with pytest.raises(raised, match="^fc1: bad$"), context("fc1"):
        raise db.UnknownTypeError("bad")
    with pytest.raises(ValueError, match="^bad$"), context("fc1"):
        raise ValueError("bad")


def test_completions_come_before_near_names_and_those_before_a_list():
    known = ["fp8", "fp6_a", "fp6_a", "fp6_b", "fp6_c", "fp6_d"]
    assert errors.suggest("fp6", known) == "Did you mean 'fp6_a' or 'fp6_b' or 'fp6_c'?"
    assert errors.suggest("itn8", ["int8", "bool"]) == "Did you mean 'int8'?"
    assert errors.suggest("z", list("abcdefghijklmn")).endswith(
        "include a, b, c, d, e, f, g, h, i, j, k, l."
    )
