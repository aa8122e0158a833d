"""Runs a cuDNN graph's own JSON on raw bytes, the way cuDNN would read them.

It shares no code with the package: values are decoded by ml_dtypes, and laid out by the dims,
strides and reordering in the JSON alone.
"""

import json
import struct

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
NIBBLES = "FP4_E2M1", "INT4"
POINTWISE = {
    "MUL": torch.mul, "ADD": torch.add, "IDENTITY": torch.clone, "RELU_FWD": torch.relu,
    "GELU_FWD": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "GELU_APPROX_TANH_FWD": lambda x: functional.gelu(x, approximate="tanh"),
    "SWISH_FWD": lambda x: x * x.sigmoid(),
}  # fmt: skip


def memory(buffer, spec, packed=False):
    """The elements from the buffer's address to the end of its allocation."""
    assert buffer.data_ptr() % 16 == 0, f"{spec['name']} is misaligned"
    storage = buffer.untyped_storage()
    raw = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    raw = raw[buffer.data_ptr() - storage.data_ptr() :]
    if spec["data_type"] in NIBBLES and not packed:
        raw = np.stack([raw & 15, raw >> 4], -1).ravel()
    dtype = np.dtype(TYPES[spec["data_type"]])
    return raw[: len(raw) // dtype.itemsize * dtype.itemsize].view(dtype)


def offsets(spec):
    if spec["name"] == "v.scale" and spec["reordering_type"] == "F8_128x4":
        # Attention tiles these as one matrix, whose columns run through all batches and heads.
        batch, heads, blocks, size = spec["dim"]
        columns = batch * heads * blocks
        whole = spec | {"name": "", "dim": [columns, size], "stride": [1, columns]}
        return offsets(whole).reshape(spec["dim"])
    index, strides = np.indices(spec["dim"]), spec["stride"]
    if spec["reordering_type"] == "NONE":
        return np.tensordot(strides, index, 1)
    assert spec["reordering_type"] == "F8_128x4"
    down, across = (-2, -1) if strides[-1] == 1 else (-1, -2)
    rows, columns = spec["dim"][down], spec["dim"][across]
    assert rows % 128 == columns % 4 == 0 and strides[down] == columns, "scales are not padded"
    m, k = index[down], index[across]
    tile = m // 128 * (columns // 4) + k // 4
    start = sum(stride * place for stride, place in zip(strides[:-2], index[:-2], strict=True))
    return start + tile * 512 + m % 32 * 16 + m % 128 // 32 * 4 + k % 4


def rounded(x, data_type):
    if data_type.startswith("FP"):  # The GPU's conversion saturates.
        top = float(ml_dtypes.finfo(TYPES[data_type]).max)
        x = x.clamp(-top, top)
    return x.numpy().astype(TYPES[data_type])


def dequantize(node, x, scale):
    for axis, size in zip((-2, -1), node["block_size"], strict=True):
        scale = scale.repeat_interleave(size, axis).narrow(axis, 0, x.shape[axis])
    return x * scale


def quantize(node, x, element, scale_spec):
    """The scale is the largest magnitude over the element's, rounded up if it is a power of two."""
    assert node["axis"] == 2
    blocks = x.unflatten(2, (-1, node["block_size"]))
    scale = blocks.abs().amax(3) / float(ml_dtypes.finfo(TYPES[element]).max)
    if scale_spec["data_type"] == "FP8_E8M0":
        scale = scale.log2().ceil().clamp(min=-127).exp2()
    scale = torch.from_numpy(rounded(scale, scale_spec["data_type"]).astype(np.float64))
    padded = torch.ones(scale_spec["dim"], dtype=torch.float64)
    padded[:, : x.shape[1], : scale.shape[2]] = scale
    return {"Y": (blocks / scale[..., None]).nan_to_num(0).flatten(2), "scale": padded}


def multiply_by_expert(node, tokens, weights, starts):
    """The last expert takes all the rows that are left."""
    assert node["mode"] == "NONE" and len(starts) == len(weights)
    edges = [*starts.flatten().long().tolist(), tokens.shape[1]]
    assert edges == sorted(edges) and edges[0] == 0
    spans = zip(edges, edges[1:], weights, strict=False)
    return torch.cat([tokens[:, start:end] @ w for start, end, w in spans], 1)


def attend(node, inputs):
    """Rows of padding come out as NaN, so that any use of them shows."""
    q, k, v = (inputs[name] for name in "QKV")
    k = k if node["implementation"] == "COMPOSITE" else k.mT
    if node["tag"] == "SDPA_MXFP8_FWD":
        blocks = {"Q": (q, [1, 32]), "K": (k, [32, 1]), "V": (v, [32, 1])}
        q, k, v = (
            dequantize({"block_size": size}, x, inputs[f"Descale_{name}"])
            for name, (x, size) in blocks.items()
        )
    elif node["tag"] == "SDPA_FP8_FWD":
        q, k, v = (x * inputs[f"Descale_{name}"] for name, x in zip("QKV", (q, k, v), strict=True))
        v = v * inputs["Descale_S"] * inputs["Scale_S"] * inputs["Scale_O"]
        assert inputs["Scale_S"] <= 448, "a probability of 1 would saturate"
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    row, column = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[3])
    queries, keys = inputs.get("SEQ_LEN_Q", q.shape[2]), inputs.get("SEQ_LEN_KV", k.shape[3])
    seen = column < keys
    v = v.masked_fill(~seen.view(-1, 1, len(column), 1), 0)  # Keys past a length are not read.
    if node.get("right_bound") is not None:
        shift = keys - queries if node["diagonal_alignment"] == "BOTTOM_RIGHT" else 0
        seen = seen & (column <= row + shift + node["right_bound"])
    (scale,) = struct.unpack(">f", bytes.fromhex(node["attn_scale_value"]))
    y = (q @ k * scale).masked_fill(~seen, -torch.inf).softmax(-1) @ v
    y = y.masked_fill(~seen.any(-1, keepdim=True), 0)
    return {"O": y.masked_fill(row >= queries, torch.nan)}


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
    if node["tag"] == "MOE_GROUPED_MATMUL":
        names = "Token", "Weight", "FirstTokenOffset"
        return multiply_by_expert(node, *[inputs[name] for name in names])
    assert node["compute_data_type"] in ("FLOAT", "INT32", "DOUBLE"), "a narrow accumulator"
    if node["tag"] == "MATMUL":
        return torch.matmul(inputs["A"], inputs["B"])
    if node["tag"] == "CONV_FPROP":
        return convolve(node, inputs["X"], inputs["W"])
    assert node["tag"] == "CONV_DGRAD"
    with torch.enable_grad():
        x = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(convolve(node, x, inputs["W"]), x, inputs["DY"])[0]


def tensors(graph):
    specs = graph["tensors"]
    return list(specs.values() if isinstance(specs, dict) else specs)


def parsed(pygraph):
    """The JSON of a graph whose operation graph is built."""
    pygraph.key()  # Until something needs it, the frontend does not hand attention to cuDNN.
    return json.loads(repr(pygraph))


def override(graph, override_uids=(), override_shapes=(), override_strides=()):
    """What a launch with shape overrides sees. cuDNN works out the virtual tensors itself."""
    given = dict(
        zip(override_uids, zip(override_shapes, override_strides, strict=True), strict=True)
    )
    for spec in tensors(graph) if given else ():
        spec["dim"], spec["stride"] = (None, None) if spec["is_virtual"] else given[spec["uid"]]


def store(buffer, spec, values, is_reduction):
    places = offsets(spec)
    assert len(np.unique(places)) == places.size, "the output overlaps itself"
    room = memory(buffer, spec)
    room[places] = np.maximum(room[places], values) if is_reduction else values
    if spec["data_type"] in NIBBLES:
        codes = room.view(np.uint8)
        memory(buffer, spec, packed=True).view(np.uint8)[:] = codes[::2] | codes[1::2] << 4


def interpret(graph, buffers):
    """`graph` is the parsed JSON, and `buffers` maps uids to tensors. Writes the outputs."""
    specs = {spec["uid"]: spec for spec in tensors(graph) if spec.get("pass_by_value") is None}
    assert set(buffers) == {uid for uid, spec in specs.items() if not spec["is_virtual"]}
    values, experts = {}, None

    def value(uid):
        if uid not in values:
            found = memory(buffers[uid], specs[uid])[offsets(specs[uid])]
            values[uid] = torch.from_numpy(found.astype(np.float64))
        return values[uid]

    for node in graph["nodes"]:
        inputs = {name: value(uid) for name, uid in node["inputs"].items() if uid in specs}
        outputs = {name: specs[uid] for name, uid in node["outputs"].items()}
        if node["tag"] == "MOE_GROUPED_MATMUL":
            rows = torch.arange(inputs["Token"].shape[1], dtype=torch.float64)
            experts = torch.searchsorted(inputs["FirstTokenOffset"].flatten(), rows, right=True) - 1
        elif node["tag"] == "POINTWISE" and experts is not None:
            # After a grouped product, a tensor's batch axis counts the experts.
            inputs = {name: x if len(x) == 1 else x[experts, 0][None] for name, x in inputs.items()}
        if node["tag"].startswith("SDPA"):
            results = attend(node, inputs)
        elif node["tag"] == "BLOCK_SCALE_QUANTIZE":
            results = quantize(node, inputs["X"], outputs["Y"]["data_type"], outputs["scale"])
        else:
            results = {name: evaluate(node, inputs, spec["dim"]) for name, spec in outputs.items()}
        for name, result in results.items():
            spec = outputs[name]
            assert spec["dim"] in (None, list(result.shape)), f"{node['name']} has other dims"
            stored = rounded(result, spec["data_type"])
            values[spec["uid"]] = torch.from_numpy(stored.astype(np.float64))
            if not spec["is_virtual"]:
                store(buffers[spec["uid"]], spec, stored, node["tag"] == "REDUCTION")
