"""Records one call, and turns the recording into guards and a replay."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from qfuse import _native
from qfuse._errors import describe
from qfuse._jit.gradient import Interrupted
from qfuse._jit.limits import Obstacle, Unrecordable
from qfuse._jit.passes import compile_passes
from qfuse._jit.recorder import Mismatch, Recorder
from qfuse._jit.replay import Replay
from qfuse._jit.results import Template, template
from qfuse._jit.state import Place, State
from qfuse._jit.tape import Tape, restore
from qfuse._measure.compare import differs, is_alike, is_identical
from qfuse._nodes import PLAIN, is_op, op_name, tensors_of, viewed
from qfuse._settings import is_strict

_Guard = tuple[str, Any, Any, Any]

# Below this many elements, a GPU runs a kernel in less time than Python takes to launch it.
HOST_BOUND = {"cuda": 2**24}


@contextlib.contextmanager
def saving_privately(hidden: bool) -> Iterator[None]:
    """Hides what eager saves for its backward pass from the caller's hooks."""
    if not hidden:
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


def _saving_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_checkpointed() -> bool:
    """Activation checkpointing needs a call to save the same tensors each time that it is made."""
    hooks = _saving_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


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
        try:
            return self._record(args, kwargs, is_unchanged)
        finally:
            # They refer back to this, and the cycle would keep the call's tensors alive.
            del self.recorder, self.tape

    def _record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_unchanged: Callable[[], bool]
    ) -> Recorded:
        first_node = torch._C._autograd._get_sequence_nr()
        with (
            saving_privately(_saving_hooks() is not None),
            self.recorder.recording(),
            self.state.watching(),
        ):
            result = self.fn(*args, **kwargs)
        if obstacle := self.recorder.obstacle or self.state.obstacle:
            return Recorded(result, obstacle=obstacle)
        if _is_quicker_eagerly(self.tape):
            reason = "it is one small op, which PyTorch launches sooner"
            return Recorded(result, obstacle=Obstacle(reason, chosen=True))
        try:
            if not is_unchanged():
                raise Unrecordable("it changes its arguments", passing=True)
            return self._compile(result, first_node)
        except Unrecordable as error:
            return Recorded(result, obstacle=error.obstacle)
        except Interrupted as interrupted:
            raise interrupted.error from None

    def _compile(self, result: Any, first_node: int) -> Recorded:
        changes = self.state.changes()
        found: dict[int, Tensor] = {}
        # This pass only finds the tensors, whose positions depend on the guards.
        self._templates(
            result, changes, lambda tensor: found.setdefault(id(tensor), tensor) is None
        )
        self.recorder.touched.update(found)
        outputs = [tensor for tensor in found.values() if not self._is_outer(tensor)]
        if any(vars(tensor) or type(tensor) is not Tensor for tensor in outputs):
            raise Unrecordable("it gives a new tensor an attribute or a class", passing=True)
        generators = (generator for generator, _ in self.recorder.rewinds.values())
        usual: Any = (torch.default_generator, *torch.cuda.default_generators)
        if {g._cdata for g in generators} - {g._cdata for g in usual} - self.state.generators:
            raise Unrecordable("it makes a random generator of its own")
        rebound = [tensor for tensor, _ in self.recorder.rebound.values()]
        passes = compile_passes(
            self.recorder, outputs + rebound, first_node, self.fast, self.state.watching()
        )

        guards, slots = self._guards()
        position = {id(tensor): n for n, tensor in enumerate(self.tensors + outputs)}
        inputs = [(position[id(storage.outer)], storage) for storage in self.tape.inputs]
        replay = Replay(
            passes,
            [at for at, _ in inputs],
            [at for at, storage in inputs if storage.backup],
            *self._templates(result, changes, lambda tensor: position[id(tensor)]),
            [(position[id(x)], n) for n, x in enumerate(rebound, len(position))],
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

    def _guards(self) -> tuple[list[_Guard], list[_Guard]]:
        """The places whose values must be as they were, and those that hold tensors to read."""
        used = self.recorder.touched | {id(storage.outer) for storage in self.tape.inputs}
        # A tensor that is in two places may have been put in one of them by the call.
        places = Counter(
            id(value) for _, value in self.state.before.values() if type(value) in PLAIN
        )
        used |= self.arguments | {identity for identity, count in places.items() if count > 1}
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
        guards += [(*place, value) for place, value in self.state.shapes]
        return guards + [("length", holder, None, n) for holder, n in self.state.lengths], slots

    @contextlib.contextmanager
    def _undone(self) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Undoes the call's writes to tensors for a replay to make, or redoes them if it fails."""
        rebound = [(tensor, tensor.data, old) for tensor, old in self.recorder.rebound.values()]
        for tensor, _, old in rebound:
            tensor.data = old
        held = self.tape.undo()
        drawn = [
            (generator, generator.get_state()) for generator, _ in self.recorder.rewinds.values()
        ]
        for generator, state in self.recorder.rewinds.values():
            generator.set_state(state)
        try:
            yield held
        except Exception as error:
            for generator, state in drawn:
                generator.set_state(state)
            for tensor, contents in held:
                restore(tensor, contents)
            for tensor, new, _ in rebound:
                tensor.data = new
            if isinstance(error, Unrecordable | Interrupted):
                raise
            if isinstance(error, Mismatch):
                raise Unrecordable("it reads a value that isn't repeatable", error.line) from None
            if is_strict() and not isinstance(error, ValueError):
                raise
            raise Unrecordable(f"its replay fails ({describe(error)})") from None

    def _check(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Code outside the dispatcher, such as a C++ extension, leaves no op to record."""
        # The fast mode's results may differ. Such code then shows by the memory left empty for it.
        if self.fast and not any("empty" in node.name for node in self.tape.graph.nodes):
            return
        if not all(_agrees(*pair) for pair in pairs):
            raise Unrecordable("its ops alone don't give its result", passing=True)


def _agrees(replayed: Tensor, eager: Tensor) -> bool:
    """Eager may give either zero as the extreme of both, as in a row that a mask has cleared."""
    if is_identical(replayed, eager):
        return True
    if not (is_alike(replayed, eager) and eager.is_floating_point() and eager.itemsize > 1):
        return False
    return not (differs(replayed, eager) & (replayed != eager)).any()


def _is_quicker_eagerly(tape: Tape) -> bool:
    """One op has nothing to fuse with, and each tensor of its state costs a launch to write."""
    bookkeeping = ("aten.copy", "aten.detach", "resized")
    ops = [
        n for n in tape.graph.nodes if is_op(n) and not viewed(n) and op_name(n) not in bookkeeping
    ]
    if len(ops) != 1 or sum(storage.backup is not None for storage in tape.inputs) < 2:
        return False
    results = tensors_of(ops[0])
    return all(math.prod(t.shape) < HOST_BOUND.get(t.device.type, 0) for t in results)


def _positions(result: Any, position: dict[int, int]) -> int | list[int] | None:
    """Where a result is found, if it is a tensor or a tuple of them."""
    if type(result) is tuple and all(type(item) in PLAIN for item in result):
        return [position[id(item)] for item in result]
    return position[id(result)] if type(result) in PLAIN else None


def _direct(replay: Replay, result: int | list[int] | None) -> Any:
    """What Rust needs to run a replay by itself, if it is one region and nothing else."""
    if replay.passes.gradient or (sole := replay.passes.forward.sole) is None:
        return None
    operands = [replay.operands[n] for n in sole.operands]
    return sole.native, operands, sole.results, replay.finish if result is None else result
