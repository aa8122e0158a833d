"""A pretrained ResNet-18 in static int8, beside torch's FX quantization."""

import copy
import functools
import warnings
from collections import Counter

import skimage.data
import timm
import torch
from timing import decibels, on_one_thread, print_table, race
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

from dtype_bridge import models


def crops(*names: str) -> torch.Tensor:
    """Returns eight crops of each photograph, normalised as for ImageNet."""
    found = []
    for name in names:
        image = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) / 255
        for _ in range(8):
            top, left = (int(torch.randint(size - 224, ())) for size in image.shape[1:])
            found.append(image[:, top : top + 224, left : left + 224])
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (torch.stack(found) - mean) / deviation


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # torch.ao.quantization is deprecated.
    print(on_one_thread())
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    batches = crops("astronaut", "coffee", "immunohistochemistry").split(8)
    unseen = crops("chelsea", "rocket")
    candidates = {}
    for backend in ("x86", "onednn"):
        mapping = get_default_qconfig_mapping(backend)
        prepared = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, batches[:1])
        for batch in batches:
            prepared(batch)
        candidates[f"torch FX, {backend} defaults"] = quantize_fx.convert_fx(prepared)
    plans = {}
    for activations in "int8", "uint8":
        plan = models.plan(model, "int8_row", activations=activations)
        plans[activations] = models.calibrate(model, plan, batches)
        converted = models.convert(copy.deepcopy(model), plans[activations])
        candidates[f"{activations} inputs, eager"] = converted
        compiled = torch.compile(converted, backend="dtype_bridge", fullgraph=True, dynamic=False)
        candidates[f"{activations} inputs, compiled"] = compiled

    speeds = []
    for images in unseen[:1], unseen[:8]:
        works = [functools.partial(each, images) for each in (model, *candidates.values())]
        plain_seconds, *seconds = race(*works, warm=2)
        speeds.append([f"{plain_seconds / taken:.2f}" for taken in seconds])
    exact = model(unseen)
    outputs = [torch.cat([each(half) for half in unseen.split(8)]) for each in candidates.values()]
    rows = zip(candidates, [decibels(exact, y) for y in outputs], *speeds, strict=True)
    print_table(["ResNet-18, static int8", "SQNR of the logits", "1 image", "8 images"], rows)

    convolutions = plans["int8"].without("fc")
    statuses = {gpu: convolutions.check(gpu).values() for gpu in ("h100", "b200")}
    counts = [[gpu, dict(Counter(s.status for s in each))] for gpu, each in statuses.items()]
    print_table(["GPU", "Convolutions with int8 inputs"], counts)
