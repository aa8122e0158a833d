import pytest
from ranks import on_ranks
from torch import distributed

from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.plumbing.ranks import is_first_rank, joined_ranks


def test_a_lone_process_is_the_only_rank():
    with joined_ranks(across_ranks=True) as ranks:
        ranks.check_same_job("a")
        assert (ranks.rank, ranks.size, ranks.gather(lambda: "a")) == (0, 1, ["a"])


@pytest.mark.parametrize(
    ("is_launched", "rank", "is_first"), [(False, "3", True), (True, "3", False), (True, "0", True)]
)
def test_rank_counts_only_under_torchrun(monkeypatch, is_launched, rank, is_first):
    monkeypatch.setenv("RANK", rank)
    if is_launched:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a")
    assert is_first_rank() == is_first


@pytest.mark.slow
@on_ranks(2)
def test_ranks_share_their_results_and_their_failures():
    own = distributed.get_rank()
    with joined_ranks(across_ranks=False) as ranks:
        assert ranks.size == 1
    with joined_ranks(across_ranks=True) as ranks:
        assert ranks.gather(lambda: 10 + ranks.rank) == [10, 11]
        ranks.check_same_job("a")
        with pytest.raises(CheckpointError, match="across_ranks=False"):
            ranks.check_same_job(own)
        error, message = (
            (CheckpointError, "Rank 0: division") if own else (ZeroDivisionError, "division")
        )
        with pytest.raises(error, match=message):
            ranks.gather(lambda: 1 / own)
    assert distributed.is_initialized()
