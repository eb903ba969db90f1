"""Small inputs of the kinds that break compilers like this one."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symgraph as sg
import symgraph.tensor as T
from tests.helpers import run
from tests.platforms import needs_fork

nan, inf, MIN = np.nan, np.inf, np.iinfo("int64").min


def gradient(cost):
    return lambda x, *others: T.grad(cost(x, *others), x)


def test_algebra_is_sound(mode):
    assert_array_equal(run(lambda x: [T.sqrt(x**2), T.sqrt(x) ** 2], [-3.0, 4.0]), [[3, 4], [nan, 4]])
    results = run(lambda x: [x * 0, x - x, x / x], [nan, inf, 2])
    assert_array_equal(results, [[nan, nan, 0], [nan, nan, 0], [nan, nan, 1]])
    assert not np.signbit(run(lambda x: x + 0, -0.0))


def test_a_rewrite_keeps_the_shape(mode):
    assert run(lambda s: T.constant(np.full(3, -2.0)) + s, 5.0).tolist() == [3, 3, 3]
    assert run(lambda s: T.constant(np.ones(3)) * s, 5.0).tolist() == [5, 5, 5]


def test_rewriting_ends_on_nan(mode):
    assert np.isnan(run(lambda x: x * nan + nan, [1.0])).all()


def test_one_rule_does_not_hide_a_pattern_from_the_next():
    assert_allclose(run(lambda x: [T.log1p(-T.exp(x)), T.log(1 - T.exp(x))], -1e-20), -46.0517018599)


def test_nan_is_seen(mode):
    assert run(T.isnan, [1, nan]).tolist() == [False, True]


def test_the_branch_not_taken_gives_zero(mode):
    def cost(x):
        return T.switch(x > 1, T.sqrt(x - 1), 3 * x).sum()

    assert_array_equal(run(gradient(cost), [0.0, 5.0]), [3, 0.25])
    assert_array_equal(run(gradient(lambda x: gradient(cost)(x).sum()), [0.0, 5.0]), [0, -1 / 32])
    assert_array_equal(run(gradient(lambda x: T.switch(x < 1, x, T.exp(T.exp(x)) / x).sum()), [0.0]), [1])


def test_a_power_of_zero(mode):
    assert_allclose(run(gradient(lambda b, a: (a**b).sum()), [2.0, 2.0], [0.0, 3.0]), [0, 9.88751], rtol=1e-6)
    assert_array_equal(run(gradient(lambda a, b: (a**b).sum()), [0.0, 0.0, 0.0], [0.0, 1.0, 2.0]), [0, 1, 0])


def test_ties_share_a_total_of_one(mode):
    assert run(gradient(T.max), [4.0, 4.0, 1.0]).sum() == 1
    assert run(gradient(lambda s: T.maximum(s, s)), 2.0) == 1


def test_cross_entropy_is_stable():
    def loss(z, t):
        return -(t * T.log(T.nnet.softmax(z))).sum()

    assert run(loss, [900.0, 0.0], [0.0, 1.0]) == 900
    assert_array_equal(run(gradient(loss), [900.0, 0.0], [0.0, 1.0]), [1, -1])


def test_broadcasting_found_at_the_call(mode):
    x, y = T.dvectors("xy")
    f = sg.function([x, y], T.grad((x * y).sum(), x))
    for a, b, expected in [
        ([2], [1, 2, 3], [6]),
        ([1, 1], [4, 5], [4, 5]),
        ([1, 1], [4], [4, 4]),
        ([1], [], [0]),
    ]:
        assert f(a, b).tolist() == expected


def test_repeated_indices(mode):
    assert T.inc_subtensor(T.zeros(3)[[2, 2, -1, 0]], [1, 2, 4, 8]).eval().tolist() == [8, 0, 7]


def test_negative_steps(mode):
    assert [r.tolist() for r in run(lambda x: [x[0:-4:-1], x[:-4:-1]], [10.0, 20, 30])] == [
        [10],
        [30, 20, 10],
    ]


def test_empty_contraction(mode):
    assert run(T.dot, np.ones((3, 0)), np.ones(0)).tolist() == [0, 0, 0]
    assert not run(T.dot, np.ones((30, 0)), np.ones((0, 30)), symbolic=True).any()


def test_odd_strides(mode):
    assert run(lambda v: T.dot(T.ones((2, 3)), v), np.broadcast_to(2.0, 3)).tolist() == [6, 6]


def test_integer_division_does_not_trap(mode):
    results = run(lambda a, b: [a // b, a % b], [7, -7, 7, MIN], [0, 2, -2, -1])
    assert_array_equal(results, [[0, -4, -4, MIN], [0, 1, -1, 0]])


def test_literals_are_not_narrow(mode):
    assert T.pow(2, 9).eval() == 512


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((100_000, 2), 0), ((100_000, 40), 0), ((2, 100_000), 1), ((9, 100_000, 20), 1), ((5_000_000,), 0)],
)
def test_float32_sums_do_not_drift(shape, axis, symbolic):
    total = run(lambda x: x.sum(axis=axis), np.full(shape, 0.1, "float32"), symbolic=symbolic)
    assert_allclose(total, shape[axis] / 10, rtol=1e-5)


@pytest.mark.parametrize("length", [3, 100, 400_000])
def test_nan_wins_reductions(mode, length):
    x = np.ones(length)
    x[[1, -1]] = nan, 5
    assert_array_equal(run(lambda x: [x.argmax(), x.argmin(), x.max(), x.min()], x), [1, 1, nan, nan])


@pytest.mark.parametrize("size", [2, 33, 700])
def test_an_update_reads_itself(mode, size):
    start = np.arange(1.0, size * size + 1).reshape(size, size)
    W = sg.shared(start)
    sg.function([], updates={W: W + W.T})()
    assert_array_equal(W.get_value(), start + start.T)


def test_results_alias_nothing(mode):
    x, given = T.dvector(), np.zeros(3)
    f = sg.function([x], [x, x + 1, x + 1])
    results = [given, *f(given)]
    f(given + 5)
    assert not any(np.shares_memory(a, b) for k, a in enumerate(results) for b in results[:k])
    assert [r[0] for r in results] == [0, 0, 1, 1]


def test_depth(mode):
    y = x = T.dscalar()
    for _ in range(5000):
        y = y * 1.0001
    assert_allclose(sg.function([x], [y, T.grad(y, x)])(1.0), 1.64868005593)
    assert sg.dprint(y, "str").count("Mul") == 5000
    assert sg.dprint(pickle.loads(pickle.dumps(y)), "str") == sg.dprint(y, "str")


def _sum_of_squares():
    x = T.dvector()
    return sg.function([x], ((x[:, None] - x) ** 2).sum())


def _exact(n):
    return n * n * (n * n - 1) / 6


def test_four_threads_call_one_function():
    f = _sum_of_squares()
    with ThreadPoolExecutor(4) as pool:
        lengths = [10, 700, 1500, 2001] * 25
        assert list(pool.map(lambda n: f(np.arange(float(n))), lengths)) == list(map(_exact, lengths))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_after_a_threaded_call():
    f, x = _sum_of_squares(), np.arange(2000.0)
    f(x)

    def child():
        assert f(x) == _sum_of_squares()(x) == _exact(2000)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_the_branch_of_ifelse_not_taken_gives_zero(mode):
    assert run(gradient(lambda s: sg.ifelse(s > 0, s, T.exp(s))), 800.0) == 1


def test_a_norm_at_zero(mode):
    assert run(gradient(lambda x: x.norm(2) ** 2), [0.0, 0.0]).tolist() == [0, 0]


def test_a_product_with_a_zero(mode):
    assert run(gradient(T.prod), [4.0, 0, 5]).tolist() == [0, 20, 0]
    assert run(lambda x: T.hessian(x.prod(), x), [4.0, 0, 5]).tolist() == [[0, 5, 0], [5, 0, 4], [0, 4, 0]]


def test_ties_in_pooling_share_a_total_of_one(mode):
    assert run(gradient(lambda x: T.signal.pool.pool_2d(x, 2, True).sum()), np.ones((2, 2))).sum() == 1


def test_zero_steps(mode):
    h0, n = T.dvector(), T.lscalar()
    history, _ = sg.scan(lambda h: 2 * h, outputs_info=h0, n_steps=n)
    f = sg.function([h0, n], [history, T.grad(history.sum(), h0)])
    for steps, slope in [(0, 0), (2, 6), (0, 0)]:
        values, slopes = f(np.ones(4), steps)
        assert (values.shape, slopes.tolist()) == ((steps, 4), [slope] * 4)


def test_draws_in_a_loop(mode):
    streams, x = T.random.RandomStreams(0), T.dmatrix()
    rows, updates = sg.scan(lambda r: r * streams.binomial(r.shape), x)
    f, ones = sg.function([x], [rows, T.grad(rows.sum(), x)], updates=updates), np.ones((5, 64))
    (first, slope), (second, _) = f(ones), f(ones)
    assert len({row.tobytes() for row in [*first, *second]}) == 10
    assert_array_equal(slope, first)
    streams.seed(0)
    assert_array_equal(f(ones)[0], first)


def test_a_scatter_of_no_elements_leaves_its_one_index_alone(mode):
    x, values = T.dvector(), T.dvector()
    y = T.inc_subtensor(x[T.alloc(4 * 10**9, values.shape[0])], values)
    f = sg.function([sg.In(z, symbolic_axes=[0]) for z in (x, values)], y, mode=mode)
    assert f([1.0, 2], np.zeros(0)).tolist() == [1, 2]
    with pytest.raises(IndexError):
        f([1.0, 2], [3.0, 4])
