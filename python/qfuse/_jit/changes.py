"""Finds what a call has changed in Python's state, by comparing it with copies taken beforehand."""

import collections
import operator
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from qfuse._graph.limits import Unrecordable
from qfuse._jit import rules
from qfuse._jit.rules import ABSENT, Part


class Access(NamedTuple):
    """How a value is taken from a holder by a key, and how one is put there."""

    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any, Any], None]


def _set_item(holder: Any, key: Any, value: Any) -> None:
    kind: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
    if value is not ABSENT:
        kind.__setitem__(holder, key, value)
    elif dict.__contains__(holder, key):
        kind.__delitem__(holder, key)


def _set_on_class(holder: type, name: str, value: Any) -> None:
    if value is not ABSENT:
        type.__setattr__(holder, name, value)
    elif name in vars(holder):
        type.__delattr__(holder, name)


def _read(holder: Any, part: Part) -> Any:
    try:
        return part.read(holder)
    except Exception:  # An empty slot or cell, for one. The guards take any error so too.
        return ABSENT


ITEM = Access(lambda holder, key: dict.get(holder, key, ABSENT), _set_item)
ATTRIBUTE = Access(lambda holder, name: vars(holder).get(name, ABSENT), _set_on_class)
PART = Access(_read, lambda holder, part, value: part.write(holder, value))


class Change(NamedTuple):
    access: Access
    holder: Any
    key: Any
    old: Any
    new: Any

    def read(self) -> Any:
        return self.access.read(self.holder, self.key)

    def undo(self) -> None:
        self.access.write(self.holder, self.key, self.old)


class _Copy(NamedTuple):
    access: Access
    holder: Any
    entries: dict[Any, Any]
    before: dict[Any, Any]
    unnamed: Container[Any]


class Snapshots:
    def __init__(self) -> None:
        self._dicts: dict[int, _Copy] = {}
        self._places: dict[tuple[int, Any], tuple[Access, Any, Any, Any]] = {}
        self._classes: list[tuple[Any, type]] = []
        self._caches: list[tuple[Any, list[Any]]] = []

    def entries(
        self, holder: Any, entries: dict[Any, Any], access: Access, unnamed: Container[Any] = ()
    ) -> dict[Any, Any]:
        """Gives a copy of a dict. The call can't have changed those keys that stay in `unnamed`."""
        copy = _Copy(access, holder, entries, dict(dict.items(entries)), unnamed)
        return self._dicts.setdefault(id(entries), copy).before

    def entry(self, namespace: dict[str, Any], name: str) -> Any:
        return self._place(ITEM, namespace, name)

    def part(self, holder: Any, part: Part) -> Any:
        return self._place(PART, holder, part)

    def _place(self, access: Access, holder: Any, key: Any) -> Any:
        place = access, holder, key, access.read(holder, key)
        return self._places.setdefault((id(holder), key), place)[3]

    def class_of(self, value: Any) -> None:
        self._classes.append((value, type(value)))

    def cache(self, cache: Any) -> None:
        self._caches.append((cache, rules.cached_by(cache)))

    def _changed_dicts(self) -> Iterator[_Copy]:
        for copy in self._dicts.values():
            pairs = (
                (dict.keys(copy.entries), copy.before),
                (dict.values(copy.entries), copy.before.values()),
            )
            is_same = all(all(map(operator.is_, now, before)) for now, before in pairs)
            if not is_same or dict.__len__(copy.entries) != len(copy.before):
                yield copy

    def changes(self) -> list[Change]:
        """Those that can be made again, or undone."""
        found = [
            Change(access, holder, key, old, new)
            for access, holder, key, old in self._places.values()
            if (access is not PART or key.write)
            and not _is_same(new := access.read(holder, key), old)
        ]
        for access, holder, entries, before, _ in self._changed_dicts():
            for key in [*before, *(key for key in dict.keys(entries) if key not in before)]:
                old, new = before.get(key, ABSENT), dict.get(entries, key, ABSENT)
                found += [] if _is_same(new, old) else [Change(access, holder, key, old, new)]
        return found

    def check_repeatable(self) -> None:
        """Raises `Unrecordable` if anything else has changed."""
        for access, holder, part, old in self._places.values():
            if access is PART and not part.write and not _is_same(_read(holder, part), old):
                raise Unrecordable(f"it changes a `{rules.name_of(type(holder))}`", passing=True)
        if any(type(value) is not kind for value, kind in self._classes):
            raise Unrecordable("it changes an object's class", passing=True)
        for _, _, entries, before, unnamed in self._changed_dicts():
            order = [key for key in before if dict.__contains__(entries, key)]
            if not _is_same((*dict.keys(entries),)[: len(order)], (*order,)):
                raise Unrecordable("it changes the order of a dict", passing=True)
            if any(key in unnamed and dict.get(entries, key) is not before[key] for key in before):
                raise Unrecordable("another thread changes its state", passing=True)
        for cache, before_call in self._caches:
            known = {id(result) for _, result in before_call}
            if not all(id(x) in known or _is_immutable(x) for _, x in rules.cached_by(cache)):
                raise Unrecordable(f"it adds to the cache of `{cache.__name__}`", passing=True)


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    return rules.is_immutable(value)


def _is_same(new: Any, old: Any) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is tuple:
        return len(new) == len(old) and all(map(_is_same, new, old))
    return rules.is_value(new) and repr(new) == repr(old)
