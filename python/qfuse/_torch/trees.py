"""Nested tuples, lists and dicts, taken apart as PyTorch does it."""

from torch.utils import _pytree

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
tree_structure = _pytree.tree_structure
tree_unflatten = _pytree.tree_unflatten
