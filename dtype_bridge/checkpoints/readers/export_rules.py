"""Decides how each weight is written, so that the loaders read it right, and writes its config."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.checkpoints.files.writer import PendingTensor
from dtype_bridge.checkpoints.readers import expert_stacks, vllm
from dtype_bridge.checkpoints.readers.architectures import is_diffusers, known_model
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts import compressed_tensors, convolutions, gpt_oss
from dtype_bridge.layouts.compressed_tensors import ConfigGroup, input_tensors
from dtype_bridge.layouts.config import is_expert
from dtype_bridge.layouts.stored import Value
from dtype_bridge.models.layers.kinds import CONV, CONV_TRANSPOSE, class_name, kind_of
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.plumbing.module_names import parent_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import format_of

# Output heads, which a checkpoint leaves out if they are tied. For when the model is not at hand.
_HEADS = "lm_head", "lm_head.decoder", "predictions.decoder", "vocab_projector", "proj_out"
GROUPED_ROWS = "the layout has no row scales for a grouped transposed convolution"


class ExportedTensor(NamedTuple):
    """A tensor to write. If it is quantized, the layout may be unable to hold it."""

    name: str  # On disk.
    like: Value  # What `make` returns, or the same on the meta device.
    make: Callable[[], Value]
    make_unquantized: Callable[[], Tensor] | None = None  # For when it cannot stay quantized.
    memory_name: str | None = None  # Its name in the model, where that is known.
    layer: nn.Module | None = None
    activations: Scheme | None = None
    input_scale: Mapping[str, Tensor] = {}  # The arguments of `quantize` for a static input.
    rotate: int | None = None
    plan_name: str | None = None  # Of its layer, if the conversion changes it.
    obstacle: str = ""  # Why it cannot be written quantized, if the caller knows a reason.

    @property
    def group(self) -> ConfigGroup | None:
        """Its group in the config, or None if it is not quantized."""
        if not isinstance(self.like, QuantizedTensor):
            return None
        return ConfigGroup(self.like.scheme, self.activations, bool(self.input_scale), self.rotate)

    @property
    def module_name(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_stack(self) -> bool:
        """Whether it holds a matrix for each expert."""
        kind = None if self.layer is None else kind_of(self.layer)
        return kind is not None and kind.batch_dims > 0 and self.like.ndim == 3

    @property
    def is_convolution(self) -> bool:
        return self.layer is not None and kind_of(self.layer) in (CONV, CONV_TRANSPOSE)

    def unquantized(self) -> "ExportedTensor":
        shape = tuple(self.like.shape)
        if self.obstacle == GROUPED_ROWS:
            groups, inputs, *rest = shape
            shape = (groups * inputs, *rest)
        like = torch.empty(shape, dtype=self.like.dtype, device="meta")
        make = self.make_unquantized or self.make
        return self._replace(like=like, make=make, activations=None, input_scale={}, rotate=None)


def _is_gpt_oss_stack(tensor: ExportedTensor) -> bool:
    if tensor.layer is None or not tensor.is_stack:
        return False
    return class_name(tensor.layer) == "GptOssExperts"


def _is_gpt_oss_mxfp4(tensor: ExportedTensor) -> bool:
    group = tensor.group
    return _is_gpt_oss_stack(tensor) and group is not None and group.weights.name == "mxfp4"


def _first_and_count(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


# For each group, the names and patterns that it targets. None stands for the unquantized layers.
_Targets = dict[ConfigGroup | None, list[str]]


class ExportPlan:
    """The tensors to write, their quantization_config, and what to warn the user of."""

    def __init__(
        self,
        tensors: Sequence[ExportedTensor],
        names: DiskNames | None,
        config: Mapping[str, Any],
        by_class: bool,
    ) -> None:
        """With `by_class`, the largest group targets every Linear that is not listed elsewhere."""
        self.tensors: list[PendingTensor] = []
        self.quantization_config: dict[str, Any] | None = None
        self.notes: list[str] = []
        self.convolutions: dict[str, dict[str, Any]] = {}  # Their descriptions, for our notes.
        self.dequantized_names: set[str] = set()  # Of the weights that the layout cannot hold.
        self._names = names
        self._config = config
        self._by_class = by_class
        # These three have every matrix, by its layer's name on disk.
        self._groups: dict[str, ConfigGroup | None] = {}
        self._rows: dict[str, int] = {}
        self._memory_names: dict[str, str] = {}
        self._embeddings: set[str] = set()  # Those of the matrices that are quantized embeddings.
        self._unquantized_stacks: set[str] = set()  # As patterns for the config's `ignore`.
        self._last_stack: tuple[ExportedTensor, Value] | None = None
        self._uses_gpt_oss_layout = any(map(_is_gpt_oss_mxfp4, tensors))

        writable = self._writable(tensors)
        is_compressed = not self._uses_gpt_oss_layout and any(tensor.group for tensor in writable)
        for tensor in writable:
            for part in self._split_experts(tensor, is_compressed):
                self._add(part)
        if self._uses_gpt_oss_layout:
            modules = {tensor.module_name for tensor in writable if tensor.like.ndim > 1}
            quantized = {tensor.module_name for tensor in writable if tensor.group}
            self.quantization_config = gpt_oss.quantization_config(sorted(modules - quantized))
        elif is_compressed:
            self.quantization_config = self._compressed_config()
            if not is_diffusers(config):
                self.notes += vllm.complaints(self._groups, self._rows)
            self._adapt_to_loaders(self.quantization_config)
            self._note_misread_experts()
            self._add_rotations(self.quantization_config, {tensor.name for tensor in writable})

    def _expert_layers(self, tensor: ExportedTensor) -> list[str] | None:
        """Returns the Linears that a stack is on disk, or None if the tensor is not split."""
        if self._names is None or tensor.memory_name is None or tensor.layer is None:
            return None
        if not tensor.is_stack:
            return None
        return self._names.expert_layers(tensor.memory_name, tensor.layer)

    def _obstacle(self, tensor: ExportedTensor) -> str:
        """Returns why no scheme could be written, or "". Raises if only this one does not fit."""
        group, layer, shape = tensor.group, tensor.layer, tuple(tensor.like.shape)
        if group is None:
            return ""
        if self._uses_gpt_oss_layout:
            fits = _is_gpt_oss_mxfp4(tensor) and shape[1] % 32 == 0
            return "" if fits else "gpt-oss's layout holds only MXFP4 experts"
        if tensor.obstacle:
            return tensor.obstacle
        if tensor.is_stack:
            if self._expert_layers(tensor) is None:
                reason = "transformers loads this family's experts only unquantized"
                if _is_gpt_oss_stack(tensor):
                    return f"{reason}, or in mxfp4"
                return f"{reason}. vLLM loads them quantized, with for_vllm=True (--for-vllm)"
        elif tensor.is_convolution:
            is_transformers = self._names is not None and hf.is_transformers_model(
                self._names.model
            )
            return "transformers loads convolutions only unquantized" if is_transformers else ""
        elif isinstance(layer, nn.Embedding):
            is_read = group.format == "pack-quantized" and len(group.weights.block) == 1
            if not is_read or group.weights.zero_point:
                return "loaders take an embedding only in symmetric integers, such as int8_row"
        elif layer is not None and not isinstance(layer, nn.Linear):
            return f"compressed-tensors holds Linear layers, not a {class_name(layer)}"
        elif len(shape) != 2:
            return f"compressed-tensors holds matrices, not shape {shape}"
        kind = None if layer is None else kind_of(layer)
        in_axis = kind.in_axis if kind and tensor.is_stack else -1
        group.check(in_features=shape[in_axis])
        return ""

    def _writable(self, tensors: Sequence[ExportedTensor]) -> list[ExportedTensor]:
        """Returns the tensors, with those that the layout cannot hold dequantized."""
        writable = []
        names_by_obstacle = defaultdict(list)
        scheme_errors = []
        for tensor in tensors:
            name, inputs = tensor.name.removesuffix(".weight"), tensor.activations
            lacks_global_scale = inputs and inputs.global_scale and not tensor.input_scale
            if lacks_global_scale and not (self._uses_gpt_oss_layout or tensor.is_convolution):
                raise CheckpointError(
                    f"{name}: Calibrate first: compressed-tensors stores "
                    f"a global scale for {inputs} inputs."
                )
            try:
                obstacle = self._obstacle(tensor)
            except CheckpointError as error:
                obstacle = str(error).removesuffix(".")
                scheme_errors.append(f"{name}: {error}")
            if obstacle:
                names_by_obstacle[obstacle].append(name)
                self.dequantized_names.add(tensor.name)
            writable.append(tensor.unquantized() if obstacle else tensor)
        if scheme_errors and not any(tensor.group for tensor in writable):
            raise CheckpointError(
                f"{scheme_errors[0]} Or use models.convert, and "
                "store model.state_dict() and plan.save(...)."
            )
        for obstacle, names in names_by_obstacle.items():
            self.notes.append(f"{_first_and_count(names)}: written unquantized, as {obstacle}.")
        return writable

    def _expert_matrix(
        self, stack: ExportedTensor, expert: int, part: int, parts: int, transposed: bool
    ) -> Value:
        """Makes one matrix of a stack. They are written in a row, so the last stack is cached."""
        if self._last_stack is None or self._last_stack[0] is not stack:
            self._last_stack = None  # Frees the old stack before the new one is made.
            self._last_stack = stack, stack.make()
        _, whole = self._last_stack
        return expert_stacks.part_of(whole, expert, part, parts, transposed)

    def _split_experts(
        self, tensor: ExportedTensor, is_compressed: bool
    ) -> Iterator[ExportedTensor]:
        """Yields a stack as one Linear for each expert, where the family's loaders want that."""
        layers, name = self._expert_layers(tensor), tensor.memory_name
        is_always_split = name and self._names and self._names.reverse_converter(name)
        if layers is None or not (is_compressed or is_always_split):
            yield tensor
            return
        kind = None if tensor.layer is None else kind_of(tensor.layer)
        transposed = kind is not None and kind.in_axis == 1
        parts = len(layers)
        for part, layer in enumerate(layers):
            like = expert_stacks.part_of(tensor.like, 0, part, parts, transposed)
            for expert in range(tensor.like.shape[0]):
                make = functools.partial(
                    self._expert_matrix, tensor, expert, part, parts, transposed
                )
                yield ExportedTensor(
                    name=f"{layer.replace('*', str(expert))}.weight",
                    like=like,
                    make=make,
                    activations=tensor.activations,
                    input_scale=tensor.input_scale,
                )

    def _is_renamed_without_its_scale(self, name: str) -> bool:
        """Returns whether transformers, as it loads, would rename a weight but not its scale."""
        if self._names is None:
            return False
        return self._names.renamed(f"{name}_scale") != f"{self._names.renamed(name)}_scale"

    def _add(self, tensor: ExportedTensor) -> None:
        name, group = tensor.name, tensor.group
        if group and tensor.memory_name and self._is_renamed_without_its_scale(name):
            name = tensor.memory_name
        split = None
        if group is not None and tensor.is_convolution:
            assert isinstance(tensor.like, QuantizedTensor)
            split = convolutions.tensors
            self.convolutions[name] = convolutions.description(
                tensor.like, group.activations, group.static
            )
        elif group is not None:
            split = gpt_oss.tensors if self._uses_gpt_oss_layout else group.tensors
        self.tensors.append(PendingTensor(name, tensor.like, tensor.make, split))

        stem = name.removesuffix("weight")
        is_matrix = tensor.like.ndim == 2 and name.rpartition(".")[2] == "weight"
        if group is None and tensor.like.ndim == 3 and (tensor.is_stack or is_expert(name)):
            for spelling in name, tensor.memory_name or name:
                module = parent_of(spelling)
                self._unquantized_stacks.add(vllm.pattern_for(vllm.experts_beside(module)))
        # A router is no Linear in transformers, but is one in vLLM.
        if is_matrix and (group or not isinstance(tensor.layer, nn.Embedding)):
            layer = stem.removesuffix(".")
            self._groups[layer] = group
            if isinstance(tensor.layer, nn.Embedding):
                self._embeddings.add(layer)
            self._rows[layer] = tensor.like.shape[0]
            self._memory_names[layer] = (tensor.memory_name or name).rpartition(".")[0]
        if group and group.activations and group.static and not self._uses_gpt_oss_layout:
            for suffix, scale in input_tensors(group.activations, tensor.input_scale).items():
                self.tensors.append(PendingTensor(stem + suffix, scale, scale.clone))
        if group and group.rotate:
            for suffix, matrix in compressed_tensors.rotation_tensors(group.rotate).items():
                self.tensors.append(
                    PendingTensor(stem + suffix, matrix, matrix.clone, is_listed=False)
                )

    def _targets(self) -> tuple[_Targets, _Targets]:
        """Returns the dense layers' targets and the experts', named as on disk and in memory."""
        dense: _Targets = defaultdict(list)
        experts: _Targets = defaultdict(list)
        stacks: dict[str, dict[str, ConfigGroup | None]] = defaultdict(dict)
        for layer, group in self._groups.items():
            if match := vllm.ONE_EXPERT.fullmatch(layer):
                stacks[match["stem"]][layer] = group
            elif layer not in self._embeddings:
                dense[group] += dict.fromkeys([layer, self._memory_names[layer]])
        for stem, layers in stacks.items():
            groups = set(layers.values())
            if len(groups) == 1:
                memory_stem = self._names.renamed(f"{stem}.")[:-1] if self._names else stem
                spellings = dict.fromkeys([stem, memory_stem])
                experts[groups.pop()] += [rf"re:{re.escape(name)}\." for name in spellings]
            else:
                for layer, group in layers.items():
                    experts[group].append(f"re:{re.escape(layer)}$")
        return dense, experts

    def _unquantized_linears(self, quantized: set[str]) -> Iterator[str]:
        """Yields the Linears to ignore, with the tied heads that the checkpoint leaves out."""
        if self._names is None:
            for head in _HEADS:
                if not any(name.endswith(head) for name in quantized):
                    yield f"re:.*{re.escape(head)}$"
            return
        for path, module in self._names.model.named_modules(remove_duplicate=False):
            name = self._names.bare(path)
            is_targeted = isinstance(module, nn.Linear) or (
                self._embeddings and isinstance(module, nn.Embedding)
            )
            if is_targeted and name not in quantized:
                yield name
                yield self._names.on_disk(f"{name}.weight")[: -len(".weight")]

    def _compressed_config(self) -> dict[str, Any]:
        dense, experts = self._targets()
        quantized = {self._memory_names[layer] for layer, group in self._groups.items() if group}
        ignored = {*dense.pop(None, []), *experts.pop(None, []), *self._unquantized_stacks}
        ignored.update(self._unquantized_linears(quantized))
        if self._by_class and dense:
            largest = max(dense, key=lambda group: len(dense[group]))
            dense[largest] = ["Linear"]
        for layer in sorted(self._embeddings):
            dense[self._groups[layer]] += dict.fromkeys([layer, self._memory_names[layer]])
        if self._embeddings:  # vLLM gives most embeddings no name, and so goes by their class.
            dense[self._groups[min(self._embeddings)]].append("Embedding")
            self.notes.append(
                f"{vllm.VLLM} loads a quantized embedding in some families, such as Llama, and "
                "refuses it in others."
            )
        groups = [(group, names) for group, names in (*dense.items(), *experts.items()) if group]
        return compressed_tensors.quantization_config(groups, sorted(ignored - quantized))

    def _initializer_needs_packed_weights(self) -> bool:
        """Returns whether transformers would look for a `weight` that a packed layer lacks."""
        if self._embeddings:
            return True
        packed = [name for name, group in self._groups.items() if group and "pack" in group.format]
        model = known_model(self._config) if packed else None
        if model is None:
            return False
        modules = dict(model.named_modules())
        for name in packed:
            if module := modules.get(self._memory_names[name]):
                parameters_of(module).pop("weight", None)
                hf.mark_as_loaded(module)
        try:
            model.initialize_weights()
        except AttributeError:
            return True
        return False

    def _adapt_to_loaders(self, quantization_config: dict[str, Any]) -> None:
        """Has transformers dequantize as it loads, where it must, and notes what will not load."""
        if is_diffusers(self._config):
            self.notes.append(
                "diffusers has no loader for compressed-tensors. Use checkpoints.from_pretrained."
            )
            return
        dense = {group for name, group in self._groups.items() if group and not is_expert(name)}
        # By default, compressed-tensors dequantizes these to bfloat16 whatever the model's dtype.
        has_8_bit_scales = any(format_of(group.weights.scale).bits == 8 for group in dense)
        model_dtype = self._config.get("dtype") or self._config.get("torch_dtype")
        gets_wrong_dtype = has_8_bit_scales and model_dtype in ("float32", "float16")
        if gets_wrong_dtype or self._initializer_needs_packed_weights():
            if len(dense) == 1:
                quantization_config["dequantize"] = True
            else:
                self.notes.append(
                    "transformers loads this model with one scheme only, or perhaps in bfloat16."
                )

    def _note_misread_experts(self) -> None:
        if self._names is None or not self._names.has_stacks:
            return
        groups = {group for name, group in self._groups.items() if group and ".experts." in name}
        if what := expert_stacks.misread_by_transformers(groups):
            self.notes.append(
                f"transformers 5.27 does not load {what} correctly, though "
                "checkpoints.from_pretrained does. For transformers, give all the experts the same "
                "one of int8_row, int4_group and mxfp4, with unquantized inputs."
            )

    def _add_rotations(self, quantization_config: dict[str, Any], names: set[str]) -> None:
        """`names` are those of all the tensors, among which are the biases."""
        layers_by_size: dict[int, list[str]] = defaultdict(list)
        for layer, group in self._groups.items():
            if group and group.rotate:
                layers_by_size[group.rotate] += dict.fromkeys([layer, self._memory_names[layer]])
        if not layers_by_size:
            return
        quantization_config["transform_config"] = compressed_tensors.transform_config(
            layers_by_size
        )
        self.notes += vllm.rotation_complaints(self._groups, names, self._config)
        self.notes.append(
            f"A rotated checkpoint is for checkpoints.from_pretrained, and for {vllm.VLLM} without "
            "tensor parallelism. transformers 5.27 ignores the rotation, and gives wrong outputs."
        )

    def add_kv_cache(self, scheme: object) -> None:
        if scheme and self.quantization_config is not None:
            self.quantization_config["kv_cache_scheme"] = scheme
        elif scheme:
            self.notes.append("The KV cache's scheme is not written, as no weight is quantized.")
