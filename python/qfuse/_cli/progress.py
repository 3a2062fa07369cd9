"""Progress on standard error: one changing line on a terminal, and a line a step elsewhere."""

import shutil
import sys

_CLEAR_LINE = "\r\x1b[K"


def show_progress(title: str, step: str) -> None:
    line = f"{title.partition(': ')[0]}: {step}"
    if sys.stderr.isatty():
        sys.stderr.write(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1])
    else:
        sys.stderr.write(line + "\n")
    sys.stderr.flush()


def clear_progress() -> None:
    if sys.stderr.isatty():
        print(end=_CLEAR_LINE, file=sys.stderr, flush=True)
