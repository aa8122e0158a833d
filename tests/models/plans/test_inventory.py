from torch import nn

from dtype_bridge import models


def test_layers_that_cannot_be_converted_say_why():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(normed, nn.LazyLinear(4), nn.Embedding(4, 4, max_norm=1))
    reasons = [e.reason for e in models.plan(model, "fp8", embeddings=True).layers.values()]
    for reason, word in zip(reasons, ["computed", "Uninitialized", "max_norm"], strict=True):
        assert word in reason
