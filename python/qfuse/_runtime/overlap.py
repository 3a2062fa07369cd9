"""Whether a tensor that a graph writes to shares memory with another that it uses.

A graph holds writes as new values, which is right only for inputs that lie apart, and that start
where a new tensor might.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from qfuse import _native


def overlaps(tensors: Sequence[Any], written: Iterable[int], used: Sequence[int]) -> bool:
    """`written` and `used` are positions, and the second has all of the first.

    It goes by addresses, since two storages may have the same memory.
    """
    storages = sorted((*_storage_span(tensors[n]), n) for n in used)
    if all(first[1] <= second[0] for first, second in itertools.pairwise(storages)):
        return False
    spans = {n: _span(tensors[n]) for n in used}
    return any(
        n != other and max(spans[n][0], start) < min(spans[n][1], end)
        for n in written
        for other, (start, end) in spans.items()
    )


def is_skewed(tensor: Tensor) -> bool:
    """Whether a GPU would add its elements in another order than those of a new value like it."""
    return tensor.is_cuda and _native.address_to_read(tensor) % _native.LINE != 0


def _storage_span(tensor: Tensor) -> tuple[int, int]:
    start = _native.address_to_read(tensor) - int(tensor.storage_offset()) * tensor.itemsize
    return start, start + tensor.untyped_storage().nbytes()


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = _native.address_to_read(tensor)
    return start, start + (last + 1) * tensor.itemsize * (tensor.numel() > 0)
