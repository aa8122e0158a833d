"""What transformers misreads in a compressed-tensors checkpoint, and how it is kept from that."""

import pytest
import transformers as tf
from checkpoint_cases import converted, gpt2, t5
from families import TOKENS, mixture
from helpers import sqnr
from networks import held_bytes, llama

from dtype_bridge import checkpoints, models
from dtype_bridge.integrations.transformers import DTypeBridgeConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("make", "scheme", "options"),
    [
        (llama, "int8_row", {"rotate": 32}),
        (lambda: mixture("Qwen3Moe"), "nvfp4", {}),
        (lambda: mixture("Mixtral"), "W8A8", {}),
        (lambda: mixture("GraniteMoe"), "int4_group", {"for_vllm": True}),
        (gpt2, "nvfp4", {}),
        (gpt2, "fp8_row", {}),
    ],
    ids=["rotation", "nvfp4 experts", "int8 experts", "for vLLM", "packed Conv1D", "Conv1D"],
)
def test_what_it_would_misread_makes_it_raise_and_name_our_loader(tmp_path, make, scheme, options):
    model = make()
    out = converted(model, tmp_path, scheme, **options)
    with pytest.raises(ValueError, match="use dtype_bridge.checkpoints.from_pretrained"):
        tf.AutoModelForCausalLM.from_pretrained(out)
    assert tf.AutoConfig.from_pretrained(out).model_type == model.config.model_type

    options.pop("for_vllm", None)
    expected = models.convert(model, scheme, skip=["lm_head"], **options)
    through_config = type(model).from_pretrained(out, quantization_config=DTypeBridgeConfig())
    for loaded in checkpoints.from_pretrained(out), through_config:
        assert sqnr(expected(TOKENS).logits, loaded(TOKENS).logits) > 100
        assert held_bytes(loaded) == pytest.approx(held_bytes(expected), rel=0.01)
    report = checkpoints.verify(out)
    assert (report.status, report.job) == ("unknown", "generate") and "raise" in report.cause


def test_an_encoder_in_several_schemes_is_refused(tmp_path):
    out = converted(t5(), tmp_path, "int8_row", overrides={"wo": "fp8_row", "wi": "fp8_row"})
    with pytest.raises(ValueError, match="dtype_bridge"):
        tf.AutoModelForSeq2SeqLM.from_pretrained(out)


def test_a_decoder_that_sentence_transformers_holds_is_dequantized_as_it_loads(tmp_path):
    (model := llama()).save_pretrained(tmp_path / "source")
    (tmp_path / "source/modules.json").write_text("[]")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "W8A8")
    loaded = tf.AutoModel.from_pretrained(tmp_path / "out")
    assert sqnr(model.model(TOKENS)[0], loaded.forward(TOKENS)[0]) > 30
