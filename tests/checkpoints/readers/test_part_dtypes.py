"""The dtype of each model of a saved pipeline, such as a float32 VAE beside a bfloat16 denoiser."""

import pytest
import torch
from checkpoint_cases import PIPELINE_PARTS
from networks import stable_diffusion

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_each_part_is_loaded_in_the_dtype_that_it_had(tmp_path):
    pipeline = stable_diffusion()
    pipeline.unet.bfloat16()
    pipeline.text_encoder.half()
    checkpoints.save(models.convert(pipeline, "fp8"), tmp_path / "out")
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    dtypes = [getattr(loaded, part).dtype for part in PIPELINE_PARTS]
    assert dtypes == [torch.bfloat16, torch.float16, torch.float32]
