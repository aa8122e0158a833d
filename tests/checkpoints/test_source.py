"""A folder as the source of a conversion: its tensors, as those of a model."""

import pytest
import torch
from checkpoint_cases import saved, small_mixtral, source_in
from families import experts_of
from files import fp8, written
from torch import nn
from torch.testing import assert_close

from dtype_bridge import checkpoints
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.source import source_for, values_like


def test_with_no_model_each_float_matrix_that_is_called_weight_gets_a_stand_in(tmp_path):
    matrix = torch.randn(3, 5)
    tensors = {
        "a.b.weight": matrix,
        "a.b.zeros": matrix.clone(),
        "a.b.bias": matrix.clone(),
        "codes.weight": (codes := fp8(3, 5)),
    }
    tensors |= {
        "norm.weight": torch.ones(3),
        "conv.weight": torch.ones(2, 3, 4),
        "mask.weight": matrix.bool(),
        "x.zeros": matrix.clone(),
    }
    source = source_in(tmp_path, tensors)
    assert source.names is None and list(source.survey.layers) == ["a.b", "codes"]
    assert {"a", "norm", "x"} <= source.survey.modules.keys()
    assert source.target_of("a.b.weight") is None and source.target_of("norm.weight") is None
    assert torch.equal(source.read("a.b.weight"), matrix) and torch.equal(
        source.read("a.b.weight", slice(1, 2)), matrix[1:2]
    )
    assert_close(source.read("codes.weight"), codes.float())
    assert values_like(source.checkpoint, "codes.weight").dtype == torch.bfloat16


def test_the_configs_model_has_the_tensors_and_stand_ins_only_for_what_it_lacks(tmp_path):
    model = small_mixtral(tie_word_embeddings=True)
    source = source_in(
        saved(model, tmp_path),
        {"mtp.fc.weight": torch.ones(3, 5), "model.weight": torch.ones(3, 5)},
    )
    assert [name for name, target in source.targets.items() if source.is_stand_in(target)] == [
        "mtp.fc.weight"
    ]
    assert (
        source.target_of("model.layers.0.block_sparse_moe.gate.weight").name
        == "model.layers.0.mlp.gate.weight"
    )
    assert source.target_of("model.layers.0.block_sparse_moe.experts.0.w1.weight") is None
    assert torch.equal(source.read("lm_head.weight"), model.model.embed_tokens.weight)
    down = source.read("model.layers.0.mlp.experts.down_proj", slice(1, 3))
    assert torch.equal(down, experts_of(model).down_proj[1:3]) and not source.names.splits_experts


@pytest.mark.parametrize("vocab_size", [39, 41])
def test_a_model_of_other_shapes_than_the_tensors_is_not_used(tmp_path, vocab_size):
    source = source_in(
        saved(small_mixtral(), tmp_path), {"model.embed_tokens.weight": None}, vocab_size=vocab_size
    )
    assert source.names is None and all(map(source.is_stand_in, source.targets.values()))


def left_over(folder, model, tensors):
    source = source_for(model, checkpoints.open(written(folder, tensors)))
    return source.check_fills(source.targets.values())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"other": torch.ones(3)}, "The model has weight, but Checkpoint"),
        ({"weight": torch.ones(2)}, r"weight has shape \(2,\), but the model's has \(3,\)"),
        ({"weight": torch.ones(4)}, r"weight has shape \(4,\)"),
        ({"weight": torch.ones(3).int()}, "weight holds torch.int32 codes with no scale"),
    ],
)
def test_a_missing_or_unfit_tensor_is_refused(tmp_path, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        left_over(tmp_path, nn.RMSNorm(3), tensors)


def test_input_scales_are_used_and_a_bias_of_zeros_or_a_whole_layer_is_left_over(tmp_path):
    model = nn.Sequential(nn.Linear(5, 3, bias=False))
    model.register_buffer("count", torch.ones(2))
    model.index = nn.Parameter(torch.arange(2), requires_grad=False)
    tensors = {
        "0.weight": fp8(3, 5),
        "count": torch.arange(2),
        "index": torch.arange(2),
        "0.bias": torch.zeros(3),
    }
    tensors |= {
        name: torch.ones(1)
        for name in ("0.weight_scale", "0.input_scale", "0.alpha", "0.extra", "head.bias")
    }
    assert left_over(tmp_path, model, tensors) == ["0.alpha", "0.bias", "0.extra", "head.bias"]


def test_a_bias_that_a_library_will_load_is_no_loss(tmp_path):
    source = source_for(
        nn.Sequential(nn.Linear(5, 3)),
        checkpoints.open(saved(nn.Sequential(nn.Linear(5, 3)), tmp_path)),
    )
    assert source.check_fills([source.targets["0.weight"]], is_whole=False) == ["0.bias"]
    with pytest.raises(CheckpointError, match="no place for the stored bias"):
        source.check_fills([source.targets["0.weight"]])
