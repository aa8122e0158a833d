"""Small models for ONNX, and what ONNX Runtime and ONNX's reference evaluator make of a file."""

import onnx
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from dtype_bridge import models

ANY_BATCH = {"dynamic_shapes": ({0: "batch"},)}


def mlp():
    return nn.Sequential(nn.Linear(192, 160), nn.ReLU(), nn.Linear(160, 32, bias=False)).eval()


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
            nn.init.normal_(norm.running_mean)
            nn.init.uniform_(norm.running_var, 0.1, 3)
            norm.eps = 0.1
            nn.init.normal_(norm.weight)[:2] = torch.tensor([0, 1e-9])

    def forward(self, x):
        x = self.stem(x)
        y = self.branch(x)
        y += x
        return self.head(torch.relu(y))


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
