"""Inputs and calibrations that the tests of converted models share."""

import scipy.linalg
import torch
from networks import mlp, resnet
from torch import nn
from transformers.pytorch_utils import Conv1D

from dtype_bridge import models
from dtype_bridge.models.plans.entries import LayerPlan, as_target

X = torch.randn(8, 64, generator=torch.Generator().manual_seed(1))


def calibrated_plan(model, batches, activations="int8", **options):
    plan = models.plan(model, "int8_row", activations=activations)
    return models.calibrate(model, plan, batches, **options)


def as_int8(x, dim=None):
    scale = x.abs().amax(dim, keepdim=True) / 127
    return (x / scale).round() * scale


LAYERS = [  # A layer, the shape of its input, and the axis of its output channels.
    (lambda: nn.Linear(40, 24), (2, 3, 40), 0),
    (lambda: Conv1D(24, 40), (2, 3, 40), 1),
    (lambda: nn.Conv1d(6, 4, 4, padding="same"), (6, 9), 0),
    (lambda: nn.Conv2d(6, 4, 3, 2, 1, groups=2, padding_mode="reflect"), (2, 6, 9, 9), 0),
    (lambda: nn.Conv3d(3, 4, 2, dilation=2, bias=False), (1, 3, 5, 5, 5), 0),
    (lambda: nn.ConvTranspose1d(6, 4, 3, 2, output_padding=1), (2, 6, 5), 1),
    (lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, groups=2), (2, 6, 5, 5), 1),
    (lambda: nn.ConvTranspose3d(3, 4, 2), (1, 3, 2, 2, 2), 1),
]


def converted_twice(kind):
    """A converted model, a fresh one that is converted alike, and an input."""
    make, x = (resnet, torch.randn(4, 3, 12, 12)) if kind == "static" else (mlp, torch.randn(4, 64))
    model = make()
    if kind == "static":
        plan = models.calibrate(model, models.plan(model, "int8_row", activations="uint8"), [x])
    else:
        plan = models.plan(model, kind, activations="mxfp8" if kind == "mxfp4" else None)
    return models.convert(model, plan), models.convert(make(), plan), x


def in_static_int8(model, batches=(X,)):
    plan = models.plan(model, "int8_row", activations="int8")
    return models.convert(model, models.calibrate(model, plan, batches))


def entry(scheme="int8_row", shape=(6, 40), activations=None, **fields):
    """Returns the plan of a Linear's weight, or with other fields, of any weight."""
    defaults = {"module": "fc", "weight": "weight", "type": "Linear", "dtype": torch.float32}
    return LayerPlan(
        scheme=scheme and as_target(scheme),
        shape=shape,
        activations=activations and as_target(activations),
        **defaults | {"out_axes": (0,), "in_axis": 1} | fields,
    )


def hadamard_matrix(size):
    return torch.tensor(scipy.linalg.hadamard(size)) / size**0.5


def tied_pair():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    return model
