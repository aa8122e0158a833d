"""cute_tensor against the real DSL, whose host functions run with no GPU."""

import gc

import cutlass
import pytest
import torch
from cutlass import cute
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


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (PAIRS, nibbles(BYTES)),
        (PAIRS.mT, nibbles(BYTES).mT),
        (PAIRS[2:6, :4], nibbles(BYTES[2:6, :4])),
        (PAIRS[0].view(8, 1), nibbles(BYTES[0].view(8, 1))),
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


@pytest.mark.parametrize(("scheme", "arch"), [("fp8", "sm_90a"), ("nvfp4", "sm_100a")])
def test_meta_tensors_compile_for_a_card(scheme, arch):
    x = torch.empty(32, 16, device="meta")
    operands = db.cute_tensor(db.quantize(x, scheme)), db.cute_tensor(x)
    compiled = cute.compile(widen, *operands, options=f"--gpu-arch {arch}")
    assert "widen_row" in str(compiled.kernel_info)


@pytest.mark.gpu
def test_a_kernel_reads_fp8_on_a_card():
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
        (lambda: db.cute_tensor(BYTES[:0]), "empty"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()
