"""The tensors that a folder gets, as its readers want them, and its quantization_config."""

import pytest
import torch
import transformers
from families import FAMILIES, TOKENS, experts_of, mixture
from helpers import sqnr
from networks import held_bytes

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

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


def test_transformers_finds_the_scales_of_layers_that_it_renames(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "image_size": 32}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(num_hidden_layers=1, **sizes)
    ).eval()
    model.save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", ["patch_embeddings"])
    theirs, x = type(model).from_pretrained(tmp_path / "out"), torch.randn(4, 3, 32, 32)
    assert sqnr(model(x).logits, theirs(x).logits) > 30
