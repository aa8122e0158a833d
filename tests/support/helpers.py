import contextlib
import math
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import triton

import dtype_bridge as db
from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.tensors.kernels import backends
from dtype_bridge.tensors.schemes import PRESETS

ROOT = Path(__file__).parents[2]
NVDISASM = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
NARROW = [name for name, f in FORMATS.items() if f.bits <= 8 and f.kind != "bool"]
WIDE = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SCHEMES = [
    *PRESETS.values(),
    db.Scheme("e5m2"),
    db.Scheme("fp4"),
    db.Scheme("e4m3", (1, 128)),
    db.Scheme("e4m3", (128, 128), "e8m0"),
    db.Scheme("e5m2", 32, "e8m0"),
    db.Scheme("e3m2", 24, "e8m0"),
    db.Scheme("e4m3fnuz", (3, 5)),
    db.Scheme("int8", 32, "e8m0"),
    db.Scheme("int3", 7),
    db.Scheme("int4", 16, "e5m3", global_scale=True),
    db.Scheme("uint4", 32, zero_point=True),
    db.Scheme("int8", -1, zero_point=True),
    db.Scheme("fp4", (16, 16), "e4m3", global_scale=True),
    db.Scheme("fp4", 16, "e4m3"),
    db.Scheme("fp4", (), "e8m0"),
]


def python(code, **options):
    """What a fresh interpreter prints. Fails with its error if it fails."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


PEAK_MEMORY = """
def peak_bytes_of(work):
    def status(key):
        lines = open("/proc/self/status").read().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))

    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the peak, which getrusage would inherit from the parent.
    before = status("VmRSS")
    work()
    return status("VmHWM") - before
"""


def python_with_peak(code):
    """`python`, for code that calls `peak_bytes_of(work)`."""
    return python(PEAK_MEMORY + textwrap.dedent(code))


def raw(tensor):
    return tensor if tensor.dtype == torch.float32 else tensor.view(torch.uint8)


def assert_same_values(actual, expected):
    """Equal to the bit, except that every NaN is the same."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.cpu(), expected.cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if actual.is_floating_point():
        assert ((actual.signbit() == expected.signbit()) | actual.isnan()).all()


def assert_same_quantized(actual, expected):
    for name in ("scheme", "shape", "axis", "dtype", "swizzled"):
        assert getattr(actual, name) == getattr(expected, name)
    for name in ("global_scale", "scale", "zero_point", "data"):
        ours, theirs = getattr(actual, name), getattr(expected, name)
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert ours.dtype == theirs.dtype
            assert_same_values(raw(ours), raw(theirs))


def sqnr(exact, approximate):
    exact, approximate = exact.detach().double(), approximate.detach().double()
    noise = (exact - approximate).square().sum().item()
    return 10 * math.log10(exact.square().sum().item() / noise) if noise else math.inf


using = backends.using


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_same_bits(actual, expected):
    ours, theirs = actual.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(raw(ours[name].reshape(-1)), raw(tensor.reshape(-1))), name
