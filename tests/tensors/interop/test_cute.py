"""cute_tensor against the real DSL, whose host functions run with no GPU."""

import gc
from unittest import mock

import cutlass
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from cutlass import cute
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef

import dtype_bridge as db

BYTES = torch.arange(64, dtype=torch.uint8).view(8, 8) * 3 + 0x21
PAIRS = BYTES.view(torch.float4_e2m1fn_x2)


def nibbles(data):
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


@cute.jit
def read_codes(source: cute.Tensor, target: cute.Tensor):
    values = cute.recast_tensor(source, cutlass.Int4).load().to(cutlass.Int32)
    target.store(values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (PAIRS, nibbles(BYTES)),
        (PAIRS.mT, nibbles(BYTES).mT),
        (PAIRS[2:6, :4], nibbles(BYTES[2:6, :4])),
        (PAIRS[:, :1], nibbles(BYTES[:, :1])),
        (BYTES, nibbles(BYTES)),
        (db.QuantizedTensor(BYTES, 1.0, "int4").mT, nibbles(BYTES).mT),
    ],
    ids=["plain", "transposed", "sliced", "column", "uint8", "int4"],
)
def test_cute_reads_each_nibble_in_its_place(tensor, expected):
    source = db.cute_tensor(tensor, interpret_uint8_as_fp4x2=True)
    assert source.element_type in (cutlass.Float4E2M1FN, cutlass.Int4)
    assert source.shape == expected.shape
    target = torch.zeros(expected.shape, dtype=torch.int32)
    read_codes(source, db.cute_tensor(target))
    assert torch.equal(target & 15, expected.int())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_types_and_layouts(device):
    x = torch.ones(4, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    q = db.quantize(x, "mxfp4")
    for tensor, expected in [
        (x.mT[::2], (cutlass.BFloat16, (32, 4), (2, 64))),
        (db.cast(x, "fp8"), (cutlass.Float8E4M3FN, (4, 64), (64, 1))),
        (q.mT, (cutlass.Float4E2M1FN, (64, 4), (1, 64))),
        (q.scale, (cutlass.Float8E8M0FNU, (4, 2), (2, 1))),
        (db.quantize(x, "mxfp6"), (cutlass.Float6E2M3FN, (4, 64), (64, 1))),
        (db.quantize(x, "fp8").scale, (cutlass.Float32, (1,), (1,))),
    ]:
        found = db.cute_tensor(tensor)
        assert (found.element_type, tuple(found.shape), tuple(found.stride)) == expected


@pytest.mark.slow
def test_the_alignment_is_the_true_one():
    seen = []

    @cute.jit
    def look(tensor: cute.Tensor):
        seen.append(tensor.iterator.alignment)

    x = torch.ones(64, dtype=torch.float16)
    for tensor in (x, x[1:], x[4:]):
        cute.compile(look, db.cute_tensor(tensor))
    assert seen == [16, 2, 8]


def test_the_memory_lives_as_long_as_the_cute_tensor():
    x = torch.ones(4)
    wrapped, memory = db.cute_tensor(x), StorageWeakRef(x.untyped_storage())
    del x
    assert not memory.expired()
    del wrapped
    gc.collect()
    assert memory.expired()


@cute.kernel
def widen_row(source: cute.Tensor, target: cute.Tensor):
    row, _, _ = cute.arch.thread_idx()
    target[row, None].store(source[row, None].load().to(cutlass.Float32))


@cute.jit
def widen(source: cute.Tensor, target: cute.Tensor):
    widen_row(source, target).launch(grid=(1, 1, 1), block=(source.shape[0], 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "arch"), [("fp8", "sm_90a"), ("nvfp4", "sm_100a")])
def test_meta_tensors_compile_for_a_gpu(scheme, arch):
    x = torch.empty(32, 16, device="meta")
    operands = db.cute_tensor(db.quantize(x, scheme)), db.cute_tensor(x)
    compiled = cute.compile(widen, *operands, options=f"--gpu-arch {arch}")
    assert "widen_row" in str(compiled.kernel_info)


@pytest.mark.gpu
def test_a_kernel_reads_fp8_on_a_gpu():
    x = db.cast(torch.randn(32, 16, device="cuda"), "e5m2")
    target = torch.zeros(32, 16, device="cuda")
    widen(db.cute_tensor(x), db.cute_tensor(target))
    assert torch.equal(target, x.float())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.cute_tensor(PAIRS[:, ::2]), "unit stride"),
        (lambda: db.cute_tensor(BYTES.view(torch.float8_e4m3fnuz)), "no float8_e4m3fnuz"),
        (lambda: db.cute_tensor(BYTES.view(torch.uint4)), "a byte for each value"),
        (lambda: db.cute_tensor(BYTES[:, 4:], assumed_align=16), "aligned to 4 bytes"),
        (lambda: db.cute_tensor(PAIRS[..., None]), "packed_axis"),
        (lambda: db.cute_tensor(BYTES[:, :4], dynamic=0), "no gaps"),
        (lambda: db.cute_tensor(BYTES, dynamic=(2,)), "no axis of a 2-D"),
        (lambda: db.cute_tensor(BYTES, dynamic={0: 3}), "no multiple of 3"),
        (
            lambda: db.cute_tensor(db.quantize(torch.ones(4, 32), "mxfp6"), enable_tvm_ffi=True),
            "no packed float6",
        ),
        (lambda: db.cute_tensor(np.zeros((4, 4), np.float32)[::-1]), "negative stride"),
        (lambda: db.cute_tensor(np.zeros(4, ml_dtypes.float4_e2m1fn)), "from_numpy"),
        (lambda: db.cute_tensor(BYTES, assumed_align=0), "not to 0"),
        (lambda: db.cute_tensor(BYTES[:, 4:], assumed_align=3), "not to 3"),
        (lambda: db.cute_tensor(BYTES, dynamic="m"), "True, some axes or a dict"),
        (lambda: db.cute_tensor(BYTES, dynamic=1.0), "True, some axes or a dict"),
        (lambda: db.cute_tensor(BYTES, dynamic=-3), "names -3"),
        (lambda: db.cute_tensor(BYTES, dynamic=[3]), "names 3"),
        (lambda: db.cute_tensor(BYTES, dynamic=[1.0]), "names 1.0"),
        (lambda: db.cute_tensor(BYTES, dynamic={0: 0}), "no multiple of 0"),
        (lambda: db.cute_tensor(BYTES, dynamic={0: -2}), "no multiple of -2"),
        (lambda: db.cute_tensor(BYTES, dynamic={0: 2.0}), "no multiple of 2.0"),
        (lambda: db.cute_tensor(BYTES[:2, :4], dynamic=0), "no gaps"),
        (lambda: db.cute_tensor(BYTES[:1].expand(3, 8), dynamic=0), "no gaps"),
        (
            lambda: db.cute_tensor(db.quantize(torch.ones(4, 7), "nvfp4"), enable_tvm_ffi=True),
            "in whole pairs",
        ),
        (
            lambda: db.cute_tensor(PAIRS.view(-1, 1)[:2], packed_axis=1, enable_tvm_ffi=True),
            "rows that hold one pair",
        ),
        (lambda: db.cute_tensor([1.0]), "__dlpack__"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()


@pytest.mark.parametrize(("axis", "shape"), [(1, (8, 16, 1)), (-1, (8, 8, 2))])
@pytest.mark.parametrize("enable_tvm_ffi", [False, True])
def test_the_caller_names_an_ambiguous_axis_of_pairs(axis, shape, enable_tvm_ffi):
    pairs = PAIRS[..., None]
    assert db.describe(pairs, packed_axis=axis).shape == shape
    if axis == 1 or not enable_tvm_ffi:
        assert db.cute_tensor(pairs, packed_axis=axis, enable_tvm_ffi=enable_tvm_ffi).shape == shape


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float4_e2m1fn_x2])
def test_an_empty_tensor_is_taken_as_cute_takes_it(dtype):
    tensor = torch.empty(0, 64, dtype=dtype)
    ours, theirs = db.cute_tensor(tensor), cute.runtime.from_dlpack(tensor)
    assert (ours.shape, ours.element_type) == (theirs.shape, theirs.element_type)


@pytest.mark.slow
def test_a_fake_tensor_gives_one_to_compile_against():
    with FakeTensorMode():
        fake = torch.empty(32, 16, dtype=torch.float8_e4m3fn)
    operands = db.cute_tensor(fake), db.cute_tensor(torch.empty(32, 16, device="meta"))
    assert "widen_row" in str(
        cute.compile(widen, *operands, options="--gpu-arch sm_90a").kernel_info
    )


@pytest.mark.parametrize(
    ("array", "element"),
    [
        (np.zeros((8, 64), np.float16), cutlass.Float16),
        (np.zeros((8, 64), ml_dtypes.float8_e4m3fn), cutlass.Float8E4M3FN),
        (np.zeros((64, 8), ml_dtypes.bfloat16).T, cutlass.BFloat16),
    ],
)
def test_a_numpy_array_is_shared(array, element):
    tensor = db.cute_tensor(array)
    assert (tensor.element_type, tensor.shape, tensor.data_ptr) == (
        element,
        (8, 64),
        array.ctypes.data,
    )
    assert db.describe(array).strides == tuple(stride // array.itemsize for stride in array.strides)


def test_a_jax_array_is_shared():
    array = jnp.zeros((8, 64), jnp.bfloat16)
    tensor = db.cute_tensor(array)
    assert (tensor.element_type, tensor.data_ptr) == (
        cutlass.BFloat16,
        array.unsafe_buffer_pointer(),
    )


@cute.jit
def write_layout(x: cute.Tensor, layout: cute.Tensor):
    for axis in cutlass.range_constexpr(cute.rank(x)):
        layout[axis] = cutlass.Int64(x.shape[axis])
    layout[cute.rank(x)] = cutlass.Int64(x.layout(tuple(size - 1 for size in x.shape)))


def in_order(scheme, shape, order, device):
    x = torch.zeros(shape, device=device)
    if scheme is None:
        return x.permute(order)
    return db.quantize(x, scheme).data.permute(order)


@pytest.mark.slow
@pytest.mark.parametrize("enable_tvm_ffi", [False, True])
@pytest.mark.parametrize(
    ("scheme", "first", "later", "order", "dynamic"),
    [
        (None, (4, 8), (7, 8), (0, 1), 0),
        (None, (4, 8), (4, 24), (1, 0), {0: 8}),
        (None, (2, 4, 8), (3, 5, 6), (2, 0, 1), True),
        ("mxfp8", (1, 4, 64), (1, 9, 64), (1, 2, 0), (0,)),
        ("nvfp4", (3, 4, 64), (3, 5, 128), (1, 2, 0), (0, 1)),
        ("nvfp4", (1, 4, 64), (2, 5, 64), (1, 2, 0), (0, 2)),
    ],
)
def test_what_is_compiled_on_meta_runs_at_other_sizes(
    scheme, first, later, order, dynamic, enable_tvm_ffi
):
    options = {"dynamic": dynamic, "enable_tvm_ffi": enable_tvm_ffi}
    real, layout = (
        in_order(scheme, later, order, "cpu"),
        torch.zeros(len(order) + 1, dtype=torch.int64),
    )
    tensor = db.cute_tensor(real, **options)
    fake = db.cute_tensor(in_order(scheme, first, order, "meta"), **options)
    assert tuple(fake.dynamic_shapes_mask) == tuple(tensor.dynamic_shapes_mask)
    # TVM-FFI checks the device, and a fake tensor stands for a GPU's.
    sample = (
        db.cute_tensor(in_order(scheme, first, order, "cpu"), **options) if enable_tvm_ffi else fake
    )
    target = db.cute_tensor(layout, enable_tvm_ffi=enable_tvm_ffi)
    flags = "--enable-tvm-ffi --gpu-arch sm_100a" if enable_tvm_ffi else ""
    cute.compile(write_layout, sample, target, options=flags)(tensor, target)
    spec = db.describe(real)
    last_offset = sum(
        (size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True)
    )
    assert layout.tolist() == [*spec.shape, last_offset]


def symbols(sizes):
    """A symbol is shown as its bits and what it is a multiple of."""
    return [size if isinstance(size, int) else (size.width, size.divisibility) for size in sizes]


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


ANY_SIZE, ANY_STRIDE = (32, 1), (64, 1)


@pytest.mark.parametrize(
    ("tensor", "dynamic", "shape", "strides"),
    [
        (meta(3, 5, 12)[..., :7], False, [3, 5, 7], [60, 12, 1]),
        (meta(3, 5, 12)[..., :7], (), [3, 5, 7], [60, 12, 1]),
        (meta(3, 5, 12), True, [ANY_SIZE] * 3, [ANY_STRIDE, ANY_STRIDE, 1]),
        (meta(5, 1), True, [ANY_SIZE] * 2, [1, ANY_STRIDE]),
        (meta(1, 1), True, [ANY_SIZE] * 2, [ANY_STRIDE, 1]),
        (meta(12)[::2].expand(3, 6), True, [ANY_SIZE] * 2, [0, ANY_STRIDE]),
        (meta(3, 5, 12), 0, [ANY_SIZE, 5, 12], [60, 12, 1]),
        (meta(3, 5, 12), -3, [ANY_SIZE, 5, 12], [60, 12, 1]),
        (meta(3, 5, 12), [-2], [3, ANY_SIZE, 12], [(64, 12), 12, 1]),
        (meta(3, 5, 12), {2: 4}, [3, 5, (32, 4)], [(64, 20), (64, 4), 1]),
        (meta(3, 10, 12), {1: 5, 2: 3}, [3, (32, 5), (32, 3)], [(64, 15), (64, 3), 1]),
        (meta(3, 5, 12).permute(2, 0, 1), {0: 6}, [(32, 6), 3, 5], [1, (64, 30), (64, 6)]),
        (meta(3, 1, 12), 0, [ANY_SIZE, 1, 12], [12, 0, 1]),
        (meta(2, 1, 12), 1, [2, ANY_SIZE, 12], [(64, 12), 12, 1]),
        (meta(1, 1, 12), (0, 1), [ANY_SIZE, ANY_SIZE, 12], [(64, 12), 12, 1]),
        (meta(3, 0, 12), 0, [ANY_SIZE, 0, 12], [0, 12, 1]),
        (meta(4, 12, dtype=torch.float8_e5m2), 1, [4, ANY_SIZE], [ANY_STRIDE, 1]),
        (meta(4, 6, dtype=PAIRS.dtype), {0: 1, 1: 3}, [ANY_SIZE, (32, 6)], [(64, 6), 1]),
        (db.quantize(meta(4, 24), "mxfp6"), {1: 6}, [4, (32, 12)], [(64, 12), 1]),
        (db.quantize(meta(6), "mxfp6"), 0, [(32, 2)], [1]),
    ],
)
def test_a_fake_tensor_has_symbols_where_sizes_may_change(tensor, dynamic, shape, strides):
    fake = db.cute_tensor(tensor, dynamic=dynamic)
    assert (symbols(fake.shape), symbols(fake.stride)) == (shape, strides)


@pytest.mark.parametrize(
    ("dynamic", "sizes"),
    [(False, (0, 0, 0)), (True, (1, 1, 1)), (2, (0, 0, 1)), ({0: 4}, (1, 0, 0))],
)
def test_a_real_tensor_is_marked_where_sizes_may_change(dynamic, sizes):
    tensor = db.cute_tensor(torch.empty(3, 5, 12).permute(2, 0, 1), dynamic=dynamic)
    assert tuple(tensor.dynamic_shapes_mask) == sizes


@pytest.fixture
def handed_over(monkeypatch):
    """Returns a function that gives what the DSL is handed: labels, alignment and the switch."""
    from_dlpack = mock.Mock()
    monkeypatch.setattr(cute.runtime, "from_dlpack", from_dlpack)
    monkeypatch.delenv("CUTE_DSL_ENABLE_TVM_FFI", raising=False)

    def hand_over(tensor, **options):
        db.cute_tensor(tensor, **options)
        (export, align), keywords = from_dlpack.call_args
        return [tuple(label) for label in export._labels], align, keywords["enable_tvm_ffi"]

    return hand_over


# In dlpack.h, unsigned integers are 1, floats 2, E5M2 is 12 and E2M1 is 17.
@pytest.mark.parametrize(
    ("tensor", "options", "labels"),
    [
        (BYTES.view(torch.float16), {}, [(2, 16, 1), (8, 4), (4, 1)]),
        (BYTES.view(torch.float8_e5m2), {}, [(1, 8, 1), (8, 8), (8, 1)]),
        (PAIRS[:3, :5], {}, [(1, 8, 1), (3, 10), (16, 1)]),
        (BYTES.view(torch.float8_e5m2), {"enable_tvm_ffi": True}, [(12, 8, 1), (8, 8), (8, 1)]),
        (PAIRS[:3, :5], {"enable_tvm_ffi": True}, [(17, 4, 2), (3, 5), (8, 1)]),
        (PAIRS[:3, :5].mT, {"enable_tvm_ffi": True}, [(17, 4, 2), (5, 3), (1, 8)]),
        (
            PAIRS[:3, :5, None],
            {"enable_tvm_ffi": True, "packed_axis": 1},
            [(17, 4, 2), (3, 5, 1), (8, 1, 15)],
        ),
        (
            PAIRS[0, :1, None],
            {"enable_tvm_ffi": True, "packed_axis": 1},
            [(17, 4, 2), (1, 1), (2, 1)],
        ),
    ],
)
def test_small_types_go_as_bytes_except_to_tvm_ffi(handed_over, tensor, options, labels):
    assert handed_over(tensor, **options) == (labels, 16, bool(options))


def test_the_dsls_variable_turns_tvm_ffi_on_for_small_types(handed_over, monkeypatch):
    fp8 = BYTES.view(torch.float8_e5m2)
    for value, expected in ("1", True), ("0", False), ("", False):
        monkeypatch.setenv("CUTE_DSL_ENABLE_TVM_FFI", value)
        assert handed_over(fp8)[2] is handed_over(PAIRS)[2] is expected
        assert handed_over(BYTES.view(torch.float16))[2] is False


def test_any_alignment_that_holds_may_be_assumed(handed_over):
    assert [handed_over(BYTES, assumed_align=align)[1] for align in (1, 4, 32)] == [1, 4, 32]
    assert handed_over(BYTES[:, 2:])[1] == 2
