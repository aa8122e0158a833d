"""What torch, cuDNN and Triton get wrong unless they are called in the right way."""

import gc
import re
import warnings
from unittest import mock

import cudnn
import dry_run
import pytest
import torch
import triton
from cases import BF16, exact, meta
from helpers import sqnr
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.ops.grouped import GroupedLinear

pytestmark = [
    pytest.mark.driver,
    pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning"),
]


def random(scheme, *shape, dtype=BF16, **options):
    return db.quantize(torch.randn(shape, dtype=dtype), scheme, **options)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "int8", "uint8", "nvfp4"])
@pytest.mark.parametrize("operator", [db.linear, db.gated_linear])
def test_memory_after_the_input_does_not_reach_the_outputs_scale(operator, scheme):
    memory, w = torch.randn(224, 64, dtype=BF16), torch.randn(32, 64, dtype=BF16)
    memory[200:] = 1e15
    operands = (memory[:200], w) if operator is db.linear else (memory[:200], w, w)
    expected = operator(*operands, out_scheme=scheme)
    with dry_run.on("h100"):
        y = operator(*operands, out_scheme=scheme, route="cudnn")
    assert sqnr(expected.dequantize(), y.dequantize()) > 30


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.11.0", "2.13.0", "2.14.1"])
@pytest.mark.parametrize(
    ("gpu", "scheme"),
    [("b200", "nvfp4"), ("b200", "mxfp4"), ("l40s", "fp8_row"), ("h100", "fp8_row")],
)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_scaled_mm_is_asked_only_for_what_that_torch_computes(
    version, gpu, scheme, dtype, activation, empty_cache
):
    x, w = random(scheme, 5, 128, dtype=dtype), random(scheme, 32, 128, dtype=dtype)
    expected = exact(x) @ exact(w).mT
    with dry_run.on(gpu, version) as launches:
        y = db.linear(x, w, activation=activation, route="torch")
    assert sqnr(functional.silu(expected) if activation else expected, y) > 45
    assert launches.scaled_mm or (dtype, activation) != (BF16, None)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "fp8_row"])
def test_scaled_mm_is_given_no_strided_or_misaligned_view(scheme):
    x, w = random(scheme, 9, 64)[1:], random(scheme, 3, 32, 64, batch_dims=1)[1]
    for bias in torch.randn(64, dtype=BF16)[::2], torch.randn(33, dtype=BF16)[1:]:
        with dry_run.on("h100") as launches:
            y = db.linear(x, w, bias)
        assert launches.scaled_mm and sqnr(exact(x) @ exact(w).mT + bias, y) > 45


def test_experts_are_given_no_misaligned_scales():
    x, w = random("fp8_row", 9, 64)[1:], random("fp8_row", 2, 32, 64, batch_dims=1)
    with dry_run.on("h100"):
        y = db.grouped_linear(x, w, torch.tensor([0, 8]), route="torch", strict=True)
    assert sqnr(exact(x) @ exact(w)[1].mT, y) > 45


def nvfp4_layer():
    layer = torch.nn.Linear(256, 128, bias=False, dtype=BF16)
    return db.models.convert(layer, "nvfp4", activations="nvfp4")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_hands_its_own_scales_to_the_kernel(mode):
    layer = nvfp4_layer()
    with dry_run.on("b200", "2.14.1") as launches, mode():
        layer(torch.randn(5, 256, dtype=BF16))
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    assert launches.scaled_mm[-1]["scale_b"][0].data_ptr() in addresses


def test_a_write_through_data_reaches_the_kernel():
    layer, other, x = nvfp4_layer(), nvfp4_layer(), torch.randn(5, 256, dtype=BF16)
    w, new = random("nvfp4", 128, 256), random("nvfp4", 128, 256)
    expected = other(x), db.linear(db.quantize(x, "nvfp4"), new)
    with dry_run.on("b200"), torch.no_grad():
        layer(x), db.linear(db.quantize(x, "nvfp4"), w)
        for ours, theirs in zip(
            layer.state_dict().values(), other.state_dict().values(), strict=True
        ):
            ours.data.copy_(theirs)
        for name in "data", "scale", "global_scale":
            getattr(w, name).data.copy_(getattr(new, name))
        results = layer(x), db.linear(db.quantize(x, "nvfp4"), w)
    assert min(map(sqnr, expected, results)) > 45


def allocation_of(tensor):
    """Not the data pointer: torch.compile's caches keep tensors alive that have none."""
    return StorageWeakRef(tensor.untyped_storage())


def live_allocations():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.is_cpu and t.numel()]
    return set(map(allocation_of, tensors))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["torch", "cudnn"])
@pytest.mark.parametrize("kind", ["nvfp4", "e4m3"])
def test_only_the_result_outlives_a_first_call(kind, route):
    """torch.compile(mode="reduce-overhead") raises if anything else does."""
    make = db.cast if kind == "e4m3" else db.quantize
    x, w = (make(torch.randn(128, 256, dtype=BF16), kind) for _ in "xw")
    with dry_run.on("b200") as launches:
        before = live_allocations()
        y = db.linear(x, w, out_dtype=BF16, route=route)
        launches.cudnn.clear(), launches.scaled_mm.clear()
        assert live_allocations() - before == {allocation_of(y)}


def attention_graph(scheme, queries, keys, value_size=128):
    q, k = meta(scheme, 1, 32, queries, 128), meta(scheme, 1, 8, keys, 128)
    v = meta(scheme, 1, 8, keys, value_size, axis=-2)
    return db.graph(db.attention, q, k, v, route="cudnn")


@pytest.fixture
def built_plans(monkeypatch, empty_cache):
    """The names of the plans that cuDNN is asked to compile."""
    names, build = [], cudnn.pygraph.build_plan_at_index

    def record(graph, index):
        names.append(graph.get_plan_name_at_index(index))
        return build(graph, index)

    monkeypatch.setattr(cudnn.pygraph, "build_plan_at_index", record)
    return names


def test_a_described_gpu_is_not_given_the_engines_of_the_host(built_plans):
    with dry_run.seen_by_cudnn_frontend("b200"):
        assert attention_graph("fp8", 256, 8192).check("h100").status == "native"
    assert built_plans and not any("sm100" in name for name in built_plans)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "mxfp8"])
def test_long_attention_avoids_the_split_plan_that_cudnn_gets_wrong(scheme, built_plans):
    attention_graph(scheme, 1, 8192).check("b200")
    is_affected = 92400 <= cudnn.backend_version() < 92600
    assert not (is_affected and any("_k38=1" in name for name in built_plans))


def test_wide_value_heads_avoid_the_engines_that_cudnn_gets_wrong(built_plans):
    attention_graph(BF16, 256, 256, value_size=256).check("b200")
    is_affected = 92301 <= cudnn.backend_version() < 92900
    assert not (is_affected and any(re.match("eng1[08]_", name) for name in built_plans))


def test_fp8_experts_avoid_the_cudnn_that_computes_only_the_first(monkeypatch, empty_cache):
    x, w = meta("fp8_row", 64, 128), meta("fp8_row", 4, 128, 128, batch_dims=1)
    graph = db.graph(db.grouped_linear, x, w, meta(torch.int32, 4))
    monkeypatch.setattr(cudnn, "backend_version", lambda: 91900)
    assert graph.check("rtx5090").route == "triton"


@pytest.mark.slow
def test_a_kernel_whose_name_cannot_be_read_is_not_called_native(monkeypatch, empty_cache):
    serialize = cudnn.pygraph.serialize

    def renamed(graph):
        return bytes(serialize(graph)).replace(b"cudnn_generated", b"cudnn_elsewhere")

    monkeypatch.setattr(cudnn.pygraph, "serialize", renamed)
    x = meta("fp8", 64, 128)
    assert db.graph(db.linear, x, x, route="cudnn").check("b200").status == "emulated"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "route", "input_scheme"),
    [("h100", "triton", None), ("h100", "torch", "fp8_row"), ("b200", "cudnn", "fp8_row")],
)
def test_offsets_that_fall_count_as_their_running_maximum(gpu, route, input_scheme):
    x = random(input_scheme, 64, 64) if input_scheme else torch.randn(64, 64, dtype=BF16)
    w, bias = random("fp8_row", 6, 32, 64, batch_dims=1), torch.randn(6, 32, dtype=BF16)
    offsets = torch.tensor([60, 0, 60, -5, 62, 3])
    expected = db.grouped_linear(x, w, torch.tensor([60, 60, 60, 60, 62, 62]), bias)
    # A GPU's offsets are not checked, since that would wait for it.
    with dry_run.on(gpu), mock.patch.object(GroupedLinear, "check_values"):
        y = db.grouped_linear(x, w, offsets, bias, route=route)
    assert sqnr(expected, y) > 40


def test_the_kernels_work_under_the_compile_hook_that_vllm_installs(monkeypatch):
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.append(fn.name)
    )
    x, w = torch.randn(1, 192, dtype=BF16), torch.randn(48, 192, dtype=BF16)
    with dry_run.on("a10"):
        q = db.quantize(w, db.Scheme("int4", 64))
        y = db.linear(x, q)
    assert {"quantize", "multiply"} <= set(compiled) and sqnr(exact(x) @ exact(q).mT, y) > 40


@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_group", "nvfp4"])
def test_few_kernels_quantize_every_number_of_rows(scheme):
    x = torch.randn(130, 256, dtype=BF16)
    with dry_run.on("a100") as launches:
        for rows in 1, 2, 3, 7, 16, 17, 64, 127, 128, 130:
            db.quantize(x[:rows], scheme)
    assert len({kernel.hash for kernel in launches.triton if kernel.name == "quantize"}) == 1


@pytest.mark.slow
def test_decoding_warns_and_probes_once_however_the_cache_grows(empty_cache):
    q, k = torch.randn(1, 4, 1, 64, dtype=BF16), random("fp8", 1, 2, 320, 64)
    with dry_run.on("h100"), warnings.catch_warnings(record=True, action="always") as caught:
        for length in range(290, 320):
            db.attention(q, k[:, :, :length], k[:, :, :length], "bottom_right")
    assert len(caught) == 1 and db.cache_info().entries == 1
