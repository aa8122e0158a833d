"""Graph: running, printing and precompiling it, and what cuDNN builds for described GPUs."""

import base64
import os
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from cases import BF16, E4M3, meta
from helpers import NVDISASM, ROOT, python

import dtype_bridge as db
from dtype_bridge.graphs.gpus import USUAL_GPUS, find_gpu, target_for
from dtype_bridge.graphs.routes.cudnn import candidates, library, plans
from dtype_bridge.graphs.runtime import selection
from dtype_bridge.graphs.runtime.cache import CACHE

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
NARROW = {
    "fp8": dict.fromkeys(["l40s", "rtx5090"], "QMMA") | {"h100": "QGMMA", "b200": "UTCQMMA"},
    "int8": dict.fromkeys(USUAL_GPUS, "IMMA") | {"h100": "IG?MMA", "b200": "UTCIMMA"},
    "mxfp8": {"b200": "UTCQMMA", "rtx5090": "QMMA.SF"},
    "mxfp4": {"b200": "UTCOMMA", "rtx5090": "OMMA.SF"},
    "nvfp4": {"b200": "UTCOMMA", "rtx5090": "OMMA.SF"},
}


@pytest.mark.slow
@pytest.mark.verdicts
@pytest.mark.parametrize("gpu", USUAL_GPUS)
@pytest.mark.parametrize("scheme", NARROW)
def test_native_is_the_narrow_instruction_and_emulated_is_not_tf32(scheme, gpu, tmp_path):
    graph, native = layer(scheme, scheme), gpu in NARROW[scheme]
    assert graph.check(gpu).status == ("native" if native else "emulated")
    candidate, plan = first_plan(graph, gpu)
    native = native and not (IS_OLD and (scheme, gpu) == ("fp8", "h100"))
    instructions = instructions_of(plan, tmp_path)
    assert native == (not candidate.upcast)
    assert re.search(NARROW[scheme][gpu] if native else "BF16", instructions)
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
        (lambda: layer(BF16, "fp8_row"), "h100", "BF16"),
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
        (lambda: gated("mxfp8"), "b200", "UTCQMMA"),
        (lambda: gated("nvfp4"), "b200", "UTCOMMA"),
        (lambda: gated("nvfp4"), "rtx5090", "OMMA.SF"),
        pytest.param(lambda: experts("fp8_row"), "h100", "QGMMA", marks=pytest.mark.newest_torch),
        (lambda: experts("fp8_row"), "b200", "UTCQMMA"),
        pytest.param(lambda: experts("mxfp8"), "b200", "UTCQMMA", marks=pytest.mark.newest_torch),
        pytest.param(lambda: experts("nvfp4"), "b200", "UTCOMMA", marks=pytest.mark.newest_torch),
        pytest.param(
            lambda: experts("nvfp4"), "rtx5090", "OMMA.SF", marks=pytest.mark.newest_torch
        ),
        (lambda: layer("mxfp8", "mxfp8", out_scheme="mxfp8"), "b200", "UTCQMMA"),
        (lambda: layer("nvfp4", "nvfp4", out_scheme="nvfp4", out_scale=1), "b200", "UTCOMMA"),
        (lambda: heads("fp8", is_causal=True), "h100", "QGMMA"),
        (lambda: heads("fp8", 1), "h100", "QGMMA"),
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
    assert all(NARROW["fp8"][gpu] in instructions for instructions in found)


@pytest.mark.driver
@pytest.mark.newest_torch
def test_a_large_problem_gets_a_large_tile():
    plan = first_plan(layer("fp8_row", "fp8_row", 4096, 4096, 4096), "h100")[1]
    height, width = map(int, re.search(rb"_sm90_\w*?(\d+)x(\d+)x\d+", plan.blob).groups())
    assert height * width >= 128 * 64


@pytest.mark.driver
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
        (lambda: heads("mxfp8"), "h100", "emulated"),
        (lambda: heads(BF16, 1), "l40s", "native"),
    ],
)
def test_verdicts(graph, gpu, status):
    assert graph().check(gpu).status == status


@pytest.mark.driver
def test_an_unfused_call_that_torch_does_natively_compiles_nothing():
    before = db.cache_info()
    support = layer("fp8_row", "fp8_row", 77, 1024, 2048).check("h100")
    assert (support.status, support.route, support.launches) == ("native", "torch", 1)
    assert "documentation" in support.reason and db.cache_info().compiled == before.compiled
    assert "documentation" not in layer("fp8", "fp8", activation="silu").check("l40s").reason


@pytest.mark.driver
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
def test_an_output_scheme_is_fused_on_b200_and_shows_its_cost_elsewhere():
    graph = layer("fp8_row", "fp8_row", out_scheme="mxfp8")
    assert (graph.check("b200").launches, graph.check("b200").staged_bytes) == (1, 0)
    assert graph.check("h100").launches > 1 and graph.check("h100").staged_bytes >= 256 * 384 * 2


@pytest.mark.driver
def test_an_error_of_ours_is_no_verdict():
    target = target_for("h100", ("cuda", "matmul"))
    damaged = target._replace(gpu=target.gpu._replace(properties='{"deviceVer": 900}'))
    with pytest.raises(RuntimeError):
        selection.forecast(layer(BF16, BF16, 64, 48, 80)._problem, damaged, "cudnn")


@pytest.mark.verdicts
def test_a_card_may_be_an_export_or_a_name_as_typed():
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


def test_a_graph_prints_its_operands_layouts_and_nodes_for_each_card():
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
def test_an_unwritable_folder_is_a_miss(empty_cache):
    empty_cache.write_text("a file")
    assert silu_layer().check("b200").status == "native" and db.cache_info().entries == 0


@pytest.mark.driver
def test_a_strict_graph_is_not_precompiled_for_a_card_that_would_widen_it():
    x = meta("nvfp4", 64, 64)
    with pytest.raises(db.UnsupportedGraphError, match="strict=True"):
        db.graph(db.linear, x, x, strict=True).precompile("h100")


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
def test_another_card_or_setting_is_another_kernel(empty_cache):
    graph = db.graph(db.linear, meta(BF16, 64, 64), meta(BF16, 64, 64), route="cudnn")

    def compiles(gpu):
        before = db.cache_info().compiled
        CACHE.forget()
        graph.check(gpu)
        return db.cache_info().compiled > before

    assert [compiles(gpu) for gpu in ("b200", "b200", "gb200")] == [True, False, True]
    torch.backends.cuda.matmul.allow_tf32 = True
    assert compiles("b200")
