"""Each kind of layer is recognised, and has its weight's axes and its operator right."""

import copy
from types import SimpleNamespace

import pytest
import torch
from converted_models import (
    LAYERS,
)
from networks import Function, held_bytes
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import kinds
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("make", "shape", "axis"), LAYERS)
def test_a_layer_computes_what_torch_does_with_rounded_weights(make, shape, axis):
    layer, x = make(), torch.randn(shape, requires_grad=True)
    expected = copy.deepcopy(layer)
    w, kept_axes = expected.weight.data, [axis]
    if getattr(layer, "transposed", False):  # An output channel reads only its group's inputs.
        w, kept_axes = w.unflatten(0, (layer.groups, -1)), [0, 2]
    scale = w.abs().amax([n for n in range(w.dim()) if n not in kept_axes], keepdim=True) / 127
    w.copy_((w / scale).round() * scale)
    assert models.convert(layer, "int8_row") is layer
    assert_close(layer(x), expected(x))
    assert_close(*[torch.autograd.grad(m(x).square().sum(), x) for m in (layer, expected)])


def test_register_layer_adds_a_kind():
    class SparseConv(Function):
        pass

    models.register_layer(SparseConv, "kernel", out_axis=2, in_axis=1)
    kernel, x = torch.randn(27, 32, 8), torch.randn(27, 5, 32)
    layer = SparseConv(lambda self, x: (x @ self.kernel).sum(0), kernel=kernel)
    models.convert(layer, "mxfp4")
    assert held_bytes(layer) == 27 * 8 * 17
    assert_close(layer(x), (x @ db.quantize(kernel, "mxfp4", axis=1).dequantize()).sum(0))


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(("inputs", "weights"), [("int8", "int8_row"), ("uint8", "int8")])
def test_an_int8_convolution_is_exact_on_the_cpu(inputs, weights, signed):
    x, w = torch.rand(2, 64, 9, 9) + 3, torch.rand(16, 64, 3, 3) + 3  # The largest sums.
    x[0, 0] *= -1 if signed else 1
    a, b = db.quantize(x, inputs), db.quantize(w, weights, (1, 2, 3) if "row" in weights else -1)
    bias, geometry = torch.randn(16), {"stride": 2, "padding": (1, 2), "dilation": (2, 1)}
    exact = torch.conv2d(
        a.dequantize().double(), b.dequantize().double(), bias.double(), **geometry
    )
    y = db.conv(a, b, bias, **geometry, activation="relu", route="cpu")
    torch.testing.assert_close(y, exact.relu().float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("kind", "rank", "of_rows", "of_tiles", "of_blocks"),
    [
        (kinds.LINEAR, 2, (1,), (0, 1), 1),
        (kinds.TRANSPOSED_LINEAR, 2, (0,), (1, 0), 0),
        (kinds.EMBEDDING, 2, (1,), (0, 1), 1),
        (kinds.CONV, 4, (1, 2, 3), (0, 1), 1),
        (kinds.CONV_TRANSPOSE, 4, (0, 2, 3), (1, 0), 0),
        (kinds.EXPERTS, 3, (2,), (1, 2), 2),
        (kinds.TRANSPOSED_EXPERTS, 3, (1,), (2, 1), 1),
        (kinds.Kind(out_axes=(0, 1, -2), in_axis=2), 5, (2, 4), (3, 2), 2),
    ],
)
def test_blocks_run_along_the_inputs_and_a_row_is_all_that_one_output_reads(
    kind, rank, of_rows, of_tiles, of_blocks
):
    axes = [kind.axis(PRESETS[name], rank) for name in ("int8_row", "fp8_block", "nvfp4", "fp8")]
    assert axes == [of_rows, of_tiles, of_blocks, of_blocks]


def test_we_run_the_products_of_all_but_embeddings():
    assert kinds.LINEAR.takes_inputs and kinds.EXPERTS.takes_inputs
    assert not kinds.EMBEDDING.takes_inputs
    assert (kinds.LINEAR.batch_dims, kinds.TRANSPOSED_EXPERTS.batch_dims) == (0, 1)


def stack_of_experts(names, **flags):
    return Function(None, **dict.fromkeys(names, torch.ones(2, 3, 5)), has_bias=False, **flags)


@pytest.mark.parametrize(("is_transposed", "in_axis"), [(False, 2), (True, 1)])
@pytest.mark.parametrize(("has_gate", "first"), [(True, "gate_up_proj"), (False, "up_proj")])
def test_experts_are_known_by_their_flags_and_weights(has_gate, first, is_transposed, in_axis):
    flags = {"has_gate": has_gate, "is_transposed": is_transposed}
    layer = stack_of_experts([first, "down_proj"], **flags)
    kind = kinds.kind_of(layer)
    assert (kind.weights, kind.in_axis) == ((first, "down_proj"), in_axis)
    assert kinds.kind_of(models.convert(layer, "int8_row")) == kind
    assert kinds.kind_of(stack_of_experts([first], **flags)) is None
    assert kinds.kind_of(stack_of_experts([first, "down_proj"], has_gate=has_gate)) is None


def test_a_subclass_has_its_bases_kind_and_is_stock_until_it_computes_otherwise():
    class Renamed(nn.Conv2d):
        pass

    class Standardized(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return x

    assert kinds.listed_kind(Standardized) is kinds.CONV and kinds.listed_kind(nn.ReLU) is None
    classes = Renamed, nn.Embedding, Standardized, nn.ReLU
    assert [kinds.is_known_class(cls) for cls in classes] == [True, True, False, False]
    assert kinds.class_name(models.convert(Renamed(3, 3, 1), "int8_row")) == "Renamed"


@pytest.mark.parametrize(
    ("name", "child", "keyword", "config", "expected"),
    [
        ("SelfAttention", "k_proj", "past_key_values", None, True),
        ("SelfAttention", "c_attn", "layer_past", SimpleNamespace(is_encoder_decoder=False), True),
        (
            "SelfAttention",
            "k_proj",
            "past_key_values",
            SimpleNamespace(is_encoder_decoder=True),
            False,
        ),
        ("SelfAttention", "kv_b_proj", "past_key_values", None, False),
        ("SelfAttention", "k_proj", "mask", None, False),
        ("Block", "k_proj", "past_key_values", None, False),
    ],
)
def test_only_a_decoders_attention_that_projects_keys_has_a_cache(
    name, child, keyword, config, expected
):
    attention = type(name, (nn.Module,), {"forward": eval(f"lambda self, x, {keyword}: x")})()
    attention.add_module(child, nn.Identity())
    attention.config = config
    assert kinds.has_cache(attention) is expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (("weight",), (0,), -1)),
        ({"weight": ["a", "b"], "out_axis": [0, 2], "in_axis": 1}, (("a", "b"), (0, 2), 1)),
    ],
)
def test_a_registered_class_has_its_axes_and_runs_its_own_forward(options, expected):
    class Own(nn.Module):
        pass

    models.register_layer(Own, **options)
    kind = kinds.kind_of(Own())
    assert (kind.weights, kind.out_axes, kind.in_axis) == expected and not kinds.is_known_class(Own)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cls": int}, "takes a subclass of nn.Module"),
        ({"cls": nn.ReLU()}, "takes a subclass of nn.Module"),
        *[({"weight": weight}, "names one parameter or several") for weight in ([], "a.b", 3)],
        *[({"out_axis": axis}, "must be distinct axes") for axis in ([], -1, True, [0, 1.0])],
        ({"in_axis": "1"}, "must be distinct axes"),
    ],
)
def test_a_registration_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(db.ArgumentError, match=message):
        models.register_layer(**{"cls": type("Own", (nn.Module,), {})} | options)
