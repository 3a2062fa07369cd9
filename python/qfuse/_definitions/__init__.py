"""Definitions: short plain-PyTorch functions that are compiled in place of opaque quantization ops.

A definition takes the op's arguments, and returns `NotImplemented` for those that it doesn't
cover. Releases and devices differ, most of all on NaN and overflow, so an op may have several.
The one used is the first that agrees with the installed op on small, hard inputs.
"""

# Each of these registers a library's ops.
from qfuse._definitions import aten, decomposed, learnable, observer, quark  # noqa: F401
from qfuse._definitions.expansion import DefinedCall
from qfuse._definitions.phantoms import Operand
from qfuse._graph.registry import define

__all__ = ["DefinedCall", "Operand", "define"]
