"""Integer operands whose products are exact in float32."""

import torch

import dtype_bridge as db


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-1, 2, shape)


def random_input(scheme, *shape, axis=-1):
    """Returns a tensor of any codes, under scales that keep every product exact, and its values."""
    if scheme == "uint8":
        codes, zero = (
            torch.randint(256, shape, dtype=torch.uint8),
            torch.tensor(77, dtype=torch.uint8),
        )
        return db.QuantizedTensor(codes, 0.5, scheme, zero_point=zero), (codes.double() - 77) / 2
    codes = torch.randint(-128, 128, shape, dtype=torch.int8)
    scale = (
        powers_of_two(shape[0], *[1] * (len(shape) - 1))
        if scheme == "int8_row"
        else torch.tensor(2.0)
    )
    return db.QuantizedTensor(codes, scale, scheme, axis=axis), codes.double() * scale
