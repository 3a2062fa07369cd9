"""bitsandbytes: the plain-PyTorch body of `quantize_4bit`, on a CPU. A GPU has its own kernel."""

import gc
import inspect
import types

import torch
from bitsandbytes.backends.default import ops

from qfuse._libraries.edits import Edits, fused


def adapt(edits: Edits) -> None:
    # The body has no name in its module, since only the dispatcher refers to it.
    functions = [x for x in gc.get_referrers(vars(ops)) if isinstance(x, types.FunctionType)]
    marker = '("bitsandbytes::quantize_4bit", "default")'
    bodies = [fn for fn in functions if marker in inspect.getsource(fn.__code__).split("def ")[0]]
    if len(bodies) != 1:
        raise LookupError("quantize_4bit has no plain-PyTorch body")
    # A library's kernels last as long as it does.
    held = [torch.library.Library("bitsandbytes", "IMPL")]
    edits.callback(held.clear)
    held[0].impl("quantize_4bit", fused(bodies[0]), "CPU")
