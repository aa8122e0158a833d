"""What the Triton route launches for a norm."""

import pytest
import torch
from cases import meta
from triton_route import CPU, call_of, compiled_ahead, recorded, target

import dtype_bridge as db
from dtype_bridge.graphs.routes.triton import norm
from dtype_bridge.graphs.runtime.route import Fusion, Upcast

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def candidates_of(call, gpu="a100", device=CPU):
    return list(norm.candidates(call.problem, target(gpu, device)))


@pytest.fixture(autouse=True)
def no_conversion_is_checked(monkeypatch):
    """On a device, an instruction would be run once before it is used."""
    row_config = norm.row_config
    monkeypatch.setattr(norm, "row_config", lambda *given: row_config(*given[:3], None))


def launched(operator, *arguments, gpu="a100", **options):
    call = call_of(operator, *arguments, **options)
    return recorded(*candidates_of(call, gpu), call)


@pytest.mark.parametrize(
    ("columns", "span", "warps"),
    [
        (7, 32, 4),
        (33, 64, 4),
        (4096, 4096, 4),
        (4097, 8192, 8),
        (9000, 16384, 16),
        (2**15, 2**15, 16),
    ],
)
def test_a_program_holds_one_row_in_a_power_of_two(columns, span, warps):
    launch, given, _ = launched(db.rms_norm, torch.ones(2, 3, columns), eps=0.25)
    assert (launch.grid, given["eps"]) == ((6, 1, 1), 0.25)
    assert given["config"] == (columns, span, False, None)
    expected = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}
    assert launch.options.items() >= expected.items()


def test_layer_norm_centers():
    assert launched(db.layer_norm, torch.ones(3, 7))[1]["config"].centers


@pytest.mark.parametrize(
    "x", [meta(BF16, 3, 2**15 + 1), meta(torch.float64, 3, 8), meta(F16, 2**31, 8)]
)
def test_long_rows_float64_and_too_many_rows_are_left_to_others(x):
    assert candidates_of(call_of(db.rms_norm, x)) == []


@pytest.mark.parametrize(
    ("scheme", "scale", "fusion"),
    [
        (None, None, Fusion.WHOLE),
        ("mxfp8", None, Fusion.WHOLE),
        ("nvfp4", 0.5, Fusion.WHOLE),
        ("nvfp4", None, Fusion.PRODUCTS),
        ("fp8", None, Fusion.PRODUCTS),
        (db.Scheme("int8", 24), None, Fusion.PRODUCTS),
    ],
    ids=str,
)
def test_the_kernel_quantizes_if_a_row_has_all_that_its_scales_need(scheme, scale, fusion):
    call = call_of(db.rms_norm, meta(BF16, 3, 96), out_scheme=scheme, out_scale=scale)
    (candidate,) = candidates_of(call)
    assert candidate[:3] == ("norm", Upcast.NONE, fusion)
    assert ("afterwards" in candidate.reason) == (fusion == Fusion.PRODUCTS)


@pytest.mark.parametrize(
    ("scheme", "gpu", "is_swizzled", "converts"),
    [
        ("mxfp8", "h100", True, True),
        ("mxfp8", None, True, False),
        ("fp8_row", "a100", False, False),
    ],
)
def test_8_bit_scales_are_swizzled_and_codes_take_the_gpus_instruction(
    scheme, gpu, is_swizzled, converts
):
    _, given, (y,) = launched(db.rms_norm, torch.ones(3, 96), out_scheme=scheme, gpu=gpu)
    quantizing = given["config"].quantizing
    assert quantizing.swizzled == quantizing.pads_scales == y.swizzled == is_swizzled
    assert bool(quantizing.convert) == converts
    assert given["out"].data_ptr() == y.data.data_ptr()


def test_kernels_are_told_apart_by_their_types_and_not_by_their_rows():
    def key(*operands):
        (candidate,) = candidates_of(call_of(db.rms_norm, *operands))
        (kernel,) = candidate.kernels()
        return kernel.key

    x = meta(BF16, 3, 96)
    assert key(x) == key(meta(BF16, 50, 96))
    assert len({key(x), key(x.half()), key(x, x[0]), key(x, x[0].float()), key(x[:, :90])}) == 5


def test_only_a_described_gpu_is_compiled_for_ahead_of_a_launch():
    call = call_of(db.rms_norm, meta(BF16, 3, 96))
    assert compiled_ahead(*candidates_of(call, "l40s", device=None)) == [890]
    assert compiled_ahead(*candidates_of(call, "l40s")) == []
