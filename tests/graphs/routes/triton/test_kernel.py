"""The product's kernel: its tiles, experts, splits and epilogue, against float64."""

import itertools
import re
import subprocess

import pytest
import torch
import triton_interpreter
from cases import exact, meta
from helpers import NVDISASM
from torch.nn import functional
from triton_route import assert_close, compiled_for, on_device, product, uneven

import dtype_bridge as db
from dtype_bridge.testing import formulas

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")]
TILE = 4, 16, 64
ACTIVATIONS = {
    None: lambda y: y,
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda y: functional.gelu(y, approximate="tanh"),
}


def by_experts(x, w, ends, bias=None):
    y = torch.zeros(x.shape[0], w.shape[1], dtype=torch.float64)
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        y[start:end] = exact(x)[start:end] @ exact(w)[expert].mT
        y[start:end] += 0 if bias is None else bias[expert]
    return y


@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(11, 37, 150), (8, 32, 128), (1, 1, 1), (5, 16, 65), (3, 7, 192)]
)
def test_every_tile_is_written_and_nothing_beyond(rows, columns, depth):
    x, w = torch.randn(rows, depth), db.quantize(uneven(columns, depth), "int8_row")
    assert_close(product("general", x, w, TILE), exact(x) @ exact(w).mT)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activation_comes_after_the_bias_and_before_the_residual(activation):
    x, w = torch.randn(7, 50) / 2, db.quantize(uneven(21, 50), "nvfp4")
    bias, residual = torch.randn(21).to(BF16), torch.randn(7, 21).half()
    y = product("general", x, w, TILE, bias=bias, residual=residual, activation=activation)
    assert_close(y, ACTIVATIONS[activation](exact(x) @ exact(w).mT + bias) + residual, error=2e-6)


def test_relu_keeps_nan():
    x, w = torch.tensor([[torch.nan], [-1.0], [0.5]]), db.quantize(torch.ones(1, 1), "mxfp8")
    y = product("general", x, w, TILE, activation="relu").flatten()
    assert y[0].isnan() and y[1:].tolist() == [0, 0.5]


def test_the_output_is_rounded_once_to_its_type():
    x, w = torch.randint(-99, 99, (3, 50)).float(), db.quantize(torch.randn(21, 50), "mxfp4")
    y = product("general", x, w, TILE, out_dtype=BF16)
    assert torch.equal(y, (exact(x) @ exact(w).mT).to(BF16).double())


@pytest.mark.parametrize(
    ("scheme", "ends"),
    [
        ("nvfp4", [5, 5, 14, 15, 23]),
        (db.Scheme("uint4", 32, zero_point=True), [0, 4, 13]),
        ("fp8", [1, 9, 10, 22]),
        ("int8_row", [23]),
    ],
    ids=str,
)
def test_each_expert_takes_its_own_rows_and_the_rest_are_zeros(scheme, ends):
    x, bias = torch.randn(23, 70), torch.randn(len(ends), 21)
    w = db.quantize(uneven(len(ends), 21, 70), scheme, batch_dims=1)
    y = product("general", x, w, TILE, offsets=torch.tensor(ends), bias=bias)
    assert_close(y, by_experts(x, w, ends, bias))


@pytest.mark.parametrize(
    ("offsets", "ends"),
    [([-3, 9, 2, 99], [0, 9, 9, 13]), ([6, 2**40, -(2**40), 1], [6, 13, 13, 13])],
)
def test_offsets_that_fall_or_leave_x_give_no_row_to_two_experts(offsets, ends):
    x, w = torch.randn(13, 40), db.quantize(uneven(4, 9, 40), "nvfp4")
    y = product("general", x, w, TILE, offsets=torch.tensor(offsets))
    assert_close(y, by_experts(x, w, ends))


@pytest.mark.parametrize(
    ("depth", "steps_per_split"), [(100, 1), (300, 2), (384, 2), (420, 3), (257, 4), (630, 4)]
)
def test_the_splits_take_every_step_once(depth, steps_per_split):
    x, w = torch.randn(7, depth), db.quantize(uneven(37, depth), "fp8_row")
    bias = torch.randn(37)
    y = product("general", x, w, TILE, bias=bias, steps_per_split=steps_per_split)
    assert_close(y, exact(x) @ exact(w).mT + bias)


@pytest.mark.parametrize("steps_per_split", [1, 2, 3])
def test_a_gate_and_its_up_projection_keep_their_sums_apart(steps_per_split):
    x = torch.randn(7, 150) / 4
    scheme = db.Scheme("uint4", 32, zero_point=True)
    gate, up = (db.quantize(uneven(21, 150), scheme) for _ in range(2))
    y = product("general", x, gate, TILE, up=up, activation="silu", steps_per_split=steps_per_split)
    assert_close(y, functional.silu(exact(x) @ exact(gate).mT) * (exact(x) @ exact(up).mT))


def test_each_tile_of_a_split_sum_has_a_counter_of_its_own():
    """Programs may run in any order. Here each tile's first split runs before any second one."""
    x, w = torch.randn(11, 192), db.quantize(uneven(70, 192), "int8_row")
    with triton_interpreter.last_axis_outermost():
        y = product("general", x, w, TILE, steps_per_split=1)
    assert_close(y, exact(x) @ exact(w).mT)


def test_the_global_scale_of_a_quantized_input_applies_to_both_products():
    x, gate, up = (db.quantize(uneven(rows, 256) / 3, "nvfp4") for rows in (7, 21, 21))
    y = product("dot_scaled", x, gate, (4, 16, 128), up=up, activation="relu", steps_per_split=1)
    assert_close(y, (exact(x) @ exact(gate).mT).relu() * (exact(x) @ exact(up).mT))


@pytest.mark.parametrize(
    ("method", "x_scheme", "scheme", "depth", "constants"),
    [
        ("packed", None, "nvfp4", 256, {"decoder": "pairs"}),
        ("packed", None, "nvfp4", 256, {"decoder": "gpu"}),
        ("packed", None, "mxfp4", 256, {"decoder": "pairs"}),
        ("packed", None, "fp8_group", 256, {"decoder": "pairs"}),
        ("packed", None, "fp8_row", 256, {"decoder": "gpu"}),
        ("general", None, "nvfp4", 256, {"overflows_half": True}),
        ("fp8_blocks", "fp8_group", "fp8_block", 128, {"rows_first": False}),
        ("fp8_blocks", "fp8_group", "fp8_group", 384, {"rows_first": True}),
        ("whole_rows", "int8_row", "int8_row", 384, {}),
        ("whole_rows", "fp8_row", "fp8_row", 384, {}),
        ("dot_scaled", "mxfp4", "mxfp8", 384, {}),
    ],
    ids=str,
)
def test_each_method_has_every_scale_applied_once(method, x_scheme, scheme, depth, constants):
    x = db.quantize(uneven(7, depth), x_scheme) if x_scheme else torch.randn(7, depth).to(BF16)
    w = db.quantize(uneven(21, depth), scheme)
    y = product(method, x, w, (4, 16, 128), **constants)
    assert_close(y, exact(x) @ exact(w).mT, error=4e-3 if "overflows_half" in constants else 1e-5)


def test_int8_sums_are_exact_past_the_24_bits_of_float32():
    """The first half of the sum passes 2 ** 25, and the second takes all but 1 off again."""
    codes = torch.full((2, 8192), 127, dtype=torch.int8)
    codes[:, 0], codes[:, 4096], codes[1, 4097:] = 1, 0, -127
    x, w = (db.QuantizedTensor(row[None].clone(), 1.0, "int8") for row in codes)
    assert product("whole_rows", x, w, (4, 16, 1024)).item() == 1


@pytest.mark.parametrize(
    ("scheme", "depth", "activation"),
    [("nvfp4", 1792, "gelu"), ("int4_group", 640, "gelu_tanh"), ("int4_group", 640, "relu"),
     ("mxfp6", 600, "silu")],
)  # fmt: skip
def test_the_epilogue_follows_the_sum_of_all_splits(triton_device, scheme, depth, activation):
    x, bias, residual = (torch.randn(shape, dtype=BF16) for shape in ((3, depth), (24,), (3, 24)))
    gate, up = (db.quantize(torch.randn(24, depth) / depth**0.5, scheme) for _ in range(2))
    activated = formulas.linear(exact(x), exact(gate), None, activation)
    expected = [
        formulas.linear(exact(x), exact(gate), exact(bias), activation, exact(residual)),
        activated * (exact(x) @ exact(up).mT),
    ]
    assert db.graph(db.gated_linear, x, gate, up).check("a100").staged_bytes > 0  # It is split.
    x, bias, residual, gate, up = (t.to(triton_device) for t in (x, bias, residual, gate, up))
    options = {"route": "triton", "out_dtype": torch.float32}
    with on_device(triton_device):
        y = db.linear(x, gate, bias, activation, residual=residual, **options)
        gated = db.gated_linear(x, gate, up, activation, **options)
        assert torch.equal(gated, db.gated_linear(x, gate, up, activation, **options))
    torch.testing.assert_close(
        [y.cpu().double(), gated.cpu().double()], expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.compiles
def test_it_compiles_for_experts():
    w = meta("int8_row", 6, 200, 300)
    operands = meta(BF16, 20, 300), w, meta(torch.int32, 6), meta(BF16, 6, 200)
    assert compiled_for("a100", db.graph(db.grouped_linear, *operands)).asm["cubin"]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu", "scheme", "rows", "instruction"),
    [
        ("a100", "nvfp4", 1, "HMMA"),
        ("a100", "fp8_row", 512, "HMMA"),
        ("a100", "mxfp6", 1, "HMMA"),
        ("l40s", "mxfp4", 512, "HMMA"),
        ("h100", "nvfp4", 512, "HGMMA"),
        ("h100", "int4_group", 1, "HMMA"),
        ("b200", "fp8_block", 512, "UTCHMMA"),
        ("rtx5090", "nvfp4", 64, "HMMA"),
        ("b200", "nvfp4", 1, "HMMA"),
        ("a100", "fp8_row", 1, "HMMA"),
        ("a100", "mxfp4", 13, "HMMA"),
        ("h100", "nvfp4", 100, "HGMMA"),
        ("l40s", ("fp8_group", "fp8_block"), 64, "QMMA"),
        ("b200", ("fp8_group", "fp8_block"), 64, "UTCQMMA"),
        ("rtx5090", ("fp8_group", "fp8_block"), 1, "QMMA"),
        ("b200", ("mxfp8", "mxfp4"), 512, "UTCQMMA"),
    ],
)
def test_it_uses_tensor_cores_and_spills_nothing(gpu, scheme, rows, instruction, tmp_path):
    x_kind, w_kind = scheme if isinstance(scheme, tuple) else (BF16, scheme)
    graph = db.graph(db.linear, meta(x_kind, rows, 4096), meta(w_kind, 14336, 4096))
    compiled = compiled_for(gpu, graph)
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    listing = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)
    assert instruction in listing and not re.search(r"\b(STL|LDL)\b", listing)
