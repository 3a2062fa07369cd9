"""Leaves a thread as a recording found it, wherever in that recording Ctrl-C has struck."""

import gc
import sys
from collections.abc import Callable

import torch

from qfuse._torch.autograd import pop_saving_hooks, saving_hooks
from qfuse._torch.modes import (
    DISPATCH_GLOBALS,
    dispatch_depth,
    function_depth,
    pop_dispatch_mode,
    pop_function_mode,
    without_torch_function,
)


def note_thread() -> Callable[[], None]:
    """Gives a function that takes away the modes, tracer and hooks that have been added since.

    Each is also removed by the block that adds it, unless an interrupt falls just as that begins
    or ends.
    """
    tracer, hooks, callbacks = sys.gettrace(), saving_hooks(), [*gc.callbacks]
    functions, ops = function_depth(), dispatch_depth()
    flags = {name: flag for name, flag in DISPATCH_GLOBALS.items() if type(flag) is bool}
    has_grad = torch.is_grad_enabled()
    # Leaving it puts back the state that it was entered in, however often.
    overrides = without_torch_function()
    try:  # Unlike `with` in Python 3.14, this has no gap for an interrupt after entering.
        overrides.__enter__()
    finally:
        overrides.__exit__(None, None, None)

    def put_back() -> None:
        sys.settrace(tracer)
        gc.callbacks[:] = callbacks
        while function_depth() > functions:
            pop_function_mode()
        while dispatch_depth() > ops:
            pop_dispatch_mode(None)
        DISPATCH_GLOBALS.update(flags)
        while saving_hooks() not in (hooks, None):
            pop_saving_hooks()
        torch.set_grad_enabled(has_grad)
        overrides.__exit__(None, None, None)

    return put_back
