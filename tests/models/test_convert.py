import copy
import pickle
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from helpers import SCHEMES, sqnr
from networks import Function, held_bytes, llama, mlp, resnet
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import installation

LAYERS = [  # A layer, the shape of its input, and the axis of its output channels.
    (lambda: nn.Linear(40, 24), (2, 3, 40), 0),
    (lambda: Conv1D(24, 40), (2, 3, 40), 1),
    (lambda: nn.Conv1d(6, 4, 4, padding="same"), (6, 9), 0),
    (lambda: nn.Conv2d(6, 4, 3, 2, 1, groups=2, padding_mode="reflect"), (2, 6, 9, 9), 0),
    (lambda: nn.Conv3d(3, 4, 2, dilation=2, bias=False), (1, 3, 5, 5, 5), 0),
    (lambda: nn.ConvTranspose1d(6, 4, 3, 2, output_padding=1), (2, 6, 5), 1),
    (lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, groups=2), (2, 6, 5, 5), 1),
    (lambda: nn.ConvTranspose3d(3, 4, 2), (1, 3, 2, 2, 2), 1),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("make", "shape", "axis"), LAYERS)
def test_a_layer_computes_what_torch_does_with_rounded_weights(make, shape, axis):
    layer, x = make(), torch.randn(shape, requires_grad=True)
    expected = copy.deepcopy(layer)
    w, kept_axes = expected.weight.data, [axis]
    if getattr(layer, "transposed", False):  # An output channel reads only its group's inputs.
        w, kept_axes = w.unflatten(0, (layer.groups, -1)), [0, 2]
    scale = w.abs().amax([n for n in range(w.dim()) if n not in kept_axes], keepdim=True) / 127
    w.copy_((w / scale).round() * scale)
    assert models.convert(layer, "int8_row") is layer
    assert_close(layer(x), expected(x))
    assert_close(*[torch.autograd.grad(m(x).square().sum(), x) for m in (layer, expected)])


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "uint8", "fp8_row", "fp8_block", "nvfp4", "mxfp6"])
@pytest.mark.parametrize(("make", "shape", "axis"), LAYERS)
def test_inputs_are_quantized_on_the_fly(make, shape, axis, scheme):
    layer, x = make().requires_grad_(False), torch.randn(shape)
    converted = models.convert(copy.deepcopy(layer), scheme, activations=scheme)
    assert 14 < sqnr(layer(x), converted(x)) < 55
    weights_only = models.convert(copy.deepcopy(layer), scheme)
    assert not torch.equal(converted(x), weights_only(x))
    assert_close(converted(x.clone().requires_grad_()), converted(x))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_an_embedding_dequantizes_the_rows_it_is_asked_for(scheme):
    table, indices = nn.Embedding(150, 40), torch.tensor([[149, 0], [130, 7]])
    expected = db.quantize(table.weight, scheme).dequantize()[indices]
    assert torch.equal(models.convert(table, scheme, embeddings=True)(indices), expected)


def test_a_plain_dtype_casts_the_layers_and_leaves_the_norms():
    model, x = mlp(), torch.randn(4, 64)
    expected = copy.deepcopy(model)
    expected[0].bfloat16().float(), expected[3].bfloat16().float()
    models.convert(model, "bf16")
    dtypes = [p.dtype for p in model.parameters() if p.numel()]
    assert dtypes == [torch.bfloat16] * 2 + [torch.float32] * 2 + [torch.bfloat16] * 2
    assert_close(model(x), expected(x))
    assert_close(models.restore(model).state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_compute_follows_the_input_and_defers_to_autocast():
    layer, x = nn.Linear(32, 8), torch.randn(4, 32)
    default = models.convert(copy.deepcopy(layer), "fp8")
    quantized = models.convert(layer, "fp8", compute="fp16")
    assert default(x.half()).dtype == torch.float16
    assert torch.equal(quantized(input=x), default(x.half()).float())
    expected = default(x.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(quantized(x), expected)


def converted(kind):
    """A converted model, a fresh one that is converted alike, and an input."""
    make, x = (resnet, torch.randn(4, 3, 12, 12)) if kind == "static" else (mlp, torch.randn(4, 64))
    model = make()
    if kind == "static":
        plan = models.calibrate(model, models.plan(model, "int8_row", activations="uint8"), [x])
    else:
        plan = models.plan(model, kind, activations="mxfp8" if kind == "mxfp4" else None)
    return models.convert(model, plan), models.convert(make(), plan), x


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "uint8", "fp16", "static"])
class TestAConvertedModelSurvives:
    def test_copies(self, kind):
        model, _, x = converted(kind)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(other(x), model(x))
            assert type(models.restore(other)[0]) in (nn.Linear, nn.Conv2d)
        assert "Converted" in repr(model)

    def test_a_state_dict_round_trip(self, kind):
        model, fresh, x = converted(kind)
        state = {name: t.contiguous() for name, t in model.state_dict().items()}
        fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
        assert torch.equal(fresh(x), model(x))

    def test_moves_and_casts(self, kind):
        model, _, x = converted(kind)
        expected = model(x)
        stored = {
            k: t.clone() for k, t in model.state_dict().items() if "stored" in k and t.numel()
        }
        assert sqnr(expected, model.half()(x.half())) > 20
        assert model[0].weight.dtype == torch.float16
        assert_close({k: model.state_dict()[k] for k in stored}, stored, rtol=0, atol=0)
        assert model.to("meta", torch.float32)(x.to("meta")).shape == expected.shape

    def test_threads(self, kind):
        model, _, x = converted(kind)
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(model, [x] * 32))
        assert all(torch.equal(y, results[0]) for y in [*results, model(x)])

    @pytest.mark.slow
    def test_compile_and_backward(self, kind):
        model, _, x = converted(kind)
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
        model, _, x = converted(kind)
        assert sqnr(model(x), model.cuda()(x.cuda()).cpu()) > 25


def test_a_state_dict_of_another_scheme_is_refused():
    state = models.convert(mlp(), "int8_row").state_dict()
    with pytest.raises(
        RuntimeError, match="data_float8_e4m3fn .* state dict has stored_weight_data_int8"
    ):
        models.convert(mlp(), "fp8_row").load_state_dict(state, strict=False)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "options",
    [{"plan": "int8_row"}, {"plan": "bf16"}, {"plan": "int8_row", "activations": "int8_row"}],
)
def test_torchs_transformer_works_with_its_fast_paths(options):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 32)
    mask = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = model(x), model(x, src_key_padding_mask=mask)
        models.convert(model, **options)
        assert 35 < sqnr(expected[0], model(x)) < 80
        assert 35 < sqnr(expected[1], model(x, src_key_padding_mask=mask)) < 80


def test_generate_and_ties_survive():
    model, prompt = models.convert(llama(), "nvfp4", embeddings=True), torch.tensor([[1, 5, 9]])
    size = held_bytes(model)
    assert held_bytes(copy.deepcopy(model).to("meta")) == size
    tokens = model.generate(prompt, max_new_tokens=5, do_sample=False)
    models.restore(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(tokens, model.generate(prompt, max_new_tokens=5, do_sample=False))


@pytest.mark.parametrize(
    ("scheme", "field", "top"), [("fp8", "scale", 448), ("nvfp4", "global_scale", 6 * 448)]
)
def test_a_group_shares_its_tensor_level_scale(scheme, field, top):
    model, names = llama(), ["q_proj", "k_proj", "v_proj"]
    trios = [[getattr(block.self_attn, name) for name in names] for block in model.model.layers]
    largest = [max(layer.weight.abs().max() for layer in trio) for trio in trios]
    models.convert(model, scheme, groups=[names])
    for trio, amax in zip(trios, largest, strict=True):
        assert {getattr(models.quantized_weight(m), field).item() for m in trio} == {
            (amax / top).item()
        }


def test_converting_again_changes_the_scheme_and_restore_undoes_it():
    model = mlp()
    model[3].requires_grad_(False)
    keys, w = list(model.state_dict()), model[0].weight.detach()
    models.restore(models.convert(models.convert(model, "int8_row"), "mxfp4"))
    assert [type(m) for m in model] == [type(m) for m in mlp()]
    assert list(model.state_dict()) == keys
    assert (model[0].weight.requires_grad, model[3].weight.requires_grad) == (True, False)
    expected = db.quantize(db.quantize(w, "int8_row").dequantize(), "mxfp4").dequantize()
    assert torch.equal(model[0].weight, expected)


@pytest.mark.parametrize(("target", "value"), [("fp8", float("nan")), ("fp16", 1e6)])
def test_a_failed_conversion_changes_nothing(target, value):
    model = mlp()
    model[3].weight.data[1, 1] = value
    before = copy.deepcopy(model)
    with pytest.raises(db.DTypeBridgeError, match="3: Its weights span"):
        models.convert(model, target)
    assert repr(model) == repr(before)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_weights_are_freed_one_by_one_and_ctrl_c_waits_for_the_end(monkeypatch, interruptible):
    model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(3)])
    old, alive, install = [weakref.ref(m.weight) for m in model], [], installation._apply

    def spy(*arguments):
        alive.append(sum(ref() is not None for ref in old))
        signal.raise_signal(signal.SIGINT)
        install(*arguments)

    monkeypatch.setattr(installation, "_apply", spy)
    with pytest.raises(KeyboardInterrupt):
        models.convert(model, "fp8")
    assert alive == [3, 2, 1]
    assert repr(model).count("scheme=fp8") == 3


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


def test_register_layer_adds_a_kind():
    class SparseConv(Function):
        pass

    models.register_layer(SparseConv, "kernel", out_axis=2, in_axis=1)
    kernel, x = torch.randn(27, 32, 8), torch.randn(27, 5, 32)
    layer = SparseConv(lambda self, x: (x @ self.kernel).sum(0), kernel=kernel)
    models.convert(layer, "mxfp4")
    assert held_bytes(layer) == 27 * 8 * 17
    assert_close(layer(x), (x @ db.quantize(kernel, "mxfp4", axis=1).dequantize()).sum(0))
