import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from strategies import quantize_calls, repeatably

import dtype_bridge as db
from dtype_bridge.tensors.base import QuantizedBase
from dtype_bridge.testing import exact
from dtype_bridge.testing.exact import exact_values


def test_it_does_not_run_our_kernels(monkeypatch):
    q = db.QuantizedTensor(
        torch.tensor([[0x21, 0xF7]], dtype=torch.uint8),
        torch.tensor([[128]], dtype=torch.uint8),
        "mxfp4",
    )
    monkeypatch.delattr(QuantizedBase, "dequantize")
    assert exact_values(q).tolist() == [[1.0, 2.0, 12.0, -12.0]]


@pytest.mark.slow
@given(quantize_calls(most=2000))
def test_it_reads_every_layout_as_dequantize_does(call):
    q = repeatably(*call)
    names = [db.info(kind).name for kind in (q.scheme.element, q.scheme.scale)]
    assume(all("int" in name or hasattr(ml_dtypes, name) or hasattr(np, name) for name in names))
    values, expected = exact_values(q).clamp(-3e38, 3e38), q.dequantize(torch.float64)
    torch.testing.assert_close(
        values, expected.clamp(-3e38, 3e38), rtol=1e-6, atol=1e-37, equal_nan=True
    )


@pytest.mark.parametrize(
    ("name", "values"),
    [("int3", [0, 3, -4, -1, -2]), ("uint3", [0, 3, 4, 7, 6]), ("int8", [0, 3, 4, 7, -2])],
)
def test_an_integer_is_read_from_its_own_bits(name, values):
    codes = np.array([0, 3, 4, 7, 0xFE], np.uint8)
    assert exact.values_of_codes(codes, db.info(name)).tolist() == values


def test_finite_codes_are_in_the_order_of_their_values():
    assert exact.finite_codes(db.info("int3")).tolist() == [4, 5, 6, 7, 0, 1, 2, 3]
    codes = exact.finite_codes(db.info("e5m2"))
    assert (len(codes), codes[0], codes[-1]) == (248, 0xFB, 0x7B)


@pytest.mark.parametrize(("tile_rows", "shape"), [(128, (2, 3, 32, 4, 4)), (8, (32, 3, 8, 4))])
def test_tile_offsets_follow_nvidias_layouts(tile_rows, shape):
    memory = np.arange(256 * 12).reshape(shape)
    # A row is (tile, group of 32, row in the group), and a column is (tile, column in the tile).
    matrix = memory.transpose((0, 3, 2, 1, 4) if tile_rows == 128 else (0, 2, 1, 3))
    assert np.array_equal(exact.tile_offsets(200, 9, tile_rows), matrix.reshape(256, 12)[:200, :9])


@pytest.mark.parametrize(
    ("scheme", "shape", "options", "block"),
    [
        ("fp8", (), {}, [1]),
        ("fp8", (0, 3), {}, [1, 3]),
        ("uint8", (3, 5, 7), {"batch_dims": 1}, [1, 5, 7]),
        ("int8_row", (3, 5, 7), {"axis": (1, 2)}, [1, 5, 7]),
        ("mxfp6", (37, 3), {"axis": 0}, [32, 1]),
        ("mxfp4", (3, 130, 69), {"swizzle": True}, [1, 1, 32]),
        ("mxfp4", (3, 69, 5), {"axis": 1, "swizzle": "rows"}, [1, 32, 1]),
        ("nvfp4", (3, 2, 35), {"batch_dims": 1}, [1, 1, 16]),
        (db.Scheme("e4m3", (3, 5)), (2, 7, 11), {}, [1, 3, 5]),
        (db.Scheme("e4m3", (3, 5)), (11,), {}, [5]),
        (db.Scheme("uint4", 4, zero_point=True), (2, 7), {}, [1, 4]),
    ],
    ids=str,
)
def test_blocks_and_values_of_each_kind_of_layout(scheme, shape, options, block):
    q = db.quantize(torch.randn(shape) * torch.randn(shape).exp(), scheme, **options)
    assert exact.block_shape(q) == block
    torch.testing.assert_close(exact_values(q), q.dequantize(torch.float64), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.int8])
def test_a_plain_tensor_keeps_its_values(dtype):
    assert exact_values(torch.tensor([-3, 96]).to(dtype)).tolist() == [-3, 96]
