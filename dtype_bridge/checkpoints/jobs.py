"""Makes seeded inputs for a model, and runs it on them as its users would: that is its job."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.models.calibration.outputs import main_output

_NEW_TOKENS = 2
_BATCH = 2  # Of images and of text.
_PROMPT_TOKENS = 16
_DECODER_TOKENS = 4
_AUDIO_SAMPLES = 16_000  # One second at the usual rate.


def _image(model: Any, generator: torch.Generator) -> Tensor | None:
    """Returns a batch of random images, of the size that the config gives."""
    config = getattr(model.config, "vision_config", model.config)
    size = getattr(config, "image_size", 224)
    height_and_width = (size, size) if isinstance(size, int) else tuple(size)
    shape = (_BATCH, getattr(config, "num_channels", 3), *height_and_width)
    return torch.randn(shape, generator=generator).to(model.dtype)


def _tokens(model: Any, generator: torch.Generator) -> Tensor | None:
    """Returns a batch of random token ids."""
    # Special tokens, such as an image's placeholder, lie at the end of a vocabulary.
    id_limit = min(model.config.get_text_config().vocab_size // 2, 1000)
    return torch.randint(id_limit, (_BATCH, _PROMPT_TOKENS), generator=generator)


def _spectrogram(model: Any, generator: torch.Generator) -> Tensor | None:
    """Returns a random spectrogram, or None if the config does not give its length."""
    config = model.config
    if not hasattr(config, "max_source_positions"):
        return None
    # Whisper's encoder halves the frames.
    shape = 1, config.num_mel_bins, 2 * config.max_source_positions
    return torch.randn(shape, generator=generator).to(model.dtype)


def _waveform(model: Any, generator: torch.Generator) -> Tensor | None:
    """Returns random audio, in the form that the model takes as `input_values`."""
    if hasattr(model.config, "num_mel_bins"):  # AST gives a spectrogram this name.
        shape = 1, model.config.max_length, model.config.num_mel_bins
        return torch.randn(shape, generator=generator).to(model.dtype)
    return torch.randn((1, _AUDIO_SAMPLES), generator=generator).to(model.dtype)


_SAMPLES = {
    "input_ids": _tokens,
    "pixel_values": _image,
    "input_features": _spectrogram,
    "input_values": _waveform,
}


def sample_inputs(model: Any) -> dict[str, Tensor] | None:
    """Returns seeded inputs for a model of text, images or speech, and None for any other.

    They are the keyword arguments of its forward, such as {"input_ids": ...}.
    """
    generator = torch.Generator().manual_seed(0)
    names = [getattr(model, "main_input_name", "")]
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):  # As CLIP.
        names = ["input_ids", "pixel_values"]
    inputs = {}
    for name in names:
        # `_SAMPLES` has a function that makes each known kind of input.
        sample = _SAMPLES[name](model, generator) if name in _SAMPLES else None
        if sample is None:
            return None
        inputs[name] = sample
    return inputs


def job_of(model: Any) -> str:
    """Returns the words for what `do_job` has the model do."""
    if model.can_generate():
        return "generate"
    return "see an image" if model.main_input_name == "pixel_values" else "encode"


def do_job(model: Any, inputs: Mapping[str, Tensor]) -> None:
    """Runs the model once as its users would, to see whether it raises: `generate`, or a call."""
    if model.can_generate():
        settings = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "num_beams": 1}
        lacks_start = model.generation_config.decoder_start_token_id is None
        if model.config.is_encoder_decoder and lacks_start:
            # `generate` needs a first token for the decoder, and any will do.
            settings["decoder_start_token_id"] = 0
        model.generate(**inputs, **settings)
    elif model.base_model is model:
        # It has no head. sentence-transformers calls `forward` on such a model, and skips hooks.
        model.forward(**inputs)
    else:
        model(**inputs)


def output_of(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """Returns the main output of one forward pass, such as the logits, as float32 rows.

    An encoder-decoder's decoder is given fixed tokens, so that two models' outputs can be compared.
    """
    if model.config.is_encoder_decoder:
        batch = len(next(iter(inputs.values())))
        inputs = {
            **inputs,
            "decoder_input_ids": torch.ones(batch, _DECODER_TOKENS, dtype=torch.int64),
        }
    rows, _are_logits = main_output(model, model(**inputs), batch=None)
    return rows
