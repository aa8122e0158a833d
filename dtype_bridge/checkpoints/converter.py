"""convert: from one checkpoint to another, a tensor at a time."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import children_of, parameters_of
from dtype_bridge.checkpoints.files.shards import CheckpointError, blaming
from dtype_bridge.checkpoints.files.source_files import (
    carry_files,
    check_apart,
    denoiser_of,
    located,
)
from dtype_bridge.checkpoints.files.writer import SHARD_BYTES, PendingTensor, write
from dtype_bridge.checkpoints.hf import adapters
from dtype_bridge.checkpoints.hf.architectures import is_diffusers, known_model
from dtype_bridge.checkpoints.hf.expert_stacks import decoded
from dtype_bridge.checkpoints.hf.export_rules import Contents, ExportedTensor
from dtype_bridge.checkpoints.hf.tensor_mapping import Place, Supply, places_of, supplies
from dtype_bridge.checkpoints.loading import check_fits
from dtype_bridge.checkpoints.publishers.input_scales import fixed_input, input_names
from dtype_bridge.checkpoints.reader import Checkpoint, Value
from dtype_bridge.models.json_files import PathLike, as_path
from dtype_bridge.models.layer_kinds import EMBEDDING, kind_of
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.entries import LayerPlan, as_target
from dtype_bridge.models.plans.hf_config import is_expert, without_block
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.patterns import joined, lineage
from dtype_bridge.models.plans.plan import plan
from dtype_bridge.models.runtime.weight_parts import SharedRanges, rounded
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import WIDE_FLOATS

# A matrix called "weight" is converted unless its module is named like an embedding, an output
# head or the router of a mixture of experts, or the architecture says that it is no Linear.
_NOT_LINEAR = re.compile(
    r"(?:^|\.)(?:\w*embed\w*|\w*_emb|emb|wte|wpe|shared|\w*_bias|lm_head|head|gate|router(\.\w+)?)$"
)
_CONV1D_MODELS = "gpt2", "openai-gpt", "imagegpt"


class Source:
    """A checkpoint, and what its architecture says of each tensor, where transformers knows it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.names: DiskNames | None = None
        self.places: dict[str, tuple[Place, Supply]] = {}
        self.tied: set[int] = set()
        self.head: Any = None
        if (model := known_model(checkpoint.config)) is not None:
            self.names, survey = DiskNames(model), Survey(model)
            places = {place.name: place for place in places_of(survey)}
            for name, supply in supplies(list(places.values()), self.names, checkpoint).items():
                self.places |= dict.fromkeys(supply.stored, (places[name], supply))
            self.tied = {key for key, holders in survey.holders.items() if len(holders) > 1}
            self.head = model.get_output_embeddings()

    def place(self, name: str) -> Place | None:
        """None also for a part of something, such as one expert."""
        place, supply = self.places.get(name, (None, None))
        return place if supply and supply.how == "renamed" else None

    def obstacle(self, name: str) -> str:
        place, supply = self.places.get(name, (None, None))
        if place is None or supply is None:
            is_conv1d = (
                self.names is None and self.checkpoint.config.get("model_type") in _CONV1D_MODELS
            )
            return "compressed-tensors holds Linear layers, not a Conv1D" * is_conv1d
        if supply.how == "converted":
            return "transformers rearranges it"
        return "its weight is tied" * (id(place.old) in self.tied)

    def is_usual(self, name: str) -> bool:
        """Whether a matrix is converted unasked."""
        checkpoint, path, place = self.checkpoint, name.rpartition(".")[0], self.place(name)
        if checkpoint._quantized:
            return name in checkpoint._quantized
        if place is not None:
            is_head = id(place.old) in self.tied or place.module is self.head
            if is_head or kind_of(place.module) in (None, EMBEDDING):
                return False
        rows = checkpoint.describe(name).shape[0]
        is_table = rows == checkpoint.config.get("vocab_size") and path.count(".") < 2
        return not (is_table or _NOT_LINEAR.search(path))

    def outline(self) -> nn.Module:
        """A meta model with the checkpoint's own names, for `models.plan` to decide on."""
        root = nn.Module()
        for name in self.checkpoint:
            like, (path, _, leaf), layer = (
                self.checkpoint.describe(name),
                name.rpartition("."),
                root,
            )
            for part in path.split(".") if path else ():
                layer = children_of(layer).setdefault(part, nn.Module())  # type: ignore[assignment]
            place = self.place(name)
            kind = place and kind_of(place.module)
            if like.dtype not in WIDE_FLOATS:
                continue
            if leaf == "weight" and like.ndim == 2:
                layer.__class__ = nn.Linear if self.is_usual(name) else nn.Embedding
            elif (
                place
                and kind
                and leaf in kind.weights
                and like.shape == place.old.shape
                and kind.batch_dims
            ):
                flags = {
                    "is_transposed": kind.in_axis == 1,
                    "has_gate": "up_proj" not in kind.weights,
                }
                vars(layer).update(flags, has_bias=False)
            else:
                continue
            parameters_of(layer)[leaf] = nn.Parameter(
                torch.empty(like.shape, dtype=like.dtype, device="meta")
            )
        return root


class Converter:
    """Decides what becomes of each tensor of a checkpoint. `options` are those of `models.plan`."""

    def __init__(self, root: Path, output: PendingTensor, scheme: object, **options: Any) -> None:
        self.root, self.output, self.target = root, output, as_target(scheme)
        self.checkpoint = Checkpoint(root / output.part)
        check_apart(root, output.folder)
        if self.checkpoint._shards.files[0].name == adapters.WEIGHTS:
            raise CheckpointError(
                f"{root} is a peft adapter. Convert its base model, or merge it first."
            )
        if isinstance(self.target, torch.dtype) and options["activations"] is not None:
            raise CheckpointError("compressed-tensors has no quantized inputs on a plain weight.")
        self.source = Source(self.checkpoint)
        self.plan = plan(self.source.outline(), self.target, **options)
        self.layers = {joined(e.module, e.weight): e for e in self.plan.layers.values()}
        self.shared = SharedRanges(self.layers, self._values)
        self.skipped = set(self.plan.skipped)
        self.dropped: list[str] = []

    def _values(self, name: str) -> Tensor:
        return decoded(self.checkpoint[name], torch.float32)

    def _rounded(self, name: str, entry: LayerPlan) -> QuantizedTensor:
        with blaming(name):
            return rounded(self._values(name), entry, self.shared.of(name))._with(dtype=entry.dtype)

    def _cast(self, name: str, supply: Supply | None, dtype: torch.dtype) -> Tensor:
        value = self.checkpoint[name] if supply is None else supply.get(self.checkpoint.__getitem__)
        check_fits(name, value, dtype)
        return cast(decoded(value, dtype), dtype)

    def _plain_dtype(self, name: str, like: Value) -> torch.dtype | None:
        entry, (path, _, leaf) = self.layers.get(name), name.rpartition(".")
        target = entry and entry.scheme
        if target is None and self.skipped.isdisjoint(lineage(name)) and like.dtype in WIDE_FLOATS:
            of_matrix = like.ndim > 1 or (leaf == "bias" and path in self.plan.layers)
            target = self.plan.scheme if of_matrix else None
        return target if isinstance(target, torch.dtype) else None

    def _inputs(self, name: str, wanted: Any) -> dict[str, Any]:
        """The source's static scale is kept as long as the inputs keep their scheme."""
        choice = self.checkpoint._choice(name) if name in self.checkpoint._quantized else {}
        if wanted is not None and choice.get("static") and choice["activations"] == wanted:
            return {"activations": wanted, "fixed": fixed_input(self.checkpoint, [name], wanted)}
        self.dropped += input_names(self.checkpoint, name).values() if choice else ()
        return {"activations": wanted}

    def _candidate(self, name: str) -> ExportedTensor:
        like, entry, place = (
            self.checkpoint.describe(name),
            self.layers.get(name),
            self.source.place(name),
        )
        kept = ExportedTensor(
            name, like, functools.partial(self.checkpoint.__getitem__, name),
            functools.partial(self._cast, name, None, like.dtype), place and place.name,
            place and place.module, obstacle=self.source.obstacle(name),
        )  # fmt: skip
        if entry and entry.is_quantized:
            blank = rounded(torch.empty(like.shape, dtype=like.dtype, device="meta"), entry, None)
            make = functools.partial(self._rounded, name, entry)
            return kept._replace(like=blank, make=make, **self._inputs(name, entry.activations))
        if dtype := self._plain_dtype(name, like):
            self._inputs(name, None)
            blank = torch.empty(like.shape, dtype=dtype, device="meta")  # type: ignore[assignment]
            return kept._replace(like=blank, make=functools.partial(self._cast, name, None, dtype))
        inputs = self.checkpoint._choice(name).get("activations") if kept.group else None
        return kept._replace(**self._inputs(name, inputs))

    def _restacked(self, found: list[ExportedTensor]) -> Iterator[ExportedTensor]:
        """Where a family's experts are apart only while they are quantized, as Llama 4's are."""
        names, is_wide = self.source.names, not any(c.group for c in found)
        for c in found:
            place, supply = self.source.places.get(c.name, (None, None))
            if (
                not (is_wide and names and place and supply and supply.how == "stacked")
                or names.has_stacks
            ):
                yield c
            elif c.name == supply.stored[0]:
                like = torch.empty(place.old.shape, dtype=c.like.dtype, device="meta")
                make = functools.partial(self._cast, place.name, supply, like.dtype)
                yield ExportedTensor(names.on_disk(place.name), like, make)

    def _caveats(self, candidates: list[ExportedTensor]) -> Iterator[str]:
        if self.dropped:
            yield f"Static input scales, such as {self.dropped[0]}, are not carried over."
        wide = [
            c for c in candidates if c.like.ndim == 3 and c.name not in self.layers and not c.group
        ]
        stacks = [c.name for c in wide if c.is_stack or is_expert(c.name)]
        if stacks and not isinstance(self.plan.scheme, torch.dtype):
            known = (
                "loads them only so"
                if self.source.names
                else "is needed, and has to know the model"
            )
            yield f"Stacked experts, such as {stacks[0]}, stay wide: transformers {known}."

    def _candidates(self) -> list[ExportedTensor]:
        checkpoint = self.checkpoint
        scales = {
            n for weight in checkpoint._quantized for n in input_names(checkpoint, weight).values()
        }
        return list(
            self._restacked([self._candidate(name) for name in checkpoint if name not in scales])
        )

    def contents(self) -> Contents:
        checkpoint, candidates = self.checkpoint, self._candidates()
        contents = Contents(candidates, self.source.names, without_block(checkpoint.config), True)
        is_empty = not any(c.group for c in candidates)
        is_empty |= bool(checkpoint._quantized and not contents.block)
        if is_empty and not isinstance(self.target, torch.dtype):
            cause = f"{checkpoint._path} has no Linear weight left to convert."
            raise CheckpointError(" ".join([cause, *contents.notes]))
        contents.notes += self._caveats(candidates)
        contents.warn()
        return contents

    def write(self, contents: Contents) -> None:
        checkpoint, config = self.checkpoint, without_block(self.checkpoint.config)
        if isinstance(self.target, torch.dtype) and not is_diffusers(config):
            keys = config.keys() & {"dtype", "torch_dtype"} or {"dtype"}
            config |= dict.fromkeys(keys, str(self.target).removeprefix("torch."))
        block, old = contents.block, checkpoint._block or {}
        if (
            block
            and old.get("quant_method") == block["quant_method"]
            and old.get("kv_cache_scheme")
        ):
            block["kv_cache_scheme"] = old["kv_cache_scheme"]
        files = functools.partial(carry_files, checkpoint, self.root, self.output.folder)
        notes = adapters.note(adapters.listed(checkpoint._folder))
        write(self.output, contents.items, config, block, files, notes)


def convert(
    source: PathLike,
    destination: PathLike,
    scheme: object,
    skip: Iterable[str] | str | None = (),
    scale_rule: str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    activations: object = None,
    groups: Iterable[Sequence[str]] = (),
    share_fused: bool = True,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    across_ranks: bool = True,
) -> None:
    """Rewrites a checkpoint in a scheme or a plain dtype, holding one output shard at a time.

    The source is a file, a folder or a hub name. The options are those of `models.plan`. Under
    torchrun or torch.distributed, every rank calls it and they share out the shards.
    """
    root = located(source)
    output = PendingTensor(
        as_path(destination), overwrite, shard_bytes, across_ranks, denoiser_of(root)
    )
    converter = Converter(
        root, output, scheme, skip=skip, scale_rule=scale_rule, overrides=overrides,
        activations=activations, groups=groups, share_fused=share_fused,
    )  # fmt: skip
    converter.write(converter.contents())
