"""What runs in place of a converted layer's own forward computes what that would."""

import copy
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from converted_models import (
    LAYERS,
    X,
    as_int8,
    calibrated_plan,
    hadamard_matrix,
)
from families import experts_of, mixture
from fused_models import IMAGES, block, count, fused_by_compiling, statically_converted
from helpers import SCHEMES, sqnr
from sharded_models import cut_here, second_of_three_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn import functional
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import forward, kinds
from dtype_bridge.models.layers.storage import stored_weights


def test_a_static_scale_clips_what_calibration_did_not_see():
    layer, x = nn.Linear(8, 4), torch.randn(16, 8)
    w, bias = as_int8(layer.weight.detach(), 1), layer.bias
    plan = calibrated_plan(layer, [x])
    assert plan.layers[""].sqnr == pytest.approx(sqnr(layer(x), as_int8(x) @ w.T + bias), abs=0.02)
    models.convert(layer, plan)
    assert_close(layer(x), as_int8(x) @ w.T + bias)
    assert_close(layer(torch.full((8,), 1e4)), x.abs().max() * w.sum(1) + bias)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape", "axis", "scheme"),
    [
        (*layer, scheme)
        for layer, scheme in zip(
            LAYERS * 2, itertools.cycle(["fp8", "uint8", "fp8_row", "fp8_block", "nvfp4", "mxfp6"])
        )
    ],
)
def test_inputs_are_quantized_on_the_fly(make, shape, axis, scheme):
    layer, x = make().requires_grad_(False), torch.randn(shape)
    converted = models.convert(copy.deepcopy(layer), scheme, activations=scheme)
    assert 14 < sqnr(layer(x), converted(x)) < 55
    weights_only = models.convert(copy.deepcopy(layer), scheme)
    assert not torch.equal(converted(x), weights_only(x))
    assert_close(converted(x.clone().requires_grad_()), converted(x))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_an_embedding_dequantizes_the_rows_it_is_asked_for(scheme):
    table, indices = nn.Embedding(150, 40), torch.tensor([[149, 0], [130, 7]])
    expected = db.quantize(table.weight, scheme).dequantize()[indices]
    assert torch.equal(models.convert(table, scheme, embeddings=True)(indices), expected)


def test_compute_follows_the_input_and_defers_to_autocast():
    layer, x = nn.Linear(32, 8), torch.randn(4, 32)
    default = models.convert(copy.deepcopy(layer), "fp8")
    quantized = models.convert(layer, "fp8", compute="fp16")
    assert default(x.half()).dtype == torch.float16
    assert torch.equal(quantized(input=x), default(x.half()).float())
    expected = default(x.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(quantized(x), expected)


@pytest.mark.slow
@torch.no_grad()
def test_fuse_false_keeps_them_apart():
    compiled, targets = fused_by_compiling(statically_converted(block(), IMAGES, fuse=False))
    compiled(IMAGES)
    assert (count("batch_norm", targets), count("relu", targets)) == (1, 1)


def test_inputs_are_quantized_whether_or_not_a_gradient_is_wanted(monkeypatch):
    layer, seen = models.convert(nn.Linear(64, 8), "fp8_row", activations="fp8_row"), []
    linear = kinds.linear
    monkeypatch.setattr(kinds, "linear", lambda x, *a, **k: seen.append(x) or linear(x, *a, **k))
    layer(x := X.clone().requires_grad_()).sum().backward()
    assert isinstance(seen[0], db.QuantizedTensor)
    assert_close(x.grad, layer.weight.sum(0).expand(8, 64))


@pytest.mark.parametrize("is_subclass", [False, True])
@pytest.mark.parametrize("inputs", [None, "int8_row"])
def test_a_rotated_layer_rounds_its_input_and_weight_after_their_rotation(inputs, is_subclass):
    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    layer, rotation = (Own if is_subclass else nn.Linear)(64, 5), hadamard_matrix(64)
    x = as_int8(X @ rotation, 1) if inputs else X @ rotation
    expected = functional.linear(x, as_int8(layer.weight @ rotation, 1), layer.bias)
    models.convert(layer, "int8_row", activations=inputs, rotate=64)
    assert_close(layer(X), expected, atol=1e-4, rtol=1e-4)


def test_a_layer_that_calibration_never_reached_says_so_when_it_is_called():
    plan = models.plan(model := nn.Sequential(nn.Linear(64, 5)), "int8_row", activations="int8")
    models.convert(model, replace(plan, layers={"0": replace(plan.layers["0"], input_range=())}))
    with pytest.raises(models.PathError, match="0 was called, but calibration never reached it"):
        model(X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_cast_layer_computes_in_its_inputs_dtype(dtype):
    layer = models.convert(nn.Linear(64, 5).to(dtype), "bf16")
    x = X.to(dtype)
    assert_close(layer(x), functional.linear(x, layer.weight.to(dtype), layer.bias.to(dtype)))


def test_a_bias_that_a_parametrization_computes_is_added():
    layer = models.convert(nn.Linear(64, 5), "int8_row")
    expected = X @ layer.weight.T + layer.bias.tanh()
    nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh())
    assert_close(layer(X), expected)


def test_a_grouped_transposed_convolution_takes_an_output_size():
    layer, x = (
        models.convert(nn.ConvTranspose1d(6, 9, 3, 2, groups=3), "int8_row"),
        torch.randn(2, 6, 5),
    )
    expected = functional.conv_transpose1d(
        x, layer.weight, layer.bias, 2, output_padding=1, groups=3
    )
    assert_close(layer(x, output_size=[12]), expected)


def test_a_cast_embedding_keeps_its_padding_and_gives_its_old_dtype():
    table = models.convert(nn.Embedding(5, 3, padding_idx=2), "bf16", embeddings=True)
    rows = table(torch.tensor([2, 4, 4]))
    rows.sum().backward()
    assert rows.dtype == torch.float32 and table.weight.grad[:, 0].tolist() == [0, 0, 0, 0, 2]


def test_an_embedding_gathers_codes_unless_they_are_packed_across_its_rows():
    table, indices = nn.Embedding(32, 32), torch.tensor([[7, 0, 31]])
    across = db.quantize(table.weight.detach(), "mxfp4", 0)
    models.convert(table, "mxfp4", embeddings=True)
    with mock.patch.object(forward, "gathered", wraps=forward.gathered) as gathered:
        assert torch.equal(table(indices), table.weight[indices]) and gathered.call_count == 1
        with mock.patch.object(forward, "local_weight", return_value=across):
            assert torch.equal(table(indices), across.dequantize()[indices])
        assert gathered.call_count == 1


@pytest.mark.parametrize("skipped", [[], ["down_proj"]])
def test_experts_run_with_one_stack_or_both_quantized(skipped):
    model = nn.ModuleDict({"experts": experts_of(mixture("Mixtral"))})
    models.convert(model, "int8_row", skip=skipped)
    assert len(stored_weights(model.experts)) == 2 - len(skipped)
    arguments = torch.randn(3, 128), torch.tensor([[0, 3], [2, 1], [3, 2]]), torch.rand(3, 2)
    y = model.experts(*arguments)
    assert sqnr(models.restore(model).experts(*arguments), y) > 100


def test_a_class_that_we_do_not_know_has_no_stand_in():
    assert forward.stand_in_for(nn.LayerNorm) is None


@pytest.mark.parametrize("fuse", [False, True])
def test_an_exported_layer_quantizes_by_one_operator_and_may_end_in_a_view(fuse):
    layer = nn.Linear(64, 5)
    models.convert(layer, calibrated_plan(layer, [X], fuse=fuse))
    module = torch.export.export(layer, (X,)).module()
    assert "quantize_input" in module.code and ("view_as" not in module.code) == fuse
    assert torch.equal(module(X), layer(X))


@pytest.fixture
def mesh():
    with second_of_three_ranks() as mesh:
        yield mesh


def replicated(x, mesh):
    return DTensor.from_local(x, mesh, [Replicate()])


@pytest.mark.parametrize("scheme", ["int8_row", "bf16"])
def test_a_rank_computes_its_own_columns(scheme, mesh):
    layer = models.convert(nn.Linear(64, 6), scheme, activations="int8_row")
    expected = layer(X)[:, 2:4]
    assert_close(cut_here(layer, mesh, ColwiseParallel())(X), expected)


def test_a_rank_rounds_its_part_of_the_input_with_the_static_scale(mesh):
    layer, x = nn.Linear(9, 5, bias=False), torch.randn(4, 9)
    expected = as_int8(x)[:, 3:6] @ as_int8(layer.weight, 1)[:, 3:6].T
    models.convert(layer, calibrated_plan(layer, [x]))
    cut_here(layer, mesh, RowwiseParallel(output_layouts=Partial()))
    assert_close(layer(x[:, 3:6]), expected)


def test_a_rank_looks_up_its_own_rows(mesh):
    table = models.convert(nn.Embedding(9, 4), "int8_row", embeddings=True)
    expected = torch.stack([torch.zeros(4), table.weight[4]])
    cut_here(table, mesh, RowwiseParallel(input_layouts=Replicate(), output_layouts=Partial()))
    assert torch.equal(table(torch.tensor([8, 4])), expected)


def test_the_input_and_the_weight_are_both_distributed_or_neither(mesh):
    layer = models.convert(nn.Linear(64, 6), "int8_row")
    expected = layer(X)[:, 2:4]
    with pytest.raises(db.ArgumentError, match="only one is a DTensor"):
        layer(replicated(X, mesh))
    cut_here(layer, mesh, ColwiseParallel())
    with pytest.raises(db.ArgumentError, match="only one is a DTensor"):
        layer.forward(X)
    layer._parameters.update({name: p.to_local() for name, p in layer.named_parameters()})
    assert_close(layer.forward(X), expected)  # As transformers calls it.
    with pytest.raises(db.ArgumentError, match="only one is a DTensor"):
        layer.forward(replicated(X, mesh))


def test_a_distributed_input_is_rounded_for_a_class_with_its_own_forward(mesh):
    layer = models.convert(nn.Linear(64, 6), "int8_row", activations="int8_row")
    x = forward.rounded_input(layer, stored_weights(layer)["weight"], replicated(X, mesh))
    assert_close(x.to_local(), as_int8(X, 1))
