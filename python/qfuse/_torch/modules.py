"""What an `nn.Module` keeps to itself."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch.nn import Module

# Where it keeps its attributes apart from `__dict__`.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")

buffers_of: Callable[[Module], dict[str, Any]] = attrgetter("_buffers")


def is_compiled_module(value: object) -> bool:
    """Whether `torch.compile` has made it from a module."""
    return hasattr(value, "_orig_mod")
