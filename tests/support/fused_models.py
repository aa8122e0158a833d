"""Converted models, and their graphs once they are traced and fused."""

import copy
from collections import Counter

import pytest
import torch
from networks import Function, batch_norm
from torch import nn
from torch.nn import functional

from dtype_bridge import models
from dtype_bridge.models.fusion.calls import read_call
from dtype_bridge.models.fusion.nodes import name_of
from dtype_bridge.models.fusion.passes import fuse_in_place


def statically_converted(original, batch, weights="int8_row", inputs="int8", **options):
    model = copy.deepcopy(original)
    plan = models.plan(model, weights, activations=inputs)
    return models.convert(model, models.calibrate(model, plan, [batch], **options))


def usual(self, x, features=False):
    y = self.conv(x)
    z = functional.relu(self.norm(y))
    return torch.cat([z, y]) if features else z


def block(forward=usual):
    return Function(forward, conv=nn.Conv2d(8, 8, 3, padding=1), norm=batch_norm(8))


def fused_by_compiling(model):
    """Returns the compiled model, and a list that gets the targets of its graph."""
    targets = []

    def backend(module, inputs):
        targets.extend(str(node.target) for node in fuse_in_place(module, inputs).graph.nodes)
        return module

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True), targets


IMAGES = torch.randn(16, 8, 9, 9, generator=torch.Generator().manual_seed(0))


def count(word, targets):
    return sum(word in target for target in targets)


SHORT_TOKENS = torch.arange(3, 27).view(2, 12)


BOTH = pytest.mark.parametrize("exports", [False, True], ids=["compiled", "exported"])


def counted(graph):
    """Counts our operators, each with what is fused into it, and torch's by their names."""
    counts = Counter()
    for node in graph.nodes:
        if (call := read_call(node)) is None:
            counts[name_of(node).replace("linear", "theirs")] += 1
            continue
        activation = getattr(call.options, "activation", None)
        parts = [activation, "residual" in call.operands and "residual", call.options.out_scheme]
        counts[" ".join(map(str, [call.operator.name, *filter(None, parts)]))] += 1
    return counts


def fused(model, x, exports, dynamic=False):
    """Returns the fused model, and the counts of its graph."""
    if exports:
        module = models.fuse(torch.export.export(model, (x,)))
        return module, counted(module.graph)
    counts = Counter()

    def backend(module, inputs):
        counts.update(counted(fuse_in_place(module, inputs).graph))
        return module

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    if dynamic:
        x = x.clone()
        torch._dynamo.maybe_mark_dynamic(x, 1)
    compiled(x)
    return compiled, counts


def with_static_layers(model, x, scheme, activations):
    plan = models.plan(
        model, scheme, activations=activations, skip=["model.lm_head"] if x is SHORT_TOKENS else []
    )
    return models.convert(model, models.calibrate(model, plan, [x], operators=False))


def logits(self, tokens):
    return self.model(tokens, use_cache=False).logits
