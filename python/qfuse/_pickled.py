"""All that qfuse names in a pickle, and what opens a `state_dict` of an earlier format.

These names and their parameters are kept in every release.
"""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

import qfuse


def jit(fn: Callable[..., Any], mode: str) -> Any:
    return qfuse.jit(fn, mode=mode)


def allowance() -> Any:
    """What the quantizers of one model share."""
    from qfuse._jit.cache import Allowance

    return Allowance()


def accelerated(kind: type[Module], mode: str, allowance: Any) -> Module:
    """An accelerated quantizer that is yet to be given its state."""
    from qfuse._libraries.forwards import install

    module = kind.__new__(kind)
    install(module, mode, allowance)
    return module


def class_forward(module: Module, mode: str, allowance: Any) -> Any:
    """For the `forward` of such a quantizer, where something else refers to that."""
    from qfuse._libraries.forwards import ClassForward

    return ClassForward(module, mode, allowance)


def accelerated_forward(forward: Callable[..., Any], mode: str, allowance: Any) -> Any:
    """For a `forward` that an instance had in place of its class's."""
    from qfuse._libraries.forwards import OwnForward

    return OwnForward(forward, mode, allowance)


def load_prefixed(twin: Any, module: Module, state: dict[str, Any], prefix: str) -> bool:
    """Version 1 put `module.` before a jitted module's keys. Gives whether this `state` does.

    If so, the twin is for the rest of its loading what it was then, a parent of the module. That
    way each child gets its own `_metadata` too.
    """
    keys = {key.removeprefix(prefix) for key in state if key.startswith(prefix)}
    if not keys or not all(key.startswith("module.") for key in keys):
        return False
    own = module.state_dict(keep_vars=True).keys() if hasattr(module, "module") else set()
    if own and len(own & keys) >= len(own & {key.removeprefix("module.") for key in keys}):
        return False

    def put_back(*_: Any) -> None:
        object.__setattr__(twin, "__dict__", vars(module))

    class Children(dict[str, Module]):
        def items(self) -> Any:
            """PyTorch loads them in a loop over this, which is closed if that raises."""
            try:
                yield from super().items()
            except GeneratorExit:
                put_back()

    parent = Module()
    vars(parent)["_modules"] = Children(module=module)
    parent.register_load_state_dict_post_hook(put_back)
    object.__setattr__(twin, "__dict__", vars(parent))
    return True
