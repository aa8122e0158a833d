"""The model that a config describes, with no weights. transformers or diffusers builds it."""

import json

import pytest
from networks import llama

from dtype_bridge import checkpoints


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("hidden_act", "SiLU"),
        ("num_attention_heads", 0),
        ("hidden_size", "128"),
        ("vocab_size", -1),
    ],
)
def test_a_bad_config_is_named_with_its_field(tmp_path, field, value):
    llama().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    with pytest.raises(checkpoints.CheckpointError, match=f"config.json, at .*{field}={value!r}"):
        checkpoints.from_pretrained(tmp_path)
