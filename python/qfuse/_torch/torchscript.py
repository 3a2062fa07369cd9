"""TorchScript's parser and fusers."""

import torch
from torch.jit import _fuser

parse_ir = torch._C.parse_ir
function_from_graph = torch._C._create_function_from_graph
erase_shapes = torch._C._jit_pass_erase_shape_information
swap_optimizing = torch._C._get_graph_executor_optimize
has_llvm = torch._C._llvm_enabled
fuser = _fuser.fuser
set_fusion_strategy = _fuser.set_fusion_strategy
