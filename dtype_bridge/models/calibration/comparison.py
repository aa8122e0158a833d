"""compare: how far a converted model is from the one that it came from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, Run, call, evaluating
from dtype_bridge.models.calibration.meter import decibels
from dtype_bridge.models.calibration.sensitivity import damages, main_output
from dtype_bridge.models.plans.entries import shown
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan_table import lined_up
from dtype_bridge.models.progress import progress

_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Comparison:
    kl: float  # In nats a token. It and `top1` are NaN for an output of one number a token.
    top1: float  # The share of tokens for which both models rank the same class first.
    sqnr: float  # Of the outputs, in decibels.
    layers: dict[str, float]  # The KL that each layer alone is estimated to cause, worst first.

    def __repr__(self) -> str:
        ranked = ["n/a"] * 2 if math.isnan(self.top1) else [f"{self.kl:.4f}", f"{self.top1:.1%}"]
        summary = [["KL", "top-1", "SQNR"], [*ranked, f"{self.sqnr:.1f} dB"]]
        total, worst = sum(self.layers.values()), list(self.layers.items())[:_SHOWN]
        rows = [[shown(name), f"{kl:.2g}", f"{kl / total:.1%}"] for name, kl in worst if kl]
        tables = [summary, *[[["layer", "KL alone", "share"], *rows]] * bool(rows)]
        return "\n\n".join(map(lined_up, tables))


def _sums(exact: torch.Tensor, other: torch.Tensor) -> list[float]:
    if exact.shape != other.shape:
        raise ArgumentError(
            f"The outputs differ in shape: rows of {tuple(exact.shape)} and {tuple(other.shape)}."
        )
    other, masked = other.to(exact.device), exact == -torch.inf
    expected, found = exact.log_softmax(1), other.log_softmax(1)
    kl = (expected.exp() * (expected - found)).masked_fill_(masked, 0).sum(1)
    energies = [x.masked_fill(masked, 0).square().sum(1) for x in (exact, exact - other)]
    agreed = exact.argmax(1) == other.argmax(1)
    if exact.shape[1] == 1:  # With no classes to rank, any two models would agree perfectly.
        kl = agreed = torch.tensor(math.nan)
    return [len(exact), *[float(x.double().sum()) for x in (kl, agreed, *energies)]]


def compare(
    reference: nn.Module,
    model: nn.Module,
    batches: Iterable[Any],
    *,
    layers: bool = True,
    run: Run = call,
    across_ranks: bool = True,
) -> Comparison:
    """Runs both models in eval mode. The batches are as in `calibrate`.

    The output's `logits` are compared, or else its first floating tensor, with the classes along
    the last axis. Finding the `layers` that hurt most takes a backward pass through the reference.
    """
    wide, narrow = Survey(reference), Survey(model)
    if reference is model:
        raise ArgumentError(
            "These are the same model, since convert works in place. Convert a copy.deepcopy of it."
        )
    given, found = Batches(reference, batches, run, across_ranks), []
    with evaluating(reference, model), progress("Comparing", given.steps(1)) as advance:
        for batch in given:
            found.append(_sums(*[main_output(run(m, batch), batch)[0] for m in (reference, model)]))
            advance()
    given.require_some(sum(int(row[0]) for row in found))
    columns = zip(*[row for of_rank in given.gathered(found) for row in of_rank], strict=True)
    tokens, kl, agreed, signal, noise = map(sum, columns)
    shared = [entry.module for name, entry in narrow.layers.items() if name in wide.layers]
    rivals = {module: [narrow.modules[module].forward] for module in shared if layers}
    harm = (
        {module: one for module, (one,) in damages(wide, rivals, given).items()} if rivals else {}
    )
    ranked = dict(sorted(harm.items(), key=lambda item: -item[1]))
    return Comparison(max(kl / tokens, 0.0), agreed / tokens, decibels(signal, noise), ranked)
