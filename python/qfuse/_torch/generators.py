"""A GPU generator's state, for a kernel that is captured in a CUDA graph.

Each replay has another seed and offset, which PyTorch keeps in device memory of its own.
Its memory-efficient attention copies them out for its backward pass, and moves the generator on by
one for each score. So an attention with dropout, of one query, reserves them for qfuse.
"""

import functools

import torch
from torch import Tensor

from qfuse._torch.modes import without_autocast

_WIDTH, _SEED = 8, 2**40 + 7


def state_on_device(generator: torch.Generator, index: int, count: int) -> list[Tensor]:
    """The seed and the offset, from which `count` values of each stream are the caller's."""
    default = torch.cuda.default_generators[index]
    keys = torch.empty(1, 1, count, _WIDTH, dtype=torch.float32, device=default.device)
    own = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        with without_autocast():
            attend = torch.ops.aten._scaled_dot_product_efficient_attention
            return [*attend(keys[:, :, :1], keys, keys, None, True, 0.5)[2:]]
    finally:
        default.graphsafe_set_state(own)


@functools.cache
def can_capture(index: int) -> bool:
    """Whether that gives the state, and moves it on, as this expects. No capture is under way."""
    generator = torch.Generator(f"cuda:{index}").manual_seed(_SEED)
    try:
        states = [[int(x) for x in state_on_device(generator, index, count)] for count in (12, 4)]
    except (RuntimeError, AttributeError):
        return False
    return states == [[_SEED, 0], [_SEED, 12]] and generator.get_offset() == 16
