"""`benchmark_compile` and `bench_all`, in place of `torch.utils.benchmark.utils.compile`'s."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qfuse._base.errors import CantRun, describe
from qfuse._tools.measure import timing
from qfuse._tools.measure.backends import settings_of, warm_up
from qfuse._tools.measure.caches import empty_caches
from qfuse._torch import dynamo, inductor
from qfuse._torch.compare import count_differing, count_elements, is_alike, parts_of
from qfuse._torch.copies import copied
from qfuse._torch.modules import buffers_of
from qfuse._torch.trees import tensors_in, tree_map_only

_HEADINGS = ["Train/Inference", "Backend", "Mode", "Compilation Time", "Average Running Time"]
_HEADINGS += ["TF32", "Against Eager"]
# An answer is wrong when the norm of its error is over this share of the norm of eager's answer.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-3, 5e-2
# CUDA graphs are recorded on the second call.
_WARM_UP_CALLS = 2


@dataclass
class _Row:
    first_ms: float | None = None
    running_ms: float | None = None
    verdict: str = ""


class _Subject:
    """A model with its input, which every run takes from the same state and leaves as it was."""

    def __init__(
        self,
        model: Callable[..., Any],
        sample_input: Any,
        num_iters: int,
        optimizer: torch.optim.Optimizer | None,
        loss_fn: Callable[..., Any] | None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
        if num_iters < 1:
            raise ValueError(f"num_iters must be at least 1, not {num_iters}")
        self.model, self.input, self.iterations = model, sample_input, num_iters
        self.optimizer, self.loss_fn = optimizer, loss_fn or (lambda output: output.sum())
        groups = optimizer.param_groups if optimizer else []
        self.trained = [parameter for group in groups for parameter in group["params"]]
        is_module = isinstance(model, torch.nn.Module)
        owned = [*model.parameters(), *model.buffers()] if is_module else []  # type: ignore[attr-defined]
        self.state = [*{id(t): t for t in [*owned, *self.trained]}.values()]
        devices = [tensor.device for tensor in [*self.state, *tensors_in(parts_of(sample_input))]]
        self.device = next((d for d in devices if d.type == "cuda"), torch.device("cpu"))

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[None]:
        saved = [(tensor, tensor.detach().clone(), tensor.grad) for tensor in self.state]
        modules = self.model.modules() if isinstance(self.model, torch.nn.Module) else ()
        tables = [(table, dict(table)) for m in modules for table in (buffers_of(m), vars(m))]
        optimizer_state = copy.deepcopy(self.optimizer.state_dict()) if self.optimizer else {}
        try:
            for tensor in self.state:
                tensor.grad = None
            with torch.random.fork_rng([self.device] * (self.device.type == "cuda")):
                torch.manual_seed(0)
                yield
        finally:
            for tensor, value, grad in saved:
                tensor.data, tensor.grad = _restored(tensor.data, value), grad
            for table, entries in tables:
                table.update(entries)
            if self.optimizer:
                self.optimizer.load_state_dict(optimizer_state)

    def _step(self, fn: Callable[..., Any], given: Any, keep: bool = False) -> Any:
        """One call, or one step of training. With `keep`, gives its output and gradients."""
        output, grads = fn(given), []
        if self.optimizer:
            self.loss_fn(output).backward()
            grads = [p.grad.clone() for p in self.trained if keep and p.grad is not None]
            self.optimizer.step()
            self.optimizer.zero_grad()
        return (
            tree_map_only(Tensor, lambda x: x.detach().clone(), (output, grads)) if keep else None
        )

    def run(self, fn: Callable[..., Any], timed: bool = True) -> tuple[_Row, Any]:
        """The times, and the answer of the first step."""
        with self._borrowed():
            given = copied(self.input)
            first, answer = timing.first_seconds(lambda: self._step(fn, given, True), self.device)
            if not timed:
                return _Row(), answer
            for _ in range(_WARM_UP_CALLS):
                self._step(fn, given)
            graphs = dynamo.counters["stats"]["unique_graphs"]
            steps = range(self.iterations)
            total, _ = timing.wall_seconds(
                lambda: [self._step(fn, given) for _ in steps], self.device
            )
            if dynamo.counters["stats"]["unique_graphs"] > graphs:
                raise CantRun("it was still being recompiled while it was timed")
        return _Row(_milliseconds(first), _milliseconds(total / self.iterations)), answer

    def is_random(self) -> bool:
        def answer(seed: int) -> Any:
            with self._borrowed():
                torch.manual_seed(seed)
                return self._step(self.model, copied(self.input), True)[0]

        return count_differing(answer(0), answer(1)) > 0

    def compiled(self, settings: dict[str, Any], expected: Any) -> _Row:
        """A row that has no times failed, for the reason in its verdict."""
        dynamo.reset()
        warm_up(settings["backend"], self.device)
        try:
            with empty_caches():
                graphs = dynamo.counters["stats"]["unique_graphs"]
                row, answer = self.run(torch.compile(self.model, **settings))
        except Exception as error:
            return _Row(verdict=f"failed: {describe(error)}")
        finally:
            dynamo.reset()
        if dynamo.counters["stats"]["unique_graphs"] == graphs:
            return _Row(verdict="failed: Dynamo compiled nothing")
        differing, error_share = count_differing(answer, expected), _error(answer, expected)
        row.verdict = (
            f"{differing:,} of {count_elements(expected):,} differ" if differing else "identical"
        )
        if not error_share <= self._tolerance(expected):
            if not self.is_random():
                return _Row(verdict=f"wrong: {row.verdict}, relative error {error_share:.2g}")
            row.verdict = "not compared: the model is random"
        return row

    def _tolerance(self, expected: Any) -> float:
        tensors = tensors_in(parts_of([expected, self.input, self.state]))
        narrow = any(tensor.itemsize < 4 and tensor.dtype != torch.bool for tensor in tensors)
        reduced = torch.is_autocast_enabled(self.device.type)
        reduced |= self.device.type == "cuda" and _uses_tf32()
        return _LOW_PRECISION_TOLERANCE if narrow or reduced else _TOLERANCE


def _restored(tensor: Tensor, value: Tensor) -> Tensor:
    """An observer's buffers change size on the first call."""
    return tensor.copy_(value) if tensor.shape == value.shape else value


def _milliseconds(seconds: float) -> float:
    """To two decimals, or to two digits where those would show nothing."""
    return round(seconds * 1e3, 2) or float(f"{seconds * 1e3:.2g}")


def _error(actual: Any, expected: Any) -> float:
    """The worst relative error of an output, or of the gradients as a whole."""
    (outputs, grads), (wanted, wanted_grads) = (map(parts_of, side) for side in (actual, expected))
    if (len(outputs), len(grads)) != (len(wanted), len(wanted_grads)):
        return math.inf
    # Some gradients are zero but for rounding, and have no relative error of their own.
    groups = [[pair] for pair in zip(outputs, wanted, strict=True)]
    return max(map(_group_error, [*groups, [*zip(grads, wanted_grads, strict=True)]]))


def _group_error(pairs: list[tuple[Any, Any]]) -> float:
    error = size = 0.0
    for actual, expected in pairs:
        if isinstance(actual, float) and isinstance(expected, float):
            actual, expected = torch.tensor(actual), torch.tensor(expected)
        if not isinstance(expected, Tensor) or not is_alike(actual, expected):
            error += math.inf if count_differing(actual, expected) else 0.0
            continue
        wide = torch.complex128 if expected.is_complex() else torch.float64
        actual, expected = actual.to(wide), expected.to(wide)
        same = (actual == expected) | (actual.isnan() & expected.isnan())
        gap = torch.where(same, 0, actual - expected).abs().nan_to_num(math.inf, math.inf)
        error += float(gap.square().sum())
        size += float(expected.abs().nan_to_num(0, 0).square().sum())
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def _uses_tf32() -> bool:
    backends: Any = torch.backends
    return "tf32" in (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision)


@contextlib.contextmanager
def _tf32(enabled: bool | None) -> Iterator[None]:
    """For CUDA's matrix products and convolutions. `None` leaves it as it is."""
    if enabled is None:
        yield
        return
    # PyTorch raises if its old and new settings disagree, so both are set and both are restored.
    backends: Any = torch.backends
    switches = [
        backends.cuda.matmul,
        backends.mkldnn.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
    ]
    precisions = [switch.fp32_precision for switch in switches]
    matmul, cudnn = "highest", True
    with contextlib.suppress(RuntimeError):
        matmul, cudnn = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    try:
        torch.set_float32_matmul_precision("high" if enabled else "highest")
        backends.cudnn.allow_tf32 = enabled
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision


def _settings(backend: Any, mode: str | None) -> dict[str, Any]:
    return settings_of(backend) | ({} if mode in (None, "default") else {"mode": mode})


def benchmark_compile(
    model: Callable[..., Any],
    sample_input: Any,
    num_iters: int = 5,
    backend: str | None = None,
    mode: str | None = "default",
    optimizer: torch.optim.Optimizer | None = None,
    loss_fn: Callable[..., Any] | None = None,
) -> tuple[float | None, float | None]:
    """The time of the first call with empty caches, and the mean of later ones, in milliseconds.

    With no `backend` the model runs eagerly, and the first time is `None`. With an `optimizer`, a
    call is a step of training. If the back end fails or its answer is wrong, both times are `None`
    and a warning says why. The model and the optimizer are left as they were.
    """
    subject = _Subject(model, sample_input, num_iters, optimizer, loss_fn)
    eager, expected = subject.run(model, timed=not backend)
    if not backend:
        return None, eager.running_ms
    row = subject.compiled(_settings(backend, mode), expected)
    if row.running_ms is None:
        warnings.warn(f"{backend} with mode {mode}: {row.verdict}", stacklevel=2)
    return row.first_ms, row.running_ms


def _variants() -> Iterator[tuple[str, str | None]]:
    modes = {"inductor": [*inductor.list_mode_options()], "qfuse": ["default", "fast"]}
    for backend in dynamo.list_backends():
        yield from ((backend, mode) for mode in modes.get(backend, [None]))


def bench_all(
    model: Callable[..., Any],
    sample_input: Any,
    num_iters: int = 5,
    optimizer: torch.optim.Optimizer | None = None,
    loss_fn: Callable[..., Any] | None = None,
) -> str:
    """A Markdown table of `benchmark_compile` for eager, every back end and every mode.

    On a GPU that has TF32, each runs with it off and with it on.
    """
    subject = _Subject(model, sample_input, num_iters, optimizer, loss_fn)
    device, task = subject.device, "Training" if optimizer else "Inference"
    has_tf32 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    table = [_HEADINGS]
    for enabled, label in ((False, "off"), (True, "on")) if has_tf32 else ((None, "-"),):
        with _tf32(enabled):
            eager, expected = subject.run(model)
            rows = [("Eager", None, _Row(None, eager.running_ms, "-"))]
            rows += [(*v, subject.compiled(_settings(*v), expected)) for v in _variants()]  # type: ignore[misc]
        for backend, mode, row in rows:
            times = ("-" if ms is None else f"{ms} ms" for ms in (row.first_ms, row.running_ms))
            verdict = row.verdict.replace("|", "/")
            verdict = verdict if len(verdict) <= 100 else verdict[:97] + "..."
            table.append([task, backend, mode or "-", *times, label, verdict])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in table]
    return "\n".join([lines[0], f"|{'|'.join('-' * (w + 2) for w in widths)}|", *lines[1:]])
