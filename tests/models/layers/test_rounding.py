import copy

import pytest
import torch
from helpers import sqnr
from networks import llama
from torch import nn

from dtype_bridge import models


@pytest.mark.parametrize(
    ("scheme", "field", "top"), [("fp8", "scale", 448), ("nvfp4", "global_scale", 6 * 448)]
)
def test_a_group_shares_its_tensor_level_scale(scheme, field, top):
    model, names = llama(), ["q_proj", "k_proj", "v_proj"]
    trios = [[getattr(block.self_attn, name) for name in names] for block in model.model.layers]
    largest = [max(layer.weight.abs().max() for layer in trio) for trio in trios]
    models.convert(model, scheme, groups=[names])
    for trio, amax in zip(trios, largest, strict=True):
        assert {getattr(models.quantized_weight(m), field).item() for m in trio} == {
            (amax / top).item()
        }


@pytest.mark.parametrize("groups", [4, 16])
@pytest.mark.parametrize("gptq", [False, True])
def test_a_grouped_transposed_convolution_has_a_scale_for_each_output_channel(groups, gptq):
    original, x = (
        nn.ConvTranspose2d(16, 16, 4, 2, groups=groups, bias=False),
        torch.randn(2, 16, 8, 8),
    )
    sizes = torch.logspace(0, -3, groups).repeat_interleave(16 // groups)
    original.weight.data *= sizes.view(16, 1, 1, 1)
    layer = models.convert(copy.deepcopy(original), "int8_row", batches=[x] if gptq else None)
    assert min(map(sqnr, original(x).unbind(1), layer(x).unbind(1))) > 35
