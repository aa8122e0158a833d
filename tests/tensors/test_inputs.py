import json
import math

import pytest
import torch
from helpers import assert_same_quantized
from quantized_samples import varied

import dtype_bridge as db
from dtype_bridge.tensors import inputs
from dtype_bridge.tensors.inputs import (
    InputFormat,
    check_static_scale,
    format_from_text,
    quantized_input,
    quantizer_for,
    static_count,
)
from dtype_bridge.tensors.leaves import from_leaves, leaves_of
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.spec import scheme_to_numbers


def how_of(scheme, axis=-1, swizzled=False):
    return InputFormat(PRESETS.get(scheme, scheme), axis, swizzled)


def text_of(scheme):
    return json.dumps([scheme_to_numbers(PRESETS[scheme]), [-1], False])


HALF, NINE = torch.tensor(0.5), torch.tensor(9, dtype=torch.uint8)
CASES = [
    (how_of("fp8"), [], {}),
    (how_of("fp8"), [HALF.view(torch.int32)], {"scale": 0.5}),
    (how_of("uint8"), [], {}),
    (how_of("uint8"), [HALF, NINE], {"scale": 0.5, "zero_point": 9}),
    (how_of("nvfp4", swizzled=True), [], {"swizzle": "rows"}),
    (how_of("nvfp4", 1), [HALF], {"scale": 0.5}),
    (how_of("mxfp8", 1, swizzled=True), [], {"swizzle": "rows"}),
    (how_of("int8_row", (1, 2)), [], {}),
    (how_of(db.Scheme("uint4", 4, zero_point=True), 0), [], {}),
    (how_of(db.Scheme("fp4", (), "e4m3", global_scale=True)), [HALF], {"scale": 0.5}),
]


@pytest.mark.parametrize("for_operator", [False, True])
@pytest.mark.parametrize(("how", "static", "options"), CASES, ids=range(len(CASES)))
def test_an_input_is_quantized_as_quantize_does_it(how, static, options, for_operator):
    for x in varied(3, 17, 35), varied(35, 3, 17).half().permute(1, 2, 0):
        q = quantized_input(x, how, static, for_operator)
        assert_same_quantized(
            from_leaves(q._spec, iter(leaves_of(q))),
            db.quantize(x, how.scheme, how.axis, **options),
        )
        assert not static or static[0].data_ptr() in [leaf.data_ptr() for leaf in leaves_of(q)]
        traced = quantized_input(x.to("meta"), how, static, for_operator)
        for fake, real in zip(leaves_of(traced), leaves_of(q), strict=True):
            assert fake.is_meta and (fake.shape, fake.stride(), fake.dtype) == (
                real.shape,
                real.stride(),
                real.dtype,
            )


def test_by_default_the_result_has_its_own_dtypes():
    assert (
        quantized_input(torch.ones(3, 32), how_of("mxfp8"), []).scale.dtype == torch.float8_e8m0fnu
    )


def test_an_empty_input_has_finite_scales():
    q = quantized_input(torch.ones(0, 16), how_of("nvfp4"), [])
    assert (q.global_scale, q.dequantize().shape) == (1, (0, 16))


def test_a_lazily_negated_input_and_a_single_value_are_read():
    x = torch.tensor([1 + 448j]).conj().imag
    assert quantized_input(x, how_of("fp8"), []).dequantize().tolist() == [-448]


@pytest.mark.parametrize("shape", [(3, 32), (3, 32, 5)])
@pytest.mark.parametrize("for_operator", [False, True])
def test_the_gradient_passes_straight_through(shape, for_operator):
    x = torch.randn(shape, requires_grad=True)
    q = quantized_input(x, how_of("int8_row", 1), [], for_operator)
    assert not q.scale.requires_grad
    q.dequantize().backward(x.detach())
    assert torch.equal(x.grad, x)


def test_the_memory_format_is_noted_if_the_codes_may_not_show_it():
    def formats(x, axis):
        links = quantized_input(x, how_of("mxfp8", axis), [])._links
        return links and links.source_formats

    plain, last = torch.contiguous_format, torch.channels_last
    assert formats(torch.ones(2, 3, 4, 5), 1) == formats(torch.ones(3, 4, 5), -3) == (plain, plain)
    assert formats(torch.ones(2, 3, 4, 5).to(memory_format=last), -1) == (last, plain)
    assert formats(torch.ones(3, 4, 5), -1) is None and formats(torch.ones(4, 5), 0) is None


@pytest.mark.parametrize(
    ("how", "shape", "room"),
    [
        # 150 rows go to the bucket of 160, 550 to that of 640, and 1100 to that of 1280.
        (how_of("nvfp4"), (3, 50, 48), [160 * 24, 160 * 3, 4]),
        (how_of("nvfp4", swizzled=True), (1100, 80), [1280 * 40, 1280 * 8, 4]),
        (how_of("mxfp8", swizzled=True), (550, 32), [640 * 32, 640 * 4]),
        (how_of("fp8_row"), (5, 7), [8 * 7, 8 * 4]),
        (how_of("fp8_row"), (8, 7), [8 * 7, 8 * 4]),
        (how_of("fp8"), (5, 7), [8 * 7, 4]),
        (how_of("fp8_row", 0), (5, 7), [5 * 7, 7 * 4]),
        (how_of("fp8_row", 1), (5, 7), [5 * 7, 5 * 4]),
    ],
    ids=range(8),
)
def test_off_the_cpu_rows_get_room_for_their_bucket(how, shape, room):
    x = torch.ones(shape, device="meta")
    leaves = quantizer_for(x, how, is_static=False).found(x, [])
    assert [leaf.untyped_storage().nbytes() for leaf in leaves] == room
    x = torch.ones(shape)
    for leaf, on_cpu in zip(
        leaves, quantizer_for(x, how, is_static=False).found(x, []), strict=True
    ):
        assert (leaf.shape, leaf.nbytes) == (on_cpu.shape, on_cpu.untyped_storage().nbytes())


def test_a_quantizer_is_kept_for_real_tensors_only():
    x, how = torch.ones(3, 5), how_of("fp8")
    assert quantizer_for(x, how, False) is quantizer_for(x + 1, how, False)
    assert quantizer_for(x.to("meta"), how, False) is not quantizer_for(x, how, False)


@pytest.mark.parametrize("value", [0.0, -0.5, math.inf])
def test_a_static_scale_is_positive_and_finite(value):
    check_static_scale(torch.tensor(1e-30))
    check_static_scale(torch.tensor(value, device="meta"))
    with pytest.raises(db.ArgumentError, match=f"positive and finite, not {value}"):
        quantized_input(torch.ones(3), how_of("fp8"), [torch.tensor(value)])


def test_the_text_of_an_exported_program_is_read():
    assert format_from_text(text_of("nvfp4")) == how_of("nvfp4")
    assert (static_count(PRESETS["nvfp4"]), static_count(PRESETS["uint8"])) == (1, 2)


@pytest.mark.parametrize(
    ("scheme", "static", "codes"), [("int8", [HALF], [6]), ("uint8", [HALF, NINE], [15])]
)
def test_layers_that_share_an_input_need_equal_static_scales(scheme, static, codes):
    x = torch.tensor([3.0])
    for layers in 2, 3:
        (data,) = inputs.OPERATOR(x, static * layers, text_of(scheme))
        assert data.tolist() == codes
        for change in -1, 1:
            with pytest.raises(db.ArgumentError, match="have since come to differ"):
                inputs.OPERATOR(x, [*(static * layers)[:-1], static[-1] + change], text_of(scheme))
