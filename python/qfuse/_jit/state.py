"""The Python state that a call can reach, as guards on it and as a record of what it held.

An object is visited as soon as the call could get hold of it, and so before the call can change it.
A container is followed whole. An attribute is followed, on every object that has been visited, once
the call names it.
"""

import collections
import enum
import functools
import gc
import logging
import operator
import re
import sys
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfuse import _native
from qfuse._graph.nodes import PLAIN
from qfuse._jit import rules
from qfuse._jit.bytecode import formatted_names
from qfuse._jit.changes import ATTRIBUTE, ITEM, Snapshots
from qfuse._jit.rules import ABSENT, Part
from qfuse._torch.autograd import FunctionBase
from qfuse._torch.modules import MODULE_TABLES

# Where the guards find an object: a register's number, or the object itself in a tuple.
Source = int | tuple[Any]
Check = tuple[Any, ...] | None

_LARGEST_CONTAINER = 4096
_WHICH = "which attributes there are"
_PLAIN_DICT = Part("attributes", operator.attrgetter("__dict__"))
_GENERIC_DICT = Part("attributes", lambda x: object.__getattribute__(x, "__dict__"))
_CODE, _DEFAULTS, _KEYWORDS = rules.FUNCTION_PARTS[:3]
_GLOBALS, _BASES = map(operator.attrgetter, ("__globals__", "__bases__"))
_DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_WRAPPERS = (property, staticmethod, classmethod)
# These are guarded by identity in a place that is the same in every call, and else by their parts.
_PINNED_IN_PLACES = (types.FunctionType, types.CellType, *_WRAPPERS)


class _Table(NamedTuple):
    """A dict of attributes, with the entries that haven't been followed yet."""

    source: Source
    waiting: dict[str, Any]


class State:
    def __init__(self, roots: Sequence[Any], refuse: Callable[[str], None]) -> None:
        """The roots fill the first registers. `refuse` hears of each thing that has no rule."""
        self.refuse = refuse
        self.snapshots = Snapshots()
        # The plain tensors from outside the call, by their `id`.
        self.tensors: dict[int, Tensor] = {}
        # Whether the call may have asked one of them for its layout, unknown to the recorder.
        self.reads_any_layout = False
        self.names = set(rules.NAMED_IN_C)
        self._steps: list[tuple[Source, str, Any, list[Any], Any]] = []
        self._registers = len(roots)
        self._known: dict[int, tuple[Any, Source]] = {}
        self._queue: collections.deque[tuple[Any, Source, Any]] = collections.deque()
        self._entries_read: set[tuple[int, Any]] = set()
        self._tables: dict[int, _Table] = {}
        self._attributes_of: dict[int, dict[str, Any]] = {}
        self._class_tables: set[int] = set()
        self._on_mention: dict[str, list[Callable[[], None]]] = collections.defaultdict(list)
        self._modules: list[types.ModuleType] = []
        self._on_start: dict[int, list[Callable[[], None]]] = {}
        self._on_visit: dict[int, list[Callable[[], None]]] = {}
        self._started: dict[int, types.CodeType] = {}
        self._switches: dict[Any, Callable[[], Any]] = {}
        self._caches: list[Any] = []
        self._slots: list[Callable[[], None]] = []
        self._is_open = self._is_draining = False
        for register, root in enumerate(roots):
            self._add(root, register, "an argument")
        self._drain()

    # What the call does

    def reach(self, value: Any, label: Any = None) -> None:
        """It has an object that is the same in every call."""
        check = self._check(value, label, is_fixed=True)
        if check and check[0] not in ("is", "equals"):
            self._steps.append(((value,), "itself", None, [check], label))
        self._drain()

    def mention(self, names: Iterable[str]) -> None:
        """It takes these attributes from objects that could be any."""
        for name in names:
            if name not in self.names:
                self.names.add(name)
                for follow in self._on_mention.pop(name, ()):
                    follow()
                for module in self._modules:
                    self._follow_in_module(module, name)
        self._drain()

    def entry(self, namespace: dict[str, Any], name: str) -> Any:
        """It reads or writes a global. What is there is guarded as that object, but not visited."""
        value = dict.get(namespace, name, ABSENT)
        if (id(namespace), name) not in self._entries_read:
            self._entries_read.add((id(namespace), name))
            self.snapshots.entry(namespace, name)
            self._steps.append(((namespace,), "entry", name, [self._identity(value)], name))
        return value

    def follow(self, namespace: dict[str, Any], name: str) -> None:
        """As `entry`, for a value that it may use in any way."""
        self._follow_global(namespace, name)
        self._drain()

    def open(self, value: Any) -> None:
        """It may read any attribute of this object."""
        if isinstance(value, types.ModuleType):
            self.refuse(f"it reads all the globals of `{value.__name__}`")
        else:
            self._when_visited(value, lambda: self._open(self._attributes_of.get(id(value))))

    def open_all(self, with_classes: bool = False) -> None:
        """It may read any attribute of any instance, or of any of the program's classes too."""
        for identity, attributes in [*self._attributes_of.items()] if with_classes else ():
            kind = self._known[identity][0]
            if isinstance(kind, type) and not rules.is_library(kind.__module__):
                self._open(attributes)
        self._drain()
        if self._is_open:
            return
        self._is_open = True
        for follow in self._slots:
            follow()
        for identity, attributes in [*self._attributes_of.items()]:
            if not isinstance(self._known[identity][0], type):
                self._open(attributes)
        self._drain()

    def pin(self, value: Any) -> None:
        """It reads the address of this object."""
        self.check(value, id, "an object's `id`")

    def check(self, value: Any, ask: Callable[[Any], Any], label: str) -> None:
        """It depends on what a function gives for this object."""

        def add() -> None:
            if isinstance(source := self.source_of(value), int):
                self._steps.append((source, "call", ask, [("equals", ask(value))], label))

        self._when_visited(value, add)

    def switch(self, getter: Any, answers: Sequence[Callable[[], Any]]) -> None:
        """It depends on what these functions give outside the call."""
        self._switches.update(((getter, n), answer) for n, answer in enumerate(answers))

    def start(self, code: types.CodeType) -> None:
        """It runs this code, which may be that of any function that has been visited."""
        if id(code) in self._started:
            return
        self._started[id(code)] = code
        is_unreached = code.co_freevars and id(code) not in self._on_start
        if is_unreached and not any(code in outer.co_consts for outer in self._started.values()):
            # C code has called it, as the dispatcher calls an op that is written in Python.
            for holder in gc.get_referrers(code):
                if isinstance(holder, types.FunctionType):
                    self.reach(holder)
        for follow in self._on_start.pop(id(code), ()):
            follow()
        self._drain()

    # What comes of it

    def source_of(self, value: Any) -> Source | None:
        """`None` means that the call has made it."""
        return self._known.get(id(value), (None, None))[1]

    def guards(self) -> _native.Guards:
        """To be called once the call is over, and PyTorch's switches are as they were before it."""
        steps = [
            self._by_keys(*step) if step[1] == "keys" else _by_name(*step) for step in self._steps
        ]
        for (getter, _), answer in self._switches.items():
            steps.append(
                ((answer,), "call", operator.call, [("equals", answer())], getter.__name__)
            )
        for cache in self._caches:
            holds = functools.partial(_still_holds, rules.cached_by(cache))
            steps.append(((cache,), "call", holds, [("is", True)], cache.__name__))
        pinned = [
            identity
            for identity, (value, source) in self._known.items()
            if isinstance(source, tuple) and type(value) in _PINNED_IN_PLACES
        ]
        return _native.Guards(steps, self._registers, pinned)

    def _by_keys(self, source: Source, _access: str, attributes: Any, keys: Any, label: Any) -> Any:
        """The quick guard takes the keys as they are now, so it serves only if the call left
        them."""
        if id(attributes) in self._class_tables and [*attributes] == keys:
            return source, "keys", attributes, [], label
        checks = [check for key in keys for check in (("equals", key), None)]
        return source, "entries", None, checks, label

    # Checks

    def _add(self, value: Any, source: Source, label: Any) -> None:
        self._known[id(value)] = value, source
        self._queue.append((value, source, label))

    def _identity(self, value: Any) -> Check:
        return ("equals" if rules.is_value(value) else "is"), value

    def _check(self, value: Any, label: Any, is_fixed: bool = False) -> Check:
        """The check on a value that has been found, which is then visited.

        `is_fixed` says that its place is the same in every call, so that a function is too.
        """
        if rules.is_value(value):
            if type(value) is str and "{" in value:
                self._queue.append((value, (value,), label))
            return "equals", value
        kind, source = type(value), self.source_of(value)
        is_interchangeable = issubclass(kind, rules.INTERCHANGEABLE) or rules.is_spelled(value)
        if kind is dict and id(value) in self._tables:
            # The call has an object's `__dict__` by another way.
            self._open(value)
        if isinstance(source, int) and not is_interchangeable:
            return "again", source
        if isinstance(source, tuple) or _is_pinned(value, is_fixed):
            if source is None:
                self._add(value, (value,), label)
            return "is", value
        self._registers += 1
        self._add(value, self._registers - 1, label)
        return "new" if is_interchangeable else "unique", self._registers - 1, kind

    def _read(self, holder: Any, source: Source, part: Part, label: Any = None) -> None:
        value, label = self.snapshots.part(holder, part), label or part.name
        is_fixed = isinstance(source, tuple)
        self._steps.append(
            (source, "call", part.read, [self._check(value, label, is_fixed)], label)
        )

    def _follow_global(self, namespace: dict[str, Any], name: str) -> None:
        if (key := (id(namespace), (name,))) not in self._entries_read:
            self._entries_read.update([key, (id(namespace), name)])
            value = self.snapshots.entry(namespace, name)
            self._steps.append(
                ((namespace,), "entry", name, [self._check(value, name, True)], name)
            )

    def _follow_in_module(self, module: types.ModuleType, name: str) -> None:
        if name not in rules.IMPORT_MACHINERY:
            self._follow_global(vars(module), name)

    def _follow_attribute(self, table: _Table, name: str) -> None:
        if name in table.waiting:
            check = self._check(table.waiting.pop(name), name, isinstance(table.source, tuple))
            self._steps.append((table.source, "entry", name, [check], name))

    def _when_named(self, name: str, follow: Callable[[], None]) -> None:
        if name in self.names:
            follow()
        else:
            self._on_mention[name].append(follow)

    def _when_visited(self, value: Any, follow: Callable[[], None]) -> None:
        """The call may be about to reach it, or may have made it."""
        if id(value) in self._known:
            follow()
            self._drain()
        else:
            self._on_visit.setdefault(id(value), []).append(follow)

    def _open(self, attributes: dict[str, Any] | None) -> None:
        # One that has no table was first reached as a container, and is followed whole.
        if table := self._tables.get(id(attributes)):
            for name in [*table.waiting]:
                self._follow_attribute(table, name)

    # Visits

    def _drain(self) -> None:
        if self._is_draining:
            return
        try:
            self._is_draining = True
            while self._queue:
                value, source, label = self._queue.popleft()
                self._visit(value, source, label)
                for follow in self._on_visit.pop(id(value), ()):
                    follow()
        finally:
            self._is_draining = False

    def _visit(self, value: Any, source: Source, label: Any) -> None:
        kind = type(value)
        if (
            kind in (*_DESCRIPTORS, types.MethodWrapperType)
            and value.__name__ in rules.TAKES_A_NAME
        ):
            self.open_all(with_classes=True)
        if kind is str:
            self.mention(formatted_names(value))
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, types.ModuleType):
            self._visit_module(value)
        elif rules.is_impure_numpy(value if callable(value) else kind) or value is sys.modules:
            self.refuse(rules.why_unguarded(value))
        elif isinstance(value, logging.Logger | logging.LoggerAdapter):
            self._visit_logger(value, source)
        elif rules.is_constant(value):
            pass
        elif kind in _DESCRIPTORS:
            self._check(value.__objclass__, label)
        elif kind is types.BuiltinFunctionType and isinstance(source, tuple):
            self._visit_native_function(value)
        elif kind is rules.CACHED_FUNCTION:
            self._visit_cache(value)
        elif kind is torch.Generator:
            for name in rules.GENERATOR_METHODS:
                self._when_named(name, lambda: self.refuse("it seeds a random generator"))
        elif kind in _WRAPPERS and isinstance(source, tuple):
            for part in rules.PARTS[kind]:
                self.reach(part.read(value), label)
        elif (parts := rules.parts_of(value)) is None:
            self.refuse(rules.why_unguarded(value))
        else:
            self._visit_instance(value, source, label, parts)

    def _visit_logger(self, logger: Any, source: Source) -> None:
        """Logging changes some of its attributes, so only those that the call names are read."""
        self._read(logger, source, rules.ATTRIBUTE_COUNT)
        parts = {part.name: part for part in rules.attributes(*vars(logger))}
        if isinstance(logger, logging.Logger):
            parts |= dict.fromkeys(rules.LOGGER_LEVEL, rules.LOGGER)
        for name, part in parts.items():
            self._when_named(name, functools.partial(self._read, logger, source, part))

    def _visit_native_function(self, function: Any) -> None:
        if isinstance(function.__self__, type):
            self._check(function.__self__, None)
            return
        if answers := rules.STATE_READ_BY.get(function):
            self.switch(function, answers)
        elif rules.is_pure(function):
            return
        elif answers := rules.switches_read_by(function):
            self.switch(function, answers)
        else:
            self.refuse(rules.why_unguarded(function))

    def _visit_cache(self, cache: Any) -> None:
        self._caches.append(cache)
        self.snapshots.cache(cache)
        for held in (cache.__wrapped__, *(x for entry in rules.cached_by(cache) for x in entry)):
            self.reach(held, cache.__name__)
        self._visit_attributes(cache, (cache,))
        for name in ("cache_clear", "cache_info"):
            reason = f"it uses an `lru_cache`'s `{name}`"
            self._when_named(name, functools.partial(self.refuse, reason))

    def _visit_module(self, module: types.ModuleType) -> None:
        if rules.is_constant(module):
            return
        self._check(type(module), None)
        self._modules.append(module)
        for name in [*self.names, "__getattr__"]:
            self._follow_in_module(module, name)

    def _visit_class(self, kind: type) -> None:
        natives = rules.native_bases(kind)
        if rules.is_constant_class(kind):
            return
        if not all(map(rules.is_pure, natives)):
            self.refuse(rules.why_unguarded(kind))
        if issubclass(kind, enum.Enum):
            # Its trusted code may give any of them.
            for member in kind.__members__.values():
                self.reach(member)
        if issubclass(kind, FunctionBase):
            self.mention(rules.CALLED_FROM_C)
        self._guard_class(kind)

    def _guard_class(self, kind: type) -> None:
        """Its instances can be used, but perhaps no new one can be made."""
        for base in (*kind.__mro__, *type(kind).__mro__):
            if id(base) in self._attributes_of or rules.is_fixed_class(base):
                continue
            (attributes,) = gc.get_referents(vars(base))
            self._known.setdefault(id(base), (base, (base,)))
            self._attributes_of[id(base)] = attributes
            self.snapshots.entries(base, attributes, ATTRIBUTE)
            self._add_class_table(attributes)
            if not rules.is_library(base.__module__):
                self._steps.append(((base,), "call", _BASES, [("is", base.__bases__)], "its bases"))
                for part in rules.attributes("__name__", "__qualname__"):
                    self._when_named(part.name, functools.partial(self._read, base, (base,), part))

    def _visit_instance(
        self, value: Any, source: Source, label: Any, parts: Sequence[Part]
    ) -> None:
        kind = type(value)
        if not rules.is_spelled(value):
            self._guard_class(kind)
        self.snapshots.class_of(value)
        for part in parts:
            self._read(value, source, part, label)
        if issubclass(kind, dict | list | tuple):
            self._visit_container(value, source, label)
        elif kind in PLAIN:
            self.tensors[id(value)] = value
        elif issubclass(kind, Tensor):
            self._read(value, source, rules.SUBCLASS_LAYOUT)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.mention(re.findall(r"\w+", repr(value)))
        elif kind is types.FunctionType:
            self._when_started(value.__code__, functools.partial(self._enter, value, source))
            for part in rules.FUNCTION_PARTS:
                self._when_named(part.name, functools.partial(self._read, value, source, part))
        for part in rules.slots_of(kind):
            self._slots.append(follow := functools.partial(self._read, value, source, part))
            follow() if self._is_open else self._when_named(part.name, follow)
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            self._visit_attributes(value, source)

    def _visit_container(self, container: Any, source: Source, label: Any) -> None:
        kind: Any = next(base for base in (dict, list, tuple) if isinstance(container, base))
        if kind.__len__(container) > _LARGEST_CONTAINER:
            self.refuse(f"it uses a {kind.__name__} of {kind.__len__(container):,} items")
        elif kind is dict:
            entries = self.snapshots.entries(container, container, ITEM).items()
            checks = [self._check(x, label) for entry in entries for x in entry]
            self._steps.append((source, "entries", None, checks, label))
            if isinstance(container, collections.OrderedDict) and entries:
                self._read(container, source, rules.ORDER, label)
        else:
            items = self.snapshots.part(container, rules.LIST) if kind is list else container
            checks = [self._check(item, label) for item in tuple.__iter__(items)]
            self._steps.append((source, "items", None, checks, label))

    def _visit_attributes(self, value: Any, source: Source) -> None:
        is_custom = isinstance(type(value).__getattribute__, types.FunctionType)
        part = _GENERIC_DICT if is_custom else _PLAIN_DICT
        attributes = part.read(value)
        self._attributes_of[id(value)] = attributes
        known = self.source_of(attributes)
        if isinstance(source, tuple) and known is None:
            self._add_table(attributes, (attributes,))
        elif known is None:
            self._add_table(attributes, self._bind(attributes, source, "call", part.read))
        else:
            check = ("again", known) if isinstance(known, int) else ("is", attributes)
            self._steps.append((source, "call", part.read, [check], part.name))
        if isinstance(value, enum.Enum) and not rules.is_value(value._value_):
            self._follow_attribute(self._tables[id(attributes)], "_value_")
        if isinstance(value, torch.nn.Module) and known is None:
            for name in MODULE_TABLES:
                self._add_module_table(self._tables[id(attributes)], name)
        if self._is_open or isinstance(value, types.SimpleNamespace):
            self._open(attributes)

    def _bind(self, attributes: dict[str, Any], source: Source, access: str, operand: Any) -> int:
        """Puts a dict of attributes in a register."""
        register, self._registers = self._registers, self._registers + 1
        check = "unique", register, type(attributes)
        self._steps.append((source, access, operand, [check], "an object's attributes"))
        return register

    def _add_module_table(self, owner: _Table, name: str) -> None:
        """Its entries are attributes, unless the call names the table itself."""
        held = owner.waiting.get(name)
        if type(held) is not dict or self.source_of(held) is not None:
            self._follow_attribute(owner, name)
            return
        del owner.waiting[name]
        self._add_table(held, self._bind(held, owner.source, "entry", name))
        self._when_named(name, functools.partial(self._open, held))

    def _add_table(self, attributes: dict[str, Any], source: Source) -> _Table:
        """Guards which attributes there are, and follows those that have been named."""
        table = self._tables[id(attributes)] = _Table(source, {})
        self._known[id(attributes)] = attributes, source
        table.waiting.update(self.snapshots.entries(attributes, attributes, ITEM, table.waiting))
        self._steps.append((source, "keys", attributes, [*table.waiting], _WHICH))
        for name in [*table.waiting]:
            self._when_named(name, functools.partial(self._follow_attribute, table, name))
        return table

    def _add_class_table(self, attributes: dict[str, Any]) -> None:
        """Python calls special methods without naming them."""
        table = self._add_table(attributes, (attributes,))
        self._class_tables.add(id(attributes))
        for name, held in [*table.waiting.items()]:
            follow = functools.partial(self._follow_attribute, table, name)
            if name[:2] != "__" or not hasattr(type(held), "__get__"):
                continue
            function = getattr(held, "__func__", held) if type(held) is classmethod else held
            if type(function) is types.FunctionType:
                self._when_started(function.__code__, follow)
            elif type(held) not in (property, types.GetSetDescriptorType):
                follow()

    def _when_started(self, code: types.CodeType, follow: Callable[[], None]) -> None:
        if id(code) in self._started:
            follow()
        else:
            self._on_start.setdefault(id(code), []).append(follow)

    def _enter(self, function: types.FunctionType, source: Source) -> None:
        self._read(function, source, _CODE, function.__name__)
        if function.__defaults__:
            self._read(function, source, _DEFAULTS, function.__name__)
        if function.__kwdefaults__:
            self._read(function, source, _KEYWORDS, function.__name__)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if isinstance(source, int):
            self._steps.append((source, "call", _GLOBALS, [("is", function.__globals__)], None))
        for position, (name, cell) in enumerate(cells):
            check = self._check(cell, name, isinstance(source, tuple))
            if isinstance(source, int):
                self._steps.append((source, "call", _cell_at(position), [check], name))
            elif check and check[0] == "again":
                self._steps.append(((cell,), "itself", None, [check], name))


def _is_pinned(value: Any, is_fixed: bool) -> bool:
    """Whether an object is guarded by its identity, and so kept alive by the guards."""
    kind = type(value)
    if kind is types.BuiltinFunctionType:
        holder = value.__self__
        return (
            holder is None
            or isinstance(holder, types.ModuleType | type)
            or rules.is_capsule(holder)
        )
    return (
        issubclass(kind, type | types.ModuleType | enum.Enum | torch.Generator)
        or kind in (*_DESCRIPTORS, rules.CACHED_FUNCTION)
        or (is_fixed and kind in _PINNED_IN_PLACES)
        or rules.is_constant(value)
    )


def _cell_at(position: int) -> Callable[[Any], Any]:
    return lambda function: function.__closure__[position]


def _still_holds(entries: list[tuple[Any, Any]], cache: Any) -> bool:
    now = {(id(key), id(result)) for key, result in rules.cached_by(cache)}
    return all((id(key), id(result)) in now for key, result in entries)


def _by_name(source: Source, access: str, operand: Any, checks: Any, label: Any) -> Any:
    """An attribute is read sooner without a call."""
    if access == "call" and type(operand) is operator.attrgetter:
        name: Any = operand.__reduce__()[1][0]
        access, operand = "attribute", sys.intern(name)
    return source, access, operand, checks, label
