"""How much a change to one layer moves the model's output, for all layers in one backward pass.

The model's own probabilities are sampled for labels. The sum over tokens of (the loss's gradient
at a layer's output . the change in that output)^2 is then twice the KL divergence that the change
causes, to second order. An output that is not logits is projected on random directions instead.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import tree_leaves
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, evaluating, real_rows
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.plumbing.progress import progress

ClassAxis = int | Literal["auto"] | None
_LOGITS_KEYS = "logits", "out"  # transformers' name, and that of torchvision's segmentation models.
_NEEDS_GRADIENT = "Measuring each layer takes a backward pass through the model"


def checked_class_axis(class_axis: object) -> ClassAxis:
    if class_axis is None or class_axis == "auto" or type(class_axis) is int:
        return class_axis
    raise ArgumentError(f'class_axis is an axis, "auto" or None, not {class_axis!r}.')


def _usual_class_axis(model: nn.Module, y: Tensor, output: object, is_named: bool) -> int | None:
    """Returns where the classes are, or None for an output that is not logits."""
    if not is_named:
        is_other_field = isinstance(output, Mapping) or hf.is_diffusers_model(model)
        return None if is_other_field or y.dim() > 3 else -1
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", None)
    return 1 if y.dim() > 3 and y.shape[-1] != vocabulary else -1


def main_output(
    model: nn.Module, output: object, batch: object, class_axis: ClassAxis = "auto"
) -> tuple[Tensor, bool]:
    """Returns the output as float32 rows, and whether each row is the logits of some classes."""
    fields = dict(output) if isinstance(output, Mapping) else {}
    named = [fields.get(key, getattr(output, key, None)) for key in _LOGITS_KEYS]
    leaves = [*named, *tree_leaves(fields or output)]
    floats = [y for y in leaves if isinstance(y, Tensor) and y.is_floating_point()]
    if not floats:
        raise ArgumentError(
            f"The model's output, a {type(output).__name__}, holds no floating tensor. Pass "
            "run=lambda model, batch: ... to pick one."
        )
    y = next((y for y in floats if y.dim()), floats[0])
    if class_axis == "auto":
        class_axis = _usual_class_axis(model, y, output, any(y is each for each in named))
    if class_axis is None or not y.dim():
        return real_rows(y, batch).float(), False
    if not -y.dim() <= class_axis < y.dim():
        raise ArgumentError(f"class_axis={class_axis} is no axis of an output of {tuple(y.shape)}.")
    rows = real_rows(y if y.is_nested else y.movedim(class_axis, -1), batch).float()
    return rows, rows.shape[1] > 1


def _loss(rows: Tensor, are_logits: bool, generator: torch.Generator) -> Tensor:
    """Returns the cross-entropy with sampled labels, or else a random projection of the rows."""
    if not rows.isfinite().any(1).all() or rows.isnan().any():
        raise ArgumentError("The model's output held NaN or infinity.")
    if not are_logits:
        directions = torch.randn(
            rows.shape, generator=generator, dtype=rows.dtype, device="cpu"
        ).to(rows)
        return (rows * directions).sum()
    uniform = torch.rand(len(rows), 1, generator=generator, dtype=rows.dtype, device="cpu").to(rows)
    labels = torch.searchsorted(rows.detach().softmax(1).cumsum(1), uniform)[:, 0]
    labels = labels.clamp(max=rows.shape[1] - 1)
    return torch.nn.functional.cross_entropy(rows, labels, reduction="sum")


def kl_by_module(
    survey: Survey,
    replacements: Mapping[str, Callable[..., Tensor]],
    batches: Batches,
    class_axis: ClassAxis,
) -> dict[str, float]:
    """Estimates the KL divergence, in nats a token, of replacing each module's forward alone.

    For an output that is not logits, it is half the squared error of a row instead.
    """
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
        if torch.is_inference_mode_enabled():
            raise ArgumentError(f"{_NEEDS_GRADIENT}, but it runs under torch.inference_mode().")
        torch.set_grad_enabled(True)  # It stays so until a caller's torch.no_grad() ends.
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
        anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        for module in replacements:
            hook = functools.partial(hook_gradient, module)
            layer = survey.modules[module]
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True, prepend=True))
        for batch in batches:
            output = batches.run(survey.model, batch)
            rows, are_logits = main_output(survey.model, output, batch, class_axis)
            if not rows.requires_grad:
                raise ArgumentError(
                    f"{_NEEDS_GRADIENT}, but its output is detached from the layers."
                )
            torch.autograd.grad(_loss(rows, are_logits, generator), anchor, allow_unused=True)
            del output
            tokens += len(rows)
            advance()
    batches.require_some(tokens)
    totals_by_rank = batches.gathered(totals)
    all_tokens = sum(batches.gathered(tokens))
    return {
        module: sum(of_rank[module] for of_rank in totals_by_rank) / (2 * all_tokens)
        for module in totals
    }
