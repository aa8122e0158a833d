"""Applies the patterns to a compiled or exported graph.

A graph shows every use of a result, for the very call that runs. Nothing is fused in eager mode,
where a hook, another branch or a view may read what lies between two layers.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dtype_bridge._compat.torch import compile_with_inductor, real_number
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.fusion import (
    activations,
    batch_norms,
    gates,
    inputs,
    no_ops,
    norms,
    outputs,
    residuals,
)


def fuse_in_place(module: fx.GraphModule, arguments: Sequence[object] = ()) -> fx.GraphModule:
    """Applies every pattern to the module's graph, and returns the module.

    `arguments` are the graph's inputs. Under torch.compile, the static scales are read from them.
    """
    graph = module.graph
    given = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=False))

    def read_scale(node: fx.Node) -> float | None:
        """Returns the value of a static scale's node, or None if it is not known now."""
        if node.op == "get_attr":
            scale = operator.attrgetter(str(node.target))(module)
        else:
            scale = given.get(node)
        return real_number(scale) if isinstance(scale, Tensor) else None

    no_ops.rewrite(graph)
    batch_norms.rewrite(graph)
    # Activations go before inputs: one in place is a write, across which no input is shared.
    activations.rewrite(graph)
    inputs.rewrite(graph, read_scale)
    gates.rewrite(graph)
    # Norms go before residuals, as both can take a sum. It is free in a norm's kernel, while in a
    # product it leaves fewer kernels to choose from.
    norms.rewrite(graph)
    residuals.rewrite(graph)
    outputs.rewrite(graph)
    graph.lint()
    module.recompile()
    return module


def fuse(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """Returns an exported program's module, with what lies between our operators fused into them.

    A batch norm is folded only if it is in eval mode, and needs no gradient when this is called.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise ArgumentError(
            f"fuse takes what torch.export.export returns, not a {type(program).__name__}. "
            'For a model, use torch.compile(model, backend="dtype_bridge").'
        )
    return fuse_in_place(program.module())


def backend(module: fx.GraphModule, arguments: list[Any], **settings: Any) -> Callable[..., Any]:
    """What torch.compile calls for backend="dtype_bridge". It fuses, and Inductor does the rest."""
    return compile_with_inductor(fuse_in_place(module, arguments), arguments, **settings)
