"""Random programs, small enough for the simulator, against the NumPy mode."""

import os

from symgraph.compile.gpu import require_gpu_for
from tests.fuzz import checking, values


def _unless_it_needs_the_cpu(choices, mode):
    case = checking.drawn_case(choices, mode)
    try:
        require_gpu_for(mode, case.results)
    except NotImplementedError:
        return None
    return case


def _without_training(choices, mode):
    """Its 200 steps on up to 70,001 weights would take the simulator many minutes."""
    return checking.Case(choices.choice([checking.Builder, checking.WideBuilder])(choices), mode)


def test_random_programs(gpu, monkeypatch):
    if gpu:
        monkeypatch.setattr(checking, "drawn_case", _without_training)
        monkeypatch.setattr(values, "MAX_ELEMENTS", 600)
        for module in (checking, values):
            monkeypatch.setattr(module, "LENGTHS", [n for n in module.LENGTHS if n <= 17])
    count = int(os.environ.get("SYMGRAPH_TEST_GPU_PROGRAMS", "10"))
    assert checking.search(count, count, "cuda", _unless_it_needs_the_cpu) == count
