import dataclasses
import pickle

import pytest
import torch
from torchao_training import distance, three_products
from training_steps import QAT, SQUARE_NVFP4, in_recipe, operands

import dtype_bridge as db
from dtype_bridge import training
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.training.recipes import Recipe, as_recipe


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


def test_a_recipe_reads_its_schemes_and_rounds_to_nearest_by_default():
    recipe = Recipe("fp8", "int8_row", "e5m2")
    assert dataclasses.astuple(recipe)[3:] == (False, None)
    schemes = recipe.input, recipe.weight, recipe.gradient
    assert schemes == (PRESETS["fp8"], PRESETS["int8_row"], db.Scheme("e5m2"))
    weight_only = Recipe(None, "fp8", None)
    assert (weight_only.input, weight_only.gradient) == (None, None)
    assert Recipe("fp8", "fp8", "fp8", stochastic=1, hadamard=8).stochastic is True
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.hadamard = 8


def test_the_presets_are_the_published_recipes_and_print_as_their_names():
    rows, groups, squares = (db.Scheme("e4m3", block, "e8m0") for block in (-1, 128, (128, 128)))
    published = {
        "fp8": Recipe("e4m3", "e4m3", "e5m2"),
        "fp8_row": Recipe(rows, rows, rows),
        "fp8_block": Recipe(groups, squares, groups),
        "mxfp8": Recipe(*["mxfp8"] * 3),
        "nvfp4": Recipe("nvfp4", SQUARE_NVFP4, "nvfp4", True, 16),
    }
    for name, recipe in published.items():
        assert as_recipe(f" {name.upper().replace('_', '-')}") == recipe and str(recipe) == name
    assert as_recipe(QAT) is QAT and str(QAT) == repr(QAT)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Recipe(None, "fp8", "fp8"), "an input scheme unless gradient=None"),
        (lambda: Recipe("fp8", None, None), "needs a weight scheme"),
        (lambda: Recipe("fp8", "fp8", None, stochastic=True), "gradient is None"),
        (lambda: Recipe("fp8", "fp8", None, hadamard=16), "gradient is None"),
        (lambda: Recipe("fp8", "fp8", "fp8", hadamard=12), "power of two"),
        (lambda: as_recipe("mxpf8"), "Unknown recipe 'mxpf8'. Did you mean 'mxfp8'"),
        (lambda: as_recipe("FP8-delayed"), "Delayed scaling"),
        (lambda: as_recipe(8), "A recipe is a name or a training.Recipe, not 8"),
    ],
)
def test_a_bad_recipe_is_refused(make, message):
    with pytest.raises(db.ArgumentError, match=message):
        make()


def test_a_pickle_holds_plain_values_and_another_version_is_refused():
    state = QAT.__getstate__()
    assert (state["version"], state["weight"]["block"], state["gradient"]) == (1, (16,), None)
    assert b"dtype_bridge.training.recipes" not in pickle.dumps(QAT)
    for version in 0, 2:
        with pytest.raises(db.ArgumentError, match=f"stored in format {version}"):
            Recipe.__new__(Recipe).__setstate__(state | {"version": version})
