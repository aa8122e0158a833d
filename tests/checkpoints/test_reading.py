import json
import os
import struct

import pytest
import torch
import transformers
from files import fp4, fp8, written
from helpers import ROOT
from networks import held_bytes
from safetensors.torch import save_file
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("config", [FP8, None])
@pytest.mark.parametrize("width", [64, 192, 576])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_fp8_blocks_may_be_ragged(tmp_path, width, config, dtype):
    codes, scale = fp8(192, width), 2.0 ** torch.randint(-8, 8, (2, -(-width // 128)))
    tensors = {
        "fc.weight": codes,
        "fc.weight_scale_inv": scale.to(dtype),
        "fc.bias": torch.ones(192),
    }
    checkpoint = checkpoints.open(written(tmp_path, tensors, config))
    assert list(checkpoint) == ["fc.bias", "fc.weight"]
    expected = codes.float() * torch.kron(scale, torch.ones(128, 128))[:192, :width]
    assert_close(db.linear(torch.eye(width), checkpoint["fc.weight"]).T, expected, rtol=0, atol=0)


def test_modelopt_scales_multiply(tmp_path):
    (data, values), scale, codes = fp4(8, 16), fp8(8, 2).float().abs(), fp8(8, 32)
    tensors = {
        "a.weight": data, "a.weight_scale": scale.to(codes.dtype),
        "a.weight_scale_2": torch.tensor(0.25), "a.input_scale": torch.tensor(0.5),
        "b.weight": codes, "b.weight_scale": torch.tensor(3.0), "b.input_scale": torch.tensor(2.0),
    }  # fmt: skip
    layers = {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "FP8"}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    checkpoint = checkpoints.open(written(tmp_path, tensors, config, "hf_quant_config.json"))
    expected = values * scale.repeat_interleave(16, 1) / 4
    assert torch.equal(checkpoint["a.weight"].dequantize(torch.float32), expected)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 8, bias=False) for name in "ab"})
    checkpoints.load(model, tmp_path)
    x = torch.randn(4, 32)
    assert_close(model.b(x), (x / 2).to(codes.dtype).float() * 2 @ codes.float().T * 3)
    assert_close(model.a(x), db.quantize(x, "nvfp4", scale=0.5).dequantize() @ expected.T)


def test_gpt_oss_loads_as_transformers_dequantizes_it(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16, "vocab_size": 50}
    config = transformers.GptOssConfig(
        num_hidden_layers=2,
        num_local_experts=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        **sizes,
    )
    tensors = transformers.GptOssForCausalLM(config).bfloat16().state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = fp4(experts, n, k // 32, 16)[0]
        tensors[f"{name}_scales"] = torch.randint(
            118, 122, (experts, n, k // 32), dtype=torch.uint8
        )
    config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    config.save_pretrained(source := tmp_path / "source")
    written(source, tensors)
    options = {
        "quantization_config": transformers.Mxfp4Config(dequantize=True),
        "dtype": "bfloat16",
    }
    theirs = transformers.GptOssForCausalLM.from_pretrained(source, **options)
    with torch.device("meta"):
        ours = transformers.GptOssForCausalLM(config).eval()
    checkpoints.load(ours.bfloat16(), source)
    assert held_bytes(ours) < 0.8 * held_bytes(theirs)
    tokens = torch.tensor([[1, 2, 3]])
    assert_close(ours(tokens).logits, theirs(tokens).logits, rtol=0.02, atol=0.01)
    checkpoints.convert(source, tmp_path / "unquantized", "bf16")
    assert_close(
        dict(checkpoints.open(tmp_path / "unquantized")), theirs.state_dict(), rtol=0, atol=0
    )
    with pytest.raises(checkpoints.CheckpointError, match="no Linear weight left.* only matrices"):
        checkpoints.convert(source, tmp_path / "other", "nvfp4")


def test_the_tensors_decide_over_the_config(tmp_path):
    tensors = {"weight_packed": fp4(8, 16)[0], "weight_scale": torch.ones(8, 1, dtype=torch.uint8)}
    with pytest.warns(UserWarning, match="is fp8_block, but its tensors are mxfp4"):
        assert checkpoints.open(written(tmp_path, tensors, FP8))["weight"].scheme.name == "mxfp4"


WORDS = {"weight_packed": torch.ones(4, 2, dtype=torch.int32), "weight_scale": torch.ones(4, 1)}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"fc.weight": fp8(4, 4)}, FP8, "fc.weight .* scale or data is missing"),
        ({"fc.weight_scale": torch.ones(1)}, None, "fc.weight_scale .* missing"),
        ({"weight_packed": fp4(4, 8)[0], "weight_scale": fp8(4, 1)}, None, "no global scale"),
        ({"weight": fp8(256, 256), "weight_scale_inv": torch.ones(4, 4)}, FP8, "config's blocks"),
        ({"weight": fp8(8, 8), "weight_scale": torch.ones(9, 9)}, None, "no block size"),
        ({"weight": fp8(8, 8), "weight_scale": torch.ones(0)}, None, "no block size"),
        ({"weight": fp8(8), "weight_scale": torch.ones(1)}, None, "cannot have shape"),
        (WORDS | {"weight_shape": torch.tensor([2**40, 2**40])}, None, "words are not"),
        (WORDS | {"weight_shape": torch.ones(999)}, None, "weight_shape"),
        (
            WORDS | {"weight_shape": torch.tensor([4, 8]), "weight_g_idx": torch.ones(8)},
            None,
            "reorders",
        ),
        ({"weight": torch.ones(1)}, {"quant_method": "hqq"}, "'hqq' is not supported"),
        ({"a.weight": torch.ones(4, 4, dtype=torch.int8)}, None, "a.weight .* scale or data"),
        ({"a.weight": fp8(4, 4), "a.my_scale": torch.ones(1)}, None, "layout is unknown"),
        ({"e.up_proj": fp8(2, 4, 4), "e.up_proj_scale": torch.ones(2)}, None, "layout is unknown"),
        ({"a.weight": fp4(8, 1)[0], "a.weight.absmax": torch.ones(1)}, None, "bitsandbytes"),
        ({"a.qweight": torch.ones(4, 4, dtype=torch.int32)}, None, "GPTQ or AWQ"),
    ],
)
def test_broken_layers_are_refused_on_opening(tmp_path, tensors, config, message):
    with pytest.raises(checkpoints.CheckpointError, match=message):
        checkpoints.open(written(tmp_path, tensors, config))


def with_a_shard(folder):
    (written(folder, {"a": torch.ones(1)}) / "model.safetensors").rename(
        folder / "shard.safetensors"
    )
    return folder


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../model.safetensors", "outside its folder"),
        ("/model.safetensors", "outside its folder"),
        ("absent.safetensors", "shard absent.safetensors, .* is missing"),
        ("shard.safetensors", "puts b in .* lacks it"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, file, message):
    index = {"weight_map": {"a": "shard.safetensors", "b": file}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(checkpoints.CheckpointError, match=message):
        checkpoints.open(with_a_shard(tmp_path))


def test_damaged_files_and_pickles_are_refused(tmp_path):
    file = written(tmp_path, {"a": torch.ones(100)}) / "model.safetensors"
    header = json.dumps(
        {"a": {"dtype": "U8", "shape": [0, 2**62], "data_offsets": [0, 0]}}
    ).encode()
    for content in (file.read_bytes()[:-1], b"", struct.pack("<Q", len(header)) + header):
        file.write_bytes(content)
        with pytest.raises(checkpoints.CheckpointError, match="truncated|absurd"):
            checkpoints.open(file)
    file.unlink()
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(checkpoints.CheckpointError, match="Pickled weights are not read"):
        checkpoints.open(tmp_path)


def test_what_version_1_stored_still_opens():
    # The sample holds these two rows, each exact in NVFP4 with a global scale of 7 / (6 x 448).
    row = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2) * 7 / 6
    q = checkpoints.open(ROOT / "tests/samples/checkpoint-v1")["0.weight"]
    assert_close(q.dequantize(torch.float32), torch.stack([row, -row / 2]))


@pytest.mark.parametrize("index", ["", "{", "[]", '{"weight_map": {}}'])
def test_a_damaged_or_empty_index_is_refused(tmp_path, index):
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(checkpoints.CheckpointError, match="index"):
        checkpoints.open(with_a_shard(tmp_path))


def test_a_missing_shard_is_noticed_with_no_index(tmp_path):
    for name in ("model-00001-of-00003", "model-00003-of-00003", "value_head"):
        save_file({name: torch.ones(1)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(checkpoints.CheckpointError, match="has 2 of 3"):
        checkpoints.open(tmp_path)


@pytest.mark.parametrize("change", ["truncated", "rewritten", "replaced", "removed"])
def test_a_file_that_changes_after_open_is_an_error(tmp_path, change):
    tensors = {"a": torch.ones(9999), "b": torch.ones(9999)}
    opened, file = checkpoints.open(written(tmp_path, tensors)), tmp_path / "model.safetensors"
    first, content = opened["a"], file.read_bytes()
    if change in ("replaced", "removed"):
        file.unlink()
    if change != "removed":
        file.write_bytes(content[:1000] if change == "truncated" else content[:-4] + bytes(4))
        os.utime(file, ns=(0, 0))  # A clock may not have ticked yet.
    with pytest.raises(checkpoints.CheckpointError, match="has changed"):
        opened["b"]
    assert torch.equal(first, tensors["a"])


@pytest.mark.parametrize("dtype", [torch.uint32, torch.uint16, torch.int64, torch.uint64])
def test_another_tools_codes_are_refused_in_any_integer(tmp_path, dtype):
    codes = torch.zeros(8, 4, dtype=dtype)
    save_file({"fc.weight": codes, "fc.scales": torch.ones(8, 1)}, tmp_path / "model.safetensors")
    with pytest.raises(checkpoints.CheckpointError, match="MLX" if dtype == torch.uint32 else "fc"):
        checkpoints.convert(tmp_path, tmp_path.parent / "out", "float16")
