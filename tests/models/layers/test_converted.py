"""A converted layer is held, counted, moved, nested and exported as an ordinary one is."""

import copy
import io
import pickle

import peft
import pytest
import torch
import transformers as tf
from families import experts_of, mixture
from helpers import assert_same_quantized
from networks import Function, flux, llama, mlp
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models, training

X = torch.randn(8, 64, generator=torch.Generator().manual_seed(1))
LAYERS = {  # A layer, its weight, and the axis of its inputs.
    "linear": (lambda: nn.Linear(64, 24), "weight", 1),
    "gpt2": (lambda: tf.pytorch_utils.Conv1D(24, 64), "weight", 0),
    "convolution": (lambda: nn.Conv2d(32, 8, 3), "weight", 1),
    "transposed": (lambda: nn.ConvTranspose2d(32, 8, 3), "weight", 0),
    "embedding": (lambda: nn.Embedding(24, 64), "weight", 1),
    "experts": (lambda: experts_of(mixture("Mixtral")), "down_proj", 2),
    "transposed experts": (lambda: experts_of(mixture("GptOss")), "gate_up_proj", 1),
}


@pytest.mark.parametrize(
    "scheme", ["nvfp4", "mxfp8", db.Scheme("uint4", 32, zero_point=True)], ids=str
)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_holds_its_codes_itself_and_quantized_weight_shares_them(kind, scheme):
    make, name, axis = LAYERS[kind]
    layer = make()
    children, batch_dims = list(layer.children()), int("experts" in kind)
    expected = db.quantize(getattr(layer, name).detach(), scheme, axis, batch_dims=batch_dims)
    models.convert(layer, scheme, embeddings=True)
    q = models.quantized_weight(layer, name)
    assert_same_quantized(q, expected)
    assert list(layer.children()) == children
    own = dict(layer.named_parameters(recurse=False))
    assert all(p.is_contiguous() for p in own.values())
    assert not any(p.requires_grad for key, p in own.items() if key.startswith("stored_"))
    assert {q.data.data_ptr(), q.scale.data_ptr()} <= {p.data_ptr() for p in own.values()}
    q.copy_(torch.zeros(q.shape))
    assert not getattr(layer, name).any()


def test_quantized_weight_says_what_the_layer_has():
    with pytest.raises(db.ArgumentError, match="no quantized 'weight'. It has 'gate_up_proj' and"):
        models.quantized_weight(models.convert(experts_of(mixture("Mixtral")), "mxfp4"))
    for layer in nn.Linear(8, 8), models.convert(nn.Linear(8, 8), "bf16"):
        with pytest.raises(db.ArgumentError, match="models.convert"):
            models.quantized_weight(layer)


@pytest.mark.slow
@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize("scheme", ["nvfp4", "int8_row", "fp16"])
@pytest.mark.parametrize("make", [llama, lambda: mixture("GptOss"), lambda: flux()[0]])
def test_a_model_gives_the_originals_count_and_dtype_and_its_true_bytes(make, scheme, embeddings):
    original = make()
    plan = models.plan(original, scheme, embeddings=embeddings)
    model = models.convert(copy.deepcopy(original), plan)
    for each in model, copy.deepcopy(model):
        assert each.num_parameters() == original.num_parameters()
        assert each.num_parameters(exclude_embeddings=True) == original.num_parameters(
            exclude_embeddings=True
        )
        assert each.get_memory_footprint() == plan.nbytes
        assert each.dtype == torch.float32
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert model.num_parameters(only_trainable=True) == trainable
    assert model.bfloat16().dtype == torch.bfloat16
    assert "num_parameters" not in vars(models.restore(model))


def set_one_by_one(model):
    for parameter in model.parameters():
        parameter.requires_grad = True


@pytest.mark.parametrize("unfreeze", [lambda model: model.requires_grad_(True), set_one_by_one])
@pytest.mark.parametrize(
    "treat",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.to("meta").to_empty(device="cpu"),
        lambda model: model.load_state_dict(model.state_dict(), assign=True) and model,
    ],
)
def test_asking_for_gradients_leaves_the_codes_frozen(treat, unfreeze):
    model = treat(models.convert(mlp().requires_grad_(False), "nvfp4"))
    unfreeze(nn.Sequential(model))
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert trainable == ["0.bias", "1.weight", "1.bias", "3.bias"]


def test_a_cast_that_reaches_integers_changes_no_code_and_no_scale():
    model = Function(lambda self, x: self.a(x) + self.b(x), a=nn.Linear(64, 8), b=nn.Linear(64, 8))
    plan = models.calibrate(model, models.plan(model, "fp8_row", activations="uint8"), [X])
    expected = copy.deepcopy(models.convert(model, plan)).half()(X.half())
    assert plan.operators and torch.equal(model.type(torch.float16)(X.half()), expected)


def test_peft_prepares_a_converted_model_for_training():
    model = peft.prepare_model_for_kbit_training(models.convert(llama().bfloat16(), "nvfp4"))
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float32


def on_a_recipe(layer):
    return training.convert(layer, "mxfp8")


@pytest.mark.parametrize("convert", [lambda layer: models.convert(layer, "int8_row"), on_a_recipe])
@pytest.mark.parametrize("heads", [False, True])
def test_a_jagged_input_gives_a_jagged_output(convert, heads):
    sequences = [torch.randn(3, 2, 32), torch.randn(7, 2, 32)]
    x = torch.nested.nested_tensor(sequences, layout=torch.jagged, requires_grad=True)
    x = x.transpose(1, 2) if heads else x
    layer = convert(nn.Linear(32, 32))
    y = x + layer(x)
    assert_close(y.unbind(), [part + layer(part) for part in x.unbind()])
    assert y.requires_grad


def test_an_embedding_takes_jagged_indices():
    table = models.convert(nn.Embedding(9, 32), "nvfp4", embeddings=True)
    indices = torch.nested.nested_tensor(
        [torch.tensor([1, 8]), torch.tensor([3])], layout=torch.jagged
    )
    assert torch.equal(table(indices).values(), table.weight[[1, 8, 3]])


def residual():
    return Function(
        lambda self, x: x + self.b(self.a(x) + x), a=nn.Linear(64, 64), b=nn.Linear(64, 64)
    )


def static(model):
    plan = models.plan(model, "int8_row", activations="int8")
    return models.convert(model, models.calibrate(model, plan, [X]))


def chained(self, x):
    hidden = db.linear(x, self.a.weight, out_scheme="mxfp8")
    return x + db.linear(hidden, self.b.weight) + db.quantize(x, "fp8").dequantize()


EXPORTED = {
    "dynamic": lambda: models.convert(residual(), "fp8_row", activations="fp8_row"),
    "rotated": lambda: models.convert(residual(), "mxfp4", activations="mxfp4", rotate=32),
    "static": lambda: static(residual()),
    "aware": lambda: training.convert(residual(), training.Recipe("nvfp4", "nvfp4", None)),
    "operators": lambda: Function(chained, a=nn.Linear(64, 64), b=nn.Linear(64, 64)),
}


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("kind", EXPORTED)
def test_an_exported_program_has_the_models_gradients_however_it_was_exported(kind, mode):
    model = EXPORTED[kind]()
    with mode():
        program = saved_and_loaded(torch.export.export(model, (X,)))
    gradients = []
    for module in model, program.module(), models.fuse(program):
        x = X.clone().requires_grad_()
        trained = {name: p for name, p in sorted(module.named_parameters()) if "stored" not in name}
        gradients.append(
            torch.autograd.grad(
                module(x).square().sum(), [x, *trained.values()], materialize_grads=True
            )
        )
    assert_close(gradients[1], gradients[0])
    assert_close(gradients[2], gradients[0])


def test_an_exported_program_refuses_a_quantized_backward_pass():
    model = training.convert(residual(), "mxfp8")
    y = saved_and_loaded(torch.export.export(model, (X,))).module()(X)
    assert torch.equal(y, model(X))
    with pytest.raises(db.ArgumentError, match="no quantized backward pass"):
        y.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("convert", [models.convert, training.convert])
@pytest.mark.parametrize("scheme", ["nvfp4", "uint8"])
def test_equal_blocks_share_compiled_code_whatever_their_static_scales(convert, scheme):
    model, graphs = nn.Sequential(*[residual() for _ in range(4)]), []
    plan = models.plan(model, scheme, activations=scheme, groups=[["a", "b"]])
    plan = models.calibrate(model, plan, [X], operators=False)
    expected = convert(model, plan)(X)
    torch.compiler.reset()

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    for block in model:
        block.compile(backend=count, fullgraph=True)
    assert torch.equal(model(X.clone().requires_grad_()), expected)
    assert len(graphs) <= 2  # The first block's input is a leaf, and the others' are not.


def test_a_conversion_that_would_convert_nothing_is_an_error_with_the_reason():
    with pytest.raises(db.ArgumentError, match="Nothing would be converted.*no linear layer"):
        models.convert(nn.LayerNorm(8), "fp8")
    with pytest.raises(db.ArgumentError, match="an embedding, converted only on request"):
        models.convert(nn.Embedding(8, 8), "fp8")
    computed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    with pytest.raises(db.ArgumentError, match="its weight is computed"):
        models.convert(computed, models.plan(computed, "fp8"))
    model = mlp()
    with pytest.raises(db.ArgumentError, match="skipped"):
        models.convert(model, "fp8", skip=nn.Linear)
    assert models.convert(model, models.plan(model, "fp8").without("0", "3")) is model


@pytest.mark.parametrize(("scheme", "inputs"), [("nvfp4", "nvfp4"), ("int8_row", "uint8")])
def test_the_static_scales_that_data_gave_load_with_the_plan_that_lacks_them(scheme, inputs):
    model, x = mlp(), torch.randn(64, 64)
    plan = models.plan(model, scheme, activations=inputs)
    models.convert(model, plan, batches=[x])
    fresh = models.convert(mlp(), plan)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(3 * x), model(3 * x))
