"""The places of accelerate and of diffusers are found together."""

import accelerate
import torch
from diffusers.hooks import apply_group_offloading
from offloaded_models import CPU
from torch import nn

from dtype_bridge._compat import offloading


def test_a_layer_has_its_own_place_only_under_its_own_hook_and_outside_a_compiler(monkeypatch):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(3, 3)) for _ in range(4)])
    layers = [block[0] for block in model]
    accelerate.cpu_offload(model[0], CPU)
    apply_group_offloading(model[1], CPU, offload_type="leaf_level")
    accelerate.cpu_offload(model[2], CPU, preload_module_classes=["Sequential"])
    assert [layer in offloading.places_in(model) for layer in layers] == [True, True, True, False]
    assert [offloading.offload_place_of(layer) is not None for layer in layers] == [
        True,
        True,
        False,
        False,
    ]
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert offloading.offload_place_of(layers[0]) is None
