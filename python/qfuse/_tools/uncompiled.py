"""Watches a call through Dynamo for the work that happens outside its graphs.

A dispatch mode sees each op that PyTorch runs there. NumPy has no such hook, so a profile function
notes the frames that run uncompiled, if they hold arrays or Dynamo gave up on them. Both look at
what runs, and so also find code that Dynamo set aside in an earlier call.
"""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from qfuse._base.report import Fallback, SourceLine
from qfuse._graph.limits import QFUSE_FOLDER, frames, is_platform, line_at
from qfuse._runtime.observer import Observer
from qfuse._torch.dynamo import callback_handler, compilation_metrics, original_codes, skip_code
from qfuse._torch.modes import TorchDispatchMode, set_eval_frame
from qfuse._torch.trees import tensors_in

# This runs a graph, and copies its inputs and results.
_CUDA_GRAPHS = os.path.join(QFUSE_FOLDER, "_runtime", "cuda_graphs.py")
_EXPLAIN = os.path.join(QFUSE_FOLDER, "_tools", "explain.py")
# These run no kernel, as views don't.
_FREE = ("aten.empty", "aten.new_empty", "aten.lift_fresh", "aten._unsafe_view", "aten.set_")
_BETWEEN = "it runs between Dynamo's graphs"


class _Failures:
    """Why Dynamo gave up on each function, and on which line. It keeps only its latest reasons."""

    def __init__(self) -> None:
        self.known: dict[tuple[Any, Any, Any], tuple[str, SourceLine | None]] = {}
        self.latest: Any = None

    def of(self, code: CodeType) -> tuple[str, SourceLine | None] | None:
        compilations = compilation_metrics()
        if compilations and compilations[-1] is not self.latest:
            self.latest = compilations[-1]
            for each in compilations:
                function = each.co_filename, each.co_firstlineno, each.co_name
                path, number = each.fail_user_frame_filename, each.fail_user_frame_lineno
                if why := (each.fail_reason or "").strip().partition("\n")[0]:
                    self.known[function] = why, line_at(path, number) if path and number else None
                else:
                    self.known.pop(function, None)
        return self.known.get((code.co_filename, code.co_firstlineno, code.co_name))


_failure = _Failures().of


@contextlib.contextmanager
def watching(observer: Observer) -> Iterator[None]:
    """Adds that work to the observer's fallbacks."""
    observer.mode = _Ops(observer)
    with observer.mode, _Frames(observer).profiling():
        yield


def _is_users(code: CodeType) -> bool:
    path, numpy = code.co_filename, sys.modules.get("numpy")
    in_numpy = path.startswith(tuple(p + os.sep for p in getattr(numpy, "__path__", ())))
    return not (in_numpy or is_platform(path))


def _name(code: CodeType) -> str:
    """What follows a graph break is a function of Dynamo's making, named after the user's."""
    resumed = code.co_name.removeprefix("torch_dynamo_resume_in_")
    return code.co_name if resumed == code.co_name else resumed.rpartition("_at_")[0]


def _why_eager(code: CodeType) -> str:
    if code in original_codes:
        return _BETWEEN
    if failure := _failure(code):
        return f"Dynamo gave up on `{_name(code)}`: {failure[0]}"
    return f"Dynamo skipped `{_name(code)}`"


def _stack() -> Iterator[FrameType]:
    """The frames inside `explain`, the innermost first."""
    return itertools.takewhile(lambda frame: frame.f_code.co_filename != _EXPLAIN, frames())


class _Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observer = observer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would compile nothing under this mode."""
        return True

    def __torch_dispatch__(
        self, op: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        stack = [*_stack()]
        is_graphs = self.observer.running or any(
            frame.f_code.co_filename == _CUDA_GRAPHS for frame in stack
        )
        if _is_work(op, args, result) and not is_graphs:
            frame = next((frame for frame in stack if _is_users(frame.f_code)), None)
            fallback = Fallback(
                op=str(getattr(op, "overloadpacket", op)),
                source_line=frame and line_at(frame.f_code.co_filename, frame.f_lineno or 0),
                reason=_why_eager(frame.f_code) if frame else _BETWEEN,
            )
            self.observer.fallbacks.append(fallback)
        return result


def _is_work(op: Any, args: Sequence[Any], result: Any) -> bool:
    if getattr(op, "is_view", False) or torch.Tag.inplace_view in getattr(op, "tags", ()):
        return False
    return bool(tensors_in((args, result))) and not str(op).startswith(
        (*_FREE, "prim.", "profiler.")
    )


class _Frames:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.noted: set[CodeType] = set()

    @contextlib.contextmanager
    def profiling(self) -> Iterator[None]:
        """It pauses while Dynamo compiles. A profiler that is already running is left in place."""
        is_free, thread = sys.getprofile() is None, threading.get_ident()

        def profile(hook: Any) -> None:
            if is_free and threading.get_ident() == thread:
                sys.setprofile(hook)

        def pause(_details: Any) -> None:
            profile(None)

        def resume(_details: Any) -> None:
            profile(self.see)

        callback_handler.register_start_callback(pause)
        callback_handler.register_end_callback(resume)
        profile(self.see)
        try:
            yield
        finally:
            profile(None)
            callback_handler.remove_start_callback(pause)
            callback_handler.remove_end_callback(resume)

    def see(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return":
            # Dynamo would otherwise compile what this calls.
            callback = set_eval_frame(None)
            try:
                self._note(frame, result)
            finally:
                set_eval_frame(callback)

    def _note(self, frame: FrameType, result: Any) -> None:
        code = frame.f_code
        if code in self.noted or code in original_codes or not _is_users(code):
            return
        array = getattr(sys.modules.get("numpy"), "ndarray", ())
        has_arrays = any(issubclass(type(x), array) for x in (result, *frame.f_locals.values()))
        if not ((failure := _failure(code)) or has_arrays):
            return
        self.noted.add(code)
        reason = _why_eager(code)
        if has_arrays or all(each.reason != reason for each in self.observer.fallbacks):
            line = failure[1] if failure else None
            fallback = Fallback(
                op="NumPy" if has_arrays else _name(code),
                source_line=line or line_at(code.co_filename, code.co_firstlineno),
                reason=reason,
            )
            self.observer.fallbacks.append(fallback)


skip_code(_Frames.see.__code__)
