"""DTypeBridgeConfig in transformers, and in the libraries that build on it."""

import copy
import pickle

import peft
import processors
import pytest
import torch
import transformers as tf
from families import TOKENS
from files import contents
from helpers import assert_same_bits, sqnr
from networks import held_bytes, llama
from quantized_loading import load, sharded_llama
from ranks import bytes_on_this_rank, on_ranks, whole

from dtype_bridge import checkpoints, models
from dtype_bridge.integrations.transformers import DTypeBridgeConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture
def source(tmp_path):
    return sharded_llama(tmp_path / "source")


@pytest.mark.parametrize("scheme", ["nvfp4", "W8A8", "int4_group"])
def test_a_quantized_folder_stays_quantized(source, tmp_path, scheme):
    checkpoints.convert(source, tmp_path / "out", scheme)
    loaded, info = load(tmp_path / "out", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert_same_bits(loaded, checkpoints.from_pretrained(tmp_path / "out"))


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_device_map_that_spills_to_disk(source, tmp_path, is_quantized):
    expected = load(source, "nvfp4")
    expected.save_pretrained(tmp_path / "out")
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    device_map |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    arguments = [tmp_path / "out"] if is_quantized else [source, "nvfp4"]
    loaded = load(*arguments, device_map=device_map, offload_folder=tmp_path / "spill")
    assert all(parameter.is_meta for parameter in loaded.model.layers[1].parameters())
    assert torch.equal(loaded(TOKENS).logits, expected(TOKENS).logits)
    loaded.save_pretrained(tmp_path / "again")
    assert_same_bits(checkpoints.from_pretrained(tmp_path / "again"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(("scheme", "tied"), [("nvfp4", False), ("int8_row", True)])
@on_ranks(2)
def test_tensor_parallelism(tmp_path, scheme, tied, is_quantized):
    model = llama(tied)
    if not is_quantized:
        model.save_pretrained(tmp_path)
    models.convert(model, scheme)
    if is_quantized:
        model.save_pretrained(tmp_path)
    torch.distributed.barrier()
    arguments = [] if is_quantized else [scheme]
    loaded = load(tmp_path, *arguments, tp_plan="auto", tp_size=2)
    assert bytes_on_this_rank(loaded) < 0.7 * held_bytes(model)
    assert sqnr(model(TOKENS).logits, whole(loaded(TOKENS).logits)) > 100


def test_a_pipeline(source):
    options = {"quantization_config": DTypeBridgeConfig("int8_row")}
    generator = tf.pipeline("text-generation", source, model_kwargs=options)
    assert models.quantized_weight(generator.model.lm_head).scheme.name == "int8_row"
    assert generator("user", max_new_tokens=2)[0]["generated_text"].startswith("user")


def test_save_pretrained_writes_what_save_writes(source, tmp_path):
    model = load(source, "nvfp4")
    checkpoints.save(model, tmp_path / "saved")
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        each.save_pretrained(tmp_path / "pretrained")
        assert contents(tmp_path / "pretrained") == contents(tmp_path / "saved")
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    with pytest.raises(checkpoints.CheckpointError, match="variant='fp16'"):
        model.save_pretrained(tmp_path / "variant", variant="fp16")
    models.restore(model).save_pretrained(tmp_path / "restored")
    assert "quantization_config" not in (tmp_path / "restored/config.json").read_text()


def trained(model, folder, steps, resume=None):
    arguments = tf.TrainingArguments(
        folder, max_steps=steps, save_steps=2, learning_rate=1e-2, lr_scheduler_type="constant",
        per_device_train_batch_size=2, use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    tf.Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("has_adapter", [True, False])
def test_the_trainer_saves_checkpoints_and_resumes(source, tmp_path, has_adapter):
    def fresh():
        torch.manual_seed(0)
        model = load(source, "nvfp4")
        if not has_adapter:
            return model
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))

    before = fresh()(TOKENS, labels=TOKENS).loss
    at_once = trained(fresh(), tmp_path / "run", steps=4)
    assert at_once(TOKENS, labels=TOKENS).loss < before
    resumed = trained(fresh(), tmp_path / "again", 4, resume=str(tmp_path / "run/checkpoint-2"))
    assert sqnr(at_once(TOKENS).logits, resumed(TOKENS).logits) > 80
    if not has_adapter:
        stored = checkpoints.from_pretrained(tmp_path / "run/checkpoint-4")
        assert torch.equal(stored(TOKENS).logits, at_once(TOKENS).logits)


@pytest.mark.slow
def test_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    words = {
        word: index
        for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "user", "tool"])
    }
    bert = tf.BertModel(tf.BertConfig(**SIZES, vocab_size=96))
    processors.saved(tmp_path / "source", bert, tf.BertTokenizer(vocab=words))
    options = {"quantization_config": DTypeBridgeConfig("nvfp4")}
    model = SentenceTransformer(str(tmp_path / "source"), device="cpu", model_kwargs=options)
    plain = SentenceTransformer(str(tmp_path / "source"), device="cpu")
    assert held_bytes(model) < held_bytes(plain)
    expected = model.encode("user tool", convert_to_tensor=True)
    assert torch.equal(
        expected, models.convert(plain, "nvfp4").encode("user tool", convert_to_tensor=True)
    )
    model.save(str(tmp_path / "own"))
    checkpoints.save(plain, tmp_path / "ours")
    for folder in "own", "ours":
        assert checkpoints.open(tmp_path / folder)._quantized
        for options in {}, {"quantization_config": DTypeBridgeConfig()}:
            loaded = SentenceTransformer(str(tmp_path / folder), device="cpu", model_kwargs=options)
            assert sqnr(expected, loaded.encode("user tool", convert_to_tensor=True)) > 50
