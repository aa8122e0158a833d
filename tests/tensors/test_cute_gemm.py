"""cute_gemm_args, read back through CUTLASS's own layouts by host functions of the DSL."""

import cutlass
import pytest
import torch
from cutlass import cute
from cutlass.utils.blockscaled_layout import tile_atom_to_shape_SF

import dtype_bridge as db
from dtype_bridge import testing


@cute.jit
def read_scales(pointer: cute.Pointer, target: cute.Tensor, block: cutlass.Constexpr):
    """Writes the scale that CUTLASS finds for each value of an operand (rows, K, L)."""
    scales = cute.make_tensor(
        cute.recast_ptr(pointer, dtype=cutlass.Uint8), tile_atom_to_shape_SF(target.shape, block)
    )
    for row in cutlass.range(target.shape[0]):
        for k in cutlass.range(target.shape[1]):
            for entry in cutlass.range(target.shape[2]):
                target[row, k, entry] = scales[row, k, entry]


def stacked(scheme, batch, m, n, k):
    pairs = [testing.operands(scheme, m, n, k, seed) for seed in range(batch)]
    return db.stack([a for a, _ in pairs]), db.stack([b.mT for _, b in pairs]).mT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "batch", "m", "n", "k"),
    [("nvfp4", 2, 200, 136, 96), ("mxfp8", 1, 256, 8, 288), ("mxfp6", 3, 130, 16, 128)],
)
def test_every_scale_is_where_cutlass_looks_for_it(scheme, batch, m, n, k):
    a, b = stacked(scheme, batch, m, n, k)
    args = db.cute_gemm_args(a, b, torch.empty(batch, m, n))
    assert args.mnkl == (m, n, k, batch)
    assert (args.a.shape, args.b.shape, args.c.shape) == (
        (m, k, batch),
        (n, k, batch),
        (m, n, batch),
    )
    for q, pointer, atoms in (
        (a, args.pointers.sfa, args.torch.sfa),
        (b.mT, args.pointers.sfb, args.torch.sfb),
    ):
        expected = q.scale.view(torch.uint8).repeat_interleave(args.block, -1).permute(1, 2, 0)
        read = torch.zeros(expected.shape, dtype=torch.uint8)
        read_scales(pointer, db.cute_tensor(read), args.block)
        assert torch.equal(read, expected)
        assert torch.equal(atoms.view(torch.uint8), q.scales_as("atoms").view(torch.uint8))


def test_nothing_is_copied_that_a_kernel_can_read():
    a, b = testing.operands("nvfp4", 128, 64, 256)
    a, b, out = a.swizzle(), b.swizzle(), torch.empty(64, 128).mT
    args = db.cute_gemm_args(a, b, out)
    given = a.data, b.data, a.scale, b.scale, out
    assert [view.data_ptr() for view in args.torch] == [tensor.data_ptr() for tensor in given]
    assert (args.majors, args.block) == (("k", "k", "m"), 16)
    assert args.alpha == a.global_scale * b.global_scale


def test_rows_that_tma_cannot_read_are_padded_in_memory():
    a, b = testing.operands("nvfp4", 8, 8, 80)
    args = db.cute_gemm_args(a, b, torch.empty(8, 8))
    assert (args.a.shape, args.a.stride[:2]) == ((8, 80, 1), (96, 1))
    assert torch.equal(args.torch.a[..., 0].view(torch.uint8), a.data.view(torch.uint8))


def test_a_batch_of_inputs_folds_into_the_rows_and_each_expert_has_its_alpha():
    a, b = testing.operands("nvfp4", 64, 32, 64)
    assert db.cute_gemm_args(a.reshape(4, 16, 64), b, torch.empty(4, 16, 32)).mnkl == (
        64,
        32,
        64,
        1,
    )
    experts = db.quantize(torch.randn(3, 32, 64), "nvfp4", batch_dims=1)
    alpha = db.cute_gemm_args(a, experts.mT, torch.empty(64, 32)).alpha
    assert torch.equal(alpha, a.global_scale * experts.global_scale)


@cute.jit
def write_extents(tensors: tuple, extents: cute.Tensor):
    for place in cutlass.range_constexpr(5):
        extents[place, 0] = cutlass.Int64(cute.size(tensors[place]))
        extents[place, 1] = cutlass.Int64(cute.cosize(tensors[place].layout))


def five_tensors(sizes, device, **options):
    batch, m, n, _ = sizes
    a, b = (q.to(device) for q in stacked("nvfp4", *sizes))
    args = db.cute_gemm_args(a, b, torch.empty(batch, m, n, device=device), **options)
    return args.a, args.b, args.sfa, args.sfb, args.c


@pytest.mark.parametrize(
    ("dynamic", "sizes"),
    [("m", (1, 384, 256, 64)), ("nk", (1, 128, 128, 192)), (True, (3, 256, 384, 128))],
)
def test_what_is_compiled_on_meta_takes_other_sizes(dynamic, sizes):
    extents = torch.zeros(5, 2, dtype=torch.int64)
    fakes = five_tensors((1, 128, 256, 64), "meta", dynamic=dynamic)
    compiled = cute.compile(write_extents, fakes, db.cute_tensor(extents))
    compiled(five_tensors(sizes, "cpu", dynamic=dynamic), db.cute_tensor(extents))
    batch, m, n, k = sizes
    counts = [m * k, n * k, m * k // 16, n * k // 16, m * n]
    assert extents.tolist() == [[batch * count] * 2 for count in counts]


def test_tvm_ffi_takes_all_five():
    tensors, extents = (
        five_tensors((1, 128, 256, 64), "cpu", enable_tvm_ffi=True),
        torch.zeros(5, 2, dtype=torch.int64),
    )
    target = db.cute_tensor(extents, enable_tvm_ffi=True)
    cute.compile(write_extents, tensors, target, options="--enable-tvm-ffi --gpu-arch sm_100a")(
        tensors, target
    )
    assert extents[:, 0].tolist() == [128 * 64, 256 * 64, 128 * 4, 256 * 4, 128 * 256]


A, B = testing.operands("nvfp4", 16, 32, 64)
OUT = torch.empty(16, 32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((A, B.mT, OUT), "w.mT"),
        ((A, db.quantize(torch.ones(64, 32), "nvfp4"), OUT), "along K"),
        ((A, testing.operands("mxfp4", 16, 32, 64)[1], OUT), "one block size"),
        ((*testing.operands("fp8_row", 16, 32, 64), OUT), "block-scaled tensor cores take"),
        ((A, B, OUT.mT), "out has shape"),
        ((A, B, torch.empty(16, 33)[:, :32]), "multiple of 16 bytes"),
        ((A, B, OUT.to("meta")), "cpu, cpu and meta"),
        ((A.dequantize(), B, OUT), "must be a QuantizedTensor"),
        ((db.quantize(torch.ones(16, 64), "nvfp4", batch_dims=1), B, OUT), "for each row"),
        ((A[:0], B, OUT[:0]), "empty"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        db.cute_gemm_args(*arguments)


@pytest.mark.parametrize(
    ("q", "block", "message"),
    [
        (A, (64, 128), "128 or 256 rows"),
        (A, (128, 32), "K of"),
        (db.quantize(torch.ones(4, 64), "mxfp6"), (128, 128), "not mxfp6"),
    ],
)
def test_what_dot_scaled_cannot_take_is_refused(q, block, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        db.triton_operand(q, block)
