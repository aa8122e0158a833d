"""The native weight-only product, on every instruction set, against float64."""

from unittest import mock

import pytest
import torch
from cases import BF16, E4M3, assert_float32_product, exact, meta
from helpers import SCHEMES, python_with_peak, threads
from hypothesis import given, settings
from hypothesis import strategies as st
from route_problems import assert_near, problem_and_operands, problem_of, varied

import dtype_bridge as db
from dtype_bridge.graphs.routes.cpu import weight_only as cpu
from dtype_bridge.graphs.runtime.leaf_calls import all_leaves
from dtype_bridge.graphs.runtime.route import Fusion, RunWithShortcut, Upcast
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.views import slicing


@pytest.fixture
def small_weights_take_tiles(monkeypatch):
    monkeypatch.setattr(cpu, "_SLICE_VALUES", 1 << 12)


def weight(scheme, *shape, **options):
    values = torch.randn(shape) * torch.rand(*shape[:-1], 1) * (1 + torch.rand(shape[-1]))
    return db.quantize(values, scheme, **options)


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.usefixtures("instruction_set", "small_weights_take_tiles")
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@settings(max_examples=1 + settings().max_examples // 15)
@given(st.data())
def test_any_shape_and_dtype(scheme, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    rows, count = one_of(1, 70, 2, 3, 4, 5, 9, 30), one_of(1, 3, 4, 17, 530)
    depth, dtype = (
        one_of(256, 1, 15, 32, 100, 129, 1100),
        one_of(torch.float32, torch.bfloat16, torch.float16),
    )
    swizzle = (
        scheme.block in ((16,), (32,))
        and scheme.scale != db.DataType.FLOAT32
        and one_of(False, True)
    )
    x, w = torch.randn(rows, depth).to(dtype), weight(scheme, count, depth, swizzle=swizzle)
    bias = one_of(None, torch.randn(count).to(dtype))
    with threads(one_of(1, 3)):
        y = db.linear(x, w, bias, route="cpu")
    assert_float32_product(y, x, w, 0 if bias is None else bias.double())


@pytest.mark.parametrize("scheme", PRESETS)
def test_every_preset_is_decoded_in_registers(scheme):
    assert cpu._kernel_for(weight(scheme, 256, 256), 1) is not cpu.by_slices


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set", "small_weights_take_tiles")
@pytest.mark.parametrize(
    "element", ["e4m3", "e5m2", "e4m3fnuz", "e2m3", "e3m2", "fp4", "int4", "int8"]
)
def test_every_code_has_its_value_and_nan_stays_in_its_row(element):
    bits = db.info(element).bits
    codes = torch.zeros(2**bits, 512, dtype=torch.uint8)
    codes[:, 37] = torch.arange(2**bits)
    w = db.QuantizedTensor(db.pack(codes, bits), 1.0, element)
    expected = db.decode(codes[:, 37], element)
    for rows in 1, 70:
        y = db.linear(torch.ones(rows, 512), w, route="cpu")
        torch.testing.assert_close(y[-1], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set", "small_weights_take_tiles")
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8", "fp8_block", "int4_group"])
def test_each_expert_has_its_own_scales(scheme):
    values = torch.randn(3, 130, 256) * torch.tensor([1, 100, 0.01]).view(3, 1, 1)
    x, w = torch.randn(73, 256), db.quantize(values, scheme, batch_dims=1)
    y = db.grouped_linear(x, w, torch.tensor([3, 3, 73]), route="cpu")
    assert_float32_product(y[:3], x[:3], w[0])
    assert_float32_product(y[3:], x[3:], w[2])


@pytest.mark.slow
def test_a_call_takes_a_few_megabytes_whatever_the_weights_size():
    code = """
        import torch, dtype_bridge as db
        data = torch.randint(0, 255, (16384, 2048), dtype=torch.uint8)
        w = db.QuantizedTensor(data, torch.full((16384, 128), 127, dtype=torch.uint8), "mxfp4")
        x = torch.randn(80, 4096)
        db.linear(x, w[:512])
        print(peak_bytes_of(lambda: (db.linear(x[0], w), db.linear(x, w))) >> 20)
    """
    # In MiB. The output is 5, and the decoded weight would be 256.
    assert 4 <= int(python_with_peak(code)) < 24


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.usefixtures("instruction_set", "small_weights_take_tiles")
@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize(
    ("rows", "of_x", "of_w"),
    [(1, 1e35, 0.02), (5, 1e-36, 1e36), (70, 1e35, 0.02), (70, 1e-36, 1e36)],
)
def test_the_result_is_finite_wherever_torchs_product_is(scheme, rows, of_x, of_w):
    x, w = torch.randn(rows, 4096) * of_x, db.quantize(torch.randn(8, 4096) * of_w, scheme)
    assert_float32_product(db.linear(x, w, route="cpu"), x, w)


def prepared(function, *arguments, kernel="usual", **options):
    problem, operands = problem_and_operands(function, *arguments, **options)
    (candidate,) = cpu.candidates(problem)
    assert candidate.is_proven and candidate.upcast == Upcast.IN_REGISTERS
    kernels = {each.name: each for each in candidate.kernels()}
    return kernels[kernel].prepare(problem), operands


def result_of(function, *arguments, **options):
    run, operands = prepared(function, *arguments, **options)
    return run(operands, None)[0]


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize(
    ("kernel", "rows", "columns", "way"),
    [
        ("usual", 64, 5, "in_registers"),
        ("usual", 65, 5, "by_slices"),
        ("in registers", 300, 5, "in_registers"),
        ("by tiles", 1, 1024, "by_slices"),
        ("by tiles", 1, 1025, "by_tiles"),
    ],
)
def test_few_rows_go_in_registers_and_many_take_tiles_of_a_large_weight(kernel, rows, columns, way):
    x, w, bias = torch.randn(rows, 1024), weight("int8_row", columns, 1024), torch.randn(columns)
    with (
        spy_on(cpu._NativeProduct, "in_registers") as in_registers,
        spy_on(cpu._NativeProduct, "by_tiles") as by_tiles,
        spy_on(cpu, "by_slices") as by_slices,
    ):
        y = result_of(db.linear, x, w, bias, kernel=kernel)
    spies = {"in_registers": in_registers, "by_tiles": by_tiles, "by_slices": by_slices}
    assert [name for name, spy in spies.items() if spy.called] == [way]
    assert_float32_product(y, x, w, bias.double())


@pytest.mark.usefixtures("small_weights_take_tiles")
@pytest.mark.parametrize(
    ("scheme", "thread_count", "shape", "heights", "depths"),
    [
        ("mxfp8", 1, (1100, 768), [512, 512, 76], [256] * 3),
        ("int8_row", 3, (1600, 512), [1536, 64], [256] * 2),
        ("int8", 9, (4100, 256), [4096, 4], [256]),
        (db.Scheme("int8", 512), 1, (300, 1024), [256, 44], [512] * 2),
        (db.Scheme("int8", 512), 1, (300, 512), [300], [256] * 2),
    ],
    ids=str,
)
def test_a_tile_has_128k_values_for_each_of_up_to_8_threads_and_whole_blocks(
    scheme, thread_count, shape, heights, depths
):
    x, w, bias = torch.randn(3, shape[1]), weight(scheme, *shape), torch.randn(shape[0])
    tiles, addmm = [], torch.Tensor.addmm_

    def recorded(sums, inputs, tile, beta):
        tiles.append(tuple(tile.shape))
        return addmm(sums, inputs, tile, beta=beta)

    with threads(thread_count), mock.patch.object(torch.Tensor, "addmm_", recorded):
        y = result_of(db.linear, x, w, bias, kernel="by tiles")
    assert tiles == [(depth, height) for height in heights for depth in depths]
    assert_float32_product(y, x, w, bias.double())


@pytest.mark.usefixtures("small_weights_take_tiles")
@pytest.mark.parametrize(
    ("scheme", "options", "shape", "ends"),
    [
        ("int8_row", {}, (170, 50), [80, 160, 170]),
        ("int8", {}, (40, 300), [16, 32, 40]),
        (db.Scheme("int8", (3, 5)), {}, (100, 50), [48, 96, 100]),
        ("mxfp8", {"swizzle": True}, (300, 32), [128, 256, 300]),
        ("mxfp4", {"axis": 0}, (100, 50), [64, 100]),
    ],
    ids=str,
)
def test_a_slice_is_as_many_whole_blocks_as_fit_in_its_size(scheme, options, shape, ends):
    x, w = torch.randn(2, 3, shape[1]), weight(scheme, *shape, **options)
    bias, y = torch.randn(shape[0]), torch.empty(2, 3, shape[0])
    with spy_on(slicing, "sliced") as sliced:
        cpu.by_slices(x, w, 0, bias, y)
    assert [call.args[3] for call in sliced.call_args_list] == ends
    assert_float32_product(y, x, w, bias.double())


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("fp8_row", {}),
        (db.Scheme("int3", 7), {}),
        ("mxfp4", {"axis": 1}),
        ("fp8_block", {"axis": (1, 2)}),
    ],
    ids=str,
)
def test_experts_in_any_layout_take_their_own_rows_and_the_rest_are_zero(scheme, options):
    x, w = torch.randn(7, 40), weight(scheme, 3, 32, 40, **options)
    y = result_of(db.grouped_linear, x, w, torch.tensor([2, 2, 6]))
    parts = exact(x)[:2] @ exact(w)[0].mT, exact(x)[2:6] @ exact(w)[2].mT, torch.zeros(1, 32)
    assert_near(y, torch.cat(parts))


@pytest.mark.parametrize("axis", [(0, 1), (0, 2), (2, 0)])
@pytest.mark.parametrize("scheme", ["fp8_row", db.Scheme("e4m3", (2, 8))], ids=str)
def test_experts_that_share_their_blocks_are_multiplied(scheme, axis):
    x, w = torch.randn(7, 40), weight(scheme, 3, 32, 40, axis=axis)
    y = db.grouped_linear(x, w, torch.tensor([2, 2, 7]))
    assert_near(y, torch.cat([exact(x)[:2] @ exact(w)[0].mT, exact(x)[2:] @ exact(w)[2].mT]))


def test_a_gate_and_an_up_weight_of_different_schemes_each_have_their_kernel():
    x, gate, up = torch.randn(3, 64), weight("nvfp4", 5, 64), weight("int8_row", 5, 64)
    with mock.patch.object(cpu, "by_slices", None):
        y = result_of(db.gated_linear, x, gate, up, None)
    assert_near(y, (exact(x) @ exact(gate).mT) * (exact(x) @ exact(up).mT))


def test_sums_that_overflow_before_their_scale_are_computed_again():
    x = torch.full((1, 64), 2.0**125)
    w = db.QuantizedTensor(torch.full((3, 64), 64, dtype=torch.int8), 2.0**-100, "int8")
    assert result_of(db.linear, x, w).tolist() == [[2.0**37] * 3]


@pytest.mark.parametrize("kind", [BF16, "fp8_row", "uint8", "nvfp4", "mxfp8"])
def test_the_shortcut_dequantizes_an_input_from_its_leaves(kind):
    x, w, bias = varied(kind, 4, 16, 64), weight("int4_group", 5, 64), torch.randn(10)[::2]
    run, operands = prepared(db.linear, x, w, bias, out_dtype=torch.float32)
    expected = exact(x) @ exact(w).mT + bias
    assert_near(run.on_leaves(all_leaves(operands))[0], expected)
    assert_near(run(operands, None)[0], expected)


@pytest.mark.parametrize(
    ("make_input", "scheme"),
    [
        (lambda: torch.ones(5, 13, 32), "int8"),
        (lambda: torch.ones(3, 32), db.Scheme("int3", 7)),
        (lambda: varied(E4M3, 3, 32), "int8"),
        (lambda: varied("mxfp8", 32, 32, axis=0), "int8"),
        (lambda: varied("fp8", 3, 32, batch_dims=1), "int8"),
        (lambda: varied("fp8_row", 6, 32)[::2], "int8"),
    ],
)
def test_many_rows_and_unusual_layouts_have_no_shortcut(make_input, scheme):
    x, w = make_input(), weight(scheme, 5, 32)
    run, operands = prepared(db.linear, x, w, out_dtype=torch.float32)
    assert not isinstance(run, RunWithShortcut)
    assert_near(run(operands, None)[0], exact(x) @ exact(w).mT)


@pytest.mark.parametrize(
    ("scheme", "shape", "axis", "is_taken"),
    [
        (BF16, (8, 8), -1, False),
        ("mxfp4", (32, 8), 0, True),
        ("fp8", (4, 8, 8), 0, True),
        ("mxfp8", (4, 8, 8), 1, True),
        ("fp4", (4, 8, 8), 0, False),
        ("mxfp8", (4, 8, 8), 0, False),
        (db.Scheme("e4m3", (4096, 5000)), (8, 8), -1, True),
        (db.Scheme("e4m3", (4097, 8)), (4, 8, 8), -1, False),
    ],
    ids=str,
)
def test_it_takes_any_quantized_weight_of_which_a_few_rows_can_be_cut(
    scheme, shape, axis, is_taken
):
    x, w = meta(BF16, 3, 8), meta(scheme, *shape, axis=axis)
    if len(shape) == 2:
        problem = problem_of(db.linear, x, w)
    else:
        problem = problem_of(db.grouped_linear, x, w, meta(torch.int32, 4))
    assert [each.fusion for each in cpu.candidates(problem)] == ([Fusion.WHOLE] if is_taken else [])
