"""Sets up, and takes down, what a calibrated model needs beyond its layers.

That is a script for each module whose forward makes quantized functional calls, such as `add`. The
script says which calls those are, and has the module's paths: the sequences of such calls that
calibration saw.
"""

from collections import defaultdict

import torch
from torch import nn

from dtype_bridge._compat.torch import buffers_of
from dtype_bridge.dtypes.errors import ArgumentError, naming
from dtype_bridge.models.layers.converted import Converted
from dtype_bridge.models.layers.storage import SCALES
from dtype_bridge.models.plans.entries import OperatorPlan, caller_and_kind
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.static.functions import TABLE, TracedOperator, scale_rows
from dtype_bridge.models.static.replay import (
    SCRIPT,
    CallSequence,
    Script,
    Scripted,
    Step,
    keeping_only_steps,
    scripted,
)
from dtype_bridge.models.subclasses import revert
from dtype_bridge.plumbing.module_names import parent_of, shown


def _count_inputs(operator: TracedOperator) -> int:
    """Returns how many input ranges calibration gives the operator."""
    if operator.weight is None:
        return len(operator.operands)
    takes_indices = operator.graph is None  # Only embedding_bag has a weight and no `graph`.
    return 0 if takes_indices else 1


_INPUT_COUNTS = {operator.kind: _count_inputs(operator) for operator in TABLE if operator.needs}


def _check_operator(name: str, entry: OperatorPlan, plan: Plan) -> None:
    """Raises unless the operator has been calibrated, and has a scheme without blocks."""
    module, kind = caller_and_kind(name)  # "block:add#0" gives "block" and "add".
    ranges = [span for span in entry.input_ranges if span]
    is_module_calibrated = module in plan.paths
    has_range_for_each_input = len(ranges) == _INPUT_COUNTS.get(kind)
    if not (is_module_calibrated and has_range_for_each_input):
        raise ArgumentError("Calibration gave it no ranges to be quantized with.")
    if entry.activations is None or entry.activations.block:
        raise ArgumentError(f"Operators take one scale for the tensor, not {entry.activations}.")


def _script(
    module: str, paths: tuple[CallSequence, ...], operators: dict[str, OperatorPlan]
) -> Script:
    """Returns the script of a module that calls these quantized operators.

    `paths` are the sequences of calls that calibration saw in its forward. Only the calls of these
    operators' kinds, such as "add()", are kept.
    """
    steps = {f"{kind}()" for _, kind in map(caller_and_kind, operators)}
    # The module's scales are one table, with a row for each input of each operator. An add and then
    # a cat have the first rows 0 and 2.
    with_first_row = {}
    first_row = 0
    for name, entry in operators.items():
        with_first_row[name] = entry, first_row
        first_row += len(entry.input_ranges)
    return Script(module, keeping_only_steps(paths, steps), tuple(sorted(steps)), with_first_row)


def scripts(plan: Plan, survey: Survey) -> list[Script]:
    """Returns a script for each module that has a quantized operator.

    Raises if an operator was not calibrated, or if the model lacks its module.
    """
    operators_by_caller: dict[str, dict[str, OperatorPlan]] = defaultdict(dict)
    for name, entry in plan.operators.items():
        # An operator with no scheme for its inputs stays unquantized.
        if entry.activations is not None:
            with naming(name):
                _check_operator(name, entry, plan)
            caller, _ = caller_and_kind(name)
            operators_by_caller[caller][name] = entry
    module_scripts = []
    for module, operators in operators_by_caller.items():
        if module not in survey.modules:
            raise ArgumentError(f"The plan has {shown(module)}, but the model does not.")
        module_scripts.append(_script(module, plan.paths[module], operators))
    return module_scripts


def _may_be_bypassed(module: nn.Module, parent: nn.Module) -> bool:
    """Whether it is a converted layer whose parent may read its weight and never call it.

    nn.TransformerEncoderLayer has such a fast path. Any hook on a child turns that path off.
    """
    return isinstance(module, Converted) and isinstance(parent, nn.TransformerEncoderLayer)


def set_up(survey: Survey, module_scripts: list[Script]) -> None:
    """Gives modules their scripts and scales, and hooks that mark their children's calls.

    If there is any script, every module gets the hooks, since any may be called from a scripted
    one. Otherwise only converted layers in an nn.TransformerEncoderLayer do.
    """
    for script in module_scripts:
        module = survey.modules[script.module]
        # Each operator gives a row of [scale, zero point] for each of its inputs.
        rows = [scale_rows(entry) for entry, _ in script.operators.values()]
        scales = torch.cat(rows).to(survey.device_of(script.module))
        # The module's forward runs under the script from now on, with these scales as a buffer.
        scripted(module, script, scales)
    for module, (first_name, *_) in survey.aliases.items():  # Each module once, with its names.
        parent = survey.modules[parent_of(first_name)]
        if module_scripts or _may_be_bypassed(module, parent):
            Step().attach(module)  # Its hooks keep this module's calls out of its caller's script.


def take_down(survey: Survey) -> None:
    """Undoes `set_up`."""
    for module in survey.aliases:
        Step.detach(module)
        if isinstance(module, Scripted):
            revert(module)
            vars(module).pop(SCRIPT, None)
            buffers_of(module).pop(SCALES, None)
