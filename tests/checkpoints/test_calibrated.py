"""`convert --calibrate` changes the rounding and the input scales, and nothing else."""

import copy

import pytest
import torch
import transformers as tf
from families import mixture
from networks import llama
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.randint(60, (1, 60), generator=torch.Generator().manual_seed(0))


def stored(model, folder):
    """The model with a tokenizer whose words are their own numbers, and a text of TOKENS."""
    model.save_pretrained(folder)
    tokenizer = Tokenizer(WordLevel({str(n): n for n in range(60)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "text").write_text(" ".join(map(str, TOKENS[0].tolist())))
    return folder


def convert(source, folder, scheme, **options):
    checkpoints.convert(source, folder, scheme, calibration=source / "text", **options)
    return checkpoints.open(folder)


def outline(folder):
    return {n: (t.dtype, t.shape) for n, t in load_file(folder / "model.safetensors").items()}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Mixtral", "Llama4", "GptOss"])
def test_it_runs_gptq_as_models_convert_does(tmp_path, family):
    source = stored(model := mixture(family), tmp_path / "source")
    skip = "self_attn" if family == "GptOss" else "q_proj"  # gpt-oss's layout holds only experts.
    convert(source, tmp_path / "out", "mxfp4", skip=[skip])
    nearest = models.convert(copy.deepcopy(model), "mxfp4", skip=[skip, "lm_head"])
    models.convert(model, "mxfp4", skip=[skip, "lm_head"], batches=[TOKENS])
    expected, loaded = model(TOKENS).logits, checkpoints.from_pretrained(tmp_path / "out")
    errors = [(m(TOKENS).logits - expected).norm() for m in (loaded, nearest)]
    assert errors[0] < errors[1] / 10


@pytest.mark.parametrize(
    ("family", "skip"), [("Mixtral", ["block_sparse_moe"]), ("GraniteMoe", ["experts"])]
)
def test_it_writes_the_same_tensors_and_leaves_the_same_ones_exact(tmp_path, family, skip):
    source = stored(mixture(family), tmp_path / "source")
    extra = {"model.layers.0.self_attn.k_scale": torch.ones(()), "mtp.fc.weight": torch.ones(8, 32)}
    unquantized = load_file(source / "model.safetensors") | extra
    save_file(unquantized, source / "model.safetensors")
    checkpoints.convert(
        source, tmp_path / "plain", "fp8_row", [*skip, "mtp"]
    )  # No text reaches it.
    written = convert(source, tmp_path / "out", "fp8_row", skip=skip)
    assert outline(tmp_path / "out") == outline(tmp_path / "plain")
    kept = [name for name in written if isinstance(written[name], torch.Tensor)]
    assert any("moe" in name for name in kept)
    assert all(torch.equal(written[name], unquantized[name]) for name in kept)
    report = verify(tmp_path / "out")
    assert report.status == "right" and "model.layers.0.self_attn.k_scale" in report.unused


def test_a_skipped_layer_of_a_quantized_source_stays_quantized(tmp_path):
    checkpoints.convert(stored(llama(), tmp_path / "unquantized"), tmp_path / "fp8", "fp8_row")
    (tmp_path / "unquantized/text").rename(tmp_path / "fp8/text")
    written = convert(tmp_path / "fp8", tmp_path / "out", "nvfp4", skip=["mlp"])
    layers = "mlp.up_proj", "self_attn.o_proj"
    assert [written[f"model.layers.0.{n}.weight"].scheme.name for n in layers] == [
        "fp8_row",
        "nvfp4",
    ]


def test_static_input_scales_come_from_the_text(tmp_path):
    source = stored(model := llama(), tmp_path / "source")
    written = convert(source, tmp_path / "out", "nvfp4", activations="nvfp4")
    x = model.model.layers[0].input_layernorm(model.model.embed_tokens(TOKENS))
    scale = written["model.layers.0.self_attn.q_proj.input_global_scale"]
    assert float(scale) == pytest.approx(6 * 448 / float(x.detach().abs().max()))
    assert verify(tmp_path / "out").status == "right"


def test_what_cannot_be_calibrated_is_refused(tmp_path):
    source = stored(llama(), tmp_path / "source")
    with pytest.raises(ValueError, match="is for a scheme"):
        convert(source, tmp_path / "out", "bf16")
    (source / "text").write_text("1 2 3", encoding="utf-16-le")
    with pytest.raises(checkpoints.CheckpointError, match="not UTF-8"):
        convert(source, tmp_path / "out", "nvfp4")
