import copy
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from files import contents
from helpers import assert_same_quantized, python, sqnr
from networks import held_bytes, llama, mlp
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models

UP = "model.layers.1.mlp.up_proj"
TOKENS = torch.tensor([[1, 5, 9, 2]])
pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`", "ignore:vLLM")
AFFINE = db.Scheme("int4", 32, zero_point=True)


def by_transformers(folder):
    options = transformers.CompressedTensorsConfig(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=options, dtype="bfloat16"
    )


@pytest.fixture
def source(tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "source", max_shard_size=200_000)
    (tmp_path / "source/tokenizer.json").write_text("{}")
    return tmp_path / "source"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "activations"),
    [
        *[(s, None) for s in ("fp8", "fp8_row", "fp8_block", "int8", "int8_row", "int4_group")],
        *[(s, None) for s in ("uint8", AFFINE, "mxfp8", "mxfp4", "nvfp4")],
        (db.Scheme("e4m3", (128, 128), "e8m0"), None),
        ("fp8_row", "fp8_row"), ("fp8", "fp8"), ("int8_row", "uint8"), ("nvfp4", "nvfp4"),
    ],
    ids=str,
)  # fmt: skip
def test_transformers_and_we_load_what_we_save(tmp_path, scheme, activations):
    model = llama(hidden_size=192 if scheme == "fp8_block" else 128).bfloat16()
    plan = models.plan(model, scheme, ["layers.0.mlp"], activations=activations)
    models.convert(model, models.calibrate(model, plan, [TOKENS], operators=False))
    checkpoints.save(model, tmp_path / "saved", shard_bytes=100_000)
    theirs = by_transformers(tmp_path / "saved")
    # transformers rounds float32 scales to bfloat16, which moves a weight by up to one step.
    exact = "mx" in str(scheme) or "e8m0" in str(scheme)
    for name in plan.layers:
        expected = model.get_submodule(name).weight
        assert_close(
            theirs.get_submodule(name).weight, expected, rtol=0 if exact else 2**-6, atol=0
        )
    assert sqnr(model(TOKENS).logits, theirs(TOKENS).logits) > 15
    with torch.device("meta"):
        ours = type(model)(model.config).eval()
    checkpoints.load(ours.bfloat16(), tmp_path / "saved")
    ours.model.rotary_emb.bfloat16()
    assert torch.equal(ours(TOKENS).logits, model(TOKENS).logits)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert held_bytes(ours) == pytest.approx(held_bytes(model), rel=0.001)


def test_transformers_loads_a_mix_of_schemes(tmp_path):
    model = llama().bfloat16()
    models.convert(model, "nvfp4", overrides={"o_proj": "fp8_row", "mlp": "int4_group"})
    checkpoints.save(model, tmp_path)
    # Not with dequantize=True, under which transformers takes every layer for the first group's.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert sqnr(model(TOKENS).logits, theirs(TOKENS).logits) > 35


def by_compressed_tensors(model, preset, folder):
    config = ct.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for layer in [m for m in model.modules() if hasattr(m, "quantization_scheme")]:
        w, arguments = layer.weight.data, layer.quantization_scheme.weights
        rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = w.view(rows, len(w) // rows, columns, -1)
        low, high, second = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = second = generate_gparam(w.min(), w.max())
        scale, zero_point = calculate_qparams(low, high, arguments, second)
        layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
        if not arguments.symmetric:
            layer.weight_zero_point.data.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize(
    "preset",
    [
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "W8A8",
        "W8A16",
        "W4A16",
        "W4A16_ASYM",
        "MXFP8A16",
        "MXFP4A16",
        "NVFP4A16",
    ],
)
def test_we_read_what_compressed_tensors_writes(tmp_path, preset):
    model = llama().bfloat16()
    original = model.get_submodule(UP).weight.detach().clone()
    by_compressed_tensors(model, preset, tmp_path)
    ours = checkpoints.open(tmp_path)[f"{UP}.weight"].dequantize()
    assert sqnr(original, ours) > 15
    assert_close(
        ours,
        by_transformers(tmp_path).get_submodule(UP).weight,
        rtol=2**-7 * ("NV" in preset),
        atol=0,
    )


@pytest.mark.parametrize(
    ("model", "scheme", "message"),
    [
        (mlp(), "mxfp6", "0: .* no mxfp6"),
        (mlp(), "int4_group", "0: .* whole groups of 128"),
    ],
)
def test_what_the_layout_cannot_express_is_refused_with_the_way_out(
    tmp_path, model, scheme, message
):
    with pytest.raises(checkpoints.CheckpointError, match=f"{message}.*state_dict"):
        checkpoints.save(models.convert(model, scheme), tmp_path / "saved")
    assert not any(tmp_path.iterdir())


def test_a_model_that_does_not_fit_is_left_unchanged(tmp_path):
    checkpoints.save(models.convert(mlp(), "fp8"), tmp_path / "saved")
    for last, message in ((nn.Linear(96, 8), "3.weight has shape"), (nn.GRU(2, 2), "model has 3")):
        model = nn.Sequential(*mlp()[:3], last)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(checkpoints.CheckpointError, match=message):
            checkpoints.load(model, tmp_path / "saved")
        assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_convert_goes_between_schemes_and_back(source, tmp_path):
    before, groups = contents(source), [["gate_proj", "up_proj"]]
    first, second, third = (tmp_path / name for name in "abc")
    checkpoints.convert(source, first, "nvfp4", ["layers.0"], "search", groups=groups)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    models.convert(model, "nvfp4", skip=["layers.0"], scale_rule="search", groups=groups)
    q = checkpoints.open(first)[f"{UP}.weight"]
    assert_same_quantized(q, models.quantized_weight(model.get_submodule(UP)))
    assert sqnr(model(TOKENS).logits, by_transformers(first)(TOKENS).logits) > 35
    checkpoints.convert(first, second, "mxfp8", skip="down_proj")
    schemes = {
        k: str(v.scheme) for k, v in checkpoints.open(second).items() if hasattr(v, "scheme")
    }
    assert sorted(schemes.values()) == ["mxfp8"] * 6 + ["nvfp4"]
    checkpoints.convert(second, third, "bf16")
    unquantized = transformers.AutoModelForCausalLM.from_pretrained(third).get_submodule(UP).weight
    assert torch.equal(unquantized, db.quantize(q.dequantize("f32"), "mxfp8").dequantize("bf16"))
    assert json.loads((third / "config.json").read_text()) == json.loads(before["config.json"])
    assert (third / "tokenizer.json").read_text() == "{}"
    assert contents(source) == before


def test_a_destination_is_replaced_only_when_asked(source, tmp_path):
    checkpoints.convert(source, out := tmp_path / "out", "fp8", shard_bytes=100_000)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(checkpoints.CheckpointError, match="overwrite=True"):
        checkpoints.convert(source, out, "int8")
    for inside in (source, source / "sub", tmp_path):
        with pytest.raises(checkpoints.CheckpointError, match="overlaps the source"):
            checkpoints.convert(source, inside, "int8", overwrite=True)
    checkpoints.convert(source, out, "int8", overwrite=True)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(
    "accident",
    [
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))",  # As a full disk does.
        "checkpoints.writer._write_index = lambda *_: os.kill(os.getpid(), 9)",
    ],
)
def test_an_accident_leaves_the_old_checkpoint_whole(source, tmp_path, accident):
    checkpoints.convert(source, out := tmp_path / "out", "fp8")
    before = contents(out)
    with pytest.raises(
        AssertionError, match="could not be written" if "FSIZE" in accident else None
    ):
        python(f"""
            import os, resource
            from dtype_bridge import checkpoints
            {accident}
            checkpoints.convert({str(source)!r}, {str(out)!r}, "int8", overwrite=True)
        """)
    assert contents(out) == before
    checkpoints.convert(source, out, "int8", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["out", "source"] and not list(out.glob(".*"))


@pytest.mark.slow
def test_two_ranks_write_the_same_bytes_as_one(source, tmp_path):
    checkpoints.convert(source, tmp_path / "one", "nvfp4", shard_bytes=50_000)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += [
        "--local-addr=127.0.0.1",
        "-m",
        "--",
        "dtype_bridge",
        "convert",
        source,
        tmp_path / "two",
    ]
    done = subprocess.run(
        [*command, "--to=nvfp4", "--shard-bytes=50000"], capture_output=True, timeout=200
    )
    assert done.stdout.count(b"Wrote") == 1, done.stderr
    assert len(list((tmp_path / "two").glob("*.safetensors"))) > 2
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_transformers_finds_the_scales_of_layers_that_it_renames(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "image_size": 32}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(num_hidden_layers=1, **sizes)
    ).eval()
    model.save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", ["patch_embeddings"])
    theirs, x = type(model).from_pretrained(tmp_path / "out"), torch.randn(4, 3, 32, 32)
    assert sqnr(model(x).logits, theirs(x).logits) > 30


def test_load_takes_renamed_tensors_and_a_converted_model(tmp_path):
    model, x = models.convert(mlp(), "bf16"), torch.randn(2, 64)
    checkpoints.save(nn.ModuleDict({"old": model}), tmp_path)
    other = checkpoints.load(models.convert(mlp(), "bf16"), tmp_path, rename=lambda name: name[4:])
    assert_close(other(x), model(x))


def test_weights_in_a_subfolder_are_carried_along(source, tmp_path):
    checkpoints.save(mlp(), source / "2_Dense")
    checkpoints.convert(source, tmp_path / "out", "fp8")
    assert contents(tmp_path / "out/2_Dense") == contents(source / "2_Dense")
