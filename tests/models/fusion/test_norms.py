import pytest
import torch
import transformers as tf
from fused_models import SHORT_TOKENS, fused, logits
from helpers import sqnr
from networks import Function

from dtype_bridge import models


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme"), [("Gemma", "W8A8"), ("GPT2", "FP8_DYNAMIC"), ("Qwen3", "W8A8")]
)
@torch.no_grad()
def test_other_families_with_any_length(family, scheme):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 96}
    if family != "GPT2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 32}
    inner = tf.AutoModelForCausalLM.from_config(getattr(tf, f"{family}Config")(**sizes)).eval()
    model = models.convert(Function(logits, model=inner), scheme, skip="model.lm_head")
    module, counts = fused(model, SHORT_TOKENS, exports=False, dynamic=True)
    assert counts["quantize_input"] == 2  # Of the attention's result, and of the MLP's middle.
    assert min(sqnr(model(x), module(x)) for x in (SHORT_TOKENS, SHORT_TOKENS[:, :7].clone())) > 45
