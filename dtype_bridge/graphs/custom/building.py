"""Adds a product or a convolution to a user's graph, with its operands and their scales.

The nodes first go into a description, our own list of them in `record.products`, and from there
into cuDNN's graph. A spec is an operand's type, shape and layout.
"""

from collections.abc import Sequence
from typing import Any

import torch

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.custom.record import GraphRecord, open_record_of
from dtype_bridge.graphs.ops.conv import CONV, Sizes, conv_call
from dtype_bridge.graphs.ops.matmul import MATMUL
from dtype_bridge.graphs.ops.operands import Operand, check_factors
from dtype_bridge.graphs.routes.cudnn import library
from dtype_bridge.graphs.routes.cudnn.lowering.conv import add_scaled_sums
from dtype_bridge.graphs.routes.cudnn.lowering.matmul import sides
from dtype_bridge.graphs.routes.cudnn.lowering.methods import Multiplication, multiplications
from dtype_bridge.graphs.routes.cudnn.lowering.products import Products
from dtype_bridge.graphs.routes.cudnn.staging import Staged, staged_at
from dtype_bridge.graphs.runtime.problem import OperandSpec, spec_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import check_tensor


def _check_names(names: Sequence[str]) -> None:
    """Raises unless `names` is a tuple or list of two different, non-empty strings."""
    is_pair = isinstance(names, tuple | list) and len(names) == 2
    are_strings = is_pair and all(isinstance(name, str) and name for name in names)
    if not are_strings or names[0] == names[1]:
        raise ArgumentError(f"names are two different strings, not {names!r}.")


def _check_operands(record: GraphRecord, a: Operand, b: Operand, names: Sequence[str]) -> None:
    """Refuses bad names, a name that another operand has, and what cannot be multiplied.

    `names` are those of a and b. One of the two may be an operand of an earlier product.
    """
    _check_names(names)
    earlier_specs = record.specs
    if all(name in earlier_specs for name in names):
        raise ArgumentError(
            f"{names[0]} and {names[1]} are multiplied already. Pass names= for new ones."
        )
    for name, x in zip(names, (a, b), strict=True):
        if not isinstance(x, QuantizedTensor):
            check_tensor(x, name)
        if name in earlier_specs and earlier_specs[name] != spec_of(x):
            raise ArgumentError(f"The graph has another operand named {name}. Pass names=.")
    check_factors([a, b])  # Their dtypes.
    if 0 in (*a.shape, *b.shape):
        raise ArgumentError("An axis is empty, and cuDNN takes no empty tensor.")


def _staged(
    record: GraphRecord, a: Operand, b: Operand, names: Sequence[str]
) -> tuple[dict[str, OperandSpec], Staged, Staged]:
    """Checks `a` and `b`, and returns `record.specs` with theirs added, and a `Staged` for each.

    A `Staged` holds a meta tensor like the operand, and a function that picks the real operand out
    of a call's list of operands. `record` is not changed.
    """
    _check_operands(record, a, b, names)
    a_name, b_name = names
    specs = record.specs | {a_name: spec_of(a), b_name: spec_of(b)}
    # A call's operands are listed in the order in which their names were first used.
    operand_names = list(specs)
    staged_a = staged_at(operand_names.index(a_name), specs[a_name].sample())
    staged_b = staged_at(operand_names.index(b_name), specs[b_name].sample())
    return specs, staged_a, staged_b


def _record_multiplication(
    record: GraphRecord, multiplication: Multiplication, names: Sequence[str]
) -> None:
    """Stores in `record` the method by which the two named operands are multiplied.

    Raises if an earlier product uses either operand under another method.
    """
    method_name = multiplication.method.name
    for name in names:
        if name in record.specs and record.methods.get(name) != method_name:
            raise ArgumentError("Products that share an operand need weights of one scheme.")
    record.methods |= dict.fromkeys(names, method_name)

    # One description holds all our products, so it takes the worst that any of them needs.
    description = record.products
    if multiplication.upcast >= description.upcast:
        description.upcast = multiplication.upcast
        description.reason = multiplication.reason
    description.cublas_only |= multiplication.cublas_only


def cudnn_matmul(graph: Any, a: Operand, b: Operand, names: Sequence[str] = ("a", "b")) -> Any:
    """Adds a @ b with its operands and their scales, and gives the float32 result [batch, M, N].

    The operands may be meta tensors. `names` are theirs when the graph runs, and an operand that
    two products share has the same name in both.
    """
    record = open_record_of(graph)
    specs, staged_a, staged_b = _staged(record, a, b, names)
    # Each side is an operand with the axis that is summed. The product's shape is (batch, M, N).
    left, right, product_shape = sides(MATMUL, staged_a, staged_b, names)
    ways_best_first = multiplications(left, [right], record.target.nvidia_gpu)
    multiplication = next(ways_best_first)
    _record_multiplication(record, multiplication, names)
    record.specs = specs

    # The product's nodes first go into `record.products`, our own description of the graph.
    products = Products(record.products, product_shape)
    result_name = products.multiply(multiplication.method, left, right)
    # This adds the description's new nodes to the graph, and their tensors to `record.values`.
    library.add_to(graph, record.products, record.values, numbered=False)
    return record.values[result_name]


def cudnn_conv(
    graph: Any,
    x: Operand,
    w: Operand,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    names: Sequence[str] = ("x", "w"),
    *,
    groups: int = 1,
) -> Any:
    """Adds torch's conv2d or conv3d, and gives the float32 result, channels last.

    As in `cudnn_matmul`, the operands may be meta tensors, and a call passes them by `names`.
    """
    record = open_record_of(graph)
    specs, staged_x, staged_w = _staged(record, x, w, names)
    if w.ndim not in (4, 5) or x.ndim != w.ndim:
        raise ArgumentError(
            f"cuDNN convolves batches of images or volumes, and the shapes are {tuple(x.shape)} "
            f"and {tuple(w.shape)}. Give a signal a height of 1, and one image a batch axis."
        )
    # This checks the geometry, and gathers it in `call.options`.
    call = conv_call(
        x, w, bias=None, stride=stride, padding=padding, dilation=dilation, groups=groups,
        activation=None, out_dtype=torch.float32, out_scale=None,
        return_amax=False, strict=False, route=None,
    )  # fmt: skip
    operands = x, w, None, None  # There is no bias and no output scale.
    (output,) = CONV.outputs(call.options, operands)  # It describes the result.
    gpu = record.target.nvidia_gpu
    description = record.products
    record.specs = specs
    # The convolution, and then the multiplications by its operands' scales.
    result_name = add_scaled_sums(description, call.options, staged_x, staged_w, output, names, gpu)
    # This copies the new nodes into the graph, where cuDNN picks their tensors' uids.
    library.add_to(graph, description, record.values, numbered=False)
    return record.values[result_name]
