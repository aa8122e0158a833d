"""Computes, as transformers does, the buffers that no checkpoint holds, such as rotary tables.

A path is a module's name in the model. Its `lineage` goes from the root down to it: that of "a.b"
is "", "a" and "a.b". The survey lists the model's modules: `modules` by path, and `aliases` with
all the paths of each. An empty buffer is one on the meta device.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import buffers_of, children_of, parameters_of, unsaved_buffer_names
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.subclasses import shallow_copy
from dtype_bridge.plumbing.module_names import joined, lineage, parent_of


def _empty_buffers(survey: Survey) -> dict[str, Tensor]:
    """Returns the buffers that are on the meta device and are not saved, by their names."""
    empty = {}
    for module, paths in survey.aliases.items():
        path = paths[0]  # A module with several names is listed under its first.
        for attribute in unsaved_buffer_names(module):
            buffer = buffers_of(module).get(attribute)
            if buffer is not None and buffer.is_meta:
                empty[joined(path, attribute)] = buffer
    return empty


def _meta_copy(module: nn.Module) -> nn.Module:
    """Returns a copy whose tensors are on the meta device, so that initializing it is free."""
    twin = shallow_copy(module)
    for name, parameter in parameters_of(module).items():
        if parameter is not None:
            meta_tensor = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            parameters_of(twin)[name] = nn.Parameter(meta_tensor, requires_grad=False)
    for name, buffer in buffers_of(module).items():
        buffers_of(twin)[name] = None if buffer is None else buffer.to("meta")
    for name, child in children_of(module).items():
        if child is not None:
            children_of(twin)[name] = _meta_copy(child)
    return twin


def _nearest_initializer(survey: Survey, path: str) -> Callable[[nn.Module], None] | None:
    """Returns the initializer of the module at `path`, or else that of its nearest ancestor."""
    for name in reversed(lineage(path)):
        initializer = hf.initializer_of(survey.modules[name])
        if initializer:
            return initializer
    return None


def _values_after_init(
    survey: Survey, path: str, empty: Mapping[str, Tensor], filler: int
) -> dict[str, Tensor]:
    """Initializes a copy of the module at `path`, and returns its values of the `empty` buffers.

    `empty` has buffers of the module or its descendants, by their names in the model. Each is
    filled with `filler` first, and keeps that if there is no initializer.
    """
    twin = _meta_copy(survey.modules[path])
    relative_names = {name: name.removeprefix(f"{path}.") if path else name for name in empty}
    for name, relative_name in relative_names.items():
        owner, _, attribute = relative_name.rpartition(".")
        filled = torch.full_like(empty[name], filler, device="cpu")
        buffers_of(twin.get_submodule(owner))[attribute] = filled
    initialize = _nearest_initializer(survey, path)
    if initialize is not None:
        initialize(twin)
    return {name: twin.get_buffer(relative_name) for name, relative_name in relative_names.items()}


def _buffers_filled_by(survey: Survey, path: str, empty: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the values of those `empty` buffers that initializing the module at `path` fills."""
    # The module is initialized twice, with its buffers preset to 0 and then to 1. A buffer that the
    # initializer writes comes out equal. One that it leaves alone keeps the 0 or the 1.
    from_zeros = _values_after_init(survey, path, empty, filler=0)
    from_ones = _values_after_init(survey, path, empty, filler=1)
    return {
        name: buffer
        for name, buffer in from_zeros.items()
        if not buffer.is_meta and torch.equal(buffer, from_ones[name])
    }


def rebuilt_buffers(survey: Survey) -> dict[str, Tensor]:
    """Returns the values of the buffers that are on the meta device and in no checkpoint.

    A buffer is filled when its own module is initialized, or else when one above it is. Raises
    CheckpointError for one that nothing fills.
    """
    empty = _empty_buffers(survey)
    buffers_below = defaultdict(list)  # A path -> the empty buffers in that module or under it.
    for name in empty:
        for path in lineage(parent_of(name)):
            buffers_below[path].append(name)
    rebuilt: dict[str, Tensor] = {}
    deepest_first = sorted(buffers_below, key=lambda path: -len(lineage(path)))
    for path in deepest_first:
        missing = {name: empty[name] for name in buffers_below[path] if name not in rebuilt}
        if missing:
            rebuilt |= _buffers_filled_by(survey, path, missing)
    for name in empty:
        if name not in rebuilt:
            raise CheckpointError(
                f"{name} is on the meta device, and no checkpoint holds it. "
                "Give that buffer its values first."
            )
    return rebuilt
