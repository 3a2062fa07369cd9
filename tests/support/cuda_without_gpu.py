"""Compiles for a GPU what a function does on CPU tensors. NVRTC needs no device."""

from dataclasses import dataclass, field

import torch

from qfuse import _native
from qfuse._runtime.observer import Observer
from qfuse._tools.explain import record


def dialect(cuda=True, newest=True, fast=True):
    """That of the newest or the oldest supported release, whatever is installed."""
    return _native.Dialect(
        cuda=cuda,
        default_float=torch.float32,
        division="f64" if cuda else "true",
        e4m3_saturates=newest,
        e8m0_rounds_subnormals_up=not newest,
        other_casts_are_standard=True,
        f64_rounds_once=newest,
        f64_to_f16_rounds_once=newest,
        u16_casts_wrap=not cuda,
        wide_clamp_bounds=True,
        clamp_tie="ordered" if cuda else "first",
        extreme_tie="ordered" if cuda else "first",
        add_contracts=True,
        lerp_contracts=True,
        processors=(132, 2048) if cuda else (1, 1),
        uses_onednn=False,
        fast=fast,
    )


@dataclass
class Regions(Observer):
    """Keeps each region that runs, with its operands."""

    seen: list = field(default_factory=list)

    def note(self, run, nodes):
        self.seen.append((run.region, run.operands))

    def compile_for(self, architecture, newest=False):
        """The CUDA C of every kernel, once NVRTC has made a cubin of it."""
        sources = []
        for region, operands in self.seen:
            plan = region.plan_elsewhere(
                operands, dialect(newest=newest), f"cuda sm_{architecture}"
            )
            assert plan.reason is None, plan.reason
            sources += [code for *_, code in region.kernels(plan)]
        return sources


def regions_of(fn, *args, mode="default"):
    regions = Regions()
    record(regions, fn, args, {}, mode)
    return regions
