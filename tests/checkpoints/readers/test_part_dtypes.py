"""The dtype of each model of a saved pipeline, such as a float32 VAE beside a bfloat16 denoiser."""

import json
from types import SimpleNamespace

import pytest
import torch
from checkpoint_cases import PIPELINE_PARTS, add_files
from files import edit_json
from networks import mlp, stable_diffusion

from dtype_bridge import ArgumentError, checkpoints, models
from dtype_bridge.checkpoints.readers.part_dtypes import note_dtypes, noted_dtypes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_dtypes_of_parts_are_noted_in_the_index_and_read_back(tmp_path):
    assert noted_dtypes(tmp_path) == {}
    add_files(tmp_path, "model_index.json", text='{"unet": []}')
    assert noted_dtypes(tmp_path) == {}
    parts = {
        "unet": SimpleNamespace(dtype=torch.bfloat16),
        "codes": SimpleNamespace(dtype=torch.int8),
        "other": mlp(),
    }
    note_dtypes(tmp_path, parts)
    expected = {"unet": [], "_dtype_bridge_dtypes": {"unet": "bfloat16"}}
    assert (tmp_path / "model_index.json").read_text() == json.dumps(expected, indent=2) + "\n"
    assert noted_dtypes(tmp_path) == {"unet": torch.bfloat16}
    edit_json(tmp_path / "model_index.json", _dtype_bridge_dtypes={"vae": "int8"})
    with pytest.raises(ArgumentError, match="The dtype of vae"):
        noted_dtypes(tmp_path)


@pytest.mark.slow
def test_each_part_is_loaded_in_the_dtype_that_it_had(tmp_path):
    pipeline = stable_diffusion()
    pipeline.unet.bfloat16()
    pipeline.text_encoder.half()
    checkpoints.save(models.convert(pipeline, "fp8"), tmp_path / "out")
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    dtypes = [getattr(loaded, part).dtype for part in PIPELINE_PARTS]
    assert dtypes == [torch.bfloat16, torch.float16, torch.float32]
