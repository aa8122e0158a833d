"""Recipe: how each operand of a linear layer's three products is quantized."""

from dataclasses import dataclass

from dtype_bridge.dtypes.errors import ArgumentError, suggest
from dtype_bridge.tensors.rounding.hadamard import check_size
from dtype_bridge.tensors.schemes import Scheme, as_scheme, to_fields

_STORED_VERSION = 1


@dataclass(frozen=True, init=False)
class Recipe:
    """The schemes of the input, of the weight, and of the output's gradient.

    `stochastic` rounds the gradient stochastically. `hadamard` is the size of a transform along the
    tokens, of both operands of the weight's gradient.

    `gradient=None` is quantization-aware training: the backward pass is not quantized. Then `input`
    may be None too.
    """

    input: Scheme | None
    weight: Scheme
    gradient: Scheme | None
    stochastic: bool
    hadamard: int | None

    def __init__(
        self,
        input: object,
        weight: object,
        gradient: object,
        stochastic: bool = False,
        hadamard: int | None = None,
    ) -> None:
        """Takes each scheme in any form that `as_scheme` does, and checks that they go together."""
        if weight is None or (input is None and gradient is not None):
            raise ArgumentError(
                "A recipe needs a weight scheme, and an input scheme unless gradient=None."
            )
        if gradient is None and (stochastic or hadamard is not None):
            raise ArgumentError(
                "stochastic and hadamard apply to a quantized backward pass, and gradient is None."
            )
        if hadamard is not None:
            check_size(hadamard, "hadamard")
        # The dataclass is frozen, so plain assignment would raise.
        object.__setattr__(self, "input", None if input is None else as_scheme(input))
        object.__setattr__(self, "weight", as_scheme(weight))
        object.__setattr__(self, "gradient", None if gradient is None else as_scheme(gradient))
        object.__setattr__(self, "stochastic", bool(stochastic))
        object.__setattr__(self, "hadamard", hadamard)

    def __str__(self) -> str:
        return next((name for name, preset in PRESETS.items() if preset == self), repr(self))

    def __getstate__(self) -> dict[str, object]:
        """Returns the fields to pickle, with each Scheme as a plain dict, and a version number."""
        fields = vars(self).items()
        plain = {name: to_fields(x) if isinstance(x, Scheme) else x for name, x in fields}
        return plain | {"version": _STORED_VERSION}

    def __setstate__(self, state: dict[str, object]) -> None:
        """Reads what `__getstate__` wrote, in which a dict holds the fields of a Scheme."""
        fields = {name: Scheme(**x) if isinstance(x, dict) else x for name, x in state.items()}
        if (version := fields.pop("version")) != _STORED_VERSION:
            raise ArgumentError(
                f"This Recipe was stored in format {version}. Upgrade dtype_bridge."
            )
        vars(self).update(fields)


Recipe.__module__ = "dtype_bridge.training"  # The name that pickles hold.

# E8M0 scales are the powers of two that clip nothing.
_ROW = Scheme("e4m3", -1, "e8m0")
_GROUP = Scheme("e4m3", 128, "e8m0")
_SQUARE_FP8 = Scheme("e4m3", (128, 128), "e8m0")
_SQUARE_NVFP4 = Scheme("e2m1", (16, 16), "e4m3", global_scale=True)
PRESETS = {
    "fp8": Recipe("fp8", "fp8", "e5m2"),
    "fp8_row": Recipe(_ROW, _ROW, _ROW),
    "fp8_block": Recipe(_GROUP, _SQUARE_FP8, _GROUP),
    "mxfp8": Recipe("mxfp8", "mxfp8", "mxfp8"),
    "nvfp4": Recipe("nvfp4", _SQUARE_NVFP4, "nvfp4", stochastic=True, hadamard=16),
}


def as_recipe(recipe: object) -> Recipe:
    """Returns a Recipe as it is, or the preset of this name. All else is an ArgumentError."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise ArgumentError(f"A recipe is a name or a training.Recipe, not {recipe!r:.80}.")
    name = recipe.strip().lower().replace("-", "_")
    if name in PRESETS:
        return PRESETS[name]
    if "delayed" in name:
        raise ArgumentError('Delayed scaling is not supported. "fp8" scales by the current amax.')
    raise ArgumentError(f"Unknown recipe {recipe!r}. {suggest(name, list(PRESETS))}")
