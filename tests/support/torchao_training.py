"""torchao's three training recipes that run on a CPU, each as a function of x and w."""

import dataclasses

import torch
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear
from torchao.prototype.moe_training import mxfp8_linear as mx


def _float8(name):
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(name), emulate=True)

    def linear(x, w):
        layer = Float8Linear.from_float(torch.nn.Linear(*w.shape[::-1], bias=False), config)
        return torch.func.functional_call(layer, {"weight": w}, x)

    return linear


def _mxfp8(x, w):
    elements = [torch.float8_e4m3fn] * 3
    casts = mx.MXFP8Dim0CastKernelChoice.TORCH, mx.MXFP8Dim1CastKernelChoice.TORCH
    kernel, rule = mx.KernelPreference.EMULATED, mx.ScaleCalculationMode.RCEIL
    return mx.mx_mm.apply(x, w, *elements, 32, kernel, *casts, rule, False)


RECIPES = {"fp8": _float8("tensorwise"), "fp8_row": _float8("rowwise"), "mxfp8": _mxfp8}


def three_products(linear, x, w, dy):
    """Returns y, dx and dW."""
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    y = linear(x, w)
    return [y.detach(), *torch.autograd.grad(y, (x, w), dy)]


def distance(values, expected):
    return ((values.double() - expected.double()).norm() / expected.double().norm()).item()
