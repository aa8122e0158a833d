"""No conversion loses a user's file, publishes one, or makes one more readable."""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import transformers as tf
from files import contents
from helpers import python
from networks import llama, mlp
from safetensors.torch import save_file

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError


@pytest.fixture(autouse=True)
def in_a_folder_with_a_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old_umask = os.umask(0o022)
    checkpoints.save(mlp(), "source")
    yield
    os.umask(old_umask)


def add(folder, *names, text="{}"):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def is_private(path):
    return not Path(path).stat().st_mode & 0o077


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("leads_on", [False, True])
def test_a_source_that_links_into_the_destination_is_refused(name, leads_on):
    add("source", "tokenizer.json")
    os.mkdir("out")
    os.rename(f"source/{name}", "blob" if leads_on else f"out/{name}")
    if leads_on:
        os.symlink("../blob", f"out/{name}")
    os.symlink(f"../out/{name}", f"source/{name}")
    before = contents(Path("source"))
    with pytest.raises(CheckpointError, match="links into it"):
        checkpoints.convert("source", "out", "fp8_row", overwrite=True)
    assert contents(Path("source")) == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_destination_that_links_to_the_source_is_replaced_and_not_written_through(link):
    add("source", "tokenizer.json")
    before = contents(Path("source"))
    os.mkdir("out")
    for name in before:
        link(Path("source", name).resolve(), f"out/{name}")
    checkpoints.convert("source", "out", "fp8_row", overwrite=True)
    assert contents(Path("source")) == before and checkpoints.open("out")._quantized


def test_only_the_models_files_are_copied_and_the_rest_are_named():
    own = "vocoder.ckpt", "speech_tokenizer.onnx", "merges.txt", "1_Pooling/config.json", "LICENSE"
    others = "hf_token.txt", "results.json", "train.py", "optimizer.pt", "onnx/model.onnx"
    own += "vocab-src.json", "language_model/attrs.json", "speech/config.json", "speech/model.pt"
    others += "aws_config.json", "secrets/config.json", "photos/me.jpg", "backup/model.safetensors"
    add("source", *own, *others, ".env")
    with pytest.warns(UserWarning, match="Left out") as caught:
        checkpoints.convert("source", "out", "fp8_row")
    assert all(Path("out", name).exists() for name in own)
    assert not any(Path("out", name).exists() for name in (*others, ".env"))
    assert all(name in str(caught[0].message) for name in others)


def test_a_models_own_code_is_copied():
    add("source", "parts/layers.py", "train.py")
    add("source", "modeling_toy.py", text="from .parts.layers import Layer")
    add("source", "config.json", text='{"auto_map": {"AutoModel": "modeling_toy.Toy"}}')
    checkpoints.convert("source", "out", "fp8_row")
    assert sorted(map(str, Path("out").rglob("*.py"))) == [
        "out/modeling_toy.py",
        "out/parts/layers.py",
    ]


@pytest.mark.parametrize("target", ["fp8_row", "bf16"])
def test_nothing_but_a_tokenizer_comes_with_a_lone_file(target):
    save_file(mlp().state_dict(), "net.safetensors")
    add(".", "hf_token.txt", "token.json", "db_config.json", "invoice_template.docx", "vocab.txt")
    add(".", "config.json", text='{"password": "secret"}')
    checkpoints.convert("net.safetensors", "out", target)
    written = contents(Path("out"))
    assert sorted(written) == ["config.json", "dtype_bridge.json", "model.safetensors", "vocab.txt"]
    assert b"secret" not in written["config.json"]


def test_overwriting_replaces_the_whole_tokenizer_and_keeps_the_users_results():
    checkpoints.save(mlp(), "out")
    stale = "chat_template.jinja", "additional_chat_templates/tools.jinja", "added_tokens.json"
    add("out", *stale, "results.json", "medical_vocab.txt", text="old")
    add("source", "tokenizer_config.json", "results.json")
    checkpoints.convert("source", "out", "fp8_row", overwrite=True)
    assert not any(Path("out", name).exists() for name in stale)
    assert (
        Path("out/results.json").read_text() == Path("out/medical_vocab.txt").read_text() == "old"
    )


def test_what_was_private_stays_private():
    add("source", "tokenizer.json", "merges.txt")
    for name in "model.safetensors", "tokenizer.json", "config.json":
        os.chmod(f"source/{name}", 0o700)
    checkpoints.convert("source", "out", "fp8_row", shard_bytes=5000)
    assert all(map(is_private, ["out/tokenizer.json", "out/config.json"]))
    assert not is_private("out/merges.txt")
    checkpoints.save(mlp(), "out", overwrite=True, shard_bytes=9000)
    shards = list(Path("out").glob("*.safetensors"))
    assert len(shards) > 1 and all(map(is_private, shards))


def test_the_files_of_a_private_folder_stay_private_in_one_that_is_not():
    add("source", "tokenizer.json")
    os.chmod("source", 0o700), os.mkdir("out")
    checkpoints.convert("source", "out", "fp8_row")
    assert all(map(is_private, Path("out").iterdir()))


def test_a_private_plan_stays_private():
    Path("plan.json").touch(0o600)
    models.plan(mlp(), "fp8").save("plan.json")
    assert is_private("plan.json")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_broken_link_is_named(name):
    Path("source", name).unlink(missing_ok=True)
    os.symlink("../blobs/gone", f"source/{name}")
    with pytest.raises(CheckpointError, match=f"{name} is a broken link, to ../blobs/gone"):
        checkpoints.convert("source", "out", "fp8_row")
    assert not Path("out").exists()


def test_a_gguf_destination_is_refused():
    with pytest.raises(CheckpointError, match="GGUF is not written"):
        checkpoints.convert("source", "model.GGUF", "int8_row")


@pytest.mark.slow
def test_ranks_with_different_sources_write_nothing():
    checkpoints.save(mlp(), "source1")
    printed = python(f"""
        import os, torch
        from dtype_bridge import checkpoints
        os.chdir({os.getcwd()!r})
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = int(os.fork() == 0)
        store = "file://" + os.path.abspath("store")
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        try:
            checkpoints.convert(["source", "source1"][rank], "out", "fp8_row", shard_bytes=5000)
        except checkpoints.CheckpointError as error:
            print(error, flush=True)
        os._exit(0) if rank else os.wait()
    """)
    assert printed.count("across_ranks=False") == 2 and not Path("out").exists()


@pytest.mark.parametrize("keeps_shards", [False, True])
def test_a_single_file_beside_an_older_index_is_read_as_transformers_reads_it(keeps_shards):
    (model := llama(tied=False)).save_pretrained("both", max_shard_size="100KB")
    model.lm_head.weight.data *= 3
    save_file(model.state_dict(), "both/model.safetensors", {"format": "pt"})
    for shard in () if keeps_shards else Path("both").glob("model-*"):
        shard.unlink()
    expected = tf.AutoModelForCausalLM.from_pretrained("both").lm_head.weight
    assert torch.equal(checkpoints.open("both")["lm_head.weight"], expected)


@pytest.mark.parametrize(
    "load", [tf.AutoModelForCausalLM.from_pretrained, checkpoints.from_pretrained]
)
def test_a_saved_folder_has_the_tokenizer_of_the_one_that_was_loaded(load):
    llama().save_pretrained("original")
    add("original", "tokenizer.json", "chat_template.jinja", "notes.txt")
    checkpoints.save(model := models.convert(load("original"), "int8_row"), "out")
    assert {"tokenizer.json", "chat_template.jinja"} <= set(os.listdir("out"))
    assert not Path("out/notes.txt").exists()
    add("out", "tokenizer.json", text="with more tokens")
    checkpoints.save(model, "out", overwrite=True)
    assert Path("out/tokenizer.json").read_text() == "with more tokens"


def test_both_denoisers_of_a_pipeline_are_converted():
    add("pipeline", "model_index.json", "scheduler/scheduler_config.json")
    for name in "transformer", "transformer_2":
        checkpoints.save(mlp(), f"pipeline/{name}")
    with warnings.catch_warnings(action="error"):
        checkpoints.convert("pipeline", "out", "fp8_row")
    assert all(
        checkpoints.open(f"out/{name}")._quantized for name in ("transformer", "transformer_2")
    )
    assert json.loads(Path("out/scheduler/scheduler_config.json").read_text()) == {}
