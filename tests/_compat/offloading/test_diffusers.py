import copy

import pytest
import torch
from networks import flux
from offloaded_models import (
    OFFLOADS,
)
from torch.testing import assert_close

from dtype_bridge import models


@torch.no_grad()
@pytest.mark.parametrize("kind", ["leaves on disk", "groups on disk"])
def test_a_state_dict_has_no_uninitialised_memory(kind, tmp_path):
    model = models.convert(flux()[0], "int8_row")
    expected = copy.deepcopy(model.state_dict())
    assert_close(OFFLOADS[kind][1](model, tmp_path).state_dict(), expected, rtol=0, atol=0)
