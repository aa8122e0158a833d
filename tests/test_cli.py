import json
import os
import re
import subprocess
import sys

import pytest
from families import mixture
from helpers import python
from networks import llama, mlp

import dtype_bridge as db
from dtype_bridge import checkpoints
from dtype_bridge.cli.app import main


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert caught.value.code == status, printed
        return printed.err if status == 2 else printed.out

    return run


def test_show_and_table(run):
    report = json.loads(run("show", " FP8", "--json"))
    assert report["max"] == 448
    assert list(report["names"].values()) == [
        "data_type.FP8_E4M3", "cutlass.Float8E4M3FN", "torch.float8_e4m3fn", "float8_e4m3fn",
        "fp8e4nv", "(10, 8, 1)", "FLOAT8E4M3FN", "F8_E4M3", "CUDA_R_8F_E4M3", "CUDNN_DATA_FP8_E4M3",
        "cutlass::float_e4m3_t", "float8_e4m3fn", "float8_e4m3fn", None, "CUDA_R_8F_E4M3",
    ]  # fmt: skip
    assert json.loads(run("show", "nvfp4", "--json"))["block"] == [16]
    assert report in json.loads(run("table", "--json"))
    assert "CUDNN_DATA_FP4_E2M1" in run("table") and "57344" in run("show", "e5m2")


@pytest.mark.slow
@pytest.mark.driver
def test_check_exits_by_the_support_that_it_finds(run):
    nvfp4 = "check", "matmul", "256x256x256", "--scheme", "nvfp4"
    by_gpu = json.loads(run(*nvfp4, "--gpu", "B200", "--strict", "--json"))
    assert by_gpu["B200"]["status"] == "native"
    assert "emulated" in run(*nvfp4, "--gpu", "h100")
    assert "emulated" in run(*nvfp4, "--gpu", "h100", "--strict", status=1)
    conv = "check", "conv", "8x32x14x14", "32,32,3,3", "--padding", "same", "--bias", "--json"
    by_gpu = json.loads(run(*conv, "--scheme", "fp8", "--weights", "fp8_row"))
    assert [support["status"] for support in by_gpu.values()] == ["emulated"] + ["native"] * 4


def test_convert_and_inspect(run, tmp_path):
    source, out = tmp_path / "[red]a b", tmp_path / "[b]"
    checkpoints.save(mlp(), source)
    assert str(out) in run("convert", source, out, "--to", "mxfp4", "--skip", "3")
    report = json.loads(run("inspect", out, "--json"))
    assert report["schemes"] == {"mxfp4": 96 * 64 * 17 // 32, "float32": 4 * (3 * 96 + 97 * 32)}
    assert "0.weight  96x64  mxfp4    3,264" in run("inspect", out)


@pytest.mark.slow
def test_doctor(run):
    import torch

    report = json.loads(run("doctor", "--json"))
    assert torch.__version__.startswith(report["torch"]["found"])
    assert (report["gpu"]["found"] is not None) == torch.cuda.is_available()
    printed = python("""
        import sys
        sys.modules["cutlass"] = None
        from dtype_bridge.cli.app import main
        main(["doctor"])
    """)
    assert "pip install nvidia-cutlass-dsl" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show fp9", "Did you mean"),
        ("show", "Missing argument"),
        ("shew fp8", "No such command"),
        ("inspect [/absent]", "no file or folder [/absent]"),
        ("check matmul 4x4", "3 or 4 whole numbers"),
        ("check matmul 64 64 64 --gpu h101", "Did you mean 'h100'"),
        ("check conv 1x3x8x8 4x5x3x3", "channels"),
    ],
)
def test_an_error_is_one_line(run, arguments, message):
    (line,) = run(*arguments.split(), status=2).splitlines()
    assert line.startswith("error: ") and message in line


@pytest.mark.parametrize("arguments", [["--help"], ["check", "conv", "--help"], ["table"]])
def test_help_and_the_tables_do_not_import_torch(arguments):
    printed = python(f"""
        import atexit, runpy, sys
        atexit.register(lambda: print("torch" in sys.modules))
        sys.argv[1:] = {arguments}
        runpy.run_module("dtype_bridge", run_name="__main__")
    """)
    assert len(printed.splitlines()) > 10 and printed.endswith("False")


@pytest.mark.driver
def test_fewer_queries_attend_to_the_whole_sequence(run):
    common = "check", "attention", "1x2x256x64", "--gpu", "h100", "--rows", "1"
    assert run(*common) == run(*common, "--keys", "256") != run(*common, "--keys", "1")


def test_version_and_a_closed_pipe(run):
    assert run("--version") == f"dtype-bridge {db.__version__}\n"
    read, write = os.pipe()
    os.close(read)
    process = subprocess.run([sys.executable, "-m", "dtype_bridge", "table"], stdout=write)
    assert process.returncode == 0


@pytest.mark.slow
def test_selftest_passes_on_the_cpu(run):
    report = json.loads(run("selftest", "--json"))
    assert report["ok"]
    assert all(name in json.dumps(report) for name in ("attention", "grouped", "gated"))


def test_group_size_and_json_whatever_rank_says(run, tmp_path, monkeypatch):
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
def test_from_a_hub_name_to_a_verified_checkpoint(run, tmp_path):
    text = tmp_path / "text"
    text.write_text("Le caf\xe9 ouvre t\xf4t le matin. " * 8, encoding="utf-8-sig")
    options = "--to", "nvfp4", "--skip", "decoder,DenseReluDense", "--calibrate", text, "--verify"
    assert "It is right." in run("convert", "google-t5/t5-small", tmp_path / "out", *options)
    assert (tmp_path / "out/tokenizer.json").exists()


def test_verify_fails_only_what_is_wrong(run, tmp_path):
    mixture("Mixtral").save_pretrained(tmp_path / "a")
    assert "It is unknown" in run(
        "convert", tmp_path / "a", tmp_path / "b", "--to=nvfp4", "--verify"
    )
    run("convert", tmp_path / "a", tmp_path / "c", "--to=fp8_row")
    assert "It is wrong: vLLM 0.36 does not load" in run("verify", tmp_path / "c", status=1)
    assert json.loads(run("verify", tmp_path / "a", "--json"))["status"] == "right"


def test_each_gpu_gets_a_row_and_a_named_one_is_the_gate(run, tmp_path):
    llama(num_hidden_layers=1).bfloat16().save_pretrained(tmp_path / "a")
    printed = run("convert", tmp_path / "a", tmp_path / "b", "--to=W8A8")
    assert re.search(r"b200 +.*no int8 product", printed) and "h100" in printed
    run("convert", tmp_path / "a", tmp_path / "c", "--to=W8A8", "--gpu=b200", status=1)
    run("verify", tmp_path / "b", "--gpu=h100")
    run("verify", tmp_path / "b", "--gpu=b200", status=1)
    report = json.loads(run("verify", tmp_path / "b", "--json", "--tensor-parallel=3", status=1))
    assert "among 3 GPUs" in report["gpus"]["h100"]


def test_a_missing_library_gives_the_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface_hub" in run("convert", "a/b", "out", "--to=fp8", status=2)
