import pytest
import torch
from fused_models import BOTH, fused, with_static_layers
from helpers import sqnr
from networks import resnet


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@BOTH
@torch.no_grad()
def test_a_cnn_stays_in_int8(exports):
    x = torch.randn(4, 3, 12, 12)
    model = with_static_layers(resnet(), x, "int8_row", "int8")
    module, counts = fused(model, x, exports)
    assert counts["conv relu int8"] == 2 and sqnr(model(x), module(x)) > 45
