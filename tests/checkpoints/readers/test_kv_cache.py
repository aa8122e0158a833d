"""A KV cache's scheme and scales, as checkpoints spell them."""

import json
import math

import pytest
import torch
from checkpoint_cases import WINDOWS, small_llama
from files import fp8, written
from networks import llama
from torch.testing import assert_close

from dtype_bridge import checkpoints
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.readers.kv_cache import (
    read_scale,
    scheme_for,
    scheme_of,
    stored_names,
)
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.inventory import Survey

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def with_cache(folder, block, tensors=None):
    return checkpoints.open(written(folder, tensors or {"a": torch.ones(1)}, block))


ONE_SCALE = {
    "type": "float",
    "num_bits": 8,
    "strategy": "tensor",
    "symmetric": True,
    "dynamic": False,
}


@pytest.mark.parametrize(
    ("block", "scheme"),
    [
        (None, None),
        ({"quant_algo": "FP8"}, None),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}, ONE_SCALE),
        ({"quant_algo": "FP8", "kv_cache_scheme": {"type": "float", "num_bits": 8}}, ONE_SCALE),
        ({"config_groups": {}, "kv_cache_scheme": {"num_bits": 4}}, {"num_bits": 4}),
    ],
)
def test_a_sources_scheme_is_kept_or_respelled(tmp_path, block, scheme):
    assert scheme_of(with_cache(tmp_path, block)) == scheme


@pytest.mark.parametrize(
    "scheme", ["NVFP4", "bf16", {"type": "int", "num_bits": 8}, {"type": "float", "num_bits": 4}]
)
def test_another_publishers_scheme_has_to_be_fp8(tmp_path, scheme):
    with pytest.raises(CheckpointError, match="cannot be written. Only FP8"):
        scheme_of(with_cache(tmp_path, {"quant_algo": "FP8", "kv_cache_scheme": scheme}))


@pytest.mark.parametrize(("count", "strategy"), [(1, "tensor"), (2, "attn_head"), (3, "attn_head")])
def test_several_scales_are_one_for_each_head(count, strategy):
    assert scheme_for({"k": torch.ones(1), "v": torch.ones(count)}) == ONE_SCALE | {
        "strategy": strategy
    }


def test_an_attention_needs_both_scales_under_either_name(tmp_path):
    model = small_llama(num_hidden_layers=3)
    first, second, third = (f"model.layers.{n}.self_attn" for n in range(3))
    expected = {
        first: {"k_scale": f"{first}.k_scale", "v_scale": f"{first}.v_scale"},
        third: {"k_scale": f"{third}.k_proj.k_scale", "v_scale": f"{third}.v_proj.v_scale"},
    }
    names = [*expected[first].values(), *expected[third].values(), f"{second}.k_scale"]
    names += [f"model.layers.0.mlp.{key}_scale" for key in "kv"]
    tensors = {name: torch.ones(1) for name in names}
    for scheme, found in ("FP8", expected), ("NVFP4", {}):
        checkpoint = with_cache(
            tmp_path, {"quant_algo": "FP8", "kv_cache_quant_algo": scheme}, tensors
        )
        assert stored_names(checkpoint, Survey(model), DiskNames(model)) == found


def test_a_scale_is_read_as_positive_and_finite_float32():
    assert_close(read_scale({"k": torch.tensor(0.5).half()}, "k"), torch.tensor([0.5]))
    for values in [], [1.0, 0.0], [-0.5], [1.0, math.inf]:
        with pytest.raises(CheckpointError, match="k is not a positive and finite"):
            read_scale({"k": torch.tensor(values)}, "k")


@pytest.mark.slow
def test_the_kv_caches_scales_are_made_applied_and_kept(tmp_path):
    model = llama().requires_grad_(False)
    model.save_pretrained(tmp_path / "source")
    checkpoints.convert(
        tmp_path / "source", tmp_path / "a", "fp8_row", kv_cache="fp8", calibration=WINDOWS
    )
    exact = model(torch.cat(WINDOWS)).past_key_values.layers[1]
    checkpoints.convert(tmp_path / "a", tmp_path / "b", "int8_row")
    checkpoints.save(checkpoints.from_pretrained(tmp_path / "b"), tmp_path / "c")

    config = json.loads((tmp_path / "c/config.json").read_text())["quantization_config"]
    assert config["kv_cache_scheme"]["num_bits"] == 8
    cached = checkpoints.from_pretrained(tmp_path / "c")(WINDOWS[0]).past_key_values.layers[1]
    for letter, name in ("k", "keys"), ("v", "values"):
        scale = checkpoints.open(tmp_path / "c")[f"model.layers.1.self_attn.{letter}_scale"]
        assert float(scale) == pytest.approx(float(getattr(exact, name).abs().max()) / 448, 1e-5)
        codes = getattr(cached, name) / scale
        torch.testing.assert_close(codes, codes.to(torch.float8_e4m3fn).float())


def test_modelopts_kv_cache_is_kept_as_compressed_tensors_spells_it(tmp_path):
    from compressed_tensors.quantization import QuantizationArgs

    tensors = {"attn.k_proj.weight": fp8(8, 16), "attn.k_proj.weight_scale": torch.tensor(2.0)}
    tensors["attn.k_proj.k_scale"] = torch.tensor(0.25)
    (source := tmp_path / "source").mkdir()
    written(source, tensors, {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"})
    checkpoints.convert(source, tmp_path / "out", "fp8_row")
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    scheme = QuantizationArgs(**config["kv_cache_scheme"])
    assert (scheme.type, scheme.num_bits, scheme.strategy) == ("float", 8, "tensor")
    assert checkpoints.open(tmp_path / "out")["attn.k_scale"] == 0.25
