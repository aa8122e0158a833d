"""Small graphs with our operators in them, as a tracer would give them, made in milliseconds."""

import json

import torch
from torch import fx

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.runtime import inference_operator
from dtype_bridge.graphs.runtime.flat_arguments import PLAIN, flatten_operands, flatten_option
from dtype_bridge.graphs.runtime.torch_operators import TORCH_OPERATORS
from dtype_bridge.models.fusion.calls import read_call
from dtype_bridge.models.fusion.nodes import name_of
from dtype_bridge.tensors import inputs
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.leaves import leaf_count
from dtype_bridge.tensors.schemes import as_scheme
from dtype_bridge.tensors.spec import scheme_to_numbers

_SEEDED = torch.Generator().manual_seed(0)
ROWS, W, OTHER_W = (torch.randn(rows, 32, generator=_SEEDED) for rows in (5, 32, 32))
PICTURES, KERNEL = (
    torch.randn(2, 4, 7, 7, generator=_SEEDED),
    torch.randn(6, 4, 3, 3, generator=_SEEDED),
)


def called(target, proxy, *args):
    """Adds a call to the graph that `proxy` is in."""
    return proxy.tracer.create_proxy("call_function", target, args, {})


def results(
    x, w=W, *others, function=db.linear, inference=False, route=None, strict=False, **options
):
    """Calls an operator on a traced input. `others` are its further operands, in order."""
    sample = torch.ones([1] * w.ndim)
    operator, options, *_ = call_of(function, sample, sample, **options)
    tensors, facts, sizes = [], [], [0]
    for operand in (x, w, *others, *[None] * 3)[: len(operator.operand_names)]:
        flat = (
            ([operand], [PLAIN], [])
            if isinstance(operand, fx.Proxy)
            else flatten_operands([operand])
        )
        tensors += flat[0]
        facts += flat[1]
        sizes += flat[2][1:]
    values = [flatten_option(value) for value in options]
    if inference:
        text = inference_operator.as_text(operator.name, facts, route, strict, values)
        return called(inference_operator.OPERATOR, x, tensors, sizes, text)
    return called(TORCH_OPERATORS[operator.name], x, tensors, facts, sizes, route, strict, *values)


def product(*operands, **options):
    return results(*operands, **options)[0]


def convolved(x, w=KERNEL, *others, **options):
    return product(x, w, *others, function=db.conv, **options)


def quantized(x, scheme="mxfp8", *static, axis=-1, swizzled=None):
    """Returns the codes and dynamic scales of a traced input, as a converted layer takes them."""
    scheme = as_scheme(scheme)
    swizzled = can_swizzle(scheme) if swizzled is None else swizzled
    text = json.dumps([scheme_to_numbers(scheme), [axis], swizzled])
    leaves = called(inputs.OPERATOR, x, x, list(static), text)
    return [leaves[index] for index in range(leaf_count(scheme) - len(static))]


def scale_bits(scale):
    return torch.tensor(scale).view(torch.int32)


def traced(function, *arguments, exported=False):
    """Returns the function's module, with an example on each node as Dynamo or export puts it."""

    class Noting(fx.Interpreter):
        def run_node(self, node):
            value = node.meta["val" if exported else "example_value"] = super().run_node(node)
            return value

    module = fx.symbolic_trace(function)
    Noting(module).run(*[x.clone() for x in arguments])
    return module


def steps_of(graph):
    """Names each call. One of our operators is followed by what is fused into it."""
    steps = []
    for node in graph.nodes:
        if (call := read_call(node)) is not None:
            activation = getattr(call.options, "activation", None)
            fused = [
                activation,
                "residual" in call.operands and "residual",
                call.options.out_scheme,
            ]
            steps.append("+".join(map(str, [call.operator.name, *filter(None, fused)])))
        elif name_of(node) not in ("", "getitem"):
            steps.append(name_of(node))
    return " ".join(steps)


def rewritten(rewrite, function, *arguments, exported=False):
    """Returns the function's graph after a rewrite, which must have left its results alike."""
    module = traced(function, *arguments, exported=exported)
    expected = module(*[x.clone() for x in arguments])
    rewrite(module.graph)
    module.graph.lint()
    module.recompile()
    torch.testing.assert_close(
        module(*[x.clone() for x in arguments]), expected, rtol=1e-4, atol=1e-4
    )
    return module.graph


def our_calls(graph):
    return [call for call in map(read_call, graph.nodes) if call is not None]
