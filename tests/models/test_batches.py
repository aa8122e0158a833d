"""Batches as users make them, in each function that takes some."""

import copy

import numpy
import pytest
import torch
import transformers as tf
from helpers import python, python_with_peak, sqnr
from networks import Function, llama, mlp
from torch import nn

from dtype_bridge import models


def gptq(model, batches, **options):
    return models.convert(model, "nvfp4", batches=batches, smooth=True, **options)[3].weight.clone()


def static_ranges(model, batches, **options):
    plan = models.calibrate(
        model, models.plan(model, "int8", activations="int8"), batches, **options
    )
    return torch.tensor([entry.input_range for entry in plan.layers.values()])


def compared(model, batches, **options):
    result = models.compare(
        model, models.convert(copy.deepcopy(model), "nvfp4"), batches, **options
    )
    return torch.tensor([result.kl, result.sqnr, *dict(result.layers).values()])


def fitted(model, batches, **options):
    plan = models.fit(model, batches, 9000, **options)
    return torch.tensor([entry.nbytes for entry in plan.layers.values()])


class ReadOnce:
    """As tqdm wraps a generator."""

    def __init__(self, batches):
        self.batches = iter(batches)

    def __iter__(self):
        yield from self.batches


def refilled(batches):
    buffer = numpy.empty(batches[0].shape, numpy.float32)
    for batch in batches:
        buffer[:] = batch
        yield buffer


def scaling_in_place(model, batch):
    return model(batch.div_(4))


# Each gives the arguments that have to act as the plain batches do.
HABITS = {
    "read once": lambda batches: {"batches": ReadOnce(batches)},
    "refilled": lambda batches: {
        "batches": refilled(batches),
        "run": lambda model, x: model(torch.from_numpy(x)),
    },
    "inference mode": lambda batches: {
        "batches": [torch.inference_mode()(x.clone)() for x in batches]
    },
    "changed in place": lambda batches: {
        "batches": [x * 4 for x in batches],
        "run": scaling_in_place,
    },
    "no_grad": lambda batches: {
        "batches": batches,
        "run": torch.no_grad()(lambda model, x: model(x)),
    },
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Nothing was smoothed")
@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("use", [gptq, static_ranges, compared, fitted])
def test_a_habit_changes_nothing(use, habit):
    model, batches = mlp(), [torch.randn(64, 64) * size for size in (10, 1, 0.1)]
    expected = use(copy.deepcopy(model), batches)
    torch.testing.assert_close(use(model, **HABITS[habit](batches)), expected)


@pytest.mark.filterwarnings("ignore:Nothing was smoothed")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("use", [gptq, static_ranges, compared, fitted])
def test_the_default_dtype_changes_nothing(use, dtype):
    model, batches = mlp(), [torch.randn(64, 64)]
    expected = use(copy.deepcopy(model), batches)
    torch.set_default_dtype(dtype)
    try:
        result = use(model, batches)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(result.float(), expected.float(), rtol=1e-2, atol=1e-4)


def test_padding_counts_in_no_statistic():
    model, tokens = llama(), torch.randint(3, 96, (4, 16))
    model.model.embed_tokens.weight.data[0] = torch.eye(128)[3]
    padded = torch.cat([tokens, torch.zeros(4, 8, dtype=torch.long)], 1)
    plan = models.plan(model, "fp8", activations="fp8", kv_cache="fp8")
    results = []
    for batch in (
        {"input_ids": tokens},
        {"input_ids": padded, "attention_mask": (padded > 0).long()},
    ):
        calibrated = models.calibrate(model, plan, [batch], operators=False)
        ranges = [entry.input_range for entry in calibrated.layers.values() if entry.scheme]
        ranges += [(cache.key_amax, cache.value_amax) for cache in calibrated.caches.values()]
        smoothed = models.convert(copy.deepcopy(model), "fp8", batches=[batch], smooth=True)
        results.append((torch.tensor(ranges), smoothed.model.layers[0].input_layernorm.weight))
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_ranks_that_hold_different_models_keep_their_own_ranges(tmp_path):
    (tmp_path / "ranks.py").write_text("""
import torch
from dtype_bridge import models

def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    stage, x = torch.nn.Linear(64, 64), torch.randn(256, 64) * 100**rank
    plan = models.calibrate(stage, models.plan(stage, "int8_row", activations="int8"), [x])
    assert plan.layers[""].input_range == (x.min().item(), x.max().item())
    torch.distributed.destroy_process_group()
""")
    spawn = f"torch.multiprocessing.spawn(ranks.main, ({str(tmp_path / 'store')!r},), 2)"
    python(f"import torch, ranks; {spawn}", cwd=tmp_path)


@pytest.mark.slow
def test_the_experts_hessians_stay_near_their_limit():
    printed = python_with_peak("""
        import torch, transformers as tf
        from dtype_bridge import models
        from dtype_bridge.models.sources import Conversion
        nearest = Conversion.quantized  # The rounding is not the subject, and GPTQ is slow.
        Conversion.quantized = lambda *arguments: nearest(*arguments[:3])
        config = tf.Qwen3MoeConfig(
            hidden_size=512, num_hidden_layers=1, num_attention_heads=4, vocab_size=64,
            num_experts=768, moe_intermediate_size=16, num_experts_per_tok=2,
        )
        model, batches = tf.Qwen3MoeForCausalLM(config), torch.randint(64, (3, 1, 8)).unbind()
        model(batches[0])
        print(peak_bytes_of(lambda: models.convert(model, "int8_row", batches=batches)) >> 20)
    """)
    assert int(printed) < 256 + 100  # All the Hessians together take 768 MiB.


def test_the_classes_of_a_segmentation_are_found():
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = tf.SegformerConfig(**sizes, decoder_hidden_size=8, num_labels=5)
    reference, x = tf.SegformerForSemanticSegmentation(config).eval(), torch.randn(2, 3, 64, 64)
    reference.decode_head.classifier.weight.data.normal_(0, 1000)
    broken = copy.deepcopy(reference)
    broken.decode_head.classifier.bias.data[2] += reference(x).logits.std().item()
    exact, other = (model(x).logits.detach().log_softmax(1) for model in (reference, broken))
    result = models.compare(reference, broken, [x], layers=False)
    assert result.top1 == pytest.approx((exact.argmax(1) == other.argmax(1)).float().mean().item())
    assert result.kl == pytest.approx((exact.exp() * (exact - other)).sum(1).mean().item(), 1e-3)


def test_a_denoiser_is_fitted_by_the_error_of_its_output():
    def denoise(self, x, embedding):
        return self.conv(x) + 30 * self.time(embedding)[..., None, None]

    model = Function(denoise, time=nn.Linear(1024, 16), conv=nn.Conv2d(1024, 16, 1))
    batch = torch.randn(4, 1024, 8, 8), torch.randn(4, 1024)
    budget = models.plan(model, "nvfp4", overrides={"time": "fp8_row"}).nbytes
    plan = models.fit(model, [batch], budget)
    assert plan.layers["time"].scheme.name == "fp8_row"
    converted = models.convert(copy.deepcopy(model), plan)
    result = models.compare(model, converted, [batch])
    assert result.sqnr == pytest.approx(sqnr(model(*batch), converted(*batch)), abs=0.01)
    assert numpy.isnan(result.top1)
