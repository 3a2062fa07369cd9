"""FX graphs."""

from typing import Any

from torch import fx


def add_node(graph: fx.Graph, op: str, target: Any, args: Any, kwargs: Any, name: str) -> fx.Node:
    """As `create_node`, which spends most of its time searching the arguments for symbols."""
    node = graph.create_node(op, target, name=name)
    node._update_args_kwargs(args, kwargs)
    return node
