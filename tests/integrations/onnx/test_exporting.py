import onnx
import pytest
import torch
from exported import ANY_BATCH, by_reference, converted, in_runtime, mlp, opset_of
from helpers import sqnr

import dtype_bridge as db
from dtype_bridge.integrations.onnx import export

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # From within torch's exporter.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.mark.slow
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
def test_onnx_runtime_runs_it(onnx_file, scheme, activations, is_static, opset, kernel):
    model, x = mlp(), torch.randn(5, 7, 192)
    exact = model(x)
    converted(model, scheme, x if is_static else None, activations=activations)
    export(model, (x[:2],), onnx_file, **ANY_BATCH)
    y, kernels = in_runtime(onnx_file, x)
    assert opset_of(onnx_file) == opset and (kernel is None or kernel in kernels)
    assert sqnr(exact, y) > sqnr(exact, model(x)) - 0.3
    assert sqnr(model(x), by_reference(onnx_file, x)) > 100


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
    onnx_file, scheme, activations, options, message
):
    model = converted(mlp(), scheme, activations=activations)
    with pytest.raises(db.ArgumentError, match=message):
        export(model, (torch.ones(1, 192),), onnx_file, **options)
    assert not list(onnx_file.parent.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {}}, "converted model, not a dict"),
        ({"path": "."}, "has to name a file"),
        ({"path": "absent/model.onnx"}, "has to name a file"),
        ({"export_params": False}, "export_params is True"),
    ],
)
def test_bad_arguments_are_named(onnx_file, change, message):
    arguments = {"model": converted(mlp(), "int8_row"), "args": (), "path": onnx_file}
    with pytest.raises(db.ArgumentError, match=message):
        export(**arguments | change)


def test_bfloat16_is_refused_for_onnx_runtime(onnx_file):
    with pytest.raises(db.ArgumentError, match="model.float"):
        export(converted(mlp().bfloat16(), "int8_row"), (), onnx_file)


@pytest.mark.slow
def test_a_file_names_no_folder_of_its_author_and_takes_the_opset_given(onnx_file):
    model = converted(mlp(), "nvfp4", torch.randn(2, 192), activations="nvfp4")
    export(model, (torch.ones(2, 192),), onnx_file, "tensorrt", opset_version=23)
    opsets = {each.domain: each.version for each in onnx.load(onnx_file).opset_import}
    assert opsets == {"": 23, "trt": 1}
    assert sorted(file.suffix for file in onnx_file.parent.iterdir()) == [".data", ".onnx"]
    assert b"site-packages" not in onnx_file.read_bytes()
