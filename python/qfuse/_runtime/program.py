"""An ATen graph as a callable: fused regions, with PyTorch's own ops between them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch.fx import Graph, Node

from qfuse import _native
from qfuse._base.errors import describe
from qfuse._base.report import GraphBreak
from qfuse._graph.typed import typed
from qfuse._runtime.host import Host

MODES = ("default", "fast")
COMPILE_MODES = (*MODES, "reduce-overhead")


def check_mode(mode: str, modes: Sequence[str] = MODES) -> None:
    if mode not in modes:
        raise ValueError(f"qfuse has no mode {mode!r}: choose one of {', '.join(map(repr, modes))}")


def unfusable(graph: Graph, constants: Mapping[Any, Any], fast: bool) -> set[Node]:
    """The calls that can't be fused as they stand."""
    nodes = [*graph.nodes]
    return {nodes[position] for position in typed(nodes, constants).survey(Host(fast))}


class Unfused(NamedTuple):
    """A call that PyTorch runs."""

    op: Any
    name: str
    # The node that it is, or that a rewrite has made it from.
    origin: Node
    reason: str
    # Whether it takes a kernel, as a view or arithmetic on sizes doesn't.
    is_work: bool


class Program(_native.Executor):
    """A function of the list of the graph's inputs."""

    def __new__(cls, graph: Graph, constants: Mapping[Any, Any], fast: bool) -> Self:
        # A wrong setting is the user's error, and no fault.
        _native.check_settings()
        calls, host = typed(graph.nodes, constants), Host(fast)
        try:
            return super().__new__(cls, calls, host)
        except Exception as error:
            if _native.is_strict():
                raise
            is_panic = isinstance(error, _native.Fault)
            reason = str(error) if is_panic else f"a fault in the compiler: {describe(error)}"
            host.report("a graph", reason)
            return super().__new__(cls, calls, host, reason)

    def __init__(self, graph: Graph, constants: Mapping[Any, Any], fast: bool) -> None:
        # This has AOTAutograd pass the inputs as one list. Its wrappers copy only instance fields.
        self._boxed_call = True
        self.nodes: list[Node] = [*graph.nodes]
        self.graph_breaks: list[GraphBreak] = []
        self.unfused = [
            Unfused(op, name, self.nodes[origin], *rest)
            for op, name, origin, *rest in self.unfused_calls()
        ]
