"""What stands between a call and its kernel: modes, autocast, transforms and Dynamo's hook."""

from collections.abc import Callable
from typing import Any

import torch
from torch import overrides
from torch._C._dynamo import eval_frame
from torch.amp import autocast_mode
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

dispatch_depth = torch._C._len_torch_dispatch_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
pop_dispatch_mode = torch._C._pop_torch_dispatch_stack
without_top_dispatch_mode = _python_dispatch._pop_mode_temporarily
without_dispatch_modes = _python_dispatch._disable_current_modes
without_torch_dispatch = torch._C._DisableTorchDispatch
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
without_python_dispatcher = torch._C._DisablePythonDispatcher
# Among these are the flags that entering a dispatch mode sets.
DISPATCH_GLOBALS = vars(_python_dispatch)

function_depth = torch._C._len_torch_function_stack
function_modes = overrides._get_current_function_mode_stack
top_function_mode = overrides._get_current_function_mode
push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
has_function_mode = torch._C._is_torch_function_mode_enabled
is_torch_function_off = torch._C._is_torch_function_all_disabled
with_torch_function = torch._C._EnableTorchFunction
without_torch_function = torch._C.DisableTorchFunction

is_autocasting = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast
enter_autocast = autocast_mode._enter_autocast
exit_autocast = autocast_mode._exit_autocast

is_transforming = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
# This is native, and doesn't import Dynamo.
set_eval_frame = eval_frame.set_eval_frame

# PyTorch's C++ reads these when it takes an op such as attention apart, above any dispatch mode.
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
