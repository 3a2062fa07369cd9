"""`jit`: records a function's ATen ops on one call, and replays them fused on later ones.

Nothing here may import `torch._dynamo`, which takes seconds.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from torch.compiler import is_dynamo_compiling

from qfuse._jit.cache import Cache
from qfuse._program import check_mode

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@overload
def jit(
    fn: Callable[_Parameters, _Result], /, *, mode: str = ...
) -> Callable[_Parameters, _Result]: ...
@overload
def jit(
    *, mode: str = ...
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]: ...
def jit(fn: Any = None, /, *, mode: str = "default") -> Any:
    """Fuses a function, a method or a module's call, without Dynamo. `mode` may be `"fast"`.

    The first call with new dtypes, layouts or other arguments runs the Python code and records it.
    Later calls check that the attributes, globals and closures that it read are as they were, read
    the tensors among them afresh, and run only the kernels. What can't be recorded runs eagerly,
    with one warning.
    """
    check_mode(mode)
    if fn is None:
        return functools.partial(jit, mode=mode)
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not {type(fn).__name__}")
    cache = Cache(fn, fast=mode == "fast")
    call = cache.traces.call

    def jitted(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs) if is_dynamo_compiling() else call(args, kwargs)

    # Dynamo counts recompilations by code object, so each function has its own.
    jitted.__code__ = jitted.__code__.replace()
    is_plain = isinstance(fn, types.FunctionType)
    functools.update_wrapper(jitted, fn, updated=functools.WRAPPER_UPDATES if is_plain else ())
    jitted._qfuse_cache = cache  # type: ignore[attr-defined]
    return jitted


def cache_of(fn: Any) -> Cache | None:
    """What lies behind a function or a method that `jit` made."""
    cache = getattr(fn, "_qfuse_cache", None)
    # `functools.wraps` copies the attribute to a function that does more than call this one.
    return cache if cache and cache.fn is getattr(fn, "__wrapped__", None) else None
