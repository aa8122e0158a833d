"""What each stored tensor of a checkpoint becomes: it is quantized, cast or copied."""

import pytest
import torch
from checkpoint_cases import weight_values
from families import experts_of, mixture
from files import fp8, written
from helpers import sqnr
from networks import mlp

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_plans_compute_reaches_the_loaded_model_and_outlasts_a_skip(tmp_path):
    model, x = mlp(), torch.randn(8, 64)
    plan = models.plan(model, "int8_row", compute="bf16")
    checkpoints.save(model, tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "a", plan)
    assert torch.equal(checkpoints.load(mlp(), tmp_path / "a")(x), models.convert(model, plan)(x))
    checkpoints.convert(tmp_path / "a", tmp_path / "b", "fp8_row", skip=["0"])
    assert torch.equal(checkpoints.load(mlp(), tmp_path / "b")[0](x), model[0](x))


def test_llama_4s_experts_are_stacked_again_when_they_are_dequantized(tmp_path):
    checkpoints.save(model := models.convert(mixture("Llama4"), "fp8_row"), tmp_path / "quantized")
    checkpoints.convert(tmp_path / "quantized", tmp_path / "unquantized", "float32")
    theirs = type(model).from_pretrained(tmp_path / "unquantized")
    assert torch.equal(experts_of(theirs).gate_up_proj, experts_of(model).gate_up_proj)


@pytest.mark.parametrize("target", ["float16", "fp8_row"])
def test_fp8_with_no_scales_is_converted(tmp_path, target):
    (source := tmp_path / "source").mkdir()
    checkpoints.convert(
        written(source, {"fc.weight": (codes := fp8(8, 32))}), tmp_path / "out", target
    )
    assert checkpoints.open(tmp_path / "out")["fc.weight"].dtype.itemsize == 2
    assert sqnr(codes.float(), weight_values(tmp_path / "out").float()) > 25
