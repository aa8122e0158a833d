"""Which quantized tensors a folder cannot hold, and so gets unquantized.

An obstacle is the reason, in the words of a warning. Only a quantized tensor has a `group`, which
holds its schemes. A stack holds a layer's experts in one 3D tensor.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge.checkpoints.readers.exported import ONE_EXPERT, ExportedTensor
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.models.layers.kinds import class_name, kind_of
from dtype_bridge.models.plans.disk_names import DiskNames

TRANSFORMERS_CONVOLUTION = "a convolution, which transformers loads only unquantized"
_MXFP4_BLOCK = 32


def _is_gpt_oss_stack(tensor: ExportedTensor) -> bool:
    if tensor.layer is None or not tensor.is_stack:
        return False
    return class_name(tensor.layer) == "GptOssExperts"


def _is_gpt_oss_mxfp4(tensor: ExportedTensor) -> bool:
    group = tensor.group
    return _is_gpt_oss_stack(tensor) and group is not None and group.weights.name == "mxfp4"


def _first_and_count(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def expert_layers(tensor: ExportedTensor, names: DiskNames | None) -> list[str] | None:
    """Returns the names of the Linears that a stack of experts is split into on disk.

    For a gate_up_proj, they may be ["experts.*.gate_proj", "experts.*.up_proj"], with * for the
    expert's number. Returns None if the tensor is no stack, if it stays stacked, or if there is no
    model to tell.
    """
    if names is None or tensor.memory_name is None or tensor.layer is None or not tensor.is_stack:
        return None
    return names.expert_layers(tensor.memory_name, tensor.layer)


def _stack_obstacle(stack: ExportedTensor, names: DiskNames | None) -> str:
    """Returns why a stack of experts is not held quantized, or "" if it is."""
    is_split_into_linears = expert_layers(stack, names) is not None
    if is_split_into_linears:
        return ""
    reason = "transformers loads this family's experts only unquantized"
    if _is_gpt_oss_stack(stack):
        return f"{reason}, or in mxfp4"
    return f"{reason}. vLLM loads them quantized, with for_vllm=True (--for-vllm)"


def _embedding_obstacle(group: ConfigGroup) -> str:
    """Returns why an embedding is not held in this group's scheme, or "" if it is."""
    is_integer = group.format == "pack-quantized"  # Integers that are packed into int32.
    is_by_row_or_group = len(group.weights.block) == 1  # A 1-D block lies within one row.
    if is_integer and is_by_row_or_group and not group.weights.zero_point:
        return ""
    return "loaders take an embedding only in symmetric integers, such as int8_row"


def _layer_kind_obstacle(
    tensor: ExportedTensor, group: ConfigGroup, names: DiskNames | None
) -> str:
    """Returns why this kind of layer is not held quantized, or "" if it is.

    `group` is the tensor's own. `names` translates the model's names to those on disk, and is None
    if there is no model. `tensor.layer` is None too where the module is not known.
    """
    layer = tensor.layer
    if tensor.is_stack:
        return _stack_obstacle(tensor, names)
    if tensor.is_convolution:
        is_transformers = names is not None and hf.is_transformers_model(names.model)
        return "transformers loads convolutions only unquantized" if is_transformers else ""
    if isinstance(layer, nn.Embedding):
        return _embedding_obstacle(group)
    if layer is not None and not (isinstance(layer, nn.Linear) or tensor.is_conv1d):
        return f"compressed-tensors holds Linear layers, not a {class_name(layer)}"
    if tensor.like.ndim != 2:
        return f"compressed-tensors holds matrices, not shape {tuple(tensor.like.shape)}"
    return ""


def _in_features(tensor: ExportedTensor) -> int:
    """Returns the size of the weight's input axis. Only a stack or Conv1D may not have it last."""
    kind = None if tensor.layer is None else kind_of(tensor.layer)
    in_axis = kind.in_axis if kind and (tensor.is_stack or tensor.is_conv1d) else -1
    return int(tensor.like.shape[in_axis])


def _experts_key(tensor: ExportedTensor) -> object:
    """Returns a key that the experts of one layer share, or None for any other tensor.

    For a stack, it is the module. For "mlp.experts.3.up_proj.weight", it is "mlp.experts".
    """
    if tensor.layer is not None:
        kind = kind_of(tensor.layer)
        holds_experts = kind is not None and kind.batch_dims > 0
        return tensor.layer if holds_experts else None
    match = ONE_EXPERT.fullmatch(tensor.module_name)
    return match["stem"] if match else None


def _check_calibrated(tensor: ExportedTensor) -> None:
    """Raises if compressed-tensors stores a global scale for the inputs, and there is none."""
    inputs = tensor.activations
    if not inputs or not inputs.global_scale:  # Only schemes such as nvfp4 have one.
        return
    if tensor.is_convolution:  # It is written in our own layout, which needs none.
        return
    if not tensor.input_scale:
        raise CheckpointError(
            f"{tensor.name.removesuffix('.weight')}: Calibrate first: compressed-tensors stores "
            f"a global scale for {inputs} inputs."
        )


class Writable:
    """The tensors, with those that the layout cannot hold dequantized."""

    def __init__(self, tensors: Sequence[ExportedTensor], names: DiskNames | None) -> None:
        """Finds the quantized tensors that the layout cannot hold, and dequantizes their records.

        `obstacles` gets the reason for each, and `tensors` all the records to write. Raises if no
        tensor stays quantized, and for at least one the reason is its scheme.
        """
        self.uses_gpt_oss_layout = any(map(_is_gpt_oss_mxfp4, tensors))
        self._names = names
        self._scheme_errors: list[str] = []
        quantized = [tensor for tensor in tensors if tensor.group]
        self.obstacles = self._obstacles(quantized)  # By the names of those to dequantize.
        if self._scheme_errors and len(self.obstacles) == len(quantized):
            raise CheckpointError(
                f"{self._scheme_errors[0]} Or use models.convert, and "
                "store model.state_dict() and plan.save(...)."
            )
        self.tensors = [
            tensor.unquantized() if tensor.name in self.obstacles else tensor for tensor in tensors
        ]

    def _obstacles(self, quantized: Sequence[ExportedTensor]) -> dict[str, str]:
        """Returns, by name, the reason for each tensor that has to be written unquantized."""
        by_tensor = {tensor.name: self._obstacle(tensor) for tensor in quantized}
        # Every loader wants all the experts of a layer quantized, or none.
        by_experts = {}  # By `_experts_key`, the last obstacle among the tensors of those experts.
        for tensor in quantized:
            if by_tensor[tensor.name] and (key := _experts_key(tensor)) is not None:
                by_experts[key] = by_tensor[tensor.name]
        obstacles = {}
        for tensor in quantized:
            if obstacle := by_tensor[tensor.name] or by_experts.get(_experts_key(tensor)):
                obstacles[tensor.name] = obstacle
        return obstacles

    def _obstacle(self, tensor: ExportedTensor) -> str:
        """Returns why the layout cannot hold this quantized tensor, or "" if it can.

        A scheme that the layout refuses is also recorded in `_scheme_errors`. Raises if the inputs
        need a global scale that has not been calibrated.
        """
        group = tensor.group
        assert group is not None
        if self.uses_gpt_oss_layout:  # Its stacks are [E, K, N], in blocks along K.
            fits = _is_gpt_oss_mxfp4(tensor) and tensor.like.shape[1] % _MXFP4_BLOCK == 0
            return "" if fits else "gpt-oss's layout holds only MXFP4 experts"
        _check_calibrated(tensor)
        # `tensor.obstacle` is one that the caller knew of already, such as a tied weight.
        obstacle = tensor.obstacle or _layer_kind_obstacle(tensor, group, self._names)
        if obstacle or tensor.is_convolution:  # Our own layout for convolutions takes any scheme.
            return obstacle
        try:
            # It raises if the config cannot describe a scheme, or a row is not whole groups.
            group.check(_in_features(tensor))
        except CheckpointError as error:
            layer_name = tensor.name.removesuffix(".weight")
            self._scheme_errors.append(f"{layer_name}: {error}")
            return str(error).removesuffix(".")
        return ""

    def notes(self) -> Iterator[str]:
        """Yields a warning for each obstacle, with the layers that it stops."""
        names_by_obstacle = defaultdict(list)
        for name, obstacle in self.obstacles.items():
            names_by_obstacle[obstacle].append(name.removesuffix(".weight"))
        for obstacle, names in names_by_obstacle.items():
            yield f"{_first_and_count(names)}: written unquantized, as {obstacle}."
