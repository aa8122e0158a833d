"""An NVFP4 MLP sharded across processes: `torchrun --nproc-per-node 2 tensor_parallel.py`."""

import torch
from torch import distributed
from torch.utils._pytree import tree_leaves

import dtype_bridge as db

distributed.init_process_group("gloo")
rank, size = distributed.get_rank(), distributed.get_world_size()
torch.manual_seed(0)
x = torch.randn(8, 256)
up, down = (db.quantize(torch.randn(shape), "nvfp4") for shape in [(512, 256), (256, 512)])

# The first weight is cut by rows and the second by columns. Both cuts fall between blocks.
shards = up.chunk(size, 0)[rank].clone(), down.chunk(size, 1)[rank].clone()
y = db.linear(db.linear(x, shards[0], activation="silu"), shards[1])
distributed.all_reduce(y)
whole = db.linear(db.linear(x, up, activation="silu"), down)
torch.testing.assert_close(y, whole, rtol=1e-4, atol=1e-3)

# A shard travels as its codes and scales, and the shards join with no rounding.
gathered = [shards[1].clone() for _ in range(size)]
for source, shard in enumerate(gathered):
    for leaf in tree_leaves(shard):
        distributed.broadcast(leaf.reshape(-1).view(torch.uint8), source)
assert torch.equal(db.cat(gathered, 1).dequantize(), down.dequantize())
print(f"Rank {rank} matches the whole layer, with {shards[0].nbytes:,} of {up.nbytes:,} bytes.")
distributed.destroy_process_group()
