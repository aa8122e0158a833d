import pickle

import torch
from torchao_training import distance, three_products
from training_steps import SQUARE_NVFP4, in_recipe, operands

import dtype_bridge as db
from dtype_bridge import training


def test_a_recipe_is_pickled():
    recipe = training.Recipe("nvfp4", SQUARE_NVFP4, "nvfp4", stochastic=True, hadamard=16)
    assert str(pickle.loads(pickle.dumps(recipe))) == "nvfp4"


def test_fp8_block_scales_by_the_powers_of_two_that_clip_nothing():
    def rounded(x, height):
        blocks = x.unflatten(1, (-1, 128)).unflatten(0, (-1, height))
        scale = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
        return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).reshape(x.shape)

    x, w, dy = operands(256, 256, 384)
    square = rounded(w, 128)
    expected = (
        rounded(x, 1) @ square.T,
        rounded(dy, 1) @ square,
        rounded(dy.T, 1) @ rounded(x.T, 1).T,
    )
    assert max(map(distance, three_products(in_recipe("fp8_block"), x, w, dy), expected)) < 1e-6


def test_nvfp4_uses_one_weight_in_both_passes():
    _, w, _ = operands(outputs=256)
    identity = torch.eye(256) * 6  # NVFP4 holds it exactly, whatever the noise.
    y, dx, _ = three_products(in_recipe("nvfp4"), identity, w, identity)
    torch.testing.assert_close(y.T, dx)
    torch.testing.assert_close(dx / 6, db.quantize(w, SQUARE_NVFP4).dequantize())
