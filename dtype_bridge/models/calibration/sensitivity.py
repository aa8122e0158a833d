"""How much a change to one layer moves the model's output, for all layers in one backward pass.

The model's own probabilities are sampled for labels. The sum over tokens of (the loss's gradient
at a layer's output . the change in that output)^2 is then twice the KL divergence that the change
causes, to second order. An output that is not logits is projected on random directions instead.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import tree_leaves
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, evaluating, real_rows
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.progress import progress


def main_output(output: Any, batch: Any) -> tuple[Tensor, bool]:
    """The output as float32 rows, and whether they are logits. A bare tensor is taken for them."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    leaves = [named, *tree_leaves(dict(output) if isinstance(output, Mapping) else output)]
    floats = [y for y in leaves if isinstance(y, Tensor) and y.is_floating_point()]
    if not floats:
        raise ArgumentError(
            f"The model's output, a {type(output).__name__}, holds no floating tensor. Pass "
            "run=lambda model, batch: ... to pick one."
        )
    rows = real_rows(next((y for y in floats if y.dim()), floats[0]), batch).float()
    return rows, rows.shape[1] > 1 and (named is not None or not isinstance(output, Mapping))


def _loss(rows: Tensor, are_logits: bool, generator: torch.Generator) -> Tensor:
    if not rows.isfinite().any(1).all() or rows.isnan().any():
        raise ArgumentError("The model's output held NaN or infinity.")
    if not are_logits:
        return (rows * torch.randn(rows.shape, generator=generator, device="cpu").to(rows)).sum()
    chance = torch.rand(len(rows), 1, generator=generator, device="cpu").to(rows)
    labels = torch.searchsorted(rows.detach().softmax(1).cumsum(1), chance)[:, 0]
    return torch.nn.functional.cross_entropy(
        rows, labels.clamp(max=rows.shape[1] - 1), reduction="sum"
    )


def damages(
    survey: Survey, rivals: Mapping[str, Sequence[Callable[..., Any]]], batches: Batches
) -> dict[str, list[float]]:
    """The harm, in nats a token, of each function that might replace a module's forward."""
    totals = {module: [0.0] * len(functions) for module, functions in rivals.items()}
    generator, tokens = torch.Generator().manual_seed(0), 0

    def score(module: str, args: Any, kwargs: Any, exact: Tensor, grad: Tensor) -> None:
        is_image = hasattr(survey.modules[module], "kernel_size")
        for index, rival in enumerate(rivals[module]):
            effect = grad.float() * (rival(*args, **kwargs).float() - exact.float())
            by_token = effect.flatten(1 if is_image else -1).sum(-1)
            totals[module][index] += float(by_token.square().sum())

    def tap(module: str, layer: Any, args: Any, kwargs: Any, output: Any) -> Any:
        if not (
            isinstance(output, Tensor) and output.is_floating_point() and torch.is_grad_enabled()
        ):
            return output
        tapped = output + anchor.to(output)
        kept = [x.detach().clone() if isinstance(x, Tensor) else x for x in args]
        tapped.register_hook(functools.partial(score, module, kept, kwargs, output.detach()))
        return tapped

    with (
        evaluating(survey.model),
        torch.enable_grad(),
        contextlib.ExitStack() as hooks,
        progress("Measuring", batches.steps(1)) as advance,
    ):
        anchor = torch.zeros((), device="cpu", requires_grad=True)  # Spares the weights' gradients.
        for module in rivals:
            hook, layer = functools.partial(tap, module), survey.modules[module]
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True, prepend=True))
        for batch in batches:
            rows, are_logits = main_output(batches.run(survey.model, batch), batch)
            if rows.requires_grad:
                torch.autograd.grad(_loss(rows, are_logits, generator), anchor, allow_unused=True)
            tokens += len(rows)
            advance()
    batches.require_some(tokens)
    everyone, count = batches.gathered(totals), 2 * sum(batches.gathered(tokens))
    return {
        module: [
            sum(of_ranks) / count for of_ranks in zip(*[t[module] for t in everyone], strict=True)
        ]
        for module in totals
    }
