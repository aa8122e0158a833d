"""peft's adapters, which are kept beside the base model's shards in peft's own files."""

import copy
import json
import warnings

import peft
import pytest
import torch
import transformers as tf
from checkpoint_cases import PROMPT, add_files, generated_image, small_llama
from families import TOKENS, mixture
from files import edit_json, mode_of
from helpers import sqnr
from networks import llama, mlp, stable_diffusion
from torch.testing import assert_close

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError, verify
from dtype_bridge.checkpoints.readers import adapters
from dtype_bridge.checkpoints.readers.adapters import (
    attached,
    injected,
    listed,
    note,
    of_model,
    stored_in,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_an_adapter_is_listed_only_while_its_files_are_there(tmp_path):
    assert listed(tmp_path) == stored_in(tmp_path) == note({}) == {}
    add_files(
        tmp_path,
        "model/adapter_config.json",
        "model/sql/adapter_config.json",
        "outside/adapter_config.json",
    )
    (folder := tmp_path / "model").joinpath("linked").symlink_to("../outside")
    (folder / "emptied").mkdir()
    active = {"sql": 0, "gone": True, "emptied": True, "linked": True, "../outside": True}
    (folder / "dtype_bridge.json").write_text(json.dumps(note(active)))
    assert listed(folder) == {"sql": False} and stored_in(folder) == {"default": True, "sql": False}
    edit_json(folder / "dtype_bridge.json", adapters={"default": False})
    assert stored_in(folder) == {"default": False}


@pytest.mark.parametrize("notes", ["{", "{}", '{"adapters": 3}', '{"adapters": "ab"}'])
def test_damaged_notes_list_no_adapter(tmp_path, notes):
    add_files(tmp_path, "dtype_bridge.json", text=notes)
    assert listed(tmp_path) == {}


def adapted_mlp(**options):
    config = peft.LoraConfig(
        target_modules=["0"], init_lora_weights=False, **{"r": 9, "lora_alpha": 21} | options
    )
    return peft.get_peft_model(mlp(), config)


@pytest.mark.parametrize(
    ("scaling", "is_changed"),
    [
        (21 / 9, False),
        (7.0, False),
        (21.0, False),
        (torch.ones(1), False),
        (2.0, True),
        (189.0, True),
    ],
)
def test_a_scaling_is_alpha_over_the_rank_or_its_root_or_alpha_itself(scaling, is_changed):
    model = adapted_mlp()
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.model[0].scaling |= {"default": None, "second": scaling}
    if is_changed:
        with pytest.raises(CheckpointError, match="strength was changed"):
            of_model(model)
    else:
        assert of_model(model) == {"default": True, "second": False}


def test_the_files_are_those_that_peft_writes(tmp_path):
    model = adapted_mlp()
    model.save_pretrained(tmp_path / "theirs")
    adapters.write(model, tmp_path / "ours", {})
    for name in "adapter_config.json", "adapter_model.safetensors":
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "theirs" / name).read_bytes()
        assert mode_of(tmp_path / "ours" / name) == mode_of(tmp_path / "theirs/adapter_config.json")
    assert not model.peft_config["default"].inference_mode


def test_an_adapter_that_is_kept_elsewhere_is_written_through_its_readers(tmp_path):
    model = adapted_mlp()
    model.save_pretrained(tmp_path / "theirs")
    readers = {layer: dict(layer.named_parameters(recurse=False)) for layer in model.modules()}
    adapters.write(model.to("meta"), tmp_path / "ours", readers)
    ours, theirs = (tmp_path / name / "adapter_model.safetensors" for name in ("ours", "theirs"))
    assert ours.read_bytes() == theirs.read_bytes()


def test_only_an_adapter_of_the_same_shapes_is_read(tmp_path):
    assert adapters.read(adapted_mlp(), tmp_path) is None
    adapted_mlp().save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="not an adapter like the model's 'default'"):
        adapters.read(adapted_mlp(r=3), tmp_path)


@pytest.mark.parametrize("active", [["b"], ["a", "c"], ["a", "b", "c"]])
@pytest.mark.parametrize("load", [attached, injected])
def test_adapters_are_loaded_frozen_and_only_the_active_ones_apply(tmp_path, load, active):
    model = small_llama()
    base = copy.deepcopy(model)
    for name in "abc":
        model.add_adapter(lora(), name)
    model.set_adapter(active)
    adapters.write(model.eval(), tmp_path, {})
    (tmp_path / "dtype_bridge.json").write_text(json.dumps(note(of_model(model))))
    loaded = load(base, tmp_path)
    assert_close(loaded(PROMPT).logits, model(PROMPT).logits)
    assert of_model(loaded) == {name: name in active for name in "abc"}
    assert load is injected or not any(parameter.requires_grad for parameter in loaded.parameters())


def lora(**options):
    targets = ["q_proj", "up_proj"]
    return peft.LoraConfig(target_modules=targets, r=4, init_lora_weights=False, **options)


def adapted(name="default", **options):
    return peft.get_peft_model(llama(tied=False), lora(**options), name).eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("default", {}), ("sql", {}), ("default", {"modules_to_save": ["lm_head"]})],
)
def test_our_loaders_apply_the_adapter_or_refuse(tmp_path, name, options):
    model = models.convert(adapted(name, **options), "fp8_row")
    checkpoints.save(model, tmp_path)
    filled = checkpoints.load(adapted(name, **options), tmp_path)
    for ours in (filled, checkpoints.from_pretrained(tmp_path)):
        assert torch.equal(ours(PROMPT).logits, model(PROMPT).logits)
    with pytest.raises(checkpoints.CheckpointError, match="has no place for it"):
        checkpoints.load(llama(tied=False), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("active", [["sql"], ["default", "sql"]])
def test_the_active_adapters_stay_active(tmp_path, active):
    (model := adapted()).add_adapter("sql", lora())
    model.base_model.set_adapter(active)
    checkpoints.save(models.convert(model.eval(), "fp8_row"), tmp_path)
    assert torch.equal(checkpoints.from_pretrained(tmp_path)(PROMPT).logits, model(PROMPT).logits)


@pytest.mark.slow
def test_transformers_loads_it_with_no_options(tmp_path):
    checkpoints.save(model := models.convert(adapted(), "fp8_row"), tmp_path)
    with warnings.catch_warnings(action="ignore"):
        theirs, report = tf.AutoModelForCausalLM.from_pretrained(tmp_path), verify(tmp_path)
    assert sqnr(model(PROMPT).logits, theirs(PROMPT).logits) > 60
    assert report.status == "right" and report.weights_sqnr > 60


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "sql"])
def test_overwriting_takes_the_old_checkpoints_adapter_away(tmp_path, name):
    checkpoints.save(model := adapted(name), tmp_path)
    checkpoints.save(merged := model.merge_and_unload(), tmp_path, overwrite=True)
    assert not list(tmp_path.rglob("adapter_*"))
    assert torch.equal(checkpoints.from_pretrained(tmp_path)(PROMPT).logits, merged(PROMPT).logits)


def test_a_merged_adapter_is_not_written_again(tmp_path):
    (model := adapted()).merge_adapter()
    with pytest.raises(checkpoints.CheckpointError, match="merge_and_unload"):
        checkpoints.save(model, tmp_path)


@pytest.mark.parametrize(("name", "start"), [("default", "pissa"), ("sql", "olora")])
def test_an_adapter_that_changed_the_base_weights_does_not_change_them_again(tmp_path, name, start):
    config = peft.LoraConfig(target_modules=["v_proj"], r=4, init_lora_weights=start)
    checkpoints.save(model := peft.get_peft_model(llama(tied=False), config, name).eval(), tmp_path)
    base = checkpoints.loading.load_base(llama(tied=False), checkpoints.open(tmp_path), None, True)
    by_peft = peft.PeftModel.from_pretrained(
        base, tmp_path if name == "default" else tmp_path / name
    )
    for loaded in by_peft, checkpoints.from_pretrained(tmp_path):
        torch.testing.assert_close(loaded(PROMPT).logits, model(PROMPT).logits)


def test_a_disabled_adapter_is_refused(tmp_path):
    (model := adapted()).base_model.disable_adapter_layers()
    with pytest.raises(checkpoints.CheckpointError, match="disabled"):
        checkpoints.save(model, tmp_path)


@pytest.mark.slow
def test_an_adapter_that_transformers_added(tmp_path):
    model, blank = llama(tied=False), llama(tied=False)
    model.add_adapter(lora()), blank.add_adapter(lora())
    checkpoints.save(models.convert(model.eval(), "fp8_row"), tmp_path / "out")
    for loaded in (
        checkpoints.from_pretrained(tmp_path / "out"),
        checkpoints.load(blank, tmp_path / "out"),
    ):
        assert torch.equal(loaded(PROMPT).logits, model(PROMPT).logits)
    model.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_an_adapter_on_experts_is_applied(tmp_path):
    base = models.convert(mixture("Qwen3Moe"), "int8_row")
    checkpoints.save(base, tmp_path)
    config = lora(target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])
    config.target_modules = {"q_proj"}
    tuned = peft.get_peft_model(models.restore(base), config).eval()
    tuned.save_pretrained(tmp_path)
    expected = tuned(PROMPT).logits
    with pytest.warns(UserWarning, match="target_parameters"):
        assert sqnr(expected, checkpoints.from_pretrained(tmp_path)(PROMPT).logits) > 60
    assert sqnr(expected, models.convert(tuned, "int8_row")(PROMPT).logits) > 30


@pytest.mark.slow
def test_a_saved_lora_is_the_pipelines_own_again(tmp_path):
    pipeline = models.convert(stable_diffusion(), "int8_row")
    plain = generated_image(pipeline)
    config = peft.LoraConfig(target_modules=["to_q", "conv1"], init_lora_weights=False)
    pipeline.unet.add_adapter(config, "style")
    checkpoints.save(pipeline, tmp_path / "out")
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    assert (
        sqnr(generated_image(pipeline), generated_image(loaded))
        > 80
        > sqnr(plain, generated_image(loaded))
    )
    loaded.set_adapters(["style"], [0.3])
    with pytest.raises(checkpoints.CheckpointError, match="strength"):
        checkpoints.save(loaded, tmp_path / "weaker")
    loaded.unload_lora_weights()
    assert sqnr(plain, generated_image(loaded)) > 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "tied"),
    [
        (peft.PromptTuningConfig, True),
        (peft.PrefixTuningConfig, False),
        (peft.PromptEncoderConfig, True),
    ],
)
def test_a_model_that_learned_a_prompt(tmp_path, method, tied):
    base = models.convert(llama(tied), "fp8_row")
    model = peft.get_peft_model(base, method(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    checkpoints.save(model, tmp_path)
    loaded = checkpoints.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(input_ids=TOKENS).logits, model(input_ids=TOKENS).logits)
