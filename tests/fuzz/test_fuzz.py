import numpy as np
import pytest

import symgraph.tensor as T
from symgraph.compile import lowering
from symgraph.compile.rules import fourier, linalg  # noqa: F401  (with the package, they register all rules)
from symgraph.graph.evaluation import evaluate, observing
from symgraph.graph.traversal import toposort
from symgraph.ops.collective import AllReduce
from symgraph.ops.indexing import LastOccurrence
from symgraph.rewrites import optimize
from tests.export.calling import needs_linker
from tests.fuzz import checking, planted
from tests.fuzz.rounding import Rounding
from tests.process.programs import python


def in_fresh_process(script):
    """A crash or a hang then fails only this test."""
    return python(f"from tests.fuzz import checking, test_fuzz, transforms; {script}")


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_agree_with_numpy(seed):
    assert in_fresh_process(f"print(checking.search({seed}, 130))") == "130"


@needs_linker
def test_random_programs_agree_through_the_exported_abi():
    assert in_fresh_process("print(checking.search(0, 8, 'export'))") == "8"


def test_the_transforms_of_random_programs_agree_with_each_other():
    script = "print(checking.search(0, 80, kind=transforms.Transformed))"
    assert in_fresh_process(script) == "80"


def rules_not_reached():
    # These need MPI and the sizes of a call.
    kinds = set(lowering._RULES) - {AllReduce, LastOccurrence}

    def note_ops(case):
        for x in toposort([*case.results, *optimize(case.results)]):
            kinds.difference_update(type(x.op).__mro__)

    checking.Case.check = checking.Training.check = note_ops
    for seed in range(16):  # some ops are rare, and any change to the generator changes the draws
        if kinds:
            checking.search(seed, 250)
    return list(kinds)


def test_the_programs_reach_every_lowering_rule():
    assert in_fresh_process("print(test_fuzz.rules_not_reached())") == "[]"


def test_the_search_catches_a_planted_bug():
    """This one shows within seconds. `python -m tests.fuzz.planted` tries them all."""
    assert planted.is_caught("a tail mask one lane too long", seed=0, programs=980)


def test_a_guard_against_overflow_does_not_widen_the_tolerance():
    """The gradient of a quotient compares a shared divisor with 2**900."""
    x, y = T.dvector(), T.dscalar()
    with observing(rounding := Rounding()):
        (slope,) = evaluate([T.grad(T.sum(T.sin(x / y)), x)], {x: np.ones(3), y: np.array(2.0)})
    with pytest.raises(AssertionError):
        rounding.compare(slope + 1e-9, slope, "a slope")
