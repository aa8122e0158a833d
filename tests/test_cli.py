import json

import pytest
from helpers import python
from networks import mlp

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
        "cutlass::float_e4m3_t",
    ]  # fmt: skip
    assert json.loads(run("show", "nvfp4", "--json"))["block"] == [16]
    assert report in json.loads(run("table", "--json"))
    assert "CUDNN_DATA_FP4_E2M1" in run("table") and "57344" in run("show", "e5m2")


@pytest.mark.driver
def test_check_gates_on_the_verdict(run):
    nvfp4 = "check", "matmul", "256x256x256", "--scheme", "nvfp4"
    assert (
        json.loads(run(*nvfp4, "--gpu", "B200", "--strict", "--json"))["B200"]["status"] == "native"
    )
    assert "emulated" in run(*nvfp4, "--gpu", "h100")
    assert "emulated" in run(*nvfp4, "--gpu", "h100", "--strict", status=1)
    conv = "check", "conv", "8x32x14x14", "32,32,3,3", "--padding", "same", "--bias", "--json"
    verdicts = json.loads(run(*conv, "--scheme", "fp8", "--weights", "fp8_row"))
    assert [verdict["status"] for verdict in verdicts.values()] == ["emulated"] + ["native"] * 4


def test_convert_and_inspect(run, tmp_path):
    source, out = tmp_path / "[red]a b", tmp_path / "[b]"
    checkpoints.save(mlp(), source)
    assert str(out) in run("convert", source, out, "--to", "mxfp4", "--skip", "3")
    report = json.loads(run("inspect", out, "--json"))
    assert report["schemes"] == {"mxfp4": 96 * 64 * 17 // 32, "float32": 4 * (3 * 96 + 97 * 32)}
    assert "0.weight  96x64  mxfp4    3,264" in run("inspect", out)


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
