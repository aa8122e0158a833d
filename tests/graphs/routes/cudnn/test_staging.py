"""Steps that are recorded on meta tensors and replayed on a call's operands."""

import pytest
import torch
from cases import BF16, meta
from route_problems import varied

import dtype_bridge as db
from dtype_bridge.graphs.routes.cudnn.staging import constant, staged_at, staged_operands


def staged(*shape, dtype=torch.float32):
    return staged_at(0, meta(dtype, *shape))


def test_each_operand_is_fetched_from_its_place():
    sources = staged_operands((meta(BF16, 3), None, meta(BF16, 5)))
    assert [source.value("abc") for source in sources] == ["a", "b", "c"]
    assert [source.buffer("abc") for source in sources] == ["a", "b", "c"]
    assert sources[1].sample is None and not any(source.is_copied for source in sources)


def test_a_step_that_changes_nothing_is_not_recorded():
    source = staged(3, 5)
    assert source.then(torch.Tensor.contiguous) is source


def test_a_view_at_the_same_address_is_skipped_for_the_buffer():
    x, source = torch.randn(3, 5), staged(3, 5).then(lambda t: t.mT)
    assert source.buffer([x]) is x and torch.equal(source.value([x]), x.mT)
    assert source.sample.shape == (5, 3) and not source.is_copied


def test_a_view_at_another_address_is_replayed():
    x, source = torch.randn(3, 5), staged(3, 5).then(lambda t: t[2])
    assert torch.equal(source.buffer([x]), x[2]) and not source.is_copied
    back = source.then(lambda t: t.as_strided((5,), (1,), 0))
    assert torch.equal(back.buffer([x]), x[0])


def test_an_address_is_compared_in_bytes():
    source = staged(300, 5).then(lambda t: t[200])
    assert source.then(lambda t: t.view(torch.uint8)).buffer is source.buffer


def test_a_copy_takes_other_operands_and_stays_a_copy_through_views():
    x, y = torch.randn(2, 3, 5)
    first, second = staged_operands((meta(BF16, 3, 5), meta(BF16, 3, 5)))
    source = first.then(torch.sub, second).then(lambda t: t.mT)
    assert torch.equal(source.buffer([x, y]), x - y) and source.is_copied


def test_a_field_is_a_copy_only_if_its_owner_is():
    q = varied("fp8_row", 3, 5)
    scale = staged_at(0, meta("fp8_row", 3, 5)).field("scale")
    assert scale.buffer([q]) is q.scale and scale.sample.shape == (3, 1) and not scale.is_copied
    assert staged(3, 5).then(lambda t: db.quantize(t, "fp8_row")).field("scale").is_copied
    assert staged_at(0, q).then(lambda q: q.dequantize()).is_copied


@pytest.mark.parametrize(
    ("offset", "is_copied"), [(0, False), (1, True), (4, True), (8, False), (24, False)]
)
def test_a_buffer_is_copied_unless_it_starts_at_a_multiple_of_16_bytes(offset, is_copied):
    x = torch.randn(40).half()
    source = staged(40, dtype=torch.float16).then(lambda t: t[offset:]).aligned()
    assert source.is_copied == is_copied
    assert torch.equal(source.value([x]), x[offset:]) and source.buffer([x]).data_ptr() % 16 == 0


def test_a_constant_is_made_anew_on_the_first_operands_device():
    source, operands = constant(2.5), [torch.ones(1), None, None]
    first, second = source.buffer(operands), source.buffer(operands)
    assert first is not second and (first.item(), first.dtype) == (2.5, torch.float32)
    assert source.value([meta(BF16, 1)]).is_meta and source.sample.shape == ()
    assert not source.is_copied


def test_a_staged_value_cannot_be_changed():
    with pytest.raises(AttributeError):
        constant(1.0).is_copied = True
