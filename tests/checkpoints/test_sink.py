"""A folder as the sink of a conversion."""

import pytest
import torch
import transformers as tf
from checkpoint_cases import converted
from families import mixture

from dtype_bridge import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def transformers_resnet():
    config = tf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1])
    return tf.ResNetForImageClassification(config)


@pytest.mark.parametrize(
    ("make", "way_out", "skip"),
    [
        (lambda: mixture("GraniteMoe"), "for_vllm=True", "experts"),
        (lambda: mixture("GptOss"), "in mxfp4", "experts"),
        (transformers_resnet, "DTypeBridgeConfig", torch.nn.Conv2d),
    ],
)
def test_leaving_most_unquantized_is_an_error_that_names_the_way_out(tmp_path, make, way_out, skip):
    with pytest.raises(checkpoints.CheckpointError, match=f"would stay unquantized.*{way_out}"):
        converted(make(), tmp_path, "fp8_row")
    assert not (tmp_path / "out").exists()
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "fp8_row", skip=[skip])
    assert checkpoints.open(tmp_path / "out")._quantized
