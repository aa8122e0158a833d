"""Sets up the calibration of a checkpoint, which holds one block in memory at a time."""

import copy
import dataclasses
import gc
import json
import logging
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import soundfile
import torch
import transformers as tf
from checkpoint_cases import (
    PROMPT,
    WINDOWS,
    command,
    generated_image,
    saved,
    small_llama,
    small_mixtral,
    source_in,
)
from families import mixture
from helpers import python_with_peak, sqnr
from networks import llama, stable_diffusion
from processors import llava, picture, tone, vit, whisper
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel
from torch import nn

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError, calibration, verify
from dtype_bridge.checkpoints.calibration import (
    CalibrationReport,
    FolderCalibration,
    _device_to_use,
    _fixed_parameters,
)
from dtype_bridge.checkpoints.planning import plan_of
from dtype_bridge.models.calibration.data.samples import CalibrationData
from dtype_bridge.models.plans.plan import PlanOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("report", "text"),
    [
        (CalibrationReport(1200, 0, 0, ()), "Calibrated on 1,200 samples."),
        (
            CalibrationReport(3, 4000, 2, ("a", "b")),
            "Calibrated on 4,000 tokens in 3 samples.\nAn earlier run had finished 2 blocks.\n"
            "Not reached, and left unquantized: a, b.",
        ),
    ],
)
def test_a_report_says_only_what_happened(report, text):
    assert str(report) == text
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.samples = 0


def pretend_gpus(monkeypatch, count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    for module in torch.cuda, torch.accelerator:
        monkeypatch.setattr(module, "device_count", lambda: count)

    def current_accelerator(check_available):
        return None if check_available and not count else torch.device("cuda")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", current_accelerator)


@pytest.mark.parametrize(
    ("count", "given", "local_rank", "used"),
    [
        (0, None, None, "cpu"), (3, "cpu", None, "cpu"), (3, None, None, "cuda:1"),
        (3, None, "5", "cuda:2"), (3, "cuda:2", "0", "cuda:2"), (1, "cuda", None, "cuda"),
    ],
)  # fmt: skip
def test_the_device_is_the_named_one_or_this_ranks_gpu(monkeypatch, count, given, local_rank, used):
    pretend_gpus(monkeypatch, count)
    if local_rank:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert _device_to_use(given) == torch.device(used)


@pytest.mark.parametrize(
    ("count", "device"), [(0, "cuda"), (3, "cuda:3"), (3, "cuda:4"), (3, "xpu")]
)
def test_a_device_that_is_not_there_is_refused(monkeypatch, count, device):
    pretend_gpus(monkeypatch, count)
    with pytest.raises(CheckpointError, match=f"no device {device} to"):
        _device_to_use(device)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"_class_name": "UNet"}, "calibrated in memory"),
        ({"vocab_size": 41}, "do not have its config's shapes"),
    ],
)
def test_only_a_transformers_model_of_the_right_shapes_is_calibrated(tmp_path, config, message):
    with pytest.raises(CheckpointError, match=message):
        FolderCalibration(source_in(saved(small_llama(), tmp_path), **config), None, "cpu")


@pytest.mark.parametrize(
    ("parameters", "dtype"),
    [(10**4, torch.float32), (2 * 10**9, torch.float32), (2 * 10**9 + 1, torch.float16)],
)
def test_a_cpu_runs_up_to_two_billion_parameters_in_float32(
    tmp_path, monkeypatch, parameters, dtype
):
    model = nn.Linear(parameters, 1, bias=False, device="meta", dtype=torch.float16)
    model.config = SimpleNamespace()
    monkeypatch.setattr(calibration, "blank_model", lambda *_: model)
    monkeypatch.setattr(calibration, "samples_for", lambda *_: [])
    FolderCalibration(source_in(saved(small_llama(), tmp_path)), None, "cpu")
    assert model.weight.dtype == dtype


def test_smoothing_cannot_change_stacks_tied_weights_or_codes_that_are_kept(tmp_path):
    saved(
        small_mixtral(tie_word_embeddings=True),
        tmp_path,
        "fp8_row",
        skip=["experts", "q_proj", "k_proj", "v_proj"],
    )
    source = source_in(tmp_path)
    always = {"model.embed_tokens.weight", "lm_head.weight"}
    always |= {f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    assert _fixed_parameters(source, plan_of(source, "int8_row", PlanOptions())) == always
    skipping = plan_of(source, "int8_row", PlanOptions(skip="o_proj"))
    assert _fixed_parameters(source, skipping) == always | {
        "model.layers.0.self_attn.o_proj.weight"
    }


def test_a_report_counts_the_samples_and_their_tokens(tmp_path):
    source = saved(small_llama(vocab_size=96), tmp_path / "source")
    report = checkpoints.convert(source, tmp_path / "out", "int8_row", calibration=WINDOWS)
    assert report == CalibrationReport(samples=3, tokens=120, resumed_blocks=0, unreached=())


def test_a_jobs_digest_changes_with_its_options_its_samples_and_its_weights(tmp_path):
    def digest(folder, job, tokens):
        data = CalibrationData(tokens, None, None, None)
        return FolderCalibration(source_in(tmp_path / folder), data, "cpu")._digest(job)

    saved(small_llama(), tmp_path / "a"), saved(small_llama(), tmp_path / "b")
    jobs = [("a", "x", PROMPT), ("b", "x", PROMPT), ("a", "y", PROMPT), ("a", "x", PROMPT + 1)]
    digests = [digest(*job) for job in jobs]
    assert len(set(digests)) == 4 and digest(*jobs[0]) == digests[0]


SMALL = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}


def causal(family, **options):
    config = tf.AutoConfig.for_model(family, **SMALL | HEADS | options)
    return tf.AutoModelForCausalLM.from_config(config)


BUILDERS = {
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
@pytest.mark.parametrize(
    ("family", "smooth"), [*[(family, True) for family in BUILDERS], ("llama", False)]
)
def test_it_gives_what_calibrating_the_whole_model_gives(tmp_path, family, smooth):
    model = BUILDERS[family]().eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "source")
    checkpoints.convert(
        tmp_path / "source", tmp_path / "out", "mxfp4", calibration=WINDOWS, smooth=smooth
    )
    loaded = checkpoints.from_pretrained(tmp_path / "out")

    batches = [keywords(model, window) for window in WINDOWS]
    exact = model(**batches[0])[0]
    models.convert(
        model, "mxfp4", skip=["lm_head"] * hasattr(model, "lm_head"), batches=batches, smooth=smooth
    )
    expected = model(**batches[0])[0]
    assert sqnr(expected, loaded(**batches[0])[0]) > sqnr(exact, expected) + 10


@pytest.mark.slow
def test_peak_memory_grows_by_a_small_part_of_the_weights_added(tmp_path, monkeypatch):
    # glibc otherwise moves this threshold as it runs, and keeps some 50 MB more in one run than
    # in the next. That is several times the growth that is allowed here.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(128 * 1024))
    peaks, sizes = [], []
    for layers in (4, 32):
        folder = tmp_path / str(layers)
        llama(hidden_size=256, intermediate_size=1024, num_hidden_layers=layers).save_pretrained(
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


WORDS = ["<pad>", "<s>", "</s>", "?", "user", "assistant", "red", "green", "blue", "messages"]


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
    saved(small_llama(vocab_size=96), tmp_path / "source")
    with pytest.raises(ValueError, match=message):
        checkpoints.convert(tmp_path / "source", tmp_path / "out", "fp8", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.slow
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


def pictures(folder):
    for seed in range(3):
        picture(seed).save(folder / f"{seed}.jpg")
    return folder


def recordings(folder):
    for hertz in 200, 900:
        soundfile.write(folder / f"{hertz}.wav", tone(hertz, 1, 22_050), 22_050)
    return folder


def chats_with_and_without_pictures(folder):
    pictures(folder)
    records = [{"messages": CHAT, "image": image} for image in (None, "0.jpg", None, "1.jpg")]
    records[2]["images"] = ["1.jpg", "2.jpg"]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "chats.jsonl"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_model", "make_data", "skip"),
    [
        (vit, pictures, ["projection"]),
        (whisper, recordings, ["conv?"]),
        (llava, pictures, ["patch_embedding", "lm_head"]),
        (llava, chats_with_and_without_pictures, ["patch_embedding", "lm_head"]),
    ],
)
def test_images_and_audio_calibrate_from_the_command_line_as_in_memory(
    tmp_path, capsys, make_model, make_data, skip
):
    """A folder holds no quantized convolution of transformers'."""
    model = make_model(tmp_path / "source")
    (tmp_path / "data").mkdir()
    data = make_data(tmp_path / "data")
    options = "--to", "int8_row", "--activations", "int8", "--smooth", "--json"
    assert (
        command("convert", tmp_path / "source", tmp_path / "out", "--calibrate", data, *options)
        == 0
    )
    assert json.loads(capsys.readouterr().out)["calibration"]["unreached"] == []
    models.convert(model, "int8_row", activations="int8", smooth=True, calibration=data, skip=skip)
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


class AfterEachBlock(logging.Handler):
    def __init__(self, action):
        super().__init__()
        self.emit = lambda record: action(record.getMessage())

    def __enter__(self):
        logging.getLogger("dtype_bridge").addHandler(self)
        logging.getLogger("dtype_bridge").setLevel(logging.INFO)

    def __exit__(self, *error):
        logging.getLogger("dtype_bridge").removeHandler(self)
        logging.getLogger("dtype_bridge").setLevel(logging.NOTSET)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_sample_of_t5_holds_its_hidden_states_and_no_position_bias(tmp_path):
    config = tf.T5Config(vocab_size=96, d_model=64, d_ff=64, d_kv=8, num_heads=8, num_layers=2)
    tf.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "source")
    held = {2: [], 6: []}
    of_other_tests = {id(x): x for x in gc.get_objects() if type(x) is torch.Tensor}
    for count, sizes in held.items():

        def measure(message, sizes=sizes):
            gc.collect()
            tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
            storages = [x.untyped_storage() for x in tensors if id(x) not in of_other_tests]
            sizes.append(sum({each.data_ptr(): each.nbytes() for each in storages}.values()))

        lengths = [*range(256 - count + 1, 257)]
        tokens = [torch.randint(3, 96, (length,)) for length in lengths]
        with AfterEachBlock(measure):
            checkpoints.convert(
                tmp_path / "source", tmp_path / str(count), "int8_row", calibration=tokens
            )
    hidden_bytes = 256 * 64 * 4  # The encoder's last and the decoder's latest are held.
    assert (max(held[6]) - max(held[2])) / 4 < 2.2 * hidden_bytes


def stopped_after_the_first_block(source, out):
    def stop(message):
        raise KeyboardInterrupt

    with AfterEachBlock(stop), pytest.raises(KeyboardInterrupt):
        checkpoints.convert(source, out, "int8_row", calibration=WINDOWS)


@pytest.mark.slow
def test_a_run_does_not_resume_from_other_weights_of_the_same_size_and_date(tmp_path):
    def write_source():
        llama().save_pretrained(tmp_path / "source")
        os.utime(tmp_path / "source/model.safetensors", (0, 0))

    write_source()
    stopped_after_the_first_block(tmp_path / "source", tmp_path / "out")
    write_source()
    report = checkpoints.convert(
        tmp_path / "source", tmp_path / "out", "int8_row", calibration=WINDOWS
    )
    assert report.resumed_blocks == 0


@pytest.mark.parametrize("folder_appears", [False, True])
def test_any_finished_write_clears_a_stopped_calibration(tmp_path, folder_appears):
    llama().save_pretrained(tmp_path / "source")
    stopped_after_the_first_block(tmp_path / "source", tmp_path / "out")
    assert list(tmp_path.rglob(".*"))
    if folder_appears:
        (tmp_path / "out").mkdir()
    checkpoints.save(llama(), tmp_path / "out")
    assert not list(tmp_path.rglob(".*"))


RANK = """
import sys, torch
from dtype_bridge import checkpoints
seen = set()
def note(module, inputs):
    if isinstance(module, torch.nn.Embedding):
        seen.add(int(inputs[0][0, 0]))
torch.nn.modules.module.register_module_forward_pre_hook(note)
folder = sys.argv[1]
tokens = torch.load(f"{folder}/tokens")
options = {"activations": "nvfp4", "smooth": True, "kv_cache": "fp8"}
checkpoints.convert(f"{folder}/source", f"{folder}/two", "nvfp4", calibration=tokens, **options)
print(f"saw {len(seen)}.", flush=True)  # In one piece, as the ranks share the pipe.
"""


@pytest.mark.slow
@pytest.mark.parametrize(("count", "seen"), [(8, ["saw 4", "saw 5"]), (1, ["saw 1", "saw 1"])])
def test_two_ranks_divide_the_samples(tmp_path, count, seen):
    """Each also runs the last sample once, to find the order of the blocks."""
    model, tokens = llama(), torch.randint(3, 96, (count, 64))
    tokens[:, 0] = torch.arange(count)
    model.save_pretrained(tmp_path / "source")
    torch.save(tokens, tmp_path / "tokens")
    (tmp_path / "rank.py").write_text(RANK)
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [sys.executable, *launch, tmp_path / "rank.py", tmp_path],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert sorted(re.findall(r"saw \d+", done.stdout)) == seen, done.stderr
    options = {"activations": "nvfp4", "smooth": True, "kv_cache": "fp8", "calibration": tokens}
    checkpoints.convert(tmp_path / "source", tmp_path / "one", "nvfp4", **options)
    one, two = (checkpoints.open(tmp_path / name) for name in ("one", "two"))
    assert list(one) == list(two)
    for name, value in one.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(two[name], value, rtol=1e-2, atol=0)
        else:
            assert sqnr(value.dequantize(), two[name].dequantize()) > 25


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


@pytest.mark.slow
def test_a_model_that_writes_to_its_blocks_weights_is_loaded_whole(tmp_path):
    tf.RwkvModel(tf.RwkvConfig(**SMALL)).save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match="loaded whole"):
        report = checkpoints.convert(
            tmp_path / "source", tmp_path / "out", "fp8", calibration=WINDOWS
        )
    assert report.unreached == ()


TEXT_TOKENS = torch.randint(60, (1, 60), generator=torch.Generator().manual_seed(0))


def with_numbers_as_words(model, folder):
    """The model with a tokenizer whose words are their own numbers, and a text of TOKENS."""
    model.save_pretrained(folder)
    tokenizer = Tokenizer(WordLevel({str(n): n for n in range(60)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "text").write_text(" ".join(map(str, TEXT_TOKENS[0].tolist())))
    return folder


def convert(source, folder, scheme, **options):
    checkpoints.convert(source, folder, scheme, calibration=source / "text", **options)
    return checkpoints.open(folder)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Mixtral", "Llama4", "GptOss"])
def test_it_runs_gptq_as_models_convert_does(tmp_path, family):
    source = with_numbers_as_words(model := mixture(family), tmp_path / "source")
    skip = "self_attn" if family == "GptOss" else "q_proj"  # gpt-oss's layout holds only experts.
    convert(source, tmp_path / "out", "mxfp4", skip=[skip])
    nearest = models.convert(copy.deepcopy(model), "mxfp4", skip=[skip, "lm_head"])
    models.convert(model, "mxfp4", skip=[skip, "lm_head"], batches=[TEXT_TOKENS])
    expected, loaded = model(TEXT_TOKENS).logits, checkpoints.from_pretrained(tmp_path / "out")
    errors = [(m(TEXT_TOKENS).logits - expected).norm() for m in (loaded, nearest)]
    assert errors[0] < errors[1] / 10


def outline(folder):
    return {n: (t.dtype, t.shape) for n, t in load_file(folder / "model.safetensors").items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "skip"), [("Mixtral", ["block_sparse_moe"]), ("GraniteMoe", ["experts"])]
)
def test_it_writes_the_same_tensors_and_leaves_the_same_ones_exact(tmp_path, family, skip):
    source = with_numbers_as_words(mixture(family), tmp_path / "source")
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
    checkpoints.convert(
        with_numbers_as_words(llama(), tmp_path / "unquantized"), tmp_path / "fp8", "fp8_row"
    )
    (tmp_path / "unquantized/text").rename(tmp_path / "fp8/text")
    written = convert(tmp_path / "fp8", tmp_path / "out", "nvfp4", skip=["mlp"])
    layers = "mlp.up_proj", "self_attn.o_proj"
    assert [written[f"model.layers.0.{n}.weight"].scheme.name for n in layers] == [
        "fp8_row",
        "nvfp4",
    ]


@pytest.mark.slow
def test_static_input_scales_come_from_the_text(tmp_path):
    source = with_numbers_as_words(model := llama(), tmp_path / "source")
    written = convert(source, tmp_path / "out", "nvfp4", activations="nvfp4")
    x = model.model.layers[0].input_layernorm(model.model.embed_tokens(TEXT_TOKENS))
    scale = written["model.layers.0.self_attn.q_proj.input_global_scale"]
    assert float(scale) == pytest.approx(6 * 448 / float(x.detach().abs().max()))
    assert verify(tmp_path / "out").status == "right"


def test_what_cannot_be_calibrated_is_refused(tmp_path):
    source = with_numbers_as_words(llama(), tmp_path / "source")
    with pytest.raises(ValueError, match="is for a scheme"):
        convert(source, tmp_path / "out", "bf16")
    (source / "text").write_text("1 2 3", encoding="utf-16-le")
    with pytest.raises(checkpoints.CheckpointError, match="not UTF-8"):
        convert(source, tmp_path / "out", "nvfp4")


@pytest.mark.slow
def test_a_pipeline_is_calibrated_on_prompts():
    original = stable_diffusion()
    nearest = models.convert(copy.deepcopy(original), "nvfp4")
    gptq = models.convert(
        copy.deepcopy(original),
        "nvfp4",
        batches=[None],
        run=lambda pipeline, _: generated_image(pipeline),
    )
    assert (
        sqnr(generated_image(original), generated_image(gptq))
        > sqnr(generated_image(original), generated_image(nearest)) + 3
    )
