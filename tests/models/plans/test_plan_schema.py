import json

import pytest
import torch
import transformers as tf
from helpers import ROOT
from networks import held_bytes, mlp, resnet

import dtype_bridge as db
from dtype_bridge import checkpoints, models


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


def test_a_later_version_is_refused(tmp_path):
    with pytest.raises(db.DTypeBridgeError, match="reads versions 1 to 3, not 4"):
        edited(tmp_path, lambda content: content.update(version=4))


def test_what_version_1_stored_still_opens():
    samples = ROOT / "tests/samples"
    stored = torch.load(samples / "state-v1.pt")
    model = models.convert(resnet(), models.Plan.load(samples / "plan-v1.json"))
    model.load_state_dict(stored["state"])
    for candidate in (model, torch.load(samples / "model-v1.pt", weights_only=False)):
        torch.testing.assert_close(candidate(stored["x"]), stored["y"], rtol=0.02, atol=0.02)
