import pytest
import torch
from helpers import SCHEMES

import dtype_bridge as db
from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.spec import (
    QuantizedSpec,
    scheme_from_numbers,
    scheme_to_numbers,
    spec_from_numbers,
    spec_to_numbers,
    spec_to_state,
)

NAMES = list(FORMATS)
TILES = db.Scheme("fp4", (16, 32), "e4m3", global_scale=True)
SPEC = QuantizedSpec(TILES, torch.Size([3, 5, 7]), (2, 0), torch.bfloat16)


def test_the_numbers_that_exported_programs_hold_keep_their_order():
    types = [NAMES.index("float4_e2m1fn"), NAMES.index("float8_e4m3fn")]
    flags, block, axes = [1, 0], [2, 16, 32], [2, 2, 0]
    assert spec_to_numbers(SPEC) == [*types, *flags, *block, *axes, 3, NAMES.index("bfloat16"), 0]


def test_schemes_are_read_back_one_after_another():
    numbers = iter([number for scheme in SCHEMES for number in scheme_to_numbers(scheme)])
    assert [scheme_from_numbers(numbers) for _ in SCHEMES] == SCHEMES
    assert list(numbers) == []


@pytest.mark.parametrize(
    "spec", [SPEC, QuantizedSpec(PRESETS["mxfp8"], torch.Size([]), 0, torch.float16, True)]
)
def test_a_spec_takes_only_its_own_numbers_and_sizes(spec):
    numbers, sizes = iter([*spec_to_numbers(spec), 99]), iter([*spec.shape, 98])
    assert spec_from_numbers(numbers, sizes) == spec
    assert (list(numbers), list(sizes)) == ([99], [98])


def test_a_pickle_holds_plain_values():
    scheme = {
        "element": "float4_e2m1fn",
        "block": (16, 32),
        "scale": "float8_e4m3fn",
        "global_scale": True,
        "zero_point": False,
    }
    state = spec_to_state(SPEC)
    assert state == {
        "scheme": scheme,
        "shape": (3, 5, 7),
        "axis": (2, 0),
        "dtype": torch.bfloat16,
        "swizzled": False,
    }
    assert type(state["shape"]) is tuple
