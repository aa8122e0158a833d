"""convert: from one checkpoint to another, a tensor or a block at a time.

The source is the checkpoint that is read. A draft is the temporary folder in which the result is
built. Companions are the files beside the weights, such as the tokenizer's. A part is one model of
a diffusers pipeline, in a subfolder of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from dtype_bridge.checkpoints.calibration import CalibrationReport, FolderCalibration
from dtype_bridge.checkpoints.files import companions
from dtype_bridge.checkpoints.files.folder_swap import holds_weights
from dtype_bridge.checkpoints.files.permissions import restrict
from dtype_bridge.checkpoints.files.source_files import located, parts_of
from dtype_bridge.checkpoints.files.writer import SHARD_BYTES, OutputFolder
from dtype_bridge.checkpoints.planning import plan_of
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.readers import adapters, kv_cache
from dtype_bridge.checkpoints.readers.architectures import is_diffusers
from dtype_bridge.checkpoints.rewriting import Rewriting
from dtype_bridge.checkpoints.sink import FolderContents, FolderSink
from dtype_bridge.checkpoints.source import folder_source
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.config import without_quantization_config
from dtype_bridge.models.calibration.data.samples import CalibrationData, refuse_without_data
from dtype_bridge.models.driver import Calibration, Outcome, drive
from dtype_bridge.models.plans.plan import Plan, PlanOptions, reasons_to_leave
from dtype_bridge.models.sources import Conversion
from dtype_bridge.plumbing.json_files import PathLike, as_path
from dtype_bridge.plumbing.ranks import joined_ranks

_MODEL_KEYS = frozenset({"model_type", "architectures", "_class_name", "dtype", "torch_dtype"})


class _FolderConversion:
    """The conversion of a checkpoint, or of some parts of a pipeline.

    `output.subfolder` names the first part, and `other_parts` the rest.
    """

    def __init__(
        self,
        root: Path,
        output: OutputFolder,
        scheme: Plan | object,
        options: PlanOptions,
        other_parts: Sequence[str] = (),
    ) -> None:
        """Opens the checkpoint and plans it. Raises if it cannot be converted to `output`.

        `root` is the source's file or folder, which for a pipeline is its top level. `scheme` is a
        scheme, a plain dtype or a finished plan.
        """
        checkpoint = Checkpoint(root / output.subfolder, undoes_rotations=True)
        self._root = root
        self._scheme = scheme
        self._options = options
        self._other_parts = other_parts
        # The files of `other_parts` are no companions: those parts are converted, and not copied.
        self._companions = companions.companions_of(checkpoint, root, other_parts)
        # It raises if the output folder overlaps the source, or if the source links into it.
        companions.check_apart(checkpoint, self._companions, output.folder)
        is_adapter = checkpoint._shards.files[0].name == adapters.WEIGHTS
        if is_adapter:
            raise CheckpointError(
                f"{root} is a peft adapter. Convert its base model, or merge it first."
            )
        # Ranks compare `job`, to be sure that they all convert the same files.
        self.output = output._replace(
            job=repr([file.resolve() for file in checkpoint._shards.files])
        )
        # The checkpoint, paired with the model of its config on the meta device.
        self.source = folder_source(checkpoint, output.for_vllm)
        self.plan = plan_of(self.source, scheme, options)
        self._check_plan()

    def _check_plan(self) -> None:
        """Raises if the plan converts nothing, or quantizes the inputs of a plain weight."""
        schemes = [entry.scheme for entry in self.plan.layers.values()]
        # A plan of one plain dtype also casts tensors that are in no layer's entry.
        converts_anything = any(schemes) or isinstance(self.plan.scheme, torch.dtype)
        if not converts_anything:
            causes = reasons_to_leave(self.plan)
            if self.source.names is None:  # There is no model whose names could be mapped.
                causes.append("No library builds the model of its config, so only matrices count.")
            lack = f"{self.source.checkpoint._path} has no Linear weight left to convert."
            raise CheckpointError(" ".join([lack, *causes]))
        # `activations` is for a layer's inputs, and `scheme` for its weight, perhaps a plain dtype.
        has_quantized_inputs_on_plain_weight = any(
            entry.activations and entry.scheme and not entry.is_quantized
            for entry in self.plan.layers.values()
        )
        if has_quantized_inputs_on_plain_weight:
            raise CheckpointError("compressed-tensors has no quantized inputs on a plain weight.")

    def _config(self) -> dict[str, Any]:
        """Returns the source's config without its quantization block, and with any new dtype.

        The result is empty, but for that dtype, if the source is a lone file and the config.json
        beside it describes no model.
        """
        checkpoint = self.source.checkpoint
        config = without_quantization_config(checkpoint.config)
        is_single_file = not checkpoint._path.is_dir()
        if is_single_file and _MODEL_KEYS.isdisjoint(config):
            config = {}  # It lies beside the file, and belongs to something else.
        # diffusers' configs state no dtype. transformers has a new key and an old one for it, and
        # whichever the source used is kept.
        if isinstance(self.plan.scheme, torch.dtype) and not is_diffusers(config):
            dtype_keys = (config.keys() & {"dtype", "torch_dtype"}) or {"dtype"}
            config |= dict.fromkeys(dtype_keys, str(self.plan.scheme).removeprefix("torch."))
        return config

    def _copy_permissions(self, draft: Path) -> None:
        """Makes the files written so far, and their folders, no more readable than the source's."""
        checkpoint = self.source.checkpoint
        model_folder = draft / self.output.subfolder
        # `restrict(new, original)` takes from the group and others what they may not do with the
        # original. A new shard may hold tensors of any old one, so it goes by them all.
        for file in model_folder.iterdir():
            is_weights = holds_weights(file.name)
            originals = checkpoint._shards.files if is_weights else [checkpoint._folder / file.name]
            # A private folder hides all that is in it, so the source's folders count too.
            for original in filter(Path.exists, [*originals, checkpoint._folder, self._root]):
                restrict(file, original)
        restrict(model_folder, checkpoint._folder)
        restrict(draft, self._companions.root)

    def _add_files(self, draft: Path) -> None:
        """Completes a draft that has this model's weights and config.

        It copies the source's other files, such as the tokenizer, and converts the other parts of a
        pipeline.
        """
        self._copy_permissions(draft)
        companions.copy(self._companions, self.output.folder, draft)
        for name in self._other_parts:
            output = OutputFolder(draft / name, shard_bytes=self.output.shard_bytes)
            _FolderConversion(self._root / name, output, self._scheme, self._options).run()

    def _contents(self, plan: Plan, conversion: Conversion) -> FolderContents:
        """Returns the tensors, config and other files to write, and what to warn the user of."""
        checkpoint = self.source.checkpoint
        rewriting = Rewriting(self.source, plan, conversion)
        tensors = rewriting.tensors()
        plans_kv_cache = bool(plan.caches)
        return FolderContents(
            tensors,
            self.source.names,
            self._config(),
            self._add_files,
            cache_scales=rewriting.cache_scales(),
            compute=rewriting.compute(),
            adapters=adapters.listed(checkpoint._folder),
            caveats=[*rewriting.caveats(tensors), *companions.notes_on_left_out(self._companions)],
            # The source's KV cache scheme is kept, unless the plan has scales of its own.
            kv_cache_scheme=None if plans_kv_cache else kv_cache.scheme_of(checkpoint),
            targets_by_class=True,
            # modules.json marks a model of sentence-transformers.
            is_for_sentences=(checkpoint._folder / "modules.json").exists(),
        )

    def run(self, calibration: Calibration | None = None) -> Outcome:
        return drive(self.source, self.plan, FolderSink(self.output, self._contents), calibration)


def _run_calibrated(
    conversion: _FolderConversion, data: CalibrationData, device: object, smooth: bool
) -> CalibrationReport:
    """Runs a conversion that calibrates one block at a time on `device`, and returns its report."""
    calibrating = FolderCalibration(conversion.source, data, device)
    # It starts a process group under torchrun if there is none. A lone process is rank 0 of 1.
    with joined_ranks(conversion.output.across_ranks) as ranks:
        stages = calibrating.for_driver(conversion.plan, bool(smooth), conversion.output, ranks)
        outcome = conversion.run(stages)
    return calibrating.report(outcome)


def convert(
    source: PathLike,
    destination: PathLike,
    scheme: object,
    skip: Iterable[str | type] | str | type | None = (),
    scale_rule: str | None = None,
    *,
    overrides: Mapping[Any, Any] | None = None,
    activations: object = None,
    compute: object = None,
    embeddings: bool = False,
    groups: Iterable[Sequence[str]] = (),
    share_fused: bool = True,
    rotate: int | None = None,
    kv_cache: object = None,
    calibration: PathLike | Iterable[Any] | None = None,
    samples: int | None = None,
    length: int | None = None,
    processor: Any = None,
    smooth: bool = False,
    device: object = None,
    parts: Iterable[str] | str | None = None,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    across_ranks: bool = True,
    for_vllm: bool = False,
) -> CalibrationReport | None:
    """Rewrites a checkpoint in a scheme or a plain dtype, or as a `models.Plan` says.

    The source is a file, a folder or a hub name. Of a diffusers pipeline, the denoisers are
    converted, or else the `parts` that are named. The options up to `kv_cache` are those of
    `models.plan`. Under torchrun or torch.distributed, every rank calls it and they share out the
    samples and the shards. `for_vllm` also quantizes the experts of the families that transformers
    loads only unquantized.

    `calibration` is text, chats, images or audio, as a file, a folder or a list. Up to `samples` of
    them, with text in windows of `length` tokens, run through one block at a time on `device`, for
    GPTQ, static scales and `smooth`. A run that was stopped goes on from its last block, and a
    report is returned. Without `calibration`, the result is None.

    `processor` is the tokenizer or processor that makes the samples, by default the source's.
    `overwrite` lets it replace a checkpoint in `destination`, and `shard_bytes` limits a file's
    size. With `across_ranks=False`, each rank does a whole conversion of its own.
    """
    root = located(source)  # A hub name is downloaded here.
    # The subfolders to convert. For a model that is no pipeline, there is only "".
    first_part, *other_parts = parts_of(root, parts)
    output = OutputFolder(
        folder=as_path(destination),
        overwrite=overwrite,
        shard_bytes=shard_bytes,
        across_ranks=across_ranks,
        subfolder=first_part,
        for_vllm=for_vllm,
    )
    options = PlanOptions(
        skip=skip,
        overrides=overrides,
        activations=activations,
        compute=compute,
        scale_rule=scale_rule,
        embeddings=embeddings,
        groups=groups,
        share_fused=share_fused,
        rotate=rotate,
        kv_cache=kv_cache,
    )
    if calibration is None:
        refuse_without_data(
            smooth=smooth, samples=samples, length=length, processor=processor, device=device
        )
        _FolderConversion(root, output, scheme, options, other_parts).run()
        return None
    if other_parts:
        raise CheckpointError("Calibration from disk is for one model, and not for several parts.")
    conversion = _FolderConversion(root, output, scheme, options)
    data = CalibrationData(given=calibration, samples=samples, length=length, processor=processor)
    return _run_calibrated(conversion, data, device, smooth)
