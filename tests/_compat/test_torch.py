from torch.distributed.fsdp import _common_utils as fsdp

from dtype_bridge._compat import torch as compat


def test_fsdp_names_its_child_as_expected():
    assert fsdp.FSDP_WRAPPED_MODULE in compat.WRAPPER_CHILDREN
