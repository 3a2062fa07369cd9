"""The back end that `torch.compile(fn, backend="qfuse")` finds through its entry point."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from qfuse import _capture, _program


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo captured. Its regions are planned when they first run."""
    _program.check_mode(mode)
    if options:
        raise ValueError(f"qfuse takes no options, but was given {', '.join(options)}")

    def build(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        attributes = graph.graph.find_nodes(op="get_attr", sort=False)
        constants = {node.target: operator.attrgetter(node.target)(graph) for node in attributes}
        return _program.Program(graph.graph, constants, fast=mode == "fast")

    # There is no table of decompositions, since PyTorch's change bits.
    trace = aot_autograd(fw_compiler=build, keep_inference_input_mutations=True)
    _capture.retrace_if_rewritten(module)
    with _capture.faithful_tracing():
        return trace(module, example_inputs)
