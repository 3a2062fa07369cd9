"""What `jit` returns for a module: a twin, which shares its `__dict__` and is of a subclass.

So the twin has the module's parameters, children, hooks and methods, and differs only in its call.
"""

import copy
import functools
import operator
from typing import Any

from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from qfuse import _pickled
from qfuse._jit.cache import Cache

_CALL = Module.__call__


class Twin:
    """Each twin has a class of its own, which holds these."""

    __wrapped__: Any
    _qfuse_cache: Cache

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.__wrapped__
        # While `torch.fx` traces, it has replaced the call, and knows only the twin.
        if is_dynamo_compiling() or Module.__call__ is not _CALL:
            return type(module).__call__(self, *args, **kwargs)
        if _len_torch_dispatch_stack():
            return module(*args, **kwargs)
        return self._qfuse_cache.traces.call((module, *args), kwargs)

    @property
    def __class__(self) -> Any:
        return type(self.__wrapped__)

    @__class__.setter
    def __class__(self, kind: Any) -> None:
        """A parametrization, for one, gives a module another class."""
        self.__wrapped__.__class__ = kind
        become_twin(self, self.__wrapped__, self._qfuse_cache)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _pickled.jit, (self.__wrapped__, "fast" if self._qfuse_cache.fast else "default")

    def __copy__(self) -> Any:
        return twin_of(copy.copy(self.__wrapped__), self._qfuse_cache.fast)

    def __deepcopy__(self, memo: Any) -> Any:
        return twin_of(copy.deepcopy(self.__wrapped__, memo), self._qfuse_cache.fast)

    def _replicate_for_data_parallel(self) -> Any:
        replica = self.__wrapped__._replicate_for_data_parallel()
        return become_twin(Blank(), replica, self._qfuse_cache)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not _pickled.load_prefixed(self, self.__wrapped__, state, prefix):
            self.__wrapped__._load_from_state_dict(state, prefix, *rest)


class Blank:
    """It is yet to be given a class."""


def twin_of(module: Module, fast: bool) -> Any:
    module = module.__wrapped__ if isinstance(module, Twin) else module
    return become_twin(Blank(), module, cache_for(module, fast))


def cache_for(module: Module, fast: bool) -> Cache:
    """The module is an argument, so that its replicas share its recordings."""
    cache = Cache(operator.call, fast)
    cache.name, cache.defined = type(module).__name__, module.forward
    return cache


def become_twin(twin: Any, module: Module, cache: Cache) -> Any:
    kind: Any = type(module)

    @functools.wraps(kind.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or Module.__call__ is not _CALL or _len_torch_dispatch_stack():
            return type(module).forward(self, *args, **kwargs)
        return cache.traces.call((module.forward, *args), kwargs)

    members = {"__wrapped__": module, "_qfuse_cache": cache, "forward": forward}
    members |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    # A class's own `__init_subclass__` may want arguments, or enter its subclasses in a registry.
    base = type("Twin", (Twin,), {"__init_subclass__": lambda _kind: None})
    vars(object)["__class__"].__set__(twin, type(kind)(kind.__name__, (base, kind), members))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
