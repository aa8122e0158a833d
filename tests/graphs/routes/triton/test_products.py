"""Which products the Triton route takes, by which method, and what it launches for them."""

import itertools
from unittest import mock

import dry_run
import pytest
import torch
from cases import exact, meta
from helpers import SCHEMES
from torch.nn import functional
from triton_route import (
    CPU,
    assert_close,
    call_of,
    compiled_ahead,
    interpreted,
    on_device,
    recorded,
    target,
    uneven,
)

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.graphs.gpus import find_gpu
from dtype_bridge.graphs.routes.stored_matrix import stored_matrix
from dtype_bridge.graphs.routes.triton import products
from dtype_bridge.graphs.runtime.route import Fusion, Upcast

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
pytestmark = pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
TAKEN = [s for s in SCHEMES if db.info(s.element).bits != 3 and s.block not in ((24,), (3, 5))]
X, W = meta(BF16, 5, 256), meta("nvfp4", 70, 256)


def candidates_of(gpu, call, device=CPU):
    return list(products.candidates(call.problem, target(gpu, device)))


def names(gpu, operator, *arguments, **options):
    return [each.name for each in candidates_of(gpu, call_of(operator, *arguments, **options))]


def matrix(scheme, rows=5, depth=256, **changes):
    return stored_matrix(meta(scheme, rows, depth))._replace(**changes)


@pytest.mark.parametrize(
    ("w", "expected"),
    [
        *[(matrix(f"int{bits}"), bits % 2 == 0) for bits in range(2, 9)],
        (matrix("mxfp6"), True),
        *[(matrix("int8", block_depth=size), False) for size in (8, 15, 17, 24, 48, 255)],
        *[(matrix("int8", block_depth=size), True) for size in (16, 32, 256, 257)],
        (matrix("int8", depth=300), True),
        (matrix("int8", rows=2**20 - 1), True),
        (matrix("int8", rows=2**20), False),
        (matrix("int8", rows=2**20 + 1), False),
        (matrix("int8", rows=1, depth=2**31 - 1), True),
        (matrix("int8", rows=2**11, depth=2**20), False),
        (matrix("int8", rows=2**11 + 1, depth=2**20), False),
    ],
)
def test_a_weight_needs_even_bits_blocks_that_divide_a_tile_and_32_bit_indexes(w, expected):
    assert products._can_read(w) == expected


@pytest.mark.parametrize(
    ("gpu", "x", "w", "expected"),
    [
        ("a100", matrix("int8"), matrix("int8_row"), "whole_rows"),
        ("l40s", matrix("fp8_row", rows=16), matrix("fp8", rows=70), "whole_rows"),
        ("l40s", matrix("fp8_row", rows=17), matrix("fp8"), None),
        ("a100", matrix("fp8"), matrix("fp8"), None),
        ("l40s", matrix("int8"), matrix("fp8"), None),
        ("l40s", matrix("fp8"), matrix("int8"), None),
        ("l40s", matrix("e5m2"), matrix("e5m2"), None),
        ("a100", matrix("int8", zero_point=True), matrix("int8"), None),
        ("a100", matrix("int8"), matrix("int8", block_depth=128), None),
        ("a100", matrix("int8", block_depth=512), matrix("int8"), "whole_rows"),
        ("a100", matrix("int8"), matrix(db.Scheme("int8", (), "e8m0")), None),
        ("a100", matrix("int8", depth=192), matrix("int8", depth=192), None),
        ("a100", matrix("int8", depth=129), matrix("int8", depth=129), None),
        ("a100", matrix("int8", depth=2**16), matrix("int8", depth=2**16), "whole_rows"),
        ("a100", matrix("int8", depth=2**16 + 128), matrix("int8", depth=2**16 + 128), None),
        ("l40s", matrix("fp8_group"), matrix("fp8_block"), "fp8_blocks"),
        ("l40s", matrix(db.Scheme("e5m2", 128)), matrix("fp8_group"), "fp8_blocks"),
        ("a100", matrix("fp8_group"), matrix("fp8_block"), None),
        ("l40s", matrix("fp8_group"), matrix("fp8_row"), None),
        ("l40s", matrix("fp8_row"), matrix("fp8_group"), None),
        ("l40s", matrix(db.Scheme("e4m3", 64)), matrix("fp8_group"), None),
        ("l40s", matrix(db.Scheme("e4m3", 64)), matrix(db.Scheme("e4m3", 64)), None),
        ("l40s", matrix("fp8_group", depth=192), matrix("fp8_block", depth=192), None),
        ("l40s", matrix(db.Scheme("int8", 128)), matrix("fp8_block"), None),
        ("l40s", matrix("fp8_group"), matrix(db.Scheme("int8", 128)), None),
        ("b200", matrix(db.Scheme("fp4", 128)), matrix("fp8_group"), None),
        ("b200", matrix("fp8_group"), matrix(db.Scheme("fp4", 128)), None),
        ("b200", matrix(db.Scheme("fp4", 128)), matrix(db.Scheme("fp4", 128)), None),
        ("l40s", matrix("fp8_group", rows=2**27 - 1), matrix("fp8_block"), "fp8_blocks"),
        ("l40s", matrix("fp8_group", rows=2**27), matrix("fp8_block"), None),
        ("l40s", matrix("fp8_group", rows=2**27 + 1), matrix("fp8_block"), None),
        ("b200", matrix("mxfp8"), matrix("mxfp4"), "dot_scaled"),
        ("b200", matrix("mxfp4"), matrix("mxfp8"), "dot_scaled"),
        ("rtx5090", matrix("mxfp8"), matrix("mxfp4"), None),
        ("h100", matrix("mxfp8"), matrix("mxfp4"), None),
        ("b200", matrix("mxfp8"), matrix("mxfp8"), None),
        ("b200", matrix("nvfp4"), matrix("nvfp4"), None),
    ],
)
def test_the_native_method_of_a_dense_product(gpu, x, w, expected):
    assert products._native_method(x, w, False, find_gpu(gpu)) == expected


E4M3_IN_16 = db.Scheme("e4m3", 16, "e4m3")


@pytest.mark.parametrize(
    ("gpu", "x", "w", "expected"),
    [
        ("b200", matrix("int8"), matrix("int8"), None),
        ("b200", matrix("mxfp8"), matrix("mxfp8"), "dot_scaled"),
        ("rtx5090", matrix("nvfp4"), matrix("nvfp4"), "dot_scaled"),
        ("h100", matrix("nvfp4"), matrix("nvfp4"), None),
        ("b200", matrix("nvfp4", global_scales=2), matrix("nvfp4"), None),
        ("b200", matrix("mxfp6"), matrix("mxfp6"), None),
        ("b200", matrix(E4M3_IN_16), matrix(E4M3_IN_16), None),
        ("b200", matrix(E4M3_IN_16), matrix("nvfp4"), None),
        ("b200", matrix("nvfp4"), matrix(E4M3_IN_16), None),
        ("b200", matrix(db.Scheme("fp4", 32, "e4m3")), matrix("mxfp4"), None),
        ("b200", matrix(db.Scheme("fp4", 16, "e8m0")), matrix("nvfp4"), None),
    ],
)
def test_the_native_method_of_experts(gpu, x, w, expected):
    assert products._native_method(x, w, True, find_gpu(gpu)) == expected


def test_the_native_candidate_comes_before_the_one_that_upcasts():
    call = call_of(db.linear, meta("fp8_group", 5, 256), meta("fp8_block", 70, 256))
    native, upcast = candidates_of("h100", call)
    assert native[:3] == ("fp8_blocks", Upcast.NONE, Fusion.WHOLE)
    assert native.reason == "The GPU multiplies in fp8_group by fp8_block."
    assert upcast[:3] == ("packed", Upcast.IN_REGISTERS, Fusion.WHOLE)
    assert upcast.reason.endswith("upcast to bfloat16.")


def test_an_input_stays_quantized_only_as_rows_that_the_gpu_multiplies():
    x, w = meta("mxfp8", 5, 256), meta("mxfp8", 3, 70, 256)
    assert names("b200", db.grouped_linear, x, w, meta(torch.int32, 3)) == ["dot_scaled", "general"]
    assert names("b200", db.linear, x, w[0]) == ["general"]
    assert names(None, db.linear, x, meta("mxfp4", 70, 256)) == ["general"]
    assert names("b200", db.linear, meta("mxfp8", 5, 256, axis=0), W) == ["packed"]
    with mock.patch.object(products, "_as_stored_rows", lambda x: x.mT.contiguous().mT):
        assert names("b200", db.linear, x, meta("mxfp4", 70, 256)) == ["packed"]


def test_what_the_kernel_cannot_take_has_no_candidate():
    f64 = torch.float64
    assert names("a100", db.linear, X, meta("int3", 70, 256)) == []
    assert names("a100", db.linear, X, meta("nvfp4", 70, 256, axis=0)) == []
    assert names("a100", db.gated_linear, X, W, meta("mxfp4", 70, 256)) == []
    assert names("a100", db.linear, X.double(), W, out_dtype=F32) == []
    assert names("a100", db.linear, X, W, meta(f64, 70)) == []
    assert names("a100", db.linear, X, W, out_dtype=f64) == []
    assert names("a100", db.linear, X, db.quantize(meta(f64, 70, 256), "nvfp4")) == ["packed"]


@pytest.mark.parametrize(
    ("rows", "expected"), [((2**31 - 1,), ["packed"]), ((2, 2**30), []), ((3, 2**30), [])]
)
def test_rows_are_counted_in_32_bits(rows, expected):
    assert names("a100", db.linear, meta(BF16, *rows, 256), W) == expected


@pytest.mark.parametrize(
    ("gpu", "options", "expected"),
    [
        ("a100", {"bias": meta(F32, 70), "activation": "relu"}, Fusion.WHOLE),
        ("a100", {"bias": meta(BF16, 1)}, Fusion.PRODUCTS),
        ("a100", {"return_amax": True}, Fusion.PRODUCTS),
        ("a100", {"out_scheme": "mxfp8"}, Fusion.PRODUCTS),
        ("a100", {"out_dtype": torch.float8_e4m3fn}, Fusion.PRODUCTS),
        (None, {}, Fusion.PRODUCTS),
        (None, {"out_dtype": F32}, Fusion.WHOLE),
        (None, {"out_dtype": F32, "return_amax": True}, Fusion.PRODUCTS),
    ],
)
def test_only_a_plain_output_with_a_bias_for_each_column_is_fused(gpu, options, expected):
    (candidate,) = candidates_of(gpu, call_of(db.linear, X, W, **options))
    assert candidate.fusion == expected


def launched(gpu, operator, *arguments, room=None, **options):
    call = call_of(operator, *arguments, **options)
    return recorded(candidates_of(gpu, call)[0], call, room)


def is_same_memory(a, b):
    return a.data_ptr() == b.data_ptr()


def test_a_fused_launch_takes_each_operand_where_it_lies_and_writes_to_out():
    x, w = torch.randn(2, 35, 256).to(BF16), db.quantize(torch.randn(300, 256), "nvfp4")
    bias, residual = torch.randn(600)[::2], torch.randn(300, 35, 2).permute(2, 1, 0).to(BF16)
    out = torch.empty(2, 35, 300, dtype=BF16)
    launch, given, (y,) = launched(
        "a100", db.linear, x, w, bias, "gelu", residual=residual, room=out
    )
    assert (launch.grid, given["rows"], given["config"].activation) == ((2, 3, 1), 70, "gelu")
    assert launch.options == {"num_warps": 4, "num_stages": 4}
    assert y is out and given["out"] is out and given["x"] is x
    assert is_same_memory(given["w"], w.data) and is_same_memory(given["w_scales"], w.scale)
    assert given["w_global_scale"] is w.global_scale
    for name, operand in ("bias", bias), ("residual", residual):
        assert given[name].is_contiguous() and torch.equal(given[name], operand)
    absent = {name for name, value in given.items() if value is None}
    assert absent == {
        "x_scales", "x_global_scale", "w_zero_points", "up", "up_scales", "up_global_scale",
        "up_zero_points", "offsets", "workspace",
    }  # fmt: skip


def test_an_unfused_launch_writes_bare_float32_sums_and_not_to_out():
    x, w = torch.randn(5, 256).to(BF16), db.quantize(torch.randn(70, 256), "nvfp4")
    epilogue = {"bias": torch.ones(70), "activation": "relu", "residual": torch.ones(5, 70)}
    out = torch.empty(5, 70, dtype=BF16)
    _, given, results = launched("a100", db.linear, x, w, return_amax=True, room=out, **epilogue)
    assert (given["bias"], given["residual"], given["config"].activation) == (None, None, "")
    assert given["out"].dtype == F32 and [y.shape for y in results] == [(5, 70), ()]


def test_a_gate_keeps_its_activation_in_the_kernel_even_if_torch_finishes():
    x = torch.randn(5, 256).to(BF16)
    gate, up = (db.quantize(torch.randn(70, 256), "mxfp4") for _ in range(2))
    _, given, _ = launched("a100", db.gated_linear, x, gate, up, out_scheme="mxfp8")
    assert given["config"].activation == "silu" and is_same_memory(given["up"], up.data)


@pytest.mark.parametrize(("operator", "weights"), [(db.linear, 1), (db.gated_linear, 2)])
@pytest.mark.parametrize(("depth", "splits"), [(1024, 2), (1536, 3)])
def test_the_workspace_has_a_counter_for_each_tile_and_each_splits_sums(
    operator, weights, depth, splits
):
    x, w = torch.randn(3, depth).to(BF16), db.quantize(torch.randn(300, depth), "nvfp4")
    with mock.patch.object(products.configs, "_MOST_SPLITS", splits):
        launch, given, _ = launched("a100", operator, x, *[w] * weights)
    assert launch.grid == (1, 5, splits)
    assert given["workspace"].shape == (2 * 5 + weights * splits * 3 * 300,)


def test_experts_take_tiles_for_their_mean_rows_and_one_more_tile_each():
    x, w = torch.randn(40, 2048).to(BF16), db.quantize(torch.randn(3, 130, 2048), "mxfp4")
    offsets = torch.tensor([7, 0, 9, 0, 40])[::2]
    with mock.patch.object(products.configs, "_MOST_SPLITS", 4):
        launch, given, _ = launched("a100", db.grouped_linear, x, w, offsets)
    assert (launch.grid, given["config"].tile_rows) == ((3 + 3, 3, 4), 16)
    assert given["workspace"].shape == (2 * 6 * 3 + 4 * 40 * 130,)
    assert given["offsets"].is_contiguous() and given["offsets"].tolist() == [7, 9, 40]


def test_a_quantized_input_is_handed_over_as_rows_or_else_dequantized():
    x = db.quantize(torch.randn(2, 3, 256), "fp8_block")
    w = db.quantize(torch.randn(70, 256), "fp8_block")
    _, given, _ = launched("h100", db.linear, x, w)
    assert torch.equal(given["x"], x.data.view(torch.uint8).view(6, 256))
    assert torch.equal(given["x_scales"], x.scale.expand(2, 3, 2).reshape(6, 2))
    _, given, _ = launched("a100", db.linear, x, w)
    assert torch.equal(given["x"], x.dequantize(BF16)) and given["x_scales"] is None
    assert torch.equal(launched(None, db.linear, x, w)[1]["x"], x.dequantize(F32))


def test_each_tile_is_a_kernel_with_a_name_and_a_key_of_its_own():
    def kernels(operator, *arguments, **options):
        (candidate,) = candidates_of("a100", call_of(operator, *arguments, **options))
        return list(candidate.kernels())

    x, w = meta(BF16, 99, 192), meta("mxfp6", 70, 192)
    found = kernels(db.linear, x, w)
    assert [each.name for each in found] == ["64x128x32", "128x128x64"]
    assert [each.name for each in kernels(db.gated_linear, x, w, w)] == ["64x128x64"]
    found += kernels(db.linear, x, w, out_dtype=F32)
    assert len({each.key for each in found}) == 4


def test_only_a_described_gpu_is_compiled_for_ahead_of_a_launch():
    call = call_of(db.linear, X, W)
    assert compiled_ahead(*candidates_of("l40s", call, device=None)) == [890]
    assert compiled_ahead(*candidates_of("l40s", call)) == []


@pytest.mark.slow
def test_torch_finishes_what_is_not_fused():
    x, w = torch.randn(5, 100), db.quantize(uneven(21, 100), "int8_row")
    bias, residual = torch.randn(21), torch.randn(5, 21)
    call = call_of(db.linear, x, w, bias, "relu", residual=residual, return_amax=True)
    y, amax = interpreted(*candidates_of(None, call), call)
    expected = (exact(x) @ exact(w).mT + bias).relu() + residual
    assert_close(y, expected)
    assert_close(amax, expected.abs().max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "rows", "dtype"),
    list(zip(TAKEN, itertools.cycle([1, 70, 3, 1, 3]), itertools.cycle([F16, BF16]), strict=False)),
    ids=str,
)
def test_it_equals_float64_with_both_kinds_of_tile_and_with_experts(
    triton_device, scheme, rows, dtype
):
    x, bias = torch.randn(rows, 300, dtype=dtype), torch.randn(40, dtype=dtype)
    values = torch.randn(3, 40, 300) * torch.rand(3, 40, 1)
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
@pytest.mark.parametrize(
    ("gpu", "schemes", "rows", "swizzle"),
    [
        ("l40s", ("fp8_group", "fp8_block"), 3, False),
        ("b200", ("fp8_group", "fp8_block"), 70, False),
        ("rtx5090", ("fp8_group", "fp8_group"), 70, False),
        ("b200", ("mxfp8", "mxfp4"), 130, True),
        ("b200", ("mxfp4", "mxfp8"), 5, False),
    ],
    ids=str,
)
def test_quantized_inputs_stay_on_low_precision_tensor_cores(gpu, schemes, rows, swizzle):
    a, b = testing.operands(schemes, rows, 200, 384)
    if swizzle:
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


@pytest.mark.slow
@pytest.mark.driver
def test_at_one_row_an_epilogue_leaves_the_product_with_cublaslt():
    def route(rows):
        x, w = meta("mxfp8", rows, 14336), meta("mxfp8", 4096, 14336)
        return db.graph(db.linear, x, w, residual=meta(BF16, rows, 4096)).check("b200").route

    assert (route(1), route(256)) == ("torch", "cudnn")
