"""A kernel that cannot be built, or is wrong, gives way to the next route with one warning."""

import contextlib
import os
import subprocess
import warnings
from unittest import mock

import cudnn
import dry_run
import pytest
import torch
from cases import BF16, exact, meta
from helpers import assert_same_quantized, assert_same_values, python, sqnr
from torch.nn import functional
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

import dtype_bridge as db
from dtype_bridge.graphs.runtime import probe
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.tensors.kernels.triton_launch import Launch

pytestmark = pytest.mark.driver
BUILD_ERRORS = [
    (CompilationError(None, None, "no such operation"), "no such operation"),
    (OutOfResources(131072, 101376, "shared memory"), "shared memory"),
    (PTXASError("unknown architecture"), "unknown architecture"),
    (subprocess.CalledProcessError(1, "gcc"), "gcc"),
    (RuntimeError("Failed to find C compiler."), "C compiler"),
    (PermissionError(13, "Permission denied", "/nonexistent/.triton"), "TRITON_CACHE_DIR"),
]


@contextlib.contextmanager
def runtime_warnings():
    """Yields a list that holds their messages once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is RuntimeWarning]


def failing(kernel_name, error):
    run = Launch.run

    def launch(self):
        if self.kernel.__name__ in kernel_name:
            raise error
        run(self)

    return mock.patch.object(Launch, "run", launch)


def layer(columns=32, scheme="fp8_row"):
    return torch.randn(2, 64, dtype=BF16), db.quantize(torch.randn(columns, 64, dtype=BF16), scheme)


@pytest.mark.slow
@pytest.mark.parametrize(("error", "cause"), [BUILD_ERRORS[0], BUILD_ERRORS[-1]])
def test_a_product_that_triton_cannot_build_runs_elsewhere(error, cause, empty_cache):
    layers = [layer(32, "nvfp4"), layer(48, "nvfp4")]
    with dry_run.on("h100"), failing("multiply", error), runtime_warnings() as messages:
        results = [db.linear(x, w) for x, w in layers * 2]
    assert all(
        sqnr(exact(x) @ exact(w).mT, y) > 40 for (x, w), y in zip(layers * 2, results, strict=True)
    )
    assert len(messages) == 1 and cause in messages[0]


@pytest.mark.parametrize(("error", "cause"), BUILD_ERRORS)
def test_quantizing_that_triton_cannot_build_gives_the_same_bits(error, cause):
    x = torch.randn(9, 64)
    with dry_run.on("h100"), failing("quantize dequantize", error), runtime_warnings() as messages:
        q = db.quantize(x, "mxfp4")
        values = q.dequantize()
    assert_same_quantized(q, db.quantize(x, "mxfp4"))
    assert_same_values(values, q.dequantize())
    assert len(messages) == 1 and cause in messages[0]


@pytest.mark.slow
def test_a_kernel_that_passed_in_an_earlier_process_may_still_fail_to_build(empty_cache):
    x, w = layer(32, "nvfp4")
    with dry_run.on("h100"), runtime_warnings() as messages:
        db.linear(x, w)
        CACHE.forget()
        with failing("multiply", RuntimeError("Failed to find C compiler.")):
            y = db.linear(x, w)
    assert sqnr(exact(x) @ exact(w).mT, y) > 40 and len(messages) == 1


@pytest.mark.slow
@pytest.mark.parametrize("error", [NotImplementedError("not here"), RuntimeError("not here")])
def test_a_plan_that_cudnn_cannot_build_runs_elsewhere_and_is_tried_again(error, empty_cache):
    x, w = (db.quantize(torch.randn(rows, 64, dtype=BF16), "fp8_row") for rows in (8, 32))
    broken = mock.patch.object(cudnn.pygraph, "build_plan_at_index", side_effect=error)
    with dry_run.on("b200") as launches, broken, runtime_warnings() as messages:
        y = db.linear(x, w, activation="relu")
    assert sqnr((exact(x) @ exact(w).mT).relu(), y) > 40 and not launches.cudnn
    assert len(messages) == 1 and "not here" in messages[0]
    with dry_run.on("b200") as launches:
        db.linear(x, w, activation="relu")
    assert launches.cudnn


@pytest.mark.slow
def test_check_names_the_cache_that_triton_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    code = """
        import torch, dtype_bridge as db
        x = torch.empty(16, 256, dtype=torch.bfloat16, device="meta")
        try:
            db.graph(db.linear, x, db.quantize(x, "fp8_row"), route="triton").check("h100")
        except db.UnsupportedGraphError as error:
            print(error)
    """
    environment = {key: value for key, value in os.environ.items() if "TRITON" not in key}
    assert "TRITON_CACHE_DIR" in python(code, env=environment | {"HOME": str(tmp_path / "file")})


def test_torchs_own_unquantized_operators_are_not_checked(empty_cache):
    x, image = torch.randn(16, 64, dtype=BF16), torch.randn(2, 8, 8, 8, dtype=BF16)
    with dry_run.on("h100"), mock.patch.object(probe, "seeded_operands") as seeded:
        db.linear(x, x), db.attention(image, image, image), db.conv(image, image)
    assert not seeded.called


def test_one_check_serves_every_number_of_rows(empty_cache):
    x, w = (db.quantize(torch.randn(rows, 64, dtype=BF16), "fp8_row") for rows in (300, 32))
    with dry_run.on("h100") as launches:
        for rows in 1, 5, 70, 300:
            db.linear(x[:rows], w)
    assert len(launches.scaled_mm) == 1 + 4


def without_memory_for_seeded_operands():
    return mock.patch.object(probe, "seeded_operands", side_effect=torch.OutOfMemoryError())


@pytest.mark.parametrize("gain", [0.0, 1.1, 1.0])
def test_with_no_memory_to_spare_a_kernel_is_checked_on_the_callers_operands(gain, empty_cache):
    x, w = (db.quantize(torch.randn(rows, 64, dtype=BF16), "fp8_row") for rows in (8, 32))
    with dry_run.on("h100"), without_memory_for_seeded_operands(), runtime_warnings() as messages:
        scaled_mm = functional.scaled_mm
        with mock.patch.object(functional, "scaled_mm", lambda **given: gain * scaled_mm(**given)):
            y = db.linear(x, w, route="torch")
    assert sqnr(exact(x) @ exact(w).mT, y) > 40
    assert len(messages) == (gain != 1.0)


def test_a_kernel_that_cannot_be_checked_is_not_used_and_is_checked_later(empty_cache):
    zeros, w = (db.quantize(torch.full((32, 64), value), "fp8_row") for value in (0.0, 1.0))
    with dry_run.on("h100") as launches:
        with without_memory_for_seeded_operands(), pytest.raises(torch.OutOfMemoryError):
            db.linear(zeros, w)
        launches.scaled_mm.clear()
        db.linear(zeros, w)
    assert len(launches.scaled_mm) == 2


def test_the_check_does_not_depend_on_the_default_dtype(empty_cache):
    x, w = (db.quantize(torch.randn(32, 64, dtype=BF16), "fp8") for _ in "xw")
    torch.set_default_dtype(BF16)
    try:
        with dry_run.on("h100") as launches, runtime_warnings() as messages:
            db.linear(x, w, out_dtype="fp8", out_scale=0.5, route="torch")
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(launches.scaled_mm) == 2 and not messages


@pytest.mark.slow
def test_a_declined_plan_gives_way_to_the_next_plan(empty_cache, monkeypatch):
    build, declined = cudnn.pygraph.build_plan_at_index, []

    def decline_the_first(graph, index):
        if not declined:
            declined.append(index)
            raise NotImplementedError("this plan cannot serve the graph")
        return build(graph, index)

    monkeypatch.setattr(cudnn.pygraph, "build_plan_at_index", decline_the_first)
    x = meta(BF16, 64, 64)
    with pytest.warns(RuntimeWarning, match="cannot serve"):
        assert db.graph(db.linear, x, x, route="cudnn").check("h100").status == "native"
