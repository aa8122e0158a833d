"""Which quantized tensors a folder cannot hold, and so gets unquantized."""

import pytest
import torch
import transformers as tf
from checkpoint_cases import SIZES, exported, small_llama, small_mixtral
from families import experts_of, mixture
from networks import llama, mlp
from torch import nn
from transformers.pytorch_utils import Conv1D

from dtype_bridge import Scheme, checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.readers.obstacles import Writable
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.tensors.schemes import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def obstacles_of(*tensors, names=None):
    """Returns them for these tensors, beside one that can be written."""
    return Writable([exported("fine.weight", torch.ones(2, 32), "fp8"), *tensors], names).obstacles


@pytest.mark.parametrize(
    ("layer", "shape", "scheme", "obstacle"),
    [
        (None, (3, 32), "mxfp4", ""),
        (nn.Linear(1, 1), (3, 32), "mxfp4", ""),
        (nn.Linear(1, 1), (32, 48), "mxfp4", "whole groups of 32, and it has 48 inputs"),
        (Conv1D(1, 1), (32, 48), "mxfp4", ""),
        (Conv1D(1, 1), (48, 32), "mxfp4", "it has 48 inputs"),
        (None, (32,), "fp8", "holds matrices, not shape (32,)"),
        (None, (2, 3, 32), "fp8", "holds matrices, not shape (2, 3, 32)"),
        (nn.GRUCell(1, 1), (3, 32), "fp8", "holds Linear layers, not a GRUCell"),
        (nn.Conv1d(1, 1, 1), (3, 5, 7), "mxfp6", ""),
        (nn.Embedding(1, 1), (3, 32), "int8_row", ""),
        (nn.Embedding(1, 1), (3, 32), "int8", "only in symmetric integers"),
        (nn.Embedding(1, 1), (3, 32), Scheme("int8", (2, 2)), "only in symmetric integers"),
        (nn.Embedding(1, 1), (3, 32), "fp8_row", "only in symmetric integers"),
        (
            nn.Embedding(1, 1),
            (3, 32),
            Scheme("int8", -1, zero_point=True),
            "only in symmetric integers",
        ),
    ],
    ids=str,
)
def test_each_kind_of_layer_is_held_or_has_its_obstacle(layer, shape, scheme, obstacle):
    found = obstacles_of(exported("w", torch.ones(shape), scheme, layer=layer))
    assert list(found) == (["w"] if obstacle else []) and obstacle in found.get("w", "")


def test_only_transformers_refuses_a_convolution():
    tensor = exported("w", torch.ones(3, 5, 7), "fp8", layer=nn.Conv1d(1, 1, 1))
    assert obstacles_of(tensor, names=DiskNames(mlp())) == {}
    assert (
        "convolutions only unquantized" in obstacles_of(tensor, names=DiskNames(small_llama()))["w"]
    )


def test_a_stack_is_held_only_where_it_is_split_into_linears():
    model = small_mixtral()
    name = "model.layers.0.mlp.experts.down_proj"
    tensor = exported(
        name, torch.ones(3, 48, 32), "mxfp4", layer=experts_of(model), memory_name=name
    )
    assert obstacles_of(tensor, names=DiskNames(model)) == {}
    assert "for_vllm=True" in obstacles_of(tensor)[name]
    assert (
        "for_vllm=True"
        in obstacles_of(tensor._replace(memory_name=None), names=DiskNames(model))[name]
    )
    other = tensor._replace(name="other", obstacle="so it is")
    assert obstacles_of(tensor, other, names=DiskNames(model)) == {
        name: "so it is",
        "other": "so it is",
    }


def test_gpt_oss_holds_mxfp4_experts_in_whole_blocks_and_then_nothing_else():
    layer = experts_of(mixture("GptOss"))

    def stack(scheme, inputs):
        return exported("w", torch.ones(3, inputs, 7), scheme, layer=layer)

    only_experts = "gpt-oss's layout holds only MXFP4 experts"
    assert obstacles_of(stack("mxfp4", 96)) == {"fine.weight": only_experts}
    for inputs in 16, 31, 33:
        assert obstacles_of(stack("mxfp4", inputs)) == {
            "fine.weight": only_experts,
            "w": only_experts,
        }
    for scheme in "fp8", "nvfp4":
        assert obstacles_of(stack(scheme, 96))["w"].endswith("only unquantized, or in mxfp4")
    assert obstacles_of(stack(None, 96)) == {}


def test_one_experts_obstacle_is_its_layers_and_the_notes_count_them():
    names = "a.experts.0.w1", "a.experts.0.w2", "a.experts.1.w1", "b.experts.0.w1", "fc", "head"
    own = {"a.experts.0.w2": "it is odd", "fc": "it is tied"}
    tensors = [
        exported(f"{name}.weight", torch.ones(2, 4), "fp8", obstacle=own.get(name, ""))
        for name in names
    ]
    writable = Writable(tensors, None)
    assert [tensor.module_name for tensor in writable.tensors if tensor.group] == [
        "b.experts.0.w1",
        "head",
    ]
    assert list(writable.notes()) == [
        "a.experts.0.w1 and 2 more: written unquantized, as it is odd.",
        "fc: written unquantized, as it is tied.",
    ]


def test_a_scheme_that_no_layer_can_have_is_an_error():
    tensors = [exported(f"{name}.weight", torch.ones(2, 32), "mxfp6") for name in "ab"]
    with pytest.raises(CheckpointError, match="^a: compressed-tensors has no mxfp6. Or use"):
        Writable([*tensors, exported("bias", torch.ones(2))], None)
    assert Writable([tensors[0]._replace(obstacle="tied")], None).obstacles == {"a.weight": "tied"}


def test_a_linears_nvfp4_input_has_to_be_calibrated():
    tensor = exported("fc.weight", torch.ones(2, 32), "nvfp4", activations=PRESETS["nvfp4"])
    with pytest.raises(CheckpointError, match="^fc: Calibrate first"):
        obstacles_of(tensor)
    for changes in (
        {"input_scale": {"global_scale": 1}},
        {"layer": nn.Conv1d(1, 1, 1)},
        {"activations": PRESETS["fp8"]},
    ):
        assert obstacles_of(tensor._replace(**changes)) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "scheme", "cause"), [(True, "int8_row", "tied"), (False, "nvfp4", "integers")]
)
def test_an_embedding_that_no_loader_takes_stays_exact(tmp_path, tied, scheme, cause):
    model = llama(tied)
    model.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match=f"embed_tokens: written unquantized.*{cause}"):
        checkpoints.convert(tmp_path / "source", tmp_path / "out", scheme, embeddings=True)
    written = checkpoints.open(tmp_path / "out")["model.embed_tokens.weight"]
    assert torch.equal(written, model.model.embed_tokens.weight)


def test_the_experts_of_a_layer_are_all_written_quantized_or_none(tmp_path):
    sizes = SIZES | {"hidden_size": 128, "moe_intermediate_size": 64, "num_key_value_heads": 2}
    config = tf.Qwen3MoeConfig(**sizes, num_experts=2, num_experts_per_tok=1, vocab_size=96)
    with pytest.warns(UserWarning, match="whole groups of 128"):
        checkpoints.save(models.convert(tf.Qwen3MoeForCausalLM(config), "int4_group"), tmp_path)
    assert not any("experts" in name for name in checkpoints.open(tmp_path)._quantized)
