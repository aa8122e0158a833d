"""The reference for cuDNN graphs, against torch's own operators and autograd in float64."""

import functools
import math

import cudnn
import pytest
import torch
from helpers import python
from torch.nn import functional

import dtype_bridge as db

F64, BF16 = torch.float64, torch.bfloat16
DOUBLE, TRAINING = cudnn.data_type.DOUBLE, cudnn.norm_forward_phase.TRAINING
close = functools.partial(torch.testing.assert_close, rtol=1e-6, atol=1e-7)
randn = functools.partial(torch.randn, dtype=F64)


def computed(build, dims=(), dtype=F64, by_value=(), **tensors):
    """`build` takes the graph and its inputs, and gives results. `dims` are those of the first."""
    graph = db.pygraph("b200", intermediate_data_type=DOUBLE)
    ports = {
        name: db.cudnn_tensor(graph, x, name, is_pass_by_value=name in by_value)
        for name, x in tensors.items()
    }
    made = build(graph, **ports)
    results = [y for y in (made if isinstance(made, list | tuple) else [made]) if y is not None]
    for y, shape in zip(results, dims, strict=False):
        y.set_dim(list(shape)).set_stride(list(torch.empty(shape).stride()))
    for number, y in enumerate(results):
        db.cudnn_output(graph, y, f"y{number}", dtype)
    with pytest.MonkeyPatch.context() as patch:  # Only the numbers matter here.
        patch.setattr("dtype_bridge.graphs.custom.planning.best_kernel", lambda *_: None)
        outputs = db.compile(graph)(**tensors)
    return [outputs[f"y{number}"] for number in range(len(results))]


def gradients(function, grad, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


ACTIVATIONS = [
    ("relu", {}, torch.relu),
    ("relu", {"lower_clip": -0.5, "upper_clip": 0.7}, lambda x: functional.hardtanh(x, -0.5, 0.7)),
    ("leaky_relu", {"negative_slope": 0.25}, lambda x: functional.leaky_relu(x, 0.25)),
    ("swish", {}, functional.silu),
    ("swish", {"swish_beta": 2.0}, lambda x: functional.silu(2 * x) / 2),
    ("gelu", {}, functional.gelu),
    ("gelu_approx_tanh", {}, functools.partial(functional.gelu, approximate="tanh")),
    ("elu", {}, functional.elu),
    ("softplus", {}, functional.softplus),
    ("sigmoid", {}, torch.sigmoid),
    ("tanh", {}, torch.tanh),
]


@pytest.mark.parametrize(("mode", "options", "function"), ACTIVATIONS)
def test_activations_forward_and_backward(mode, options, function):
    def build(graph, x, grad):
        return getattr(graph, mode)(x, **options), getattr(graph, f"{mode}_backward")(
            grad, x, **options
        )

    x, grad = randn(2, 2, 5, 8)
    close(computed(build, x=x, grad=grad), [function(x), *gradients(function, grad, x)])


AS_IN_TORCH = "abs ceil cos erf exp floor log neg reciprocal rsqrt sin sqrt tan"
OTHER_MODES = {
    **{name: getattr(torch, name) for name in AS_IN_TORCH.split()},
    "identity": lambda x: x, "logical_not": lambda x: x == 0,
}  # fmt: skip
BINARY_MODES = {
    "add": lambda a, b: a + b, "bias": lambda a, b: a + b, "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b, "scale": lambda a, b: a * b, "div": lambda a, b: a / b,
    "pow": lambda a, b: a**b, "add_square": lambda a, b: a + b**2, "mod": torch.fmod,
    "max": torch.maximum, "min": torch.minimum, "cmp_eq": lambda a, b: a == b,
    "cmp_neq": lambda a, b: a != b, "cmp_ge": lambda a, b: a >= b, "cmp_gt": lambda a, b: a > b,
    "cmp_le": lambda a, b: a <= b, "cmp_lt": lambda a, b: a < b,
    "logical_and": lambda a, b: a * b != 0, "logical_or": lambda a, b: a.abs() + b.abs() > 0,
}  # fmt: skip


def test_every_other_pointwise_mode():
    a, b = (
        torch.randint(-3, 4, (2, 4, 8), dtype=F64) / 2,
        torch.randint(-3, 4, (1, 1, 8), dtype=F64),
    )

    def build(graph, a, b):
        unary = [getattr(graph, mode)(a) for mode in OTHER_MODES]
        binary = [getattr(graph, mode)(a, b) for mode in BINARY_MODES]
        return [
            *unary,
            *binary,
            graph.binary_select(a, b, graph.cmp_gt(a, b)),
            graph.gen_index(a, 1),
        ]

    expected = [function(a) for function in OTHER_MODES.values()]
    expected += [function(a, b) for function in BINARY_MODES.values()]
    expected += [torch.maximum(a, b), torch.arange(4)[:, None].expand(a.shape)]
    close(computed(build, a=a, b=b), [y.double() for y in expected], equal_nan=True)
    covered = {
        *OTHER_MODES,
        *BINARY_MODES,
        "binary_select",
        *[f"{mode}{end}" for mode, *_ in ACTIVATIONS for end in ("", "_backward")],
    }
    assert covered >= set(cudnn.pygraph._POINTWISE_TENSOR_ARGS)


@pytest.mark.parametrize(
    "mode", [name for name in cudnn.reduction_mode.__members__ if name != "NOT_SET"]
)
def test_every_reduction(mode):
    x = randn(3, 4, 5) - 4 * (mode == "MAX") + 4 * (mode == "MIN")
    x[0, 0, 0] *= "MUL" not in mode
    reduce = {
        "ADD": torch.sum, "AVG": torch.mean, "MUL": torch.prod, "MIN": torch.min, "MAX": torch.max,
        "MUL_NO_ZEROS": lambda x: x[x != 0].prod(), "AMAX": lambda x: x.norm(math.inf),
        "NORM1": lambda x: x.norm(1), "NORM2": torch.norm,
    }[mode]  # fmt: skip
    (y,) = computed(
        lambda graph, x: graph.reduction(x, mode=getattr(cudnn.reduction_mode, mode)),
        [(1, 4, 1)],
        x=x,
    )
    close(y.flatten(), torch.stack([reduce(part) for part in x.unbind(1)]))


@pytest.mark.parametrize(
    "dtype",
    [BF16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float32, torch.int8],
)
def test_each_result_is_rounded_to_its_type(dtype):
    x = (torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16 | 0x8000).view(torch.float32)
    x = x[x.isfinite()].view(1, 1, -1)

    def build(graph, x):
        return graph.identity(x), graph.identity(
            graph.identity(x).set_data_type(db.library_type(dtype))
        )

    limits = torch.iinfo(dtype) if dtype == torch.int8 else torch.finfo(dtype)
    within = x.clamp(limits.min, limits.max) if dtype.itemsize == 1 else x
    expected = (within.round() if dtype == torch.int8 else within).to(dtype).double()
    assert torch.equal(computed(build, dtype=dtype, x=x)[0].double(), expected)
    assert torch.equal(computed(build, x=x)[1], expected)


@pytest.mark.parametrize("flips", [False, True])
def test_convolutions_and_their_gradients(flips):
    x, w, grad = randn(2, 4, 7, 8), randn(6, 2, 3, 2), randn(2, 6, 4, 7)
    modes = cudnn._compiled_module.convolution_mode
    mode = modes.CONVOLUTION if flips else modes.CROSS_CORRELATION
    options = {
        "pre_padding": [1, 0],
        "post_padding": [2, 1],
        "stride": [2, 1],
        "dilation": [1, 2],
        "convolution_mode": mode,
    }

    def build(graph, x, w, grad):
        forward = graph.conv_fprop(x, w, **options)
        return graph.conv_dgrad(grad, w, **options), graph.conv_wgrad(x, grad, **options), forward

    def convolve(x, w):
        return functional.conv2d(
            functional.pad(x, (0, 1, 1, 2)),
            w.flip(2, 3) if flips else w,
            None,
            (2, 1),
            0,
            (1, 2),
            2,
        )

    close(
        computed(build, [x.shape, w.shape], x=x, w=w, grad=grad),
        [*gradients(convolve, grad, x, w), convolve(x, w)],
    )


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


@pytest.mark.parametrize("mode", ["NONE", "GATHER", "SCATTER"])
def test_experts(mode):
    tokens, weights = randn(1, 3 if mode == "GATHER" else 6, 8), randn(3, 8, 4)
    expert_of_row, token_of_row, ranks = [0, 0, 2, 2, 2, 2], [1, 2, 0, 0, 1, 2], [0, 1, 0, 1, 1, 0]
    given = {"first_token_offset": torch.tensor([0, 2, 2]).int().view(3, 1, 1)}
    if mode != "NONE":
        given["token_index"] = torch.tensor(token_of_row).int().view(1, 6, 1)
    if mode == "SCATTER":
        given["token_ks"] = torch.tensor(ranks).int().view(1, 6, 1)

    def build(graph, **ports):
        return graph.moe_grouped_matmul(
            **ports, mode=getattr(cudnn.moe_grouped_matmul_mode, mode), top_k=2
        )

    (y,) = computed(build, [(1, 6, 4)], token=tokens, weight=weights, **given)
    for row, (expert, token, rank) in enumerate(
        zip(expert_of_row, token_of_row, ranks, strict=True)
    ):
        place = 2 * token + rank if mode == "SCATTER" else row
        close(y[0, place], tokens[0, token if mode == "GATHER" else row] @ weights[expert])
    if mode == "NONE":
        found = computed(
            lambda graph, **ports: graph.moe_grouped_matmul_bwd(**ports),
            [weights.shape],
            doutput=y,
            token=tokens,
            **given,
        )
        close(
            found,
            list(gradients(lambda w: (tokens[0, :, None] @ w[expert_of_row])[:, 0], y[0], weights)),
        )


ROW, COLUMN = torch.arange(5)[:, None], torch.arange(8)
BOTTOM_RIGHT = cudnn.diagonal_alignment.BOTTOM_RIGHT
SLOPES = torch.tensor(
    [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3], dtype=F64
)  # As in the ALiBi paper's code.
MASKS = [
    ({}, COLUMN >= 0),
    ({"use_causal_mask": True}, COLUMN <= ROW),
    ({"use_causal_mask_bottom_right": True}, COLUMN <= ROW + 3),
    ({"use_causal_mask": True, "sliding_window_length": 2}, (COLUMN == ROW) | (COLUMN == ROW - 1)),
    ({"diagonal_alignment": BOTTOM_RIGHT, "diagonal_band_left_bound": 1,
      "diagonal_band_right_bound": 1}, (COLUMN == ROW + 3) | (COLUMN == ROW + 4)),
    ({"use_causal_mask": True, "use_alibi_mask": True}, COLUMN <= ROW),
]  # fmt: skip


@pytest.mark.parametrize(("options", "is_seen"), MASKS)
def test_attention_forward_and_backward(options, is_seen):
    (q, grad), (k, v), bias = randn(2, 2, 6, 5, 8), randn(2, 2, 2, 8, 8), randn(1, 6, 5, 8)
    sinks = randn(1, 6, 1, 1)
    options = options | {"attn_scale": 0.25}

    def attend(q, k, v, bias, sinks):
        """A sink is one more key, whose value is zero."""
        if "use_alibi_mask" in options:
            bias = bias + SLOPES[:, None, None] * (COLUMN - ROW)
        mask = torch.cat([bias.masked_fill(~is_seen, -math.inf), sinks.expand(1, 6, 5, 1)], 3)
        k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=0.25, enable_gqa=True)

    def backward(graph, **ports):
        results = {
            name: graph.tensor_like(x, name)
            for name, x in (("dBias", ports["bias"]), ("dSink_token", ports["sink_token"]))
        }
        results = {name: port.set_is_virtual(True) for name, port in results.items()}
        return [*graph.sdpa_backward(**ports, **results, **options), *results.values()]

    given = {"q": q, "k": k, "v": v, "bias": bias, "sink_token": sinks}
    y, stats = computed(
        lambda graph, **ports: graph.sdpa(**ports, generate_stats=True, **options),
        [q.shape],
        **given,
    )
    close(y, attend(*given.values()))
    found = computed(backward, [q.shape, k.shape, v.shape], **given, o=y, dO=grad, stats=stats)
    close(found, list(gradients(attend, grad, *given.values())))


def lengths(*numbers):
    return torch.tensor(numbers, dtype=torch.int32).view(-1, 1, 1, 1)


def test_paged_attention_reads_only_its_own_valid_keys():
    q, (k, v) = randn(2, 2, 2, 8), randn(2, 6, 1, 4, 8)
    table = torch.tensor([[4, 1, 99], [2, -1, -1]], dtype=torch.int32).view(2, 1, 3, 1)
    k[1, :, 3:] = v[1, :, 3:] = v[2, :, 2:] = math.nan
    given = {
        "q": q,
        "k": k,
        "v": v,
        "paged_attention_k_table": table,
        "paged_attention_v_table": table,
    }

    def attend(of_keys):
        def build(graph, **ports):
            return graph.sdpa(**ports, generate_stats=False, use_padding_mask=True)

        return computed(build, [q.shape], **given, seq_len_q=lengths(2, 1), seq_len_kv=of_keys)[0]

    y = attend(lengths(7, 2))
    attention = functools.partial(functional.scaled_dot_product_attention, scale=1)
    close(y[0], attention(q[0], *[torch.cat([x[4], x[1, :, :3]], 1) for x in (k, v)]))
    close(y[1, :, :1], attention(q[1, :, :1], k[2, :, :2], v[2, :, :2]))
    assert y[1, :, 1].isnan().all()
    with pytest.raises(db.ArgumentError, match="page of sequence 1"):
        attend(lengths(7, 5))


def test_ragged_attention_takes_and_gives_packed_tokens():
    graph, (heads, size) = db.pygraph("h100"), (2, 16)
    given = dict(zip("qkv", torch.randn(3, 11, heads, size).half(), strict=True))
    given |= {
        "offsets": lengths(0, 7, 11) * heads * size,
        "of_q": lengths(7, 4),
        "of_k": lengths(7, 4),
    }
    offsets, of_q, of_k = (
        db.cudnn_tensor(graph, given[name], name) for name in ("offsets", "of_q", "of_k")
    )
    dims, strides = [2, heads, 8, size], [8 * heads * size, size, heads * size, 1]
    ports = [
        graph.tensor(dims, strides, cudnn.data_type.HALF, name=name, ragged_offset=offsets)
        for name in "qkv"
    ]
    y, _ = graph.sdpa(
        *ports,
        generate_stats=False,
        attn_scale=0.25,
        use_padding_mask=True,
        seq_len_q=of_q,
        seq_len_kv=of_k,
    )
    db.cudnn_output(
        graph, y.set_dim(dims).set_stride(strides).set_ragged_offset(offsets), "y", "fp16"
    )
    run = db.compile(graph)
    sequences = zip(
        *[given[name].double().transpose(0, 1).split([7, 4], 1) for name in "qkv"], strict=True
    )
    expected = torch.cat([functional.scaled_dot_product_attention(*each) for each in sequences], 1)
    torch.testing.assert_close(run(**given)["y"], expected.transpose(0, 1).half())
    with pytest.raises(db.ArgumentError, match="reaches over"):
        run(**given | {"offsets": lengths(0, 7, 15) * heads * size})


def test_fp8_attention_backward_applies_each_scale():
    shape, names = (1, 1, 4, 16), ["q", "k", "v", "dO"]
    codes = dict(zip(names, torch.randn(4, *shape).to(torch.float8_e4m3fn), strict=True))
    descales = dict(zip([*names, "o", "s", "dP"], [0.5, 0.25, 2, 4, 8, 0.5, 0.125], strict=True))
    numbers = {f"descale_{name}": value for name, value in descales.items()}
    numbers |= {"scale_s": 2, "scale_dP": 8, "scale_dQ": 3, "scale_dK": 5, "scale_dV": 7}
    q, k, v, grad = (codes[name].double() * descales[name] for name in names)
    attention = functools.partial(functional.scaled_dot_product_attention, scale=1)
    given = codes | {"o": attention(q, k, v) / 8, "stats": (q @ k.mT).logsumexp(3, keepdim=True)}
    given |= {name: torch.full((1, 1, 1, 1), value, dtype=F64) for name, value in numbers.items()}
    found = computed(
        lambda graph, **ports: graph.sdpa_fp8_backward(**ports)[:6], [shape] * 3, **given
    )
    expected = gradients(attention, grad, q, k, v)
    close(found[:3], [each * gain for each, gain in zip(expected, (3, 5, 7), strict=True)])
    close([amax.reshape(()) for amax in found[3:]], [each.abs().max() for each in expected])


def test_the_nodes_that_move_values():
    def build(graph, x):
        part = graph.slice(x, [slice(0, 2), slice(1, 3), slice(0, 4)])
        return (
            graph.reshape(x),
            part,
            graph.transpose(x, [1, 0, 2]),
            graph.concatenate(inputs=[x, x], axis=1),
        )

    x = randn(2, 3, 4)
    expected = [x.view(1, 6, 4), x[:, 1:], x.transpose(0, 1), torch.cat([x, x], 1)]
    close(computed(build, [y.shape for y in expected], x=x), expected)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (lambda graph, seed: {"dropout": (0.1, seed, seed)}, "dropout, which is random"),
        (lambda graph, seed: {"score_mod": lambda graph, scores: graph.tanh(scores)}, "score_mod"),
        (lambda graph, seed: {"block_mask": seed}, "block_mask"),
    ],
)
def test_what_it_does_not_know_is_named(options, named):
    def build(graph, q, k, v, seed):
        return graph.sdpa(q, k, v, generate_stats=False, **options(graph, seed))

    with pytest.raises(db.UnsupportedGraphError, match=named):
        computed(
            build,
            [(1, 1, 8, 16)],
            BF16,
            **dict.fromkeys("qkv", torch.ones(1, 1, 8, 16, dtype=BF16)),
            seed=lengths(1).long(),
        )


def test_a_graph_of_many_branches_is_refused_before_cudnn_runs_out_of_memory():
    graph = db.pygraph("b200")
    x = db.cudnn_tensor(graph, torch.ones(1, 8, 8), "x")
    for number in range(30):
        db.cudnn_output(graph, graph.relu(x), f"y{number}", "fp32")
    assert "30 branches" in db.check(graph).reason


def test_an_unknown_node_is_named():
    with pytest.raises(db.UnsupportedGraphError, match="the node ROPE"):
        computed(
            lambda graph, x, angles: graph.rope(x, angles),
            dtype=BF16,
            x=torch.ones(1, 1, 8, 16, dtype=BF16),
            angles=torch.ones(8, 1, 1, 16),
        )


@pytest.mark.slow
def test_it_needs_no_driver():
    code = """
        import torch, dtype_bridge as db
        x, graph = torch.eye(16).bfloat16(), db.pygraph("b200")
        db.cudnn_output(graph, graph.tanh(db.cudnn_matmul(graph, x, x)), "y", "fp32")
        print(float(db.compile(graph)(a=x, b=x)["y"].sum()))
    """
    assert float(python(code, env={"PATH": "/usr/bin"})) == pytest.approx(16 * math.tanh(1))
