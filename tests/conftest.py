import ctypes
import os
import shlex
import tempfile

import hypothesis
import pytest
import remote_extension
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

if remote_python := os.environ.get("REMOTE_PYTHON"):
    remote_extension.connect(extension, shlex.split(remote_python))
    cpu.instruction_set = extension.instruction_sets()[0]
# Every set that was compiled is tested, or skipped with a word, unless another run emulates it.
EMULATED = {os.environ.get("EMULATED_ELSEWHERE")} - set(extension.instruction_sets())
INSTRUCTION_SETS = [
    s for s in extension.instruction_sets(supported_only=False) if s not in EMULATED
]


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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    """On "cpu", Triton's kernels are interpreted."""
    return request.param


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    if request.param not in extension.instruction_sets():
        pytest.skip(f"this processor lacks {request.param}; .ci/native-tests emulates it")
    monkeypatch.setattr(cpu, "instruction_set", request.param)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DTYPE_BRIDGE_CACHE", str(tmp_path / "cache"))
    db.clear_cache()
    yield tmp_path / "cache"
    db.clear_cache()


@pytest.fixture
def onnx_file(tmp_path, no_gradients):
    return tmp_path / "model.onnx"


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
