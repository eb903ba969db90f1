"""Each tensor function against NumPy and finite differences, from empty arrays to threaded ones."""

import numpy as np
import pytest

from tests.helpers import assert_same, compiled, derivative_checker
from tests.tensor.table import CASES

each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def lengths(case):
    """Longest first, so that one symbolic variant serves most of the rest."""
    return [k for k in (case.longest, 33, 17, 16, 15, 9, 7, 2, 1, 0) if case.shortest <= k <= case.longest]


def arrays(case, length, dtype, rng):
    shapes = [[length if size == "n" else size for size in shape] for shape in case.shapes]
    return [np.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def expected(case, inputs):
    result = np.asarray(case.reference(*(x.astype("float64") for x in inputs)))
    return result.astype(inputs[0].dtype) if result.dtype.kind == "f" else result


@each_case
def test_values(case, mode, rng):
    f = compiled(case.build, *arrays(case, 1, "float64", rng))
    for length in lengths(case):
        inputs = arrays(case, length, "float64", rng)
        assert_same(f(*inputs), expected(case, inputs), slack=100)


@each_case
def test_float32_with_every_size_literal_or_symbolic(case, rng):
    for length, symbolic in [
        (min(17, case.longest), False),
        (min(17, case.longest), True),
        (case.longest, False),
    ]:
        inputs = arrays(case, length, "float32", rng)
        assert_same(
            compiled(case.build, *inputs, symbolic=symbolic)(*inputs), expected(case, inputs), slack=10
        )


@each_case
def test_first_and_second_derivatives(case, rng):
    sample = arrays(case, 1, "float64", rng)
    check = derivative_checker(lambda *x: case.build(*x).astype("float64"), *sample, symbolic=False)
    for length in lengths(case):
        check(*arrays(case, length, "float64", rng))
