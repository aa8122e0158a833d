import pytest
import torch
import transformers as tf

from dtype_bridge import checkpoints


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
