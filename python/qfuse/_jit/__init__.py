"""`jit`: records a function's ATen ops on one call, and replays them fused on later ones.

Nothing here may import `torch._dynamo`, which takes seconds.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from qfuse._jit.wrappers import cache_of, wrap
from qfuse._program import check_mode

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
    Later calls check that the attributes, globals and closures that it read are as they were, read
    the tensors among them afresh, and run only the kernels. What can't be recorded runs eagerly,
    with one warning.
    """
    check_mode(mode)
    if fn is None:
        return functools.partial(jit, mode=mode)
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not {type(fn).__name__}")
    return wrap(fn, fast=mode == "fast")
