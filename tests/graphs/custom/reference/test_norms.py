"""The norms in the reference, against torch's own and autograd in float64."""

import cudnn
import pytest
import torch
from torch.nn import functional
from user_graphs import F64, close, computed, doubles, gradients, randn, results_of, tensor

from dtype_bridge.graphs.custom.reference import norms

TRAINING = cudnn.norm_forward_phase.TRAINING


NORMS = {
    "layernorm": ((6, 16, 1, 1), lambda x: functional.layer_norm(x, x.shape[1:], eps=0.1)),
    "rmsnorm": ((6, 16, 1, 1), lambda x: functional.rms_norm(x, x.shape[1:], eps=0.1)),
    "instancenorm": ((2, 16, 3, 3), lambda x: functional.instance_norm(x, eps=0.1)),
    "batchnorm": (
        (2, 16, 3, 3),
        lambda x: functional.batch_norm(x, None, None, training=True, eps=0.1),
    ),
    "adalayernorm": ((2, 3, 16), lambda x: functional.layer_norm(x, [16], eps=0.1)),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_forward_and_backward(name):
    shape, normalize = NORMS[name]
    (x, grad), (scale, bias) = (
        randn(2, *shape) + 1,
        randn(2, *((2, 1, 16) if len(shape) == 3 else (1, 16, 1, 1))),
    )
    eps = torch.full([1] * len(shape), 0.1, dtype=F64)

    def forward(graph, x, scale, bias, eps):
        if name == "batchnorm":  # The frontend always wants running statistics.
            return graph.batchnorm(
                x,
                scale,
                bias,
                in_running_mean=bias,
                in_running_var=scale,
                epsilon=eps,
                momentum=eps,
            )
        return getattr(graph, name)(x, scale, bias, epsilon=eps, norm_forward_phase=TRAINING)

    def backward(graph, **inputs):
        options = {"has_dbias": True} if name == "rmsnorm" else {}
        return getattr(graph, f"{name}_backward")(**inputs, **options)

    def whole(x, scale, bias):
        return normalize(x) * scale + bias

    y, *statistics = computed(forward, by_value=["eps"], x=x, scale=scale, bias=bias, eps=eps)
    close(y, whole(x, scale, bias))
    saved = dict(zip(["inv_variance", "mean"], statistics[:2][::-1], strict=False))
    close(
        computed(backward, [shape], grad=grad, input=x, scale=scale, **saved),
        list(gradients(whole, grad, x, scale, bias)),
    )


def test_batch_norms_running_statistics():
    x, (scale, bias, mean, variance) = randn(2, 8, 3, 3), randn(4, 1, 8, 1, 1).abs()
    numbers = {
        name: torch.full((1, 1, 1, 1), value, dtype=F64)
        for name, value in (("epsilon", 0.1), ("momentum", 0.3))
    }
    given = {
        "input": x,
        "scale": scale,
        "bias": bias,
        "in_running_mean": mean,
        "in_running_var": variance,
    }
    y, own_mean, inverse, *running = computed(
        lambda graph, **ports: graph.batchnorm(**ports), by_value=numbers, **given, **numbers
    )
    expected = [mean.flatten().clone(), variance.flatten().clone()]
    functional.batch_norm(x, *expected, training=True, momentum=0.3)
    close([each.flatten() for each in running], expected)
    saved = {"input": x, "mean": own_mean, "inv_variance": inverse, "scale": scale, "bias": bias}
    close(computed(lambda graph, **ports: graph.batchnorm_inference(**ports), **saved), [y])
    sums = computed(lambda graph, x: graph.genstats(x), x=x)
    close([each.flatten() for each in sums], [x.sum((0, 2, 3)), x.square().sum((0, 2, 3))])


X_SHAPE = 3, 4, 5, 6


@pytest.mark.parametrize(
    ("kind", "x_shape", "scale_shape", "statistics", "attributes", "axes"),
    [
        ("BATCHNORM", X_SHAPE, (1, 4, 1, 1), None, {}, (0, 2, 3)),
        ("INSTANCENORM", X_SHAPE, (1, 4, 1, 1), None, {}, (2, 3)),
        ("LAYERNORM", X_SHAPE, None, None, {}, (1, 2, 3)),
        ("LAYERNORM", X_SHAPE, (1, 1, 5, 6), None, {}, (2, 3)),
        ("LAYERNORM", X_SHAPE, (1, 1, 1, 6), (3, 1, 5, 1), {}, (1, 3)),
        ("LAYERNORM", (3, 2, 5), (3, 2, 1), None, {}, (0, 1)),
        ("LAYERNORM", (3, 4, 5), (3, 4, 1), None, {"adaptive": True}, (2,)),
        ("ADALAYERNORM", (3, 4, 5), (1, 4, 5), None, {}, (2,)),
        ("ADALAYERNORM", X_SHAPE, (3, 4, 1, 6), None, {}, (1, 3)),
        ("ADALAYERNORM", (3, 4), (3, 4), None, {}, (1,)),
    ],
)
def test_the_axes_follow_the_kind_or_else_the_statistics_or_else_the_scale(
    kind, x_shape, scale_shape, statistics, attributes, axes
):
    x = randn(x_shape) + 2
    values = {"input": x, "epsilon": doubles([0.1])}
    values |= {} if scale_shape is None else {"scale": randn(scale_shape)}
    found = results_of(norms.forward, kind, values, {"inv_var": tensor(statistics)}, **attributes)
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    close([found["mean"], found["inv_var"]], [mean, 1 / (variance + 0.1).sqrt()])
    close(found["Y"], (x - mean) / (variance + 0.1).sqrt() * values.get("scale", 1))


@pytest.mark.parametrize("port", ["in_running_mean", "momentum"])
def test_running_statistics_need_both_a_start_and_a_momentum(port):
    values = {"input": randn(X_SHAPE), "epsilon": doubles([0.1]), port: doubles([0.5])}
    assert results_of(norms.forward, "BATCHNORM", values).keys() == {"Y", "mean", "inv_var"}


def test_without_a_scale_only_the_input_has_a_gradient():
    x, grad = randn(2, 3, 7)
    inverse = (x.square().mean(1, keepdim=True) + 0.1).rsqrt()
    values = {"grad": grad, "input": x, "inv_variance": inverse}
    (expected,) = gradients(lambda x: functional.rms_norm(x, [7], eps=0.1), grad, x)
    close(results_of(norms.backward, "RMSNORM_BWD", values), {"DX": expected})
