import ctypes
import os
import tempfile

import hypothesis
import pytest
import torch

import dtype_bridge as db
from dtype_bridge.dtypes.native import extension
from dtype_bridge.tensors.kernels import cpu

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 150)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """The workers of one run share their compiled kernels, and leave the user's cache alone."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="dtype-bridge-")
        config.add_cleanup(folder.cleanup)
        os.environ["DTYPE_BRIDGE_CACHE"] = os.environ.get("TEST_CACHE", folder.name)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("driver") or item.get_closest_marker("verdicts"):
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            pytest.skip("needs libcuda, which `make driver` fetches from conda-forge (cuda-compat)")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a skip is a failure, unless it is for want of a GPU or of data from outside."""
    report = yield
    excused = item.get_closest_marker("gpu") or item.get_closest_marker("outside_data")
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(params=extension.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", request.param)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DTYPE_BRIDGE_CACHE", str(tmp_path / "cache"))
    db.clear_cache()
    yield tmp_path / "cache"
    db.clear_cache()
