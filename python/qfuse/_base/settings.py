"""The environment variables. Each is checked whenever a graph is compiled."""

import os

from qfuse import _native

_STAGES = ("graph", "regions", "ir", "plan", "code")
_DEFAULT_REUSE_MIB = 256


def check() -> None:
    """Raises `ValueError` for a variable whose value means nothing."""
    _native.check_settings()
    for name in ("QFUSE_STRICT", "QFUSE_PERF_MAP"):
        if os.environ.get(name, "") not in ("", "0", "1"):
            raise ValueError(f"{name}: {os.environ[name]!r} is neither 0 nor 1")
    for name in ("QFUSE_CACHE_MIB", "QFUSE_REUSE_MIB"):
        _mib(name)
    if unknown := _logged() - {"", "0", "1", "all", *_STAGES}:
        choices = ", ".join(_STAGES)
        raise ValueError(f"QFUSE_LOG: {min(unknown)!r} is not a stage: choose from all, {choices}")


def _mib(name: str) -> int | None:
    setting = os.environ.get(name)
    if setting and not setting.isdecimal():
        raise ValueError(f"{name}: {setting!r} is not a whole number of MiB")
    return int(setting) if setting else None


def _logged() -> set[str]:
    return {item.strip() for item in os.environ.get("QFUSE_LOG", "").split(",")}


def is_logged(stage: str) -> bool:
    return bool({"1", "all", stage} & _logged())


def is_strict() -> bool:
    return os.environ.get("QFUSE_STRICT") == "1"


def reused_bytes() -> int:
    mib = _mib("QFUSE_REUSE_MIB")
    return (_DEFAULT_REUSE_MIB if mib is None else mib) << 20
