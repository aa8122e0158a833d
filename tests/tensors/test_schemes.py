import dataclasses
import pickle

import pytest
import torch

import dtype_bridge as db
from dtype_bridge.tensors.schemes import (
    PRESETS,
    as_scheme,
    can_be_static,
    scale_rule_for,
    to_fields,
    with_block,
)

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


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("fp8", ("float8_e4m3fn", (), "float32", False, False)),
        ("fp8_row", ("float8_e4m3fn", (-1,), "float32", False, False)),
        ("fp8_block", ("float8_e4m3fn", (128, 128), "float32", False, False)),
        ("fp8_group", ("float8_e4m3fn", (128,), "float32", False, False)),
        ("int8", ("int8", (), "float32", False, False)),
        ("int8_row", ("int8", (-1,), "float32", False, False)),
        ("uint8", ("uint8", (), "float32", False, True)),
        ("int4_group", ("int4", (128,), "float32", False, False)),
        ("mxfp8", ("float8_e4m3fn", (32,), "float8_e8m0fnu", False, False)),
        ("mxfp6", ("float6_e2m3fn", (32,), "float8_e8m0fnu", False, False)),
        ("mxfp4", ("float4_e2m1fn", (32,), "float8_e8m0fnu", False, False)),
        ("nvfp4", ("float4_e2m1fn", (16,), "float8_e4m3fn", True, False)),
    ],
)
def test_a_preset_is_the_format_that_its_publisher_defines(name, fields):
    scheme = db.Scheme(*fields)
    assert as_scheme(scheme) is scheme
    assert as_scheme(name) == scheme and str(scheme) == scheme.name == name
    assert tuple(to_fields(scheme).values()) == fields
    assert pickle.loads(pickle.dumps(scheme)) == scheme


@pytest.mark.parametrize(
    ("given_block", "block"),
    [
        (None, ()),
        (1, (1,)),
        ([1, 7], (7,)),
        ((7, 1), (7, 1)),
        ((2, -1), (2, -1)),
        ((-1, 3), (-1, 3)),
        (2**48 - 1, (2**48 - 1,)),
    ],
)
def test_a_block_is_held_as_a_tuple_without_a_height_of_1(given_block, block):
    assert db.Scheme("int8", given_block).block == block


@pytest.mark.parametrize("block", [-2, 2**48, 2**49, 4.0, True, (2, 2, 2), (4, 0), "32"], ids=str)
def test_any_other_block_is_refused(block):
    with pytest.raises(db.ArgumentError, match="positive or -1"):
        db.Scheme("int8", block)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (("int1",), "can hold 1"),
        (("int8", 32, "int8"), "Scales are float32 or 8-bit floats"),
        (("int8", 32, "fp4"), "Scales are float32 or 8-bit floats"),
        (("int8", 32, "fp64"), "Scales are float32 or 8-bit floats"),
        (("int8", 32, "fp32", True), "take no global scale"),
        (("int8", 32, "e4m3", False, True), "integer elements and float32 scales"),
    ],
)
def test_types_that_do_not_go_together_are_refused(fields, message):
    with pytest.raises(db.ArgumentError, match=message):
        db.Scheme(*fields)


def test_a_dtype_is_scaled_per_tensor_with_a_zero_point_if_it_is_unsigned():
    assert as_scheme("int2") == db.Scheme("int2")
    assert as_scheme("uint4") == db.Scheme("uint4", zero_point=True)
    assert as_scheme(torch.float8_e5m2) == db.Scheme("e5m2")


def test_a_scheme_is_frozen_and_its_repr_builds_it_again():
    scheme = with_block(PRESETS["nvfp4"], (3, 5))
    assert (
        str(scheme)
        == "Scheme('float4_e2m1fn', block=(3, 5), scale='float8_e4m3fn', global_scale=True)"
    )
    assert scheme.name is None and with_block(PRESETS["uint8"], 4).zero_point
    with pytest.raises(dataclasses.FrozenInstanceError):
        scheme.block = ()


@pytest.mark.parametrize(
    ("name", "default", "stochastic_default", "rules"),
    [
        ("fp8", "nearest", "nearest", ["nearest"]),
        ("uint8", "nearest", "up", ["nearest"]),
        ("nvfp4", "nearest", "up", ["nearest", "search"]),
        ("mxfp4", "up", "up", ["up", "floor", "even", "search"]),
    ],
)
def test_each_type_of_scale_has_its_rules(name, default, stochastic_default, rules):
    scheme = PRESETS[name]
    assert (scale_rule_for(scheme, None), scale_rule_for(scheme, None, True)) == (
        default,
        stochastic_default,
    )
    for rule in "nearest", "up", "floor", "even", "search":
        if rule in rules:
            assert scale_rule_for(scheme, f" {rule.upper()}", True) == rule
        else:
            with pytest.raises(db.ArgumentError, match=f"not '{rule}'"):
                scale_rule_for(scheme, rule)


def test_a_scheme_with_a_scale_for_the_whole_tensor_can_be_static():
    assert [name for name, scheme in PRESETS.items() if can_be_static(scheme)] == [
        "fp8",
        "int8",
        "uint8",
        "nvfp4",
    ]
    assert not can_be_static(None)
