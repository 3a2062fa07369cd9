from collections.abc import Sequence
from typing import Any, TypeAlias, final

import torch

_Call: TypeAlias = tuple[str, list[tuple[str, Any]]]

@final
class Dialect:
    def __new__(
        cls,
        *,
        cuda: bool,
        default_float: torch.dtype,
        reciprocal_in: torch.dtype | None,
        e4m3_saturates: bool,
        e8m0_rounds_subnormals_up: bool,
        f64_rounds_once: bool,
        wide_clamp_bounds: bool,
        clamp_tie: str,
        extreme_tie: str,
        fast: bool,
    ) -> Dialect: ...

@final
class Plan:
    @property
    def reason(self) -> str | None: ...
    @property
    def fault(self) -> bool: ...
    def kernels(self) -> list[tuple[list[int], int, int, str]]: ...

@final
class Region:
    def __new__(
        cls,
        calls: Sequence[_Call],
        results: Sequence[int],
        dialect: Dialect,
        target: str,
        device: torch.device,
    ) -> Region: ...
    def run(self, operands: Sequence[Any]) -> list[Any] | None: ...
    def plan(self, operands: Sequence[Any]) -> Plan: ...

def why_declined(
    calls: Sequence[_Call], operands: Sequence[Any], dialect: Dialect
) -> str | None: ...
def supported_ops() -> list[str]: ...
def is_view(op: str) -> bool: ...
def host_target() -> str: ...
def available_targets() -> list[str]: ...
def kernels_run() -> int: ...
def cuda_compilations() -> int: ...
