"""What only a GPU can show. Expected values come from torch, in float64."""

import gc
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import every_problem
from helpers import sqnr
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge.cli import problems, selftest
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.runtime import selection
from dtype_bridge.graphs.runtime.seeded import seeded_operands

pytestmark = pytest.mark.gpu
# The least compute capability on which the docs call a product native.
NATIVE_FROM = {
    "bf16": (8, 0), "int8_row": (8, 0), "fp8": (8, 9), "fp8_row": (8, 9),
    "mxfp8": (10, 0), "mxfp4": (10, 0), "nvfp4": (10, 0),
}  # fmt: skip


def small_integers(*shape):
    return torch.randint(-2, 3, shape, device="cuda").bfloat16()


def operands(scheme, *tensors):
    if torch.cuda.get_device_capability() < NATIVE_FROM[scheme]:
        pytest.skip(f"this GPU has no {scheme} instructions")
    return [x if scheme == "bf16" else db.quantize(x, scheme) for x in tensors]


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def exact(x):
    return x.dequantize(torch.float64) if isinstance(x, db.QuantizedTensor) else x.double()


def test_threads_run_on_their_own_streams():
    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = small_integers(512, 64)
            return torch.equal(db.linear(x, x, route="cudnn"), x @ x.mT)

    assert all(ThreadPoolExecutor(4).map(work, range(16)))


@pytest.mark.parametrize("route", [None, "cudnn"])
@pytest.mark.parametrize("scheme", NATIVE_FROM)
def test_what_we_call_native_runs_under_strict_for_any_rows(scheme, route):
    for rows in (1, 17, 200, 1000):
        x, w = operands(scheme, random(rows, 512), random(256, 512))
        if route and db.graph(db.linear, x, w, route=route).check().status != "native":
            pytest.skip("this cuDNN has no native engine for it")
        assert sqnr(exact(x) @ exact(w).T, db.linear(x, w, strict=True, route=route)) > 45


@pytest.mark.parametrize(
    "make",
    [
        *[lambda s=s: problems.linear([200, 256, 512], s, None, True, True) for s in NATIVE_FROM],
        *[lambda s=s: problems.linear([1, 256, 512], "bf16", s, False, False) for s in NATIVE_FROM],
        lambda: problems.linear([200, 256, 512], "fp8_group", "fp8_block", False, False),
        lambda: problems.linear([200, 256, 512], "nvfp4", None, False, False, out_scheme="nvfp4"),
        lambda: problems.gated_linear([200, 256, 512], "fp8_row", None),
        lambda: problems.grouped_linear([4, 200, 256, 512], "fp8_row", None, False),
        lambda: problems.attention([1, 4, 200, 128], "fp8", 2, None, True),
    ],
)
def test_every_offered_kernel_gives_the_right_numbers(make):
    problem, device = make()._problem, torch.device("cuda", 0)
    target = gpus.target_for_device(device, problem.operator.tf32_switch)
    search = selection.Search(problem, target, selection.Policy(), seeded_operands(problem, device))
    for choice in search.built(selection.ranked_candidates(problem, target, None), 6):
        search.passes_check(choice)
    assert search.dropped == {}


@pytest.mark.parametrize("route", [None, "cudnn"])
@pytest.mark.parametrize(("activation", "form"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_each_gelu_is_its_own_form(activation, form, route):
    # The two forms differ by up to 5e-4.
    x = torch.linspace(-3, 3, 64 * 64, device="cuda").view(64, 64).bfloat16()
    bias = torch.zeros(64, device="cuda")
    y = db.matmul(x, torch.eye(64).to(x), bias, activation, torch.float32, route=route)
    assert_close(y, functional.gelu(x.float(), approximate=form), rtol=0, atol=1e-4)


def test_float32_is_not_tf32():
    x = torch.linspace(-3, 3, 64 * 64, device="cuda").view(64, 64)
    assert_close(db.matmul(x, torch.eye(64, device="cuda")), x, rtol=0, atol=0)


@pytest.mark.parametrize("route", [None, "cudnn"])
@pytest.mark.parametrize("scheme", NATIVE_FROM)
def test_a_sum_of_16384_positive_terms_keeps_its_low_bits(scheme, route):
    # Hopper's FP8 accumulator keeps about 14 bits. Never promoted, it loses several percent here.
    x, w = operands(scheme, random(128, 16384).abs(), random(128, 16384).abs())
    y = db.linear(x, w, out_dtype=torch.float32, route=route)
    assert_close(y.double(), exact(x) @ exact(w).T, rtol=2e-3, atol=0)


@pytest.mark.parametrize("route", [None, "cudnn"])
def test_an_fp8_output_saturates_and_amax_is_taken_before_it(route):
    x, w = (db.cast(small_integers(128, 128), "fp8") for _ in "xw")
    wide = exact(x) @ exact(w).T
    y, amax = db.linear(x, w, out_dtype="fp8", out_scale=1 / 16, return_amax=True, route=route)
    assert amax.item() == wide.abs().max().item() > 448 / 16
    assert torch.equal(y.data.float(), (wide * 16).clamp(-448, 448).to(y.data.dtype).float())


@pytest.mark.parametrize("route", [None, "cudnn"])
@pytest.mark.parametrize("scheme", ["int8_row", "e4m3"])
def test_a_captured_call_follows_its_inputs_after_its_kernel_is_evicted(scheme, route, empty_cache):
    narrow = db.cast if scheme == "e4m3" else db.quantize  # Plain FP8 takes a constant scale.
    x, w = small_integers(128, 128), narrow(small_integers(128, 128), scheme)

    def step():
        return db.linear(narrow(x, scheme), w, out_dtype=torch.float32, route=route)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step()
    db.clear_cache(), gc.collect()
    litter = [torch.full((1,), torch.nan, device="cuda") for _ in range(4096)]
    x.copy_(small_integers(128, 128)), w.copy_(narrow(small_integers(128, 128), scheme))
    graph.replay()
    assert sqnr(exact(narrow(x, scheme)) @ exact(w).T, y) > 45 and litter[-1].isnan()


@pytest.mark.parametrize("scheme", ["int8_row", "fp8", "mxfp8", "nvfp4"])
def test_reduce_overhead_replays_a_converted_layer(scheme):
    layer = torch.nn.Linear(256, 256, device="cuda", dtype=torch.bfloat16)
    db.models.convert(layer, scheme, activations=scheme)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for x in random(5, 32, 256):
            assert sqnr(compiled(x).clone(), layer(x)) > 45  # The first call is the compiled one.


@pytest.mark.parametrize("scheme", ["bf16", "fp8_row", "nvfp4"])
def test_new_routing_neither_compiles_nor_waits(scheme):
    x, w = operands(scheme, random(256, 256), random(4, 128, 256))
    routings = [[64, 128, 192, 256], [0, 3, 3, 256]]
    first, second = torch.tensor(routings, dtype=torch.int32, device="cuda")
    db.grouped_linear(x, w, first)
    before = db.cache_info().compiled
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = db.grouped_linear(x, w, second.clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = torch.cat([exact(x)[:3] @ exact(w)[1].T, exact(x)[3:] @ exact(w)[3].T])
    assert sqnr(expected, y) > 45 and db.cache_info().compiled == before


def test_emulation_warns_once_and_strict_refuses_it():
    x, w = small_integers(24, 128), db.quantize(small_integers(56, 128), "mxfp6")
    with warnings.catch_warnings(record=True, action="always") as caught:
        db.linear(x, w), db.linear(x, w)
    assert [warning.category for warning in caught] == [db.EmulationWarning]
    with pytest.raises(db.UnsupportedGraphError, match="strict"):
        db.linear(x, w, strict=True)


def test_autotuning_keeps_the_answer():
    x = small_integers(256, 64)
    assert torch.equal(db.matmul_graph(x, x.mT).autotune(x, x.mT, plans=3)(x, x.mT), x @ x.mT)


def our_description():
    try:
        return gpus.find_gpu(torch.cuda.get_device_name())
    except db.ArgumentError:
        pytest.skip("we have no description of this GPU")


def test_the_gpu_exports_the_description_that_we_wrote():
    import cudnn

    ours, theirs = our_description(), cudnn.create_device_properties(0).serialize()
    assert gpus.find_gpu(theirs).key == ours.key
    assert set(json.loads(bytes(theirs) if isinstance(theirs, list) else theirs)) <= set(
        json.loads(ours.properties)
    )


def test_a_kernel_compiled_for_our_description_loads_on_the_gpu(empty_cache):
    x, w = small_integers(200, 256), small_integers(128, 256)
    db.graph(db.linear, x, w, activation="silu", route="cudnn").precompile(our_description().name)
    before = db.cache_info()
    y = db.linear(x, w, activation="silu", route="cudnn")
    assert db.cache_info().compiled == before.compiled and db.cache_info().loaded > before.loaded
    assert sqnr(functional.silu(exact(x) @ exact(w).T), y) > 45


def test_selftest_passes():
    assert [row for row in selftest.report("cuda")["cases"] if not row["ok"]] == []


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
@pytest.mark.parametrize("problems", every_problem())
@settings(max_examples=1 + settings().max_examples // 50)
@given(st.data())
def test_the_gpu_computes_the_problem(problems, data):
    case = data.draw(problems)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        strict = case.graph.check().status == "native"
        case.assert_right(case.run("cuda", strict=strict), widened=True, coarse=case.fp8_step)
