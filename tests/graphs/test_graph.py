"""Graph: running, printing and precompiling it, and what cuDNN builds for described GPUs."""

import base64
import os
import re
import subprocess
import weakref
from types import SimpleNamespace
from unittest import mock

import cudnn
import pytest
import torch
from cases import BF16, E4M3, meta
from fake_routes import fake_candidate, fake_kernel, only_routes
from helpers import NVDISASM, ROOT, python
from operator_calls import blank, refusal

import dtype_bridge as db
from dtype_bridge.graphs.gpus import USUAL_GPUS, find_gpu, target_for
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.routes.cudnn import candidates, library, plans
from dtype_bridge.graphs.runtime import selection
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.route import Kernel, Upcast

X, W = torch.arange(24.0).view(3, 8) - 9, torch.arange(40.0).view(5, 8) % 7


def test_a_graph_takes_its_operands_by_position_or_by_name_with_any_strides():
    graph = db.graph(db.linear, blank(3, 8), blank(5, 8), blank(5), "relu", residual=blank(3, 5))
    bias, residual, out = torch.randn(5), torch.randn(3, 5), torch.empty(3, 5)
    expected = (X @ W.mT + bias).relu() + residual
    torch.testing.assert_close(graph(X, W, bias, residual, None), expected)
    assert graph(X.mT.contiguous().mT, residual=residual, w=W, bias=bias, out=out) is out
    torch.testing.assert_close(out, expected)
    assert repr(graph).startswith("linear(float32[3, 8], float32[5, 8], float32[5], float32[3, 5]")


def test_a_graph_takes_a_new_scale_as_a_number():
    graph = db.graph(db.linear, X, W, out_dtype=E4M3, out_scale=1.0)
    assert graph(X, W, out_scale=4).scale == 4
    assert graph(X.to("meta"), W.to("meta"), out_scale=4).scale.is_meta


def test_a_graph_keeps_its_route_and_no_tensor():
    x = X.clone()
    graph, kept = db.graph(db.linear, x, W, route="cudnn"), weakref.ref(x)
    del x
    assert kept() is None
    with refusal("The route 'cudnn' has no kernel", db.UnsupportedGraphError):
        graph(X, W)


def test_the_axis_of_one_scale_does_not_count():
    graph = db.graph(db.linear, X, db.quantize(W, "fp8"))
    w = db.quantize(W, "fp8", axis=0)
    torch.testing.assert_close(graph(X, w), X @ w.dequantize().mT)


ROWS = db.quantize(W, "fp8_row")


@pytest.mark.parametrize(
    ("positional", "named", "message"),
    [
        ((X, ROWS, None, None, None, None), {}, "This graph takes 5 operands at most."),
        ((X, ROWS), {"x": X}, "takes x, w, bias, residual, out_scale, each once, not x."),
        ((), {"a": X, "b": ROWS}, "each once, not a."),
        ((X,), {}, "w must be a torch.Tensor"),
        ((X[:2], ROWS), {}, "built for float32[3, 8] as x, not float32[2, 8]."),
        ((W, ROWS), {}, "not float32[5, 8]."),
        ((X.half(), ROWS), {}, "not float16[3, 8]."),
        ((X, ROWS, W[:, 0]), {}, "built for nothing as bias, not float32[5]."),
        ((X, db.quantize(W, "fp8_row", axis=0)), {}, "not fp8_row[5, 8] along axis 0"),
        ((X, db.quantize(W, "int8_row")), {}, "not int8_row[5, 8]"),
        ((X, db.quantize(W.half(), "fp8_row")), {}, "along axis 1 from torch.float16."),
    ],
)
def test_other_operands_than_it_was_built_for_are_refused(positional, named, message):
    with refusal(message):
        db.graph(db.linear, X, ROWS)(*positional, **named)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": [1]}, "bias must be a torch.Tensor"),
        ({"out": X}, "but out is float32[3, 8]"),
        ({"route": "cudn"}, "Did you mean 'cudnn'"),
    ],
)
def test_a_bad_call_has_no_graph(options, message):
    with refusal(message):
        db.graph(db.linear, X, W, **options)


@pytest.fixture
def no_compiler_needed(monkeypatch):
    monkeypatch.setattr(library, "require_compiler", lambda: None)


@pytest.mark.usefixtures("no_compiler_needed")
@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (
            [fake_candidate("c", fake_kernel("k", engine=7))],
            ("native", 7, "Because of c.", "a", 1, 0),
        ),
        (
            [fake_candidate("c", fake_kernel("k", torch.neg), upcast=Upcast.IN_MEMORY)],
            ("emulated", None, "Because of c.", "a", 2, 3 * 5 * 4),
        ),
        ([fake_candidate("c", needs_real_gpu=True)], ("unknown", None, mock.ANY, "cudnn", 0, 0)),
        ([], ("unsupported", None, mock.ANY, None, 0, 0)),
    ],
)
def test_check_reports_the_first_kernel_and_its_cost(found, expected):
    with only_routes(a=found):
        assert tuple(db.graph(db.linear, X, W).check("h100")._asdict().values()) == expected
        assert db.graph(db.linear, X[:0], W).check("h100")[:2] == ("native", None)


@pytest.mark.usefixtures("no_compiler_needed")
def test_check_counts_a_copy_into_out_unless_the_kernel_writes_there():
    def run(operands, out):
        return [torch.mm(operands[0], operands[1].mT, out=out)]

    with only_routes(a=[fake_candidate("c", Kernel("k", lambda problem: run))]):
        for out, cost in (torch.empty(3, 5), (1, 0)), (torch.empty(5, 3).mT, (2, 3 * 5 * 4)):
            support = db.graph(db.linear, X, W, out=out).check("h100")
            assert (support.launches, support.staged_bytes) == cost


@pytest.mark.usefixtures("no_compiler_needed")
def test_check_sees_the_room_after_the_rows_of_a_meta_operand():
    def run(operands, out):
        return [buckets.resized_to_rows(operands[0], 4) @ operands[1].mT]

    with only_routes(a=[fake_candidate("c", Kernel("k", lambda problem: run))]):
        with_room = db.graph(db.linear, blank(4, 8)[:3], blank(5, 8)).check("h100")
        without = db.graph(db.linear, X, W).check("h100")
    assert (with_room.launches, without.launches) == (1, 2)


@pytest.mark.usefixtures("no_compiler_needed")
@pytest.mark.parametrize(
    ("max_rows", "count"), [(None, 1), (1, 1), (8, 3), (9, 4), (2**24, 7 + 4 * 17)]
)
def test_precompiling_counts_the_compiled_kernels_of_each_bucket(max_rows, count):
    def found(problem):
        compiled = fake_kernel("k", key=str(problem.samples[0].shape))
        return [fake_candidate("torch's", fake_kernel("k")), fake_candidate("c", compiled)]

    with only_routes(a=found):
        assert db.graph(db.linear, X, W, strict=True).precompile("h100", max_rows) == count


@pytest.mark.usefixtures("no_compiler_needed")
def test_precompiling_refuses_what_a_run_would_refuse():
    upcast = fake_candidate("c", fake_kernel("k", key="key"), upcast=Upcast.IN_MEMORY)
    with only_routes(a=[upcast], b=[]):
        assert db.graph(db.linear, X, W).precompile("h100", max_rows=8) == 1
        with refusal("Because of c. strict=True refuses that.", db.UnsupportedGraphError):
            db.graph(db.linear, X, W, strict=True).precompile("h100")
        with refusal("The route 'b' has no kernel", db.UnsupportedGraphError):
            db.graph(db.linear, X, W, route="b").precompile("h100")
        with refusal(repr(db.graph(db.linear, X[:1], W)), db.UnsupportedGraphError):
            db.graph(db.linear, X, W, route="b").precompile("h100", max_rows=8)


@pytest.mark.usefixtures("no_compiler_needed")
def test_max_rows_is_a_count_and_needs_rows_that_can_vary():
    for max_rows in 0, 2**24 + 1, 8.0, True:
        with refusal(f"max_rows is from 1 to 16777216, not {max_rows}."):
            db.graph(db.linear, X, W).precompile("h100", max_rows)
    for graph in db.graph(db.linear, X, W[:0]), db.matmul_graph(X, W.mT[None]):
        with refusal("has no rows that can vary"):
            graph.precompile("h100", 8)


def test_autotune_runs_the_call_and_then_times_its_kernels(empty_cache):
    ran = []
    kernels = [fake_kernel(n, lambda y, n=n: ran.append(n) or y) for n in "0123456789"]
    graph = db.graph(db.linear, X, W)

    def seconds(run, device, repeats):
        run()
        timed.append(repeats)
        return -int(ran[-1])

    with (
        only_routes(a=[fake_candidate("c", *kernels)]),
        mock.patch.object(selection, "seconds", seconds),
    ):
        for options, expected in ({}, [20] * 8), ({"plans": 1, "repeats": 1}, [1]):
            timed = []
            assert graph.autotune(X, w=W, **options) is graph and timed == expected
            db.linear(X, W)
            assert int(ran[-1]) == len(expected) - 1


@pytest.mark.parametrize(
    ("operands", "options", "message"),
    [
        ((X.to("meta"), W.to("meta")), {}, "the operands are on meta"),
        ((X, W.to("meta")), {}, "w is on meta"),
        ((X, W), {"plans": 0}, "at least 1, not 0 and 20."),
        ((X, W), {"repeats": 0}, "at least 1, not 8 and 0."),
    ],
)
def test_autotune_needs_real_operands_and_something_to_time(operands, options, message):
    with refusal(message):
        db.graph(db.linear, X, W).autotune(*operands, **options)


def test_a_graph_that_cudnn_cannot_have_prints_as_one_line():
    for graph in db.graph(db.rms_norm, X), db.graph(db.linear, X[:0], W):
        assert str(graph) == repr(graph)
    with refusal("The route 'cudnn' has no kernel for rms_norm", db.UnsupportedGraphError):
        db.graph(db.rms_norm, X).to_cudnn("h100")


def test_only_a_strict_graph_refuses_to_be_lowered_with_an_upcast():
    x = meta("nvfp4", 64, 64)
    assert isinstance(db.graph(db.linear, x, x).to_cudnn("h100"), cudnn.pygraph)
    assert isinstance(db.graph(db.linear, x, x, strict=True).to_cudnn("b200"), cudnn.pygraph)


VERSION = library.frontend().backend_version()
# 9.19 has no MXFP8 attention, no shape overrides, no transposed int8 convolution, and no kernel of
# Hopper's own for FP8 products.
IS_OLD = VERSION < 92100
FP8_BY_128 = db.Scheme("fp8", 128, "e8m0")


def layer(a, b, rows=256, depth=512, columns=384, **options):
    return db.graph(db.linear, meta(a, rows, depth), meta(b, columns, depth), **options)


def gated(scheme):
    return db.graph(db.gated_linear, meta(scheme, 256, 512), *[meta(scheme, 384, 512)] * 2)


def experts(scheme, **options):
    w, offsets = meta(scheme, 4, 256, 512, batch_dims=1), meta(torch.int32, 4)
    return db.graph(db.grouped_linear, meta(scheme, 200, 512), w, offsets, **options)


def heads(kind, queries=256, **options):
    k, v = meta(kind, 2, 2, 256, 128), meta(kind, 2, 2, 256, 128, axis=-2)
    return db.graph(db.attention, meta(kind, 2, 8, queries, 128), k, v, **options)


def first_plan(graph, gpu):
    """cuDNN's first candidate that has a kernel, and that kernel's plan."""
    problem = graph._problem
    choice = selection.forecast(problem, target_for(gpu, problem.operator.tf32_switch), "cudnn")[0]
    return choice.candidate, choice.kernel.prepare.args[-1]


def instructions_of(plan, tmp_path):
    """The tensor-core instructions in the kernel that cuDNN compiled."""
    listing = ""
    for cubin in re.findall(rb"f0VMR[\w+/=]+", plan.blob):  # "\x7fELF" in base64
        elf = base64.b64decode(cubin + b"==")
        if elf[18] != 190:  # EM_CUDA. Some engines also hold code for the host.
            continue
        (tmp_path / "kernel.cubin").write_bytes(elf)
        listing += subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)
    return " ".join(set(re.findall(r"\b[A-Z]+MMA[\w.]*", listing)))


# On a described h100, only some versions of cuDNN have Hopper's own kernel for int8.
INSTRUCTIONS = {
    "fp8": dict.fromkeys(["l40s", "rtx5090"], "QMMA") | {"h100": "QGMMA", "b200": "UTCQMMA"},
    "int8": dict.fromkeys(USUAL_GPUS, "IMMA") | {"h100": "IG?MMA", "b200": "UTCIMMA"},
    "mxfp8": {"b200": "UTCQMMA", "rtx5090": "QMMA.SF"},
    "mxfp4": {"b200": "UTCOMMA", "rtx5090": "OMMA.SF"},
    "nvfp4": {"b200": "UTCOMMA", "rtx5090": "OMMA.SF"},
}


@pytest.mark.slow
@pytest.mark.verdicts
@pytest.mark.parametrize(
    ("scheme", "gpu"),
    [
        *[(scheme, gpu) for scheme, natives in INSTRUCTIONS.items() for gpu in natives],
        *[("fp8", "a100"), ("mxfp8", "h100"), ("mxfp4", "l40s")],
    ],
)
def test_native_is_the_low_precision_instruction_and_emulated_is_not_tf32(scheme, gpu, tmp_path):
    graph, native = layer(scheme, scheme), gpu in INSTRUCTIONS[scheme]
    assert graph.check(gpu).status == ("native" if native else "emulated")
    candidate, plan = first_plan(graph, gpu)
    native = native and not (IS_OLD and (scheme, gpu) == ("fp8", "h100"))
    instructions = instructions_of(plan, tmp_path)
    assert native == (not candidate.upcast)
    assert re.search(INSTRUCTIONS[scheme][gpu] if native else "BF16", instructions)
    assert "TF32" not in instructions


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.parametrize(
    ("graph", "gpu", "expected"),
    [
        pytest.param(
            lambda: layer(torch.float16, torch.float16),
            "h100",
            "HGMMA.*F32",
            marks=pytest.mark.newest_torch,
        ),
        (lambda: layer(BF16, "int4_group"), "h100", "BF16"),
        pytest.param(
            lambda: layer("fp8", "fp8", 1, 100, 101, bias=meta(BF16, 101)),
            "h100",
            "QGMMA",
            marks=pytest.mark.newest_torch,
        ),
        (lambda: layer("nvfp4", "nvfp4", 1, 40, 101, bias=meta(BF16, 101)), "b200", "UTCOMMA"),
        (lambda: layer("uint8", "int8_row"), "h100", "IG?MMA"),
        (lambda: layer(FP8_BY_128, db.Scheme("fp8", (128, 128), "e8m0")), "b200", "UTCQMMA"),
        (lambda: layer("nvfp4", db.Scheme("fp4", (16, 16), "e4m3", True)), "b200", "UTCOMMA"),
        pytest.param(lambda: gated("fp8_row"), "h100", "QGMMA", marks=pytest.mark.newest_torch),
        (lambda: gated("fp8_row"), "b200", "UTCQMMA"),
        (lambda: gated("nvfp4"), "b200", "UTCOMMA"),
        pytest.param(lambda: experts("fp8_row"), "h100", "QGMMA", marks=pytest.mark.newest_torch),
        pytest.param(lambda: experts("mxfp8"), "b200", "UTCQMMA", marks=pytest.mark.newest_torch),
        pytest.param(lambda: experts("nvfp4"), "b200", "UTCOMMA", marks=pytest.mark.newest_torch),
        pytest.param(
            lambda: experts("nvfp4"), "rtx5090", "OMMA.SF", marks=pytest.mark.newest_torch
        ),
        (lambda: layer("mxfp8", "mxfp8", out_scheme="mxfp8"), "b200", "UTCQMMA"),
        (lambda: layer("nvfp4", "nvfp4", out_scheme="nvfp4", out_scale=1), "b200", "UTCOMMA"),
        (lambda: heads("fp8", is_causal=True), "h100", "QGMMA"),
        (lambda: heads("fp8", 1), "b200", "UTCQMMA"),
        pytest.param(lambda: heads("mxfp8", 1), "b200", "UTCQMMA", marks=pytest.mark.newest_torch),
        (lambda: heads(BF16, is_causal=True), "a100", "HMMA.*BF16"),
    ],
)
def test_one_cudnn_kernel_does_it_with_the_right_instruction(graph, gpu, expected, tmp_path):
    candidate, plan = first_plan(graph(), gpu)
    instructions = instructions_of(plan, tmp_path)
    assert re.search(expected, instructions) and "TF32" not in instructions
    assert candidate.fusion == 0


@pytest.mark.slow
@pytest.mark.verdicts
@pytest.mark.parametrize("gpu", ["h100", "b200"])
@pytest.mark.parametrize("operator", ["linear", "conv"])
def test_no_engine_of_a_native_fp8_graph_multiplies_in_float16(operator, gpu, tmp_path):
    convolution = db.conv_graph(meta("fp8", 2, 64, 9, 9), meta("fp8", 64, 64, 3, 3))
    graph = layer("fp8", "fp8") if operator == "linear" else convolution
    target = target_for(gpu, graph._problem.operator.tf32_switch)
    request = candidates.request_for(graph._best_description(target.gpu), target)
    compiler = plans._Compiler(request, target)
    engines = {name.partition("_")[0]: name for name in reversed(compiler.indexes)}
    blobs = [compiler.blob(name) for name in engines.values() if not compiler.is_barred(name)]
    found = [instructions_of(SimpleNamespace(blob=blob), tmp_path) for blob in blobs if blob]
    assert bool(found) != (IS_OLD and (operator, gpu) == ("linear", "h100"))
    assert all(INSTRUCTIONS["fp8"][gpu] in instructions for instructions in found)


@pytest.mark.driver
@pytest.mark.newest_torch
@pytest.mark.slow
def test_a_large_problem_gets_a_large_tile():
    plan = first_plan(layer("fp8_row", "fp8_row", 4096, 4096, 4096), "h100")[1]
    height, width = map(int, re.search(rb"_sm90_\w*?(\d+)x(\d+)x\d+", plan.blob).groups())
    assert height * width >= 128 * 64


@pytest.mark.driver
@pytest.mark.slow
def test_float32_takes_tf32_only_where_torch_allows_it():
    graph = layer(torch.float32, torch.float32, route="cudnn")
    assert graph.check("h100")[:2] == ("unknown", None)
    torch.backends.cuda.matmul.allow_tf32 = True
    assert graph.check("h100").status == "native"


def conv(kind, *shapes, **options):
    return db.conv_graph(*[meta(kind, *shape) for shape in shapes], **options)


@pytest.mark.slow
@pytest.mark.verdicts
@pytest.mark.parametrize(
    ("graph", "gpu", "status"),
    [
        (
            lambda: layer("fp8_row", "e5m2", out_dtype=E4M3, out_scale=1, return_amax=True),
            "b200",
            "native",
        ),
        (lambda: layer("fp8_group", "fp8_block", rows=3), "h100", "native"),
        (lambda: layer("fp8_group", "fp8_block", route="cudnn"), "h100", "unknown"),
        (lambda: layer(torch.float32, "nvfp4"), "b200", "emulated"),
        (lambda: layer("mxfp8", "mxfp4"), "b200", "native"),
        (lambda: layer("fp8", "fp8", rows=0), "h100", "native"),
        (lambda: layer(BF16, BF16, rows=2**33), "h100", "unsupported"),
        (lambda: db.matmul_graph(meta("fp8", 64, 64), meta("fp8", 3, 64, 64)), "b200", "native"),
        (lambda: conv("fp8", (2, 32, 9), (32, 32, 3)), "h100", "native"),
        (lambda: conv("fp8", (2, 32, 9), (32, 32, 3)), "a100", "emulated"),
        (
            lambda: conv("int8", (2, 32, 9, 9), (32, 32, 3, 3), transposed=True),
            "h100",
            "emulated" if IS_OLD else "native",
        ),
        (
            lambda: conv(BF16, (2, 8, 9, 9), (8, 8, 2, 2), padding="same", activation="gelu"),
            "b200",
            "native",
        ),
        (lambda: experts("fp8_row"), "h100", "native"),
        (lambda: experts("nvfp4"), "b200", "native"),
        (lambda: experts("nvfp4"), "h100", "emulated"),
        (lambda: heads("fp8", 1), "h100", "native"),
        (lambda: heads("fp8"), "a100", "emulated"),
        (lambda: heads("mxfp8", 1), "b200", "emulated" if IS_OLD else "native"),
        (lambda: heads(BF16, 1), "l40s", "native"),
    ],
)
def test_check_says_whether_a_call_is_native(graph, gpu, status):
    assert graph().check(gpu).status == status


@pytest.mark.driver
@pytest.mark.slow
def test_an_unfused_call_that_torch_does_natively_compiles_nothing():
    before = db.cache_info()
    support = layer("fp8_row", "fp8_row", 77, 1024, 2048).check("h100")
    assert (support.status, support.route, support.launches) == ("native", "torch", 1)
    assert "documentation" in support.reason and db.cache_info().compiled == before.compiled
    assert "documentation" not in layer("fp8", "fp8", activation="silu").check("l40s").reason


@pytest.mark.driver
@pytest.mark.slow
def test_support_shows_what_emulation_costs():
    fused, staged = (
        layer(BF16, "nvfp4", 1, 4096, 14336, route=r).check("h100") for r in (None, "torch")
    )
    assert (fused.route, fused.launches) == ("triton", 1)
    assert fused.staged_bytes < 14336 * 16 * 4  # At most 16 partial sums of each output.
    assert (staged.launches, staged.staged_bytes) == (2, 14336 * 4096 * 2)
    status, engine, reason = staged
    assert (status, engine) == ("emulated", None) and "upcast" in reason


@pytest.mark.driver
@pytest.mark.slow
def test_an_output_scheme_is_fused_on_b200_and_shows_its_cost_elsewhere():
    graph = layer("fp8_row", "fp8_row", out_scheme="mxfp8")
    assert (graph.check("b200").launches, graph.check("b200").staged_bytes) == (1, 0)
    assert graph.check("h100").launches > 1 and graph.check("h100").staged_bytes >= 256 * 384 * 2


@pytest.mark.driver
def test_an_error_of_ours_is_not_reported_as_a_lack_of_support():
    target = target_for("h100", ("cuda", "matmul"))
    damaged = target._replace(gpu=target.gpu._replace(properties='{"deviceVer": 900}'))
    with pytest.raises(RuntimeError):
        selection.forecast(layer(BF16, BF16, 64, 48, 80)._problem, damaged, "cudnn")


@pytest.mark.verdicts
@pytest.mark.slow
def test_a_gpu_may_be_an_export_or_a_name_as_typed():
    exported = library.frontend().create_device_properties(find_gpu("b200").properties).serialize()
    graph = layer("mxfp4", "mxfp4", activation="relu")
    verdicts = [graph.check(name) for name in (exported, " NVIDIA B200", "sm_100", "b200")]
    assert len(set(verdicts)) == 1 and verdicts[0].status == "native"


@pytest.mark.slow
def test_with_no_libcuda_check_says_what_to_install(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    code = """
        import torch, dtype_bridge as db
        graph = db.matmul_graph(*[db.quantize(torch.ones(32, 32), "fp8")] * 2)
        try:
            graph.check("h100")
        except db.MissingLibraryError as error:
            print(type(graph.to_cudnn("h100")).__name__, "conda-forge cuda-compat" in str(error))
    """
    assert python(code, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}) == "pygraph True"


def test_a_weight_scaled_along_its_width_is_told_the_right_axes():
    graph = db.conv_graph(meta("fp8", 2, 8, 9, 9), meta("fp8", 8, 8, 3, 3), strict=True)
    assert graph.to_cudnn("h100")
    weight = db.quantize(torch.ones(8, 8, 3, 3, device="meta"), "fp8_row")
    with pytest.raises(db.UnsupportedGraphError, match=r"axis=\(1, 2, 3\)"):
        db.conv_graph(meta("fp8", 2, 8, 9, 9), weight, strict=True).to_cudnn("h100")


def test_strict_and_empty_graphs_never_reach_cudnn():
    with pytest.raises(db.UnsupportedGraphError, match="no kernel for this product of nvfp4"):
        layer("nvfp4", "nvfp4", strict=True).to_cudnn("h100")
    with pytest.raises(db.UnsupportedGraphError, match="empty"):
        layer(BF16, BF16, columns=0).to_cudnn("h100")


@pytest.mark.slow
@pytest.mark.driver
def test_cublaslt_matches_the_order_of_the_nodes():
    # With no device, a graph that matches gets as far as asking for a cuBLAS handle.
    code = """
        import contextlib, torch, dtype_bridge as db
        from cases import BF16, E4M3, meta
        bias = {"bias": meta(BF16, 384)}
        for name, a, b, options in [
            ("dense", BF16, BF16, bias | {"activation": "relu"}),
            ("fp8", "fp8", "fp8", bias | {"activation": "relu"}),
            ("gelu", "fp8", "fp8", bias | {"activation": "gelu"}),
            ("unscaled", E4M3, "e5m2", {"out_dtype": BF16}),
            ("fp8_out", "fp8", "fp8", {"out_dtype": E4M3, "out_scale": 2}),
            ("int8", torch.int8, torch.int8, {}),
            ("blocks", db.Scheme("fp8", 128), "fp8_block", {}),
            ("mxfp8", "mxfp8", "mxfp8", {}),
            ("nvfp4", "nvfp4", "nvfp4", {}),
            ("batched", BF16, BF16, {}),
            ("silu", BF16, BF16, {"activation": "silu"}),
        ]:
            weight = meta(b, *[3] * (name == "batched"), 384, 512)
            graph = db.matmul_graph(meta(a, 256, 512), weight.mT, **options)
            graph = graph.to_cudnn("b200" if name.endswith(("mxfp8", "fp4")) else "h100")
            graph.build_operation_graph()
            print("@", name, flush=True)
            with contextlib.suppress(Exception):
                graph.create_execution_plan(0, {})
    """
    logging = {"CUDNN_LOGLEVEL_DBG": "2", "CUDNN_LOGDEST_DBG": "stdout", "CUDA_VISIBLE_DEVICES": ""}
    logs = python(code, env=os.environ | logging, cwd=ROOT / "tests/support").split("@ ")[1:]
    assert len(logs) == 11
    assert [log.split()[0] for log in logs if "create_cublas_handle" not in log] == ["gelu", "silu"]


def test_a_graph_prints_its_operands_layouts_and_nodes_for_each_gpu():
    text = str(db.matmul_graph(meta("fp8", 4, 32), meta("fp8", 16, 32).mT, activation=" ReLU"))
    assert text.startswith("matmul(fp8[4, 32], fp8[32, 16], relu) -> bfloat16[4, 16]")
    assert "b: float8_e4m3fn[1, 32, 16], strides [512, 1, 32]" in text
    assert "%3 = relu(%2)" in text
    assert torch.cuda.is_available() or "on a100:" in text


def silu_layer(rows=100, **options):
    return db.graph(
        db.linear, meta("fp8_row", rows, 64), meta("fp8_row", 64, 64), None, "silu", **options
    )


@pytest.mark.driver
@pytest.mark.slow
def test_an_unwritable_folder_is_a_miss(empty_cache):
    empty_cache.write_text("a file")
    assert silu_layer().check("b200").status == "native" and db.cache_info().entries == 0


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.parametrize(
    ("gpu", "most", "kernels"),
    [
        pytest.param("b200", 4096, 2, marks=pytest.mark.newest_torch),
        pytest.param("h100", 8, 3, marks=pytest.mark.newest_torch),
    ],
)
def test_check_and_a_second_process_use_the_precompiled_kernels(gpu, most, kernels, empty_cache):
    assert silu_layer().precompile(gpu, max_rows=most) == kernels
    code = f"""
        import dtype_bridge as db
        from cases import meta
        for rows in (1, 3, 7, {most}):
            x, w = meta("fp8_row", rows, 64), meta("fp8_row", 64, 64)
            assert db.graph(db.linear, x, w, None, "silu").check("{gpu}").engine is not None
        print(db.cache_info().compiled, db.cache_info().loaded)
    """
    assert python(code, cwd=ROOT / "tests/support") == f"0 {kernels}"


@pytest.mark.slow
@pytest.mark.driver
def test_another_gpu_or_setting_is_another_kernel(empty_cache):
    graph = db.graph(db.linear, meta(BF16, 64, 64), meta(BF16, 64, 64), route="cudnn")

    def compiles(gpu):
        before = db.cache_info().compiled
        CACHE.forget()
        graph.check(gpu)
        return db.cache_info().compiled > before

    assert [compiles(gpu) for gpu in ("b200", "b200", "gb200")] == [True, False, True]
    torch.backends.cuda.matmul.allow_tf32 = True
    assert compiles("b200")
