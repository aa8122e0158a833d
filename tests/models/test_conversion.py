"""`convert` and `restore`: their arguments, and real models from end to end."""

import copy
import gc
import weakref
from unittest import mock

import matplotlib.cbook
import matplotlib.image
import pytest
import torch
import transformers as tf
from converted_models import (
    X,
    entry,
)
from helpers import sqnr
from networks import llama, mlp
from torch import nn

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.models import conversion
from dtype_bridge.models.plans.choices import LEFT_UNQUANTIZED
from dtype_bridge.models.plans.entries import SKIPPED, CachePlan, OperatorPlan
from dtype_bridge.models.plans.patterns import Pattern
from dtype_bridge.tensors.schemes import PRESETS


def test_a_conversion_that_would_convert_nothing_is_an_error_with_the_reason():
    with pytest.raises(db.ArgumentError, match="Nothing would be converted.*no linear layer"):
        models.convert(nn.LayerNorm(8), "fp8")
    with pytest.raises(db.ArgumentError, match="an embedding, converted only on request"):
        models.convert(nn.Embedding(8, 8), "fp8")
    computed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    with pytest.raises(db.ArgumentError, match="its weight is computed"):
        models.convert(computed, models.plan(computed, "fp8"))
    model = mlp()
    with pytest.raises(db.ArgumentError, match="skipped"):
        models.convert(model, "fp8", skip=nn.Linear)
    assert models.convert(model, models.plan(model, "fp8").without("0", "3")) is model


def photographs():
    """Four crops of a photograph that matplotlib brings, about as ImageNet's models take them."""
    pixels = matplotlib.image.imread(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    image = torch.tensor(pixels[::2, ::2]).permute(2, 0, 1) / 255
    crops = [image[:, top : top + 224, left : left + 224] for top in (0, 70) for left in (0, 30)]
    return (torch.stack(crops) - 0.45) / 0.225


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@torch.no_grad()
def test_resnet_in_static_int8(tmp_path):
    original, x = (
        tf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        photographs(),
    )
    plan = models.plan(original, "int8_row", activations="int8")
    plan = models.calibrate(original, plan, [x[:3]], observer="percentile")
    model = models.convert(copy.deepcopy(original), plan)
    expected, logits = original(x[3:]).logits, model(x[3:]).logits
    assert logits.argmax() == expected.argmax() and sqnr(expected, logits) > 15
    assert sqnr(logits, models.fuse(torch.export.export(model, (x[3:],)))(x[3:]).logits) > 20


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@torch.no_grad()
def test_a_vision_transformer_in_fp8(tmp_path):
    original, x = tf.AutoModel.from_pretrained("facebook/dinov2-small"), photographs()[:1]
    checkpoints.convert("facebook/dinov2-small", tmp_path / "out", "fp8_row", activations="fp8_row")
    assert (
        sqnr(
            original(x).pooler_output,
            checkpoints.from_pretrained(tmp_path / "out")(x).pooler_output,
        )
        > 12
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@torch.no_grad()
def test_whisper_in_int8(tmp_path):
    original = tf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    seconds = torch.arange(32000) / 16000
    chirp = (2000 * seconds**2).sin().numpy()
    extractor = tf.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(chirp, sampling_rate=16000, return_tensors="pt").input_features
    tokens = original.generate(
        features, max_new_tokens=4, language="en", return_dict_in_generate=True
    ).sequences
    checkpoints.save(models.convert(copy.deepcopy(original), "int8_row"), tmp_path / "out")
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    batch = {"input_features": features, "decoder_input_ids": tokens}
    assert models.compare(original, loaded, [batch], layers=False).kl < 0.02
    assert loaded.generate(features, max_new_tokens=4, language="en").numel()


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 3}, "samples needs data"),
        ({"length": 3, "batches": [X]}, "length needs data"),
        ({"smooth": True}, "smooth needs data"),
        ({"calibration": ["a"], "batches": [X]}, "either calibration= or batches="),
        ({"parts": "unet"}, "parts is for a diffusers pipeline"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(db.ArgumentError, match=message):
        models.convert(mlp(), "int8_row", **options)


def test_a_plan_takes_no_further_options():
    with pytest.raises(db.ArgumentError, match="Give rotate to models.plan"):
        models.convert(model := mlp(), models.plan(model, "fp8"), rotate=32)


def test_an_operator_or_a_cache_alone_is_a_change_and_an_empty_plan_is_none():
    adds = {":add#0": OperatorPlan(activations=PRESETS["int8"])}
    conversion.require_a_change(models.Plan(layers={}, operators=adds), is_users_own=False)
    conversion.require_a_change(
        models.Plan(layers={}, caches={"": CachePlan()}), is_users_own=False
    )
    reasons = "", SKIPPED, LEFT_UNQUANTIZED
    conversion.require_a_change(
        models.Plan(layers={reason: entry(None, reason=reason) for reason in reasons}),
        is_users_own=True,
    )
    with pytest.raises(db.ArgumentError, match="The model has no linear layer"):
        conversion.require_a_change(
            models.Plan(layers={}, operators={":add#0": OperatorPlan()}), is_users_own=True
        )


def test_only_an_ordinary_model_is_smoothed_and_only_one_with_values_is_calibrated():
    model = models.convert(mlp(), "int8_row", batches=[X])
    with pytest.raises(db.ArgumentError, match="The model is converted"):
        models.convert(model, "fp8", batches=[X], smooth=True)
    assert "scheme=fp8" in repr(models.convert(model, "fp8", batches=[X]))
    with pytest.raises(db.ArgumentError, match="needs real weights"):
        models.convert(model.to("meta"), "fp8", batches=[X])


@pytest.mark.parametrize(
    ("width", "expected"), [(3, 256 << 20), (1 << 15, ((1 << 30) + (3 << 15)) * 4 / 8)]
)
def test_calibration_may_hold_an_eighth_of_a_large_models_bytes(width, expected, monkeypatch):
    monkeypatch.setattr(conversion, "require_weights", lambda survey: None)
    monkeypatch.setattr(conversion, "drive", drive := mock.Mock())
    with torch.device("meta"):
        models.convert(
            nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)), "int8_row", batches=[X]
        )
    (stage,) = drive.call_args.args[3].stages
    assert stage.spare_bytes == expected and stage.runner.batches.group is None


class DiffusionPipeline:
    def __init__(self):
        self.components = {"unet": mlp(), "vae": mlp(), "scheduler": object()}
        self.prompts = []

    def __call__(self, prompt):
        self.prompts.append(prompt)
        return self.components["unet"](X)


def test_a_pipeline_is_calibrated_on_prompts_and_all_its_parts_are_restored():
    pipeline = DiffusionPipeline()
    assert models.convert(pipeline, "int8_row", calibration=["a cat"]) is pipeline
    unet, vae, _ = pipeline.components.values()
    assert (
        set(pipeline.prompts) == {"a cat"}
        and "Converted" in repr(unet)
        and "Converted" not in repr(vae)
    )
    models.convert(pipeline, "fp8", parts="vae")
    assert "Converted" not in repr(models.restore(pipeline).components)


def test_a_language_model_is_calibrated_on_tokens():
    model, seen = llama(hidden_size=32, num_hidden_layers=1, intermediate_size=32), []
    model.model.embed_tokens.register_forward_pre_hook(
        lambda table, args: seen.append(args[0].tolist())
    )
    models.convert(model, "int8_row", calibration=torch.arange(16), samples=1, length=16)
    assert seen[0] == [list(range(16))]


@pytest.mark.parametrize("batches", [None, [X]])
def test_a_converted_model_is_freed_as_soon_as_it_is_dropped(batches):
    gc.disable()
    try:
        model = weakref.ref(models.convert(mlp(), "int8_row", batches=batches))
        assert model() is None
    finally:
        gc.enable()
