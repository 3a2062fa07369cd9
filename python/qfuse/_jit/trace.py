"""Records one call, and turns the recording into guards and a replay."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad

from qfuse import _native
from qfuse._fused import FusedRegion, is_strict
from qfuse._jit import backward, split
from qfuse._jit.limits import Obstacle, Unrecordable
from qfuse._jit.recorder import Expectation, Mismatch, Recorder
from qfuse._jit.replay import Gradient, Replay
from qfuse._jit.results import Template, template
from qfuse._jit.state import Place, State
from qfuse._jit.tape import restore
from qfuse._measure.compare import is_identical
from qfuse._nodes import PLAIN
from qfuse._program import Program, survey

_Guard = tuple[str, Any, Any, Any]


@contextlib.contextmanager
def saving_privately() -> Iterator[None]:
    """Hides what eager saves for its backward pass from the caller's hooks.

    Activation checkpointing needs a call to save the same tensors each time that it is made.
    """
    if not has_saving_hooks():
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


def has_saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@dataclass
class Recorded:
    """The call's result, and either a trace for later calls or what stood in the way of one."""

    result: Any
    trace: _native.Trace | None = None
    replay: Replay | None = None
    obstacle: Obstacle | None = None


class Session:
    def __init__(self, fn: Callable[..., Any], key: _native.Key, fast: bool) -> None:
        self.fn, self.key, self.fast = fn, key, fast
        self.state = State([fn, *key.objects])
        self.recorder = Recorder(self._admit)
        self.tape = self.recorder.tape
        # The arguments' tensors and then the state's, in the order that the guards give them.
        self.tensors = key.tensors
        self.arguments = {id(tensor) for tensor in self.tensors}

    def _admit(self, tensor: Tensor) -> bool:
        if self._is_outer(tensor):
            return True
        if type(tensor) not in PLAIN:
            raise Unrecordable(f"it uses a {type(tensor).__name__}", self.tape.line())
        # PyTorch's C++ wraps numbers in tensors without an op.
        if tensor.dim() == 0 and tensor.is_cpu and id(tensor) not in self.recorder.touched:
            return False
        reason = "it uses a tensor that comes from no argument, attribute, global or closure"
        raise Unrecordable(reason, self.tape.line())

    def record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_unchanged: Callable[[], bool]
    ) -> Recorded:
        first_node = torch._C._autograd._get_sequence_nr()
        with saving_privately(), self.recorder.recording(), self.state.watching():
            result = self.fn(*args, **kwargs)
        if obstacle := self.recorder.obstacle or self.state.obstacle:
            return Recorded(result, obstacle=obstacle)
        try:
            if not is_unchanged():
                raise Unrecordable("it changes its arguments", passing=True)
            return self._compile(result, first_node)
        except Unrecordable as error:
            return Recorded(result, obstacle=error.obstacle)

    def _compile(self, result: Any, first_node: int) -> Recorded:
        changes = self.state.changes()
        found: dict[int, Tensor] = {}
        # This pass only finds the tensors, whose positions depend on the guards.
        self._templates(
            result, changes, lambda tensor: found.setdefault(id(tensor), tensor) is None
        )
        self.recorder.touched.update(found)
        outputs = [tensor for tensor in found.values() if not self._is_outer(tensor)]
        rebound = [tensor for tensor, _ in self.recorder.rebound.values()]
        forward, gradient = self._programs(outputs + rebound, first_node)

        guards, slots = self._guards()
        position = {id(tensor): n for n, tensor in enumerate(self.tensors + outputs)}
        inputs = [(position[id(storage.outer)], storage) for storage in self.tape.inputs]
        replay = Replay(
            forward,
            [at for at, _ in inputs],
            [at for at, storage in inputs if storage.backup],
            *self._templates(result, changes, lambda tensor: position[id(tensor)]),
            [(position[id(x)], n) for n, x in enumerate(rebound, len(position))],
            gradient,
            torch._C._is_any_autocast_enabled() or any(x.requires_grad for x in self.tensors),
        )
        direct = _direct(replay, None if changes or rebound else _positions(result, position))
        with self._undone() as held:
            if replay.overlaps(self.tensors):
                raise Unrecordable("it writes to a tensor that shares memory with another input")
            trace = _native.Trace(self.key, guards, slots, replay, direct)
            values = replay.run(self.tensors)
            self._check([*zip(values, outputs, strict=False), *held])
        return Recorded(replay.finish(self.tensors + values), trace, replay)

    def _is_outer(self, tensor: Tensor) -> bool:
        return id(tensor) in self.arguments or id(tensor) in self.state.tensors

    def _templates(
        self, result: Any, changes: list[tuple[Place, Any]], position: Callable[[Tensor], int]
    ) -> tuple[Template, list[tuple[Place, Template]]]:
        def of(value: Any) -> Template:
            return template(value, position, self.state.has_visited)

        return of(result), [(place, of(new)) for place, new in changes]

    def _programs(self, outputs: list[Tensor], first_node: int) -> tuple[Program, Gradient | None]:
        tape, graph = self.tape, self.tape.graph
        tape.nodes_for(outputs)
        if any(x.requires_grad and x.is_leaf and not x._is_view() for x in outputs):
            raise Unrecordable("it makes a new tensor that needs a gradient", passing=True)
        forward = set(graph.nodes)
        differentiable = {n: x for n, x in enumerate(outputs) if x.grad_fn is not None}
        tangents, grads = self._record_backward([*differentiable.values()], first_node)
        later = [node for node in graph.nodes if node not in forward and split.has_effect(node)]
        tape.write_back()
        results, gradient = tape.nodes_for(outputs), None
        kept: list[fx.Node] = []
        if differentiable:
            saved, kept = self._saving(forward).choose(graph, [*grads, *later])
            second = split.extract(graph, saved + tangents, grads, later)
            layouts = dict(
                zip(differentiable, (node.meta["val"] for node in tangents), strict=True)
            )
            gradient = Gradient(Program(second, tape.constants, self.fast), len(results), layouts)
        effects = [node for node in graph.nodes if split.has_effect(node) and node not in later]
        first = split.extract(graph, self._entries(), results + kept, effects)
        return Program(first, tape.constants, self.fast), gradient

    def _saving(self, forward: set[fx.Node]) -> split.Saving:
        inputs = dict(zip(self._entries(), self.tape.inputs, strict=True))
        return split.Saving(
            forward | {*inputs},
            survey(self.tape.graph, self.fast),
            {node for node, s in inputs.items() if isinstance(s.outer, torch.nn.Parameter)},
            {node for node, s in inputs.items() if s.backup},
        )

    def _entries(self) -> list[fx.Node]:
        return [storage.entry for storage in self.tape.inputs if storage.entry]

    def _record_backward(
        self, outputs: list[Tensor], first_node: int
    ) -> tuple[list[fx.Node], list[fx.Node | None]]:
        """The nodes of the tangents, and of each input's gradient."""
        if not outputs:
            return [], []
        tape, recorder = self.tape, self.recorder
        tangents = [torch.zeros_like(output) for output in outputs]
        entries = [tape.own(x, tape.graph.placeholder("tangent")).storage.node for x in tangents]
        last, writes = len(tape.graph.nodes), [storage.writes for storage in tape.inputs]
        rewinds, recorder.rewinds = recorder.rewinds, {}
        try:
            with (
                torch.no_grad(),
                torch._C._DisableAutocast(),
                recorder.recording(),
                self.state.watching(),
            ):
                found = backward.propagate(outputs, tangents, first_node)
        except Exception as error:  # The caller may never ask for this backward pass.
            raise Unrecordable(f"its backward pass can't be recorded ({error})") from None
        finally:
            for rewind in recorder.rewinds.values():
                rewind()
            recorder.rewinds = rewinds
        if obstacle := recorder.obstacle:
            raise Unrecordable(f"in its backward pass {obstacle.reason}", obstacle.line)
        if any(
            s.writes != before
            for s, before in zip(tape.inputs, writes + [0] * len(tape.inputs), strict=False)
        ):
            raise Unrecordable("its backward pass writes to an input")
        for node in [*tape.graph.nodes][last:]:
            if isinstance(node.target, Expectation):
                raise Unrecordable("its backward pass reads a tensor's value", node.target.line)
        outers = (storage.outer for storage in tape.inputs)
        grads = [
            found.pop(backward.edge_of(x), None) if x is not None and x.requires_grad else None
            for x in outers
        ]
        if found:
            raise Unrecordable("a gradient goes to a tensor that none of its ops reads")
        return entries, tape.nodes_for(grads)

    def _guards(self) -> tuple[list[_Guard], list[_Guard]]:
        """The places whose values must be as they were, and those that hold tensors to read."""
        used = self.recorder.touched | {id(storage.outer) for storage in self.tape.inputs}
        before, known = self.state.before, set(self.arguments)
        # Forward-mode differentiation changes what every op does.
        guards: list[_Guard] = [("item", vars(forward_ad), "_current_level", -1)]
        slots: list[_Guard] = []
        for key, (place, value) in before.items():
            if type(value) not in PLAIN:
                guards += [(*place, value)] * (key in self.state.guarded)
            elif id(value) in used:
                slots.append((*place, value))
                self.tensors += [] if id(value) in known else [value]
                known.add(id(value))
            elif key in self.state.guarded:
                guards.append((*place, Tensor))
        return guards + [("length", holder, None, n) for holder, n in self.state.lengths], slots

    @contextlib.contextmanager
    def _undone(self) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Undoes the call's writes to tensors for a replay to make, or redoes them if it fails."""
        rebound = [(tensor, tensor.data, old) for tensor, old in self.recorder.rebound.values()]
        for tensor, _, old in rebound:
            tensor.data = old
        held = self.tape.undo()
        for rewind in self.recorder.rewinds.values():
            rewind()
        try:
            yield held
        except Exception as error:
            for tensor, contents in held:
                restore(tensor, contents)
            for tensor, new, _ in rebound:
                tensor.data = new
            if isinstance(error, Unrecordable):
                raise
            if isinstance(error, Mismatch):
                raise Unrecordable("it reads a value that isn't repeatable", error.line) from None
            if is_strict() and not isinstance(error, ValueError):
                raise
            raise Unrecordable(f"its replay fails ({error})") from None

    def _check(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Code outside the dispatcher, such as a C++ extension, leaves no op to record."""
        # The fast mode's results may differ. Such code then shows by the memory left empty for it.
        if self.fast and not any("empty" in node.name for node in self.tape.graph.nodes):
            return
        if not all(is_identical(*pair) for pair in pairs):
            raise Unrecordable("its ops alone don't give its result", passing=True)


def _positions(result: Any, position: dict[int, int]) -> int | list[int] | None:
    """Where a result is found, if it is a tensor or a tuple of them."""
    if type(result) is tuple and all(type(item) in PLAIN for item in result):
        return [position[id(item)] for item in result]
    return position[id(result)] if type(result) in PLAIN else None


def _direct(replay: Replay, result: int | list[int] | None) -> Any:
    """What Rust needs to run a replay by itself, if it is one region and nothing else."""
    program = replay.forward
    region = program.steps[0][0] if len(program.steps) == 1 else None
    if replay.gradient or not isinstance(region, FusedRegion):
        return None
    inputs = dict(zip(program.inputs, replay.operands, strict=True))
    if not ({*region.operands} <= inputs.keys() and {*program.results} <= {*region.results}):
        return None
    operands, results = map(inputs.get, region.operands), map(region.results.index, program.results)
    return region.native, [*operands], [*results], replay.finish if result is None else result
