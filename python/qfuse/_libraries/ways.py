"""How a quantizer's `forward` is put through `jit`: whole, as a rule."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module

from qfuse._jit.functions import Jitted, jitted_callable
from qfuse._libraries.halves import by_halves

FLOAT8_PRODUCT = "matmul_with_hp_or_float8_args"


def whole(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class Way(NamedTuple):
    """A function for `jit`, and how to call what that gives. Each takes the module first."""

    recorded: Callable[..., Any] = whole
    call: Callable[..., Any] = Jitted.__call__


def way_of(kind: type[Module]) -> Way:
    names = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if ("quark", "ScaledFakeQuantize") in names:
        return Way(_without_counting, _count_afterwards)
    if ("torchao", "Float8Linear") in names and FLOAT8_PRODUCT in kind.forward.__code__.co_names:
        with contextlib.suppress(TypeError):
            _halves(kind.forward.__globals__[FLOAT8_PRODUCT], False)
            return Way(call=_with_fused_product)
    return Way()


def _without_counting(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Quark's observers add to a Python counter, which no replay could follow. So this also gives
    the tensors whose tokens are still to be counted."""
    observer: Any = module.observer
    counted: list[Any] = []
    observer.record_observed_tokens = counted.append
    try:
        return whole(module, *args, **kwargs), counted
    finally:
        # Another thread may have been first.
        with contextlib.suppress(AttributeError):
            del observer.record_observed_tokens


def _count_afterwards(jitted: Jitted, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    result, counted = jitted(module, *args, **kwargs)
    for tensor in counted:
        module.observer.record_observed_tokens(tensor)
    return result


@functools.cache
def _halves(function: Any, fast: bool) -> Any:
    return by_halves(function, functools.partial(jitted_callable, fast=fast))


def _with_fused_product(jitted: Jitted, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the same code with globals of its own, so that no other model is touched."""
    forward = type(module).forward
    product = _halves(forward.__globals__[FLOAT8_PRODUCT], jitted._qfuse_cache.fast)
    names = forward.__globals__ | {FLOAT8_PRODUCT: product}
    twin = types.FunctionType(forward.__code__, names, None, forward.__defaults__)
    return twin(module, *args, **kwargs)
