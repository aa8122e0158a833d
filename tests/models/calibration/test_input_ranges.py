import copy

import torch
from networks import llama

from dtype_bridge import models


def test_padding_counts_in_no_statistic():
    model, tokens = llama(), torch.randint(3, 96, (4, 16))
    model.model.embed_tokens.weight.data[0] = torch.eye(128)[3]
    padded = torch.cat([tokens, torch.zeros(4, 8, dtype=torch.long)], 1)
    plan = models.plan(model, "fp8", activations="fp8", kv_cache="fp8")
    results = []
    for batch in (
        {"input_ids": tokens},
        {"input_ids": padded, "attention_mask": (padded > 0).long()},
    ):
        calibrated = models.calibrate(model, plan, [batch], operators=False)
        ranges = [entry.input_range for entry in calibrated.layers.values() if entry.scheme]
        ranges += [(cache.key_amax, cache.value_amax) for cache in calibrated.caches.values()]
        smoothed = models.convert(copy.deepcopy(model), "fp8", batches=[batch], smooth=True)
        results.append((torch.tensor(ranges), smoothed.model.layers[0].input_layernorm.weight))
    torch.testing.assert_close(*results)
