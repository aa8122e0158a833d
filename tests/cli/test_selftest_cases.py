import pytest
import torch

import dtype_bridge as db
from dtype_bridge.cli import selftest_cases
from dtype_bridge.tensors.schemes import PRESETS


def test_random_values_are_seeded_and_vary_along_both_axes():
    x = selftest_cases.random_values(400, 300, size=0.1)
    assert torch.equal(x, selftest_cases.random_values(400, 300, size=0.1))
    sizes = x.float().square()
    by_row, by_column = sizes.mean(1).sqrt(), sizes.mean(0).sqrt()
    assert 0.04 < by_row.min() < 0.06 and 0.15 < by_row.max() < 0.2
    assert by_column[30:42].mean() / by_column[102:114].mean() == pytest.approx(3, rel=0.1)


@pytest.mark.slow
def test_every_case_can_be_called_and_every_product_and_scheme_has_one():
    cases = [make() for _, make in selftest_cases.operator_cases()]
    operators, weights = set(), set()
    for case in cases:
        db.graph(case.operator, **case.arguments)
        operators.add(case.operator.__name__)
        weights.add(getattr(case.arguments.get("w"), "scheme", None))
        assert 0 < case.allowed < 0.15
    products = {"linear", "matmul", "gated_linear", "grouped_linear", "conv", "conv_transpose"}
    assert operators == products | {"attention"} and weights > set(PRESETS.values())
