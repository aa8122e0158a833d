"""The tensors that diffusers offloads in groups are read and replaced."""

import copy

import pytest
import safetensors.torch
import torch
from converted_models import X
from diffusers.hooks import apply_group_offloading
from networks import Function, flux
from offloaded_models import CPU, OFFLOADS
from torch import nn
from torch.testing import assert_close

from dtype_bridge import models
from dtype_bridge._compat.offloading import diffusers as compat


@torch.no_grad()
@pytest.mark.parametrize("kind", ["leaves on disk", "groups on disk"])
def test_a_state_dict_has_no_uninitialised_memory(kind, tmp_path):
    model = models.convert(flux()[0], "int8_row")
    expected = copy.deepcopy(model.state_dict())
    assert_close(OFFLOADS[kind][1](model, tmp_path).state_dict(), expected, rtol=0, atol=0)


class Scaling(Function):
    pass


def grouped_model():
    models.register_layer(Scaling, "kernel")
    blocks = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model = Scaling(
        lambda self, x: self.head(self.blocks(x @ self.kernel.T)) * self.gain + self.shift,
        kernel=torch.randn(8, 64),
        gain=torch.rand(3),
        blocks=blocks,
        head=nn.Linear(8, 3),
    )
    model.register_buffer("shift", torch.rand(3))
    return model


def ids(tensors):
    return sorted(map(id, tensors))


@torch.no_grad()
@pytest.mark.parametrize("where", ["memory", "copies", "disk"])
@pytest.mark.parametrize("offload_type", ["block_level", "leaf_level"])
def test_a_group_loads_the_new_tensors_and_forgets_the_old(offload_type, where, tmp_path):
    model = grouped_model()
    twin, folder = copy.deepcopy(model), str(tmp_path) if where == "disk" else None
    apply_group_offloading(
        model,
        CPU,
        offload_type=offload_type,
        num_blocks_per_group=3,
        low_cpu_mem_usage=where == "copies",
        offload_to_disk_path=folder,
    )
    files_before = len([*tmp_path.rglob("*.safetensors")])
    for step in lambda each: models.convert(each, "int8"), models.restore:
        assert_close(step(model)(X), step(twin)(X))
        places = dict(compat.places_in(model))
        for name, module in model.named_modules():
            for key, expected in twin.get_submodule(name).named_parameters(recurse=False):
                assert torch.equal(places[module].read(key), expected)
        assert (places[model].device, places[model].is_on_disk) == (CPU, where == "disk")
        groups = {place._group.module_group for place in places.values()}
        own = places[model]._group.module_group
        assert (
            set(ids(model.parameters(False)))
            <= set(ids(own.parameters))
            <= set(ids(model.parameters()))
        )
        assert set(ids(model.buffers(False))) <= set(ids(own.buffers))
        if where != "memory":  # There diffusers moves whole modules, which replaces their buffers.
            assert set(ids(own.buffers)) <= set(ids(model.buffers()))
        everything = ids([*model.parameters(), *model.buffers()])
        copies = ids(tensor for group in groups for tensor in group.cpu_param_dict)
        assert copies == (everything if where == "copies" else [])
        if where == "disk":
            assert (
                ids(tensor for group in groups for tensor in group.key_to_tensor.values())
                == everything
            )
            assert ids(tensor for group in groups for tensor in group.cpu_buffer_dict) == ids(
                model.buffers()
            )
            assert all(
                safetensors.torch.load_file(group.safetensors_file_path).keys()
                == group.key_to_tensor.keys()
                for group in groups
            )
    assert len([*tmp_path.rglob("*.safetensors")]) <= 3 * files_before


@pytest.mark.parametrize("on_disk", [False, True])
def test_only_parameters_on_disk_are_unset_and_under_each_of_their_names(on_disk, tmp_path):
    model = nn.Sequential(nn.Linear(3, 3, bias=False))
    expected = model[0].weight.clone()
    assert not [*compat.unset_tensors(model)]
    apply_group_offloading(
        model,
        CPU,
        offload_type="leaf_level",
        offload_to_disk_path=str(tmp_path) if on_disk else None,
    )
    unset = dict(compat.unset_tensors(nn.Sequential(model, model, nn.Linear(3, 3))))
    assert_close(unset, dict.fromkeys(["0.0.weight", "1.0.weight"] if on_disk else [], expected))
