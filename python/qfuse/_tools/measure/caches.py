"""Empty caches, so that a first call is what a new user would wait for."""

import contextlib
import os
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    from qfuse._torch.inductor import fresh_cache

    with tempfile.TemporaryDirectory() as folder, fresh_cache():
        # NVRTC also keeps what it compiles in the CUDA driver's cache.
        settings = {"QFUSE_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                os.environ.pop(name, None)
            os.environ.update(before)
