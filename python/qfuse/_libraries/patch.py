"""`patch`: puts the hot spots of other libraries through `jit`, until that is undone."""

import importlib
import importlib.util
import threading
import warnings
from collections import Counter

from qfuse._base.errors import describe
from qfuse._libraries.edits import Edits

# For each name, the packages that it covers. Each has an adapter of its own name.
_PACKAGES = {
    "llmcompressor": ("compressed_tensors", "llmcompressor"),
    "hqq": ("hqq",),
    "bitsandbytes": ("bitsandbytes",),
    "torchao": ("torchao",),
}

_lock = threading.RLock()
_edits: dict[str, Edits] = {}
_holders: Counter[str] = Counter()


class Patch:
    """A package stays patched until each of these that holds it has been undone."""

    def __init__(self, packages: list[str]) -> None:
        self._packages = packages

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_error: object) -> None:
        self.undo()

    def undo(self) -> None:
        with _lock:
            while self._packages:
                package = self._packages.pop()
                _holders[package] -= 1
                if not _holders[package]:
                    _edits.pop(package).close()


def patch(*libraries: str) -> Patch:
    """Fuses the hot spots of these libraries, or of all that are installed.

    Results are those of their plain-PyTorch code, also where that is compiled as shipped.
    The names are `"llmcompressor"` (with compressed-tensors), `"hqq"`, `"bitsandbytes"` and
    `"torchao"`. It acts at once. What it returns undoes it, at the end of a `with` or by `undo()`.
    """
    packages = []
    for library in libraries or _PACKAGES:
        if not isinstance(library, str) or library not in _PACKAGES:
            known = ", ".join(map(repr, _PACKAGES))
            raise ValueError(f"qfuse can't patch {library!r}. It takes the names {known}")
        installed = [name for name in _PACKAGES[library] if importlib.util.find_spec(name)]
        if libraries and not installed:
            raise ModuleNotFoundError(f"{library} isn't installed", name=library)
        packages += installed
    held: list[str] = []
    with _lock:
        try:
            for package in packages:
                if package not in _edits:
                    _edits[package] = _adapt(package)
                _holders[package] += 1
                held.append(package)
        except BaseException:
            Patch(held).undo()
            raise
    return Patch(held)


def _adapt(package: str) -> Edits:
    with Edits() as edits:
        try:
            importlib.import_module(f"qfuse._libraries.adapters.{package}").adapt(edits)
        except Exception as error:
            message = f"qfuse.patch doesn't fit this {package}, which runs as shipped"
            warnings.warn(f"{message} ({describe(error)})", stacklevel=3)
            return Edits()
        return edits.pop_all()
