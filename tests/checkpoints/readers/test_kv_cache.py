"""A KV cache's scheme and scales, as checkpoints spell them."""

import json

import pytest
import torch
from checkpoint_cases import WINDOWS
from files import fp8, written
from networks import llama

from dtype_bridge import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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
