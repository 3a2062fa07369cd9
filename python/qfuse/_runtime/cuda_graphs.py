"""`mode="reduce-overhead"`: a graph's kernels and PyTorch's ops, launched as one CUDA graph.

An input that stays at one address, as a parameter does, is read where it is. The others are copied
in. Results are copied out, so that they are the caller's to keep. A graph that can't be captured
runs as in the default mode, and `explain` says why.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qfuse import _native
from qfuse._base.report import Fallback, SourceLine
from qfuse._graph.nodes import PLAIN, is_op, source_line, tensors_of
from qfuse._graph.registry import is_defined
from qfuse._graph.typed import may_have_effects
from qfuse._runtime.observer import OBSERVER, Observer
from qfuse._runtime.program import Program, Unfused
from qfuse._runtime.stream_capture import CaptureFailed, captured
from qfuse._torch.copies import copied
from qfuse._torch.ops import OpOverload
from qfuse._torch.tensors import identity_of

# Each capture holds memory of its own, so a graph keeps few.
_KEPT_CAPTURES, _KEPT_SIGNATURES = 8, 256
_SYNCHRONISES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_WRITE = torch.ops.aten.copy_.default
# PyTorch allows one capture at a time, and during it no replay that draws random numbers.
_LOCK = threading.RLock()


def _devices(graph: Graph) -> set[torch.device]:
    return {tensor.device for node in graph.nodes if is_op(node) for tensor in tensors_of(node)}


def is_capturable(graph: Graph) -> bool:
    """Whether the graph uses a GPU, so that it is captured or else has a reason not to be."""
    return any(device.type == "cuda" for device in _devices(graph))


def _uncaptured(why: str, line: SourceLine | None = None) -> Fallback:
    reason = f"the graph runs as in the default mode, because {why}"
    return Fallback(op="CUDA graph", source_line=line, reason=reason)


def _obstacle(graph: Graph, unfused: Iterable[Unfused]) -> Fallback | None:
    """What is known to rule out a capture before one is tried."""
    if len(_devices(graph)) > 1:
        return _uncaptured("it uses several devices")
    for op, name, node, _, is_work in unfused:
        if op is not _WRITE and may_have_effects(op):
            why = f"{name} may have effects that a replay wouldn't repeat"
            return _uncaptured(why, source_line(node))
        if is_work and not _only_queues(op, node):
            return _uncaptured(f"{name} may wait for the GPU", source_line(node))
    return None


def _only_queues(op: Any, node: Node) -> bool:
    if not isinstance(op, OpOverload):
        return True  # It is one of qfuse's own rewrites.
    sources = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    if op is torch.ops.aten.index.Tensor or "index_put" in op.name():
        return all(tensor.dtype != torch.bool for tensor in sources)
    waits = any(tag in op.tags for tag in _SYNCHRONISES) or is_defined(op)
    return not waits and all(tensor.device.type == "cuda" for tensor in sources)


def _signature(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return repr(value)
    if not value.is_cuda:
        # A Python float that varies arrives as a tensor, and a capture has its value built in.
        return repr(value.tolist()) if value.numel() == 1 else None
    return value.shape, value.stride(), value.storage_offset(), _native.address_to_read(value) % 16


class _Capture:
    def __init__(
        self,
        run: Callable[[list[Any]], Any],
        device: torch.device,
        inputs: list[Any],
        moving: set[int],
    ) -> None:
        self.moving = moving
        # Only addresses are kept of the others, whose memory is the caller's.
        self.addresses = {n: at for n, at in _addresses(inputs).items() if n not in moving}
        self.buffers = {n: copied(inputs[n].detach()) for n in moving}
        given = [self.buffers.get(n, x) for n, x in enumerate(inputs)]
        self.graph, results = captured(lambda: run([*given]), device)
        storages = {identity_of(x.untyped_storage()): n for n, x in _on_gpu(given)}
        # A result that views an input is remade from the caller's own.
        self.views = {
            n: (source, x.shape, x.stride(), x.storage_offset(), x.dtype)
            for n, x in _on_gpu(results)
            if (source := storages.get(identity_of(x.untyped_storage()))) is not None
        }
        self.results = [None if n in self.views else x for n, x in enumerate(results)]

    def __call__(self, inputs: list[Any], written: set[int]) -> list[Any]:
        for n, buffer in self.buffers.items():
            buffer.untyped_storage().copy_(inputs[n].untyped_storage())
        self.graph.replay()
        for n in written & self.moving:
            inputs[n].copy_(self.buffers[n])
        results = copied(self.results)
        for n, (source, shape, strides, offset, dtype) in self.views.items():
            empty = inputs[source].new_empty(0, dtype=dtype)
            results[n] = empty.set_(inputs[source].untyped_storage(), offset, shape, strides)
        return results


def _on_gpu(values: Sequence[Any]) -> list[tuple[int, Tensor]]:
    return [(n, x) for n, x in enumerate(values) if isinstance(x, Tensor) and x.is_cuda]


def _addresses(values: Sequence[Any]) -> dict[int, int]:
    return {n: _native.address_to_read(x) for n, x in _on_gpu(values)}


def _moved(addresses: dict[int, int], inputs: Sequence[Any]) -> set[int]:
    return {n for n, at in addresses.items() if _native.address_to_read(inputs[n]) != at}


class Graphed:
    """A signature's first call runs as usual and compiles, and its second is captured."""

    def __init__(self, run: Program, graph: Graph) -> None:
        self._boxed_call = True
        self.run, self.obstacle = run, _obstacle(graph, run.unfused)
        self.device = next(iter(_devices(graph)))
        inputs = graph.find_nodes(op="placeholder")
        writes = (node for node in graph.nodes if node.target is _WRITE)
        self.written = {inputs.index(node.args[0]) for node in writes if node.args[0] in inputs}
        self.seen: dict[Any, dict[int, int] | _Capture] = {}
        self.captures = 0

    def __call__(self, inputs: list[Any]) -> Any:
        if (observer := OBSERVER.get()) is not None:
            return self._explained(inputs, observer)
        if (key := self._key(inputs)) is not None:
            for n in self.written:
                inputs[n].data_ptr()  # A copy-on-write tensor gets its own memory now.
            with _LOCK:
                if (capture := self._capture_for(key, inputs)) is not None:
                    results = capture(inputs, self.written)
                    inputs.clear()
                    return results
        return self.run(inputs)

    def _capture_for(self, key: Any, inputs: list[Any]) -> _Capture | None:
        known = self.seen.get(key)
        if known is None or (isinstance(known, dict) and self.captures >= _KEPT_CAPTURES):
            if len(self.seen) >= _KEPT_SIGNATURES:
                self.seen = {k: v for k, v in self.seen.items() if isinstance(v, _Capture)}
            self.seen[key] = _addresses(inputs)
            return None
        if isinstance(known, dict):
            self.captures += 1
            moving = _moved(known, inputs)
        elif moved := _moved(known.addresses, inputs):
            moving = known.moving | moved
        else:
            return known
        if (capture := self._attempt(inputs, moving)) is not None:
            self.seen[key] = capture
        return capture

    def _attempt(self, inputs: list[Any], moving: set[int]) -> _Capture | None:
        try:
            return _Capture(self.run, self.device, inputs, moving)
        except CaptureFailed as failure:
            self.obstacle = _uncaptured(f"its capture failed ({failure})")
            self.seen.clear()
            return None

    def _explained(self, inputs: list[Any], observer: Observer) -> Any:
        """Runs as usual, and then tries a capture, which runs nothing."""
        results = self.run([*inputs])
        if not self.captures and self._key(inputs) is not None:
            token = OBSERVER.set(None)
            try:
                with _LOCK:
                    self._attempt(inputs, set())
            finally:
                OBSERVER.reset(token)
        observer.fallbacks += filter(None, [self.obstacle])
        inputs.clear()
        return results

    def _key(self, inputs: list[Any]) -> Any:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if self.obstacle or any(type(x) not in PLAIN for x in tensors):
            return None
        if not any(x.is_cuda for x in tensors) or torch.cuda.is_current_stream_capturing():
            return None
        # A capture's buffers are shared by its calls, so it belongs to one stream.
        key = (torch.cuda.current_stream(self.device).cuda_stream, *map(_signature, inputs))
        sizes = [x.untyped_storage().nbytes() for x in tensors if x.is_cuda and type(x) is Tensor]
        return None if None in key else (key, *sizes)
