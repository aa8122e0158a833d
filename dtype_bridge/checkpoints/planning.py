"""What the one planner has to know of a folder, beyond the model of its config.

`source.survey` lists the model's layers, and `source.sources` has each weight's stored tensors.
A `MatrixStandIn` is a dummy Linear for a stored matrix that the model lacks.
"""

import re
from dataclasses import replace

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge.checkpoints.readers.obstacles import TRANSFORMERS_CONVOLUTION
from dtype_bridge.checkpoints.source import FolderSource, MatrixStandIn
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.models.layers.kinds import CONV, CONV_TRANSPOSE, EMBEDDING, kind_of
from dtype_bridge.models.plans.inventory import Reservation
from dtype_bridge.models.plans.plan import Plan, PlanOptions, plan_for

# A matrix that the model lacks is taken for a Linear's, unless its module is named like an
# embedding, an output head or the router of a mixture of experts.
_NOT_LINEAR = re.compile(
    r"(?:^|\.)(?:\w*embed\w*|\w*_emb|emb|wte|wpe|shared|\w*_bias|lm_head|head|gate|router(\.\w+)?)$"
)


def _is_head(source: FolderSource, name: str) -> bool:
    """Returns whether a layer is the output head: transformers says so, or it is `lm_head`."""
    model = source.survey.model
    layer = source.survey.layer(name)
    is_listed = hf.is_transformers_model(model) and layer is hf.output_head(model)
    return is_listed or name.rpartition(".")[2] == "lm_head"


def _seems_no_linear(source: FolderSource, name: str) -> bool:
    """Returns whether a matrix with no real module is, by its name and shape, no Linear's."""
    rows = source.survey.layers[name].shape[0]
    is_near_root = name.count(".") < 2  # As "model.tokens" is, and no layer in a block.
    is_token_table = rows == source.checkpoint.config.get("vocab_size") and is_near_root
    return is_token_table or _NOT_LINEAR.search(name) is not None


def _is_stored_quantized(source: FolderSource, tensor_name: str) -> bool:
    """Returns whether the checkpoint has one of the model's tensors, and has it quantized."""
    stored = source.sources.get(tensor_name)
    return stored is not None and stored.stored_names[0] in source.checkpoint._quantized


def _reason_to_leave(source: FolderSource, name: str) -> str:
    """Returns why a layer is by default left unconverted on disk, or "" if it is not.

    These reasons are beyond those that hold for a model in memory too.

    `name` is the layer's in the plan. The reason completes a phrase such as "it is an output head".
    """
    module = source.survey.layer(name)
    if isinstance(module, MatrixStandIn):
        return "named as no linear layer" if _seems_no_linear(source, name) else ""
    if _is_head(source, name):
        is_untied = len(source.survey.tie(name)) == 1  # No other layer holds its weight.
        if is_untied:
            return "an output head"
    is_transformers = hf.is_transformers_model(source.survey.model)
    if is_transformers and kind_of(module) in (CONV, CONV_TRANSPOSE):
        return TRANSFORMERS_CONVOLUTION
    return ""


def _left_by_default(source: FolderSource, embeddings: bool) -> dict[str, Reservation]:
    """Returns the layers that are left alone by default, each with its reason.

    In a quantized checkpoint, every quantized layer is converted, even an output head. The
    unquantized ones are left alone, except for embeddings, which go by `embeddings`.
    """
    # A model in memory leaves these alone too: routers, adapters and the like.
    reserved = source.survey.reservations(embeddings)
    is_quantized_source = bool(source.checkpoint._quantized)
    for name, entry in source.survey.layers.items():
        if _is_stored_quantized(source, entry.tensor_name):
            reserved.pop(name, None)
            continue
        reason = _reason_to_leave(source, name)
        if reason:
            reserved[name] = Reservation(reason)
        elif is_quantized_source and kind_of(source.survey.layer(name)) is not EMBEDDING:
            # An override for a module above it is enough to convert it.
            reserved.setdefault(name, Reservation("unquantized in the source", must_be_named=False))
    return reserved


def _check_names_suffice(options: PlanOptions) -> None:
    """Raises if the options need more than each matrix's name and shape."""
    # Every stand-in is a Linear, so that class and its bases can be matched without the model.
    needs = [
        f"The class {cls.__name__}" for cls in options.classes() if cls not in nn.Linear.__mro__
    ]
    if options.embeddings:
        needs.append("embeddings=True")
    if needs:
        raise CheckpointError(
            f"{needs[0]} needs the model, and neither transformers nor diffusers builds one of "
            "this checkpoint's config. Name the layers instead."
        )


def _without_absent_layers(source: FolderSource, plan: Plan) -> Plan:
    """Returns the plan without the layers that the checkpoint lacks.

    It may lack those that stay unconverted, and a tied weight under all its names but one. Raises
    if it lacks any other. An unconverted layer that the model has stays in the plan.
    """
    layers = {}
    for name, entry in plan.layers.items():
        is_stored = entry.tensor_name in source.sources
        is_converted = entry.scheme is not None
        is_left_alone = not is_converted and name in source.survey.layers
        has_own_weight = entry.tied_to is None
        if is_stored or is_left_alone:
            layers[name] = entry
        elif is_converted and has_own_weight:
            raise CheckpointError(
                f"The plan converts {name}, and the checkpoint has no such weight."
            )
    # A layer that is tied to one that was dropped goes too.
    kept = {
        name: entry
        for name, entry in layers.items()
        if entry.tied_to is None or entry.tied_to in layers
    }
    return replace(plan, layers=kept)


def plan_of(source: FolderSource, scheme: Plan | object, options: PlanOptions) -> Plan:
    """Returns the plan for a source, from a scheme and the options of `models.plan`.

    `scheme` may be a plan for the model instead. Any option that is set then raises.
    """
    if isinstance(scheme, Plan):
        options.check_unused()
        return _without_absent_layers(source, scheme)
    if source.names is None:
        _check_names_suffice(options)
    return plan_for(source.survey, scheme, options, _left_by_default(source, options.embeddings))
