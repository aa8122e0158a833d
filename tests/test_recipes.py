"""Each recipe of docs/kernels.md, for every scheme that it claims."""

import numpy as np
import pytest
import torch
from helpers import python

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS


@pytest.fixture(params=PRESETS)
def q(request):
    return db.quantize(torch.randn(128, 256), request.param)


@pytest.mark.slow
@pytest.mark.driver
def test_a_cudnn_graph(q):
    graph = db.pygraph("b200")
    y = graph.relu(db.cudnn_matmul(graph, q, q.mT))
    y.set_output(True).set_data_type(db.library_type("bf16")).set_name("y")
    assert db.check(graph).status in ("native", "emulated")
    if q.scheme.name != "mxfp6":
        assert db.cudnn_tensor(db.pygraph("b200"), q).get_dim() == [128, 256]


def test_a_cute_kernel(q):
    assert db.cute_tensor(q).shape == (128, 256)
    assert np.prod(db.cute_tensor(q.scale).shape) == q.scale.numel()


def test_numpy(q):
    for part in (q.data, q.scale):
        back = db.from_numpy(db.to_numpy(part))
        assert torch.equal(*[t.reshape(-1).view(torch.uint8) for t in (part, back)])


@pytest.mark.slow
def test_triton_reads_8_bit_codes_as_their_own_type(tmp_path):
    (tmp_path / "recipe.py").write_text("""
import torch, triton, triton.language as tl, dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS

@triton.jit
def widen(codes, out, kind: tl.constexpr):
    code = tl.load(codes + tl.arange(0, 256))
    tl.static_assert(code.dtype == kind)
    tl.store(out + tl.arange(0, 256), code.to(tl.float32))

for q in [db.quantize(torch.randn(2, 128), scheme) for scheme in PRESETS]:
    if db.info(q).bits == 8:
        widen[(1,)](q.data, out := torch.empty(2, 128), db.library_type(q, "triton"))
        print(torch.equal(out, q.data.float()))
""")
    code = "import os; os.environ['TRITON_INTERPRET'] = '1'; import recipe"
    assert python(code, cwd=tmp_path).split() == ["True"] * 8
