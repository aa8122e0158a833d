"""Users' cuDNN graphs, made with the frontend or as the reference's plain records."""

import functools
import itertools
from unittest import mock

import cudnn
import torch
from cases import meta

import dtype_bridge as db
from dtype_bridge.graphs.custom import planning
from dtype_bridge.graphs.custom.reference.graph import CudnnGraph, GraphNode, GraphTensor, NodeCall

F64, BF16 = torch.float64, torch.bfloat16
close = functools.partial(torch.testing.assert_close, rtol=1e-6, atol=1e-7)
equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
randn = functools.partial(torch.randn, dtype=F64)
doubles = functools.partial(torch.tensor, dtype=F64)
_uids = itertools.count(1)


def lengths(*numbers):
    return torch.tensor(numbers, dtype=torch.int32).view(-1, 1, 1, 1)


def gradients(function, grad, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def tensor(dims=None, dtype="float64", strides=None, name="t", **fields):
    """The record of a tensor, which is dense unless it is given strides."""
    if dims is not None and strides is None:
        strides = torch.empty(dims, device="meta").stride()
    dims = None if dims is None else tuple(dims)
    return GraphTensor(next(_uids), name, db.info(dtype), dims, tuple(strides or ()), **fields)


def node(kind, inputs=(), outputs=(), compute=None, **attributes):
    return GraphNode(
        kind, "n", compute and db.info(compute), dict(inputs), dict(outputs), attributes
    )


def graph_of(*nodes):
    made = [y for each in nodes for y in each.outputs.values()]
    used = dict.fromkeys(x for each in nodes for x in each.inputs.values())
    inputs = [x for x in used if x not in made and not x.is_virtual]
    return CudnnGraph(list(nodes), inputs, [y for y in made if not y.is_virtual])


def results_of(function, kind, values, outputs=(), **attributes):
    """Calls one node's function of the reference, which has to read all that it is given."""
    inputs = {port: tensor(x.shape, strides=x.stride()) for port, x in values.items()}
    values = {port: x.double() for port, x in values.items()}
    call = NodeCall(node(kind, inputs, outputs, **attributes), values)
    results = function(call)
    call.check_all_read(results)
    return results


def reference_of(graph):
    """What `compile` gives, with no kernel compiled. On the CPU, only the reference runs."""
    with mock.patch.object(planning, "best_kernel", return_value=None):
        return db.compile(graph)


def computed(build, dims=(), dtype=F64, by_value=(), **tensors):
    """`build` takes the graph and its inputs, and gives results. `dims` are those of the first."""
    graph = db.pygraph("b200", intermediate_data_type=cudnn.data_type.DOUBLE)
    ports = {
        name: db.cudnn_tensor(graph, x, name, is_pass_by_value=name in by_value)
        for name, x in tensors.items()
    }
    made = build(graph, **ports)
    results = [y for y in (made if isinstance(made, list | tuple) else [made]) if y is not None]
    for y, shape in zip(results, dims, strict=False):
        y.set_dim(list(shape)).set_stride(list(torch.empty(shape).stride()))
    for number, y in enumerate(results):
        db.cudnn_output(graph, y, f"y{number}", dtype)
    outputs = reference_of(graph)(**tensors)
    return [outputs[f"y{number}"] for number in range(len(results))]


def shifted_product(gpu, a, b):
    graph = db.pygraph(gpu)
    y = db.cudnn_matmul(graph, a, b)
    shift = db.cudnn_tensor(graph, meta(BF16, 1, 1, b.shape[-1]), name="shift")
    y = graph.relu(graph.add(y, shift))
    y.set_output(True).set_data_type(cudnn.data_type.BFLOAT16).set_name("y")
    return graph


def epilogue(gpu, x, w, dtype, scale=None):
    graph = db.pygraph(gpu)
    db.cudnn_output(graph, graph.relu(db.cudnn_matmul(graph, x, w.mT)), "y", dtype, scale)
    return graph
