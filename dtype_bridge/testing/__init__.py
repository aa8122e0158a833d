"""Hard inputs for a kernel, checks of its results against float64, and the cause of a mismatch.

The answers share no code with our kernels or routes.
"""

from dtype_bridge.testing.checks import Mismatch, assert_equal, assert_product, assert_quantized
from dtype_bridge.testing.inputs import operands

__all__ = ["Mismatch", "assert_equal", "assert_product", "assert_quantized", "operands"]
