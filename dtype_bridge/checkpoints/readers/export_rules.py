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


def _gpt_oss_config(tensors: Sequence[ExportedTensor]) -> dict[str, Any]:
    """Returns gpt-oss's quantization_config, which lists the layers that are not quantized."""
    layers = {tensor.module_name for tensor in tensors if tensor.like.ndim > 1}
    quantized_layers = {tensor.module_name for tensor in tensors if tensor.group}
    return gpt_oss.quantization_config(sorted(layers - quantized_layers))


def _matrix_of(tensor: ExportedTensor) -> Matrix:
    """Returns the record of a layer's 2D weight, which the config and the readers' rules go by."""
    if tensor.is_conv1d:  # GPT-2's Conv1D holds its weight transposed.
        in_features, out_features = tensor.like.shape
    else:
        out_features, in_features = tensor.like.shape
    return Matrix(
        group=tensor.group,
        out_features=out_features,
        in_features=in_features,
        memory_name=parent_of(tensor.memory_name or tensor.name),
        is_embedding=isinstance(tensor.layer, nn.Embedding),
    )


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
            self.quantization_config = _gpt_oss_config(writable.tensors)
        elif is_compressed:
            self.quantization_config = targets.config_for(
                self._matrices, names, self._unquantized_stacks, by_class
            )
            self._adapt_to_readers(self.quantization_config, quantized, is_wrapped)

    def _expert_matrix(
        self, stack: ExportedTensor, expert: int, part: int, parts: int, transposed: bool
    ) -> Value:
        """Makes one expert's gate, up or down matrix, by cutting it from the stack of all experts.

        An expert has `parts` matrices in the stack, and `part` picks one. A stack's matrices are
        written one after another, so the last stack that was made is cached.
        """
        if self._last_stack is None or self._last_stack[0] is not stack:
            self._last_stack = None  # Frees the old stack before the new one is made.
            self._last_stack = stack, stack.make()
        _, whole = self._last_stack
        return expert_stacks.part_of(whole, expert, part, parts, transposed)

    def _is_split_by_transformers(self, stack: ExportedTensor) -> bool:
        """Returns whether transformers itself splits this stack as it saves, quantized or not."""
        if self._names is None or not stack.memory_name:  # There is no model, or it is not in it.
            return False
        return bool(self._names.reverse_converter(stack.memory_name))

    def _split_experts(
        self, tensor: ExportedTensor, is_compressed: bool
    ) -> Iterator[ExportedTensor]:
        """Yields a stack as one Linear for each expert, where the family's loaders want that.

        Any other tensor is yielded as it is. `is_compressed` says that the folder is in the
        compressed-tensors layout.
        """
        # Such as ["experts.*.gate_proj", "experts.*.up_proj"], or None if it is not split.
        layers = expert_layers(tensor, self._names)
        if layers is None:
            yield tensor
            return
        loaders_want_split = is_compressed or self._is_split_by_transformers(tensor)
        if not loaders_want_split:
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
        if self._names is None:  # There is no model, and so no renaming is known.
            return False
        return self._names.renamed(f"{name}_scale") != f"{self._names.renamed(name)}_scale"

    def _add(self, tensor: ExportedTensor) -> None:
        """Adds a tensor with all that is stored beside it, and records it for the config."""
        memory_name = tensor.memory_name
        # If loading would rename a quantized weight and not its scale, the two would not meet. So
        # it is stored under its name in the model, which needs no renaming.
        if tensor.group and memory_name and self._is_renamed_without_its_scale(tensor.name):
            tensor = tensor._replace(name=memory_name)
        self._add_values(tensor)
        self._record_unquantized_stack(tensor)
        self._record_matrix(tensor)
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

    def _record_unquantized_stack(self, tensor: ExportedTensor) -> None:
        """Records an unquantized stack for the config to ignore. Passes over any other tensor."""
        holds_experts = tensor.like.ndim == 3 and (tensor.is_stack or is_expert(tensor.name))
        is_unquantized_stack = holds_experts and tensor.group is None
        if not is_unquantized_stack:
            return
        for spelling in (tensor.name, tensor.memory_name or tensor.name):
            name_in_vllm = vllm.experts_beside(parent_of(spelling))
            # For "model.layers.3.mlp.experts", a regex for "layers.3.mlp.experts" under any prefix.
            self._unquantized_stacks.add(vllm.pattern_for(name_in_vllm))

    def _record_matrix(self, tensor: ExportedTensor) -> None:
        """Records a matrix for the config to target or ignore, but no unquantized embedding.

        The layer's class does not matter otherwise: a router is no Linear in transformers, but is
        one in vLLM.
        """
        is_matrix = tensor.like.ndim == 2 and tensor.name.rpartition(".")[2] == "weight"
        is_unquantized_embedding = isinstance(tensor.layer, nn.Embedding) and tensor.group is None
        if is_matrix and not is_unquantized_embedding:
            self._matrices[tensor.module_name] = _matrix_of(tensor)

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
        named_layers = [
            (tensor.memory_name, tensor.layer)
            for tensor in quantized
            if tensor.memory_name and tensor.layer is not None
        ]
        # Whether transformers cannot join these quantized experts into stacks as it loads them.
        unstackable = names is not None and transformers_rules.cannot_stack(names, named_layers)
        # Words for what it would load wrongly with no error, such as "rotated layers", or None.
        misread = transformers_rules.misread(
            matrices, names, has_conv1d=bool(self.conv1d_names), unstackable=unstackable
        )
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
