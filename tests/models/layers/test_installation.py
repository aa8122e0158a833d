import copy
import signal
import weakref

import pytest
import safetensors.torch
import torch
from files import contents
from helpers import python_with_peak, sqnr
from networks import flux, mlp
from offloaded_models import (
    OFFLOADS,
    offloaded_names,
)
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.models.layers import installation


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("kind", OFFLOADS)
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


@torch.no_grad()
@pytest.mark.parametrize("kind", ["device_map", "cpu", "leaves on disk", "groups on disk"])
@pytest.mark.parametrize("cause", ["a weight", "a full disk"])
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
