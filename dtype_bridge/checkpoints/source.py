"""A folder as the source of a conversion: its tensors, as those of a model.

A target is one of the model's tensors, and its `TensorSource` says which stored tensors make it. A
`Survey` lists a model's modules, layers and tensors. A path is a module's dotted name.
"""

import functools
from collections.abc import Callable, Collection, Container, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from dtype_bridge.checkpoints.reader import Checkpoint, own_dtype
from dtype_bridge.checkpoints.readers.architectures import known_model
from dtype_bridge.checkpoints.readers.tensor_mapping import (
    Assembly,
    TensorSource,
    fetch_as_is,
    match_sources,
)
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.input_scales import input_scale_names
from dtype_bridge.layouts.stored import Value, dequantized, meta_tensor
from dtype_bridge.layouts.weight_layout import FP8
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.inventory import ModelTensor, Survey
from dtype_bridge.models.sources import ALL_EXPERTS
from dtype_bridge.plumbing.module_names import joined, lineage
from dtype_bridge.tensors.storage import WIDE_FLOATS


class MappedTensor(NamedTuple):
    """The model's tensor that a stored tensor goes into, and how that one is made."""

    target: ModelTensor
    source: TensorSource


def _check_no_bias_is_dropped(unused: list[str], used: set[str], checkpoint: Checkpoint) -> None:
    """Raises if a layer's weight is `used`, but its stored bias is `unused` and not all zeros.

    Both are names of stored tensors: those that are loaded into the model, and those that are not.
    It is no error if both weight and bias are unused, as the model may lack a layer such as a head.
    """
    for name in unused:
        layer, _, leaf = name.rpartition(".")
        # AutoGPTQ stored a bias of zeros for every layer that has none.
        if leaf == "bias" and f"{layer}.weight" in used and dequantized(checkpoint[name]).any():
            raise CheckpointError(
                f"The model's {layer} has no place for the stored {leaf}, and without it would "
                "compute something else."
            )


class FolderSource:
    """A checkpoint, and the model that its tensors go into.

    `sources` says how each of the model's tensors is made. Tensors that the model lacks may have
    stand-ins in the survey. `names` is None if no library knows the architecture.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        survey: Survey,
        names: DiskNames | None,
        sources: Mapping[str, TensorSource],
    ) -> None:
        """Indexes the model's tensors (the targets), and the stored tensors that make each.

        `sources` is by the targets' names. `names` translates between those and the stored names.
        A target that is not stored gets the source of a target that it is tied to, if there is one.
        """
        self.checkpoint = checkpoint
        self.survey = survey
        self.names = names
        # `targets` and `sources` are by the names in the model, and `mapped` by the stored names.
        self.targets = {target.name: target for target in survey.saved_tensors()}
        self.mapped: dict[str, MappedTensor] = {}
        # Tied tensors share an identity, and may be stored under only one of their names.
        source_by_identity: dict[int, TensorSource] = {}
        for name, target in self.targets.items():
            if name in sources:
                self.mapped |= dict.fromkeys(
                    sources[name].stored_names, MappedTensor(target, sources[name])
                )
                source_by_identity.setdefault(target.identity, sources[name])

        # A target is left out if neither it nor any that it is tied to has a source.
        self.sources = {
            name: sources.get(name) or source_by_identity[target.identity]
            for name, target in self.targets.items()
            if target.identity in source_by_identity
        }

    def read(self, name: str, experts: slice = ALL_EXPERTS) -> Value:
        """Returns one of the model's tensors, or some experts of it. Plain FP8 comes as float32."""
        source = self.sources[name]
        if source.stack is not None:
            value = source.stack.assemble(self.checkpoint.__getitem__, experts)
        else:
            whole = source.assemble(self.checkpoint.__getitem__)
            value = whole if experts == ALL_EXPERTS else whole[experts]
        return value.float() if isinstance(value, Tensor) and value.dtype in FP8 else value

    def is_stand_in(self, target: ModelTensor) -> bool:
        """Returns whether the target is only a dummy for a stored matrix that the model lacks."""
        return isinstance(target.module, MatrixStandIn)

    def is_tied(self, target: ModelTensor) -> bool:
        """Returns whether several layers hold this tensor, as a tied embedding and head do."""
        return len(self.survey.holders.get(target.identity, ())) > 1

    def target_of(self, stored_name: str) -> ModelTensor | None:
        """Returns the model's tensor that this stored tensor alone makes, or None.

        It is None if the model has no place for the stored tensor, or if that is stacked with other
        experts or rearranged as it is loaded.
        """
        mapped = self.mapped.get(stored_name)
        if mapped is None or self.is_stand_in(mapped.target):
            return None
        return mapped.target if mapped.source.assembly is Assembly.RENAMED else None

    def _check_target(self, target: ModelTensor) -> None:
        """Raises unless the checkpoint has this tensor, in its shape and with usable values."""
        source = self.sources.get(target.name)
        if source is None:
            raise CheckpointError(
                f"The model has {target.name}, but {self.checkpoint} does not. If it is stored "
                "under another name, pass rename=."
            )
        # Assembled on the meta device, so no values are read.
        like = source.assemble(self.checkpoint.describe)
        stored_name = source.stored_names[0]
        stored_shape = tuple(like.shape)
        model_shape = tuple(target.current.shape)
        if stored_shape != model_shape:
            raise CheckpointError(
                f"{stored_name} has shape {stored_shape}, but the model's has {model_shape}."
            )
        wants_floats = target.is_parameter and target.dtype.is_floating_point
        if wants_floats and not like.dtype.is_floating_point:
            raise CheckpointError(
                f"{stored_name} holds {like.dtype} codes with no scale, and the model wants values."
            )

    def check_fills(self, targets: Collection[ModelTensor], is_whole: bool = True) -> list[str]:
        """Raises unless the checkpoint has each target. Returns the stored names left over.

        It also raises if the model would get a layer's weight and has no place for its bias.
        `is_whole` says that the targets are all that will be loaded. Without it, the model's own
        library loads the rest.
        """
        for target in targets:
            self._check_target(target)
        used = {name for target in targets for name in self.sources[target.name].stored_names}
        # A stored input scale goes with its weight, though it is no target.
        for weight in self.checkpoint._quantized:
            used.update(input_scale_names(self.checkpoint, weight).values())
        unused = [name for name in self.checkpoint if name not in used]
        # In a partial load, the library loads the other tensors that map to the model.
        loaded_names = used if is_whole else self.mapped.keys()
        without_place = [name for name in unused if name not in loaded_names]
        _check_no_bias_is_dropped(without_place, used, self.checkpoint)
        return unused


def source_for(
    model: nn.Module, checkpoint: Checkpoint, rename: Callable[[str], str] = str
) -> FolderSource:
    """Returns the checkpoint as the source for a model that the user or a library has built."""
    survey = Survey(model)
    names = DiskNames(model)
    sources = match_sources(list(survey.saved_tensors()), names, checkpoint, rename)
    return FolderSource(checkpoint, survey, names, sources)


class MatrixStandIn(nn.Linear):
    """Stands for a matrix that the model lacks, so that a plan can name it."""

    def __init__(self, like: Value) -> None:
        nn.Module.__init__(self)  # Linear's own would compute first values.
        self.weight = nn.Parameter(meta_tensor(like.shape, like.dtype))


def values_like(checkpoint: Checkpoint, name: str) -> Value:
    """Returns a stored tensor on the meta device, as `Checkpoint.describe` does.

    Only FP8 with no scale differs: it holds plain values, so it gets the checkpoint's own dtype.
    """
    like = checkpoint.describe(name)
    is_plain_fp8 = isinstance(like, Tensor) and like.dtype in FP8
    return meta_tensor(like.shape, checkpoint._dtype) if is_plain_fp8 else like


def _stand_ins(
    checkpoint: Checkpoint, stored_names: list[str], taken: Container[str]
) -> dict[str, nn.Module]:
    """Returns modules to hold these stored tensors, by path. Paths in `taken` get none.

    For a matrix "mtp.fc.weight", "mtp.fc" gets a `MatrixStandIn`, and "mtp" an empty module.

    `taken` has the paths of the model's real modules.
    """
    modules: dict[str, nn.Module] = {}
    for name in stored_names:
        path, _, attribute = name.rpartition(".")
        for above in lineage(path):  # For "mtp.fc", these are "", "mtp" and "mtp.fc".
            if above not in taken and above not in modules:
                modules[above] = nn.Module()
        like = values_like(checkpoint, name)  # On the meta device.
        is_weight_matrix = attribute == "weight" and like.ndim == 2 and like.dtype in WIDE_FLOATS
        if path not in taken and is_weight_matrix:
            modules[path] = MatrixStandIn(like)
    return modules


def _shapes_match_config(
    checkpoint: Checkpoint, survey: Survey, sources: Mapping[str, TensorSource]
) -> bool:
    """Returns whether the stored weights have the shapes that the config gives the model's."""
    for entry in survey.layers.values():
        source = sources.get(entry.tensor_name)
        # Only a weight that is stored as one tensor is compared, and no missing or joined one.
        if source is None or source.assembly is not Assembly.RENAMED:
            continue
        if tuple(source.assemble(checkpoint.describe).shape) != entry.shape:
            return False
    return True


def folder_source(checkpoint: Checkpoint, for_vllm: bool = False) -> FolderSource:
    """Returns the checkpoint as a source, with the model of its config on the meta device.

    Each stored matrix that the model lacks gets a stand-in. If no library builds a model that fits
    the tensors, there are only stand-ins, and the result's `names` is None.

    `for_vllm` has stacks of experts written as a Linear for each expert, even in the families whose
    experts transformers cannot join again.
    """
    model = known_model(checkpoint.config, own_dtype(checkpoint))
    # It translates between the model's names and the stored ones.
    disk_names = None
    sources: dict[str, TensorSource] = {}
    if model is not None:
        survey = Survey(model)
        candidate_names = DiskNames(model, splits_experts=for_vllm)
        matched = match_sources(list(survey.saved_tensors()), candidate_names, checkpoint)
        if _shapes_match_config(checkpoint, survey, matched):
            disk_names = candidate_names
            sources = matched
    # From here on, `disk_names` is set only if the model exists and fits, and so has a `survey`.
    # The stored tensors that go into no model get their stand-ins.
    used = {name for source in sources.values() for name in source.stored_names}
    unused = [name for name in checkpoint if name not in used]
    stand_ins = _stand_ins(checkpoint, unused, taken=survey.modules if disk_names else ())
    # A stand-in's weight is read as it is stored, under its own name.
    for path, module in stand_ins.items():
        if isinstance(module, MatrixStandIn):
            name = joined(path, "weight")
            sources[name] = TensorSource([name], functools.partial(fetch_as_is, name))
    root_module = model if disk_names else nn.Module()
    return FolderSource(checkpoint, Survey(root_module, stand_ins), disk_names, sources)
