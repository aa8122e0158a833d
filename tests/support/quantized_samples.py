"""Inputs and checks that the tests of QuantizedTensor's operations share."""

import torch
from helpers import assert_same_values

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS


def varied(*shape):
    """Magnitudes differ along every axis, so that a scale in the wrong place shows."""
    x = torch.randn(shape)
    for n, size in enumerate(shape):
        x = x * 2 ** torch.randn(size).view(-1, *[1] * (len(shape) - n - 1))
    return x


def can_swizzle(scheme):
    scheme = PRESETS.get(scheme, scheme)
    return db.info(scheme.scale).bits == 8 and len(scheme.block) == 1


def seeded(seed=0):
    return {"rounding": "stochastic", "generator": torch.Generator().manual_seed(seed)}


def correlated_inputs(rows, columns):
    """Correlated, as a layer's are."""
    mixing = torch.randn(columns, columns) * torch.logspace(0, -2, columns)[:, None]
    return torch.randn(rows, columns) @ mixing


def sample(scheme, *shape, **options):
    return db.quantize(varied(*shape), scheme, **options)


def shares_memory(first, second):
    """Whether the codes and the scales are shared. It fails if only one of them is."""
    codes = first.data.untyped_storage() is second.data.untyped_storage()
    scales = first.scale.untyped_storage() is second.scale.untyped_storage()
    assert codes == scales
    return codes


def assert_holds(q, values):
    """`q` decodes to these values, and its constructor, which checks each shape, accepts it."""
    assert_same_values(q.dequantize(), values)
    fields = {key: value for key, value in vars(q).items() if not key.startswith("_")}
    rebuilt = db.QuantizedTensor(**fields)
    assert_same_values(rebuilt.dequantize(), values)
    assert (rebuilt.data.shape, rebuilt.axis) == (q.data.shape, q.axis)
