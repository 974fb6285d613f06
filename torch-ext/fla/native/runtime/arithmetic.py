"""Integer arithmetic for sizes. Unlike Triton's own, it also takes the traced integers of `tracing.py`."""


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
