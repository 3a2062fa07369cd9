"""Runs one function on several back ends, compares each with eager, and times them in turns."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qfuse._base.errors import CantRun, describe
from qfuse._runtime.observer import Observer
from qfuse._tools.measure import timing
from qfuse._tools.measure.backends import compiled_with, warm_up
from qfuse._tools.measure.caches import empty_caches
from qfuse._tools.measure.outcome import Outcome, Result
from qfuse._tools.measure.timing import Arguments
from qfuse._tools.verify.run import Run
from qfuse._torch import dynamo
from qfuse._torch.compare import count_bytes, count_differing, count_elements
from qfuse._torch.copies import copied
from qfuse._torch.dialect import target_of
from qfuse._torch.tensors import version_of
from qfuse._torch.trees import tree_map_only

_copy_rate = functools.cache(timing.copy_rate)


def machine_of(device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    unit = torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} threads"
    return f"{target_of(device)}, {unit}, torch {torch.__version__}"


class Contest:
    def __init__(self, fn: Callable[..., Any], args: Arguments, device: torch.device) -> None:
        self.fn, self.args, self.device = fn, args, device
        self.outcome = Outcome(machine=machine_of(device))
        self.written: list[int] = []
        # For a function that keeps state: a way to make each call from the same one.
        self.stateful: Run | None = None
        self.contenders: dict[str, Callable[..., Any]] = {}

    def run(self, backends: Sequence[str], progress: Callable[[str], None]) -> Outcome:
        for backend in backends:
            progress(f"loading {backend}")
            warm_up(backend, self.device)
        dynamo.reset()
        with torch.no_grad(), empty_caches(), dynamo.unlimited():
            progress("running eagerly")
            expected = self._reference()
            if count_differing(self._call(self.fn, self._fresh_args())[1], expected):
                self.stateful = Run(self.fn, (copied(self.args), {}))
                expected = self._call(self.fn, self.args)[1]
            for backend in backends:
                progress(f"first call with {backend}")
                self.outcome.results.append(self._enter(backend, expected))
            del expected
            progress("timing")
            self._time()
        return self.outcome

    def _call(
        self, fn: Callable[..., Any], args: Arguments, first: bool = False
    ) -> tuple[float, Any]:
        clock = timing.first_seconds if first else timing.wall_seconds
        if self.stateful:
            run = self.stateful
            return clock(lambda: run.again(fn, (args, {})), self.device)
        torch.manual_seed(0)
        seconds, result = clock(lambda: fn(*args), self.device)
        return seconds, (result, [args[position] for position in self.written])

    def _reference(self) -> Any:
        """Eager's results, with the inputs that it writes to."""
        args = copied(self.args)
        versions = _versions(args)
        try:
            result = self._call(self.fn, args)[1][0]
        except Exception as error:
            raise CantRun(f"eager PyTorch fails on it: {describe(error)}") from error
        self.written = [n for n, now in enumerate(_versions(args)) if now != versions[n]]
        expected = result, [args[position] for position in self.written]
        self.outcome.elements = count_elements(expected)
        self.outcome.bytes_moved = count_bytes(self.args) + count_bytes(expected)
        # A result may be a view of state that a later call changes.
        return tree_map_only(torch.Tensor, torch.clone, expected)

    def _fresh_args(self) -> Arguments:
        return copied(self.args) if self.written else self.args

    def _enter(self, backend: str, expected: Any) -> Result:
        try:
            fn = compiled_with(self.fn, backend)
            seconds, actual = self._call(fn, self._fresh_args(), first=True)
            differing = count_differing(actual, expected)
            del actual
            again = functools.partial(self._call, fn)
            # Some back ends finish their work on the second call, and a CUDA graph on the third.
            again(self._fresh_args())
            with Observer() as observer:
                again(self._fresh_args())
        except Exception as error:
            return Result(backend, error=describe(error))
        if backend.startswith("qfuse") and (backend == "qfuse" or not self.outcome.report):
            self.outcome.report = observer.report()
        if backend == "eager" and differing:
            self.outcome.assumed.append("eager differs from itself from one call to the next")
        self.contenders[backend] = fn
        return Result(backend, not differing, differing, first_call_seconds=seconds)

    def _time(self) -> None:
        on_gpu = self.device.type == "cuda"
        build = functools.partial(copied, self.args) if on_gpu else self._fresh_args
        sets = timing.rotation(build, self.device)
        samples = timing.sample_seconds(self.contenders, sets, self.device)
        for result in self.outcome.results:
            if result.backend in samples:
                low, result.seconds, high = statistics.quantiles(
                    samples[result.backend], method="inclusive"
                )
                result.spread_seconds = high - low
        self.outcome.copy_bytes_per_second = _copy_rate(self.device)


def _versions(args: Sequence[Any]) -> list[int]:
    return [version_of(arg) if isinstance(arg, torch.Tensor) else 0 for arg in args]
