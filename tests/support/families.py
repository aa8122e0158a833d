"""Tiny random mixtures of experts. The experts differ in size, so a misplaced scale shows."""

import torch
import transformers as tf

_SIZES = {
    "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 96,
    "num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0, "eos_token_id": 2,
    "bos_token_id": 1,
}  # fmt: skip
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_NUMBERED = {"num_experts": 4, "num_experts_per_tok": 2}
_QWEN = _NUMBERED | {"moe_intermediate_size": 128}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_GROUPED = _ROUTED | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
FAMILIES = {
    "Mixtral": _LOCAL,
    "Phimoe": _LOCAL,
    "Qwen3Moe": _QWEN,
    "Qwen3_5Moe": _QWEN
    | {"shared_expert_intermediate_size": 128, "head_dim": 32, "layer_types": ["full_attention"]},
    "Olmoe": _NUMBERED,
    "Glm4Moe": _GROUPED,
    "DeepseekV3": _GROUPED | _LATENT | {"v_head_dim": 32},
    "DeepseekV4": _ROUTED
    | {
        "q_lora_rank": 128,
        "o_lora_rank": 64,
        "o_groups": 2,
        "head_dim": 64,
        "num_key_value_heads": 1,
        "mlp_layer_types": ["moe"],
        "layer_types": ["sliding_attention"],
    },
    "GraniteMoe": _LOCAL,
    "Gemma4": {
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 128,
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "head_dim": 32,
        "global_head_dim": 32,
    },
    "NemotronH": _ROUTED
    | {
        "layers_block_type": ["attention", "moe"],
        "num_hidden_layers": 2,
        "head_dim": 32,
        "moe_shared_expert_intermediate_size": 128,
    },
    "Llama4": _LOCAL | {"intermediate_size_mlp": 128, "head_dim": 32},
    "GptOss": _LOCAL | {"head_dim": 32},
}
TOKENS = torch.arange(3, 51).view(2, 24)


def mixture(family):
    cls = getattr(tf, f"{family}ForCausalLM")
    torch.manual_seed(0)
    model = cls(cls.config_class(**_SIZES | FAMILIES[family])).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.dim() == 3:
            weight.normal_(std=0.04).mul_(torch.tensor([1, 4, 0.5, 2]).view(4, 1, 1))
        elif name.endswith(("mlp.gate.weight", "mixer.gate.weight", "router.weight")):
            weight.normal_(std=0.3)
    return model


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))
