"""What an `nn.Module` keeps to itself."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch.nn import Module

buffers_of: Callable[[Module], dict[str, Any]] = attrgetter("_buffers")


def is_compiled_module(value: object) -> bool:
    """Whether `torch.compile` has made it from a module."""
    return hasattr(value, "_orig_mod")
