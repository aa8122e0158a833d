"""safetensors files, shards, and replacing a folder safely."""
