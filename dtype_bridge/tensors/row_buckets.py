"""The numbers of rows that GPU kernels are built for."""

from dtype_bridge.tensors.storage import ceil_div, next_power_of_two


def bucket(size: int) -> int:
    """Rounds a number of rows up to the next size that a kernel is built for.

    The sizes are 1, the powers of two from 4 to 128, and then four equal steps to each doubling:
    160, 192, 224, 256, 320 and so on. That makes 27 sizes up to 4096.
    """
    if size <= 1:
        return size
    power_of_two = next_power_of_two(size)
    if size <= 128:
        return max(power_of_two, 4)
    step = power_of_two // 8  # A quarter of the way from the power of two below.
    return ceil_div(size, step) * step
