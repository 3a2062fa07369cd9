"""`explain`: runs a function once, and reports what qfuse made of it."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from qfuse._base.report import GraphBreak, Report
from qfuse._jit import cache_of, jit
from qfuse._libraries.accelerate import accelerate, accelerated_mode
from qfuse._runtime.observer import Observer
from qfuse._runtime.program import COMPILE_MODES, check_mode
from qfuse._tools.measure.backends import uncompiled
from qfuse._torch.copies import copied
from qfuse._torch.modules import is_compiled_module

# Dynamo names a break only when it traces, and a function's second report finds it compiled.
_BREAKS: weakref.WeakKeyDictionary[Any, list[GraphBreak]] = weakref.WeakKeyDictionary()


def explain(
    fn: Callable[..., Any], /, *args: Any, mode: str | None = None, **kwargs: Any
) -> Report:
    """Compiles and calls `fn(*args, **kwargs)`, and reports the kernels and fallbacks that ran.

    `fn` is a function or a module, compiled or not. `mode` is as for `torch.compile`, and by
    default the one that `fn` was compiled with. Plain tensors in the arguments are copied first.
    """
    return record(Observer(), fn, args, kwargs, mode)


def record(
    observer: Observer,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mode: str | None,
) -> Report:
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module first, not {type(fn).__name__}")
    while isinstance(fn, functools.partial):
        args, kwargs = (*fn.args, *args), fn.keywords | kwargs
        fn = fn.func
    args, kwargs = copied((args, kwargs))
    cache = cache_of(fn)
    if cache and mode not in (None, cache.mode):
        fn = jit(uncompiled(fn), mode=mode or "default")
    accelerated = None if cache or is_compiled_module(fn) else accelerated_mode(fn)
    if accelerated and mode not in (None, accelerated):
        fn = accelerate(copy.deepcopy(fn), mode=mode)  # type: ignore[type-var]
    if cache or accelerated:
        with observer:
            fn(*args, **kwargs)
    else:
        _through_dynamo(observer, fn, args, kwargs, mode)
    return observer.report()


def _through_dynamo(
    observer: Observer, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mode: str | None
) -> None:
    # These import Dynamo.
    from qfuse._dynamo.backend import compile_graph, graph_breaks
    from qfuse._tools.uncompiled import watching
    from qfuse._torch import dynamo

    ours = (each for each in dynamo.backends_of(fn) if each.compiler_fn is compile_graph)
    mode = mode or next((each.kwargs.get("mode") for each in ours), None) or "default"
    check_mode(mode, COMPILE_MODES)
    compiled = torch.compile(uncompiled(fn), backend=compile_graph, mode=mode, dynamic=False)
    reasons = dynamo.graph_break_reasons
    known = len(reasons)
    with observer, dynamo.unlimited(), watching(observer):
        compiled(*args, **kwargs)
    # A break with no op before it ends no graph.
    breaks = graph_breaks(reasons[known:])
    with contextlib.suppress(TypeError):  # Not every callable has weak references.
        breaks = _BREAKS[fn] = [*dict.fromkeys(_BREAKS.get(fn, []) + breaks)]
    observer.graph_breaks += breaks
