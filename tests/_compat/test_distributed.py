"""DTensors are cut, assembled and gathered, and FSDP is recognised."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sharded_models import second_of_three_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from dtype_bridge._compat import distributed


@pytest.fixture
def mesh():
    with second_of_three_ranks() as mesh:
        yield mesh


WHOLE = torch.arange(60.0).view(5, 12)


def test_a_plain_tensor_is_its_own_part_and_its_own_whole():
    assert distributed.local(WHOLE) is distributed.gathered(WHOLE) is WHOLE
    assert not distributed.is_dtensor(WHOLE) and not distributed.is_dtensor(type("A", (), {})())


def test_a_rank_keeps_only_its_own_part_which_assembles_to_the_uneven_whole(mesh):
    part = distributed.local(distributed.distributed(WHOLE, mesh, [Shard(0)]))
    assert torch.equal(part, WHOLE[2:4]) and part.untyped_storage().nbytes() == 24 * 4
    assembled = distributed.assembled_dtensor(part, mesh, [Shard(0)], (5, 12))
    assert (assembled.shape, assembled.stride()) == ((5, 12), (12, 1))


def test_a_meta_tensor_is_gathered_without_any_rank(mesh):
    whole = distributed.gathered(distributed.distributed(WHOLE.half().to("meta"), mesh, [Shard(0)]))
    assert (type(whole), whole.shape, whole.dtype, whole.is_meta) == (
        torch.Tensor,
        (5, 12),
        torch.float16,
        True,
    )


@pytest.mark.parametrize("runs", [1, 2, 4])
def test_the_runs_of_all_ranks_are_put_back_in_order(runs, mesh, monkeypatch):
    by_rank = [torch.cat(WHOLE.chunk(3 * runs, 1)[rank::3], 1) for rank in range(3)]
    all_gather = mock.Mock(
        side_effect=lambda parts, own, group: torch._foreach_copy_(parts, by_rank)
    )
    monkeypatch.setattr(torch.distributed, "all_gather", all_gather)
    monkeypatch.setattr(DTensor, "full_tensor", lambda self: SimpleNamespace(wait=lambda: WHOLE))
    placement = _StridedShard(1, split_factor=runs) if runs > 1 else Shard(1)
    cut = distributed.assembled_dtensor(by_rank[1], mesh, [placement], (5, 12))
    assert torch.equal(distributed.gathered(cut), WHOLE) and all_gather.called == (runs > 1)


@pytest.mark.parametrize(
    ("placement", "axis", "runs", "moved"),
    [
        (Replicate(), None, 1, Shard(2)),
        (Shard(1), 1, 1, Shard(2)),
        (_StridedShard(0, split_factor=2), 0, 2, _StridedShard(2, split_factor=2)),
    ],
)
def test_a_cut_moves_to_another_axis_with_its_runs(placement, axis, runs, moved):
    assert (distributed.axis_cut_by(placement), distributed.runs_of(placement)) == (axis, runs)
    assert repr(distributed.cut_along(placement, 2)) == repr(moved)
    assert distributed.cut_along(placement, None) == Replicate()


def test_fsdp_marks_the_modules_that_it_manages(mesh):
    model = nn.Sequential(nn.Linear(3, 3))
    assert not distributed.is_managed_by_fsdp(model[0])
    fully_shard(model, mesh=mesh)
    assert distributed.is_managed_by_fsdp(model[0])


def test_a_caller_is_known_as_fsdp_by_its_module():
    def through_two_frames():
        return (lambda: tuple(map(distributed.is_called_by_fsdp, range(5))))()

    names = {"__name__": "torch.distributed.fsdp._init", "call": through_two_frames}
    assert eval("call()", names) == (False, False, True, False, False)
