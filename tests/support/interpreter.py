"""Runs a cuDNN graph's own JSON on raw bytes, the way cuDNN would read them.

It shares no code with the package: values are decoded by ml_dtypes, and laid out by the dims,
strides and reordering in the JSON alone.
"""

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

TYPES = {
    "DOUBLE": np.float64, "FLOAT": np.float32, "HALF": np.float16, "BFLOAT16": ml_dtypes.bfloat16,
    "FP8_E4M3": ml_dtypes.float8_e4m3fn, "FP8_E5M2": ml_dtypes.float8_e5m2,
    "FP8_E8M0": ml_dtypes.float8_e8m0fnu, "FP4_E2M1": ml_dtypes.float4_e2m1fn,
    "INT4": ml_dtypes.int4, "INT8": np.int8, "UINT8": np.uint8, "INT32": np.int32,
}  # fmt: skip
POINTWISE = {
    "MUL": torch.mul, "ADD": torch.add, "IDENTITY": torch.clone, "RELU_FWD": torch.relu,
    "GELU_FWD": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "GELU_APPROX_TANH_FWD": lambda x: functional.gelu(x, approximate="tanh"),
    "SWISH_FWD": lambda x: x * x.sigmoid(),
}  # fmt: skip


def memory(buffer, spec):
    """The elements from the buffer's address to the end of its allocation."""
    assert buffer.data_ptr() % 16 == 0, f"{spec['name']} is misaligned"
    storage = buffer.untyped_storage()
    raw = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    raw = raw[buffer.data_ptr() - storage.data_ptr() :]
    if spec["data_type"] in ("FP4_E2M1", "INT4"):
        raw = np.stack([raw & 15, raw >> 4], -1).ravel()
    dtype = np.dtype(TYPES[spec["data_type"]])
    return raw[: len(raw) // dtype.itemsize * dtype.itemsize].view(dtype)


def offsets(spec):
    index, strides = np.indices(spec["dim"]), spec["stride"]
    if spec["reordering_type"] == "NONE":
        return np.tensordot(strides, index, 1)
    assert spec["reordering_type"] == "F8_128x4"
    down, across = (1, 2) if strides[2] == 1 else (2, 1)
    rows, columns = spec["dim"][down], spec["dim"][across]
    assert rows % 128 == columns % 4 == 0 and strides[down] == columns, "scales are not padded"
    m, k = index[down], index[across]
    tile = m // 128 * (columns // 4) + k // 4
    return index[0] * strides[0] + tile * 512 + m % 32 * 16 + m % 128 // 32 * 4 + k % 4


def rounded(x, data_type):
    if data_type.startswith("FP8"):  # The card's conversion saturates.
        top = float(ml_dtypes.finfo(TYPES[data_type]).max)
        x = x.clamp(-top, top)
    return x.numpy().astype(TYPES[data_type])


def dequantize(node, x, scale):
    for axis, size in zip((1, 2), node["block_size"], strict=True):
        scale = scale.repeat_interleave(size, axis).narrow(axis, 0, x.shape[axis])
    return x * scale


def convolve(node, x, w):
    assert node["math_mode"] == "CROSS_CORRELATION"
    margins = zip(node["pre_padding"][::-1], node["post_padding"][::-1], strict=True)
    x = functional.pad(x, [n for pair in margins for n in pair])
    conv = {4: functional.conv2d, 5: functional.conv3d}[x.dim()]
    return conv(x, w, None, node["stride"], 0, node["dilation"], x.shape[1] // w.shape[1])


def evaluate(node, inputs, shape):
    if node["tag"] == "POINTWISE":
        return POINTWISE[node["mode"]](*[inputs[key] for key in sorted(inputs)])
    if node["tag"] == "BLOCK_SCALE_DEQUANTIZE":
        return dequantize(node, inputs["X"], inputs["scale"])
    if node["tag"] == "REDUCTION":
        assert node["mode"] == "AMAX"
        return inputs["X"].abs().max().expand(shape)
    assert node["compute_data_type"] in ("FLOAT", "INT32", "DOUBLE"), "a narrow accumulator"
    if node["tag"] == "MATMUL":
        return torch.matmul(inputs["A"], inputs["B"])
    if node["tag"] == "CONV_FPROP":
        return convolve(node, inputs["X"], inputs["W"])
    assert node["tag"] == "CONV_DGRAD"
    with torch.enable_grad():
        x = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(convolve(node, x, inputs["W"]), x, inputs["DY"])[0]


def interpret(graph, buffers):
    """`graph` is the parsed JSON, and `buffers` maps uids to tensors. Writes the outputs."""
    specs = graph["tensors"]
    specs = {spec["uid"]: spec for spec in (specs.values() if isinstance(specs, dict) else specs)}
    assert set(buffers) == {uid for uid, spec in specs.items() if not spec["is_virtual"]}
    values = {}

    def value(uid):
        if uid not in values:
            found = memory(buffers[uid], specs[uid])[offsets(specs[uid])]
            values[uid] = torch.from_numpy(found.astype(np.float64))
        return values[uid]

    for node in graph["nodes"]:
        (uid,) = node["outputs"].values()
        spec = specs[uid]
        result = evaluate(node, {k: value(v) for k, v in node["inputs"].items()}, spec["dim"])
        assert list(result.shape) == spec["dim"], f"{node['name']} has other dims than declared"
        stored = rounded(result, spec["data_type"])
        values[uid] = torch.from_numpy(stored.astype(np.float64))
        if not spec["is_virtual"]:
            room, places = memory(buffers[uid], spec), offsets(spec)
            assert len(np.unique(places)) == places.size, "the output overlaps itself"
            room[places] = (
                np.maximum(room[places], stored) if node["tag"] == "REDUCTION" else stored
            )
