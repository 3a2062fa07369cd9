"""Runs ops on tensors that have no memory, to learn shapes, sizes and what inputs are for."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qfuse._base.errors import CantRun
from qfuse._base.quiet import filtered_warnings, silenced
from qfuse._tools.logs.inputs import TensorSpec
from qfuse._tools.logs.roles import Roles
from qfuse._torch.fakes import FAKE_LOG, NEEDS_DATA, FakeTensorMode, without_fakes
from qfuse._torch.modes import TorchDispatchMode, without_dispatch_modes
from qfuse._torch.ops import has_computed_kernel_for
from qfuse._torch.trees import tensors_in, tree_map_only

# A real run also holds a copy of the inputs, eager's results, and masks to compare them with.
_SHARE_OF_MEMORY = 1 / 3


class TooLarge(CantRun):
    pass


class NeedsGpu(CantRun):
    pass


def memory_limit(device: torch.device) -> int:
    """The most bytes that a graph's tensors may take at once."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * _SHARE_OF_MEMORY)
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as file:
        total = min(total, int(file.read()))
    return int(total * _SHARE_OF_MEMORY)


def check_memory(needed: int, limit: int) -> None:
    if needed > limit:
        raise TooLarge(
            f"its tensors need {needed / 1e9:,.1f} GB of memory, and the limit is "
            f"{limit / 1e9:,.1f} GB, a third of the device's. Use smaller shapes"
        )


@functools.cache
def _check_kernel(op: Any, device: torch.device) -> None:
    def runs_on(key: str) -> bool:
        return has_computed_kernel_for(op.name(), key)

    if op.namespace == "aten" and device.type == "cpu" and runs_on("CUDA") and not runs_on("CPU"):
        raise NeedsGpu("PyTorch has this op only for CUDA. Replay the graph on a GPU")


class DryRun(TorchDispatchMode):
    """Sees each ATen op. A value that is read from a tensor is taken to be 1."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.fakes = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.device, self.roles = device, Roles()
        self.limit, self.live_bytes = memory_limit(device), 0
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # Failing is part of the search for shapes, and PyTorch would log each failure.
        with silenced(FAKE_LOG), filtered_warnings("ignore"), torch.no_grad(), self.fakes, self:
            yield

    def input(self, spec: TensorSpec) -> Tensor:
        self._check(spec.span() * spec.dtype.itemsize)
        tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)
        self.roles.watch(tensor, spec)
        return tensor

    def __torch_dispatch__(
        self, op: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten._local_scalar_dense.default and args[0].constant is None:
            return torch.ones((), dtype=args[0].dtype).new_tensor(1).item()
        _check_kernel(op, self.device)
        try:
            result = op(*args, **kwargs)
        except NEEDS_DATA:
            result = self._on_ones(op, args, kwargs)
        if op.namespace != "prim":
            self.roles.see(op, args, kwargs, result)
            for tensor in tensors_in(result):
                if tensor.layout == torch.strided:
                    self._count(tensor.untyped_storage())
        return result

    def _on_ones(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def ones(x: Tensor) -> Tensor:
            return torch.ones(shapes[id(x)][0], dtype=x.dtype, device=shapes[id(x)][1])

        tensors = tensors_in((args, kwargs))
        shapes = {id(x): (x.shape, x.device) for x in tensors}
        # An expanded tensor is written out here, and `nonzero` gives an int64 for each dimension.
        self._check(sum(x.numel() * 8 * max(1, x.dim()) for x in tensors))
        with without_fakes(), without_dispatch_modes():
            args, kwargs = tree_map_only(Tensor, ones, (args, kwargs))
            return tree_map_only(Tensor, self.fakes.from_tensor, op(*args, **kwargs))

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self.storages:
            self._check(storage.nbytes())
            self.storages.add(storage)
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size: int) -> None:
        self.live_bytes -= size

    def _check(self, more: int) -> None:
        check_memory(self.live_bytes + more, self.limit)
