"""A folder as the sink of a conversion."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from checkpoint_cases import add_files, converted, exported, messages, recorded_warnings
from families import mixture
from torch import nn

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.files.writer import OutputFolder
from dtype_bridge.checkpoints.readers.export_rules import ServingWarning
from dtype_bridge.checkpoints.readers.obstacles import TRANSFORMERS_CONVOLUTION
from dtype_bridge.checkpoints.sink import FolderContents, FolderSink

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def drive_sink(folder, sizes, obstacles=(), scheme="fp8", reasons=None, **fields):
    """Writes a layer of each size, as if all were converted. Returns those that are unwritable."""
    model = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
    plan = models.plan(model, scheme)
    for name, changes in (reasons or {}).items():
        plan.layers[name] = dataclasses.replace(plan.layers[name], **changes)
    conversion = SimpleNamespace(
        layers={name: entry for name, entry in plan.layers.items() if entry.scheme}
    )
    tensors = [
        exported(
            f"{name}.weight",
            model[name].weight.data,
            scheme if entry.is_quantized else None,
            plan_name=name,
            obstacle="it is odd" if name in obstacles else "",
        )
        for name, entry in conversion.layers.items()
    ]
    empty = FolderContents(
        [*tensors, exported("k_scale", torch.ones(1))], None, {}, lambda draft: None, {}, {}, {}, []
    )
    sink = FolderSink(OutputFolder(folder), lambda *_: empty._replace(**fields))
    unwritable = sink.unwritable(plan, conversion)
    sink.write(plan, conversion)
    return unwritable


def json_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("rows", [3, 4])
def test_up_to_half_may_stay_unquantized_and_each_warning_comes_once(tmp_path, rows):
    with recorded_warnings() as caught:
        assert drive_sink(tmp_path, {"a": (4, 5), "b": (rows, 5)}, ["b"], caveats=["Mind."]) == {
            "b"
        }
    assert messages(caught) == ["b: written unquantized, as it is odd.", "Mind."]
    assert list(checkpoints.open(tmp_path)._quantized) == ["a.weight"]


CONVOLUTION = {"scheme": None, "reason": TRANSFORMERS_CONVOLUTION}


@pytest.mark.parametrize(
    ("obstacles", "reasons", "message"),
    [
        ("b", {}, "^60% of the values .* unquantized. b: written unquantized, as it is odd. To"),
        ("", {"b": CONVOLUTION, "c": CONVOLUTION}, "^70% .* b is a convolution, which"),
        ("abc", {}, "no Linear weight left to convert. a and 2 more: written"),
    ],
)
def test_more_than_half_is_refused_with_its_share(tmp_path, obstacles, reasons, message):
    with pytest.raises(CheckpointError, match=message):
        drive_sink(tmp_path, {"a": (3, 7), "b": (6, 7), "c": (1, 7)}, obstacles, reasons=reasons)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("scheme", "b"),
    [
        ("float16", CONVOLUTION), ("fp8", {"scheme": None, "reason": "skipped"}),
        ("fp8", {"scheme": None, "reason": ""}), ("fp8", {"tied_to": "a"}),
    ],
)  # fmt: skip
def test_casts_skips_and_tied_weights_do_not_count_as_left(tmp_path, scheme, b):
    assert drive_sink(tmp_path, {"a": (3, 7), "b": (6, 7)}, "b", scheme, {"b": b}) <= {"b"}


def test_a_full_folder_is_refused_before_the_contents_are_made(tmp_path):
    add_files(tmp_path, "mine")
    with pytest.raises(CheckpointError, match="exists"):
        FolderSink(OutputFolder(tmp_path), None).unwritable(None, None)


def test_vllms_warnings_have_a_class_of_their_own_and_the_notes_have_the_dtypes(tmp_path):
    with pytest.warns(ServingWarning, match="vLLM"):
        drive_sink(
            tmp_path,
            {"a": (4, 5)},
            scheme="int8",
            config={"architectures": ["ToyForCausalLM"]},
            compute={"a.weight": torch.float16},
        )
    notes, block = json_in(tmp_path, "dtype_bridge.json"), json_in(tmp_path)["quantization_config"]
    assert (notes["compute"], notes["dtype"]) == ({"a.weight": "float16"}, "float32")
    assert block["config_groups"]["group_0"]["targets"] == ["a"] and "dequantize" not in block


@pytest.mark.parametrize("fields", [{"adapters": {"default": True}}, {"is_for_sentences": True}])
def test_a_wrapped_model_is_dequantized_by_transformers(tmp_path, fields):
    drive_sink(tmp_path, {"a": (4, 5)}, **fields)
    assert json_in(tmp_path)["quantization_config"]["dequantize"] is True


@pytest.mark.parametrize(
    ("scales", "strategy", "stored"),
    [({}, "old", [1]), ({"k_scale": torch.full((2,), 3.0)}, "attn_head", [3, 3])],
)
def test_new_cache_scales_replace_the_sources(tmp_path, scales, strategy, stored):
    drive_sink(tmp_path, {"a": (4, 5)}, cache_scales=scales, kv_cache_scheme={"strategy": "old"})
    assert json_in(tmp_path)["quantization_config"]["kv_cache_scheme"]["strategy"] == strategy
    assert checkpoints.open(tmp_path)["k_scale"].tolist() == stored


def transformers_resnet():
    config = tf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1])
    return tf.ResNetForImageClassification(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "way_out", "skip"),
    [
        (lambda: mixture("GraniteMoe"), "for_vllm=True", "experts"),
        (lambda: mixture("GptOss"), "in mxfp4", "experts"),
        (transformers_resnet, "DTypeBridgeConfig", torch.nn.Conv2d),
    ],
)
def test_leaving_most_unquantized_is_an_error_that_names_the_way_out(tmp_path, make, way_out, skip):
    with pytest.raises(checkpoints.CheckpointError, match=f"would stay unquantized.*{way_out}"):
        converted(make(), tmp_path, "fp8_row")
    assert not (tmp_path / "out").exists()
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "fp8_row", skip=[skip])
    assert checkpoints.open(tmp_path / "out")._quantized
