import re
from unittest import mock

import pytest
import torch

import dtype_bridge as db
from dtype_bridge.cli import reports


@pytest.mark.parametrize(
    ("name", "library", "theirs"),
    [
        ("float16", "torch", "torch.float16"),
        ("float16", "safetensors", "F16"),
        ("float16", "dlpack", "(2, 16, 1)"),
        ("tfloat32", "torch", None),
        ("tfloat32", "dlpack", None),
    ],
)
def test_a_types_name_in_a_library(name, library, theirs):
    assert reports.type_name(name, library) == theirs


def test_formats_and_schemes_are_plain_data():
    report = reports.format_report("half")
    assert next(iter(report.items())) == ("name", "float16") and report["max"] == 65504
    assert reports.scheme_report("MXFP4")["scheme"] == "mxfp4"


def test_a_checkpoints_bytes_are_counted_by_scheme(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(64, 3), torch.nn.Linear(3, 5))
    db.checkpoints.save(db.models.convert(model, "mxfp4", skip=["1"]), tmp_path)
    report = reports.checkpoint_report(tmp_path)
    assert {"name": "0.weight", "shape": [3, 64], "scheme": "mxfp4", "bytes": 102} in report[
        "tensors"
    ]
    assert (report["schemes"], report["bytes"]) == ({"mxfp4": 102, "float32": 92}, 194)


@pytest.mark.driver
def test_the_machines_report_has_versions_or_advice():
    report = reports.machine_report()
    assert torch.__version__.startswith(report["torch"]["found"])
    assert report["libcudnn"]["found"].startswith("9.")
    assert re.fullmatch(r"CUDA (1\d|0)\.\d", report["driver"]["found"])
    assert (report["gpu"]["advice"] is None) == torch.cuda.is_available()


def test_the_drivers_number_is_read_as_a_version(monkeypatch):
    def write_version(pointer):
        pointer._obj.value = 12080

    monkeypatch.setattr("ctypes.CDLL", lambda _: mock.Mock(cuDriverGetVersion=write_version))
    monkeypatch.setattr("dtype_bridge.graphs.routes.cudnn.library.require_driver", lambda: None)
    assert reports._driver_version() == "CUDA 12.8"
