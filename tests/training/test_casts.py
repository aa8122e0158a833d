import dry_run
import pytest
import torch
from torchao_training import distance, three_products
from training_steps import QAT, SQUARE_NVFP4, in_recipe, operands, seeded_products

import dtype_bridge as db
from dtype_bridge import testing, training
from dtype_bridge.graphs import gpus
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.shards import Cuts
from dtype_bridge.training import casts
from dtype_bridge.training.casts import Caster, Hardware, hardware_of
from dtype_bridge.training.recipes import Recipe, as_recipe


@pytest.mark.slow
def test_stochastic_rounding_leaves_the_gradient_unbiased():
    _, _, dy = operands(16, 16, 64)
    identity = torch.eye(16) * 6
    draws = [
        three_products(in_recipe("nvfp4"), identity, torch.ones(64, 16), dy)[2] for _ in range(150)
    ]
    exact = dy.T * 6
    assert distance(torch.stack(draws).mean(0), exact) < 1.5 * distance(draws[0], exact) / 150**0.5


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("square", "rows"), [(SQUARE_NVFP4, "nvfp4"), (db.Scheme("e4m3", (128, 64), "e8m0"), "mxfp8")]
)
def test_square_blocks_become_rows_by_repeating_their_scales(square, rows, axis):
    q = db.quantize(torch.randn(147, 133), square)
    result = db.quantize(q, rows, axis)
    assert (result.scheme.name, result.axis) == (rows, axis)
    assert torch.equal(result.dequantize(), q.dequantize())
    assert set(result.scale.float().flatten().tolist()) == set(q.scale.float().flatten().tolist())
    result.copy_(torch.zeros(147, 133))
    assert q.dequantize().any()


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.newest_torch
@pytest.mark.parametrize(
    ("gpu", "left", "right"),
    [
        ("b200", "nvfp4", SQUARE_NVFP4),
        ("b200", "mxfp8", db.Scheme("e4m3", (32, 32), "e8m0")),
        ("h100", db.Scheme("e4m3", 128, "e8m0"), db.Scheme("e4m3", (128, 128), "e8m0")),
        ("h100", db.Scheme("e4m3", -1, "e8m0"), db.Scheme("e4m3", -1, "e8m0")),
    ],
    ids=str,
)
def test_square_blocks_and_powers_of_two_are_native_in_the_inputs_gradient(gpu, left, right):
    _, w, dy = operands(dtype=torch.bfloat16)
    a, b = db.quantize(dy, left), db.quantize(w, right, -1 if len(right.block) == 2 else 0)
    assert db.graph(db.matmul, a, b).check(gpu).status == "native"
    with dry_run.on(gpu):
        testing.assert_product(db.matmul(a, b, strict=True), a, b)
    assert db.scaled_mm_args(a, b)["mat_b"].stride(0) == 1


ON_GPUS = [
    ("b200", "nvfp4"),
    ("b200", "mxfp8"),
    ("b200", "fp8_block"),
    ("h100", "fp8"),
    ("h100", "fp8_row"),
]


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.newest_torch
@pytest.mark.parametrize(("gpu", "recipe"), ON_GPUS)
def test_a_step_is_three_casts_and_three_native_products_with_the_cpus_numbers(gpu, recipe):
    given = operands(128, 256, 128, torch.bfloat16)
    torch.manual_seed(0)
    on_cpu = three_products(in_recipe(recipe), *given)
    with dry_run.on(gpu) as launches:
        three_products(in_recipe(recipe), *given)  # Kernels are checked at their first use.
        del launches.triton[:], launches.scaled_mm[:], launches.cudnn[:]
        torch.manual_seed(0)
        on_gpu = three_products(in_recipe(recipe), *given)
    assert max(map(distance, on_gpu, on_cpu)) < 1e-3
    assert len(launches.scaled_mm) + len(launches.cudnn) == 3
    names = [kernel.name for kernel in launches.triton]
    needs_amax = recipe in ("fp8", "fp8_row", "nvfp4")
    assert names == (["measure", "quantize"] if needs_amax else ["quantize"]) * 3

    layer = training.convert(torch.nn.Linear(512, 512, dtype=torch.bfloat16), recipe)
    report = training.check(layer, gpu)
    assert [(s.status, s.launches, s.staged_bytes) for s in report[""]] == [("native", 1, 0)] * 3
    # Besides the kernels, each amax is cleared, and the seeds are drawn.
    assert report.casts[""] == (3, len(names) + 3 * needs_amax + (recipe == "nvfp4"))


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.parametrize(("gpu", "recipe"), [("b200", "nvfp4"), ("h100", "fp8_block")])
def test_the_gpus_path_compiles_whole(gpu, recipe):
    torch.compiler.reset()
    given = operands(128, 128, 128, torch.bfloat16)
    compiled = torch.compile(
        lambda x, w: training.linear(x, w, None, recipe), fullgraph=True, backend="aot_eager"
    )
    with dry_run.on(gpu):
        ours, eager = (seeded_products(f, *given) for f in (compiled, in_recipe(recipe)))
    torch.compiler.reset()
    assert all(map(torch.equal, ours, eager))


CPU, HOPPER, BLACKWELL = Hardware(False, False), Hardware(True, False), Hardware(True, True)
GROUPS = db.Scheme("e4m3", 128, "e8m0")


def test_only_blackwell_has_block_scaling():
    assert [Hardware.of(gpus.find_gpu(name)) for name in ("h100", "b200")] == [HOPPER, BLACKWELL]
    assert hardware_of(torch.device("cpu")) == Hardware.of(None) == CPU


@pytest.mark.parametrize(
    ("hardware", "scheme", "stored", "swizzled"),
    [
        (CPU, GROUPS, GROUPS, False),
        (HOPPER, GROUPS, PRESETS["fp8_group"], False),
        (HOPPER, PRESETS["nvfp4"], PRESETS["nvfp4"], False),
        (BLACKWELL, GROUPS, PRESETS["mxfp8"], True),
        (BLACKWELL, PRESETS["fp8"], PRESETS["fp8"], False),
    ],
)
def test_a_cast_gives_the_form_that_the_tensor_cores_read(hardware, scheme, stored, swizzled):
    caster = Caster(QAT, hardware)
    assert caster.job(scheme, None) == (scheme, stored, swizzled, 1)
    assert caster.job(scheme, 16).hadamard == 16


@pytest.fixture
def passes(monkeypatch):
    """A cast gives the number of its passes, and their arguments."""
    monkeypatch.setattr(casts, "in_one_pass", lambda *arguments: (1, *arguments))
    monkeypatch.setattr(casts, "in_two_passes", lambda *arguments: (2, *arguments))


@pytest.mark.parametrize(
    ("hardware", "scheme", "values", "expected"),
    [
        (HOPPER, "mxfp8", 1, 1),
        (HOPPER, "mxfp8", 0, 2),
        (HOPPER, "uint8", 5, 2),
        (CPU, "mxfp8", 5, 2),
    ],
)
def test_a_gpu_casts_in_one_pass_what_fits_its_tiles(hardware, scheme, values, expected, passes):
    caster = Caster(Recipe(scheme, scheme, scheme), hardware)
    count, x, *_ = caster.weight(torch.ones(values, 1, requires_grad=True), both=True)
    assert count == expected and not x.requires_grad


def test_each_operand_gets_its_own_scheme_and_only_the_gradient_gets_seeds(passes):
    recipe, x = Recipe("fp8", "mxfp8", "nvfp4", stochastic=True, hadamard=8), torch.ones(3, 3)
    caster = Caster(recipe, CPU)
    calls = caster.input(x, True), caster.weight(x, False), caster.gradient(x, True)
    assert [
        (job.scheme.name, job.hadamard, seeds is None, both) for _, _, job, seeds, both in calls
    ] == [
        ("fp8", 8, True, True),
        ("mxfp8", 1, True, False),
        ("nvfp4", 8, False, True),
    ]
    seeds = torch.stack([caster.gradient(x, True)[3] for _ in range(20)])
    assert seeds.shape == (20, 2) and 2**61 < seeds.max() < 2**62
    assert Caster(as_recipe("fp8"), CPU).gradient(x, True)[3] is None


@pytest.mark.parametrize("scheme", ["fp8", "fp8_row", "nvfp4", "mxfp8"])
@pytest.mark.parametrize(("axis", "expected"), [(0, [None, 0, 1]), (1, [1, 1, None])])
def test_an_operand_that_is_cut_gets_the_scales_of_the_whole(axis, expected, scheme, passes):
    """A cut of W's outputs cuts dy's columns, and one of its inputs cuts x's."""
    caster = Caster(Recipe(scheme, scheme, scheme), HOPPER, Cuts("mesh", (axis,)))
    for cast, cut_axis in zip(
        [caster.input, caster.weight, caster.gradient], expected, strict=True
    ):
        count, _, _, _, _, *cuts = cast(torch.ones(3, 3), both=True)
        is_alone = cut_axis is None or scheme == "mxfp8"
        assert (count, cuts) == ((1, []) if is_alone else (2, [Cuts("mesh", (cut_axis,))]))
