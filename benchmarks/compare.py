"""Compares results with eager's, bit for bit."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def differs(actual: Tensor, expected: Tensor) -> Tensor:
    """Where two tensors of one dtype and shape have different bits. Any NaN equals any NaN."""
    actual, expected = actual.detach(), expected.detach()
    raw = _RAW[expected.itemsize]
    different = actual.view(raw) != expected.view(raw)
    if expected.is_floating_point():
        different &= ~(actual.float().isnan() & expected.float().isnan())
    return different


def count_differing(actual: Any, expected: Any) -> int:
    """The elements that differ, over all the tensors in two results."""
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    return sum(
        int(differs(a, e).sum()) if (a.dtype, a.shape) == (e.dtype, e.shape) else e.numel()
        for a, e in pairs
    )
