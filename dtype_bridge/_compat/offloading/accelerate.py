"""The tensors that accelerate offloads, as `device_map` has it do.

An offloaded module holds meta tensors, its placeholders. A hook loads their values for each call
from its weights map, which has them in memory or on disk. A place reads and replaces one module's
offloaded tensors: `stage` prepares the new ones, and `commit` puts them in the map.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat.offloading.places import NewTensors, Place, SpillFiles, StagedOffload
from dtype_bridge._compat.torch import buffers_of, own_tensors, parameters_of
from dtype_bridge._compat.transformers import block_class_names
from dtype_bridge.dtypes.libraries import require

_STRATEGIES = "auto", "balanced", "balanced_low_0", "sequential"


def _hooks_of(module: nn.Module) -> list[Any]:
    """Returns accelerate's hooks on a module, with each sequence of hooks taken apart."""

    def flattened(hook: Any) -> Iterator[Any]:
        for part in getattr(hook, "hooks", ()):
            yield from flattened(part)
        yield hook

    return list(flattened(vars(module)["_hf_hook"])) if "_hf_hook" in vars(module) else []


class _AcceleratePlace:
    """accelerate leaves meta tensors in the module, and its hook has a map of their values."""

    def __init__(self, module: nn.Module, hook: Any, path: str) -> None:
        self._module = module
        self._hook = hook
        self._path = path  # From the hook's module to this one: empty, or ending in a dot.

    @property
    def store(self) -> Any:
        """The offloaded values by key, such as "layers.0.fc.weight". Hooks may share one store.

        The hook's `weights_map` is either the store, or a view of it that adds a prefix to keys.
        """
        return getattr(self._hook.weights_map, "dataset", self._hook.weights_map)

    @property
    def offloads_buffers(self) -> bool:
        return self._hook.offload_buffers

    def key(self, name: str) -> str:
        """Returns the key in `store` of one of the module's own tensors."""
        return getattr(self._hook.weights_map, "prefix", "") + self._path + name

    def _in_memory(self, name: str) -> Tensor | None:
        """Returns a tensor's offloaded values, or None unless the store has them in memory."""
        # The store is a plain dict, or a loader whose `state_dict` has what is in memory.
        in_memory = getattr(self.store, "state_dict", self.store)
        return in_memory.get(self.key(name))

    @property
    def is_on_disk(self) -> bool:
        index = getattr(self.store, "index", {})  # It lists what is on disk. A plain dict has none.
        return any(self.key(name) in index for name in own_tensors(self._module))

    @property
    def device(self) -> torch.device:
        return torch.device(self._hook.execution_device)

    def memory_key(self, name: str) -> object:
        """Returns the address, shape and strides of the offloaded values, which tied tensors share.

        Returns None for a tensor that is empty or is not offloaded to memory.
        """
        values = self._in_memory(name)
        if values is None or not values.numel():
            return None
        return values.data_ptr(), values.shape, values.stride()

    def read(self, name: str) -> Tensor:
        """Returns a tensor's values, from the store if the module has only a placeholder."""
        tensor = own_tensors(self._module)[name]
        return self.store[self.key(name)].to(tensor.dtype) if tensor.is_meta else tensor

    def stage(self, new: NewTensors, files: SpillFiles) -> StagedOffload:
        """Returns meta tensors for the module, and their values on the CPU or in a new file.

        Buffers that the hook does not offload keep their values, on the device that computes. If
        the module is on disk, all its offloaded tensors go into one file, and each name maps to
        that file's path.
        """
        placeholders = {}
        offloaded: dict[str, Any] = {}
        for name, tensor in new.values.items():
            if self.offloads_buffers or name not in new.buffers:
                placeholders[name] = tensor.to("meta")
                offloaded[name] = tensor.cpu()
            else:
                placeholders[name] = tensor.to(self.device)  # This buffer is not offloaded.
        if self.is_on_disk:
            by_key = {self.key(name): tensor for name, tensor in offloaded.items()}
            file = files.write(self.store.save_folder, by_key)
            offloaded = dict.fromkeys(offloaded, file)
        return StagedOffload(new._replace(values=placeholders), offloaded)

    def finish_staging(self, files: SpillFiles) -> None:
        """Does nothing, as `stage` has already written the module's own file."""

    def commit(self, staged: StagedOffload) -> None:
        """Replaces the module's old tensors by the staged ones in the hook's map.

        A staged tensor goes into the map's memory, and a staged file into its index of the disk.
        The hook's record of each tensor's original device is updated to match.
        """
        loader = self.store  # Its `state_dict` has what is in memory, its `index` what is on disk.
        # The hook puts the tensors back on these devices when it is removed.
        original_devices = self._hook.original_devices
        # The new tensors take the device of the first one that is listed under this module.
        module_device = next(
            (original_devices[key] for key in original_devices if key.startswith(self._path)), None
        )
        for name in staged.placeholders.outdated:  # The old tensors that go, or get new values.
            loader.state_dict.pop(self.key(name), None)
            loader.index.pop(self.key(name), None)
            original_devices.pop(self._path + name, None)
        for name, values in staged.offloaded.items():
            original_devices[self._path + name] = module_device or torch.device("cpu")
            if isinstance(values, Path):
                entry = {"safetensors_file": str(values), "weight_name": self.key(name)}
                loader.index[self.key(name)] = entry
            else:
                loader.state_dict[self.key(name)] = values

    def add_new_buffers(self) -> None:
        """Puts in the store's memory each of the module's offloaded buffers that it lacks."""
        store = self.store
        for name, buffer in buffers_of(self._module).items():
            if buffer is None or not self.offloads_buffers:
                continue
            key = self.key(name)
            is_in_memory = key in store.state_dict
            is_on_disk = key in store.index
            if not is_in_memory and not is_on_disk:
                store.state_dict[key] = buffer

    def offloaded_by_key(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the `values` of the module's meta placeholders, by their keys in `store`."""
        held = own_tensors(self._module)
        return {self.key(name): values[name] for name in values if held[name].is_meta}

    def add_on_disk(self, by_key: dict[str, Tensor], files: SpillFiles) -> None:
        """Writes tensors to a new file, and lists them in the store's index of the disk."""
        file = files.write(self.store.save_folder, by_key)
        for key in by_key:
            self.store.index[key] = {"safetensors_file": str(file), "weight_name": key}


def _places_of_hook(owner: nn.Module, hook: Any) -> Iterator[tuple[nn.Module, Place]]:
    """Yields each module that an offloading hook on `owner` covers, with its place."""
    if not hook.place_submodules:
        yield owner, _AcceleratePlace(owner, hook, path="")
        return
    for name, module in owner.named_modules():
        yield module, _AcceleratePlace(module, hook, path=f"{name}." if name else "")


def places_in(model: nn.Module) -> Iterator[tuple[nn.Module, Place]]:
    """Yields each module whose tensors one of accelerate's hooks offloads, with its place."""
    for owner in model.modules():
        for hook in _hooks_of(owner):
            if getattr(hook, "offload", False):
                yield from _places_of_hook(owner, hook)


def _copy_of_store(store: Any) -> Any:
    """Returns a shallow copy of a store of offloaded values, as an OffloadedWeightsLoader.

    The result always has a `state_dict` for what is in memory and an `index` for what is on disk,
    even if `store` is a plain dict.
    """
    from accelerate.utils import OffloadedWeightsLoader

    if isinstance(store, OffloadedWeightsLoader):
        loader = copy.copy(store)
    else:
        loader = OffloadedWeightsLoader(store)
    loader.state_dict = dict(loader.state_dict)
    loader.index = dict(loader.index)
    return loader


def _copy_maps(model: nn.Module) -> None:
    """Gives each offloading hook a shallow copy of its weights map, which we may then change.

    The original may be a state dict that the user passed in. Hooks that shared a map share its
    copy. This also clears each hook's cache of tied parameters.
    """
    hooks = [hook for module in model.modules() for hook in _hooks_of(module)]
    copy_by_store_id = {}
    original_stores = []  # They are held so that their ids stay their own.
    for hook in hooks:
        # That cache is keyed by data pointer, and a new tensor may reuse a freed one's address.
        if hasattr(hook, "tied_params_map"):
            hook.tied_params_map = None
            hook.tied_params_names = set()
        if not getattr(hook, "offload", False):
            continue
        from accelerate.utils import PrefixedDataset

        # A map is either the store of values, or a view of one that adds a prefix to its keys.
        store = getattr(hook.weights_map, "dataset", hook.weights_map)
        prefix = getattr(hook.weights_map, "prefix", "")
        if id(store) not in copy_by_store_id:
            copy_by_store_id[id(store)] = _copy_of_store(store)
            original_stores.append(store)
        hook.weights_map = PrefixedDataset(copy_by_store_id[id(store)], prefix)


def _complete_maps(model: nn.Module) -> None:
    """Brings the hooks' weights maps up to date once the modules have changed.

    A hook that offloads buffers looks each one up in its map, so new buffers are added there. Each
    map's list of keys, `all_keys`, is then rebuilt.
    """
    store_by_id = {}  # Several hooks may share one.
    for _, place in places_in(model):
        assert isinstance(place, _AcceleratePlace)
        place.add_new_buffers()
        store_by_id[id(place.store)] = place.store
    for store in store_by_id.values():
        store.all_keys = list(store.state_dict | store.index)


@contextlib.contextmanager
def committing(model: nn.Module) -> Iterator[None]:
    """A context within which the model's offloaded tensors may be replaced.

    On entry the hooks get copies of their weights maps, and on exit those are brought up to date.
    """
    _copy_maps(model)
    yield
    _complete_maps(model)


def tie_placeholders(model: nn.Module, places: Mapping[nn.Module, Place]) -> None:
    """Makes tied parameters one object again.

    After each call, accelerate gives each module its own meta Parameter, which hides the ties.
    """
    _tie_by_memory(places)
    if places:
        _tie_by_listed_names(model, places)


def _tie_by_memory(places: Mapping[nn.Module, Place]) -> None:
    """Ties the meta parameters whose offloaded values are the same tensor in memory."""
    first_by_memory_key: dict[object, nn.Parameter | None] = {}
    for module, place in places.items():
        for name, parameter in parameters_of(module).items():
            is_placeholder = parameter is not None and parameter.is_meta
            if is_placeholder and isinstance(place, _AcceleratePlace) and place.memory_key(name):
                first = first_by_memory_key.setdefault(place.memory_key(name), parameter)
                parameters_of(module)[name] = first


def _tie_by_listed_names(model: nn.Module, places: Mapping[nn.Module, Place]) -> None:
    """Ties the parameters that transformers lists as tied, the only sign of a tie on disk.

    The user may have untied a pair since, so its values have to be equal too.
    """
    for owner in model.modules():
        # Each item is a pair of tied names, of which either may be the placeholder.
        for tied_pair in vars(owner).get("all_tied_weights_keys", {}).items():
            for name, other_name in itertools.permutations(tied_pair):
                _tie_if_equal(owner, name, other_name, places)


def _holder_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Returns the module that holds the tensor of this dotted name, and its attribute there."""
    module_name, _, attribute = name.rpartition(".")
    return model.get_submodule(module_name), attribute


def _tie_if_equal(
    model: nn.Module, name: str, other_name: str, places: Mapping[nn.Module, Place]
) -> None:
    """Replaces the placeholder `name` by the parameter `other_name`, if their values are equal.

    Both names are dotted paths in `model`. `places` has the offloaded modules, and reads their
    values. Nothing changes unless `name` is an offloaded meta parameter.
    """
    try:
        placeholder = model.get_parameter(name)
        other = model.get_parameter(other_name)
    except AttributeError:  # It is quantized, or an adapter has moved it.
        return
    module, attribute = _holder_of(model, name)
    is_offloaded = placeholder.is_meta and module in places
    is_tied_already = placeholder is other
    if is_tied_already or not is_offloaded:
        return

    other_module, other_attribute = _holder_of(model, other_name)
    other_values = places[other_module].read(other_attribute) if other_module in places else other
    if torch.equal(places[module].read(attribute).cpu(), other_values.cpu()):
        parameters_of(module)[attribute] = other


def _modules_on_disk(model: nn.Module) -> set[nn.Module]:
    """Returns the modules that the model's device map puts on disk, with all below them."""
    on_disk: set[nn.Module] = set()
    for name, device in vars(model).get("hf_device_map", {}).items():
        if device == "disk":
            on_disk.update(model.get_submodule(name).modules())
    return on_disk


def hand_to_hooks(model: nn.Module, values: Mapping[nn.Module, Mapping[str, Tensor]]) -> None:
    """Adds tensors to the hooks' weights maps, in memory or on disk as the device map says.

    `values` has, by module and name, tensors that were left out of the state dict while accelerate
    dispatched the model, so that the maps lack them. Those that are not offloaded are skipped.
    """
    on_disk = _modules_on_disk(model)
    files = SpillFiles()
    # Within this, the hooks have copies of their maps, which we may change.
    with committing(model):
        for module, place in places_in(model):
            assert isinstance(place, _AcceleratePlace)
            offloaded = place.offloaded_by_key(values.get(module, {}))
            if module not in on_disk:
                place.store.state_dict.update(offloaded)
            elif offloaded:
                place.add_on_disk(offloaded, files)


def dispatch(model: Any, device_map: Any, max_memory: Any, offload_folder: Any) -> None:
    """Places a loaded model as `from_pretrained(device_map=...)` of its library would.

    `device_map` is one device, a mapping from modules' names to devices, or a strategy such as
    "auto". For a strategy, accelerate works out the mapping within `max_memory`, the bytes allowed
    on each device. What is mapped to "disk" goes into `offload_folder`.
    """
    is_one_device = not isinstance(device_map, Mapping) and device_map not in _STRATEGIES
    if is_one_device:
        model.to(device_map)
        return
    accelerate = require("accelerate", None)  # Imports it. None: pip has it under the same name.
    if isinstance(device_map, str):
        # A repeated block, such as a decoder layer, stays whole on one device.
        no_split_option = {"no_split_module_classes": sorted(block_class_names(model))}
        if device_map != "sequential":
            spares_first_gpu = device_map == "balanced_low_0"
            max_memory = accelerate.utils.get_balanced_memory(
                model, max_memory, low_zero=spares_first_gpu, **no_split_option
            )
        device_map = accelerate.infer_auto_device_map(model, max_memory, **no_split_option)
    # The arguments of a forward that the hooks must not move between devices, such as the cache.
    skip_keys = getattr(model, "_skip_keys_device_placement", None)
    accelerate.dispatch_model(model, device_map, offload_dir=offload_folder, skip_keys=skip_keys)
