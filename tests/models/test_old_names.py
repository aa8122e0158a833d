"""The names that stored pickles hold lead to today's objects."""

import pickle
import sys

import pytest

from dtype_bridge import models
from dtype_bridge.models import old_names
from dtype_bridge.models.layers.converted import Converted
from dtype_bridge.models.layers.migrations import OldChild


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("planning", "Plan", models.Plan),
        ("runtime.layers", "Converted", Converted),
        ("layers", "Converted", Converted),
        ("stored", "StoredWeight", OldChild),
    ],
)
def test_a_pickle_finds_a_class_that_has_moved(module, name, expected):
    assert pickle.loads(f"cdtype_bridge.models.{module}\n{name}\n.".encode()) is expected


def test_registering_again_replaces_no_module():
    package = sys.modules["dtype_bridge.models.layers"]
    old_names.register()
    assert sys.modules["dtype_bridge.models.layers"] is package and package.__path__
