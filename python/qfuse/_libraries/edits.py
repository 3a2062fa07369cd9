"""The changes that an adapter makes to a library, each with its undoing."""

import contextlib
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from qfuse._jit.costs import RecordingDelay
from qfuse._jit.functions import jitted_callable


def fused(fn: Callable[..., Any], is_step: bool = False) -> Callable[..., Any]:
    """`jit`, for code that isn't the user's: a call that runs eagerly shows in `explain` alone.

    A short job isn't recorded. `is_step` is as for `RecordingDelay`.
    """
    jitted = jitted_callable(fn, fast=False)
    jitted._qfuse_cache.warns = False
    jitted._qfuse_cache.delay = RecordingDelay(is_step)
    return jitted


class Edits(contextlib.ExitStack):
    def set(self, holder: Any, name: str, value: Any) -> None:
        self.callback(setattr, holder, name, vars(holder)[name])
        setattr(holder, name, value)

    def fuse(
        self, module: str, *names: str, importers: tuple[str, ...] = (), is_step: bool = False
    ) -> None:
        """Fuses functions, under every name that their package and these others have for them."""
        packages = module.partition(".")[0], *importers
        for name in names:
            shipped = getattr(importlib.import_module(module), name)
            if not isinstance(shipped, types.FunctionType):
                raise TypeError(f"{module}.{name} is no plain function")
            ours = fused(shipped, is_step)
            self.callback(_rebind, packages, ours, shipped)
            _rebind(packages, shipped, ours)


def _rebind(packages: tuple[str, ...], old: Any, new: Any) -> None:
    for path, module in [*sys.modules.items()]:
        if path.partition(".")[0] in packages and isinstance(module, types.ModuleType):
            names = vars(module)
            names.update({name: new for name, value in names.items() if value is old})
