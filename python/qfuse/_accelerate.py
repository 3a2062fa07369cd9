"""`accelerate`: puts a model's quantizers through `jit`, and leaves the rest of it eager.

Libraries are recognised by the names of their classes, so none is imported.
"""

import re
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module

from qfuse._jit import cache_of, jit
from qfuse._jit.cache import Allowance
from qfuse._nodes import PLAIN
from qfuse._program import check_mode

_Model = TypeVar("_Model", bound=Module)

# By package, the base classes whose whole `forward` is quantization.
_QUANTIZERS = {
    "torch": re.compile(r"FakeQuantizeBase|.*MinMaxObserver"),
    "torchao": re.compile(r"FakeQuantizerBase|FakeQuantizeBase|.*MinMaxObserver"),
    "quark": re.compile(r"FakeQuantizeBase|FrozenScaledFakeQuantize"),
    "brevitas": re.compile(r"QuantProxyFromInjector"),
}
# In other packages, a module with no children quantizes if its class has such a name.
_NAMES = re.compile(r".*(FakeQuant.*|Quantizer|Quantize)")
# The `forward` that compressed-tensors gives a layer quantizes through this global.
_HELPER = "forward_quantize"


class _Forward:
    """A module's accelerated `forward`. A copy of the module gets one of its own."""

    def __init__(
        self, module: Module, own: Callable[..., Any] | None, mode: str, allowance: Allowance
    ) -> None:
        """`own` is the `forward` that the instance had, in place of its class's."""
        self.module, self.own, self.mode, self.allowance = module, own, mode, allowance
        self.__wrapped__ = own or types.MethodType(type(module).forward, module)
        if _calls_helper(own):
            self.call = _with_helper(own, self._jit)
        else:
            self.call = self._jit(self.__wrapped__)

    def _jit(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jit(fn, mode=self.mode)
        if cache := cache_of(jitted):
            cache.allowance = self.allowance
        return jitted

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.module, self.own, self.mode, self.allowance)

    def __getattr__(self, name: str) -> Any:
        # A library that wraps or unwraps the method looks for these.
        if name in ("__func__", "__self__", "__name__", "__qualname__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


def _calls_helper(forward: Any) -> bool:
    function = getattr(forward, "__func__", None)
    return isinstance(function, types.FunctionType) and (
        _HELPER in function.__code__.co_names and _HELPER in function.__globals__
    )


def _with_helper(method: Any, wrap: Callable[[Any], Any]) -> Callable[..., Any]:
    """The same code with globals of its own, so that no other model is touched."""
    function = method.__func__
    names = function.__globals__ | {_HELPER: wrap(function.__globals__[_HELPER])}
    twin = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return types.MethodType(twin, method.__self__)


def _is_quantizer(module: Module) -> bool:
    for base in type(module).__mro__:
        pattern = _QUANTIZERS.get(base.__module__.partition(".")[0])
        if pattern and pattern.fullmatch(base.__name__):
            return True
    own = vars(module).get("forward")
    if isinstance(own, _Forward) or _calls_helper(own):
        return True
    if next(module.children(), None) is not None:
        return False
    # A quantized weight is a tensor subclass, whose ops quantize the layer's input.
    weights = (type(weight) for weight in module.parameters(recurse=False))
    if any(kind not in PLAIN and kind.__module__.startswith("torchao.") for kind in weights):
        return True
    return not type(module).__module__.startswith("torch.") and bool(
        _NAMES.fullmatch(type(module).__name__)
    )


def _quantizers(module: Module) -> Iterator[Module]:
    if _is_quantizer(module):
        yield module
    else:
        for child in module.children():
            yield from _quantizers(child)


def accelerate(model: _Model, *, mode: str = "default") -> _Model:
    """Fuses the quantizers of a model that is already quantized or prepared, and returns it.

    Each quantizer's `forward` goes through `jit`, on that instance alone. No class, parameter or
    buffer changes. As with `jit`, there is no second derivative through a quantizer.
    """
    check_mode(mode)
    if not isinstance(model, Module):
        raise TypeError(f"accelerate takes a module, not {type(model).__name__}. Use qfuse.jit")
    found, allowance = [*dict.fromkeys(_quantizers(model))], Allowance()
    for module in found:
        own = vars(module).get("forward")
        if not (isinstance(own, _Forward) and own.mode == mode):
            own = own.own if isinstance(own, _Forward) else own
            vars(module)["forward"] = _Forward(module, own, mode, allowance)
    if not found:
        message = (
            "qfuse.accelerate found no quantizer that it knows. Call it after the model has been "
            "quantized, or use qfuse.jit on the quantizing function"
        )
        warnings.warn(message, stacklevel=2)
    return model


def accelerated_mode(model: Any) -> str | None:
    """The mode that a model has been accelerated with, if it has been."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    forwards = (vars(module).get("forward") for module in modules)
    return next((forward.mode for forward in forwards if isinstance(forward, _Forward)), None)
