"""Back ends by the names that the commands take.

Dynamo is imported on demand, since `explain` of a jitted function has no need of it.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from qfuse._base.errors import BadInput
from qfuse._jit import cache_of

# Every setting that brings Inductor closer to eager's arithmetic. A release has only some.
_STRICT = {
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "numerics": "strict",
}


def check_backends(*names: str) -> None:
    from qfuse._torch import dynamo

    variants = ["eager", "inductor-strict", "qfuse-fast"]
    known = variants + dynamo.list_backends(exclude_tags=())
    if unknown := [name for name in names if name not in known]:
        usual = ", ".join(sorted({*variants, "aot_eager", *dynamo.list_backends()}))
        raise BadInput(f"there is no back end {unknown[0]!r}: choose from {usual}")


def settings_of(backend: Any) -> dict[str, Any]:
    """The arguments of `torch.compile` for a back end."""
    if backend == "inductor-strict":
        from qfuse._torch import inductor

        known = inductor.list_options()
        return {"backend": "inductor", "options": {k: v for k, v in _STRICT.items() if k in known}}
    return {"backend": "qfuse", "mode": "fast"} if backend == "qfuse-fast" else {"backend": backend}


def compiled_with(fn: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """`eager` is the function itself, and not Dynamo's back end of that name."""
    return fn if backend == "eager" else torch.compile(fn, dynamic=False, **settings_of(backend))


@functools.cache
def warm_up(backend: str, device: torch.device) -> None:
    """Pays for a back end's imports, which would otherwise count against its first function."""
    from qfuse._torch import dynamo

    # If it is broken, the function that is measured will say how.
    with contextlib.suppress(Exception):
        trivial = compiled_with(lambda x: (x * 3).sum(0, dtype=torch.int32), backend)
        trivial(torch.ones(8, 8, device=device))
    dynamo.reset()


def uncompiled(fn: Any) -> Any:
    """The plain function with its own code, so that compiling it uses up no recompilation."""
    if cache_of(fn):
        is_method = isinstance(fn, types.MethodType)
        return types.MethodType(fn.__wrapped__, fn.__self__) if is_method else fn.__wrapped__
    from qfuse._torch import dynamo

    fn = dynamo.original_of(fn)
    if not isinstance(fn, types.FunctionType):
        return fn
    twin = types.FunctionType(
        fn.__code__.replace(), fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
    )
    twin.__kwdefaults__ = fn.__kwdefaults__
    twin.__dict__.update(fn.__dict__)
    return twin
