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


def _reason_to_leave(source: FolderSource, name: str) -> str:
    """Returns why a layer is by default left unconverted on disk, or "" if it is not.

    These reasons are beyond those that hold for a model in memory too.

    `name` is the layer's in the plan. The reason completes a phrase such as "it is an output head".
    """
    weight_shape = source.survey.layers[name].shape
    module = source.survey.layer(name)
    # With no real module to go by, the name and shape have to tell whether it is a Linear.
    if isinstance(module, MatrixStandIn):
        vocabulary = source.checkpoint.config.get("vocab_size")
        is_near_root = name.count(".") < 2  # As "model.tokens" is, and no layer in a block.
        is_token_table = weight_shape[0] == vocabulary and is_near_root
        return "named as no linear layer" if is_token_table or _NOT_LINEAR.search(name) else ""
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
    stored_quantized = source.checkpoint._quantized
    for name, entry in source.survey.layers.items():
        # The stored tensors that make the layer's weight, or None if the checkpoint lacks it.
        stored = source.sources.get(entry.tensor_name)
        if stored is not None and stored.stored_names[0] in stored_quantized:
            reserved.pop(name, None)
        elif reason := _reason_to_leave(source, name):
            reserved[name] = Reservation(reason)
        elif stored_quantized and kind_of(source.survey.layer(name)) is not EMBEDDING:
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
        is_left_alone = entry.scheme is None and name in source.survey.layers
        # `source.sources` has the weights that are stored. `tied_to` names the layer whose weight
        # this one shares.
        if entry.tensor_name in source.sources or is_left_alone:
            layers[name] = entry
        elif entry.scheme is not None and entry.tied_to is None:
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
