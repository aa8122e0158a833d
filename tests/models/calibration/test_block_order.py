import pytest
import torch
from networks import Function
from small_runs import runner_of
from torch import nn

from dtype_bridge.models.calibration.block_order import BlockOrder, block_names


class Block(nn.Sequential):
    pass


def test_blocks_are_the_outermost_listed_classes_in_a_module_list():
    blocks = nn.ModuleList([Block(nn.ModuleList([Block()])), nn.Identity(), Block()])
    model = Function(None, alone=Block(), tower=Function(None, blocks=blocks))
    assert block_names(model) == []
    model.tower._no_split_modules = ["Block"]
    assert block_names(model) == ["tower.blocks.0", "tower.blocks.2"]


def order_of(forward, batches=None):
    """`forward` takes a function that runs a named block, a layer outside the blocks, and x."""
    order = BlockOrder(["head"])

    def block(name, *args, gives=lambda x, *others: x):
        with order.inside_a_block():
            return order.run_block(name, Function(lambda _, *args: gives(*args)), args, {})

    model = Function(lambda self, x: forward(block, self.head, x), head=nn.Linear(3, 3))
    runner_of(model, batches or [torch.ones(3)]).run([order])
    return order


def needed(forward):
    return order_of(forward).needed_after_each()


def test_in_a_chain_each_output_is_needed_until_the_next_block_has_run():
    after = needed(lambda block, head, x: head(block("a", block("c", block("b", x) * 2)[:]) + 1))
    assert list(after.items()) == [("b", {("b", 0)}), ("c", {("c", 0)}), ("a", {("a", 0)})]


def test_an_output_is_kept_for_as_long_as_any_later_block_reads_it():
    def forward(block, head, x):
        _, encoded = block("a", x, gives=lambda x: (x, x))
        unused = block("b", x)
        return block("d", block("c", x, encoded), encoded) + unused

    assert needed(forward) == {
        "a": {("a", 1)},
        "b": {("a", 1)},
        "c": {("a", 1), ("c", 0)},
        "d": set(),
    }


def written(y):
    target = torch.zeros(2, 3)
    view = target[1]
    target[1] = y
    return view


@pytest.mark.parametrize(
    ("use", "is_needed"),
    [
        (lambda head, y: head(input=y), True),
        (lambda head, y: head(written(y)), True),
        (lambda head, y: head(y.data), True),
        (lambda head, y: y.argmax(), True),
        (lambda head, y: y.max(0), True),
        (lambda head, y: y.tolist(), True),
        (lambda head, y: written(y), False),
        (lambda head, y: y.exp().sum(), False),
        (lambda head, y: head(torch.ones(y.shape, dtype=y.dtype) * len(y)), False),
    ],
)
def test_the_rest_needs_what_reaches_a_layer_or_may_decide_something(use, is_needed):
    after = needed(lambda block, head, x: use(head, block("a", x)))
    assert after == {"a": {("a", 0)} if is_needed else set()}


def test_an_integer_output_is_always_needed_and_what_a_block_does_inside_is_not_followed():
    def forward(block, head, x):
        block("b", block("a", x), gives=lambda y: (y, None, y.argmax()))

    assert needed(forward) == {"a": {("a", 0)}, "b": {("b", 2)}}


def test_the_order_joins_all_runs_and_a_block_is_repeated_only_within_one():
    def forward(block, head, names):
        for name in names["names"]:
            block(name, torch.ones(3))

    def run(*runs):
        return order_of(forward, [[{"names": names}] for names in runs])

    order = run("cd", "abd", "bc")
    assert (list(order.needed_after_each()), order.repeated) == (list("abcd"), set())
    assert run("abcb").repeated == {"b"}
