"""peft's adapters, which are kept beside the base model's shards in peft's own files."""

import warnings

import peft
import pytest
import torch
import transformers as tf
from checkpoint_cases import PROMPT, generated_image
from families import TOKENS, mixture
from helpers import sqnr
from networks import llama, stable_diffusion

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def lora(**options):
    targets = ["q_proj", "up_proj"]
    return peft.LoraConfig(target_modules=targets, r=4, init_lora_weights=False, **options)


def adapted(name="default", **options):
    return peft.get_peft_model(llama(tied=False), lora(**options), name).eval()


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


@pytest.mark.parametrize("active", [["sql"], ["default", "sql"]])
def test_the_active_adapters_stay_active(tmp_path, active):
    (model := adapted()).add_adapter("sql", lora())
    model.base_model.set_adapter(active)
    checkpoints.save(models.convert(model.eval(), "fp8_row"), tmp_path)
    assert torch.equal(checkpoints.from_pretrained(tmp_path)(PROMPT).logits, model(PROMPT).logits)


def test_transformers_loads_it_with_no_options(tmp_path):
    checkpoints.save(model := models.convert(adapted(), "fp8_row"), tmp_path)
    with warnings.catch_warnings(action="ignore"):
        theirs, report = tf.AutoModelForCausalLM.from_pretrained(tmp_path), verify(tmp_path)
    assert sqnr(model(PROMPT).logits, theirs(PROMPT).logits) > 60
    assert report.status == "right" and report.weights_sqnr > 60


@pytest.mark.parametrize("name", ["default", "sql"])
def test_overwriting_takes_the_old_checkpoints_adapter_away(tmp_path, name):
    checkpoints.save(model := adapted(name), tmp_path)
    checkpoints.save(merged := model.merge_and_unload(), tmp_path, overwrite=True)
    assert not list(tmp_path.rglob("adapter_*"))
    assert torch.equal(checkpoints.from_pretrained(tmp_path)(PROMPT).logits, merged(PROMPT).logits)


def test_an_adapter_that_the_user_put_there_stays_with_a_warning(tmp_path):
    adapted().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="keeps a peft adapter of yours"):
        checkpoints.save(llama(), tmp_path, overwrite=True)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_a_merged_adapter_is_not_written_again(tmp_path):
    (model := adapted()).merge_adapter()
    with pytest.raises(checkpoints.CheckpointError, match="merge_and_unload"):
        checkpoints.save(model, tmp_path)


@pytest.mark.parametrize("name", ["default", "sql"])
@pytest.mark.parametrize("start", ["pissa", "olora"])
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


@pytest.mark.parametrize(
    "method", [peft.PromptTuningConfig, peft.PrefixTuningConfig, peft.PromptEncoderConfig]
)
@pytest.mark.parametrize("tied", [True, False])
def test_a_model_that_learned_a_prompt(tmp_path, method, tied):
    base = models.convert(llama(tied), "fp8_row")
    model = peft.get_peft_model(base, method(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    checkpoints.save(model, tmp_path)
    loaded = checkpoints.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(input_ids=TOKENS).logits, model(input_ids=TOKENS).logits)
