"""Compares every target with eager on random graphs, and shrinks each graph that differs.

python tests/support/fuzz.py --graphs 100000
python tests/support/fuzz.py --graphs 2000 --device cuda
"""

import argparse
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import torch
from conformance import assert_identical
from direct import Tally
from random_graphs import RandomGraph, acts
from torch.fx import Graph
from torch.fx.node import map_arg

import qfuse
from qfuse import _native
from qfuse._graph.nodes import op_name
from qfuse._runtime.program import Program
from qfuse._torch.copies import copied

BATCH = 250


@dataclass
class Case:
    graph: Graph
    inputs: list
    # What its draws start from, and whether it goes through `torch.compile` too if it writes.
    seed: int = 0
    is_compiled: bool = False

    @property
    def calls(self):
        return [node for node in self.graph.nodes if node.op == "call_function"]

    @property
    def mutates(self):
        return any(map(acts, self.calls))

    def evaluate(self, *inputs):
        """The value of every node, in eager."""
        torch.manual_seed(self.seed)
        values = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in self.calls:
            args, kwargs = map_arg((node.args, node.kwargs), values.get)
            values[node] = node.target(*args, **kwargs)
        return values

    def edited(self, results=None, given=None, skipped=None):
        """A copy with other results, with a node as an input, or with a node left out."""
        graph, inputs, copies = Graph(), [], {}
        values = self.evaluate(*copied(self.inputs))
        held = dict(zip(self.graph.find_nodes(op="placeholder"), self.inputs, strict=True))
        for node, value in (held | ({given: copied(values[given])} if given else {})).items():
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = value
        for node in (node for node in self.calls if node is not given):
            if node is skipped:
                copies[node] = copies[node.args[0]]
                continue
            copies[node] = graph.call_function(
                node.target, *map_arg((node.args, node.kwargs), copies.get)
            )
            copies[node].meta["val"] = values[node]
        graph.output(tuple(copies[node] for node in results or self.results))
        graph.eliminate_dead_code(lambda node: node.op != "call_function" or acts(node))
        for node in graph.find_nodes(op="placeholder"):
            if node.users:
                inputs.append(node.meta["val"])
            else:
                graph.erase_node(node)
        return Case(graph, inputs, self.seed, self.is_compiled)

    @property
    def results(self):
        return self.graph.output_node().args[0]

    def __str__(self):
        operands = [(x.dtype, tuple(x.shape), x.stride()) for x in self.inputs]
        return f"on {operands}:\n{self.graph.python_code('self').src.strip()}"


def compare(case):
    """Raises unless qfuse gives eager's results. Returns the reasons for what it didn't fuse."""
    case = case.edited()
    if case.mutates:
        return _compare_mutations(case)
    expected = [node.meta["val"] for node in case.results]
    with Tally() as tally:
        assert_identical(Program(case.graph, {}, fast=False)(list(case.inputs)), expected)
    return [f"{fallback.op}: {fallback.reason}" for fallback in tally.fallbacks]


def _compare_mutations(case):
    """A write or a draw needs a front end. `jit` is the quick one, and its second call replays."""
    fn = torch.fx.GraphModule(torch.nn.Module(), case.graph).forward
    jitted = qfuse.jit(fn)
    with Tally() as first:
        _observe(jitted, copied(case.inputs), case.seed)
    # It checks its recording against eager, and would hide a difference by running eagerly.
    assert not any("don't give its result" in each.reason for each in first.fallbacks), (
        "jit differs"
    )
    with Tally() as tally:
        _compare_calls(jitted, fn, case)
    if case.is_compiled and _is_right_when_captured(fn, case):
        torch._dynamo.reset()
        _compare_calls(torch.compile(fn, backend="qfuse"), fn, case)
    return [f"{fallback.op}: {fallback.reason}" for fallback in tally.fallbacks]


def _is_right_when_captured(fn, case):
    """Dynamo itself refuses some graphs."""
    torch._dynamo.reset()
    try:
        _compare_calls(torch.compile(fn, backend="eager"), fn, case)
    except Exception:
        return False
    return True


def _compare_calls(ours, eager, case):
    for offset in (0, 1, 8):
        actual, expected = (
            _observe(f, _moved(case.inputs, offset), case.seed) for f in (ours, eager)
        )
        assert_identical(actual, expected)


def _observe(fn, inputs, seed):
    """The results or the error, the inputs, which of those share memory, and the next draw."""
    torch.manual_seed(seed)
    try:
        results = fn(*inputs)
    except RuntimeError as error:
        if "storage_offset" not in str(error) and "storage offset" not in str(error):
            raise
        results = ()
    storages = [x.untyped_storage()._cdata for x in (*inputs, *results) if x.numel()]
    after = torch.rand(2, device=inputs[0].device if inputs else "cpu")
    return results, inputs, [*map(storages.index, storages)], after


def _moved(tensors, offset):
    """Copies that lie this many elements further on in their storages."""
    storages = {}
    for x in tensors:
        memory = x.new_empty(0).set_(x.untyped_storage())
        storages.setdefault(
            x.untyped_storage()._cdata, torch.cat([memory.new_zeros(offset), memory])
        )
    return [
        x.new_empty(0).set_(
            storages[x.untyped_storage()._cdata].untyped_storage(),
            x.storage_offset() + offset,
            x.shape,
            x.stride(),
        )
        for x in tensors
    ]


def failure(case):
    try:
        compare(case)
    except Exception as error:
        return error
    return None


def shrink(case):
    """A graph that fails in the same way, and from which no one op or result can be taken."""
    kind = type(failure(case))
    while True:
        tensors = [node for node in case.calls if isinstance(node.meta["val"], torch.Tensor)]
        edits = [{"results": [node]} for node in (*tensors, *case.results)]
        edits += [{"given": node} for node in reversed(tensors)]
        edits += [{"skipped": node} for node in tensors if acts(node)]
        smaller = (case.edited(**edit) for edit in edits)
        smaller = (each for each in smaller if _size(each) < _size(case))
        if (found := next((each for each in smaller if type(failure(each)) is kind), None)) is None:
            return case
        case = found


def _size(case):
    return len(case.calls), len(case.results)


@dataclass
class Failure:
    seed: int
    target: str
    error: str
    # Of the graph once it has been shrunk.
    ops: list
    code: str

    def __str__(self):
        return f"seed {self.seed}, {self.target}: {self.error}\n{self.code}"


def run(seeds, device, targets=(None,), compiled=0):
    """Counts of the graphs and of their fallbacks, and a report on each graph that fails.

    The first `compiled` of those that write or draw go through `torch.compile` as well.
    """
    counts, failures = Counter(), []
    for seed in seeds:
        # One graph in twenty has tensors larger than a tile.
        grown = RandomGraph(seed, device, 600_000 if seed % 20 == 19 else 20_000)
        case = Case(grown.graph, grown.inputs, seed, counts["mutating"] < compiled)
        counts.update(graphs=1, mutating=case.mutates)
        # What is new in a write is the front end's work, which is the same for every target.
        for target in [targets[seed % len(targets)]] if case.mutates else targets:
            os.environ.update({"QFUSE_CPU": target} if target else {})
            try:
                reasons = compare(case)
            except Exception:
                small = shrink(case)
                error, ops = repr(failure(small)), [*map(op_name, small.calls)]
                failures.append(Failure(seed, target or device, error, ops, str(small)))
                break
        else:
            counts.update(set(reasons) or ["wholly fused"])
    return counts, failures


def _start_worker():
    os.environ["QFUSE_STRICT"] = "1"
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--graphs", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first graph")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--compiled", type=int, default=5, help=f"how many in {BATCH} go through torch.compile"
    )
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count()))
    options = parser.parse_args()
    targets = _native.available_targets() if options.device == "cpu" else [None]
    seeds = range(options.seed, options.seed + options.graphs)
    size = min(BATCH, 1 + len(seeds) // (4 * options.jobs))
    batches = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    total, failed = Counter(), 0
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawn, _start_worker) as pool:
        jobs = [
            pool.submit(run, batch, options.device, targets, options.compiled) for batch in batches
        ]
        for batch, job in zip(batches, jobs, strict=True):
            try:
                counts, failures = job.result()
            except BrokenProcessPool:
                sys.exit(f"A worker crashed, at or soon after seed {batch[0]}.")
            total += counts
            failed += len(failures)
            for each in failures:
                print(each, end="\n\n", flush=True)
            print(f"{total['graphs']:,} graphs", end="\r", file=sys.stderr)
    graphs, mutating, fused = (total.pop(key, 0) for key in ("graphs", "mutating", "wholly fused"))
    print(f"{graphs:,} graphs ({mutating:,} write or draw) on", *(t or "cuda" for t in targets))
    print(f"{failed} differ, and {fused / graphs:.1%} fused wholly. The commonest fallbacks:")
    for reason, count in total.most_common(12):
        print(f"{count / graphs:7.1%}  {reason}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
