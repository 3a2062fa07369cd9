"""What keeps a call from being replayed, and where in the user's code that is."""

import linecache
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from qfuse._base.report import SourceLine

_TORCH = os.path.dirname(torch.__file__) + os.sep
_QFUSE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
# Quantizers live here, so its code is followed as a user's is.
_TORCH_AO = _TORCH + "ao" + os.sep


def is_infrastructure(path: str) -> bool:
    """Whether a file is Python's, PyTorch's or qfuse's."""
    if path.startswith((_TORCH, _QFUSE, "<frozen")):
        return not path.startswith(_TORCH_AO)
    return path.startswith(_STANDARD) and "-packages" not in path


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def current_line() -> SourceLine | None:
    """The innermost line of the user's that is running."""
    for frame in _frames():
        path = frame.f_code.co_filename
        if not is_infrastructure(path):
            text = linecache.getline(path, frame.f_lineno, frame.f_globals)
            return SourceLine(file=path, line=frame.f_lineno, text=text.strip())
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
