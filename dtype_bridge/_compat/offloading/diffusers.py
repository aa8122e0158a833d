"""The tensors that diffusers offloads in groups.

A place reads and replaces one module's offloaded tensors. `stage` prepares the new ones without
changing the model, and `commit` has the group load them. The tensors that they replace are the
outdated ones. Placeholders are what the module holds between its calls.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dtype_bridge._compat.forward_wrappers import diffusers_hooks
from dtype_bridge._compat.offloading.places import NewTensors, Place, SpillFiles, StagedOffload
from dtype_bridge._compat.torch import own_tensors, parameters_of


class _Group:
    """One of diffusers' groups, which loads the tensors of several modules together."""

    def __init__(self, group: Any) -> None:
        self.module_group = group  # diffusers' own ModuleGroup.
        # The files of new tensors, each with the keys that it makes outdated.
        self.staged: list[tuple[Path, list[str]]] = []
        self.new_file: Path | None = None

    def write_new_file(self, files: SpillFiles) -> None:
        """Writes a copy of the group's file, with the staged tensors in place of the outdated.

        The result is `new_file`, and the group's old file is kept. The staged files are deleted.
        """
        if self.new_file is not None:  # It was written for an earlier module of this group.
            return
        if not self.staged:
            return
        tensors = safetensors.torch.load_file(self.module_group.safetensors_file_path)
        for file, outdated_keys in self.staged:
            for key in outdated_keys:
                tensors.pop(key, None)
            tensors |= safetensors.torch.load_file(file)
        self.new_file = files.write(self.module_group.offload_to_disk_path, tensors)
        for file, _ in self.staged:
            file.unlink()


class _GroupPlace:
    """A module in an offloaded group. diffusers keeps its tensors, and swaps their `.data`.

    When the group is on disk, its parameters hold uninitialized memory between calls.
    """

    def __init__(self, module: nn.Module, group: _Group) -> None:
        self._module = module
        self._group = group
        self._outdated: list[Tensor] = []  # As `stage` found them, for `commit`.

    @property
    def is_on_disk(self) -> bool:
        return bool(self._group.module_group.offload_to_disk_path)

    @property
    def device(self) -> torch.device:
        return torch.device(self._group.module_group.onload_device)

    def _key(self, name: str) -> str:
        """Returns the key of one of the module's new tensors in the group's file."""
        return f"{id(self._module)}.{name}"

    def read(self, name: str) -> Tensor:
        """Returns a tensor's values, from the group's file if they are there."""
        group = self._group.module_group
        tensor = own_tensors(self._module)[name]
        # `tensor_to_key` has the key in the group's file of each tensor that is stored there.
        is_in_file = self.is_on_disk and tensor in group.tensor_to_key
        if not is_in_file:
            return tensor
        with safetensors.safe_open(group.safetensors_file_path, "pt") as file:
            return file.get_tensor(group.tensor_to_key[tensor])

    def _stage_in_file(self, values: dict[str, Tensor], files: SpillFiles) -> Path:
        """Writes new tensors to their own file, which `finish_staging` joins to the group's."""
        group = self._group.module_group
        by_key = {self._key(name): tensor for name, tensor in values.items()}
        file = files.write(group.offload_to_disk_path, by_key)
        outdated_keys = [group.tensor_to_key.get(tensor) for tensor in self._outdated]
        self._group.staged.append((file, outdated_keys))
        return file

    def stage(self, new: NewTensors, files: SpillFiles) -> StagedOffload:
        """Returns the module's new tensors. With a disk, their values go into a file.

        It notes the outdated tensors for `commit`, and the file for `finish_staging`.
        """
        present = own_tensors(self._module)
        self._outdated = [present[name] for name in new.outdated]
        host = self._group.module_group.offload_device
        on_host = {name: tensor.to(host) for name, tensor in new.values.items()}
        if not self.is_on_disk:
            return StagedOffload(placeholders=new._replace(values=on_host), offloaded={})

        file = self._stage_in_file(on_host, files)
        # Buffers keep their values. A parameter's memory is unset until the group loads it.
        placeholders = {
            name: tensor if name in new.buffers else torch.empty_like(tensor)
            for name, tensor in on_host.items()
        }
        return StagedOffload(
            placeholders=new._replace(values=placeholders), offloaded=dict.fromkeys(on_host, file)
        )

    def finish_staging(self, files: SpillFiles) -> None:
        self._group.write_new_file(files)

    def _update_group_lists(
        self, outdated: set[Tensor], new: dict[str, Tensor], buffers: list[Tensor]
    ) -> None:
        """Replaces the `outdated` tensors by the `new` in the group's `parameters` and `buffers`.

        `buffers` are those of `new` that are buffers. A group that holds the whole module does not
        list its tensors, and is left as it is.
        """
        group = self._group.module_group
        if outdated.isdisjoint([*group.parameters, *group.buffers]):
            return
        group.parameters = [tensor for tensor in group.parameters if tensor not in outdated]
        group.parameters += [new[name] for name in new if name in parameters_of(self._module)]
        group.buffers = [tensor for tensor in group.buffers if tensor not in outdated]
        group.buffers += buffers

    def _commit_in_memory(self, outdated: set[Tensor], new: dict[str, Tensor]) -> None:
        """Replaces the copies that the group keeps on the CPU."""
        group = self._group.module_group
        for tensor in outdated:
            group.cpu_param_dict.pop(tensor, None)
        if group.keep_cpu_copies:
            for tensor in new.values():
                group.cpu_param_dict[tensor] = group._to_cpu(tensor, group.low_cpu_mem_usage)

    def _commit_on_disk(
        self, outdated: set[Tensor], new: dict[str, Tensor], buffers: list[Tensor]
    ) -> None:
        """Points the group at its new file, and tells it the keys of the new tensors there.

        It forgets the `outdated` tensors. `new` is by the names in the module, and `buffers` are
        those of its values that are buffers.
        """
        group = self._group.module_group
        for tensor in outdated:
            key = group.tensor_to_key.pop(tensor, None)
            group.key_to_tensor.pop(key, None)
            group.cpu_buffer_dict.pop(tensor, None)
        for name, tensor in new.items():
            group.tensor_to_key[tensor] = self._key(name)
            group.key_to_tensor[self._key(name)] = tensor
        # Buffers keep their values in memory too, even when the group is on disk.
        group.cpu_buffer_dict |= {buffer: buffer.data for buffer in buffers}
        group.safetensors_file_path = str(self._group.new_file)

    def commit(self, staged: StagedOffload) -> None:
        """Has the group load the module's new tensors in place of the outdated ones.

        The module already holds the new tensors' placeholders, and `stage` has noted the outdated.
        """
        present = own_tensors(self._module)
        new = {name: present[name] for name in staged.placeholders.values}
        new_buffers = [new[name] for name in staged.placeholders.buffers]
        outdated = set(self._outdated)
        self._outdated = []
        self._update_group_lists(outdated, new, new_buffers)
        if self.is_on_disk:
            self._commit_on_disk(outdated, new, new_buffers)
        else:
            self._commit_in_memory(outdated, new)


def _groups_in(model: nn.Module) -> list[_Group]:
    """Returns each group that offloads a part of the model, once."""
    group_by_id = {}
    for module in model.modules():
        hook = diffusers_hooks(module).get("group_offloading")
        if hook is not None:
            group_by_id[id(hook.group)] = _Group(hook.group)
    return list(group_by_id.values())


def _places_of_single_tensors(
    model: nn.Module, groups: list[_Group]
) -> Iterator[tuple[nn.Module, Place]]:
    """Yields the modules whose tensors a group offloads one by one, each with its place.

    A group lists such tensors in its `parameters` and `buffers`, without the module that holds
    them, so the model is searched for it. A module is yielded once for each such tensor.
    """
    group_by_tensor_id = {}
    for group in groups:
        for tensor in *group.module_group.parameters, *group.module_group.buffers:
            group_by_tensor_id[id(tensor)] = group
    if not group_by_tensor_id:
        return
    for module in model.modules():
        for tensor in own_tensors(module).values():
            if id(tensor) in group_by_tensor_id:
                yield module, _GroupPlace(module, group_by_tensor_id[id(tensor)])


def places_in(model: nn.Module) -> Iterator[tuple[nn.Module, Place]]:
    """Yields each module that a group offloads, whole or by single tensors, with its place."""
    groups = _groups_in(model)
    # A group lists whole modules, and single parameters and buffers of others.
    for group in groups:
        for whole_module in group.module_group.modules:
            for module in whole_module.modules():
                yield module, _GroupPlace(module, group)
    yield from _places_of_single_tensors(model, groups)


def unset_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the full name and the real values of each parameter that is offloaded to disk.

    The model's own Parameter holds uninitialized memory, so the values are read from the file.
    """
    places = dict(places_in(model))
    if not places:
        return
    for path, module in model.named_modules(remove_duplicate=False):
        if module in places and places[module].is_on_disk:
            for full_name, _ in module.named_parameters(path, recurse=False):
                _, _, own_name = full_name.rpartition(".")
                yield full_name, places[module].read(own_name)
