import copy

import matplotlib.cbook
import matplotlib.image
import pytest
import torch
import transformers as tf
from helpers import sqnr
from networks import mlp
from torch import nn

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.models.plans.patterns import Pattern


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
