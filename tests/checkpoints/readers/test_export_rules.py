"""The tensors that a folder gets, as its readers want them, and its quantization_config."""

import pytest
import torch
import transformers
from checkpoint_cases import exported, small_mixtral
from families import FAMILIES, TOKENS, experts_of, mixture
from helpers import sqnr
from networks import held_bytes
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints.readers.export_rules import ExportPlan
from dtype_bridge.layouts.stored import dequantized
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.tensors.schemes import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def plan_for(*tensors, names=None, config=None):
    return ExportPlan(tensors, names, config or {}, by_class=False, is_wrapped=False)


def made(plan):
    return {tensor.name: tensor.make() for tensor in plan.tensors}


def test_plain_tensors_have_no_config_and_no_place_for_a_kv_cache():
    plan = plan_for(exported("fc.weight", torch.ones(3, 4)))
    plan.add_kv_cache(None)
    assert (list(made(plan)), plan.quantization_config, plan.notes) == (["fc.weight"], None, [])
    plan.add_kv_cache({"num_bits": 8})
    assert plan.notes == ["The KV cache's scheme is not written, as no weight is quantized."]


def test_a_layers_input_scale_and_rotation_lie_beside_its_weight():
    fields = {
        "activations": PRESETS["fp8"],
        "input_scale": {"scale": torch.tensor(3.0)},
        "rotate": 16,
    }
    dynamic = exported("b.weight", torch.ones(3, 32), "fp8", activations=PRESETS["fp8"])
    plan = plan_for(exported("a.weight", torch.ones(3, 32), "fp8", **fields), dynamic)
    assert [(tensor.name, tensor.is_listed) for tensor in plan.tensors] == [
        ("a.weight", True),
        ("a.input_scale", True),
        ("a.hadamard16_input.weight", False),
        ("b.weight", True),
    ]
    assert made(plan)["a.input_scale"].tolist() == [3]
    plan.add_kv_cache(None)
    assert "kv_cache_scheme" not in plan.quantization_config
    plan.add_kv_cache({"num_bits": 8})
    assert plan.quantization_config["kv_cache_scheme"] == {"num_bits": 8}


def test_routers_and_unquantized_stacks_are_ignored_and_nothing_else():
    plan = plan_for(
        exported("fc.weight", torch.ones(3, 4), "fp8"),
        exported("router.weight", torch.ones(3, 4), memory_name="gate.weight"),
        exported(
            "disk.0.experts.up_proj", torch.ones(2, 3, 4), memory_name="memory.0.experts.up_proj"
        ),
        exported(
            "own.1.input_linear.weight", torch.ones(2, 3, 4), layer=experts_of(small_mixtral())
        ),
        exported("wte.weight", torch.ones(3, 4), layer=nn.Embedding(3, 4)),
        exported("norm.weight", torch.ones(3)),
        exported("conv.weight", torch.ones(2, 3, 4)),
        exported("other.experts.bias", torch.ones(3, 4)),
        exported("other.experts.zeros", torch.ones(3, 4)),
        exported("other.experts.blocks", torch.ones(1, 2, 3, 4)),
        names=DiskNames(nn.Module()),
    )
    stacks = [rf"re:(.*\.)?{name}\.experts(\.|$)" for name in (r"disk\.0", r"memory\.0", r"own\.1")]
    assert plan.quantization_config["ignore"] == ["gate", *stacks, "router"]


def test_a_weight_takes_its_name_in_memory_if_transformers_would_not_rename_its_scale():
    def renamed(name):
        return "new.weight" if name == "old.weight" else name

    names = DiskNames(nn.Module())
    names.renamed = renamed
    for scheme, stored, name in (
        ("fp8", "old", "new"),
        ("fp8", "other", "other"),
        (None, "old", "old"),
    ):
        tensor = exported(f"{stored}.weight", torch.ones(3, 4), scheme, memory_name="new.weight")
        assert list(made(plan_for(tensor, names=names))) == [f"{name}.weight"]
    tensor = exported("old.weight", torch.ones(3, 4), "fp8", memory_name="new.weight")
    assert list(made(plan_for(tensor))) == ["old.weight"]


def test_convolutions_and_conv1d_have_layouts_of_their_own():
    conv = exported("conv.weight", torch.ones(2, 3, 4), "fp8", layer=nn.Conv1d(1, 1, 1))
    plain = exported("plain.weight", torch.ones(2, 3, 4), layer=nn.Conv1d(1, 1, 1))
    plan = plan_for(conv, exported("fc.weight", torch.ones(3, 4), "fp8", layer=Conv1D(1, 1)), plain)
    assert plan.conv1d_names == ["fc.weight"] and list(plan.convolutions) == ["conv.weight"]
    assert "conv.weight_codes" in plan.tensors[0].split("conv.weight", conv.like)
    assert "cannot read quantized Conv1D" in plan.notes[0]


@pytest.mark.parametrize("scheme", [None, "int8_row"])
def test_mixtrals_stacks_are_split_and_each_is_made_once(scheme):
    model, stem, calls = small_mixtral(), "model.layers.0", []
    experts, tensors = experts_of(model), []
    for weight in "gate_up_proj", "down_proj":
        name = f"{stem}.mlp.experts.{weight}"
        tensor = exported(
            name, getattr(experts, weight).data, scheme, layer=experts, memory_name=name
        )
        tensors.append(
            tensor._replace(make=lambda tensor=tensor: calls.append(tensor.name) or tensor.like)
        )
    plan = plan_for(*tensors, names=DiskNames(model))
    gate_up, down = (dequantized(tensor.like) for tensor in tensors)
    stacks = {"w1": gate_up[:, :96], "w3": gate_up[:, 96:], "w2": down}
    expected = {
        f"{stem}.block_sparse_moe.experts.{expert}.{part}.weight": stack[expert]
        for part, stack in stacks.items()
        for expert in range(3)
    }
    assert_close(
        {name: dequantized(value) for name, value in made(plan).items()}, expected, rtol=0, atol=0
    )
    assert len(calls) == 2 and all(
        tensor.like.shape == expected[tensor.name].shape for tensor in plan.tensors
    )


def test_llama_4s_stacks_are_split_and_transposed_only_beside_quantized_weights():
    model, name = mixture("Llama4"), "model.layers.0.feed_forward.experts.down_proj"
    values = torch.randn(1, 5, 7)
    stack = exported(name, values, layer=experts_of(model), memory_name=name)
    assert list(made(plan_for(stack, names=DiskNames(model)))) == [name]
    plan = plan_for(stack, exported("fc.weight", torch.ones(3, 4), "fp8"), names=DiskNames(model))
    assert torch.equal(
        made(plan)["model.layers.0.feed_forward.experts.0.down_proj.weight"], values[0].T
    )


def test_gpt_oss_lists_the_modules_with_unquantized_matrices_and_has_no_input_scales():
    fields = {"activations": PRESETS["fp8"], "input_scale": {"scale": torch.ones(())}}
    stack = exported(
        "e.down_proj", torch.ones(2, 32, 32), "mxfp4", layer=experts_of(mixture("GptOss")), **fields
    )
    others = {
        "e.bias": (2, 32),
        "fc.weight": (3, 4),
        "conv.weight": (2, 3, 4),
        "norm.weight": (3,),
        "s.scale": (),
    }
    plan = plan_for(stack, *[exported(name, torch.ones(shape)) for name, shape in others.items()])
    assert plan.quantization_config == {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["conv", "fc"],
    }
    assert list(made(plan)) == ["e.down_proj", *others]


@pytest.mark.parametrize(
    ("scheme", "config", "serving_note", "note"),
    [
        ("mxfp8", {"architectures": ["ToyForCausalLM"]}, "On b200, rtx5090: vLLM", None),
        ("mxfp8", {}, None, None),
        ("int8", {}, None, "vLLM 0.36 does not load int8"),
        ("int8", {"_class_name": "UNet"}, None, "diffusers' own loader"),
    ],
)
def test_only_a_language_model_is_warned_of_single_gpus(scheme, config, serving_note, note):
    plan = plan_for(exported("fc.weight", torch.ones(3, 32), scheme), config=config)
    for found, start in (plan.serving_notes, serving_note), (plan.notes, note):
        assert [text.startswith(start) for text in found] == ([True] if start else [])


STACKED_ON_DISK = "GraniteMoe", "Gemma4", "GptOss"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme"),
    [*[(family, "fp8_row") for family in FAMILIES], ("GptOss", "mxfp4"), ("Llama4", "nvfp4"),
     ("Mixtral", "int4_group"), ("Qwen3Moe", "mxfp4")],
)  # fmt: skip
def test_transformers_and_we_load_the_experts_that_we_write(tmp_path, family, scheme):
    (model := mixture(family)).save_pretrained(tmp_path / "source")
    is_quantized = family not in STACKED_ON_DISK or scheme == "mxfp4"
    skip = [] if is_quantized else ["experts"]
    checkpoints.convert(tmp_path / "source", tmp_path / "converted", scheme, skip)
    checkpoints.save(models.convert(model, scheme), tmp_path / "saved")
    for folder in (tmp_path / "converted", tmp_path / "saved"):
        ours = checkpoints.from_pretrained(folder)
        theirs, loading_info = type(model).from_pretrained(folder, output_loading_info=True)
        assert not loading_info["missing_keys"] and not loading_info["unexpected_keys"]
        assert sqnr(ours(TOKENS).logits, theirs(TOKENS).logits) > 40
        if is_quantized:
            assert torch.equal(experts_of(ours).down_proj, experts_of(model).down_proj)
            assert held_bytes(experts_of(ours)) == held_bytes(experts_of(model))
    assert sqnr(model(TOKENS).logits, ours(TOKENS).logits) > 100


def test_mixtrals_experts_have_the_names_that_vllm_reads_and_static_input_scales(tmp_path):
    model = mixture("Mixtral")
    plan = models.calibrate(model, models.plan(model, "nvfp4", activations="nvfp4"), [TOKENS])
    with pytest.warns(UserWarning, match="cannot read nvfp4 experts"):
        checkpoints.save(models.convert(model, plan), tmp_path)
    written, stem = checkpoints.open(tmp_path), "model.layers.0.block_sparse_moe"
    scales = [
        [written[f"{stem}.experts.{n}.{w}.weight"].global_scale.item() for w in ("w1", "w3")]
        for n in range(4)
    ]
    assert all(gate == up for gate, up in scales) and len({gate for gate, _ in scales}) == 4
    assert f"{stem}.gate.weight" in written and f"{stem}.experts.3.w2.input_global_scale" in written
    assert sqnr(model(TOKENS).logits, checkpoints.from_pretrained(tmp_path)(TOKENS).logits) > 60


def test_transformers_finds_the_scales_of_layers_that_it_renames(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "image_size": 32}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(num_hidden_layers=1, **sizes)
    ).eval()
    model.save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", ["patch_embeddings"])
    theirs, x = type(model).from_pretrained(tmp_path / "out"), torch.randn(4, 3, 32, 32)
    assert sqnr(model(x).logits, theirs(x).logits) > 30
