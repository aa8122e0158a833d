import cudnn
import pytest
import torch

import dtype_bridge as db

PAIRS = torch.zeros(3, 4, 16, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


@pytest.mark.parametrize(
    ("tensor", "shape", "strides"),
    [
        (PAIRS, (3, 4, 32), (128, 32, 1)),
        (PAIRS.mT, (3, 32, 4), (128, 1, 32)),
        (PAIRS[0, :, :8], (4, 16), (32, 1)),
        (db.quantize(torch.ones(4, 7), "nvfp4").mT, (7, 4), (1, 8)),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_fp4_is_counted_in_values(tensor, shape, strides):
    spec = db.describe(tensor)
    assert (spec.dtype, spec.shape, spec.strides) == (db.DataType.FLOAT4_E2M1FN, shape, strides)
    declared = db.cudnn_tensor(cudnn.pygraph(), tensor)
    assert (tuple(declared.get_dim()), tuple(declared.get_stride())) == (shape, strides)
    assert declared.get_data_type() == cudnn.data_type.FP4_E2M1


def test_one_pair_in_each_row_needs_its_axis_named():
    column = PAIRS.view(-1, 1)
    assert db.describe(column, packed_axis=1).shape == (192, 2)
    assert db.describe(column, packed_axis=0).shape == (384, 1)


def test_uint8_is_fp4_only_on_request():
    carrier = PAIRS.view(torch.uint8)
    assert db.describe(carrier).shape == (3, 4, 16)
    assert db.describe(carrier, interpret_uint8_as_fp4x2=True) == db.describe(PAIRS)


def test_packed_codes_of_other_widths():
    assert db.describe(db.quantize(torch.ones(2, 32), "mxfp6")).strides == (32, 1)
    assert db.describe(db.quantize(torch.ones(2, 32), "int4_group")).dtype == db.DataType.INT4


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_alignment_is_that_of_the_first_element(device):
    x = torch.zeros(64, dtype=torch.float16, device=device)
    assert [db.describe(x[start:]).alignment for start in (1, 4, 8)] == [2, 8, 16]
    assert db.describe(x).alignment >= 64


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (lambda: PAIRS[..., ::2], "unit stride"),
        (lambda: torch.empty(4, dtype=torch.int4), "a byte for each value"),
        (lambda: torch.empty(4, dtype=torch.float8_e4m3fnuz), "another bias"),
        (lambda: torch.empty(0, 4), "empty"),
        (lambda: torch.tensor([1j]).conj(), "resolve_conj"),
    ],
)
def test_what_cudnn_would_misread_is_refused(tensor, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        db.cudnn_tensor(cudnn.pygraph(), tensor())
