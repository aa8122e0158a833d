"""Small models, at the top level of a module so that they pickle."""

import torch
from torch import nn
from torch.nn import functional


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 32))


def llama(tied=True, hidden_size=128, **changes):
    import transformers

    sizes = {"intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 96} | changes
    config = transformers.LlamaConfig(
        hidden_size=hidden_size, num_attention_heads=4, tie_word_embeddings=tied, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def held_bytes(model):
    return sum(t.numel() * t.element_size() for t in (*model.parameters(), *model.buffers()))


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    return norm


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(8, 8, 3, padding=1, bias=False), batch_norm(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 8, 3, padding=1), batch_norm(8)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return functional.relu(y)


def resnet():
    stem = nn.Conv2d(3, 8, 3), batch_norm(8), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    return nn.Sequential(*stem, Residual(), Residual(), *head).eval()


class Function(nn.Module):
    """`function(self, *inputs)` as a module, with these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, nn.Parameter(value) if isinstance(value, torch.Tensor) else value)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def flux():
    """Returns a tiny denoiser, and its inputs."""
    import diffusers

    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": [8, 8, 16]}
    model = diffusers.FluxTransformer2DModel(
        in_channels=32,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        **sizes,
    )
    shapes = [(1, 16, 32), (1, 5, 32), (1, 32), (1,), (16, 3), (5, 3)]
    return model.eval(), [torch.rand(shape) for shape in shapes]


def stable_diffusion():
    import diffusers
    import transformers as tf

    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(64,),
        layers_per_block=1,
        sample_size=8,
        cross_attention_dim=64,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
    )
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
    }
    text_encoder = tf.CLIPTextModel(
        tf.CLIPTextConfig(**sizes, vocab_size=8, bos_token_id=0, eos_token_id=2)
    )
    words = {"<|startoftext|>": 0, "a</w>": 1, "<|endoftext|>": 2}
    pipeline = diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(block_out_channels=(32,)).eval(),
        text_encoder.eval(),
        tf.CLIPTokenizer(vocab=words, merges=[], model_max_length=8),
        unet.eval(),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    return pipeline
