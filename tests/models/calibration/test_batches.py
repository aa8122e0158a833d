import collections
import copy
from unittest import mock

import numpy
import pytest
import torch
from networks import Function, mlp
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration.batches import Batches, call, copied, evaluating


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


class Difference(nn.Module):
    def forward(self, a, b=1):
        return a - b


@pytest.mark.parametrize(
    ("batch", "expected"), [(torch.tensor(7), 6), ((7, 3), 4), ([7], 6), ({"b": 7, "a": 3}, -4)]
)
def test_a_batch_is_one_argument_or_several(batch, expected):
    assert call(Difference(), batch) == expected


@pytest.mark.parametrize(
    ("batch", "message"),
    [("text", "Tokenize 'text' first"), ((1, 2, 3), "A batch of 3 items does not fit.*labels")],
)
def test_a_batch_that_cannot_be_run_gets_a_hint(batch, message):
    with pytest.raises(db.ArgumentError, match=message):
        call(Difference(), batch)


def test_evaluating_restores_each_modules_mode_after_an_error():
    first, second = nn.Sequential(nn.Dropout(), nn.Dropout().eval()), nn.Dropout()
    modules = [*first.modules(), second]
    with pytest.raises(KeyError), torch.inference_mode(), evaluating(first, second):
        assert not any(module.training for module in modules)
        assert not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        raise KeyError
    assert [module.training for module in modules] == [True, True, False, True]


def test_a_copy_shares_nothing_and_keeps_its_class():
    with torch.inference_mode():
        leaves = [torch.ones(3), numpy.ones(3), torch.Generator().manual_seed(5), "word"]
        twin = copied(collections.UserDict(leaves=leaves))
    tensor, array, generator, word = twin["leaves"]
    assert type(twin) is collections.UserDict and word == "word" and not tensor.is_inference()
    assert (tensor.add_(1).tolist(), array.__iadd__(1).tolist()) == ([2] * 3, [2] * 3)
    assert leaves[0].tolist() == leaves[1].tolist() == [1] * 3
    assert torch.rand(1, generator=generator) == torch.rand(1, generator=leaves[2])


def batches_of(given, model=None, across_ranks=True):
    return Batches(model or nn.Identity(), given, call, across_ranks)


class Indexed:
    """It has no length, and counts how often its first item is read."""

    passes = 0

    def __getitem__(self, index):
        self.passes += index == 0
        return [3, 5][index]


class Stream(Indexed, IterableDataset):
    def __iter__(self):
        return iter([self[0], self[1]])


def test_what_has_an_index_is_read_at_each_pass_and_a_stream_once():
    indexed, stream, loaded = Indexed(), Stream(), Stream()
    for given, source, passes, steps in [
        (indexed, indexed, 2, None),
        (stream, stream, 1, 10),
        (DataLoader(loaded, batch_size=None), loaded, 1, 10),
    ]:
        batches = batches_of(given)
        assert [*batches, *batches] == [3, 5, 3, 5]
        assert (source.passes, batches.steps(5)) == (passes, steps)


def test_a_loader_of_a_data_set_with_no_length_has_no_number_of_steps():
    assert batches_of(DataLoader(Indexed())).steps(3) is None


@pytest.mark.parametrize("given", [torch.ones(3, 2), {"a": 1, "b": 2}])
def test_a_tensor_or_a_dict_is_one_batch(given):
    assert_close(list(batches_of(given)), [given])


@pytest.mark.parametrize("given", ["text", 5, None])
def test_what_holds_no_batches_is_refused(given):
    with pytest.raises(db.ArgumentError, match=f"iterable of inputs, not {given!r}"):
        batches_of(given)


def test_one_process_has_all_the_work():
    batches = batches_of([1, 2, 3])
    assert (batches.share_of([4, 5, 6]), batches.gathered(7)) == ([4, 5, 6], [7])
    assert (list(batches.only([9])), list(batches)) == ([9], [1, 2, 3])
    batches.require_some(1)
    with pytest.raises(db.ArgumentError, match="at least one batch"):
        batches.require_some(0)


@pytest.fixture
def three_ranks(monkeypatch):
    """This is rank 1. What the other two send is put in `others`."""
    fake = mock.Mock(others=None)
    fake.get_world_size.return_value = 3
    fake.get_rank.return_value = 1
    fake.new_subgroups_by_enumeration = lambda ranks: (ranks, None)

    def all_gather_object(by_rank, own, group=None):
        fake.sent = own
        first, last = fake.others or (own, own)
        assert len(by_rank) == 3
        by_rank[:] = first, own, last

    fake.all_gather_object = all_gather_object
    monkeypatch.setattr("dtype_bridge.models.calibration.batches.distributed", fake)
    return fake


def test_ranks_with_one_model_divide_the_work_and_gather_their_results(three_ranks):
    assert batches_of([1], across_ranks=False).group is None
    batches = batches_of([1])
    assert batches.group is three_ranks.group.WORLD
    assert batches.share_of(list(range(8))) == [1, 4, 7]
    three_ranks.others = 0, 4
    assert batches.gathered(2) == [0, 2, 4]
    batches.require_some(0)


def test_ranks_are_grouped_by_the_names_shapes_and_first_64_values_of_their_models(three_ranks):
    def fingerprint(shape=(7, 10), name="w", changed=69, device="cpu"):
        values = (torch.arange(70) == changed).float().view(shape).to(device)
        batches_of([1], Function(None, **{name: values}))
        return three_ranks.sent

    usual = fingerprint()
    assert fingerprint(changed=64) == usual
    others = [fingerprint(changed=63), fingerprint((10, 7)), fingerprint(name="v")]
    assert len({usual, *others, fingerprint(device="meta")}) == 5
    three_ranks.others = usual, usual
    assert batches_of([1]).group == [[0, 2], [1]]


@pytest.mark.slow
@on_ranks(2)
def test_ranks_that_hold_different_models_keep_their_own_ranges():
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    stage, x = nn.Linear(64, 64), torch.randn(256, 64) * 100**rank
    plan = models.calibrate(stage, models.plan(stage, "int8_row", activations="int8"), [x])
    assert plan.layers[""].input_range == (x.min().item(), x.max().item())
