"""Teaches dtype_bridge one more library, here the standard library's ctypes."""

import ctypes

import torch

import dtype_bridge as db

db.register_library(
    "ctypes",
    lambda c: {"fp32": c.c_float, "fp64": c.c_double, "int8": c.c_int8},
    module="ctypes",  # Imported when it is first needed.
)
print(db.library_type(torch.float32, "ctypes"), db.library_type(ctypes.c_int8, "torch"))
