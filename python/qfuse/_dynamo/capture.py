"""Keeps capture faithful: Dynamo and AOTAutograd rewrite a few ops into others with other bits."""

import contextlib
import operator
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from qfuse._graph.nodes import is_tensor, owner_of, tensors_of, viewed
from qfuse._jit.split import ancestors

_TENSORIFY = "TENSORIFY_PYTHON_SCALARS"


_retracing = False


def retrace_if_rewritten(module: GraphModule) -> None:
    """Has Dynamo trace again, without its decompositions, if it may have used one.

    It splits `add_(alpha=)`, `addcmul_` and `addcdiv_` before any back end is called, into ops that
    can't be told from a user's own. The setting is back as it was once the new graph arrives.
    """
    global _retracing
    config: Any = torch._dynamo.config
    if _retracing:
        _retracing, config.enable_dynamo_decompositions = False, True
    elif config.enable_dynamo_decompositions:
        graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
        if any(_may_be_rewritten(node) for graph in graphs for node in graph.nodes):
            _retracing, config.enable_dynamo_decompositions = True, False
            # No other restart passes through a back end.
            raise TensorifyScalarRestartAnalysis


def _may_be_rewritten(node: Node) -> bool:
    if node.op == "call_method" and node.target == "add_":
        return getattr(node.args[-1], "target", None) in (torch.mul, operator.mul)
    return node.op == "call_function" and str(node.target).startswith("prims.fma")


@contextlib.contextmanager
def floats_as_numbers() -> Iterator[None]:
    """A float that became a 0-d tensor would be rounded to f32 before CUDA takes its reciprocal.

    Dynamo holds its compile lock meanwhile, so no other compilation sees this change.
    """
    setting = os.environ.get(_TENSORIFY)
    try:
        os.environ[_TENSORIFY] = "0"
        yield
    finally:
        os.environ.pop(_TENSORIFY, None)
        os.environ.update({} if setting is None else {_TENSORIFY: setting})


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
    forward, backward = min_cut_rematerialization_partition(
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
