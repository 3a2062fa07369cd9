"""One eager call, recorded as an ATen graph, which can be made again from the same state."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from qfuse._graph.limits import Unrecordable
from qfuse._graph.nodes import ancestors, source_line
from qfuse._graph.recorder import Recorder
from qfuse._graph.tape import backup_of, restore
from qfuse._graph.typed import Values, number_in, run_in_pytorch
from qfuse._jit.state import State
from qfuse._jit.watch import Watcher, run_watched
from qfuse._torch.compare import parts_of
from qfuse._torch.copies import copied
from qfuse._torch.trees import tensors_in, tree_leaves, tree_map_only

Call = tuple[tuple[Any, ...], dict[str, Any]]


def _seeded(fn: Callable[..., Any], call: Call) -> Any:
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        torch.manual_seed(0)
        return fn(*call[0], **call[1])


class Run:
    def __init__(self, fn: Callable[..., Any], call: Call) -> None:
        self.fn, recorder = fn, Recorder(admit=lambda _tensor: True)
        self.tape = tape = recorder.tape
        state = State([fn], refuse=lambda _reason: None)
        for leaf in tree_leaves(call):
            state.reach(leaf)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if isinstance(fn, fx.GraphModule):
                with recorder.recording():
                    return self._naming_logged_lines(fn)(*args, **kwargs)
            with recorder.recording(), Watcher(state, only_users=True).watching():
                return run_watched(fn, args, kwargs)

        try:
            result = _seeded(watched, call)
            # The call's own results, then each tensor that it writes to.
            written = [s.outer for s in tape.inputs if s.backup and s.outer is not None]
            held = [change.new for change in state.snapshots.changes()]
            tensors = tensors_in(parts_of([result, written, held]))
            self.results: list[fx.Node] = [] if recorder.obstacle else tape.nodes_for(tensors)
        except Unrecordable:
            self.results = []
        finally:
            self.rebound = [*recorder.rebound.values()]
            self.set = state.snapshots.changes()
            self._unbind()
            tape.undo()
        _inline_constants(tape.graph, tape.constants)
        positions = {id(leaf): n for n, leaf in enumerate(tree_leaves(call))}
        self.written = [positions.get(id(tensor), tensor) for tensor in written]

    def _naming_logged_lines(self, fn: fx.GraphModule) -> Callable[..., Any]:
        """A graph's own code is generated, but its nodes know where they came from."""
        tape = self.tape

        class Interpreter(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                tape.line = lambda: source_line(node)
                return super().run_node(node)

        interpreter = Interpreter(fn)
        interpreter.extra_traceback = False
        return interpreter.run

    def _unbind(self) -> None:
        for tensor, old in self.rebound:
            tensor.data = old
        for change in self.set:
            change.undo()

    def again(self, fn: Callable[..., Any], call: Call) -> Any:
        """The result of another function on a copy of the arguments, with what it wrote."""
        call = copied(call)
        leaves = tree_leaves(call)
        written = [leaves[at] if isinstance(at, int) else at for at in self.written]
        before = [*map(backup_of, written)]
        try:
            result = parts_of(_seeded(fn, call))
            held = parts_of([change.read() for change in self.set])
            return tree_map_only(Tensor, torch.clone, (result, written, held))
        finally:
            self._unbind()
            for tensor, backup in zip(written, before, strict=True):
                restore(tensor, backup)

    def values(
        self, roots: Iterable[fx.Node], run: Callable[[fx.Node, Values], None] = run_in_pytorch
    ) -> Values:
        """The value of each node that the roots depend on, in order."""
        needed = ancestors(roots)
        values: Values = {s.entry: s.outer for s in self.tape.inputs if s.entry in needed}

        def evaluate() -> None:
            for node in self.tape.graph.nodes:
                if node in needed and node.op == "get_attr":
                    values[node] = self.tape.constants[node.target]
                elif node in needed and node not in values:
                    run(node, values)

        _seeded(evaluate, ((), {}))
        return values


def _inline_constants(graph: fx.Graph, constants: dict[Any, Any]) -> None:
    """Spells `torch.tensor(3)` as a number, as it is when the graph is compiled."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.lift_fresh_copy.default):
        constant: Any = constants.get(node.all_input_nodes[0].target)
        if (number := number_in(constant)) is not None:
            node.target, node.args = torch.ops.aten.full.default, ([*constant.shape], number)
            node.kwargs = {"dtype": constant.dtype, "device": constant.device}
