import pytest
import torch
from helpers import (
    SCHEMES,
    assert_same_quantized,
    raw,
    sqnr,
)
from quantized_samples import (
    correlated_inputs,
    sample,
    varied,
)
from textbook_gptq import textbook_gptq

import dtype_bridge as db


def error(x, w, q):
    return float((x @ (q.dequantize(torch.float32) - w).mT).norm())


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_layout_is_the_usual_one_and_the_output_is_closer(scheme):
    x, w = correlated_inputs(800, 150), torch.randn(40, 150).bfloat16()
    usual, ours = db.quantize(w, scheme), db.quantize(w, scheme, hessian=x.T @ x)
    assert (repr(ours), ours.nbytes) == (repr(usual), usual.nbytes)
    assert error(x, w, ours) < 0.6 * error(x, w, usual)


def test_under_fixed_scales_it_is_optimal_brain_quantization_and_coordinate_descent():
    x, w = correlated_inputs(900, 200).double(), torch.randn(6, 200).double()
    hessian, left, expected = x.T @ x, w.clone(), torch.empty_like(w)
    damped = hessian + 0.01 * hessian.diagonal().mean() * torch.eye(200)
    inverse, order = damped.inverse(), hessian.diagonal().argsort(descending=True)
    for j in order:
        expected[:, j] = (left[:, j] * 4).round() / 4
        left -= torch.outer(left[:, j] - expected[:, j], inverse[j] / inverse[j, j])
        inverse = inverse - torch.outer(inverse[j], inverse[j]) / inverse[j, j]
    for j in order.repeat(2):
        best = expected[:, j] - (expected - w) @ damped[j] / damped[j, j]
        expected[:, j] = (best * 4).round() / 4
    assert torch.equal(
        db.quantize(w, "int8_row", scale=0.25, hessian=hessian).dequantize(), expected
    )


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8", "fp8_block"])
def test_experts_and_transposed_weights_are_each_rounded_as_if_alone(scheme):
    hessians = torch.stack([(x := correlated_inputs(300, 48)).T @ x for _ in range(3)])
    w = torch.randn(3, 48, 48) * torch.tensor([1, 9, 0.1]).view(3, 1, 1)
    alone = torch.stack(
        [db.quantize(m, scheme, hessian=h).dequantize() for m, h in zip(w, hessians, strict=True)]
    )
    assert torch.equal(db.quantize(w, scheme, batch_dims=1, hessian=hessians).dequantize(), alone)
    assert torch.equal(db.quantize(w[0].T, scheme, 0, hessian=hessians[0]).dequantize().T, alone[0])


@pytest.mark.parametrize("kind", ["zero", "dead inputs", "one token", "huge", "tiny"])
def test_a_poor_hessian_gives_a_sound_weight(kind):
    x, w = torch.randn(1 if kind == "one token" else 500, 64), torch.randn(32, 64)
    x[:, ::2] *= kind != "dead inputs"
    hessian = x.T @ x * {"zero": 0, "huge": 1e34, "tiny": 1e-36}.get(kind, 1)
    assert sqnr(w, db.quantize(w, "nvfp4", hessian=hessian).dequantize()) > 18


@pytest.mark.parametrize(
    ("hessian", "message"),
    [
        (torch.eye(16) / 0, "NaN or infinity"),
        (-torch.eye(16), "not positive semi-definite"),
        (torch.eye(15), r"of shape \(16, 16\)"),
        (torch.eye(17), r"not \(17, 17\)"),
        (torch.ones(15, 16), r"not \(15, 16\)"),
        (torch.ones(17, 16), r"not \(17, 16\)"),
        (torch.ones(16), r"not \(16,\)"),
        (torch.ones(0, 16, 16), r"not \(0, 16, 16\)"),
        (torch.ones(8, 16, 16), r"not \(8, 16, 16\)"),
        (torch.ones(1, 1, 16, 16), r"not \(1, 1, 16, 16\)"),
        (torch.eye(16).log(), "NaN or infinity"),
        (torch.ones(3, 16, 16), r"not \(3, 16, 16\)"),
        ([[1]], "must be a torch.Tensor"),
    ],
)
def test_a_wrong_hessian_is_named(hessian, message):
    with pytest.raises(db.ArgumentError, match=message):
        db.quantize(torch.randn(4, 16), "nvfp4", hessian=hessian)


@pytest.mark.gpu
def test_it_runs_on_the_weights_device():
    x, w = correlated_inputs(800, 256).cuda(), torch.randn(64, 256, device="cuda")
    q = db.quantize(w, "nvfp4", hessian=x.T @ x)
    assert q.device == w.device and error(x, w, q) < 0.6 * error(x, w, db.quantize(w, "nvfp4"))


def hessian_of(columns):
    x = correlated_inputs(300, columns)
    return x.T @ x


def assert_nearly_equal(q, expected):
    torch.testing.assert_close(q.dequantize(), expected, rtol=1e-3, atol=1e-4)


def in_falling_order(blocks, hessian):
    diagonal = hessian.diagonal().tolist()
    blocks = [sorted(block, key=lambda j: -diagonal[j]) for block in blocks]
    return sorted(blocks, key=lambda block: -diagonal[block[0]])


@pytest.mark.parametrize(
    ("block", "height", "width"),
    [(5, 1, 5), ((3, 5), 3, 5), (-1, 1, 23), ((), 7, 23), ((-1, 5), 7, 5)],
)
def test_blocks_and_their_columns_are_rounded_in_falling_order_of_the_diagonal(
    block, height, width
):
    w, hessian = torch.randn(7, 23), hessian_of(23)
    blocks = in_falling_order([part.tolist() for part in torch.arange(23).split(width)], hessian)
    expected = textbook_gptq(w, hessian, blocks, rows_per_scale=height)
    assert_nearly_equal(db.quantize(w, db.Scheme("int4", block), hessian=hessian), expected)


def test_blocks_with_equal_peaks_are_not_interleaved():
    hessian = torch.tensor([9.0, 3, 5, 4, 9, 6]).diag() + 1
    w = torch.randn(7, 6)
    expected = textbook_gptq(w, hessian, [[0, 2, 1], [4, 5, 3]])
    assert_nearly_equal(db.quantize(w, db.Scheme("int4", 3), hessian=hessian), expected)


def test_damping_keeps_a_weight_sound_on_inputs_unlike_the_few_that_were_seen():
    # Without damping, the nearly unseen directions would take errors of any size.
    x, w = torch.randn(40, 48), torch.randn(30, 48)
    hessian = x.T @ x + 1e-3 * torch.eye(48)
    blocks = in_falling_order([list(range(48))], hessian)
    undamped = textbook_gptq(w, hessian, blocks, step=0.5, damping=0)
    q = db.quantize(w, db.Scheme("int4", -1), scale=0.5, hessian=hessian)
    assert_nearly_equal(q, textbook_gptq(w, hessian, blocks, step=0.5, damping=0.01))
    assert sqnr(w, q.dequantize()) > sqnr(w, undamped) + 1


@pytest.mark.parametrize(
    "scheme", ["nvfp4", "mxfp4", "int8_row", db.Scheme("uint4", (3, 5), zero_point=True)], ids=str
)
def test_with_fixed_scales_and_uncorrelated_inputs_it_is_plain_rounding(scheme):
    w = varied(3, 7, 40)
    usual = db.quantize(w, scheme)
    fixed = {name: getattr(usual, name) for name in ("scale", "global_scale", "zero_point")}
    q = db.quantize(w, scheme, **fixed, hessian=torch.rand(40).diag())
    assert torch.equal(q.dequantize(), usual.dequantize())
    assert torch.equal(raw(q.scale), raw(usual.scale))


def test_the_global_scale_gets_headroom_unless_it_is_given():
    w, hessian = torch.randn(5, 32), hessian_of(32)
    usual = w.abs().max() / (6 * 448)
    torch.testing.assert_close(
        db.quantize(w, "nvfp4", hessian=hessian).global_scale, usual * 1.5, rtol=1e-6, atol=0
    )
    named = db.quantize(w, "nvfp4", global_scale=0.125, hessian=hessian)
    assert named.global_scale == 0.125
    assert not torch.equal(raw(named.scale), raw(db.quantize(w, "nvfp4", scale=0.125).scale))
    assert_same_quantized(db.quantize(w, "nvfp4", scale=0.125, hessian=hessian), named)


def test_an_affine_scheme_stores_the_zero_points_that_it_rounded_under():
    x, w = correlated_inputs(300, 24), torch.randn(9, 24) + 1
    scheme = db.Scheme("uint4", 8, zero_point=True)
    assert error(x, w, db.quantize(w, scheme, hessian=x.T @ x)) < 0.6 * error(
        x, w, db.quantize(w, scheme)
    )


@pytest.mark.parametrize(
    ("block", "axis", "blocks"),
    [
        (-1, (1, 2), [list(range(18))]),
        # Four channels of one tap share a scale, and column 3 c + t is tap t of channel c.
        (4, 1, [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11], [12, 15], [13, 16], [14, 17]]),
    ],
)
def test_a_convolutions_columns_are_its_channels_and_taps(block, axis, blocks):
    w, hessian = torch.randn(5, 6, 3), hessian_of(18)
    expected = textbook_gptq(w.flatten(1), hessian, in_falling_order(blocks, hessian))
    q = db.quantize(w, db.Scheme("int4", block), axis, hessian=hessian)
    assert_nearly_equal(q, expected.view(5, 6, 3))


def test_a_stack_of_convolutions_has_its_columns_after_the_outputs():
    w, hessians = torch.randn(2, 5, 4, 3), torch.stack([hessian_of(12), hessian_of(12)])
    q = db.quantize(w, "int8", batch_dims=1, hessian=hessians)
    for entry in range(2):
        assert_same_quantized(q[entry], db.quantize(w[entry], "int8", hessian=hessians[entry]))


def test_a_transposed_convolutions_columns_are_its_first_axis():
    w, hessian = torch.randn(11, 5, 3), hessian_of(11)
    rows = w.permute(1, 2, 0).reshape(15, 11)
    blocks = in_falling_order([list(range(11))], hessian)
    expected = textbook_gptq(rows, hessian, blocks, rows_per_scale=3)
    q = db.quantize(w, db.Scheme("int4", -1), (0, 2), hessian=hessian)
    assert_nearly_equal(q, expected.view(5, 3, 11).permute(2, 0, 1))
    with pytest.raises(db.ArgumentError, match=r"of shape \(11, 11\)"):
        db.quantize(w, "int8_row", (0, 2), hessian=hessian[None])


@pytest.mark.parametrize("block", [-1, ()])
def test_each_group_has_its_hessian_and_groups_keep_a_scale_that_they_share(block):
    w, hessians = torch.randn(6, 11), torch.stack([hessian_of(11), hessian_of(11)])
    step = None if block else w.abs().max() / 7
    parts = [
        textbook_gptq(part, hessian, in_falling_order([list(range(11))], hessian), step=step)
        for part, hessian in zip(w.chunk(2), hessians, strict=True)
    ]
    assert_nearly_equal(
        db.quantize(w, db.Scheme("int4", block), hessian=hessians), torch.cat(parts)
    )


def test_one_hessian_in_a_stack_and_a_single_row_are_taken_too():
    w, hessian = torch.randn(3, 11), hessian_of(11)
    q = db.quantize(w, "int8_row", hessian=hessian)
    assert_same_quantized(db.quantize(w, "int8_row", hessian=hessian[None]), q)
    assert_nearly_equal(db.quantize(w[0], "int8_row", hessian=hessian), q.dequantize()[0])


def test_a_weight_of_one_value_has_its_hessian_checked():
    with pytest.raises(db.ArgumentError, match="hessian is X"):
        db.quantize(torch.ones(1), "int8", hessian=torch.eye(3))


@pytest.mark.parametrize("w", [torch.ones(()), torch.ones(0, 5), torch.ones(3, 5, device="meta")])
def test_with_nothing_to_round_the_hessian_is_not_read(w):
    q = db.quantize(w, "int8", hessian=torch.eye(5) / 0)
    assert (q.shape, q.device) == (w.shape, w.device)


def test_the_dtype_and_the_gradient_are_those_of_the_weight_even_under_autocast():
    w, hessian = torch.randn(5, 40).bfloat16().requires_grad_(), hessian_of(40)
    expected = db.quantize(w.detach(), "int4_group", hessian=hessian)
    with torch.autocast("cpu"):
        q = db.quantize(w, "int4_group", hessian=hessian.requires_grad_())
    assert_same_quantized(q, expected)
    q.dequantize().sum().backward()
    assert q.dtype == torch.bfloat16 and torch.equal(w.grad, torch.ones_like(w))


def test_a_quantized_weight_is_rounded_from_its_values():
    q, hessian = sample("fp8", 5, 11), hessian_of(11)
    expected = db.quantize(q.dequantize(), "int4_group", hessian=hessian)
    assert_same_quantized(
        db.quantize(q, "int4_group", hessian=hessian, rounding="Nearest"), expected
    )


def test_random_rounding_and_infinite_weights_are_refused():
    with pytest.raises(db.ArgumentError, match="cannot be stochastic"):
        db.quantize(torch.ones(2, 3), "int8", hessian=torch.eye(3), rounding="stochastic")
    with pytest.raises(db.ArgumentError, match="x holds NaN or infinity"):
        db.quantize(torch.eye(3).log(), "int8", hessian=torch.eye(3))
