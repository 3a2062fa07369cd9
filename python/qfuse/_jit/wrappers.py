"""What `jit` returns for each kind of callable. Inside `torch.compile`, each calls the original."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from qfuse._jit.cache import Cache


def wrap(fn: Callable[..., Any], fast: bool) -> Any:
    if isinstance(fn, Module):
        return JittedModule(fn, fast)
    if isinstance(fn, types.MethodType):
        return _BoundMethod(fn, fast)
    cache = Cache(fn, fast)
    jitted: Any = _method(fn, cache) if _takes_self(fn) else _function(fn, cache)
    # Dynamo counts recompilations by code object, so each function has its own.
    jitted.__code__ = jitted.__code__.replace()
    is_plain = isinstance(fn, types.FunctionType)
    functools.update_wrapper(jitted, fn, updated=functools.WRAPPER_UPDATES if is_plain else ())
    jitted._qfuse_cache = cache
    return jitted


def cache_of(fn: Any) -> Cache | None:
    """What lies behind a callable that `jit` made."""
    cache = getattr(fn, "_qfuse_cache", None)
    # `functools.wraps` copies the attribute to a function that does more than call this one.
    return cache if cache and cache.fn is getattr(fn, "__wrapped__", None) else None


def _takes_self(fn: Any) -> bool:
    code = fn.__code__ if isinstance(fn, types.FunctionType) else None
    return code is not None and code.co_varnames[: min(1, code.co_argcount)] == ("self",)


def _function(fn: Callable[..., Any], cache: Cache) -> Callable[..., Any]:
    call = cache.traces.call

    def jitted(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs) if is_dynamo_compiling() else call(args, kwargs)

    return jitted


class _Caches(dict[Cache, Cache]):
    """A module keeps the recordings of its own methods, so that they go when it does."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Caches, ()


def _method(fn: Callable[..., Any], shared: Cache) -> Callable[..., Any]:
    def jitted(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return fn(self, *args, **kwargs)
        cache = shared
        if isinstance(self, Module):
            caches = vars(self).get("_qfuse_caches") or vars(self).setdefault(
                "_qfuse_caches", _Caches()
            )
            cache = caches.get(shared) or caches.setdefault(shared, Cache(fn, shared.fast, shared))
        return cache.traces.call((self, *args), kwargs)

    return jitted


class _BoundMethod:
    """A copy of it is bound to the copy of its object, as a method's is."""

    def __init__(self, fn: Callable[..., Any], fast: bool) -> None:
        self.__wrapped__, self._qfuse_cache = fn, Cache(fn, fast)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._qfuse_cache.traces.call(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BoundMethod, (self.__wrapped__, self._qfuse_cache.fast)


class JittedModule(Module):
    """A module with one child, `module`, whose attributes it shows as its own."""

    def __init__(self, module: Module, fast: bool) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self._call = _BoundMethod(module, fast)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("_qfuse_cache", "__wrapped__"):
            return getattr(self._call, name)
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_call" in vars(self) and name not in vars(self):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)
