"""Finds the scales that even out layers' inputs, and folds them into the modules before.

A source is a norm or a linear layer whose output is divided by a scale for each channel. Its
readers are the linear layers that take that output, and their weights are multiplied by the scale.
A Flow records which source fed each layer in the runs. The survey lists the model's modules.
"""

import typing
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.models.calibration.flow import Flow, FlowObserver
from dtype_bridge.models.calibration.runner import Runner, Stage
from dtype_bridge.models.calibration.smoothing_check import SmoothingCheck
from dtype_bridge.models.layers.smoothing import Smoothing, combined
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.plumbing.linked_sets import linked_sets
from dtype_bridge.plumbing.module_names import joined
from dtype_bridge.plumbing.progress import progress

_MAX_SCALE = 64.0  # And its inverse. More could take a float16 tensor out of its range.


def _balancing_scale(survey: Survey, readers: list[str], input_squares: Tensor) -> Tensor:
    """Returns the scale that gives each channel's inputs and weights the same mean square.

    `readers` are the layers that take the input, and `input_squares` is its sum of squares for each
    channel. The scales have a geometric mean of 1 before they are clamped, and a channel whose
    inputs or weights are all zero gets 1.
    """
    weight_squares = torch.zeros_like(input_squares)
    for name in readers:
        out_axes = survey.layers[name].out_axes  # (0,) for a Linear's [outputs, inputs].
        by_input_channel = _weight_of(survey, name).float().square().sum(out_axes)
        weight_squares += by_input_channel.to(input_squares)
    # inputs / scale^2 = weights * scale^2, so the scale is the fourth root of their ratio.
    logarithm = (input_squares / weight_squares).log() / 4
    is_measured = logarithm.isfinite()
    centered = logarithm - logarithm[is_measured].mean()
    return centered.masked_fill(~is_measured, 0).exp().clamp(1 / _MAX_SCALE, _MAX_SCALE)


class _ScaleGroup(NamedTuple):
    """The modules that have to agree on one scale for each channel. Tied layers make it larger."""

    sources: list[str]
    readers: list[str]


def _holders(survey: Survey) -> dict[int, list[str]]:
    """Returns the modules that hold each parameter, by its identity."""
    holders = defaultdict(list)
    for module, (name, *_) in survey.aliases.items():  # A module goes by its first name.
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)].append(name)
    return holders


class _Member(NamedTuple):
    """A module in a group. A linear layer can be a reader in one group and a source in another."""

    role: Literal["source", "reader"]
    name: str


def _links(survey: Survey, flow: Flow) -> list[list[_Member]]:
    """Returns lists of modules, each of which has to use one scale. The lists may overlap.

    A linear layer is listed with the modules that fed it, as q_proj is with input_layernorm.
    Modules that share a parameter are listed twice: together as readers, and together as sources.
    """
    links = []
    for layer, sources in flow.sources.items():
        named_sources = sorted(source for source in sources if source is not None)
        source_members = [_Member("source", name) for name in named_sources]
        links.append([_Member("reader", layer), *source_members])
    for holders in _holders(survey).values():
        if len(holders) > 1:
            links.append([_Member("reader", name) for name in holders])
            links.append([_Member("source", name) for name in holders])
    return links


def _scale_groups(survey: Survey, flow: Flow) -> list[_ScaleGroup]:
    """Returns the groups of modules that must share a scale.

    For example, input_layernorm is the source of a group whose readers are q_proj, k_proj and
    v_proj. Modules that share a parameter are in one group too.
    """
    groups = []
    for members in linked_sets(_links(survey, flow)):  # It merges the lists that share a member.
        sources = [member.name for member in members if member.role == "source"]
        readers = [member.name for member in members if member.role == "reader"]
        if sources and readers:
            groups.append(_ScaleGroup(sources, readers))
    return groups


def _reads_only_sources(reader: str, flow: Flow) -> bool:
    """Returns whether the layer ran, and each of its inputs came from a source."""
    # `flow.sources` has what fed each linear layer that ran. None stands for any other tensor.
    return reader in flow.sources and None not in flow.sources[reader]


def _can_divide_output(source: str, flow: Flow) -> bool:
    """Returns whether the module's output can be divided by a scale, through its parameters.

    It must have run as a linear layer or as a norm of a known form, and fed only linear layers.
    """
    if source in flow.escaped:  # Something other than a linear layer took its output.
        return False
    ran_as_linear = source in flow.sources  # Its keys are the linear layers that ran.
    # A norm has an offset if it was seen to multiply by weight + offset.
    ran_as_known_norm = flow.offsets.get(source) is not None
    return ran_as_linear or ran_as_known_norm


def _must_stay(name: str, survey: Survey, flow: Flow, fixed: Container[str]) -> bool:
    """Returns whether a module's parameters are in `fixed`, or something else depends on them."""
    parameters = survey.modules[name].named_parameters(recurse=False)
    is_fixed = any(joined(name, attribute) in fixed for attribute, _ in parameters)
    # A peft adapter reads the same input. If it is inactive now, the runs did not show that.
    has_adapter = name.endswith("base_layer")
    is_used_elsewhere = name in flow.read
    return is_fixed or has_adapter or is_used_elsewhere


def _can_be_smoothed(group: _ScaleGroup, survey: Survey, flow: Flow, fixed: Container[str]) -> bool:
    """Returns whether the runs showed that a scale can be folded into the group's parameters.

    The readers must take only the outputs of sources, and those outputs must go nowhere else. No
    parameter of the group may be used outside its module, or be named in `fixed`.
    """
    if not all(_reads_only_sources(name, flow) for name in group.readers):
        return False
    if not all(_can_divide_output(name, flow) for name in group.sources):
        return False
    members = [*group.sources, *group.readers]
    return not any(_must_stay(name, survey, flow, fixed) for name in members)


def _weight_of(survey: Survey, name: str) -> Tensor:
    return typing.cast(Tensor, survey.modules[name].weight).detach()


def _norm_weight_dividing_by(weight: Tensor, offset: float, scale: Tensor) -> Tensor:
    """Returns the new weight that divides a norm's output by `scale`.

    The norm multiplies by weight + offset, where the offset is 0, or 1 as in Gemma.
    """
    return (weight.float() + offset) / scale.to(weight.device) - offset


def _rounded_norm_weight_and_scale(
    weight: Tensor, offset: float, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns a norm's weight with the scale folded in, and the scale that this really applies.

    The two scales differ slightly, since the new weight is rounded so that bfloat16 holds it.
    A channel keeps its weight, and gets the scale 1, if float16 cannot hold the new weight too, or
    if its scale would not be positive and finite.
    """
    new_weight = _norm_weight_dividing_by(weight, offset, scale).bfloat16().float()
    actual_scale = (weight.float() + offset) / (new_weight + offset)
    has_valid_scale = actual_scale.isfinite() & (actual_scale > 0)
    fits_float16 = new_weight.half() == new_weight
    is_usable = has_valid_scale & fits_float16
    return torch.where(is_usable, new_weight, weight), torch.where(is_usable, actual_scale, 1)


def _norm_offsets(group: _ScaleGroup, flow: Flow) -> dict[str, float]:
    """Returns the offset of each source that is a norm, which multiplies by weight + offset."""
    offsets = {}
    for name in group.sources:
        offset = flow.offsets.get(name)
        if offset is not None:
            offsets[name] = offset
    return offsets


def _folded_into_norms(
    survey: Survey, norm_offsets: Mapping[str, float], scale: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the norms' weights that divide their outputs, and the scale that they really apply.

    The rounding of the first norm's weight adjusts the scale, which all other modules must use.
    """
    new_weights: dict[str, Tensor] = {}
    for name, offset in norm_offsets.items():
        weight = _weight_of(survey, name)
        is_first_norm = not new_weights
        if is_first_norm:
            new_weight, scale = _rounded_norm_weight_and_scale(weight, offset, scale)
        else:
            new_weight = _norm_weight_dividing_by(weight, offset, scale)
        new_weights[joined(name, "weight")] = new_weight
    return new_weights, scale


def _smoothing_of(group: _ScaleGroup, survey: Survey, flow: Flow) -> Smoothing:
    """Returns the changes that divide the sources' outputs and multiply the readers' weights.

    Nothing is applied yet. A norm's new weight goes in `replacements`, and `multiply` only notes a
    factor for any other parameter.
    """
    smoothing = Smoothing()
    input_squares = torch.stack([flow.input_squares[name] for name in group.readers]).sum(0)
    device = survey.device_of(group.readers[0])
    wanted_scale = _balancing_scale(survey, group.readers, input_squares.to(device))
    # Divide the sources' outputs: by the norms' weights, then by linear weights and all biases.
    norm_offsets = _norm_offsets(group, flow)
    norm_weights, scale = _folded_into_norms(survey, norm_offsets, wanted_scale)
    smoothing.replacements.update(norm_weights)
    for name in group.sources:
        if name not in norm_offsets:  # A linear layer.
            # For a Linear's [outputs, inputs], this is [outputs, 1].
            by_output_channel = scale.unsqueeze(survey.layers[name].in_axis)
            smoothing.multiply(joined(name, "weight"), 1 / by_output_channel)
        if parameters_of(survey.modules[name]).get("bias") is not None:
            smoothing.multiply(joined(name, "bias"), 1 / scale)
    # Multiply the readers' weights. For a Linear, the scale is broadcast as [1, inputs].
    for name in group.readers:
        smoothing.input_scales[name] = scale
        by_input_channel = scale.unsqueeze(survey.layers[name].out_axes[0])
        smoothing.multiply(joined(name, "weight"), by_input_channel)
    return smoothing


def _observed_flow(runner: Runner, observer: FlowObserver) -> Flow:
    """Runs the batches once, and returns which source fed each layer on any rank."""
    with progress("Smoothing", runner.batches.steps(passes=1)) as advance:
        runner.run([observer], advance)
    flow = Flow()
    for of_rank in runner.batches.gathered(observer.flow):
        flow.merge(of_rank)
    return flow


def find_smoothing(
    stage: Stage, layers: Mapping[str, LayerPlan], fixed: Container[str], through_products: bool
) -> tuple[Smoothing, list[str]]:
    """Returns the smoothing for these layers, and the sources whose smoothing failed its check.

    `fixed` names the parameters that have to stay as they are. With `through_products`, a scale may
    pass through an elementwise product, as in act(gate) * up. The model is not changed.
    """
    runner = stage.runner
    survey = runner.survey
    observer = FlowObserver(stage, through_products)
    flow = _observed_flow(runner, observer)

    candidates = {}  # The smoothing of each group, under the name of its first source.
    for group in _scale_groups(survey, flow):
        is_wanted = any(name in layers and layers[name].is_quantized for name in group.readers)
        if is_wanted and _can_be_smoothed(group, survey, flow, fixed):
            candidates[group.sources[0]] = _smoothing_of(group, survey, flow)
    if not candidates:
        return Smoothing(), []
    # The check runs only the batches that were the first to reach a source.
    check_runner = Runner(survey, runner.batches.only(observer.check_batches))
    check = SmoothingCheck(check_runner, flow.epsilon, max_bytes=stage.spare_bytes)
    failed = check.failures(candidates)
    passed = [smoothing for name, smoothing in candidates.items() if name not in failed]
    return combined(passed), failed
