"""grouped_linear: each expert of a stack multiplies its own run of rows.

`offsets[e]` is where the rows of expert e end. The first-use check runs a new kernel once, on
operands of its own making, and compares parts of the result with what plain torch operations give.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import buckets, epilogue
from dtype_bridge.graphs.ops.arithmetic import Arithmetic, Product
from dtype_bridge.graphs.ops.epilogue import NO_EPILOGUE, Epilogue, ProductOperator
from dtype_bridge.graphs.ops.experts import each_expert, expert_of_each_row
from dtype_bridge.graphs.ops.operands import Operand, gradient_dtype, is_high_precision, values_of
from dtype_bridge.graphs.ops.operator import Call, Output, RunCall
from dtype_bridge.graphs.ops.parts import TILE, Part, cut, windows
from dtype_bridge.tensors.kernels.backends import define
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import ceil_div

GroupedOperands = tuple[Operand, Operand, Tensor, Tensor | None]
_PROBED_EXPERTS = 12  # About how many the first-use check gives rows to, and compares.


def _outer_products(grad: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """Returns grad^T @ x over each expert's own rows, as [experts, out, in].

    `grad` is [rows, out] and x is [rows, in]. An expert with no rows gets zeros.
    """
    row_counts = [0] * len(offsets)
    for expert, start, end in each_expert(offsets, len(x)):
        row_counts[expert] = end - start
    unrouted_rows = len(x) - sum(row_counts)
    *grad_by_expert, _ = grad.split([*row_counts, unrouted_rows])  # The last piece has no expert.
    *x_by_expert, _ = x.split([*row_counts, unrouted_rows])
    pairs = zip(grad_by_expert, x_by_expert, strict=True)
    return torch.stack([own_grad.mT @ own_x for own_grad, own_x in pairs])


# cuDNN has no kernel for the weights' gradient, and tracers cannot follow a loop over the offsets.
_traced_outer_products = define(
    "grouped_outer(Tensor grad, Tensor x, Tensor offsets) -> Tensor",
    _outer_products,
    lambda grad, x, offsets: x.new_empty(offsets.shape[0], grad.shape[1], x.shape[1]),
)


def _weight_gradient(grad: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """Returns the gradient of the experts' weights, [experts, out, in], from that of the output.

    That takes a loop over the offsets. Where they cannot be read, a torch operator hides the loop.
    """
    # A subclass of Tensor may be a tracer's fake.
    lacks_values = torch.compiler.is_compiling() or type(grad) is not Tensor or grad.is_meta
    if lacks_values:
        return _traced_outer_products(grad, x, offsets)
    return _outer_products(grad, x, offsets)  # Autograd follows this, to a second gradient.


def _check_offsets(offsets: Tensor | None, experts: int) -> None:
    """Raises ArgumentError unless there is one int32 or int64 offset for each expert."""
    given = None
    if offsets is not None:
        if offsets.dtype in (torch.int32, torch.int64) and offsets.shape == (experts,):
            return
        given = f"{offsets.dtype}{list(offsets.shape)}"
    raise ArgumentError(
        f"offsets says where the rows of each of the {experts} experts end, as int32 or "
        f"int64, but is {given}."
    )


class _ProbedRows(NamedTuple):
    """A run of the output's rows that the first-use check compares with the reference."""

    rows: slice
    expert: int
    routed_count: int  # How many of the rows the expert takes: all of them, or none.


def _probed_rows(offsets: Tensor, row_count: int) -> Iterator[_ProbedRows]:
    """Yields the last rows of some experts, and then rows with no expert: at most TILE of each."""
    spans = list(each_expert(offsets, row_count))  # (expert, start, end), if it has rows.
    # Evenly spaced experts are compared, about `_PROBED_EXPERTS` in all.
    step = max(ceil_div(len(spans), _PROBED_EXPERTS - 1), 1)
    sampled_spans = [*spans[:-1:step], *spans[-1:]]  # The last is always among them.
    for expert, start, end in sampled_spans:
        first_row = max(start, end - TILE)
        yield _ProbedRows(slice(first_row, end), expert, routed_count=end - first_row)
    last_end = spans[-1].end if spans else 0
    if last_end < row_count:
        unrouted = slice(last_end, min(last_end + TILE, row_count))
        yield _ProbedRows(unrouted, expert=0, routed_count=0)  # Any expert will do for no rows.


class GroupedLinear(ProductOperator[Epilogue, GroupedOperands]):
    name = "grouped_linear"
    options_type = Epilogue
    operand_names = "x", "w", "offsets", "bias"
    weight_names = ("w",)
    addend_names = ("bias",)

    def outputs(self, options: Epilogue, operands: GroupedOperands) -> list[Output]:
        """Checks the types and shapes, and returns the one output, which cannot be FP8."""
        x, w, offsets, bias = operands
        has_right_ranks = x.ndim == 2 and w.ndim == 3
        if not has_right_ranks or x.shape[1] != w.shape[2] or not w.shape[0]:
            raise ArgumentError(
                f"x is [rows, in] and w is [experts, out, in], but the shapes are {tuple(x.shape)} "
                f"and {tuple(w.shape)}. Experts stored as [experts, in, out] go in as w.mT."
            )
        _check_offsets(offsets, w.shape[0])
        if bias is not None and bias.shape != w.shape[:2]:
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}, not {tuple(w.shape[:2])}.")
        shape = x.shape[0], w.shape[1]
        outputs = epilogue.outputs(options, [x, w], {"bias": bias}, out_scale=None, shape=shape)
        if outputs[0].dtype.itemsize == 1:  # FP8.
            raise ArgumentError(
                "The output of grouped_linear has 16 bits or more. Pass an out_dtype such as bf16."
            )
        return outputs

    def check_values(self, options: Epilogue, operands: GroupedOperands) -> None:
        """Raises ArgumentError if the offsets fall, or pass the last row of x."""
        x, _, offsets, _ = operands
        rows = x.shape[0]
        edges = [0, *offsets.tolist()]
        for expert, (start, end) in enumerate(itertools.pairwise(edges)):
            if not start <= end <= rows:
                raise ArgumentError(
                    f"offsets must rise from 0 to at most the {rows} rows of x, but expert "
                    f"{expert} starts at {start} and ends at {end}."
                )

    def probe_operand(
        self, name: str, operands: GroupedOperands, device: torch.device
    ) -> Tensor | None:
        """Returns hard offsets for the first-use check, or None for any other operand's name.

        Experts get uneven numbers of rows, some get none, and the last row may have no expert.
        """
        if name != "offsets":
            return None
        x, w, *_ = operands
        rows = x.shape[0]
        experts = w.shape[0]
        expert = torch.arange(experts, device="cpu")
        is_probed = expert % ceil_div(experts, _PROBED_EXPERTS) == 0
        # Rows are dealt out in proportion to `shares`: 1, 2, 0, 1, 2, 0 and so on, by the expert's
        # number. Of many experts, only evenly spaced ones keep their share.
        shares = torch.where(is_probed, (expert + 1) % 3, 0)
        shares[-1] += 1  # The last expert always has rows.
        routed_rows = rows - 1 if rows > 4 else rows  # One row has no expert, if one can be spared.
        # Each expert ends at its running share of the rows: shares [1, 2, 1] of 8 give [2, 6, 8].
        return (shares.cumsum(0) * routed_rows // shares.sum()).to(device)

    def parts(self, options: Epilogue, operands: GroupedOperands) -> Iterator[Part]:
        """Yields parts of the output for the first-use check, each with operands that give it.

        They are the last rows of some experts, and then any rows that no expert takes. Each part
        has at most TILE rows and TILE columns.
        """
        x, w, offsets, bias = operands
        # The parts take the last, the middle and the first columns in turn.
        column_windows = itertools.cycle(reversed(windows(w.shape[1], TILE)))
        for rows, expert, routed_count in _probed_rows(offsets, x.shape[0]):
            columns = next(column_windows)
            # A part is a problem with just this expert. `cut` slices by axis, and dequantizes.
            weight_slices = {0: slice(expert, expert + 1), 1: columns}
            part_x = cut(x, {0: rows})
            part_w = cut(w, weight_slices)
            part_offsets = offsets.new_full((1,), routed_count)
            part_bias = None if bias is None else cut(bias, weight_slices)
            yield Part(options, (part_x, part_w, part_offsets, part_bias), region=(rows, columns))

    def products(self, options: Epilogue, operands: GroupedOperands) -> list[Product]:
        x, w, offsets, _ = operands
        return [Product(x, w, offsets)]

    def is_bare(self, options: Epilogue, operands: GroupedOperands) -> bool:
        """Returns whether nothing follows the product but rounding: not even a bias."""
        x, _, _, bias = operands
        return bias is None and epilogue.is_plain(options, x)

    def finish(self, options: Epilogue, sums: Tensor, operands: GroupedOperands) -> list[Operand]:
        """Adds to each row its expert's bias, applies the epilogue, and returns the output."""
        x, _, offsets, bias = operands
        if bias is not None:
            with_zero_row = functional.pad(bias, (0, 0, 0, 1))  # For rows that have no expert.
            sums = sums + with_zero_row[expert_of_each_row(offsets, len(sums))]
        return epilogue.finished(options, sums, x, out_scale=None)

    def compute(
        self, options: Epilogue, operands: GroupedOperands, arithmetic: Arithmetic
    ) -> list[Operand]:
        """Returns the output: straight from the product, or from wider sums if more follows."""
        x, w, offsets, _ = operands
        dtype, _ = epilogue.result_type(options, x, out_scale=None)
        # `multiply` gets None for a bias in both cases, since `finish` adds each expert's own.
        if self.is_bare(options, operands):  # No bias, and nothing after the product but rounding.
            return [arithmetic.multiply(x, w, offsets, None, dtype)]
        sums = arithmetic.multiply(x, w, offsets, None, epilogue.sum_dtype([x, w], dtype))
        return self.finish(options, sums, operands)

    def row_operands(self, options: Epilogue, operands: GroupedOperands) -> tuple[int, ...]:
        """Returns the indexes of the operands whose rows may be padded: that of x, or none.

        There are none if x is quantized in a way that does not allow added rows.
        """
        return (0,) if buckets.is_matrix_of_rows(operands[0]) else ()

    def gradients(
        self,
        options: Epilogue,
        operands: GroupedOperands,
        grad: Tensor,
        wanted: Sequence[bool],
        run: RunCall,
    ) -> list[Tensor | None]:
        """Returns the gradients of (x, w, offsets, bias), with None for each that is not wanted.

        That of x is a grouped product too, with no bias. `run` runs such a call on a kernel.
        """
        x, w, offsets, bias = operands
        wants_x, wants_w, _, wants_bias = wanted
        dtype = gradient_dtype([x, w], grad)
        x = values_of(x, dtype)
        grad = grad.to(dtype)
        if is_high_precision(w):  # A quantized weight goes to the kernel as it is.
            w = values_of(w, dtype)
        if options.activation:  # Its input was not saved, so it is computed again.
            activation_input = run(Call(self, NO_EPILOGUE, (x, w, offsets, bias)))
            grad = epilogue.through_activation(options.activation, grad, activation_input)

        grad_x = grad_w = grad_bias = None
        if wants_x:  # Each row of `grad` [rows, out] is multiplied by its expert's [out, in].
            # `batch_dims` counts the leading axes whose entries each have a tensor-level scale.
            # With two, that includes the axis `out`, which `mT` then cannot move.
            if isinstance(w, QuantizedTensor) and w.batch_dims > 1:
                w = values_of(w, dtype)
            grad_x = run(Call(self, NO_EPILOGUE, (grad, w.mT, offsets, None)))
        if wants_w:
            grad_w = _weight_gradient(grad, x, offsets)
        if wants_bias:  # A bias acts as a weight [experts, out, 1] on a column of ones.
            ones = torch.ones_like(x[:, :1])
            grad_bias = _weight_gradient(grad, ones, offsets)[..., 0]
        return [grad_x, grad_w, None, grad_bias]


GROUPED_LINEAR = GroupedLinear()


def grouped_linear_call(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: object,
    strict: bool,
    route: str | None,
) -> Call:
    """Returns the Call of a `grouped_linear`, whose `out_scale` and `out_scheme` are both None."""
    # A plain FP8 input defaults to an output of 16 bits or more, not to FP8.
    out_dtype = epilogue.unclipped_dtype(out_dtype, x, w, None)
    options = epilogue.epilogue_of(activation, out_dtype, None, amax=False)
    return Call(GROUPED_LINEAR, options, (x, w, offsets, bias), route, strict)
