"""What each stored tensor of a checkpoint becomes: it is quantized, cast or copied."""

import math
from types import SimpleNamespace

import pytest
import torch
from checkpoint_cases import (
    PROMPT,
    fused_attention,
    gpt2,
    group_of,
    saved,
    small_llama,
    small_mixtral,
    source_in,
    weight_values,
)
from families import experts_of, mixture
from files import fp8, written
from helpers import sqnr
from networks import mlp
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.planning import plan_of
from dtype_bridge.checkpoints.rewriting import Rewriting
from dtype_bridge.models.plans.plan import PlanOptions
from dtype_bridge.models.sources import Conversion
from dtype_bridge.tensors.schemes import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def rewriting_of(source, scheme, calibrated=None, **options):
    plan = plan_of(source, scheme, PlanOptions(**options))
    layers = {name: entry for name, entry in plan.layers.items() if entry.scheme is not None}
    return Rewriting(source, plan, Conversion(source, layers, calibrated))


def by_name(rewriting):
    return {tensor.name: tensor for tensor in rewriting.tensors()}


def test_a_weight_is_quantized_and_all_else_is_copied(tmp_path):
    weight, bias = torch.randn(3, 32), torch.randn(3)
    source = source_in(
        tmp_path, {"fc.weight": weight, "fc.bias": bias, "a.k_proj.k_scale": torch.ones(1)}
    )
    tensors = by_name(rewriting_of(source, "int8_row", activations="fp8_row"))
    assert list(tensors) == ["a.k_scale", "fc.bias", "fc.weight"]
    assert torch.equal(tensors["fc.bias"].make(), bias) and tensors["fc.bias"].plan_name is None
    tensor = tensors["fc.weight"]
    assert (tensor.group, tensor.plan_name, tensor.obstacle) == (
        group_of("int8_row", "fp8_row"),
        "fc",
        "",
    )
    assert torch.equal(tensor.make().dequantize(), db.quantize(weight, "int8_row").dequantize())
    assert torch.equal(tensor.make_unquantized(), weight)


def test_a_plain_dtype_casts_matrices_and_layers_biases_that_are_not_skipped(tmp_path):
    shapes = {
        "fc.weight": (3, 5),
        "fc.bias": (3,),
        "fc.alpha": (3,),
        "fc.gain": (3,),
        "norm.weight": (3,),
        "norm.bias": (3,),
    }
    shapes |= {
        "conv.weight": (2, 3, 4),
        "wte.weight": (3, 5),
        "wte.bias": (3,),
        "own.weight": (3, 5),
        "own.bias": (3,),
        "x.table": (3, 5),
    }
    shapes |= {"kept.fc.weight": (3, 5), "kept.fc.bias": (3,), "kept.table": (3, 5)}
    stored = {name: torch.randn(shape) for name, shape in shapes.items()} | {
        "ids": torch.ones(3, 5).long()
    }
    tensors = by_name(
        rewriting_of(
            source_in(tmp_path, stored), "float16", skip="kept", overrides={"own": "bfloat16"}
        )
    )
    dtypes = dict.fromkeys(
        ["fc.weight", "fc.bias", "conv.weight", "wte.weight", "wte.bias", "x.table"], torch.float16
    )
    dtypes |= dict.fromkeys(["own.weight", "own.bias"], torch.bfloat16)
    for name, original in stored.items():
        expected = original.to(dtypes.get(name, original.dtype))
        assert tensors[name].like.dtype == expected.dtype, name
        assert_close(tensors[name].make(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("value", "scheme", "message"), [(1e6, "float16", "overflows"), (math.nan, "int8", "^fc: ")]
)
def test_a_weight_that_cannot_be_converted_is_the_checkpoints_fault(
    tmp_path, value, scheme, message
):
    (tensor,) = rewriting_of(
        source_in(tmp_path, {"fc.weight": torch.full((3, 5), value)}), scheme
    ).tensors()
    with pytest.raises(CheckpointError, match=message):
        tensor.make()


def test_what_smoothing_changed_is_written_in_its_stored_dtype(tmp_path):
    source, smoothed = source_in(saved(small_llama().half(), tmp_path)), torch.randn(32)
    tensor = by_name(rewriting_of(source, "fp8", {"model.norm.weight": smoothed}))[
        "model.norm.weight"
    ]
    assert (tensor.like.dtype, tensor.memory_name) == (torch.float16, "model.norm.weight")
    assert_close(tensor.make(), smoothed.half(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"activations": "fp8"}, True), ({"skip": "a"}, True), ({}, False),
        ({"activations": "fp8_row"}, False), ({"activations": "fp8", "rotate": 32}, False),
    ],
)  # fmt: skip
def test_a_static_input_scale_is_kept_only_if_the_input_stays_as_it_is(tmp_path, options, kept):
    stored = {
        "a.weight": fp8(3, 32),
        "a.weight_scale": torch.ones(()),
        "a.input_scale": torch.tensor(3.0),
    }
    source = source_in(tmp_path, stored, quantization_config={"quant_algo": "FP8"})
    rewriting = rewriting_of(source, "fp8_row", **options)
    (tensor,) = rewriting.tensors()
    assert tensor.input_scale == ({"scale": 3} if kept else {})
    assert list(rewriting.caveats([tensor])) == (
        [] if kept else ["Static input scales, such as a.input_scale, are not carried over."]
    )


def test_experts_stay_in_their_matrices_and_each_is_quantized_once(tmp_path, monkeypatch):
    source, made, quantized = source_in(saved(small_mixtral(), tmp_path)), [], Conversion.quantized
    monkeypatch.setattr(
        Conversion,
        "quantized",
        lambda *arguments: made.append(arguments[2]) or quantized(*arguments),
    )
    experts = [
        tensor
        for tensor in rewriting_of(source, "int8_row").tensors()
        if ".experts." in tensor.name
    ]
    for tensor in experts:
        expected = db.quantize(source.checkpoint[tensor.name], "int8_row")
        assert tensor.like.shape == expected.shape
        assert torch.equal(tensor.make().dequantize(), expected.dequantize())
    assert len(experts) == 9 and made == [slice(n, n + 1) for n in (0, 0, 1, 1, 2, 2)]
    assert by_name(rewriting_of(source, "float16")).keys() == source.checkpoint.keys()


@pytest.mark.parametrize(
    ("make", "ending", "obstacle"),
    [
        (lambda: small_llama(tied=True), "embed_tokens.weight", "its weight is tied"),
        (small_llama, "embed_tokens.weight", ""),
        (fused_attention, "Wqkv.weight", "transformers rearranges it"),
    ],
)  # fmt: skip
def test_a_tied_or_rearranged_weight_has_an_obstacle(tmp_path, make, ending, obstacle):
    tensors = rewriting_of(source_in(saved(make(), tmp_path)), "fp8").tensors()
    assert [tensor.obstacle for tensor in tensors if tensor.name.endswith(ending)] == [obstacle]


def test_gpt_2_is_quantized_only_if_transformers_builds_it(tmp_path):
    known = rewriting_of(source_in(saved(gpt2(), tmp_path)), "fp8")
    unknown = rewriting_of(source_in(tmp_path, architectures=["Own"]), "fp8")
    name = "transformer.h.0.mlp.c_fc.weight"
    assert (
        by_name(known)[name].obstacle == "" and "tells a Conv1D" in by_name(unknown)[name].obstacle
    )


def test_one_warning_says_that_unknown_stacks_stay_unquantized(tmp_path):
    shapes = {
        "a.conv": (2, 3, 4),
        "a.experts.bias": (3, 4),
        "a.experts.blocks": (1, 2, 3, 4),
        "b.experts.w": (2, 3, 4),
        "c.experts.w": (2, 3, 4),
    }
    stored = {name: torch.ones(shape) for name, shape in shapes.items()}

    def caveats(source, scheme):
        rewriting = rewriting_of(source, scheme)
        return list(rewriting.caveats(rewriting.tensors()))

    (note,) = caveats(source_in(tmp_path, stored), "fp8")
    assert "such as b.experts.w, stay unquantized: transformers is needed" in note
    (note,) = caveats(source_in(saved(small_llama(), tmp_path / "known"), stored), "fp8")
    assert "not one of transformers' usual ones" in note
    assert caveats(source_in(tmp_path), "float16") == []


def test_a_plans_cache_scales_are_written_and_its_operators_are_not(tmp_path):
    source = source_in(saved(model := small_llama(), tmp_path))
    plan = models.plan(model, "int8_row", activations="int8", kv_cache="fp8")
    plan = models.calibrate(model, plan, [PROMPT], operators=False)
    rewriting = rewriting_of(source, plan)
    assert not list(rewriting.caveats([]))
    plan.operators["add"] = SimpleNamespace(activations=PRESETS["int8"])
    assert list(rewriting.cache_scales()) == [
        f"model.layers.0.self_attn.{key}_scale" for key in "kv"
    ]
    assert list(rewriting.caveats([])) == [
        "The plan's quantized functional operators are not written."
    ]


def test_a_plans_compute_reaches_the_loaded_model_and_outlasts_a_skip(tmp_path):
    model, x = mlp(), torch.randn(8, 64)
    plan = models.plan(model, "int8_row", compute="bf16")
    checkpoints.save(model, tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "a", plan)
    assert torch.equal(checkpoints.load(mlp(), tmp_path / "a")(x), models.convert(model, plan)(x))
    checkpoints.convert(tmp_path / "a", tmp_path / "b", "fp8_row", skip=["0"])
    assert torch.equal(checkpoints.load(mlp(), tmp_path / "b")[0](x), model[0](x))


def test_llama_4s_experts_are_stacked_again_when_they_are_dequantized(tmp_path):
    checkpoints.save(model := models.convert(mixture("Llama4"), "fp8_row"), tmp_path / "quantized")
    checkpoints.convert(tmp_path / "quantized", tmp_path / "unquantized", "float32")
    theirs = type(model).from_pretrained(tmp_path / "unquantized")
    assert torch.equal(experts_of(theirs).gate_up_proj, experts_of(model).gate_up_proj)


@pytest.mark.parametrize("target", ["float16", "fp8_row"])
def test_fp8_with_no_scales_is_converted(tmp_path, target):
    (source := tmp_path / "source").mkdir()
    checkpoints.convert(
        written(source, {"fc.weight": (codes := fp8(8, 32))}), tmp_path / "out", target
    )
    assert checkpoints.open(tmp_path / "out")["fc.weight"].dtype.itemsize == 2
    assert sqnr(codes.float(), weight_values(tmp_path / "out").float()) > 25
