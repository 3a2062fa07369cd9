"""Follows a call's Python, instruction by instruction, and tells a `State` what it reaches."""

import abc
import contextlib
import gc
import importlib.util
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qfuse._graph.limits import is_infrastructure
from qfuse._graph.recorder import sees_functions
from qfuse._graph.tensor_methods import READS_A_TENSOR, TENSOR_METADATA
from qfuse._jit import bytecode, rules
from qfuse._jit.bytecode import Expression, Listing
from qfuse._jit.rules import ABSENT, Trust
from qfuse._jit.state import State

_UNKNOWN = object()
_UNNAMED = "it takes an attribute by a name that qfuse can't work out"
_REPORTERS = ("logging", "loguru", "warnings", "_py_warnings")
_JITTED = "qfuse._jit.functions"
# qfuse's own code isn't the program's, apart from what calls the program's functions.
_WRAPPERS = (_JITTED, "qfuse._jit.modules", "qfuse._libraries.")


class Watcher:
    def __init__(
        self, *states: State, only_users: bool = False, on_report: Callable[[], None] = lambda: None
    ) -> None:
        """`only_users` leaves out Python's code and PyTorch's, and so gives no complete guards.

        `on_report` is called before logging or a warning, which may keep what it is given.
        """
        self._on_report = on_report
        self._states, self._only_users = states, only_users
        self._thread, self._is_watching = threading.get_ident(), False
        # The frames below which nothing is followed, and the garbage collector's turn.
        self._skipping: types.FrameType | None = None
        self._is_collecting = False
        self._last_frame = 0
        self._imported: bytecode.Import | None = None
        self._trust: dict[int, tuple[types.CodeType, Trust]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        # Python 3.12 reports instructions only if some frame has asked before tracing starts.
        sys._getframe().f_trace_opcodes = True
        sys._getframe().f_trace_opcodes = False
        try:
            gc.callbacks.append(self._on_collection)
            self._is_watching = True
            sys.settrace(self._on_call)
            yield
        finally:
            sys.settrace(previous)
            self.stop()

    def stop(self) -> None:
        self._is_watching, self._skipping = False, None
        gc.callbacks[:] = [each for each in gc.callbacks if each != self._on_collection]

    def _on_collection(self, phase: str, _info: Any) -> None:
        if threading.get_ident() == self._thread:
            self._is_collecting = phase == "start"

    def _on_call(self, frame: types.FrameType, _event: str, _arg: Any) -> Any:
        if self._skipping or self._is_collecting or not self._is_watching:
            return None
        trust = self._trust_in(frame)
        frame.f_trace_lines = False
        if trust is not Trust.NONE and frame.f_back and frame.f_back.f_trace:
            for state in self._states:
                _on_trusted(state, frame)
        if trust is Trust.SUBTREE:
            if f"{frame.f_globals.get('__name__')}".startswith(_REPORTERS):
                self._on_report()
            self._skipping = frame
            return self._on_skipped
        if trust is Trust.FRAME:
            return None
        for state in self._states:
            state.start(frame.f_code)
            if frame.f_globals.get("__name__") == _JITTED:
                # Rust calls this, and `start` would have to search the heap for it.
                state.mention(["__wrapped__"])
        frame.f_trace = tracer = self._tracer(bytecode.listing_of(frame.f_code))
        frame.f_trace_opcodes = True
        return tracer

    def _trust_in(self, frame: types.FrameType) -> Trust:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if id(code) not in self._trust:
            is_own = f"{module}".startswith("qfuse.") and not f"{module}".startswith(_WRAPPERS)
            is_own |= self._only_users and is_infrastructure(code.co_filename)
            trust = Trust.FRAME if is_own else rules.trust_in(module, code.co_qualname)
            self._trust[id(code)] = code, trust
        trust, caller = self._trust[id(code)][1], frame.f_back
        is_for_trusted = caller and not caller.f_trace and caller.f_code is not run_watched.__code__
        return (
            Trust.FRAME
            if trust is Trust.NONE and is_for_trusted and rules.is_standard(module)
            else trust
        )

    def _on_skipped(self, _frame: types.FrameType, event: str, _arg: Any) -> Any:
        if event == "return":
            self._skipping = None
        return self._on_skipped

    def _tracer(self, listing: Listing) -> Callable[..., Any]:
        accesses = listing.accesses

        def on_event(frame: types.FrameType, event: str, _arg: Any) -> None:
            if not self._is_watching:
                return
            if event == "opcode":
                self._last_frame = id(frame)
                if imported := self._imported:
                    self._imported = None
                    for state in self._states:
                        _on_import(state, frame, imported)
                if (access := accesses.get(frame.f_lasti)) is None:
                    return
                if type(access) is bytecode.Import:
                    # The module is there once the instruction has run.
                    self._imported = access
                for state in self._states:
                    _on_access(state, frame, listing, access)
            elif (
                event == "return" and self._last_frame != id(frame) and bytecode.is_returning(frame)
            ):
                self._states[0].refuse(
                    "another tracer or thread kept its Python from being followed"
                )

        return on_event


def _on_trusted(state: State, frame: types.FrameType) -> None:
    """Guards what the program's call of some trusted code depends on."""
    module = frame.f_globals.get("__name__")
    if module in rules.TAKES_OBJECTS_APART:
        state.open_all()
        if (registered := frame.f_globals.get("SUPPORTED_NODES")) is not None:
            state.switch(type(registered), [registered.__len__])
    elif module == "abc":
        state.switch(abc.get_cache_token, [abc.get_cache_token])
    elif module == "logging" and frame.f_code.co_name in rules.LOGGER_LEVEL:
        state.reach(frame.f_locals["self"])


def _on_access(
    state: State, frame: types.FrameType, listing: Listing, access: bytecode.Access
) -> None:
    if type(access) is bytecode.Attribute:
        _on_attribute(state, frame, listing, access)
    elif type(access) is bytecode.Global:
        _on_global(state, frame, listing, access)
    elif isinstance(access, bytecode.Names):
        state.mention(access.names)
        if access.names == bytecode.MATCHED:
            state.open_all()


def _on_attribute(
    state: State, frame: types.FrameType, listing: Listing, access: bytecode.Attribute
) -> None:
    name = access.name
    if name not in state.names:
        state.mention([name])
    if name in rules.UNGUARDED_NAMES or (name in READS_A_TENSOR and not sees_functions()):
        state.refuse(f"it uses `{name}`")
    elif name in TENSOR_METADATA and not sees_functions():
        state.reads_any_layout = True
    elif name in rules.READS_EVERYTHING:
        state.open_all()
    elif name in rules.TAKES_A_NAME:
        _mention(state, frame, listing.arguments(access.at)[:2])
    elif name in ("format", "format_map") and listing.is_computed(access.at):
        text = _evaluate(listing.receiver(access.at), frame)
        if text is _UNKNOWN:
            state.open_all(with_classes=True)
        elif type(text) is str:
            state.mention(bytecode.formatted_names(text))
    elif name == "__dict__" and not frame.f_code.co_qualname.startswith(rules.BY_NAME):
        _open(state, _evaluate(listing.receiver(access.at), frame))


def _on_global(
    state: State, frame: types.FrameType, listing: Listing, access: bytecode.Global
) -> None:
    """Takes attributes from modules one by one, so that the rest of a module stays out of reach."""
    names, namespace, at = access.names, frame.f_globals, 0
    if names[0] not in namespace:
        state.entry(namespace, names[0])
        namespace = frame.f_builtins
    value = namespace.get(names[0], ABSENT)
    while _is_in_module(value, names[at + 1 : at + 2]):
        state.entry(namespace, names[at])
        namespace, at = vars(value), at + 1
        value = namespace[names[at]]
    is_last = at == len(names) - 1
    if is_last and _on_call_of(state, value, frame, listing, access.indices[at]):
        state.entry(namespace, names[at])
    elif is_last and access.is_compared and _is_ordinary_class(value):
        state.entry(namespace, names[at])
        state.reach(type(value))
    else:
        state.follow(namespace, names[at])


def _is_ordinary_class(value: Any) -> bool:
    """Another metaclass may read the class's attributes to answer `in` or `isinstance`."""
    return isinstance(value, type) and rules.is_library(type(value).__module__)


def _on_call_of(
    state: State, callee: Any, frame: types.FrameType, listing: Listing, index: int
) -> bool:
    """Whether this is one of the functions whose rule depends on how it is called."""
    if type(callee) not in (types.BuiltinFunctionType, type):
        return False
    if callee in rules.OVERRIDE_TESTS:
        return "handle_torch_function" in frame.f_code.co_names
    kind = rules.REFLECTION.get(callee)
    if kind is None or not (arguments := listing.arguments(index)):
        return False
    if kind == "second":
        _mention(state, frame, arguments[1:2])
    elif kind == "first":
        for argument in arguments[: 1 if callee.__name__ == "methodcaller" else None]:
            _mention(state, frame, [argument])
    elif kind == "all":
        _open(state, _evaluate(arguments[0], frame))
    elif kind == "names":
        # The guards say which attributes there are, but not of a module.
        value = _evaluate(arguments[0], frame)
        return value is not _UNKNOWN and not isinstance(value, types.ModuleType)
    elif frame.f_code.co_name != "__hash__":
        # A hash only finds an entry, and a container's keys are guarded with it.
        value = _evaluate(arguments[0], frame)
        state.pin(value)
        return value is not _UNKNOWN and not isinstance(value, tuple)
    return True


def _mention(state: State, frame: types.FrameType, candidates: Sequence[Expression]) -> None:
    texts = [x for x in (_evaluate(each, frame) for each in candidates) if isinstance(x, str)]
    names = [name for text in texts for name in str.split(text, ".")]
    if not texts or not rules.UNGUARDED_NAMES.isdisjoint(names):
        state.refuse(_UNNAMED)
    state.mention(names)
    if not (rules.READS_EVERYTHING | {"__dict__"}).isdisjoint(names):
        state.open_all()


def _open(state: State, value: Any) -> None:
    state.open_all(with_classes=True) if value is _UNKNOWN else state.open(value)


def _on_import(state: State, frame: types.FrameType, access: bytecode.Import) -> None:
    name, level, names = access
    name = importlib.util.resolve_name("." * level + name, frame.f_globals.get("__package__"))
    if not names:
        state.follow(sys.modules, name.partition(".")[0])
    elif isinstance(module := state.entry(sys.modules, name), types.ModuleType):
        for each in names:
            if each in vars(module):
                state.follow(vars(module), each)
            else:
                state.reach(module)


def run_watched(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What this calls is the program, even if it is Python's own code."""
    return fn(*args, **kwargs)


def _is_in_module(value: Any, names: Sequence[str]) -> bool:
    return bool(names) and issubclass(type(value), types.ModuleType) and names[0] in vars(value)


def _evaluate(expression: Expression, frame: types.FrameType) -> Any:
    try:
        return expression(frame)
    except (LookupError, AttributeError, TypeError, ValueError):
        return _UNKNOWN
