import pytest
import torch
from fused_models import BOTH, fused, with_static_layers
from networks import Function
from torch import nn

import dtype_bridge as db


def projections(self, x):
    return torch.cat([self.q(x), self.k(x), self.v(x)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@BOTH
@torch.no_grad()
def test_only_equal_static_scales_are_shared(exports):
    x, layers = torch.randn(8, 64), {name: nn.Linear(64, 16) for name in "qkv"}
    model = with_static_layers(Function(projections, **layers), x, "int8_row", "uint8")
    scale = "stored_weight_input_scale_for_uint8_float32_per_tensor"
    getattr(model.v, scale).view(torch.float32).mul_(2)
    module, counts = fused(model, x, exports)
    assert counts["quantize_input"] == 2 and torch.equal(module(x), model(x))
    getattr(module.k, scale).view(torch.float32).mul_(3)
    with pytest.raises(db.ArgumentError, match="come to differ"):
        module(x)
