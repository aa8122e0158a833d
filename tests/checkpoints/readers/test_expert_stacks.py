"""Between a model's stacks of experts and the matrices that a checkpoint has for each expert."""

import itertools
import warnings

import pytest
import torch
from families import TOKENS, experts_of, mixture
from networks import held_bytes
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import Scheme, checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.readers.expert_stacks import part_of, stacked
from dtype_bridge.layouts.stored import dequantized

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def quantized_experts(scheme, parts=2, rows=6):
    """Returns three experts. Each matrix has a magnitude of its own."""
    return [
        [
            db.quantize(torch.randn(rows, 32) * (1 + expert + 3 * part), scheme)
            for part in range(parts)
        ]
        for expert in range(3)
    ]


def joined_values(experts):
    return torch.stack([torch.cat([dequantized(part) for part in parts]) for parts in experts])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("scheme", "parts", "block"),
    [
        ("fp8", 1, ()), ("fp8", 2, (-1,)), ("uint8", 2, (-1,)), ("int8_row", 2, (-1,)),
        ("mxfp4", 3, (32,)), ("nvfp4", 1, (16,)),
        (Scheme("e4m3", (3, 8)), 2, (3, 8)), (Scheme("e4m3", (4, 2)), 2, (2,)),
        (Scheme("e4m3", (4, 8)), 1, (4, 8)), (Scheme("e4m3", (4, 8)), 3, (8,)),
    ],
    ids=str,
)  # fmt: skip
def test_stacking_and_splitting_change_no_value(scheme, parts, block, transposed):
    experts = quantized_experts(scheme, parts)
    whole = stacked("w", experts, transposed)
    expected = joined_values(experts)
    assert whole.scheme.block == block
    assert torch.equal(whole.dequantize(), expected.mT if transposed else expected)
    for expert, part in itertools.product(range(3), range(parts)):
        matrix = part_of(whole, expert, part, parts, transposed)
        assert matrix.scheme.block == block
        assert matrix.global_scale is None or matrix.global_scale.dim() == 0
        assert torch.equal(matrix.dequantize(), experts[expert][part].dequantize())


def test_a_gate_and_up_keep_their_global_scales_unless_the_stack_is_transposed():
    experts = quantized_experts("nvfp4")
    whole = stacked("w", experts, False)
    assert torch.equal(whole.dequantize(), joined_values(experts))
    assert_close(part_of(whole, 2, 1, 2, False).global_scale, experts[2][1].global_scale)
    with pytest.warns(UserWarning, match="so they are dequantized"):
        assert torch.equal(stacked("w", experts, True), joined_values(experts).mT)


def test_a_gate_and_up_that_share_a_scale_keep_one_for_each_expert():
    experts = [
        [db.quantize(torch.randn(6, 32), "fp8", scale=scale) for _ in "gu"]
        for scale in (1.0, 2.0, 4.0)
    ]
    assert stacked("w", experts, False).scale.flatten().tolist() == [1, 2, 4]
    for scale in 0.5, 8.0:
        experts[2][1] = db.quantize(torch.randn(6, 32), "fp8", scale=scale)
        assert torch.equal(stacked("w", experts, False).dequantize(), joined_values(experts))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("height", "parts", "block"),
    [(4, 2, (3,)), (4, 3, (3,)), (5, 2, (3,)), (9, 2, (9, 3)), (4, 1, (4, 3))],
)
def test_a_block_that_spans_the_gate_and_up_is_split_into_rows(transposed, height, parts, block):
    whole = db.quantize(torch.randn(4, 18, 120), Scheme("e4m3", (height, 3)))
    for expert, part in itertools.product([0, 1, 3], range(parts)):
        matrix = part_of(whole.mT if transposed else whole, expert, part, parts, transposed)
        assert matrix.scheme.block == block
        assert torch.equal(matrix.dequantize(), whole.dequantize()[expert].chunk(parts)[part])


@pytest.mark.parametrize("transposed", [False, True])
def test_plain_experts_are_stacked_with_no_warning(transposed):
    expected = torch.randn(3, 10, 7)
    with warnings.catch_warnings(action="error"):
        whole = stacked("w", [matrix.chunk(2) for matrix in expected], transposed)
    assert whole.is_contiguous() and torch.equal(whole, expected.mT if transposed else expected)
    assert torch.equal(part_of(whole, 2, 1, 2, transposed), expected[2, 5:])


@pytest.mark.parametrize("other", [None, "int8"])
def test_experts_in_several_schemes_are_dequantized_with_a_warning_once_they_are_read(other):
    experts = quantized_experts("fp8")
    experts[1][0] = torch.randn(6, 32) if other is None else db.quantize(torch.randn(6, 32), other)
    with pytest.warns(UserWarning, match="experts of w do not share one scheme"):
        assert torch.equal(stacked("w", experts, False), joined_values(experts))
    with warnings.catch_warnings(action="error"):
        outline = stacked("w", [[part.to("meta") for part in parts] for parts in experts], False)
    assert outline.shape == (3, 12, 32)


@pytest.mark.parametrize("shapes", [[(2, 3), (2, 4)], [(3,)], [(2, 3, 4)]])
def test_experts_are_matrices_of_one_shape(shapes):
    with pytest.raises(CheckpointError, match="not matrices of one shape"):
        stacked("w", [[torch.ones(shape)] for shape in shapes], False)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8", db.Scheme("e4m3", (96, 128))], ids=str)
def test_a_gate_and_up_with_scales_of_their_own_are_stacked_exactly(tmp_path, scheme):
    model = mixture("Qwen3Moe")
    model.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning) if scheme != "fp8" else torch.no_grad():
        checkpoints.convert(tmp_path / "source", tmp_path / "out", scheme, share_fused=False)
    written = checkpoints.open(tmp_path / "out")
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    names = [
        [f"model.layers.0.mlp.experts.{n}.{p}_proj.weight" for p in ("gate", "up")]
        for n in range(4)
    ]
    expected = torch.stack(
        [torch.cat([written[name].dequantize() for name in pair]) for pair in names]
    )
    assert torch.equal(experts_of(loaded).gate_up_proj, expected)
    assert held_bytes(experts_of(loaded)) < 0.3 * held_bytes(experts_of(model))
    logits = loaded(TOKENS).logits
    with pytest.warns(UserWarning) if scheme != "fp8" else torch.no_grad():
        checkpoints.save(loaded, tmp_path / "again")
    assert_close(checkpoints.from_pretrained(tmp_path / "again")(TOKENS).logits, logits)
    assert_close(models.restore(loaded)(TOKENS).logits, logits, rtol=1e-4, atol=1e-5)
