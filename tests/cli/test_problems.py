import pytest
import torch

import dtype_bridge as db
from dtype_bridge.cli import problems


@pytest.mark.parametrize("text", ["2x3x4", "2 X 3 \N{MULTIPLICATION SIGN} 4", "(2, 3, 4)", "2 3 4"])
def test_sizes_as_people_type_them(text):
    assert problems.sizes(text, "It", (3,)) == [2, 3, 4]


@pytest.mark.parametrize(
    ("text", "counts", "allowed"),
    [("2x3", (3, 4, 5), "3 or 4 or 5"), ("2x-3", (2,), "2"), ("a", (1, 2, 3, 4), "some")],
)
def test_other_text_is_told_the_form(text, counts, allowed):
    with pytest.raises(db.ArgumentError, match=f"It takes {allowed} whole numbers"):
        problems.sizes(text, "It", counts)


@pytest.mark.parametrize(
    ("text", "rows", "syntax", "shapes"),
    [
        ("2x3x4", None, problems.MATMUL_SIZES, {2: [2, 3, 4]}),
        ("9x2x3x4", "5", problems.MATMUL_SIZES, {5: [9, 5, 3, 4]}),
        ("1,2x3x4", "5", problems.LINEAR_SIZES, {m: [m, 3, 4] for m in (1, 2, 5)}),
        ("1,2x3x4", None, problems.GATED_SIZES, {m: [m, 3, 4] for m in (1, 2)}),
        ("9x2x3x4", "5", problems.GROUPED_SIZES, {5: [9, 5, 3, 4]}),
        ("9x2x3x4", "5", problems.ATTENTION_SIZES, {5: [9, 2, 5, 4]}),
    ],
)
def test_each_number_of_rows_gets_a_shape(text, rows, syntax, shapes):
    assert problems.shapes_by_rows([text], rows, syntax) == shapes


@pytest.fixture(autouse=True)
def operands_in_place_of_graphs(monkeypatch):
    monkeypatch.setattr(db, "graph", lambda _, *operands, **options: (operands, options))
    monkeypatch.setattr(db, "conv_graph", lambda *operands, **options: (operands, options))


def shapes(*operands):
    return [None if x is None else tuple(x.shape) for x in operands]


def test_a_quantized_weight_takes_the_inputs_dtype_and_is_cut_along_k():
    (x, w, bias), _ = problems.matmul([2, 3, 8, 32], "fp16", "mxfp4", bias=True)
    assert shapes(x, w, bias) == [(2, 3, 32), (2, 32, 8), (8,)]
    assert (w.axis, w.dtype, bias.dtype) == (1, torch.float16, torch.float16)


@pytest.mark.parametrize(
    ("out_scheme", "has_scale"), [(None, False), ("fp8", True), ("mxfp8", False), ("uint8", False)]
)
def test_an_output_gets_a_scale_if_its_scheme_takes_one(out_scheme, has_scale):
    (x, w, bias), options = problems.linear(
        [3, 8, 32], "fp8", None, False, True, out_scheme=out_scheme
    )
    assert shapes(x, w, bias, options["residual"]) == [(3, 32), (8, 32), None, (3, 8)]
    assert (w.scheme.name, w.dtype) == ("fp8", torch.bfloat16)
    assert (options.get("out_scale", 0) > 0) == has_scale


def test_each_expert_has_its_own_scale_and_bias():
    (x, w, offsets, bias), _ = problems.grouped_linear([2, 3, 8, 32], "fp8", None, bias=True)
    assert shapes(x.scale, w.scale, offsets, bias) == [(), (2,), (2,), (2, 8)]


@pytest.mark.parametrize(("scheme", "value_axis"), [("mxfp8", 2), ("fp8", 3)])
def test_the_blocks_of_values_run_along_the_keys(scheme, value_axis):
    (q, k, v, causal), _ = problems.attention([1, 4, 6, 32], scheme, 2, 64, causal=True)
    assert shapes(q, k, v) == [(1, 4, 6, 32), (1, 2, 64, 32), (1, 2, 64, 32)]
    assert (k.axis, v.axis, causal) == (3, value_axis, "bottom_right")
    (q, k, v, causal), _ = problems.attention([1, 4, 6, 32], scheme, None, None, causal=False)
    assert (k.shape, causal) == (q.shape, False)


@pytest.mark.parametrize(("transposed", "channels"), [(False, 12), (True, 15)])
def test_a_convolutions_bias_has_its_output_channels(transposed, channels):
    geometry = {"stride": "2x1", "padding": "same"}
    (x, _, bias), options = problems.conv(
        "1x12x9x9", "12x5x3x3", "mxfp8", "fp8", True, geometry, groups=3, transposed=transposed
    )
    assert (x.axis, bias.shape) == (1, (channels,))
    assert (options["stride"], options["padding"]) == ([2, 1], "same")


def test_a_shape_that_no_tensor_has_is_refused():
    problems.gated_linear([2**28, 1, 2**28 - 1], "bf16", None)
    with pytest.raises(db.ArgumentError, match="larger than any"):
        problems.gated_linear([2**28, 1, 2**28], "bf16", None)
