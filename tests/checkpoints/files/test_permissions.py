"""No file becomes more readable than its original."""

import pytest
from files import mode_of

from dtype_bridge.checkpoints.files.permissions import restrict


@pytest.mark.parametrize(
    ("own", "original", "expected"),
    [
        (0o666, 0o640, 0o640),
        (0o600, 0o777, 0o600),
        (0o755, 0o004, 0o704),
        (0o2775, 0o750, 0o2750),
        (0o2775, 0o2050, 0o2750),
    ],
    ids=oct,
)
def test_the_group_and_others_keep_what_both_allow_and_the_owner_all(
    tmp_path, own, original, expected
):
    for name, mode in ("own", own), ("original", original):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
    restrict(tmp_path / "own", tmp_path / "original")
    assert mode_of(tmp_path / "own") == expected
    (tmp_path / "original").chmod(0o700)
