"""load: a checkpoint into a model, with its weights kept quantized."""

import copy

import pytest
import torch
from files import written
from helpers import ROOT
from networks import mlp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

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


def test_a_model_that_does_not_fit_is_left_unchanged(tmp_path):
    checkpoints.save(models.convert(mlp(), "fp8"), tmp_path / "saved")
    for last, message in ((nn.Linear(96, 8), "3.weight has shape"), (nn.GRU(2, 2), "model has 3")):
        model = nn.Sequential(*mlp()[:3], last)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(checkpoints.CheckpointError, match=message):
            checkpoints.load(model, tmp_path / "saved")
        assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_load_takes_renamed_tensors_and_a_converted_model(tmp_path):
    model, x = models.convert(mlp(), "bf16"), torch.randn(2, 64)
    checkpoints.save(nn.ModuleDict({"old": model}), tmp_path)
    other = checkpoints.load(models.convert(mlp(), "bf16"), tmp_path, rename=lambda name: name[4:])
    assert_close(other(x), model(x))
