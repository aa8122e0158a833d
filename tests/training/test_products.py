"""The three products of one layer, in every recipe."""

import functools
import pickle

import dry_run
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torchao_training import RECIPES as TORCHAO
from torchao_training import distance, three_products

import dtype_bridge as db
from dtype_bridge import testing, training

RECIPES = "fp8", "fp8_row", "fp8_block", "mxfp8", "nvfp4"
QAT = training.Recipe("nvfp4", "nvfp4", None)
SQUARE_NVFP4 = db.Scheme("fp4", (16, 16), "e4m3", global_scale=True)


def in_recipe(recipe):
    return functools.partial(training.linear, bias=None, recipe=recipe)


def seeded_products(*arguments):
    torch.manual_seed(0)
    return three_products(*arguments)


def operands(tokens=128, inputs=256, outputs=128, dtype=torch.float32):
    """x, w and dy, whose rows and columns differ in size so that a misplaced scale shows."""
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    sized = [
        torch.randn(m, n) * (0.2 + torch.rand(m, 1)) * (0.2 + torch.rand(n)) for m, n in shapes
    ]
    return [values.to(dtype) for values in sized]


@pytest.mark.parametrize("recipe", TORCHAO)
def test_the_products_are_torchaos(recipe):
    given = operands()
    ours, theirs = (
        three_products(in_recipe(recipe), *given),
        three_products(TORCHAO[recipe], *given),
    )
    assert max(map(distance, ours, theirs)) < 1e-6


def test_fp8_block_scales_by_the_powers_of_two_that_clip_nothing():
    def rounded(x, height):
        blocks = x.unflatten(1, (-1, 128)).unflatten(0, (-1, height))
        scale = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
        return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).reshape(x.shape)

    x, w, dy = operands(256, 256, 384)
    square = rounded(w, 128)
    expected = (
        rounded(x, 1) @ square.T,
        rounded(dy, 1) @ square,
        rounded(dy.T, 1) @ rounded(x.T, 1).T,
    )
    assert max(map(distance, three_products(in_recipe("fp8_block"), x, w, dy), expected)) < 1e-6


def test_nvfp4_uses_one_weight_in_both_passes():
    _, w, _ = operands(outputs=256)
    identity = torch.eye(256) * 6  # NVFP4 holds it exactly, whatever the noise.
    y, dx, _ = three_products(in_recipe("nvfp4"), identity, w, identity)
    torch.testing.assert_close(y.T, dx)
    torch.testing.assert_close(dx / 6, db.quantize(w, SQUARE_NVFP4).dequantize())


@pytest.mark.slow
def test_stochastic_rounding_leaves_the_gradient_unbiased():
    _, _, dy = operands(16, 16, 64)
    identity = torch.eye(16) * 6
    draws = [
        three_products(in_recipe("nvfp4"), identity, torch.ones(64, 16), dy)[2] for _ in range(400)
    ]
    exact = dy.T * 6
    assert distance(torch.stack(draws).mean(0), exact) < 1.5 * distance(draws[0], exact) / 400**0.5


@pytest.mark.parametrize("recipe", [*RECIPES, QAT], ids=str)
@pytest.mark.parametrize("shape", [(37,), (0, 37), (1, 37), (3, 7, 37)])
def test_any_shape_is_taken(recipe, shape):
    x = torch.randn(shape, requires_grad=True)
    layer, dy = torch.nn.Linear(37, 45), torch.randn(*shape[:-1], 45)
    results = []
    for linear in (functools.partial(training.linear, recipe=recipe), functional.linear):
        y = linear(x, layer.weight, layer.bias)
        results.append([y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), dy)])
    for ours, exact in zip(*results, strict=True):
        assert ours.shape == exact.shape and (ours - exact).norm() <= 0.3 * exact.norm()


@pytest.mark.parametrize("recipe", [*RECIPES, QAT], ids=str)
def test_the_output_can_be_changed_in_place(recipe):
    x, w, dy = operands()
    in_place = seeded_products(lambda x, w: in_recipe(recipe)(x, w).relu_(), x, w, dy)
    apart = seeded_products(lambda x, w: in_recipe(recipe)(x, w).relu(), x, w, dy)
    assert all(map(torch.equal, in_place, apart))


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_operand_gets_no_product_and_nothing_is_saved_for_it(frozen):
    x, w, dy = operands(64, 256, 128)
    expected = three_products(in_recipe("mxfp8"), x, w, dy)[2 - frozen]
    learned, other = (w, x) if frozen == 0 else (x, w)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        learned.requires_grad_()
        y = training.linear(x, w, None, "mxfp8")
    assert sum(t.nbytes for t in saved) == other.numel() * 33 // 32
    assert torch.equal(torch.autograd.grad(y, learned, dy)[0], expected)


@pytest.mark.parametrize("recipe", [*RECIPES, QAT], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(recipe, reentrant):
    x, w, dy = operands()
    gradients = []
    for run in (
        functools.partial(checkpoint, in_recipe(recipe), use_reentrant=reentrant),
        in_recipe(recipe),
    ):
        leaves = x.clone().requires_grad_(), w.clone().requires_grad_()
        torch.manual_seed(1)
        run(*leaves).backward(dy)
        gradients.append([leaf.grad for leaf in leaves])
    assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("recipe", [*RECIPES, QAT], ids=str)
def test_autocast_gives_its_dtype_and_the_weights_gradient_keeps_float32(recipe):
    x, w, dy = operands()
    autocast = torch.autocast("cpu", torch.bfloat16)(in_recipe(recipe))
    y, dx, dw = three_products(autocast, x, w, dy.bfloat16())
    assert (y.dtype, dx.dtype, dw.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert max(map(distance, (y, dx, dw), (x @ w.T, dy @ w, dy.T @ x))) < 0.25
    assert not torch.equal(dw, dw.bfloat16().float())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "backend"),
    [*[(recipe, "aot_eager") for recipe in (*RECIPES, QAT)], ("fp8_block", "inductor")],
    ids=str,
)
def test_it_compiles_whole(recipe, backend):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, w: training.linear(x, w, None, recipe), fullgraph=True, backend=backend
    )
    for tokens in (128, 40, 56):  # The second makes the size symbolic.
        given = operands(tokens)
        ours, eager = (seeded_products(f, *given) for f in (compiled, in_recipe(recipe)))
        assert max(map(distance, ours, eager)) < 1e-6


def test_quantization_aware_gradients_are_those_of_the_rounded_operands():
    x, w, dy = operands()
    left, right = (db.quantize(t, "nvfp4").dequantize() for t in (x, w))
    expected = left @ right.T, dy @ right, dy.T @ left
    assert max(map(distance, three_products(in_recipe(QAT), x, w, dy), expected)) < 1e-6


def test_a_second_gradient_is_an_error():
    x, w, _ = operands()
    y = training.linear(x.requires_grad_(), w, None, "fp8")
    with pytest.raises(db.ArgumentError, match="create_graph"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: training.linear(x, x, None, "mxpf8"), "mxfp8"),
        (lambda x: training.linear(x, x, None, "FP8-delayed"), "Delayed scaling"),
        (lambda x: training.linear(x, x, None, 8), "A recipe is"),
        (lambda x: training.linear(x, x[:, :3], None, "fp8"), r"\[4, 4\] and \[4, 3\]"),
        (lambda x: training.linear(x, x.half(), None, "fp8"), "autocast"),
        (lambda x: training.linear(x.int(), x.int(), None, "fp8"), "float"),
        (lambda x: torch.vmap(in_recipe("fp8"), (0, None))(x, x), "gradient=None"),
        (lambda x: training.Recipe(None, "fp8", "fp8"), "input scheme"),
        (lambda x: training.Recipe("fp8", "fp8", None, stochastic=True), "gradient is None"),
        (lambda x: training.Recipe("fp8", "fp8", "fp8", hadamard=12), "power of two"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call(torch.ones(4, 4))


def test_a_recipe_is_pickled():
    recipe = training.Recipe("nvfp4", SQUARE_NVFP4, "nvfp4", stochastic=True, hadamard=16)
    assert str(pickle.loads(pickle.dumps(recipe))) == "nvfp4"


def test_our_operators_compile_inside_a_users_backward_pass():
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return x @ w.T

        @staticmethod
        def backward(ctx, dy):
            (w,) = ctx.saved_tensors
            left = db.quantize(db.hadamard(dy, 16), "mxfp8")
            return db.matmul(left, db.cast(w, "e4m3"), out_dtype=dy.dtype), None

    x, w, dy = operands()
    compiled = torch.compile(lambda x: Function.apply(x, w), fullgraph=True, backend="aot_eager")
    x.requires_grad_()
    ours, eager = (torch.autograd.grad(y, x, dy)[0] for y in (compiled(x), Function.apply(x, w)))
    assert torch.equal(ours, eager)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("operator", [db.linear, db.conv])
def test_an_operators_backward_pass_runs_in_the_models_dtype(dtype, operator):
    dtypes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.__name__.split(".")[0] in ("mm", "convolution_backward"):
                dtypes.append(args[1].dtype)
            return function(*args, **(kwargs or {}))

    shape = (64, 64, 3) if operator is db.conv else (64, 64)
    x = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
    y = operator(db.quantize(x, "mxfp8", 1), db.quantize(x, "mxfp8", 1))
    with Watch():
        y.backward(torch.empty_like(y))
    assert set(dtypes) == {dtype}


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


ON_GPUS = [*[("b200", recipe) for recipe in RECIPES], *[("h100", recipe) for recipe in RECIPES[:3]]]


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.newest_torch
@pytest.mark.parametrize(("gpu", "recipe"), ON_GPUS)
def test_a_step_is_three_casts_and_three_native_products_with_the_cpus_numbers(gpu, recipe):
    given = operands(128, 512, 512, torch.bfloat16)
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


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "recipe",
    [*RECIPES[:4], training.Recipe("nvfp4", SQUARE_NVFP4, "nvfp4", hadamard=16), QAT],
    ids=str,
)
def test_a_gpu_gives_the_cpus_numbers(recipe, compiles):
    torch.compiler.reset()
    given = operands(520, 512, 256, torch.bfloat16)

    def linear(x, w):
        return training.linear(x, w, None, recipe)

    on_gpu = three_products(
        torch.compile(linear, fullgraph=True, disable=not compiles), *[t.cuda() for t in given]
    )
    for result, expected in zip(on_gpu, three_products(linear, *given), strict=True):
        assert distance(result.cpu(), expected) < 1e-2
