"""The numbers of rows that GPU kernels are built for."""

from dtype_bridge.tensors.storage import ceil_div


def bucket(size: int) -> int:
    """1, 4, 8 and so on to 128, then four steps to each doubling: 27 sizes up to 4096."""
    if size <= 1:
        return size
    power_of_two = 1 << (size - 1).bit_length()
    if size <= 128:
        return max(power_of_two, 4)
    step = power_of_two // 8
    return ceil_div(size, step) * step
