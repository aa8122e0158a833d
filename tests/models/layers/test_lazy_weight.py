"""Reading a quantized `.weight` decodes only when values are used, and no write to it is lost."""

import copy
import io
import pickle

import numpy
import peft
import pytest
import safetensors.torch
import torch
from networks import Function, held_bytes, llama
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import lazy_weight
from dtype_bridge.tensors.base import QuantizedBase


@pytest.fixture
def layer():
    return models.convert(nn.Linear(64, 8), "fp8_row")


def values_of(layer):
    return models.quantized_weight(layer).dequantize()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_only_a_use_of_the_values_decodes_and_only_once(layer, mode, monkeypatch):
    expected, calls, dequantize = values_of(layer), [], QuantizedBase.dequantize
    monkeypatch.setattr(QuantizedBase, "dequantize", lambda q: calls.append(q) or dequantize(q))
    with mode():
        w = layer.weight
        assert (w.shape, w.dtype, w.device, w.stride()) == (
            (8, 64),
            torch.float32,
            expected.device,
            (64, 1),
        )
        views = w.data, w.T[4:], w.view(-1), *w.chunk(2), w.to("cpu")
        assert [view.numel() for view in views] == [512, 480, 512, 256, 256, 512]
        assert not calls
        assert torch.equal(views[1], expected.T[4:]) and torch.equal(views[4], expected[4:])
    assert len(calls) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.data += 1",
        "layer.weight.data = torch.ones(8, 64)",
        "layer.weight[0] = 1",
        "layer.weight[torch.tensor([1])] = 1",
        "layer.weight.detach().T[1].zero_()",
        "layer.weight.unbind()[1].zero_()",
        "layer.weight.float().contiguous().reshape(-1).zero_()",
        "layer.weight.view(torch.int32).zero_()",
        "nn.init.normal_(layer.weight)",
        "layer.reset_parameters()",
        "torch.ones(8, 64, out=layer.weight)",
        "torch._foreach_zero_([layer.weight])",
        "layer.weight = nn.Parameter(torch.ones(8, 64))",
        "layer.register_parameter('weight', nn.Parameter(torch.ones(8, 64)))",
        "torch.func.functional_call(layer, {'weight': torch.ones(8, 64)}, torch.ones(64))",
        "layer.weight.requires_grad_(True)",
        "layer.weight.requires_grad = True",
    ],
)
def test_a_write_is_an_error_that_names_restore(layer, write, mode):
    with mode(), pytest.raises(db.ArgumentError, match="restore"):
        exec(write, {"layer": layer, "torch": torch, "nn": nn})


def test_an_unquantized_state_dict_is_refused_even_when_it_need_not_be_complete(layer):
    with pytest.raises(RuntimeError, match="weight is quantized.*restore"):
        layer.load_state_dict(nn.Linear(64, 8).state_dict(), strict=False)


def test_numpy_reads_a_weight_and_cannot_write_to_it_and_dlpack_takes_a_clone(layer):
    for array in layer.weight.detach().numpy(), layer.weight[:2].__array__():
        assert array[1, 1] == values_of(layer)[1, 1]
        with pytest.raises(ValueError, match="read-only"):
            array.fill(0)
    layer.weight.clone().numpy().fill(0)
    for from_dlpack in torch.from_dlpack, numpy.from_dlpack:
        with pytest.raises(db.ArgumentError, match="clone"):
            from_dlpack(layer.weight)


def saved_by_torch(weight):
    file = io.BytesIO()
    torch.save(weight, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "make",
    [
        torch.clone,
        lambda weight: weight * 1,
        copy.deepcopy,
        lambda weight: pickle.loads(pickle.dumps(weight)),
        saved_by_torch,
        lambda weight: safetensors.torch.load(safetensors.torch.save({"w": weight}))["w"],
        lambda weight: torch.tensor(weight.tolist()),
        lambda weight: db.cast(weight, "float64").float(),
        lambda weight: db.linear(torch.eye(64), weight).T,
        lambda weight: db.quantize(weight, "fp8_row").dequantize(),
    ],
)
def test_what_is_made_from_a_weight_is_the_users_own(layer, make):
    made = make(layer.weight)
    assert type(made) is torch.Tensor
    torch.testing.assert_close(made.add_(0), values_of(layer))


def test_a_parameter_that_is_made_of_a_weight_trains(layer):
    own = nn.Parameter(layer.weight)
    assert type(own) is nn.Parameter
    own.square().sum().backward()
    torch.optim.SGD([own], 0.5).step()
    assert not own.any() and layer.weight.any()


def set_row(layer):
    layer.weight[0] = 0


def add_to_view(layer):
    view = layer.weight.T[:4]
    view += 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.mul_(0),
        lambda layer: layer.weight.detach().view(-1).zero_(),
        lambda layer: torch.mul(layer.bias.detach()[:, None], torch.ones(64), out=layer.weight),
        set_row,
        add_to_view,
    ],
)
def test_a_write_under_torch_compile_is_an_error(layer, write):
    torch.compiler.reset()
    with pytest.raises((db.ArgumentError, RuntimeError), match="would be lost"):
        torch.compile(write, backend="eager")(layer)


def test_a_parent_that_reads_a_cast_weight_trains_it_and_cannot_write_to_the_copy():
    model = Function(lambda self, x: x @ self.child.weight.T, child=nn.Linear(8, 4))
    x = torch.randn(3, 8)
    models.convert(model, "bf16")(x).sum().backward()
    assert torch.equal(model.child.weight.grad, x.sum(0).expand(4, 8).bfloat16())
    model.function = lambda self, x: self.child.weight.data.zero_()
    with pytest.raises(db.ArgumentError, match="would be lost"):
        model(x)


PROMPT = torch.tensor([[1, 5, 9]])


def test_lora_adapters_stay_trainable_and_a_merge_names_restore():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear", r=4))
    trained = [p for p in model.parameters() if p.requires_grad]
    models.convert(model, "nvfp4")(PROMPT, labels=PROMPT).loss.backward()
    assert all(p.grad is not None for p in trained) and held_bytes(model) < 0.3 * held_bytes(
        llama()
    )
    with pytest.raises(db.ArgumentError, match="restore"):
        model.merge_and_unload()


def test_only_the_weight_itself_counts_as_a_parameter_and_refuses_a_gradient(layer):
    weight, view = layer.weight, layer.weight.detach()
    assert isinstance(weight, nn.Parameter) and not isinstance(view, nn.Parameter)
    assert weight._is_hf_initialized and not view._is_hf_initialized
    weight.requires_grad = False
    weight.__doc__ = weight.tag = "kept"
    assert not weight.requires_grad and weight.tag == weight.__doc__ == "kept"
    with pytest.raises(db.ArgumentError, match="takes no gradient"):
        weight.requires_grad_()
    assert view.requires_grad_().requires_grad


def test_a_weight_prints_and_has_memory_as_its_values_do(layer):
    weight = layer.weight
    assert repr(weight) == repr(values_of(layer))
    assert weight.data_ptr() == weight.untyped_storage().data_ptr() != 0


def test_a_weight_is_an_operand_in_any_place_and_under_inference_mode(layer):
    with torch.inference_mode():
        assert torch.equal(layer.weight.double(), values_of(layer).double())
    assert torch.equal(
        torch.add(torch.zeros(64), other=layer.weight, alpha=2), 2 * values_of(layer)
    )
    assert torch.equal(torch.empty(8, 64).copy_(layer.weight), values_of(layer))


def test_a_cast_is_lazy_unless_a_transform_has_to_see_it():
    parameter = nn.Parameter(torch.tensor([1.5, -3.0]).half())
    lazy = lazy_weight.lazily_cast(parameter, torch.float32)
    assert isinstance(lazy, lazy_weight.LazyWeight) and lazy.tolist() == [1.5, -3]
    assert type(lazy_weight.lazily_cast(parameter.detach(), torch.float32)) is torch.Tensor
    gradient = torch.func.grad(lambda x: x @ lazy_weight.lazily_cast(parameter, torch.float32))
    assert gradient(torch.ones(2)).tolist() == [1.5, -3]
