"""Dynamo and AOTAutograd. Importing them takes a second, so `qfuse.jit` stays clear of this."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch._dynamo
from torch._dynamo import callback, eval_frame, exc, utils
from torch._dynamo.backends import common
from torch._functorch import partitioners
from torch._functorch._aot_autograd import graph_compile
from torch._guards import TracingContext as TracingContext

from qfuse._torch.config import patched_in_thread

aot_autograd = common.aot_autograd
min_cut_partition = partitioners.min_cut_rematerialization_partition
# Has Dynamo trace the frame again. No other restart passes through a back end.
Restart = exc.TensorifyScalarRestartAnalysis

config: Any = torch._dynamo.config
reset = torch._dynamo.reset
list_backends = torch._dynamo.list_backends
skip_code = eval_frame.skip_code
callback_handler = callback.callback_handler
compilation_metrics = utils.get_compilation_metrics
counters = utils.counters
graph_break_reasons = utils.graph_break_reasons
original_codes = utils.orig_code_map


def unlimited() -> contextlib.AbstractContextManager[None]:
    """Past its limits Dynamo would run a function eagerly, under a back end's name."""
    return patched_in_thread(config, recompile_limit=2**20, accumulated_recompile_limit=2**20)


def original_of(fn: Any) -> Any:
    """The function or module that `torch.compile` was given, or else `fn`."""
    return eval_frame.innermost_fn(getattr(fn, "_orig_mod", fn))


def backends_of(fn: Any) -> Iterator[Any]:
    """What `torch.compile` made of its arguments for `fn`: it has `compiler_fn` and `kwargs`."""
    fn = getattr(fn, "_compiled_call_impl", None) or fn  # `Module.compile` leaves it there.
    contexts = [getattr(fn, "dynamo_ctx", None)]
    if hasattr(fn, "_torchdynamo_orig_callable"):
        contexts += [cell.cell_contents for cell in getattr(fn, "__closure__", None) or ()]
    for context in contexts:
        backend = getattr(context, "callback", None)
        while backend is not None and not hasattr(backend, "compiler_fn"):
            backend = getattr(backend, "_torchdynamo_orig_backend", None)
        if backend is not None:
            yield backend


_KEEPS_FLOATS = ContextVar("keeps_floats", default=False)
_tensorify = vars(graph_compile)["tensorify_python_scalars"]


def _tensorify_unless_kept(*args: Any, **kwargs: Any) -> Any:
    return None if _KEEPS_FLOATS.get() else _tensorify(*args, **kwargs)


# PyTorch's only switch for this pass is an environment variable, which some releases read once.
vars(graph_compile)["tensorify_python_scalars"] = _tensorify_unless_kept


@contextlib.contextmanager
def floats_as_numbers() -> Iterator[None]:
    """Keeps AOTAutograd from turning symbolic floats into 0-d tensors, in this thread alone."""
    token = _KEEPS_FLOATS.set(True)
    try:
        yield
    finally:
        _KEEPS_FLOATS.reset(token)
