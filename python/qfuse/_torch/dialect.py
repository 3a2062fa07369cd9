"""The target and the dialect of a device, from what the running PyTorch answers to the probes."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from qfuse import _native
from qfuse._torch.fakes import without_fakes
from qfuse._torch.modes import without_dispatch_modes, without_python_dispatcher
from qfuse._torch.probes import PROBES


@contextlib.contextmanager
def really_running() -> Iterator[None]:
    """Runs ops on real tensors, whatever is being traced, and keeps subnormals as kernels do.

    In a forked child they run on one thread, since PyTorch would wait for its parent's forever.
    `torch.set_num_threads` would change other threads' counts too, and start a second pool.
    """
    plain = without_python_dispatcher()
    with contextlib.ExitStack() as stack:
        if _native.flushes_subnormals():
            stack.callback(torch.set_flush_denormal, True)
            torch.set_flush_denormal(False)
        if _native.is_forked():
            stack.callback(_native.swap_parallel_levels, _native.swap_parallel_levels(0))
        with without_fakes(), without_dispatch_modes(), plain, torch.no_grad():
            yield


def target_of(device: torch.device) -> str:
    if device.type == "cpu":
        return _native.host_target()
    major, minor = torch.cuda.get_device_capability(device)
    return f"cuda sm_{major}{minor}"


def _processors(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        return 1, torch.get_num_threads()
    gpu = torch.cuda.get_device_properties(device)
    return gpu.multi_processor_count, gpu.max_threads_per_multi_processor


def dialect_of(device: torch.device, fast: bool) -> _native.Dialect:
    return _native.Dialect(
        **probe(device),
        default_float=torch.get_default_dtype(),
        processors=_processors(device),
        uses_onednn=bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled),
        fast=fast,
    )


@functools.cache
def probe(device: torch.device) -> dict[str, Any]:
    with really_running():
        answers = {ask: ask(device) for ask in PROBES}
    if unknown := [PROBES[ask] for ask, answer in answers.items() if answer is None]:
        warnings.warn(
            f"qfuse doesn't recognise how PyTorch {torch.__version__} computes these on {device},"
            f" so it leaves them to PyTorch: {'; '.join(unknown)}",
            stacklevel=1,
        )
    return {"cuda": device.type == "cuda"} | {ask.__name__: said for ask, said in answers.items()}
