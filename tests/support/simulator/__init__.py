"""Runs generated CUDA C on the CPU, so that a machine with no GPU can test it.

`pytest -p simulator --gpu` loads this ahead of PyTorch, whose NVRTC would otherwise be found first.
Kernels for CPU tensors are then generated for sm_90 or `--architecture`, built by `g++` with checks
for misaligned accesses and undefined arithmetic, and compared with eager on the CPU. That tests
schedules, indexing, barriers and the choice of instructions, but not NVRTC or the hardware.
"""

import ctypes
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

NVRTC = "libnvrtc.so.13"
HERE = Path(__file__).parent
FOLDER = tempfile.TemporaryDirectory(prefix="qfuse-simulator-")
COMPILER = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{HERE}", f"-L{FOLDER.name}"]
KERNEL_FLAGS = """-O0 -ffp-contract=off -fno-strict-aliasing -fno-exceptions -fno-sanitize-recover
-fsanitize=alignment,bounds,signed-integer-overflow,shift-exponent,integer-divide-by-zero""".split()
ASSEMBLY = re.compile(r'asm(?: volatile)?\("([\w.]+)([^"]*);"(.*)\);')
OPERAND = re.compile(r'"[=+]?\w"\(((?:[^()]|\([^()]*\))*)\)')
PREDICATED = re.compile(
    r'asm volatile\("{ .reg .pred p; setp.eq.s32 p, %\d, 0; @p (.*); }"(.*"r"\((\w+)\))'
)
COMPARISON = re.compile(r"#define COMPARE\(how, kind\)(.*\\\n)*.*")


def _as_call(statement):
    """`asm("a.b %0, %2, %1;" : "=r"(x) : "r"(y), "r"(z));` becomes `ptx::a_b(x, z, y);`."""
    name, places, constraints = statement.groups()
    operands = OPERAND.findall(constraints)
    places = re.sub(r"0f(\w{8})", r"__int_as_float(0x\1)", re.sub(r"[][{}]", "", places))
    arguments = re.sub(r"%(\d)", lambda place: operands[int(place[1])], places)
    return f"ptx::{name.replace('.', '_')}({arguments});"


def _library(name, source, *flags):
    path = Path(FOLDER.name, name)
    command = [*COMPILER, f"-Wl,-soname,{name}", "-o", path, "-xc++", "-", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(str(path))


def translated(source):
    code = COMPARISON.sub("#define COMPARE(how, kind) return ptx::setp(how, a, b);", source)
    code = PREDICATED.sub(r'if (!\3) asm volatile("\1;"\2', code)
    code = re.sub(r"extern (__shared__ .*)\[\];", r"\1[96 << 10];", code)
    architecture = re.match(r"// For sm_(\d+)", source)[1]
    return f"""#define __CUDA_ARCH__ {architecture}0
#include "device.hpp"
{ASSEMBLY.sub(_as_call, code)}
extern "C" void run(void** parameters) {{ call(qfuse_kernel, parameters); }}"""


_KERNELS = []


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _build(source):
    code = translated(source.decode())
    try:
        _KERNELS.append(_library(f"{len(_KERNELS)}.so", code, *KERNEL_FLAGS, f"-l:{NVRTC}"))
    except subprocess.CalledProcessError:
        return None
    return ctypes.cast(_KERNELS[-1].run, ctypes.c_void_p).value


CAN_RUN = shutil.which("g++") and (sys.platform, platform.machine()) == ("linux", "x86_64")
if CAN_RUN:
    _DRIVER = _library(NVRTC, (HERE / "driver.cpp").read_text(), "-O2")
    ctypes.c_void_p.in_dll(_DRIVER, "build").value = ctypes.cast(_build, ctypes.c_void_p).value


def pytest_addoption(parser):
    parser.addoption("--architecture", default="90", help="the compute capability to simulate")


@pytest.fixture(autouse=True, scope="session")
def _simulated_gpu(pytestconfig):
    import torch

    target = f"cuda sm_{pytestconfig.getoption('--architecture')}"
    # PyTorch keeps its answer, and so never meets the driver that is loaded next.
    if torch.cuda.is_available() or not CAN_RUN:
        pytest.skip("the simulator takes g++ on x86-64 Linux, and a machine with no GPU")
    _library("libcuda.so.1", "", "-Wl,--no-as-needed", f"-l:{NVRTC}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _device: 0, raising=False)
        patch.setattr("qfuse._runtime.host.target_of", lambda _device: target)
        yield
