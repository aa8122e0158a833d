"""cute_gemm_args, read back through CUTLASS's own layouts by host functions of the DSL."""

import importlib

import cutlass
import numpy as np
import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.nvgpu.tcgen05 import OperandMajorMode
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


@pytest.mark.slow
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


@pytest.mark.slow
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
        ((A, B.dequantize(), OUT), "b must be a QuantizedTensor"),
        ((A, B, [1.0]), "out must be a tensor"),
        ((A[0], B, OUT), "at most one batch axis"),
        ((A, B[:, 0], OUT), "at most one batch axis"),
        ((A.reshape(1, 1, 16, 64), B, OUT), "at most one batch axis"),
        ((A, B.mT.reshape(1, 1, 32, 64).mT, OUT), "at most one batch axis"),
        ((A[:, :32], B, OUT), "w.mT"),
        ((A.reshape(2, 8, 64), B.mT.reshape(4, 8, 64).mT, OUT), "batch of 2, and b one of 4"),
        ((A.reshape(4, 4, 64), B.mT.reshape(2, 16, 64).mT, OUT), "batch of 4, and b one of 2"),
        ((A.reshape(2, 8, 64), B, torch.empty(2, 32, 8).mT), "out must be contiguous"),
        ((A, B, OUT[:8]), r"shape \(8, 32\), but the product has \(16, 32\)"),
        ((A.to("meta"), B, OUT), "meta, cpu and cpu"),
        ((testing.operands("mxfp4", 16, 32, 64)[0], B, OUT), "one block size"),
        ((A[:0], B, OUT[:0]), "empty"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        db.cute_gemm_args(*arguments)


def ones(scheme, *shape, device="cpu"):
    return db.quantize(torch.ones(shape, device=device), scheme)


def layouts(args):
    return [(tuple(x.shape), tuple(x.stride)) for x in (args.a, args.b, args.c)]


def test_each_matrix_of_a_batch_comes_with_the_batch_last():
    a, b = ones("mxfp4", 2, 130, 160), ones("mxfp4", 2, 24, 160).mT
    args = db.cute_gemm_args(a, b, torch.empty(2, 130, 24))
    assert (args.mnkl, args.majors, args.block, args.alpha.tolist()) == (
        (130, 24, 160, 2),
        ("k", "k", "n"),
        32,
        1,
    )
    assert layouts(args) == [
        ((130, 160, 2), (160, 1, 20800)),
        ((24, 160, 2), (160, 1, 3840)),
        ((130, 24, 2), (24, 1, 3120)),
    ]
    assert (args.sfa.shape, args.sfb.shape) == ((32, 4, 2, 4, 2, 2), (32, 4, 1, 4, 2, 2))
    with pytest.raises(AttributeError):
        args.block = 16


def test_a_batch_of_one_has_the_stride_of_a_whole_matrix():
    a, b = ones("mxfp8", 12, 96), ones("mxfp8", 20, 96).mT
    args = db.cute_gemm_args(a, b, np.empty((20, 12), np.float32).T)
    assert [view.stride() for view in (args.torch.a, args.torch.b, args.torch.c)] == [
        (96, 1, 1152),
        (96, 1, 1920),
        (1, 12, 240),
    ]


def test_only_byte_codes_may_stay_column_major():
    a, w = column_major(ones("mxfp8", 48, 96)), column_major(ones("mxfp8", 80, 96))
    args = db.cute_gemm_args(a, w.mT, torch.empty(48, 80))
    assert (args.majors, args.torch.a.data_ptr()) == (("m", "n", "n"), a.data.data_ptr())
    for q in column_major(ones("mxfp6", 48, 64)), column_major(ones("mxfp8", 40, 64)):
        args = db.cute_gemm_args(q, q.mT, torch.empty(len(q.data), len(q.data)))
        assert args.majors == ("k", "k", "n") and args.torch.a.stride(1) == 1


@pytest.mark.parametrize("major", ["n", "m"])
def test_an_output_of_fp4_pairs_is_counted_in_values(major):
    pairs = torch.empty((32, 48) if major == "n" else (96, 16), dtype=torch.float4_e2m1fn_x2)
    a, b = ones("mxfp4", 32, 64), ones("mxfp4", 96, 64).mT
    args = db.cute_gemm_args(a, b, pairs if major == "n" else pairs.mT)
    assert (args.c.shape, args.majors[2]) == ((32, 96, 1), major)


def test_the_pointers_have_each_tensors_type_and_address(monkeypatch):
    monkeypatch.setattr(cute.runtime, "make_ptr", lambda *arguments: arguments)
    types = [cutlass.Float4E2M1FN] * 2 + [cutlass.Float8E4M3FN] * 2 + [cutlass.Float32]
    args = db.cute_gemm_args(A, B, OUT)
    addresses = [view.data_ptr() for view in args.torch]
    assert list(args.pointers) == [
        (*pair, cute.AddressSpace.generic, 16) for pair in zip(types, addresses, strict=True)
    ]
    on_meta = db.cute_gemm_args(A.to("meta"), B.to("meta"), OUT.to("meta"))
    assert list(on_meta.pointers) == [(each, 0, cute.AddressSpace.gmem, 16) for each in types]


def multiples(sizes):
    """What each dynamic size or stride is a multiple of, and 0 for a static one."""
    return [0 if isinstance(size, int) else size.divisibility for size in sizes]


def on_meta(scheme, **options):
    a, w = ones(scheme, 48, 192, device="meta"), ones(scheme, 80, 192, device="meta")
    return db.cute_gemm_args(a, w.mT, torch.empty(80, 48, device="meta").mT, **options)


@pytest.mark.parametrize(
    ("scheme", "options", "a", "b", "sfa", "c"),
    [
        ("mxfp8", {}, [0, 0, 0], [0, 0, 0], [0, 0, 0, 0, 0, 0], [0, 0, 0]),
        ("mxfp8", {"dynamic": " M"}, [1, 0, 0], [0, 0, 0], [0, 0, 1, 0, 0, 0], [4, 0, 0]),
        ("mxfp8", {"dynamic": "nk"}, [0, 16, 0], [1, 16, 0], [0, 0, 0, 0, 1, 0], [0, 1, 0]),
        ("mxfp6", {"dynamic": "mnkl"}, [1, 64, 1], [1, 64, 1], [0, 0, 1, 0, 1, 1], [4, 1, 1]),
        ("nvfp4", {"dynamic": True}, [1, 32, 1], [1, 32, 1], [0, 0, 1, 0, 1, 1], [4, 1, 1]),
    ],
)
def test_a_dynamic_size_with_unit_stride_keeps_rows_at_16_bytes(scheme, options, a, b, sfa, c):
    args = on_meta(scheme, **options)
    assert [multiples(x.shape) for x in (args.a, args.b, args.sfa, args.c)] == [a, b, sfa, c]


def test_dynamic_strides_follow_the_order_of_each_tensors_memory():
    args = on_meta("mxfp8", dynamic=True)
    assert (multiples(args.a.stride), multiples(args.c.stride)) == ([16, 0, 16], [0, 4, 4])
    assert [args.sfa.stride[axis] for axis in (0, 1, 3, 4)] == [16, 4, 1, 512]
    assert multiples(args.sfa.stride) == [0, 0, 512, 0, 0, 512]


@pytest.mark.parametrize("dynamic", ["mx", 1, None])
def test_dynamic_is_a_switch_or_letters(dynamic):
    with pytest.raises(db.ArgumentError, match="some of the letters"):
        db.cute_gemm_args(A, B, OUT, dynamic=dynamic)


# Kernels that others wrote compile from our arguments. On a Blackwell GPU they also run.
M, N, K = 256, 256, 512
CLUSTERS = 148
DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda" and torch.cuda.get_device_capability()[0] != 10:
        pytest.skip("needs a B200 or its kin")
    return request.param


def kernel_class(module, name="Sm100BlockScaledPersistentDenseGemmKernel"):
    return getattr(importlib.import_module(module), name)


def compile_and_run(kernel, device, folder, constants, **arguments):
    """`constants` are the arguments that only the compiler sees."""
    arguments["stream"] = cute.runtime.make_fake_stream()
    options = f"--gpu-arch sm_100a --keep-ptx --dump-dir {folder}"
    compiled = cute.compile(kernel, **arguments, **constants, options=options)
    (ptx,) = (file.read_text() for file in folder.glob("*.ptx"))
    assert any("tcgen05.mma" in line and "block_scale" in line for line in ptx.splitlines())
    if device == "cuda":
        compiled(**arguments | {"stream": CUstream(torch.cuda.current_stream().cuda_stream)})


def five(args):
    names = {
        "a_tensor": "a",
        "b_tensor": "b",
        "sfa_tensor": "sfa",
        "sfb_tensor": "sfb",
        "c_tensor": "c",
    }
    return {theirs: getattr(args, ours) for theirs, ours in names.items()}


def column_major(q):
    codes = q.data.view(torch.uint8).mT.contiguous().mT
    return db.QuantizedTensor(codes, q.scale, q.scheme, axis=q.axis)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "majors", "dynamic"),
    [("nvfp4", "kkn", False), ("mxfp8", "mnn", False), ("mxfp4", "kkn", True)],
)
def test_cudnn_frontends_product_with_amax(scheme, majors, dynamic, device, tmp_path):
    a, b = testing.operands(scheme, M, N, K, device=device)
    if majors == "mnn":
        a, b = column_major(a), column_major(b.mT).mT
    c, amax = torch.empty(M, N, device=device), torch.zeros(1, 1, 1, device=device)
    args = db.cute_gemm_args(a, b, c, dynamic=dynamic)
    assert "".join(args.majors) == majors
    make = kernel_class("cudnn.gemm.cutedsl.dense.amax.dense_blockscaled_gemm_persistent_amax")
    kernel, constants = make(args.block, (128, 128), (1, 1)), {"max_active_clusters": CLUSTERS}
    compile_and_run(
        kernel, device, tmp_path, constants, **five(args), amax_tensor=db.cute_tensor(amax)
    )
    if device == "cuda":
        testing.assert_product(c * args.alpha, a, b)
        assert amax == c.abs().max()


@pytest.mark.slow
def test_cudnn_frontends_swiglu(device, tmp_path):
    a, b = testing.operands("nvfp4", M, N, K, device=device)
    product, gated = (torch.empty(M, n, dtype=torch.bfloat16, device=device) for n in (N, N // 2))
    args = db.cute_gemm_args(a, b, product)
    module = "dense_blockscaled_gemm_persistent_swiglu_interleaved_quant"
    make = kernel_class(f"cudnn.gemm.cutedsl.dense.swiglu.{module}")
    tensors = five(args) | {
        "ab12_tensor": args.c,
        "c_tensor": db.cute_tensor(gated[None].permute(1, 2, 0)),
    }
    absent = dict.fromkeys(["amax_tensor", "sfc_tensor", "norm_const_tensor"])
    alpha = cutlass.Float32(1.0 if device == "meta" else float(args.alpha))
    kernel = make(args.block, (128, 128), (1, 1), vector_f32=False, ab12_stages=4)
    compile_and_run(
        kernel,
        device,
        tmp_path,
        {"max_active_clusters": CLUSTERS},
        **tensors,
        **absent,
        alpha=alpha,
    )
    if device == "cuda":
        testing.assert_product(product, a, b)


@pytest.mark.slow
def test_cudnn_frontends_grouped_product(device, tmp_path):
    experts = 4
    a, b = testing.operands("mxfp8", experts * M, experts * N, K, device=device)
    stack, out = (
        b.mT.reshape(experts, N, K).mT,
        torch.empty(experts * M, N, dtype=torch.bfloat16, device=device),
    )
    args = db.cute_gemm_args(a, stack, out)
    assert args.mnkl == (experts * M, N, K, experts)
    make = kernel_class(
        "cudnn.gemm.cutedsl.grouped.quant.grouped_gemm_quant",
        "BlockScaledMoEGroupedGemmQuantKernel",
    )
    switches = dict.fromkeys(
        ["vectorized_f32", "generate_sfd", "discrete_col_sfd", "enable_bias"], False
    )
    kernel = make(
        args.block, cutlass.Float32, False, (128, 256), (1, 1), **switches, expert_cnt=experts
    )
    workspace = torch.zeros(max(kernel.get_workspace_bytes(), 1), dtype=torch.uint8, device=device)
    ends = torch.arange(1, experts + 1, dtype=torch.int32, device=device) * M
    absent = [
        "sfd_row_tensor",
        "sfd_col_tensor",
        "amax_tensor",
        "norm_const_tensor",
        "row_scale",
        "bias",
        "prob",
    ]
    compile_and_run(
        kernel,
        device,
        tmp_path,
        {"max_active_clusters": CLUSTERS, "b_major_mode": OperandMajorMode.K},
        a=args.a,
        b=args.b,
        sfa=args.sfa,
        sfb=args.sfb,
        d=args.c,
        d_col=args.c,
        n=cutlass.Int32(0),
        k=cutlass.Int32(0),
        b_stride_size=cutlass.Int64(0),
        workspace_ptr=cute.runtime.make_ptr(cutlass.Uint8, workspace.data_ptr(), assumed_align=128),
        padded_offsets=db.cute_tensor(ends),
        alpha=db.cute_tensor(args.alpha.expand(experts).contiguous()),
        **dict.fromkeys(absent),
    )
    for expert in range(experts if device == "cuda" else 0):
        rows = slice(expert * M, (expert + 1) * M)
        testing.assert_product(out[rows], a[rows], stack[expert])


@pytest.mark.newest_torch
@pytest.mark.slow
def test_inductors_template(device, tmp_path):
    a, b = testing.operands("nvfp4", M, N, K, device=device)
    c = torch.empty(M, N, dtype=torch.bfloat16, device=device)
    args = db.cute_gemm_args(a, b, c)
    make = kernel_class(
        "torch._inductor.kernel.vendored_templates.cutedsl.dense_blockscaled_gemm_persistent"
    )
    # This one takes its matrices as torch has them.
    matrices = {
        "a_tensor": db.cute_tensor(a),
        "b_tensor": db.cute_tensor(b),
        "c_tensor": db.cute_tensor(c),
    }
    kernel, constants = make(args.block, (128, 128), (1, 1)), {"max_active_clusters": CLUSTERS}
    compile_and_run(
        kernel,
        device,
        tmp_path,
        constants,
        **five(args) | matrices,
        alpha_tensor=db.cute_tensor(args.alpha),
    )
    if device == "cuda":
        testing.assert_product(c, a, b)
