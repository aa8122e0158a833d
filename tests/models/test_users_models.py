"""Other people's models: converting hides nothing, loses nothing and fails whole."""

import copy
import io
import pickle

import peft
import pytest
import safetensors.torch
import torch
from helpers import sqnr
from networks import Function, held_bytes, llama, mlp
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models import sources
from dtype_bridge.models.layers import kinds
from dtype_bridge.models.plans.patterns import Pattern

X, TOKENS = (
    torch.randn(8, 64, generator=torch.Generator().manual_seed(1)),
    torch.tensor([[1, 5, 9]]),
)


def calibrated(model, batches=(X,)):
    plan = models.plan(model, "int8_row", activations="int8")
    return models.convert(model, models.calibrate(model, plan, batches))


class Nested(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.inner, self.act = nn.Linear(64, 64), nn.ReLU()

    def forward(self, x):
        return self.act(self.inner(super().forward(x)))


def test_converting_adds_no_name_that_a_user_could_have():
    model = nn.Sequential(
        Nested(), nn.Unflatten(1, (64, 1)), nn.Conv1d(64, 4, 1), nn.BatchNorm1d(4)
    )
    before = {module: set(dir(module)) for module in model.eval().modules()}
    calibrated(model)
    added = set().union(*[set(dir(module)) - names for module, names in before.items()])
    assert "stored_weight_dtype" in added
    assert not {name for name in added if not name.startswith(("_dtype_bridge_", "stored_", "__"))}
    assert torch.equal(pickle.loads(pickle.dumps(model))(X), model(X))
    (layer := nn.Linear(4, 4)).stored_weight_scale = 3
    assert "stored_weight_scale of its own" in models.plan(layer, "fp8").layers[""].reason


def test_a_class_that_registers_its_subclasses_is_not_told_of_ours():
    class Registered(nn.Linear):
        def __init_subclass__(cls, *, key):
            cls.key = key

    class Mine(Registered, key="mine"):
        pass

    assert models.convert(Mine(64, 4), "fp8").key == "mine"


def test_lora_adapters_stay_trainable_and_a_merge_names_restore():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear", r=4))
    trained = [p for p in model.parameters() if p.requires_grad]
    models.convert(model, "nvfp4")(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad is not None for p in trained) and held_bytes(model) < 0.3 * held_bytes(
        llama()
    )
    with pytest.raises(db.ArgumentError, match="restore"):
        model.merge_and_unload()


def test_inputs_are_quantized_whether_or_not_a_gradient_is_wanted(monkeypatch):
    layer, seen = models.convert(nn.Linear(64, 8), "fp8_row", activations="fp8_row"), []
    linear = kinds.linear
    monkeypatch.setattr(kinds, "linear", lambda x, *a, **k: seen.append(x) or linear(x, *a, **k))
    layer(x := X.clone().requires_grad_()).sum().backward()
    assert isinstance(seen[0], db.QuantizedTensor)
    assert_close(x.grad, layer.weight.sum(0).expand(8, 64))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_right_gradient_or_an_error(reentrant):
    def inside(self, x):
        return checkpoint(lambda x: self.a(x) * self.b(x), x, use_reentrant=reentrant)

    x = X.clone().requires_grad_()
    with pytest.warns(UserWarning) if reentrant else torch.enable_grad():
        model = calibrated(Function(inside, a=nn.Linear(64, 64), b=nn.Linear(64, 64)))
    with pytest.raises(models.PathError, match="Checkpoint a whole module"):
        model(x).sum().backward()
    model.function = lambda self, x: self.a(x) * self.b(x)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, expected)


def test_a_bias_that_overflows_changes_nothing():
    model = mlp()
    model[3].bias.data[0] = 1e6
    with pytest.raises(db.ArgumentError, match="3: Its bias values span"):
        models.convert(model, "fp16")
    assert all(p.dtype == torch.float32 for p in model.parameters())


def odd_models():
    scripted, parametrized, shared = mlp().append(torch.jit.script(nn.Linear(32, 8))), mlp(), mlp()
    parametrize.register_parametrization(parametrized[0], "bias", nn.Tanh())
    shared[1].bias = shared[0].bias
    with torch.inference_mode():
        inferred = mlp().requires_grad_(False)
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(64, 64), nn.ReLU()))
    return scripted, parametrized, shared, inferred, traced


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("convert", [calibrated, lambda model: models.convert(model, "bf16")])
@torch.no_grad()
def test_odd_but_ordinary_models_convert_and_come_back(convert):
    for model in odd_models():
        expected = model(X)
        assert 30 < sqnr(expected, copy.deepcopy(convert(model))(X)) < 80
        assert 30 < sqnr(expected, models.restore(model)(X)) < 80


def test_a_state_dict_of_another_scheme_is_refused_where_its_tensors_would_fit():
    def static(inputs):
        model = nn.Linear(64, 8)
        return models.convert(
            model, models.calibrate(model, models.plan(model, "fp8", activations=inputs), [X])
        )

    blocks = [models.convert(nn.Linear(160, 8), db.Scheme("int8", n)) for n in (80, 128)]
    for source, target in (map(static, ("fp8", "int8")), blocks):
        state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
        with pytest.raises(RuntimeError, match="Convert the model with the plan"):
            target.load_state_dict(state)


def test_an_exported_model_can_be_saved():
    model, file = models.convert(mlp(), "nvfp4"), io.BytesIO()
    torch.export.save(torch.export.export(model, (X,)), file)
    assert_close(torch.export.load(file).module()(X), model(X))


def test_calibration_rounds_each_weight_once_and_copies_a_reused_buffer(monkeypatch):
    def batches():
        buffer = torch.empty(8, 64)
        yield from (buffer.fill_(size) for size in (100, 1, 1))

    model, calls, rounded = mlp(), [], sources.rounded
    monkeypatch.setattr(sources, "rounded", lambda *a: calls.append(1) or rounded(*a))
    plan = models.calibrate(model, models.plan(model, "int8", activations="int8"), batches())
    assert (plan.layers["0"].input_range, len(calls)) == ((1, 100), 2)


def test_an_override_for_each_block_tries_few_names(monkeypatch):
    model = nn.Sequential(*[nn.ModuleDict({k: nn.Linear(2, 2) for k in "qkv"}) for _ in range(200)])
    calls, matches = [], Pattern.matches
    monkeypatch.setattr(Pattern, "matches", lambda *a: calls.append(1) or matches(*a))
    plan = models.plan(
        model, "int8", overrides={f"{n}.[qk]" if n % 2 else f"{n}.q": "fp8" for n in range(200)}
    )
    assert sum(str(entry.scheme) == "fp8" for entry in plan.layers.values()) == 300
    assert len(calls) <= 200 * 4


def test_four_bits_under_one_scale_is_warned_of():
    with pytest.warns(UserWarning, match="one scale for a whole tensor.*int4_group"):
        models.plan(mlp(), "int4")
