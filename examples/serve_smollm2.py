"""SmolLM2 in FP8: generates text on this machine, then precompiles kernels for an H100 and a B200.

`python serve_smollm2.py [MOST_ROWS]`. It needs transformers and libcuda. Run it twice: the second
run takes every kernel from the cache.
"""

import sys
import time

import torch
from transformers import AutoTokenizer

import dtype_bridge as db

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
most_rows = int(sys.argv[1]) if len(sys.argv) > 1 else 512

model = db.checkpoints.from_pretrained(NAME, device="cuda" if torch.cuda.is_available() else "cpu")
plan = db.models.plan(model, "fp8_row", activations="fp8_row")
db.models.convert(model, plan)
tokenizer = AutoTokenizer.from_pretrained(NAME)
question = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**prompt.to(model.device), max_new_tokens=12, do_sample=False)
print(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True), "\n")

converted = [model.get_submodule(name) for name, entry in plan.layers.items() if entry.scheme]
shapes = sorted({(layer.out_features, layer.in_features) for layer in converted})
for gpu, scheme in (("h100", "fp8_row"), ("b200", "nvfp4")):
    for n, k in shapes:
        x, w = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (1, n))
        graph = db.graph(db.linear, db.quantize(x, scheme), db.quantize(w, scheme))
        start = time.perf_counter()
        kernels, support = graph.precompile(gpu, max_rows=most_rows), graph.check(gpu)
        print(
            f"{gpu} {scheme:7} {n:4} x {k:<4} {support.status} by {support.route}, "
            f"cuDNN kernels for M up to {most_rows}: {kernels}, "
            f"in {time.perf_counter() - start:.2f} s"
        )
cache = db.cache_info()
print(f"\n{cache.compiled} kernels compiled, and {cache.loaded} loaded from {cache.folder}")
