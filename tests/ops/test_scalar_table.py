"""Every row of the table of elementwise ops, against NumPy, finite differences and sympy."""

import itertools

import numpy as np
import pytest
import sympy

import symgraph.tensor as T
from symgraph.ops.elemwise import ROWS, Kind
from tests.helpers import LENGTHS, assert_same, compiled, derivative_checker, run

ALL = pytest.mark.parametrize("op", ROWS.values(), ids=list(ROWS))
ON_FLOATS = [op for op in ROWS.values() if op.kind not in (Kind.BITS, Kind.SHIFT)]
FLOAT_ROWS = pytest.mark.parametrize("op", ON_FLOATS, ids=lambda op: op.name)
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 2.0, 3.0, -3.0, 1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan]


def sample(op, length, dtype, rng):
    return [rng.uniform(*op.domain, length).astype(dtype) for _ in op.derivatives]


def every_combination(op, values, dtype):
    return list(np.array(list(itertools.product(values, repeat=len(op.derivatives))), dtype).T)


def reference(op, arrays):
    with np.errstate(all="ignore"):
        result = op.reference(*(x.astype("float64") for x in arrays))
        return result if result.dtype == bool else result.astype(arrays[0].dtype)


@FLOAT_ROWS
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_at_every_length_and_edge(op, dtype, rng):
    f = compiled(op, *sample(op, 0, dtype, rng), symbolic=True)
    for length in LENGTHS[::-1]:
        arrays = sample(op, length, dtype, rng)
        assert_same(f(*arrays), reference(op, arrays))
    edges = every_combination(op, EDGES, dtype)
    actual, expected = f(*edges), reference(op, edges)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=np.finfo(dtype).tiny)
    assert f.stats.variants == 1


@ALL
def test_integers_and_booleans(op):
    arrays, outputs = [], []
    for dtype in ["bool", "int8", "uint8", "int32", "int64", "uint64"]:
        if dtype == "bool" and op.kind is Kind.NUMBER:
            continue
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = [v for v in (low, -7, -2, -1, 0, 1, 2, 7, 63, 64, high) if low <= v <= high]
        operands = every_combination(op, values, dtype)
        if op.name == "Pow":
            operands[1] = np.maximum(operands[1], 0).astype(dtype)
        outputs.append(slice(len(arrays), len(arrays) + len(operands)))
        arrays += operands

    def build(*inputs):
        return [op(*inputs[part]) for part in outputs]

    for actual, oracle in zip(run(build, *arrays), run(build, *arrays, mode="numpy"), strict=True):
        assert actual.dtype == oracle.dtype
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(actual, oracle, rtol=1e-6, atol=1e-37)
        else:
            np.testing.assert_array_equal(actual, oracle)


@FLOAT_ROWS
def test_first_and_second_derivatives(op, rng):
    point = sample(op, 37, "float64", rng)
    check = derivative_checker(lambda *x: T.cast(op(*x), "float64"), *point)
    for length in LENGTHS[::-1]:
        # Repeating a few points keeps a long vector clear of the steps of floor and its like.
        check(*(np.resize(x, length) for x in point))


SYMPY = {
    "Exp": sympy.exp, "Log": sympy.log, "Tanh": sympy.tanh, "Sqrt": sympy.sqrt, "Erf": sympy.erf,
    "Erfc": sympy.erfc, "Arcsinh": sympy.asinh, "Arccosh": sympy.acosh, "Arctanh": sympy.atanh,
    "Sigmoid": lambda x: 1 / (1 + sympy.exp(-x)), "Softplus": lambda x: sympy.log(1 + sympy.exp(x)),
    "Log1mexp": lambda x: sympy.log(1 - sympy.exp(x)), "Log2": lambda x: sympy.log(x, 2),
}  # fmt: skip


@pytest.mark.parametrize("name", SYMPY)
def test_third_derivatives_against_sympy(name, rng):
    def third(x):
        y = ROWS[name](x)
        for _ in range(3):
            y = T.grad(y.sum(), x)
        return y

    symbol, (points,) = sympy.Symbol("x"), sample(ROWS[name], 5, "float64", rng)
    exact = sympy.diff(SYMPY[name](symbol), symbol, 3)
    np.testing.assert_allclose(run(third, points), [float(exact.subs(symbol, p)) for p in points], rtol=1e-9)
