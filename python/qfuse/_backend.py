"""The back end that `torch.compile(fn, backend="qfuse")` finds through its entry point."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule

from qfuse import _capture, _cuda_graphs, _overlap, _program, _shortcut
from qfuse._report import GraphBreak, SourceLine

MODES = (*_program.MODES, "reduce-overhead")


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo captured. Its regions are planned when they first run."""
    _program.check_mode(mode, MODES)
    if options:
        raise ValueError(f"qfuse takes no options, but was given {', '.join(map(repr, options))}")
    breaks = graph_breaks([getattr(module, "compile_subgraph_reason", None)])
    # What AOTAutograd has found of the graph, and the program if it needs no gradients.
    traced: Any = None
    sole: _program.Program | None = None

    def build(graph: GraphModule, _inputs: Sequence[Any], inference: bool = False) -> Any:
        nonlocal traced, sole
        context = TracingContext.try_get()
        traced = traced or (context and context.fw_metadata)
        attributes = graph.graph.find_nodes(op="get_attr", sort=False)
        constants = {node.target: operator.attrgetter(node.target)(graph) for node in attributes}
        program = _program.Program(graph.graph, constants, fast=mode == "fast")
        program.graph_breaks = breaks
        if mode == "reduce-overhead" and _cuda_graphs.is_capturable(program.graph, program.unfused):
            return _cuda_graphs.Graphed(program, program.graph)
        sole = program if inference else sole
        return program

    # There is no table of decompositions, since PyTorch's change bits.
    trace = aot_autograd(
        fw_compiler=build,
        inference_compiler=functools.partial(build, inference=True),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    _capture.retrace_if_rewritten(module)
    with _capture.faithful_tracing():
        compiled = trace(module, example_inputs)
    if not traced or any(each.mutates_data for each in traced.input_info):
        return _overlap.guarded(compiled, module, example_inputs)
    return _shortcut.shortened(compiled, module, sole, traced) if sole else compiled


def graph_breaks(reasons: Sequence[Any]) -> list[GraphBreak]:
    """Those of Dynamo's reasons for ending a graph that are breaks."""
    found = []
    for each in (each for each in reasons if each is not None and each.graph_break):
        frames = (frame for frame in reversed(each.user_stack) if frame.lineno is not None)
        lines = (SourceLine(file=f.filename, line=f.lineno, text=f.line or "") for f in frames)
        reason = each.reason.strip().partition("\n")[0]
        found.append(GraphBreak(source_line=next(lines, None), reason=reason))
    return found
