"""Decides what to do with a call that no trace serves: record it, or just run it."""

import argparse
import dataclasses
import threading
import time
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from qfuse import _native
from qfuse._fused import RECORDING
from qfuse._jit.limits import Obstacle
from qfuse._jit.replay import Replay
from qfuse._jit.trace import Session, is_checkpointed, saving_privately
from qfuse._report import Fallback, SourceLine

# A key is recorded this many times in a row before it is left to eager, and then only rarely.
_ATTEMPTS = 4
# After this many recordings with no replay, a key is recorded only when it comes a second time.
_UNUSED_RECORDINGS = 8
_REMEMBERED_KEYS = 4096

_SETTINGS = (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype)
_TRANSFORMS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
)
_ALARMS = (
    *_TRANSFORMS,
    torch._C._is_any_autocast_enabled,
    torch._C._is_torch_function_mode_enabled,
)


def _ambience() -> Any:
    """Autocast and the default device. It is `None` while something else needs to see each op."""
    modes = _get_current_function_mode_stack()
    if any(active() for active in _TRANSFORMS) or not all(type(m) is DeviceContext for m in modes):
        return None
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    return casts, [mode.device for mode in modes]


def _parts_of(value: Any) -> Any:
    """What tells an argument from others of its class: `None` for its identity, or why not."""
    kind = type(value)
    if kind in (int, str, complex, bytes, range, torch.device):
        return [ascii(value)]
    if kind in (set, frozenset):
        return [*value]
    if kind is slice:
        return value.start, value.stop, value.step
    if kind.__module__ == "numpy":
        is_number = getattr(value, "shape", None) == () and kind.__name__ != "ndarray"
        return (
            [value.item()]
            if is_number
            else None
            if callable(value)
            else "it is given a NumPy array"
        )
    if isinstance(value, torch.Tensor) and not hasattr(kind, "__tensor_flatten__"):
        return f"it is given a {kind.__name__}"
    if kind in (types.SimpleNamespace, argparse.Namespace) or (
        dataclasses.is_dataclass(kind) and not callable(value)
    ):
        has_slots = not hasattr(value, "__dict__")
        return (
            [getattr(value, f.name) for f in dataclasses.fields(value)]
            if has_slots
            else vars(value)
        )
    return None


@dataclasses.dataclass
class _History:
    """Of one key, since a trace last served it."""

    hits: int
    misses: int = 0
    obstacle: Obstacle | None = None
    latest: Replay | None = None


class Allowance:
    """The time that a model's quantizers may spend on recording in one call of the model.

    The rest run eagerly and are recorded in later calls, so that no single call waits long.
    """

    SECONDS = 0.6

    def __init__(self) -> None:
        self.left = self.SECONDS
        self.callers: set[int] = set()

    def admits(self, caller: int) -> bool:
        # The model has been called again when one of its quantizers has, with the same key.
        if caller in self.callers or len(self.callers) > _REMEMBERED_KEYS:
            self.left, self.callers = self.SECONDS, set()
        self.callers.add(caller)
        return self.left > 0


class Cache:
    def __init__(self, fn: Callable[..., Any], fast: bool, parent: "Cache | None" = None) -> None:
        """A method has a cache for each instance, whose `parent` gives the one warning."""
        self.fn, self.fast, self._parent = fn, fast, parent
        self._recording = threading.Lock()
        self.allowance: Allowance | None = None
        self.traces = _native.Traces(self._miss, _parts_of, _SETTINGS, _ALARMS, _ambience)
        self._histories: dict[int, _History] = {}
        self._hits, self._unused, self._warned = 0, 0, False

    def _miss(
        self, key: _native.Key | str | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if key is None or forward_ad._current_level >= 0:
            return self.fn(*args, **kwargs)
        if isinstance(key, str):
            self._report(Obstacle(key))
            return self.fn(*args, **kwargs)
        if any(isinstance(value, torch.fx.Proxy) for value in key.objects):
            return self.fn(*args, **kwargs)
        if self.allowance and not _must_record() and not self.allowance.admits(hash((self, key))):
            return self.fn(*args, **kwargs)
        # While one thread records, the others run eagerly.
        if self._recording.locked() and not _must_record():
            return self.fn(*args, **kwargs)
        history = self._history_of(key)
        if self._should_record(key, history) and self._recording.acquire(_must_record()):
            # Around a graph break, Dynamo would go on to compile this code.
            callback, start = set_eval_frame(None), time.perf_counter()
            try:
                return self._record(key, history, args, kwargs)
            finally:
                set_eval_frame(callback)
                self._recording.release()
                if self.allowance:
                    self.allowance.left -= time.perf_counter() - start
        if history.misses > _ATTEMPTS or (history.obstacle and RECORDING.get() is not None):
            self._give_up(key, history)
        with saving_privately(is_checkpointed()):
            return self.fn(*args, **kwargs)

    def _history_of(self, key: _native.Key) -> _History:
        if len(self._histories) >= _REMEMBERED_KEYS:
            self._histories.clear()
        history = self._histories.get(hash(key))
        if history is None or key.hits > history.hits:
            history = self._histories[hash(key)] = _History(key.hits)
        history.misses += 1
        if self.traces.hits != self._hits:
            self._hits, self._unused = self.traces.hits, 0
        return history

    def _should_record(self, key: _native.Key, history: _History) -> bool:
        # Recording waits for the GPU, which a CUDA graph's capture forbids.
        if any(x.is_cuda for x in key.tensors) and torch.cuda.is_current_stream_capturing():
            return False
        is_hopeless = history.obstacle is not None and not history.obstacle.passing
        if _must_record() and not is_hopeless:
            return True
        if history.misses == 1:
            return self._unused < _UNUSED_RECORDINGS
        is_retry = history.misses >= 16 and history.misses.bit_count() == 1
        return is_retry or (history.misses <= _ATTEMPTS and not is_hopeless)

    def _record(
        self, key: _native.Key, history: _History, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        recorded = Session(self.fn, key, self.fast).record(
            args, kwargs, lambda: self.traces.is_unchanged(key, args, kwargs)
        )
        self._unused += 1
        if recorded.trace is not None:
            self.traces.add(key, recorded.trace)
        if obstacle := recorded.obstacle:
            self._report(obstacle, warn=not obstacle.passing or history.obstacle is not None)
        if history.misses == 4 * _ATTEMPTS and is_checkpointed() and not obstacle:
            self._report(Obstacle("what it reads keeps changing"))
        history.obstacle = recorded.obstacle
        history.latest = recorded.replay if history.misses > 1 else None
        return recorded.result

    def _give_up(self, key: _native.Key, history: _History) -> None:
        if history.obstacle is None:
            line = history.latest.mismatch if history.latest else None
            what = "a tensor's value" if line else "Python state"
            what = f"`{key.changed}`" if isinstance(key.changed, str) and not line else what
            history.obstacle = Obstacle(f"it reads {what}, which keeps changing", line)
            history.latest = None
            self.traces.forget(key)
        self._report(history.obstacle)

    def _report(self, obstacle: Obstacle, warn: bool = True) -> None:
        if self._parent:
            self._parent._report(obstacle, warn)
            return
        name = getattr(self.fn, "__qualname__", type(self.fn).__name__)
        line = obstacle.line or _first_line(self.fn)
        if (recording := RECORDING.get()) is not None:
            reason = f"the whole function runs eagerly, because {obstacle.reason}"
            recording.fallbacks.append(Fallback(op=name, source_line=line, reason=reason))
        elif warn and not obstacle.chosen and not self._warned:
            self._warned = True
            where = f" ({line.file}, line {line.line}: {line.text})" if line else ""
            message = f"qfuse.jit runs {name} eagerly, because {obstacle.reason}{where}"
            warnings.warn_explicit(
                message, UserWarning, *((line.file, line.line) if line else (name, 0))
            )


def _must_record() -> bool:
    """Activation checkpointing repeats a call, and needs both to take the same way."""
    return RECORDING.get() is not None or is_checkpointed()


def _first_line(fn: Any) -> SourceLine | None:
    code = getattr(getattr(fn, "forward", fn), "__code__", None)
    return code and SourceLine(file=code.co_filename, line=code.co_firstlineno, text=code.co_name)
