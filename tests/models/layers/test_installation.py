"""A model changes whole or not at all, in memory or offloaded, and one weight at a time."""

import copy
import signal
import weakref
from collections import Counter
from unittest import mock

import accelerate
import diffusers
import pytest
import safetensors.torch
import torch
from converted_models import (
    X,
    as_int8,
    in_static_int8,
)
from files import contents
from helpers import python_with_peak, sqnr
from networks import Function, flux, mlp
from offloaded_models import CPU, OFFLOADS, offloaded_names
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models, training
from dtype_bridge.models.layers import installation
from dtype_bridge.models.model_source import ModelSource
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.sources import Conversion


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "converts_first"),
    [*[(kind, False) for kind in OFFLOADS], ("blocks and buffers", True), ("groups on disk", True)],
)
def test_an_offloaded_model_does_what_one_in_memory_does(kind, converts_first, tmp_path):
    make, offload = OFFLOADS[kind]
    model, inputs = make()
    twin = copy.deepcopy(model)
    if converts_first and kind not in ("device_map", "tied head on disk"):
        models.convert(model, "int8_row"), models.convert(twin, "int8_row")
    model = offload(model, tmp_path)
    model(*inputs)  # A call replaces accelerate's tensors, which unties them.
    offloaded = offloaded_names(model)
    # diffusers' tensors from disk are unaligned, which moves the last bit of a sum. A quantized
    # input could then get another code.
    activations = None if make is flux else "mxfp8"
    steps = [
        lambda model: models.convert(model, "nvfp4", activations=activations),
        lambda model: models.convert(model, "bf16"),
        lambda model: models.convert(model, "fp8_row", embeddings=True),
        models.restore,
    ]
    for index, step in enumerate(steps):
        assert sqnr(step(twin)(*inputs)[0], step(model)(*inputs)[0]) > 110
        assert offloaded_names(model) == offloaded
        for name, each in ("ours", model), ("twin", twin):
            checkpoints.save(each, tmp_path / f"{name}{index}")
        ours, expected = [contents(tmp_path / f"{name}{index}") for name in ("ours", "twin")]
        shards = [name for name in expected if name.endswith(".safetensors")]
        assert shards and all(ours[name] == expected[name] for name in shards)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("cpu", "a weight"),
        ("device_map", "a full disk"),
        ("leaves on disk", "a full disk"),
        ("groups on disk", "a weight"),
    ],
)
def test_a_conversion_that_fails_leaves_the_model_and_its_files_as_they_were(
    kind, cause, tmp_path, monkeypatch
):
    make, offload = OFFLOADS[kind]
    model, inputs = make()
    [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-3].weight[0, 0] = 1e6
    model = offload(model, tmp_path)
    expected, files, saves = model(*inputs)[0], sorted(tmp_path.rglob("*")), []
    save_file = safetensors.torch.save_file

    def fill_the_disk(*arguments):
        saves.append(save_file(*arguments))
        if len(saves) == 3:
            raise OSError("No space left on device")

    if cause == "a full disk" and kind != "cpu":
        monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(
        (db.ArgumentError, OSError),
        match="No space" if cause == "a full disk" and kind != "cpu" else "span",
    ):
        models.convert(model, "fp16")
    assert "Converted" not in repr(model) and sorted(tmp_path.rglob("*")) == files
    assert torch.equal(model(*inputs)[0], expected)


@pytest.mark.slow
def test_each_step_holds_about_one_layer_of_a_model_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(128 * 1024))  # Or glibc keeps what is freed.
    printed = python_with_peak(f"""
        import accelerate, torch
        from dtype_bridge import checkpoints, models

        def steps(layers, folder):
            model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(layers)])
            accelerate.disk_offload(model, folder + "/offload", torch.device("cpu"))
            x = torch.randn(2, 1024, requires_grad=True)
            return [
                peak_bytes_of(lambda: models.convert(model, "int8_row")),
                peak_bytes_of(lambda: model(x).sum().backward()),
                peak_bytes_of(lambda: checkpoints.save(model, folder + "/out")),
                peak_bytes_of(lambda: models.restore(model)),
            ]

        steps(2, "{tmp_path}/first")
        print(*steps(64, "{tmp_path}/second"))
    """)
    layer_bytes = 4 << 20  # The codes of all 64 layers take as much as 16 of these.
    assert all(int(peak) < 4 * layer_bytes for peak in printed.split()), printed


@pytest.mark.parametrize(("target", "value"), [("fp8", float("nan")), ("fp16", 1e6)])
def test_a_failed_conversion_changes_nothing(target, value):
    model = mlp()
    model[3].weight.data[1, 1] = value
    before = copy.deepcopy(model)
    with pytest.raises(db.DTypeBridgeError, match="3: Its weights span"):
        models.convert(model, target)
    assert repr(model) == repr(before)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_weights_are_freed_one_by_one_and_ctrl_c_waits_for_the_end(monkeypatch, interruptible):
    model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(3)])
    old, alive, install = [weakref.ref(m.weight) for m in model], [], installation._apply

    def spy(*arguments):
        alive.append(sum(ref() is not None for ref in old))
        signal.raise_signal(signal.SIGINT)
        install(*arguments)

    monkeypatch.setattr(installation, "_apply", spy)
    with pytest.raises(KeyboardInterrupt):
        models.convert(model, "fp8")
    assert alive == [3, 2, 1]
    assert repr(model).count("scheme=fp8") == 3


def install(model, scheme=None, **changes):
    """Installs a plan, and returns how often each weight was asked for."""
    survey = Survey(model)
    plan = models.plan(model, scheme) if scheme else models.Plan(layers={})
    weight_of = mock.Mock(wraps=Conversion(ModelSource(survey), plan.layers).for_layer)
    defaults = {"restored": (), "new_values": {}, "cache_scales": {}}
    installation.install(survey, plan, plan.layers, weight_of, **defaults | changes)
    return list(Counter(call.args for call in weight_of.call_args_list).values())


def five_equal_layers(device="cpu"):
    return nn.Sequential(*[nn.Linear(64, 64, bias=False, device=device) for _ in range(5)])


@pytest.mark.parametrize(
    ("scheme", "device", "expected"),
    [
        ("bf16", "cpu", [1, 1, 2, 2, 2]),
        ("int8_row", "cpu", [1, 1, 1, 2, 2]),
        ("int8", "cpu", [1, 1, 1, 2, 2]),
        ("bf16", "meta", [1] * 5),
    ],
)
def test_results_are_kept_while_they_fit_in_the_bytes_of_the_largest_weight(
    scheme, device, expected
):
    assert install(five_equal_layers(device), scheme) == expected


def test_an_offloaded_layers_result_is_kept_only_if_it_is_on_disk(tmp_path):
    assert install(accelerate.cpu_offload(five_equal_layers(), CPU), "bf16") == [1, 1, 2, 2, 2]
    on_disk = accelerate.disk_offload(five_equal_layers(), tmp_path, CPU)
    expected = on_disk(X)
    assert install(on_disk, "bf16") == [1] * 5
    assert all(p.is_meta for p in on_disk.parameters()) and 35 < sqnr(expected, on_disk(X)) < 70


def test_a_failure_removes_the_files_that_were_written_for_earlier_layers(tmp_path):
    model = five_equal_layers()
    model[3].weight.data[0, 0] = torch.inf
    accelerate.disk_offload(model, tmp_path, CPU)
    files = set(tmp_path.iterdir())
    with pytest.raises(db.ArgumentError, match="3: Its weights span"):
        install(model, "int8_row")
    assert set(tmp_path.iterdir()) == files and "Converted" not in repr(model)


def test_progress_has_two_steps_for_each_module_that_changes():
    model = five_equal_layers().append(nn.LayerNorm(64)).append(nn.ReLU())
    with mock.patch.object(installation, "progress") as progress:
        install(
            model, "int8", restored=list(model), new_values={model[5]: {"bias": torch.ones(64)}}
        )
    progress.assert_called_once_with("Converting", 12)
    assert progress.return_value.__enter__.return_value.call_count == 12
    assert model[5].bias.all() and type(model[5]) is nn.LayerNorm


def test_only_the_modules_that_are_named_are_restored_and_none_is_made_for_inference():
    model = five_equal_layers()
    with torch.inference_mode():
        install(model, "int8")
        install(model, restored=[model[1]])
    assert [type(layer) is nn.Linear for layer in model] == [False, True, False, False, False]
    assert not any(p.is_inference() for p in model.parameters())


def test_a_module_under_fsdp_is_refused_only_if_it_would_change():
    model = five_equal_layers().append(nn.LayerNorm(64))
    model[5]._is_fsdp_managed_module = True
    install(model, "int8")
    model[3]._is_fsdp_managed_module = True
    with pytest.raises(db.ArgumentError, match="3 is sharded by FSDP"):
        install(model, "fp8")


def test_a_caches_scales_are_replaced_and_restored_with_their_hook():
    model = nn.Sequential(nn.Identity())
    for scale in 2.0, 3.0:
        install(model, cache_scales={"0": {"k_scale": torch.tensor([scale])}})
    assert model[0].stored_kv_cache.k_scale == 3 and len(model[0]._forward_pre_hooks) == 1
    install(model, restored=[model[0]])
    assert not model.state_dict() and not model[0]._forward_pre_hooks


def test_a_layer_comes_off_its_training_recipe():
    model = training.convert(five_equal_layers(), "mxfp8")
    install(model)
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize(
    ("is_offloaded", "has_bias"), [(False, False), (False, True), (True, True)]
)
def test_a_trial_layer_is_a_converted_copy(is_offloaded, has_bias):
    layer = nn.Linear(64, 5, has_bias)
    expected = functional.linear(X, as_int8(layer.weight, 1), layer.bias)
    if is_offloaded:
        accelerate.cpu_offload(layer, CPU)
    survey, layers = Survey(layer), models.plan(layer, "int8_row").layers
    trial = installation.trial_layer(
        survey, layers, Conversion(ModelSource(survey), layers).for_layer
    )
    assert_close(trial(X), expected)
    assert not trial(X).requires_grad and type(layer) is nn.Linear and layer.weight.requires_grad


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_group_of_diffusers_is_told_when_all_its_layers_are_staged(on_disk, tmp_path):
    model = five_equal_layers().requires_grad_(False)
    expected = models.convert(copy.deepcopy(model), "int8_row")(X)
    folder = str(tmp_path) if on_disk else None
    diffusers.hooks.apply_group_offloading(
        model, CPU, offload_type="leaf_level", offload_to_disk_path=folder
    )
    install(model, "int8_row")
    assert_close(model(X), expected)


def test_a_plans_operators_are_set_up_and_a_later_plan_takes_them_down():
    model = in_static_int8(Function(lambda self, x: x + x))
    assert_close(model(X), 2 * as_int8(X))
    install(model)
    assert torch.equal(model(X), 2 * X)
