"""Tensors that no layout took, and that must not pass for a model's own."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import torch

from dtype_bridge.checkpoints.files.shards import CheckpointError, Header
from dtype_bridge.tensors.storage import FP4_PAIRS

_INCOMPLETE = (
    "is part of a quantized weight whose scale or data is missing, or whose layout is unknown"
)
_TELLTALES = {
    re.compile(rf"(?:^|\.)(?:{names})$"): meaning
    for names, meaning in {
        r"stored_\w+\.data_\w+": (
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
        r"\w+_proj_(?:scale_inv|blocks|scales)": _INCOMPLETE,
    }.items()
}
_INTEGERS = torch.int8, torch.uint8, torch.int16, torch.int32, FP4_PAIRS


def _is_codes(name: str, header: Header, scaled: bool, siblings: Iterable[str]) -> bool:
    """FP8 with no scale anywhere near is just a narrow float. Integers never are a weight."""
    leaf = name.rpartition(".")[2]
    if len(header.shape) < 2 or not (leaf == "weight" or leaf.endswith(("_proj", "_proj_weight"))):
        return False
    is_fp8 = header.dtype.is_floating_point and header.dtype.itemsize == 1
    return header.dtype in _INTEGERS or (is_fp8 and (scaled or any("scale" in s for s in siblings)))


def check_accounted_for(
    plain: list[str], headers: Mapping[str, Header], quantized: Collection[str], scaled: bool
) -> None:
    """`scaled` says whether anything in the checkpoint says that it is quantized."""
    layers: dict[str, dict[str, Header]] = defaultdict(dict)
    for name, header in headers.items():
        stem, _, leaf = name.rpartition(".")
        layers[stem][leaf] = header

    def refuse(name: str, meaning: str) -> None:
        beside = [f"{leaf} ({h.dtype})" for leaf, h in layers[name.rpartition(".")[0]].items()]
        raise CheckpointError(f"{name} {meaning}. The layer has {', '.join(beside[:12])}.")

    for pattern, meaning in _TELLTALES.items():
        for name in filter(pattern.search, plain):
            refuse(name, meaning)
    for name in plain:
        if name in quantized or _is_codes(
            name, headers[name], scaled, layers[name.rpartition(".")[0]]
        ):
            refuse(name, _INCOMPLETE)
