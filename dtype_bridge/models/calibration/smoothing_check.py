"""Checks, by running the model, that smoothing leaves its outputs as they were.

Smoothing rounds the parameters again, and a deep model in 16 bits magnifies that. So the change
in the outputs is held against the change that moving each value by one rounding step causes.
"""

import contextlib
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from dtype_bridge.models.calibration.layer_inputs import unpadded_rows
from dtype_bridge.models.calibration.runner import ModuleCall, Observer, Runner, tensors_inside
from dtype_bridge.models.layers.smoothing import Smoothing, combined
from dtype_bridge.tensors.storage import ceil_div

_MAX_ROWS, _MAX_COLUMNS = 256, 1024  # Of each output, that are compared.
_ALWAYS_PASSES = 1e-4  # A relative error up to this passes, however small the rounding noise is.
_NEVER_PASSES = 0.5  # One above this fails, however large the noise is.
_TIMES_THE_NOISE = 2
_ROW_QUANTILE = 0.75  # A few tokens may go to another expert, and then differ widely.
_TF32_EPSILON = 2.0**-10
_NewValues = Callable[[str, Tensor], Tensor]  # From a parameter's name and its values.


def _excerpt(output: Tensor) -> Tensor:
    """Returns evenly spaced rows and columns of an output, as a float32 matrix on the CPU.

    NaNs and infinities become 0.
    """
    rows = unpadded_rows(output, batch=None)
    row_step = ceil_div(len(rows), _MAX_ROWS)
    column_step = ceil_div(rows.shape[1], _MAX_COLUMNS)
    excerpt = rows[::row_step, ::column_step].to("cpu", torch.float32, copy=True)
    return excerpt.nan_to_num(nan=0, posinf=0, neginf=0)


class _OutputObserver(Observer):
    """Keeps excerpts of what each batch's run returns, and of the model's first output in it.

    The two differ if the user's `run` calls the model in a loop, or drops part of its output.
    """

    def __init__(self, runner: Runner) -> None:
        self.modules = runner.outermost
        self.excerpts: list[Tensor] = []
        self._called: set[str] = set()

    def _keep(self, output: object) -> None:
        for tensor in tensors_inside(output):
            if tensor.is_floating_point() and tensor.numel():
                self.excerpts.append(_excerpt(tensor))

    def after_module(self, call: ModuleCall, output: object) -> object:
        """Keeps an excerpt of the output of the model, or of a pipeline's part, once a batch."""
        if call.name not in self._called:
            self._called.add(call.name)
            self._keep(output)
        return output

    def after_batch(self, output: object) -> None:
        self._called.clear()
        self._keep(output)


def _relative_error(expected: Tensor, actual: Tensor) -> float:
    """Returns the relative error of a typical row, or infinity if the shapes differ.

    Both are [rows, columns]. Typical is the upper quartile of the rows that are not all zero. Each
    column is divided by its root mean square first, so that outliers hide no error.
    """
    if expected.shape != actual.shape:
        return math.inf
    column_sizes = expected.square().mean(0).sqrt()
    # A small column counts as a median one, so that its noise is not magnified, and none is 0.
    column_sizes = column_sizes.clamp(min=float(column_sizes.median())).clamp(min=1e-30)
    row_errors = ((actual - expected) / column_sizes).norm(dim=1)
    row_norms = (expected / column_sizes).norm(dim=1)
    by_row = row_errors[row_norms > 0] / row_norms[row_norms > 0]
    return float(by_row.quantile(_ROW_QUANTILE)) if len(by_row) else 0.0


def _set_data(parameter: Tensor, values: Tensor) -> None:
    """Replaces a parameter's values, in inference mode only if the parameter was made in it."""
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = values


class SmoothingCheck:
    """Runs the model once as it is, and then compares trials of smoothing with that run.

    `epsilon` is the machine epsilon of the model's arithmetic. A trial copies the parameters that
    it changes, and `max_bytes` limits how many bytes of them are tried together.
    """

    def __init__(self, runner: Runner, epsilon: float, max_bytes: float) -> None:
        self._runner = runner
        uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self._epsilon = max(epsilon, _TF32_EPSILON) if uses_tf32 else epsilon
        self._max_bytes = max_bytes
        self._expected = self._outputs()

    def _parameter(self, name: str) -> Tensor:
        return self._runner.survey.model.get_parameter(name)

    def _outputs(self) -> list[Tensor]:
        """Runs the batches, and returns an excerpt of each floating output."""
        observer = _OutputObserver(self._runner)
        with torch.random.fork_rng():  # Each run then draws the same numbers.
            self._runner.run([observer])
        return observer.excerpts

    def _errors_with(self, names: list[str], new_values: _NewValues) -> list[float]:
        """Runs the model with the named parameters changed, and returns each output's error.

        Each becomes `new_values(name, old_values)`, and is restored afterwards. The errors are all
        infinite if the number of outputs changes.
        """
        name_of_parameter = {self._parameter(name): name for name in names}  # Tied ones count once.
        with contextlib.ExitStack() as restoring:
            for parameter, name in name_of_parameter.items():
                original = parameter.data
                restoring.callback(_set_data, parameter, original)
                with torch.inference_mode(parameter.is_inference()):
                    _set_data(parameter, new_values(name, original).to(original.dtype))
            outputs = self._outputs()
        if len(outputs) != len(self._expected):
            return [math.inf] * len(self._expected)
        return list(map(_relative_error, self._expected, outputs))

    def _nudged(self, name: str, values: Tensor) -> Tensor:
        """Returns the values, each moved up or down by one step of the model's precision."""
        generator = torch.Generator().manual_seed(0)
        is_raised = torch.randint(
            2, values.shape, generator=generator, dtype=torch.bool, device="cpu"
        )
        steps = values * self._epsilon
        return torch.where(is_raised.to(values.device), values + steps, values - steps)

    def _on_all_ranks(self, is_true: bool) -> bool:
        return all(self._runner.batches.gathered(is_true))

    def _passes(self, smoothing: Smoothing) -> bool:
        """Whether the smoothing changes no output by much more than rounding noise does."""
        # `smoothing.applied` gives a parameter's values after smoothing.
        errors = self._errors_with(smoothing.parameter_names, smoothing.applied)
        if self._on_all_ranks(all(error <= _ALWAYS_PASSES for error in errors)):
            return True
        # These are the errors that rounding alone would cause in the same parameters.
        noises = self._errors_with(smoothing.parameter_names, self._nudged)
        limits = [min(_TIMES_THE_NOISE * noise + _ALWAYS_PASSES, _NEVER_PASSES) for noise in noises]
        return self._on_all_ranks(
            all(error <= limit for error, limit in zip(errors, limits, strict=False))
        )

    def failures(self, candidates: Mapping[str, Smoothing]) -> list[str]:
        """Returns the names of the candidates that change an output. They are found by halving.

        A candidate is the smoothing of one group of layers. All are tried together, and if that
        fails, each half is tried in the same way. If the model has no floating output, all fail.
        """
        names = list(candidates)
        has_no_outputs = not self._expected  # Those of the unsmoothed model, to compare with.
        if self._on_all_ranks(has_no_outputs):
            return names
        together = combined(candidates.values())
        nbytes = sum(self._parameter(name).nbytes for name in together.parameter_names)
        if len(names) == 1:
            return [] if self._passes(together) else names
        can_be_tried_together = nbytes <= self._max_bytes  # A trial copies its parameters.
        if can_be_tried_together and self._passes(together):
            return []
        middle = len(names) // 2
        failed = []
        for half in names[:middle], names[middle:]:
            failed += self.failures({name: candidates[name] for name in half})
        return failed
