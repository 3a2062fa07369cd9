"""`mode="reduce-overhead"`: a graph's kernels and PyTorch's ops, launched as one CUDA graph.

An input that stays at one address, as a parameter does, is read where it is. The others are copied
in. Results are copied out, so that they are the caller's to keep.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qfuse._copies import copied
from qfuse._definitions import is_defined
from qfuse._fused import RECORDING
from qfuse._nodes import PLAIN, is_op, tensors_of

# Each capture holds memory of its own, so a graph keeps few.
_KEPT_CAPTURES, _KEPT_SIGNATURES = 8, 256
_SYNCHRONISES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def is_capturable(graph: Graph, unfused: Iterable[Node]) -> bool:
    """Whether every op runs on one GPU, and none that is left to PyTorch waits for it."""
    devices = {tensor.device for node in graph.nodes if is_op(node) for tensor in tensors_of(node)}
    is_on_one_gpu = len(devices) == 1 and devices.pop().type == "cuda"
    return is_on_one_gpu and all(map(_only_queues, filter(is_op, unfused)))


def _only_queues(node: Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        # It is one of qfuse's own rewrites, unless it runs graphs of its own.
        return not isinstance(op, torch._ops.HigherOrderOperator)
    sources = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    if op is torch.ops.aten.index.Tensor or "index_put" in op.name():
        return all(tensor.dtype != torch.bool for tensor in sources)
    waits = any(tag in op.tags for tag in _SYNCHRONISES) or is_defined(op)
    return op.namespace == "aten" and not waits and all(t.device.type == "cuda" for t in sources)


def _signature(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return repr(value)
    if not value.is_cuda:
        # A Python float that varies arrives as a tensor, and a capture has its value built in.
        return repr(value.tolist()) if value.numel() == 1 else None
    return value.shape, value.stride(), value.storage_offset(), value.data_ptr() % 16


class _Capture:
    def __init__(
        self, run: Callable[[list[Any]], Any], inputs: list[Any], moving: set[int]
    ) -> None:
        self.moving = moving
        # Only addresses are kept of the others, whose memory is the caller's.
        self.addresses = {n: x.data_ptr() for n, x in _on_gpu(inputs) if n not in moving}
        self.buffers = {n: copied(inputs[n].detach()) for n in moving}
        given = [self.buffers.get(n, x) for n, x in enumerate(inputs)]
        self.graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.device(_on_gpu(inputs)[0][1].device),
            torch.cuda.graph(self.graph, capture_error_mode="thread_local"),
        ):
            results = run([*given])
        storages = {x.untyped_storage()._cdata: n for n, x in _on_gpu(given)}
        # A result that views an input is remade from the caller's own.
        self.views = {
            n: (
                storages[x.untyped_storage()._cdata],
                x.shape,
                x.stride(),
                x.storage_offset(),
                x.dtype,
            )
            for n, x in _on_gpu(results)
            if x.untyped_storage()._cdata in storages
        }
        self.results = [None if n in self.views else x for n, x in enumerate(results)]

    def moved(self, inputs: Sequence[Any]) -> set[int]:
        return {n for n, address in self.addresses.items() if inputs[n].data_ptr() != address}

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


class Graphed:
    """A signature's first call runs as usual and compiles, and its second is captured."""

    def __init__(self, run: Callable[[list[Any]], Any], graph: Graph) -> None:
        self._boxed_call = True
        self.run, self.lock = run, threading.Lock()
        inputs = graph.find_nodes(op="placeholder")
        writes = (node for node in graph.nodes if node.target is torch.ops.aten.copy_.default)
        self.written = {inputs.index(node.args[0]) for node in writes if node.args[0] in inputs}
        self.seen: dict[Any, dict[int, int] | _Capture] = {}
        self.captures = 0

    def __call__(self, inputs: list[Any]) -> Any:
        key = self._key(inputs)
        if key is None:
            return self.run(inputs)
        with self.lock:
            known = self.seen.get(key)
            if known is None or (isinstance(known, dict) and self.captures >= _KEPT_CAPTURES):
                if len(self.seen) >= _KEPT_SIGNATURES:
                    self.seen = {k: v for k, v in self.seen.items() if isinstance(v, _Capture)}
                self.seen[key] = {n: x.data_ptr() for n, x in _on_gpu(inputs)}
                return self.run(inputs)
            if isinstance(known, dict):
                self.captures += 1
                moving = {n for n, address in known.items() if inputs[n].data_ptr() != address}
                known = self.seen[key] = _Capture(self.run, inputs, moving)
            elif moved := known.moved(inputs):
                known = self.seen[key] = _Capture(self.run, inputs, known.moving | moved)
            results = known(inputs, self.written)
        inputs.clear()
        return results

    def _key(self, inputs: list[Any]) -> Any:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if RECORDING.get() is not None or any(type(x) not in PLAIN for x in tensors):
            return None
        if not any(x.is_cuda for x in tensors) or torch.cuda.is_current_stream_capturing():
            return None
        # A capture's buffers are shared by its calls, so it belongs to one stream.
        key = (torch.cuda.current_stream().cuda_stream, *map(_signature, inputs))
        sizes = [x.untyped_storage().nbytes() for x in tensors if x.is_cuda and type(x) is Tensor]
        return None if None in key else (key, *sizes)
