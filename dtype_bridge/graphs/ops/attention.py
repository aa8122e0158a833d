"""attention: softmax(q k^T x scale) v, in 16 bits, FP8 or MXFP8."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.buckets import bucket
from dtype_bridge.graphs.ops.epilogue import check_factors
from dtype_bridge.graphs.ops.operator import (
    Arithmetic,
    Operand,
    Operands,
    Operator,
    Output,
    element_of,
    is_wide,
    widened,
)
from dtype_bridge.graphs.ops.parts import TILE, Part, cut, windows
from dtype_bridge.graphs.routes.cudnn.description import (
    Description,
    Member,
    Port,
    Written,
    dense_port,
)
from dtype_bridge.graphs.routes.cudnn.known_faults import attention_features
from dtype_bridge.graphs.routes.cudnn.lowering.operands import FAMILIES, codes_of, grid_of
from dtype_bridge.graphs.routes.cudnn.staging import Staged, constant, staged_operands
from dtype_bridge.graphs.runtime.dispatch import Call, public, register
from dtype_bridge.graphs.runtime.route import Widening
from dtype_bridge.tensors.layout import layout_of
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import PRESETS, Scheme
from dtype_bridge.tensors.storage import TORCH_DTYPES, WIDE_FLOATS, as_bytes, format_of, wide_float
from dtype_bridge.tensors.swizzle import padded_grid, swizzle_scales
from dtype_bridge.tensors.views import shapes

_MXFP8 = PRESETS["mxfp8"]
_PROBABILITY_SCALE = (
    256.0  # Probabilities are at most 1, and are rounded to FP8 between the products.
)


class Options(NamedTuple):
    causal: str | None  # The corner of the mask that its diagonal starts from, as cuDNN names it.
    scale: float | None
    out_dtype: str | None


def _output_dtype(options: Options, q: Operand) -> torch.dtype:
    if options.out_dtype is not None:
        return TORCH_DTYPES[options.out_dtype]
    return q.dtype if q.dtype in WIDE_FLOATS else torch.bfloat16


def _kind(factors: Operands) -> str | None:
    """The kernel that takes q, k and v as they are, if any card has one."""
    q, k, v = factors[:3]
    if all(map(is_wide, (q, k, v))):
        return "sdpa" if q.dtype.itemsize == 2 else None
    schemes = [getattr(x, "scheme", None) for x in (q, k, v)]
    if schemes == [_MXFP8] * 3 and (q.axis, k.axis) == (3, 3) and v.axis in (2, 3):
        return "sdpa_mxfp8"
    element = element_of(q).name
    by_tensor = FAMILIES.get(element) == "FP8" and all(
        element_of(x).name == element
        and scheme in (None, Scheme(element))
        and not getattr(x, "batch_dims", 0)
        for x, scheme in zip((q, k, v), schemes, strict=True)
    )
    return "sdpa_fp8" if by_tensor else None


def _lengthened(x: Any, length: int) -> Any:
    """Dense, with zeros at the end of the sequence."""

    def padded(tensor: Tensor, size: int) -> Tensor:
        if (
            tensor.shape[2] == size
            and tensor.is_contiguous()
            and tensor.data_ptr() % 16 == tensor.storage_offset() % 16 == 0
        ):
            return tensor.view(-1).view(tensor.shape)
        return shapes.on_bytes(
            tensor,
            lambda t: (
                functional.pad(t, (0, 0, 0, size - t.shape[2]))
                .contiguous()
                .view(-1)
                .view(*t.shape[:2], size, -1)
            ),
        )

    if not isinstance(x, QuantizedTensor):
        return padded(x, length)
    x, shape = shapes.retiled(x, None), torch.Size([*x.shape[:2], length, x.shape[3]])
    scale = (
        padded(x.scale, layout_of(shape, x.scheme, x.axis).grid[2]) if x.scheme.block else x.scale
    )
    return x._with(data=padded(x.data, length), scale=scale, shape=shape)


def _tiles(name: str, x: Staged, along_sequence: bool) -> tuple[Port, Staged]:
    def swizzled(scale: Tensor) -> Tensor:
        codes = as_bytes(scale)
        if not along_sequence:
            return swizzle_scales(codes)
        # These are tiled as one matrix: a row for each column of v, through every head in turn.
        whole_tiles = functional.pad(codes, (0, 0, 0, -codes.shape[2] % 4))
        return swizzle_scales(whole_tiles.flatten(0, 2).mT)

    scale = x.then(lambda q: shapes.retiled(q, None)).field("scale")
    batch, heads, *grid = scale.sample.mT.shape if along_sequence else scale.sample.shape
    port = dense_port(f"{name}.scale", "float8_e8m0fnu", (batch, heads, *padded_grid(*grid)), True)
    if along_sequence:
        shape, strides = ((*sizes[:2], sizes[3], sizes[2]) for sizes in (port.shape, port.strides))
        port = port._replace(shape=shape, strides=strides)
    return port, scale.then(swizzled)


class Attention(Operator):
    name = "attention"
    options = Options
    operands = "q", "k", "v", "lengths"  # The last is [2, batch], and only `padded` gives it.
    weights = "k", "v"

    def outputs(self, options: Options, operands: Operands) -> list[Output]:
        q, k, v, _ = operands
        check_factors([q, k, v])
        shapes = f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        if (
            (q.ndim, k.ndim, v.ndim) != (4, 4, 4)
            or k.shape[:3] != v.shape[:3]
            or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        ):
            raise ArgumentError(
                "q, k and v are [batch, heads, sequence, head size], with one batch, one head size "
                f"for q and k, and one sequence for k and v, but the shapes are {shapes}."
            )
        if k.shape[1] == 0 or q.shape[1] % k.shape[1] or q.shape[3] == 0:
            raise ArgumentError(
                f"The heads of q must be a multiple of those of k and v, and not empty: {shapes}."
            )
        if options.causal == "BOTTOM_RIGHT" and q.shape[2] > k.shape[2]:
            raise ArgumentError(f"With more queries than keys, the first would see none: {shapes}.")
        return [Output((*q.shape[:3], v.shape[3]), _output_dtype(options, q))]

    def fixed_sizes(self, operands: Operands) -> list[tuple[int, ...]]:
        return [(x.shape[1], x.shape[3]) for x in self.factors(operands)]

    def parts(self, options: Options, operands: Operands) -> Iterator[Part]:
        """Each is some queries of one head. As the last of the keys that they see, they need no
        larger mask than their own."""
        q, k, v, _ = operands
        batch, heads, queries, _ = q.shape
        keys, group = k.shape[2], heads // k.shape[1]
        places = zip(windows(batch, 1), windows(heads, 1), windows(queries, TILE), strict=True)
        for entry, head, rows in places:
            causal, seen = options.causal, keys
            if causal == "BOTTOM_RIGHT":
                seen = keys - queries + rows.stop
            elif causal == "TOP_LEFT" and rows.stop <= keys:
                causal, seen = "BOTTOM_RIGHT", rows.stop
            elif causal == "TOP_LEFT":  # Queries past the last key see them all.
                causal, rows = None, slice(max(rows.start, keys - 1), rows.stop)
            key_head = slice(head.start // group, head.start // group + 1)
            of_keys = {0: entry, 1: key_head, 2: slice(0, seen)}
            pieces = cut(q, {0: entry, 1: head, 2: rows}), cut(k, of_keys), cut(v, of_keys), None
            yield Part(options._replace(causal=causal), pieces, (entry, head, rows))

    def depth(self, options: Options, operands: Operands) -> int:
        return 1  # The scale brings the scores back to size 1.

    def tolerance(self, options: Options, operands: Operands) -> float:
        return 0 if all(map(is_wide, operands[:3])) else 2 * element_of(operands[0]).eps / 3

    def is_bare(self, options: Options, operands: Operands) -> bool:
        return True

    def compute(
        self, options: Options, operands: Operands, arithmetic: Arithmetic
    ) -> list[Operand]:
        q, k, v = (widened(x, arithmetic.dtype) for x in operands[:3])
        queries, keys, mask = q.shape[2], k.shape[2], None
        if options.causal == "BOTTOM_RIGHT" and 1 < queries < keys:
            mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        causal = options.causal == "TOP_LEFT" or (options.causal is not None and queries == keys)
        if q.is_meta:  # There torch would spell it out, where a card runs one kernel.
            y = q.new_ones(*q.shape[:3], v.shape[3])
        else:
            y = functional.scaled_dot_product_attention(
                q,
                k,
                v,
                mask,
                is_causal=causal,
                scale=options.scale,
                enable_gqa=q.shape[1] != k.shape[1],
            )
        return [widened(y, _output_dtype(options, operands[0])).contiguous()]

    def padded(self, options: Options, operands: Operands) -> Operands:
        """The keys grow at each step of decoding, so both sequences are rounded up, and masked."""
        q, k, v, lengths = operands
        if lengths is not None or _kind(operands) is None:
            return operands
        batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
        lengths = torch.empty(2, -(-batch // 4) * 4, dtype=torch.int32, device=q.device)
        lengths[0].fill_(queries)
        lengths[1].fill_(keys)
        return (
            _lengthened(q, bucket(queries)),
            *[_lengthened(x, max(bucket(keys), 128)) for x in (k, v)],
            lengths,
        )

    def trimmed(self, result: Any, output: Output) -> Any:
        return result[:, :, : output.shape[2]].contiguous()

    def lower(self, options: Options, samples: Operands, card: int) -> Iterator[Description]:
        q, k, v, lengths = staged_operands(samples)
        kind, output = _kind(samples), self.outputs(options, samples)[0]
        batch, heads, queries, size = q.sample.shape
        generations = {"sdpa": (8, 9, 10, 12), "sdpa_fp8": (9, 10, 12), "sdpa_mxfp8": (10,)}
        multiple = {"sdpa": 8, "sdpa_fp8": 16, "sdpa_mxfp8": 32}
        if (
            kind is None
            or card // 100 not in generations[kind]
            or size % multiple[kind]
            or output.shape[3] % multiple[kind]
        ):
            return
        element, causal = element_of(q.sample).name, options.causal
        if kind == "sdpa_fp8" and card < 1000 and causal == "BOTTOM_RIGHT" and queries > 1:
            return  # Hopper's FP8 kernel has no such mask.
        title = {"sdpa": element, "sdpa_fp8": "FP8", "sdpa_mxfp8": "MXFP8"}[kind]
        form = Description(kind, Widening.NONE, f"The card multiplies in {title}.", multiplies=kind)
        form.features = attention_features(kind != "sdpa", size, output.shape[3])

        # With one query row, the FP8 kernels do not build and the MXFP8 one kills the process. So
        # the heads that share a key head are posed as its rows, or else the row is given twice.
        posed = (batch, heads, queries)
        if queries == 1 and kind != "sdpa":
            causal = None if causal == "BOTTOM_RIGHT" else causal
            as_rows = heads > k.sample.shape[1] and causal is None
            posed = (
                (batch, k.sample.shape[1], heads // k.sample.shape[1])
                if as_rows
                else (batch, heads, 2)
            )

            def pose(t: Tensor) -> Tensor:
                return shapes.on_bytes(
                    t,
                    lambda b: (
                        b.reshape(*posed, -1) if as_rows else b.expand(*posed, -1)
                    ).contiguous(),
                )

            def posed_query(x: Any) -> Any:
                if not isinstance(x, QuantizedTensor):
                    return pose(x)
                x = shapes.retiled(x, None)
                scale = pose(x.scale) if x.scheme.block else x.scale
                return x._with(data=pose(x.data), scale=scale, shape=torch.Size([*posed, size]))

            q = form.share(q.then(posed_query), len(samples))
        if (
            kind == "sdpa_mxfp8" and v.sample.axis == 3
        ):  # The second product sums along the sequence.
            v = form.share(
                v.then(lambda x: quantize(x.dequantize(torch.float32), _MXFP8, 2)), len(samples)
            )
            form.reason += (
                " v is scaled again along the sequence; quantize it with axis=-2 to spare that."
            )

        inputs = [
            form.input(
                dense_port(name, element, x.sample.shape),
                codes_of(x).then(Tensor.contiguous).aligned(),
            )
            for name, x in zip("qkv", (q, k, v), strict=True)
        ]
        attributes: dict[str, Any] = {
            "attn_scale": size**-0.5 if options.scale is None else options.scale,
            "generate_stats": False,
        }
        named = {}
        if causal is not None:
            bound = "right_bound" if kind == "sdpa_fp8" else "diagonal_band_right_bound"
            attributes |= {bound: 0, "diagonal_alignment": Member("diagonal_alignment", causal)}
        if lengths.sample is not None:
            of_q = lengths.then(lambda t: t[0] if posed[2] == queries else t[0] * posed[2])
            named["seq_len_q"] = form.dense_input("q.lengths", of_q, (batch, 1, 1, 1))
            named["seq_len_kv"] = form.dense_input(
                "k.lengths", lengths.then(lambda t: t[1]), (batch, 1, 1, 1)
            )
            attributes["use_padding_mask"] = True

        written = (
            q.sample.dtype
            if kind == "sdpa"
            else output.dtype
            if output.dtype.itemsize == 2
            else torch.bfloat16
        )
        v_scale = grid_of(v) or constant(1.0)
        if kind == "sdpa_mxfp8":
            inputs += [
                form.input(*_tiles(name, x, name == "v"))
                for name, x in zip("qkv", (q, k, v), strict=True)
            ]
        elif kind == "sdpa_fp8":
            inputs += [
                form.scalar(f"{name}.scale", grid_of(x), 4)
                for name, x in zip("qkv", (q, k, v), strict=True)
            ]
            inputs.append(form.scalar("s.scale", constant(1 / _PROBABILITY_SCALE), 4))
            inputs.append(form.scalar("1/s.scale", constant(_PROBABILITY_SCALE), 4))
            if card // 100 != 10:  # The output is a mean of rows of v, so their scale holds it.
                written = TORCH_DTYPES[element]
                form.reason += " Its kernel rounds the output to FP8, under the scale of v."
            inputs.append(
                form.scalar(
                    "1/out.scale",
                    v_scale.then(torch.reciprocal) if written.itemsize == 1 else None,
                    4,
                )
            )
        shape = (*posed, output.shape[3])
        port, amax = (
            dense_port("out", format_of(written).name, shape),
            dense_port("", "float32", (1,) * 4),
        )
        results = [
            port,
            Port("", "float32"),
            *[amax] * {"sdpa": 0, "sdpa_fp8": 2, "sdpa_mxfp8": 1}[kind],
        ]
        form.outputs = [
            Written(port, form.call(kind, inputs, results, named, **attributes)[0], shape, written)
        ]

        def finish(buffers: list[Any], operands: Operands) -> list[Operand]:
            y = buffers[0]
            if y.itemsize == 1:
                y = assembled(
                    y,
                    v_scale.value(operands),
                    None,
                    None,
                    Scheme(written),
                    y.shape,
                    3,
                    output.dtype,
                    False,
                )
            y = widened(y, output.dtype)
            return [
                y.view(output.shape)
                if y.numel() == math.prod(output.shape)
                else y[:, :, :1].contiguous()
            ]

        if (shape, written) != output[:2]:
            form.then(finish)
        yield form


ATTENTION = register(Attention)


@public
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    is_causal: bool | str = False,
    scale: float | None = None,
    out_dtype: object = None,
    *,
    strict: bool = False,
    route: str | None = None,
) -> Call:
    """softmax(q @ k^T x scale) @ v, for [batch, heads, sequence, head size].

    k and v may have fewer heads than q.

    As in torch, `is_causal=True` lets query i see keys 0 to i. When the queries are the last of the
    sequence, as in decoding with a cache, pass `is_causal="bottom_right"`. `scale` is by default
    1 / sqrt(head size).
    """
    if isinstance(is_causal, Tensor) and is_causal.dim():
        raise ArgumentError("attention takes no mask. Its fourth argument is is_causal.")
    causal = "TOP_LEFT" if is_causal else None
    if isinstance(is_causal, str):
        causal = is_causal.strip().upper()
        if causal not in ("TOP_LEFT", "BOTTOM_RIGHT"):
            raise ArgumentError(f'is_causal is True, False or "bottom_right", not {is_causal!r}.')
        if getattr(q, "shape", ())[2:3] == getattr(k, "shape", ())[2:3]:
            causal = "TOP_LEFT"  # The same mask, which more kernels take.
    if scale is not None and not (isinstance(scale, Real) and 0 < scale < math.inf):
        raise ArgumentError(f"scale must be a positive, finite number, not {scale!r}.")
    dtype = None if out_dtype is None else format_of(wide_float(out_dtype, "out_dtype")).name
    options = Options(causal, None if scale is None else float(scale), dtype)
    return Call(ATTENTION, options, (q, k, v, None), route, strict)
