"""Running a graph's nodes in order."""

import functools
from unittest import mock

import pytest
import torch
from user_graphs import BF16, computed, doubles, graph_of, node, randn, tensor

import dtype_bridge as db
from dtype_bridge.graphs.custom.reference import evaluation
from dtype_bridge.graphs.custom.reference.evaluation import Evaluation

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "dtype",
    [BF16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float32, torch.int8],
)
def test_each_result_is_rounded_to_its_type(dtype):
    x = (torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16 | 0x8000).view(torch.float32)
    x = x[x.isfinite()].view(1, 1, -1)

    def build(graph, x):
        return graph.identity(x), graph.identity(
            graph.identity(x).set_data_type(db.library_type(dtype))
        )

    limits = torch.iinfo(dtype) if dtype == torch.int8 else torch.finfo(dtype)
    within = x.clamp(limits.min, limits.max) if dtype.itemsize == 1 else x
    expected = (within.round() if dtype == torch.int8 else within).to(dtype).double()
    assert torch.equal(computed(build, dtype=dtype, x=x)[0].double(), expected)
    assert torch.equal(computed(build, x=x)[1], expected)


def test_an_unknown_node_is_named():
    with pytest.raises(db.UnsupportedGraphError, match="the node ROPE"):
        computed(
            lambda graph, x, angles: graph.rope(x, angles),
            dtype=BF16,
            x=torch.ones(1, 1, 8, 16, dtype=BF16),
            angles=torch.ones(8, 1, 1, 16),
        )


def pointwise(mode, y, *inputs):
    ports = {f"IN_{place}": x for place, x in enumerate(inputs)}
    return node("POINTWISE", ports, {"OUT_0": y}, mode=mode)


def evaluated(nodes, values):
    return Evaluation(graph_of(*nodes), {x.uid: value for x, value in values.items()}, CPU)


def test_a_constant_needs_no_buffer_and_a_virtual_input_has_none():
    x, y, third = tensor((2,)), tensor((2,)), tensor((1,), constant=1 / 3)
    found = evaluated([pointwise("mul", y, x, third)], {x: doubles([3, 1])})
    assert found.value_of(y).tolist() == [1, 1 / 3]
    with pytest.raises(db.ArgumentError, match="t is virtual, and no node computes it"):
        evaluated([pointwise("neg", y, x)], {})


def test_an_input_is_read_once_so_that_an_output_may_overwrite_it():
    x, y, buffer = tensor((2,), "float32"), tensor((2,), "float32"), torch.tensor([3.0, 1.0])
    found = evaluated([pointwise("neg", y, x)], {x: buffer})
    found.write({y.uid: buffer})
    assert (buffer.tolist(), found.value_of(x).tolist()) == ([-3, -1], [3, 1])


def test_nodes_run_with_no_gradients_and_no_autocast(monkeypatch):
    modes = []

    def spy(call):
        modes.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        return {}

    monkeypatch.setitem(evaluation._NODES, "SPY", spy)
    with torch.autocast("cpu"):
        evaluated([node("SPY")], {})
    assert modes == [(False, False)]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError, db.ArgumentError),
        (IndexError, db.ArgumentError),
        (torch.OutOfMemoryError, torch.OutOfMemoryError),
        (db.UnsupportedGraphError, db.UnsupportedGraphError),
    ],
)
def test_torchs_complaints_about_shapes_become_the_users_error(error, expected, monkeypatch):
    monkeypatch.setitem(evaluation._NODES, "FAILS", mock.Mock(side_effect=error("cause")))
    message = "of n do not fit each other: cause" if expected is db.ArgumentError else "^cause$"
    with pytest.raises(expected, match=message):
        evaluated([node("FAILS")], {})


def test_an_option_that_the_node_does_not_read_is_refused():
    x, y = tensor((2,)), tensor((2,))
    with pytest.raises(db.UnsupportedGraphError, match="compute nan_propagation"):
        evaluated(
            [node("POINTWISE", {"x": x}, {"OUT_0": y}, mode="neg", nan_propagation=1)],
            {x: randn(2)},
        )


@pytest.mark.parametrize(
    ("dims", "reordering", "fits"),
    [
        (None, None, True),
        ((3, 5), None, True),
        ((3, 6), None, False),
        ((3, 4), None, False),
        ((3, 8), "F8_128x4", True),
        ((128, 4), "F8_128x4", False),
        ((3, 5, 1), "F8_128x4", False),
        ((3,), "F8_128x4", False),
    ],
)
def test_a_result_has_its_declared_dims_or_is_padded_if_swizzled(dims, reordering, fits):
    x, y = tensor((3, 5)), tensor(dims, name="y", reordering=reordering)
    run = functools.partial(evaluated, [pointwise("neg", y, x)], {x: randn(3, 5)})
    if fits:
        assert run().value_of(y).shape == (3, 5)
    else:
        with pytest.raises(db.ArgumentError, match=r"n gives \[3, 5\], but y has dims"):
            run()


def test_a_virtual_result_that_the_node_does_not_give_is_passed_over():
    x, y = tensor((2,)), tensor((2,))
    only = node("POINTWISE", {"x": x}, {"extra": tensor(is_virtual=True), "OUT_0": y}, mode="neg")
    assert evaluated([only], {x: doubles([1, 2])}).value_of(y).tolist() == [-1, -2]


def test_pointwise_nodes_after_the_experts_take_each_rows_own_operand():
    values = {
        (token := tensor((1, 3, 1))): doubles([1, 2, 3]),
        (weight := tensor((2, 1, 2))): doubles([1, 10, 100, 1000]),
        (starts := tensor((2, 1, 1))): doubles([0, 1]),
        (by_expert := tensor((2, 1, 2))): doubles([1, 2, 3, 4]),
        (by_row := tensor((1, 3, 1))): doubles([1, -1, 2]),
        (by_column := tensor((2,))): doubles([1, -1]),
        (column := tensor((3, 1))): doubles([0, 0, 1]),
        (stack := tensor((2, 2, 1))): doubles([1, 0, 0, 1]),
    }
    # cuDNN gives these a batch of experts, which the values do not have.
    sums, a, b, c, y = (tensor((2, 3, 2), is_virtual=True) for _ in range(5))
    ports = {"token": token, "weight": weight, "first_token_offset": starts}
    nodes = [
        node("MOE_GROUPED_MATMUL", ports, {"OUT_0": sums}),
        pointwise("mul", a, by_row, sums),
        pointwise("add", b, a, by_expert),
        pointwise("mul", c, b, by_column),
        pointwise("add", y, c, column),
        node("MATMUL", {"A": y, "B": stack}, {"C": (z := tensor((2, 3, 1)))}),
    ]
    found = evaluated(nodes, values)
    assert found.value_of(y).tolist() == [[[2, -12], [-197, 1996], [604, -6003]]]
    assert found.value_of(z).flatten().tolist() == [2, -197, 604, -12, 1996, -6003]


@pytest.mark.parametrize(
    ("mode", "before", "after"), [("AMAX", 9, 9), ("AMAX", 1, 4), ("ADD", 9, -1), ("MAX", 9, 3)]
)
def test_only_an_amax_is_taken_with_what_its_buffer_holds(mode, before, after):
    x, y, buffer = tensor((2,)), tensor((1,)), doubles([before])
    only = node("REDUCTION", {"input": x}, {"OUT_0": y}, mode=mode)
    evaluated([only], {x: doubles([3, -4])}).write({y.uid: buffer})
    assert buffer == after


def test_ragged_tensors_are_read_and_written_at_their_offsets():
    offsets = tensor((3,), "int32")
    x, y = (tensor((2, 1, 3, 1), ragged_offsets=offsets) for _ in range(2))
    values = {x: doubles([1, 2, 3, 4]), offsets: torch.tensor([1, 2, 4], dtype=torch.int32)}
    buffer = doubles([0] * 5)
    evaluated([pointwise("neg", y, x)], values).write({y.uid: buffer})
    assert buffer.tolist() == [0, -2, -3, -4, 0]
