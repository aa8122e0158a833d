import json
import math

import numpy
import pytest
import torch
import transformers as tf
from helpers import ROOT
from networks import held_bytes, mlp, resnet
from small_runs import entry_of

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.models.plans.entries import CachePlan, ConvolutionCall, OperatorPlan
from dtype_bridge.models.plans.plan_schema import plan_fields
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_stored_rotations_and_kv_caches_still_open():
    """Version 3 of plans and checkpoints, and version 4 of state dicts."""
    samples = ROOT / "tests/samples"
    stored = torch.load(samples / "state-v4.pt")
    loaded = checkpoints.from_pretrained(samples / "checkpoint-v3")
    fresh = tf.LlamaForCausalLM(loaded.config).eval()
    models.convert(fresh, models.Plan.load(samples / "plan-v3.json")).load_state_dict(
        stored["state"]
    )
    for model in loaded, fresh:
        torch.testing.assert_close(model(stored["x"]).logits, stored["y"])


def edited(tmp_path, change, encoding="utf-8"):
    path = tmp_path / "plan.json"
    models.plan(mlp(), "fp8").save(path)
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content), encoding=encoding)
    return models.Plan.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edited_plan_takes_effect(tmp_path, encoding):
    def change(content):
        content["layers"]["0"]["scheme"] = {"element": "int4", "block": 32}
        content["layers"]["3"]["scheme"] = " BF16"

    plan = edited(tmp_path, change, encoding)
    assert plan.nbytes == (64 * 96 // 2 + 96 * 2 * 4 + 96 * 4) + 2 * 96 * 4 + (96 + 1) * 32 * 2
    assert held_bytes(models.convert(mlp(), plan)) == plan.nbytes


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"scheme": "fp9"}, "3: scheme: Unknown scheme 'fp9'"),
        ({"scheme": 8}, "3: scheme: It must be a string"),
        ({"sheme": "fp8"}, "3: Unknown key 'sheme'"),
        ({"scale_rule": "up"}, "3: fp8 has float32 scales"),
        ({"input_range": [2, 1]}, "3: input_range"),
        ({"shape": [32, -1]}, "3: shape"),
        ({"in_axis": 5}, "3: axis"),
        ({"tied_to": "9"}, "3 is tied to 9"),
        ({"shape": [32, 95]}, r"3: Its shape is \(32, 95\) in the plan"),
    ],
)
def test_a_wrong_edit_names_the_layer(tmp_path, edit, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        models.convert(mlp(), edited(tmp_path, lambda content: content["layers"]["3"].update(edit)))


def test_what_version_1_stored_still_opens():
    samples = ROOT / "tests/samples"
    stored = torch.load(samples / "state-v1.pt")
    model = models.convert(resnet(), models.Plan.load(samples / "plan-v1.json"))
    model.load_state_dict(stored["state"])
    for candidate in (model, torch.load(samples / "model-v1.pt", weights_only=False)):
        torch.testing.assert_close(candidate(stored["x"]), stored["y"], rtol=0.02, atol=0.02)


LAYER = {"scheme": None, "module": "fc", "weight": "weight", "type": "Linear", "shape": [5, 96]}
LAYER |= {"dtype": "float32", "out_axes": [0], "in_axis": 1}
SIZES = {"input_shape": [1] * 5, "stride": [2], "padding": "same", "dilation": [3], "groups": 4}
FLOAT32_MAX = float(numpy.finfo("float32").max)
INT64_MAX = int(numpy.iinfo("int64").max)


def read(layer=None, **fields):
    header = {"format": "dtype_bridge.plan", "version": 3, "layers": {"fc": LAYER | (layer or {})}}
    return plan_fields(header | fields)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_what_a_file_leaves_out_has_the_defaults_of_a_plan(version):
    expected = models.Plan(
        layers={"fc": entry_of()}, operators={":a#0": OperatorPlan()}, caches={"c": CachePlan()}
    )
    assert (
        models.Plan(**read(version=version, operators={":a#0": {}}, caches={"c": {}})) == expected
    )


@pytest.mark.parametrize(
    ("field", "given", "expected"),
    [
        ("scheme", "bf16", torch.bfloat16),
        ("scheme", {"element": "int4", "block": [1, 32]}, db.Scheme("int4", (1, 32))),
        ("activations", {"element": "uint8", "zero_point": True}, PRESETS["uint8"]),
        ("compute", "fp16", torch.float16),
        ("dtype", "bf16", torch.bfloat16),
        ("input_range", [], ()),
        ("input_range", [3, 3.0], (3, 3)),
        ("input_range", [-FLOAT32_MAX, FLOAT32_MAX], (-FLOAT32_MAX, FLOAT32_MAX)),
        ("out_axes", [-63, 63], (-63, 63)),
        ("shape", [1] * 64, (1,) * 64),
        ("shape", [INT64_MAX], (INT64_MAX,)),
        ("shape", [0], (0,)),
        ("batch_dims", 0, 0),
        ("batch_dims", 1, 1),
        ("transposed_groups", 1, 1),
        ("held_bytes", INT64_MAX, INT64_MAX),
    ],
)
def test_a_layers_field_is_read_up_to_its_limits(field, given, expected):
    assert read({field: given})["layers"] == {"fc": entry_of(**{field: expected})}


def test_convolutions_operators_and_caches_are_read():
    operator = {"activations": "fp8", "input_ranges": [[0, 1]]}
    amax = {"key_amax": 0, "value_amax": 0}
    fields = read({"convolution": SIZES}, operators={"a.0:add#12": operator}, caches={"c": amax})
    assert fields["layers"]["fc"].convolution == ConvolutionCall(
        input_shape=(1,) * 5, stride=(2,), padding="same", dilation=(3,), groups=4
    )
    expected = OperatorPlan(activations=PRESETS["fp8"], input_ranges=((0, 1),))
    assert (fields["operators"], fields["caches"]) == (
        {"a.0:add#12": expected},
        {"c": CachePlan(**amax)},
    )
    assert read({"scheme": "fp8", "shape": [5, 96, 3]})["layers"]["fc"].nbytes == 1440 + 4


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            {"scheme": {"element": "int4", "blok": 3}},
            "scheme: Unknown key 'blok'. Did you mean 'block'",
        ),
        ({"scheme": {}}, "scheme: element: It is missing.$"),
        ({"activations": "bf16"}, "activations: "),
        ({"dtype": "e2m3"}, "dtype: It must be a dtype of torch's, not 'e2m3'"),
        ({"dtype": 3}, "dtype: It must be a dtype"),
        ({"rotate": 12}, "rotate .*power of two"),
        ({"fuse": 1}, "fuse: Input should be a valid boolean, not 1.$"),
        *[
            ({"input_range": span}, r"input_range: It must be \[low, high")
            for span in ([1], [1, 2, 3], [2, 1])
        ],
        *[({"sqnr": value}, "sqnr: ") for value in ("1", True, math.nan, 3.5e38, -3.5e38)],
        *[({"in_axis": axis}, "in_axis: ") for axis in (64, -64)],
        *[({"batch_dims": count}, "batch_dims: ") for count in (-1, 2)],
        *[({"held_bytes": count}, "held_bytes: ") for count in (-1, INT64_MAX + 1)],
        ({"transposed_groups": 0}, "transposed_groups: "),
        ({"shape": [1] * 65}, "shape: "),
        ({"shape": [1 << 31, 1 << 32]}, "Its shape is larger than any tensor's"),
        ({"shape": [1 << 32, 1 << 32]}, "Its shape is larger"),
        ({"convolution": SIZES | {"stride": [1] * 6}}, "convolution: stride: "),
        ({"convolution": 3}, "convolution: Input should be a valid dict"),
        ({"scheme": "fp8", "shape": [5]}, "It cannot be converted: it has no two axes"),
        ({"scheme": "fp8", "out_axes": [], "reason": "why"}, "It cannot be converted: why"),
    ],
)
def test_a_bad_field_of_a_layer_is_named(layer, message):
    with pytest.raises(db.ArgumentError, match=f"^layers: fc: {message}"):
        read(layer)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *[({"format": name}, "This is no plan") for name in (None, "a", "z")],
        *[({"version": version}, f"1 to 3, not {version}") for version in (0, 4, None)],
        ({"operators": {"add": {}}}, "^operators: add: "),
        ({"caches": {"": {"key_amax": -0.5}}}, r"^caches: \(the model\): key_amax: "),
        ({"caches": {"c": {"value_amax": -0.5}}}, "value_amax: "),
        ({"notes": [3], "other_bytes": -1}, "^notes: 0: "),
    ],
)
def test_a_bad_file_is_refused_with_its_first_problem(fields, message):
    with pytest.raises(db.ArgumentError, match=message):
        read(**fields)
