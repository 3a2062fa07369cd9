"""Records a definition as calls for the compiler.

Tracing through PyTorch's dispatcher costs milliseconds an op, which is more than all the rest of a
compilation. A definition uses few ops and no shapes of its own, so a stand-in that only writes down
what is done to it is enough. The compiler works out every dtype and shape.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qfuse._nodes import Traced

Call = tuple[str, list[tuple[str, Any]]]

# The names of an op's parameters, where they aren't those of a binary op.
_PARAMETERS = {
    "_assert_async": ("self", "assert_msg"),
    "_to_copy": ("self", "dtype"),
    "clamp": ("self", "min", "max"),
    "copy": ("self", "src"),
    "sym_size": ("self", "dim"),
    "transpose": ("self", "dim0", "dim1"),
    "view": ("self", "size"),
    "where": ("condition", "self", "other"),
}
# The compiler's `view` copies where it must, as `reshape` does.
_SYNONYMS = {"to": "_to_copy", "size": "sym_size", "reshape": "view"}


class Tape:
    """Calls whose results are numbered from `first`."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.calls: list[Call] = []

    def record(self, name: str, *args: Any, **kwargs: Any) -> "Symbol":
        name = _SYNONYMS.get(name, name)
        named = dict(zip(_PARAMETERS.get(name, ("self", "other")), args, strict=False)) | kwargs
        op = name if "." in name else f"aten.{name}"
        self.calls.append((op, [(key, _plain(arg)) for key, arg in named.items()]))
        return Symbol(self, self.first + len(self.calls) - 1)


def _plain(arg: Any) -> Any:
    if isinstance(arg, Symbol):
        return (arg.position,)
    return [*map(_plain, arg)] if isinstance(arg, list | tuple) else arg


def _binary(name: str, **fixed: Any) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda self, other: self.tape.record(name, self, other, **fixed)


class Symbol:
    """A tensor or a size in a definition. An argument also knows its dtype, device and rank."""

    def __init__(self, tape: Tape, position: int, traced: Traced | None = None) -> None:
        self.tape, self.position = tape, position
        if traced is not None:
            self.dtype, self.device, self.ndim = traced.dtype, traced.device, len(traced.shape)

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if not callable(getattr(torch.Tensor, name, None)):
            raise AttributeError(f"a definition can't ask for {name!r} here")
        return functools.partial(self.tape.record, name, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> "Symbol":
        return args[0].tape.record(function.__name__, *args, **(kwargs or {}))  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        raise TypeError("a definition can't branch on a value")

    def float(self) -> "Symbol":
        return self.to(torch.float32)

    __add__, __sub__ = _binary("add", alpha=1), _binary("sub", alpha=1)
    __mul__, __and__ = _binary("mul"), _binary("bitwise_and")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("lt", "le", "gt", "ge"))
