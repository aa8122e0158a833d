import copy
import dataclasses
import io
import math
import os
import pickle
import subprocess
import sys

import pytest
import torch
from helpers import (
    ROOT,
    SCHEMES,
    assert_same_quantized,
    assert_same_values,
    python,
    raw,
)
from hypothesis import event, given, settings
from hypothesis import strategies as st
from quantized_samples import (
    assert_holds,
    can_swizzle,
    sample,
    shares_memory,
    varied,
)
from torch.utils._pytree import tree_map

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS


def saved_and_loaded(q):
    file = io.BytesIO()
    torch.save({"weight": q}, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"]


@pytest.mark.parametrize(
    "scheme", [*PRESETS.values(), db.Scheme("int3", (3, 5), zero_point=True)], ids=str
)
@pytest.mark.parametrize(
    "trip",
    [
        copy.deepcopy,
        lambda q: pickle.loads(pickle.dumps(q)),
        saved_and_loaded,
        lambda q: tree_map(torch.detach, q),
        lambda q: q.to("cpu"),
        lambda q: q.mT.mT,
        dataclasses.replace,
    ],
)
def test_it_survives(scheme, trip):
    swizzle = scheme.block == (32,) and db.info(scheme.scale).bits == 8
    q = db.quantize(torch.randn(3, 5, 41, dtype=torch.float16), scheme, swizzle=swizzle).mT
    assert_same_quantized(trip(q), q)


@pytest.mark.slow
def test_format_1_still_loads_in_a_new_process():
    code = f"""
        import torch, dtype_bridge
        for q in torch.load({str(ROOT / "tests/samples/quantized-v1.pt")!r}).values():
            print(q.scheme, q.dequantize().tolist())
    """
    names = ("nvfp4", "mxfp6", "uint8")
    values = ([[6.0], [-3.0], [0.5]], [6.0, -3.0, 0.5], [-5.0, 250.0])
    assert python(code).splitlines() == [f"{n} {v}" for n, v in zip(names, values, strict=True)]


def test_a_later_format_is_refused():
    q = db.quantize(torch.ones(2), "fp8")
    with pytest.raises(db.DTypeBridgeError, match="format 99"):
        copy.copy(q).__setstate__(q.__getstate__() | {"version": 99})


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_swizzled_transpose_holds_the_same_values(axis):
    q = db.quantize(torch.randn(40, 33, 35), "mxfp4", axis, swizzle=True)
    assert torch.equal(q.mT.dequantize(), q.dequantize().mT)


def test_ones_own_bytes_can_be_wrapped():
    data = torch.tensor([[0x72] * 16], dtype=torch.uint8)
    q = db.QuantizedTensor(data, torch.tensor([128], dtype=torch.uint8), "mxfp4")
    assert q.dequantize().tolist() == [[2, 12] * 16]
    codes = torch.tensor([[1, 2], [3, 4]], dtype=torch.int8)
    rows = db.QuantizedTensor(codes, torch.tensor([1, 10], dtype=torch.bfloat16), "int8_row")
    assert rows.dequantize().tolist() == [[1, 2], [30, 40]]
    affine = db.QuantizedTensor(codes.to(torch.uint8), 0.5, "uint8", zero_point=2)
    assert db.dequantize(affine).tolist() == [[-0.5, 0], [0.5, 1]]


DATA, SCALE = torch.zeros(4, 32, dtype=torch.uint8), torch.zeros(4, 2, dtype=torch.uint8)
PAIRS = DATA.view(torch.float4_e2m1fn_x2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.QuantizedTensor(DATA, SCALE, "mxfp8"), r"shape \(4, 1\), not \(4, 2\)"),
        (lambda: db.QuantizedTensor(DATA, SCALE.mT, "mxfp4"), r"not \(2, 4\)"),
        (lambda: db.QuantizedTensor(DATA, torch.ones(1, 4), "fp8_row"), r"not \(1, 4\)"),
        (lambda: db.QuantizedTensor(DATA, SCALE, "mxfp4", swizzled=True), r"\(512,\)"),
        (
            lambda: db.QuantizedTensor(DATA, SCALE, "mxfp4", shape=(4, 60)),
            r"data has shape \(4, 30",
        ),
        (lambda: db.QuantizedTensor(DATA, SCALE.float(), "mxfp4"), "or uint8, not torch.float32"),
        (lambda: db.QuantizedTensor(DATA.view(torch.float8_e5m2), 1, "fp8"), "float8_e4m3fn"),
        (lambda: db.QuantizedTensor(DATA, SCALE.to("meta"), "mxfp4"), "is on meta"),
        (lambda: db.QuantizedTensor(DATA, SCALE, "nvfp4"), "needs a global_scale"),
        (lambda: db.QuantizedTensor(PAIRS.mT, 1, "fp4"), "axis with unit stride, but axis is 1"),
        (lambda: db.QuantizedTensor(DATA, 1, "fp8").to(torch.float16), "dequantize"),
        (lambda: db.QuantizedTensor(DATA, 1, "fp8").dequantize("int8"), "dtype must be"),
        (lambda: db.QuantizedTensor(DATA, 1, "uint8"), "needs a zero_point"),
        (lambda: db.QuantizedTensor(DATA, 1, "fp8", swizzled=True), "Only 8-bit scales"),
        (lambda: db.QuantizedTensor(DATA, torch.ones(4), "fp8", axis=0), "batch axes come before"),
        (lambda: db.QuantizedTensor(DATA, 1, "mxfp4", swizzled=True), "must be a tensor of"),
        (lambda: db.QuantizedTensor(DATA, 1, "mxfp4", scale_layout="128x4"), "torch.Tensor"),
        (lambda: db.QuantizedTensor(DATA[0], 1, "fp8").mT, "needs two axes"),
        (lambda: db.dequantize(DATA), "takes a QuantizedTensor, not a Tensor"),
        (lambda: db.QuantizedTensor(DATA, 1, "e5m2").to_fnuz(), "e4m3fn elements"),
        (lambda: db.QuantizedTensor(DATA, 1, "int8").to_fnuz(), "e4m3fn elements"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()


@pytest.mark.parametrize(
    "scheme",
    ["fp8", "fp8_row", "mxfp8", db.Scheme("fp8", 32, "fp8"), db.Scheme("fp8", 32, "fp8", True)],
)
def test_every_code_reaches_fnuz_without_loss(scheme):
    q = db.quantize(torch.randn(2, 256), scheme, swizzle=scheme == "mxfp8")
    raw(q.data)[:] = torch.arange(256)
    converted = q.to_fnuz()
    assert converted.data.dtype == torch.float8_e4m3fnuz
    assert_same_values(converted.dequantize() + 0.0, q.dequantize() + 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["uint8", "fp8_row", "fp8_block", "mxfp4", "nvfp4"])
def test_it_passes_through_torch_compile(scheme):
    def step(x, weight):
        q = db.quantize(x * 2, scheme, swizzle=scheme == "mxfp4")
        return q.mT, db.dequantize(q) + weight.dequantize()

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for rows in (4, 6, 7):  # The second size makes the shapes symbolic.
        x = torch.randn(rows, 10 * rows)
        weight = db.quantize(torch.randn_like(x), scheme)
        (q, y), (expected_q, expected_y) = compiled(x, weight), step(x, weight)
        assert_same_quantized(q, expected_q)
        assert torch.equal(y, expected_y)


@pytest.mark.slow
def test_everything_compiles_with_inductor_on_first_use():
    code = """
        import torch, dtype_bridge as db

        def step(x):
            codes = db.unpack(db.pack(db.encode(x, "e2m3"), 6), 6)
            q = db.quantize(x, db.Scheme("fp4", 32, "e8m0"))
            own = db.QuantizedTensor(q.data, db.swizzle_scales(q.scale), "mxfp4", swizzled=True)
            return torch.stack([
                db.decode(codes, "e2m3"),
                db.cast(db.cast(x, torch.float4_e2m1fn_x2), torch.float32),
                db.quantize(x, "nvfp4", scale_rule="search").dequantize(),
                db.quantize(x, "fp8", scale=0.01).dequantize(),
                own.dequantize(),
            ])

        x = torch.randn(8, 64)
        print(torch.equal(torch.compile(step, fullgraph=True)(x), step(x)))
    """
    assert python(code) == "True"


CUTS = st.sampled_from([None, 0, 1, 2, 3, 16, 32, 64, 96, 128, 256, -1, -32, 999])


@st.composite
def quantized(draw):
    sizes = st.lists(st.sampled_from([1, 2, 3, 4, 32, 40, 128, 256]), min_size=1, max_size=4)
    shape = draw(sizes.filter(lambda shape: math.prod(shape) <= 140_000))
    scheme = draw(st.sampled_from(SCHEMES))
    axis = draw(st.sampled_from([len(shape) - 1] * 2 + list(range(len(shape)))))
    swizzle = can_swizzle(scheme) and draw(st.sampled_from([False, True, "rows"]))
    spare = len(shape) - 2 if len(scheme.block) == 2 else axis
    batch_dims = draw(st.integers(0, max(min(spare, axis, 1), 0))) * (shape[0] < 5)
    q = db.quantize(varied(*shape), scheme, axis, swizzle=swizzle, batch_dims=batch_dims)
    return q.mT if q.ndim - q.batch_dims > 1 and draw(st.booleans()) else q


@st.composite
def operations(draw, shape):
    dim = draw(st.integers(0, len(shape) - 1))
    kind = draw(
        st.sampled_from(["index"] * 4 + ["reshape"] * 3 + ["chunk", "split", "join", "copy"])
    )
    if kind == "index":
        item = st.builds(slice, CUTS, CUTS, st.sampled_from([None, None, None, 2])) | st.just(
            slice(None)
        )
        items = [draw(item | st.integers(-size, size - 1)) for size in shape[: dim + 1]]
        if draw(st.integers(0, 3)) == 0:
            items[-1] = torch.randint(
                -shape[dim], shape[dim], draw(st.sampled_from([(3,), (2, 2)]))
            )
        if draw(st.booleans()):
            items.insert(draw(st.integers(0, len(items))), None)
        return lambda t, _: t[(*items, ...)]
    if kind == "reshape":
        factor = math.gcd(shape[dim], draw(st.sampled_from([1, 2, 4, 32])))
        before, after = shape[:dim], shape[dim + 1 :]
        shapes = [
            (*before, factor, -1, *after),
            (*before, -1, factor, *after),
            (*before, -1, *after[1:]),
        ]
        new = draw(st.sampled_from([*shapes, (-1, shape[-1]), (-1,)]))
        return lambda t, _: t.reshape(new)
    if kind == "chunk":
        count = draw(st.integers(1, 4))
        return lambda t, _: t.chunk(count, dim)[-1]
    if kind == "split":
        size = draw(st.sampled_from([1, 32, 128]))
        return lambda t, module: module.cat(t.split(max(size, shape[dim] // 4), dim), dim)
    if kind == "join":
        verb = draw(st.sampled_from(["cat", "stack"]))
        return lambda t, module: getattr(module, verb)([t, t.clone()], dim)
    return lambda t, _: t.clone().contiguous()


@pytest.mark.slow
@settings(max_examples=5 * settings().max_examples)
@given(st.data())
def test_an_operation_is_exact_or_names_the_way_out(data):
    q = data.draw(quantized())
    for _ in range(2):
        operation = data.draw(operations(tuple(q.shape)))
        expected = operation(q.dequantize(), torch)
        try:
            q = operation(q, db)
        except db.ArgumentError as error:
            assert "dequantize" in str(error)
            return event("refused")
        assert_holds(q, expected)
        if not expected.dim() or not expected.numel():
            return


@pytest.mark.parametrize("again", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_copied_shards_still_know_that_they_share_a_scale(scheme, again):
    shards = db.quantize(torch.randn(64, 64), scheme).chunk(2)
    first, second = again(shards) if again is copy.deepcopy else map(again, shards)
    before = second.dequantize()
    first.copy_(before / 2)
    assert torch.equal(second.dequantize(), before)


def test_swizzle_false_gives_plain_scales():
    q = db.quantize(varied(8, 64), "mxfp8")
    assert_same_quantized(q.swizzle().swizzle(False), q)


@pytest.mark.slow
def test_two_processes_share_a_layer_between_them():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", ROOT / "examples/tensor_parallel.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ)
    assert done.stdout.count("matches") == 2, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_block", "uint8"])
def test_the_operations_trace_whole(scheme):
    def step(x, other):
        q = db.quantize(x, scheme)
        joined = db.cat(q.chunk(2)[::-1]).reshape(2, 128, 256)
        other.copy_(db.stack([joined[1], joined[0].clone()])[0][:, :128].contiguous())
        return other.dequantize()

    torch.compiler.reset()
    x, compiled = varied(256, 256), torch.compile(step, fullgraph=True, backend="aot_eager")
    targets = [db.quantize(torch.ones(128, 128), scheme) for _ in "ab"]
    assert torch.equal(compiled(x, targets[0]), step(x, targets[1]))
    assert_same_quantized(*targets)


def test_each_method_does_what_a_tensors_does():
    q = sample("mxfp8", 2, 3, 4, 6, 64)
    x = q.dequantize()
    for method in (
        lambda t: t.mT,
        lambda t: t[0, 0, 0].mT,
        lambda t: t.split(1)[1],
        lambda t: t.chunk(2)[1],
        lambda t: t.reshape(-1),
        lambda t: t.reshape(-1, 32),
        lambda t: t.reshape([-1, 32]),
        lambda t: t.mT.contiguous(),
    ):
        assert_holds(method(q), method(x))
    new = sample("mxfp8", 3, 4, 6, 64)
    q[0], x[0] = new, new.dequantize()
    q[[1]], x[[1]] = new[None], new.dequantize()
    assert_holds(q.clone(), x)
    assert len({q, q.clone(), q}) == 2


def test_swizzling_copies_unless_there_is_nothing_to_do():
    q = sample("mxfp8", 3, 20, 32)
    tiled = q.swizzle()
    assert (tiled.scale.shape, q.swizzle("rows").scale.shape) == ((3, 512), (512,))
    assert q.unswizzle() is q and tiled.swizzle() is tiled and not shares_memory(tiled, q)


@pytest.mark.parametrize("layout", ["128x4", "atoms", "8x4"])
def test_scales_are_read_in_the_layout_that_they_were_written_in(layout):
    q = sample("mxfp4", 2, 130, 160)
    scales = q.scales_as(layout)
    again = db.QuantizedTensor(q.data, scales, "mxfp4", scale_layout=layout)
    assert_holds(again, q.dequantize())
    assert again.swizzled == (layout != "8x4")
    with pytest.raises(db.ArgumentError, match=f"would fit.*{layout}"):
        db.QuantizedTensor(q.data, scales, "mxfp4")
    if layout == "8x4":
        with pytest.raises(db.ArgumentError, match="contradicts"):
            db.QuantizedTensor(q.data, scales, "mxfp4", scale_layout=layout, swizzled=True)
    else:
        assert_holds(db.QuantizedTensor(q.data, scales, "mxfp4", swizzled=True), q.dequantize())


def test_a_stack_is_wrapped_with_a_scale_for_each_tensor_in_a_shape_that_broadcasts():
    q = sample("nvfp4", 3, 5, 16, batch_dims=1)
    assert_same_quantized(
        db.QuantizedTensor(q.data, q.scale, "nvfp4", global_scale=q.global_scale.view(3, 1, 1)), q
    )


def test_a_pickle_says_its_version_and_leaves_a_part_sharing_its_scale():
    part = sample("fp8", 4, 5)[:2]
    assert part.__getstate__()["version"] == 2
    assert pickle.loads(pickle.dumps(part))._links.shared == ("scale",)
    older = copy.copy(part)
    older.__setstate__(part.clone().__getstate__() | {"version": 1})
    assert_same_quantized(older, part)
    assert older._links is None


def test_fnuz_doubles_each_power_of_two_but_keeps_nan_and_the_padding():
    scales = torch.tensor([[0], [126], [253], [255]], dtype=torch.uint8)
    converted = db.QuantizedTensor(DATA, scales, "mxfp8").swizzle().to_fnuz()
    expected = torch.tensor([[1], [127], [254], [255]], dtype=torch.uint8)
    assert torch.equal(raw(converted.scale), db.swizzle_scales(expected))
