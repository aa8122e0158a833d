"""What a plan's JSON may hold, once a person has edited it. pydantic checks it."""

import math
from typing import Annotated, Any

import pydantic
import torch
from pydantic import AfterValidator, Field, PlainValidator, StrictBool, StrictInt, StrictStr

from dtype_bridge.dtypes.errors import ArgumentError, naming, suggest
from dtype_bridge.models.plans.choices import choice_of
from dtype_bridge.models.plans.entries import (
    CachePlan,
    ConvolutionCall,
    LayerPlan,
    OperatorPlan,
    Target,
    as_target,
)
from dtype_bridge.models.plans.plan_file import FORMAT, VERSION
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.tensors.schemes import Scheme, as_scheme
from dtype_bridge.tensors.storage import TORCH_DTYPES, format_of


class _Fields(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: object) -> object:
        """Raises for a key that is no field, and suggests one. pydantic itself checks the rest."""
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise ValueError(f"Unknown key {key!r}. {suggest(key, list(cls.model_fields))}")
        return given


class _SchemeFields(_Fields):
    element: StrictStr
    block: StrictInt | list[StrictInt] | None = None
    scale: StrictStr = "float32"
    global_scale: StrictBool | None = None
    zero_point: StrictBool | None = None


def _target(given: object) -> Target:
    """Returns the scheme or dtype for a name such as "fp8", or for {"element": "int4", ...}."""
    if isinstance(given, str):
        return as_target(given)
    if not isinstance(given, dict):
        raise ValueError(f"It must be a string or an object, not {given!r:.80}.")
    return Scheme(**_SchemeFields.model_validate(given).model_dump(exclude_unset=True))


def _torch_dtype(name: object) -> torch.dtype:
    if not isinstance(name, str) or format_of(name).name not in TORCH_DTYPES:
        raise ValueError(f"It must be a dtype of torch's, not {name!r:.80}.")
    return TORCH_DTYPES[format_of(name).name]


def _ordered(span: tuple[float, ...]) -> tuple[float, ...]:
    """Returns the range as it is. Raises unless it is empty or [low, high]."""
    if span and not (len(span) == 2 and span[0] <= span[1]):
        raise ValueError(f"It must be [low, high], not {list(span)!r:.80}.")
    return span


_INT64_LIMIT = 2**63
_FLOAT32_MAX = torch.finfo(torch.float32).max
_Count = Annotated[StrictInt, Field(ge=0, lt=_INT64_LIMIT)]
_Axis = Annotated[StrictInt, Field(gt=-64, lt=64)]
_Number = Annotated[
    float, Field(strict=True, ge=-_FLOAT32_MAX, le=_FLOAT32_MAX, allow_inf_nan=False)
]
_Range = Annotated[tuple[_Number, ...], AfterValidator(_ordered)]
_Target = Annotated[Target, PlainValidator(_target)]
_Scheme = Annotated[Scheme, PlainValidator(lambda given: as_scheme(_target(given)))]
_OperatorName = Annotated[str, Field(pattern=r":\w+#\d+$")]  # Such as block:add#0.


class _OperatorFields(_Fields):
    activations: _Scheme | None = None
    scheme: _Scheme | None = None
    reason: StrictStr = ""
    input_ranges: tuple[_Range, ...] = ()
    relu: StrictStr | None = None
    sqnr: _Number | None = None


_Sizes = Annotated[tuple[_Count, ...], Field(max_length=5)]


class _ConvolutionFields(_Fields):
    input_shape: _Sizes
    stride: _Sizes
    padding: _Sizes | StrictStr
    dilation: _Sizes
    groups: _Count
    output_padding: _Sizes | None = None


class _CacheFields(_Fields):
    key_amax: Annotated[_Number, Field(ge=0)] | None = None
    value_amax: Annotated[_Number, Field(ge=0)] | None = None


class _LayerFields(_Fields):
    scheme: _Target | None
    activations: _Scheme | None = None
    compute: StrictStr | None = None
    scale_rule: StrictStr | None = None
    rotate: StrictInt | None = None
    group: StrictStr | None = None
    reason: StrictStr = ""
    input_range: _Range | None = None
    norm: StrictStr | None = None
    relu: StrictStr | None = None
    fuse: StrictBool = True
    sqnr: _Number | None = None
    convolution: _ConvolutionFields | None = None
    module: StrictStr
    weight: StrictStr
    type: StrictStr
    shape: Annotated[tuple[_Count, ...], Field(max_length=64)]
    dtype: Annotated[torch.dtype, PlainValidator(_torch_dtype)]
    out_axes: tuple[_Axis, ...]
    in_axis: _Axis
    batch_dims: Annotated[StrictInt, Field(ge=0, le=1)] = 0
    transposed_groups: Annotated[_Count, Field(ge=1)] = 1
    tied_to: StrictStr | None = None
    bias_values: _Count = 0
    bias_bytes: _Count = 0
    held_bytes: _Count = 0


class _PlanFields(_Fields):
    layers: dict[str, _LayerFields]
    operators: dict[_OperatorName, _OperatorFields] = {}
    caches: dict[str, _CacheFields] = {}
    notes: tuple[StrictStr, ...] = ()
    scheme: _Target | None = None
    activations: _Scheme | None = None
    skipped: tuple[StrictStr, ...] = ()
    paths: dict[str, tuple[tuple[StrictStr, ...], ...]] = {}
    other_bytes: _Count = 0


def _layer_plan(fields: _LayerFields) -> LayerPlan:
    """Returns a layer's entry, after checking that its fields go together."""
    given = dict(fields)
    if fields.convolution is not None:
        given["convolution"] = ConvolutionCall(**dict(fields.convolution))
    # These are parsed and checked as the arguments of `plan` are.
    options = {key: given[key] for key in ("scheme", "compute", "scale_rule", "rotate")}
    parsed_options = choice_of(options)
    entry = LayerPlan(**(given | parsed_options))
    lacks_two_axes = len(entry.shape) < 2 or not entry.out_axes  # One for inputs, one for outputs.
    if entry.scheme is not None and lacks_two_axes:
        raise ArgumentError(f"It cannot be converted: {entry.reason or 'it has no two axes'}.")
    # torch counts a tensor's values in an int64.
    if math.prod(entry.shape) >= _INT64_LIMIT or entry.nbytes < 0:
        raise ArgumentError("Its shape is larger than any tensor's.")
    return entry


def _first_problem(error: pydantic.ValidationError) -> str:
    """Returns pydantic's first complaint as a sentence, after the keys that lead to it."""
    problem = error.errors()[0]
    place = [shown(str(step)) for step in problem["loc"]]
    if problem["type"] == "value_error":  # One of our own validators raised it.
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        message = "It is missing."
    else:
        message = f"{problem['msg']}, not {problem['input']!r:.80}."
    return ": ".join([*place, message])


def _check_header(file_format: object, version: object) -> None:
    """Raises unless the file says that it is a plan, in a version that we read."""
    if file_format != FORMAT:
        raise ArgumentError(f'This is no plan: it lacks "format": "{FORMAT}".')
    if version not in (1, 2, VERSION):
        raise ArgumentError(f"This dtype_bridge reads versions 1 to {VERSION}, not {version!r}.")


def plan_fields(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of Plan, from a file's JSON. Raises if that is no valid plan.

    It removes the format and the version from `content`.
    """
    _check_header(file_format=content.pop("format", None), version=content.pop("version", None))
    try:
        fields = _PlanFields.model_validate(content)
    except pydantic.ValidationError as error:
        raise ArgumentError(_first_problem(error)) from error
    layers = {}
    for name, layer in fields.layers.items():
        with naming(f"layers: {shown(name)}"):
            layers[name] = _layer_plan(layer)
    operators = {name: OperatorPlan(**dict(each)) for name, each in fields.operators.items()}
    caches = {name: CachePlan(**dict(each)) for name, each in fields.caches.items()}
    return dict(fields) | {"layers": layers, "operators": operators, "caches": caches}
