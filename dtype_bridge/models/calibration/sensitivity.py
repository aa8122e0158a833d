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
from torch import Tensor, nn

from dtype_bridge._compat.torch import tree_leaves
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, evaluating, real_rows
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.progress import progress


def main_output(output: object, batch: object) -> tuple[Tensor, bool]:
    """Returns the output as float32 rows, and whether they are logits, as a bare tensor's are."""
    if isinstance(output, Mapping):
        logits = output.get("logits")
        leaves = tree_leaves(dict(output))
    else:
        logits = getattr(output, "logits", None)
        leaves = tree_leaves(output)
    floats = [y for y in (logits, *leaves) if isinstance(y, Tensor) and y.is_floating_point()]
    if not floats:
        raise ArgumentError(
            f"The model's output, a {type(output).__name__}, holds no floating tensor. Pass "
            "run=lambda model, batch: ... to pick one."
        )
    first_with_axes = next((y for y in floats if y.dim()), floats[0])
    rows = real_rows(first_with_axes, batch).float()
    may_be_logits = logits is not None or not isinstance(output, Mapping)
    return rows, may_be_logits and rows.shape[1] > 1


def _loss(rows: Tensor, are_logits: bool, generator: torch.Generator) -> Tensor:
    """Returns the cross-entropy with sampled labels, or else a random projection of the rows."""
    if not rows.isfinite().any(1).all() or rows.isnan().any():
        raise ArgumentError("The model's output held NaN or infinity.")
    if not are_logits:
        directions = torch.randn(rows.shape, generator=generator, device="cpu").to(rows)
        return (rows * directions).sum()
    uniform = torch.rand(len(rows), 1, generator=generator, device="cpu").to(rows)
    labels = torch.searchsorted(rows.detach().softmax(1).cumsum(1), uniform)[:, 0]
    labels = labels.clamp(max=rows.shape[1] - 1)
    return torch.nn.functional.cross_entropy(rows, labels, reduction="sum")


def kl_by_module(
    survey: Survey, replacements: Mapping[str, Callable[..., Tensor]], batches: Batches
) -> dict[str, float]:
    """Estimates the KL divergence, in nats a token, of replacing each module's forward alone."""
    if not replacements:
        return {}
    totals = dict.fromkeys(replacements, 0.0)
    generator = torch.Generator().manual_seed(0)
    tokens = 0

    def add_effect(
        module: str, args: Sequence[Any], kwargs: dict[str, Any], exact: Tensor, grad: Tensor
    ) -> None:
        change = replacements[module](*args, **kwargs).float() - exact.float()
        effect = grad.float() * change
        is_image = hasattr(survey.modules[module], "kernel_size")
        by_token = effect.flatten(1 if is_image else -1).sum(-1)
        totals[module] += float(by_token.square().sum())

    def hook_gradient(
        module: str, layer: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], output: object
    ) -> object:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        if not torch.is_grad_enabled():
            return output
        hooked = output + anchor.to(output)
        saved_args = [x.detach().clone() if isinstance(x, Tensor) else x for x in args]
        hooked.register_hook(
            functools.partial(add_effect, module, saved_args, kwargs, output.detach())
        )
        return hooked

    with (
        evaluating(survey.model),
        torch.enable_grad(),
        contextlib.ExitStack() as hooks,
        progress("Measuring", batches.steps(1)) as advance,
    ):
        # This zero is added to every output. Its gradient needs theirs, and none of the weights'.
        anchor = torch.zeros((), device="cpu", requires_grad=True)
        for module in replacements:
            hook = functools.partial(hook_gradient, module)
            layer = survey.modules[module]
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True, prepend=True))
        for batch in batches:
            rows, are_logits = main_output(batches.run(survey.model, batch), batch)
            if rows.requires_grad:
                torch.autograd.grad(_loss(rows, are_logits, generator), anchor, allow_unused=True)
            tokens += len(rows)
            advance()
    batches.require_some(tokens)
    totals_by_rank = batches.gathered(totals)
    all_tokens = sum(batches.gathered(tokens))
    return {
        module: sum(of_rank[module] for of_rank in totals_by_rank) / (2 * all_tokens)
        for module in totals
    }
