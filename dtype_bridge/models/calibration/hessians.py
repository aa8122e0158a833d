"""GPTQ for a model: sums X^T X over each weight's inputs, some layers at a time.

X has a row for each token that a weight multiplies, and X^T X is that weight's Hessian. A round is
one pass over the batches, for as many Hessians as fit in memory. An entry is a weight's LayerPlan.
A stack of experts is one weight whose first axis is the expert, and its entry has `batch_dims` 1.
The holders of a weight are the layers that are tied to it, its own included.
The survey lists the model's modules and weights. A stage is the modules whose weights are in memory
together. A piece is a weight, or those experts of a stack that one round measures.
"""

import math
import typing
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from dtype_bridge._compat.torch import padding_of, version_of
from dtype_bridge.graphs.ops.experts import each_expert
from dtype_bridge.models.calibration.batches import Batches
from dtype_bridge.models.calibration.layer_inputs import inputs_of, unpadded_rows
from dtype_bridge.models.calibration.runner import ModuleCall, Observer, Stage, StopRun
from dtype_bridge.models.layers.kinds import CONV, CONV_TRANSPOSE, Convolution, kind_of
from dtype_bridge.models.plans.entries import LayerPlan, by_module
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.plumbing.progress import progress

_PANEL = 192  # X^T X is symmetric, so only its upper triangle is summed, this many rows at a time.
# It is called with a weight's name, a Hessian, and the experts that the Hessian is for. The slice
# is slice(None) unless the weight is a stack of experts.
UseHessian = Callable[[str, Tensor, slice], None]


class _Sum(NamedTuple):
    gram: Tensor  # The upper triangle of X^T X, as [experts or groups, inputs, inputs].
    rows: Tensor  # How many rows of X each expert or group has summed.

    @classmethod
    def zeros(cls, matrices: int, size: int, device: torch.device) -> "_Sum":
        gram = torch.zeros(matrices, size, size, dtype=torch.float32, device=device)
        return cls(gram, rows=gram.new_zeros(matrices))

    def add_(self, other: "_Sum") -> None:
        self.gram.add_(other.gram.to(self.gram.device))
        self.rows.add_(other.rows.to(self.rows.device))

    def add_rows(self, matrix: int, x: Tensor) -> None:
        """Adds the upper triangle of x^T x to the matrix of this index, and counts the rows."""
        columns = x.mT.float().contiguous()  # [inputs, rows of x]
        # A panel is a band of rows of the result. It is computed only from the diagonal on, which
        # saves up to half the work on a CPU. A GPU is quicker with one large product.
        panel_size = _PANEL if x.is_cpu else len(columns)
        for start in range(0, len(columns), panel_size):
            panel = slice(start, start + panel_size)
            self.gram[matrix, panel, start:].addmm_(columns[panel], columns[start:].mT)
        self.rows[matrix] += len(x)


class _Piece(NamedTuple):
    """A weight, or those experts of a stack whose Hessians are held at once."""

    name: str
    experts: slice


class _LatestInput(NamedTuple):
    """The most recent input of a layer and its X^T X, kept in case the next layer gets it too."""

    x: Tensor
    version: int | None  # torch's count of in-place writes to x. None if the sum is not shared.
    total: _Sum
    readers: list[str]  # The weights that it was given to.


def _hessian_shape(layer: nn.Module, entry: LayerPlan) -> tuple[int, int]:
    """Returns how many Hessians a weight has, and the number of inputs that each is for.

    A convolution has one for each group, over its channels and kernel taps. A stack has one for
    each expert, and any other weight has one.
    """
    if kind_of(layer) is CONV:
        return typing.cast(Convolution, layer).groups, math.prod(entry.shape[1:])
    count = entry.shape[0] if entry.batch_dims else 1
    return count, entry.shape[entry.in_axis]


def _patches(layer: Convolution, x: Tensor) -> Iterator[Tensor]:
    """Yields the im2col matrix of each image, as [groups, positions, inputs].

    A row has the values that the kernel covers at one position. With a 3x3 kernel, one group and
    no padding, an image of [4, 8, 8] gives [1, 6 * 6, 4 * 3 * 3].
    """
    rank = len(layer.stride)  # The number of spatial axes.
    padding_mode = layer.padding_mode.replace("zeros", "constant")  # As `functional.pad` names it.
    images = x if x.dim() == rank + 2 else x[None]  # [images, channels, *spatial axes]
    for image in functional.pad(images, padding_of(layer), padding_mode):
        geometry = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
        # Each turn replaces a spatial axis with its positions, and adds one for the kernel's taps.
        for axis, (size, stride, dilation) in enumerate(geometry, 1):
            # A kernel of size 3 with dilation 2 spans 5 values, and reads every second of them.
            window = (size - 1) * dilation + 1
            image = image.unfold(axis, window, stride)[..., ::dilation]
        rows = image.movedim(0, rank).flatten(0, rank - 1)  # [positions, channels, *taps]
        yield rows.reshape(len(rows), layer.groups, -1).transpose(0, 1)


def _sum_for_convolution(layer: Convolution, entry: LayerPlan, x: Tensor) -> _Sum:
    """Returns X^T X for each group of a convolution. A row of X is one patch of an image."""
    groups, in_features = _hessian_shape(layer, entry)
    total = _Sum.zeros(groups, in_features, x.device)
    for patches in _patches(layer, x):  # [groups, positions, in_features]
        if patches.shape[-1] != in_features:  # A subclass's forward may reshape its input first.
            continue
        if groups == 1:
            total.add_rows(0, patches[0])
        else:  # One batched product adds X^T X for all the groups.
            total.gram.baddbmm_(patches.mT.float(), patches.float())
            total.rows.add_(patches.shape[1])
    return total


def _sum_for_linear(layer: nn.Module, entry: LayerPlan, x: Tensor, batch: object) -> _Sum:
    """Returns X^T X, where X is `x` as [rows, in_features] without the batch's padding tokens."""
    matrix_count, in_features = _hessian_shape(layer, entry)
    total = _Sum.zeros(matrix_count, in_features, x.device)
    rows = unpadded_rows(x, batch)
    if rows.shape[-1] == in_features:  # A subclass's forward may reshape its input first.
        total.add_rows(0, rows)
    return total


def _sum_for_transposed_convolution(
    layer: Convolution, entry: LayerPlan, x: Tensor, batch: object
) -> _Sum:
    """Returns X^T X for a transposed convolution. A row of X is the channels of one input pixel."""
    spatial_dims = len(layer.stride)
    channels_last = x.movedim(-spatial_dims - 1, -1)
    total = _sum_for_linear(layer, entry, channels_last, batch)
    # No output reads channels of two groups, so the entries that pair two groups are set to zero.
    in_channels = total.gram.shape[-1]
    channels_per_group = in_channels // layer.groups
    group_of_channel = torch.arange(in_channels, device=x.device) // channels_per_group
    in_same_group = group_of_channel[:, None] == group_of_channel
    total.gram.mul_(in_same_group)
    return total


def _sum_of_call(layer: nn.Module, entry: LayerPlan, x: Tensor, batch: object) -> _Sum:
    """Returns X^T X for `x`, the input of one call of a layer that is no stack of experts.

    `batch` is what the whole model was given. Its attention_mask, if any, marks the padding. The
    sum is zero if `x` has the wrong number of features, as the input of a subclass with its own
    forward may.
    """
    kind = kind_of(layer)
    if kind is CONV:
        return _sum_for_convolution(typing.cast(Convolution, layer), entry, x)
    if kind is CONV_TRANSPOSE:
        return _sum_for_transposed_convolution(typing.cast(Convolution, layer), entry, x, batch)
    return _sum_for_linear(layer, entry, x, batch)


class _Round(Observer):
    """Sums the inputs of the weights that one pass over the batches measures.

    Weights that are given the same tensor one after another, such as q, k and v, share a sum.
    """

    def __init__(self, layers: Mapping[str, LayerPlan], experts: Mapping[str, slice]) -> None:
        """`layers` has the weights to measure, and `experts` which experts of each stack."""
        self.layers = layers
        self.experts = experts
        # Each sum of X^T X, by the weights that were given that X, such as ("q", "k", "v").
        self.sums: dict[tuple[str, ...], _Sum] = {}
        self._names_in = by_module(layers)  # The names of each module's weights.
        self.modules = list(self._names_in)
        self._latest: _LatestInput | None = None

    def before_module(self, call: ModuleCall) -> None:
        """Adds the input of each of the module's weights to that weight's sum."""
        inputs = inputs_of(call)  # By the weight's attribute, such as "weight" or "down_proj".
        for name in self._names_in[call.name]:
            attribute = self.layers[name].weight
            if attribute not in inputs:
                continue
            x, offsets = inputs[attribute]  # Only a stack of experts has offsets.
            with torch.autocast(x.device.type, enabled=False):
                if offsets is None:
                    self.add(name, call, x)
                else:
                    self.add_experts(name, x, offsets)

    def after_batch(self, output: object) -> None:
        self.flush()

    def add_experts(self, name: str, x: Tensor, offsets: Tensor) -> None:
        """Adds each expert's rows of `x` to its sum, for the experts that this round measures.

        `offsets` says where each expert's rows end. The rows go straight into `sums`, since a
        second sum for the call alone would take too much memory.
        """
        first_expert = self.experts[name].start
        end_expert = self.experts[name].stop
        readers = (name,)  # No other weight shares the sum of a stack.
        if readers not in self.sums:
            self.sums[readers] = _Sum.zeros(end_expert - first_expert, x.shape[-1], x.device)
        for expert, first_row, end_row in each_expert(offsets, len(x)):
            if first_expert <= expert < end_expert:
                self.sums[readers].add_rows(expert - first_expert, x[first_row:end_row])

    def add(self, name: str, call: ModuleCall, x: Tensor) -> None:
        """Sums one call's input, or shares the previous call's sum if it is the same tensor.

        `x` is what the weight `name` multiplies in `call`. Its sum waits in `_latest` until another
        tensor comes, and `readers` lists the weights that were given it meanwhile.
        """
        entry = self.layers[name]
        is_matrix = len(entry.shape) == 2  # A convolution's sum depends on its geometry too.
        # An inference tensor has no version counter, so a write to it could not be seen.
        can_share = is_matrix and not x.is_inference()
        version = version_of(x) if can_share else None
        latest = self._latest
        if can_share and latest is not None and latest.x is x and latest.version == version:
            # It is the same tensor, and nothing has written to it since.
            latest.readers.append(name)
            return
        self.flush()  # The previous input has no more readers, so its sum goes to `sums`.
        total = _sum_of_call(call.module, entry, x, call.batch)
        self._latest = _LatestInput(x, version, total, readers=[name])

    def flush(self) -> None:
        """Moves the latest input's X^T X into `sums`, under the weights that were given it."""
        if self._latest is None:
            return
        readers = tuple(self._latest.readers)
        if readers in self.sums:
            self.sums[readers].add_(self._latest.total)
        else:
            self.sums[readers] = self._latest.total
        self._latest = None

    def sums_for(self, names: list[str]) -> list[_Sum]:
        """Returns the sums of the inputs that these weights were given.

        A sum that two of them share is listed twice, since both multiplied that input.
        """
        return [total for readers, total in self.sums.items() for name in readers if name in names]


def _damp_(total: _Sum) -> None:
    """Multiplies each diagonal by 1 + inputs / rows.

    From few rows, the correlations between inputs are mostly chance, so they are trusted less.
    """
    inputs = total.gram.shape[-1]
    damping = 1 + inputs / total.rows.clamp(min=1)
    total.gram.diagonal(dim1=1, dim2=2).mul_(damping[:, None])


def _added_up(sums: list[_Sum], survey: Survey, entry: LayerPlan, experts: slice) -> _Sum:
    """Adds up the partial sums of X^T X of the weight `entry`. With no sums, the total is zero.

    For a stack, `experts` is the slice that the sums are for. Otherwise it is slice(None).
    """
    is_stack = entry.batch_dims > 0
    if is_stack and len(sums) == 1:  # No other weight shares it, so it needs no copy.
        return sums[0]
    matrix_count, in_features = _hessian_shape(survey.modules[entry.module], entry)
    matrices_in_piece = len(range(matrix_count)[experts])  # The slice's length.
    total = _Sum.zeros(matrices_in_piece, in_features, survey.device_of(entry.module))
    for partial_sum in sums:
        total.add_(partial_sum)
    return total


def _damped_hessian(
    sums: list[_Sum], survey: Survey, entry: LayerPlan, experts: slice, batches: Batches
) -> Tensor | None:
    """Returns the damped Hessian that this rank's sums add up to with those of the other ranks.

    It is [in_features, in_features], with a first axis for a stack of experts or for a grouped
    convolution. It is None if `experts` covers the whole weight and no input was summed. If a stack
    has only one sum, the Hessian is computed in place in that sum.
    """
    total = _added_up(sums, survey, entry, experts)
    if batches.group is not None:  # The process group of the ranks that hold this model.
        distributed.all_reduce(total.gram, group=batches.group)
        distributed.all_reduce(total.rows, group=batches.group)

    matrix_count, _ = _hessian_shape(survey.modules[entry.module], entry)
    covers_whole_weight = experts in (slice(None), slice(0, matrix_count))
    # Some experts of a stack get a Hessian even with no rows, so that no piece of it is missing.
    if covers_whole_weight and not total.rows.any():
        return None

    for gram in total.gram:
        gram.triu_().add_(gram.triu(1).mT)  # Mirrors the upper triangle.
    _damp_(total)
    has_first_axis = matrix_count > 1 or entry.batch_dims > 0
    return total.gram if has_first_axis else total.gram[0]


def _pieces(name: str, entry: LayerPlan, max_experts: int) -> list[_Piece]:
    """Splits a stack into runs of at most this many experts. Any other weight is one piece."""
    if not entry.batch_dims:
        return [_Piece(name, slice(None))]
    count = entry.shape[0]
    starts = range(0, count, max_experts)
    return [_Piece(name, slice(start, min(start + max_experts, count))) for start in starts]


def _split_into_rounds(
    survey: Survey, names: Iterable[str], layers: Mapping[str, LayerPlan], round_bytes: float
) -> list[list[_Piece]]:
    """Splits the weights into rounds, each with about `round_bytes` of Hessians at most.

    A stack of experts may be spread over several rounds. A piece that is too large gets its own.
    """
    rounds: list[list[_Piece]] = []
    free_bytes = 0.0
    for name in names:
        matrix_count, in_features = _hessian_shape(survey.layer(name), layers[name])
        matrix_bytes = in_features**2 * torch.float32.itemsize
        max_experts = max(int(round_bytes // matrix_bytes), 1)
        for piece in _pieces(name, layers[name], max_experts):
            matrices_in_piece = len(range(matrix_count)[piece.experts])  # The slice's length.
            piece_bytes = matrices_in_piece * matrix_bytes
            if free_bytes < piece_bytes:
                rounds.append([])
                free_bytes = round_bytes
            rounds[-1].append(piece)
            free_bytes -= piece_bytes
    return rounds


class _CallCounter(Observer):
    """Counts the calls of each module, for each batch."""

    def __init__(self, modules: Collection[str]) -> None:
        self.modules = modules
        self.counts: list[Counter[str]] = []

    def before_batch(self, batch: object) -> None:
        self.counts.append(Counter())

    def before_module(self, call: ModuleCall) -> None:
        self.counts[-1][call.name] += 1


class _EarlyStop(Observer):
    """Ends each batch's run at the last call of these modules, since the rest is not needed.

    `counts` has, for each batch, how often each module was called in the first round.
    """

    def __init__(self, modules: Collection[str], counts: list[Counter[str]]) -> None:
        self.modules = modules
        self._counts = iter(counts)
        self._calls_left = math.inf

    def before_batch(self, batch: object) -> None:
        """Expects as many calls of the modules as this batch made in the first round."""
        counts = next(self._counts, None)
        if counts is None:  # The first round had fewer batches, so this one runs to its end.
            self._calls_left = math.inf
        else:
            self._calls_left = sum(counts[name] for name in self.modules)

    def before_module(self, call: ModuleCall) -> None:
        """Counts a call, and ends the run at the last one that is expected for this batch.

        Only the module's input is needed, and the observers before this one have seen it.
        """
        self._calls_left -= 1
        if self._calls_left <= 0:
            raise StopRun


def _holders_of_measured_weights(
    survey: Survey, layers: Mapping[str, LayerPlan]
) -> dict[str, list[str]]:
    """Maps each quantized weight that gets a Hessian to all the layers that hold it.

    A tied weight is listed under its first layer. A weight is left out unless all its layers are of
    one kind that multiplies an input, so an lm_head that is tied to an embedding is left out.
    """
    ties = {}
    for name, entry in layers.items():
        if not entry.is_quantized or entry.tied_to is not None:  # It names an earlier holder.
            continue
        holders = survey.tie(name)  # The names of all that hold this weight, its own included.
        kinds = {kind_of(survey.layer(holder)) for holder in holders}
        if len(kinds) == 1 and all(kind and kind.takes_inputs for kind in kinds):
            ties[name] = holders
    return ties


def _round_for(
    pieces: list[_Piece], holders_of: Mapping[str, list[str]], layers: Mapping[str, LayerPlan]
) -> _Round:
    """Returns the observer that sums the inputs of every layer that holds one of the pieces."""
    experts_of = {}
    for name, experts in pieces:
        for holder in holders_of[name]:
            experts_of[holder] = experts
    return _Round({holder: layers[holder] for holder in experts_of}, experts_of)


def _progress_steps(batches: Batches, rounds: list[list[_Piece]]) -> int | None:
    """Returns the progress bar's length: a step for each run of a batch, and for each Hessian.

    It is None if the number of batches is unknown, and 0 if there are none.
    """
    run_count = batches.steps(len(rounds))
    if not run_count:
        return run_count
    return run_count + sum(len(pieces) for pieces in rounds)


def each_hessian(
    stage: Stage,
    layers: Mapping[str, LayerPlan],
    use: UseHessian,
    alongside: Sequence[Observer] = (),
) -> None:
    """Calls `use` with the Hessian of each weight that is given an input.

    The batches run once for each round of Hessians that fit in memory together, and at least once.
    The observers that are given `alongside` see the first round. Later rounds end each run at the
    last call of their own layers. The call is `use(name, hessian, experts)`, where `experts` is the
    slice of a stack that the Hessian is for, or slice(None) for any other weight.
    """
    runner = stage.runner
    survey = runner.survey
    holders_of = _holders_of_measured_weights(survey, layers)
    # With nothing to measure, one empty round still runs for the observers alongside.
    rounds = _split_into_rounds(survey, holders_of, layers, stage.spare_bytes) or [[]]
    counter = _CallCounter(list(by_module(layers)))  # It tells later rounds when they can stop.
    with progress("GPTQ", _progress_steps(runner.batches, rounds)) as advance:
        for pieces in rounds:
            this_round = _round_for(pieces, holders_of, layers)
            observers: list[Observer] = [this_round]
            if pieces is rounds[0]:
                observers += [counter, *alongside]
            elif runner.batches.group is None:
                # Only a single process stops early. A rank that did could leave the others
                # waiting in a collective.
                observers.append(_EarlyStop(this_round.modules, counter.counts))
            if pieces is rounds[-1]:
                stage.before_last_pass()  # A block then keeps its outputs, for the later blocks.
            runner.run(observers, advance)
            for name, experts in pieces:
                sums = this_round.sums_for(holders_of[name])
                hessian = _damped_hessian(sums, survey, layers[name], experts, runner.batches)
                if hessian is not None:
                    use(name, hessian, experts)
                del sums, hessian
                advance()
            del this_round, observers  # Frees these sums before the next round makes its own.
