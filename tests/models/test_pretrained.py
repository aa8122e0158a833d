"""Real vision and speech models, converted, saved and loaded."""

import copy

import matplotlib.cbook
import matplotlib.image
import pytest
import torch
import transformers as tf
from helpers import sqnr

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def photographs():
    """Four crops of a photograph that matplotlib brings, about as ImageNet's models take them."""
    pixels = matplotlib.image.imread(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    image = torch.tensor(pixels[::2, ::2]).permute(2, 0, 1) / 255
    crops = [image[:, top : top + 224, left : left + 224] for top in (0, 70) for left in (0, 30)]
    return (torch.stack(crops) - 0.45) / 0.225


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
