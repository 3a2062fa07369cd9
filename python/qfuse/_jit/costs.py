"""What eager would take for a recorded call, as far as its ops tell, and whether recording pays."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from qfuse import _native
from qfuse._graph.nodes import is_op, op_name, tensors_of, viewed
from qfuse._graph.tape import Tape

# Below this many elements, a GPU runs a kernel in less time than Python takes to launch it.
HOST_BOUND = {"cuda": 2**24}
# Eager seldom beats these: the time of an op, and the bytes that a core writes in a second.
_OP_SECONDS, _CORE_BYTES = 1.5e-6, 20e9
# A few times what a recording takes, with its kernels' compilation.
_WORTH_SECONDS = {"cpu": 0.05, "cuda": 0.25}
# On a CPU, a call is recorded at once if it has this many elements, or would take eager this long.
_WORTH_ELEMENTS, _LONG_SECONDS = 2**20, 0.012
# What an element of a quantizer takes eager on an H200, whose work goes on after a call returns.
_GPU_PACE = 4e-11
_MOST_KEYS = 4096
_BOOKKEEPING = "aten.copy qfuse.write aten.detach resized data itself".split()


def _ops(tape: Tape) -> list[fx.Node]:
    return [n for n in tape.graph.nodes if is_op(n) and op_name(n) not in _BOOKKEEPING]


def _is_host_bound(ops: list[fx.Node]) -> bool:
    tensors = (t for op in ops for node in (op, *op.all_input_nodes) for t in tensors_of(node))
    return all(math.prod(t.shape) < HOST_BOUND.get(t.device.type, 0) for t in tensors)


def is_quicker_eagerly(tape: Tape) -> bool:
    """One op has nothing to fuse with, and each tensor of its state costs a launch to write."""
    if sum(storage.backup is not None for storage in tape.inputs) < 2:
        return False
    ops = [op for op in _ops(tape) if not viewed(op)]
    return len(ops) == 1 and _is_host_bound(ops)


def least_eager_seconds(tape: Tape) -> float:
    """A replay that is quicker than this needs no comparison with eager.

    Nor does one that keeps a GPU busy, where the time until a call returns says nothing.
    """
    ops = _ops(tape)
    results = [t for op in ops if not viewed(op) for t in tensors_of(op)]
    on_gpu = sum(math.prod(t.shape) for t in results if t.device.type != "cpu")
    if on_gpu > len(ops) * HOST_BOUND.get("cuda", 0) / 16:
        return math.inf
    written = sum(math.prod(t.shape) * t.dtype.itemsize for t in results if t.device.type == "cpu")
    return len(ops) * _OP_SECONDS + written / (_CORE_BYTES * torch.get_num_threads())


@dataclass
class RecordingDelay:
    """Keeps a call from being recorded until that is likely to pay."""

    # Whether the function is a step of a loop, and so sure to come again.
    is_step: bool
    # For each key, the time that eager has taken.
    _seconds: dict[int, float] = field(default_factory=dict)
    # The least time that it has taken for an element.
    _pace: float | None = None

    def admits(self, key: _native.Key) -> bool:
        seconds = self._seconds.get(key.digest, 0.0)
        if _is_on_gpu(key):
            return seconds >= _WORTH_SECONDS["cuda"]
        size = _size(key)
        is_large = size >= _WORTH_ELEMENTS or size * (self._pace or 0) >= _LONG_SECONDS
        return self.is_step or is_large or seconds >= _WORTH_SECONDS["cpu"]

    def run(self, key: _native.Key, call: Callable[[], Any]) -> Any:
        if len(self._seconds) >= _MOST_KEYS:
            self._seconds.clear()
        start, result = time.perf_counter(), call()
        seconds = max(time.perf_counter() - start, _is_on_gpu(key) * _GPU_PACE * _size(key))
        self._seconds[key.digest] = self._seconds.get(key.digest, 0.0) + seconds
        self._pace = min(self._pace or math.inf, seconds / _size(key))
        return result


def _is_on_gpu(key: _native.Key) -> bool:
    return any(tensor.is_cuda for tensor in key.tensors)


def _size(key: _native.Key) -> int:
    return max([1, *(tensor.numel() for tensor in key.tensors)])
