"""What tensors and storages know of themselves and don't publish.

The getters are native callables, so that a hot path pays for no Python frame.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

TensorBase = torch._C.TensorBase

version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
# The address of the C++ object. Two Python objects for one storage or generator agree on it.
identity_of: Callable[[torch.UntypedStorage | torch.Generator], int] = attrgetter("_cdata")

has_storage = torch._C._has_storage
# qfuse does without these two where they are `None`.
storage_use_count: Any = getattr(torch._C, "_storage_Use_Count", None)
set_versions: Any = getattr(torch._C._autograd, "_unsafe_set_version_counter", None)

# Makes an instance of a subclass that has a layout and no memory.
without_elements = Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
