"""Which tensors of a checkpoint make each tensor of a model."""

import json

import pytest
import torch
from checkpoint_cases import add_files, fused_attention, small_llama, small_mixtral
from families import experts_of, mixture
from files import fp8, written
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.readers.tensor_mapping import (
    Assembly,
    _fetch_in_shape,
    _numeric_order,
    match_sources,
)
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.inventory import Survey

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def sources_in(folder, model, tensors, *rename):
    checkpoint = checkpoints.open(written(folder, {name: t.clone() for name, t in tensors.items()}))
    targets = list(Survey(model).saved_tensors())
    return match_sources(targets, DiskNames(model), checkpoint, *rename), checkpoint


@pytest.mark.parametrize(
    "stored",
    [
        "model.norm.weight", "norm.weight", "model.model.norm.weight",
        "model.language_model.norm.weight", "language_model.model.norm.weight",
    ],
)  # fmt: skip
def test_a_name_is_found_with_and_without_the_prefix_of_a_larger_model(tmp_path, stored):
    sources, checkpoint = sources_in(
        tmp_path, small_llama(), {stored: torch.arange(32.0), "other": torch.ones(1)}
    )
    ((name, source),) = sources.items()
    assert (name, source.stored_names, source.assembly) == (
        "model.norm.weight",
        [stored],
        Assembly.RENAMED,
    )
    assert torch.equal(source.assemble(checkpoint.__getitem__), torch.arange(32.0))


def test_the_exact_name_beats_any_other_spelling(tmp_path):
    names = "language_model.model.norm.weight", "model.norm.weight", "norm.weight"
    sources, _ = sources_in(tmp_path, small_llama(), dict.fromkeys(names, torch.ones(32)))
    assert sources["model.norm.weight"].stored_names == ["model.norm.weight"]


def test_old_attention_names_wrappers_and_the_users_renaming_are_undone(tmp_path):
    attention = nn.ModuleDict({"to_q": nn.Linear(2, 2), "to_out": nn.Sequential(nn.Linear(2, 2))})
    model = nn.ModuleDict({"a": attention, "b": checkpoint_wrapper(nn.Linear(2, 2))})
    stored = ["x.a.query.bias", "x.a.proj_attn.bias", "x.b.bias"]
    sources, _ = sources_in(
        tmp_path, model, dict.fromkeys(stored, torch.ones(2)), lambda name: name[2:]
    )
    assert {source.stored_names[0]: name for name, source in sources.items()} == dict(
        zip(
            stored,
            ["a.to_q.bias", "a.to_out.0.bias", "b._checkpoint_wrapped_module.bias"],
            strict=True,
        )
    )


def as_saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def test_experts_are_stacked_with_the_gate_first_and_some_can_be_read_alone(tmp_path):
    model = small_mixtral()
    sources, checkpoint = sources_in(tmp_path, model, as_saved(model, tmp_path))
    read = {name: source.assemble(checkpoint.__getitem__) for name, source in sources.items()}
    assert_close(read, dict(model.state_dict()), rtol=0, atol=0)
    source = sources["model.layers.0.mlp.experts.gate_up_proj"]
    assert source.assembly is Assembly.STACKED
    assert [name.split("experts.")[1] for name in source.stored_names[:3]] == [
        "0.w1.weight",
        "0.w3.weight",
        "1.w1.weight",
    ]
    assert torch.equal(
        source.stack.assemble(checkpoint.__getitem__, slice(1, 2)),
        experts_of(model).gate_up_proj[1:2],
    )


def test_an_expert_that_the_model_lacks_is_an_error(tmp_path):
    with pytest.raises(CheckpointError, match="has 2 experts, and expert 2 is missing or extra"):
        sources_in(
            tmp_path, small_mixtral(num_local_experts=2), as_saved(small_mixtral(), tmp_path)
        )


@pytest.mark.parametrize("version", [None, 1, 2])
def test_stacks_may_be_stored_as_they_are_held(tmp_path, version):
    model = small_mixtral()
    if version:
        add_files(tmp_path, "dtype_bridge.json", text=json.dumps({"version": version}))
    sources, _ = sources_in(tmp_path, model, model.state_dict())
    assert {name: source.stored_names for name, source in sources.items()} == {
        name: [name] for name in model.state_dict()
    }


def test_llama_4s_matrices_are_transposed_into_their_stack(tmp_path):
    stem, matrices = "model.layers.0.feed_forward.experts", torch.randn(4, 5, 7)
    tensors = {f"{stem}.{n}.down_proj.weight": matrices[n] for n in range(4)}
    tensors |= {f"{stem}.0.other.weight": matrices[0], "absent.0.w2.weight": matrices[0]}
    sources, checkpoint = sources_in(tmp_path, mixture("Llama4"), tensors)
    assert list(sources) == [f"{stem}.down_proj"]
    assert torch.equal(sources[f"{stem}.down_proj"].assemble(checkpoint.__getitem__), matrices.mT)


def test_what_transformers_rearranges_is_dequantized_first(tmp_path):
    model = fused_attention()
    tensors = as_saved(model, tmp_path)
    (fused,) = [name for name in tensors if name.endswith("Wqkv.weight")]
    codes = fp8(*tensors[fused].shape)
    sources, checkpoint = sources_in(
        tmp_path, model, tensors | {fused: codes, f"{fused}_scale": torch.tensor(2.0)}
    )
    assert sources.keys() == model.state_dict().keys()
    (key,) = [source for name, source in sources.items() if name.endswith("k_proj.weight")]
    assert (key.assembly, key.stored_names) == (Assembly.REARRANGED, [fused])
    with pytest.warns(UserWarning, match="rearranges .*Wqkv.weight, so it is dequantized"):
        assert torch.equal(
            key.assemble(checkpoint.__getitem__).float(), 2 * codes.float().chunk(3)[1]
        )


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_stack_is_transposed_only_if_its_shape_differs(is_transposed):
    held = torch.randn(2, 3, 5)
    for stack in held, held.mT:
        stored = {"w": stack.mT if is_transposed else stack}
        assert torch.equal(_fetch_in_shape("w", tuple(stack.shape), stored.get), stack)


def test_layer_2_comes_before_layer_10():
    names = ["a.2.b.30", "a.10.b.4", "a.10.b.11", "a.100000000"]
    sorted_as_text = sorted(names)
    assert sorted(sorted_as_text, key=_numeric_order) == names


def test_a_missing_expert_is_an_error(tmp_path):
    (model := mixture("Mixtral")).save_pretrained(tmp_path / "source")
    kept = {n: t for n, t in checkpoints.open(tmp_path / "source").items() if ".2.w3." not in n}
    with pytest.raises(checkpoints.CheckpointError, match="expert 2 is missing"):
        checkpoints.load(model, written(tmp_path, kept))


def test_an_accent_matches_in_either_form(tmp_path):
    written(tmp_path, {"cafe\u0301.weight": torch.ones(2, 2)})
    model = checkpoints.load(nn.ModuleDict({"caf\xe9": nn.Linear(2, 2, bias=False)}), tmp_path)
    assert model["caf\xe9"].weight.sum() == 4
    assert models.plan(model, "fp8", skip="cafe\u0301").layers["caf\xe9"].scheme is None
