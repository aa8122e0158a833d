"""What each stored tensor of a checkpoint becomes: it is quantized, cast or copied.

A `MappedTensor` ties a stored tensor to the model: its `target` is the model's tensor, whose
`label` is its layer's name in the plan, and its `source` lists the stored tensors that make it.
`self._source.names` is None if no library knows the model. In an `ExportedTensor`, `like` is the
result on the meta device, and `make` computes it. A stack holds a layer's experts in one 3D tensor.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dtype_bridge.checkpoints.reader import high_precision_dtype
from dtype_bridge.checkpoints.readers import kv_cache
from dtype_bridge.checkpoints.readers.expert_stacks import part_of
from dtype_bridge.checkpoints.readers.exported import GROUPED_ROWS, ExportedTensor
from dtype_bridge.checkpoints.readers.tensor_mapping import Assembly, ExpertMatrices, TensorSource
from dtype_bridge.checkpoints.source import FolderSource, MappedTensor, values_like
from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError
from dtype_bridge.layouts.config import is_expert
from dtype_bridge.layouts.input_scales import input_scale_names, static_input_scale
from dtype_bridge.layouts.stored import Value, check_fits, dequantized, meta_tensor
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.sources import ALL_EXPERTS, Conversion, cache_scales_of
from dtype_bridge.plumbing.module_names import joined, lineage
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import WIDE_FLOATS

_CONV1D_MODELS = "gpt2", "openai-gpt", "imagegpt"


def _quantized(conversion: Conversion, name: str, experts: slice = ALL_EXPERTS) -> QuantizedTensor:
    """Returns a quantized weight, or some experts. A bad weight is a CheckpointError."""
    try:
        return conversion.quantized(name, experts)
    except ArgumentError as error:  # It is the checkpoint's weight that is at fault.
        raise CheckpointError(str(error)) from error


class Rewriting:
    """Each tensor keeps the name that it has in the source, and experts stay in their matrices."""

    def __init__(self, source: FolderSource, plan: Plan, conversion: Conversion) -> None:
        """Prepares to rewrite `source`. `conversion` makes each of the plan's weights on demand."""
        self._source = source
        self._checkpoint = source.checkpoint
        self._plan = plan
        self._conversion = conversion
        self._skipped = set(plan.skipped)
        self._dropped_input_scales: list[str] = []
        # From a layer's name to its quantized weight on the meta device.
        self._meta_weight = functools.cache(conversion.outline)
        # An expert's gate and up are quantized together, and its down may be written between them.
        self._cached_expert = functools.lru_cache(maxsize=2)(self._quantized_expert)
        self._expert_and_part = {  # By stored name. In a gate_up_proj, gate is part 0 and up 1.
            stored_name: (expert, part)
            for each in source.sources.values()
            if each.stack is not None
            for expert, parts in enumerate(each.stack.stored_names)
            for part, stored_name in enumerate(parts)
        }

    def _quantized_expert(self, name: str, expert: int) -> QuantizedTensor:
        """Returns one expert of the layer `name`, quantized, as a stack of length 1."""
        return _quantized(self._conversion, name, slice(expert, expert + 1))

    def _expert_matrix(self, name: str, stack: ExpertMatrices, expert: int, part: int) -> Value:
        """Returns one expert's gate, up or down matrix, quantized.

        `name` is the layer's in the plan. In a gate_up_proj, `part` is 0 for the gate and 1 for the
        up. In any other stack it is 0.
        """
        part_count = len(stack.stored_names[expert])
        stack_of_one = self._cached_expert(name, expert)
        return part_of(stack_of_one, 0, part, part_count, stack.is_transposed)

    def _cast(self, name: str, dtype: torch.dtype, source: TensorSource | None = None) -> Tensor:
        """Returns a stored tensor, or the one that `source` assembles, in a plain dtype."""
        fetch = self._checkpoint.__getitem__
        value = fetch(name) if source is None else source.assemble(fetch)
        check_fits(name, value, dtype)
        return cast(dequantized(value, dtype), dtype)

    def _smoothed(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns the model's tensor `name` as calibration has changed it, in a plain dtype."""
        return cast(dequantized(self._conversion.calibrated[name]), dtype)

    def _obstacle(self, mapped: MappedTensor | None) -> str:
        """Returns why a tensor cannot be written quantized, or "" if it can.

        `mapped` is None if the model has no place for the tensor.
        """
        # GPT-2's Conv1D is a Linear whose weight is transposed, which the stored tensor does not
        # show.
        may_have_conv1d = self._checkpoint.config.get("model_type") in _CONV1D_MODELS
        has_model = self._source.names is not None
        if may_have_conv1d and not has_model:
            return "only transformers tells a Conv1D from a Linear, and it does not know this model"
        if mapped is None:  # The model has no place for it.
            return ""
        if mapped.source.assembly is Assembly.REARRANGED:
            return "transformers rearranges it"
        return "its weight is tied" if self._source.is_tied(mapped.target) else ""

    def _plain_dtype(self, name: str, mapped: MappedTensor | None) -> torch.dtype | None:
        """Returns the plain dtype that the plan gives a stored tensor, or None.

        A plan of one plain dtype casts every matrix and layer's bias that it does not skip.

        `name` is the stored name. None means that it is not cast: it is copied or quantized.
        """
        like = values_like(self._checkpoint, name)
        model_name = name if mapped is None else mapped.target.name
        module_name, _, attribute = model_name.rpartition(".")
        is_bias = attribute == "bias"
        # Its layer's name in the plan.
        layer = module_name if is_bias or mapped is None else mapped.target.label
        if like.dtype not in WIDE_FLOATS:  # Only floats of 16 bits or more are cast.
            return None
        if like.ndim < 2 and not is_bias:  # Such as a norm's weight.
            return None
        entry = self._plan.layers.get(layer)
        # A norm's bias has no entry in the plan, and so keeps its dtype.
        is_matrix_or_layer_bias = like.ndim > 1 or entry is not None
        # `lineage` gives the name itself, and that of each module above it.
        is_in_skipped_module = not self._skipped.isdisjoint(lineage(model_name))
        if entry is not None and (entry.scheme is not None or entry.is_skipped):
            scheme = entry.scheme  # The layer's entry overrides the plan's default.
        elif is_matrix_or_layer_bias and not is_in_skipped_module:
            scheme = self._plan.scheme
        else:
            return None
        return scheme if isinstance(scheme, torch.dtype) else None

    def _kept_input_scale(self, name: str, tensor: ExportedTensor) -> dict[str, Tensor]:
        """Returns the source's static input scale if the inputs stay as they are, or else {}.

        A stored scale that is dropped is recorded for `caveats`.

        `name` is the stored weight, and `tensor` what it becomes. A static scale is one that
        calibration fixed, and comes as keyword arguments of `quantize`, such as {"scale": ...}.
        """
        if name not in self._checkpoint._quantized:
            return {}
        declared = self._checkpoint._layer_config(name)  # What the source's config says.
        is_same = (declared.activations, declared.rotate) == (tensor.activations, tensor.rotate)
        if tensor.activations and declared.static and is_same:
            return static_input_scale(self._checkpoint, [name], tensor.activations)
        self._dropped_input_scales += input_scale_names(self._checkpoint, name).values()
        return {}

    def _quantized_tensor(
        self, name: str, copied: ExportedTensor, mapped: MappedTensor
    ) -> ExportedTensor:
        """Returns `copied` changed to a weight, or an expert's matrix, that the plan quantizes.

        `copied` is the record that would write the stored tensor `name` unchanged. Nothing is
        quantized until the result's `make` is called.
        """
        layer = mapped.target.label
        stack = mapped.source.stack
        entry = self._conversion.layers[layer]
        like: Value = self._meta_weight(layer)
        make: Callable[[], Value] = functools.partial(_quantized, self._conversion, layer)
        if stack is not None:  # `name` is one expert's gate, up or down, cut from the stack.
            expert, part = self._expert_and_part[name]
            part_count = len(stack.stored_names[expert])
            like = part_of(like, 0, part, part_count, stack.is_transposed)  # Experts are all alike.
            make = functools.partial(self._expert_matrix, layer, stack, expert, part)
        has_grouped_rows = entry.held_groups > 1  # Row scales on a grouped transposed convolution.
        return copied._replace(
            like=like,
            make=make,
            activations=entry.activations,
            input_scale=self._conversion.input_scales(layer),
            rotate=entry.rotate,
            obstacle=GROUPED_ROWS if has_grouped_rows else copied.obstacle,
        )

    def _rewritten(self, name: str) -> ExportedTensor:
        """Returns what to write for a stored tensor: it is quantized, smoothed, cast or copied."""
        checkpoint = self._checkpoint
        mapped = self._source.mapped.get(name)  # What it goes into, as the whole or as a part.
        target = self._source.target_of(name)  # Set only if it is a whole tensor of the model.
        old_dtype = values_like(checkpoint, name).dtype
        # Its layer's plan, if the conversion changes that layer.
        entry = None if mapped is None else self._conversion.layers.get(mapped.target.label)
        # This record copies it unchanged. The branches below replace what differs.
        tensor = ExportedTensor(
            kv_cache.usual_name(name),  # Only ModelOpt's names for KV cache scales change.
            like=checkpoint.describe(name),
            make=functools.partial(checkpoint.__getitem__, name),
            make_unquantized=functools.partial(self._cast, name, old_dtype),
            memory_name=None if target is None else target.name,
            layer=None if target is None else target.module,
            plan_name=mapped.target.label if mapped and entry else None,
            obstacle=self._obstacle(mapped),
        )
        new_dtype = self._plain_dtype(name, mapped)
        if mapped and entry and entry.is_quantized:
            tensor = self._quantized_tensor(name, tensor, mapped)
        elif target is not None and target.name in self._conversion.calibrated:
            # It stays unquantized, but smoothing has changed its values, as it does a norm's.
            dtype = new_dtype or old_dtype
            make = functools.partial(self._smoothed, target.name, dtype)
            tensor = tensor._replace(like=meta_tensor(tensor.like.shape, dtype), make=make)
        elif new_dtype is not None:
            make = functools.partial(self._cast, name, new_dtype)
            tensor = tensor._replace(like=meta_tensor(tensor.like.shape, new_dtype), make=make)
        elif isinstance(tensor.like, QuantizedTensor):  # Its codes are copied.
            tensor = tensor._replace(activations=checkpoint._layer_config(name).activations)
        # Without a newly calibrated input scale, the source's is kept if it still applies.
        return tensor._replace(
            input_scale=tensor.input_scale or self._kept_input_scale(name, tensor)
        )

    def _restacked(self, tensors: list[ExportedTensor]) -> Iterator[ExportedTensor]:
        """Yields the tensors, with the experts' matrices joined into 3D stacks where needed.

        Some families, such as Llama 4, store a matrix for each expert only while they are
        quantized. If nothing in the new folder is quantized, they need their stacks back. In every
        other case the tensors are yielded unchanged.
        """
        names = self._source.names
        has_quantized = any(tensor.group for tensor in tensors)  # `group` is None otherwise.
        if names is None:  # There is no model to say which matrices make a stack.
            yield from tensors
            return
        transformers_stacks_on_loading = names.has_stacks
        if transformers_stacks_on_loading or has_quantized:
            yield from tensors
            return
        for tensor in tensors:
            mapped = self._source.mapped.get(tensor.name)
            if mapped is None or mapped.source.stack is None:  # It is no expert's matrix.
                yield tensor
                continue
            matrices = mapped.source  # Those of all the layer's experts, on disk.
            stack = mapped.target  # The model's parameter that holds them.
            # The whole stack takes the place of its first matrix, and the others are dropped.
            if tensor.name == matrices.stored_names[0]:
                like = meta_tensor(stack.current.shape, tensor.like.dtype)
                read_stack = functools.partial(self._cast, stack.name, like.dtype, matrices)
                disk_name = names.on_disk(stack.name)
                yield ExportedTensor(disk_name, like, read_stack, plan_name=tensor.plan_name)

    def tensors(self) -> list[ExportedTensor]:
        """Returns the record of each tensor to write. None is read yet."""
        checkpoint = self._checkpoint
        input_scales: set[str] = set()  # These are written with their weights, if at all.
        for weight in checkpoint._quantized:
            input_scales.update(input_scale_names(checkpoint, weight).values())
        tensors = [self._rewritten(name) for name in checkpoint if name not in input_scales]
        return list(self._restacked(tensors))

    def caveats(self, tensors: list[ExportedTensor]) -> Iterator[str]:
        """Yields a warning for each thing that is not written. Pass it the result of `tensors`.

        Those are dropped input scales, functional operators, and the first stack of experts that
        stays unquantized because we do not know its class.
        """
        if self._dropped_input_scales:
            example = self._dropped_input_scales[0]
            yield f"Static input scales, such as {example}, are not carried over."
        # These are calls such as torch.add in a forward, which have no layer on disk.
        if any(entry.activations for entry in self._plan.operators.values()):
            yield "The plan's quantized functional operators are not written."
        if not isinstance(self._plan.scheme, Scheme):  # No stack was meant to be quantized.
            return
        for tensor in tensors:
            is_unknown_stack = (
                tensor.like.ndim == 3 and is_expert(tensor.name) and not tensor.is_stack
            )
            if is_unknown_stack and not isinstance(tensor.like, QuantizedTensor):
                cause = "their class is not one of transformers' usual ones"
                if self._source.names is None:  # No library builds the checkpoint's model.
                    cause = "transformers is needed, and has to know the model"
                yield f"Stacked experts, such as {tensor.name}, stay unquantized: {cause}."
                return

    def cache_scales(self) -> dict[str, Tensor]:
        """Returns the scales of the plan's KV caches, by their names on disk."""
        names = self._source.names  # It is None if there is no model, and nothing is then renamed.
        by_name = {}
        for attention, scales in cache_scales_of(self._plan.caches).items():
            for key, scale in scales.items():  # `key` is "k_scale" or "v_scale".
                name = joined(attention, key)
                by_name[names.on_disk(name) if names else name] = scale
        return by_name

    def compute(self) -> dict[str, torch.dtype]:
        """Returns the dtype that each layer multiplies in, where one is set, by its weight's name.

        A converted layer has the plan's `compute`, and any other what the source's notes record.
        """
        # The plans of the converted layers. The loop below is over all the model's layers.
        layers = self._conversion.layers
        compute = {}
        for name, entry in self._source.survey.layers.items():
            noted = high_precision_dtype(self._checkpoint._note_for("compute", entry.tensor_name))
            dtype = layers[name].compute if name in layers else noted
            if dtype is not None:
                compute[entry.tensor_name] = dtype
        return compute
