"""The instructions that x86 kernels are meant to get, and their names in `perf`."""

import re
from pathlib import Path

import pytest
from processes import run_python

import qfuse
from benchmarks.workloads import WORKLOADS
from qfuse import _native

REGISTERS = {"avx512": "zmm", "avx2": "ymm"}


@pytest.fixture
def isa(target):
    return _native.host_target()


pytestmark = pytest.mark.parametrize("target", REGISTERS, indirect=True)


def code_of(name):
    workload = WORKLOADS[name]
    fused = qfuse.jit(lambda *x: workload.fn(*x))
    return "".join(k.code for k in qfuse.explain(fused, *workload.inputs(256, 4096, "cpu")).kernels)


def inner_loops(name):
    """The first loop of each routine that reads the input, which is the unrolled one."""
    loops = []
    for routine in re.split("^; ", code_of(name), flags=re.MULTILINE):
        if routine.startswith("loops") and "in0[" in routine.partition("\n")[0]:
            lines = [(int(at, 16), text) for at, text in re.findall(r"(?m)^ *(\w+)  (.*)", routine)]
            jumps = ((at, re.fullmatch(r"jge? (\w+?)h?", text)) for at, text in lines)
            start, end = next((int(j[1], 16), at) for at, j in jumps if j and int(j[1], 16) < at)
            loops.append([text for at, text in lines if start <= at < end])
    return loops


def mnemonics(loop):
    return {text.split()[0] for text in loop}


@pytest.mark.parametrize("name", WORKLOADS)
def test_inner_loops_are_whole_vectors_with_no_call(name, isa):
    loops = inner_loops(name)
    assert loops
    for loop in loops:
        assert any(REGISTERS[isa] in text for text in loop)
        assert not [
            m
            for m in mnemonics(loop)
            if m == "call" or (re.fullmatch("v[a-oq-z].*s[sd]", m) and "broadcast" not in m)
        ]
        stores = [text for text in loop if re.match(r"\w+ \[rbp", text)]
        # A lookup in a long table stores its positions there too, and then each of 16 entries.
        lookups = sum(text.startswith("mov ecx, [rbp") for text in loop) // 16
        assert isa == "avx2" or len(stores) == 17 * lookups


@pytest.mark.parametrize(
    ("name", "stage", "wanted", "unwanted"),
    [
        # The largest size of bf16 values is found among their bits, in 16-bit lanes.
        ("per_token_fp8", 0, "vpmaxuw", "vmaxps vpmovzxwd"),
        # The map prefetches the next row. Its clamp is left to the cast, which tests for no NaN.
        ("per_token_fp8", -1, "prefetcht1", "vmaxps vcmpneqps"),
        # A power of two divides as a product.
        ("mxfp8", -1, "vmulps", "vdivps"),
        # One addition rounds and converts.
        ("per_token_int8", -1, "vaddps", "vcvttps2dq vroundps vrndscaleps"),
        ("group_int4", -1, "vaddps", "vcvttps2dq vroundps vrndscaleps"),
        # Zero points are int64, and the codes are never that wide.
        ("per_channel_int8_rows", -1, "vaddpd", "vcvttpd2qq vpaddq"),
        # A reciprocal stands in for the divider, and its correction negates nothing on its own.
        ("per_channel_int8_rows", -1, "vmulpd", "vdivpd vpxor vpxord"),
        ("qat_int4", -1, "vmulps", "vdivps"),
    ],
)
def test_the_intended_instructions(name, stage, wanted, unwanted, isa):
    found = mnemonics(inner_loops(name)[stage])
    assert set(wanted.split()) <= found and not set(unwanted.split()) & found


@pytest.mark.parametrize("name", ["group_int4", "dequant_int4", "mxfp4"])
def test_nibbles_are_packed_with_no_strided_copy(name, isa):
    assert isa in code_of(name) and "; copy" not in code_of(name)


def test_perf_is_told_the_names_that_explain_shows(isa):
    script = """
        import os, re, torch, qfuse
        report = qfuse.explain(qfuse.jit(lambda x: x / x.amax(-1, True)), torch.randn(9, 64))
        print(os.getpid(), *re.findall("(qfuse_.*):", report.kernels[0].code))
    """
    process, *names = run_python(script, QFUSE_PERF_MAP=1).split()
    path = Path(f"/tmp/perf-{process}.map")
    lines = path.read_text().splitlines()
    path.unlink()
    assert names and all(name.startswith(f"qfuse_{isa}_") for name in names)
    assert {re.fullmatch("[0-9a-f]+ [0-9a-f]+ (.*)", line)[1] for line in lines} == set(names)
