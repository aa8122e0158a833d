"""Which kernels a job launches, what they are specialised on, and what happens if they fail."""

import re
import subprocess
import warnings
from unittest import mock

import dry_run
import numpy as np
import pytest
import torch
from helpers import NVDISASM, WIDE
from kernel_jobs import (
    UNWRITTEN,
    assert_dequantizes_as_reference,
    assert_quantizes_as_reference,
    buffers_for,
    job_for,
    varied,
)

import dtype_bridge as db
from dtype_bridge.tensors.kernels import (
    backends,
    failures,
    gpu,
    reference,
    triton_kernels,
    triton_measure,
)
from dtype_bridge.tensors.kernels.job import Buffers
from dtype_bridge.tensors.kernels.triton_launch import Launch
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.slow
def test_an_instruction_that_rounds_differently_is_not_used():
    def through_float16(launch):
        values, *rest = launch.arguments
        if rest[-1].convert:
            launch = launch._replace(arguments=(values.half().float(), *rest))
        dry_run.triton_interpreter.interpret(launch)

    with dry_run.triton_on("cpu", 900), mock.patch.object(Launch, "run", through_float16):
        gpu._conversions.clear()
        with pytest.warns(UserWarning, match="done in software"):
            assert db.cast(torch.tensor([1.0625 + 2**-20]), "fp8").item() == 1.125
        gpu._conversions.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", PRESETS)
def test_nothing_waits_for_the_gpu(scheme):
    x = torch.randn(256, 256, device="cuda")
    db.quantize(x, scheme)  # The first use of a conversion instruction checks it, which waits.
    torch.cuda.set_sync_debug_mode("error")
    try:
        back = db.quantize(x, scheme).dequantize()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(back.cpu(), db.quantize(x.cpu(), scheme).dequantize())


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu_name", "scheme", "columns"),
    [
        ("a100", "fp8_row", 147),
        ("h100", "fp8_row", 147),
        ("h100", "int8_row", 27),
        ("a100", "fp8_row", 4099),
    ],
)
def test_rows_that_do_not_fill_a_tile_spill_no_registers(gpu_name, scheme, columns, tmp_path):
    with dry_run.on(gpu_name) as launches:
        db.quantize(torch.ones(4, columns, dtype=torch.bfloat16), scheme)
    assert launches.triton
    for kernel in launches.triton:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        listing = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)
        assert not re.search(r"\bSTL\b", listing)


def config_of(*arguments, dtype=torch.float32, **fields):
    return gpu.config_for(job_for(*arguments, **fields), dtype, "")


@pytest.mark.parametrize(
    ("element", "shape", "block", "height_width_span_size", "pieces"),
    [
        ("e4m3", (3, 5, 96), (1, 32), (1, 32, 32, 32), 256),
        ("e4m3", (3, 5, 48), (1, 1), (1, 1, 1, 1), 8192),
        ("e4m3", (3, 5, 104), (1, 24), (1, 24, 32, 32), 64),
        ("e4m3", (1, 7, 100), (1, 99), (1, 99, 128, 128), 16),
        ("e4m3", (1, 7, 100), (1, 100), (1, 128, 128, 128), 16),
        ("e4m3", (1, 7, 100), (1, 500), (1, 128, 128, 128), 16),
        ("int3", (1, 7, 3), (1, 3), (1, 8, 8, 8), 256),
        ("e4m3", (1, 300, 400), (128, 128), (128, 128, 128, 16384), 1),
        ("e4m3", (1, 6, 400), (5, 24), (5, 24, 32, 256), 32),
        ("e4m3", (1, 5, 400), (5, 24), (8, 24, 32, 256), 32),
        ("e4m3", (1, 5, 400), (100, 24), (128, 24, 32, 4096), 2),
        ("e4m3", (1, 5, 4000), (128, 1000), (16, 1000, 1024, 16384), 1),
        ("e4m3", (1, 7, 16384), (1, 16384), (1, 16384, 16384, 16384), 1),
    ],
)
def test_a_piece_is_a_block_that_grows_along_an_axis_which_it_spans(
    element, shape, block, height_width_span_size, pieces
):
    config = config_of(element, shape, block)
    assert (config.height, config.width, config.span, config.size) == height_width_span_size
    assert (config.pieces, config.measured) == (pieces, False)


@pytest.mark.parametrize(
    ("shape", "block", "rule", "width"),
    [
        ((1, 7, 16385), (1, 16385), "nearest", 8192),
        ((1, 600, 100), (999, 999), "nearest", 128),
        ((3, 900, 100), (300, 100), "nearest", 128),
        ((1, 601, 100), (300, 100), "given", 128),
        ((1, 600, 128), (600, 128), "given", 128),
        ((1, 7, 40000), (1, 24576), "given", 8192),
        ((1, 1, 40000), (1, 40000), "none", 8192),
    ],
)
def test_a_large_block_is_split_and_measured_if_its_scale_is_to_be_found(shape, block, rule, width):
    config = config_of("e4m3", shape, block, rule=rule)
    assert (config.height, config.width, config.measured) == (1, width, rule == "nearest")


@pytest.mark.parametrize(
    "job",
    [
        job_for("e4m3", (1, 7, 49152), (1, 24576)),
        job_for("e4m3", (1, 601, 100), (300, 100)),
        job_for("e4m3", (1, 7, 40000), (1, 20000), rule="given"),
        job_for("e4m3", (1, 600, 400), (300, 100), rule="given"),
        job_for("e4m3", (1, 7, 20000), (1, 20000), "e8m0", "search"),
        job_for("e4m3", (1, 7, 20000), (1, 20000), "e4m3", find_global=True),
        job_for("fp4", (1, 7, 70), (1, 7)),
        job_for("e2m3", (1, 7, 70), (1, 6)),
        job_for("e4m3", (3, 2**28, 96), (1, 32)),
        job_for("e4m3", (1, 2**31 - 8192, 32), (4, 32)),
    ],
)
def test_what_the_kernel_cannot_do_has_no_config(job):
    assert gpu.config_for(job, torch.float32, "") is None


def test_the_most_rows_leave_room_for_a_tile_in_32_bits():
    assert config_of("e4m3", (1, 2**31 - 8193, 32), (1, 32)).flat


def test_long_blocks_with_swizzled_scales_are_left_to_torch():
    x, scheme = varied((3, 20000)), db.Scheme("e4m3", 20000, "e8m0")
    with backends.using(gpu), mock.patch.object(Launch, "run") as run:
        q = db.quantize(x, scheme, swizzle=True)
    run.assert_not_called()
    assert torch.equal(q.dequantize(), db.quantize(x, scheme).dequantize())


@pytest.mark.parametrize(
    ("shape", "block", "swizzled", "flat"),
    [
        ((3, 5, 96), (1, 32), False, True),
        ((3, 5, 32), (1, 99), False, True),
        ((3, 5, 100), (1, 32), False, False),
        ((3, 5, 96), (1, 24), False, False),
        ((3, 5, 128), (2, 32), False, False),
        ((1, 5, 96), (1, 32), True, True),
        ((2, 192, 96), (1, 32), True, False),
        ((3, 384, 96), (1, 32), True, True),
        ((1, 2**24 - 1, 32), (1, 32), True, True),
        ((1, 2**24, 32), (1, 32), True, False),
        ((1, 2**23, 96), (1, 32), True, False),
    ],
)
def test_a_job_is_flat_if_its_blocks_and_their_scales_lie_in_order(shape, block, swizzled, flat):
    config = config_of("e4m3", shape, block, "e8m0", swizzled=swizzled)
    assert (config.flat, config.swizzled) == (flat, swizzled)


def test_flat_blocks_of_16_to_128_load_in_runs_unless_codes_and_scales_are_bytes():
    sizes = 8, 16, 32, 48, 128, 256
    in_runs = [size for size in sizes if config_of("e4m3", (1, 5, 768), (1, size)).in_runs]
    assert in_runs == [16, 32, 128]
    assert config_of("fp4", (1, 5, 96), (1, 32), "e8m0").in_runs
    assert config_of("e2m3", (1, 5, 96), (1, 32), "e8m0").in_runs
    assert not config_of("e4m3", (1, 5, 96), (1, 32), "e8m0").in_runs


@pytest.mark.parametrize(
    ("columns", "width", "expected"), [(80, 48, True), (80, 24, False), (72, 32, False)]
)
def test_vectors_are_whole_if_rows_and_pieces_are_multiples_of_16(columns, width, expected):
    assert config_of("e4m3", (1, 5, columns), (1, width)).whole_vectors is expected


@pytest.mark.parametrize(
    ("shape", "fields", "expected"),
    [
        ((1, 256, 100), {}, False),
        ((1, 255, 128), {}, True),
        ((1, 256, 129), {}, True),
        ((1, 255, 129), {"rule": "given"}, False),
        ((1, 255, 129), {"rule": "floor"}, True),
        ((1, 255, 129), {"swizzled": False}, False),
    ],
)
def test_swizzled_scales_that_are_found_get_their_padding_cleared(shape, fields, expected):
    config = config_of("e4m3", shape, (1, 32), "e8m0", **{"swizzled": True} | fields)
    assert config.pads_scales is expected


def test_a_config_holds_the_constants_of_its_formats():
    nvfp4 = config_of("fp4", (1, 5, 32), (1, 16), "e4m3", find_global=True, dtype=torch.float16)
    assert (nvfp4.element.high, nvfp4.scale.high, nvfp4.reach) == (6, 448, 2688)
    assert (nvfp4.bits, nvfp4.pack, nvfp4.pack_bytes, nvfp4.limit) == (4, 2, 1, 0x477FE000)
    int3 = config_of("int3", (1, 5, 32), (1, 16), rule="up", dtype=torch.float64)
    assert (int3.scale, int3.reach, int3.spare, int3.rule) == (None, 1, 1, "up")
    assert (int3.bits, int3.pack, int3.pack_bytes, int3.limit) == (3, 8, 3, 0x7F7FFFFF)
    assert config_of("e5m2", (1, 1, 32), saturate=False).element.overflow_code == 0x7C


def launches_of(job, name="quantize", dtype=torch.float32, **options):
    values = torch.empty(job.shape, dtype=dtype, device="meta")
    return gpu.launches(name, buffers_for(values, job, **options), job, "")


@pytest.mark.parametrize(
    ("job", "programs", "sizes", "warps"),
    [
        (job_for("fp4", (3, 70, 101), (1, 16)), 12, (3, 70, 101, 51, 1, 16), 4),
        (
            job_for("e4m3", (3, 70, 100), (9, 999), "e8m0", "search"),
            24,
            (3, 70, 100, 100, 9, 100),
            16,
        ),
        (job_for("e4m3", (3, 5, 400), (128, 128), "e8m0"), 12, (3, 5, 400, 400, 128, 128), 4),
        (job_for("e4m3", (1, 600, 96), (999, 999), rule="given"), 10, (1, 600, 96, 96, 600, 96), 4),
    ],
)
@pytest.mark.parametrize("name", ["quantize", "dequantize"])
def test_a_job_that_needs_no_measuring_is_one_launch(name, job, programs, sizes, warps):
    (launch,) = launches_of(job, name)
    assert (launch.kernel, launch.grid) == (getattr(triton_kernels, name), (programs,))
    assert launch.arguments[6:-1] == (None, 0, *sizes)
    exact = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
    assert launch.options == {"num_warps": warps, **exact}


def test_bfloat16_goes_to_the_kernel_as_int16():
    job = job_for("e4m3", (1, 1, 32))
    given = [launches_of(job, dtype=dtype)[0].arguments[0].dtype for dtype in WIDE]
    assert given == [torch.float32, torch.int16, torch.float16, torch.float64]


@pytest.mark.parametrize(
    ("job", "affine", "runs", "length", "measurers"),
    [
        (job_for("uint8", (5, 21, 7000), (7, 7000)), True, 15, 49000, 3),
        (job_for("e4m3", (5, 7, 7000), (99, 7000)), False, 5, 49000, 3),
        (job_for("e4m3", (1, 1, 2**23), (1, 2**23)), False, 1, 2**23, 256),
        (job_for("fp4", (3, 70, 160), (1, 16), "e4m3", find_global=True), False, 1, 33600, 3),
    ],
)
def test_a_range_is_measured_by_a_program_for_each_16384_values(
    job, affine, runs, length, measurers
):
    measuring, quantizing = launches_of(job, affine=affine)
    _, extremes, *numbers = measuring.arguments
    assert (measuring.kernel, measuring.grid) == (triton_measure.measure, (runs * measurers,))
    assert (extremes.dtype, extremes.shape) == (torch.int32, (2 * runs * measurers,))
    assert numbers == [length, measurers, job.find_global, affine, 16384]
    assert measuring.options["num_warps"] == 8
    assert quantizing.arguments[6] is extremes and quantizing.arguments[7] == measurers


@pytest.fixture
def unused_gpu(monkeypatch):
    """An H100 on which nothing has been checked, or has failed."""
    monkeypatch.setattr(gpu, "_failures", {})
    monkeypatch.setattr(gpu, "_conversions", {})
    monkeypatch.setattr(gpu, "capability_of", lambda device: 900)
    monkeypatch.setattr(failures, "_warned", set())


def test_a_kernel_that_failed_is_reported_once_and_not_tried_again(unused_gpu):
    steps = mock.Mock()
    steps.broken.run.side_effect = RuntimeError("no compiler")
    with pytest.warns(RuntimeWarning, match="run `cast`, so torch.*RuntimeError: no compiler."):
        assert gpu.try_launching("cast", 1, [steps.broken, steps.first]) is False
    with warnings.catch_warnings(action="error"):
        assert gpu.try_launching("cast", 1, [steps.first]) is False
        assert gpu.try_launching("cast", 2, [steps.first, steps.second]) is True
    assert [call[0] for call in steps.mock_calls] == ["broken.run", "first.run", "second.run"]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError, MemoryError, db.ArgumentError, UserWarning]
)
def test_an_error_that_a_fallback_would_meet_too_is_raised(unused_gpu, error):
    launch = mock.Mock(**{"run.side_effect": [error("stop"), None]})
    with pytest.raises(error):
        gpu.try_launching("cast", 1, [launch])
    assert gpu.try_launching("cast", 1, [launch])


def test_torch_does_the_job_of_a_kernel_that_fails(unused_gpu, monkeypatch):
    monkeypatch.setattr(Launch, "run", mock.Mock(side_effect=RuntimeError("no compiler")))
    job = job_for("int8", (3, 5, 40), (1, 16))
    buffers = buffers_for(varied(job.shape), job)
    with pytest.warns(RuntimeWarning):
        assert_quantizes_as_reference(gpu, buffers, job)
    assert_dequantizes_as_reference(gpu, buffers, job)


def test_torch_does_not_repeat_the_job_of_a_kernel_that_ran(unused_gpu, monkeypatch):
    monkeypatch.setattr(Launch, "run", mock.Mock())
    job = job_for("int8", (3, 5, 40), (1, 16))
    buffers = buffers_for(varied(job.shape), job)
    gpu.quantize(buffers, job)
    assert Launch.run.call_count == 1 and (buffers.data == UNWRITTEN).all()


CPU, CAST = torch.device("cpu"), job_for("e4m3", (3, 5, 7))


def test_an_instruction_is_checked_once_on_each_bfloat16_and_its_neighbours(
    unused_gpu, monkeypatch
):
    checks = []

    def run_correctly(launch):
        values, codes, *_, config = launch.arguments
        checks.append((values.view(torch.int32).flatten(), launch.arguments[8:-1], config.convert))
        reference.quantize(Buffers(values, codes), job_for("e4m3", values.shape))

    monkeypatch.setattr(Launch, "run", run_correctly)
    assert "e4m3x2" in gpu.conversion(CAST, CPU)
    assert gpu.conversion(CAST._replace(saturate=False), CPU) == ""
    ((bits, sizes, convert),) = checks
    assert convert == gpu.conversion(CAST, CPU)
    assert sizes == (1, 1, 196608, 196608, 1, 196608)
    expected = (np.arange(65536)[:, None] * 65536 + [-1, 0, 1]) % 2**32
    assert np.array_equal(np.sort(bits.numpy().view(np.uint32)), np.sort(expected, None))


def test_an_instruction_that_fails_its_check_is_reported_once(unused_gpu, monkeypatch):
    monkeypatch.setattr(Launch, "run", lambda launch: launch.arguments[1].zero_())
    with pytest.warns(UserWarning, match="rounds to float8_e4m3fn differently") as caught:
        assert [gpu.conversion(CAST, CPU), gpu.conversion(CAST, CPU)] == ["", ""]
    assert [warning.filename for warning in caught] == [gpu.__file__]


def test_an_instruction_whose_check_cannot_run_is_not_used(unused_gpu, monkeypatch):
    monkeypatch.setattr(Launch, "run", mock.Mock(side_effect=RuntimeError("no compiler")))
    with pytest.warns(RuntimeWarning, match="no compiler") as caught:
        assert gpu.conversion(CAST, CPU) == ""
    assert len(caught) == 1


def test_the_check_waits_until_no_graph_is_being_captured(unused_gpu, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "is_current_stream_capturing", mock.Mock(side_effect=[True, False])
    )
    monkeypatch.setattr(gpu, "_matches_reference", lambda *_: True)
    device = torch.device("cuda")
    assert gpu.conversion(job_for("int8", (1, 1, 8)), device) == ""
    assert gpu.conversion(CAST, device) == ""
    assert "e4m3x2" in gpu.conversion(CAST, device)
