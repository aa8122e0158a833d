"""Matmul and convolution problems, each with its answer in float64."""

import functools
from dataclasses import dataclass, field

import torch
from hypothesis import strategies as st
from strategies import restrided
from torch.nn import functional
from torch.utils._pytree import tree_map

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
PAIRS = [
    *[(name, name) for name in PRESETS],
    *[(BF16, name) for name in PRESETS],
    *[(dtype, dtype) for dtype in (BF16, torch.float16, torch.float32, torch.float64, E4M3)],
    (torch.int8, torch.int8), (torch.float16, "int4_group"), (torch.float32, "fp8_row"),
    ("e5m2", "fp8_row"), ("fp8", torch.float8_e5m2), ("uint8", "int8_row"), ("int8_row", BF16),
    (db.Scheme("int8", -1, zero_point=True), db.Scheme("uint8", -1, zero_point=True)),
    (db.Scheme("fp8", 128), "fp8_block"), (db.Scheme("e5m2", 32, "e8m0"), "mxfp8"),
    (db.Scheme("fp4", 16, "fp8"), "nvfp4"), ("mxfp8", "mxfp4"), ("fp8", "int8"),
    ("e4m3fnuz", "fp8"),
]  # fmt: skip
CONV_PAIRS = [
    *[(dtype, dtype) for dtype in (BF16, torch.float16, torch.float32, torch.float64, torch.int8)],
    ("fp8", "fp8"), ("fp8", "fp8_row"), ("e5m2", E4M3), ("int8", "int8_row"), ("int8_row", "int8"),
    ("uint8", "int8_row"), (BF16, "fp8_row"), (BF16, "nvfp4"), ("mxfp8", "mxfp8"),
]  # fmt: skip


def exact(x):
    return x.dequantize(torch.float64) if isinstance(x, db.QuantizedTensor) else x.double()


@dataclass
class Case:
    operands: tuple
    options: dict
    product: callable = torch.matmul
    build: callable = db.matmul_graph
    graph: db.Graph = field(init=False)

    def __post_init__(self):
        self.graph = self.build(*self.operands, **self.options)

    def run(self, device):
        operands = tree_map(lambda t: t if t is None else moved(t, device), self.operands)
        return self.graph(*operands, out_scale=self.options.get("out_scale"))

    def assert_right(self, result, widened):
        """Within the rounding of the output, and of the operands if they were `widened`."""
        a, b, bias = (None if x is None else exact(x) for x in self.operands)
        expected, size = self.product(a, b), self.product(a.abs(), b.abs())
        if bias is not None:
            bias = bias if self.product is torch.matmul else bias.view(-1, *[1] * (b.dim() - 2))
            expected, size = expected + bias, size + bias.abs()
        expected = ACTIVATIONS[self.options.get("activation")](expected)
        slack = size * (2**-7 if widened else 2**-18) + 1e-6
        y, *amax = result if self.options.get("return_amax") else [result]
        if amax:
            assert (amax[0].cpu() - expected.abs().max()).abs() <= slack.max() * 1.2
        record, scale = db.info(y), self.options.get("out_scale", 1)
        if record.kind == "float":
            expected = expected.clamp(-record.max * scale, record.max * scale)
            slack = 1.2 * slack + record.eps * (expected.abs() + record.smallest_normal * scale)
        assert tuple(y.shape) == expected.shape
        assert ((exact(y).cpu() - expected).abs() <= slack).all()


def moved(tensor, device):
    """On another device with the same strides and offset, which `to` would tidy."""
    storage = tensor.untyped_storage().to(device=torch.device(device))
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def operand(draw, kind, shape, axis):
    # Magnitudes vary along every axis, so that a scale in the wrong place shows.
    x = torch.randn(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 999))))
    for n, size in enumerate(shape):
        x = x * (1.5 + torch.arange(size).mul(0.37 + n).sin()).view(-1, *[1] * (len(shape) - n - 1))
    if isinstance(kind, torch.dtype):
        return restrided(draw, db.cast(x * (1 + 9 * (kind == torch.int8)), kind))
    scheme = PRESETS.get(kind, kind)
    swizzle = getattr(scheme, "block", ()) in ((16,), (32,)) and draw(st.booleans())
    q = db.quantize(restrided(draw, x.bfloat16() + 0.5), kind, axis, swizzle=swizzle)
    if db.info(q).bits == 8 and draw(st.booleans()):
        q = tree_map(lambda t: restrided(draw, t) if t.dim() else t, q)
    return q


def epilogue(draw, pair, bias_shapes):
    if pair[0] == torch.int8 and draw(st.booleans()):
        return None, {}
    shape = draw(st.sampled_from([None, *bias_shapes]))
    dtype = draw(st.sampled_from([BF16, torch.float32]))
    bias = None if shape is None else operand(draw, dtype, shape or (1,), -1).reshape(shape)
    outputs = [{"out_dtype": torch.float32}] * 3 + [{"out_dtype": E4M3, "out_scale": 0.25}]
    outputs += [{"out_dtype": BF16} if pair[0] == torch.int8 else {}]
    options = dict(draw(st.sampled_from(outputs)))
    options["activation"] = draw(st.sampled_from([None, *ACTIVATIONS]))
    return bias, options | {"return_amax": draw(st.integers(0, 4)) == 0}


@st.composite
def matmuls(draw, pair):
    m, n = (draw(st.sampled_from([1, 3, 16, 128, 130, 256])) for _ in "mn")
    k = draw(st.sampled_from([128, 256, 128, 1, 7, 16, 40, 96]))
    batches = [(), (), (), (1,), (2,), (3, 1), (3, 2)]
    shapes = [(*draw(st.sampled_from(batches)), m, k), (*draw(st.sampled_from(batches)), k, n)]
    shapes = [shape if draw(st.integers(0, 7)) < 7 else (k,) for shape in shapes]
    # Now and then, an operand is quantized along the wrong axis.
    axes = [axis if draw(st.integers(0, 9)) < 9 else 0 for axis in (-1, -min(2, len(shapes[1])))]
    a, b = (operand(draw, *arguments) for arguments in zip(pair, shapes, axes, strict=True))
    out = tuple(torch.matmul(*[torch.empty(shape, device="meta") for shape in shapes]).shape)
    bias, options = epilogue(draw, pair, [out[-1:], out[-1:], out, (), (*out[:-1], 1)[: len(out)]])
    return Case((a, b, bias), options)


@st.composite
def convolutions(draw, pair):
    rank, transposed = draw(st.integers(1, 3)), draw(st.booleans())

    def sizes(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    groups = draw(st.sampled_from([1, 1, 2]))
    inputs, outputs = (draw(st.sampled_from([1, 3, 16])) * groups for _ in "io")
    geometry = {"stride": sizes(1, 3), "padding": sizes(0, 2), "dilation": sizes(1, 2)}
    if transposed:
        most = map(max, geometry["stride"], geometry["dilation"])
        geometry["output_padding"] = tuple(draw(st.integers(0, n - 1)) for n in most)
    elif draw(st.integers(0, 3)) == 3:
        geometry |= {"stride": 1, "padding": "same"}
    batch = draw(st.sampled_from([(2,), (1,), ()]))
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)

    def axis(kind, summed):
        return summed if "row" in str(kind) else summed[0]

    x_axes = axis(pair[0], tuple(range(-rank - 1, 0)))
    x = operand(draw, pair[0], (*batch, inputs, *sizes(5, 7)), x_axes)
    w_axes = axis(pair[1], (int(not transposed), *range(2, rank + 2)))
    w = operand(draw, pair[1], (*channels, *sizes(1, 3)), w_axes)
    bias, options = epilogue(draw, pair, [(outputs,)])
    function = getattr(functional, f"conv{'_transpose' * transposed}{rank}d")
    product = functools.partial(function, groups=groups, **geometry)
    options |= geometry | {"groups": groups, "transposed": transposed}
    return Case((x, w, bias), options, product, db.conv_graph)


def meta(kind, *shape, **options):
    x = torch.empty(shape, dtype=BF16, device="meta")
    return x.to(kind) if isinstance(kind, torch.dtype) else db.quantize(x, kind, **options)
