"""Buffers that no checkpoint holds get the values that transformers gives them."""

import pytest
import torch
import transformers as tf
from torch import nn

from dtype_bridge import checkpoints
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.models import buffers
from dtype_bridge.models.plans.inventory import Survey


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("calibration", [None, torch.arange(16)])
def test_a_buffer_that_a_parent_fills(tmp_path, calibration):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    mamba = {"d_ssm": 64, "n_heads": 4, "d_head": 16, "d_state": 16, "chunk_size": 8}
    config = tf.FalconH1Config(
        **sizes,
        **{f"mamba_{key}": value for key, value in mamba.items()},
        num_attention_heads=2,
        num_key_value_heads=2,
        ssm_multipliers=[0.5, 2.0, 0.25, 1.5, 0.75],
    )
    original = tf.FalconH1ForCausalLM(config)
    original.save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", calibration=calibration)
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(original.named_buffers()))


def with_tables(*names):
    module = nn.Linear(3, 3, bias=False)
    for name in names:
        module.register_buffer(name, torch.empty(3, device="meta"), persistent=False)
    return module


class Initialized(nn.Sequential):
    """Its initializer fills a module's `own` buffer, and the `lent` buffer of its first child."""

    value = 7.0

    def _init_weights(self, module):
        for tensor in module.parameters():
            nn.init.zeros_(tensor)
        if hasattr(module, "own"):
            module.own.fill_(self.value)
        if isinstance(module, nn.Sequential) and hasattr(module[0], "lent"):
            module[0].lent = torch.arange(3.0)
            module[0].own.fill_(-1)


def test_a_buffer_is_filled_by_its_own_module_or_else_by_one_above_and_the_model_is_untouched():
    inner = Initialized(with_tables("own", "lent"))
    inner.value = 5.0
    model = Initialized(nn.Identity(), inner, with_tables("own"))
    model.register_buffer("saved", torch.empty(3, device="meta"))
    model.register_buffer("filled", torch.ones(3), persistent=False)
    model.register_buffer("absent", None, persistent=False)
    inner.add_module("no_child", None)
    rebuilt = {
        name: values.tolist() for name, values in buffers.rebuilt_buffers(Survey(model)).items()
    }
    assert rebuilt == {"1.0.own": [5] * 3, "1.0.lent": [0, 1, 2], "2.own": [7] * 3}
    assert inner[0].weight.all() and inner[0].lent.is_meta


def test_the_models_own_initializer_fills_the_buffer_of_a_child():
    rebuilt = buffers.rebuilt_buffers(Survey(Initialized(with_tables("own", "lent"))))
    assert rebuilt["0.lent"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("cls", [nn.Sequential, Initialized])
def test_a_buffer_that_nothing_fills_is_named(cls):
    with pytest.raises(CheckpointError, match="0.table is on the meta device, and no checkpoint"):
        buffers.rebuilt_buffers(Survey(cls(with_tables("table"))))
