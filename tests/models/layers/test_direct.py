"""The short way to the kernel gives what the general way does, and loses none of its checks."""

import contextlib
import copy
import pickle
import weakref
from dataclasses import replace
from unittest import mock

import dry_run
import pytest
import torch
from converted_models import (
    X,
    as_int8,
    calibrated_plan,
)
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import converted, direct, forward
from dtype_bridge.models.layers.storage import stored_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


RECIPES = [
    ("nvfp4", {}), ("nvfp4", {"activations": "nvfp4"}), ("int4_group", {"activations": "int8_row"}),
    ("int8_row", {"activations": "uint8"}), ("fp8_row", {"activations": "fp8", "compute": "bf16"}),
    ("mxfp4", {"activations": "mxfp4", "rotate": 32}), ("fp8_block", {"activations": "fp8_group"}),
]  # fmt: skip


def layer(scheme="nvfp4", make=nn.Linear, **options):
    return models.convert(nn.Sequential(make(128, 128)).requires_grad_(False), scheme, **options)[0]


def generally(layer, x):
    with mock.patch.object(converted, "multiplied_directly", return_value=None):
        return layer(x)


def directly(layer, x):
    with mock.patch.object(forward, "own_tensors", None):
        layer(x)  # The second call is the prepared one.
        return layer(x)


@pytest.mark.parametrize(
    ("scheme", "options", "is_static", "make", "gpu"),
    [
        *[
            (*recipe, is_static, make, None)
            for recipe in RECIPES
            for is_static, make in ((False, Conv1D), (True, nn.Linear))
        ],
        (*RECIPES[1], True, Conv1D, None),
        (*RECIPES[1], False, nn.Linear, None),
        *[
            pytest.param(
                *recipe,
                index % 2 == 1,
                Conv1D if index % 3 == 0 else nn.Linear,
                "b200",
                marks=[pytest.mark.slow, pytest.mark.driver],
            )
            for index, recipe in enumerate(RECIPES)
        ],
    ],
)
def test_both_ways_agree(scheme, options, is_static, make, gpu):
    own = layer(scheme, make, batches=[torch.randn(64, 128)] if is_static else None, **options)
    inputs = [torch.randn(2, 3, 128).bfloat16()]
    if gpu is None:
        inputs += [torch.randn(128), torch.randn(128, 70).T, torch.randn(1, 256)[:, ::2]]
    with contextlib.nullcontext() if gpu is None else dry_run.on(gpu, compiles=False):
        for x in inputs:
            assert torch.equal(directly(own, x), generally(own, x))


def test_autocast():
    own, x = layer("W8A8"), torch.randn(2, 128)
    with torch.autocast("cpu"):
        y = directly(own, x)
        assert y.dtype == torch.bfloat16 and torch.equal(y, generally(own, x))


def test_it_follows_the_layers_tensors_and_keeps_none_alive():
    own, other, x = layer(), layer(), torch.randn(1, 128)
    directly(own, x)
    old = weakref.ref(own.stored_weight_data_float4_e2m1fn.untyped_storage())
    own.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(own(x), other(x)) and old() is None
    own.bias.data = own.bias.data.bfloat16()
    directly(own, x)
    own.bias.data = torch.ones(128).half()
    assert torch.equal(own(x), generally(own, x))
    assert b"_direct" not in pickle.dumps(own)


def test_what_has_to_see_the_call_still_does():
    own, x = layer(), torch.randn(1, 128)
    y = directly(own, x)
    assert own(x.clone().requires_grad_()).requires_grad
    torch.testing.assert_close(torch.vmap(own)(x), y)
    negated = torch.complex(x, -x).conj().imag
    with pytest.raises(db.ArgumentError, match="resolve_neg"):
        own(negated)
    own.bias.requires_grad_()
    assert own(x).requires_grad
    parametrize.register_parametrization(own, "bias", nn.Tanh())
    with torch.no_grad():
        torch.testing.assert_close(own(x), y - own.parametrizations.bias.original + own.bias)


def test_bad_inputs_and_tensors_are_refused_after_a_good_call():
    own = layer("int8_row", activations="int8", batches=[torch.randn(8, 128)])
    directly(own, torch.randn(1, 128))
    for x, message in (torch.ones(1, 64), "inner sizes"), (torch.ones(1, 128).int(), "floating"):
        with pytest.raises(db.ArgumentError, match=message):
            own(x)
    own.stored_weight_input_scale_for_int8_float32_per_tensor.zero_()
    with pytest.raises(db.ArgumentError, match="positive"):
        own(torch.randn(1, 128))


def test_a_sum_that_overflows_on_the_way_is_computed_again():
    plain = nn.Sequential(nn.Linear(128, 8, bias=False)).requires_grad_(False)
    plain[0].weight.fill_(1e-30)
    own = models.convert(plain, "int8_row")[0]
    torch.testing.assert_close(directly(own, torch.full((1, 128), 1e37)), torch.full((1, 8), 128e7))


def try_directly(own, x):
    return direct.multiplied_directly(own, stored_weights(own)["weight"], x)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("inputs", [None, "int8_row", "int8"])
def test_both_the_first_and_a_prepared_call_give_the_product_of_the_rounded_operands(
    inputs, has_bias, empty_cache
):
    own = nn.Linear(64, 5, has_bias).requires_grad_(False)
    x = {None: X, "int8_row": as_int8(X, 1), "int8": as_int8(X)}[inputs]
    expected = functional.linear(x, as_int8(own.weight, 1), own.bias)
    models.convert(own, calibrated_plan(own, [X], inputs))
    db.clear_cache()  # Calibration has made the same call.
    with mock.patch.object(direct, "first_call", wraps=direct.first_call) as first_call:
        for _ in range(2):
            assert_close(try_directly(own, X), expected)
        try_directly(copy.deepcopy(own), X)
    assert first_call.call_count == 1


def test_a_layer_that_computes_in_another_dtype_returns_the_inputs():
    own, x = layer("int8_row", compute="bf16"), torch.randn(3, 128)
    y = try_directly(own, x)
    assert y.dtype == torch.float32 and torch.equal(y, y.bfloat16().float())


def test_a_gradient_that_is_not_recorded_does_not_stand_in_the_way():
    own, x = layer().requires_grad_(True), torch.randn(3, 128, requires_grad=True)
    with torch.no_grad():
        assert torch.equal(try_directly(own, x), generally(own, x))


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda own, x: x.requires_grad_(),
        lambda own, x: x.as_subclass(Subclass),
        lambda own, x: x.int(),
        lambda own, x: x.to("meta"),
        lambda own, x: torch.nested.nested_tensor([x, x]),
        lambda own, x: torch.complex(x, x).conj().imag,
        lambda own, x: (own.bias.requires_grad_(), x)[1],
        lambda own, x: (own._parameters.update(bias=own.bias.as_subclass(Subclass)), x)[1],
        lambda own, x: (own._buffers.clear(), x)[1],
    ],
)
def test_an_unusual_call_is_left_to_the_general_way(change):
    own = layer()
    assert try_directly(own, change(own, torch.randn(3, 128))) is None


def test_a_plain_sharded_or_uncalibrated_weight_is_left_to_the_general_way():
    own, x = layer(activations="nvfp4"), torch.randn(3, 128)
    stored = stored_weights(own)["weight"]
    unreached = replace(stored, entry=replace(stored.entry, input_range=()))
    for other in unreached, replace(stored, names=None), replace(stored, sharding=object()):
        assert direct.multiplied_directly(own, other, x) is None
