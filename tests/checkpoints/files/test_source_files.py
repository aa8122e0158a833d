"""Where a source lies. The hub is a stand-in that serves a local folder."""

import os
from pathlib import Path

import huggingface_hub
import pytest
from checkpoint_cases import add_files, messages, recorded_warnings
from files import tree

from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.files.source_files import (
    cached_folder,
    converted_parts,
    fetch_notes,
    located,
    parts_of,
    sole_part,
    variant_of,
    weights_of_variant,
)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Serves the files that a test puts in the folder "hub", and records each call."""
    calls = []

    def snapshot_download(name, allow_patterns, ignore_patterns=None, **options):
        calls.append((name, options))
        if not (tmp_path / "hub").exists():
            raise OSError(" 404 Not found.\nA long explanation")
        names = huggingface_hub.utils.filter_repo_objects(
            tree(tmp_path / "hub"), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        )
        add_files(tmp_path / "cache", *names)
        return str(tmp_path / "cache")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda name, **where: calls.append((name, where))
    )
    monkeypatch.chdir(tmp_path)
    return calls


@pytest.mark.parametrize(
    "source",
    [Path("owner/name"), "here", "here/absent", "a/b/c", "net.safetensors", "./absent", "/absent"],
)
def test_a_path_is_never_downloaded(hub, source):
    os.mkdir("here")
    assert located(source, "inner") == Path(source) / "inner" and not hub


@pytest.mark.parametrize("source", ["owner/name", " https://huggingface.co/owner/name/ "])
def test_a_name_is_downloaded_without_copies_of_its_weights(tmp_path, hub, source):
    own = ["2_Dense/pytorch_model.bin", "config.json", "model.safetensors", "modeling.py"]
    add_files(
        "hub",
        *own,
        "pytorch_model.bin",
        "model.fp16.safetensors",
        "onnx/config.json",
        "optimizer.pt",
    )
    assert located(source, revision="v1") == tmp_path / "cache"
    assert sorted(tree("cache")) == own and hub == [("owner/name", {"revision": "v1"})]


def test_a_variant_or_a_subfolder_that_is_asked_for_is_fetched(tmp_path):
    wanted = "original/model.fp16.safetensors"
    add_files("hub", wanted, "config.json", "original/model.non_ema.safetensors")
    assert located("name", "original", "fp16") == tmp_path / "cache/original"
    assert list(tree("cache")) == [wanted]


def test_a_part_that_has_only_a_variant_gets_that(tmp_path):
    own = [
        "model_index.json",
        "unet/config.json",
        "unet/model.fp16.safetensors",
        "vae/config.json",
        "vae/model.safetensors",
    ]
    add_files("hub", *own, "vae/model.fp16.safetensors")
    assert variant_of(located("owner/name")) == "fp16"
    assert sorted(tree("cache")) == own


def test_the_hubs_refusal_is_given_in_one_line():
    with pytest.raises(
        CheckpointError, match=r"folder owner/name, .* no such model: 404 Not found\.$"
    ):
        located("owner/name")


def test_a_plain_model_is_its_own_one_part(tmp_path):
    add_files(tmp_path, "unet/config.json")
    assert parts_of(tmp_path) == converted_parts(tmp_path) == [""] and sole_part(tmp_path) is None
    with pytest.raises(CheckpointError, match="parts is for a diffusers pipeline"):
        parts_of(tmp_path, "unet")


def test_a_pipelines_parts_are_its_denoisers_and_then_those_that_we_wrote(tmp_path):
    add_files(tmp_path, "model_index.json", text='{"unet": []}')
    add_files(
        tmp_path,
        *[f"{name}/config.json" for name in ("text", "unet", "unet_2", "vae")],
        "unet_3/other",
    )
    add_files(tmp_path, "text/dtype_bridge.json", "unet/dtype_bridge.json")
    assert parts_of(tmp_path) == ["unet", "unet_2"] and parts_of(tmp_path, "vae") == ["vae"]
    assert converted_parts(tmp_path) == ["unet", "unet_2", "text"]


def test_an_early_pipeline_has_its_denoiser_in_the_root(tmp_path):
    add_files(tmp_path, "model_index.json", text='{"scheduler": [], "unet": []}')
    assert sole_part(tmp_path) == "unet" and parts_of(tmp_path, "unet") == [""]
    with pytest.raises(CheckpointError, match="no model 'vae'"):
        parts_of(tmp_path, "vae")


def test_a_variant_is_needed_only_by_a_part_with_no_other_weights(tmp_path):
    add_files(
        tmp_path,
        "a/config.json",
        "b/config.json",
        "b/model.safetensors",
        "b/model.bf16.safetensors",
    )
    assert variant_of(tmp_path) is None
    add_files(tmp_path, "c/config.json", "c/model.non_ema.bin", "c/pytorch_model.fp16-1-of-2.bin")
    assert variant_of(tmp_path) == "fp16"


def test_a_variants_index_comes_before_its_file(tmp_path):
    add_files(
        tmp_path,
        "model.fp16.safetensors",
        "model.safetensors.index.fp16.json",
        "model.ema.safetensors",
    )
    found = [weights_of_variant(tmp_path, variant) for variant in ("fp16", "ema", "bf16", None)]
    assert found == [
        tmp_path / "model.safetensors.index.fp16.json",
        tmp_path / "model.ema.safetensors",
        tmp_path,
        tmp_path,
    ]


COMMIT = "0123456789abcdef0123456789abcdef01234567"
SNAPSHOT = f"models--owner--name/snapshots/{COMMIT}"


def test_our_notes_are_fetched_only_into_a_snapshot_that_lacks_them(tmp_path, hub):
    add_files(tmp_path, f"{SNAPSHOT}/unet/config.json", f"{SNAPSHOT}/dtype_bridge.json")
    for folder in "plain", "other/snapshots/a", SNAPSHOT, f"{SNAPSHOT}/unet":
        fetch_notes(tmp_path / folder)
    where = {"filename": "unet/dtype_bridge.json", "revision": COMMIT, "cache_dir": tmp_path}
    assert hub == [("owner/name", where)]


@pytest.mark.parametrize("is_absent", [True, False])
def test_only_a_failure_to_ask_for_the_notes_gives_a_warning(tmp_path, monkeypatch, is_absent):
    def fail(name, **where):
        not_found = huggingface_hub.errors.RemoteEntryNotFoundError
        raise not_found.__new__(not_found) if is_absent else TimeoutError()

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with recorded_warnings() as caught:
        fetch_notes(tmp_path / SNAPSHOT)
    assert [text.endswith("TimeoutError.") for text in messages(caught)] == (
        [] if is_absent else [True]
    )


def test_a_models_origin_is_a_folder_or_a_snapshot_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    add_files(tmp_path, f"{SNAPSHOT}/config.json")
    add_files(tmp_path, "models--owner--name/refs/main", text=COMMIT)
    found = [
        cached_folder(name)
        for name in (str(tmp_path), "owner/name", "owner/other", "/no/such/folder")
    ]
    assert found == [tmp_path, tmp_path / SNAPSHOT, None, None]
