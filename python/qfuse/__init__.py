"""A fusing compiler for quantization graphs that keeps eager PyTorch's exact bits.

`torch.compile(fn, backend="qfuse")` needs no import. This package holds the tools around it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from qfuse._base.report import Fallback, GraphBreak, Kernel, Report, SourceLine
from qfuse._base.verification import Comparison, Divergence, Verification

if TYPE_CHECKING:
    from qfuse._definitions import define
    from qfuse._jit import jit
    from qfuse._libraries.accelerate import accelerate
    from qfuse._libraries.patch import patch
    from qfuse._tools.explain import explain
    from qfuse._tools.measure.models import bench_all, benchmark_compile
    from qfuse._tools.verify import verify

    __version__: str

__all__ = [
    "Comparison",
    "Divergence",
    "Fallback",
    "GraphBreak",
    "Kernel",
    "Report",
    "SourceLine",
    "Verification",
    "accelerate",
    "bench_all",
    "benchmark_compile",
    "define",
    "explain",
    "jit",
    "patch",
    "verify",
]

# Importing torch takes seconds, so each of these waits until it is asked for.
_HOMES = {
    "accelerate": "_libraries.accelerate",
    "bench_all": "_tools.measure.models",
    "benchmark_compile": "_tools.measure.models",
    "define": "_definitions",
    "explain": "_tools.explain",
    "jit": "_jit",
    "patch": "_libraries.patch",
    "verify": "_tools.verify",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(f"qfuse.{_HOMES[name]}"), name)
        return globals()[name]
    if name == "log_extract":
        return importlib.import_module("qfuse.log_extract")
    if name == "__version__":
        from importlib.metadata import version

        return version("qfuse")
    raise AttributeError(f"module 'qfuse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "log_extract", "__version__"]
