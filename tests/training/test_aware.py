import pytest
import torch
from families import TOKENS
from torchao_training import distance, three_products
from training_steps import QAT, gradients, in_recipe, llama, operands

import dtype_bridge as db
from dtype_bridge import checkpoints, models, training


def test_quantization_aware_gradients_are_those_of_the_rounded_operands():
    x, w, dy = operands()
    left, right = (db.quantize(t, "nvfp4").dequantize() for t in (x, w))
    expected = left @ right.T, dy @ right, dy.T @ left
    assert max(map(distance, three_products(in_recipe(QAT), x, w, dy), expected)) < 1e-6


def tuned_logits(model):
    optimizer, first_loss = torch.optim.Adam(model.parameters()), model(TOKENS, labels=TOKENS).loss
    for _ in range(5):
        gradients(model)
        optimizer.step()
    output = model(TOKENS, labels=TOKENS)
    assert output.loss < 0.8 * first_loss
    return output.logits


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("inputs", "weights"), [("mxfp4", "mxfp4"), (None, "nvfp4"), (None, "int4_group")]
)
def test_quantization_aware_training_gives_a_checkpoint_with_its_forward_values(
    inputs, weights, tmp_path
):
    model = training.convert(llama(), training.Recipe(inputs, weights, None), skip="lm_head")
    logits = tuned_logits(model)
    models.convert(model, weights, activations=inputs, skip="lm_head")
    checkpoints.save(model, tmp_path / "tuned")
    torch.testing.assert_close(
        checkpoints.from_pretrained(tmp_path / "tuned")(TOKENS).logits, logits
    )
    assert "recipe" not in repr(models.restore(model))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"rotate": 32, "scale_rule": "search"}])
def test_training_for_a_calibrated_plan_keeps_its_static_scales(options, tmp_path):
    model = llama()
    plan = models.plan(model, "nvfp4", activations="nvfp4", skip="lm_head", **options)
    plan = models.calibrate(model, plan, [TOKENS])
    logits = tuned_logits(training.convert(model, plan))
    checkpoints.save(models.convert(training.restore(model), plan), tmp_path / "tuned")
    torch.testing.assert_close(
        checkpoints.from_pretrained(tmp_path / "tuned")(TOKENS).logits, logits
    )
