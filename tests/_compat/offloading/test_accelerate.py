import accelerate
import torch
from families import TOKENS
from networks import llama
from offloaded_models import CPU, OFFLOADS, offloaded_names

from dtype_bridge import checkpoints, models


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
