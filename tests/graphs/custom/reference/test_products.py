"""Products, experts and convolutions in the reference, against torch in float64."""

import cudnn
import pytest
import torch
from torch.nn import functional
from user_graphs import close, computed, doubles, gradients, randn, results_of, tensor

import dtype_bridge as db
from dtype_bridge.graphs.custom.reference import products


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


def test_a_matmul_broadcasts_its_batch():
    a, b = randn(2, 3, 5), randn(1, 5, 7)
    found = results_of(products.matmul, "MATMUL", {"A": a, "B": b}, padding=0.0)
    close(found["C"], torch.einsum("bmk,kn->bmn", a, b[0]))


@pytest.mark.parametrize(
    ("rank", "convolve"), [(1, torch.conv1d), (2, torch.conv2d), (3, torch.conv3d)]
)
@pytest.mark.parametrize("mode", [None, "CONVOLUTION", "CROSS_CORRELATION"])
def test_a_convolution_has_no_padding_and_unit_steps_by_default(rank, convolve, mode):
    x, w = randn(2, 15, *(5, 6, 7)[:rank]), randn(6, 5, *(3, 2, 4)[:rank])
    found = results_of(
        products.convolution, "CONV", {"image": x, "weight": w}, convolution_mode=mode
    )
    flipped = w.flip([2, 3, 4][:rank]) if mode == "CONVOLUTION" else w
    close(found["Y"], convolve(x, flipped, groups=3))


def test_one_padding_serves_both_sides():
    x, w = randn(1, 3, 5, 6), randn(2, 3, 3, 2)
    found = results_of(products.convolution, "CONV", {"image": x, "weight": w}, padding=[2, 1])
    close(found["Y"], torch.conv2d(x, w, padding=(2, 1)))


def test_a_convolutions_gradient_is_found_in_inference_mode():
    with torch.inference_mode():
        values = {"loss": doubles([[[1, 10]]]), "filter": doubles([[[2, 3]]])}
        found = results_of(products.data_gradient, "DGRAD", values, {"DX": tensor((1, 1, 3))})
    assert found["DX"].tolist() == [[[2, 23, 30]]]


def routed(starts, experts=3, rows=7, mode=None, top_k=None, **indexes):
    """Each row holds its own number, and expert e multiplies by 10 ** e."""
    values = {
        "token": torch.arange(1.0, rows + 1).view(1, -1, 1),
        "weight": 10.0 ** torch.arange(experts).view(-1, 1, 1),
        "first_token_offset": doubles(starts),
    }
    values |= {name: doubles(numbers) for name, numbers in indexes.items()}
    found = results_of(products.experts, "MOE", values, mode=mode, top_k=top_k)
    return found["OUT_0"].flatten(), found[products.EXPERT_OF_ROW].tolist()


@pytest.mark.parametrize(
    ("starts", "experts", "expert_of_row"),
    [
        ([0, 2, 3], 3, [0, 0, 1, 2, 2, 2, 2]),
        ([0, 2, 3, 7], 3, [0, 0, 1, 2, 2, 2, 2]),
        ([0, 0, 7], 3, [1] * 7),
        ([0, 1, 2, 3, 5, 6], 3, [0, 1, 2, 0, 0, 1, 2]),
        ([0, 1, 2, 3, 5, 6, 7], 3, [0, 1, 2, 0, 0, 1, 2]),
        ([0, 4], 2, [0, 0, 0, 0, 1, 1, 1]),
        ([0], 1, [0] * 7),
    ],
)
def test_groups_go_round_the_experts_and_may_give_their_end(starts, experts, expert_of_row):
    y, found = routed(starts, experts)
    assert found == expert_of_row
    assert y.tolist() == [(row + 1) * 10**expert for row, expert in enumerate(expert_of_row)]


@pytest.mark.parametrize(
    "starts",
    [
        [0, 7],
        [0, 1, 2, 3, 7],
        [1, 2, 3],
        [-1, 2, 3],
        [0, 3, 2],
        [0, 2, 8],
        [0, 2, 3, 6],
        [0, 2, 3, 8],
    ],
)
def test_offsets_that_do_not_cover_the_rows_in_order_are_refused(starts):
    with pytest.raises(db.ArgumentError, match="from 0 up to 7 at most, with one for each of 3"):
        routed(starts)


def test_scatter_moves_each_rows_expert_with_it_and_leaves_nan_where_no_row_goes():
    indexes = {"token_index": [1, 0, 0, 1, 1, 0], "token_ks": [2, 1, 0, 0, 1, 2]}
    y, experts = routed([0, 1, 3], rows=6, mode="SCATTER", top_k=3, **indexes)
    assert (y.tolist(), experts) == ([30, 20, 600, 400, 500, 1], [1, 1, 2, 2, 2, 0])
    y, _ = routed([0], 1, rows=2, mode="SCATTER", token_index=[5, 6], token_ks=[1, 1])
    assert y.isnan().tolist() == [True, False]


@pytest.mark.parametrize("index", [-1, 7, 8])
def test_a_token_outside_the_rows_is_refused(index):
    with pytest.raises(db.ArgumentError, match="outside its 7 rows"):
        routed([0, 1, 1], mode="GATHER", token_index=[0, index])


def test_an_unknown_mode_of_experts_is_named():
    with pytest.raises(db.UnsupportedGraphError, match="the experts' mode COMBINE"):
        routed([0, 2, 3], mode="COMBINE")


def test_an_expert_with_several_groups_adds_up_their_gradients():
    values = {
        "token": doubles([[[1], [2], [3], [4]]]),
        "doutput": doubles([[[1], [10], [100], [1000]]]),
        "first_token_offset": doubles([0, 1, 2, 3]),
    }
    outputs = {"dweight": tensor((2, 1, 1))}
    found = results_of(products.experts_weight_gradient, "MOE_BWD", values, outputs)
    assert found["dweight"].flatten().tolist() == [301, 4020]
