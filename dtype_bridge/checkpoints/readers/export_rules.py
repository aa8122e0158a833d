"""The tensors that a folder gets, as its readers want them, and its quantization_config.

The readers are transformers, diffusers and vLLM. Only a quantized tensor has a `group`, which holds
its schemes. Its `like` is itself on the meta device, and its `memory_name` is its name in the
model. A stack holds a layer's experts in one 3D tensor.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from dtype_bridge.checkpoints.files.writer import PendingTensor
from dtype_bridge.checkpoints.readers import expert_stacks, targets, transformers_rules, vllm
from dtype_bridge.checkpoints.readers.architectures import is_diffusers
from dtype_bridge.checkpoints.readers.exported import ExportedTensor, Matrix
from dtype_bridge.checkpoints.readers.obstacles import Writable, expert_layers
from dtype_bridge.layouts import compressed_tensors, conv1d, convolutions, gpt_oss
from dtype_bridge.layouts.compressed_tensors import input_tensors
from dtype_bridge.layouts.config import is_expert
from dtype_bridge.layouts.stored import Value
from dtype_bridge.models.layers.kinds import kind_of
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.plumbing.module_names import parent_of
from dtype_bridge.tensors.quantized import QuantizedTensor


class ServingWarning(UserWarning):
    """vLLM would refuse or misread the folder on some GPUs."""


class ExportPlan:
    """The tensors to write, their quantization_config, and what to warn the user of."""

    def __init__(
        self,
        tensors: Sequence[ExportedTensor],
        names: DiskNames | None,
        config: Mapping[str, Any],
        by_class: bool,
        is_wrapped: bool,
    ) -> None:
        """Plans the export. No weight is read or made yet.

        `by_class` lets the largest group target Linears by class and not by name. `is_wrapped` says
        that peft or sentence-transformers will hold the model.

        `names` translates between the model's names and those on disk, and is None if there is no
        model. `config` is the model's config.json.
        """
        writable = Writable(tensors, names)  # It dequantizes those that the layout cannot hold.
        self.tensors: list[PendingTensor] = []
        self.quantization_config: dict[str, Any] | None = None
        self.obstacle_notes = list(writable.notes())  # Why some tensors are dequantized.
        self.notes = list(self.obstacle_notes)  # Those and every other plain warning.
        self.serving_notes: list[str] = []  # Each becomes a ServingWarning.
        self.dequantized_names = writable.obstacles.keys()
        self.convolutions: dict[str, dict[str, Any]] = {}  # Their descriptions, for our notes.
        self.conv1d_names: list[str] = []
        self._names = names
        self._config = config
        self._matrices: dict[str, Matrix] = {}  # By their layers' names on disk.
        self._unquantized_stacks: set[str] = set()  # As patterns for the config's `ignore`.
        self._last_stack: tuple[ExportedTensor, Value] | None = None
        self._uses_gpt_oss_layout = writable.uses_gpt_oss_layout

        # Each tensor goes into `self.tensors`. The layout is gpt-oss's own for its MXFP4 experts,
        # and otherwise compressed-tensors, if anything is quantized.
        quantized = [tensor for tensor in writable.tensors if tensor.group]
        is_compressed = bool(quantized) and not self._uses_gpt_oss_layout
        for tensor in writable.tensors:
            for part in self._split_experts(tensor, is_compressed):
                self._add(part)
        # The layout's quantization_config lists which layers are quantized, or which are not.
        if self._uses_gpt_oss_layout:
            ignored_modules = {
                tensor.module_name for tensor in writable.tensors if tensor.like.ndim > 1
            }
            ignored_modules -= {tensor.module_name for tensor in quantized}
            self.quantization_config = gpt_oss.quantization_config(sorted(ignored_modules))
        elif is_compressed:
            self.quantization_config = targets.config_for(
                self._matrices, names, self._unquantized_stacks, by_class
            )
            self._adapt_to_readers(self.quantization_config, quantized, is_wrapped)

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
        """Yields a stack as one Linear for each expert, where the family's loaders want that.

        Any other tensor is yielded as it is. `is_compressed` says that the folder is in the
        compressed-tensors layout.
        """
        # Such as ["experts.*.gate_proj", "experts.*.up_proj"], or None if it is not split.
        layers = expert_layers(tensor, self._names)
        memory_name = tensor.memory_name
        # transformers itself splits such a stack as it saves, quantized or not.
        is_always_split = memory_name and self._names and self._names.reverse_converter(memory_name)
        if layers is None or not (is_compressed or is_always_split):
            yield tensor
            return
        kind = None if tensor.layer is None else kind_of(tensor.layer)
        transposed = kind is not None and kind.in_axis == 1  # The stack is [E, K, N].
        # A part is one of an expert's matrices: in a gate_up_proj, the gate is 0 and the up 1.
        part_count = len(layers)
        for part, layer in enumerate(layers):
            # Expert 0 gives the shape and scheme of all.
            like = expert_stacks.part_of(tensor.like, 0, part, part_count, transposed)
            for expert in range(tensor.like.shape[0]):
                make = functools.partial(
                    self._expert_matrix, tensor, expert, part, part_count, transposed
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
        """Adds a tensor with all that is stored beside it, and records it for the config."""
        memory_name = tensor.memory_name
        # Under its name in the model it needs no renaming, and so stays with its scale.
        if tensor.group and memory_name and self._is_renamed_without_its_scale(tensor.name):
            tensor = tensor._replace(name=memory_name)
        self._add_values(tensor)
        self._record_layer(tensor)
        self._add_input_tensors(tensor)

    def _add_values(self, tensor: ExportedTensor) -> None:
        """Adds the tensor itself, in the layout for its kind of layer.

        A quantized convolution or Conv1D (GPT-2's transposed Linear) is also recorded for
        dtype_bridge.json, by which the reader knows it.
        """
        name = tensor.name
        group = tensor.group
        split = None  # The function that turns a quantized weight into its stored tensors.
        if group is not None and tensor.is_convolution:
            assert isinstance(tensor.like, QuantizedTensor)
            split = convolutions.tensors
            self.convolutions[name] = convolutions.description(
                tensor.like, group.activations, group.static
            )
        elif group is not None and tensor.is_conv1d:
            split = functools.partial(conv1d.tensors, group)
            self.conv1d_names.append(name)
        elif group is not None:
            split = gpt_oss.tensors if self._uses_gpt_oss_layout else group.tensors
        self.tensors.append(PendingTensor(name, tensor.like, tensor.make, split))

    def _record_layer(self, tensor: ExportedTensor) -> None:
        """Records a matrix, or an unquantized stack, which the config must target or ignore.

        A matrix goes into `_matrices`, and a stack into `_unquantized_stacks`. Any other tensor is
        passed over.
        """
        name = tensor.name
        group = tensor.group
        is_matrix = tensor.like.ndim == 2 and name.rpartition(".")[2] == "weight"
        holds_experts = tensor.like.ndim == 3 and (tensor.is_stack or is_expert(name))
        if group is None and holds_experts:  # The config ignores it, by vLLM's name for it.
            for spelling in name, tensor.memory_name or name:
                module = parent_of(spelling)
                # For "model.layers.3.mlp", a regex for "layers.3.mlp.experts" under any prefix.
                self._unquantized_stacks.add(vllm.pattern_for(vllm.experts_beside(module)))
        # Every matrix but an unquantized embedding is recorded, whatever its class: a router is no
        # Linear in transformers, but is one in vLLM.
        if is_matrix and (group or not isinstance(tensor.layer, nn.Embedding)):
            shape = tensor.like.shape
            # GPT-2's Conv1D holds its weight as [inputs, outputs].
            out_features, in_features = reversed(shape) if tensor.is_conv1d else shape
            self._matrices[tensor.module_name] = Matrix(
                group,
                out_features,
                in_features,
                memory_name=parent_of(tensor.memory_name or name),
                is_embedding=isinstance(tensor.layer, nn.Embedding),
            )

    def _add_input_tensors(self, tensor: ExportedTensor) -> None:
        """Adds the static scale of a quantized layer's input, and the matrix that rotates it.

        A static scale is one that calibration has fixed. The layer may have either, both or
        neither.
        """
        group = tensor.group
        if group is None:
            return
        stem = tensor.name.removesuffix("weight")  # "fc.weight" gives "fc.", for "fc.input_scale".
        if group.activations and group.static and not self._uses_gpt_oss_layout:
            for suffix, scale in input_tensors(group.activations, tensor.input_scale).items():
                self.tensors.append(PendingTensor(stem + suffix, scale, scale.clone))
        if group.rotate:
            for suffix, matrix in compressed_tensors.rotation_tensors(group.rotate).items():
                self.tensors.append(
                    # An open checkpoint does not list this matrix among its tensors.
                    PendingTensor(stem + suffix, matrix, matrix.clone, is_listed=False)
                )

    def _adapt_to_readers(
        self, quantization_config: dict[str, Any], quantized: list[ExportedTensor], is_wrapped: bool
    ) -> None:
        """Adjusts the config for transformers, and records what each loader cannot read.

        It changes `quantization_config` in place, and adds to `notes` and `serving_notes`.
        `is_wrapped` says that peft or sentence-transformers will hold the model.
        """
        if is_diffusers(self._config):
            self.notes.append(
                "diffusers' own loader cannot read compressed-tensors. Use "
                "checkpoints.from_pretrained, or quantization_config=DTypeBridgeConfig()."
            )
            return
        matrices = self._matrices
        names = self._names
        weights = [
            (each.memory_name, each.layer)
            for each in quantized
            if each.memory_name and each.layer is not None
        ]
        # Whether transformers cannot join these quantized experts into stacks as it loads them.
        unstackable = names is not None and transformers_rules.cannot_stack(names, weights)
        # Words for what it would load wrongly with no error, such as "rotated layers", or None.
        misread = transformers_rules.misread(matrices, names, bool(self.conv1d_names), unstackable)
        self.notes += transformers_rules.adapt(
            quantization_config, matrices, self._config, misread, is_wrapped
        )
        self._note_vllm_failures()

    def _note_vllm_failures(self) -> None:
        """Records a warning for each reason why vLLM would refuse or misread the folder."""
        tensor_names = {tensor.name for tensor in self.tensors}
        served = vllm.Served(self._matrices, self._config, tensor_names)
        self.notes += vllm.caveats(served)  # What fails in only some families of models.
        by_gpu = vllm.causes(served)  # By a GPU's name, why it would fail there, or None.
        if vllm.is_served(self._config):  # It is a language model.
            self.serving_notes += vllm.notes_by_cause(by_gpu)
        elif all(by_gpu.values()):  # It is no language model, so only a failure on all GPUs counts.
            self.notes += vllm.notes_by_cause(by_gpu)

    def add_kv_cache(self, scheme: object) -> None:
        """Puts a KV cache's scheme in the config, or notes that there is no config to hold it."""
        if scheme and self.quantization_config is not None:
            self.quantization_config["kv_cache_scheme"] = scheme
        elif scheme:
            self.notes.append("The KV cache's scheme is not written, as no weight is quantized.")
