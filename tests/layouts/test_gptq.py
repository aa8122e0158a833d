"""GPTQ's integers: words [K x bits / 32, N], with a zero point for each group."""

import re

import pytest
import torch
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from checkpoint_cases import weight_values
from files import read_layout, read_weights, shards_of, words_of, written
from networks import llama
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import ArgumentError, QuantizedTensor, Scheme, checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts import gptq
from dtype_bridge.layouts.config import IGNORED, NO_TARGET, HfQuantization, LayerConfig, Packing
from dtype_bridge.layouts.gptq import _is_in_order, codes_in, read_config
from dtype_bridge.layouts.stored import dequantized


def gptq_config(packing=Packing.GPTQ_V2, is_symmetric=False):
    return HfQuantization("gptq", None, packing=packing, is_symmetric=is_symmetric)


def gptq_layer(bits=4, zeros=None, groups=None):
    """Returns the tensors of a layer [16, 48] with three groups, in version 2, and its weight."""
    codes, scales = torch.randint(2**bits, (16, 48)), torch.rand(3, 16)
    zeros = torch.randint(2**bits, (3, 16)) if zeros is None else zeros
    tensors = {
        "fc.qweight": words_of(codes, bits).T,
        "fc.qzeros": words_of(zeros, bits),
        "fc.scales": scales,
    }
    if groups is None:
        groups = torch.arange(48) // 16
    else:
        tensors["fc.g_idx"] = groups.int()
    return tensors, (codes - zeros[groups].T) * scales[groups].T


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("packing", [Packing.GPTQ, Packing.GPTQ_BY_WORD, Packing.GPTQ_V2])
def test_zero_points_are_stored_one_too_low_by_code_or_by_word_or_as_they_are(bits, packing):
    zeros = torch.randint(2**bits, (3, 16))
    zeros[:, :3] = torch.tensor([0, 2**bits - 1, 2 ** (bits - 1)])
    tensors, expected = gptq_layer(bits, zeros)
    if packing is Packing.GPTQ:
        tensors["fc.qzeros"] = words_of((zeros - 1) % 2**bits, bits)
    elif packing is Packing.GPTQ_BY_WORD:
        tensors["fc.qzeros"] -= words_of(torch.ones(3, 16), bits)
    q = read_layout(gptq, tensors, gptq_config(packing))["fc.weight"]
    assert q.scheme == Scheme(f"uint{bits}", 16, zero_point=True)
    assert torch.equal(q.dequantize(), expected)


@pytest.mark.parametrize(
    ("bits", "stored", "is_symmetric", "meant"),
    [
        (4, 8, True, 8),
        (4, 7, True, 8),
        (4, 9, True, 10),
        (4, 8, False, 9),
        (8, 128, True, 128),
        (2, 2, True, 2),
    ],
)
def test_a_symmetric_writer_may_store_the_middle_as_it_is(bits, stored, is_symmetric, meant):
    tensors, expected = gptq_layer(bits, torch.full((3, 16), meant))
    tensors["fc.qzeros"] = words_of(torch.full((3, 16), stored), bits)
    read = read_layout(gptq, tensors, gptq_config(Packing.GPTQ, is_symmetric))
    assert torch.equal(read["fc.weight"].dequantize(), expected)


@pytest.mark.parametrize(
    ("groups", "stays_quantized"),
    [
        (torch.arange(48) // 16, True), (torch.arange(48) % 3, False),
        (torch.arange(48).flip(0) // 16, False), (torch.arange(48) % 2 + 1, False),
    ],
)  # fmt: skip
def test_a_weight_is_dequantized_only_if_its_groups_are_out_of_order(groups, stays_quantized):
    tensors, expected = gptq_layer(groups=groups)
    (weight,) = gptq.weights(shards_of(tensors), gptq_config())
    value = read_weights([weight], tensors)["fc.weight"]
    assert isinstance(value, QuantizedTensor) == (not weight.why_dequantized) == stays_quantized
    assert torch.equal(dequantized(value), expected)


@pytest.mark.parametrize(
    ("groups", "is_in_order"),
    [([0, 1, 2], True), ([0, 0, 0, 1, 1], True), ([0, 0, 1, 1, 1], False), ([1, 1], False)],
)
def test_only_the_last_group_may_be_short(groups, is_in_order):
    assert _is_in_order(torch.tensor(groups)) == is_in_order


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("g_idx", torch.arange(48) % 4, "does not give each column"),
        ("g_idx", torch.arange(48) % 3 - 1, "does not give each column"),
        ("g_idx", torch.arange(47) % 3, "does not give each column"),
        ("g_idx", torch.arange(49) % 3, "does not give each column"),
        ("qweight", torch.ones(6, 15, dtype=torch.int32), "does not give each column"),
        ("qweight", torch.ones(6, 17, dtype=torch.int32), "does not give each column"),
        ("scales", torch.ones(3, 15), r"qzeros \[3, 2\] and scales \[3, 15\] fit none"),
        ("scales", torch.ones(3, 16, 1), "fit none"),
        ("scales", torch.ones(3), "fit none"),
        ("qzeros", torch.ones(3, 2, 1, dtype=torch.int32), "fit none"),
    ],
)
def test_tensors_that_do_not_fit_each_other_are_refused(name, tensor, message):
    tensors, _ = gptq_layer(groups=torch.arange(48) % 3)
    with pytest.raises(CheckpointError, match=message):
        read_layout(gptq, tensors | {f"fc.{name}": tensor}, gptq_config())


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4,), torch.int32), ((1, 2, 4), torch.int32), ((2, 4), torch.int16), ((0, 4), torch.int32)],
)
def test_words_are_a_matrix_of_int32(shape, dtype):
    with pytest.raises(CheckpointError, match=re.escape(f"int32, not {dtype}{list(shape)}")):
        codes_in(torch.ones(shape, dtype=dtype), 4)


@pytest.mark.parametrize("config", [None, gptq_config(None), gptq_config(Packing.AWQ)])
def test_nothing_is_read_unless_the_config_is_gptqs(config):
    assert read_layout(gptq, gptq_layer()[0], config) == {}


@pytest.mark.parametrize(
    ("method", "block", "packing"),
    [
        ("gptq", {"packing_format": "other"}, Packing.GPTQ),
        (
            "gptq",
            {"format": "gptq", "meta": {"quantizer": ["optimum:1", "gptqmodel:4"]}},
            Packing.GPTQ_BY_WORD,
        ),
        ("gptq", {"meta": {"quantizer": "optimum:1"}}, Packing.GPTQ),
        (
            "gptq",
            {"checkpoint_format": "gptq_v2", "meta": {"quantizer": "gptqmodel:4"}},
            Packing.GPTQ_V2,
        ),
        ("awq", {"version": "GEMM", "meta": {"quantizer": "gptqmodel:4"}}, Packing.AWQ),
        ("awq", {}, Packing.AWQ),
        ("auto-round", {}, Packing.GPTQ),
        ("auto-round", {"packing_format": "auto_round:auto_awq"}, Packing.AWQ),
        ("auto-round", {"packing_format": "auto_round:gptqmodel"}, Packing.GPTQ_V2),
    ],
)
def test_the_format_and_the_writer_tell_the_packing(method, block, packing):
    assert read_config({"quant_method": method} | block).packing is packing


@pytest.mark.parametrize("sym", [True, False, None])
def test_a_config_is_symmetric_only_if_it_says_so(sym):
    assert read_config({"quant_method": "gptq", "sym": sym}).is_symmetric is bool(sym)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"version": "gemv"}, "gptq in the format 'gemv' is not supported"),
        *[({"bits": bits}, f"not {bits}-bit int") for bits in (1, 3, 5, 7, 9, 15)],
        ({"data_type": "mx_fp"}, "not 4-bit mx_fp"),
        ({"dynamic": {"fc": 3}}, "dynamic must give 'fc' an object, not 3"),
    ],
)
def test_other_formats_and_widths_are_refused(block, message):
    with pytest.raises(ArgumentError, match=message):
        read_config({"quant_method": "gptq"} | block)


def affine(bits, size):
    return LayerConfig(Scheme(f"uint{bits}", size, zero_point=True))


@pytest.mark.parametrize(
    ("block", "name", "choice"),
    [
        ({}, "fc", affine(4, 128)),
        ({"w_bit": 2, "q_group_size": 64, "data_type": "int"}, "fc", affine(2, 64)),
        ({"bits": 8, "group_size": -1}, "fc", affine(8, -1)),
        ({"bits": 16}, "fc", IGNORED),
        ({"bits": 32}, "fc", IGNORED),
        ({}, "lm_head", IGNORED),
        ({"dynamic": {"+:lm": {"bits": 8}}}, "lm_head", affine(8, 128)),
        ({"dynamic": {"fc": {"bits": 8}}}, "fc2", affine(8, 128)),
        ({"dynamic": {"-:fc": {}, "+:fc": {"bits": 8}}}, "fc", IGNORED),
        ({"group_size": 32, "extra_config": {"fc": {"bits": 8}}}, "fc", affine(8, 32)),
        ({"extra_config": {"fc": {"bits": 8}}}, "fc2", affine(4, 128)),
        ({"extra_config": {"f[a-z]": {"bits": 8}}}, "fc2", affine(8, 128)),
    ],
)
def test_a_layer_gets_the_first_rule_that_matches_or_the_usual_scheme(block, name, choice):
    config = read_config({"quant_method": "gptq"} | block)
    assert config.choose(["other", name], ["Linear"]) == choice


def test_no_rule_makes_a_convolution_a_target():
    config = read_config({"quant_method": "gptq", "dynamic": {".*": {"bits": 8}}})
    assert config.choose(["conv"], ["Conv2d"]) == NO_TARGET


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def packed_by_auto_round(packer, bits, group_size=32, zeros=None):
    """Returns the tensors, and the weight as its own layer multiplies by it."""
    groups, layer = 64 // group_size, packer.QuantLinear(bits, group_size, 64, 32, False)
    layer.device = "cpu"
    zeros = torch.randint(1, 2**bits, (32, groups)) if zeros is None else zeros
    scales = (torch.rand(32, groups) + 1) / 2 ** (bits + 2)
    layer.pack(nn.Linear(64, 32, bias=False), scales, zeros, device="cpu")
    tensors = {f"fc.{name}": tensor for name, tensor in layer.state_dict().items()}
    return tensors, layer(torch.eye(64)).T.float()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("packer", "config"),
    [
        (qlinear_torch_zp, {}),
        (qlinear_torch, {"checkpoint_format": "gptq_v2"}),
        (
            qlinear_torch_zp,
            {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"},
        ),
        (qlinear_torch, {"quant_method": "auto-round", "packing_format": "auto_round"}),
    ],
)
def test_each_width_and_format_of_gptq(tmp_path, packer, config, bits):
    zeros = torch.randint(1, 2 ** min(bits, 7), (32, 2))
    tensors, expected = packed_by_auto_round(packer, bits, zeros=zeros)
    written(tmp_path, tensors, GPTQ | config | {"bits": bits})
    assert_close(weight_values(tmp_path), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "rules",
    [{"dynamic": {r"+:.*c$": {"group_size": 16}}}, {"extra_config": {"fc": {"group_size": 16}}}],
)
def test_a_layer_with_rules_of_its_own(tmp_path, rules):
    tensors, expected = packed_by_auto_round(qlinear_torch_zp, 4, group_size=16)
    assert_close(
        weight_values(written(tmp_path, tensors, GPTQ | rules)), expected, rtol=1e-3, atol=0
    )


def test_a_plan_leaves_out_what_gptqs_rules_exclude():
    config = {"quantization_config": GPTQ | {"dynamic": {"-:.*self_attn.*": {}}}}
    plan = models.Plan.from_hf_config(config, llama(tied=False))
    assert {name.split(".")[3] for name, entry in plan.layers.items() if entry.scheme} == {"mlp"}


def test_a_zero_point_of_0_borrows_in_gptqmodels_words(tmp_path):
    zeros = torch.randint(16, (32, 2)).index_fill(0, torch.tensor([2, 20]), 0)
    tensors, expected = packed_by_auto_round(qlinear_torch, 4, zeros=zeros)
    tensors["fc.qzeros"] -= 0x11111111
    written(tmp_path, tensors, GPTQ | {"meta": {"quantizer": ["gptqmodel:4.2.5"]}})
    assert_close(weight_values(tmp_path), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("packer", [qlinear_torch, qlinear_torch_zp])
def test_symmetric_codes_lie_about_the_middle_and_are_repacked_exactly(tmp_path, packer):
    tensors, expected = packed_by_auto_round(packer, 4, zeros=torch.full((32, 2), 8))
    (source := tmp_path / "source").mkdir()
    assert_close(
        weight_values(written(source, tensors, GPTQ | {"sym": True})), expected, rtol=1e-3, atol=0
    )
    checkpoints.convert(source, tmp_path / "out", db.Scheme("int4", 32))
    assert torch.equal(weight_values(tmp_path / "out"), weight_values(source))


def test_activation_order(tmp_path):
    layer = qlinear_torch_zp.QuantLinear(4, 32, 64, 32, False, g_idx=True)
    layer.pack(
        nn.Linear(64, 32), torch.rand(32, 2) / 50, torch.randint(1, 16, (32, 2)), device="cpu"
    )
    layer.bias, layer.g_idx = None, torch.randperm(64).int() // 32
    tensors = {f"0.{name}": tensor for name, tensor in layer.state_dict().items()}
    with pytest.warns(UserWarning, match="read dequantized.*g_idx"):
        model = checkpoints.load(
            nn.Sequential(nn.Linear(64, 32, False)), written(tmp_path, tensors, GPTQ)
        )
    assert_close(model[0].weight.data, layer(torch.eye(64)).T.float(), rtol=1e-2, atol=0)


def test_the_bias_of_zeros_that_autogptq_stores_is_no_loss(tmp_path):
    tensors, expected = packed_by_auto_round(qlinear_torch_zp, 4)
    written(tmp_path, tensors | {"fc.bias": torch.zeros(32)}, GPTQ)
    with pytest.warns(UserWarning, match="no place for fc.bias"):
        model = checkpoints.load(nn.ModuleDict({"fc": nn.Linear(64, 32, bias=False)}), tmp_path)
    assert_close(model.fc(torch.eye(64)).T, expected, rtol=1e-3, atol=0)


def test_gptq_is_read_as_auto_round_packs_and_runs_it(tmp_path):
    layer, packed = (
        nn.Linear(64, 32, bias=False),
        qlinear_torch_zp.QuantLinear(4, 32, 64, 32, False, g_idx=True),
    )
    packed.pack(layer, torch.rand(32, 2) / 50 + 0.02, torch.randint(1, 16, (32, 2)), device="cpu")
    tensors = {f"fc.{name}": tensor for name, tensor in packed.state_dict().items()}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    expected = packed(torch.eye(64)).T.float()
    assert_close(weight_values(written(tmp_path, tensors, config)), expected, rtol=1e-3, atol=0)
