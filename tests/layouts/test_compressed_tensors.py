"""compressed-tensors: the layout that we write, and that llm-compressor and vLLM use."""

import copy
import json

import pytest
import torch
from checkpoint_cases import UP_PROJ, WINDOWS, by_transformers, command, group_of
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from files import read_layout, spread, words_of
from helpers import sqnr
from networks import llama
from scipy.linalg import hadamard
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import ArgumentError, Scheme, checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts import compressed_tensors
from dtype_bridge.layouts.compressed_tensors import (
    ConfigGroup,
    input_tensors,
    quantization_config,
    read_config,
    rotation_tensors,
    transform_config,
)
from dtype_bridge.layouts.config import IGNORED, NO_TARGET, LayerConfig
from dtype_bridge.tensors.schemes import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("weights", "inputs", "name"),
    [
        ("nvfp4", None, "nvfp4-pack-quantized"), ("mxfp4", "mxfp4", "mxfp4-pack-quantized"),
        ("mxfp8", None, "mxfp8-quantized"), ("int8_row", None, "pack-quantized"),
        ("int4_group", "fp8_row", "pack-quantized"), (Scheme("int7"), "int8", "pack-quantized"),
        ("int8_row", "int8", "int-quantized"), ("fp8", "fp8", "float-quantized"),
        ("fp8", None, "naive-quantized"),
    ],
    ids=str,
)  # fmt: skip
def test_each_pair_of_schemes_has_its_format(weights, inputs, name):
    assert group_of(weights, inputs).format == name


@pytest.mark.parametrize(
    ("weights", "inputs", "in_features"),
    [
        ("int4_group", "fp8_row", 384),
        ("fp8_block", None, 100),
        ("uint8", "int8", 7),
        ("nvfp4", "mxfp8", 96),
    ],
)
def test_whole_groups_and_ragged_blocks_can_be_held(weights, inputs, in_features):
    assert group_of(weights, inputs).check(in_features) is None


@pytest.mark.parametrize(
    ("weights", "inputs", "message"),
    [
        ("int4_group", None, "whole groups of 128, and it has 160 inputs"),
        ("fp8", "fp8_group", "whole groups of 128"),
        ("fp8", "fp8_block", "has no fp8_block activations"),
        ("mxfp6", None, "has no mxfp6"),
        (Scheme("e5m2"), None, "has no Scheme"),
        (Scheme("int8", 32, "e8m0"), None, "has no Scheme"),
        (Scheme("int4", 16, "e4m3"), None, "has no Scheme"),
        (Scheme("int8", (4, 4)), None, "has no Scheme"),
        (Scheme("e4m3", (4, -1)), None, "has no Scheme"),
    ],
    ids=str,
)
def test_what_the_layout_lacks_is_refused(weights, inputs, message):
    with pytest.raises(CheckpointError, match=message):
        group_of(weights, inputs).check(160)


def integers(element, block, shape, has_zero_point):
    """Returns a weight, and its codes and zero points as unsigned numbers."""
    q = db.quantize(torch.randn(shape), Scheme(element, block, zero_point=has_zero_point))
    bits = int(element[-1])
    half = 0 if element.startswith("u") else 2 ** (bits - 1)
    zeros = torch.zeros(q.scale.shape)
    if has_zero_point:
        zeros = q.zero_point.view(torch.uint8).float().view(q.scale.shape)
        zeros = (zeros + half) % 2**bits - half
    extents = (1, block if block > 0 else shape[1]) if block else shape
    grid = (len(q.scale), -1) if block else (1, 1)
    codes = (q.dequantize() / spread(q.scale.view(grid), extents, shape)).round()
    return q, codes + spread(zeros.view(grid), extents, shape) + half, zeros + half


@pytest.mark.parametrize(
    ("element", "block", "shape", "has_zero_point"),
    [
        ("int4", 6, (11, 18), False), ("int4", 6, (11, 18), True), ("uint4", -1, (9, 13), True),
        ("int4", -1, (16, 40), True), ("int8", -1, (5, 7), False), ("uint8", 5, (13, 15), True),
        ("int8", -1, (4, 12), True), ("int4", 8, (33, 16), True), ("int8", -1, (31, 5), True),
    ],
)  # fmt: skip
def test_words_hold_unsigned_codes_along_rows_and_zero_points_along_columns(
    element, block, shape, has_zero_point
):
    q, codes, zeros = integers(element, block, shape, has_zero_point)
    bits = int(element[-1])
    stored = ConfigGroup(q.scheme).tensors("weight", q)
    assert stored["weight_shape"].tolist() == list(shape)
    assert torch.equal(stored["weight_packed"], words_of(codes, bits))
    assert ("weight_zero_point" in stored) == has_zero_point
    if has_zero_point:
        words = stored["weight_zero_point"].T
        assert words.shape == words_of(zeros.T, bits).shape
        padded = (words[..., None] >> torch.arange(0, 32, bits)) % 2**bits
        assert torch.equal(padded.flatten(1)[:, : shape[0]], zeros.T.long())
    read = read_layout(compressed_tensors, stored, declared=Scheme(f"int{bits}", block))
    assert torch.equal(read["weight"].dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("element", "inputs"),
    [("uint8", "int8"), ("int8", "int8"), ("uint4", None), ("int4", None), ("uint8", None)],
)
def test_one_zero_point_is_a_signed_byte_as_the_codes_are(element, inputs):
    q, codes, zeros = integers(element, (), (3, 16), True)
    half = 2 ** (int(element[-1]) - 1)
    stored = group_of(q.scheme, inputs).tensors("weight", q)
    assert_close(stored["weight_zero_point"], (zeros - half).to(torch.int8).view(1))
    assert stored["weight_scale"].shape == (1,)
    if inputs:
        assert_close(stored["weight"], (codes - half).to(torch.int8))
    assert torch.equal(
        read_layout(compressed_tensors, stored)["weight"].dequantize(), q.dequantize()
    )


@pytest.mark.parametrize(
    ("scheme", "outline"),
    [
        ("fp8_row", {"w": (torch.float8_e4m3fn, (3, 64)), "w_scale": (torch.float32, (3, 1))}),
        ("mxfp8", {"w": (torch.float8_e4m3fn, (3, 64)), "w_scale": (torch.uint8, (3, 2))}),
        (Scheme("e4m3", 16, "e8m0"), {"w": (torch.float8_e4m3fn, (3, 64)),
         "w_scale": (torch.float32, (3, 4))}),
        (Scheme("e4m3", 64, "e8m0"), {"w": (torch.float8_e4m3fn, (3, 64)),
         "w_scale": (torch.float32, (3, 1))}),
        ("mxfp4", {"w_packed": (torch.uint8, (3, 32)), "w_scale": (torch.uint8, (3, 2))}),
        ("nvfp4", {"w_packed": (torch.uint8, (3, 32)), "w_scale": (torch.float8_e4m3fn, (3, 4)),
         "w_global_scale": (torch.float32, (1,))}),
    ],
    ids=str,
)  # fmt: skip
def test_floats_have_the_layouts_names_and_dtypes_and_read_back(scheme, outline):
    q = db.quantize(torch.randn(3, 64), scheme)
    stored = ConfigGroup(q.scheme).tensors("weight", q)
    assert {
        name.replace("weight", "w"): (t.dtype, t.shape) for name, t in stored.items()
    } == outline
    assert_close(read_layout(compressed_tensors, stored)["weight"].dequantize(), q.dequantize())


def packed(bits, shape):
    codes = torch.randint(2**bits, shape)
    tensors = {"weight_packed": words_of(codes, bits), "weight_shape": torch.tensor(shape)}
    return tensors | {"weight_scale": torch.ones(1)}, codes.float() - 2 ** (bits - 1)


@pytest.mark.parametrize(
    ("bits", "shape", "declared"),
    [
        (2, (3, 48), None), (4, (3, 40), None), (8, (2, 3, 10), None), (8, (3, 124), None),
        (8, (3, 133), None), (2, (3, 7), "int2"), (4, (3, 7), "int4"), (4, (3, 40), "int8"),
    ],
)  # fmt: skip
def test_the_width_follows_from_the_shape_and_the_config_breaks_a_tie(bits, shape, declared):
    tensors, expected = packed(bits, shape)
    q = read_layout(compressed_tensors, tensors, declared=declared and Scheme(declared))["weight"]
    assert torch.equal(q.dequantize(), expected)


def test_a_stacks_zero_points_are_packed_along_each_experts_rows():
    tensors, codes = packed(4, (3, 11, 16))
    zeros = torch.randint(16, (3, 11, 1))
    tensors |= {"weight_scale": torch.ones(3, 11, 1), "weight_zero_point": words_of(zeros.mT, 4).mT}
    assert torch.equal(
        read_layout(compressed_tensors, tensors)["weight"].dequantize(), codes - zeros + 8
    )


@pytest.mark.parametrize(("dtype", "grid"), [(torch.int32, (3,)), (torch.int8, (3, 1))])
def test_zero_points_that_are_not_packed_are_signed_numbers(dtype, grid):
    tensors, codes = packed(4, (3, 16))
    zeros = torch.tensor([-8, -1, 7], dtype=dtype)
    tensors |= {"weight_scale": torch.ones(3, 1), "weight_zero_point": zeros.view(grid)}
    q = read_layout(compressed_tensors, tensors)["weight"]
    assert torch.equal(q.dequantize(), codes - zeros[:, None])


@pytest.mark.parametrize(
    ("shape", "stated", "declared"),
    [
        ((3, 7), (3, 7), None),
        ((3, 7), (3, 7), "int8"),
        ((3, 16), (3, 16), "int3"),
        ((3, 16), (4, 16), None),
        ((16,), (16,), None),
    ],
)
def test_words_that_fit_no_one_width_are_refused(shape, stated, declared):
    tensors = packed(2 if declared == "int8" else 4, shape)[0] | {
        "weight_shape": torch.tensor(stated)
    }
    with pytest.raises(CheckpointError, match="exactly one of 2, 4 and 8 bits"):
        read_layout(compressed_tensors, tensors, declared=declared and Scheme(declared))


@pytest.mark.parametrize(
    ("scheme", "given", "stored"),
    [
        (PRESETS["nvfp4"], {"global_scale": torch.tensor(0.25)}, {"input_global_scale": [4.0]}),
        (PRESETS["fp8"], {"scale": torch.tensor(3.0)}, {"input_scale": [3.0]}),
        (Scheme("e4m3", (), "e8m0"), {"scale": torch.tensor(130, dtype=torch.uint8)},
         {"input_scale": [8.0]}),
        (PRESETS["uint8"], {"scale": torch.tensor(3.0), "zero_point": torch.tensor(100,
         dtype=torch.uint8)}, {"input_scale": [3.0], "input_zero_point": [-28]}),
    ],
)  # fmt: skip
def test_a_static_input_scale_is_stored_as_one_float(scheme, given, stored):
    assert {name: t.tolist() for name, t in input_tensors(scheme, given).items()} == stored


@pytest.mark.parametrize(
    ("preset", "group"),
    [
        ("FP8", group_of("fp8", "fp8", static=True)),
        ("FP8_DYNAMIC", group_of("fp8_row", "fp8_row")),
        ("FP8_BLOCK", group_of("fp8_block", "fp8_group")),
        ("W8A8", group_of("int8_row", "int8_row")),
        ("W4A16", ConfigGroup(PRESETS["int4_group"])),
        ("W4A16_ASYM", group_of(Scheme("int4", 128, zero_point=True))),
        ("NVFP4", group_of("nvfp4", "nvfp4", static=True)),
        ("MXFP4", group_of("mxfp4", "mxfp4")),
        ("MXFP8A16", group_of("mxfp8")),
    ],
)
def test_compressed_tensors_presets_are_read_and_written(preset, group):
    theirs = ct.preset_name_to_scheme(preset, ["Linear"]).model_dump()
    choice = read_config({"config_groups": {"a": theirs}}).choose(["fc"], ["Linear"])
    assert choice == LayerConfig(*group)
    block = quantization_config([(group, ["Linear"])], ("lm_head",))
    assert (block["format"], block["ignore"]) == (group.format, ["lm_head"])
    ours = ct.QuantizationConfig.model_validate(block).config_groups["group_0"].model_dump()
    fields = "num_bits", "type", "strategy", "group_size", "block_structure", "symmetric", "dynamic"
    for role in "weights", "input_activations":
        assert (ours[role] is None) == (theirs[role] is None)
        for field in fields if ours[role] else ():
            assert ours[role].get(field) == theirs[role].get(field), (role, field)


def test_groups_in_several_formats_are_mixed_precision():
    groups = [(group_of("fp8"), ["a"]), (group_of("fp8_row"), ["b"]), (group_of("int8"), ["c"])]
    assert quantization_config(groups[:2], [])["format"] == "naive-quantized"
    block = quantization_config(groups, [])
    assert block["format"] == "mixed-precision"
    assert [group["targets"] for group in block["config_groups"].values()] == [["a"], ["b"], ["c"]]


def choice_in(weights, inputs=None, **block):
    group = {"targets": "Linear", "weights": weights, "input_activations": inputs}
    return read_config({"config_groups": {"first": group}} | block).choose(["fc"], ["Linear"])


@pytest.mark.parametrize(
    ("weights", "block", "scheme"),
    [
        ({"symmetric": None}, {"sparsity_config": {"format": "dense"}}, Scheme("int8")),
        ({"num_bits": 4, "group_size": 24, "actorder": "weight"}, {}, Scheme("int4", 24)),
        (
            {"type": "float", "strategy": "block", "block_structure": "64 x 16"},
            {},
            Scheme("e4m3", (64, 16)),
        ),
        (
            {"type": "float", "num_bits": 4, "group_size": 32},
            {"format": "mxfp4-pack-quantized"},
            PRESETS["mxfp4"],
        ),
        (None, {}, None),
    ],
)
def test_older_and_sparser_spellings_are_read(weights, block, scheme):
    assert choice_in(weights, **block) == LayerConfig(scheme)


@pytest.mark.parametrize(("dynamic", "static"), [(True, False), (False, True), (None, True)])
def test_one_scale_for_an_input_is_static_unless_it_is_said_to_be_dynamic(dynamic, static):
    assert choice_in(None, {"dynamic": dynamic}) == LayerConfig(None, Scheme("int8"), static)


@pytest.mark.parametrize(
    ("weights", "block", "message"),
    [
        ({"num_bits": 9}, {}, "^first: 9-bit int values by strategy 'tensor' are not"),
        ({"type": "nf"}, {}, "8-bit nf values"),
        ({"strategy": "attn_head"}, {}, "strategy 'attn_head'"),
        ({"strategy": "group"}, {}, "strategy 'group'"),
        ({"strategy": "block", "block_structure": "ax4"}, {}, "^first: "),
        ({"actorder": True}, {}, "reorders the columns"),
        ({"actorder": "group"}, {}, "reorders the columns"),
        (None, {"format": "marlin-24"}, "format 'marlin-24' is not supported"),
        (None, {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse format 'sparse-bitmask'"),
    ],
)
def test_what_cannot_be_read_is_refused(weights, block, message):
    with pytest.raises(ArgumentError, match=message):
        choice_in(weights, **block)


@pytest.mark.parametrize(
    ("name", "classes", "bits"),
    [
        ("fc", ["Linear"], 2), ("a.fc", ["Linear"], 4), ("b", ["Linear"], 4),
        ("b.fc", ["Linear"], 4), ("bb.fc", ["Linear"], 2), ("b.own", ["Linear"], 8),
        ("xa.fc", ["Conv2d"], None), ("c.fc", ["Conv2d"], 8),
    ],
)  # fmt: skip
def test_a_name_beats_a_pattern_which_beats_a_class_and_the_first_of_equals_wins(
    name, classes, bits
):
    targets = {2: ["Linear"], 4: [r"re:a\.", "b."], 8: ["Linear", "b.own", "re:[ac]"]}
    groups = {str(n): {"targets": each, "weights": {"num_bits": n}} for n, each in targets.items()}
    config = read_config({"config_groups": groups, "ignore": ["re:.*head"]})
    expected = LayerConfig(Scheme(f"int{bits}")) if bits else NO_TARGET
    assert config.choose(["other", name], classes) == expected
    assert config.choose([name, "lm_head"], classes) == IGNORED
    assert config.targets == ["b.", "b.own"]


def test_a_rotation_is_read_back_for_its_own_layers_even_if_they_are_ignored():
    transforms = transform_config({16: ["a", "b"], 64: ["Linear"]})
    for use in transforms["config_groups"]["hadamard64"]["apply"]:
        use["ignore"] = ["d"]
    config = read_config({"transform_config": transforms, "ignore": ["b"]})
    assert [config.choose([name], ["Linear"]).rotate for name in "abcd"] == [16, 16, 64, None]
    assert config.choose(["c"], ["Conv2d"]).rotate is None
    expected = torch.tensor(hadamard(16)).bfloat16()
    assert_close(rotation_tensors(16), {"hadamard16_input.weight": expected})


@pytest.mark.parametrize(
    ("changes", "second_use"),
    [
        ({"type": "random-matrix"}, {}), ({"type": "dct"}, {}), ({"randomize": True}, {}),
        ({"head_dim": None}, {}), ({"apply": None}, {}), ({}, {"inverse": False}),
        ({}, {"location": "weight_output"}), ({}, {"targets": ["b"]}),
    ],
)  # fmt: skip
def test_any_other_transform_is_refused(changes, second_use):
    transforms = transform_config({16: ["a"]})
    group = transforms["config_groups"]["hadamard16"]
    group["apply"][1] |= second_use
    group |= changes
    with pytest.raises(ArgumentError, match="'hadamard16' is not supported"):
        read_config({"transform_config": transforms})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "W4A8",
        "W4AFP8",
        "FP8_DYNAMIC",
        "NVFP4A16",
        "MXFP4A16",
        "MXFP8A16",
    ],
)
def test_llm_compressors_names_mean_what_they_mean_there(tmp_path, name):
    from compressed_tensors.quantization import preset_name_to_scheme

    llama().save_pretrained(tmp_path / "source")
    assert command("convert", tmp_path / "source", tmp_path / "out", "--to", name) == 0
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    (ours,) = config["config_groups"].values()
    theirs = preset_name_to_scheme(name, ["Linear"]).model_dump()
    fields = "num_bits", "type", "strategy", "group_size", "symmetric", "dynamic"
    for role in "weights", "input_activations":
        described = [
            group.get(role) and [group[role].get(field) for field in fields]
            for group in (ours, theirs)
        ]
        assert described[0] == described[1]


def test_a_rotation_is_written_as_compressed_tensors_applies_it(tmp_path):
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    original = llama(tied=False).requires_grad_(False)
    original.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match="transformers"):
        checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", rotate=32)
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    assert sqnr(original(WINDOWS[0]).logits, loaded(WINDOWS[0]).logits) > 35

    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    theirs = copy.deepcopy(original)
    apply_transform_config(theirs, TransformConfig.model_validate(config["transform_config"]))
    for name in "self_attn.q_proj", "mlp.down_proj":
        layer, ours = (model.get_submodule(f"model.layers.1.{name}") for model in (theirs, loaded))
        assert sqnr(layer.weight, models.quantized_weight(ours).dequantize()) > 35
    torch.testing.assert_close(theirs(WINDOWS[0]).logits, original(WINDOWS[0]).logits)


def by_compressed_tensors(model, preset, folder):
    config = ct.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for layer in [m for m in model.modules() if hasattr(m, "quantization_scheme")]:
        w, arguments = layer.weight.data, layer.quantization_scheme.weights
        rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = w.view(rows, len(w) // rows, columns, -1)
        low, high, second = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = second = generate_gparam(w.min(), w.max())
        scale, zero_point = calculate_qparams(low, high, arguments, second)
        layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
        if not arguments.symmetric:
            layer.weight_zero_point.data.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    [
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "W8A8",
        "W8A16",
        "W4A16",
        "W4A16_ASYM",
        "MXFP8A16",
        "MXFP4A16",
        "NVFP4A16",
    ],
)
def test_we_read_what_compressed_tensors_writes(tmp_path, preset):
    model = llama().bfloat16()
    original = model.get_submodule(UP_PROJ).weight.detach().clone()
    by_compressed_tensors(model, preset, tmp_path)
    ours = checkpoints.open(tmp_path)[f"{UP_PROJ}.weight"].dequantize()
    assert sqnr(original, ours) > 15
    assert_close(
        ours,
        by_transformers(tmp_path).get_submodule(UP_PROJ).weight,
        rtol=2**-7 * ("NV" in preset),
        atol=0,
    )
