"""A kernel cache, an NVRTC or a driver that is missing or broken. None of this needs a GPU."""

import ctypes.util
import shutil
import subprocess

import pytest
import torch
from processes import run_python

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch ships no NVRTC")

# Each `compilations` is a process of its own, which prints how many of three kernels it compiled.
CACHE = """
import os, pathlib, resource, shutil, torch, qfuse
from benchmarks.workloads import per_tensor_fp8
from cuda_without_gpu import regions_of
regions = regions_of(qfuse.jit(per_tensor_fp8), torch.randn(512, 512))
folder = pathlib.Path(os.environ["XDG_CACHE_HOME"], "qfuse")

def compilations(processes=1, before=lambda: None):
    children = []
    for _ in range(processes):
        children.append(os.fork())
        if not children[-1]:
            try:
                before()
                regions.compile_for(90)
                os._exit(qfuse._native.cuda_compilations())
            finally:
                os._exit(99)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
"""


def with_a_cache(script, home):
    assert run_python(CACHE + script + "print('done')", QFUSE_CACHE_DIR="", XDG_CACHE_HOME=home)


def test_a_new_process_reads_the_cache_and_mends_it(tmp_path):
    with_a_cache(
        """
assert compilations() + compilations() == [3, 0]
file = min(folder.iterdir())
good = file.read_bytes()
for damaged in (good[:-100], b"", good[:99] + b"?" * 9 + good[108:], good[32:]):
    file.write_bytes(damaged)
    assert compilations() + compilations() == [1, 0]
""",
        tmp_path,
    )


def test_files_of_another_version_are_passed_over(tmp_path):
    with_a_cache(
        """
compilations()
first, second, third = folder.iterdir()
shutil.copy(first, second)
third.unlink()
third.mkdir()
(folder / "index.json").write_text("{}")
assert compilations() + compilations() == [2, 1]
assert (folder / "index.json").exists()
""",
        tmp_path,
    )


def test_eight_processes_fill_it_at_once(tmp_path):
    with_a_cache(
        """
assert 0 < max(compilations(8)) <= 3
assert len([*folder.iterdir()]) == 3 and compilations() == [0]
assert all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.iterdir()])
""",
        tmp_path,
    )


def test_a_cache_that_is_full_bounded_or_read_only(tmp_path):
    with_a_cache(
        """
assert compilations(before=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))) == [3]
assert compilations(before=lambda: os.environ.update(QFUSE_CACHE_MIB="0")) == [3]
assert not [*folder.iterdir()]
# Not even root can write there.
assert compilations(before=lambda: os.environ.update(QFUSE_CACHE_DIR="/proc/self/qfuse")) == [3]
compilations()
for path in [*folder.iterdir(), folder]:
    path.chmod(0o500)
assert compilations() == [0]
folder.chmod(0o700)
""",
        tmp_path,
    )


OLD_DRIVER = """
int cuGetErrorString(int status, const char **text) { *text = "invalid kernel image"; return 0; }
int cuLibraryLoadData() { return 200; }
""" + "".join(
    f"int cu{name}() {{ return 0; }}\n"
    for name in """Init DeviceGet DevicePrimaryCtxRetain CtxGetCurrent CtxPushCurrent_v2
    CtxPopCurrent_v2 CtxGetDevice LibraryGetKernel LaunchKernelEx DriverGetVersion
    KernelSetAttribute StreamIsCapturing StreamBeginCapture_v2 StreamEndCapture""".split()
)
# A region is compiled for a GPU but holds CPU tensors, so PyTorch can do what the GPU then can't.
FALLING_BACK = """
import ctypes, os, warnings
import torch, qfuse, qfuse._runtime.host
from benchmarks.workloads import per_token_fp8 as fn
from conformance import assert_identical
if os.environ["DRIVER"]:
    ctypes.CDLL(os.environ["DRIVER"])
torch._C._cuda_getCurrentRawStream = lambda _device: 0
qfuse._runtime.host.target_of = lambda _device: os.environ["TARGET"]
x, fused = torch.randn(9, 64), qfuse.jit(fn)
del os.environ["QFUSE_STRICT"]
with warnings.catch_warnings(record=True, action="always") as caught:
    assert_identical([fused(x) for _ in range(3)], [fn(x)] * 3)
    report = qfuse.explain(fused, x)
(warning,) = (str(each.message) for each in caught)
assert not report.kernels and report.fallbacks[0].reason in warning
os.environ["QFUSE_STRICT"] = "1"
try:
    fused(x)
except RuntimeError as error:
    print(ascii(warning)[1:], ascii(str(error))[1:], sep="\\n")
"""


@pytest.mark.parametrize(
    ("driver", "architecture", "message"),
    [
        (None, 90, "can't load the CUDA driver: "),
        (OLD_DRIVER, 90, "invalid kernel image. The CUDA driver may be older than NVRTC"),
        (None, 990, "NVRTC failed: "),
    ],
    ids=["no driver", "an old driver", "an NVRTC older than the GPU"],
)
def test_pytorch_runs_what_cuda_cannot(driver, architecture, message, tmp_path):
    """PyTorch brings its own NVRTC, so `crates/qfuse/tests/plans.rs` tests the want of one."""
    if ctypes.util.find_library("cuda") or shutil.which("cc") is None:
        pytest.skip("this takes a C compiler, and a machine with no CUDA driver")
    library = tmp_path / "libcuda.so.1"
    if driver:
        build = ["cc", "-xc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-"]
        subprocess.run(build, input=driver, text=True, check=True)
    printed = run_python(
        FALLING_BACK, DRIVER=library if driver else "", TARGET=f"cuda sm_{architecture}"
    )
    warning, error = printed.splitlines()
    assert warning.startswith("qfuse runs a region in PyTorch: ") and message in warning
    assert error.startswith("qfuse can't compile a region: ") and message in error
