"""ComfyUI: one file, in which a tensor or the header gives each layer's format as JSON."""

import json

import pytest
import torch
from checkpoint_cases import weight_values
from files import fp4, fp8, read_layout, spread, written
from safetensors.torch import save_file
from torchao.prototype.mx_formats.utils import to_blocked

from dtype_bridge import checkpoints
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts import comfyui


def with_header(layers):
    return {"_quantization_metadata": json.dumps({"layers": layers})}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("as_bytes", [False, True])
def test_fp8_may_be_stored_as_bytes(dtype, as_bytes):
    codes = torch.randn(3, 5).to(dtype)
    name = str(dtype).removeprefix("torch.") if as_bytes else "float8_e4m3fn"  # A dtype overrules.
    tensors = {
        "fc.weight": codes.view(torch.uint8) if as_bytes else codes,
        "fc.weight_scale": torch.tensor(3.0),
    }
    read = read_layout(comfyui, tensors | {"fc.comfy_quant": described(format=name)})
    assert torch.equal(read["fc.weight"].dequantize(), codes.float() * 3)


def test_mxfp8_has_tiled_scales():
    codes, exponents = fp8(5, 96), torch.randint(120, 130, (5, 3), dtype=torch.uint8)
    tensors = {"fc.weight": codes, "fc.weight_scale": to_blocked(exponents)}
    read = read_layout(comfyui, tensors, metadata=with_header({"fc": {"format": "mxfp8"}}))
    scales = spread((exponents - 127.0).exp2(), (1, 32), codes.shape)
    assert torch.equal(read["fc.weight"].dequantize(), codes.float() * scales)


def test_the_header_describes_only_one_byte_weights_and_its_longest_name_counts():
    codes, scale = torch.ones(3, 5, dtype=torch.int8), torch.ones(())
    tensors = {"m.fc.bias": codes, "m.fc.weight": codes, "m.fc.weight_scale": scale}
    tensors |= {"norm.weight": torch.ones(5).half(), "unlisted.weight": fp8(3, 5)}
    metadata = with_header({"fc": "other", "m.fc": "int8_tensorwise", "norm": "other"})
    assert list(read_layout(comfyui, tensors, metadata=metadata)) == ["m.fc.weight"]
    assert read_layout(comfyui, tensors) == {}


@pytest.mark.parametrize(
    ("others", "header", "message"),
    [
        ({}, "{", "not valid JSON"),
        ({}, "[" * 100_000, "not valid JSON"),
        ({}, "[]", "no object of layers"),
        ({}, '{"layers": []}', "no object of layers"),
        (
            {},
            '{"layers": {"other": "nvfp4"}}',
            "^fc.weight: ComfyUI's format None is not supported",
        ),
        ({}, '{"layers": {"fc": ["nvfp4"]}}', r"format \['nvfp4'\] is not supported"),
        (
            {"fc.pre_quant_scale": torch.ones(1)},
            '{"layers": {"fc": "nvfp4"}}',
            "inputs are scaled first",
        ),
        ({"fc.comfy_quant": torch.ones(2)}, "{}", "^fc.weight: Its comfy_quant is not a short"),
        (
            {"fc.comfy_quant": torch.zeros(65537, dtype=torch.uint8)},
            "{}",
            "not a short run of bytes",
        ),
        ({"fc.comfy_quant": torch.zeros(65536, dtype=torch.uint8)}, "{}", "not valid JSON"),
    ],
    ids=range(10),
)
def test_a_damaged_description_is_refused(others, header, message):
    tensors = {"fc.weight": torch.ones(3, 5, dtype=torch.int8)} | others
    with pytest.raises(CheckpointError, match=message):
        read_layout(comfyui, tensors, metadata={"_quantization_metadata": header})


def test_comfyuis_oldest_fp8_is_scaled_and_its_marker_is_no_tensor(tmp_path):
    codes = fp8(8, 16)
    tensors = {"fc.weight": codes, "fc.scale_weight": torch.tensor(0.5), "scaled_fp8": fp8(2)}
    assert list(checkpoints.open(written(tmp_path, tensors))) == ["fc.weight"]
    assert torch.equal(weight_values(tmp_path), codes.float() / 2)


def described(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("where", ["tensor", "header"])
@pytest.mark.parametrize("shape", [(128, 64), (48, 96)])
def test_comfyuis_nvfp4_has_the_high_nibble_first_and_tiled_scales(tmp_path, where, shape):
    (data, low_first), scale = fp4(shape[0], shape[1] // 2), fp8(shape[0], shape[1] // 16)
    tensors = {"m.fc.weight": data, "m.fc.weight_scale_2": torch.tensor(0.25)}
    tensors["m.fc.weight_scale"] = to_blocked(scale).view(128, -1)
    header = {"_quantization_metadata": json.dumps({"layers": {"fc": "nvfp4"}})}
    if where == "tensor":
        tensors["m.fc.comfy_quant"], header = described(format="nvfp4"), None
    save_file(tensors, tmp_path / "a.safetensors", header)
    codes = low_first.unflatten(1, (-1, 2)).flip(2).flatten(1)
    expected = codes * scale.float().repeat_interleave(16, 1) / 4
    assert torch.equal(weight_values(tmp_path, "m.fc.weight"), expected)


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ({"format": "int8_tensorwise"}, None),
        ({"format": "int8_tensorwise", "convrot": True}, "convrot"),
        ({"format": "int8_tensorwise", "params": {"convrot": True}}, "convrot"),
        ({"format": "asym_w4a8_int8"}, "asym_w4a8_int8"),
        ({"format": "nvfp4"}, "said to be nvfp4"),
    ],
)
def test_comfyuis_int8_is_read_unless_it_is_rotated(tmp_path, said, message):
    codes, scale = torch.randint(-127, 127, (8, 256), dtype=torch.int8), torch.rand(8, 1)
    written(
        tmp_path,
        {"fc.weight": codes, "fc.weight_scale": scale, "fc.comfy_quant": described(**said)},
    )
    if message is None:
        assert torch.equal(weight_values(tmp_path), codes * scale)
    else:
        with pytest.raises(checkpoints.CheckpointError, match=message):
            checkpoints.open(tmp_path)
