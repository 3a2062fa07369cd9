"""`explain`: runs a function once, and reports what qfuse made of it."""

import types
from collections.abc import Callable
from typing import Any

import torch

from qfuse._backend import check_mode, compile_graph
from qfuse._copies import copied
from qfuse._fused import Recording
from qfuse._report import Report


def explain(
    fn: Callable[..., Any], /, *args: Any, mode: str | None = None, **kwargs: Any
) -> Report:
    """Compiles and calls `fn(*args, **kwargs)`, and reports the kernels and fallbacks that ran.

    `fn` is a function or a module, compiled or not. `mode` is as for `torch.compile`, and by
    default the one that `fn` was compiled with. Plain tensors in the arguments are copied first.
    """
    return record(Recording(), fn, args, kwargs, mode)


def record(
    recording: Recording,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mode: str | None,
) -> Report:
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module first, not {type(fn).__name__}")
    mode = mode or _mode_of(fn)
    check_mode(mode)
    args, kwargs = copied((args, kwargs))
    compiled = torch.compile(_afresh(fn), backend=compile_graph, mode=mode, dynamic=False)
    # Past these limits Dynamo would run the function eagerly, with nothing to report.
    limits = torch._dynamo.config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20)
    with recording, limits:
        compiled(*args, **kwargs)
    return recording.report()


def _mode_of(fn: Any) -> str:
    """The mode that `torch.compile` was given for `fn` with this back end, or else the default."""
    contexts = [getattr(fn, "dynamo_ctx", None)]
    contexts += [
        cell.cell_contents for cell in getattr(fn, "__closure__", None) or () if _is_compiled(fn)
    ]
    for context in contexts:
        backend = getattr(context, "callback", None)
        while backend is not None and not hasattr(backend, "compiler_fn"):
            backend = getattr(backend, "_torchdynamo_orig_backend", None)
        if backend is not None and backend.compiler_fn is compile_graph:
            return str(backend.kwargs.get("mode", "default"))
    return "default"


def _is_compiled(fn: Any) -> bool:
    return hasattr(fn, "_torchdynamo_orig_callable")


def _afresh(fn: Any) -> Any:
    """The plain function with its own code, so that explaining uses up no recompilation."""
    fn = torch._dynamo.eval_frame.innermost_fn(getattr(fn, "_orig_mod", fn))
    if not isinstance(fn, types.FunctionType):
        return fn
    twin = types.FunctionType(
        fn.__code__.replace(), fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
    )
    twin.__kwdefaults__ = fn.__kwdefaults__
    twin.__dict__.update(fn.__dict__)
    return twin
