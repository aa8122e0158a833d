import copy
import math
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from networks import Function
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration.outputs import checked_class_axis, decibels, main_output


def test_the_classes_of_a_segmentation_are_found():
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = tf.SegformerConfig(**sizes, decoder_hidden_size=8, num_labels=5)
    reference, x = tf.SegformerForSemanticSegmentation(config).eval(), torch.randn(2, 3, 64, 64)
    reference.decode_head.classifier.weight.data.normal_(0, 1000)
    broken = copy.deepcopy(reference)
    broken.decode_head.classifier.bias.data[2] += reference(x).logits.std().item()
    exact, other = (model(x).logits.detach().log_softmax(1) for model in (reference, broken))
    result = models.compare(reference, broken, [x], layers=False)
    assert result.top1 == pytest.approx((exact.argmax(1) == other.argmax(1)).float().mean().item())
    assert result.kl == pytest.approx((exact.exp() * (exact - other)).sum(1).mean().item(), 1e-3)


@pytest.mark.parametrize(
    ("signal", "noise", "expected"),
    [(3000, 3, 30), (3, 300, -20), (7, 7, 0), (5, 0, 200), (0, 0, 200), (0, 5, -math.inf)],
)
def test_decibels_are_ten_for_each_factor_of_ten(signal, noise, expected):
    assert decibels(signal, noise) == pytest.approx(expected)


def test_a_class_axis_is_a_number_auto_or_none():
    assert [checked_class_axis(axis) for axis in (-2, "Auto".lower(), None)] == [-2, "auto", None]
    for axis in True, 1.0, "1", "last":
        with pytest.raises(db.ArgumentError, match=f"or None, not {axis!r}"):
            checked_class_axis(axis)


TOKENS, IMAGES = torch.arange(30.0).view(2, 3, 5), torch.arange(210.0).view(2, 3, 5, 7)
MODEL = nn.Identity()


class Denoiser(nn.Module):
    enable_layerwise_casting = None


def with_vocabulary(size):
    return Function(None, config=SimpleNamespace(vocab_size=size))


@pytest.mark.parametrize(
    ("model", "output", "y", "axis", "are_logits"),
    [
        (MODEL, TOKENS.half(), TOKENS, -1, True),
        (MODEL, TOKENS[0], TOKENS[0], -1, True),
        (MODEL, (torch.tensor(1.0), TOKENS.long(), TOKENS, IMAGES), TOKENS, -1, True),
        (MODEL, TOKENS[..., :2], TOKENS[..., :2], -1, True),
        (MODEL, TOKENS[..., :1], TOKENS[..., :1], -1, False),
        (MODEL, IMAGES, IMAGES, -1, False),
        (Denoiser(), TOKENS, TOKENS, -1, False),
        (MODEL, {"hidden": TOKENS}, TOKENS, -1, False),
        (MODEL, {"hidden": IMAGES, "logits": TOKENS}, TOKENS, -1, True),
        (MODEL, SimpleNamespace(logits=TOKENS[0]), TOKENS[0], -1, True),
        (MODEL, {"aux": TOKENS, "out": IMAGES}, IMAGES, 1, True),
        (with_vocabulary(7), {"logits": IMAGES}, IMAGES, -1, True),
        (with_vocabulary(5), {"logits": IMAGES}, IMAGES, 1, True),
        (with_vocabulary(9), {"logits": IMAGES[None].repeat(1, 1, 1, 1, 1)}, IMAGES[None], 1, True),
    ],
)
def test_the_usual_output_and_its_classes_are_found(model, output, y, axis, are_logits):
    rows, found_logits = main_output(model, output, batch=None)
    assert_close(rows, y.movedim(axis, -1).reshape(-1, y.shape[axis]))
    assert found_logits is are_logits


@pytest.mark.parametrize(
    ("axis", "shape"), [(0, (15, 2)), (-3, (15, 2)), (2, (6, 5)), (None, (6, 5))]
)
def test_a_given_axis_holds_the_classes(axis, shape):
    rows, are_logits = main_output(MODEL, TOKENS, None, axis)
    assert (rows.shape, are_logits) == (shape, axis is not None)


def test_a_scalar_has_no_classes_and_padding_has_no_rows():
    rows, are_logits = main_output(MODEL, (torch.tensor(3.0), torch.tensor(4.0)), None)
    assert (rows.tolist(), are_logits) == ([[3]], False)
    mask = torch.tensor([[1, 0, 0], [1, 1, 0]])
    assert_close(main_output(MODEL, TOKENS, {"attention_mask": mask})[0], TOKENS[mask > 0])


@pytest.mark.parametrize(
    ("output", "axis", "message"),
    [
        (TOKENS, 3, r"class_axis=3 is no axis of an output of \(2, 3, 5\)"),
        (TOKENS, 4, "class_axis=4"),
        (TOKENS, -4, "class_axis=-4"),
        ([TOKENS.long()], "auto", "a list, holds no floating tensor"),
    ],
)
def test_an_output_that_cannot_be_compared_is_refused(output, axis, message):
    with pytest.raises(db.ArgumentError, match=message):
        main_output(MODEL, output, None, axis)
