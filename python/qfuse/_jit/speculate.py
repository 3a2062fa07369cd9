"""Records a call's backward pass straight after its forward pass, before anyone has asked for it.

So it must leave nothing behind. It is stopped short of any effect that can't be undone.
"""

import gc
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from qfuse import _native
from qfuse._graph.limits import Obstacle, Unrecordable
from qfuse._graph.nodes import op_name, tensors_of
from qfuse._graph.recorder import Expectation, Recorder
from qfuse._graph.tape import Storage
from qfuse._jit import backward
from qfuse._jit.passes import Backward, RecordedStage
from qfuse._jit.split import has_effect
from qfuse._jit.state import State
from qfuse._jit.watch import Watcher, run_watched
from qfuse._torch.autograd import skips_gradients
from qfuse._torch.modes import without_autocast

# A custom backward that names one of these may build another graph than its ops would.
_STEERS_AUTOGRAD = frozenset("apply no_grad enable_grad set_grad_enabled is_grad_enabled".split())
_IGNORES_VALUES = ("_like", ".detach", ".new_zeros", ".new_ones", ".new_full", ".new_empty")


class Speculation:
    def __init__(
        self, recorder: Recorder, state: State, outputs: list[Tensor], first_node: int
    ) -> None:
        """`state` is the forward pass's, and `first_node` autograd's sequence number at its
        start."""
        self._recorder, self._tape, self._first_node = recorder, recorder.tape, first_node
        self._outputs = {n: x for n, x in enumerate(outputs) if x.grad_fn is not None}
        self._forward_state = state
        self._number_of = backward.numbering(state.tensors.values())
        nodes = backward.custom_nodes(self._outputs.values(), first_node, self._number_of)
        held = {id(x): x for node in nodes for x in _outer_objects([vars(node)], state)}.values()
        # The objects from outside that a custom backward can find in its `ctx`.
        self.roots = [x for x in held if isinstance(state.source_of(x), int)]
        # What the custom backwards read, if there are any.
        self.state = State(self.roots, self._refuse) if nodes else None
        self._fixed = [
            *map(type, nodes),
            *(x for x in held if isinstance(state.source_of(x), tuple)),
        ]
        self._in_custom: set[fx.Node] = set()
        self._saved: set[Storage] = set()

    def record(self, forward: set[fx.Node], add_up: bool) -> Backward:
        """Adds to `forward` the nodes that it needs there."""
        recorder, tape = self._recorder, self._tape
        storages = [tape.value(x).storage for x in self._outputs.values()]
        if len({*storages}) < len(storages):
            raise Unrecordable("it returns views of one tensor that need gradients")
        if skips_gradients():
            raise Unrecordable("it is first called inside `autograd.grad`", passing=True)
        aliases = tape.alias_inputs()
        forward.update(aliases)
        stages = self._stages(add_up)
        later = [node for node in tape.graph.nodes if node not in forward]
        if read := next((n.target for n in later if isinstance(n.target, Expectation)), None):
            raise Unrecordable("its backward pass reads a tensor's value", read.line)
        inputs = {storage.node: self._kept_for(storage) for storage in tape.inputs}
        curved = _dependents(tape.graph, recorder.differentiable, forward)
        is_steered = self.state is not None and not _STEERS_AUTOGRAD.isdisjoint(self.state.names)
        for stage in stages:
            stage.is_linear = not is_steered and all(n not in curved for _, n in stage.grads)
        return Backward(stages, inputs)

    def _stages(self, add_up: bool) -> list[RecordedStage]:
        """Each has the nodes from one result's back to the next earlier result's, as the engine
        goes."""
        tape, results = self._tape, {backward.edge_of(x): n for n, x in self._outputs.items()}
        tops = sorted({node for node, _ in results}, key=self._number_of)
        firsts = [self._first_node, *(self._number_of(node) + 1 for node in tops[:-1])]
        # For each edge that a gradient is yet to go along, a tensor like that gradient.
        waiting = {edge: self._outputs[n] for edge, n in results.items()}
        recorded = []
        for top, first in reversed([*zip(tops, firsts, strict=True)]):
            edges = [edge for edge in waiting if self._number_of(edge[0]) >= first]
            tangents = {edge: torch.zeros_like(waiting.pop(edge)) for edge in edges}
            given = [
                tape.own(x, tape.graph.placeholder("tangent")).storage.node
                for x in tangents.values()
            ]
            found = self._propagate(tangents, first, add_up)
            waiting = dict(found) | waiting
            effects = [*filter(has_effect, _nodes_after(given[-1]))]
            stage = RecordedStage(
                [*zip(given, map(results.get, edges), strict=True)],
                [],
                effects,
                True,
                backward.is_custom(top),
            )
            recorded.append((stage, edges, [(edge, tape.nodes_for(grad)) for edge, grad in found]))
        recorded.reverse()
        outers = (storage.outer for storage in tape.inputs)
        places = [
            backward.edge_of(x) if x is not None and x.requires_grad else None for x in outers
        ]
        places += [edge for _, edges, _ in recorded for edge in edges]
        for stage, _, grads in recorded:
            if any(edge not in places for edge, _ in grads):
                raise Unrecordable("a gradient goes to a tensor that none of its ops reads")
            stage.grads = [(places.index(edge), node) for edge, node in grads]
        return [stage for stage, _, _ in recorded]

    def finish(self) -> _native.Guards | None:
        """The guards on what the custom backwards read."""
        if self.state is None:
            return None
        guards = self.state.guards()
        # It refers back to this, and the cycle would keep the call's tensors alive.
        vars(self.state).clear()
        return guards

    def _propagate(self, tangents: dict[backward.Edge, Tensor], first: int, add_up: bool) -> Any:
        recorder = self._recorder
        rewinds, touched = recorder.rewinds, recorder.touched
        recorder.rewinds, recorder.touched, recorder.is_speculative = {}, set(), True
        try:
            for state in [self.state, self._forward_state] if self.state else []:
                for fixed in self._fixed:
                    state.reach(fixed)
            with torch.no_grad(), without_autocast(), recorder.seeing_ops():
                found = backward.propagate(
                    tangents, first, self._number_of, add_up, self._run_custom
                )
            if self.state:
                self._check(self.state)
        except Exception as error:  # The caller may never ask for this backward pass.
            if not recorder.obstacle:
                raise Unrecordable(f"its backward pass can't be recorded ({error})") from None
        finally:
            for generator, seed in recorder.rewinds.values():
                generator.set_state(seed)
            for change in self.state.snapshots.changes() if self.state else ():
                change.undo()
            recorder.touched |= touched
            recorder.rewinds, recorder.is_speculative = rewinds, False
        if obstacle := recorder.obstacle:
            raise Unrecordable(f"in its backward pass {obstacle.reason}", obstacle.line)
        return found

    def _run_custom(self, node: Any, tangents: list[Tensor | None]) -> Any:
        assert self.state is not None
        if len(tangents) > 1 and "set_materialize_grads" in self._forward_state.names:
            self._refuse("it may ask which of its results were used")
        last = next(iter(reversed(self._tape.graph.nodes)))
        with self._recorder.seeing_functions(), Watcher(self.state, self._forward_state).watching():
            results = run_watched(node.apply, tangents, {})
        self._in_custom.update(_nodes_after(last))
        self._saved.update(self._tape.value(x).storage for x in node.saved_tensors if x is not None)
        return results

    def _check(self, state: State) -> None:
        # `no_grad` names the first of these itself.
        if ("is_grad_enabled" in state.names) > ("no_grad" in state.names):
            self._refuse("it asks whether a graph is being built")
        if not state.names.isdisjoint(["is_contiguous", "stride"]):
            self._refuse("it asks for a gradient's layout")
        if state.snapshots.changes():
            self._refuse("it changes Python's state")
        if not self._recorder.touched.isdisjoint(state.tensors):
            self._refuse("it reads a tensor from Python's state")
        state.snapshots.check_repeatable()

    def _refuse(self, reason: str) -> None:
        self._recorder.refuse(Obstacle(reason, self._tape.line()))

    def _kept_for(self, storage: Storage) -> fx.Node:
        """Autograd checks the version of a tensor that was saved, but not of one put on `ctx`."""
        assert storage.entry is not None
        readers = storage.node.users.keys()
        if storage in self._saved or not readers or not readers <= self._in_custom:
            return storage.entry
        return self._tape.emit(data, [storage.entry], result=storage.node.meta["val"])


def data(tensor: Tensor) -> Tensor:
    """It has a version counter of its own."""
    return tensor.data


def _nodes_after(node: fx.Node) -> Iterator[fx.Node]:
    while (node := node.next).op != "root":
        yield node


def _outer_objects(fresh: Sequence[Any], state: State) -> Iterator[Any]:
    """What objects that the call has made refer to, of those that were there before it."""
    waiting, seen = [*fresh], set()
    while waiting:
        if id(value := waiting.pop()) in seen or isinstance(value, Tensor):
            continue
        seen.add(id(value))
        if state.source_of(value) is not None:
            yield value
        elif isinstance(value, types.FunctionType):
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif not isinstance(value, type | types.ModuleType):
            waiting += gc.get_referents(value)


def _dependents(graph: fx.Graph, roots: set[fx.Node], forward: set[fx.Node]) -> set[fx.Node]:
    """The roots, and the backward nodes that have a derivative with respect to them."""
    found = set(roots)
    for node in (node for node in graph.nodes if node not in forward):
        is_float = any(t.dtype.is_floating_point or t.dtype.is_complex for t in tensors_of(node))
        if (
            is_float
            and not found.isdisjoint(node.all_input_nodes)
            and not op_name(node).endswith(_IGNORES_VALUES)
        ):
            found.add(node)
    return found
