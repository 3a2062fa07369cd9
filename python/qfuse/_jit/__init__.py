"""`jit`: records a function's ATen ops on one call, and replays them fused on later ones.

Nothing here may import `torch._dynamo`, which takes seconds.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from torch.nn import Module

from qfuse._jit.cache import Cache
from qfuse._jit.functions import Jitted, jitted_callable
from qfuse._jit.modules import Twin, twin_of
from qfuse._runtime.program import check_mode

__all__ = ["cache_of", "jit"]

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
    Later calls check that all which it read is as it was, read the tensors among that afresh, and
    run only the kernels. A call that can't be repeated so runs eagerly, with one warning.
    """
    check_mode(mode)
    if fn is None:
        return functools.partial(jit, mode=mode)
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not {type(fn).__name__}")
    return (twin_of if isinstance(fn, Module) else jitted_callable)(fn, mode == "fast")


def cache_of(fn: Any) -> Cache | None:
    """What lies behind a callable that `jit` made."""
    fn = fn.__func__ if isinstance(fn, types.MethodType) else fn
    return fn._qfuse_cache if isinstance(fn, Jitted | Twin) else None
