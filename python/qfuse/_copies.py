"""Copies arguments, so that a function that writes to them can be called for a look at it."""

from typing import TypeVar

import torch
from torch.utils._pytree import tree_map_only

_Tree = TypeVar("_Tree")


def copied(values: _Tree) -> _Tree:
    """Copies the plain tensors in a tree, keeping their strides, alignment and aliasing."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            return tensor
        if tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return tensor
        storage = tensor.untyped_storage()
        if storage._cdata not in storages:
            storages[storage._cdata] = storage.clone()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(storages[storage._cdata], *layout)

    return tree_map_only(torch.Tensor, copy, values)  # type: ignore[no-any-return]
