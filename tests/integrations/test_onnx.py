"""Exported models, judged by ONNX Runtime with its defaults and by ONNX's reference evaluator."""

import onnx
import onnxruntime
import pytest
import torch
from helpers import sqnr
from onnx.reference import ReferenceEvaluator
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.integrations.onnx import export

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # From within torch's exporter.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
slow = pytest.mark.slow
ANY_BATCH = {"dynamic_shapes": ({0: "batch"},)}


@pytest.fixture
def path(tmp_path):
    with torch.no_grad():
        yield tmp_path / "model.onnx"


def mlp():
    return nn.Sequential(nn.Linear(192, 160), nn.ReLU(), nn.Linear(160, 32, bias=False)).eval()


def converted(model, scheme, x=None, **options):
    """With `x`, the inputs' scales are static."""
    plan = models.plan(model, scheme, **options)
    return models.convert(model, plan if x is None else models.calibrate(model, plan, [x]))


def in_runtime(path, x):
    """Returns the result, and the operators that ONNX Runtime has chosen."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("chosen.onnx"))
    session = onnxruntime.InferenceSession(path, options)
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    chosen = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
    return torch.from_numpy(y), [node.op_type for node in chosen]


def by_reference(path, x):
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    if opset_of(path) < 19:  # It has no earlier DequantizeLinear.
        model = onnx.version_converter.convert_version(model, 19)
    evaluator = ReferenceEvaluator(model)
    return torch.from_numpy(evaluator.run(None, {evaluator.input_names[0]: x.numpy()})[0])


def opset_of(path):
    return next(each.version for each in onnx.load(path).opset_import if not each.domain)


@slow
@pytest.mark.parametrize(
    ("scheme", "activations", "is_static", "opset", "kernel"),
    [
        ("int8_row", "int8_row", False, 18, "MatMulIntegerToFloat"),
        ("int8_row", "int8", True, 18, "MatMulIntegerToFloat"),
        ("uint8", "uint8", False, 18, None),
        ("int8_row", None, False, 18, None),
        ("fp8", "fp8", True, 19, None),
        ("fp8_block", "fp8_group", False, 21, None),
        ("int4_group", None, False, 21, "MatMulNBits"),
    ],
)
def test_onnx_runtime_runs_it(path, scheme, activations, is_static, opset, kernel):
    model, x = mlp(), torch.randn(5, 7, 192)
    exact = model(x)
    converted(model, scheme, x if is_static else None, activations=activations)
    export(model, (x[:2],), path, **ANY_BATCH)
    y, kernels = in_runtime(path, x)
    assert opset_of(path) == opset and (kernel is None or kernel in kernels)
    assert sqnr(exact, y) > sqnr(exact, model(x)) - 0.3
    assert sqnr(model(x), by_reference(path, x)) > 100


@slow
@pytest.mark.parametrize(
    ("scheme", "is_static", "options", "opset"),
    [
        ("mxfp8", False, {}, 24),
        ("mxfp4", False, {"rotate": 32}, 24),
        ("nvfp4", False, {}, 23),
        ("nvfp4", True, {}, 23),
    ],
)
def test_the_reference_evaluator_runs_the_later_types(path, scheme, is_static, options, opset):
    x = torch.randn(5, 192) * torch.logspace(-3, 3, 5)[:, None]
    model = converted(mlp(), scheme, x if is_static else None, activations=scheme, **options)
    export(model, (x[:2],), path, "onnx", **ANY_BATCH)
    torch.testing.assert_close(
        by_reference(path, x), model(x), rtol=1e-5, atol=1e-5 * model(x).max()
    )
    assert opset_of(path) == opset


@slow
@pytest.mark.parametrize("scheme", ["int4_group", "nvfp4"])
def test_the_file_holds_the_models_own_codes_once(path, scheme):
    model = nn.Sequential(nn.Embedding(2048, 256), nn.Linear(256, 2048, bias=False)).eval()
    model[1].weight, tokens = model[0].weight, torch.tensor([[3, 2047]])
    q = models.quantized_weight(converted(model, scheme, embeddings=True)[1])
    export(model, (tokens,), path, "onnx")
    assert sum(file.stat().st_size for file in path.parent.iterdir()) < 1.05 * q.nbytes
    (codes,) = [each for each in onnx.load(path).graph.initializer if each.name.endswith("codes")]
    own = db.unpack(q.data.view(torch.uint8), 4).T.flatten()
    assert codes.raw_data == db.pack(own, 4).numpy().tobytes()
    assert sqnr(model(tokens), by_reference(path, tokens)) > 100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.branch = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32))
        self.head = nn.ConvTranspose2d(32, 8, 2, stride=2, groups=2)
        for norm in self.stem[1], self.branch[1]:
            nn.init.normal_(norm.bias)
            nn.init.normal_(norm.weight)[:2] = torch.tensor([0, 1e-9])

    def forward(self, x):
        x = self.stem(x)
        y = self.branch(x)
        y += x
        return self.head(torch.relu(y))


@slow
@pytest.mark.parametrize("activations", ["int8", "uint8"])
def test_a_cnn_runs_on_integer_kernels_whose_sums_cannot_saturate(path, activations):
    x = torch.randn(4, 8, 14, 14)
    model = converted(Block().eval(), "int8_row", x, activations=activations)
    export(model, (x[:2],), path, **ANY_BATCH)
    y, kernels = in_runtime(path, x)
    assert kernels.count("QLinearConv") == 2 and sqnr(model(x), y) > 50
    # Without VNNI, two products of uint8 by int8 are added in int16. Only 7-bit inputs are safe.
    signed = [
        w.name for w in onnx.load(path).graph.initializer if w.data_type == onnx.TensorProto.INT8
    ]
    follows_relu = {"branch", "head"} if activations == "int8" else set()
    assert {name.split(".")[0] for name in signed} <= follows_relu
    assert bool(signed) == bool(follows_relu)


@slow
@pytest.mark.parametrize("gain", [1e-7, 0])
def test_a_bias_that_int32_cannot_hold_is_kept(path, gain):
    model, x = mlp(), 30 * torch.randn(5, 192)
    model[0].weight[0] *= gain
    model[0].bias[0] = 20.3
    export(converted(model, "int8_row", x, activations="int8"), (x,), path)
    assert sqnr(model(x), in_runtime(path, x)[0]) > 100


@slow
def test_a_convolution_that_is_called_three_times_is_stored_once(path):
    conv, x = nn.Conv2d(64, 64, 3), torch.randn(1, 64, 9, 9)
    model = converted(nn.Sequential(conv, conv, conv).eval(), "int8_row", x, activations="uint8")
    export(model, (x,), path)
    assert path.with_name("model.onnx.data").stat().st_size < 1.1 * conv.weight.numel()


@slow
def test_a_weight_that_its_parent_reads_and_one_in_a_plain_dtype(path):
    model, x = nn.TransformerEncoderLayer(32, 2, 64).eval(), torch.randn(3, 2, 32)
    converted(model, "int8_row", overrides={"linear2": "bf16"})
    export(model, (x,), path)
    assert sqnr(model(x), by_reference(path, x)) > 100


@slow
@pytest.mark.parametrize(
    ("make", "shape", "scheme", "activations", "is_static"),
    [
        (mlp, (3, 192), "fp8_block", "fp8", True),
        (mlp, (3, 192), "uint8", "int8_row", False),
        (lambda: Block().eval(), (2, 8, 8, 8), "int8_row", "uint8", True),
    ],
)
def test_torchs_own_exporter_writes_8_bits(path, make, shape, scheme, activations, is_static):
    x = torch.randn(shape)
    model = converted(make(), scheme, x if is_static else None, activations=activations)
    torch.onnx.export(model, (x,), path, verbose=False)
    assert sqnr(model(x), in_runtime(path, x)[0]) > 100


@slow
def test_and_otherwise_names_ours(path):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"integrations\.onnx\.export"):
        torch.onnx.export(converted(mlp(), "nvfp4"), (torch.ones(1, 192),), path, verbose=False)


@pytest.mark.parametrize(
    ("scheme", "activations", "options", "message"),
    [
        ("nvfp4", None, {}, "Use int8_row, fp8_row or int4_group"),
        ("mxfp6", None, {"target": "onnx"}, "mxfp6"),
        ("uint8", None, {"target": "tensorrt"}, "weights in uint8"),
        ("fp8", "fp8", {"target": " TensorRT"}, "calibrate"),
        ("int4_group", None, {"opset_version": 20}, "opset 21"),
        ("fp8", None, {"target": "trt"}, "Unknown target"),
    ],
)
def test_a_refusal_names_the_way_out_and_leaves_no_file(
    path, scheme, activations, options, message
):
    model = converted(mlp(), scheme, activations=activations)
    with pytest.raises(db.ArgumentError, match=message):
        export(model, (torch.ones(1, 192),), path, **options)
    assert not list(path.parent.iterdir())
