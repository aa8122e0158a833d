"""A converted layer is called, copied, loaded, compiled and exported as an ordinary one is."""

import copy
import io
import pickle
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import accelerate
import pytest
import safetensors.torch
import torch
import transformers as tf
from converted_models import (
    X,
    converted_twice,
)
from helpers import ROOT, sqnr
from networks import Function, mlp
from sharded_models import cut_here, second_of_three_ranks
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models, training
from dtype_bridge.models.layers import converted
from dtype_bridge.models.layers.storage import stored_weights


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
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("dynamic", torch.enable_grad), *[(kind, torch.no_grad) for kind in EXPORTED]],
)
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
@pytest.mark.parametrize(
    ("convert", "scheme"),
    [(models.convert, "nvfp4"), (models.convert, "uint8"), (training.convert, "nvfp4")],
)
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

    @pytest.mark.slow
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
@pytest.mark.parametrize(
    ("make", "target"),
    [
        *[(make, "fp16") for make in PARENTS],
        *[(make, "int8_row") for make in PARENTS],
        (reading_parent, "bf16"),
    ],
)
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


@pytest.mark.parametrize(
    ("scheme", "options", "ending"),
    [
        ("nvfp4", {}, "scheme=nvfp4"),
        ("bf16", {"activations": "fp8_row"}, "scheme=bfloat16, activations=fp8_row"),
    ],
)
def test_a_layer_prints_its_schemes(scheme, options, ending):
    layer = models.convert(nn.Linear(32, 3), scheme, **options)
    assert repr(layer) == f"ConvertedLinear(in_features=32, out_features=3, bias=True, {ending})"


def test_only_a_forward_reads_a_cast_layers_parameters_in_their_old_dtype():
    child = nn.Linear(8, 3)
    child.count = nn.Parameter(torch.tensor([5]), requires_grad=False)
    child.register_buffer("table", torch.zeros(2, dtype=torch.float16))
    model = Function(
        lambda self: [getattr(self.child, n) for n in ("bias", "count", "table")], child=child
    )
    models.convert(model, "bf16")
    assert [x.dtype for x in model()] == [torch.float32, torch.int64, torch.float16]
    assert child.bias.dtype == torch.bfloat16
    assert model.bfloat16()()[0] is child.bias
    assert model.half()()[0] is child.bias


def test_a_quantized_weight_cannot_be_set_and_any_other_parameter_can():
    layer, new = models.convert(nn.Linear(8, 3), "int8_row"), nn.Parameter(torch.ones(3))
    for set_it in layer.__setattr__, layer.register_parameter:
        with pytest.raises(db.ArgumentError, match="weight is quantized and cannot be set"):
            set_it("weight", new)
    layer.bias = new
    layer.gain = nn.Parameter(torch.ones(1))
    layer.stored_weight_dtype = nn.Parameter(torch.empty(0, 0))
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["bias", "gain"]
    cast = models.convert(nn.Linear(8, 3), "bf16")
    cast.weight = new
    assert layer.bias is new and cast.weight is new


@pytest.mark.parametrize(
    "treat",
    [
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: layer.to("meta"),
        lambda layer: layer.load_state_dict(layer.state_dict(), assign=True) and layer,
    ],
)
def test_the_parameters_that_torch_makes_anew_are_frozen_again(treat):
    layer = treat(models.convert(nn.Linear(8, 3, bias=False), "int8_row"))
    assert not any(p.requires_grad for p in layer.requires_grad_(True).parameters())


def test_a_state_dict_has_its_version_and_only_a_later_one_is_refused():
    model = models.convert(nn.Sequential(OrderedDict(head=nn.Linear(8, 3))), "int8_row")
    state = model.state_dict()
    assert state._metadata["head"]["dtype_bridge_version"] == 5
    for version in 4, 5:
        state._metadata["head"]["dtype_bridge_version"] = version
        model.load_state_dict(state)
    state._metadata["head"]["dtype_bridge_version"] = 6
    with pytest.raises(RuntimeError, match=r"\thead was stored by a later dtype_bridge"):
        model.load_state_dict(state)


def test_a_state_dict_that_is_refused_loads_nothing_into_the_layer():
    layer = models.convert(nn.Linear(8, 3), "int8_row")
    bias = layer.bias.clone()
    with pytest.raises(RuntimeError, match="has it unquantized"):
        layer.load_state_dict(nn.Linear(8, 3).state_dict())
    assert torch.equal(layer.bias, bias)


def test_a_pickle_from_before_the_layer_held_its_own_tensors_is_upgraded():
    stored = torch.load(ROOT / "tests/samples/model-v3.pt", weights_only=False)
    assert_close(stored["model"](stored["x"]), stored["y"])


@pytest.mark.parametrize("keyword", ["input", "x"])
def test_the_input_may_be_given_by_keyword(keyword):
    layer = models.convert(nn.Linear(64, 3), "int8_row", activations="int8_row")
    assert torch.equal(layer(**{keyword: X}), layer(X))


@torch.no_grad()
def test_only_a_stock_matrix_with_one_argument_goes_the_direct_way():
    class Scaled(nn.Linear):
        def forward(self, x, factor=1):
            return factor * x if isinstance(x, str) else factor * super().forward(x)

    made = nn.Linear(64, 3), tf.pytorch_utils.Conv1D(3, 64), Scaled(64, 3), nn.Conv1d(8, 3, 1)
    linear, gpt2, scaled, conv = [models.convert(layer, "int8_row") for layer in made]
    with mock.patch.object(converted, "multiplied_directly", return_value="direct"):
        assert linear(X) == gpt2(X) == "direct"
        assert conv(X).shape == (3, 64)
        assert_close(scaled(X, 3), 3 * scaled(X))
        assert_close(scaled(x=X, factor=3), 3 * scaled(X))
        assert scaled("a", 3) == "aaa"
        for arguments, keywords in ((X, X), {}), ((X,), {"other": X}), ((), {}):
            with pytest.raises(TypeError):
                linear(*arguments, **keywords)


def test_a_nested_input_is_run_sequence_by_sequence():
    layer = models.convert(nn.Linear(64, 3), "int8_row")
    x = torch.nested.nested_tensor([X[:3], X[3:]], layout=torch.jagged)
    assert_close(layer(x).values(), layer(X))


@pytest.mark.parametrize(
    ("is_offloaded", "records", "expected"), [(True, True, 1), (True, False, 0), (False, True, 0)]
)
def test_codes_are_read_again_only_for_the_backward_pass_of_an_offloaded_layer(
    is_offloaded, records, expected
):
    layer = models.convert(nn.Conv1d(8, 3, 1), "int8_row")
    if is_offloaded:
        accelerate.cpu_offload(layer, torch.device("cpu"))
    with mock.patch.object(converted, "rereading") as rereading, torch.set_grad_enabled(records):
        layer(X)
    assert rereading.call_count == expected


@pytest.mark.parametrize(
    ("make", "scheme", "is_one_product"),
    [
        (nn.Linear, "int8_row", True),
        (nn.Linear, "bf16", False),
        (lambda *sizes: nn.Conv1d(8, 3, 1), "int8_row", False),
    ],
)
def test_for_onnx_a_layer_computes_the_same_in_plain_operators(
    make, scheme, is_one_product, monkeypatch
):
    layer = models.convert(make(64, 3), scheme, activations="int8")
    expected, linear = layer(X), mock.Mock(wraps=converted.onnx_layers.linear)
    monkeypatch.setattr(converted, "is_exporting_to_onnx", lambda: True)
    monkeypatch.setattr(converted.onnx_layers, "linear", linear)
    assert_close(layer(X), expected)
    assert linear.called == is_one_product


def test_an_fsdp_that_takes_no_integers_is_refused_when_it_asks_for_buffers(monkeypatch):
    class Own(nn.Linear):
        pass

    monkeypatch.setattr(converted, "FSDP_TAKES_INTEGERS", False)
    layer = models.convert(Own(8, 3), "int8")
    layer.norm = nn.BatchNorm1d(3)
    assert (len([*layer.buffers()]), len([*layer.buffers(recurse=False)])) == (4, 1)
    with pytest.raises(db.ArgumentError, match="Use torch 2.12 or later"):
        eval("layer.buffers()", {"__name__": "torch.distributed.fsdp.init", "layer": layer})


@pytest.fixture
def mesh():
    with second_of_three_ranks() as mesh:
        yield mesh


@pytest.mark.parametrize(("style", "shape"), [(ColwiseParallel, (2, 9)), (RowwiseParallel, (6, 3))])
def test_tensor_parallelism_cuts_the_codes_and_the_layer_notes_how(style, shape, mesh):
    layer = cut_here(models.convert(nn.Linear(9, 6), "int8_row"), mesh, style())
    assert layer.stored_weight_data_int8.to_local().shape == shape
    assert stored_weights(layer)["weight"].sharding.local_shape == shape


def test_the_flag_that_transformers_sets_after_a_cut_makes_the_layer_follow_it(mesh):
    layer = models.convert(nn.Linear(9, 6), "int8_row")
    empty = distribute_tensor(torch.empty(0, 0), mesh, [Shard(0)], src_data_rank=None)
    layer.stored_weight_dtype = nn.Parameter(empty)
    layer._a_flag = layer.other_flag = True
    assert stored_weights(layer)["weight"].sharding is None
    layer._is_hooked = True
    assert stored_weights(layer)["weight"].sharding.local_shape == (2, 9)
