"""Version 1 of the stored formats names these classes. They open as today's objects."""

from typing import Any

from qfuse._jit.functions import Jitted
from qfuse._jit.modules import become_twin, cache_for

# It was pickled with its callable and whether it is fast. A module's call is dropped below.
_BoundMethod = Jitted
# It was pickled empty, as an attribute of a module with a jitted method.
_Caches = dict


class JittedModule:
    """It was a module whose one child, `module`, was the original."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = state["_modules"]["module"]
        become_twin(self, module, cache_for(module, state["_call"]._qfuse_cache.fast))
