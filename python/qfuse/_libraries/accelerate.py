"""`accelerate`: puts a model's quantizers through `jit`, and leaves the rest of it eager.

Libraries are recognised by the names of their classes, so none is imported.
"""

import re
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module

from qfuse._graph.nodes import PLAIN
from qfuse._jit.cache import Allowance
from qfuse._libraries.forwards import Accelerated, calls_helper, install
from qfuse._runtime.program import check_mode

_Model = TypeVar("_Model", bound=Module)

# By package, the base classes whose `forward` is quantization, or a product of quantized operands.
_QUANTIZERS = {
    "torch": re.compile(r"FakeQuantizeBase|.*MinMaxObserver"),
    "torchao": re.compile(r"FakeQuantizerBase|FakeQuantizeBase|.*MinMaxObserver|Float8Linear"),
    "quark": re.compile(r"FakeQuantizeBase|FrozenScaledFakeQuantize"),
    "brevitas": re.compile(r"QuantProxyFromInjector"),
}
# In other packages, a module with no children quantizes if its class has such a name.
_NAMES = re.compile(r".*(FakeQuant.*|Quantizer|Quantize)")


def _is_quantizer(module: Module) -> bool:
    for base in type(module).__mro__:
        pattern = _QUANTIZERS.get(base.__module__.partition(".")[0])
        if pattern and pattern.fullmatch(base.__name__):
            return True
    own = vars(module).get("forward")
    if isinstance(own, Accelerated) or calls_helper(own):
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
    buffer changes.
    """
    check_mode(mode)
    if not isinstance(model, Module):
        raise TypeError(f"accelerate takes a module, not {type(model).__name__}. Use qfuse.jit")
    found, allowance = [*dict.fromkeys(_quantizers(model))], Allowance()
    for module in found:
        own = vars(module).get("forward")
        if not (isinstance(own, Accelerated) and own.mode == mode):
            install(module, mode, allowance)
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
    return next((forward.mode for forward in forwards if isinstance(forward, Accelerated)), None)
