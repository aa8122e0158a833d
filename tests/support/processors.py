"""Tiny models of images and audio, each in a folder with its processor, and data for them."""

import numpy
import transformers as tf
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel

WORDS = ["<pad>", "<s>", "</s>", "?", "user", "assistant", "system", "tool", "<image>"]
WORDS += ["red", "green", "blue", *[f"w{number}" for number in range(84)]]
TEMPLATE = "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s>{% endfor %}"
PARTS_TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {% for part in m.content %}"
    "{% if part.type == 'image' %}<image> {% elif part.type == 'text' %}{{ part.text }} {% endif %}"
    "{% endfor %}</s>{% endfor %}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_VISION = _SIZES | {"num_hidden_layers": 3, "image_size": 16, "patch_size": 4}


def tokenizer(template=TEMPLATE):
    core = Tokenizer(WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    special = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "extra_special_tokens": {"image_token": "<image>"},
    }
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def saved(folder, model, *preparers):
    for each in model, *preparers:
        each.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def vit(folder):
    model = tf.ViTForImageClassification(tf.ViTConfig(**_VISION))
    return saved(folder, model, tf.ViTImageProcessorPil(size={"height": 16, "width": 16}))


def llava(folder):
    """Its text model is fed by the vision tower's last block but one."""
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**_VISION),
        text_config=tf.LlamaConfig(**_SIZES, num_hidden_layers=2, vocab_size=96),
        image_token_index=WORDS.index("<image>"),
    )
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = tf.LlavaProcessor(
        images,
        tokenizer(None),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=PARTS_TEMPLATE,
    )
    return saved(folder, tf.LlavaForConditionalGeneration(config), processor)


def whisper(folder):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    halves = {
        f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = tf.WhisperConfig(
        vocab_size=96,
        d_model=32,
        max_target_positions=32,
        begin_suppress_tokens=None,
        **halves,
        **tokens,
    )
    model = tf.WhisperForConditionalGeneration(config)
    return saved(folder, model, tf.WhisperFeatureExtractor(), tokenizer())


def picture(seed):
    from PIL import Image

    return Image.fromarray(
        numpy.random.default_rng(seed).integers(256, size=(20, 24, 3), dtype="uint8")
    )


def tone(hertz, seconds, rate):
    return (
        numpy.sin(2 * numpy.pi * hertz * numpy.arange(int(seconds * rate)) / rate).astype("float32")
        / 2
    )
