"""PyTorch's global and per-thread switches, as far as they decide which ops a call runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from qfuse._jit.bytecode import returns_its_argument

_DEVICES = ("cpu", "cuda")
_TRANSFORMS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
)
# PyTorch's C++ reads these when it takes an op such as attention apart, above the recorder.
BACKEND_SWITCHES: list[Callable[[], Any]] = [
    getattr(torch._C, name)
    for name in (
        "_get_flash_sdp_enabled _get_mem_efficient_sdp_enabled _get_math_sdp_enabled "
        "_get_cudnn_sdp_enabled _get_overrideable_sdp_enabled _get_sdp_priority_order "
        "_get_math_sdp_allow_fp16_bf16_reduction _get_cudnn_enabled _get_mkldnn_enabled "
        "_get_cudnn_deterministic _get_deterministic_algorithms"
    ).split()
    if hasattr(torch._C, name)
]
saving_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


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
    modes = _get_current_function_mode_stack()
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
    (
        *_TRANSFORMS,
        torch._C._is_any_autocast_enabled,
        torch._C._is_torch_function_mode_enabled,
        saving_hooks,
    ),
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
    return torch.is_autocast_cache_enabled() and torch._C._is_any_autocast_enabled()
