import copy

import numpy
import pytest
import torch
from helpers import python
from networks import mlp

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
