import copy

import pytest
import torch
import transformers as tf

from dtype_bridge import models


def test_the_classes_of_a_segmentation_are_found():
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = tf.SegformerConfig(**sizes, decoder_hidden_size=8, num_labels=5)
    reference, x = tf.SegformerForSemanticSegmentation(config).eval(), torch.randn(2, 3, 64, 64)
    reference.decode_head.classifier.weight.data.normal_(0, 1000)
    broken = copy.deepcopy(reference)
    broken.decode_head.classifier.bias.data[2] += reference(x).logits.std().item()
    exact, other = (model(x).logits.detach().log_softmax(1) for model in (reference, broken))
    result = models.compare(reference, broken, [x], layers=False)
    assert result.top1 == pytest.approx((exact.argmax(1) == other.argmax(1)).float().mean().item())
    assert result.kl == pytest.approx((exact.exp() * (exact - other)).sum(1).mean().item(), 1e-3)
