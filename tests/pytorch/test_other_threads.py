"""What qfuse changes while it works, other threads don't see."""

import logging
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qfuse._base.quiet import filtered_warnings, silenced
from qfuse._dynamo import backend
from qfuse._torch import dynamo


def elsewhere(fn):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


def test_dynamos_limits():
    def limit():
        return dynamo.config.recompile_limit

    here, there = limit(), elsewhere(limit)
    with dynamo.unlimited():
        assert (limit(), elsewhere(limit)) == (2**20, there)
    assert (limit(), elsewhere(limit)) == (here, there)


def test_a_second_trace_without_decompositions():
    def decomposes():
        return dynamo.config.enable_dynamo_decompositions

    def watching(module, inputs):
        seen.append((decomposes(), elsewhere(decomposes)))
        return backend.compile_graph(module, inputs)

    seen, x = [], torch.rand(8)
    torch.compile(lambda x: (x + 1).addcmul_(x, x, value=0.3), backend=watching)(x)
    assert seen == [(True, True), (False, True)]
    assert decomposes()


def test_floats_stay_numbers_for_qfuse_alone(monkeypatch):
    def note(graph, *args, **kwargs):
        ours.append((str(graph), os.environ.get("TENSORIFY_PYTHON_SCALARS")))
        return build(graph, *args, **kwargs)

    def other(module, _inputs):
        theirs.append(str(module.graph))
        return module

    ours, theirs, build = [], [], backend.Program
    monkeypatch.setattr(backend, "Program", note)
    for each in ("qfuse", dynamo.aot_autograd(fw_compiler=other)):
        torch.compile(lambda x, scale: x * scale, backend=each, dynamic=True)(torch.rand(8), 0.3)
    assert ours[-1][1] is None
    assert "convert_element_type" not in ours[-1][0]
    assert "convert_element_type" in theirs[-1]


@pytest.mark.filterwarnings("error")
def test_warnings():
    def warn():
        warnings.warn("heard", stacklevel=1)

    with filtered_warnings("ignore"):
        warn()
        with pytest.raises(UserWarning):
            elsewhere(warn)
    with pytest.raises(UserWarning):
        warn()


def test_log_messages():
    heard, logger, handler = [], logging.Logger("test"), logging.Handler()
    handler.emit = lambda record: heard.append(record.msg)
    logger.addHandler(handler)
    with silenced(logger):
        logger.error("here")
        elsewhere(lambda: logger.error("there"))
    logger.error("after")
    assert heard == ["there", "after"]
