"""Single elements: how they are spelled, and how far apart two are."""

import torch
from torch import Tensor

from qfuse._torch.compare import RAW


def spell(element: Tensor) -> str:
    """In decimal and in hex, with the dtype."""
    dtype = str(element.dtype).removeprefix("torch.")
    if element.is_complex():
        return f"{element.item()} ({dtype})"
    bits = int(element.view(RAW[element.itemsize])) % 2 ** (8 * element.itemsize)
    value = bits if element.dtype == torch.float4_e2m1fn_x2 else element.item()
    return f"{value!r} (0x{bits:0{2 * element.itemsize}x}, {dtype})"


def _rank(x: Tensor) -> Tensor:
    """Each value's position among those of its dtype. The zeros are a step apart."""
    if not x.is_floating_point() or x.dtype in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2):
        return (x.view(torch.uint8) if x.is_floating_point() else x).to(torch.int64)
    signed = x.view(torch.int8 if x.itemsize == 1 else RAW[x.itemsize]).to(torch.int64)
    return torch.where(signed < 0, -1 - (signed & (2 ** (8 * x.itemsize - 1) - 1)), signed)


def most_steps(actual: Tensor, expected: Tensor, mask: Tensor) -> int:
    """The widest gap between two numbers where the mask is set."""
    if expected.is_complex() or expected.layout != torch.strided or expected.is_quantized:
        return 0
    if expected.is_floating_point() and expected.dtype != torch.float4_e2m1fn_x2:
        mask = mask & ~(actual.float().isnan() | expected.float().isnan())
    raw = RAW[expected.itemsize]
    a, e = (_rank(x.detach().view(raw)[mask].view(x.dtype)) for x in (actual, expected))
    # A gap past the range of int64 wraps.
    gaps = torch.maximum(a, e) - torch.minimum(a, e)
    if (gaps < 0).any():
        return int(gaps[gaps < 0].max()) + 2**64
    return int(gaps.max()) if len(gaps) else 0
