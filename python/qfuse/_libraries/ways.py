"""How a quantizer's `forward` is put through `jit`: whole, as a rule."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module

from qfuse._jit.cache import Allowance
from qfuse._jit.functions import Jitted, jitted_callable
from qfuse._libraries.halves import by_halves
from qfuse._libraries.overrides import Override, can_override

FLOAT8_PRODUCT = "matmul_with_hp_or_float8_args"


def whole(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class Way(NamedTuple):
    """A function for `jit`, and how to call what that gives. Each takes the module first."""

    recorded: Callable[..., Any] = whole
    call: Callable[..., Any] = Jitted.__call__


def way_of(kind: type[Module], mode: str, allowance: Allowance) -> Way:
    names = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if ("quark", "ScaledFakeQuantize") in names:
        return Way(_without_counting, _count_afterwards)
    if ("torchao", "Float8Linear") in names and can_override(kind.forward, FLOAT8_PRODUCT):
        with contextlib.suppress(TypeError):
            return _with_fused_product(kind.forward, mode, allowance)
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
    if "record_observed_tokens" in vars(module.observer):
        # It is the user's own, or another thread is in the midst of a call.
        return whole(module, *args, **kwargs)
    result, counted = jitted(module, *args, **kwargs)
    for tensor in counted:
        module.observer.record_observed_tokens(tensor)
    return result


# The layers of one model share their recordings.
_products: weakref.WeakKeyDictionary[Allowance, Any] = weakref.WeakKeyDictionary()


def _with_fused_product(forward: Any, mode: str, allowance: Allowance) -> Way:
    if allowance not in _products:
        jit = functools.partial(jitted_callable, fast=mode == "fast")
        _products[allowance] = by_halves(forward.__globals__[FLOAT8_PRODUCT], jit)
    override, product = Override(forward, FLOAT8_PRODUCT), _products[allowance]
    return Way(call=lambda _, *args, **kwargs: override.with_value(product)(*args, **kwargs))
