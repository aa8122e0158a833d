import pytest
import torch
from helpers import SCHEMES, sqnr
from quantized_samples import correlated_inputs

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
