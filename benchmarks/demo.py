"""A quantizer beside eager PyTorch: `python -m benchmarks.demo`."""

import inspect

import torch

import qfuse
from benchmarks.workloads import WORKLOADS, per_channel_int8
from qfuse import _native
from qfuse._tools.measure import timing
from qfuse._torch.compare import count_differing


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    workload = WORKLOADS["per_channel_int8_last"]
    sets = timing.rotation(lambda: workload.inputs(4096, 8192, device.type), device)
    (x,) = sets[0]
    print(inspect.getsource(per_channel_int8))
    print(f'torch.compile(per_channel_int8, backend="qfuse") on {x.dtype} {list(x.shape)}:\n')
    print(qfuse.explain(workload.fn, x), end="\n\n")

    compiled = torch.compile(workload.fn, backend="qfuse")
    before = _native.kernels_run()
    results = compiled(x)
    if _native.kernels_run() == before:
        raise SystemExit("no qfuse kernel ran")
    differing = count_differing(results, workload.fn(x))
    times = timing.median_seconds({"eager": workload.fn, "qfuse": compiled}, sets, device)
    print(f"eager {times['eager'] * 1e3:10.3f} ms")
    print(f"qfuse {times['qfuse'] * 1e3:10.3f} ms   {times['eager'] / times['qfuse']:.1f}x as fast")
    total = sum(result.numel() for result in results)
    print(f"{differing} of {total:,} elements differ{'' if differing else ': the same bits'}")
    raise SystemExit(1 if differing else 0)


if __name__ == "__main__":
    main()
