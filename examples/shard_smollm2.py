"""SmolLM2 in NVFP4 on two ranks: tensor parallelism to generate, and FSDP2 to train a LoRA.

`torchrun --nproc-per-node 2 shard_smollm2.py [STEPS]`. It needs transformers, peft and torch 2.12.
"""

import copy
import sys

import peft
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer

import dtype_bridge as db

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    "An NVFP4 block holds sixteen values, which share one FP8 scale.",
    "An MXFP4 block holds thirty-two values, which share one power of two.",
]
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10

distributed.init_process_group("gloo")
rank = distributed.get_rank()
mesh = init_device_mesh("cpu", (distributed.get_world_size(),))


def report(text: str) -> None:
    if rank == 0:
        print(text, flush=True)


def megabytes_on_this_rank(model: torch.nn.Module) -> float:
    parts = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    return sum(part.nbytes for part in parts) / 1e6


tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
db.models.convert(model, "nvfp4", embeddings=True)
report(f"{model.num_parameters():,} parameters in {megabytes_on_this_rank(model):.1f} MB")

# Its nine attention heads do not divide between two ranks, so only the MLPs are cut.
plan = {
    "model.layers.*.mlp.gate_proj": ColwiseParallel(),
    "model.layers.*.mlp.up_proj": ColwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
}
parallel = parallelize_module(copy.deepcopy(model), mesh, plan)
question = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
tokens = parallel.generate(**prompt, max_new_tokens=8, do_sample=False)
answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
report(f"Tensor parallelism, {megabytes_on_this_rank(parallel):.1f} MB a rank: {answer}")

torch.manual_seed(0)
student = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
for module in *model.model.layers, student:
    fully_shard(module, mesh=mesh)
report(f"FSDP2, {megabytes_on_this_rank(student):.1f} MB a rank")
optimizer = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], lr=2e-3)
batch = tokenizer(FACTS[rank % len(FACTS)], return_tensors="pt").input_ids
for step in range(steps):
    loss = student(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    report(f"Step {step}: loss {loss.item():.3f}")
distributed.destroy_process_group()
