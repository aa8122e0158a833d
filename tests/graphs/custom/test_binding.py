"""From the tensors of a call to the graph's buffers, and back to results."""

import math

import cudnn
import pytest
import torch
from cases import meta
from helpers import sqnr
from user_graphs import (
    BF16,
    computed,
    doubles,
    epilogue,
    graph_of,
    node,
    randn,
    reference_of,
    shifted_product,
    tensor,
)

import dtype_bridge as db
from dtype_bridge.graphs.custom.binding import Binding
from dtype_bridge.graphs.custom.record import GraphRecord

META_SCALE = torch.empty((), device="meta")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"other": meta(BF16, 1)}, "takes a, b, shift"),
        ({"a": meta("nvfp4", 100, 256)}, r"built for nvfp4\[200, 256\]"),
        ({"a": meta("nvfp4", 300, 256)}, r"It got nvfp4\[300, 256\]"),
        ({"shift": 1.0}, "shift must be a torch.Tensor"),
        ({"shift": meta(torch.float16, 1, 1, 128)}, "declared as bfloat16"),
        ({"shift": meta(BF16, 1, 1, 129)[..., 1:]}, "not aligned"),
        ({"shift": meta(BF16, 1, 1, 128).requires_grad_()}, "this graph has none"),
        ({"shift": torch.ones(1, 1, 128, dtype=BF16)}, "on both"),
    ],
)
def test_a_tensor_that_does_not_fit_never_reaches_cudnn(changes, message):
    tensors = {"a": meta("nvfp4", 200, 256), "b": meta("nvfp4", 128, 256).mT}
    run = reference_of(shifted_product("b200", **tensors))
    with pytest.raises(db.ArgumentError, match=message):
        run(**tensors | {"shift": meta(BF16, 1, 1, 128)} | changes)


def test_a_meta_scale_is_given_at_each_call():
    x = torch.randn(16, 16).to(BF16)
    run = reference_of(epilogue("h100", x, x, "fp8", torch.empty((), device="meta")))
    y = run(a=x, b=x.mT, y_scale=torch.tensor(0.5))["y"]
    assert y.scale == 0.5 and sqnr((x @ x.T).relu()[None], y.dequantize()) > 28


def test_a_buffer_for_an_output_has_to_fit():
    x = torch.randn(16, 16).to(BF16)
    run = reference_of(epilogue("h100", x, x, "bf16"))
    for out, message in [
        ({"z": x}, "outputs y"), ({"y": x.float()}, "declared as"),
        ([x], "outputs y"), ({"y": meta(BF16, 1, 16, 16)}, "on both cpu and meta"),
        ({"y": x.clone().requires_grad_()}, "y requires a gradient"),
        ({"y": x[None]}, "shares its memory"),
    ]:  # fmt: skip
        with pytest.raises(db.ArgumentError, match=message):
            run(a=x, b=x.mT, out=out)


def scaled(dtype="fp32", scale=None, name="x"):
    """y = x * gain and top = max(y), where the gain is passed by value."""
    graph = db.pygraph("h100")
    x = db.cudnn_tensor(graph, meta(torch.float32, 1, 3, 32), name)
    gain = db.cudnn_tensor(graph, meta(torch.float32, 1, 1, 1), "gain", is_pass_by_value=True)
    y = graph.mul(x, gain)
    top = graph.reduction(y, mode=cudnn.reduction_mode.MAX).set_dim([1, 1, 1]).set_stride([1, 1, 1])
    db.cudnn_output(graph, top, "top", "fp32")
    db.cudnn_output(graph, y, "y", dtype, scale)
    return reference_of(graph)


def given(**changes):
    return {"x": torch.ones(1, 3, 32), "gain": torch.tensor(3.0)} | changes


def test_a_call_names_exactly_the_graphs_inputs():
    with pytest.raises(db.ArgumentError, match="takes x, gain, y_scale, but got x, gain."):
        scaled("fp8", META_SCALE)(**given())
    with pytest.raises(db.ArgumentError, match="takes x, gain, but got nothing"):
        scaled("fp8", torch.tensor(1.0))()


def test_no_input_is_named_out():
    with pytest.raises(db.ArgumentError, match="no input can be named out"):
        scaled(name="out")


def test_samples_are_meta_tensors_that_a_call_takes():
    x, w = db.quantize(torch.ones(16, 32), "fp8_row"), torch.ones(16, 32, dtype=BF16)
    for run, shapes in [
        (scaled("fp8", META_SCALE), {"x": (1, 3, 32), "gain": (1, 1, 1), "y_scale": ()}),
        (reference_of(epilogue("h100", x, w, "bf16")), {"a": (16, 32), "b": (32, 16)}),
    ]:
        samples = run.binding.samples()
        assert {name: sample.shape for name, sample in samples.items()} == shapes
        assert run.binding.inputs(samples).device.type == "meta"


def test_a_tensor_that_is_passed_by_value_stays_on_the_cpu():
    binding = scaled().binding
    assert binding.inputs(given(x=meta(torch.float32, 1, 3, 32))).device.type == "meta"
    with pytest.raises(db.ArgumentError, match="gain is passed by value"):
        binding.inputs(given(gain=META_SCALE))


def test_a_graph_of_tensors_by_value_alone_runs_on_the_cpu():
    (y,) = computed(lambda graph, x: graph.neg(x), by_value=["x"], x=doubles([[[2]]]))
    assert y == -2


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (torch.ones(2), "one float32"),
        (torch.ones(0), "one float32"),
        (torch.ones(()).double(), "one float32"),
        (db.quantize(torch.ones(1), "fp8"), "one float32"),
        (torch.zeros(()), "positive and finite"),
    ],
)
def test_a_given_scale_is_one_positive_float32(scale, message):
    with pytest.raises(db.ArgumentError, match=message):
        scaled("fp8", META_SCALE)(**given(y_scale=scale))


def test_given_outputs_come_back_and_the_others_are_new():
    run, y, top = scaled(), torch.zeros(1, 3, 32), torch.zeros(1, 1, 1)
    found = run(**given(), out={"y": y})
    assert found["y"] is y and y.eq(3).all() and found["top"] == 3
    assert run(**given(), out={"top": top, "y": y})["top"] is top


def test_a_reduction_is_reset_only_once_every_buffer_has_passed():
    binding, top = scaled().binding, torch.zeros(1, 1, 1)
    inputs = binding.inputs(given())
    with pytest.raises(db.ArgumentError, match="y was declared as"):
        binding.output_buffers(inputs, {"top": top, "y": torch.zeros(5)})
    assert top == 0
    binding.output_buffers(inputs, {"top": top})
    assert top == -math.inf


@pytest.mark.parametrize(("scheme", "scale"), [("fp8", 0.25), ("nvfp4", 0.25), ("mxfp8", None)])
def test_a_quantized_out_takes_the_outputs_scale_and_hides_its_block_scales(scheme, scale):
    run = scaled(scheme, scale)
    room = db.quantize(torch.randn(1, 3, 32), scheme, swizzle=scheme != "fp8")
    found = run(**given(), out={"y": room})
    assert found.keys() == {"top", "y"} and room.dequantize().eq(3).all()
    with pytest.raises(db.ArgumentError, match="some of the outputs top, y to"):
        run(**given(), out={"y.scale": room.scale})


@pytest.mark.parametrize("is_quantized", [False, True])
def test_autograd_learns_that_out_was_written(is_quantized):
    binding = (scaled("mxfp8") if is_quantized else scaled()).binding
    y = torch.ones(1, 3, 32)
    y = db.quantize(y, "mxfp8", swizzle=True) if is_quantized else y
    inputs = binding.inputs(given())
    buffers = binding.output_buffers(inputs, {"y": y})
    written = [y.data, y.scale] if is_quantized else [y]
    versions = [each._version for each in written]
    binding.results(inputs, buffers, {"y": y})
    assert all(each._version > version for each, version in zip(written, versions, strict=True))


def bound(kind, inputs, outputs):
    graph = graph_of(node(kind, inputs, outputs))
    return Binding(GraphRecord(target=None), graph)


@pytest.mark.parametrize("kind", ["BATCHNORM", "ADALAYERNORM", "LAYERNORM"])
def test_only_a_batch_norm_may_write_to_its_own_inputs(kind):
    inputs = {"mean": tensor((4,), name="mean"), "x": tensor((4,), name="x")}
    binding, mean = bound(kind, inputs, {"next": tensor((4,), name="next")}), randn(4)
    bound_inputs = binding.inputs({"mean": mean, "x": randn(4)})
    if kind == "BATCHNORM":
        (buffer,) = binding.output_buffers(bound_inputs, {"next": mean}).values()
        assert buffer.data_ptr() == mean.data_ptr()
    else:
        with pytest.raises(db.ArgumentError, match="shares its memory"):
            binding.output_buffers(bound_inputs, {"next": mean})


def test_a_ragged_result_has_the_tokens_of_the_packed_operand_that_it_is_like():
    def ragged(name):
        return tensor((2, 3, 7, 8), strides=(168, 8, 24, 1), name=name, ragged_offsets=tensor())

    ports = (
        {name: ragged(name) for name in "qkv"},
        {name: ragged(name) for name in ("dQ", "dK", "dV")},
    )
    binding = bound("SDPA_BWD", *ports)

    def tokens(**operands):
        return [len(y) for y in binding.output_buffers(binding.inputs(operands), {}).values()]

    assert tokens(q=randn(5, 3, 8), k=randn(9, 3, 8), v=randn(11, 3, 8)) == [5, 9, 11]
    padded = randn(2, 7, 3, 8).transpose(1, 2)
    assert tokens(q=padded, k=randn(9, 3, 8), v=padded) == [14, 9, 14]
