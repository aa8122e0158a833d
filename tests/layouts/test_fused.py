"""The layers that vLLM fuses into one, and its names for them, which configs use too."""

import warnings

import pytest
from networks import llama

from dtype_bridge import checkpoints, models
from dtype_bridge.layouts.fused import fused_sets


@pytest.mark.parametrize(
    ("names", "sets"),
    [
        (
            ["a.v_proj", "a.o_proj", "a.q_proj", "a.k_proj"],
            {"a.qkv_proj": ["a.q_proj", "a.k_proj", "a.v_proj"]},
        ),
        (["a.q_proj", "b.k_proj", "b.v_proj"], {"b.qkv_proj": ["b.k_proj", "b.v_proj"]}),
        (["w1", "w2", "w3"], {"gate_up_proj": ["w1", "w3"]}),
        (
            ["m.gate_proj.base_layer", "m.up_proj"],
            {"m.gate_up_proj": ["m.gate_proj.base_layer", "m.up_proj"]},
        ),
        (["m.up_proj", "m.down_proj"], {}),
    ],
)
def test_two_or_more_siblings_are_fused_in_vllms_order(names, sets):
    assert fused_sets(names) == sets


def test_the_layers_that_vllm_fuses_share_their_global_scale(tmp_path):
    (model := llama().bfloat16()).save_pretrained(tmp_path / "source")
    with warnings.catch_warnings(action="error", category=UserWarning):
        checkpoints.convert(tmp_path / "source", tmp_path / "converted", "nvfp4")
        checkpoints.save(models.convert(model, "nvfp4"), tmp_path / "saved")
    unquantized = checkpoints.open(tmp_path / "source")
    for parts in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        names = [f"model.layers.1.{part}_proj.weight" for part in parts]
        expected = max(unquantized[name].float().abs().max() for name in names) / (6 * 448)
        for folder in ("converted", "saved"):
            assert all(
                checkpoints.open(tmp_path / folder)[n].global_scale == expected for n in names
            )
