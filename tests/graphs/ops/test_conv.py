"""conv and conv_transpose, against torch's."""

import pytest
import torch
from cases import BF16, E4M3
from operator_calls import (
    DEVICES,
    ask,
    assert_gradients_match,
    assert_parts_match,
    blank,
    computed,
    integers,
    outputs_of,
    refusal,
    regions_of,
)
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.arithmetic import reference_arithmetic
from dtype_bridge.graphs.ops.conv import CONV, at_the_ends
from dtype_bridge.graphs.ops.operator import Output

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
F64, CHANNELS_LAST = torch.float64, torch.channels_last
# The function, the shapes of x and w, and the geometry.
CASES = [
    (db.conv, (2, 3, 11), (5, 3, 4), {}),
    (db.conv, (3, 19), (5, 3, 4), {"stride": 3, "padding": 2, "dilation": 3}),
    (db.conv, (2, 15, 13, 9), (6, 5, 4, 3), {"stride": (3, 2), "padding": (3, 1), "groups": 3}),
    (db.conv, (3, 9, 14), (5, 3, 4, 6), {"padding": "same", "dilation": (1, 3)}),
    (db.conv, (2, 3, 9, 8), (5, 3, 3, 4), {"padding": "same", "dilation": (3, 1)}),
    (db.conv, (1, 2, 5, 6, 7), (3, 2, 2, 3, 4), {"padding": "valid", "stride": [2]}),
    (db.conv, (1, 1, 1), (1, 1, 1), {}),
    (db.conv_transpose, (2, 3, 7), (3, 5, 4), {}),
    (db.conv_transpose, (3, 7), (3, 5, 4), {"stride": 3, "padding": 3, "output_padding": 2}),
    (db.conv_transpose, (2, 6, 5, 4), (6, 5, 4, 3), {"groups": 3,
     "stride": (3, 1), "dilation": (1, 3), "padding": (0, 1), "output_padding": (1, 2)}),
]  # fmt: skip


def case_of(function, x_shape, w_shape, geometry, **options):
    """A call with a bias, and torch's function of its operands."""
    theirs = getattr(functional, f"{function.__name__}{len(w_shape) - 2}d")
    x, w = torch.randn(x_shape, dtype=F64), torch.randn(w_shape, dtype=F64)
    channels = theirs(x, w, **geometry).shape[1 - len(w_shape)]
    call = call_of(function, x, w, torch.randn(channels, dtype=F64), **geometry, **options)
    activation = functional.silu if "activation" in options else torch.clone
    return call, lambda x, w, bias, _: activation(theirs(x, w, bias, **geometry))


@pytest.mark.parametrize("case", CASES)
def test_shapes_values_and_parts_are_torchs(case):
    call, reference = case_of(*case, activation="silu")
    expected = reference(*call.operands)
    assert ask("outputs", call) == [Output(tuple(expected.shape), F64)]
    torch.testing.assert_close(computed(call), expected)
    assert_parts_match(call, expected)


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_torchs_and_only_those_wanted(case):
    assert_gradients_match(*case_of(*case, activation="silu"), wanted=[0, 1, 2])
    for place in range(3):
        assert_gradients_match(*case_of(*case), wanted=[place])


def test_an_odd_amount_of_same_padding_goes_to_the_end():
    options = call_of(db.conv, blank(3, 9, 9), blank(5, 3, 6, 5), padding=" Same").options
    assert (options.padding, options.end_padding) == ((2, 2), (3, 2))
    assert options.output_padding == [-1, 0]
    assert functional.pad(torch.ones(2, 3, 4), at_the_ends([5, 7])).shape == (2, 8, 11)


def test_parts_are_single_images_in_windows_of_channels():
    call, reference = case_of(db.conv_transpose, (5, 3, 2), (3, 300, 1), {})
    images, channels = [(0, 1), (2, 3), (4, 5)], [(0, 128), (86, 214), (172, 300)]
    assert regions_of(call) == [(image, run) for run in channels for image in images]
    assert_parts_match(call, reference(*call.operands))
    assert regions_of(call_of(db.conv, blank(6, 2), blank(300, 3, 1), groups=2)) == [((0, 300),)]
    unbiased = call_of(db.conv, integers(3, 2), integers(300, 3, 1))
    assert regions_of(unbiased) == [(run,) for run in channels]
    assert_parts_match(unbiased, torch.conv1d(*unbiased.operands[:2]))


def test_a_sum_has_a_term_for_each_weight_of_one_output_channel():
    assert ask("depth", call_of(db.conv, blank(3, 9, 9), blank(5, 3, 2, 7))) == 3 * 2 * 7
    assert ask("depth", call_of(db.conv_transpose, blank(5, 9, 9), blank(5, 3, 2, 7))) == 5 * 2 * 7


def test_it_is_bare_with_no_bias_and_no_epilogue():
    x, w = blank(3, 9), blank(5, 3, 2)
    extras = [{}, {"bias": blank(5)}, {"activation": "relu"}]
    found = [ask("is_bare", call_of(db.conv, x, w, **extra)) for extra in extras]
    assert found == [True, False, False]


@pytest.mark.parametrize(("dtype", "small"), [(BF16, 2.0**-10), (F64, 2.0**-40)])
def test_a_bias_is_added_before_the_sums_are_rounded(dtype, small):
    x, bias = torch.ones(1, 1, 1, dtype=dtype), torch.tensor([small], dtype=dtype)
    call = call_of(db.conv, x, x, bias, out_dtype=F64)
    assert computed(call, reference_arithmetic(dtype)).item() == 1 + small


def test_the_epilogue_gets_its_scale_and_gives_its_amax():
    x, w = integers(2, 3, 5), integers(4, 3, 1)
    y, amax = db.conv(x, w, out_dtype=E4M3, out_scale=0.5, return_amax=True, route="torch")
    assert y.scale == 0.5 and amax == torch.conv1d(x, w).abs().max()
    assert outputs_of(db.conv, x.to(E4M3), w.half())[0].dtype == torch.float16


def format_of_output(call, **changes):
    return CONV.outputs(call.options._replace(**changes), call.operands)[0].memory_format


def test_one_image_and_a_volume_may_be_channels_last():
    image, w = torch.ones(5, 6, 3).permute(2, 0, 1), torch.ones(4, 3, 2, 2)
    for kernel in w, w.contiguous(memory_format=CHANNELS_LAST):
        y = computed(call_of(db.conv, image, kernel))
        assert y.stride() == torch.conv2d(image, kernel).stride()
    volume = torch.ones(2, 3, 4, 4, 4).contiguous(memory_format=torch.channels_last_3d)
    assert format_of_output(call_of(db.conv, volume, w[..., None])) == torch.channels_last_3d


def test_a_quantized_operand_counts_as_its_source_but_in_the_first_exported_programs():
    x, w = torch.ones(2, 32, 5, 6), torch.ones(4, 32, 2, 2)
    x_last, w_last = (t.contiguous(memory_format=CHANNELS_LAST) for t in (x, w))
    blocks = call_of(db.conv, x, db.quantize(w_last, "mxfp8", axis=1))
    assert format_of_output(blocks) == CHANNELS_LAST
    assert format_of_output(blocks, channels_last=None) == torch.contiguous_format
    codes = db.QuantizedTensor(x_last.to(E4M3), torch.ones(()), "fp8")
    assert format_of_output(call_of(db.conv, codes, w)) == CHANNELS_LAST
    assert format_of_output(call_of(db.conv, x_last, w), channels_last=None) == CHANNELS_LAST
    one_image = call_of(db.conv, x[0], w_last)
    assert format_of_output(one_image, channels_last=None) == torch.contiguous_format


def test_the_largest_sizes_are_taken():
    call = call_of(db.conv, blank(900, 5), blank(300, 3, 1), stride=2**31 - 1, groups=300)
    assert ask("outputs", call)[0].shape == (300, 1)


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((4, 5), (6, 4), {}, "3 to 5 axes, not shape (6, 4)"),
        ((4, 5), (6, 4, 1, 1, 1, 1), {}, "3 to 5 axes"),
        ((4, 5), (6, 4, 3, 3), {}, "A 2-D convolution cannot take an input of shape (4, 5)"),
        ((1, 1, 4, 5), (6, 4, 3), {}, "A 1-D convolution cannot take"),
        ((4, 5), (6, 4, 3), {"groups": 2}, "(6, 4, 3) in 2 groups does not fit the 4 channels"),
        ((5, 5), (6, 4, 3), {}, "does not fit the 5 channels"),
        ((12, 5), (7, 4, 3), {"groups": 3}, "in 3 groups does not fit"),
        ((4, 5), (0, 4, 3), {}, "does not fit"),
        ((4, 4), (6, 4, 3), {"dilation": 2}, "(4, 4) is too small for the kernel (6, 4, 3)"),
        ((4, 1), (6, 4, 5), {}, "too small"),
        ((4, 0), (6, 4, 3), {"padding": 2}, "too small"),
        ((4, 5), (6, 4, 3), {"bias": blank(4)}, "bias has shape (4,), not (6,)"),
        ((4, 5), (6, 4, 3), {"bias": blank(7)}, "bias has shape (7,), not (6,)"),
        ((4, 5), (6, 4, 3), {"stride": 0}, "stride is an integer from 1 up, not 0"),
        ((4, 5), (6, 4, 3), {"stride": 2**31}, "stride is an integer"),
        ((4, 5), (6, 4, 3), {"stride": (1, 1)}, "stride is an integer"),
        ((4, 5), (6, 4, 3), {"stride": ()}, "stride is an integer"),
        ((4, 5, 5), (6, 4, 3, 3), {"dilation": 0}, "dilation is an integer from 1 up or 2 of them"),
        ((4, 5), (6, 4, 3), {"padding": -1}, "padding is an integer from 0 up"),
        ((4, 5), (6, 4, 3), {"padding": "full"}, "padding is an integer from 0 up, not 'full'"),
        ((4, 5), (6, 4, 3), {"padding": "zeros"}, "padding is an integer"),
        ((4, 5), (6, 4, 3), {"padding": 1.5}, "padding is an integer"),
        ((4, 5), (6, 4, 3), {"groups": 0}, "groups is an integer from 1 up, not 0"),
        ((4, 5), (6, 4, 3), {"padding": "same", "stride": 2}, "with a stride of 1"),
        ((6, 5), (6, 4, 3), {"padding": "same", "transposed": True}, "for a plain convolution"),
        ((4, 5), (6, 4, 3), {"output_padding": 1, "stride": 2}, "for a transposed convolution"),
        ((4, 5), (6, 4, 3), {"output_padding": -1}, "for a transposed convolution"),
        ((6, 5), (6, 4, 3), {"output_padding": -1, "transposed": True}, "an integer from 0 up"),
        ((6, 5), (6, 4, 3), {"output_padding": 1, "transposed": True}, "less than the stride"),
        ((6, 5), (6, 4, 3), {"output_padding": 2, "transposed": True}, "less than the stride"),
    ],
)
def test_a_bad_geometry_is_refused(x, w, options, message):
    with refusal(message):
        db.conv_graph(blank(*x), blank(*w), **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("w_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_has_torchs_memory_format(device, x_format, w_format):
    x = torch.randn(2, 16, 6, 6, device=device).contiguous(memory_format=x_format)
    w = torch.randn(16, 16, 3, 3, device=device).contiguous(memory_format=w_format)
    for ours, theirs in ((db.conv, torch.conv2d), (db.conv_transpose, torch.conv_transpose2d)):
        assert ours(x, w).stride() == theirs(x, w).stride()
        assert ours(db.quantize(x, "fp8"), db.quantize(w, "fp8")).stride() == theirs(x, w).stride()
    assert db.conv(x, db.quantize(w, "nvfp4", axis=1)).stride() == torch.conv2d(x, w).stride()
