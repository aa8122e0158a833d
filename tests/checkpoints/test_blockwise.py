"""Calibrating a checkpoint block by block: its result, its memory, its data and its resuming."""

import copy
import json

import pytest
import torch
import transformers as tf
from families import mixture
from files import contents
from helpers import python_with_peak, sqnr
from networks import llama
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints.stage_files import StageFiles
from dtype_bridge.cli.app import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WINDOWS = list(torch.randint(3, 90, (3, 1, 40), generator=torch.Generator().manual_seed(0)))
WORDS = ["<pad>", "<s>", "</s>", "?", "user", "assistant", "red", "green", "blue", "messages"]
SMALL = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}


def causal(family, **options):
    config = tf.AutoConfig.for_model(family, **SMALL | HEADS | options)
    return tf.AutoModelForCausalLM.from_config(config)


FAMILIES = {
    "llama": lambda: causal("llama"),
    "gemma3, with two kinds of mask": lambda: causal(
        "gemma3_text",
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_hidden_layers=4,
    ),
    "gemma4, whose layers share keys": lambda: causal(
        "gemma4_text",
        layer_types=["full_attention"] * 3,
        num_kv_shared_layers=1,
        global_head_dim=32,
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=96,
    ),
    "opt": lambda: causal("opt", ffn_dim=64),
    "bert": lambda: tf.BertModel(tf.BertConfig(**SMALL, num_attention_heads=2)),
    "albert, which repeats a block": lambda: tf.AlbertModel(
        tf.AlbertConfig(**SMALL, num_attention_heads=2, embedding_size=32)
    ),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(vocab_size=96, d_model=64, d_ff=64, d_kv=32, num_layers=2, num_heads=2)
    ),
    "qwen3_moe": lambda: mixture("Qwen3Moe"),
}


def keywords(model, tokens):
    names = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return dict.fromkeys(names, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_what_calibrating_the_whole_model_gives(tmp_path, family, smooth):
    model = FAMILIES[family]().eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "source")
    checkpoints.convert(
        tmp_path / "source", tmp_path / "out", "mxfp4", calibration=WINDOWS, smooth=smooth
    )
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    left = [
        name
        for name, layer in loaded.named_modules()
        if "Converted" not in type(layer).__name__ and hasattr(layer, "weight")
    ]

    batches = [keywords(model, window) for window in WINDOWS]
    exact = model(**batches[0])[0]
    models.convert(
        model, "mxfp4", skip=[f"re:^{name}$" for name in left], batches=batches, smooth=smooth
    )
    expected = model(**batches[0])[0]
    assert sqnr(expected, loaded(**batches[0])[0]) > sqnr(exact, expected) + 10


@pytest.mark.slow
def test_peak_memory_grows_by_a_small_part_of_the_weights_added(tmp_path, monkeypatch):
    # glibc otherwise moves this threshold as it runs, and keeps some 50 MB more in one run than
    # in the next. That is several times the growth that is allowed here.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(128 * 1024))
    peaks, sizes = [], []
    for layers in (2, 14):
        folder = tmp_path / str(layers)
        llama(hidden_size=256, intermediate_size=2048, num_hidden_layers=layers).save_pretrained(
            folder
        )
        sizes.append((folder / "model.safetensors").stat().st_size)
        printed = python_with_peak(f"""
            import torch, transformers
            from dtype_bridge import checkpoints
            torch.set_num_threads(1)
            transformers.LlamaForCausalLM
            work = lambda: checkpoints.convert(
                "{folder}", "{folder}-out", "int8_row", calibration=[torch.arange(64)]
            )
            print(peak_bytes_of(work))
        """)
        peaks.append(int(printed))
    assert peaks[1] - peaks[0] < 0.15 * (sizes[1] - sizes[0])


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_files(tmp_path, monkeypatch):
    llama(num_hidden_layers=3).save_pretrained(tmp_path / "source")
    write = StageFiles.__setitem__

    def convert(name, windows=WINDOWS):
        options = {"activations": "nvfp4", "smooth": True, "kv_cache": "fp8"}
        return checkpoints.convert(
            tmp_path / "source", tmp_path / name, "nvfp4", calibration=windows, **options
        )

    def stopping(results, block, result):
        if block.endswith("2"):
            raise KeyboardInterrupt
        write(results, block, result)

    with monkeypatch.context() as patch:
        patch.setattr(StageFiles, "__setitem__", stopping)
        for name in "resumed", "other data":
            with pytest.raises(KeyboardInterrupt):
                convert(name)
    assert not (tmp_path / "resumed/config.json").exists()
    assert (convert("resumed").resumed_blocks, convert("whole").resumed_blocks) == (2, 0)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")
    assert convert("other data", WINDOWS[:2]).resumed_blocks == 0
    assert {path.name for path in tmp_path.rglob("*")} == {
        "source",
        "resumed",
        "whole",
        "other data",
        *contents(tmp_path / "whole"),
    }


def with_tokenizer(model, folder):
    core = Tokenizer(WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (
        "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s>{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def windows_seen():
    """The distinct rows of tokens that any embedding is given, as text."""
    seen = set()

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            seen.update(" ".join(WORDS[token] for token in row) for row in inputs[0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield seen


CHAT = [{"role": "user", "content": "red green"}, {"role": "assistant", "content": "blue"}]
SHAREGPT = [{"from": "human", "value": "red green"}, {"from": "gpt", "value": "blue"}]
TEMPLATED = {"<s> user red green </s> <s> assistant blue </s>"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "length", "expected"),
    [
        ("chats.jsonl", json.dumps({"messages": CHAT}) + "\r\n\r\n", None, TEMPLATED),
        ("chats.txt", "\ufeff" + json.dumps({"messages": CHAT}), None, TEMPLATED),
        ("chats.json", json.dumps([{"conversations": SHAREGPT}], indent=2), None, TEMPLATED),
        ("texts.jsonl", '{"text": "red"}\n{"text": "blue"}', None, {"<s> red", "<s> blue"}),
        ("prose.txt", "red green blue red", 3, {"<s> red green", "<s> blue red"}),
        (
            "padded.jsonl",
            '{"input_ids": [0, 6, 7], "attention_mask": [0, 1, 1]}',
            None,
            {"red green"},
        ),
    ],
)
def test_the_model_sees_the_data_as_it_will_be_served(
    tmp_path, windows_seen, name, text, length, expected
):
    source = with_tokenizer(llama(), tmp_path / "source")
    (tmp_path / name).write_text(text)
    with pytest.warns(UserWarning, match=r"only \d+ tokens"):
        checkpoints.convert(
            source, tmp_path / "out", "fp8", calibration=tmp_path / name, length=length
        )
    assert windows_seen == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": ["some text"]}, "has no tokenizer"),
        ({"calibration": [{"title": "?"}]}, "no messages, text, prompt or input_ids"),
        ({"calibration": [[1000]]}, "outside the model's 96"),
        ({"calibration": []}, "holds no text"),
        ({"calibration": "missing"}, "no file or folder missing"),
        ({"calibration": WINDOWS, "samples": 0}, "samples is a whole number"),
        ({"calibration": WINDOWS, "device": "cuda:99"}, "no device cuda:99"),
        ({"smooth": True}, "needs data"),
        ({"kv_cache": "fp8"}, "(?i)calibrat"),
    ],
)
def test_bad_data_is_refused_before_anything_is_written(tmp_path, options, message):
    llama().save_pretrained(tmp_path / "source")
    with pytest.raises(ValueError, match=message):
        checkpoints.convert(tmp_path / "source", tmp_path / "out", "fp8", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def test_a_vision_tower_stays_unquantized_and_the_report_names_it(tmp_path, capsys):
    vision = SMALL | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    config = tf.Gemma3Config(
        text_config=SMALL | HEADS, vision_config=vision | {"patch_size": 14}, mm_tokens_per_image=4
    )
    source = with_tokenizer(tf.Gemma3ForConditionalGeneration(config), tmp_path / "source")
    (tmp_path / "text").write_text("red green blue " * 50)
    options = [
        "--to",
        "nvfp4",
        "--activations",
        "nvfp4",
        "--smooth",
        "--samples",
        "2",
        "--length",
        "20",
        "--device",
        "cpu",
    ]
    assert (
        command("convert", source, tmp_path / "out", "--calibrate", tmp_path / "text", *options)
        == 0
    )
    printed = capsys.readouterr()
    assert "40 tokens in 2 samples" in printed.out and "vision_tower" in printed.out
    assert "Calibrated model.language_model.layers.2" in printed.err
    quantized = checkpoints.open(tmp_path / "out")._quantized
    assert len(quantized) == 21 and not any("vision" in name for name in quantized)


def test_a_saved_plan_converts_a_checkpoint_as_it_converts_the_model(tmp_path):
    model = llama(tied=False)
    model.save_pretrained(tmp_path / "source")
    plan = models.plan(model, "nvfp4", "lm_head", {"down_proj": "fp8_row"}, "fp8", kv_cache="fp8")
    plan = models.calibrate(model, plan, WINDOWS, operators=False)
    plan.save(tmp_path / "plan.json")
    assert (
        command("convert", tmp_path / "source", tmp_path / "out", "--plan", tmp_path / "plan.json")
        == 0
    )
    expected = models.convert(model, plan)(WINDOWS[0]).logits
    torch.testing.assert_close(
        checkpoints.from_pretrained(tmp_path / "out")(WINDOWS[0]).logits, expected
    )


@pytest.mark.parametrize(
    "name",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "W4A8",
        "W4AFP8",
        "FP8_DYNAMIC",
        "NVFP4A16",
        "MXFP4A16",
        "MXFP8A16",
    ],
)
def test_llm_compressors_names_mean_what_they_mean_there(tmp_path, name):
    from compressed_tensors.quantization import preset_name_to_scheme

    llama().save_pretrained(tmp_path / "source")
    assert command("convert", tmp_path / "source", tmp_path / "out", "--to", name) == 0
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    (ours,) = config["config_groups"].values()
    theirs = preset_name_to_scheme(name, ["Linear"]).model_dump()
    fields = "num_bits", "type", "strategy", "group_size", "symmetric", "dynamic"
    for role in "weights", "input_activations":
        described = [
            group.get(role) and [group[role].get(field) for field in fields]
            for group in (ours, theirs)
        ]
        assert described[0] == described[1]


def test_a_rotation_is_written_as_compressed_tensors_applies_it(tmp_path):
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    original = llama(tied=False).requires_grad_(False)
    original.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match="transformers"):
        checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", rotate=32)
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    assert sqnr(original(WINDOWS[0]).logits, loaded(WINDOWS[0]).logits) > 35

    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    theirs = copy.deepcopy(original)
    apply_transform_config(theirs, TransformConfig.model_validate(config["transform_config"]))
    for name in "self_attn.q_proj", "mlp.down_proj":
        layer, ours = (model.get_submodule(f"model.layers.1.{name}") for model in (theirs, loaded))
        assert sqnr(layer.weight, models.quantized_weight(ours).dequantize()) > 35
    torch.testing.assert_close(theirs(WINDOWS[0]).logits, original(WINDOWS[0]).logits)


def test_the_kv_caches_scales_are_made_applied_and_kept(tmp_path):
    model = llama().requires_grad_(False)
    model.save_pretrained(tmp_path / "source")
    checkpoints.convert(
        tmp_path / "source", tmp_path / "a", "fp8_row", kv_cache="fp8", calibration=WINDOWS
    )
    exact = model(torch.cat(WINDOWS)).past_key_values.layers[1]
    checkpoints.convert(tmp_path / "a", tmp_path / "b", "int8_row")
    checkpoints.save(checkpoints.from_pretrained(tmp_path / "b"), tmp_path / "c")

    config = json.loads((tmp_path / "c/config.json").read_text())["quantization_config"]
    assert config["kv_cache_scheme"]["num_bits"] == 8
    cached = checkpoints.from_pretrained(tmp_path / "c")(WINDOWS[0]).past_key_values.layers[1]
    for letter, name in ("k", "keys"), ("v", "values"):
        scale = checkpoints.open(tmp_path / "c")[f"model.layers.1.self_attn.{letter}_scale"]
        assert float(scale) == pytest.approx(float(getattr(exact, name).abs().max()) / 448, 1e-5)
        codes = getattr(cached, name) / scale
        torch.testing.assert_close(codes, codes.to(torch.float8_e4m3fn).float())


def test_a_shared_global_scale_leaves_gptq_room_to_raise_a_blocks_scale(tmp_path):
    model = causal("llama", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "nvfp4", calibration=WINDOWS)
    attention, stored = model.model.layers[0].self_attn, checkpoints.open(tmp_path / "out")
    fused = attention.q_proj, attention.k_proj, attention.v_proj
    amax = max(layer.weight.abs().max().item() for layer in fused)
    for name in "qkv":
        q = stored[f"model.layers.0.self_attn.{name}_proj.weight"]
        assert q.global_scale.item() == pytest.approx(1.5 * amax / (6 * 448))
