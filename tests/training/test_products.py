import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torchao_training import RECIPES as TORCHAO
from torchao_training import distance, three_products
from training_steps import QAT, RECIPES, SQUARE_NVFP4, in_recipe, operands, seeded_products

import dtype_bridge as db
from dtype_bridge import training
from dtype_bridge.training import products
from dtype_bridge.training.casts import Hardware


@pytest.mark.parametrize("recipe", TORCHAO)
def test_the_products_are_torchaos(recipe):
    given = operands()
    ours, theirs = (
        three_products(in_recipe(recipe), *given),
        three_products(TORCHAO[recipe], *given),
    )
    assert max(map(distance, ours, theirs)) < 1e-6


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


@pytest.mark.parametrize(
    ("recipe", "reentrant"),
    [*zip([*RECIPES, QAT], itertools.cycle([True, False])), ("nvfp4", False)],
    ids=str,
)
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
    ("recipe", "backend", "lengths"),
    [
        # The second length makes the size symbolic, and the third uses that graph again.
        *[(recipe, "aot_eager", (128, 40, 56)) for recipe in ("fp8", "nvfp4", QAT)],
        ("fp8_row", "aot_eager", (40,)),
        ("fp8_block", "inductor", (40,)),
    ],
    ids=str,
)
def test_it_compiles_whole(recipe, backend, lengths):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, w: training.linear(x, w, None, recipe), fullgraph=True, backend=backend
    )
    for tokens in lengths:
        given = operands(tokens)
        ours, eager = (seeded_products(f, *given) for f in (compiled, in_recipe(recipe)))
        assert max(map(distance, ours, eager)) < 1e-6


def test_a_second_gradient_is_an_error():
    x, w, _ = operands()
    y = training.linear(x.requires_grad_(), w, None, "fp8")
    with pytest.raises(db.ArgumentError, match="create_graph"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: training.linear(x, x, None, "mxpf8"), "mxfp8"),
        (lambda x: training.linear(x[:, :3], x, None, "fp8"), r"\[4, 3\] and \[4, 4\]"),
        (lambda x: training.linear(x, x[0], None, "fp8"), r"\[4, 4\] and \[4\]"),
        (lambda x: training.linear(x, x.expand(4, 4, 4), None, "fp8"), r"and \[4, 4, 4\]"),
        (lambda x: training.linear(x[0, 0], x, None, "fp8"), r"\[\] and"),
        (lambda x: training.linear(x, x[:, :3], None, "fp8"), r"\[4, 4\] and \[4, 3\]"),
        (lambda x: training.linear(x, x.half(), None, "fp8"), "autocast"),
        (lambda x: training.linear(x.int(), x.int(), None, "fp8"), "float"),
        (lambda x: torch.vmap(in_recipe("fp8"), (0, None))(x, x), "gradient=None"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call(torch.ones(4, 4))


@pytest.mark.slow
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


@pytest.mark.parametrize("scheme", ["uint8", "nvfp4", "mxfp8"])
def test_the_backward_pass_multiplies_the_transposes_that_it_saved(scheme):
    def rounded(values):
        return db.quantize(values, scheme).dequantize()

    x, w, dy = operands(64, 96, 32)
    expected = (
        rounded(x) @ rounded(w).T,
        rounded(dy) @ rounded(w.T).T,
        rounded(dy.T) @ rounded(x.T).T,
    )
    ours = three_products(in_recipe(training.Recipe(scheme, scheme, scheme)), x, w, dy)
    assert max(map(distance, ours, expected)) < 1e-5


def test_the_bias_is_not_quantized_and_is_cast_by_autocast():
    x, w, dy = operands(5, 32, 7)
    bias = torch.randn(7, requires_grad=True)
    y = training.linear(x, w, bias, "fp8")
    assert_close(y, training.linear(x, w, None, "fp8") + bias)
    assert_close(torch.autograd.grad(y, bias, dy)[0], dy.sum(0))
    with torch.autocast("cpu"):
        assert training.linear(x.half(), w, bias, QAT).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("is_enabled", "learned", "both"),
    [
        (True, "xw", [True] * 3),
        (True, "x", [False, True, False]),
        (True, "w", [True, False, True]),
        (False, "xw", [False] * 2),
    ],
)
def test_only_the_transposes_that_a_gradient_needs_are_made(is_enabled, learned, both):
    x, w, dy = operands(5, 32, 7)
    cast = products.Caster._cast
    with mock.patch.object(products.Caster, "_cast", autospec=True, side_effect=cast) as casts:
        with torch.set_grad_enabled(is_enabled):
            y = training.linear(
                x.requires_grad_("x" in learned), w.requires_grad_("w" in learned), None, "fp8"
            )
        if is_enabled:
            y.backward(dy)
    assert [call.args[4] for call in casts.call_args_list] == both


@pytest.mark.parametrize(("is_gpu", "route"), [(True, None), (False, "torch")])
def test_only_a_gpu_chooses_its_own_route(is_gpu, route):
    x = torch.ones(3, 3)
    with mock.patch.object(products.functional, "linear", return_value=x) as linear:
        products._product(x, x, None, torch.float16, Hardware(is_gpu, False))
    assert linear.call_args.kwargs == {"out_dtype": torch.float16, "route": route}


def test_while_exporting_the_output_is_the_same_and_refuses_a_gradient(monkeypatch):
    x, w, dy = operands(5, 32, 7)
    expected = training.linear(x, w.requires_grad_(), dy[0], "mxfp8")
    monkeypatch.setattr(products, "is_exporting", lambda: True)
    cast = products.Caster._cast
    with mock.patch.object(products.Caster, "_cast", autospec=True, side_effect=cast) as casts:
        y = training.linear(x, w, dy[0], "mxfp8")
    assert torch.equal(y, expected) and not any(call.args[4] for call in casts.call_args_list)
    with pytest.raises(db.DTypeBridgeError, match="exported program has no quantized backward"):
        y.backward(dy)
