"""What `jit` returns for a callable that is no module."""

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from qfuse import _pickled
from qfuse._jit.cache import Cache


class Jitted:
    """It acts as its callable does, in a class, in a copy and in a pickle.

    While something else traces ops, it calls the original.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any], fast: bool) -> None:
        is_plain = isinstance(fn, types.FunctionType)
        functools.update_wrapper(self, fn, updated=functools.WRAPPER_UPDATES if is_plain else ())
        self._qfuse_cache = Cache(fn, fast)
        self._qfuse_call = self._qfuse_cache.traces.call
        # `torch.compile` then starts from the original. It counts recompilations by code object,
        # and all of these have one `__call__`.
        self._torchdynamo_orig_callable, self._torchdynamo_wrapper_id = fn, id(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._qfuse_call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"qfuse.jit({self.__wrapped__!r})"

    def __reduce__(self) -> Any:
        return _pickled.jit, (self.__wrapped__, self._qfuse_cache.mode)


class JittedFunction(Jitted):
    def __get__(self, instance: Any, _owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, _memo: Any) -> "JittedFunction":
        return self

    def __reduce__(self) -> Any:
        """One that `@jit` has put in its function's place is found again by name."""
        found: Any = sys.modules.get(self.__module__)
        for name in self.__qualname__.split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else super().__reduce__()


class JittedMethod(JittedFunction):
    """Each module has recordings of its own, so that no number of layers crowds them out."""

    def __init__(self, fn: Callable[..., Any], fast: bool) -> None:
        super().__init__(fn, fast)
        self._qfuse_caches: dict[int, Cache] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        shared = cache = self._qfuse_cache
        # `DataParallel` makes new replicas for each step.
        if args and isinstance(owner := args[0], Module) and "_is_replica" not in vars(owner):
            if id(owner) not in self._qfuse_caches:
                self._qfuse_caches[id(owner)] = Cache(shared.fn, shared.fast, shared)
                weakref.finalize(owner, self._qfuse_caches.pop, id(owner), None)
            cache = self._qfuse_caches[id(owner)]
        return cache.traces.call(args, kwargs)


def jitted_callable(fn: Callable[..., Any], fast: bool) -> Jitted:
    fn = fn.__wrapped__ if isinstance(fn, Jitted) else fn
    if not isinstance(fn, types.FunctionType):
        return Jitted(fn, fast)
    takes_self = fn.__code__.co_varnames[: min(1, fn.__code__.co_argcount)] == ("self",)
    return (JittedMethod if takes_self else JittedFunction)(fn, fast)
