import pytest
from helpers import SCHEMES
from networks import held_bytes, resnet
from torch import nn

from dtype_bridge import models


@pytest.mark.parametrize("scheme", [*SCHEMES, "bf16"], ids=str)
def test_nbytes_is_what_the_converted_model_holds(scheme):
    table, head = nn.Embedding(50, 40), nn.Linear(40, 50)
    head.weight = table.weight
    model = nn.Sequential(table, head, resnet(), nn.ConvTranspose2d(6, 4, 3, groups=2), head)
    for target in (scheme, "mxfp6", "fp16", scheme):
        skip = ["conv1"] if target == "mxfp6" else []
        plan = models.plan(model, target, embeddings=True, skip=skip)
        assert held_bytes(models.convert(model, plan)) == plan.nbytes
