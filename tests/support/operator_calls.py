"""Calls an operator's own methods as the runtime would, with no route and no cache between."""

import itertools
import re

import pytest
import torch
from cases import exact

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.arithmetic import Arithmetic, reference_arithmetic
from dtype_bridge.graphs.runtime.problem import Problem

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FLOAT64 = reference_arithmetic(torch.float64)


def refusal(message, error=db.ArgumentError):
    """Expects an error whose text holds this very message."""
    return pytest.raises(error, match=re.escape(message))


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(*shape, dtype=torch.float32):
    """Small whole numbers, whose products and sums are exact."""
    return torch.randint(-3, 4, shape).to(dtype)


def problem_of(function, /, *args, **kwargs):
    operator, options, operands, *_ = call_of(function, *args, **kwargs)
    return Problem.of(operator, options, operands)


def ask(method, call, *more):
    """What a method of the call's operator says of its options and operands."""
    return getattr(call.operator, method)(call.options, call.operands, *more)


def outputs_of(function, /, *args, **kwargs):
    return ask("outputs", call_of(function, *args, **kwargs))


def computed(call, arithmetic=FLOAT64):
    """The first result."""
    return ask("compute", call, arithmetic)[0]


def recording_arithmetic():
    """The float64 reference, and a list of the bias and dtype of each product that it is asked."""
    asked = []

    def multiply(x, w, offsets, bias, dtype):
        asked.append((bias, dtype))
        return FLOAT64.multiply(x, w, offsets, bias, dtype)

    return Arithmetic(torch.float64, multiply), asked


def regions_of(call):
    """Each part's region, as a (start, stop) for each axis."""
    return [tuple((run.start, run.stop) for run in part.region) for part in ask("parts", call)]


def assert_parts_match(call, expected):
    """Each part, computed alone, gives its region of the expected result."""
    parts = list(ask("parts", call))
    assert parts
    for part in parts:
        actual = call.operator.compute(part.options, part.operands, FLOAT64)[0]
        torch.testing.assert_close(actual, expected[part.region])


def assert_gradients_match(call, reference, wanted):
    """`reference` takes the operands. Only those at the `wanted` places may get a gradient."""
    places = range(len(call.operands))
    leaves = [
        x.detach().requires_grad_() if place in wanted else x
        for place, x in enumerate(call.operands)
    ]
    y = reference(*leaves)
    grad = torch.randn_like(y)
    expected = dict(
        zip(wanted, torch.autograd.grad(y, [leaves[n] for n in wanted], grad), strict=True)
    )
    actual = ask("gradients", call, grad, [place in wanted for place in places], computed)
    torch.testing.assert_close(actual, [expected.get(place) for place in places])


def attention_by_queries(q, k, v, causal, lengths=None, window=None, softcap=None, sinks=None):
    """Attention in float64, one query at a time. One that sees no key gives zeros."""
    q, k, v = map(exact, (q, k, v))
    batch, heads, queries, head_size = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    y = q.new_zeros(batch, heads, queries, v.shape[3])
    for entry, query in itertools.product(range(batch), range(queries)):
        length = k.shape[2] if lengths is None else int(lengths[entry])
        own_key = query + length - queries if causal == "bottom_right" else query
        start = max(own_key + 1 - window, 0) if window else 0
        stop = min(own_key + 1, length) if causal else length
        if start < stop:
            scores = k[entry, :, start:stop] @ q[entry, :, query, :, None] / head_size**0.5
            weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
            total = weights.sum(1) + (0 if sinks is None else sinks.double().exp()[:, None])
            y[entry, :, query] = (weights * v[entry, :, start:stop]).sum(1) / total
    return y
