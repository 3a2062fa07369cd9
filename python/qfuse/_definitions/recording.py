"""Traces a user's definition, which may be any PyTorch, to a functional ATen graph.

Fixed sizes are traced on real tensors, as `jit` does, since fake ones would import Dynamo. Symbolic
sizes are traced on the graph's own fake tensors, so a decision on one becomes a guard of Dynamo's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from qfuse._definitions.check import plainly
from qfuse._graph.nodes import Traced, is_check
from qfuse._graph.registry import Function
from qfuse._torch.dialect import really_running

aten = torch.ops.aten
# The most elements of a `torch.tensor(...)` that are written out as numbers.
_LONGEST_LITERAL = 64
_OUTSIDE = "it reads a tensor that isn't one of its arguments"


def record_fixed(fn: Function, operands: Sequence[Any]) -> Graph:
    """`operands` are numbers and `Traced` tensors."""
    # That package depends on this one.
    from qfuse._jit.rehearsal import rehearse

    with plainly():
        tape = rehearse(fn, [_ones(x) if isinstance(x, Traced) else x for x in operands])
    if len(tape.graph.find_nodes(op="placeholder")) > len(operands):
        raise ValueError(_OUTSIDE)
    attributes = tape.graph.find_nodes(op="get_attr", sort=False)
    return _tidied(tape.graph, {node: tape.constants[str(node.target)] for node in attributes})


def record_symbolic(fn: Function, operands: Sequence[Any]) -> Graph:
    """`operands` are fake tensors of one mode, and symbolic numbers."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = next(x.fake_mode for x in operands if isinstance(x, FakeTensor))
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        inputs = [x.detach() if isinstance(x, Tensor) else x for x in operands]
        module = make_fx(torch.func.functionalize(fn))(*inputs)
    attributes = module.graph.find_nodes(op="get_attr", sort=False)
    return _tidied(module.graph, {node: getattr(module, str(node.target)) for node in attributes})


def _ones(like: Traced) -> Tensor:
    strides = like.strides or []
    extent = 1 + sum(
        max(size - 1, 0) * step for size, step in zip(like.shape, strides, strict=True)
    )
    return torch.ones(extent, dtype=like.dtype, device=like.device).as_strided(like.shape, strides)


def _tidied(graph: Graph, constants: dict[Node, Tensor]) -> Graph:
    """Drops unread calls, and writes out each `torch.tensor(...)`. Other tensors might change."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not is_check(node):
            graph.erase_node(node)
    for source, constant in constants.items():
        for node in list(source.users):
            if node.target not in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
                raise ValueError(_OUTSIDE)
            if not 0 < constant.numel() <= _LONGEST_LITERAL:
                raise ValueError(f"it makes a tensor of over {_LONGEST_LITERAL} numbers, or none")
            _spell(graph, node, constant)
        graph.erase_node(source)
    return graph


def _spell(graph: Graph, node: Node, constant: Tensor) -> None:
    with really_running():
        numbers = constant.flatten().tolist()
    with graph.inserting_before(node):
        kwargs: dict[str, Any] = {"dtype": constant.dtype}
        parts = [graph.call_function(aten.full.default, ([1], n), kwargs) for n in numbers]
        joined = graph.call_function(aten.cat.default, (parts,)) if parts[1:] else parts[0]
    node.target, node.args = aten.view.default, (joined, [*constant.shape])
