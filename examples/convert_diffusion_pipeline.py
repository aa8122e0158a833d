"""Converts a diffusion pipeline to FP8, loads it, and compares its images with the original's.

python examples/convert_diffusion_pipeline.py [STEPS]
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
from diffusers import DDIMPipeline

from dtype_bridge import checkpoints

NAME = "google/ddpm-cifar10-32"
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 20


def images(pipeline: DDIMPipeline) -> torch.Tensor:
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    output = pipeline(2, generator, num_inference_steps=STEPS, output_type="np")
    return torch.from_numpy(output.images)


def megabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e6


warnings.filterwarnings("ignore", "diffusers has no loader")
original = DDIMPipeline.from_pretrained(NAME)
with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch, "fp8")
    # Of a pipeline with more models, parts=["unet", "text_encoder", "vae"] converts those too.
    checkpoints.convert(NAME, folder, "fp8_row")
    converted = DDIMPipeline(checkpoints.from_pretrained(folder).unet, original.scheduler)

print(f"The UNet holds {megabytes(converted.unet):.0f} MB, from {megabytes(original.unet):.0f} MB.")
error = (images(converted) - images(original)).square().mean()
print(f"After {STEPS} steps, the images' PSNR is {-10 * error.log10():.1f} dB.")
