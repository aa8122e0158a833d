"""Train a model with its linear layers in FP8, MXFP8 or NVFP4."""

from dtype_bridge.training.conversion import convert, restore
from dtype_bridge.training.products import linear
from dtype_bridge.training.recipes import Recipe
from dtype_bridge.training.support import check

__all__ = ["Recipe", "check", "convert", "linear", "restore"]
