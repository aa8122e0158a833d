"""Small models, and each way to offload one."""

import accelerate
import torch
from families import TOKENS, mixture
from networks import flux, llama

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
