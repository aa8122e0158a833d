"""Decides how each weight is written, so that the loaders read it right, and writes its config."""

import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.checkpoints.files.writer import Item
from dtype_bridge.checkpoints.hf import expert_stacks, vllm
from dtype_bridge.checkpoints.hf.architectures import is_diffusers, known_model
from dtype_bridge.checkpoints.publishers import compressed_tensors, gpt_oss
from dtype_bridge.checkpoints.publishers.compressed_tensors import Group, input_tensors
from dtype_bridge.checkpoints.reader import Value
from dtype_bridge.models.layer_kinds import kind_of
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.hf_config import is_expert
from dtype_bridge.models.subclasses import original_class
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import format_of
from dtype_bridge.tensors.views.shapes import with_row_scales

# Output heads, which a checkpoint leaves out if they are tied. For when the model is not at hand.
_HEADS = "lm_head", "lm_head.decoder", "predictions.decoder", "vocab_projector", "proj_out"


class ExportedTensor(NamedTuple):
    """A tensor to write. If it is quantized, the layout may be unable to hold it."""

    name: str  # On disk.
    like: Value  # What `make` gives, or the same on the meta device.
    make: Callable[[], Value]
    wide: Callable[[], Tensor] | None = None  # What is written in place of a quantized one.
    place: str | None = None  # Its name in the model, where that is known.
    layer: nn.Module | None = None
    activations: Any = None
    fixed: Mapping[str, Tensor] = {}  # The static scale of its input.
    obstacle: str = ""

    @property
    def group(self) -> Group | None:
        narrow = isinstance(self.like, QuantizedTensor)
        return Group(self.like.scheme, self.activations, bool(self.fixed)) if narrow else None  # type: ignore[union-attr]

    @property
    def is_stack(self) -> bool:
        kind = None if self.layer is None else kind_of(self.layer)
        return kind is not None and kind.batch_dims > 0 and self.like.ndim == 3

    def widened(self) -> "ExportedTensor":
        like = torch.empty(self.like.shape, dtype=self.like.dtype, device="meta")
        return self._replace(like=like, make=self.wide or self.make, activations=None, fixed={})


def _is_gpt_oss(c: ExportedTensor) -> bool:
    return c.is_stack and original_class(c.layer).__name__ == "GptOssExperts"  # type: ignore[arg-type]


def _more(names: Sequence[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)


class Contents:
    """`items` are the tensors to write, and `block` is their quantization_config, or None."""

    def __init__(
        self,
        candidates: Sequence[ExportedTensor],
        names: DiskNames | None,
        config: Mapping[str, Any],
        by_class: bool,
    ) -> None:
        """With `by_class`, the largest group targets every Linear that is not listed elsewhere."""
        self._names, self._config, self._by_class = names, config, by_class
        self.items: list[Item] = []
        self.notes: list[str] = []
        self._layers: dict[str, Group | None] = {}  # Every matrix, by its layer's name on disk.
        self._rows: dict[str, int] = {}
        self._in_memory: dict[str, str] = {}
        self._last: tuple[Any, Any] = None, None
        self._as_blocks = any(
            _is_gpt_oss(c) and c.group and c.group.weights.name == "mxfp4" for c in candidates
        )
        held = self._held(candidates)
        is_compressed = not self._as_blocks and any(c.group for c in held)
        for candidate in held:
            for part in self._split(candidate, is_compressed):
                self._add(part)
        self.block: dict[str, Any] | None = None
        if self._as_blocks:
            wide = [c.name.rpartition(".")[0] for c in held if c.like.ndim > 1 and not c.group]
            stacks = {c.name.rpartition(".")[0] for c in held if c.group}
            self.block = gpt_oss.quantization_config(sorted(set(wide) - stacks))
        elif is_compressed:
            self.block = self._compressed_config()
            self.notes += vllm.complaints(self._layers, self._rows)
            self.notes += self._loader_complaints(self.block)

    def _expert_layers(self, c: ExportedTensor) -> list[str] | None:
        if not c.is_stack or self._names is None or c.place is None or c.layer is None:
            return None
        return self._names.expert_layers(c.place, c.layer)

    def _obstacle(self, c: ExportedTensor, group: Group) -> str:
        """Why no scheme would help, if so. It raises if only this scheme does not fit."""
        kind = None if c.layer is None else kind_of(c.layer)
        if self._as_blocks:
            whole = _is_gpt_oss(c) and group.weights.name == "mxfp4" and c.like.shape[1] % 32 == 0
            return "" if whole else "gpt-oss's layout holds only MXFP4 experts"
        if c.obstacle:
            return c.obstacle
        if c.is_stack and self._expert_layers(c) is None:
            return (
                "transformers loads this family's experts only wide"
                + ", or in mxfp4" * _is_gpt_oss(c)
            )
        if not c.is_stack and c.layer is not None and not isinstance(c.layer, nn.Linear):
            return (
                f"compressed-tensors holds Linear layers, not a {original_class(c.layer).__name__}"
            )
        if not c.is_stack and c.like.ndim != 2:
            return f"compressed-tensors holds matrices, not shape {tuple(c.like.shape)}"
        group.check(c.like.shape[kind.in_axis if kind and c.is_stack else -1])
        return ""

    def _held(self, candidates: Sequence[ExportedTensor]) -> list[ExportedTensor]:
        """With what the layout cannot hold made wide."""
        held, left, misfit = [], defaultdict(list), None
        for c in candidates:
            if c.activations and c.activations.global_scale and not (c.fixed or self._as_blocks):
                raise CheckpointError(
                    f"{c.name.removesuffix('.weight')}: Calibrate first: compressed-tensors stores "
                    f"a global scale for {c.activations} inputs."
                )
            try:
                obstacle = c.group and self._obstacle(c, c.group)
            except CheckpointError as error:
                obstacle, misfit = str(error).removesuffix("."), misfit or (c.name, error)
            if obstacle:
                left[obstacle].append(c.name.removesuffix(".weight"))
            held.append(c.widened() if obstacle else c)
        if misfit and not any(c.group for c in held):
            raise CheckpointError(
                f"{misfit[0].removesuffix('.weight')}: {misfit[1]} Or use models.convert, and "
                "store model.state_dict() and plan.save(...)."
            )
        self.notes += [f"{_more(names)}: written decoded, as {why}." for why, names in left.items()]
        return held

    def _part(self, c: ExportedTensor, *where: Any) -> Value:
        """A stack's parts are written one after another, so the last stack is kept."""
        if self._last[0] is not c:
            self._last = None, None
            self._last = c, c.make()
        return self._cut(self._last[1], *where)

    @staticmethod
    def _cut(whole: Value, expert: int, part: int, parts: int, transposed: bool) -> Value:
        if isinstance(whole, QuantizedTensor) and len(whole.scheme.block) == 2:
            rows = whole.shape[2 if transposed else 1] // parts
            if parts > 1 and rows % whole.scheme.block[0]:  # A block spans the gate and up.
                whole, expert = with_row_scales(whole[expert : expert + 1]), 0
        return expert_stacks.part_of(whole, expert, part, parts, transposed)

    def _split(self, c: ExportedTensor, is_compressed: bool) -> Iterator[ExportedTensor]:
        """A stack as one Linear for each expert, where the family's loaders want that."""
        layers = self._expert_layers(c)
        always = c.place and self._names and self._names.reverse_converter(c.place)
        if layers is None or not (is_compressed or always):
            yield c
            return
        transposed = kind_of(c.layer).in_axis == 1  # type: ignore[arg-type, union-attr]
        for part, layer in enumerate(layers):
            like = self._cut(c.like, 0, part, len(layers), transposed)
            for expert in range(c.like.shape[0]):
                make = functools.partial(self._part, c, expert, part, len(layers), transposed)
                name = f"{layer.replace('*', str(expert))}.weight"
                yield ExportedTensor(name, like, make, activations=c.activations, fixed=c.fixed)

    def _add(self, c: ExportedTensor) -> None:
        renamed = str if self._names is None else self._names.renamed
        if c.group and c.place and renamed(f"{c.name}_scale") != f"{renamed(c.name)}_scale":
            c = c._replace(name=c.place)  # transformers would rename the weight, but not its scale.
        group, layer = c.group, c.name.removesuffix("weight").removesuffix(".")
        split = None if group is None else gpt_oss.tensors if self._as_blocks else group.tensors
        self.items.append(Item(c.name, c.like, c.make, split))
        is_matrix = c.like.ndim == 2 and c.name.rpartition(".")[2] == "weight"
        if is_matrix and (group or c.layer is None or isinstance(c.layer, nn.Linear)):
            self._layers[layer], self._rows[layer] = group, c.like.shape[0]
            self._in_memory[layer] = (c.place or c.name).rpartition(".")[0]
        if group and group.activations and group.static and not self._as_blocks:
            for suffix, t in input_tensors(group.activations, c.fixed).items():
                self.items.append(Item(c.name.removesuffix("weight") + suffix, t, t.clone))

    def _targets(self) -> dict[tuple[bool, Group | None], list[str]]:
        """By whether they are experts, and their group. A layer is listed under both its names."""
        targets: dict[tuple[bool, Group | None], list[str]] = defaultdict(list)
        stacks: dict[str, dict[str, Group | None]] = defaultdict(dict)
        for layer, group in self._layers.items():
            if found := re.fullmatch(r"(.*\bexperts)\.\d+\.\w+", layer):
                stacks[found[1]][layer] = group
            else:
                targets[False, group] += dict.fromkeys([layer, self._in_memory[layer]])
        for stem, layers in stacks.items():
            if len(set(layers.values())) == 1:
                held = self._names.renamed(f"{stem}.")[:-1] if self._names else stem
                stems = dict.fromkeys([stem, held])
                targets[True, next(iter(layers.values()))] += [
                    rf"re:{re.escape(s)}\." for s in stems
                ]
            else:
                for layer, group in layers.items():
                    targets[True, group].append(f"re:{re.escape(layer)}$")
        return targets

    def _compressed_config(self) -> dict[str, Any]:
        targets = self._targets()
        ignored = [*targets.pop((False, None), []), *targets.pop((True, None), [])]
        narrow = {self._in_memory[layer] for layer, group in self._layers.items() if group}
        if self._names is not None:
            modules = self._names.model.named_modules(remove_duplicate=False)
            linears = [self._names.bare(name) for name, m in modules if isinstance(m, nn.Linear)]
            wide = [name for name in linears if name not in narrow]
            ignored += [*wide, *[self._names.on_disk(f"{name}.weight")[:-7] for name in wide]]
        else:
            heads = [head for head in _HEADS if not any(name.endswith(head) for name in narrow)]
            ignored += [f"re:.*{re.escape(head)}$" for head in heads]
        if self._by_class and (dense := [key for key in targets if not key[0]]):
            targets[max(dense, key=lambda key: len(targets[key]))] = ["Linear"]
        groups = [
            (key[1], targets[key]) for key in sorted(targets, key=lambda key: key[0]) if key[1]
        ]
        return compressed_tensors.quantization_config(groups, sorted(set(ignored) - narrow))

    def _reads_packed_weights(self) -> bool:
        """Whether transformers would look for a `weight` that a packed layer does not have."""
        packed = [name for name, group in self._layers.items() if group and "pack" in group.format]
        twin = known_model(self._config) if packed else None
        if twin is None:
            return False
        modules = dict(twin.named_modules())
        for module in filter(None, (modules.get(self._in_memory[name]) for name in packed)):
            parameters_of(module).pop("weight", None)
            hf.mark_as_loaded(module)
        try:
            twin.initialize_weights()
        except AttributeError:
            return True
        return False

    def _loader_complaints(self, block: dict[str, Any]) -> Iterator[str]:
        if is_diffusers(self._config):
            yield "diffusers has no loader for compressed-tensors. Use checkpoints.from_pretrained."
        dense = {group for name, group in self._layers.items() if group and not is_expert(name)}
        # On its default path, compressed-tensors decodes these to bfloat16 whatever the model is.
        narrow_scales = any(format_of(group.weights.scale).bits == 8 for group in dense)
        stated = self._config.get("dtype") or self._config.get("torch_dtype")
        if (narrow_scales and stated in ("float32", "float16")) or self._reads_packed_weights():
            if len(dense) == 1:
                block["dequantize"] = True  # transformers then decodes as it loads.
            else:
                yield "transformers loads this model with one scheme only, or perhaps in bfloat16."
        if self._names is None or not self._names.has_stacks:
            return
        routed = {group for name, group in self._layers.items() if ".experts." in name} - {None}
        for weights in {group.weights for group in routed if group}:
            by_rows = weights.block in ((), (-1,)) or format_of(weights.element).bits < 8
            if weights.global_scale or weights.zero_point or not by_rows or len(routed) > 1:
                yield (
                    f"transformers 5.27 does not load these {weights} experts correctly, though "
                    "checkpoints.from_pretrained does. For transformers, give the experts one of "
                    "fp8_row, int8_row, int4_group and mxfp4."
                )
                return

    def warn(self) -> None:
        for note in self.notes:
            warnings.warn(note, stacklevel=2)
