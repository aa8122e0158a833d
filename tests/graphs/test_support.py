"""What `check` returns."""

import pickle

from dtype_bridge.graphs.support import Support


def test_it_unpacks_as_three_fields_and_has_three_more():
    support = Support("native", 7, "Why.", "cudnn", 2, 512)
    assert tuple(support) == ("native", 7, "Why.")
    assert (support.route, support.launches, support.staged_bytes) == ("cudnn", 2, 512)


def test_it_prints_and_pickles_with_all_its_fields():
    support = pickle.loads(pickle.dumps(Support("native", 7, "Why.", "cudnn", 2, 512)))
    assert repr(support) == (
        "Support(status='native', engine=7, reason='Why.', route='cudnn', launches=2, "
        "staged_bytes=512)"
    )


def test_with_no_kernel_there_is_no_route_and_no_cost():
    for support in Support("unknown", None, "Why."), Support._make(["unknown", None, "Why."]):
        assert (support.route, support.launches, support.staged_bytes) == (None, 0, 0)
