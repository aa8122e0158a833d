"""ComfyUI: one file, in which a tensor or the header gives each layer's format as JSON."""

import json

import pytest
import torch
from checkpoint_cases import weight_values
from files import fp4, fp8, written
from safetensors.torch import save_file
from torchao.prototype.mx_formats.utils import to_blocked

from dtype_bridge import checkpoints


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
