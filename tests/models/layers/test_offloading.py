"""Converting, running, training, restoring and saving a model whose weights are offloaded."""

import copy

import accelerate
import peft
import pytest
import safetensors.torch
import torch
from families import TOKENS, mixture
from files import contents
from helpers import python_with_peak, sqnr
from networks import flux, llama
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models, training

CPU = torch.device("cpu")


def by_device_map(model, folder, on_disk=("model.layers.1",)):
    names = "model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"
    places = {name: "disk" if name in on_disk else "cpu" for name in (*names, "model.rotary_emb")}
    model.save_pretrained(folder / "source")
    return type(model).from_pretrained(
        folder / "source", device_map=places, offload_folder=folder / "offload"
    )


def by_groups(model, folder=None, **options):
    model.enable_group_offload(
        CPU, offload_to_disk_path=folder and str(folder / "offload"), **options
    )
    return model


def language_model():
    return llama(), [TOKENS]


def experts():
    return mixture("GptOss"), [TOKENS]


# A model with its inputs, and what offloads it into a folder.
OFFLOADS = {
    "device_map": (language_model, by_device_map),
    "tied head on disk": (
        language_model,
        lambda m, f: by_device_map(m, f, ["lm_head", "model.embed_tokens"]),
    ),
    "cpu": (language_model, lambda model, folder: accelerate.cpu_offload(model, CPU)),
    "disk": (
        experts,
        lambda model, folder: accelerate.disk_offload(model, folder / "offload", CPU),
    ),
    "blocks and buffers": (
        language_model,
        lambda model, folder: accelerate.disk_offload(
            model, folder / "offload", CPU, True, ["LlamaDecoderLayer"]
        ),
    ),
    "leaves": (flux, lambda model, folder: by_groups(model, offload_type="leaf_level")),
    "groups": (
        flux,
        lambda model, folder: by_groups(model, num_blocks_per_group=1, low_cpu_mem_usage=True),
    ),
    "leaves on disk": (
        flux,
        lambda model, folder: by_groups(model, folder, offload_type="leaf_level"),
    ),
    "groups on disk": (
        flux,
        lambda model, folder: by_groups(model, folder, num_blocks_per_group=1),
    ),
}


def offloaded_names(model):
    return {
        name
        for name, module in model.named_modules()
        for p in module.parameters(False)
        if p.is_meta
    }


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


@torch.no_grad()
@pytest.mark.parametrize("kind", ["leaves on disk", "groups on disk"])
def test_a_state_dict_has_no_uninitialised_memory(kind, tmp_path):
    model = models.convert(flux()[0], "int8_row")
    expected = copy.deepcopy(model.state_dict())
    assert_close(OFFLOADS[kind][1](model, tmp_path).state_dict(), expected, rtol=0, atol=0)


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


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_lora_trains_and_the_backward_pass_reads_the_codes_again(
    checkpointing, tmp_path, monkeypatch
):
    twin, results, reads = llama(), [], []
    model = by_device_map(copy.deepcopy(twin), tmp_path, ["model.layers.0", "model.layers.1"])
    loader = accelerate.utils.OffloadedWeightsLoader
    monkeypatch.setattr(
        loader,
        "__getitem__",
        lambda self, key, read=loader.__getitem__: reads.append(key) or read(self, key),
    )
    for each in twin, model:
        models.convert(each, "nvfp4", activations="nvfp4").train()
        if checkpointing:
            each.gradient_checkpointing_enable()
        embedding = each.model.embed_tokens.weight
        loss = each(TOKENS, labels=TOKENS).loss
        reads.clear()
        results.append(torch.autograd.grad(loss, embedding))
    assert_close(*results, rtol=0, atol=0)
    assert sum("_data_" in key for key in reads) == 14

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    adapted(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad.any() for name, p in adapted.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("kind", ["device_map", "cpu", "leaves on disk"])
def test_an_offloaded_model_goes_on_a_recipe_and_comes_off_it(kind, tmp_path):
    make, offload = OFFLOADS[kind]
    model, inputs = make()
    twin = copy.deepcopy(model)
    model = offload(model, tmp_path)
    for recipe in training.Recipe(None, "nvfp4", None), "mxfp8":
        outputs = [training.convert(each, recipe)(*inputs)[0] for each in (model, twin)]
        assert sqnr(*outputs) > (40 if make is flux and recipe == "mxfp8" else 110)
    assert sqnr(outputs[0], training.restore(model)(*inputs)[0]) < 60
    assert sqnr(training.restore(twin)(*inputs)[0], model(*inputs)[0]) > 110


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


@pytest.mark.parametrize("kind", ["cpu", "disk", "leaves on disk"])
def test_an_offloaded_layers_weight_is_read_from_where_it_is(kind, tmp_path):
    make, offload = OFFLOADS[kind]
    model = models.convert(make()[0], "nvfp4")
    layer = next(layer for layer in model.modules() if "ConvertedLinear" in type(layer).__name__)
    expected = layer.weight.clone()
    offload(model, tmp_path)
    assert torch.equal(layer.weight, expected)
    assert torch.equal(models.quantized_weight(layer).dequantize(), expected)
    with pytest.raises(db.ArgumentError, match="copy"):
        models.quantized_weight(layer).copy_(expected)
