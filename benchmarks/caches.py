"""Empty caches, so that a first call is what a new user would wait for."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

_FOLDERS = ("QFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as root:
        os.environ.update({variable: os.path.join(root, variable) for variable in _FOLDERS})
        # NVRTC also keeps what it compiles in the CUDA driver's cache.
        os.environ["CUDA_CACHE_DISABLE"] = "1"
        yield
