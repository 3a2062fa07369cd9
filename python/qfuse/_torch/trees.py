"""Nested tuples, lists and dicts, taken apart as PyTorch does it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils import _pytree

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
tree_structure = _pytree.tree_structure
tree_unflatten = _pytree.tree_unflatten


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def tensors_among(arguments: Iterable[Any]) -> list[Tensor]:
    """As `tensors_in`, and quicker, for an op's arguments: these nest no deeper than a list."""
    lists = (each if isinstance(each, list | tuple) else (each,) for each in arguments)
    return [x for each in lists for x in each if isinstance(x, Tensor)]
