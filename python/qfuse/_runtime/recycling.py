"""Uses the memory of large CPU results again, once nothing refers to it.

The C allocator does that for blocks under 32 MiB. A larger one goes back to the system when it is
freed, and faulting its pages in again takes longer than most kernels.
"""

import functools
import sys
import threading
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from qfuse._native import reused_bytes
from qfuse._torch.modes import without_torch_dispatch, without_torch_function
from qfuse._torch.tensors import identity_of, set_versions, storage_use_count


@dataclass(eq=False)
class _Block:
    storage: UntypedStorage
    address: int
    size: int

    def references(self) -> tuple[int, int]:
        """How many hold the storage in C++, as tensors do, and how many in Python."""
        return storage_use_count(identity_of(self.storage)), sys.getrefcount(self.storage)

    def is_as_new(self) -> bool:
        storage = self.storage
        return (
            not (weakref.getweakrefcount(storage) or vars(storage) or storage.is_shared())
            and storage.resizable()
            and (storage.nbytes(), storage.data_ptr()) == (self.size, self.address)
        )


@functools.cache
def _references_when_unused() -> tuple[int, int]:
    return _Block(UntypedStorage(0, device="cpu"), 0, 0).references()


# The latest last.
_blocks: list[_Block] = []
_lock = threading.Lock()


def _take(size: int, limit: int) -> _Block:
    """An unused block of this size, or a new one. Either leaves room for itself in the list."""
    _blocks[:] = [block for block in _blocks if block.is_as_new()]
    fewest = _references_when_unused()
    unused = [block for block in _blocks if block.references() == fewest]
    if fitting := [block for block in unused if block.size == size]:
        _blocks.remove(fitting[-1])
        return fitting[-1]
    # Those in use go first, since forgetting one costs nothing until its result is freed.
    for block in sorted(_blocks, key=unused.__contains__):
        if size + sum(kept.size for kept in _blocks) > limit:
            _blocks.remove(block)
    unused.clear()
    storage = UntypedStorage(size, device="cpu")
    return _Block(storage, storage.data_ptr(), size)


def allocate(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, size: int
) -> Tensor | None:
    """An uninitialised tensor on `size` bytes, or `None` if it should be allocated as usual."""
    limit = reused_bytes()
    # A thread never waits here, so nor does a child that was forked while another held the lock.
    if not _lock.acquire(blocking=False):
        return None
    try:
        if sum(block.size for block in _blocks) > limit:
            _blocks.clear()
        if size > limit:
            return None
        with without_torch_function(), without_torch_dispatch():
            block = _take(size, limit)
            tensor = torch.empty(0, dtype=dtype, device="cpu").set_(
                block.storage, 0, shape, strides
            )
        if not tensor.is_inference():
            set_versions((tensor,), (0,))
        _blocks.append(block)
        return tensor
    except TypeError:
        # This PyTorch lacks one of the private functions, or calls it otherwise.
        _blocks.clear()
        return None
    finally:
        _lock.release()
