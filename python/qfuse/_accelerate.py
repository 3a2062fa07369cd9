"""Version 1 of the stored formats names this module."""

from typing import Any

from torch.nn import Module

from qfuse._jit.cache import Allowance
from qfuse._libraries.forwards import Accelerated, OwnForward, install


def _Forward(module: Module, own: Any, mode: str, allowance: Allowance) -> Accelerated:
    if own is not None:
        return OwnForward(own, mode, allowance)
    install(module, mode, allowance)
    return vars(module)["forward"]  # type: ignore[no-any-return]
