"""Runs ATen graphs through qfuse with no Dynamo, which would take a hundred times as long."""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from qfuse._runtime.observer import Observer
from qfuse._runtime.program import Program


@dataclass
class Tally(Observer):
    """Notes the fallbacks and counts the regions that ran, without listing their code."""

    regions: int = 0

    def note(self, run, nodes):
        self.regions += 1


def traced(fn, *args, fast=False):
    """`fn` compiled for these tensors. Its results come as a flat list."""
    module = make_fx(lambda *args: tree_leaves(fn(*args)))(*args)
    if any(str(node.target).startswith("aten.add_.") for node in module.graph.nodes):
        # On a CPU, `rms_norm` is made of other ops, and one of them writes in place.
        module = make_fx(torch.func.functionalize(module))(*args)
    program = Program(module.graph, vars(module) | dict(module.named_buffers()), fast)
    return lambda *args: program(list(args))


def one_op(op, args, kwargs, result):
    """The program for one call whose eager result is known, its inputs and its results.

    A view is followed by a copy, since by itself it would run no kernel.
    """
    graph, inputs = Graph(), []

    def node(made, value):
        made.meta["val"] = value
        return made

    def given(tensor):
        inputs.append(tensor)
        return node(graph.placeholder(f"x{len(inputs)}"), tensor)

    call = node(
        graph.call_function(op, *tree_map_only(torch.Tensor, given, (args, kwargs))), result
    )
    results = [call]
    if isinstance(result, tuple | list):
        results = [
            node(graph.call_function(operator.getitem, (call, n)), item)
            for n, item in enumerate(result)
        ]
    if op.is_view or op is torch.ops.aten._unsafe_view.default:
        clone = torch.ops.aten.clone.default
        results = [node(graph.call_function(clone, (x,)), clone(x.meta["val"])) for x in results]
    graph.output(tuple(results))
    return Program(graph, {}, fast=False), inputs, [x.meta["val"] for x in results]
