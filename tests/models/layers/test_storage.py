"""The names, types and layouts of the tensors in which a layer holds a weight."""

import copy
import dataclasses
import pickle

import pytest
import torch
from converted_models import (
    entry,
    hadamard_matrix,
)
from helpers import sqnr
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import storage

CONV_SCHEMES = "fp8", "fp8_row", "int8_row", "mxfp8", "nvfp4", "bf16"


FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "scheme"),
    [
        *[(nn.Conv2d, scheme) for scheme in (*CONV_SCHEMES, "int8")],
        (nn.Conv1d, "nvfp4"),
        (nn.Conv1d, "int8"),
        (nn.Conv3d, "fp8"),
        (nn.Conv3d, "int8"),
        (nn.ConvTranspose2d, "mxfp8"),
        (nn.ConvTranspose2d, "int8_row"),
    ],
)
def test_a_convolutions_output_has_torchs_strides(cls, scheme):
    rank = int(cls.__name__[-2])
    plain = torch.randn(2, 32, *[5] * rank)
    channels_last = plain.movedim(1, -1).contiguous().movedim(-1, 1)
    for weight_format in {torch.contiguous_format, FORMATS.get(rank, torch.contiguous_format)}:
        # For a smaller kernel, the CPU has a conv3d that ignores the memory format.
        original = cls(32, 16, 4).to(memory_format=weight_format)
        for activations in {None, None if scheme == "bf16" else scheme}:
            layer = models.convert(copy.deepcopy(original), scheme, activations=activations)
            assert layer.weight.stride() == original.weight.stride()
            for x in plain, channels_last, plain[0], channels_last[0]:
                for records_gradient in False, True:
                    with torch.set_grad_enabled(records_gradient):
                        assert layer(x).stride() == original(x).stride()
                        assert sqnr(original(x), layer(x)) > 14


def test_float32_is_held_as_int32_and_codes_as_bytes():
    bits = storage.as_integers(torch.tensor([1.0]))
    assert_close(bits, torch.tensor([0x3F800000], dtype=torch.int32))
    assert_close(storage.from_integers(bits), torch.tensor([1.0]))
    for dtype, code in (torch.float8_e4m3fn, 0x38), (torch.int8, 1):
        codes = storage.as_integers(torch.ones(1).to(dtype))
        assert_close(storage.from_integers(codes), torch.tensor([code], dtype=torch.uint8))


@pytest.mark.parametrize(
    ("plan", "endings"),
    [
        (entry("int8_row"), ["data_int8", "scale_float32_per_row", None, None]),
        (entry("uint8"), ["data_uint8", "scale_float32_per_tensor", None, "zero_point"]),
        (
            entry("fp8_block", rotate=8),
            ["data_float8_e4m3fn_rotated_8", "scale_float32_per_128x128", None, None],
        ),
        (
            entry("nvfp4", activations="nvfp4"),
            ["data_float4_e2m1fn", "scale_float8_e4m3fn_per_16_128x4", "global_scale", None],
        ),
    ],
)
def test_the_names_spell_out_the_scheme(plan, endings):
    assert list(storage.TensorNames.of(plan)) == [
        ending and f"stored_weight_{ending}" for ending in endings
    ]


def test_an_inputs_scales_are_named_for_its_scheme_and_the_scale_comes_first():
    plan = entry(weight="up", activations="uint8")
    names = {
        keyword: storage.input_scale_name(plan, keyword) for keyword in ("zero_point", "scale")
    }
    stored = storage.StoredWeight(entry=plan, dtype_name="dtype", input_names=names)
    assert stored.static_names == [
        f"stored_up_input_{keyword}_for_uint8_float32_per_tensor"
        for keyword in ("scale", "zero_point")
    ]
    assert stored.tensor_names == ["dtype", *names.values()]
    tensors = dict.fromkeys(names.values(), torch.tensor(0x40000000, dtype=torch.int32))
    assert stored.input_scales(tensors) == {"zero_point": 2, "scale": 2}


def holding(plan, memory_format="contiguous_format"):
    """Returns a quantized weight, its record, and the tensors that hold it."""
    q = db.quantize(
        torch.randn(plan.held_shape),
        plan.scheme,
        plan.axis(plan.scheme),
        batch_dims=plan.batch_dims,
    )
    stored = storage.StoredWeight(
        entry=plan,
        dtype_name="dtype",
        names=storage.TensorNames.of(plan),
        axis=q.axis,
        order=storage.order_for(plan, q),
        memory_format=memory_format,
    )
    return q, stored, stored.held_tensors(q) | {"dtype": torch.empty(0)}


GPT2 = {"out_axes": (1,), "in_axis": 0}
STACK = {"batch_dims": 1, "out_axes": (0, 2), "in_axis": 1}


@pytest.mark.parametrize(
    ("plan", "shapes"),  # A band of swizzled scales is 128 rows by whole tiles of 4 columns.
    [
        (entry("int8_row", (6, 40)), [(6, 40), (6, 1)]),
        (entry("int8_row", (40, 6), **GPT2), [(6, 40), (6, 1)]),
        (entry("uint8", (6, 40)), [(6, 40), (), ()]),
        (entry("nvfp4", (6, 48, 5, 7)), [(6, 5, 7, 24), (6, 5, 7, 3), ()]),
        (entry("nvfp4", (128, 80), "nvfp4"), [(128, 40), (1, 1024), ()]),
        (entry("nvfp4", (129, 64), "nvfp4"), [(129, 32), (2, 512), ()]),
        (entry("nvfp4", (80, 260), "nvfp4", **GPT2), [(260, 40), (3, 1024), ()]),
        (entry("nvfp4", (5, 80, 130), "nvfp4", **STACK), [(5, 130, 40), (5, 2, 1024), (5,)]),
        (entry("mxfp4", (0, 32), "mxfp4"), [(0, 16), (0, 0)]),
    ],
)
def test_a_weight_is_held_with_its_inputs_last_and_read_back_as_it_was(plan, shapes):
    q, stored, tensors = holding(plan)
    held = [tensors[name] for name in stored.tensor_names[1:]]
    assert [tensor.shape for tensor in held] == shapes
    assert all(tensor.is_contiguous() and not tensor.is_floating_point() for tensor in held)
    back = stored.quantized(tensors)
    assert back.swizzled == plan.is_swizzled and back.data.data_ptr() == held[0].data_ptr()
    assert torch.equal(stored.decoded(back), q.dequantize())


def test_packed_codes_keep_their_own_axis_and_bytes_take_the_plans():
    for scheme, order in (
        ("mxfp4", (1, 0)),
        ("mxfp6", (1, 0)),
        (db.Scheme("int7", 32), (1, 0)),
        ("mxfp8", (0, 1)),
    ):
        assert storage.order_for(entry(scheme), db.quantize(torch.ones(32, 32), scheme, 0)) == order


def test_a_weight_has_the_dtype_of_its_empty_tensor_and_a_shard_its_own_shape():
    q, stored, tensors = holding(entry())
    assert stored.quantized(tensors | {"dtype": torch.empty(0).half()}).dtype == torch.float16
    rows = {name: tensor[:2] for name, tensor in tensors.items()}
    assert torch.equal(
        stored.quantized(rows, torch.float64, (2, 40)).dequantize(), q.dequantize(torch.float64)[:2]
    )


def test_a_scale_for_the_whole_tensor_follows_the_codes_to_their_device():
    _, stored, tensors = holding(entry("int8"))
    tensors[stored.names.data] = tensors[stored.names.data].to("meta")
    assert stored.quantized(tensors).scale.is_meta


def test_decoding_undoes_a_rotation_and_joins_groups():
    q, stored, _ = holding(entry(shape=(8, 5), rotate=8, **GPT2))
    assert_close(stored.decoded(q), hadamard_matrix(8) @ q.dequantize())
    q, stored, _ = holding(entry(shape=(6, 5, 7), transposed_groups=2, **GPT2))
    assert torch.equal(stored.decoded(q), q.dequantize().reshape(6, 5, 7))


def test_a_convolutions_weight_comes_back_in_the_originals_memory_format():
    _, stored, tensors = holding(
        entry(shape=(6, 4, 3, 5)), storage.name_of_format(torch.channels_last)
    )
    q = stored.quantized(tensors)
    assert stored.decoded(q).stride() == (60, 1, 20, 4)
    assert db.conv(torch.ones(2, 4, 7, 7), q).is_contiguous(memory_format=torch.channels_last)


def test_a_record_is_fixed_and_a_pickle_has_only_its_fields():
    _, stored, _ = holding(entry())
    vars(stored)["note"] = lambda: None
    assert pickle.loads(pickle.dumps(stored)).names == stored.names
    assert stored.trainable and not stored.tie.is_shared and stored.tie != storage.Tie()
    with pytest.raises(dataclasses.FrozenInstanceError):
        stored.axis = 0


def test_a_tied_record_reads_the_first_layers_tensors():
    _, first, _ = holding(entry(**GPT2))
    _, second, _ = holding(entry("fp8"))
    tied = second.tied_to(first)
    assert (tied.entry, tied.names, tied.axis, tied.order) == (
        second.entry,
        first.names,
        first.axis,
        (1, 0),
    )
    assert storage.tie_id_of(tied) == storage.tie_id_of(first) != storage.tie_id_of(second)


@pytest.mark.parametrize("scheme", [None, "bf16", "int8_row"])
def test_a_layer_says_what_it_holds_and_what_it_would_hold_unconverted(scheme):
    layer = nn.Linear(8, 3).double().requires_grad_(False)
    layer.count = nn.Parameter(torch.tensor([5]), requires_grad=False)
    layer.register_buffer("table", torch.zeros(2).half())
    if scheme:
        models.convert(layer, scheme)
    weight = storage.held(layer, "weight")
    assert isinstance(weight, storage.StoredWeight) == (scheme == "int8_row")
    assert not storage.is_trainable(weight) and storage.held(layer, "table") is None
    dtypes = [storage.ordinary_dtype(layer, name) for name in ("weight", "bias", "count", "table")]
    assert dtypes == [torch.float64, torch.float64, torch.int64, torch.float16]
    assert list(storage.layer_plans_of(layer)) == (["weight"] if scheme else [])
    assert storage.stored_names(layer) == [name for name in layer.state_dict() if "stored" in name]


def test_the_bias_of_a_quantized_layer_has_its_own_dtype():
    layer = models.convert(nn.Linear(8, 3), "int8_row")
    layer.bias.data = layer.bias.data.half()
    assert storage.ordinary_dtype(layer, "bias") == torch.float16


def test_a_weight_for_a_traced_operator_has_the_held_integers_themselves():
    _, stored, tensors = holding(entry())
    assert stored.quantized(tensors, for_operator=True).scale.dtype == torch.int32
    assert stored.quantized(tensors).scale.dtype == torch.float32
