"""One rank of two, which trains with and without qfuse and compares: `WRAPPER RENDEZVOUS RANK`."""

import os
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
import torch.distributed as dist
from conformance import assert_identical
from qat_model import qat_model, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import qfuse
from qfuse import _native


def trained(wrapper, route, rank):
    torch._dynamo.reset()
    model = qfuse.accelerate(qat_model()) if route == "accelerate" else qat_model()
    if route in ("qfuse", "aot_eager"):
        for layer in model:
            layer.compile(backend=route)
    if wrapper == "ddp":
        call = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (2,))
        call = [fully_shard(module, mesh=mesh) for module in (*model, model)][-1]
    before = _native.kernels_run()
    losses = train(model, call, 6, seed=rank)
    assert (_native.kernels_run() > before) == (route in ("qfuse", "accelerate"))
    return losses, [p.full_tensor() if wrapper == "fsdp2" else p for p in model.parameters()]


def main(wrapper, rendezvous, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "qfuse")
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=int(rank), world_size=2)
    for pair in (("accelerate", "eager"), ("qfuse", "aot_eager")):
        assert_identical(*(trained(wrapper, route, int(rank)) for route in pair))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
