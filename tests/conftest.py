import os
import sys
import zlib

import pytest
import torch

from qfuse import _native

os.environ["QFUSE_STRICT"] = "1"

TARGETS = ["avx512", "avx2", "portable", "cuda"]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that need a GPU")
    parser.addoption("--long", action="store_true", help="run the long form of tests that have one")


def _is_simulated():
    return "simulator" in sys.modules


def pytest_configure(config):
    config.addinivalue_line("markers", "in_turn: without --long, each case gets one CPU target")
    if config.getoption("--gpu") and not (torch.cuda.is_available() or _is_simulated()):
        raise pytest.UsageError("--gpu: PyTorch finds no CUDA device")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        items[:] = [item for item in items if _needs_gpu(item)]
    elif not config.getoption("--long"):
        for item in filter(_is_another_targets_turn, items):
            item.add_marker(pytest.mark.skip("this is part of the long form"))


def _is_another_targets_turn(item):
    if not item.get_closest_marker("in_turn"):
        return False
    target = item.callspec.params["target"]
    usable = [name for name in _native.available_targets() if name != "cuda"]
    turn = zlib.crc32(item.name.replace(target, "").encode()) % len(usable)
    return target in usable and target != usable[turn]


def _needs_gpu(item):
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    return "cuda" in (chosen.get("target"), chosen.get("device"))


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ.setdefault("QFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.fixture
def fuse_at_any_size(monkeypatch):
    """Makes `jit` fuse GPU tensors that are too small to be worth it. A CPU isn't affected.

    By default it leaves a lone op that writes two or more small tensors to PyTorch, and may time
    eager once a recording has been replayed 32 times. Either would run no kernel.
    """
    monkeypatch.setattr("qfuse._jit.costs.HOST_BOUND", {})


def _select(target, monkeypatch):
    if target == "cuda":
        if _is_simulated():
            return "cpu"
        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        return "cuda"
    if target != "cpu":
        if target not in _native.available_targets():
            pytest.skip(f"this processor lacks {target}")
        monkeypatch.setenv("QFUSE_CPU", target)
    return "cpu"


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Runs a test on every target. Its value is the device to put tensors on."""
    return _select(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Runs a test on the best CPU target and on the GPU."""
    return _select(request.param, monkeypatch)
