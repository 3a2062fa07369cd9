"""A fusing compiler for quantization graphs that keeps eager PyTorch's exact bits.

`torch.compile(fn, backend="qfuse")` needs no import. This package adds `explain`.
"""

from typing import TYPE_CHECKING, Any

from qfuse._report import Fallback, Kernel, Report, SourceLine

if TYPE_CHECKING:
    from qfuse._explain import explain

    __version__: str

__all__ = ["Fallback", "Kernel", "Report", "SourceLine", "explain"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, so it waits until something needs it.
    if name == "explain":
        from qfuse._explain import explain

        return explain
    if name == "__version__":
        from importlib.metadata import version

        return version("qfuse")
    raise AttributeError(f"module 'qfuse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
