"""Keeps capture faithful: Dynamo and AOTAutograd rewrite a few ops into others with other bits."""

import contextlib
import operator
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from qfuse._graph.nodes import ancestors, is_tensor, owner_of, tensors_of, viewed
from qfuse._torch import dynamo
from qfuse._torch.config import patched_in_thread
from qfuse._torch.trees import tree_leaves

# While Dynamo traces a frame again, this holds the change to its settings.
_RETRACING: ContextVar[contextlib.ExitStack | None] = ContextVar("retracing", default=None)


def retrace_if_rewritten(module: GraphModule) -> None:
    """Has Dynamo trace again, without its decompositions, if it may have used one.

    It splits `add_(alpha=)`, `addcmul_` and `addcdiv_` before any back end is called, into ops that
    can't be told from a user's own. The setting is back as it was once the new graph arrives.
    """
    if retracing := _RETRACING.get():
        _RETRACING.set(None)
        retracing.close()
    elif dynamo.config.enable_dynamo_decompositions:
        graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
        if any(_may_be_rewritten(node) for graph in graphs for node in graph.nodes):
            _RETRACING.set(retracing := contextlib.ExitStack())
            patch = patched_in_thread(dynamo.config, enable_dynamo_decompositions=False)
            retracing.enter_context(patch)
            raise dynamo.Restart


def _may_be_rewritten(node: Node) -> bool:
    if node.op == "call_method" and node.target == "add_":
        return getattr(node.args[-1], "target", None) in (torch.mul, operator.mul)
    return node.op == "call_function" and str(node.target).startswith("prims.fma")


def return_inputs_themselves(graph: Graph) -> None:
    """Has a result that is a written input, or a view of one, taken from that input. AOTAutograd
    gives the input's new value there, which would then need memory of its own."""
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    pairs: list[Any] = [node.args[:2] for node in writes]
    images = {
        new: old
        for old, new in pairs
        if new.op != "placeholder" and tensors_of(new) == tensors_of(old)
    }
    output = graph.output_node()

    def image(node: Node) -> Node:
        if node not in images and (source := viewed(node)) and image(source) is not source:
            with graph.inserting_before(output):
                images[node] = graph.node_copy(node, lambda x: images.get(x, x))
        return images.get(node, node)  # type: ignore[no-any-return]

    if images:
        output.args = map_arg(output.args, image)
        for node in reversed(graph.nodes):
            if viewed(node) and not node.users:
                graph.erase_node(node)


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """PyTorch's cut, which may compute again from an input. Where eager wouldn't have saved that
    input, the caller may change it before the backward pass, so a copy is saved."""
    results = tree_leaves(joint.graph.output_node().args)[:num_fwd_outputs]
    first = ancestors(node for node in results if isinstance(node, Node))
    readers = (
        node
        for node in joint.graph.nodes
        # A checkpoint has saved its own inputs.
        if node.meta.get("ac_graph_id") is not None
        or (node not in first and not viewed(node) and _reads_values(node))
    )
    eagers = {owner_of(source).name for node in readers for source in node.all_input_nodes}
    forward, backward = dynamo.min_cut_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
    )
    output = forward.graph.output_node()
    kept: list[Any] = [*output.args[0]]  # type: ignore[misc]
    for n, node in enumerate(kept[num_fwd_outputs:], num_fwd_outputs):
        if (
            is_tensor(node)
            and (owner := owner_of(node)).op == "placeholder"
            and owner.name not in eagers
        ):
            with forward.graph.inserting_after(node):
                kept[n] = forward.graph.call_function(torch.ops.aten.clone.default, (node,))
            kept[n].meta.update(node.meta, val=node.meta["val"].clone())
    output.args = (tuple(kept),)
    forward.recompile()
    return forward, backward


def _reads_values(node: Node) -> bool:
    return (
        node.op == "call_function"
        and node.target is not torch.ops.aten.copy_.default
        and bool(tensors_of(node))
    )
