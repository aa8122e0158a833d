import pytest
import torch

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS

X = torch.ones(4, 64)


def test_schemes_are_read_as_people_type_them():
    for spelling in (" NVFP4\n", db.Scheme(torch.float4_e2m1fn_x2, [1, 16], "fp8", True)):
        assert db.quantize(X, spelling).scheme.name == "nvfp4"
    assert db.quantize(X, "FP8-row").scheme.name == "fp8_row"
    assert db.quantize(X, torch.float8_e4m3fn).scheme.name == "fp8"


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"fp8", "int8", "uint8"}))
def test_a_scheme_given_as_a_type_points_to_quantize(name):
    with pytest.raises(db.UnknownTypeError, match="Use quantize"):
        db.cast(X, name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.quantize(X, "nvpf4"), "Did you mean 'nvfp4'"),
        (lambda: db.quantize(X, "bf16"), "use cast"),
        (lambda: db.quantize(X, "e8m0"), "signed floats or integers"),
        (lambda: db.quantize(X, "nvfp4", scale_rule="floor"), "'nearest' or 'search'"),
        (lambda: db.Scheme("fp8", 0), "positive or -1"),
        (lambda: db.Scheme("fp8", 32, "bf16"), "float32 or 8-bit floats"),
        (lambda: db.Scheme("fp8", 32, "e8m0", global_scale=True), "take no global scale"),
        (lambda: db.Scheme("fp8", zero_point=True), "integer elements"),
        (lambda: db.Scheme("uint4", 32), "zero_point=True"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()
