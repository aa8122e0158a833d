"""Loads a model with transformers through DTypeBridgeConfig."""

import processors
import transformers as tf
from networks import llama

from dtype_bridge.integrations.transformers import DTypeBridgeConfig


def load(folder, *args, **options):
    config = DTypeBridgeConfig(*args)
    return tf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options)


def sharded_llama(folder):
    llama(tied=False).save_pretrained(folder, max_shard_size="300KB")
    processors.tokenizer().save_pretrained(folder)
    return folder
