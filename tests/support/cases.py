"""Problems for every operator, each with its answer in float64."""

import functools
from dataclasses import dataclass

import pytest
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
    ("e4m3fnuz", "fp8"), (db.Scheme("fp8", 128, "e8m0"), db.Scheme("fp8", (128, 128), "e8m0")),
    ("nvfp4", db.Scheme("fp4", (16, 16), "e4m3", global_scale=True)),
]  # fmt: skip
LAYER_PAIRS = [
    *[(name, name) for name in (BF16, "fp8", "fp8_row", "int8_row", "mxfp8", "mxfp4", "nvfp4")],
    *[(BF16, name) for name in ("fp8_row", "int4_group", "nvfp4")],
    ("fp8_group", "fp8_block"), (torch.float32, torch.float32), ("uint8", "int8_row"),
]  # fmt: skip
ATTENTION_KINDS = [BF16, torch.float16, torch.float32, "fp8", "e5m2", E4M3, "mxfp8", "nvfp4"]
CONV_PAIRS = [
    *[(dtype, dtype) for dtype in (BF16, torch.float16, torch.float32, torch.float64, torch.int8)],
    ("fp8", "fp8"), ("fp8", "fp8_row"), ("e5m2", E4M3), ("int8", "int8_row"), ("int8_row", "int8"),
    ("uint8", "int8_row"), (BF16, "fp8_row"), (BF16, "nvfp4"), ("mxfp8", "mxfp8"),
]  # fmt: skip


def exact(x):
    return x.dequantize(torch.float64) if isinstance(x, db.QuantizedTensor) else x.double()


@dataclass
class Case:
    function: callable
    operands: tuple
    options: dict
    # From the float64 operands to the result, and to the sum of the magnitudes of its terms.
    reference: callable

    @functools.cached_property
    def graph(self):
        return db.graph(self.function, *self.operands, **self.options)

    @property
    def fp8_step(self):
        """For `coarse`: attention's kernels on FP8 operands round through FP8 themselves."""
        if self.function is not db.attention or db.info(self.operands[2]).bits != 8:
            return 0
        return db.info(self.operands[2]).eps

    def _repr_pretty_(self, printer, cycle):
        printer.text(repr(self.graph))

    def run(self, device, **options):
        def move(x):
            return moved(x, device) if isinstance(x, torch.Tensor) else x

        operands, given = tree_map(move, (self.operands, self.options))
        return self.function(*operands, **given, **options)

    def assert_right(self, result, widened, coarse=0):
        """Within the rounding of the output, and of the operands if they were `widened`.

        `coarse` is the step of a narrow type that the kernel itself rounds through.
        """
        expected, size = self.reference(*[x if x is None else exact(x) for x in self.operands])
        if self.options.get("residual") is not None:
            expected = expected + self.options["residual"]
        slack = size * (2**-7 if widened else 2**-18) + 1e-6 + coarse * (size + size.max() / 64)
        y, *amax = result if self.options.get("return_amax") else [result]
        assert tuple(y.shape) == expected.shape
        if amax:
            assert (amax[0].cpu() - expected.abs().max()).abs() <= slack.max() * 1.2
        record, scale = db.info(y), self.options.get("out_scale", 1)
        if "out_scheme" in self.options:  # Half a step at the top of the row's largest block.
            assert y.scheme == PRESETS[self.options["out_scheme"]]
            top = expected.abs().amax(-1, keepdim=True) if y.scheme.block else expected.abs().max()
            slack = 1.2 * slack + top * (
                record.eps / 2 if record.kind == "float" else 1 / record.max
            )
        elif record.kind == "float":
            expected = expected.clamp(-record.max * scale, record.max * scale)
            slack = 1.2 * slack + record.eps * (expected.abs() + record.smallest_normal * scale)
        values = exact(y).cpu()
        assert ((values - expected).abs() <= slack).all()
        assert_same_size(values, expected, size, rounding_of(y) + coarse + 2**-7 * widened)


def rounding_of(y):
    """The relative error of rounding to the type of `y`. Integers under a scale lose the most."""
    record = db.info(y)
    return record.eps if record.kind == "float" else 16 / record.max


def assert_same_size(values, expected, size, rounding):
    """Bounds on single values let zeros pass where roundings are coarse. These two bounds do not.

    `size` is the sum of the magnitudes of each value's terms, which may cancel.
    """
    norm, count = expected.norm(), expected.count_nonzero()
    if count == 0:
        return
    cancellation = 2**-9 * size.norm() / norm
    assert (values - expected).norm() / norm <= 0.6 * rounding + cancellation + 1e-3
    gain = (values * expected).sum() / norm**2
    assert abs(gain - 1) <= 0.04 + (3 * rounding + cancellation) / count.sqrt()


def assert_float32_product(y, x, w, bias=0):
    """Sums are float32, and neither operand is rounded."""
    x, w = x.double(), w.dequantize(torch.float64)
    expected, size = x @ w.mT + bias, x.abs() @ w.abs().mT + abs(bias)
    slack = 2**-20 * size + torch.finfo(y.dtype).eps * expected.abs() + 1e-7
    assert ((y - expected).abs() <= slack).all()


def fused(product, activation=None, spread=lambda bias, b: bias):
    """The reference of activation(product + bias)."""

    def reference(a, b, bias=None):
        y, size = product(a, b), product(a.abs(), b.abs())
        if bias is not None:
            y, size = y + spread(bias, b), size + spread(bias, b).abs()
        return ACTIVATIONS[activation](y), size

    return reference


def moved(tensor, device):
    """On another device with the same strides and offset, which `to` would tidy."""
    storage = tensor.untyped_storage().to(device=torch.device(device))
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def operand(draw, kind, shape, axis, **options):
    # Magnitudes vary along every axis, so that a scale in the wrong place shows.
    x = torch.randn(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 999))))
    for n, size in enumerate(shape):
        x = x * (1.5 + torch.arange(size).mul(0.37 + n).sin()).view(-1, *[1] * (len(shape) - n - 1))
    if isinstance(kind, torch.dtype):
        return restrided(draw, db.cast(x * (1 + 9 * (kind == torch.int8)), kind))
    scheme = PRESETS.get(kind, kind)
    swizzle = getattr(scheme, "block", ()) in ((16,), (32,)) and draw(st.booleans())
    q = db.quantize(restrided(draw, x.bfloat16() + 0.5), kind, axis, swizzle=swizzle, **options)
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
    return Case(db.matmul, (a, b, bias), options, fused(torch.matmul, options.get("activation")))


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
    options |= geometry | {"groups": groups}
    reference = fused(product, options.get("activation"), lambda t, w: t.view(-1, *[1] * rank))
    return Case(db.conv_transpose if transposed else db.conv, (x, w, bias), options, reference)


def layer_operands(draw, pair, count):
    """An input, and weights for it."""
    leading = draw(st.sampled_from([(1,), (5,), (130,), (128,), (2, 3), (2, 1, 70), ()]))
    n, k = draw(st.sampled_from([128, 32, 96, 20])), draw(st.sampled_from([128, 256, 96, 40]))
    weights = [
        operand(draw, pair[1], (n, k), (0, 1) if "block" in str(pair[1]) else -1)
        for _ in range(count)
    ]
    return operand(draw, pair[0], (*leading, k), -1), *weights


def quantized_output(draw, largest):
    scheme = draw(st.sampled_from([None, "mxfp8", "nvfp4", "nvfp4", "mxfp4", "fp8_row", "fp8"]))
    if scheme is None:
        return {}
    fixed = scheme in ("nvfp4", "fp8") and draw(st.booleans())
    return {"out_scheme": scheme} | ({"out_scale": float(largest) / 440} if fixed else {})


@st.composite
def linears(draw, pair):
    x, w = layer_operands(draw, pair, 1)
    bias = operand(draw, BF16, w.shape[:1], -1) if draw(st.booleans()) else None
    options = {"activation": draw(st.sampled_from(list(ACTIVATIONS)))}
    reference = fused(functional.linear, options["activation"])
    if draw(st.booleans()):
        options["residual"] = operand(draw, BF16, (*x.shape[:-1], w.shape[0]), -1)
    options |= quantized_output(draw, 20 + reference(exact(x), exact(w))[0].abs().max())
    return Case(db.linear, (x, w, bias), options, reference)


@st.composite
def gated_layers(draw, pair):
    operands, activation = layer_operands(draw, pair, 2), draw(st.sampled_from(list(ACTIVATIONS)))

    def reference(x, gate, up):
        (a, of_a), (b, of_b) = (
            fused(functional.linear, activation)(x, gate),
            fused(functional.linear)(x, up),
        )
        return a * b, a.abs() * of_b + b.abs() * of_a + of_a * of_b * 2**-7

    options = quantized_output(draw, 1 + reference(*map(exact, operands))[0].abs().max())
    return Case(db.gated_linear, operands, options | {"activation": activation}, reference)


@st.composite
def expert_layers(draw, pair):
    counts = draw(st.lists(st.sampled_from([0, 1, 3, 128, 130]), min_size=1, max_size=4))
    rows = max(sum(counts) + draw(st.sampled_from([0, 0, 2])), 1)
    n, k = draw(st.sampled_from([128, 32, 20])), draw(st.sampled_from([128, 96, 40]))
    x = operand(draw, pair[0], (rows, k), -1)
    axis = (1, 2) if "block" in str(pair[1]) else -1
    w = operand(draw, pair[1], (len(counts), n, k), axis, batch_dims=draw(st.integers(0, 1)))
    offsets = torch.tensor(counts).cumsum(0).to(draw(st.sampled_from([torch.int32, torch.int64])))
    bias = operand(draw, BF16, (len(counts), n), -1) if draw(st.booleans()) else None
    activation = draw(st.sampled_from([None, None, "silu"]))

    def reference(x, w, offsets, bias):
        *parts, rest = x.split([*counts, rows - sum(counts)])
        added = [None] * len(counts) if bias is None else bias
        results = [
            fused(functional.linear, activation)(*each)
            for each in zip(parts, w, added, strict=True)
        ]
        return [
            torch.cat([*each, rest.new_zeros(len(rest), n)]) for each in zip(*results, strict=True)
        ]

    return Case(db.grouped_linear, (x, w, offsets, bias), {"activation": activation}, reference)


@st.composite
def attentions(draw, kind):
    batch, heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    queries, more = draw(st.sampled_from([1, 1, 2, 37, 130])), draw(st.sampled_from([0, 1, 100]))
    size, causal = (
        draw(st.sampled_from([64, 32, 40, 256])),
        draw(st.sampled_from([False, True, "bottom_right"])),
    )
    q = operand(draw, kind, (batch, heads * group, queries, size), -1)
    k, v = (
        operand(draw, kind, (batch, heads, queries + more, size), axis)
        for axis in (-1, draw(st.sampled_from([-1, -2])))
    )
    scale = draw(st.sampled_from([None, 0.01]))

    def reference(q, k, v):
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        scores = q @ k.mT * (scale or size**-0.5)
        if causal:
            unseen = torch.ones_like(scores).triu(1 + more * (causal == "bottom_right")).bool()
            scores = scores.masked_fill(unseen, -torch.inf)
        # An error in a score is a relative error in its weight.
        spread = 1 + (q.abs() @ k.abs().mT).amax(-1, keepdim=True) * (scale or size**-0.5) / 8
        return scores.softmax(-1) @ v, scores.softmax(-1) @ v.abs() * spread

    return Case(db.attention, (q, k, v), {"is_causal": causal, "scale": scale}, reference)


def every_problem():
    """For pytest.mark.parametrize."""
    kinds = [(matmuls, PAIRS), (convolutions, CONV_PAIRS), (attentions, ATTENTION_KINDS)]
    kinds += [(problems, LAYER_PAIRS) for problems in (linears, gated_layers, expert_layers)]
    return [
        pytest.param(
            problems(pair), id=f"{problems.__name__}-{pair}".replace("'", "").replace("torch.", "")
        )
        for problems, pairs in kinds
        for pair in pairs
    ]


def meta(kind, *shape, **options):
    x = torch.empty(shape, dtype=BF16, device="meta")
    return x.to(kind) if isinstance(kind, torch.dtype) else db.quantize(x, kind, **options)
