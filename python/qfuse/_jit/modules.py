"""What `jit` returns for a module: a twin, which shares its `__dict__` and is of a subclass.

So the twin has the module's parameters, children, hooks and methods, and differs only in its call.
As a key it equals the module, and its class equals the module's, since libraries look up both.
"""

import copy
import functools
import operator
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.nn import Module

from qfuse import _pickled
from qfuse._jit.cache import Cache
from qfuse._torch.modes import dispatch_depth

_CALL = Module.__call__


class Twin:
    """Each twin has a class of its own, which holds these."""

    __wrapped__: Any
    _qfuse_cache: Cache

    def __init_subclass__(cls) -> None:
        """The module's class may want arguments for this, or enter its subclasses in a registry."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.__wrapped__
        if _is_traced_by_path():
            return type(module).__call__(self, *args, **kwargs)
        if dispatch_depth():
            return module(*args, **kwargs)
        return self._qfuse_cache.traces.call((module, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if isinstance(other, Twin) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    @property
    def __class__(self) -> Any:
        return type(self.__wrapped__)

    @__class__.setter
    def __class__(self, kind: Any) -> None:
        """A parametrization, for one, gives a module another class."""
        self.__wrapped__.__class__ = kind
        become_twin(self, self.__wrapped__, self._qfuse_cache)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _pickled.jit, (self.__wrapped__, self._qfuse_cache.mode)

    def __copy__(self) -> Any:
        return twin_of(copy.copy(self.__wrapped__), self._qfuse_cache.fast)

    def __deepcopy__(self, memo: Any) -> Any:
        twin = memo[id(self)] = _Blank()
        module = copy.deepcopy(self.__wrapped__, memo)
        return become_twin(twin, module, cache_for(module, self._qfuse_cache.fast))

    def _replicate_for_data_parallel(self) -> Any:
        replica = self.__wrapped__._replicate_for_data_parallel()
        return become_twin(_Blank(), replica, self._qfuse_cache)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not _pickled.load_prefixed(self, self.__wrapped__, state, prefix):
            self.__wrapped__._load_from_state_dict(state, prefix, *rest)


class _TwinClass(type):
    """A twin's class stands for its last base, which is the module's class."""

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[-1](*args, **kwargs)

    def __eq__(cls, other: object) -> bool:
        return cls is other or cls.__bases__[-1] == other

    def __hash__(cls) -> int:
        return hash(cls.__bases__[-1])


class _Blank:
    """It is yet to be given a class."""


def _is_traced_by_path() -> bool:
    """Dynamo and `torch.fx`, which replaces the call, know a model's twin and not its original."""
    return is_dynamo_compiling() or Module.__call__ is not _CALL


def twin_of(module: Module, fast: bool) -> Any:
    module = module.__wrapped__ if isinstance(module, Twin) else module
    return become_twin(_Blank(), module, cache_for(module, fast))


def cache_for(module: Module, fast: bool) -> Cache:
    """The module is an argument, so that its replicas share its recordings."""
    cache = Cache(operator.call, fast)
    cache.name, cache.defined = type(module).__name__, type(module).forward
    return cache


def become_twin(twin: Any, module: Module, cache: Cache) -> Any:
    kind: Any = type(module)

    @functools.wraps(kind.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced_by_path() or dispatch_depth():
            return type(module).forward(self, *args, **kwargs)
        return cache.traces.call((type(module).forward, module, *args), kwargs)

    members = {"__wrapped__": module, "_qfuse_cache": cache, "forward": forward}
    members |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    # It writes a new `forward` into the class of whatever it is called on.
    members |= {"recompile": module.recompile} if isinstance(module, GraphModule) else {}
    meta = _TwinClass if type(kind) is type else type("_TwinClass", (_TwinClass, type(kind)), {})
    vars(object)["__class__"].__set__(twin, meta(kind.__name__, (Twin, kind), members))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
