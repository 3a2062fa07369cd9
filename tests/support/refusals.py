"""Skips a test whose program this release of PyTorch refuses."""

import contextlib
import re

import pytest


@contextlib.contextmanager
def skipped_if_eager_says(pattern):
    """Only eager code belongs in the block. An error with any other message fails the test."""
    try:
        yield
    except RuntimeError as error:
        if not re.search(pattern, str(error)):
            raise
        pytest.skip(f"this PyTorch refuses the program: {error}")
