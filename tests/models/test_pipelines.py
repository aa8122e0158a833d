"""A pipeline's chosen parts are converted as one module, and run as the whole pipeline."""

import pytest
from torch import nn

import dtype_bridge as db
from dtype_bridge.models import pipelines
from dtype_bridge.models.calibration.batches import call

NAMES = "unet", "vae", "transformer_2", "transformer", "unet_lora"


def pipeline():
    base = type("DiffusionPipeline", (), {})
    components = {name: nn.Identity() for name in NAMES} | {"scheduler": object(), "absent": None}
    return type("Own", (base,), {"components": components})()


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (None, ["transformer", "transformer_2", "unet"]),
        ("vae, unet,vae", ["vae", "unet"]),
        (["vae"], ["vae"]),
    ],
)
def test_the_denoisers_are_chosen_unless_parts_are_named(parts, expected):
    own = pipeline()
    chosen = pipelines.as_module(own, parts)
    assert list(chosen.items()) == [(name, own.components[name]) for name in expected]


def test_a_part_that_is_no_model_and_a_pipeline_with_no_denoiser_are_refused():
    with pytest.raises(db.ArgumentError, match="no model 'scheduler'"):
        pipelines.as_module(pipeline(), "scheduler")
    with pytest.raises(
        db.ArgumentError, match="no transformer or unet. Name its parts, of vae, prior"
    ):
        pipelines.chosen_parts(["vae", "prior"], None)


def test_a_model_is_taken_as_it_is_and_has_no_parts():
    model = nn.Linear(3, 3)
    assert pipelines.as_module(model, None) is model and pipelines.modules_of(model) == {}
    with pytest.raises(db.ArgumentError, match="parts is for a diffusers pipeline"):
        pipelines.as_module(model, "unet")
    with pytest.raises(db.ArgumentError, match="must be an nn.Module"):
        pipelines.as_module("a name", None)


def test_a_batch_is_a_prompt_unless_it_is_a_dict_or_the_user_runs_it():
    def echo(*args, **kwargs):
        return args, kwargs

    assert pipelines.run(echo, call, None, "a cat") == (("a cat",), {})
    assert pipelines.run(echo, call, None, ["a", "b"]) == ((["a", "b"],), {})
    assert pipelines.run(echo, call, None, {"prompt": "a"}) == ((), {"prompt": "a"})
    assert pipelines.run("pipeline", echo, None, "a cat") == (("pipeline", "a cat"), {})
