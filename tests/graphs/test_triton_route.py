"""The weight-only Triton product, interpreted, compiled for each GPU, and on a GPU."""

import contextlib
import itertools
import re
import subprocess

import dry_run
import pytest
import torch
import triton_interpreter
from cases import BF16, exact, meta
from helpers import NVDISASM, SCHEMES
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.graphs.gpus import target_for
from dtype_bridge.graphs.routes.triton import kernel
from dtype_bridge.graphs.runtime import selection
from dtype_bridge.tensors.kernels.triton_launch import Launch
from dtype_bridge.testing import formulas

TAKEN = [s for s in SCHEMES if db.info(s.element).bits != 3 and s.block not in ((24,), (3, 5))]
INPUTS = BF16, torch.float16, BF16, torch.float32, BF16
pytestmark = pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")


def on_device(device, gpu="a100"):
    return dry_run.on(gpu, compiles=False) if device == "cpu" else contextlib.nullcontext()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize(
    ("scheme", "rows"), list(zip(TAKEN, itertools.cycle([1, 70, 3]), strict=False)), ids=str
)
def test_it_equals_float64_with_both_kinds_of_tile_and_with_experts(
    triton_device, scheme, rows, dtype
):
    x, bias = torch.randn(rows, 300, dtype=dtype), torch.randn(70, dtype=dtype)
    values = torch.randn(3, 70, 300) * torch.rand(3, 70, 1)
    w = db.quantize(values, scheme, swizzle=scheme.name == "mxfp4", batch_dims=1)
    offsets = torch.tensor([rows // 3, rows // 3, rows])
    first, last = exact(x).split([rows // 3, rows - rows // 3])
    expected = (
        exact(x) @ exact(w)[1].mT + bias,
        torch.cat([first @ exact(w)[0].mT, last @ exact(w)[2].mT]),
    )
    x, w, bias, offsets = (operand.to(triton_device) for operand in (x, w, bias, offsets))
    options = {"route": "triton", "out_dtype": torch.float32}
    with on_device(triton_device):
        results = db.linear(x, w[1], bias, **options), db.grouped_linear(x, w, offsets, **options)
    slack = 0.03 if dtype == torch.float16 else 0.24  # A scaled code is rounded to the dtype.
    torch.testing.assert_close([y.cpu().double() for y in results], expected, atol=slack, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("element", ["fp4", "int4", "e4m3", "e5m2", "e2m3", "int8"])
@pytest.mark.parametrize("first", [36, 37, 38])
def test_every_code_has_its_value(triton_device, element, dtype, first):
    bits = db.info(element).bits
    codes = torch.zeros(2**bits, 64, dtype=torch.uint8)
    codes[:, first], codes[:, first + 1] = torch.arange(2**bits), torch.arange(2**bits)
    w = db.QuantizedTensor(db.pack(codes, bits), 1.0, element).to(triton_device)
    with on_device(triton_device):
        x = torch.ones(1, 64, dtype=dtype, device=triton_device)
        y = db.linear(x, w, out_dtype=torch.float32, route="triton")
    expected = 2 * db.decode(codes[:, first], element)
    torch.testing.assert_close(y[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["a100", "b200"])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_every_fp4_code_has_its_value_under_every_scale(triton_device, scheme, gpu):
    """Each row of x picks one place of a word, in a weight whose rows have all codes and scales."""
    codes = (torch.arange(16).repeat(256)[:, None] + torch.arange(64)).remainder(16).to(torch.uint8)
    scales = torch.arange(256, dtype=torch.uint8).repeat_interleave(16)[:, None]
    is_nvfp4 = scheme == "nvfp4"
    scales = scales.expand(-1, 4 if is_nvfp4 else 2).contiguous()
    w = db.QuantizedTensor(
        db.pack(codes, 4), scales, scheme, global_scale=1.0 if is_nvfp4 else None
    )
    x = torch.eye(64, dtype=BF16)[40:48]
    expected = exact(w)[:, 40:48].mT
    is_in_range = ~exact(w).bfloat16().isinf().any(1)
    with on_device(triton_device, gpu):
        y = db.linear(
            x.to(triton_device), w.to(triton_device), out_dtype=torch.float32, route="triton"
        )
    torch.testing.assert_close(
        y.cpu().double()[:, is_in_range], expected[:, is_in_range], rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize(
    ("gpu", "schemes", "rows"),
    [
        ("l40s", ("fp8_group", "fp8_block"), 3),
        ("b200", ("fp8_group", "fp8_block"), 70),
        ("rtx5090", ("fp8_group", "fp8_group"), 70),
        ("b200", ("mxfp8", "mxfp4"), 130),
        ("b200", ("mxfp4", "mxfp8"), 5),
    ],
    ids=str,
)
def test_quantized_inputs_stay_on_low_precision_tensor_cores(gpu, schemes, rows, swizzle):
    a, b = testing.operands(schemes, rows, 200, 384)
    if swizzle and "mx" in schemes[0]:
        a, b = a.swizzle(), b.swizzle()
    with dry_run.on(gpu, compiles=False):
        testing.assert_product(db.matmul(a, b, strict=True, route="triton"), a, b)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "scheme"), [("b200", "nvfp4"), ("rtx5090", "mxfp8"), ("l40s", "fp8_group")]
)
def test_block_scaled_experts_take_one_launch_and_stage_nothing(gpu, scheme):
    x = db.quantize(torch.randn(40, 256), scheme, swizzle=scheme == "nvfp4")
    w = db.quantize(torch.randn(4, 72, 256) * torch.rand(4, 1, 1), scheme, batch_dims=1)
    offsets, bias = torch.tensor([7, 7, 30, 37]), torch.randn(4, 72)
    with dry_run.on(gpu):
        y = db.grouped_linear(x, w, offsets, bias, "gelu", strict=True)
    expected = torch.zeros(40, 72, dtype=torch.float64)
    for expert, rows in (0, slice(0, 7)), (2, slice(7, 30)), (3, slice(30, 37)):
        expected[rows] = functional.gelu(exact(x)[rows] @ exact(w)[expert].mT + bias[expert])
    torch.testing.assert_close(y.double(), expected, rtol=1e-4, atol=1e-4)
    large = (
        meta(scheme, 256, 2048),
        meta(scheme, 256, 7168, 2048, batch_dims=1),
        meta(torch.int32, 256),
    )
    support = db.graph(db.grouped_linear, *large).check(gpu)
    assert (support.status, support.launches, support.staged_bytes) == ("native", 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize(
    ("scheme", "depth"), [("nvfp4", 1792), ("int4_group", 640), ("mxfp6", 600)]
)
def test_the_epilogue_follows_the_sum_of_all_splits(triton_device, scheme, depth, activation):
    x, bias, residual = (torch.randn(shape, dtype=BF16) for shape in ((3, depth), (70,), (3, 70)))
    gate, up = (db.quantize(torch.randn(70, depth) / depth**0.5, scheme) for _ in range(2))
    activated = formulas.linear(exact(x), exact(gate), None, activation)
    expected = [
        formulas.linear(exact(x), exact(gate), exact(bias), activation, exact(residual)),
        activated * (exact(x) @ exact(up).mT),
    ]
    assert db.graph(db.gated_linear, x, gate, up).check("a100").staged_bytes > 0  # It is split.
    x, bias, residual, gate, up = (t.to(triton_device) for t in (x, bias, residual, gate, up))
    options = {"route": "triton", "out_dtype": torch.float32}
    with on_device(triton_device):
        y = db.linear(x, gate, bias, activation, residual=residual, **options)
        gated = db.gated_linear(x, gate, up, activation, **options)
        assert torch.equal(gated, db.gated_linear(x, gate, up, activation, **options))
    torch.testing.assert_close(
        [y.cpu().double(), gated.cpu().double()], expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("filler", [0, 1, 7, 255])
def test_the_counters_of_splits_may_hold_anything(filler, monkeypatch):
    def filled(*arguments, empty=torch.empty, **options):
        tensor = empty(*arguments, **options)
        return tensor.view(torch.uint8).fill_(filler).view(tensor.dtype) if tensor.dim() else tensor

    a, b = testing.operands("nvfp4", 2, 70, 1024)
    x = a.dequantize(BF16)
    with dry_run.on("a100", compiles=False):
        db.matmul(x, b, out_dtype=torch.float32)
        monkeypatch.setattr(torch, "empty", filled)
        y = db.matmul(x, b, out_dtype=torch.float32)
    testing.assert_product(y, x, b)


def test_later_calls_hand_the_compiled_kernel_the_same_arguments(monkeypatch):
    x, w = torch.randn(1, 512, dtype=BF16), db.quantize(torch.randn(64, 512), "nvfp4")
    launches, relaunches = [], []

    def run(launch):
        launches.append(launch.arguments)
        triton_interpreter.interpret(launch)
        return {launch.grid: lambda *arguments: relaunches.append(arguments)}

    def addresses(arguments):
        return [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in arguments]

    out = torch.empty(1, 64, dtype=BF16)
    with dry_run.on("a100", compiles=False), monkeypatch.context() as patch:
        patch.setattr(Launch, "run", run)
        db.linear(x, w, out=out)
        db.linear(x, w, out=out)
    first, (second,) = addresses(launches[-1]), map(addresses, relaunches)
    workspace = kernel.multiply.arg_names.index("workspace")
    assert (
        first[:workspace] + first[workspace + 1 :] == second[:workspace] + second[workspace + 1 :]
    )


@pytest.mark.slow
@pytest.mark.driver
def test_fusions_are_one_launch_and_many_rows_go_to_cublas():
    x, w = meta(BF16, 1, 4096), meta("nvfp4", 14336, 4096)
    fused = (
        db.graph(db.gated_linear, x, w, w),
        db.graph(db.linear, x, w, residual=meta(BF16, 1, 14336)),
    )
    assert [graph.check("h100").launches for graph in fused] == [1, 1]
    routes = [
        db.graph(db.linear, meta(BF16, rows, 4096), w).check("h100").route for rows in (256, 512)
    ]
    assert routes == ["triton", "torch"]


@pytest.mark.driver
def test_at_one_row_an_epilogue_leaves_the_product_with_cublaslt():
    def route(rows):
        x, w = meta("mxfp8", rows, 14336), meta("mxfp8", 4096, 14336)
        return db.graph(db.linear, x, w, residual=meta(BF16, rows, 4096)).check("b200").route

    assert (route(1), route(256)) == ("torch", "cudnn")


def compiled_for(gpu, graph, monkeypatch):
    compiled, compile_for = [], Launch.compile_for
    monkeypatch.setattr(Launch, "compile_for", lambda *given: compiled.append(compile_for(*given)))
    target = target_for(gpu, graph._problem.operator.tf32_switch)
    assert selection.forecast(graph._problem, target, "triton")[0].route == "triton"
    (only,) = compiled
    assert only.metadata.shared <= target.gpu.shared_memory
    return only


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("scheme", "dtype"), list(zip(TAKEN, itertools.cycle(INPUTS), strict=False)), ids=str
)
def test_every_scheme_compiles_for_experts(scheme, dtype, monkeypatch):
    w = meta(scheme, 6, 200, 300, batch_dims=1)
    graph = db.graph(db.grouped_linear, meta(dtype, 20, 300), w, meta(torch.int32, 6))
    assert compiled_for("l40s", graph, monkeypatch).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu", "scheme", "rows", "instruction"),
    [
        ("a100", "nvfp4", 1, "HMMA"),
        ("a100", "fp8_row", 512, "HMMA"),
        ("a100", "mxfp6", 1, "HMMA"),
        ("l40s", "mxfp4", 512, "HMMA"),
        ("h100", "nvfp4", 512, "HGMMA"),
        ("h100", "int4_group", 1, "HMMA"),
        ("b200", "fp8_block", 512, "UTCHMMA"),
        ("rtx5090", "nvfp4", 64, "HMMA"),
        ("b200", "nvfp4", 1, "HMMA"),
        ("a100", "fp8_row", 1, "HMMA"),
        ("a100", "mxfp4", 13, "HMMA"),
        ("h100", "nvfp4", 100, "HGMMA"),
        ("l40s", ("fp8_group", "fp8_block"), 64, "QMMA"),
        ("b200", ("fp8_group", "fp8_block"), 64, "UTCQMMA"),
        ("rtx5090", ("fp8_group", "fp8_block"), 1, "QMMA"),
        ("b200", ("mxfp8", "mxfp4"), 512, "UTCQMMA"),
    ],
)
def test_it_uses_tensor_cores_and_spills_nothing(
    gpu, scheme, rows, instruction, monkeypatch, tmp_path
):
    x_kind, w_kind = scheme if isinstance(scheme, tuple) else (BF16, scheme)
    graph = db.graph(db.linear, meta(x_kind, rows, 4096), meta(w_kind, 14336, 4096))
    compiled = compiled_for(gpu, graph, monkeypatch)
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    listing = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)
    assert instruction in listing and not re.search(r"\b(STL|LDL)\b", listing)


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu", "scheme", "instruction"),
    [
        ("b200", "nvfp4", "block_scale"),
        ("b200", "mxfp8", "block_scale"),
        ("rtx5090", "nvfp4", "block_scale"),
        ("rtx5090", "mxfp8", "block_scale"),
        ("rtx5090", "mxfp4", "block_scale"),
        ("h100", "fp8_group", "e4m3.e4m3"),
    ],
)
def test_native_experts_use_the_low_precision_instruction(gpu, scheme, instruction, monkeypatch):
    operands = meta(scheme, 64, 512), meta(scheme, 8, 256, 512, batch_dims=1), meta(torch.int32, 8)
    ptx = compiled_for(gpu, db.graph(db.grouped_linear, *operands), monkeypatch).asm["ptx"]
    assert any("mma" in line and instruction in line for line in ptx.splitlines())
