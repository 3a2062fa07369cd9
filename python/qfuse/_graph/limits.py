"""What keeps a call from being replayed, and where in the user's code that is."""

import functools
import linecache
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from qfuse._base.report import SourceLine

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
QFUSE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
# Quantizers live here, so its code is followed as a user's is.
_TORCH_AO = TORCH_FOLDER + "ao" + os.sep


def is_platform(path: str) -> bool:
    """Whether a file is Python's, PyTorch's or qfuse's."""
    is_standard = path.startswith(_STANDARD) and "-packages" not in path
    return is_standard or path.startswith((TORCH_FOLDER, QFUSE_FOLDER, "<frozen"))


@functools.lru_cache(maxsize=1024)
def is_infrastructure(path: str) -> bool:
    return is_platform(path) and not path.startswith(_TORCH_AO)


def frames() -> Iterator[types.FrameType]:
    """This thread's stack, from the caller outwards."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def line_at(path: str, number: int, namespace: dict[str, Any] | None = None) -> SourceLine:
    return SourceLine(
        file=path, line=number, text=linecache.getline(path, number, namespace).strip()
    )


def current_line() -> SourceLine | None:
    """The innermost line of the user's that is running."""
    for frame in frames():
        if not is_infrastructure(path := frame.f_code.co_filename):
            return line_at(path, frame.f_lineno, frame.f_globals)
    return None


@dataclass(frozen=True)
class Obstacle:
    # It completes "it runs eagerly, because".
    reason: str
    line: SourceLine | None = None
    # Whether the same call might be recordable next time, once some state has settled.
    passing: bool = False
    # Whether eager is simply the better way to run it, which calls for no warning.
    chosen: bool = False


class Unrecordable(Exception):
    def __init__(self, reason: str, line: SourceLine | None = None, passing: bool = False) -> None:
        super().__init__(reason)
        self.obstacle = Obstacle(reason, line, passing)
