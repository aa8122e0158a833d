"""What transformers misreads in a compressed-tensors checkpoint, and how it is kept from that."""

from types import SimpleNamespace

import pytest
import transformers as tf
from checkpoint_cases import converted, gpt2, group_of, t5
from families import TOKENS, experts_of, mixture
from helpers import sqnr
from networks import held_bytes, llama
from torch import nn

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints.readers.exported import Matrix
from dtype_bridge.checkpoints.readers.transformers_rules import (
    REFUSAL,
    _initializer_needs_packed_weights,
    adapt,
    cannot_stack,
    misread,
)
from dtype_bridge.integrations.transformers import DTypeBridgeConfig
from dtype_bridge.models.plans.disk_names import DiskNames

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def matrices_of(**groups):
    """Takes names with _ for the dots."""
    names = [name.replace("_", ".") for name in groups]
    return {
        name: Matrix(group, 8, 8, name) for name, group in zip(names, groups.values(), strict=True)
    }


STACKING = SimpleNamespace(has_stacks=True, model=nn.Module())


@pytest.mark.parametrize(
    ("group", "part"),
    [
        (group_of("fp8", "fp8"), None), (group_of("int8_row"), None),
        (group_of("int4_group"), None), (group_of("mxfp4"), None), (None, None),
        (group_of("int8_row", "int8_row"), "int8_row experts with quantized inputs"),
        (group_of("nvfp4"), "nvfp4 experts"), (group_of("uint8"), "uint8 experts"),
        (group_of("fp8_block"), "fp8_block experts"), (group_of("mxfp8"), "mxfp8 experts"),
    ],
)  # fmt: skip
def test_it_stacks_only_some_schemes_of_experts_rightly(group, part):
    matrices = matrices_of(experts_0_w1=group, experts_1_w1=group, fc=group_of("nvfp4"))
    assert misread(matrices, STACKING, False, False) == part
    for names in None, SimpleNamespace(has_stacks=False, model=nn.Module()):
        assert misread(matrices, names, False, False) is None


def test_it_misreads_rotations_conv1d_and_mixed_or_split_experts():
    mixed = matrices_of(experts_0_w1=group_of("fp8"), experts_1_w1=group_of("int8"))
    assert misread(mixed, STACKING, False, False) == "experts in several schemes"
    assert misread({}, None, True, False) == "quantized Conv1D layers"
    assert misread({}, None, False, True) == "this family's experts once they are quantized"
    assert (
        misread(matrices_of(fc=group_of("fp8", rotate=32)), None, False, False) == "rotated layers"
    )


@pytest.mark.parametrize(("family", "expected"), [("Mixtral", False), ("GraniteMoe", True)])
def test_it_joins_the_experts_of_only_some_families(family, expected):
    model = mixture(family)
    name = next(name for name, _ in model.named_parameters() if name.endswith("experts.down_proj"))
    others = [("lm_head.weight", model.lm_head), ("model.norm.weight", model.model.norm)]
    for splits_experts in False, True:
        names = DiskNames(model, splits_experts)
        assert cannot_stack(names, [*others, (name, experts_of(model))]) == expected
        assert not cannot_stack(names, others)


CAUSAL = {"architectures": ["ToyForCausalLM"]}


@pytest.mark.parametrize(
    ("config", "scheme", "is_wrapped", "need"),
    [
        (CAUSAL, "fp8", False, "none"),
        ({}, "fp8", False, "none"),
        ({"architectures": ["ToyLMHeadModel"]}, "fp8", False, "none"),
        (CAUSAL, "fp8", True, "always"),
        (CAUSAL | {"is_encoder_decoder": True}, "fp8", False, "always"),
        ({"architectures": ["ToyForConditionalGeneration"]}, "fp8", False, "always"),
        ({"architectures": ["ToyModel"]}, "fp8", False, "always"),
        ({"architectures": ["ToyForImageClassification"]}, "fp8", False, "some uses"),
        (CAUSAL | {"dtype": "float32"}, "mxfp8", False, "some uses"),
        (CAUSAL | {"dtype": "float16"}, "nvfp4", False, "some uses"),
        (CAUSAL | {"dtype": "bfloat16"}, "nvfp4", False, "none"),
        (CAUSAL | {"dtype": "float32"}, "fp8", False, "none"),
    ],
)
def test_it_is_told_to_dequantize_one_scheme_and_cannot_do_that_for_several(
    config, scheme, is_wrapped, need
):
    def adapted(**groups):
        block = {}
        matrices = matrices_of(**groups, plain=None, experts_0_w1=group_of("mxfp4"))
        return list(adapt(block, matrices, config, None, is_wrapped)), block

    assert adapted() == ([], {})
    assert adapted(a=group_of(scheme), b=group_of(scheme)) == (
        [],
        {} if need == "none" else {"dequantize": True},
    )
    notes, block = adapted(a=group_of(scheme), b=group_of("fp8_row"))
    assert block == ({"quantization_status": REFUSAL} if need == "always" else {})
    words = {
        "none": [],
        "always": ["cannot read this model in several"],
        "some uses": ["only through its own call"],
    }[need]
    assert all(word in note for word, note in zip(words, notes, strict=True))


def test_a_folder_that_it_misreads_is_refused_and_not_dequantized():
    block = {}
    (note,) = adapt(block, matrices_of(fc=group_of("fp8")), {}, "these", True)
    assert block == {"quantization_status": REFUSAL} and "cannot read these, so" in note


def test_an_initializer_that_reads_a_packed_weight_needs_it_dequantized():
    config = t5().config.to_dict() | {"architectures": ["T5ForConditionalGeneration"]}
    layer = "encoder.block.0.layer.0.SelfAttention.q"
    for scheme, name, expected in (
        ("int8_row", layer, True),
        ("fp8", layer, False),
        ("int8_row", "absent", False),
    ):
        matrices = {name: Matrix(group_of(scheme), 64, 64, name)}
        assert _initializer_needs_packed_weights(matrices, config) == expected
    block = {}
    assert not list(
        adapt(block, {"wte": Matrix(group_of("int8_row"), 8, 8, "wte", True)}, CAUSAL, None, False)
    )
    assert block == {"dequantize": True}


@pytest.mark.slow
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


def zamba():
    """Its first and last blocks share their attention and their MLP."""
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
    mamba = {"n_mamba_heads": 4, "mamba_d_state": 16, "chunk_size": 16}
    blocks = ["hybrid", "mamba", "hybrid"]
    config = tf.Zamba2Config(**sizes, **mamba, num_attention_heads=4, layers_block_type=blocks)
    return tf.Zamba2ForCausalLM(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "status"), [("fp8_row", "right"), ("int8_row", "unknown")])
def test_it_reads_a_weight_that_blocks_share_unless_it_is_packed(tmp_path, scheme, status):
    model = models.convert(zamba(), scheme, skip=["conv1d"])
    checkpoints.save(model, tmp_path / "out")
    assert checkpoints.verify(tmp_path / "out").status == status
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    assert sqnr(model(TOKENS).logits, loaded(TOKENS).logits) > 100
    if status == "unknown":
        with pytest.raises(ValueError, match=REFUSAL):
            tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.slow
def test_an_encoder_in_several_schemes_is_refused(tmp_path):
    out = converted(t5(), tmp_path, "int8_row", overrides={"wo": "fp8_row", "wi": "fp8_row"})
    with pytest.raises(ValueError, match="dtype_bridge"):
        tf.AutoModelForSeq2SeqLM.from_pretrained(out)


@pytest.mark.slow
def test_a_decoder_that_sentence_transformers_holds_is_dequantized_as_it_loads(tmp_path):
    (model := llama()).save_pretrained(tmp_path / "source")
    (tmp_path / "source/modules.json").write_text("[]")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "W8A8")
    loaded = tf.AutoModel.from_pretrained(tmp_path / "out")
    assert sqnr(model.model(TOKENS)[0], loaded.forward(TOKENS)[0]) > 30
