"""Between a model's stacks of experts and the matrices that a checkpoint has for each expert."""

import pytest
import torch
from families import TOKENS, experts_of, mixture
from networks import held_bytes
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8", db.Scheme("e4m3", (96, 128))], ids=str)
def test_a_gate_and_up_with_scales_of_their_own_are_stacked_exactly(tmp_path, scheme):
    model = mixture("Qwen3Moe")
    model.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning) if scheme != "fp8" else torch.no_grad():
        checkpoints.convert(tmp_path / "source", tmp_path / "out", scheme, share_fused=False)
    written = checkpoints.open(tmp_path / "out")
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    names = [
        [f"model.layers.0.mlp.experts.{n}.{p}_proj.weight" for p in ("gate", "up")]
        for n in range(4)
    ]
    expected = torch.stack(
        [torch.cat([written[name].dequantize() for name in pair]) for pair in names]
    )
    assert torch.equal(experts_of(loaded).gate_up_proj, expected)
    assert held_bytes(experts_of(loaded)) < 0.3 * held_bytes(experts_of(model))
    logits = loaded(TOKENS).logits
    with pytest.warns(UserWarning) if scheme != "fp8" else torch.no_grad():
        checkpoints.save(loaded, tmp_path / "again")
    assert_close(checkpoints.from_pretrained(tmp_path / "again")(TOKENS).logits, logits)
    assert_close(models.restore(loaded)(TOKENS).logits, logits, rtol=1e-4, atol=1e-5)
