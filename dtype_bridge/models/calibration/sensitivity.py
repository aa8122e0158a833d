"""How much a change to one layer moves the model's output, for all layers in one backward pass.

The model's own probabilities are sampled for labels. The sum over tokens of (the loss's gradient
at a layer's output . the change in that output)^2 is then twice the KL divergence that the change
causes, to second order. An output that is not logits is projected on random directions instead.

A replacement is a converted copy of a layer, and its effect is that sum. An entry is a weight's
LayerPlan: `entry.module` names the layer, and `entry.weight` is the weight's attribute.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import tree_map_only
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.outputs import ClassAxis, main_output
from dtype_bridge.models.calibration.runner import (
    FunctionCall,
    ModuleCall,
    Observer,
    Runner,
    tensors_in,
)
from dtype_bridge.models.layers.storage import held
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.static.functions import Args, Kwargs
from dtype_bridge.plumbing.progress import progress

_NEEDS_GRADIENT = "Measuring each layer takes a backward pass through the model"


def _loss(rows: Tensor, are_logits: bool, generator: torch.Generator) -> Tensor:
    """Returns the cross-entropy with sampled labels, or else a random projection of the rows.

    `rows` is the model's output as [tokens, classes]. Logits get the cross-entropy, and any other
    output the projection. Raises if a row holds NaN, or has no finite value. A logit may be -inf.
    """
    each_row_has_finite_value = rows.isfinite().any(1).all()
    if not each_row_has_finite_value or rows.isnan().any():
        raise ArgumentError("The model's output held NaN or infinity.")
    if not are_logits:
        directions = torch.randn(
            rows.shape, generator=generator, dtype=rows.dtype, device="cpu"
        ).to(rows)
        return (rows * directions).sum()
    # Each row's label is drawn from its own softmax, by inverting the cumulative probabilities.
    uniform = torch.rand(len(rows), 1, generator=generator, dtype=rows.dtype, device="cpu").to(rows)
    cumulative = rows.detach().softmax(1).cumsum(1)
    labels = torch.searchsorted(cumulative, uniform)[:, 0]
    labels = labels.clamp(max=rows.shape[1] - 1)  # The probabilities may add up to just under 1.
    return torch.nn.functional.cross_entropy(rows, labels, reduction="sum")


def _first_float(output: object) -> Tensor | None:
    return next((y for y in tensors_in(output) if y.is_floating_point()), None)


class _Sensitivity(Observer):
    """Estimates how much each replacement alone would change the model's output.

    The original model runs. Gradient hooks compare each layer's output with its replacement's, and
    add each token's (gradient . change)^2 to `totals`.
    """

    watches_functions = True
    sees_output_first = True

    def __init__(
        self, survey: Survey, replacements: Mapping[str, nn.Module], class_axis: ClassAxis
    ) -> None:
        """Starts a measurement of the surveyed model, which is the unconverted one.

        `replacements` maps the name of each layer to measure to its converted copy. `class_axis`
        says where the model's output has its classes, as in `compare`.
        """
        self.modules = list(replacements)  # The runner reports each call of these layers.
        # For each layer that was reached, the sum over tokens of (gradient . change in output)^2.
        self.totals: dict[str, float] = defaultdict(float)
        self.tokens = 0  # The rows of the model's outputs so far.
        self._survey = survey
        self._replacements = replacements
        self._class_axis = class_axis
        # A parent may use a layer's weight and never call the layer, as nn.MultiheadAttention does.
        # To spot that, each original weight (which `held` gives) is listed by its id().
        self._entry_of_weight = {
            id(held(survey.layer(name), entry.weight)): entry
            for name, entry in survey.layers.items()
            if entry.module in replacements
        }
        self._generator = torch.Generator().manual_seed(0)  # For the loss's labels or directions.
        # This zero is added to each layer's output. Asking autograd for its gradient then computes
        # the gradients of those outputs, and of no weight. The caller may be in inference mode,
        # whose tensors autograd cannot use.
        with torch.inference_mode(False):
            self._anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        self._depth = 0  # How many calls of the measured layers are running.
        self._batch: object = None  # The running batch, whose attention_mask marks the padding.

    def _add_effect(
        self,
        module: str,
        run_replacement: Callable[[], object],
        exact: Tensor,
        first_feature_axis: int,
        grad: Tensor,
    ) -> None:
        """Adds each token's (gradient . change)^2 to the module's total.

        `exact` is the layer's output, and `grad` is the loss's gradient there. The change is
        `run_replacement()` minus `exact`. The dot product runs over the axes from
        `first_feature_axis` on: -1 for [batch, tokens, features], and 1 for [images, C, H, W].
        """
        approximate = _first_float(run_replacement())
        assert approximate is not None
        effect = grad.float() * (approximate.float() - exact.float())
        by_token = torch.atleast_1d(effect).flatten(first_feature_axis).sum(-1)
        self.totals[module] += float(by_token.square().sum())

    def _with_gradient_hook(
        self,
        module: str,
        replacement: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        output: object,
        first_feature_axis: int,
    ) -> object:
        """Returns `output` with a gradient hook on its first floating tensor, if it has one.

        In the backward pass, the hook computes `replacement(*args, **kwargs)`, which is the output
        of the converted layer, and adds the effect of the difference to the total of `module`. This
        method turns gradients on, and raises in inference mode. The axes of the output before
        `first_feature_axis` count its tokens.
        """
        exact = _first_float(output)
        if exact is None:
            return output
        if torch.is_inference_mode_enabled():
            raise ArgumentError(f"{_NEEDS_GRADIENT}, but it runs under torch.inference_mode().")
        torch.set_grad_enabled(True)  # It stays so until a caller's torch.no_grad() ends.
        self.totals.setdefault(module, 0.0)  # It was reached, even if no gradient comes back.
        hooked = exact + self._anchor.to(exact)  # Adds a zero that requires a gradient.
        # Activations are copied, since the model may write to them before the backward pass.
        # Parameters are not, since `_with_replaced_weight` recognizes a weight by its identity.
        saved_args = [x.detach().clone() if type(x) is Tensor else x for x in args]
        run_replacement = functools.partial(replacement, *saved_args, **kwargs)
        hooked.register_hook(
            functools.partial(
                self._add_effect, module, run_replacement, exact.detach(), first_feature_axis
            )
        )
        return tree_map_only(Tensor, lambda y: hooked if y is exact else y, output)

    def before_batch(self, batch: object) -> None:
        self._batch = batch
        self._depth = 0

    def before_module(self, call: ModuleCall) -> None:
        """Notes that a measured layer is running, so that its functions are not measured too."""
        self._depth += 1

    def after_module(self, call: ModuleCall, output: object) -> object:
        """Returns the layer's output, with a hook that measures the effect of its replacement."""
        self._depth -= 1
        is_convolution = hasattr(call.module, "kernel_size")
        first_feature_axis = 1 if is_convolution else -1  # A whole image counts as one token.
        forward = self._replacements[call.name].forward
        return self._with_gradient_hook(
            call.name, forward, call.args, call.kwargs, output, first_feature_axis
        )

    def _with_replaced_weight(
        self, function: Callable[..., object], entry: LayerPlan, /, *args: Any, **kwargs: Any
    ) -> object:
        """Calls the function with the replacement's weight in place of the original's."""
        original = held(self._survey.modules[entry.module], entry.weight)
        weight = getattr(self._replacements[entry.module], entry.weight).to(entry.dtype, copy=True)
        args, kwargs = tree_map_only(
            Tensor, lambda x: weight if x is original else x, (args, kwargs)
        )
        return function(*args, **kwargs)

    def after_function(self, call: FunctionCall, output: object) -> object:
        """Watches a function that takes a layer's weight, as in nn.MultiheadAttention.

        Returns the output with one gradient hook for each such weight. The hook repeats the call
        with the replacement's weight, and adds the effect to that layer's total.
        """
        if self._depth:  # Inside a layer's own call, which after_module measures.
            return output
        inputs = call.inputs
        takes_activations = any(not isinstance(x, nn.Parameter) for x in inputs)
        # A function of parameters alone, such as weight.T, has no tokens. Its output counts as one.
        first_feature_axis = -1 if takes_activations else 0
        entries = [self._entry_of_weight[id(x)] for x in inputs if id(x) in self._entry_of_weight]
        for entry in entries:
            replacement = functools.partial(self._with_replaced_weight, call.function, entry)
            output = self._with_gradient_hook(
                entry.module, replacement, call.args, call.kwargs, output, first_feature_axis
            )
        return output

    def after_batch(self, output: object) -> None:
        """Runs the backward pass, which calls the hooks that add up the effects.

        Raises if a layer was reached and the output has no gradient.
        """
        rows, are_logits = main_output(self._survey.model, output, self._batch, self._class_axis)
        self.tokens += len(rows)
        if not self.totals:  # No layer has been reached yet.
            return
        if not rows.requires_grad:
            raise ArgumentError(f"{_NEEDS_GRADIENT}, but its output is detached from the layers.")
        loss = _loss(rows, are_logits, self._generator)
        # The gradient itself is not needed. Computing it runs the hooks.
        torch.autograd.grad(loss, self._anchor, allow_unused=True)


def kl_by_module(
    runner: Runner, replacements: Mapping[str, nn.Module], class_axis: ClassAxis
) -> dict[str, float]:
    """Estimates the KL divergence, in nats a token, of replacing each module alone.

    For an output that is not logits, it is half the squared error of a row instead. A module that
    no batch reaches is left out.
    """
    if not replacements:
        return {}
    batches = runner.batches
    sensitivity = _Sensitivity(runner.survey, replacements, class_axis)
    with progress("Measuring", batches.steps(1)) as advance:
        runner.run([sensitivity], advance, with_gradients=True)
    batches.require_some(sensitivity.tokens)  # Raises if no rank had a token.
    # `gathered` lists a value for each rank.
    all_tokens = sum(batches.gathered(sensitivity.tokens))
    kl: dict[str, float] = defaultdict(float)
    for totals in batches.gathered(dict(sensitivity.totals)):
        for module, total in totals.items():
            kl[module] += total / (2 * all_tokens)  # A total is twice the KL of all the tokens.
    return {module: kl[module] for module in replacements if module in kl}
