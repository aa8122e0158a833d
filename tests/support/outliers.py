"""A norm whose output needs smoothing, and a conversion that does little else."""

from torch import nn

from dtype_bridge import models


def outlier_norm(first=0):
    norm = nn.LayerNorm(64)
    norm.weight.data[first::8] = 10.0
    return norm


def smoothed_only(model, batches, **options):
    """Smooths for a layer in int8, which keeps the outputs within a percent or so."""
    return models.convert(model, "int8_row", batches=batches, smooth=True, **options)
