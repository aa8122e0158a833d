"""What the torch route asks of torch on each GPU, judged by stand-ins with torch's CUDA rules."""

import itertools

import described
import dry_run
import pytest
import torch
from cases import (
    ACTIVATIONS,
    BF16,
    E4M3,
    LAYER_PAIRS,
    exact,
    expert_layers,
    gated_layers,
    linears,
    meta,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from route_problems import assert_near, misaligned, problem_and_operands, problem_of, varied

import dtype_bridge as db
from dtype_bridge.graphs import routes
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.gpus import USUAL_GPUS
from dtype_bridge.graphs.runtime.route import Fusion, Upcast


def runs_of(graph, gpus=USUAL_GPUS):
    problem, found = graph._problem, {}
    for gpu in gpus:
        for candidate in routes.torch.candidates(problem.bucketed, described.target(gpu)):
            found[candidate.name] = next(candidate.kernels()).prepare(problem)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("problems", [linears, gated_layers, expert_layers])
@pytest.mark.parametrize("pair", LAYER_PAIRS, ids=str)
@settings(max_examples=1 + settings().max_examples // 20)
@given(st.data())
def test_every_candidate_is_accepted_by_each_torch_and_is_right(problems, pair, data):
    case = data.draw(problems(pair))
    operands = call_of(case.function, *case.operands, **case.options).operands
    for gpu, version in itertools.product(USUAL_GPUS, ["2.11.0", "2.14.1"]):
        with dry_run.torch_on(gpu, version):
            for name, run in runs_of(case.graph, [gpu]).items():
                if name != "reference" or (gpu, version) == ("a100", "2.11.0"):
                    case.assert_right(run(operands, None)[0], widened=name != "reference")


def test_one_row_that_was_a_column_reaches_the_experts():
    x, w, offsets = (
        torch.randn(16, 1).to(BF16).mT,
        torch.randn(1, 8, 16).to(BF16),
        torch.tensor([1]),
    )
    run = runs_of(db.graph(db.grouped_linear, x, w, offsets), ["h100"])["native"]
    torch.testing.assert_close(run((x, w, offsets, None), None)[0], x @ w[0].mT)


@pytest.mark.newest_torch  # Its scaled_mm runs on the CPU.
@pytest.mark.parametrize("scheme", ["fp8", "fp8_row", "int8_row"])
@pytest.mark.parametrize("rows", [1, 70])
def test_the_native_call_is_right(scheme, rows):
    x, w = (db.quantize(torch.randn(n, 64).to(BF16) * torch.rand(n, 1), scheme) for n in (rows, 32))
    bias = torch.randn(32).to(BF16)
    (y,) = runs_of(db.graph(db.linear, x, w, bias))["native"]((x, w, bias, None, None), None)
    torch.testing.assert_close(y, x.dequantize() @ w.dequantize().mT + bias, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("x", "w", "gpus"),
    [
        (BF16, BF16, USUAL_GPUS),
        ("fp8_row", "fp8_row", ("l40s", "h100", "b200", "rtx5090")),
        ("fp8_group", "fp8_block", ("h100",)),
        ("mxfp8", "mxfp8", ("b200", "rtx5090")),
        ("nvfp4", "nvfp4", ("b200", "rtx5090")),
        (BF16, "nvfp4", ()),
    ],
)
def test_it_is_native_on_the_gpus_that_torch_documents(x, w, gpus):
    graph = db.graph(db.linear, meta(x, 3, 256), meta(w, 256, 256))
    assert tuple(gpu for gpu in USUAL_GPUS if "native" in runs_of(graph, [gpu])) == gpus


WHOLE, PRODUCTS = Fusion.WHOLE, Fusion.PRODUCTS
HALF, FLOAT, INT8 = torch.float16, torch.float32, torch.int8
FP8_IN_POWERS_OF_TWO = db.Scheme("e4m3", 128, "e8m0")


def candidates_of(function, *operands, gpu="h100", version="2.14.1", **options):
    problem = problem_of(function, *operands, **options)
    with dry_run.torch_on(gpu, version):
        found = routes.torch.candidates(problem, described.target(gpu))
        return {candidate.name: candidate for candidate in found}


def run(name, function, *arguments, gpu="h100", version="2.14.1", **options):
    """Returns a candidate's fusion, its result, and the keywords of each call of `scaled_mm`."""
    candidate = candidates_of(function, *arguments, gpu=gpu, version=version, **options)[name]
    problem, operands = problem_and_operands(function, *arguments, **options)
    with dry_run.torch_on(gpu, version) as calls:
        (y,) = next(candidate.kernels()).prepare(problem)(operands, None)
    assert y.dtype == problem.outputs[0].dtype
    return candidate.fusion, y, calls


def tolerance_of(y):
    return {FLOAT: 2**-20, HALF: 2**-10, BF16: 2**-7}[y.dtype]


@pytest.mark.parametrize(
    ("gpu", "x_kind", "w_kind", "leading", "out_dtype", "bias_dtype", "fusion"),
    [
        ("a100", BF16, BF16, (5,), BF16, BF16, WHOLE),
        ("a100", BF16, BF16, (3, 5), FLOAT, None, WHOLE),
        ("a100", BF16, BF16, (5,), BF16, FLOAT, PRODUCTS),
        ("a100", BF16, BF16, (), HALF, None, PRODUCTS),
        ("a100", FLOAT, FLOAT, (3, 5), BF16, BF16, PRODUCTS),
        ("a100", "int8_row", "int8_row", (3, 5), FLOAT, FLOAT, PRODUCTS),
        ("a100", "int8", INT8, (35,), FLOAT, None, PRODUCTS),
        ("a100", INT8, "int8", (1,), BF16, None, PRODUCTS),
        ("l40s", "fp8", "fp8", (5,), BF16, BF16, WHOLE),
        ("l40s", E4M3, "e5m2", (3, 5), FLOAT, None, WHOLE),
        ("l40s", "fp8", E4M3, (5,), FLOAT, FLOAT, PRODUCTS),
        ("h100", "fp8_row", "fp8_row", (5,), HALF, HALF, WHOLE),
        ("h100", "fp8", "fp8_row", (1,), BF16, None, WHOLE),
        ("h100", "fp8", "fp8_row", (2,), BF16, None, PRODUCTS),
        ("h100", "fp8_group", "fp8_block", (12,), BF16, None, WHOLE),
        ("h100", "fp8_group", "fp8_block", (5,), BF16, BF16, PRODUCTS),
        ("h100", "fp8_block", "fp8_block", (6,), FLOAT, None, PRODUCTS),
        ("h100", FP8_IN_POWERS_OF_TWO, "fp8_block", (4,), BF16, None, PRODUCTS),
        ("b200", FP8_IN_POWERS_OF_TWO, "mxfp8", (4,), BF16, None, PRODUCTS),
        ("b200", "mxfp8", "mxfp8", (5,), BF16, BF16, WHOLE),
        ("b200", "mxfp4", "mxfp4", (5,), BF16, None, WHOLE),
        ("b200", "mxfp4", "mxfp4", (5,), BF16, BF16, PRODUCTS),
        ("rtx5090", "nvfp4", "nvfp4", (5,), HALF, HALF, WHOLE),
        ("rtx5090", "nvfp4", "nvfp4", (5,), FLOAT, FLOAT, PRODUCTS),
    ],
    ids=str,
)
def test_the_native_product_is_right_and_tells_whether_it_is_one_kernel(
    gpu, x_kind, w_kind, leading, out_dtype, bias_dtype, fusion
):
    x, w = varied(x_kind, *leading, 256), varied(w_kind, 384, 256)
    bias = None if bias_dtype is None else 20 * varied(bias_dtype, 384)
    found, y, _ = run("native", db.linear, x, w, bias, out_dtype=out_dtype, gpu=gpu)
    assert found == fusion
    assert_near(y, exact(x) @ exact(w).mT + (0 if bias is None else bias), tolerance_of(y))


def test_plain_int8_gives_exact_sums_in_one_kernel_and_is_never_upcast_to_16_bits():
    x, w = varied(INT8, 3, 40), varied(INT8, 24, 40)
    fusion, y, _ = run("native", db.linear, x, w)
    assert fusion == WHOLE and torch.equal(y, x.int() @ w.int().mT)
    assert list(candidates_of(db.linear, x, w)) == ["native", "reference"]


@pytest.mark.parametrize(
    ("gpu", "kind", "columns", "depth", "is_native"),
    [
        ("a100", "int8_row", 8, 24, True),
        ("a100", "int8_row", 12, 24, False),
        ("a100", "int8_row", 8, 25, False),
        ("h100", "fp8_row", 48, 20, True),
        ("h100", "fp8_row", 24, 32, False),
        ("h100", "fp8_block", 128, 384, True),
        ("h100", "fp8_block", 64, 128, False),
        ("h100", "fp8_block", 192, 128, False),
        ("h100", "fp8_block", 128, 64, False),
        ("h100", "fp8_block", 128, 129, False),
        ("b200", "mxfp8", 16, 32, True),
        ("a100", "fp8", 16, 32, False),
        ("h100", "mxfp8", 16, 32, False),
        ("rtx5090", "mxfp4", 16, 32, False),
        ("h100", "e5m2", 16, 32, False),
        ("h100", "uint8", 16, 32, False),
    ],
)
def test_it_is_native_only_at_the_sizes_and_on_the_gpus_that_torch_takes(
    gpu, kind, columns, depth, is_native
):
    found = candidates_of(db.linear, varied(kind, 4, depth), varied(kind, columns, depth), gpu=gpu)
    assert list(found) == (["native"] if is_native else []) + ["dense", "reference"]


@pytest.mark.parametrize(
    ("x_kind", "x_options", "w_kind", "w_options"),
    [
        ("fp8_row", {}, db.Scheme("e5m2", -1), {}),
        ("fp8_row", {"axis": 0}, "fp8_row", {}),
        ("int8_row", {}, "int8_row", {"axis": 0}),
        ("int8_row", {}, "int8", {"batch_dims": 1}),
        ("fp8", {}, INT8, {}),
        (INT8, {}, E4M3, {}),
        ("fp8", {}, BF16, {}),
        (BF16, {}, E4M3, {}),
    ],
    ids=str,
)
def test_operands_that_torch_has_no_kernel_for_are_upcast(x_kind, x_options, w_kind, w_options):
    x, w = varied(x_kind, 5, 32, **x_options), varied(w_kind, 16, 32, **w_options)
    found = candidates_of(db.linear, x, w, out_dtype=FLOAT)
    assert [(name, each.upcast, each.is_proven) for name, each in found.items()] == [
        ("dense", Upcast.IN_MEMORY, False),
        ("reference", Upcast.IN_MEMORY, True),
    ]
    assert "upcast to bfloat16. This rests on torch's documentation" in found["dense"].reason
    assert_near(run("dense", db.linear, x, w, out_dtype=FLOAT)[1], exact(x) @ exact(w).mT, 2**-7)


@pytest.mark.parametrize(
    ("version", "gpu", "scheme", "dtype", "activation", "written"),
    [
        ("2.14.1", "b200", "nvfp4", HALF, None, HALF),
        ("2.13.0", "b200", "nvfp4", BF16, None, FLOAT),
        ("2.11.0", "b200", "nvfp4", HALF, "silu", FLOAT),
        ("2.11.0", "b200", "mxfp4", BF16, None, BF16),
        ("2.14.1", "b200", "mxfp4", HALF, None, None),
        ("2.14.1", "b200", "mxfp4", BF16, "silu", None),
        ("2.11.0", "l40s", "fp8_row", BF16, None, BF16),
        ("2.13.0", "l40s", "fp8_row", HALF, None, None),
        ("2.13.0", "l40s", "fp8_row", BF16, "silu", None),
        ("2.14.1", "l40s", "fp8_row", HALF, None, HALF),
        ("2.11.0", "h100", "fp8_row", BF16, "silu", FLOAT),
    ],
)
def test_scaled_mm_is_asked_only_for_what_that_torch_computes(
    version, gpu, scheme, dtype, activation, written
):
    x, w = varied(scheme, 5, 128, source=dtype), varied(scheme, 32, 128, source=dtype)
    options = {"activation": activation, "gpu": gpu, "version": version}
    assert ("native" in candidates_of(db.linear, x, w, **options)) == (written is not None)
    if written is not None:
        _, y, (call,) = run("native", db.linear, x, w, **options)
        assert call["output_dtype"] == written
        assert_near(y, ACTIVATIONS[activation](exact(x) @ exact(w).mT), tolerance_of(y))


@pytest.mark.parametrize("is_swapped", [False, True])
def test_an_older_torch_is_not_given_even_one_global_scale(is_swapped):
    x, w = varied("nvfp4", 16, 64), varied(db.Scheme("fp4", 16, "e4m3"), 32, 64)
    if is_swapped:
        x, w = w, x
    fusion, y, _ = run("native", db.linear, x, w, gpu="b200", version="2.13.0")
    assert fusion == PRODUCTS
    assert_near(y, exact(x) @ exact(w).mT)


@pytest.mark.parametrize(
    ("scheme", "rows", "given_rows"), [("fp8_group", 5, 8), ("fp8_group", 9, 12), ("fp8_row", 5, 5)]
)
def test_only_blocks_of_128_have_their_rows_padded_to_four(scheme, rows, given_rows):
    *_, (call,) = run("native", db.linear, varied(scheme, rows, 128), varied(scheme, 128, 128))
    assert len(call["mat_a"]) == given_rows


@pytest.mark.parametrize("scheme", ["fp8", "fp8_row"])
def test_scaled_mm_is_given_no_strided_or_misaligned_view(scheme):
    x, w = varied(scheme, 9, 64, source=BF16)[1:], varied(scheme, 3, 32, 64, batch_dims=1)[1]
    for bias in torch.randn(64, dtype=BF16)[::2], torch.randn(33, dtype=BF16)[1:]:
        _, y, (call,) = run("native", db.linear, x, w, bias)
        assert torch.equal(call["bias"], bias)
        assert_near(y, exact(x) @ exact(w).mT + bias, 2**-7)


@pytest.mark.parametrize(
    ("name", "gpu", "x_kind", "w_kind", "out_dtype", "fusion"),
    [
        ("native", "h100", BF16, BF16, BF16, WHOLE),
        ("native", "h100", BF16, BF16, FLOAT, PRODUCTS),
        ("native", "h100", "fp8_row", "fp8_row", BF16, WHOLE),
        ("native", "b200", "nvfp4", "nvfp4", BF16, PRODUCTS),
        ("dense", "h100", BF16, "int4_group", BF16, WHOLE),
    ],
)
def test_experts_take_their_own_rows_and_the_rest_are_zero(
    name, gpu, x_kind, w_kind, out_dtype, fusion
):
    x, w = varied(x_kind, 9, 128), varied(w_kind, 3, 128, 128)
    offsets = torch.tensor([2, 2, 7])
    found, y, _ = run(name, db.grouped_linear, x, w, offsets, out_dtype=out_dtype, gpu=gpu)
    parts = exact(x)[:2] @ exact(w)[0].mT, exact(x)[2:7] @ exact(w)[2].mT, torch.zeros(2, 128)
    assert found == fusion
    assert_near(y, torch.cat(parts), 2**-7)


@pytest.mark.parametrize(
    ("gpu", "x_kind", "w_kind", "shape", "names"),
    [
        ("h100", BF16, BF16, (1023, 8, 24), "native"),
        ("h100", BF16, BF16, (1024, 8, 24), ""),
        ("h100", BF16, BF16, (1025, 8, 24), ""),
        ("h100", BF16, BF16, (3, 12, 24), ""),
        ("h100", BF16, BF16, (3, 24, 4), ""),
        ("h100", BF16, BF16, (3, 24, 9), ""),
        ("h100", HALF, HALF, (3, 8, 24), ""),
        ("a100", BF16, BF16, (3, 8, 24), ""),
        ("h100", "fp8_row", "fp8_row", (3, 48, 16), "native dense"),
        ("h100", "fp8_row", "fp8_row", (3, 48, 8), "dense"),
        ("h100", "fp8_row", "fp8_row", (3, 48, 12), ""),
        ("b200", "fp8_row", "fp8_row", (3, 48, 16), "dense"),
        ("h100", "fp8", "fp8_row", (3, 48, 16), "dense"),
        ("h100", "fp8_row", BF16, (3, 48, 16), "dense"),
        ("h100", HALF, "fp8_row", (3, 48, 16), ""),
        ("b200", "mxfp8", "mxfp8", (3, 128, 256), "native dense"),
        ("b200", "mxfp8", "mxfp8", (3, 128, 64), "dense"),
        ("h100", "mxfp8", "mxfp8", (3, 128, 128), "dense"),
        ("b200", "mxfp8", "mxfp4", (3, 128, 128), "dense"),
        ("b200", "mxfp4", "mxfp8", (3, 128, 128), "dense"),
        ("b200", "nvfp4", "mxfp4", (3, 128, 128), "dense"),
        ("b200", "mxfp4", "nvfp4", (3, 128, 128), "dense"),
    ],
    ids=str,
)
def test_experts_have_a_kernel_only_where_torch_does_not_loop(gpu, x_kind, w_kind, shape, names):
    x, w = meta(x_kind, 4, shape[2]), meta(w_kind, *shape)
    found = candidates_of(
        db.grouped_linear, x, w, meta(torch.int32, shape[0]), out_dtype=BF16, gpu=gpu
    )
    assert list(found) == [*names.split(), "reference"]


def test_upcast_experts_are_not_rounded_to_bfloat16_before_an_activation():
    x, w, offsets = varied(BF16, 4, 16), varied("fp8_row", 1, 16, 16), torch.tensor([4])
    assert list(candidates_of(db.grouped_linear, x, w, offsets, activation="relu")) == ["reference"]


def test_experts_whose_codes_would_need_a_copy_are_not_native():
    x, w, offsets = varied("fp8_row", 4, 32), varied("fp8_row", 2, 16, 32), torch.tensor([1, 4])
    strided = w._with(data=w.data.mT.contiguous().mT)
    assert "native" not in candidates_of(db.grouped_linear, x, strided, offsets)
    assert "native" not in candidates_of(
        db.grouped_linear, x._with(data=misaligned(x.data)), w, offsets
    )


@pytest.mark.parametrize(("up", "is_native"), [("fp8_row", True), ("fp8", False)])
def test_a_gate_and_an_up_weight_are_native_only_in_one_scheme(up, is_native):
    operands = varied("fp8_row", 4, 32), varied("fp8_row", 16, 32), varied(up, 16, 32)
    assert ("native" in candidates_of(db.gated_linear, *operands)) == is_native


@pytest.mark.parametrize(
    ("kind", "options", "fusion"),
    [
        (BF16, {}, WHOLE),
        (BF16, {"out_dtype": FLOAT}, None),
        (BF16, {"activation": "relu"}, None),
        (FLOAT, {"activation": "relu"}, PRODUCTS),
        (FLOAT, {"out_dtype": BF16}, WHOLE),
    ],
)
def test_a_convolution_in_16_bits_is_torchs_only_if_that_rounds_once(kind, options, fusion):
    found = candidates_of(db.conv, varied(kind, 1, 4, 5), varied(kind, 3, 4, 2), **options)
    assert found.pop("reference").upcast == Upcast.NONE
    assert [(each.fusion, each.upcast, each.is_proven) for each in found.values()] == (
        [] if fusion is None else [(fusion, Upcast.NONE, True)]
    )


@pytest.mark.parametrize(
    ("kind", "name", "is_proven"), [(BF16, "bfloat16", True), ("fp8", "fp8", False)]
)
def test_a_native_product_names_its_type_and_is_checked_if_quantized(kind, name, is_proven):
    native = candidates_of(db.linear, varied(kind, 4, 32), varied(kind, 16, 32))["native"]
    assert native.reason.startswith(f"The GPU multiplies in {name}. ")
    assert (native.upcast, native.is_proven) == (Upcast.NONE, is_proven)


def test_the_reference_alone_takes_norms_empty_problems_and_the_cpu():
    x, w = varied("fp8", 4, 32), varied("fp8", 16, 32)
    cpu = described.target("h100")._replace(gpu=None)
    (on_cpu,) = routes.torch.candidates(problem_of(db.linear, x, w), cpu)
    (empty,) = candidates_of(db.linear, x[:0], w).values()
    (norm,) = candidates_of(db.rms_norm, torch.ones(4, 32)).values()
    assert [each.upcast for each in (on_cpu, empty, norm)] == [
        Upcast.IN_MEMORY,
        Upcast.NONE,
        Upcast.NONE,
    ]
    assert {each.fusion for each in (on_cpu, empty, norm)} == {Fusion.LAST_RESORT}
    assert "dequantized values" in on_cpu.reason and "several kernels" in norm.reason
    assert_near(run("reference", db.linear, x, w)[1], exact(x) @ exact(w).mT)


def test_an_axis_that_cublas_cannot_count_has_no_candidate():
    assert candidates_of(db.linear, meta(BF16, 2**31, 8), meta(BF16, 8, 8)) == {}
