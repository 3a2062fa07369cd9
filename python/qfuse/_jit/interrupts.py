"""Leaves a thread as a recording found it, wherever in that recording Ctrl-C has struck."""

import gc
import sys
from collections.abc import Callable

import torch
from torch.utils import _python_dispatch

from qfuse._jit.switches import saving_hooks


def note_thread() -> Callable[[], None]:
    """Gives a function that takes away the modes, tracer and hooks that have been added since.

    Each is also removed by the block that adds it, unless an interrupt falls just as that begins
    or ends.
    """
    tracer, hooks, callbacks = sys.gettrace(), saving_hooks(), [*gc.callbacks]
    functions, ops = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    flags = {name: flag for name, flag in vars(_python_dispatch).items() if type(flag) is bool}
    has_grad = torch.is_grad_enabled()
    # Leaving it puts back the state that it was entered in, however often.
    overrides = torch._C.DisableTorchFunction()
    try:  # Unlike `with` in Python 3.14, this has no gap for an interrupt after entering.
        overrides.__enter__()
    finally:
        overrides.__exit__(None, None, None)

    def put_back() -> None:
        sys.settrace(tracer)
        gc.callbacks[:] = callbacks
        while torch._C._len_torch_function_stack() > functions:
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack() > ops:
            torch._C._pop_torch_dispatch_stack(None)
        vars(_python_dispatch).update(flags)
        while saving_hooks() not in (hooks, None):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        torch.set_grad_enabled(has_grad)
        overrides.__exit__(None, None, None)

    return put_back
