"""A pretrained ResNet-18 in static int8, beside torch's FX quantization."""

import copy
import functools
import itertools
import warnings
from collections import Counter

import skimage.data
import timm
import torch
from timing import print_table, race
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
    for activations, observer in itertools.product(["int8", "uint8"], ["minmax", "percentile"]):
        plan = models.plan(model, "int8_row", activations=activations)
        name = f"{activations} inputs, {observer}"
        plans[name] = models.calibrate(model, plan, batches, observer=observer)
        candidates[name] = models.convert(copy.deepcopy(model), plans[name])

    exact, batch = model(unseen), unseen[:8]
    works = [functools.partial(each, batch) for each in (model, *candidates.values())]
    plain_seconds, *seconds = race(*works, warm=1)
    rows = []
    for (name, candidate), taken in zip(candidates.items(), seconds, strict=True):
        sqnr = 20 * (exact.norm() / (exact - candidate(unseen)).norm()).log10()
        rows.append([name, f"{sqnr:.1f} dB", f"{taken / plain_seconds:.2f}x"])
    print_table(["ResNet-18, static int8", "SQNR of the logits", "Time over float32"], rows)

    convolutions = plans["int8 inputs, minmax"].without("fc")
    statuses = {gpu: convolutions.check(gpu).values() for gpu in ("h100", "b200")}
    counts = [[gpu, dict(Counter(s.status for s in each))] for gpu, each in statuses.items()]
    print_table(["GPU", "Convolutions with int8 inputs"], counts)
