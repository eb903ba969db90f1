import copy
import pickle

import numpy as np
import pytest
import scipy.special

import symgraph as sg
import symgraph.tensor as T
from tests.helpers import assert_same, run


@sg.array_op(
    shape=lambda x, k: (x.shape[0] + k.shape[0] - 1,),
    grad=lambda g, x, k, out: (correlate(g, k), correlate(g, x)),
)
def convolve(x, k):
    return np.convolve(x, k)


@sg.array_op(
    shape=lambda y, k: y.shape[0] - k.shape[0] + 1,
    grad=lambda g, y, k, out: (convolve(g, k), correlate(y, g)),
)
def correlate(y, k):
    return np.correlate(y, k)


@sg.array_op(
    outputs=2,
    shape=lambda x, power: [x.shape[:1], ()],
    grad=lambda g, x, out, power: (g[0][:, None] + g[1]) * power * x ** (power - 1),
)
def power_sums(x, power):
    return (x**power).sum(1), (x**power).sum()


def test_sizes_follow_the_rule_from_call_to_call(mode, rng):
    x, k = T.fvectors("xk")
    f = sg.function([x, k], T.tanh(convolve(x * 2, k))[1:])
    for n, m in [(5, 2), (9, 2), (40, 7), (1, 1)]:
        a, b = rng.random(n, "float32"), rng.random(m, "float32")
        assert_same(f(a, b), np.tanh(np.convolve(a * 2, b))[1:])


def test_gradients_to_the_second_order(mode, rng):
    sg.verify_grad(lambda x, k: convolve(x, k) ** 2, [rng.random(5), rng.random(3)], order=2)
    sg.verify_grad(lambda x: T.mul(*power_sums(x, power=3)), [rng.random((2, 3))], order=2)
    sg.verify_grad(lambda x: power_sums(x, power=3)[1], [rng.random((2, 3))])


def test_results_and_gradient_share_one_call(mode):
    calls = []

    @sg.array_op(outputs=2, grad=lambda g, x, out: g[0] * out[1] - g[1] * out[0])
    def sincos(x):
        calls.append(x)
        return np.sin(x), np.cos(x)

    x = T.dvector()
    s, c = sincos(x)
    assert_same(sg.function([x], [s, c, T.grad(s.sum(), x)])([0.0]), [np.zeros(1), np.ones(1), np.ones(1)])
    assert len(calls) == 1


def test_keywords_tell_calls_apart(mode):
    shifted = sg.array_op(lambda x, by: x + np.copysign(1, by))
    results = run(lambda x: [shifted(x, by=by) for by in (0.0, -0.0, [1, -1])], np.zeros(2))
    assert np.array(results).tolist() == [[1, 1], [-1, -1], [1, -1]]


def test_a_size_may_be_an_argument_or_unknown(mode):
    histogram = sg.array_op(lambda x, n: np.histogram(x, int(n))[0], shape=lambda x, n: [n], dtype=int)
    unique = sg.array_op(np.unique, shape=[None])
    x, n = T.dvector(), T.lscalar()
    f = sg.function([x, n], [histogram(x, n), unique(x) * 2])
    assert [y.tolist() for y in f([3, 1, 1], 2)] == [[2, 1], [2, 6]]
    assert [y.tolist() for y in f([3, 1, 2], 3)] == [[1, 1, 1], [2, 4, 6]]


def test_inside_scan_and_ifelse(mode):
    erfinv = sg.array_op(scipy.special.erfinv, grad=lambda g, x, out: g * np.sqrt(np.pi) / 2 * T.exp(out**2))
    sg.verify_grad(lambda x: sg.scan(lambda h: erfinv(h), outputs_info=x, n_steps=3)[0], [[0.1, -0.5]])
    never = sg.array_op(lambda x: 1 // 0)
    assert run(lambda x: sg.ifelse(x > 0, x, never(x)), 2.0) == 2


def test_a_numba_function():
    import numba

    @sg.array_op(borrow=True)
    @numba.njit
    def running_maximum(x):
        result = x.copy()
        for n in range(1, len(x)):
            result[n] = max(result[n - 1], x[n])
        return result

    assert run(running_maximum, np.array([1, 3, 2])).tolist() == [1, 3, 3]


def test_an_exception_reaches_the_caller_and_nothing_is_updated(mode):
    @sg.array_op
    def checked(x):
        if (x < 0).any():
            raise KeyError("negative")
        return x

    x, steps, total = T.dvector(), sg.shared(0), sg.shared(0.0)
    f = sg.function([x], updates={steps: steps + 1, total: total + checked(x).sum()})
    with pytest.raises(KeyError, match=r"(?s)negative.*in checked, built at test_array_ops.py"):
        f([1, -1])
    f([1, 2])
    assert (steps.get_value(), total.get_value()) == (1, 3)


def test_the_function_cannot_harm_the_arguments(mode):
    def doubled(x):
        x *= 2
        return x

    a = np.ones(3)
    assert run(lambda x: sg.array_op(doubled)(x) + x, a).tolist() == [3, 3, 3]
    with pytest.raises(ValueError, match="read-only"):
        run(sg.array_op(doubled, borrow=True), a)
    assert a.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("function", "options", "kind", "message"),
    [
        (lambda x: x[:1], {}, ValueError, r"returned shape \(1,\), but its rule gives \(3,\)"),
        (lambda x: 1.0, {}, ValueError, r"returned shape \(\), but its rule gives 1 axes"),
        (lambda x: None, {}, TypeError, "returned no array of numbers"),
        (lambda x: x * 1j, {}, TypeError, "returned complex128, but its dtype is float64"),
        (lambda x: x, {"dtype": "int32"}, TypeError, "returned float64, but its dtype is int32"),
        (lambda x: x, {"outputs": 3}, TypeError, "must return a tuple of 3 arrays"),
        (lambda x: x, {"shape": lambda x: x.shape[0] - 4}, ValueError, "cannot be negative"),
    ],
)
def test_a_result_that_breaks_the_rule_is_refused(mode, function, options, kind, message):
    with pytest.raises(kind, match=f"(?s){message}.*built at"):
        run(sg.array_op(function, **options), np.ones(3))


@pytest.mark.parametrize(
    ("grad", "kind", "message"),
    [
        (None, NotImplementedError, "negative has no gradient"),
        (lambda g, x, out: (g, g), TypeError, "each of its 1 arguments"),
        (lambda g, x, out: g.sum(), ValueError, "the grad of negative gave"),
        (lambda g, x, out: g[:1], ValueError, "wrong length"),
    ],
)
def test_a_bad_gradient_is_refused(grad, kind, message):
    with pytest.raises(kind, match=message):
        run(lambda x: T.grad(sg.array_op(np.negative, grad=grad)(x).sum(), x), np.ones(3))


@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_graphs_pickle(duplicate):
    x = T.dmatrix()
    x, y = duplicate((x, sg.array_op(np.sqrt)(power_sums(x, power=2)[0])))
    assert y.eval({x: [[3, 4]]}).tolist() == [5]
    assert "power_sums.0(" in sg.dprint(y, "str")
