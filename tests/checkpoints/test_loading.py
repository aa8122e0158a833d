"""load, and what has to survive save and load together."""

import copy

import pytest
import torch
from files import written
from helpers import ROOT
from networks import mlp, resnet
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from dtype_bridge import checkpoints, models

X = torch.randn(4, 64, generator=torch.Generator().manual_seed(1))


def tied():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight = model[0].weight
    return model


def flagged():
    model = mlp()
    model.register_buffer("loss_weight", torch.ones(3, dtype=torch.bool))
    return model


def encoder():
    return nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).eval()


@pytest.mark.parametrize(
    "make",
    [tied, flagged, encoder, lambda: nn.Sequential(checkpoint_wrapper(mlp())),
     lambda: torch.compile(mlp(), backend="eager")],
)  # fmt: skip
@torch.no_grad()
def test_a_loaded_model_is_the_converted_one(tmp_path, make):
    model = models.convert(make(), "fp8_row", activations="fp8_row", compute="bf16")
    checkpoints.save(model, tmp_path)
    loaded = checkpoints.load(make(), tmp_path)
    assert torch.equal(loaded(X[None]), model(X[None]))
    assert len(list(loaded.buffers())) == len(list(model.buffers()))


def test_convolutions_are_written_quantized_and_functional_operators_are_not(tmp_path):
    model, x = resnet(), torch.randn(4, 3, 12, 12)
    plan = models.calibrate(model, models.plan(model, "int8_row", activations="int8"), [x])
    expected = models.convert(copy.deepcopy(model), plan.without(*plan.operators))(x)
    with pytest.warns(UserWarning, match="operators"):
        checkpoints.save(models.convert(model, plan), tmp_path)
    assert_close(checkpoints.load(resnet(), tmp_path)(x), expected)


def test_a_layer_that_the_layout_cannot_hold_is_written_dequantized(tmp_path):
    model, fresh = (nn.Sequential(nn.ConvTranspose1d(4, 4, 2, groups=2)) for _ in range(2))
    with pytest.warns(UserWarning, match="written unquantized"):
        checkpoints.save(models.convert(model, "int8_row"), tmp_path)
    assert_close(checkpoints.load(fresh, tmp_path)[0].weight, models.restore(model)[0].weight)


def test_a_name_that_the_layout_uses_is_refused(tmp_path):
    model = mlp()
    model[0].weight_scale = nn.Parameter(torch.ones(1))
    with pytest.raises(checkpoints.CheckpointError, match="would not read back.*0.weight_scale"):
        checkpoints.save(models.convert(model, "fp8"), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_parameters_stay_the_objects_that_an_optimizer_holds(tmp_path):
    saved, model = models.convert(mlp(), "fp8", skip="3"), mlp()
    checkpoints.save(saved, tmp_path)
    before = [model[0].bias, model[3].weight]
    checkpoints.load(model, tmp_path)
    assert before[0] is model[0].bias and before[1] is model[3].weight
    assert torch.equal(model(X), saved(X))


def test_a_missing_static_scale_is_an_error(tmp_path):
    model = mlp()
    plan = models.calibrate(model, models.plan(model, "fp8", activations="fp8"), [X])
    checkpoints.save(models.convert(model, plan), tmp_path / "a")
    checkpoints.convert(tmp_path / "a", tmp_path / "b", "fp8_row", activations="fp8")
    assert torch.equal(*[checkpoints.open(tmp_path / n)["0.input_scale"] for n in "ab"])
    file = tmp_path / "a/model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(file).items()}
    del tensors["0.input_scale"]
    save_file(tensors, file)
    with pytest.raises(checkpoints.CheckpointError, match="0.weight a static scale"):
        checkpoints.load(mlp(), tmp_path / "a")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"bias": torch.full((2,), 1e6)}, r"bias holds 1e\+06, which overflows torch.float16"),
        ({"bias": torch.ones(2, dtype=torch.int8)}, "bias holds torch.int8 codes"),
        (
            {"weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(1e6)},
            "overflows",
        ),
    ],
)
def test_what_the_model_cannot_hold_changes_nothing(tmp_path, tensors, message):
    layer = nn.Linear(2, 2).half()
    before = copy.deepcopy(layer.state_dict())
    written(tmp_path, {"weight": torch.ones(2, 2), "bias": torch.ones(2)} | tensors)
    with pytest.raises(checkpoints.CheckpointError, match=message):
        checkpoints.load(layer, tmp_path)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_an_accent_matches_in_either_form(tmp_path):
    written(tmp_path, {"cafe\u0301.weight": torch.ones(2, 2)})
    model = checkpoints.load(nn.ModuleDict({"caf\xe9": nn.Linear(2, 2, bias=False)}), tmp_path)
    assert model["caf\xe9"].weight.sum() == 4
    assert models.plan(model, "fp8", skip="cafe\u0301").layers["caf\xe9"].scheme is None


def test_what_version_2_stored_still_opens():
    samples = ROOT / "tests/samples"
    stored = torch.load(samples / "state-v2.pt")
    loaded = checkpoints.load(nn.Sequential(nn.Linear(16, 2)), samples / "checkpoint-v2")
    fresh = models.convert(nn.Sequential(nn.Linear(16, 2)), "nvfp4", compute="bf16")
    fresh.load_state_dict(stored["state"])
    for model in (loaded, fresh, torch.load(samples / "model-v2.pt", weights_only=False)):
        assert torch.equal(model(stored["x"]), stored["y"])
    assert torch.equal(
        stored["stack"].dequantize(), torch.tensor([1.0, 5.0]).view(2, 1, 1).expand(2, 1, 16) * 2688
    )
    assert models.Plan.load(samples / "plan-v2.json").layers[
        "model.layers.0.mlp.experts.down_proj"
    ].nbytes == 4 * (128 * 72 + 4)
