"""Converted layers keep torch's habits, and work with the libraries that wrap layers."""

import copy
import io

import diffusers
import peft
import pytest
import torch
import transformers as tf
from helpers import sqnr
from networks import Function, flux
from torch import nn

import dtype_bridge as db
from dtype_bridge import checkpoints, models

SCHEMES = "fp8", "fp8_row", "int8_row", "mxfp8", "nvfp4", "bf16"
FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [*SCHEMES, "int8"])
@pytest.mark.parametrize("cls", [nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d])
def test_a_convolutions_output_has_torchs_strides(cls, scheme):
    rank = int(cls.__name__[-2])
    plain = torch.randn(2, 32, *[5] * rank)
    channels_last = plain.movedim(1, -1).contiguous().movedim(-1, 1)
    for weight_format in {torch.contiguous_format, FORMATS.get(rank, torch.contiguous_format)}:
        # For a smaller kernel, the CPU has a conv3d that ignores the memory format.
        original = cls(32, 16, 4).to(memory_format=weight_format)
        for activations in {None, None if scheme == "bf16" else scheme}:
            layer = models.convert(copy.deepcopy(original), scheme, activations=activations)
            assert layer.weight.stride() == original.weight.stride()
            for x in plain, channels_last, plain[0], channels_last[0]:
                for records_gradient in False, True:
                    with torch.set_grad_enabled(records_gradient):
                        assert layer(x).stride() == original(x).stride()
                        assert sqnr(original(x), layer(x)) > 14


def test_a_converted_model_is_made_channels_last():
    layer, x = models.convert(nn.Conv2d(32, 8, 3), "nvfp4"), torch.randn(2, 32, 6, 6)
    y = layer.to(memory_format=torch.channels_last)(x)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert y.is_contiguous(memory_format=torch.channels_last) and compiled.stride() == y.stride()


@pytest.mark.parametrize("groups", [4, 16])
@pytest.mark.parametrize("gptq", [False, True])
def test_a_grouped_transposed_convolution_has_a_scale_for_each_output_channel(groups, gptq):
    original, x = (
        nn.ConvTranspose2d(16, 16, 4, 2, groups=groups, bias=False),
        torch.randn(2, 16, 8, 8),
    )
    sizes = torch.logspace(0, -3, groups).repeat_interleave(16 // groups)
    original.weight.data *= sizes.view(16, 1, 1, 1)
    layer = models.convert(copy.deepcopy(original), "int8_row", batches=[x] if gptq else None)
    assert min(map(sqnr, original(x).unbind(1), layer(x).unbind(1))) > 35


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(("inputs", "weights"), [("int8", "int8_row"), ("uint8", "int8")])
def test_an_int8_convolution_is_exact_on_the_cpu(inputs, weights, signed):
    x, w = torch.rand(2, 64, 9, 9) + 3, torch.rand(16, 64, 3, 3) + 3  # The largest sums.
    x[0, 0] *= -1 if signed else 1
    a, b = db.quantize(x, inputs), db.quantize(w, weights, (1, 2, 3) if "row" in weights else -1)
    bias, geometry = torch.randn(16), {"stride": 2, "padding": (1, 2), "dilation": (2, 1)}
    exact = torch.conv2d(
        a.dequantize().double(), b.dequantize().double(), bias.double(), **geometry
    )
    y = db.conv(a, b, bias, **geometry, activation="relu", route="cpu")
    torch.testing.assert_close(y, exact.relu().float(), rtol=1e-5, atol=0)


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


@pytest.mark.parametrize("cls", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_lora_trains_on_a_converted_convolution(cls):
    converted = models.convert(nn.Sequential(cls(8, 8, 3)), "fp8_row")
    x, results = torch.randn(2, 8, *[5] * int(cls.__name__[-2])), []
    for model in models.restore(copy.deepcopy(converted)), converted:
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
        y = peft.get_peft_model(model, config)(x)
        results.append([y, *torch.autograd.grad(y.sum(), model[0].lora_A.default.weight)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_flux_loads_one_lora_and_then_another():
    converted, inputs = flux()
    keys = list(models.convert(converted, "fp8").state_dict())
    layer = "transformer.transformer_blocks.0.attn.to_q"
    lora = {
        f"{layer}.lora_A.weight": torch.randn(4, 64),
        f"{layer}.lora_B.weight": torch.randn(64, 4),
    }
    before, outputs = converted(*inputs).sample, []
    for model in models.restore(copy.deepcopy(converted)), copy.deepcopy(converted):
        pipeline = diffusers.FluxPipeline(
            diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, model
        )
        for name in "first", "second":
            pipeline.load_lora_weights(dict(lora), adapter_name=name)
        outputs.append(model(*inputs).sample)
    assert sqnr(*outputs) > 60 > sqnr(before, outputs[1])

    file = io.BytesIO()
    torch.save(converted.state_dict(), file)
    assert list(torch.load(io.BytesIO(file.getvalue()))) == keys


def test_a_layer_under_an_unknown_hook_is_named():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].forward = lambda x: x
    with pytest.warns(UserWarning, match="replaced the forward: 1"):
        models.plan(model, "fp8")


@pytest.mark.driver
@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_the_int8_recipes_convolutions_are_native_once_calibration_has_seen_their_sizes(gpu):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 7, 2, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, padding="same")
    )
    plan = models.plan(model, "int8_row", activations="int8")
    assert {support.status for support in plan.check(gpu).values()} == {"unknown"}
    plan = models.calibrate(model, plan, [torch.randn(2, 3, 32, 32)])
    assert {support.status for support in plan.check(gpu).values()} == {"native"}
