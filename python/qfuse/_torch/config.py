"""Changes PyTorch's compiler settings for one thread.

Newer releases keep each setting in a context variable. PyTorch 2.11 has one value for the process.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch.utils._config_module import _UNSET_SENTINEL, _ConfigEntry

# By the `id` of a setting's entry.
_PATCHES: ContextVar[dict[int, Any] | None] = ContextVar("patches", default=None)


class _PatchableEntry(_ConfigEntry):
    """A process-wide setting that a thread may have a value of its own for."""

    def _place(self) -> tuple[dict[Any, Any], Any]:
        patches = _PATCHES.get() or {}
        return (patches, id(self)) if id(self) in patches else (vars(self), "user_override")

    @property
    def user_override(self) -> Any:
        table, key = self._place()
        return table.get(key, _UNSET_SENTINEL)

    @user_override.setter
    def user_override(self, value: Any) -> None:
        table, key = self._place()
        table[key] = value


@contextlib.contextmanager
def patched_in_thread(config: Any, **settings: Any) -> Iterator[None]:
    entries = [config._config[name] for name in settings]
    shared = [entry for entry in entries if not isinstance(entry.user_override, ContextVar)]
    for entry in shared:
        entry.__class__ = _PatchableEntry
    before = _PATCHES.get()
    _PATCHES.set((before or {}) | {id(entry): entry.user_override for entry in shared})
    try:
        with config.patch(**settings):
            yield
    finally:
        _PATCHES.set(before)
