"""Copies arguments, so that a function that writes to them can be called for a look at it."""

from typing import TypeVar

import torch

from qfuse._torch.tensors import identity_of
from qfuse._torch.trees import tree_map_only

_Tree = TypeVar("_Tree")


def copied(values: _Tree) -> _Tree:
    """Copies the plain tensors in a tree, keeping their strides, alignment and aliasing.

    Those on one storage share a version counter.
    """
    firsts: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            return tensor
        if tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return tensor
        storage = tensor.untyped_storage()
        offset, shape, strides = tensor.storage_offset(), tensor.shape, tensor.stride()
        if (first := firsts.get(identity_of(storage))) is not None:
            retyped = first.as_strided([0], [1], 0).view(tensor.dtype)
            return retyped.as_strided(shape, strides, offset).detach()
        firsts[identity_of(storage)] = tensor.new_empty(0).set_(
            storage.clone(), offset, shape, strides
        )
        return firsts[identity_of(storage)]

    return tree_map_only(torch.Tensor, copy, values)  # type: ignore[no-any-return]
