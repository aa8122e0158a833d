"""A scripted module quantizes its own functional calls, and keeps to the paths that were seen."""

import contextlib
import copy
import inspect
import pickle
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from converted_models import (
    X,
    calibrated_plan,
    in_static_int8,
)
from helpers import sqnr
from networks import Function
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from dtype_bridge import models
from dtype_bridge.models.plans.entries import OperatorPlan
from dtype_bridge.models.static import replay
from dtype_bridge.tensors.schemes import PRESETS


def branching(self, x, path):
    y = self.other(x) if path == "other" else self.fc(x)
    return y if path == "bare" else y * x if path == "mul" else y + x


def test_another_path_names_the_place_and_what_was_expected():
    model = nn.ModuleDict({"block": Function(branching, fc=nn.Linear(4, 4), other=nn.Linear(4, 4))})
    x, run = torch.randn(3, 4), lambda model, batch: model.block(*batch)
    with pytest.warns(UserWarning, match="stay unquantized: block.other"):
        plan = calibrated_plan(model, [(x, "add")], run=run)
    one = models.convert(copy.deepcopy(model), plan)
    with pytest.raises(models.PathError, match=r"block .* at its start, add\(\) was expected"):
        one.block(x, "mul")
    assert sqnr(model.block(x, "other"), one.block(x, "other")) > 20
    expected = model.block(x, "mul")
    assert (
        sqnr(
            expected,
            models.convert(copy.deepcopy(model), plan.without("block:add#0")).block(x, "mul"),
        )
        > 30
    )
    both = models.convert(model, calibrated_plan(model, [(x, "add"), (x, "mul")], run=run))
    assert sqnr(expected, both.block(x, "mul")) > 30


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_right_gradient_or_an_error(reentrant):
    def inside(self, x):
        return checkpoint(lambda x: self.a(x) * self.b(x), x, use_reentrant=reentrant)

    x = X.clone().requires_grad_()
    with pytest.warns(UserWarning) if reentrant else torch.enable_grad():
        model = in_static_int8(Function(inside, a=nn.Linear(64, 64), b=nn.Linear(64, 64)))
    with pytest.raises(models.PathError, match="Checkpoint a whole module"):
        model(x).sum().backward()
    model.function = lambda self, x: self.a(x) * self.b(x)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, expected)


ROUNDING = OperatorPlan(activations=PRESETS["int8"], input_ranges=((0.0, 127.0),) * 2)
VALUES = torch.tensor([1.25, 2.75])


def scripted(module, paths, operators=("block:add#0",), plan=ROUNDING):
    """Each operator rounds its inputs: the first to whole numbers, the second to even ones."""
    rows = {name: (plan, 2 * index) for index, name in enumerate(operators)}
    script = replay.Script("block", tuple(map(tuple, paths)), ("add()", "mul()"), rows)
    scales = torch.tensor([[1.0, 0], [1, 0], [2, 0], [2, 0]]).view(torch.int32)
    return replay.scripted(module, script, scales)


def taking(self, x, steps):
    for step in steps:
        x = x + x if step == "+" else x * x
    return x


def test_operators_are_counted_by_kind_and_each_has_its_own_scales():
    path = ["add()", "mul()", "add()", "add()"]
    model = scripted(
        Function(lambda self, x: [x + x, x * x, x @ x, x + x, x + x]),
        [path],
        ["block:add#0", "block:add#2"],
    )
    assert [y.tolist() for y in model(VALUES)] == [
        [2, 6],
        [1.5625, 7.5625],
        9.125,
        [2.5, 5.5],
        [4, 4],
    ]


def test_an_operator_whose_input_was_constant_is_not_rounded():
    constant = replace(ROUNDING, input_ranges=((0.0, 127.0), (0.0, 0.0)))
    assert scripted(Function(taking), [["add()"]], plan=constant)(VALUES, "+").tolist() == [
        2.5,
        5.5,
    ]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("", "at its start, add() or mul() was expected, but the return came"),
        ("++", "after add() (step 1), mul() or the return was expected, but add() came"),
        ("**", "after mul() (step 1), add() was expected, but mul() came"),
        ("*++", "after add() (step 2), the return was expected, but add() came"),
        ("+**", "after mul() (step 2), the return was expected, but mul() came"),
    ],
)
def test_any_calibrated_path_may_be_taken_and_no_other(steps, message):
    model = scripted(Function(taking), [["add()"], ["add()", "mul()"], ["mul()", "add()"]])
    assert [model(VALUES, path).tolist() for path in ("+", "+*", "*+")] == [
        [2, 6],
        [4, 36],
        [4, 16],
    ]
    with pytest.raises(models.PathError, match="block took another path .*" + re.escape(message)):
        model(VALUES, steps)


def test_what_a_child_calls_is_no_step_even_if_the_child_raises():
    def forward(self, x):
        with contextlib.suppress(TypeError):
            self.child(x, None)
        return self.child(x, "+"), x + x

    model = scripted(Function(forward, child=Function(taking)), [["add()"]])
    replay.Step().attach(model.child)
    assert [y.tolist() for y in model(VALUES)] == [[2.5, 5.5], [2, 6]]
    assert model.child(VALUES, "+").tolist() == [2.5, 5.5]
    model.child.register_forward_hook(lambda *arguments: None)
    replay.Step.detach(model.child)
    assert (len(model.child._forward_pre_hooks), len(model.child._forward_hooks)) == (0, 1)


def test_a_scripted_child_has_its_own_replay():
    def forward(self, x):
        return self.child(x, "+"), x * x

    inner = scripted(
        Function(lambda self, x, steps: self.child(x, "*") + x, child=Function(taking)), [["add()"]]
    )
    model = scripted(Function(forward, child=inner), [["mul()"]], ["block:mul#0"])
    for child in inner, inner.child:
        replay.Step().attach(child)
    assert [y.tolist() for y in model(VALUES)] == [[3, 11], [1, 9]]


def test_a_cast_leaves_the_scales_and_a_move_takes_them_along():
    model = scripted(Function(taking, gain=torch.ones(1)), [["add()"]]).type(torch.float16)
    assert model(VALUES, "+").tolist() == [2, 6] and model.gain.dtype == torch.float16
    assert model.to("meta").stored_operator_scales.is_meta
    assert inspect.signature(type(model).forward) == inspect.signature(Function.forward)


def test_a_slice_of_a_scripted_sequential_runs_without_a_script():
    model = scripted(nn.Sequential(nn.Identity(), nn.Identity()), [["add()"]])
    assert model[:1](VALUES) is VALUES
    assert type(model)().append(nn.Identity())(VALUES) is VALUES


def test_a_traced_module_is_copied_and_pickled_with_its_script():
    model = scripted(fx.symbolic_trace(lambda x: x + x), [["add()"]])
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model:
        assert twin(VALUES).tolist() == [2, 6]


def test_an_old_script_loses_the_steps_that_are_no_operators():
    operators = {"block:add#0": (ROUNDING, 0)}
    old = replay.Script(
        "block", (("conv", "add()", "relu()"), ("add()",), ("bn",)), ("conv", "add()"), operators
    )
    assert copy.copy(old) == replay.Script("block", ((), ("add()",)), ("add()",), operators)


def test_version_1_kept_the_script_under_another_name():
    model = scripted(Function(taking), [["add()"]])
    model._script = vars(model).pop("_dtype_bridge_script")
    assert copy.copy(model)(VALUES, "+").tolist() == [2, 6]
    model._script = "the user's own"
    assert copy.copy(model)._script == "the user's own"


@pytest.mark.parametrize("is_compiling", [False, True])
def test_a_checkpointed_operator_refuses_its_gradient_unless_a_compiler_traces_the_recomputation(
    is_compiling, monkeypatch
):
    def forward(self, x):
        return x.detach(), "no tensor", checkpoint(lambda x: x + x, x, use_reentrant=False), x * x

    model = scripted(Function(forward), [["add()", "mul()"]], operators=[])
    monkeypatch.setattr(
        replay,
        "torch",
        SimpleNamespace(compiler=SimpleNamespace(is_compiling=lambda: is_compiling)),
    )
    *_, total, _ = model(VALUES.clone().requires_grad_())
    refused = pytest.raises(models.PathError, match="block checkpoints a part of its forward")
    with contextlib.nullcontext() if is_compiling else refused:
        total.sum().backward()
