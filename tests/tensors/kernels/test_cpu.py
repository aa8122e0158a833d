"""The native kernels against the reference, and the checks at their boundary."""

import numpy as np
import pytest
import torch
from helpers import (
    SCHEMES,
    WIDE,
    assert_same_quantized,
    assert_same_values,
    python,
    raw,
    threads,
    using,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_jobs import (
    assert_dequantizes_as_reference,
    assert_quantizes_as_reference,
    buffers_for,
    job_for,
    varied,
)
from strategies import quantize_calls, repeatably

import dtype_bridge as db
from dtype_bridge.dtypes.native import extension
from dtype_bridge.tensors.kernels import cpu, reference


def check(x, scheme, options, dtype):
    q = repeatably(x, scheme, options)
    values = q.dequantize(dtype)
    with using(reference):
        assert_same_quantized(q, repeatably(x, scheme, options))
        assert_same_values(values, q.dequantize(dtype))


@pytest.mark.slow
@settings(max_examples=3 * settings().max_examples)
@given(quantize_calls(), st.sampled_from(WIDE))
@pytest.mark.native
def test_quantizing_equals_the_reference(instruction_set, call, dtype):
    check(*call, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(("shape", "count"), [((3, 129, 2048), 3), ((5, 110_001), 2)])
@pytest.mark.native
def test_large_tensors_on_several_threads_equal_the_reference(scheme, shape, count):
    x = torch.randn(shape, dtype=torch.bfloat16)
    with threads(count):
        check(x, scheme, {}, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.native
def test_any_bytes_decode_as_in_the_reference(instruction_set, scheme, dtype):
    q = db.quantize(torch.randn(130, 384), scheme)
    for tensor in (q.data, q.scale, q.zero_point):
        if tensor is not None:
            raw(tensor).view(-1).view(torch.uint8).random_()
    values = q.dequantize(dtype)
    with using(reference):
        assert_same_values(values, q.dequantize(dtype))


def with_capsules(arguments):
    def capsule(x):
        if isinstance(x, list):
            return list(map(capsule, x))
        return x.__dlpack__() if isinstance(x, np.ndarray) else x

    return {name: capsule(value) for name, value in arguments.items()}


def arguments(**changes):
    numbers = [db.data_type(name).value for name in ("fp32", "fp4", "e4m3")]
    good = {
        "values": np.ones((2, 32), np.float32), "data": np.zeros((2, 16), np.uint8),
        "scale": np.zeros(4, np.uint8), "zero_point": None, "global_scale": np.ones(1, np.float32),
        "seed": None, "types": numbers, "shape": (1, 2, 32), "block": (1, 16),
        "bits": 4, "rule": "nearest",
        "find_global": True, "saturate": True, "swizzled": False,
        "threads": 1, "instruction_set": "portable",
    }  # fmt: skip
    return with_capsules(good | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"values": np.ones(63, np.float32)}, "values has 252 bytes"),
        ({"values": np.ones(128, np.float32)[::2]}, "not contiguous"),
        ({"values": bytes(256)}, "not a DLPack capsule"),
        ({"data": np.zeros(31, np.uint8)}, "data has 31 bytes"),
        ({"seed": np.zeros(1, np.int32)}, "seed has 4 bytes"),
        ({"scale": np.zeros(3, np.uint8)}, "scale has 3 bytes"),
        ({"scale": None}, "go together"),
        ({"zero_point": np.zeros(4, np.uint8)}, "zero points"),
        ({"global_scale": np.zeros(1, np.uint8)}, "global_scale has 1 bytes"),
        ({"global_scale": None}, "nowhere"),
        ({"types": (2, 99, 6)}, "no format"),
        ({"types": (6, 18, 6)}, "values are"),
        ({"types": (2, 2, 6)}, "8 bits or fewer"),
        ({"shape": (2**40, 2**40, 32)}, "too large"),
        ({"shape": (-1, -2, 32)}, "negative"),
        ({"block": (1, 0)}, "not empty"),
        ({"bits": 3}, "its own bits"),
        ({"rule": "sideways"}, "unknown scale rule"),
        ({"instruction_set": "altivec"}, "lacks"),
    ],
)
@pytest.mark.bindings
def test_the_bindings_check_what_they_are_given(changes, message):
    extension.quantize(**arguments())
    with pytest.raises(ValueError, match=message):
        extension.quantize(**arguments(**changes))


def multiply(**changes):
    """Of one row by the second of two experts, each 4 x 128 in MXFP4."""
    fp32, fp4, e8m0 = (db.data_type(name).value for name in ("fp32", "fp4", "e8m0"))
    layout = {
        "formats": (fp4, e8m0), "shape": (2, 4, 128), "block": (1, 32),
        "zero_point": False, "levels": 0, "one_scale": False, "swizzled": False,
    }  # fmt: skip
    call = {
        "x": np.ones(128, np.float32), "weight": [CODES, SCALES], "expert": 1,
        "bias": None, "out": np.zeros(4, np.float32), "types": (fp32, fp32, fp32), "rows": 1,
        "threads": 1, "instruction_set": "portable",
    }  # fmt: skip
    for name, value in changes.items():
        (layout if name in layout else call)[name] = value
    extension.Multiplier(**layout).run(**with_capsules(call))
    return call["out"].tolist()


CODES, SCALES = np.full(512, 0x22, np.uint8), np.full(32, 128, np.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones(127, np.float32)}, "x has 508 bytes"),
        ({"out": np.ones(3, np.float32)}, "out has 12 bytes"),
        ({"bias": np.ones(5, np.float32)}, "bias has 20 bytes"),
        ({"weight": [CODES[:-1], SCALES]}, "data has 511 bytes"),
        ({"weight": [CODES, SCALES[:-1]]}, "scale has 31 bytes"),
        ({"expert": 2}, "no such expert"),
        ({"expert": -1}, "no such expert"),
        ({"rows": -1}, "negative"),
        ({"swizzled": True}, "scale has 32 bytes"),
        ({"levels": 3}, "levels is"),
        ({"levels": 1}, "lacks a tensor"),
        ({"one_scale": True}, "one block"),
        ({"zero_point": True}, "zero points"),
        ({"block": (1, 24), "weight": [CODES, SCALES]}, "no decoder"),
        ({"types": (6, 2, 2)}, "values are"),
    ],
)
@pytest.mark.bindings
def test_the_product_checks_what_it_is_given(changes, message):
    assert multiply() == [256.0] * 4
    with pytest.raises(ValueError, match=message):
        multiply(**changes)


@pytest.mark.slow
def test_a_medium_call_leaves_torchs_threads_alive():
    code = """
        import os, torch, dtype_bridge as db
        torch.set_num_threads(8)
        medium, large, threads = torch.randn(2**17), torch.randn(2**22), set()
        large.abs(), db.encode(medium, "fp8"), large.abs()
        before = set(os.listdir("/proc/self/task"))
        for _ in range(5):
            db.encode(medium, "fp8"), large.abs()
            threads |= set(os.listdir("/proc/self/task"))
        print(len(threads - before))
    """
    assert python(code) == "0"


@pytest.mark.bindings
def test_repacking_checks_its_lengths():
    codes, data = np.zeros(8, np.uint8).__dlpack__(), np.zeros(3, np.uint8).__dlpack__()
    with pytest.raises(ValueError, match="data has 3 bytes, not 4"):
        extension.repack(codes, data, 1, 8, 4, False, 1, "portable")
    with pytest.raises(ValueError, match="whole bytes"):
        extension.repack(codes, data, 1, 7, 4, False, 1, "portable")


@pytest.mark.slow
@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e4m3fnuz", "e2m3", "e3m2", "e2m1"])
@pytest.mark.parametrize("rule", ["up", "floor"])
@pytest.mark.native
def test_every_bfloat16_takes_the_same_code_as_its_float32(element, rule, instruction_set):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).view(-1, 16)
    for top in (1e-20, 0.3, 1.99, 1e20):
        x = torch.cat([values.nan_to_num(0).clamp(-top, top), torch.full_like(values, top)], 1)
        scheme = db.Scheme(element, 32, "e8m0")
        ours, wide = (db.quantize(t, scheme, scale_rule=rule) for t in (x, x.float()))
        assert torch.equal(ours.data.view(torch.uint8), wide.data.view(torch.uint8))
        assert torch.equal(
            ours.dequantize().view(torch.int16), wide.dequantize().bfloat16().view(torch.int16)
        )


@pytest.mark.slow
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    assert (
        python("""
        import os, signal, torch, dtype_bridge as db
        torch.set_num_threads(2)
        x = torch.randn(1024, 1024)
        expected = db.encode(x, "fp8").numpy().tobytes()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(db.encode(x, "fp8").numpy().tobytes() != expected)
        print(os.wait()[1])
    """)
        == "0"
    )


@pytest.mark.parametrize("block", [16, 32, 48])
@pytest.mark.native
def test_a_large_fp4_tensor_decodes_as_it_does_through_float32(block, instruction_set):
    q = db.quantize(torch.randn(1001, 3 * block), db.Scheme("fp4", block, "e4m3", True))
    for dtype in (torch.bfloat16, torch.float16):
        assert torch.equal(q.dequantize(dtype), q.dequantize().to(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "rule"),
    [
        ("mxfp8", "up"),
        ("mxfp8", "floor"),
        ("mxfp4", "up"),
        ("mxfp4", "even"),
        ("nvfp4", None),
        (db.Scheme("fp4", 32, "e4m3"), None),
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [1.0, 2.0**-100])
@pytest.mark.native
def test_large_bfloat16_tensors_take_the_same_codes(scheme, rule, size, instruction_set):
    """With AVX-512 they go by tables. Here is every magnitude, as a maximum and below one."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    ordinary = torch.randn(2**19 + 96) * torch.randn(2**19 // 32 + 3).mul(
        3
    ).exp().repeat_interleave(32)
    mixed = every[every.isfinite()].view(-1, 32)
    x = torch.cat([mixed.mT.flatten(), every, ordinary.bfloat16()]).float()
    x = (x.where(~x.isfinite(), x.clamp(-(2**20), 2**20)) * size).bfloat16()
    x = torch.cat([x, every]) if "mx" in str(scheme) else x
    with using(reference):
        expected = db.quantize(x, scheme, scale_rule=rule)
    assert_same_quantized(db.quantize(x, scheme, scale_rule=rule), expected)


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (job_for("e5m2", (1, 5, 7), saturate=False), {}),
        (job_for("uint4", (3, 5, 22), (2, 6)), {"affine": True, "seed": 9}),
        (job_for("fp4", (3, 5, 40), (1, 16), "e4m3", find_global=True, swizzled=True), {}),
    ],
)
def test_each_field_of_a_job_reaches_the_extension(job, options):
    buffers = buffers_for(varied(job.shape, torch.bfloat16) * 1e4, job, **options)
    assert_quantizes_as_reference(cpu, buffers, job)
    assert_dequantizes_as_reference(cpu, buffers, job)


def test_repacking_goes_both_ways():
    codes = torch.tensor([[1, 2, 3, 4, 5, 6]] * 2, dtype=torch.uint8)
    data, back = torch.zeros(2, 3, dtype=torch.uint8), torch.zeros_like(codes)
    cpu.repack(codes, data, 4, unpack=False)
    cpu.repack(back, data, 4, unpack=True)
    assert (data.tolist(), back.tolist()) == ([[0x21, 0x43, 0x65]] * 2, codes.tolist())
