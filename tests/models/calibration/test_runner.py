import dataclasses
import functools
import types
from types import SimpleNamespace

import pytest
import torch
from networks import Function
from small_runs import runner_of
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration import runner
from dtype_bridge.models.calibration.runner import (
    FunctionCall,
    Observer,
    StopRun,
    require_ordinary,
    require_weights,
    tensors_in,
    tensors_inside,
)
from dtype_bridge.models.plans.inventory import Survey


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def test_tensors_are_found_in_any_object_but_not_in_modules_or_functions():
    tensors = [torch.tensor(n) for n in range(6)]
    library = types.ModuleType("library")
    library.constant = torch.tensor(9)
    output = [nn.Linear(1, 1), library, tensors[0], tensors[0], {"a": (tensors[1], {tensors[2]})}]
    output += [output, Slotted(tensors[3]), SimpleNamespace(inner=[tensors[4], "text"]), tensors[5]]
    assert sorted(map(int, tensors_inside(output))) == list(range(6))
    assert tensors_in([tensors[0], {"a": (tensors[1], 7)}, Slotted(tensors[3])]) == tensors[:2]


def test_a_function_call_has_a_name_and_its_tensors():
    x, y = torch.tensor(1), torch.tensor(2)
    call = FunctionCall(torch.add, (x, 3), {"other": y})
    assert (call.name, call.inputs) == ("add", [x, y])
    assert FunctionCall(functools.partial(torch.add), (), {}).name == ""


class Diary(Observer):
    """It computes with torch in each method, which nobody may see."""

    modules = ("inner",)

    def __init__(self, watches_functions=True):
        self.watches_functions = watches_functions
        self.events = []

    def before_batch(self, batch):
        self.events.append(("batch", batch.item()))

    def before_module(self, call):
        self.events.append((call.name, call.args[0].item(), call.batch.item()))
        call.module(torch.zeros(()))

    def after_module(self, call, output):
        self.events.append(("gave", None if output is None else output.item()))
        return output

    def before_function(self, call):
        self.events.append((call.name, call.args[0].item()))

    def after_function(self, call, output):
        self.events.append(("result", output.item()))
        return output

    def after_batch(self, output):
        self.events.append(("output", None if output is None else output.item()))


def negating(inner=lambda self, x: x.square()):
    return Function(lambda self, x: self.inner(x.neg()), inner=Function(inner))


def test_an_observer_hears_of_each_step_in_order_and_not_of_its_own():
    model, watching, deaf = negating(), Diary(), Diary(watches_functions=False)
    steps = []
    runner_of(model, [torch.tensor(3.0)] * 2).run([watching, deaf], lambda: steps.append(1))
    assert watching.events == 2 * [
        ("batch", 3),
        ("neg", 3),
        ("result", -3),
        ("inner", -3, 3),
        ("square", -3),
        ("result", 9),
        ("gave", 9),
        ("output", 9),
    ]
    assert deaf.events == 2 * [("batch", 3), ("inner", -3, 3), ("gave", 9), ("output", 9)]
    assert len(steps) == 2 and not model.inner._forward_hooks and not model.inner._forward_pre_hooks


def test_an_observer_may_replace_arguments_and_outputs():
    class Meddler(Observer):
        modules = ("inner",)
        watches_functions = True

        def before_module(self, call):
            call.args, call.kwargs = (), {"x": call.args[0] * 2}

        def after_function(self, call, output):
            return output + 1

        def after_module(self, call, output):
            return output * 10

    diary = Diary()
    diary.modules, diary.before_function = (), lambda call: None
    runner_of(negating(), [torch.tensor(3.0)]).run([Observer(), Meddler(), diary])
    assert diary.events[-1] == ("output", (((-3 + 1) * 2) ** 2 + 1) * 10)


@pytest.mark.parametrize("watches", [False, True])
def test_a_plain_observer_changes_nothing_and_watches_functions_only_if_it_asks(watches):
    plain, diary, heard = Observer(), Diary(watches_functions=False), []
    plain.modules, plain.before_function = ("inner",), heard.append
    if watches:
        plain.watches_functions = True
    runner_of(negating(), [torch.tensor(3.0)]).run([plain, diary])
    assert diary.events[-1] == ("output", 9) and len(heard) == (2 if watches else 0)


@pytest.mark.parametrize(("is_first", "expected"), [(False, 10), (True, 9)])
def test_an_observer_may_see_an_output_before_the_users_hooks(is_first, expected):
    model, diary = negating(), Diary(watches_functions=False)
    model.inner.register_forward_hook(lambda module, args, output: output + 1)
    if is_first:
        diary.sees_output_first = True
    runner_of(model, [torch.tensor(3.0)]).run([diary])
    assert diary.events[-2:] == [("gave", expected), ("output", 10)]


def test_a_stopped_run_gives_none_and_the_next_batch_runs():
    def stopping(self, x):
        if x == -3:
            raise StopRun
        return x

    diary = Diary(watches_functions=False)
    runner_of(negating(stopping), [torch.tensor(3.0), torch.tensor(4.0)]).run([diary])
    ends = [event for event in diary.events if event[0] in ("gave", "output")]
    assert ends == [("gave", None), ("output", None), ("gave", -4), ("output", -4)]


def test_a_run_is_in_eval_mode_and_has_gradients_only_on_request():
    modes = []
    model = Function(lambda self, x: modes.append((self.training, torch.is_grad_enabled()))).train()
    runner_of(model, [1]).run([])
    runner_of(model, [1]).run([], with_gradients=True)
    assert modes == [(False, False), (False, True)] and model.training


def test_a_run_of_no_batches_is_an_error():
    with pytest.raises(db.ArgumentError, match="at least one batch"):
        runner_of(negating(), []).run([])


def test_the_parts_of_a_pipeline_are_outermost_too():
    assert runner_of(nn.ModuleDict({"unet": nn.ReLU()}), []).outermost == ["", "unet"]
    assert runner_of(nn.Sequential(nn.ReLU()), []).outermost == [""]


def test_a_stage_may_hold_256_mib_at_the_least():
    assert runner.MIN_SPARE_BYTES / 1024 / 1024 == 256


def test_weights_on_the_meta_device_or_on_disk_are_refused():
    survey = Survey(nn.Linear(3, 3))
    survey.places = {survey.model: SimpleNamespace(is_on_disk=False)}
    require_weights(survey)
    survey.places[survey.model].is_on_disk = True
    for each in survey, Survey(nn.Linear(3, 3, device="meta")):
        with pytest.raises(db.ArgumentError, match="needs real weights"):
            require_weights(each)


def test_shards_are_refused_unless_fsdp_gathers_them(monkeypatch):
    model = nn.Sequential(nn.Linear(3, 3))
    monkeypatch.setattr(runner, "is_dtensor", lambda parameter: True)
    with pytest.raises(db.ArgumentError, match="tensor parallelism has cut"):
        require_weights(Survey(model))
    monkeypatch.setattr(runner, "is_managed_by_fsdp", lambda layer: layer is model[0])
    require_weights(Survey(model))


def test_a_converted_model_is_refused():
    model = nn.Sequential(nn.Linear(3, 3))
    require_ordinary(Survey(model))
    with pytest.raises(db.ArgumentError, match="restore it first"):
        require_ordinary(Survey(models.convert(model, "fp8")))
