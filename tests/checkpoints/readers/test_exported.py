"""What a tensor to write says of itself."""

import pytest
import torch
from checkpoint_cases import exported, group_of, small_mixtral
from families import experts_of
from torch import nn
from transformers.pytorch_utils import Conv1D

from dtype_bridge.checkpoints.readers.exported import GROUPED_ROWS, ExportedTensor
from dtype_bridge.tensors.schemes import PRESETS


def test_a_quantized_tensor_is_static_if_it_has_an_input_scale():
    assert exported("a.weight", torch.ones(2, 32)).group is None
    tensor = exported(
        "a.b.weight", torch.ones(2, 32), "mxfp4", activations=PRESETS["fp8"], rotate=32
    )
    assert (tensor.group, tensor.module_name) == (group_of("mxfp4", "fp8", False, 32), "a.b")
    assert tensor._replace(input_scale={"scale": torch.ones(())}).group.static


def test_a_tensors_kind_follows_from_its_layer_and_its_axes():
    experts, conv1d = experts_of(small_mixtral()), Conv1D(2, 2)
    for layer, axes, kind in [
        (None, 3, None),
        (nn.LayerNorm(2), 3, None),
        (nn.Linear(2, 2), 2, None),
        (nn.Bilinear(2, 2, 2), 3, None),
        (experts, 3, "stack"),
        (experts, 2, None),
        (experts, 4, None),
        (nn.Conv1d(2, 2, 2), 3, "convolution"),
        (nn.ConvTranspose2d(2, 2, 2), 4, "convolution"),
        (conv1d, 2, "conv1d"),
        (conv1d, 1, None),
        (conv1d, 3, None),
        (nn.BatchNorm1d(2), 2, None),
    ]:
        tensor = exported("w", torch.ones([2] * axes), layer=layer)
        kinds = [
            name for name in ("stack", "convolution", "conv1d") if getattr(tensor, f"is_{name}")
        ]
        assert kinds == ([kind] if kind else []), (layer, axes)


@pytest.mark.parametrize(
    ("obstacle", "shape"), [("any", (3, 5, 4)), ("zero", (3, 5, 4)), (GROUPED_ROWS, (15, 4))]
)
def test_an_unquantized_tensor_loses_what_its_input_had_and_the_axis_of_groups(obstacle, shape):
    values = torch.ones(3, 5, 4).half()
    fields = {"activations": PRESETS["fp8"], "input_scale": {"scale": 1}, "rotate": 4}
    tensor = exported("w", values, "fp8", obstacle=obstacle, **fields).unquantized()
    assert (tensor.like.shape, tensor.like.dtype, tensor.like.is_meta) == (
        shape,
        torch.float16,
        True,
    )
    assert tensor.make() is values and (tensor.activations, tensor.input_scale, tensor.rotate) == (
        None,
        {},
        None,
    )
    assert ExportedTensor("w", values, lambda: values).unquantized().make() is values
