import pytest
import torch
from families import FAMILIES, TOKENS, experts_of, mixture
from files import written
from helpers import sqnr
from networks import held_bytes
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*only unquantized", "ignore:Stacked", "ignore:.*only MXFP4"
)
STACKED_ON_DISK = "GraniteMoe", "Gemma4", "GptOss"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme"),
    [*[(family, "fp8_row") for family in FAMILIES], ("GptOss", "mxfp4"), ("Llama4", "nvfp4"),
     ("Mixtral", "int4_group"), ("Qwen3Moe", "mxfp4")],
)  # fmt: skip
def test_transformers_and_we_load_the_experts_that_we_write(tmp_path, family, scheme):
    (model := mixture(family)).save_pretrained(tmp_path / "source")
    is_quantized = family not in STACKED_ON_DISK or scheme == "mxfp4"
    skip = [] if is_quantized else ["experts"]
    checkpoints.convert(tmp_path / "source", tmp_path / "converted", scheme, skip)
    checkpoints.save(models.convert(model, scheme), tmp_path / "saved")
    for folder in (tmp_path / "converted", tmp_path / "saved"):
        ours = checkpoints.from_pretrained(folder)
        theirs, loading_info = type(model).from_pretrained(folder, output_loading_info=True)
        assert not loading_info["missing_keys"] and not loading_info["unexpected_keys"]
        assert sqnr(ours(TOKENS).logits, theirs(TOKENS).logits) > 40
        if is_quantized:
            assert torch.equal(experts_of(ours).down_proj, experts_of(model).down_proj)
            assert held_bytes(experts_of(ours)) == held_bytes(experts_of(model))
    assert sqnr(model(TOKENS).logits, ours(TOKENS).logits) > 100


def test_mixtrals_experts_have_the_names_that_vllm_reads_and_static_input_scales(tmp_path):
    model = mixture("Mixtral")
    plan = models.calibrate(model, models.plan(model, "nvfp4", activations="nvfp4"), [TOKENS])
    with pytest.warns(UserWarning, match="cannot read nvfp4 experts"):
        checkpoints.save(models.convert(model, plan), tmp_path)
    written, stem = checkpoints.open(tmp_path), "model.layers.0.block_sparse_moe"
    scales = [
        [written[f"{stem}.experts.{n}.{w}.weight"].global_scale.item() for w in ("w1", "w3")]
        for n in range(4)
    ]
    assert all(gate == up for gate, up in scales) and len({gate for gate, _ in scales}) == 4
    assert f"{stem}.gate.weight" in written and f"{stem}.experts.3.w2.input_global_scale" in written
    assert sqnr(model(TOKENS).logits, checkpoints.from_pretrained(tmp_path)(TOKENS).logits) > 60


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


def test_llama_4s_experts_are_stacked_again_when_they_are_dequantized(tmp_path):
    checkpoints.save(model := models.convert(mixture("Llama4"), "fp8_row"), tmp_path / "quantized")
    checkpoints.convert(tmp_path / "quantized", tmp_path / "unquantized", "float32")
    theirs = type(model).from_pretrained(tmp_path / "unquantized")
    assert torch.equal(experts_of(theirs).gate_up_proj, experts_of(model).gate_up_proj)


def test_a_missing_expert_is_an_error(tmp_path):
    (model := mixture("Mixtral")).save_pretrained(tmp_path / "source")
    kept = {n: t for n, t in checkpoints.open(tmp_path / "source").items() if ".2.w3." not in n}
    with pytest.raises(checkpoints.CheckpointError, match="expert 2 is missing"):
        checkpoints.load(model, written(tmp_path, kept))
