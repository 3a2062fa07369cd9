"""Decides what to do with a call that no trace serves: record it, or just run it."""

import dataclasses
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from qfuse import _native, _pickled
from qfuse._base.report import Fallback, SourceLine
from qfuse._graph.limits import Obstacle, current_line
from qfuse._jit.costs import RecordingDelay
from qfuse._jit.interrupts import note_thread
from qfuse._jit.replay import Replay
from qfuse._jit.switches import CONTEXT, is_checkpointed
from qfuse._jit.trace import DIFFERS, OVERLAP, Session, saving_privately
from qfuse._runtime.observer import OBSERVER
from qfuse._torch.autograd import dual_level
from qfuse._torch.modes import set_eval_frame

# A call is recorded this many times in a row before it is left to eager.
_ATTEMPTS = 4
# After this many recordings with no replay, a call is recorded only when it comes a second time.
_UNUSED_RECORDINGS = 8
# And after this many, only when the wait is over.
_WASTED_RECORDINGS = 64
# The wait after a recording is this many times as long as that took, and grows with each retry.
_WAIT = 100
# After a run of eager calls, up to this many more aren't looked at. A prime falls in with no loop.
_MOST_BYPASSED = 1021
_REMEMBERED_CALLS = 4096
_SLOWER = Obstacle("its replay was timed, and is slower than eager", chosen=True)


@dataclasses.dataclass
class _History:
    """Of calls with one key and the same objects, since a trace last served that key."""

    hits: int
    misses: int = 0
    obstacle: Obstacle | None = None
    latest: Replay | None = None
    retries: int = 0
    # What failed the latest trace's guards last time, and for how many calls it has stayed so.
    changed: Any = None
    steady: int = 0


class Allowance:
    """The time that a model's quantizers may spend on recording in one call of the model.

    The rest run eagerly and are recorded in later calls, so that no single call waits long.
    """

    SECONDS = 0.6

    def __init__(self) -> None:
        self.left = self.SECONDS
        self.callers: set[int] = set()

    def __reduce__(self) -> Any:
        return _pickled.allowance, ()

    def admits(self, caller: int) -> bool:
        # The model has been called again when one of its quantizers has, with the same key.
        if caller in self.callers or len(self.callers) > _REMEMBERED_CALLS:
            self.left, self.callers = self.SECONDS, set()
        self.callers.add(caller)
        return self.left > 0


class Cache:
    def __init__(self, fn: Callable[..., Any], fast: bool, parent: "Cache | None" = None) -> None:
        """A method has a cache for each instance, whose `parent` gives the one warning."""
        self.fn, self.fast, self._parent = fn, fast, parent
        self.mode = "fast" if fast else "default"
        # What a warning calls it, and the function whose first line it gives for want of another.
        self.name, self.defined = getattr(fn, "__qualname__", type(fn).__name__), fn
        self.allowance: Allowance | None = None
        self.line: Callable[[], SourceLine | None] = current_line
        self.warns = True
        self.delay: RecordingDelay | None = None
        self.traces = _native.Traces(fn, self._miss, CONTEXT)
        self._histories: dict[int, _History] = {}
        self.routes: set[int] = parent.routes if parent else set()
        self._is_recording = False
        # Why calls that need gradients run eagerly, once a backward pass has found that they must.
        self._refusal: Obstacle | None = None
        # The hits so far. Since the last one: the recordings, and the calls that ran eagerly.
        self._hits = self._unused = self._eager = 0
        self._looked_last, self._wait_ends = False, 0.0

    def _miss(
        self, key: _native.Key | str | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if key is None or dual_level() >= 0 or _has_proxy(args, kwargs):
            return self.fn(*args, **kwargs)
        if self.traces.hits != self._hits:
            self._hits, self._unused, self._eager = self.traces.hits, 0, 0
        if isinstance(key, str):
            return self._run_eagerly(Obstacle(key), args, kwargs)
        if key.is_slower:
            return self._run_eagerly(_SLOWER, args, kwargs)
        if self._refusal and torch.is_grad_enabled():
            return self._run_eagerly(self._refusal, args, kwargs)
        must_record = OBSERVER.get() is not None or is_checkpointed()
        if not must_record and (
            # While one thread records, the others run eagerly.
            self._is_recording
            or (self.allowance and not self.allowance.admits(hash((self, key.digest))))
        ):
            return self.fn(*args, **kwargs)
        if self.delay and not must_record and not self.delay.admits(key):
            return self.delay.run(key, lambda: self.fn(*args, **kwargs))
        history = self._history_of(key)
        if self._should_record(key, history, must_record):
            return self._record(key, history, args, kwargs)
        if history.obstacle is None and history.misses > _ATTEMPTS:
            self._give_up(key, history)
        return self._run_eagerly(history.obstacle, args, kwargs)

    def _run_eagerly(
        self, obstacle: Obstacle | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if obstacle:
            self._report(obstacle)
        # Two calls in a row are looked at, which shows when they have become alike.
        self._eager += 1
        if self._eager > _UNUSED_RECORDINGS and self._looked_last:
            self.traces.bypass(bypassed := min(self._eager // 4, _MOST_BYPASSED))
            self._eager += bypassed
        self._looked_last = not self._looked_last
        if not is_checkpointed():
            return self.fn(*args, **kwargs)
        with saving_privately(True):
            return self.fn(*args, **kwargs)

    def _history_of(self, key: _native.Key) -> _History:
        if len(self._histories) >= _REMEMBERED_CALLS:
            self._histories.clear()
        history = self._histories.get(key.digest)
        if history is None or key.hits > history.hits:
            history = self._histories[key.digest] = _History(key.hits)
        history.misses += 1
        changed = key.changed and key.changed[1]
        history.steady = history.steady + 1 if changed == history.changed is not None else 0
        history.changed = changed
        return history

    def _should_record(self, key: _native.Key, history: _History, must_record: bool) -> bool:
        """Activation checkpointing repeats a call, and needs both to take the same way."""
        obstacle = history.obstacle
        # A later check might pass only because its inputs, such as zeros, hide the difference.
        if obstacle is not None and obstacle.reason == DIFFERS:
            return False
        is_hopeless = obstacle is not None and not obstacle.passing and obstacle.reason != OVERLAP
        if must_record and not is_hopeless:
            is_due = True
        elif history.misses == 1:
            is_due = self._unused < _UNUSED_RECORDINGS
        elif history.misses <= _ATTEMPTS and self._unused < _WASTED_RECORDINGS:
            is_due = not is_hopeless and (self._unused < 2 * _UNUSED_RECORDINGS or not key.changed)
        else:
            has_settled = history.steady >> history.retries > 0
            is_due = not must_record and (has_settled or time.perf_counter() > self._wait_ends)
        # Recording waits for the GPU, which a CUDA graph's capture forbids.
        return is_due and not (
            torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        )

    def _record(
        self, key: _native.Key, history: _History, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        start, put_back, callback = time.perf_counter(), note_thread(), set_eval_frame(None)
        try:
            # Around a graph break, Dynamo would go on to compile this code.
            self._is_recording = True
            session = Session(self.fn, key, self.fast, self._refuse, self.routes, self.line)
            recorded = session.record(args, kwargs)
        except BaseException as error:
            if not isinstance(error, Exception):
                put_back()
            raise
        finally:
            self._is_recording = False
            set_eval_frame(callback)
        seconds = time.perf_counter() - start
        history.retries += history.misses > _ATTEMPTS
        self._wait_ends = start + seconds * _WAIT * 2 ** min(history.retries, 6)
        # One that was quicker than eager has paid for itself.
        self._unused += seconds > recorded.spared_seconds
        self.traces.bypass(0)
        if self.allowance:
            self.allowance.left -= seconds
        if recorded.trace is not None:
            self.traces.add(key, recorded.trace)
        if obstacle := recorded.obstacle:
            self._report(obstacle, warn=not obstacle.passing or history.obstacle is not None)
        if history.misses == 4 * _ATTEMPTS and is_checkpointed() and not obstacle:
            self._report(Obstacle("what it reads keeps changing"))
        history.obstacle, history.steady = recorded.obstacle, 0
        history.latest = recorded.replay if history.misses > 1 else None
        return recorded.result

    def _give_up(self, key: _native.Key, history: _History) -> None:
        line = history.latest.mismatch if history.latest else None
        label = key.changed and key.changed[0]
        what = "a tensor's value" if line else label if isinstance(label, str) else "Python state"
        what = what if " " in what else f"`{what}`"
        history.obstacle = Obstacle(f"it reads {what}, which keeps changing", line)
        history.latest = None
        if line:
            # Each trace would run kernels to find that it doesn't hold.
            self.traces.forget(key)

    def _refuse(self, reason: str) -> None:
        self._refusal = Obstacle(reason)

    def _report(self, obstacle: Obstacle, warn: bool = True) -> None:
        if self._parent:
            self._parent._report(obstacle, warn)
            return
        observer = OBSERVER.get()
        if observer is None and not (warn and self.warns and not obstacle.chosen):
            return
        line = obstacle.line or _first_line(self.defined)
        if observer is not None:
            reason = f"the whole function runs eagerly, because {obstacle.reason}"
            observer.fallbacks.append(Fallback(op=self.name, source_line=line, reason=reason))
            return
        self.warns = False
        where = f" ({line.file}, line {line.line}: {line.text})" if line else ""
        message = f"qfuse.jit runs {self.name} eagerly, because {obstacle.reason}{where}"
        warnings.warn_explicit(
            message, UserWarning, *((line.file, line.line) if line else (self.name, 0))
        )


def _has_proxy(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(x, torch.fx.Proxy) for x in (*args, *kwargs.values()))


def _first_line(fn: Any) -> SourceLine | None:
    code = getattr(fn, "__code__", None)
    return code and SourceLine(file=code.co_filename, line=code.co_firstlineno, text=code.co_name)
