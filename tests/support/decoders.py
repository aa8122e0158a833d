"""Tiny decoders, and transformers' own cache on rounded keys and values."""

import torch
import transformers
from helpers import sqnr

import dtype_bridge as db

SIZES = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip


FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.5},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
}


MASK = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])


def tiny(family="llama", attention="eager", **options):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | options)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


class RoundingCache(transformers.DynamicCache):
    def __init__(self, scheme):
        super().__init__()
        self.scheme, self.options = scheme, {"global_scale": 1.0} if scheme == "nvfp4" else {}

    def update(self, keys, values, *args, **kwargs):
        keys, values = (
            db.quantize(x, self.scheme, **self.options).dequantize() for x in (keys, values)
        )
        return super().update(keys, values, *args, **kwargs)


def generated(model, cache, tokens=5, **options):
    ids = torch.randint(2, 64, MASK.shape, generator=torch.Generator().manual_seed(1)) * MASK
    output = model.generate(
        ids, attention_mask=MASK, past_key_values=cache, max_new_tokens=tokens, do_sample=False,
        return_dict_in_generate=True, output_logits=True, **options,
    )  # fmt: skip
    return output.sequences, torch.stack(output.logits)


def assert_same(found, expected):
    assert torch.equal(found[0], expected[0])
    assert sqnr(expected[1], found[1]) > 60
