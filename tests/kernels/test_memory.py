"""No kernel touches a byte outside its tensors. The Rust tests guard CPU outputs too."""

import ctypes
import mmap
import shutil
import subprocess
import sys

import pytest
import torch
from conformance import assert_identical, call_fused
from processes import SEARCH_PATH
from test_rows import ROWS
from test_writes import TANGLED, WRITES, operands

import qfuse
from benchmarks.algorithms import COLUMN_LOOPS, UPDATES
from benchmarks.workloads import WORKLOADS
from qfuse._jit import costs
from qfuse._torch.compare import RAW
from qfuse._torch.copies import copied

RAGGED = {
    "per_channel_int8_rows",
    "fake_quant_int4",
    "per_token_int8",
    "per_tensor_fp8",
    "per_token_fp8",
    "rms_norm_fp8",
}


def updates(device):
    """Functions that write into their arguments, by name, each with its arguments."""
    written = {name: entry[0] for name, entry in WRITES.items()} | TANGLED
    cases = {name: (fn, operands(device)) for name, fn in written.items()}
    for name, workload in (UPDATES | COLUMN_LOOPS).items():
        cases[name] = workload.fn, workload.inputs(40, 256, device)
    return cases


def size_for(name):
    return (37, 1031) if name in RAGGED else (128, 384)


def guarded(x, at_end):
    """A copy that starts or ends at a page which faults when touched."""
    page = mmap.PAGESIZE
    inner = -(-x.nbytes // page) * page
    memory = mmap.mmap(-1, inner + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (start, start + page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    offset = page + (inner - x.nbytes if at_end else 0)
    return (
        torch.frombuffer(memory, dtype=x.dtype, count=x.numel(), offset=offset)
        .view(x.shape)
        .copy_(x)
    )


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("target", ["avx512", "avx2", "portable"], indirect=True)
def test_inputs_between_guard_pages(name, target):
    args = WORKLOADS[name].inputs(*size_for(name), target)
    compiled = torch.compile(WORKLOADS[name].fn, backend="qfuse", mode="fast")
    expected = call_fused(compiled, *args)
    for at_end in (False, True):
        assert_identical(call_fused(compiled, *(guarded(x, at_end) for x in args)), expected)


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("target", ["avx512", "avx2", "portable"], indirect=True)
def test_a_table_between_guard_pages(name, target):
    table, positions = torch.randn(24, 1032).bfloat16(), torch.arange(37) % 24
    jitted, expected = qfuse.jit(ROWS[name]), ROWS[name](table, positions)
    jitted(table, positions)
    for at_end in (False, True):
        args = guarded(table, at_end), guarded(positions, at_end)
        assert_identical(call_fused(jitted, *args), expected)


@pytest.mark.usefixtures("fuse_at_any_size")
@pytest.mark.parametrize("target", ["avx512", "avx2", "portable"], indirect=True)
def test_writes_between_guard_pages(target):
    for fn, args in updates(target).values():
        jitted, theirs = qfuse.jit(fn), copied(args)
        jitted(*copied(args))
        torch.manual_seed(0)
        expected = fn(*theirs), theirs
        for at_end in (False, True):
            ours = [guarded(x, at_end) for x in args]
            torch.manual_seed(0)
            assert_identical((call_fused(jitted, *ours), ours), copied(expected))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_under_compute_sanitizer(tool, device, monkeypatch):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("compute-sanitizer isn't on the PATH")
    # Each tensor gets an allocation of its own, so that a stray access lands outside it.
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    monkeypatch.setenv("PYTHONPATH", SEARCH_PATH, prepend=":")
    only_ours = ["--kernel-name", "kns=qfuse_kernel"]
    command = [
        "compute-sanitizer",
        "--tool",
        tool,
        *only_ours,
        "--error-exitcode",
        "3",
        sys.executable,
        __file__,
    ]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
    assert f"ran {len(WORKLOADS)} workloads" in ran.stdout


@pytest.mark.parametrize("name", ["per_tensor_fp8", "per_token_int8", "mxfp4", "mxfp8_both_ways"])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_more_than_two_billion_elements(name, device, long):
    """Its rows repeat, so eager needs only the first of them."""
    if not long:
        pytest.skip("this takes --long, and 12 GB on the GPU")
    fn, (part,) = WORKLOADS[name].fn, WORKLOADS[name].inputs(384, 8192, device)
    whole, repeats = part.repeat(700, 1), 700
    assert whole.numel() > 2**31
    results = call_fused(torch.compile(fn, backend="qfuse", dynamic=False), whole)
    for actual, expected in zip(results, fn(part), strict=True):
        counts = [
            repeats if a != e else 1 for a, e in zip(actual.shape, expected.shape, strict=True)
        ]
        raw = RAW[actual.itemsize]
        assert torch.equal(actual.view(raw), expected.view(raw).repeat(counts))


if __name__ == "__main__":
    for name, workload in WORKLOADS.items():
        torch._dynamo.reset()
        compiled = torch.compile(workload.fn, backend="qfuse", mode="fast", dynamic=False)
        for size in (size_for(name), (3, 40_001) if name in RAGGED else (384, 1152)):
            call_fused(compiled, *workload.inputs(*size, "cuda"))
    costs.HOST_BOUND.clear()
    for fn, args in updates("cuda").values():
        jitted = qfuse.jit(fn)
        jitted(*copied(args))
        call_fused(jitted, *args)
    torch.cuda.synchronize()
    print(f"ran {len(WORKLOADS)} workloads")
