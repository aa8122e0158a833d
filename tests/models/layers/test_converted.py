import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers as tf
from converted_models import X, converted_twice
from helpers import sqnr
from networks import Function, mlp
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models, training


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


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "uint8", "fp16", "static"])
class TestAConvertedModelSurvives:
    def test_copies(self, kind):
        model, _, x = converted_twice(kind)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(other(x), model(x))
            assert type(models.restore(other)[0]) in (nn.Linear, nn.Conv2d)
        assert "Converted" in repr(model)

    def test_a_state_dict_round_trip(self, kind):
        model, fresh, x = converted_twice(kind)
        state = {name: t.contiguous() for name, t in model.state_dict().items()}
        fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
        assert torch.equal(fresh(x), model(x))

    def test_moves_and_casts(self, kind):
        model, _, x = converted_twice(kind)
        expected = model(x)
        stored = {
            k: t.clone() for k, t in model.state_dict().items() if "stored" in k and t.numel()
        }
        assert sqnr(expected, model.half()(x.half())) > 20
        assert model[0].weight.dtype == torch.float16
        assert_close({k: model.state_dict()[k] for k in stored}, stored, rtol=0, atol=0)
        assert model.to("meta", torch.float32)(x.to("meta")).shape == expected.shape

    def test_threads(self, kind):
        model, _, x = converted_twice(kind)
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(model, [x] * 32))
        assert all(torch.equal(y, results[0]) for y in [*results, model(x)])

    @pytest.mark.slow
    def test_compile_and_backward(self, kind):
        model, _, x = converted_twice(kind)
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        with torch.no_grad():
            assert_close(compiled(x), model(x))
        x.requires_grad_()
        ours, eager = [torch.autograd.grad(m(x).square().sum(), x)[0] for m in (compiled, model)]
        assert eager.abs().sum() > 0
        assert_close(ours, eager)

    @pytest.mark.gpu
    def test_a_move_to_the_gpu(self, kind):
        model, _, x = converted_twice(kind)
        assert sqnr(model(x), model.cuda()(x.cuda()).cpu()) > 25


def test_a_subclass_keeps_its_forward_and_hooks():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = Doubled(8, 8, bias=False), torch.randn(2, 8)
    layer.register_forward_hook(lambda module, args, y: y + 1)
    expected = layer(x)
    for target in ("fp16", "int8_row"):
        assert 35 < sqnr(expected, models.convert(layer, target)(x)) < 90
    with pytest.raises(db.DTypeBridgeError, match="restore first"):
        layer.weight = nn.Parameter(torch.zeros(8, 8))


def mamba():
    model = tf.MambaForCausalLM(tf.MambaConfig(vocab_size=96, hidden_size=64, num_hidden_layers=1))
    return model, torch.randint(96, (2, 6))


def swin():
    config = tf.Swinv2Config(image_size=16, embed_dim=32, depths=[1], num_heads=[2], window_size=4)
    return tf.Swinv2Model(config), torch.randn(2, 3, 16, 16)


def t5_with_large_activations():
    sizes = {"vocab_size": 96, "d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    model = tf.T5EncoderModel(tf.T5Config(**sizes))
    model.encoder.block[0].layer[1].DenseReluDense.wi.weight.data *= 1e3
    return model, torch.randint(96, (2, 6))


def reading_parent():
    def forward(self, x):
        return nn.functional.linear(x.to(self.read.weight.dtype), self.read.weight, self.read.bias)

    return Function(
        lambda self, x: [forward(self, self.called(x))],
        called=nn.Linear(32, 32),
        read=nn.Linear(32, 8),
    ), torch.randn(8, 32)


PARENTS = [mamba, swin, t5_with_large_activations, reading_parent]


@torch.no_grad()
@pytest.mark.parametrize("target", ["bf16", "fp16", "int8_row"])
@pytest.mark.parametrize("make", PARENTS)
def test_a_parent_that_reads_a_childs_weight_still_works(make, target):
    model, x = make()
    expected = model.eval()(x)[0]
    y = models.convert(model, target)(x)[0]
    assert y.dtype == expected.dtype and sqnr(expected, y) > 30


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("target", ["bf16", "int8_row"])
def test_such_parents_compile_whole(target):
    attention = Function(
        lambda self, x: self.attention(self.first(x), x, x),
        first=nn.Linear(32, 32),
        attention=nn.MultiheadAttention(32, 2),
    )
    for model, x in reading_parent(), t5_with_large_activations(), (attention, torch.randn(5, 32)):
        torch.compiler.reset()
        models.convert(model.eval(), target)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x)[0], model(x)[0])


@torch.no_grad()
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", [mamba, reading_parent])
def test_such_a_parent_is_saved_after_calibration(make, tmp_path):
    (model, x), (fresh, _) = make(), make()
    expected = model.eval()(x)[0]
    models.convert(
        model, models.calibrate(model, models.plan(model, "int8_row", activations="int8"), [x])
    )
    checkpoints.save(model, tmp_path / "out")
    assert sqnr(expected, checkpoints.load(fresh, tmp_path / "out").eval()(x)[0]) > 25


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace_gets_our_own_error():
    with pytest.raises(db.ArgumentError, match="torch.export"):
        torch.jit.trace(models.convert(nn.Conv2d(3, 8, 3), "int8_row"), torch.randn(2, 3, 8, 8))


def test_an_exported_model_can_be_saved():
    model, file = models.convert(mlp(), "nvfp4"), io.BytesIO()
    torch.export.save(torch.export.export(model, (X,)), file)
    assert_close(torch.export.load(file).module()(X), model(X))
