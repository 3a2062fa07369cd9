"""The GPU's queue."""

import torch

spin_for_cycles = torch.cuda._sleep
