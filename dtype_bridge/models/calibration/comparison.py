"""compare: how far a converted model is from the one that it came from."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, Run, call, copied, evaluating
from dtype_bridge.models.calibration.outputs import (
    ClassAxis,
    checked_class_axis,
    decibels,
    main_output,
)
from dtype_bridge.models.calibration.runner import Runner, require_weights
from dtype_bridge.models.calibration.sensitivity import kl_by_module
from dtype_bridge.models.layers.storage import layer_plans_of
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.plumbing.progress import progress
from dtype_bridge.plumbing.tables import aligned_text, titles

_LAYERS_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Comparison:
    kl: float  # In nats a token. It and `top1` are NaN for an output that has no classes.
    top1: float  # The share of tokens for which both models rank the same class first.
    sqnr: float  # Of the outputs, in decibels.
    layers: dict[str, float]  # The KL that each layer alone is estimated to cause, worst first.

    def _summary_table(self) -> str:
        if math.isnan(self.top1):
            kl = top1 = "n/a"
        else:
            kl = f"{self.kl:.4f}"
            top1 = f"{self.top1:.1%}"
        return aligned_text([["KL", "top-1", "SQNR"], [kl, top1, f"{self.sqnr:.1f} dB"]])

    def _worst_layer_rows(self) -> list[list[str]]:
        """Returns the name, the error and the share of each of the worst layers with an error."""
        total = sum(self.layers.values())
        worst = list(self.layers.items())[:_LAYERS_SHOWN]
        return [[shown(name), f"{kl:.2g}", f"{kl / total:.1%}"] for name, kl in worst if kl]

    def __repr__(self) -> str:
        """Returns a table of the three figures, and one of the worst layers if any has an error."""
        summary = self._summary_table()
        rows = self._worst_layer_rows()
        if not rows:
            return summary
        measure = "error alone" if math.isnan(self.top1) else "KL alone"
        by_layer = aligned_text([["layer", measure, "share"], *rows])
        return f"{summary}\n\n{by_layer}"


class _TokenSums(NamedTuple):
    tokens: int
    kl: float
    agreed: float  # The tokens for which both models rank the same class first.
    signal: float  # The sum of the squares of the exact outputs.
    noise: float  # The sum of the squares of the errors.


def _total(by_token: Tensor) -> float:
    return float(by_token.double().sum())


def _token_sums(exact: Tensor, approximate: Tensor, are_logits: bool) -> _TokenSums:
    """Compares the two models' outputs for one batch, each as [tokens, classes].

    Unless they `are_logits`, only the signal and the noise are summed, and the KL divergence and
    the agreement are NaN. Raises if the shapes differ.
    """
    if exact.shape != approximate.shape:
        raise ArgumentError(
            f"The outputs differ in shape: rows of {tuple(exact.shape)} and "
            f"{tuple(approximate.shape)}."
        )
    approximate = approximate.to(exact.device)
    masked = exact == -torch.inf  # Classes whose exact logit is -inf are left out of the sums.
    tokens = len(exact)
    signal = _total(exact.masked_fill(masked, 0).square().sum(1))
    noise = _total((exact - approximate).masked_fill(masked, 0).square().sum(1))
    if not are_logits:  # With no classes to rank, any two models would agree perfectly.
        return _TokenSums(tokens, kl=math.nan, agreed=math.nan, signal=signal, noise=noise)
    log_p = exact.log_softmax(1)
    log_q = approximate.log_softmax(1)
    kl_terms = log_p.exp() * (log_p - log_q)
    kl = _total(kl_terms.masked_fill_(masked, 0).sum(1))
    agreed = _total(exact.argmax(1) == approximate.argmax(1))
    return _TokenSums(tokens, kl, agreed, signal, noise)


def _compare_batch(
    reference: nn.Module, model: nn.Module, batch: object, run: Run, class_axis: ClassAxis
) -> _TokenSums:
    """Runs both models on a batch. Logits are large, so only the sums outlive this call."""
    # The reference gets a copy, since a model may write to its input.
    exact, are_logits = main_output(reference, run(reference, copied(batch)), batch, class_axis)
    # This takes the reference too, so that both outputs are read as rows in the same way.
    approximate, _ = main_output(reference, run(model, batch), batch, class_axis)
    return _token_sums(exact, approximate, are_logits)


def _added_up(by_rank: list[list[_TokenSums]]) -> _TokenSums:
    """Returns the totals over all the batches of all the ranks."""
    by_batch = [sums for of_rank in by_rank for sums in of_rank]
    return _TokenSums(
        tokens=sum(sums.tokens for sums in by_batch),
        kl=sum(sums.kl for sums in by_batch),
        agreed=sum(sums.agreed for sums in by_batch),
        signal=sum(sums.signal for sums in by_batch),
        noise=sum(sums.noise for sums in by_batch),
    )


def _worst_layers(
    reference: Survey, converted: Survey, batches: Batches, class_axis: ClassAxis
) -> dict[str, float]:
    """Returns the KL divergence that each converted layer causes alone, largest first.

    A converted layer that no batch reached is left out, with a warning.
    """
    # A survey has an entry for each weight, and `entry.module` names the module that holds it.
    replacements = {
        entry.module: converted.modules[entry.module]
        for name, entry in converted.layers.items()
        if name in reference.layers
    }
    kl = kl_by_module(Runner(reference, batches), replacements, class_axis)
    # `replacements` has the unconverted layers too. For those, `layer_plans_of` is empty.
    unmeasured = [
        name for name in replacements if name not in kl and layer_plans_of(replacements[name])
    ]
    if unmeasured:
        message = f"No batch reached these layers, so their error is unknown: {titles(unmeasured)}."
        warnings.warn(message, stacklevel=3)
    return dict(sorted(kl.items(), key=lambda item: -item[1]))


def compare(
    reference: nn.Module,
    model: nn.Module,
    batches: Iterable[Any],
    *,
    layers: bool = True,
    class_axis: ClassAxis = "auto",
    run: Run = call,
    across_ranks: bool = True,
) -> Comparison:
    """Runs both models in eval mode, and returns how far apart their outputs are.

    The output's `logits` are compared, or else its first floating tensor. `class_axis` is where its
    classes are, or None if it has none. Finding the `layers` that hurt most takes a backward pass
    through the reference. The batches are as in `calibrate`.
    """
    reference_survey = Survey(reference)
    model_survey = Survey(model)
    if reference is model:
        raise ArgumentError(
            "These are the same model, since convert works in place. Convert a copy.deepcopy of it."
        )
    class_axis = checked_class_axis(class_axis)
    require_weights(reference_survey)  # Raises if a weight is meta, on disk or a shard.
    replayable = Batches(reference, batches, run, across_ranks)
    this_ranks_sums = []
    with evaluating(reference, model), progress("Comparing", replayable.steps(passes=1)) as advance:
        for batch in replayable:
            this_ranks_sums.append(_compare_batch(reference, model, batch, run, class_axis))
            advance()
    # This raises if no rank had a token.
    replayable.require_some(sum(sums.tokens for sums in this_ranks_sums))

    total = _added_up(replayable.gathered(this_ranks_sums))
    kl = max(total.kl / total.tokens, 0.0)  # Rounding can take it just under 0.
    top1 = total.agreed / total.tokens
    sqnr = decibels(total.signal, total.noise)
    worst = _worst_layers(reference_survey, model_survey, replayable, class_axis) if layers else {}
    return Comparison(kl=kl, top1=top1, sqnr=sqnr, layers=worst)
