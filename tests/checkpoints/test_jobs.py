"""What a model is for, done on seeded inputs as its users do it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from checkpoint_cases import bert, clip, converted, t5, tiny_vit, tiny_whisper
from families import TOKENS
from networks import mlp
from torch.testing import assert_close

from dtype_bridge import checkpoints
from dtype_bridge.checkpoints.jobs import do_job, job_of, output_of, sample_inputs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def stand_in(input_name, **config):
    return SimpleNamespace(
        main_input_name=input_name, dtype=torch.float64, config=SimpleNamespace(**config)
    )


@pytest.mark.parametrize(
    ("name", "config", "shape"),
    [
        ("pixel_values", {}, (2, 3, 224, 224)),
        (
            "pixel_values",
            {"vision_config": SimpleNamespace(image_size=[5, 7], num_channels=4)},
            (2, 4, 5, 7),
        ),
        ("input_features", {"num_mel_bins": 5, "max_source_positions": 7}, (1, 5, 14)),
        ("input_values", {"num_mel_bins": 5, "max_length": 7}, (1, 7, 5)),
        ("input_values", {}, (1, 16_000)),
    ],
)
def test_an_image_or_a_sound_is_seeded_noise_in_the_models_shape_and_dtype(name, config, shape):
    inputs = sample_inputs(stand_in(name, **config))
    torch.manual_seed(0)
    assert_close(inputs, {name: torch.randn(shape).double()}, rtol=0, atol=0)


@pytest.mark.parametrize(("vocab_size", "bound"), [(97, 48), (50_000, 1000)])
def test_tokens_come_from_the_start_of_the_vocabulary(vocab_size, bound):
    inputs = sample_inputs(
        stand_in("input_ids", get_text_config=lambda: SimpleNamespace(vocab_size=vocab_size))
    )
    torch.manual_seed(0)
    assert_close(inputs, {"input_ids": torch.randint(bound, (2, 16))})


def test_a_model_of_text_and_images_gets_both_and_an_unknown_one_none():
    assert list(sample_inputs(clip())) == ["input_ids", "pixel_values"]
    images_only = stand_in("pixel_values", image_size=4)
    images_only.get_image_features = None
    assert list(sample_inputs(images_only)) == ["pixel_values"]
    for model in stand_in("input_features"), stand_in("points"), mlp():
        assert sample_inputs(model) is None


@pytest.mark.parametrize(
    ("is_encoder_decoder", "start", "extra"),
    [(False, None, {}), (True, 5, {}), (True, None, {"decoder_start_token_id": 0})],
)
def test_a_generator_makes_two_tokens_greedily(is_encoder_decoder, start, extra):
    model = Mock(
        config=Mock(is_encoder_decoder=is_encoder_decoder),
        generation_config=Mock(decoder_start_token_id=start),
    )
    do_job(model, {"x": 3})
    model.generate.assert_called_once_with(
        x=3, max_new_tokens=2, do_sample=False, num_beams=1, **extra
    )
    assert job_of(model) == "generate"


@pytest.mark.parametrize(
    ("name", "job"),
    [("input_ids", "encode"), ("pixel_values", "see an image"), ("points", "encode")],
)
@pytest.mark.parametrize("has_head", [False, True])
def test_a_model_with_no_head_is_called_without_its_hooks(has_head, name, job):
    model = Mock(can_generate=lambda: False, main_input_name=name)
    if not has_head:
        model.base_model = model
    do_job(model, {"x": 3})
    assert (model.called, model.forward.called, job_of(model)) == (has_head, not has_head, job)


@torch.no_grad()
def test_the_output_is_the_logits_and_a_decoder_is_given_four_tokens():
    model = t5()
    logits = model(input_ids=TOKENS, decoder_input_ids=torch.ones(2, 4).long()).logits
    assert torch.equal(output_of(model, {"input_ids": TOKENS}).view_as(logits), logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "job", "scheme"),
    [
        (t5, "generate", "nvfp4"),
        (tiny_whisper, "generate", "W8A8"),
        (bert, "encode", "W8A8"),
        (tiny_vit, "see an image", "nvfp4"),
        (clip, "encode", "nvfp4"),
    ],
)
def test_a_model_does_its_job_at_the_first_call(tmp_path, make, job, scheme):
    report = checkpoints.verify(converted(make(), tmp_path, scheme))
    assert (report.status, report.job) == ("right", job) and report.outputs_sqnr > 20, report
