"""The public functions hand on each argument, and name the cause of an error."""

import pytest
import torch
from cases import BF16, E4M3
from operator_calls import DEVICES
from torch.nn import functional

import dtype_bridge as db


@pytest.mark.parametrize("device", ["meta", *DEVICES])
@pytest.mark.parametrize("scheme", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize(("m", "k", "n"), [(0, 32, 8), (4, 0, 8), (4, 32, 0)])
def test_empty_axes_give_what_torch_gives(device, scheme, m, k, n):
    x, w, bias = (torch.ones(shape, device=device) for shape in [(m, k), (n, k), (n,)])
    y = db.linear(*([db.quantize(t, scheme) for t in (x, w)] if scheme else (x, w)), bias)
    torch.testing.assert_close(y, functional.linear(x, w, bias))
    assert db.conv(torch.ones(0, 2, 5, device=device), x.new_ones(3, 2, 1)).shape == (0, 3, 5)


STACK = torch.ones(2, 6, 8)
X, IMAGE, KERNEL = torch.ones(4, 8), torch.ones(1, 4, 5, 5), torch.ones(6, 4, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.matmul(X, X), "w.mT"),
        (lambda: db.matmul(X.expand(2, 4, 8), X.mT.expand(3, 8, 4)), "do not broadcast"),
        (lambda: db.matmul(X.sum(), X), "inner sizes"),
        (lambda: db.linear(X, X.numpy()), "w must be a torch.Tensor"),
        (lambda: db.linear(X, X[None]), r"\[out, in\]"),
        (lambda: db.linear(X, X.half()), "Cast one"),
        (lambda: db.linear(X, X.to("meta")), "w is on meta"),
        (lambda: db.linear(X, db.cast(X, "fp4")), "Wrap other codes"),
        (lambda: db.linear(X, X, torch.ones(5)), "does not fit"),
        (lambda: db.linear(X, X, torch.ones(4).int()), "bias must be a float"),
        (lambda: db.linear(X, X, activation="tanh"), "activation is one of"),
        (lambda: db.linear(X, X, out_dtype="int32"), "two plain int8"),
        (lambda: db.linear(X, X, out_scale=2.0), "goes with an FP8"),
        (lambda: db.linear(X, X, out_dtype=E4M3, out_scale=0), "positive"),
        (lambda: db.linear(X, X, out_dtype=E4M3, out_scale=torch.tensor(-1.0)), "positive"),
        (lambda: db.linear(X, X, out_dtype=E4M3, out_scale=torch.ones(()).half()), "float16"),
        (lambda: db.attention(*[X[None, None]] * 3, torch.ones(4, 4).bool()), "no mask"),
        (lambda: db.conv(IMAGE, X), "3 to 5 axes"),
        (lambda: db.conv(X, KERNEL), "2-D convolution"),
        (lambda: db.conv(IMAGE, KERNEL, groups=2), "in 2 groups"),
        (lambda: db.conv(IMAGE, KERNEL, stride=0), "stride is an integer from 1"),
        (lambda: db.conv(IMAGE, KERNEL, padding="full"), "padding is an integer"),
        (lambda: db.conv(IMAGE, KERNEL, stride=2, padding="same"), "stride of 1"),
        (lambda: db.conv(IMAGE, KERNEL, dilation=3), "too small"),
        (lambda: db.conv(IMAGE, KERNEL, torch.ones(4)), r"not \(6,\)"),
        (lambda: db.conv_transpose(IMAGE, KERNEL[:4], output_padding=1), "less than the stride"),
        (lambda: db.matmul_graph(X, X.mT)(X.to(BF16), X.mT), r"float32\[4, 8\] as a, not bfloat16"),
        (lambda: db.matmul_graph(X, X.mT)(X, X.mT, torch.ones(4)), "nothing as bias"),
        (lambda: db.matmul_graph(X, X.mT).autotune(X.to("meta"), X.mT.to("meta")), "timed on a"),
        (lambda: db.linear(X, X, route="cudn"), "Did you mean 'cudnn'"),
        (lambda: db.linear(X, X, route="cudnn"), "no kernel for linear.* on cpu"),
        (lambda: db.linear(X, X, residual=X), "not the output's"),
        (lambda: db.linear(X, X, out=X), r"out is float32\[4, 8\]"),
        (lambda: db.linear(X.clone().requires_grad_(), X, out=X[:, :4]), "through out="),
        (lambda: db.gated_linear(X, X, X[:2]), "gate and up"),
        (lambda: db.grouped_linear(X, STACK, torch.tensor([3, 2])), "starts at 3 and ends at 2"),
        (lambda: db.grouped_linear(X, STACK, torch.tensor([1, 5])), "at most the 4 rows"),
        (lambda: db.grouped_linear(X, STACK, torch.tensor([-1, 4])), "starts at 0 and ends at -1"),
        (lambda: db.grouped_linear(X, STACK, torch.tensor([0, 1, 4])), "each of the 2 experts"),
        (lambda: db.grouped_linear(X, STACK.mT, torch.tensor([1, 4])), "go in as w.mT"),
        (lambda: db.attention(X, X, X), r"\[batch, heads"),
        (lambda: db.attention(IMAGE, IMAGE[:, :3], IMAGE[:, :3]), "a multiple of those"),
        (lambda: db.attention(IMAGE, IMAGE, IMAGE, "left"), "bottom_right"),
        (lambda: db.graph(torch.matmul, X, X), "such as dtype_bridge.linear"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()
