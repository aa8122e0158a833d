"""Kernels that others wrote compile from our arguments. On a Blackwell GPU they also run."""

import importlib
import runpy

import cutlass
import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.nvgpu.tcgen05 import OperandMajorMode
from helpers import ROOT

import dtype_bridge as db
from dtype_bridge import testing

M, N, K = 256, 256, 512
CLUSTERS = 148
DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]
TRITON_EXAMPLE = runpy.run_path(ROOT / "examples/triton_kernel.py")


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


SCHEMES = ["nvfp4", "mxfp8", "mxfp4", ("mxfp8", "mxfp4")]


@pytest.mark.compiles
@pytest.mark.parametrize("schemes", SCHEMES, ids=str)
def test_dot_scaled_compiles_to_the_block_scaled_instruction(schemes):
    a, b = testing.operands(schemes, M, N, K)
    ptx = TRITON_EXAMPLE["ptx_for_b200"](TRITON_EXAMPLE["arguments"](a, b, torch.empty(M, N)))
    assert any("tcgen05.mma" in line and "block_scale" in line for line in ptx.splitlines())


@pytest.mark.gpu
@pytest.mark.parametrize("schemes", SCHEMES[:3])
def test_dot_scaled_gives_the_product(schemes):
    if torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("needs a Blackwell GPU")
    a, b = testing.operands(schemes, M, N, K, device="cuda")
    c = torch.empty(M, N, device="cuda")
    TRITON_EXAMPLE["product"][2, 2](*TRITON_EXAMPLE["arguments"](a, b, c))
    testing.assert_product(c, a, b)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("shape", [(256, 512), (200, 160)])
def test_a_load_through_the_descriptors_gives_a_tile_and_its_scales(scheme, shape):
    """By the indexing of Triton's own tutorial on block-scaled products."""
    q, _ = testing.operands(scheme, shape[0], 1, shape[1])
    operand = db.triton_operand(q.mT, (128, 128))
    width, (_, _, tiles, _, _) = operand.codes.block_shape[1], operand.scales.block_shape
    assert width * 8 // db.info(q).bits == 128 == tiles * 4 * q.scheme.block[0]
    assert torch.equal(operand.codes.base.view(torch.uint8), q.data.view(torch.uint8))
    loaded = operand.scales.base.view(torch.uint8)[0, 1:2, tiles : 2 * tiles]
    grid = loaded.reshape(1, -1, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128, -1)
    expected = q.scale.view(torch.uint8)[128:256, 4 * tiles : 8 * tiles]
    assert torch.equal(grid[: len(expected), : expected.shape[1]], expected)
