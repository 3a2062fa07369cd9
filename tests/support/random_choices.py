"""What random graphs choose from."""

import torch

FLOATS = [
    torch.float32,
    torch.float32,
    torch.bfloat16,
    torch.bfloat16,
    torch.float16,
    torch.float64,
]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]
FP8 = [
    getattr(torch, f"float8_{name}")
    for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")
]
SIZES = [1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 17, 32, 64, 67, 128, 256, 1031]
NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    4,
    7,
    15,
    127,
    -128,
    300,
    0.0,
    -0.0,
    0.5,
    0.1,
    -2.5,
    1e-6,
    448.0,
    1 / 3,
    True,
]


class Unspecified(Exception):
    """The op would bring out something that eager itself doesn't hold steady."""
