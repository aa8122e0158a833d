"""The tensors that accelerate offloads are read, replaced and tied again."""

import copy
from unittest import mock

import accelerate
import pytest
import torch
from converted_models import X, tied_pair
from families import TOKENS
from networks import llama
from offloaded_models import CPU, OFFLOADS, offloaded_names
from torch import nn
from torch.testing import assert_close

from dtype_bridge import checkpoints, models
from dtype_bridge._compat.offloading import accelerate as compat


@torch.no_grad()
def test_the_users_own_state_dict_and_offload_folder_are_left_alone(tmp_path):
    model, on_disk = llama(), llama()
    state = model.state_dict()
    accelerate.cpu_offload(model, CPU, state_dict=state)
    accelerate.disk_offload(on_disk, tmp_path, CPU)
    keys, files = list(state), {file: file.read_bytes() for file in tmp_path.iterdir()}
    expected = models.convert(model, "nvfp4")(TOKENS).logits
    models.convert(on_disk, "nvfp4")
    assert list(state) == keys and all(file.read_bytes() == old for file, old in files.items())
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert not offloaded_names(model) and torch.equal(model(TOKENS).logits, expected)


@pytest.mark.slow
@torch.no_grad()
def test_a_checkpoint_loads_into_an_offloaded_model(tmp_path):
    source = models.convert(llama(), "nvfp4", kv_cache="fp8", batches=[TOKENS])
    checkpoints.save(source, tmp_path / "out")
    for kind in "device_map", "blocks and buffers":
        model = OFFLOADS[kind][1](llama(), tmp_path / kind)
        offloaded = offloaded_names(model)
        assert torch.equal(
            checkpoints.load(model, tmp_path / "out")(TOKENS).logits, source(TOKENS).logits
        )
        assert offloaded_names(model) == offloaded


def small_model():
    return nn.Sequential(nn.Linear(64, 8), nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))).eval()


@torch.no_grad()
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("buffers", "whole"),
    [(False, None), (True, None), (False, ["Sequential"]), (True, ["Sequential"])],
)
def test_a_place_reads_a_modules_tensors_and_takes_its_new_ones(on_disk, buffers, whole, tmp_path):
    model = small_model()
    twin, options = (
        copy.deepcopy(model),
        {"offload_buffers": buffers, "preload_module_classes": whole},
    )
    if on_disk:
        accelerate.disk_offload(model, tmp_path, CPU, **options)
    else:
        accelerate.cpu_offload(model, CPU, **options)
    places = dict(compat.places_in(model))
    assert (places[model[0]].is_on_disk, places[model[0]].device) == (on_disk, CPU)
    assert torch.equal(places[model[1][0]].read("bias"), twin[1][0].bias)
    assert torch.equal(places[model[1][1]].read("running_var"), torch.ones(8))

    assert_close(models.convert(model, "int8")(X), models.convert(twin, "int8")(X))
    assert all(p.is_meta for p in model.parameters())
    assert model[0].stored_weight_scale_float32_per_tensor.is_meta == buffers
    place = dict(compat.places_in(model))[model[0]]
    assert place.is_on_disk == on_disk
    assert {key for key in place.store if key.startswith("0.")} == {
        f"0.{name}" for name, x in model[0].state_dict().items() if x.is_meta
    }
    if not on_disk:
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        assert_close(model.state_dict(), twin.state_dict())


def test_a_buffer_that_is_added_below_a_hook_for_whole_blocks_gets_into_its_map():
    model = accelerate.cpu_offload(small_model(), CPU, True, preload_module_classes=["Sequential"])
    with compat.committing(model):
        model[0].register_buffer("added", torch.tensor(7.0))
        model[0].register_buffer("absent", None)
    model(X)
    assert dict(compat.places_in(model))[model[0]].read("added") == 7


def test_tied_parameters_that_a_call_has_parted_become_one_again_and_no_others():
    model = tied_pair()
    model[0].bias, model[1].bias = map(nn.Parameter, torch.zeros(2, 32))
    for layer in model:
        layer.empty, layer.absent = nn.Parameter(torch.ones(0)), None
    accelerate.cpu_offload(model, CPU)(torch.ones(32))
    compat.tie_placeholders(model, dict(compat.places_in(model)))
    assert [a is b for a, b in zip(model[0].parameters(), model[1].parameters(), strict=True)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("are_equal", [False, True])
@pytest.mark.parametrize("devices", [("disk", "disk"), ("cpu", "disk"), ("disk", "cpu")])
def test_on_disk_a_listed_tie_holds_only_if_the_values_are_equal(devices, are_equal, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    if are_equal:
        model[1].load_state_dict(model[0].state_dict())
    model.all_tied_weights_keys = {"1.weight": "0.weight", "1.gone": "0.bias"}
    for index, device in enumerate(devices):
        if device == "disk":
            accelerate.disk_offload(model[index], tmp_path / str(index), CPU)
    compat.tie_placeholders(model, dict(compat.places_in(model)))
    assert (model[0].weight is model[1].weight) == are_equal and model[0].bias is not model[1].bias
    assert "cpu" not in devices or model[devices.index("cpu")].weight.is_cpu


@pytest.mark.parametrize("device", ["cpu", "disk"])
def test_hooks_are_handed_the_values_of_tensors_that_were_hidden_from_them(device, tmp_path):
    model = accelerate.disk_offload(small_model(), tmp_path, CPU)
    model.hf_device_map = {"0": "cpu", "1": device}
    layer = model[1][0]
    layer.hidden = nn.Parameter(torch.empty(2, device="meta"))
    layer.register_buffer("present", torch.ones(2))
    compat.hand_to_hooks(
        model, {layer: {"hidden": torch.tensor([3.0, 5]), "present": torch.zeros(2)}}
    )
    place = dict(compat.places_in(model))[layer]
    assert place.read("hidden").tolist() == [3, 5] and "1.0.present" not in list(place.store)
    assert ("1.0.hidden" in place.store.index) == (device == "disk")
    assert len([*tmp_path.rglob("*.safetensors")]) == (device == "disk")


@pytest.mark.parametrize(
    ("strategy", "spares_first"),
    [("auto", False), ("balanced", False), ("balanced_low_0", True), ("sequential", None)],
)
def test_a_strategy_is_balanced_unless_it_is_sequential_and_splits_no_block(strategy, spares_first):
    model, library = small_model(), mock.Mock()
    model._no_split_modules, model._skip_keys_device_placement = ["Block"], "cache"
    with mock.patch.object(compat, "require", return_value=library):
        compat.dispatch(model, strategy, "limits", "folder")
    balanced, unsplit = library.utils.get_balanced_memory, {"no_split_module_classes": ["Block"]}
    if spares_first is not None:
        balanced.assert_called_once_with(model, "limits", low_zero=spares_first, **unsplit)
    library.infer_auto_device_map.assert_called_once_with(
        model, "limits" if spares_first is None else balanced(), **unsplit
    )
    library.dispatch_model.assert_called_once_with(
        model, library.infer_auto_device_map(), offload_dir="folder", skip_keys="cache"
    )


@pytest.mark.parametrize(
    ("device_map", "expected"), [("meta", [True, True]), ({"0": "cpu", "1": "disk"}, [False, True])]
)
def test_a_device_or_a_map_is_followed_as_it_is(device_map, expected, tmp_path):
    model = small_model()
    compat.dispatch(model, device_map, None, tmp_path)
    assert [model[0].weight.is_meta, model[1][0].weight.is_meta] == expected
