"""What vLLM refuses or misreads in a compressed-tensors checkpoint. .ci/vllm tests these rules.

A group is the schemes that some layers share. A scheme's `block` is the shape that shares a scale:
(128,) is 128 inputs of one row, and (128, 128) a tile of outputs by inputs. A failure is the rest
of a sentence that starts with "vLLM".
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dtype_bridge.checkpoints.readers.architectures import is_causal, stated_dtype
from dtype_bridge.checkpoints.readers.exported import ONE_EXPERT, Matrix
from dtype_bridge.checkpoints.readers.vllm_kernels import Use, failure_of, is_w4a8_fp8
from dtype_bridge.graphs.gpus import USUAL_GPUS, Gpu, find_gpu
from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.layouts.fused import fused_sets
from dtype_bridge.plumbing.tables import titles

VLLM = "vLLM 0.36"
# What families call the layers that tensor parallelism cuts along their inputs, or their outputs.
_CUT_BY_INPUTS = frozenset(
    {"o_proj", "out_proj", "down_proj", "w2", "c_proj", "fc2", "dense", "dense_4h_to_h"}
)
_W4A8_EXPERTS_STEP = 256
_KEYS_AND_VALUES = frozenset({"k_proj", "v_proj"})  # No rank gets less than a head of these.
_CUT_BY_OUTPUTS = _KEYS_AND_VALUES | {
    "q_proj",
    "qkv_proj",
    "gate_proj",
    "up_proj",
    "gate_up_proj",
    "w1",
    "w3",
    "fc1",
    "c_fc",
    "q_b_proj",
    "kv_b_proj",
}


def experts_beside(module: str) -> str:
    """Returns what vLLM calls the experts that this module holds in stacks.

    "mlp", "mlp.experts" and "mlp.input_linear" all give "mlp.experts".
    """
    return re.sub(r"\.(experts|input_linear|output_linear)$", "", module) + ".experts"


def pattern_for(module: str) -> str:
    """Returns the config's regex for a module and all below it, under any prefix of vLLM's."""
    # The tail starts at the first numbered part: "model.layers.3.mlp" gives "layers.3.mlp".
    tail = re.sub(r"^.*?(?=\b\w+\.\d+\.)", "", module)
    return rf"re:(.*\.)?{re.escape(tail)}(\.|$)"


class Served(NamedTuple):
    """A checkpoint in the compressed-tensors layout."""

    matrices: Mapping[str, Matrix]  # By their layers' names.
    config: Mapping[str, Any]
    tensor_names: Container[str]
    global_scales: Mapping[str, float] = {}  # By layer, where they are known.

    def setting(self, key: str) -> int | None:
        """Returns a size of the language model, or None unless the config has a positive one."""
        text_config = self.config.get("text_config")
        holder = text_config if isinstance(text_config, Mapping) else self.config
        value = holder.get(key)
        return value if isinstance(value, int) and value > 0 else None

    @property
    def groups(self) -> dict[str, ConfigGroup]:
        """The group of each quantized layer, by the layer's name."""
        return {layer: matrix.group for layer, matrix in self.matrices.items() if matrix.group}


def is_served(config: Mapping[str, Any]) -> bool:
    """Returns whether the config is a language model's, for which vLLM's rules are known."""
    return is_causal(config) or "text_config" in config


def scale_failures(global_scales: Mapping[str, float]) -> Iterator[str]:
    """Yields each set of layers that vLLM fuses, and whose global scales differ."""
    for parts in fused_sets(global_scales).values():
        if len({global_scales[name] for name in parts}) > 1:
            yield (
                f"fuses {' and '.join(parts)} and keeps one global scale, but theirs differ, so it "
                "would give wrong outputs. Convert with share_fused=True, which is the default."
            )


def _fused_layer_failures(matrices: Mapping[str, Matrix]) -> Iterator[str]:
    """Yields each set of layers that vLLM fuses, and whose schemes do not allow it."""
    # Sibling layers such as q_proj, k_proj and v_proj, whose rows vLLM joins into one matrix.
    for parts in fused_sets(matrices).values():
        fuses = f"fuses {' and '.join(parts)}"
        first_group, *other_groups = [matrices[name].group for name in parts]
        if any(other != first_group for other in other_groups):
            yield f"{fuses}, so it needs one scheme for them, or none."
        elif first_group is not None and len(first_group.weights.block) == 2:
            height = first_group.weights.block[0]
            # Only the last part may end inside a block, as no other follows it.
            if any(matrices[name].out_features % height for name in parts[:-1]):
                yield f"{fuses}, so it needs whole blocks of {height} rows."


def _fused_expert_failures(matrices: Mapping[str, Matrix]) -> Iterator[str]:
    """Yields each layer of experts whose matrices differ in scheme, since vLLM fuses them all."""
    # By a stem such as "layers.0.mlp.experts", the groups of the matrices below it.
    groups_of_experts = defaultdict(set)
    for layer, matrix in matrices.items():
        if match := ONE_EXPERT.fullmatch(layer):
            groups_of_experts[match["stem"]].add(matrix.group)
    for stem, groups in groups_of_experts.items():
        if len(groups) > 1:
            yield f"needs one scheme for all of {stem}, or none."


def _rotation_failures(served: Served, tensor_parallel: int) -> Iterator[str]:
    """Yields what keeps vLLM from rotating the layers' inputs."""
    rotated = [layer for layer, group in served.groups.items() if group.rotate]
    if biased := [layer for layer in rotated if f"{layer}.bias" in served.tensor_names]:
        yield (
            f"cannot rotate a layer that has a bias: {titles(biased)}. "
            'Give those the override {"rotate": None}.'
        )
    if rotated and tensor_parallel > 1:
        yield "has no rotations under tensor parallelism."


class _Split(NamedTuple):
    """An axis of `size` that `ranks` GPUs share. Each share has to be a multiple of `step`."""

    size: int
    ranks: int
    step: int


def _split_of(layer: str, matrix: Matrix, group: ConfigGroup, ranks: int) -> _Split | None:
    """Returns how a layer is split among `ranks` GPUs, or None if any split will do.

    A split matters only if it cuts an axis along which several values share a scale, as each GPU
    needs whole blocks. `layer` is the dotted name, whose last part tells which axis is cut.
    """
    block = group.weights.block
    short_name = layer.rpartition(".")[2]
    if ONE_EXPERT.fullmatch(layer) and is_w4a8_fp8(group):
        # The kernel for int4 experts with FP8 inputs needs a multiple of 256, even on one GPU.
        input_ranks = ranks if short_name in _CUT_BY_INPUTS else 1
        return _Split(matrix.in_features, input_ranks, _W4A8_EXPERTS_STEP)
    has_blocks_along_inputs = bool(block) and block[-1] > 0  # -1 is a whole row.
    if ranks > 1 and short_name in _CUT_BY_INPUTS and has_blocks_along_inputs:
        return _Split(matrix.in_features, ranks, step=block[-1])
    if ranks > 1 and short_name in _CUT_BY_OUTPUTS and len(block) == 2:
        return _Split(matrix.out_features, ranks, step=block[0])
    return None


def _head_counts(served: Served, default: int) -> tuple[int, int]:
    """Returns the numbers of query heads and of key-value heads, or `default` if there are none."""
    heads = served.setting("num_attention_heads") or default
    kv_heads = served.setting("num_key_value_heads") or heads
    return heads, kv_heads


def _cutting_failures(served: Served, tensor_parallel: int) -> Iterator[str]:
    """Yields where a rank's part of a layer would not be whole heads, groups or blocks.

    `tensor_parallel` is the number of ranks, each a GPU, among which every layer is cut.
    """
    # If the config gives no number of heads, one for each rank passes the test below.
    heads, kv_heads = _head_counts(served, default=tensor_parallel)
    query_heads_fit = heads % tensor_parallel == 0
    # Key heads are either shared out or repeated, so one count has to divide the other.
    kv_heads_fit = kv_heads % tensor_parallel == 0 or tensor_parallel % kv_heads == 0
    if not (query_heads_fit and kv_heads_fit):
        yield f"cannot share {heads} heads, and {kv_heads} for keys, among {tensor_parallel} GPUs."

    for layer, group in served.groups.items():
        is_key_or_value = layer.rpartition(".")[2] in _KEYS_AND_VALUES
        # No rank gets less than one head of keys or values, so those are cut into fewer pieces.
        ranks = min(tensor_parallel, kv_heads) if is_key_or_value else tensor_parallel
        split = _split_of(layer, served.matrices[layer], group, ranks)
        if split is not None and split.size % (split.ranks * split.step) != 0:
            yield (
                f"needs each GPU's part of {layer} to be a multiple of {split.step} wide, and "
                f"{split.size} / {split.ranks} is not. Use fewer GPUs, or another group size or "
                "scheme."
            )


def _distinct_groups(served: Served) -> list[tuple[ConfigGroup, bool]]:
    """Returns the distinct (group, is_expert) pairs of the quantized layers, in their order."""
    pairs = [(group, bool(ONE_EXPERT.fullmatch(layer))) for layer, group in served.groups.items()]
    return list(dict.fromkeys(pairs))


def causes(
    served: Served, gpus: Sequence[Gpu] = (), tensor_parallel: int = 1
) -> dict[str, str | None]:
    """Returns why vLLM would refuse or misread the checkpoint, or None, by each GPU's name.

    It covers the usual GPUs and `gpus`, and gives only the first cause for each.
    """
    on_every_gpu = [
        *_fused_layer_failures(served.matrices),
        *_fused_expert_failures(served.matrices),
        *scale_failures(served.global_scales),
        *_rotation_failures(served, tensor_parallel),
        *_cutting_failures(served, tensor_parallel),
    ]
    distinct_groups = _distinct_groups(served)
    hidden_size = served.setting("hidden_size") or 0  # If unknown, 0 is a multiple of any step.
    is_float16 = stated_dtype(served.config) == "float16"
    usual_gpus = [find_gpu(name) for name in USUAL_GPUS]
    by_gpu = {}
    for gpu in (*usual_gpus, *gpus):
        failures = []
        for group, is_expert in distinct_groups:
            use = Use(group, is_expert, hidden_size, is_float16, gpu.capability)
            if failure := failure_of(use):  # vLLM has no right kernel for it on this GPU.
                failures.append(failure)
        failures += on_every_gpu
        by_gpu[gpu.name] = f"{VLLM} {failures[0]}" if failures else None
    return by_gpu


def notes_by_cause(by_gpu: Mapping[str, str | None]) -> list[str]:
    """Returns one warning for each distinct cause in {GPU: why vLLM fails there, or None}.

    A cause that holds on only some of the GPUs names them, as in "On a100, h100: <cause>".
    """
    gpus_by_cause = defaultdict(list)
    for gpu, cause in by_gpu.items():
        if cause is not None:
            gpus_by_cause[cause].append(gpu)
    return [
        cause if len(gpus) == len(by_gpu) else f"On {', '.join(gpus)}: {cause}"
        for cause, gpus in gpus_by_cause.items()
    ]


def caveats(served: Served) -> Iterator[str]:
    """Yields warnings of what vLLM loads in some families of models and not in others."""
    if any(matrix.is_embedding for matrix in served.matrices.values()):
        yield (
            f"{VLLM} loads a quantized embedding in some families, such as Llama, and refuses it "
            "in others."
        )
    is_multimodal = "text_config" in served.config or "vision_config" in served.config
    if is_multimodal and any(group.rotate for group in served.groups.values()):
        yield f"{VLLM} renames a multimodal model's layers, and may then not find their rotations."
