import math

import torch
from helpers import SCHEMES, WIDE
from hypothesis import strategies as st

import dtype_bridge as db

SIZES = st.sampled_from([1, 1, 2, 3, 5, 8, 16, 17, 31, 32, 33, 40, 64, 127, 128, 130, 256, 300])


def restrided(draw, x):
    """The same values under other strides and another offset."""
    order = draw(st.permutations(range(x.dim())))
    step, offset = draw(st.sampled_from([(1, 0), (1, 0), (1, 0), (1, 1), (2, 0), (1, 8)]))
    shape = [x.shape[axis] for axis in order]
    room = x.new_zeros([*shape[:-1], shape[-1] * step + offset])[..., offset::step]
    return room.permute([order.index(axis) for axis in range(x.dim())]).copy_(x)


@st.composite
def tensors(draw, most=40_000):
    """Any shape, strides, float dtype and magnitude. Some have ties, zeros, NaN or infinity."""
    sizes = st.lists(SIZES | st.sampled_from([2048, 2100, 4099]), min_size=1, max_size=4)
    shape = draw(sizes.filter(lambda shape: math.prod(shape) <= most))
    dtype = draw(st.sampled_from(WIDE))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))

    def uniform():
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    limits = torch.finfo(dtype)
    lowest, highest = (-26, 16) if dtype == torch.float16 else (-152, 130)
    exponent = draw(st.sampled_from([0, 0, lowest + 4, highest - 2]) | st.integers(lowest, highest))
    spread = draw(st.sampled_from([0, 0, 8, 300]))
    x = torch.randn(shape, generator=generator, dtype=torch.float64)
    if draw(st.booleans()):
        x = (x * 8).round() / 8
    x = (x * 2.0 ** (exponent - (uniform() * spread).floor())).clamp(limits.min, limits.max)
    for special in draw(st.sets(st.sampled_from([0.0, math.nan, math.inf, -math.inf]), max_size=1)):
        x[uniform() < (draw(st.sampled_from([0.5, 0.99, 1])) if special == 0 else 0.004)] = special
    return restrided(draw, x.to(dtype))


@st.composite
def quantize_calls(draw, most=40_000):
    x, scheme = draw(tensors(most)), draw(st.sampled_from(SCHEMES))
    options = {"axis": draw(st.integers(-1, x.dim() - 1))}
    scale = db.info(scheme.scale)
    if scale.bits == 8:
        rules = [None, "search"] + ["floor", "even"] * (not scale.has_zero)
        options["scale_rule"] = draw(st.sampled_from(rules))
        options["swizzle"] = len(scheme.block) == 1 and draw(st.booleans())
    if scheme.block == (-1,) and draw(st.booleans()):
        options["axis"] = tuple(draw(st.permutations(range(x.dim())))[: draw(st.integers(1, 3))])
    if draw(st.integers(0, 4)) == 0:
        options["scale"] = draw(st.sampled_from([1.0, 0.3, 7.0]))
        options["zero_point"] = 3 if scheme.zero_point else None
    if draw(st.integers(0, 4)) == 0:
        options["rounding"] = "stochastic"
    if isinstance(options["axis"], int) and len(scheme.block) < 2 and draw(st.integers(0, 4)) == 0:
        options["batch_dims"] = min(options["axis"] % x.dim(), int(x.shape[0] < 9))
    return x, scheme, options


def repeatably(x, scheme, options):
    generator = torch.Generator().manual_seed(5) if "rounding" in options else None
    return db.quantize(x, scheme, **options, generator=generator)
