import copy

import pytest
import torch
from helpers import sqnr
from torch import nn

from dtype_bridge import models

CONV_SCHEMES = "fp8", "fp8_row", "int8_row", "mxfp8", "nvfp4", "bf16"


FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [*CONV_SCHEMES, "int8"])
@pytest.mark.parametrize("cls", [nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d])
def test_a_convolutions_output_has_torchs_strides(cls, scheme):
    rank = int(cls.__name__[-2])
    plain = torch.randn(2, 32, *[5] * rank)
    channels_last = plain.movedim(1, -1).contiguous().movedim(-1, 1)
    for weight_format in {torch.contiguous_format, FORMATS.get(rank, torch.contiguous_format)}:
        # For a smaller kernel, the CPU has a conv3d that ignores the memory format.
        original = cls(32, 16, 4).to(memory_format=weight_format)
        for activations in {None, None if scheme == "bf16" else scheme}:
            layer = models.convert(copy.deepcopy(original), scheme, activations=activations)
            assert layer.weight.stride() == original.weight.stride()
            for x in plain, channels_last, plain[0], channels_last[0]:
                for records_gradient in False, True:
                    with torch.set_grad_enabled(records_gradient):
                        assert layer(x).stride() == original(x).stride()
                        assert sqnr(original(x), layer(x)) > 14
