"""Rebuilds a nested result around new tensors."""

import enum
import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qfuse._jit.limits import Unrecordable
from qfuse._nodes import PLAIN

Template = Callable[[Sequence[Any]], Any]

_IMMUTABLE = (
    *(
        type(None),
        type(...),
        type(NotImplemented),
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        range,
        slice,
    ),
    *(enum.Enum, type, types.FunctionType, types.BuiltinFunctionType, frozenset),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
)


def template(
    value: Any, position: Callable[[Tensor], int], is_outer: Callable[[Any], bool], depth: int = 0
) -> Template:
    """A function from a list of tensors to a value like this one.

    `position` places each tensor in that list. An object that was there before the call is kept.
    """
    kind = type(value)
    of = functools.partial(template, position=position, is_outer=is_outer, depth=depth + 1)
    if kind in PLAIN:
        return operator.itemgetter(position(value))
    if isinstance(value, _IMMUTABLE) or (is_outer(value) and not isinstance(value, tuple)):
        return lambda _tensors: value
    if depth > 32:
        raise Unrecordable("its result is nested too deeply")
    if isinstance(value, tuple | list):
        items, make = [*map(of, value)], _sequence_maker(kind)
        return lambda tensors: make([item(tensors) for item in items])
    if kind is dict:
        entries = dict(zip(value, map(of, value.values()), strict=True))
        return lambda tensors: {key: item(tensors) for key, item in entries.items()}
    return _subclass(value, of) if isinstance(value, Tensor) else _object(value, of)


def _sequence_maker(kind: type) -> Callable[[list[Any]], Any]:
    if hasattr(kind, "_make"):
        # A subclass of a named tuple may convert its fields again in `__new__`.
        return lambda items: tuple.__new__(kind, items)
    if kind in (tuple, list) or kind.__module__ == "torch.return_types":
        return kind
    raise Unrecordable(f"it returns a {kind.__name__}")


def _subclass(tensor: Any, of: Callable[[Any], Template]) -> Template:
    if not hasattr(tensor, "__tensor_flatten__") or tensor.requires_grad:
        raise Unrecordable(f"it returns a {type(tensor).__name__} that can't be rebuilt")
    names, context = tensor.__tensor_flatten__()
    inner = of({name: getattr(tensor, name) for name in names})
    unflatten, layout = type(tensor).__tensor_unflatten__, (tensor.shape, tensor.stride())
    return lambda tensors: unflatten(inner(tensors), context, *layout)


def _object(value: Any, of: Callable[[Any], Template]) -> Template:
    """A dataclass, a subclass of `dict`, or any object that its attributes describe."""
    kind: Any = type(value)
    slots = [
        member
        for base in kind.__mro__
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
        and "__slots__" in vars(base)
        and hasattr(value, member.__name__)
    ]
    is_described = hasattr(value, "__dict__") or slots
    is_python = kind.__new__ in (object.__new__, dict.__new__, types.SimpleNamespace.__new__)
    if not (is_described and is_python):
        raise Unrecordable(f"it returns a {kind.__name__}, which can't be rebuilt")
    items = dict(value) if isinstance(value, dict) else {}
    parts = of(
        [dict(getattr(value, "__dict__", {})), [slot.__get__(value) for slot in slots], items]
    )

    def rebuild(tensors: Sequence[Any]) -> Any:
        attributes, held, entries = parts(tensors)
        made = kind.__new__(kind)
        getattr(made, "__dict__", {}).update(attributes)
        for slot, item in zip(slots, held, strict=True):
            slot.__set__(made, item)
        for key, item in entries.items():
            made[key] = item
        return made

    return rebuild
