"""Every operator, by the name that traced graphs know it by."""

from dtype_bridge.graphs.ops.attention import ATTENTION
from dtype_bridge.graphs.ops.conv import CONV, CONV_TRANSPOSE
from dtype_bridge.graphs.ops.gated import GATED_LINEAR
from dtype_bridge.graphs.ops.grouped import GROUPED_LINEAR
from dtype_bridge.graphs.ops.matmul import LINEAR, MATMUL
from dtype_bridge.graphs.ops.norm import LAYER_NORM, RMS_NORM
from dtype_bridge.graphs.ops.operator import AnyOperator

_ALL: list[AnyOperator] = [
    MATMUL,
    LINEAR,
    GATED_LINEAR,
    GROUPED_LINEAR,
    CONV,
    CONV_TRANSPOSE,
    ATTENTION,
    RMS_NORM,
    LAYER_NORM,
]
OPERATORS = {operator.name: operator for operator in _ALL}
