"""What happens when qfuse or the machine is at fault: PyTorch does the work, with one warning."""

import warnings

from qfuse._base.settings import is_strict


def report(part: str, reason: str, reported: set[str]) -> None:
    """Raises under `QFUSE_STRICT=1`, and otherwise warns of a reason that isn't in `reported`."""
    if is_strict():
        raise RuntimeError(f"qfuse can't compile {part}: {reason}")
    if reason not in reported:
        reported.add(reason)
        warnings.warn(f"qfuse runs {part} in PyTorch: {reason}", stacklevel=2)
