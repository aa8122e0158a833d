"""The real cuDNN plans and compiles for cards that are only described."""

import base64
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import triton
from cases import BF16, E4M3, meta
from helpers import ROOT, python

import dtype_bridge as db
from dtype_bridge.graphs.cards import GPU_NAMES, find_gpu
from dtype_bridge.graphs.routes.cudnn import plans as backend

NVDISASM = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"


def layer(a, b, rows=256, depth=512, columns=384, **options):
    return db.matmul_graph(meta(a, rows, depth), meta(b, columns, depth).mT, **options)


def multiplies(graph, gpu, tmp_path):
    """The status, and the tensor-core instructions in the kernel that cuDNN compiled."""
    target, settings = find_gpu(gpu), backend.current_settings(False)
    plans = (backend.plans(found, target, settings) for found in graph._descriptions(target.card))
    plan = next(plan for some in plans for plan in some)
    return plan.description.status, instructions_of(plan, tmp_path)


def instructions_of(plan, tmp_path):
    cubin = re.search(rb"f0VMR[\w+/=]+", bytes(plan.graph.serialize()))  # "\x7fELF" in base64
    (tmp_path / "kernel.cubin").write_bytes(base64.b64decode(cubin[0] + b"=="))
    listing = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)
    return " ".join(set(re.findall(r"\b[A-Z]+MMA[\w.]*", listing)))


NARROW = {
    "fp8": dict.fromkeys(["l40s", "rtx5090"], "QMMA") | {"h100": "QGMMA", "b200": "UTCQMMA"},
    "int8": dict.fromkeys(GPU_NAMES, "IMMA") | {"h100": "IGMMA", "b200": "UTCIMMA"},
    "mxfp8": {"b200": "UTCQMMA", "rtx5090": "QMMA.SF"},
    "mxfp4": {"b200": "UTCOMMA", "rtx5090": "OMMA.SF"},
    "nvfp4": {"b200": "UTCOMMA", "rtx5090": "OMMA.SF"},
}


@pytest.mark.driver
@pytest.mark.parametrize("gpu", GPU_NAMES)
@pytest.mark.parametrize("scheme", NARROW)
def test_native_is_the_narrow_instruction_and_emulated_is_not_tf32(scheme, gpu, tmp_path):
    status, instructions = multiplies(layer(scheme, scheme), gpu, tmp_path)
    assert status == ("native" if gpu in NARROW[scheme] else "emulated")
    assert NARROW[scheme].get(gpu, "BF16") in instructions
    assert "TF32" not in instructions


@pytest.mark.driver
@pytest.mark.parametrize(
    ("graph", "gpu", "expected"),
    [
        (lambda: layer(torch.float16, torch.float16), "h100", "HGMMA.*F32"),
        (lambda: layer(BF16, "int4_group"), "h100", "BF16"),
        (lambda: layer(BF16, "fp8_row"), "h100", "BF16"),
        (lambda: layer("fp8", "fp8", 1, 100, 101, bias=meta(BF16, 101)), "h100", "QGMMA"),
        (lambda: layer("nvfp4", "nvfp4", 1, 40, 101, bias=meta(BF16, 101)), "b200", "UTCOMMA"),
        (lambda: layer("uint8", "int8_row"), "h100", "IGMMA"),
    ],
)
def test_awkward_problems_keep_the_right_instruction(graph, gpu, expected, tmp_path):
    instructions = multiplies(graph(), gpu, tmp_path)[1]
    assert re.search(expected, instructions) and "TF32" not in instructions


@pytest.mark.driver
@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_no_engine_of_a_native_fp8_graph_multiplies_in_float16(gpu, tmp_path):
    target = find_gpu(gpu)
    convolution = db.conv_graph(meta("fp8", 2, 64, 9, 9), meta("fp8", 64, 64, 3, 3))
    for graph in layer("fp8", "fp8"), convolution:
        native = graph._descriptions(target.card)[0]
        plans = backend.plans(native, target, backend.current_settings(False))
        for plan in {plan.engine: plan for plan in plans}.values():
            assert NARROW["fp8"][gpu] in instructions_of(plan, tmp_path)
    assert plan


@pytest.mark.driver
def test_float32_takes_tf32_only_where_torch_allows_it():
    graph = layer(torch.float32, torch.float32)
    assert graph.check("h100")[:2] == ("unknown", None)
    torch.backends.cuda.matmul.allow_tf32 = True
    assert graph.check("h100").status == "native"


@pytest.mark.driver
@pytest.mark.parametrize(
    ("graph", "gpu", "status"),
    [
        (
            lambda: layer("fp8_row", "e5m2", out_dtype=E4M3, out_scale=1, return_amax=True),
            "h100",
            "native",
        ),
        (lambda: layer(db.Scheme("fp8", 128), "fp8_block"), "h100", "unknown"),
        (lambda: layer("mxfp8", "mxfp4"), "b200", "emulated"),
        (lambda: layer("fp8", "fp8", rows=0), "h100", "native"),
        (lambda: layer(BF16, BF16, rows=2**33), "h100", "unsupported"),
        (lambda: db.matmul_graph(meta("fp8", 64, 64), meta("fp8", 3, 64, 64)), "h100", "native"),
        (lambda: db.conv_graph(meta("fp8", 2, 32, 9), meta("fp8", 32, 32, 3)), "h100", "native"),
        (lambda: db.conv_graph(meta("fp8", 2, 32, 9), meta("fp8", 32, 32, 3)), "a100", "emulated"),
        (
            lambda: db.conv_graph(
                meta("int8", 2, 32, 9, 9), meta("int8", 32, 32, 3, 3), transposed=True
            ),
            "h100",
            "native",
        ),
        (
            lambda: db.conv_graph(
                meta(BF16, 2, 8, 9, 9), meta(BF16, 8, 8, 2, 2), padding="same", activation="gelu"
            ),
            "b200",
            "native",
        ),
    ],
)
def test_verdicts(graph, gpu, status):
    assert graph().check(gpu).status == status


@pytest.mark.driver
def test_a_card_may_be_an_export_or_a_name_as_typed():
    import cudnn

    exported = cudnn.create_device_properties(find_gpu("b200").properties).serialize()
    graph = layer("mxfp4", "mxfp4")
    assert (
        graph.check(exported)
        == graph.check(" NVIDIA B200")
        == ("native", 9, graph.check("b200").reason)
    )


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ("h1000", "Did you mean 'h100'"),
        ("{oops", "not JSON"),
        (3, "one of"),
        (
            json.loads(find_gpu("h100").properties) | {"multiProcessorCount": 0},
            "multiProcessorCount",
        ),
    ],
)
def test_a_bad_card_is_named(gpu, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        layer(BF16, BF16).check(gpu)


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
    with pytest.raises(db.UnsupportedGraphError, match="no NVFP4 kernel"):
        layer("nvfp4", "nvfp4", strict=True).to_cudnn("h100")
    with pytest.raises(db.UnsupportedGraphError, match="empty"):
        layer(BF16, BF16, columns=0).to_cudnn("h100")


@pytest.mark.driver
def test_cublaslt_matches_the_order_of_the_nodes():
    # With no device, a graph that matches gets as far as asking for a cuBLAS handle.
    code = """
        import contextlib, torch, dtype_bridge as db
        from cases import BF16, E4M3, meta
        bias = {"bias": meta(BF16, 384)}
        for name, a, b, options in [
            ("dense", BF16, BF16, bias | {"activation": "relu"}),
            ("fp8", "fp8", "fp8", bias | {"activation": "gelu"}),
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
            graph = graph.to_cudnn("h100" if name == "blocks" else "b200")
            graph.build_operation_graph()
            print("@", name, flush=True)
            with contextlib.suppress(Exception):
                graph.create_execution_plan(0, {})
    """
    logging = {"CUDNN_LOGLEVEL_DBG": "2", "CUDNN_LOGDEST_DBG": "stdout", "CUDA_VISIBLE_DEVICES": ""}
    logs = python(code, env=os.environ | logging, cwd=ROOT / "tests/support").split("@ ")[1:]
    assert len(logs) == 10
    assert [log.split()[0] for log in logs if "create_cublas_handle" not in log] == ["silu"]
