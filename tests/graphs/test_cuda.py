"""What only a card can show."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dtype_bridge as db

pytestmark = pytest.mark.gpu


def halves(*shape):
    return torch.randint(-2, 3, shape, device="cuda").bfloat16()


def test_threads_run_on_their_own_streams():
    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = halves(512, 64)
            return torch.equal(db.linear(x, x), x @ x.mT)

    assert all(ThreadPoolExecutor(4).map(work, range(16)))


def test_a_captured_call_follows_its_inputs():
    x, w = halves(128, 128), db.quantize(halves(128, 128), "int8_row")

    def step():
        return db.linear(db.quantize(x, "int8_row"), w)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step()
    x.copy_(halves(128, 128))
    graph.replay()
    assert torch.equal(y, step())


def test_emulation_warns_once_and_strict_refuses_it():
    x, w = halves(24, 128), db.quantize(halves(56, 128), "mxfp6")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        db.linear(x, w), db.linear(x, w)
    assert [warning.category for warning in caught] == [db.EmulationWarning]
    with pytest.raises(db.UnsupportedGraphError, match="strict"):
        db.linear(x, w, strict=True)


def test_autotuning_keeps_the_answer():
    x = halves(256, 64)
    assert torch.equal(db.matmul_graph(x, x.mT).autotune(x, x.mT, plans=3)(x, x.mT), x @ x.mT)


def test_float32_is_not_tf32_and_gelu_is_not_its_approximation():
    x = torch.linspace(-3, 3, 64 * 64, device="cuda").view(64, 64)
    torch.testing.assert_close(db.matmul(x, torch.eye(64, device="cuda")), x, rtol=0, atol=0)
    x, bias = x.bfloat16(), halves(64) * 0
    y = db.matmul(x, torch.eye(64).to(x), bias.float(), "gelu", torch.float32)
    torch.testing.assert_close(y, torch.nn.functional.gelu(x.float()), rtol=0, atol=2e-5)
