import contextlib
import pickle
import weakref
from unittest import mock

import dry_run
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import converted, forward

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
    "gpu", [None, pytest.param("b200", marks=[pytest.mark.slow, pytest.mark.driver])]
)
@pytest.mark.parametrize("make", [nn.Linear, Conv1D])
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize(("scheme", "options"), RECIPES, ids=str)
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
