"""Records a built-in definition as calls for the compiler.

Tracing through PyTorch's dispatcher costs milliseconds an op, which is more than all the rest of a
compilation. These definitions use few ops, so a stand-in that only writes down what is done to it
is enough. The compiler works out every dtype and shape.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = tuple[str, list[tuple[str, Any]]]

# The names of an op's parameters, where they aren't those of a binary op.
_PARAMETERS = {
    "_assert_async": ("self", "assert_msg"),
    "_to_copy": ("self", "dtype"),
    "amax": ("self", "dim"),
    "amin": ("self", "dim"),
    "clamp": ("self", "min", "max"),
    "constant_pad_nd": ("self", "pad", "value"),
    "copy": ("self", "src"),
    "expand": ("self", "size"),
    "full_like": ("self", "fill_value"),
    "slice": ("self", "dim", "start", "end", "step"),
    "sum": ("self", "dim"),
    "sym_size": ("self", "dim"),
    "transpose": ("self", "dim0", "dim1"),
    "unsqueeze": ("self", "dim"),
    "view": ("self", "size"),
    "where": ("condition", "self", "other"),
}


class Tape:
    """Calls on one device, whose results are numbered from `first`.

    `inline` gives the result of an op that has a definition of its own.
    """

    def __init__(self, first: int, device: torch.device, inline: Callable[..., Any]) -> None:
        self.first, self.device, self.inline = first, device, inline
        self.calls: list[Call] = []

    def record(self, name: str, *args: Any, **kwargs: Any) -> "Symbol":
        named = dict(zip(_PARAMETERS.get(name, ("self", "other")), args, strict=False)) | kwargs
        op = name if "." in name else f"aten.{name}"
        self.calls.append((op, [(key, _plain(arg)) for key, arg in named.items()]))
        return Symbol(self, self.first + len(self.calls) - 1)


def _plain(arg: Any) -> Any:
    if type(arg) is torch.memory_format:
        return str(arg).removeprefix("torch.")
    if isinstance(arg, Symbol):
        return (arg.position,)
    return [*map(_plain, arg)] if isinstance(arg, list | tuple) else arg


def _method(name: str, **fixed: Any) -> Callable[..., "Symbol"]:
    return lambda self, *args: self.tape.record(name, self, *args, **fixed)


class Symbol:
    """A tensor or a size in a definition.

    An argument knows its `dtype` and `shape`, `to` tells the first and `view` the rank. `shape` is
    for decisions, on which Dynamo then guards. `size` is for arguments, and follows each call.
    """

    def __init__(self, tape: Tape, position: int, dtype: Any = None, shape: Any = None) -> None:
        self.tape, self.position, self.device = tape, position, tape.device
        self.dtype, self.shape = dtype, shape

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if not callable(getattr(torch.Tensor, name, None)):
            raise AttributeError(f"a definition can't ask for {name!r} here")
        return functools.partial(self.tape.record, name, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if isinstance(function, torch._ops.OpOverload):
            return args[0].tape.inline(function, args, kwargs or {})
        return args[0].tape.record(function.__name__, *args, **(kwargs or {}))

    def __bool__(self) -> bool:
        raise TypeError("a definition can't branch on a value")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return math.prod(self.shape)

    def to(self, dtype: torch.dtype) -> "Symbol":
        converted = self if dtype == self.dtype else self.tape.record("_to_copy", self, dtype)
        return Symbol(self.tape, converted.position, dtype, self.shape)

    def view(self, size: Sequence[Any]) -> "Symbol":
        position = self.tape.record("view", self, size).position
        return Symbol(self.tape, position, self.dtype, [None] * len(size))

    def double(self) -> "Symbol":
        return self.to(torch.float64)

    def float(self) -> "Symbol":
        return self.to(torch.float32)

    # The compiler's `view` copies where it must.
    reshape, size = view, _method("sym_size")
    __add__, __sub__ = _method("add", alpha=1), _method("sub", alpha=1)
    __radd__, __rsub__ = __add__, _method("rsub", alpha=1)
    __mul__, __truediv__, __neg__ = map(_method, ("mul", "div", "neg"))
    __and__, __or__, __invert__ = map(_method, ("bitwise_and", "bitwise_or", "bitwise_not"))
    __lt__, __le__, __gt__, __ge__ = map(_method, ("lt", "le", "gt", "ge"))
