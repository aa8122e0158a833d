import json
import os
import subprocess
import sys
import warnings

import pytest
import torch
from commands import run
from helpers import python
from networks import mlp

import dtype_bridge as db
from dtype_bridge import checkpoints
from dtype_bridge.cli import reports, selftest


def test_show_and_table():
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


def test_convert_and_inspect(tmp_path):
    source, out = tmp_path / "[red]a b", tmp_path / "[b]"
    checkpoints.save(mlp(), source)
    assert str(out) in run("convert", source, out, "--to", "mxfp4", "--skip", "3")
    report = json.loads(run("inspect", out, "--json"))
    assert report["schemes"] == {"mxfp4": 96 * 64 * 17 // 32, "float32": 4 * (3 * 96 + 97 * 32)}
    assert "0.weight  96x64  mxfp4    3,264" in run("inspect", out)


@pytest.mark.slow
def test_doctor():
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
def test_an_error_is_one_line(arguments, message):
    (line,) = run(*arguments.split(), status=2).splitlines()
    assert line.startswith("error: ") and message in line


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["check", "conv", "--help"], ["table"]])
def test_help_and_the_tables_do_not_import_torch(arguments):
    printed = python(f"""
        import atexit, runpy, sys
        atexit.register(lambda: print("torch" in sys.modules))
        sys.argv[1:] = {arguments}
        runpy.run_module("dtype_bridge", run_name="__main__")
    """)
    assert len(printed.splitlines()) > 10 and printed.endswith("False")


def test_version_and_a_closed_pipe():
    assert run("--version") == f"dtype-bridge {db.__version__}\n"
    read, write = os.pipe()
    os.close(read)
    process = subprocess.run([sys.executable, "-m", "dtype_bridge", "table"], stdout=write)
    assert process.returncode == 0


def test_no_arguments_ask_for_help():
    assert run() == run("-h") and "selftest" in run()


def test_the_doctor_gives_advice_for_what_is_missing(monkeypatch):
    rows = {"a": {"found": "1.0", "advice": None}, "b": {"found": None, "advice": "Install it."}}
    monkeypatch.setattr(reports, "machine_report", lambda: rows)
    assert run("doctor") == "a  1.0\nb  missing: Install it.\n"


@pytest.mark.parametrize(("ok", "status"), [(True, 0), (False, 1)])
def test_the_selftest_exits_by_its_result(monkeypatch, ok, status):
    report = {"ok": ok, "device": "cpu", "cases": [{"case": "a", "ok": ok}]}
    monkeypatch.setattr(selftest, "report", lambda device: report)
    assert json.loads(run("selftest", "--json", status=status)) == report
    assert f"{int(ok)} of 1 cases pass on cpu" in run("selftest", status=status)


@pytest.mark.parametrize(
    ("error", "status", "printed"),
    [
        (KeyboardInterrupt(), 130, ""),
        (KeyError("a"), 2, "warning: two lines\nerror: KeyError: 'a'\n"),
        (OSError("a\x1b"), 2, "warning: two lines\nerror: a\\x1b\n"),
    ],
    ids=range(3),
)
def test_whatever_stops_a_command_gives_no_traceback(monkeypatch, error, status, printed):
    def fail():
        warnings.warn("two\nlines", stacklevel=1)
        raise error

    monkeypatch.setattr(reports, "machine_report", fail)
    assert run("doctor", status=status) == printed
