"""Holds back warnings and log messages in one thread. Other threads' pass as before."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Literal


class _ThisThread:
    """Takes the place of a filter's pattern, and matches whatever its own thread says."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, _message: object) -> bool:
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def filtered_warnings(action: Literal["ignore", "once"]) -> Iterator[None]:
    pattern = _ThisThread()
    filters: Any = warnings.filters
    filters.insert(0, entry := (action, pattern, Warning, None, 0))
    try:
        yield
    finally:
        # Another thread's `catch_warnings` may have copied the list.
        pattern.thread = None
        with contextlib.suppress(ValueError):
            filters.remove(entry)


@contextlib.contextmanager
def silenced(logger: logging.Logger) -> Iterator[None]:
    thread = threading.get_ident()

    def is_anothers(_record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_anothers)
    try:
        yield
    finally:
        logger.removeFilter(is_anothers)
