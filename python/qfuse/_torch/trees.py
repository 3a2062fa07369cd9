"""Nested tuples, lists and dicts, taken apart as PyTorch does it."""

from typing import Any

from torch import Tensor
from torch.utils import _pytree

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
tree_structure = _pytree.tree_structure
tree_unflatten = _pytree.tree_unflatten


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
