"""Captures GPU work as a CUDA graph. A capture that fails leaves CUDA and PyTorch as they were."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from qfuse import _native
from qfuse._base.errors import describe

_Result = TypeVar("_Result")


class CaptureFailed(Exception):
    """None of the work has run."""


@functools.cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    """PyTorch's default is one stream for all devices, which captures nothing on the others."""
    return torch.cuda.Stream(device)


def captured(
    work: Callable[[], _Result], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, _Result]:
    """A graph of what `work` queues on the device, and its result. One thread calls at a time."""
    with torch.cuda.device(device):
        # A capture has a pool of its own, and can't free the cached memory to fill it.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        stream, caller = _stream_on(device), torch.cuda.current_stream()
        try:
            with torch.cuda.stream(stream):
                return _capture(work, stream)
        except Exception as error:  # If the work is at fault, it raises again when it runs.
            raise CaptureFailed(describe(error)) from None
        finally:
            # Beginning a capture queues writes to the random generator's state.
            caller.wait_stream(stream)


def _capture(
    work: Callable[[], _Result], stream: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, _Result]:
    graph, spare = torch.cuda.CUDAGraph(), torch.empty(1, device=stream.device)
    # The generator's state is written by later replays, in whatever mode.
    with torch.inference_mode(False):
        graph.capture_begin(capture_error_mode="thread_local")
    try:
        result = work()
        if _native.restart_failed_capture(stream.device_index, stream.cuda_stream):
            raise RuntimeError("CUDA invalidated it")
    except BaseException:
        # If CUDA refuses to end a capture, PyTorch leaves its allocators and its generator in the
        # capturing state. So it is given a valid one to end.
        _native.restart_failed_capture(stream.device_index, stream.cuda_stream)
        # A launch takes up any error that is left over, and PyTorch warns of a graph without one.
        with contextlib.suppress(RuntimeError):
            spare.add_(1)
        graph.capture_end()
        raise
    graph.capture_end()
    return graph, result
