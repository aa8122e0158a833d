import pytest

import dtype_bridge as db
from dtype_bridge.integrations.onnx.targets import SchemeUse, lowest_opset, target_named
from dtype_bridge.tensors.schemes import as_scheme


@pytest.mark.parametrize(
    ("scheme", "use", "opset", "also_runs_in"),
    [
        ("int8_row", {}, 18, "onnxruntime tensorrt"),
        ("int8_row", {"has_groups": True}, 21, "onnxruntime"),
        ("uint8", {}, 18, "onnxruntime"),
        ("fp8_row", {"is_matrix": False}, 19, "onnxruntime tensorrt"),
        (db.Scheme("e5m2"), {}, 19, "onnxruntime"),
        ("fp8_block", {}, 21, "onnxruntime"),
        (db.Scheme("int4"), {}, 21, "onnxruntime"),
        (db.Scheme("uint4", zero_point=True), {}, 21, "onnxruntime"),
        (db.Scheme("int4", 64), {}, 21, "onnxruntime tensorrt"),
        ("int4_group", {}, 21, "onnxruntime tensorrt"),
        ("int4_group", {"is_matrix": False}, 21, "onnxruntime"),
        ("nvfp4", {}, 23, "tensorrt"),
        ("mxfp4", {}, 24, ""),
        ("mxfp8", {"is_input": True}, 24, "tensorrt"),
        ("fp8", {"is_input": True}, 19, "onnxruntime"),
        ("fp8", {"is_input": True, "is_static": True}, 19, "onnxruntime tensorrt"),
        ("uint8", {"is_input": True, "is_static": True}, 18, "onnxruntime"),
    ],
    ids=str,
)
def test_each_scheme_has_its_first_opset_and_its_runtimes(scheme, use, opset, also_runs_in):
    uses = [SchemeUse("fc", as_scheme(scheme), **{"is_input": False} | use)]
    role = "inputs" if "is_input" in use else "weights"
    for target in "onnx", "onnxruntime", "tensorrt":
        if target in ("onnx", *also_runs_in.split()):
            assert lowest_opset(uses, target) == opset
        else:
            with pytest.raises(db.ArgumentError, match=f"fc has {role} in .* Use "):
                lowest_opset(uses, target)


def test_a_target_as_it_is_typed():
    assert target_named(" TensorRT") == "tensorrt"
    with pytest.raises(db.ArgumentError, match="Did you mean 'onnxruntime'"):
        target_named("onnx-runtime")
