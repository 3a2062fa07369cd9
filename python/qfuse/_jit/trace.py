"""Records one call, and turns the recording into guards and a replay."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qfuse import _native
from qfuse._base.errors import describe
from qfuse._base.report import SourceLine
from qfuse._graph.limits import Obstacle, Unrecordable, current_line
from qfuse._graph.nodes import PLAIN
from qfuse._graph.recorder import Mismatch
from qfuse._graph.tape import restore
from qfuse._jit import costs, switches
from qfuse._jit.deferral import DeferredOpFailed, DeferringRecorder
from qfuse._jit.gradient import BackwardGuards, Interrupted
from qfuse._jit.passes import Joint, Passes
from qfuse._jit.replay import Replay
from qfuse._jit.results import Rebuilder
from qfuse._jit.speculate import Speculation
from qfuse._jit.state import State
from qfuse._jit.watch import Watcher, run_watched
from qfuse._runtime.observer import OBSERVER
from qfuse._torch.autograd import DUAL_LEVEL, next_sequence_number, saving_hooks
from qfuse._torch.compare import differs, is_alike, is_identical
from qfuse._torch.modes import BACKEND_SWITCHES, is_autocasting, is_torch_function_off
from qfuse._torch.tensors import base_of

DIFFERS = "its ops alone don't give its result"
# No key says where tensors lie, so the next call with the same one may be recordable.
OVERLAP = "it writes to a tensor that shares memory with another input"
_CACHED_CAST = (
    "autocast keeps its cast of a weight from call to call; `cache_enabled=False` turns that off"
)


@contextlib.contextmanager
def saving_privately(hidden: bool) -> Iterator[None]:
    """Hides what eager saves for its backward pass from the caller's hooks."""
    if not hidden:
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


@dataclass
class Recorded:
    """The call's result, and either a trace for later calls or what stood in the way of one."""

    result: Any
    trace: _native.Trace | None = None
    replay: Replay | None = None
    obstacle: Obstacle | None = None
    # The least time that eager would have taken, if the call hasn't been run eagerly.
    spared_seconds: float = 0.0


class Session:
    def __init__(
        self,
        fn: Callable[..., Any],
        key: _native.Key,
        fast: bool,
        on_refusal: Callable[[str], None],
        routes: set[int],
        line: Callable[[], SourceLine | None] = current_line,
    ) -> None:
        """`on_refusal` is as for `BackwardGuards`, and `routes` as for `DeferringRecorder`."""
        self.fn, self.key, self.fast, self.on_refusal = fn, key, fast, on_refusal
        self.recorder = DeferringRecorder(self._admit, routes)
        self.tape = self.recorder.tape
        self.tape.line = line
        self.must_replay = switches.is_checkpointed() or OBSERVER.get() is not None

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recorded:
        self.watcher = Watcher()
        self.state = State([args, kwargs], self._refuse)
        self.watcher = Watcher(self.state, on_report=self.recorder.catch_up)
        try:
            return self._record_or_restart(args, kwargs)
        finally:
            # They refer back to this, and the cycles would keep the call's tensors alive.
            self.watcher.stop()
            vars(self.state).clear()
            vars(self.recorder).clear()
            vars(self).clear()

    def _record_or_restart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recorded:
        interrupt = None
        try:
            try:
                recorded = self._record(args, kwargs)
            except BaseException as error:
                interrupt = None if isinstance(error, Exception | DeferredOpFailed) else error
                self.recorder.catch_up()
                raise
            if recorded.trace is None:
                self.recorder.catch_up()
            return recorded
        except DeferredOpFailed:
            for change in self.state.snapshots.changes():
                change.undo()
            self.tape.undo()
            for generator, state in self.recorder.rewinds.values():
                generator.set_state(state)
        if interrupt:
            raise interrupt
        return self._eagerly(args, kwargs, Obstacle("one of its ops raises", passing=True))

    def _eagerly(self, args: Any, kwargs: dict[str, Any], obstacle: Obstacle) -> Recorded:
        with saving_privately(switches.is_checkpointed()):
            return Recorded(self.fn(*args, **kwargs), obstacle=obstacle)

    def _refuse(self, reason: str) -> None:
        self.watcher.stop()
        self.recorder.stop_seeing_functions()
        self.recorder.refuse(Obstacle(reason, self.tape.line()))

    def _admit(self, tensor: Tensor) -> bool:
        if id(tensor) in self.state.tensors:
            return True
        if type(tensor) not in PLAIN:
            raise Unrecordable(f"it uses a {type(tensor).__name__}", self.tape.line())
        # PyTorch's C++ wraps numbers in tensors without an op.
        if tensor.dim() == 0 and tensor.is_cpu and id(tensor) not in self.recorder.touched:
            return False
        is_cast = switches.caches_casts() and tensor.itemsize == 2
        reason = "it uses a tensor that comes from no argument, attribute, global or closure"
        raise Unrecordable(_CACHED_CAST if is_cast else reason, self.tape.line())

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recorded:
        first_node, settable = next_sequence_number(), switches.settable()
        self.state.reach(self.fn, "the function")
        # Forward-mode differentiation changes what every op does.
        self.state.entry(*DUAL_LEVEL)
        if is_torch_function_off():
            self._refuse("`__torch_function__` is switched off")
        if obstacle := self.recorder.obstacle:
            return self._eagerly(args, kwargs, obstacle)
        with (
            saving_privately(saving_hooks() is not None),
            self.recorder.recording(),
            self.watcher.watching(),
        ):
            result = run_watched(self.fn, args, kwargs)
        if obstacle := self.recorder.obstacle:
            return Recorded(result, obstacle=obstacle)
        if costs.is_quicker_eagerly(self.tape):
            reason = "it is one small op, which PyTorch launches sooner"
            return Recorded(result, obstacle=Obstacle(reason, chosen=True))
        try:
            if switches.settable() != settable:
                raise Unrecordable("it leaves grad mode or autocast changed")
            return self._compile(result, first_node)
        except Unrecordable as error:
            return Recorded(result, obstacle=error.obstacle)
        except Interrupted as interrupted:
            raise interrupted.error from None

    def _compile(self, result: Any, first_node: int) -> Recorded:
        state, tape = self.state, self.tape
        state.snapshots.check_repeatable()
        changes = state.snapshots.changes()
        written = [part for change in changes for part in (change.holder, change.key, change.new)]
        # A module's globals are guarded one by one, and are the same dict in every call.
        holders = {id(change.holder): (change.holder,) for change in changes}

        def source_of(value: Any) -> Any:
            return holders.get(id(value)) if (source := state.source_of(value)) is None else source

        rebuilder = Rebuilder([result, *written], source_of, tape)
        outputs = [*rebuilder.tensors.values()]
        self.recorder.touched.update(rebuilder.tensors)
        self._check_tensors(outputs)
        # Another thread could find an empty tensor in Python's state.
        may_defer = not (changes or any(x.requires_grad for x in outputs))
        may_defer &= not self._leaves_memory_empty()
        self.recorder.step(may_defer)
        rebound = [tensor for tensor, _ in self.recorder.rebound.values()]
        passes, speculation = self._passes(outputs + rebound, first_node)
        self._guard_switches(passes)

        # The inputs, as a `Trace` gives them.
        used = self.recorder.touched | {id(storage.outer) for storage in tape.inputs}
        used |= state.tensors.keys() if state.reads_any_layout else set()
        used -= {*map(id, self.key.tensors)}
        slots = [x for identity, x in state.tensors.items() if identity in used]
        tensors = {id(x): x for x in (*self.key.tensors, *slots)}
        given = rebuilder.given | {id(x): x for x in (speculation.roots if speculation else ())}
        objects = [x for identity, x in given.items() if identity not in tensors]
        inputs = [*tensors.values(), *objects]
        position = {id(x): n for n, x in enumerate(inputs + outputs)}
        made, at = len(position), lambda value: position[id(value)]
        rebinds = [(position[id(x)], n) for n, x in enumerate(rebound, made)]
        replay = Replay(
            passes,
            [at(storage.outer) for storage in tape.inputs],
            [at(storage.outer) for storage in tape.inputs if storage.backup],
            rebuilder.makers(position, made + len(rebound)),
            at(result),
            [(c.access, at(c.holder), at(c.key), at(c.new)) for c in changes],
            rebinds,
            self._shield(outputs),
            self._backward_guards(speculation, position),
            [generator for generator, _ in self.recorder.rewinds.values()],
            not self.recorder.has_acted,
        )
        plainly = None if changes or rebound else _positions(result, position, made)
        guards, eager_seconds = state.guards(), costs.least_eager_seconds(tape)
        # A library's op may do anything, so it runs again only where this call must be a replay.
        runs_again = not self.recorder.calls_libraries or self.must_replay
        with self._undone(runs_again) as held:
            if replay.overlaps(inputs):
                raise Unrecordable(OVERLAP)
            trace = _native.Trace(
                self.key,
                guards,
                [(state.source_of(x), x) for x in slots],
                [*map(state.source_of, objects)],
                replay,
                _kernels(replay, plainly),
                eager_seconds,
            )
            if not runs_again:
                return Recorded(result, trace, replay)
            values = replay.run(inputs)
            if not self.recorder.is_behind:
                states = [(x, copy) for x, (copy, _) in held]
                self._check([*zip(values, outputs, strict=False), *states])
        if may_defer and not self.recorder.calls_libraries:
            self.recorder.approve_route()
        spared = eager_seconds if self.recorder.is_behind else 0.0
        return Recorded(replay.finish(inputs + values), trace, replay, spared_seconds=spared)

    def _check_tensors(self, outputs: list[Tensor]) -> None:
        recorder = self.recorder
        if any(vars(tensor) or type(tensor) is not Tensor for tensor in outputs):
            raise Unrecordable("it gives a new tensor an attribute or a class", passing=True)
        if any(x.requires_grad and x.is_leaf and base_of(x) is None for x in outputs):
            raise Unrecordable("it makes a new tensor that needs a gradient", passing=True)
        known = (
            self.tape.known(x) for x in self.state.tensors.values() if id(x) not in recorder.rebound
        )
        if any(value and (value.parent or value.storage.outer is None) for value in known):
            raise Unrecordable("it imports a module that makes tensors", passing=True)
        for weight in recorder.autocast_inputs if switches.caches_casts() else ():
            if weight.requires_grad and weight.dtype == torch.float32:
                if weight.is_leaf:
                    raise Unrecordable(_CACHED_CAST)
                self.state.check(weight, operator.attrgetter("is_leaf"), "which tensors are leaves")

    def _passes(self, outputs: list[Tensor], first_node: int) -> tuple[Passes, Speculation | None]:
        tape, speculation, backward = self.tape, None, None
        tape.nodes_for(outputs)
        tape.write_back()
        results = tape.nodes_for(outputs)
        self.recorder.picks.replace(results)
        forward = set(tape.graph.nodes)
        if any(x.grad_fn is not None for x in outputs):
            speculation = Speculation(self.recorder, self.state, outputs, first_node)
            backward = speculation.record(forward, add_up=self.fast)
        return Joint(tape, forward, results, backward).passes(self.fast), speculation

    def _guard_switches(self, passes: Passes) -> None:
        if any(call.is_work for call in passes.forward.unfused):
            for switch in BACKEND_SWITCHES:
                self.state.switch(switch, [switch])
        # A device that is named without an index is the current one.
        if torch.cuda.is_initialized() and torch.cuda.device_count() > 1:
            self.state.switch(torch.cuda.current_device, [torch.cuda.current_device])

    def _shield(self, outputs: list[Tensor]) -> Any:
        inference = [x.is_inference() for x in outputs if not torch.is_inference_mode_enabled()]
        if any(inference):
            if not all(inference):
                raise Unrecordable("only some of its results are made in inference mode")
            return torch.inference_mode
        operands = (storage.outer for storage in self.tape.inputs)
        needs_grad = any(x is not None and x.requires_grad for x in operands)
        return torch.no_grad if needs_grad or is_autocasting() else None

    def _backward_guards(
        self, speculation: Speculation | None, position: dict[int, int]
    ) -> BackwardGuards | None:
        if speculation is None:
            return None
        roots = [position[id(root)] for root in speculation.roots]
        return BackwardGuards(speculation.finish(), roots, self.on_refusal)

    @contextlib.contextmanager
    def _undone(self, for_good: bool) -> Iterator[list[tuple[Tensor, tuple[Tensor, int]]]]:
        """Undoes the call's writes to tensors, and redoes them unless a replay has made them."""
        rebound = [(tensor, tensor.data, old) for tensor, old in self.recorder.rebound.values()]
        for tensor, _, old in rebound:
            tensor.data = old
        held = self.tape.undo()
        drawn = [
            (generator, generator.get_state()) for generator, _ in self.recorder.rewinds.values()
        ]
        for generator, state in self.recorder.rewinds.values():
            generator.set_state(state)

        def redo() -> None:
            for generator, state in drawn:
                generator.set_state(state)
            for tensor, backup in held:
                restore(tensor, backup)
            for tensor, new, _ in rebound:
                tensor.data = new

        try:
            yield held
            if not for_good:
                redo()
        except Exception as error:
            redo()
            if isinstance(error, Unrecordable | Interrupted):
                raise
            # An error that eager raises too is the program's.
            self.recorder.catch_up()
            if isinstance(error, Mismatch):
                raise Unrecordable("it reads a value that isn't repeatable", error.line) from None
            if _native.is_strict() and not isinstance(error, ValueError):
                raise
            raise Unrecordable(f"its replay fails ({describe(error)})") from None

    def _leaves_memory_empty(self) -> bool:
        return any("empty" in node.name for node in self.tape.graph.nodes)

    def _check(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Code outside the dispatcher, such as a C++ extension, leaves no op to record."""
        # The fast mode's results may differ. Such code then shows by the memory left empty for it.
        if self.fast and not self._leaves_memory_empty():
            return
        if not all(_agrees(*pair) for pair in pairs):
            raise Unrecordable(DIFFERS)


def _agrees(replayed: Tensor, eager: Tensor) -> bool:
    """Eager may give either zero as the extreme of both, as in a row that a mask has cleared."""
    if is_identical(replayed, eager):
        return True
    if not (is_alike(replayed, eager) and eager.is_floating_point() and eager.itemsize > 1):
        return False
    return not (differs(replayed, eager) & (replayed != eager)).any()


def _positions(result: Any, position: dict[int, int], count: int) -> int | list[int] | None:
    """Where a result is found, if it is one of the first `count` values or a tuple of them."""
    found = [position[id(item)] for item in (result if type(result) is tuple else [result])]
    return None if max(found, default=0) >= count else found if type(result) is tuple else found[0]


def _kernels(replay: Replay, result: int | list[int] | None) -> Any:
    """What Rust needs to call the program by itself, if a replay is only its kernels."""
    program, is_plain = replay.passes.forward, replay.shield is not torch.inference_mode
    if not program.is_only_kernels or replay.passes.gradient or not is_plain:
        return None
    return program, replay.operands, replay.finish if result is None else result
