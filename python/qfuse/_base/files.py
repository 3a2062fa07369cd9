"""Writes the files that the tools make."""

import os
from pathlib import Path


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """A write that fails leaves what was there before. A pipe or a device is written directly."""
    if os.path.exists(path) and not os.path.isfile(path):
        Path(path).write_bytes(text.encode())
        return
    target = Path(path).resolve()
    draft = target.with_name(f".qfuse-{os.urandom(8).hex()}")
    try:
        draft.write_bytes(text.encode())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
