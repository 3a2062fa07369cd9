"""Takes the float sums out of the learnable ops' gradients, so that only they stay in PyTorch."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from qfuse._definitions.check import trusted
from qfuse._definitions.expansion import Part, symbols_for
from qfuse._definitions.learnable import Gradients
from qfuse._graph.nodes import op_name, tensors_of
from qfuse._graph.registry import bound, definition_of
from qfuse._tracer import Tape

aten = torch.ops.aten
_OPS = (
    aten._fake_quantize_learnable_per_tensor_affine_backward.default,
    aten._fake_quantize_learnable_per_channel_affine_backward.default,
)


def split_sums(graph: Graph) -> None:
    for node in [node for op in _OPS for node in graph.find_nodes(op="call_function", target=op)]:
        if all(user.target is operator.getitem for user in node.users):
            _split(graph, node)


def _split(graph: Graph, node: Node) -> None:
    op: Any = node.target
    definition, x = definition_of(op), tensors_of(node.all_input_nodes[0])[0]
    if definition is None or definition.samples is None:
        return
    try:
        args, _ = bound(op, *symbols_for(node, lambda _: 0, Tape(0, x.device, trusted)))
        gradients = trusted(op, definition, args, {})
    except ValueError:  # The op is declined again later, and the reason is reported then.
        return
    if not isinstance(gradients, Gradients) or gradients.terms(*args) is NotImplemented:
        return
    dims, dtype = gradients.summed(*args)
    first, total, _ = tensors_of(node)
    term, total = first._replace(dtype=torch.float32), total._replace(dtype=torch.float32)

    def call(target: Any, value: Any, *args: Any, **kwargs: Any) -> Node:
        made = graph.create_node("call_function", target, args, kwargs, node.name)
        made.meta = {
            key: node.meta[key] for key in ("stack_trace", "source_line") if key in node.meta
        }
        made.meta["val"] = value
        return made

    with graph.inserting_before(node):
        first = first._replace(dtype=dtype)
        part, operands = Part(gradients.terms, op_name(node)), bound(op, node.args, node.kwargs)[0]
        terms = call(part, [first, term, term], *operands)
        for user in list(node.users):
            index = user.args[1]
            result = call(operator.getitem, term if index else first, terms, index)
            if index:
                summed = total if gradients.per_channel else total._replace(shape=[], strides=[])
                result = call(aten.sum.dim_IntList, summed, result, dims)
                result = call(aten.view.default, total, result, [-1])
            if index and dtype != torch.float32:
                narrowed = total._replace(dtype=dtype)
                result = call(aten._to_copy.default, narrowed, result, dtype=dtype)
            user.replace_all_uses_with(result)
            graph.erase_node(user)
    graph.erase_node(node)
