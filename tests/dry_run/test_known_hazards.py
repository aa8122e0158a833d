"""What torch, cuDNN and Triton get wrong unless they are called in the right way."""

import gc
import warnings
from unittest import mock

import dry_run
import pytest
import torch
import triton
from cases import BF16, exact
from helpers import sqnr
from torch.multiprocessing.reductions import StorageWeakRef

import dtype_bridge as db
from dtype_bridge.graphs.ops.grouped import GroupedLinear

pytestmark = [
    pytest.mark.driver,
    pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning"),
]


def random(scheme, *shape, dtype=BF16, **options):
    return db.quantize(torch.randn(shape, dtype=dtype), scheme, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "scheme"),
    [
        (db.linear, "fp8"),
        (db.gated_linear, "int8"),
        (db.linear, "uint8"),
        (db.gated_linear, "nvfp4"),
    ],
)
def test_memory_after_the_input_does_not_reach_the_outputs_scale(operator, scheme):
    memory, w = torch.randn(224, 64, dtype=BF16), torch.randn(32, 64, dtype=BF16)
    memory[200:] = 1e15
    operands = (memory[:200], w) if operator is db.linear else (memory[:200], w, w)
    expected = operator(*operands, out_scheme=scheme)
    with dry_run.on("h100"):
        y = operator(*operands, out_scheme=scheme, route="cudnn")
    assert sqnr(expected.dequantize(), y.dequantize()) > 30


def nvfp4_layer():
    layer = torch.nn.Linear(256, 128, bias=False, dtype=BF16)
    return db.models.convert(layer, "nvfp4", activations="nvfp4")


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_hands_its_own_scales_to_the_kernel(mode):
    layer = nvfp4_layer()
    with dry_run.on("b200", "2.14.1") as launches, mode():
        layer(torch.randn(5, 256, dtype=BF16))
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    assert launches.scaled_mm[-1]["scale_b"][0].data_ptr() in addresses


@pytest.mark.slow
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
    return {allocation_of(t) for t in tensors if torch._C._has_storage(t)}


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


@pytest.mark.slow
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


@pytest.mark.slow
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
