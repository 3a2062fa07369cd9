"""Rebuilds a nested result around new tensors."""

import enum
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
    value: Any, position: Callable[[Tensor], int], is_outer: Callable[[Any], bool]
) -> Template:
    """A function from a list of tensors to a value like this one.

    `position` places each tensor in that list. An object that was there before the call is kept.
    """

    def of(part: Any, depth: int) -> Template:
        kind = type(part)
        if kind in PLAIN:
            return operator.itemgetter(position(part))
        if isinstance(part, _IMMUTABLE) or (is_outer(part) and not isinstance(part, tuple)):
            return lambda _tensors: part
        if depth > 32:
            raise Unrecordable("its result is nested too deeply")
        if isinstance(part, tuple | list):
            items = [of(item, depth + 1) for item in part]
            make = _sequence_maker(kind)
            return lambda tensors: make([item(tensors) for item in items])
        if isinstance(part, Tensor):
            return _subclass(part, lambda inner: of(inner, depth + 1))
        if kind is dict:
            entries = {key: of(item, depth + 1) for key, item in part.items()}
            return lambda tensors: {key: item(tensors) for key, item in entries.items()}
        return _object(part, lambda inner: of(inner, depth + 1))

    return of(value, 0)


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
