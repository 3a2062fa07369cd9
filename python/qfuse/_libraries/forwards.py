"""What `accelerate` puts on a quantizer instance in place of its `forward`."""

import sys
import types
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from qfuse import _pickled
from qfuse._jit.cache import Allowance
from qfuse._jit.functions import jitted_callable
from qfuse._libraries import ways
from qfuse._libraries.overrides import Override, can_override
from qfuse._torch.modes import dispatch_depth

# The `forward` that compressed-tensors gives a layer quantizes through this global.
_HELPER = "forward_quantize"
# Python and PyTorch look for these on the instance when they copy a module.
_COPIERS = ("__reduce_ex__", "_replicate_for_data_parallel")


class Accelerated:
    __wrapped__: Any

    def __init__(self, fn: Callable[..., Any], mode: str, allowance: Allowance) -> None:
        self.mode, self.jitted = mode, jitted_callable(fn, mode == "fast")
        self.cache = self.jitted._qfuse_cache
        self.cache.allowance = self.allowance = allowance

    def __getattr__(self, name: str) -> Any:
        # A library that wraps or unwraps the method looks for these.
        if name in ("__func__", "__self__", "__name__", "__qualname__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


class ClassForward(Accelerated):
    """Runs the `forward` of the module's class. A copy of the module gets one of its own."""

    def __init__(self, module: Module, mode: str, allowance: Allowance) -> None:
        self.way = ways.way_of(type(module), mode, allowance)
        super().__init__(self.way.recorded, mode, allowance)
        self.module, self.cache.defined = module, type(module).forward
        self.cache.name = f"{type(module).__name__}.forward"

    @property
    def __wrapped__(self) -> Any:
        return types.MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if is_dynamo_compiling() or dispatch_depth():
            return ways.whole(module, *args, **kwargs)
        # Code that copies a module's `__dict__` by hand gives the copy this very object.
        caller = sys._getframe(1)
        if caller.f_code.co_qualname.startswith("Module._call_impl"):
            called = caller.f_locals["self"]
            if vars(called) is not vars(module) and vars(called).get("forward") is self:
                module = called
        return self.way.call(self.jitted, module, *args, **kwargs)

    def __reduce__(self) -> Any:
        return _pickled.class_forward, (self.module, self.mode, self.allowance)

    def attach(self) -> None:
        vars(self.module).update(
            zip(_COPIERS, (self._reduce, self._replicate), strict=True), forward=self
        )

    def _reduce(self, protocol: int) -> Any:
        module = self.module
        kind: Any = type(module)
        make, args, state, *rest = kind.__reduce_ex__(module, max(protocol, 2))
        if not isinstance(state, dict):
            return make, args, state, *rest
        state = {name: x for name, x in state.items() if name not in _COPIERS}
        # Something else may have taken the place of this since.
        if state.get("forward") is not self or args != (type(module),):
            return make, args, state, *rest
        del state["forward"]
        return _pickled.accelerated, (type(module), self.mode, self.allowance), state, *rest

    def _replicate(self) -> Module:
        replica: Module = type(self.module)._replicate_for_data_parallel(self.module)
        for name in _COPIERS:
            vars(replica).pop(name, None)
        if vars(replica).get("forward") is self:
            forward = object.__new__(ClassForward)
            vars(forward).update(vars(self), module=replica)
            forward.attach()
        return replica


class OwnForward(Accelerated):
    """Runs the `forward` that an instance had in place of its class's."""

    def __init__(self, own: Any, mode: str, allowance: Allowance) -> None:
        self.__wrapped__ = own
        self.override = Override(own.__func__, _HELPER) if calls_helper(own) else None
        fn = _helper_in(own.__func__.__globals__) if self.override else own
        super().__init__(fn, mode, allowance)
        if self.override:
            self.cache.name = _HELPER

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.override is None:
            return self.jitted(*args, **kwargs)
        if is_dynamo_compiling() or dispatch_depth():
            return self.__wrapped__(*args, **kwargs)
        return self.override.with_value(self.jitted)(self.__wrapped__.__self__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return _pickled.accelerated_forward, (self.__wrapped__, self.mode, self.allowance)


def install(module: Module, mode: str, allowance: Allowance) -> None:
    own = vars(module).get("forward")
    if own is None or isinstance(own, ClassForward):
        ClassForward(module, mode, allowance).attach()
    else:
        own = own.__wrapped__ if isinstance(own, OwnForward) else own
        vars(module)["forward"] = OwnForward(own, mode, allowance)


def calls_helper(forward: Any) -> bool:
    return can_override(getattr(forward, "__func__", None), _HELPER)


def _helper_in(names: dict[str, Any]) -> Callable[..., Any]:
    """A function that calls whatever is the helper then."""
    return types.FunctionType(_call_helper.__code__, names)


def _call_helper(*args: Any, **kwargs: Any) -> Any:
    return forward_quantize(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821
