"""Autograd's nodes, its hooks on saved tensors, and forward mode."""

import functools
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch.autograd import forward_ad

FunctionBase = torch._C._FunctionBase

input_metadata: Callable[[Any], Any] = attrgetter("_input_metadata")
sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
next_sequence_number = torch._C._autograd._get_sequence_nr

saving_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
pop_saving_hooks = torch._C._autograd._pop_saved_tensors_default_hooks

# Where forward mode keeps its level, which is negative while it is off.
DUAL_LEVEL = (vars(forward_ad), "_current_level")
dual_level: Callable[[], int] = functools.partial(dict.__getitem__, *DUAL_LEVEL)


def skips_gradients() -> bool:
    """Whether this thread is in a backward pass to chosen inputs. Nodes then give no others."""
    if torch._C._current_graph_task_id() < 0:
        return False
    with torch.enable_grad():
        node: Any = torch.ones((), device="cpu", requires_grad=True).neg().grad_fn
    return node(torch.ones((), device="cpu")) is None
