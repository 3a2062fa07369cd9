"""Inductor's options, caches and ops. Importing this imports Dynamo."""

import torch._inductor.inductor_prims  # Registers the prims that post-grad graphs call.
import torch._inductor.utils
import torch.ao.quantization.fx._decomposed  # And the ops of quantized graphs.

list_options = torch._inductor.list_options
list_mode_options = torch._inductor.list_mode_options
fresh_cache = torch._inductor.utils.fresh_cache
