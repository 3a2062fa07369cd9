"""Ordinary programs, whose results must not depend on whether qfuse is used."""

import pytest
import same_as_eager_gpu
import torch
from processes import run_python
from same_as_eager import CASES


def test_each_program_by_each_of_its_ways():
    """They fork, so they start from a process that has run nothing but has made its imports."""
    script = """
        import torch._dynamo.backends.common, qfuse._dynamo.backend, same_as_eager
        print(*same_as_eager.faults(same_as_eager.CASES), sep="\\n", end="")
    """
    assert len(CASES) >= 36
    # There Dynamo doesn't guard a module's class or methods, with any back end.
    unguarded = {"layer_changes_class (compiled)", "method_is_patched (compiled)"}
    excused = unguarded if torch.__version__ < "2.12" else set()
    assert {*run_python(script).splitlines()} <= excused


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("case", [case.__name__ for case in same_as_eager_gpu.CASES])
def test_each_program_that_needs_a_gpu(case, device):
    run_python(f"import same_as_eager_gpu; same_as_eager_gpu.{case}()")
