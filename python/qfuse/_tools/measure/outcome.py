"""What a command found out about one graph or function. It holds no object of PyTorch's."""

from dataclasses import dataclass, field

from qfuse._base.report import Report
from qfuse._base.verification import Verification


@dataclass
class Result:
    backend: str
    identical: bool | None = None
    differing: int | None = None
    # The median time of a call, and the distance between the quartiles.
    seconds: float | None = None
    spread_seconds: float | None = None
    first_call_seconds: float | None = None
    error: str | None = None


@dataclass
class Outcome:
    assumed: list[str] = field(default_factory=list)
    error: str | None = None
    results: list[Result] = field(default_factory=list)
    machine: str | None = None
    elements: int | None = None
    # The inputs and the results, each once.
    bytes_moved: int | None = None
    copy_bytes_per_second: float | None = None
    report: Report | None = None
    verification: Verification | None = None
