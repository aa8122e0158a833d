import pytest
import torch
from families import mixture

from dtype_bridge import models


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Mixtral", "Llama4"])
def test_padding_does_not_reach_the_experts_or_layers_with_flattened_tokens(family):
    tokens, mask = torch.randint(60, (2, 24)), (torch.arange(24) < 12).long().expand(2, -1)
    logits = []
    for padding in (3, 7):
        batch = {"input_ids": tokens.masked_fill(mask == 0, padding), "attention_mask": mask}
        logits.append(models.convert(mixture(family), "nvfp4", batches=batch)(tokens).logits)
    assert torch.equal(*logits)
