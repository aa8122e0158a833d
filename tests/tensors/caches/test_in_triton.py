"""Which writes go to the Triton kernel, and with which arguments."""

from unittest import mock

import dry_run
import pytest
import torch
from cache_writes import new_cache

import dtype_bridge as db
from dtype_bridge.tensors.caches import in_torch, in_triton
from dtype_bridge.tensors.caches.job import CacheWrite
from dtype_bridge.tensors.kernels import gpu


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu_name", "kind"),
    [
        *[("a100", kind) for kind in ("fp8_row", "uint8", "int4_group", "nvfp4", torch.bfloat16)],
        *[("h100", kind) for kind in ("fp8", "fp8_group", "int8_row", "mxfp8")],
        *[("b200", kind) for kind in ("int8", "mxfp6", "mxfp4", "nvfp4")],
    ],
    ids=str,
)
def test_it_is_one_launch(gpu_name, kind):
    cache, values = new_cache(kind, 1, 4, 128), torch.randn(1, 2, 1, 128).bfloat16()
    with dry_run.on(gpu_name) as launches:
        db.write_cache(cache, values, torch.tensor([1]))  # It checks the GPU's conversion first.
        launches.triton.clear()
        with torch.profiler.profile() as profile, mock.patch("triton_interpreter.interpret"):
            db.write_cache(cache, values, torch.tensor([2]))
    assert [kernel.name for kernel in launches.triton] == ["write_rows"]
    assert "aten::copy_" not in {event.name for event in profile.events()}


def job_with(size=40, dtype=torch.bfloat16, batch=3, heads=5, **changes):
    """Seven new tokens for each sequence, and a cache of eleven pages of nine slots."""
    codes = torch.empty(11, heads, 9, size, dtype=dtype, device="meta")
    values = torch.empty(batch, heads, 7, size, device="meta")
    positions = torch.empty(batch, dtype=torch.int64, device="meta")
    return CacheWrite(codes, None, None, None, None, values, positions, None)._replace(**changes)


def launch_of(job, scheme=None, succeeds=True):
    """Returns the launch, or None if torch's operations did the write."""
    with (
        mock.patch.object(gpu, "try_launching", return_value=succeeds) as launching,
        mock.patch.object(in_torch, "write") as fallback,
    ):
        in_triton.write(job, scheme)
    if fallback.called:
        return None
    _, config, (launch,) = launching.call_args.args
    assert config is launch.arguments[-1]
    return launch


def test_a_program_takes_each_head_of_each_token():
    table = torch.empty(4, 3, dtype=torch.int32).mT
    launch = launch_of(job_with(block_table=table))
    assert launch.grid == (105,) and launch.arguments[2].stride() == (4, 1)
    assert launch.arguments[4:7] == (None, None, None)
    assert launch.arguments[7:11] == (7, 36, 11, 9)
    assert launch.arguments[11:] == (1400, 280, 40, 1800, 360, 40, 0, 0, 0, (5, 40, 64, None))
    assert launch.options["enable_fp_fusion"] is False


@pytest.mark.parametrize(
    ("size", "span", "warps"), [(5, 32, 1), (512, 512, 1), (513, 1024, 2), (4096, 4096, 8)]
)
def test_a_warp_takes_512_values_of_a_head(size, span, warps):
    launch = launch_of(job_with(size))
    assert (launch.arguments[-1].span, launch.options["num_warps"]) == (span, warps)


def test_plain_fp8_is_written_as_bytes_with_no_scale():
    launch = launch_of(job_with(dtype=torch.float8_e5m2))
    quantizing = launch.arguments[-1].quantizing
    assert (launch.arguments[3].dtype, quantizing.rule, quantizing.element.high) == (
        torch.uint8,
        "given",
        57344,
    )


def test_the_last_strides_are_those_of_the_blocks_scales_or_else_of_the_pages():
    scales, of_pages = torch.empty(11, 5, 9, 3), torch.empty(11, 5)
    job = job_with(dtype=torch.int8, tensor_scale=of_pages)
    assert launch_of(job, db.Scheme("int8")).arguments[17:20] == (5, 1, 0)
    launch = launch_of(job._replace(scales=scales), db.Scheme("int8", 16))
    assert launch.arguments[17:20] == (135, 27, 3) and launch.arguments[-1].quantizing.pieces == 4


def test_values_are_copied_only_if_their_rows_have_gaps():
    dense, gapped = torch.empty(3, 7, 5, 40).transpose(1, 2), torch.empty(3, 5, 7, 80)[..., ::2]
    assert launch_of(job_with(values=dense)).arguments[0] is dense
    assert launch_of(job_with(values=gapped)).arguments[0].is_contiguous()
    assert (
        launch_of(job_with(values=dense[..., :1].expand(3, 5, 7, 40))).arguments[0].is_contiguous()
    )
    column = gapped[..., :1]
    assert launch_of(job_with(1, values=column)).arguments[0] is column


@pytest.mark.parametrize(
    ("job", "scheme"),
    [
        (job_with(4097), None),
        (
            job_with(
                batch=2**16, heads=2**15, values=torch.empty(2**13, 2**15, 8, 40, device="meta")
            ),
            None,
        ),
        (job_with(values=torch.empty(3, 5, 7, 40, dtype=torch.float64)), None),
        (job_with(codes=torch.empty(11, 5, 9, 80)[..., ::2]), None),
        (
            job_with(dtype=torch.int8, scales=torch.empty(11, 5, 9, 4)[..., ::2]),
            db.Scheme("int8", 32),
        ),
        (
            job_with(dtype=torch.int8, zero_points=torch.empty(1)),
            db.Scheme("int8", 32, zero_point=True),
        ),
        (job_with(dtype=torch.int8), db.Scheme("int8", 24)),
    ],
)
def test_what_the_kernel_cannot_write_goes_to_torch(job, scheme):
    assert launch_of(job, scheme) is None


def test_the_grid_may_be_as_large_as_32_bits_allow():
    values = torch.empty(2**31 - 1, 1, 1, 40, device="meta")
    assert launch_of(job_with(values=values)).grid == (2**31 - 1,)


def test_a_kernel_that_fails_gives_way_to_torch():
    assert launch_of(job_with(), succeeds=False) is None
