"""The back end that `torch.compile(fn, backend="qfuse")` finds through its entry point."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from qfuse._base.report import GraphBreak, SourceLine
from qfuse._dynamo import capture, routing, shortcut
from qfuse._graph.limits import current_line
from qfuse._graph.nodes import PLAIN, source_line
from qfuse._jit.cache import Cache
from qfuse._runtime import cuda_graphs
from qfuse._runtime.observer import OBSERVER
from qfuse._runtime.overlap import is_skewed, overlaps
from qfuse._runtime.program import COMPILE_MODES, Program, check_mode
from qfuse._runtime.second_order import refuse_through
from qfuse._torch.autograd import dual_level
from qfuse._torch.dynamo import TracingContext, aot_autograd, floats_as_numbers
from qfuse._torch.modes import dispatch_modes, without_top_dispatch_mode
from qfuse._torch.tensors import base_of, set_versions, version_of

_NO_SECOND = (
    "qfuse has no second derivative through torch.compile. Call the function uncompiled for that"
)


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo captured. Its regions are planned when they first run."""
    check_mode(mode, COMPILE_MODES)
    if options:
        raise ValueError(f"qfuse takes no options, but was given {', '.join(map(repr, options))}")
    breaks = graph_breaks([getattr(module, "compile_subgraph_reason", None)])
    capture.retrace_if_rewritten(module)
    routing.drop_idle_dropout(module)
    recorded = functools.cache(lambda: _through_recorder(module, mode))
    if routing.needs_recorder(module):
        return recorded()
    counts = routing.written_inputs(module)
    try:
        compiled, writes = _through_aot(module, example_inputs, mode, breaks)
    except RuntimeError as error:
        # Eager minds a write to a saved tensor only if the backward pass is run.
        if "modified by an inplace operation" not in str(error):
            raise
        return recorded()
    if routing.has_fixed_zero(module):
        return recorded()
    tensors = [n for n, x in enumerate(example_inputs) if _has_memory(x)]
    written = [n for n in counts if writes and n in tensors]
    counted = [n for n in written if counts[n] and set_versions]
    trained = [n for n, x in enumerate(example_inputs) if getattr(x, "requires_grad", False)]
    trained *= torch.is_grad_enabled()

    def run(*args: Any) -> Any:
        # AOTAutograd has made the graph's writes functional, and knows nothing of tangents.
        is_unlike_new = written and (
            overlaps(args, written, tensors) or any(is_skewed(args[n]) for n in written)
        )
        if dual_level() >= 0 or is_unlike_new:
            return recorded()(*args)
        versions = {
            n: version_of(args[n]) + counts[n] for n in counted if not args[n].is_inference()
        }
        results = compiled(*args)
        if versions:
            set_versions([args[n] for n in versions], [*versions.values()])
        if trained and (node := _compiled_node(results)):
            refuse_through(node, [args[n] for n in trained], _NO_SECOND)
        return results

    return run


def _has_memory(value: Any) -> bool:
    return type(value) in PLAIN and value.layout == torch.strided and not value.is_nested


def _compiled_node(results: Sequence[Any]) -> Any:
    """The node that AOTAutograd has put in autograd's graph, perhaps behind a view."""
    for result in (x for x in results if isinstance(x, torch.Tensor) and x.requires_grad):
        node = (result if (base := base_of(result)) is None else base).grad_fn
        if node is not None and node.name() == "CompiledFunctionBackward":
            return node
    return None


def _through_recorder(module: GraphModule, mode: str) -> Callable[..., Any]:
    # Dynamo's module writes its `forward` when that or its code is first asked for.
    _ = module.code
    cache, nodes = Cache(module.forward, mode == "fast"), {n.name: n for n in module.graph.nodes}

    def line() -> SourceLine | None:
        """Each line of the graph's code is a node's, which knows the user's line."""
        here = current_line()
        node = (
            nodes.get(here.text.partition(" ")[0]) if here and here.file.startswith("<") else None
        )
        return source_line(node) if node else here

    cache.name, cache.line, cache.warns = "graph", line, False

    def run(*args: Any) -> Any:
        observer = OBSERVER.get()
        if observer is None or dispatch_modes() != [observer.mode]:
            return cache.traces.call(args, {})
        # Under any mode the graph would run eagerly.
        with without_top_dispatch_mode():
            return cache.traces.call(args, {})

    return run


def _through_aot(
    module: GraphModule, example_inputs: Sequence[Any], mode: str, breaks: list[GraphBreak]
) -> tuple[Callable[..., Any], bool]:
    """Also gives whether it may write to an input."""
    # What AOTAutograd has found of the graph, and the program if it needs no gradients.
    traced: Any = None
    sole: Program | None = None

    def build(graph: GraphModule, _inputs: Sequence[Any], inference: bool = False) -> Any:
        nonlocal traced, sole
        context = TracingContext.try_get()
        traced = traced or (context and context.fw_metadata)
        attributes = graph.graph.find_nodes(op="get_attr", sort=False)
        constants = {node.target: operator.attrgetter(node.target)(graph) for node in attributes}
        if inference:
            capture.return_inputs_themselves(graph.graph)
        program = Program(graph.graph, constants, fast=mode == "fast")
        program.graph_breaks = breaks
        if mode == "reduce-overhead" and cuda_graphs.is_capturable(graph.graph):
            return cuda_graphs.Graphed(program, graph.graph)
        sole = program if inference else sole
        return program

    # There is no table of decompositions, since PyTorch's change bits.
    trace = aot_autograd(
        fw_compiler=build,
        inference_compiler=functools.partial(build, inference=True),
        partition_fn=capture.partition,
        keep_inference_input_mutations=True,
    )
    # A float that became a 0-d tensor would be rounded to f32 before CUDA takes its reciprocal.
    with floats_as_numbers():
        compiled = trace(module, example_inputs)
    if not traced or any(each.mutates_data for each in traced.input_info):
        return compiled, True
    return shortcut.shortened(compiled, module, sole, traced) if sole else compiled, False


def graph_breaks(reasons: Sequence[Any]) -> list[GraphBreak]:
    """Those of Dynamo's reasons for ending a graph that are breaks."""
    found = []
    for each in (each for each in reasons if each is not None and each.graph_break):
        frames = (frame for frame in reversed(each.user_stack) if frame.lineno is not None)
        lines = (SourceLine(file=f.filename, line=f.lineno, text=f.line or "") for f in frames)
        reason = each.reason.strip().partition("\n")[0]
        found.append(GraphBreak(source_line=next(lines, None), reason=reason))
    return found
