"""The three casts of a step, each to the form that the device's products read.

A training step quantizes the input x, the weight W and the output's gradient dy. Each takes part in
two products, which sum along different axes, so each is quantized by rows and by columns. A job
describes such a cast. Cuts say how a tensor is sharded among ranks, and are None if it is whole.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge._compat.torch import constant_for_compiler
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.gpus import Ability, Gpu
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.tensors.kernels.job import TwoWayJob
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.shards import Cuts
from dtype_bridge.tensors.two_way import BothWays, in_one_pass, in_two_passes
from dtype_bridge.tensors.views.restating import tensor_core_scheme
from dtype_bridge.training.recipes import Recipe


class Hardware(NamedTuple):
    is_nvidia_gpu: bool
    has_block_scaling: bool

    @classmethod
    def of(cls, gpu: Gpu | None) -> "Hardware":
        """Returns what the casts need to know of a GPU. None is any device but an NVIDIA GPU."""
        has_block_scaling = gpu is not None and gpu.has(Ability.BLOCK_SCALED)
        return cls(is_nvidia_gpu=gpu is not None, has_block_scaling=has_block_scaling)


@constant_for_compiler
def _hardware_fields(device: torch.device) -> tuple[bool, bool]:
    """Returns the fields of a device's Hardware as a plain tuple, a constant to torch.compile."""
    is_nvidia_gpu, has_block_scaling = Hardware.of(
        gpus.target_for_device(device, LINEAR.tf32_switch).gpu
    )
    return is_nvidia_gpu, has_block_scaling


def hardware_of(device: torch.device) -> Hardware:
    return Hardware(*_hardware_fields(device))


class Caster(NamedTuple):
    """Casts the operands of a recipe that has all three schemes."""

    recipe: Recipe
    hardware: Hardware
    weight_cuts: Cuts | None = None  # Under tensor parallelism, those of W [out, in].

    def job(self, scheme: Scheme | None, hadamard: int | None) -> TwoWayJob:
        """Returns how to cast to this scheme, in the form that the device's products read.

        `hadamard` is the size of a Hadamard transform along the tokens, or None for none.
        """
        assert scheme is not None
        is_nvidia_gpu, has_block_scaling = self.hardware
        # The same values, restated in a scheme that the GPU multiplies if there is one.
        stored = tensor_core_scheme(scheme, has_block_scaling) if is_nvidia_gpu else scheme
        # Swizzled scales are in the order that block-scaled tensor cores read.
        swizzled = has_block_scaling and can_swizzle(stored)
        return TwoWayJob(scheme, stored, swizzled, hadamard or 1)  # 1 is no transform.

    def _operand_cuts(self, axes: dict[int, int]) -> Cuts | None:
        """Returns how ranks divide x or dy, or None if each has all of it.

        `axes` maps an axis of the weight to the operand's: {0: 1} says that the operand's axis 1 is
        sharded as the weight's axis 0 is.
        """
        return None if self.weight_cuts is None else self.weight_cuts.moved(axes)

    def _cast(
        self, x: Tensor, job: TwoWayJob, seeds: Tensor | None, both: bool, cuts: Cuts | None
    ) -> BothWays:
        """Quantizes x by rows and, if `both`, by columns. A GPU does so in one pass if it can.

        `seeds` make it round stochastically. With `cuts`, x is this rank's part of a matrix.
        """
        # torch negates some views lazily, by a flag that the kernels would not see.
        x = x.detach().resolve_neg()
        scheme = job.scheme
        # Scales are local if each depends only on one rank's values. That is not so of a scale for
        # the whole tensor, nor of one for a whole row, which is a block of -1.
        has_local_scales = bool(scheme.block) and -1 not in scheme.block and not scheme.global_scale
        if cuts is not None and not has_local_scales:  # One pass would see only this rank's part.
            return in_two_passes(x, job, seeds, both, cuts)
        # `fits_tiles` says whether the one-pass kernel takes this block shape and element type.
        fits_one_pass = self.hardware.is_nvidia_gpu and job.fits_tiles and x.numel() > 0
        cast = in_one_pass if fits_one_pass else in_two_passes
        return cast(x, job, seeds, both)

    def input(self, x: Tensor, both: bool) -> BothWays:
        """Quantizes x [tokens, in] by rows and, if `both`, by columns.

        Under tensor parallelism, its axis 1 is sharded as the weight's axis 1 is.
        """
        job = self.job(self.recipe.input, self.recipe.hadamard)
        return self._cast(x, job, None, both, self._operand_cuts({1: 1}))

    def weight(self, w: Tensor, both: bool) -> BothWays:
        """Quantizes w [out, in] by rows and, if `both`, by columns."""
        job = self.job(self.recipe.weight, hadamard=None)
        return self._cast(w, job, None, both, self.weight_cuts)

    def gradient(self, dy: Tensor, both: bool) -> BothWays:
        """Quantizes dy [tokens, out] by rows and, if `both`, by columns.

        Under tensor parallelism, its axis 1 is sharded as the weight's axis 0 is.
        """
        job = self.job(self.recipe.gradient, self.recipe.hadamard)
        # One seed for the rows, and one for the columns.
        seeds = torch.randint(2**62, (2,), device=dy.device) if self.recipe.stochastic else None
        return self._cast(dy, job, seeds, both, self._operand_cuts({0: 1}))
