"""PyTorch's global and per-thread switches, as far as they decide which ops a call runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from qfuse._jit.bytecode import returns_its_argument
from qfuse._torch.autograd import saving_hooks
from qfuse._torch.modes import (
    DeviceContext,
    dispatch_depth,
    function_modes,
    has_function_mode,
    is_autocasting,
    is_jit_tracing,
    is_transforming,
)

_DEVICES = ("cpu", "cuda")
_TRANSFORMS = (dispatch_depth, is_transforming, is_jit_tracing)


def is_checkpointed() -> bool:
    """Activation checkpointing needs a call to save the same tensors each time that it is made."""
    hooks = saving_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def _keeps_values(hook: Any) -> bool:
    if getattr(hook, "__module__", "") in ("torch.utils.checkpoint", "torch.autograd.graph"):
        return True
    code = getattr(hook, "__code__", None)
    return hook is torch.Tensor.detach or (code is not None and returns_its_argument(code))


def _describe_modes() -> Any:
    """Autocast and the default device. It is `None` while something else needs to see each op."""
    modes = function_modes()
    if any(active() for active in _TRANSFORMS) or not all(type(m) is DeviceContext for m in modes):
        return None
    # A replay saves other tensors than eager, so a hook that changes them would act differently.
    if torch.is_grad_enabled() and not all(map(_keeps_values, saving_hooks() or ())):
        return "hooks on saved tensors may change them"
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in _DEVICES]
    devices = [str(mode.device) for mode in modes]
    return (casts, torch.is_autocast_cache_enabled(), devices) if any(casts) or devices else ()


class Context(NamedTuple):
    """As `qfuse._native.Traces` takes it."""

    settings: tuple[Callable[[], Any], ...]
    mode_flags: tuple[Callable[[], Any], ...]
    describe_modes: Callable[[], Any]
    saving_hooks: Callable[[], Any]
    is_checkpointed: Callable[[], bool]


CONTEXT = Context(
    (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype),
    (*_TRANSFORMS, is_autocasting, has_function_mode, saving_hooks),
    _describe_modes,
    saving_hooks,
    is_checkpointed,
)


def settable() -> Any:
    """The switches that a call may set for a while, but must leave as it found them."""
    casts = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES]
    return [get() for get in CONTEXT.settings], casts, torch.is_autocast_cache_enabled()


def caches_casts() -> bool:
    """Whether autocast would keep its cast of a weight beyond a call that is made now."""
    return torch.is_autocast_cache_enabled() and is_autocasting()
