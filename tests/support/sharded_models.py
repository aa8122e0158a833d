"""A small model, the schemes to convert it to, and how to cut it among ranks."""

import contextlib

import torch
from ranks import mesh_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import dtype_bridge as db
from dtype_bridge import models

# The weights' scheme, the inputs', and other options. Between them they have every kind of scale.
OPTIONS = {
    "nvfp4": ("nvfp4", None, {}),
    "fp8": ("fp8", "fp8", {}),
    "rows": ("fp8_row", "int8_row", {}),
    "tiles of 128": ("fp8_block", "fp8_group", {}),
    "zero points": (db.Scheme("uint4", 32, zero_point=True), "uint8", {}),
    "zero points by row": (db.Scheme("uint8", -1, zero_point=True), None, {}),
    "6 bits": ("mxfp6", None, {}),
    "swizzled": ("nvfp4", "nvfp4", {}),
    "rotated": ("mxfp4", "mxfp4", {"rotate": 32}),
    "plain dtype": ("bf16", "fp8_row", {}),
}


def network(hidden=256):
    return nn.Sequential(nn.Linear(64, hidden), nn.GELU(), nn.Linear(hidden, 40))


def converted_as(model, name):
    scheme, activations, options = OPTIONS[name]
    return models.convert(model, scheme, activations=activations, **options)


def parallel(model, mesh=None):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, mesh or mesh_of(tp=2), plan)


def output_and_gradient(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    (gradient,) = torch.autograd.grad(y.square().sum(), x)
    return y + 0, gradient + 0  # Adding waits for a collective.


def assert_runs_alike(model, expected_model, x):
    ours, expected = output_and_gradient(model, x), output_and_gradient(expected_model, x)
    assert_close(ours, expected, atol=2e-5, rtol=1e-5)


@contextlib.contextmanager
def second_of_three_ranks():
    """Gives a mesh in this process alone. Tensors are cut as on that rank, and nothing is sent."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=3)
    try:
        yield init_device_mesh("cpu", (3,))
    finally:
        torch.distributed.destroy_process_group()


def cut_here(layer, mesh, style):
    """Shards a layer from this rank's own copy, as no other rank is there to send one."""
    return parallelize_module(layer, mesh, style, src_data_rank=None)
