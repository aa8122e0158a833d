"""Plans the conversion of a checkpoint: `models.plan`, with the further rules that hold on disk.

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
    """Returns whether a stored matrix looks like an embedding, an output head or a router.

    The model has no module for it, so only its layer's name and its shape can tell.
    """
    rows = source.survey.layers[name].shape[0]
    is_near_root = name.count(".") < 2  # As "model.tokens" is, and no layer in a block.
    is_token_table = rows == source.checkpoint.config.get("vocab_size") and is_near_root
    return is_token_table or _NOT_LINEAR.search(name) is not None


def _is_stored_quantized(source: FolderSource, tensor_name: str) -> bool:
    """Returns whether the checkpoint has one of the model's tensors, and has it quantized."""
    stored = source.sources.get(tensor_name)
    return stored is not None and stored.stored_names[0] in source.checkpoint._quantized


def _reason_to_leave_on_disk(source: FolderSource, name: str) -> str:
    """Returns why a layer is by default left unconverted on disk, or "" if it is not.

    Reasons that also hold for a model in memory, such as being a router, are not looked for here.
    `name` is the layer's name in the plan. The reason completes "it is ...", as "an output head".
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
        reason = _reason_to_leave_on_disk(source, name)
        if reason:
            reserved[name] = Reservation(reason)
        elif is_quantized_source and kind_of(source.survey.layer(name)) is not EMBEDDING:
            # An override for a module above it is enough to convert it.
            reserved.setdefault(name, Reservation("unquantized in the source", must_be_named=False))
    return reserved


def _check_options_need_no_model(options: PlanOptions) -> None:
    """Raises for an option that selects layers by type, for a checkpoint that has no model.

    Without a model, only the matrices' names and shapes are known, and each is taken for a Linear.
    So `embeddings=True` cannot work, nor can a class in `skip` or `overrides`, unless it is Linear
    or one of its bases.
    """
    linear_and_its_bases = nn.Linear.__mro__
    other_classes = [cls for cls in options.classes() if cls not in linear_and_its_bases]
    refused_options = [f"The class {cls.__name__}" for cls in other_classes]
    if options.embeddings:
        refused_options.append("embeddings=True")
    if refused_options:
        raise CheckpointError(
            f"{refused_options[0]} needs the model, and neither transformers nor diffusers builds "
            "one of this checkpoint's config. Name the layers instead."
        )


def _without_absent_layers(source: FolderSource, plan: Plan) -> Plan:
    """Returns the plan without the layers that the checkpoint lacks.

    A layer whose weight is not stored stays in the plan only if it is unconverted and the model has
    it. Raises if the plan converts such a layer, unless its weight is tied to another layer's: a
    tied weight may be stored under only one of its names.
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
    """Returns the plan that says what each layer of a checkpoint is converted to.

    `scheme` is a scheme or a plain dtype, which is applied with the `options` of `models.plan`.
    It may instead be a finished Plan, from which the layers that are not stored are dropped.
    """
    if isinstance(scheme, Plan):
        options.check_unused()  # It raises if any is set, as none applies to a finished Plan.
        return _without_absent_layers(source, scheme)
    # There is no model if neither transformers nor diffusers builds one that fits the tensors.
    has_model = source.names is not None
    if not has_model:
        _check_options_need_no_model(options)
    converted_only_on_request = _left_by_default(source, options.embeddings)
    return plan_for(source.survey, scheme, options, reserved=converted_only_on_request)
