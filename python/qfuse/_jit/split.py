"""Cuts a tape into the graphs that are run: the forward pass and, if there is one, the backward."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from qfuse._graph.harmless import is_harmless
from qfuse._graph.nodes import ancestors, is_op, is_tensor, op_name, tensors_of
from qfuse._graph.recorder import Expectation
from qfuse._torch.graphs import add_node
from qfuse._torch.ops import OpOverload, schema_of


def has_effect(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return isinstance(op, Expectation) or "." in getattr(op, "__name__", "")
    acts = schema_of(op).is_mutable or not schema_of(op).returns or op.namespace != "aten"
    return acts or draws(node)


def draws(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def extract(
    whole: fx.Graph,
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node | None],
    effects: Iterable[fx.Node] = (),
) -> fx.Graph:
    """The part of a graph that gives these outputs from these inputs."""
    graph = fx.Graph()
    needed = ancestors([*filter(None, outputs), *effects], set(inputs).__contains__)
    images: dict[fx.Node, fx.Node] = {}
    for node in inputs:
        images[node] = graph.placeholder(node.name)
        images[node].meta.update(node.meta)
    for node in whole.nodes:
        if node in needed and node not in images:
            args, kwargs = fx.map_arg((node.args, node.kwargs), images.__getitem__)
            images[node] = add_node(graph, node.op, node.target, args, kwargs, node.name)
            images[node].meta.update(node.meta)
    graph.output([node and images[node] for node in outputs])
    return graph


def unread_ops_that_may_raise(
    graph: fx.Graph, among: set[fx.Node], roots: Iterable[fx.Node]
) -> list[fx.Node]:
    """Those that the roots don't need. They are marked for PyTorch to run all the same."""
    needed = ancestors(roots)
    unread = (node for node in graph.nodes if node in among and node not in needed and is_op(node))
    found = [node for node in unread if not _is_harmless(node)]
    for node in found:
        node.meta["must_run"] = True
    return found


def _is_harmless(node: fx.Node) -> bool:
    gives_floats = all(tensor.dtype.is_floating_point for tensor in tensors_of(node))
    return is_harmless(op_name(node).rpartition(".")[2], gives_floats)


def pruned(whole: fx.Graph, present: tuple[bool, ...]) -> fx.Graph:
    """The graph without what only unused results lead to. Zeros there could meet an infinity."""
    inputs, outputs = whole.find_nodes(op="placeholder"), whole.output_node().args[0]
    graph = extract(whole, inputs, outputs)  # type: ignore[arg-type]
    inputs = graph.find_nodes(op="placeholder")
    flows = dict(zip(inputs[-len(present) :], present, strict=True))
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        sources = [source for source in node.all_input_nodes if source in flows]
        live = [source for source in sources if flows[source]]
        if sources:
            flows[node] = bool(live)
        if not live or live == sources:
            continue
        if (
            node.target is torch.ops.aten.add.Tensor
            and not node.kwargs
            and tensors_of(live[0]) == tensors_of(node)
        ):
            node.replace_all_uses_with(live[0])
            continue
        for source in (source for source in sources if source not in live and is_tensor(source)):
            (like,) = tensors_of(source)
            with graph.inserting_before(node):
                placement: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
                zeros = graph.call_function(torch.ops.aten.zeros.default, (like.shape,), placement)
            zeros.meta["val"] = like
            node.replace_input_with(source, zeros)
    results: Any = graph.output_node().args[0]
    effects = [n for n in graph.nodes if n.meta.get("has_effect") and flows.get(n, True)]
    kept = [node for node in inputs if flows.get(node, True)]
    return extract(graph, kept, [n if flows.get(n, True) else None for n in results], effects)
