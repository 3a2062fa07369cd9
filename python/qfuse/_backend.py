"""The back end that `torch.compile(fn, backend="qfuse")` finds through its entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from qfuse import _capture, _program

MODES = ("default", "fast")


def check_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"qfuse has no mode {mode!r}: choose one of {', '.join(map(repr, MODES))}")


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo captured. Its regions are planned when they first run."""
    check_mode(mode)
    if options:
        raise ValueError(f"qfuse takes no options, but was given {', '.join(options)}")

    def build(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        return _program.Program(graph, fast=mode == "fast")

    # There is no table of decompositions, since PyTorch's change bits.
    trace = aot_autograd(fw_compiler=build, keep_inference_input_mutations=True)
    _capture.retrace_if_rewritten(module)
    with _capture.faithful_tracing():
        return trace(module, example_inputs)
