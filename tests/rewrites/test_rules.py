import numpy as np
import pytest
from numpy.testing import assert_allclose

import symgraph as sg
import symgraph.tensor as T
from tests.helpers import assert_matches_oracle, compiled, derivative_checker, op_names, run

sigmoid, softmax = T.nnet.sigmoid, T.nnet.softmax


def ops_after_rewriting(build):
    return [name for name in op_names(compiled(build, [1.0])) if not name.startswith("input")]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: T.exp(x) * T.exp(x), ["Exp", "Mul"]),
        (lambda x: x * (T.exp(2.0) + 1), ["Mul"]),
        (lambda x: T.neg(-x) * 1 / 1, []),
        (lambda x: x + -T.exp(x), ["Exp", "Sub"]),
        (lambda x: x - -T.exp(x), ["Exp", "Add"]),
        (lambda x: x + x, ["Mul"]),
        (lambda x: x / 4, ["Mul"]),
        (lambda x: x / 3, ["Div"]),
        (lambda x: x**-5, ["Div", "Sqr", "Sqr", "Mul"]),
        (lambda x: x**0.5, ["Sqrt"]),
        (lambda x: x[:, None].T.T, ["DimShuffle"]),
        (lambda x: x.reshape((1, -1)).sum(), ["Sum"]),
        (lambda x: T.concatenate([x, x]).sum(), ["Sum", "Mul"]),
        (lambda x: x * 0.0 + x * -0.0, ["Mul", "Mul", "Add"]),
    ],
)
def test_algebra(build, expected):
    assert ops_after_rewriting(build) == expected
    assert_matches_oracle(build, np.array([0.0, -0.0, 0.3, -2, np.inf, -np.inf, np.nan]))


def test_folding_does_not_materialise_a_large_array():
    assert "Broadcast" in ops_after_rewriting(lambda x: x + T.ones((1000, 1000)))


STABLE = {  # the expression, a hard point, its value, its gradient
    "log sigmoid": (lambda x: T.log(sigmoid(x)), [-800.0], -800, [1]),
    "log of a spelled-out sigmoid": (lambda x: T.log(1 / (1 + T.exp(-x))), [-800.0], -800, [1]),
    "spelled-out sigmoid": (lambda x: 1 / (T.exp(-x) + 1), [-800.0], 0, [0]),
    "log(1 - sigmoid)": (lambda x: T.log(1 - sigmoid(x)), [800.0], -800, [-1]),
    "log(1 - a view of sigmoid)": (lambda x: T.log(1 - sigmoid(x)[::-1]), [800.0], -800, [-1]),
    "log(1 + exp)": (lambda x: T.log(1 + T.exp(x)), [800.0], 800, [1]),
    "log(1 + x)": (lambda x: T.log(x + 1), [1e-20], 1e-20, [1]),
    "log(1 - exp)": (lambda x: T.log(1 - T.exp(-x)), [1e-20], np.log(1e-20), [1e20]),
    "exp - 1": (lambda x: T.exp(x) - 1, [1e-20], 1e-20, [1]),
    "log sum exp": (lambda x: T.log(T.exp(x).sum(keepdims=True)), [900.0, 0], 900, [1, 0]),
    "log sum of a view of exp": (lambda x: T.log(T.exp(x)[::-1].sum()), [900.0, 0], 900, [1, 0]),
    "integer labels": (lambda x: T.log(softmax(x[None])[T.arange(1), [1]]), [900.0, 0], -900, [-1, 1]),
    "log, then labels": (lambda x: T.log(softmax(x[None]))[T.arange(1), [1]], [900.0, 0], -900, [-1, 1]),
}


@pytest.mark.parametrize("name", STABLE)
def test_stable_in_value_and_gradient(name):
    build, point, value, slope = STABLE[name]
    results = run(lambda x: [build(x).sum(), T.grad(build(x).sum(), x)], point)
    assert_allclose(results[0], value)
    assert_allclose(results[1], slope)
    easy = np.array([0.4, 1.3])
    assert_matches_oracle(build, easy)
    derivative_checker(build, easy)(easy)


def test_the_gradient_of_a_log_of_a_quotient():
    point = np.array([-0.4, -1.3]), np.array([[-2.0], [-3.0]])
    derivative_checker(lambda x, y: T.log(x / y), *point)(*point)


def test_logsumexp_at_the_infinities():
    rows = np.array([[-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])
    assert_allclose(run(lambda x: T.logsumexp(x, 1), rows), [-np.inf, np.inf, np.nan])


def test_a_logsumexp_that_is_already_shifted_is_not_shifted_again():
    x = T.dmatrix()
    for axis in (0, 1, None):
        (once,) = sg.function([x], T.logsumexp(x, axis)).rewritten
        assert op_names(sg.function([x], once)).count("Max") == 1


def test_a_rewritten_node_keeps_the_users_line():
    x = T.dvector()
    y = T.log(sigmoid(x))
    assert sg.function([x], y).rewritten[0].origin == y.origin
