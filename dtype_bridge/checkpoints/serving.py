"""Applies the known rules of vLLM and transformers to a checkpoint that is already written."""

from collections.abc import Iterator, Sequence

from torch import nn

from dtype_bridge.checkpoints.files.source_files import is_pipeline_folder
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.readers import transformers_rules, vllm
from dtype_bridge.checkpoints.readers.exported import Matrix
from dtype_bridge.checkpoints.readers.tensor_mapping import Assembly
from dtype_bridge.checkpoints.source import FolderSource, folder_source
from dtype_bridge.graphs.gpus import Gpu
from dtype_bridge.layouts import conv1d
from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.layouts.config import is_expert
from dtype_bridge.plumbing.json_files import PathLike, as_path
from dtype_bridge.plumbing.module_names import parent_of
from dtype_bridge.tensors.quantized import QuantizedTensor


def _is_compressed_tensors(checkpoint: Checkpoint) -> bool:
    config = checkpoint._quantization
    return config is not None and config.method == "compressed-tensors"


def _matrices(checkpoint: Checkpoint) -> dict[str, Matrix]:
    """Returns each matrix by its layer's name, with its config group if it is stored quantized.

    A group is the schemes of a layer's weight and inputs. The config's scheme for the weight comes
    before the one that its tensors show, since vLLM goes by the config.
    """
    matrices = {}
    conv1d_names = set(conv1d.listed_in(checkpoint._notes))  # GPT-2's weights, which are [K, N].
    for name in checkpoint:
        like = checkpoint.describe(name)  # On the meta device.
        declared = checkpoint._layer_config(name)  # What the config says of its layer.
        if like.ndim != 2 or not name.endswith(".weight"):
            continue
        group = None
        if isinstance(like, QuantizedTensor):
            scheme = declared.scheme or like.scheme
            group = ConfigGroup(
                scheme, declared.activations, bool(declared.static), declared.rotate
            )
        out_features, in_features = reversed(like.shape) if name in conv1d_names else like.shape
        matrices[parent_of(name)] = Matrix(group, out_features, in_features)
    return matrices


def _wrongly_declared(source: FolderSource) -> Iterator[str]:
    """Yields the tensors that are stored unquantized, and that vLLM would build quantized.

    vLLM does so if the config gives their layer a scheme. Only matrices, other than embeddings, and
    stacks of experts are looked at.
    """
    checkpoint = source.checkpoint
    for name in checkpoint:
        like = checkpoint.describe(name)
        target = source.target_of(name)
        if name in checkpoint._quantized:
            continue
        if target is None:  # It is not, by itself, one of the model's tensors.
            continue
        name_in_vllm = None  # The name under which vLLM looks the layer up in the config.
        if like.ndim == 3 and is_expert(target.name):
            # For a stack of experts, the first one's down_proj stands for all.
            name_in_vllm = f"{vllm.experts_beside(parent_of(name))}.0.down_proj.weight"
        elif like.ndim == 2 and name.endswith(".weight"):
            name_in_vllm = None if isinstance(target.module, nn.Embedding) else name
        if name_in_vllm and checkpoint._layer_config(name_in_vllm).scheme:
            yield name


def causes_by_gpu(
    source: FolderSource, gpus: Sequence[Gpu] = (), tensor_parallel: int = 1
) -> dict[str, str | None]:
    """Returns why vLLM would refuse or misread the checkpoint, or None, by each GPU's name.

    The result is empty for a model or a layout for which vLLM's rules are not known.

    It covers the usual GPUs and `gpus`. `tensor_parallel` is the number of GPUs that share the
    model. An unquantized tensor that the config declares quantized is the cause on every GPU.
    """
    checkpoint = source.checkpoint
    has_known_layout = checkpoint._quantization is None or _is_compressed_tensors(checkpoint)
    is_language_model = vllm.is_served(checkpoint.config)
    if not (is_language_model and has_known_layout):
        return {}
    matrices = _matrices(checkpoint)
    # vLLM keeps one global scale for all the layers that it fuses, so theirs have to be equal.
    global_scales = {
        layer: float(checkpoint._shards.read(f"{layer}.weight_global_scale"))
        for layer, matrix in matrices.items()
        if matrix.group and f"{layer}.weight_global_scale" in checkpoint._shards.headers
    }
    # `checkpoint` serves here as the collection of its tensors' names.
    served = vllm.Served(matrices, checkpoint.config, checkpoint, global_scales)
    by_gpu = vllm.causes(served, gpus, tensor_parallel)
    if name := next(_wrongly_declared(source), None):
        cause = f"{name} is not quantized, but the config does not ignore it, so vLLM misreads it."
        return dict.fromkeys(by_gpu, cause)
    return by_gpu


def causes_in(folder: PathLike, gpus: Sequence[Gpu], tensor_parallel: int) -> dict[str, str | None]:
    """Returns `causes_by_gpu` for a folder, or nothing for a pipeline's."""
    root = as_path(folder)
    if is_pipeline_folder(root):
        return {}
    return causes_by_gpu(folder_source(Checkpoint(root)), gpus, tensor_parallel)


def misread_by_transformers(source: FolderSource) -> str | None:
    """Returns what transformers' own loader is known to get wrong, if anything."""
    checkpoint = source.checkpoint
    names = source.names
    if names is None:  # No library builds a model that fits the checkpoint, and the rules need one.
        return None
    if not _is_compressed_tensors(checkpoint):  # The rules are known for no other layout.
        return None
    # The model's 3D tensors of experts that are stored as separate matrices, each with its module.
    expert_stacks = [
        (target.name, target.module)
        for target, stored in source.mapped.values()
        if stored.assembly is Assembly.STACKED
    ]
    # Whether dtype_bridge.json lists a quantized Conv1D, which is GPT-2's transposed Linear.
    has_conv1d = bool(conv1d.listed_in(checkpoint._notes))
    unstackable = transformers_rules.cannot_stack(names, expert_stacks)
    return transformers_rules.misread(_matrices(checkpoint), names, has_conv1d, unstackable)
