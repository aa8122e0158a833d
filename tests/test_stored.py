"""What earlier releases stored still opens, and exported programs can be stored."""

import io

import pytest
import torch
from helpers import ROOT, python

import dtype_bridge as db
from dtype_bridge import checkpoints, testing

SAMPLES = ROOT / "tests/samples"


def test_version_2_of_a_pickled_tensor():
    stack, as_rows = torch.load(SAMPLES / "quantized-v2.pt")
    x = torch.arange(192.0).view(2, 3, 32) % 7
    testing.assert_equal(stack, db.quantize(x, "nvfp4", batch_dims=1))
    testing.assert_equal(as_rows, db.quantize(x, "mxfp4"))
    assert (stack.batch_dims, as_rows.swizzled, as_rows.scale.shape) == (1, True, (512,))


def test_version_4_of_a_checkpoint():
    # Row i of this Conv1D's [in, out] weight holds i % 5 - 2, times the number of the column.
    expected = (torch.arange(32.0) % 5 - 2).outer(torch.arange(1.0, 33))
    model = checkpoints.from_pretrained(SAMPLES / "checkpoint-v4")
    weight = db.models.quantized_weight(model.transformer.h[0].attn.c_proj)
    torch.testing.assert_close(weight.dequantize(), expected, rtol=0.005, atol=0)


@pytest.mark.slow
def test_the_first_exported_program_runs_in_a_new_process():
    python(f"""
        import torch
        from dtype_bridge import linear  # It defines the operators.
        stored = torch.load("{SAMPLES}/exported-v1-results.pt")
        outputs = torch.export.load("{SAMPLES}/exported-v1.pt2").module()(stored["input"])
        torch.testing.assert_close(list(outputs), list(stored["outputs"]), rtol=1e-4, atol=1e-4)
    """)


class Layer(torch.nn.Module):
    def __init__(self, scheme):
        super().__init__()
        self.scheme, self.w = scheme, db.quantize(torch.randn(64, 64), scheme)

    def forward(self, x):
        return db.linear(x, self.w, out_scheme=self.scheme), self.w.dequantize()


def saved_and_loaded(module, *inputs, **options):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs, **options), file)
    return torch.export.load(file).module()


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "mxfp8", "mxfp6", "fp8_row", "uint8"])
@pytest.mark.parametrize("takes_quantized", [False, True])
def test_a_program_that_holds_takes_and_returns_quantized_tensors_is_saved(scheme, takes_quantized):
    layer = Layer(scheme)
    sample, x = (db.quantize(t, scheme) if takes_quantized else t for t in torch.randn(2, 5, 64))
    (y, w), (expected, _) = saved_and_loaded(layer, sample)(x), layer(x)
    testing.assert_equal(y, expected)
    assert (y.data.dtype, y.scale.dtype) == (expected.data.dtype, expected.scale.dtype)
    assert torch.equal(w, layer.w.dequantize())
    assert layer.w.data.dtype == expected.data.dtype  # Exporting left the module as it was.


def test_a_saved_program_returns_quantized_tensors_of_any_length():
    layer, rows = Layer("nvfp4"), torch.export.Dim.AUTO
    program = saved_and_loaded(layer, torch.randn(5, 64), dynamic_shapes=[{0: rows}])
    x = torch.randn(9, 64)
    testing.assert_equal(program(x)[0], layer(x)[0])


def test_version_3_of_a_state_dict_has_swizzled_scales():
    stored = torch.load(SAMPLES / "state-v3.pt")
    assert any(key.endswith("_128x4") for key in stored["state"])
    model = db.models.convert(
        torch.nn.Sequential(torch.nn.Linear(32, 2)), "mxfp8", activations="mxfp8"
    )
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model(stored["x"]), stored["y"])
