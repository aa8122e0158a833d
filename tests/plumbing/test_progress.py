import sys

import pytest
import rich.progress

from dtype_bridge.plumbing.progress import progress


@pytest.mark.parametrize(
    ("is_terminal", "is_notebook", "wanted", "steps"),
    [
        (True, False, True, 2),
        (False, True, True, 2),
        (False, False, True, 0),
        (True, False, False, 0),
    ],
)
def test_only_the_outer_bar_is_drawn_and_only_for_a_person(
    monkeypatch, is_terminal, is_notebook, wanted, steps
):
    advanced = []
    monkeypatch.setattr(
        rich.progress.Progress, "advance", lambda bar, _: advanced.append(bar.tasks[0].description)
    )
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    if is_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    for _ in range(2):
        with progress("outer", 1, wanted) as advance, progress("inner", 1, wanted) as advance_inner:
            advance()
            advance_inner()
    assert advanced == ["outer"] * steps
