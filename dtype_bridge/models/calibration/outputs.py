"""Which output of a model is compared, and how errors are stated."""

import math
from collections.abc import Mapping
from typing import Literal

from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import tree_leaves
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.layer_inputs import unpadded_rows

ClassAxis = int | Literal["auto"] | None
_LOGITS_KEYS = "logits", "out"  # transformers' name, and that of torchvision's segmentation models.
_EXACT = 200.0  # The decibels shown where there is no error at all: JSON has no infinity.


def decibels(signal: float, noise: float) -> float:
    """Returns the ratio of two sums of squares in decibels, or `_EXACT` if there is no noise."""
    if not noise:
        return _EXACT
    ratio = signal / noise
    return -math.inf if ratio == 0 else 10 * math.log10(ratio)


def checked_class_axis(class_axis: object) -> ClassAxis:
    if class_axis is None or class_axis == "auto" or type(class_axis) is int:
        return class_axis
    raise ArgumentError(f'class_axis is an axis, "auto" or None, not {class_axis!r}.')


def _usual_class_axis(model: nn.Module, y: Tensor, output: object, is_named: bool) -> int | None:
    """Returns the axis of `y` that has the classes, or None if `y` is not logits.

    `y` is the tensor that was picked from `output`. `is_named` says whether it was found under one
    of `_LOGITS_KEYS`, "logits" or "out", and so is known to be logits.
    """
    if not is_named:
        # A dict with no logits has features, such as last_hidden_state. diffusers returns latents.
        is_known_not_logits = isinstance(output, Mapping) or hf.is_diffusers_model(model)
        is_image = y.dim() > 3
        return None if is_known_not_logits or is_image else -1
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", None)
    is_segmentation = y.dim() > 3 and y.shape[-1] != vocabulary  # [images, classes, *pixels]
    return 1 if is_segmentation else -1


def _main_tensor(output: object) -> tuple[Tensor, bool]:
    """Returns the tensor to compare, and whether it was found under one of `_LOGITS_KEYS`.

    It is the first floating tensor that has an axis, and those under such a key come first. Raises
    if there is no floating tensor.
    """
    fields = dict(output) if isinstance(output, Mapping) else {}
    # The logits may be an item or an attribute. A key that the output lacks gives None.
    logits_fields = [fields.get(key, getattr(output, key, None)) for key in _LOGITS_KEYS]
    candidates = [*logits_fields, *tree_leaves(fields or output)]
    floats = [y for y in candidates if isinstance(y, Tensor) and y.is_floating_point()]
    if not floats:
        raise ArgumentError(
            f"The model's output, a {type(output).__name__}, holds no floating tensor. Pass "
            "run=lambda model, batch: ... to pick one."
        )
    with_axes = [y for y in floats if y.dim()]  # A scalar is likely to be a loss.
    main = with_axes[0] if with_axes else floats[0]
    return main, any(main is each for each in logits_fields)


def main_output(
    model: nn.Module, output: object, batch: object, class_axis: ClassAxis = "auto"
) -> tuple[Tensor, bool]:
    """Returns the output's main tensor as float32 rows, and whether each row is logits of classes.

    Padding is left out. Raises if there is no floating tensor, or if it has no such `class_axis`.
    That axis becomes the columns. With None the rows are not logits, and with "auto" the axis is
    guessed. `batch` is the model's input, whose attention_mask marks the padding.
    """
    y, is_under_logits_key = _main_tensor(output)
    if class_axis == "auto":
        class_axis = _usual_class_axis(model, y, output, is_under_logits_key)
    if class_axis is None or not y.dim():
        return unpadded_rows(y, batch).float(), False
    if not -y.dim() <= class_axis < y.dim():
        raise ArgumentError(f"class_axis={class_axis} is no axis of an output of {tuple(y.shape)}.")
    classes_last = y if y.is_nested else y.movedim(class_axis, -1)
    rows = unpadded_rows(classes_last, batch).float()
    has_several_classes = rows.shape[1] > 1
    return rows, has_several_classes
