"""Finds the Python state that a call reads and writes, in attributes, globals and closures.

As each piece of code starts to run, the names that it mentions are noted, and whatever those names
reach from the function and its arguments is copied, one level at a time. So every object is copied
before the call can change it, and objects that the call never names aren't visited.
"""

import collections
import contextlib
import dis
import enum
import functools
import gc
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfuse._jit.limits import Obstacle, Unrecordable, is_infrastructure
from qfuse._nodes import PLAIN

# Stands for an entry that isn't there.
ABSENT = NotImplemented
_ATOMS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_REFLECTION = frozenset(["getattr", "hasattr", "vars", "__dict__", "attrgetter"])
_SEEDING = frozenset("manual_seed manual_seed_all set_state set_rng_state".split())
# Objects of these modules change as they are used, and don't steer what a function computes.
_BYSTANDERS = frozenset("logging warnings typing re os io _io abc inspect".split())
_LARGEST_CONTAINER = 4096
_LRU_CACHE = type(functools.cache(len))


class Place(NamedTuple):
    """Where a value is: an `item`, an `attribute`, a set's `members`, or the holder `itself`."""

    kind: str
    holder: Any
    key: Any = None

    def read(self) -> Any:
        try:
            if self.kind == "item":
                return (
                    self.holder.get(self.key, ABSENT)
                    if isinstance(self.holder, dict)
                    else self.holder[self.key]
                )
            return getattr(self.holder, self.key, ABSENT)
        except (IndexError, ValueError):  # The second is an empty cell.
            return ABSENT

    def write(self, value: Any) -> None:
        if self.kind == "attribute":
            setattr(self.holder, self.key, value)
        elif value is ABSENT:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


@dataclass
class _Namespace:
    """Entries that are followed only once some code mentions their names."""

    kind: str
    holder: Any
    waiting: dict[str, Any]
    is_instance: bool = False
    # Of a class or a module, until it is guarded: a name that `getattr` misses may be added.
    size: int | None = None


@dataclass
class _Mentions:
    names: frozenset[str]
    globals: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)


@functools.lru_cache(maxsize=4096)
def _mentions(code: types.CodeType) -> _Mentions:
    strings = (constant for constant in code.co_consts if isinstance(constant, str))
    found = _Mentions(frozenset([*code.co_names, *strings]))
    for instruction in () if is_infrastructure(code.co_filename) else dis.get_instructions(code):
        if instruction.opname.endswith("_GLOBAL"):
            found.globals.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            found.imports.append(instruction.argval)
    return found


def _is_users(module_name: str | None) -> bool:
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return True
    if (module_name or "").partition(".")[0] in sys.stdlib_module_names:
        return False
    return not is_infrastructure(getattr(module, "__file__", None) or "<frozen>")


def _has_state(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package != "builtins":
        return package not in _BYSTANDERS
    if type(value).__module__.startswith(("torch.optim", "torch.distributions", "torch.amp")):
        return True
    return isinstance(value, torch.nn.Module) or _is_users(type(value).__module__)


class State:
    def __init__(self, roots: list[Any]) -> None:
        # What each place held before the call. Those in `guarded` may have steered it.
        self.before: dict[tuple[int, Any], tuple[Place, Any]] = {}
        self.guarded: set[tuple[int, Any]] = set()
        self.lengths: list[tuple[Any, int]] = []
        # Guards on what is absent, and on the order of keys.
        self.shapes: list[tuple[Place, Any]] = []
        self.tensors: dict[int, Tensor] = {}
        self.generators: set[int] = set()
        self.obstacle: Obstacle | None = None
        self._names: set[str] = set()
        self._reflects = False
        self._namespaces: list[_Namespace] = []
        self._started: dict[int, types.CodeType] = {}
        self._functions: dict[int, list[types.FunctionType]] = {}
        self._visited: dict[int, Any] = {}
        self._queue = collections.deque(roots)
        self._drain()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous, dice = sys.gettrace(), random.getstate()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
        if random.getstate() != dice:
            self.obstacle = Obstacle("it draws from Python's random module")

    def _on_call(self, frame: types.FrameType, _event: str, _arg: Any) -> None:
        code = frame.f_code
        if id(code) in self._started:
            return
        self._started[id(code)] = code
        mentions = _mentions(code)
        for name in mentions.globals:
            self._follow(Place("item", frame.f_globals, name))
        self._queue += [sys.modules.get(name) for name in mentions.imports]
        for function in self._functions.pop(id(code), ()):
            self._enter_function(function)
        reflects = not _REFLECTION.isdisjoint(code.co_names) and not is_infrastructure(
            code.co_filename
        )
        reflects |= frame.f_globals.get("__name__") in ("dataclasses", "copy")
        if not _SEEDING.isdisjoint(code.co_names):
            self.obstacle = Obstacle("it seeds a random generator")
        if not mentions.names <= self._names or reflects > self._reflects:
            self._names |= mentions.names
            self._reflects |= reflects
            for namespace in self._namespaces:
                self._look_up(namespace)
        self._drain()

    def _note(self, place: Place, value: Any) -> None:
        self.before.setdefault((id(place.holder), place.key), (place, value))
        if type(value) in PLAIN:
            self.tensors[id(value)] = value

    def _follow(self, place: Place) -> None:
        self._note(place, place.read())
        key = id(place.holder), place.key
        self.guarded.add(key)
        self._queue.append(self.before[key][1])

    def _look_up(self, namespace: _Namespace) -> None:
        for name in self._names & namespace.waiting.keys():
            del namespace.waiting[name]
            self._follow(Place(namespace.kind, namespace.holder, name))
        if self._reflects and not namespace.is_instance and namespace.size is not None:
            entries = (
                vars(namespace.holder) if isinstance(namespace.holder, type) else namespace.holder
            )
            self.shapes.append((Place("length", entries), namespace.size))
            namespace.size = None
        if self._reflects and namespace.is_instance:
            # A name that is worked out at run time could be any.
            self.guarded.update((id(namespace.holder), name) for name in namespace.waiting)

    def _add_namespace(
        self, kind: str, holder: Any, entries: Any, is_instance: bool = False
    ) -> None:
        table = vars(holder) if isinstance(holder, type) else holder if kind == "item" else None
        size = None if table is None else len(table)
        self._namespaces.append(_Namespace(kind, holder, dict(entries), is_instance, size))
        self._look_up(self._namespaces[-1])

    def _drain(self) -> None:
        while self._queue:
            value = self._queue.popleft()
            if not isinstance(value, _ATOMS) and id(value) not in self._visited:
                self._visited[id(value)] = value
                self._visit(value)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in PLAIN:
            if id(value) not in self.tensors:
                self._note(Place("itself", value), value)
            self._visit_attributes(value)
        elif kind.__module__.startswith("qfuse.") and not isinstance(value, torch.nn.Module):
            self._queue += [getattr(value, name, None) for name in ("__wrapped__", "call")]
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, dict | list | collections.deque):
            self._visit_container(value)
            if _is_users(kind.__module__):
                self._visit_object(value)
        elif issubclass(kind, tuple | frozenset):
            self._queue += value
        elif issubclass(kind, set):
            self._note(Place("members", value), frozenset(value))
            self.guarded.add((id(value), None))
        elif issubclass(kind, types.ModuleType):
            if _is_users(value.__name__):
                self._add_namespace("item", vars(value), vars(value))
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is torch.Generator:
            self.generators.add(value._cdata)
        elif _is_random(value):
            self.obstacle = Obstacle("it draws from Python's or NumPy's random module")
        elif parts := _held_by(value):
            self._queue += parts
        elif hasattr(kind, "__next__") or (kind.__name__ == "ndarray" and value.flags.writeable):
            self.obstacle = Obstacle(f"it uses a {kind.__name__}, whose changes can't be seen")
        else:
            self._visit_object(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        if id(function.__code__) in self._started:
            self._enter_function(function)
        else:
            self._functions.setdefault(id(function.__code__), []).append(function)

    def _enter_function(self, function: types.FunctionType) -> None:
        if is_infrastructure(function.__code__.co_filename):
            # It may wrap the user's function, as `torch.no_grad()` and `jit` itself do.
            held = (
                Place("attribute", cell, "cell_contents").read()
                for cell in function.__closure__ or ()
            )
            self._queue += filter(callable, held)
            return
        for cell in function.__closure__ or ():
            self._follow(Place("attribute", cell, "cell_contents"))
        self._queue += [function.__defaults__, function.__kwdefaults__, vars(function) or None]

    def _visit_container(self, container: Any) -> None:
        if len(container) > _LARGEST_CONTAINER:
            self.obstacle = Obstacle(
                f"it uses a {type(container).__name__} of {len(container):,} items"
            )
            return
        self.lengths.append((container, len(container)))
        if isinstance(container, dict) and len(container) > 1:
            self.shapes.append((Place("keys", container), tuple(container)))
        for key in [*container] if isinstance(container, dict) else range(len(container)):
            self._follow(Place("item", container, key))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base is kind and _is_users(base.__module__):
                code = {name: v for name, v in vars(base).items() if hasattr(type(v), "__get__")}
                self._queue += code.values()
                data = {
                    name: v
                    for name, v in vars(base).items()
                    if name not in code and name[:2] != "__"
                }
                self._add_namespace("attribute", base, data)
            elif base is not kind:
                self._queue.append(base)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, threading.local):
            self._add_namespace("attribute", value, vars(value))
        elif _has_state(value):
            self._queue.append(kind)
            slots = (
                name
                for base in kind.__mro__
                for name, member in vars(base).items()
                if isinstance(member, types.MemberDescriptorType)
            )
            self._add_namespace("attribute", value, dict.fromkeys(slots))
            self._visit_attributes(value, always=True)

    def _visit_attributes(self, value: Any, always: bool = False) -> None:
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is not dict or not (attributes or always):
            return
        self._visited[id(attributes)] = attributes
        self.lengths.append((attributes, len(attributes)))
        for name, held in attributes.items():
            self._note(Place("item", attributes, name), held)
        self._add_namespace("item", attributes, attributes, is_instance=True)
        for name in _MODULE_TABLES if isinstance(value, torch.nn.Module) else ():
            self._follow(Place("item", attributes, name))

    def has_visited(self, value: Any) -> bool:
        return id(value) in self._visited

    def changes(self) -> list[tuple[Place, Any]]:
        """Each place that the call wrote, with its new value."""
        found = []
        for place, old in self.before.values():
            if place.kind == "members" and place.holder != old:
                raise Unrecordable("it changes a set", passing=True)
            if place.kind in ("item", "attribute") and not _is_same(new := place.read(), old):
                found.append((place, new))
        for holder, length in self.lengths:
            if isinstance(holder, dict):
                added = (key for key in holder if (id(holder), key) not in self.before)
                found += [(Place("item", holder, key), holder[key]) for key in added]
            elif len(holder) != length:
                raise Unrecordable(
                    f"it changes the length of a {type(holder).__name__}", passing=True
                )
        return found


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (
        type(new) is type(old) and type(new) in (int, float, str) and repr(new) == repr(old)
    )


_PARTS: dict[type, Callable[[Any], list[Any]]] = {
    types.MethodType: lambda method: [method.__self__, method.__func__],
    types.BuiltinMethodType: lambda method: [method.__self__],
    functools.partial: lambda call: [call.func, call.args, call.keywords],
    functools.cached_property: lambda getter: [getter.func],
    property: lambda accessors: [accessors.fget, accessors.fset],
    types.MappingProxyType: gc.get_referents,
    weakref.ref: lambda reference: [reference()],
    staticmethod: lambda method: [method.__func__],
    classmethod: lambda method: [method.__func__],
    # A table that a cached function has made is found as it is, since it is never replaced.
    _LRU_CACHE: lambda cache: _cached_by(cache),
}


def _cached_by(cache: Any) -> list[Any]:
    held = gc.get_referents(cache)
    entries = [x for table in held if type(table) is dict for x in table.values()]
    return [x for x in (*held, *entries) if not isinstance(x, dict | type)]


def _is_random(value: Any) -> bool:
    is_method = callable(value) and "method" in type(value).__name__
    owner = getattr(value, "__self__", value) if is_method else value
    return isinstance(owner, random.Random) or type(owner).__module__.startswith("numpy.random")


def _held_by(value: Any) -> list[Any]:
    """What a kind of callable holds."""
    return next((parts(value) for kind, parts in _PARTS.items() if isinstance(value, kind)), [])
