"""A peft model is written as its base and its adapters, and each is applied exactly once."""

import warnings

import peft
import pytest
import torch
import transformers as tf
from helpers import sqnr
from networks import llama

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints.verification import verify

TOKENS = torch.tensor([[1, 5, 9, 2]])


def lora(**options):
    targets = ["q_proj", "up_proj"]
    return peft.LoraConfig(target_modules=targets, r=4, init_lora_weights=False, **options)


def adapted(name="default", **options):
    return peft.get_peft_model(llama(tied=False), lora(**options), name).eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [("default", {}), ("sql", {}), ("default", {"modules_to_save": ["lm_head"]})],
)
def test_our_loaders_apply_the_adapter_or_say_that_they_do_not(tmp_path, name, options):
    model = models.convert(adapted(name, **options), "fp8_row")
    checkpoints.save(model, tmp_path)
    filled = checkpoints.load(adapted(name, **options), tmp_path)
    for ours in (filled, checkpoints.from_pretrained(tmp_path)):
        assert torch.equal(ours(TOKENS).logits, model(TOKENS).logits)
    with pytest.warns(UserWarning, match="adapter, which is not applied"):
        checkpoints.load(llama(tied=False), tmp_path)


@pytest.mark.parametrize("active", [["sql"], ["default", "sql"]])
def test_the_active_adapters_stay_active(tmp_path, active):
    (model := adapted()).add_adapter("sql", lora())
    model.base_model.set_adapter(active)
    checkpoints.save(models.convert(model.eval(), "fp8_row"), tmp_path)
    assert torch.equal(checkpoints.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_transformers_loads_it_with_no_options(tmp_path):
    checkpoints.save(model := models.convert(adapted(), "fp8_row"), tmp_path)
    with warnings.catch_warnings(action="ignore"):
        theirs, report = tf.AutoModelForCausalLM.from_pretrained(tmp_path), verify(tmp_path)
    assert sqnr(model(TOKENS).logits, theirs(TOKENS).logits) > 60
    assert report["problem"] is None and report["weights_sqnr"] > 60


@pytest.mark.parametrize("name", ["default", "sql"])
def test_overwriting_takes_the_old_checkpoints_adapter_away(tmp_path, name):
    checkpoints.save(model := adapted(name), tmp_path)
    checkpoints.save(merged := model.merge_and_unload(), tmp_path, overwrite=True)
    assert not list(tmp_path.rglob("adapter_*"))
    assert torch.equal(checkpoints.from_pretrained(tmp_path)(TOKENS).logits, merged(TOKENS).logits)


def test_an_adapter_that_the_user_put_there_stays_with_a_warning(tmp_path):
    adapted().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="keeps a peft adapter of yours"):
        checkpoints.save(llama(), tmp_path, overwrite=True)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_a_merged_adapter_is_not_written_again(tmp_path):
    (model := adapted()).merge_adapter()
    with pytest.raises(checkpoints.CheckpointError, match="merge_and_unload"):
        checkpoints.save(model, tmp_path)
