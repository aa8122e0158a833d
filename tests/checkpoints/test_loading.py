"""load: a checkpoint into a model, with its weights kept quantized."""

import copy
import warnings

import peft
import pytest
import torch
from checkpoint_cases import PROMPT, messages, recorded_warnings, saved, small_llama
from files import fp8, written
from helpers import ROOT
from networks import mlp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from dtype_bridge import ArgumentError, checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.loading import checked_device, load_quantized
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.source import source_for
from dtype_bridge.layouts.compressed_tensors import transform_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_device_is_one_that_torch_knows():
    assert checked_device(None) is None and checked_device("cuda:1") == torch.device("cuda", 1)
    for device in "auto", ["cpu"]:
        with pytest.raises(ArgumentError, match="device is one device"):
            checked_device(device)


def test_a_device_is_given_to_all_of_the_model(tmp_path):
    model = mlp()
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    checkpoints.load(model, saved(mlp(), tmp_path), device="meta")
    assert model.unsaved.is_meta and model[0].weight.is_meta


def test_inputs_are_quantized_and_rotated_as_stored_unless_they_are_to_stay(tmp_path):
    model = models.convert(mlp(), "int8_row", activations="int8", rotate=32, batches=[X])
    with warnings.catch_warnings(action="ignore"):
        saved(model, tmp_path)
    assert torch.equal(checkpoints.load(mlp(), tmp_path)(X), model(X))
    assert_close(checkpoints.load(mlp(), tmp_path, activations=False)(X), models.restore(model)(X))


def test_only_a_linear_can_be_rotated(tmp_path):
    block = {"config_groups": {}, "transform_config": transform_config({16: ["0"]})}
    written(tmp_path, {"0.weight": fp8(3, 16), "0.weight_scale": torch.ones(1)}, block)
    with pytest.raises(CheckpointError, match="0.weight is rotated, and its layer is no Linear"):
        checkpoints.load(nn.Sequential(nn.Embedding(3, 16)), tmp_path)


@pytest.mark.parametrize(
    ("extra", "ending"),
    [("a", "a."), ("ab", "a and 1 more tensors."), ("abcde", "a and 4 more tensors.")],
)
def test_tensors_with_no_place_are_counted_in_a_warning_to_the_caller(tmp_path, extra, ending):
    written(tmp_path, {name: torch.ones(3) for name in ("weight", *extra)})
    with recorded_warnings() as caught:
        checkpoints.load(nn.RMSNorm(3), tmp_path)
    assert messages(caught) == [f"The model has no place for {ending}"]
    assert caught[0].filename == __file__


@pytest.mark.parametrize("activations", [True, False])
def test_a_scheme_for_inputs_or_a_cache_that_is_not_applied_gives_a_warning(tmp_path, activations):
    block = {"quant_method": "torchao", "quant_type": "DynamicActivation", "kv_cache_scheme": "fp8"}
    with recorded_warnings() as caught:
        checkpoints.load(
            nn.RMSNorm(3),
            written(tmp_path, {"weight": torch.ones(3)}, block),
            activations=activations,
        )
    assert ["is not applied" in text for text in messages(caught)] == (
        [True, True] if activations else []
    )


def test_a_kv_caches_scales_are_applied_with_no_warning(tmp_path):
    model = models.convert(small_llama(), "fp8_row", kv_cache="fp8", batches=[PROMPT])
    saved(model, tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = checkpoints.load(small_llama(), tmp_path)
    assert torch.equal(loaded(PROMPT).logits, model(PROMPT).logits)


def test_a_library_is_left_all_but_the_quantized_weights(tmp_path):
    stored, model = models.convert(mlp(), "fp8_row", activations="fp8_row", skip="3"), mlp()
    model[0].bias.data = stored[0].bias.data.clone()
    with warnings.catch_warnings(action="error", category=UserWarning):
        left = load_quantized(source_for(model, Checkpoint(saved(stored, tmp_path))))
    assert left == {"0.bias", "1.bias", "1.weight", "3.bias", "3.weight"}
    assert torch.equal(model[0](X), stored[0](X)) and not torch.equal(
        model[3].weight, stored[3].weight
    )


def test_an_adapter_is_loaded_with_its_model_and_refused_without(tmp_path):
    def adapted():
        return peft.get_peft_model(
            mlp(), peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        )

    saved(model := adapted(), tmp_path)
    assert torch.equal(checkpoints.load(adapted(), tmp_path)(X), model(X))
    with pytest.raises(CheckpointError, match="holds a peft adapter"):
        checkpoints.load(mlp(), tmp_path)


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


@pytest.mark.slow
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
