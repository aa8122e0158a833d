"""Tensors that no layout took, and that must not pass for a model's own."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import torch

from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.stored import Header
from dtype_bridge.plumbing.module_names import parent_of
from dtype_bridge.tensors.storage import FP4_PAIRS

_INCOMPLETE = (
    "is part of a quantized weight whose scale or data is missing, or whose layout is unknown"
)
_UNREADABLE_NAMES = {
    re.compile(rf"(?:^|\.)(?:{names})$"): meaning
    for names, meaning in {
        r"stored_\w+[._]data_\w+": (
            "is from a converted model's state dict. Load that into a model converted with the "
            "same plan, or write the model with checkpoints.save"
        ),
        r"SCB|weight_format|absmax|quant_map|quant_state\.bitsandbytes__\w+": (
            "is from bitsandbytes, whose int8, NF4 and FP4 are not supported"
        ),
        "qweight": "is from GPTQ or AWQ, and is read only with its scales, zeros and config.json",
        "weight_g_idx": "reorders the columns, which is not supported",
        "pre_quant_scale": "scales the inputs first, as AWQ does, which is not supported",
        r"weight_(?:scale|scale_inv|scale_2|global_scale|packed|zero_point)": _INCOMPLETE,
        "scale_weight": _INCOMPLETE,
        r"weight_codes\w*": "is part of a convolution, which needs the rest and dtype_bridge.json",
        r"\w+_proj_(?:scale_inv|blocks|scales|weight_scale)|_\w+_qdata": _INCOMPLETE,
    }.items()
}
_MAX_SIBLINGS_SHOWN = 12
_CODE_NAMES = re.compile(r"_?q?data|codes|\w*weights?\w*|w_q|q_?w", re.IGNORECASE)


def _could_be_codes(header: Header) -> bool:
    """Returns whether a tensor has at least two axes, and holds integers, FP8 or FP4."""
    if len(header.shape) < 2 or header.dtype == torch.bool or header.dtype.is_complex:
        return False
    if header.dtype.is_floating_point:
        return header.dtype.itemsize == 1  # FP8, or pairs of FP4.
    return True


def _is_codes(name: str, header: Header, is_quantized: bool, siblings: Iterable[str]) -> bool:
    """Returns whether a tensor holds a weight's codes, which mean nothing without a scale.

    An integer or FP4 weight always does. An FP8 weight may be a plain cast, so it does only if its
    layer has a scale, or if the checkpoint as a whole `is_quantized`. `siblings` are the last parts
    of the names of the layer's tensors, such as "weight" and "weight_scale".

    Under another tool's name for codes, such as "qdata", a tensor counts only beside a scale. A
    vector, a scalar or a tensor of bools never counts.
    """
    if not _could_be_codes(header):
        return False
    leaf = name.rpartition(".")[2]
    has_scale_nearby = any("scale" in sibling for sibling in siblings if sibling != leaf)
    is_weight = leaf == "weight" or leaf.endswith(("_proj", "_proj_weight"))
    if not is_weight:  # Another tool's name for its codes.
        return has_scale_nearby and bool(_CODE_NAMES.fullmatch(leaf))
    is_integer = not header.dtype.is_floating_point
    if is_integer or header.dtype == FP4_PAIRS:
        return True
    return is_quantized or has_scale_nearby


def _headers_by_layer(headers: Mapping[str, Header]) -> dict[str, dict[str, Header]]:
    """Returns the tensors of each layer: "fc.weight" is under ["fc"]["weight"]."""
    layers: dict[str, dict[str, Header]] = defaultdict(dict)
    for name, header in headers.items():
        stem, _, leaf = name.rpartition(".")
        layers[stem][leaf] = header
    return layers


def _refusal(name: str, meaning: str, siblings: Mapping[str, Header]) -> CheckpointError:
    """Returns the error for an unreadable tensor, which lists the tensors of its layer."""
    beside = [f"{leaf} ({header.dtype})" for leaf, header in siblings.items()]
    return CheckpointError(
        f"{name} {meaning}. The layer has {', '.join(beside[:_MAX_SIBLINGS_SHOWN])}."
    )


def check_accounted_for(
    plain: list[str], headers: Mapping[str, Header], quantized: Collection[str], is_quantized: bool
) -> None:
    """Raises if a tensor in `plain` is part of a quantized weight that cannot be read.

    `plain` names the tensors that no layout took, and `quantized` the weights that one found.
    `is_quantized` says whether anything in the checkpoint shows that it is quantized.
    """
    layers = _headers_by_layer(headers)
    # First come the names that give a layout away, and then whatever looks like codes.
    for pattern, meaning in _UNREADABLE_NAMES.items():
        for name in plain:
            if pattern.search(name):
                raise _refusal(name, meaning, siblings=layers[parent_of(name)])
    for name in plain:
        siblings = layers[parent_of(name)]
        clashes_with_quantized = name in quantized  # A plain "weight" beside "weight_packed", say.
        if clashes_with_quantized or _is_codes(name, headers[name], is_quantized, siblings):
            is_mlx = headers[name].dtype == torch.uint32 and "scales" in siblings
            meaning = "is from MLX, whose layout is not supported" if is_mlx else _INCOMPLETE
            raise _refusal(name, meaning, siblings)
