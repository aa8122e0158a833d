"""Recipes, operands and a small model for one step of training."""

import functools

import torch
import transformers
from families import TOKENS
from torchao_training import three_products

import dtype_bridge as db
from dtype_bridge import training

RECIPES = "fp8", "fp8_row", "fp8_block", "mxfp8", "nvfp4"


QAT = training.Recipe("nvfp4", "nvfp4", None)


SQUARE_NVFP4 = db.Scheme("fp4", (16, 16), "e4m3", global_scale=True)


def in_recipe(recipe):
    return functools.partial(training.linear, bias=None, recipe=recipe)


def seeded_products(*arguments):
    torch.manual_seed(0)
    return three_products(*arguments)


def operands(tokens=128, inputs=256, outputs=128, dtype=torch.float32):
    """x, w and dy, whose rows and columns differ in size so that a misplaced scale shows."""
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    sized = [
        torch.randn(m, n) * (0.2 + torch.rand(m, 1)) * (0.2 + torch.rand(n)) for m, n in shapes
    ]
    return [values.to(dtype) for values in sized]


def llama():
    config = transformers.LlamaConfig(
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        vocab_size=96,
    )
    return transformers.LlamaForCausalLM(config)


def gradients(model):
    model.zero_grad()
    model(TOKENS, labels=TOKENS).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
