"""Default fp8 on tiny random Wan and SD3 models, beside diffusers' `enable_layerwise_casting`."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import diffusers
import torch
from timing import print_table

from dtype_bridge import models

SIZES = {"num_attention_heads": 4, "attention_head_dim": 32, "num_layers": 2}
SEEDS = 5


def wan() -> tuple[Any, dict[str, Any]]:
    model = diffusers.WanTransformer3DModel(
        **SIZES, in_channels=16, text_dim=64, freq_dim=64, ffn_dim=256, rope_max_seq_len=32
    )
    return model, {"hidden_states": torch.randn(1, 16, 2, 8, 8)}


def sd3() -> tuple[Any, dict[str, Any]]:
    model = diffusers.SD3Transformer2DModel(
        **SIZES,
        sample_size=16,
        joint_attention_dim=64,
        caption_projection_dim=128,
        pooled_projection_dim=64,
        pos_embed_max_size=16,
    )
    return model, {
        "hidden_states": torch.randn(1, 16, 16, 16),
        "pooled_projections": torch.randn(1, 64),
    }


def held_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def rows() -> Iterator[list[str]]:
    for name, make in {"Wan": wan, "SD3": sd3}.items():
        decibels = torch.zeros(2)
        for seed in range(SEEDS):
            torch.manual_seed(seed)
            original, inputs = make()
            inputs |= {
                "timestep": torch.tensor([500.0]),
                "encoder_hidden_states": torch.randn(1, 8, 64),
            }
            ours, theirs = (
                models.convert(copy.deepcopy(original.eval()), "fp8"),
                copy.deepcopy(original),
            )
            theirs.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
            exact = original(**inputs).sample
            errors = torch.stack(
                [(model(**inputs).sample - exact).norm() for model in (ours, theirs)]
            )
            decibels += 20 * (exact.norm() / errors).log10() / SEEDS
        share = held_bytes(ours) / held_bytes(theirs)
        yield [name, *[f"{each:.2f} dB" for each in decibels], f"{share:.3f}x"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    print_table(["Model", "SQNR, ours", "SQNR, diffusers", "Our bytes over theirs"], rows())
