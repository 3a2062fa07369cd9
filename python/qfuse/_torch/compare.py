"""Compares results with eager's, bit for bit."""

from typing import Any

import torch
from torch import Tensor

from qfuse._torch.trees import tree_leaves

RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def differs(actual: Tensor, expected: Tensor) -> Tensor:
    """Where two tensors of one dtype and shape have different bits. Any NaN equals any NaN."""
    actual, expected = (_dense(tensor) for tensor in (actual, expected))
    if expected.is_complex():
        return differs(actual.real, expected.real) | differs(actual.imag, expected.imag)
    raw = RAW[expected.itemsize]
    different = actual.view(raw) != expected.view(raw)
    if expected.is_floating_point() and expected.dtype != torch.float4_e2m1fn_x2:
        different &= ~(actual.float().isnan() & expected.float().isnan())
    return different


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def parts_of(result: Any) -> list[Any]:
    """The leaves of a result, with each tensor subclass as the tensors that it holds."""
    parts = []
    for leaf in tree_leaves(result):
        if hasattr(leaf, "__tensor_flatten__"):
            parts += parts_of([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, Tensor | int | float | complex | str | None):
            parts.append(leaf)
        else:
            fields = getattr(leaf, "__dict__", {}).values()
            parts += parts_of([field for field in fields if isinstance(field, Tensor)])
    return parts


def is_alike(actual: Any, expected: Tensor) -> bool:
    return isinstance(actual, Tensor) and all(
        getattr(actual, field) == getattr(expected, field) for field in ("dtype", "shape", "device")
    )


def is_identical(actual: Tensor, expected: Tensor) -> bool:
    if not is_alike(actual, expected):
        return False
    # Equal bits are the rule, and are found in one pass.
    raw = RAW.get(expected.itemsize)
    if raw and torch.equal(_dense(actual).view(raw), _dense(expected).view(raw)):
        return True
    return not differs(actual, expected).any()


def count_differing(actual: Any, expected: Any) -> int:
    """The elements that differ, over two results. All of a tensor of the wrong type count."""
    actual, expected = parts_of(actual), parts_of(expected)
    if len(actual) != len(expected):
        return max(1, count_elements(expected))
    return sum(map(_count, actual, expected))


def _count(actual: Any, expected: Any) -> int:
    if not isinstance(expected, Tensor):
        return int(repr(actual) != repr(expected))
    if not is_alike(actual, expected):
        return max(1, expected.numel())
    return int(differs(actual, expected).sum())


def count_elements(result: Any) -> int:
    return sum(part.numel() if isinstance(part, Tensor) else 1 for part in parts_of(result))


def count_bytes(values: Any) -> int:
    """The bytes that it takes to touch every element once. An expanded dimension counts once."""
    total = 0
    for part in parts_of(values):
        if isinstance(part, Tensor) and part.layout == torch.strided:
            total += min(part.nbytes, part.untyped_storage().nbytes())
    return total
