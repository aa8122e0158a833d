import inspect
import json
import re
import sys
from unittest import mock

import processors
import pytest
import torch
from commands import run
from families import mixture
from networks import llama, mlp

import dtype_bridge as db
from dtype_bridge import checkpoints
from dtype_bridge.cli.convert import _skip_patterns


def test_group_size_and_json_whatever_rank_says(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    checkpoints.save(mlp(), tmp_path / "a")
    report = json.loads(
        run("convert", tmp_path / "a", tmp_path / "b", "--to=int4", "--group-size=32", "--json")
    )
    assert report["schemes"][str(db.Scheme("int4", 32))] == 96 * 96 * 5 // 8
    assert "by definition" in run(
        "convert", tmp_path / "a", tmp_path / "c", "--to=nvfp4", "--group-size=8", status=2
    )


@pytest.mark.slow
def test_from_a_hub_name_to_a_verified_checkpoint(tmp_path):
    text = tmp_path / "text"
    text.write_text("Le caf\xe9 ouvre t\xf4t le matin. " * 8, encoding="utf-8-sig")
    options = "--to", "nvfp4", "--skip", "decoder,DenseReluDense", "--calibrate", text, "--verify"
    assert "It is right." in run("convert", "google-t5/t5-small", tmp_path / "out", *options)
    assert (tmp_path / "out/tokenizer.json").exists()


def test_verify_fails_only_what_is_wrong(tmp_path):
    mixture("Mixtral").save_pretrained(tmp_path / "a")
    assert "It is unknown" in run(
        "convert", tmp_path / "a", tmp_path / "b", "--to=nvfp4", "--verify"
    )
    run("convert", tmp_path / "a", tmp_path / "c", "--to=fp8_row")
    assert "It is wrong: vLLM 0.36 does not load" in run("verify", tmp_path / "c", status=1)
    assert json.loads(run("verify", tmp_path / "a", "--json"))["status"] == "right"


def test_each_gpu_gets_a_row_and_a_named_one_is_the_gate(tmp_path):
    llama(num_hidden_layers=1).bfloat16().save_pretrained(tmp_path / "a")
    printed = run("convert", tmp_path / "a", tmp_path / "b", "--to=W8A8")
    assert re.search(r"b200 +.*no int8 product", printed) and "h100" in printed
    run("convert", tmp_path / "a", tmp_path / "c", "--to=W8A8", "--gpu=b200", status=1)
    run("verify", tmp_path / "b", "--gpu=h100")
    run("verify", tmp_path / "b", "--gpu=b200", status=1)
    report = json.loads(run("verify", tmp_path / "b", "--json", "--tensor-parallel=3", status=1))
    assert "among 3 GPUs" in report["gpus"]["h100"]


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface_hub" in run("convert", "a/b", "out", "--to=fp8", status=2)


@pytest.fixture
def source(tmp_path):
    checkpoints.save(mlp(), tmp_path / "source")
    return tmp_path / "source"


def test_the_defaults_are_those_of_the_python_call(source, tmp_path):
    with mock.patch.object(checkpoints, "convert", wraps=checkpoints.convert) as convert:
        printed = run("convert", source, tmp_path / "out", "--to=fp8")
    defaults = inspect.signature(checkpoints.convert).parameters
    for name, given in convert.call_args.kwargs.items():
        assert (given or None) == (defaults[name].default or None), name
    assert printed.startswith(f"Wrote {tmp_path / 'out'}: 10,504 bytes, from 38,144.")


@pytest.mark.parametrize(
    ("options", "scheme"),
    [
        ("--to=fp8_block --group-size=32", db.Scheme("e4m3", (32, 32))),
        ("--to=fp8 --group-size=1", db.Scheme("e4m3", 1)),
        ("--to=nvfp4 --group-size=16", db.Scheme("fp4", 16, "e4m3", global_scale=True)),
    ],
)
def test_a_group_size_keeps_the_shape_of_a_block(source, tmp_path, options, scheme):
    run("convert", source, tmp_path / "out", *options.split())
    assert checkpoints.open(tmp_path / "out")["0.weight"].scheme == scheme


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "Give either"),
        ("--to=fp8 --plan=a", "Give either"),
        ("--plan=a --group-size=32", "Give either"),
        ("--to=bf16 --group-size=32", "positive size for a scheme"),
        ("--to=int4 --group-size=0", "positive size for a scheme"),
        ("--to=mxfp4 --group-size=64", "groups of 32 by definition"),
    ],
)
def test_options_that_do_not_go_together(source, tmp_path, options, message):
    assert message in run("convert", source, tmp_path / "out", *options.split(), status=2)


def test_commas_divide_names_and_not_patterns():
    assert _skip_patterns(["a,b", "re:c{1,2}"]) == ["a", "b", "re:c{1,2}"]


def test_a_saved_plan_takes_the_place_of_a_scheme(source, tmp_path):
    db.models.plan(mlp(), "int8_row", skip=["0"]).save(tmp_path / "plan.json")
    run("convert", source, tmp_path / "out", "--plan", tmp_path / "plan.json")
    stored = checkpoints.open(tmp_path / "out")
    assert (stored["0.weight"].dtype, stored["3.weight"].scheme.name) == (torch.float32, "int8_row")


def test_calibration_and_verification_are_reported(tmp_path):
    processors.saved(tmp_path / "a", llama(num_hidden_layers=1), processors.tokenizer())
    (tmp_path / "text").write_text("user tool " * 20)
    options = "--to=int8_row", "--calibrate", tmp_path / "text", "--verify"
    report = json.loads(run("convert", tmp_path / "a", tmp_path / "b", *options, "--json"))
    assert report["calibration"] and report["verification"]["problem"] is None
    assert report["bytes"] < report["source_bytes"]
    assert not run("convert", tmp_path / "a", tmp_path / "c", *options).startswith("Wrote")
