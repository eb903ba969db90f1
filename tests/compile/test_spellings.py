"""Spellings of one thing cost the same, and the rewrites that see to that keep NumPy's results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen.ir.sizes import estimate, volume
from tests.helpers import assert_same, compiled, run, tune

AWKWARD = np.array([0.0, -0.0, 0.5, -2, np.inf, -np.inf, np.nan, 0.5, 3, 1e-310, -1e200])


def stages(f):
    return f._program.executables[-1].compilation.program.stages


def work(f):
    """The iterations of all the sums, sorts and scatters that run on every call."""
    reducing = (x for x in stages(f) if x.combine and x.when is None)
    return sum(estimate(volume(loop.extent for loop in x.loops)) for x in reducing)


def checked(build, *arrays, slack=30, **options):
    """The function, after a call that agrees with the NumPy mode."""
    f = compiled(build, *arrays, **options)
    assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack)
    return f


def with_slopes(build):
    def extended(*xs):
        cost = T.sum(T.sin(build(*xs)))
        return [cost, *T.grad(cost, [x for x in xs if x.dtype == "float64"], disconnected_inputs="ignore")]

    return extended


N = 120
PRODUCTS = {
    "chain": lambda a, b, v, i: a @ b @ v + v @ (b @ a).T,
    "scaled": lambda a, b, v, i: -(i.sum() * (a @ b) / 3).T @ v,
    "sum": lambda a, b, v, i: (a @ b).sum(0),
    "inverse": lambda a, b, v, i: T.linalg.inv(a + 9 * T.eye(N)) @ b @ v,
    "diagonal": lambda a, b, v, i: T.diag(a - a @ b) + T.trace(b @ b),
    "scaling": lambda a, b, v, i: T.diag(v) @ a @ T.eye(N) + b @ np.diag(np.arange(N) / N),
    "one-hot": lambda a, b, v, i: T.one_hot(i[None], N, "float64") @ a + T.eye(N)[i] @ b,
    "rows": lambda a, b, v, i: T.tanh(T.nnet.softmax(a @ b) @ b)[i],
    "columns": lambda a, b, v, i: T.tanh(a @ b)[:, -3:],
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_no_whole_matmul_is_computed_for_a_value_or_its_gradient(name, rng):
    arrays = *rng.normal(size=(2, N, N)) / 10, rng.normal(size=N), np.array([5, -1, 5])
    assert work(checked(with_slopes(PRODUCTS[name]), *arrays, slack=300)) < N**3 / 3


@pytest.mark.parametrize("key", [np.s_[:, -1], np.s_[[2, -1, 2]], np.s_[:, 3:1:-1]])
def test_a_part_of_a_stack_of_rows_is_taken_before_its_matmuls(key, rng):
    x, w = rng.normal(size=(16, 20, 40)), rng.normal(size=(40, 40)) / 6
    whole = x.size * len(w)
    assert work(checked(lambda x, w: (T.tanh(x @ w) @ w)[key], x, w)) < whole / 2
    assert work(checked(with_slopes(lambda x, w: (x @ w + w[0])[key]), x, w, slack=300)) < whole


def test_a_reordered_chain_stays_in_range(rng):
    a, b, v = (rng.uniform(1, 2, shape).astype("float32") for shape in [(N, N), (N, N), N])
    f = compiled(lambda a, b, v: a @ b @ v, a, b, v)
    one_row = np.where(np.arange(N) == 3, 1e-30, 1).astype("float32")
    cases = [
        (a * 1e-30, b * 1e30, v * 1e30),  # b @ v overflows
        (a * 1e30, b * 1e-30, v * 1e-30),  # it underflows
        (np.diag(1 / one_row), b * one_row[:, None], v * 1e-20),  # one element of it does
        (a, b * (one_row == 1)[:, None], v),  # one is a true zero
        (a, np.where(b > 1.999, np.inf, b), v),
        (np.where(a > 1.999, np.nan, a), b, v),
    ]
    for x, y, z in cases:
        with np.errstate(all="ignore"):
            assert_allclose(f(x, y, z), x @ y @ z, rtol=1e-5)
    assert work(f) < N**3 / 10
    scaled = compiled(lambda a, b, v, s: (a @ b * s) @ v, a, b, v, np.float32(1))
    for scale in np.float32([1e30, 1e-30]):  # the product of the three would underflow, or overflow
        x, z = a / scale, v / np.sqrt(scale)
        assert_allclose(scaled(x, b, z, scale), (x @ b * scale) @ z, rtol=1e-5)
    twice = compiled(lambda a, b, v: (a @ b * 1e-30 * 1e30) @ v, a, b, v)
    assert_allclose(twice(a, b, v * 1e-25), a @ b @ v * 1e-25, rtol=1e-5)


def test_a_chain_keeps_its_order_if_a_symbol_could_make_the_other_one_worse(rng):
    x, a = T.dmatrix(), sg.shared(rng.normal(size=(N, N)))
    f = sg.function([sg.In(x, symbolic_axes=[0])], x @ a @ a @ a)
    f(np.ones((1, N)))
    assert not any([loop.extent for loop in stage.loops] == [N] * 3 for stage in stages(f))


def test_a_one_hot_product_skips_its_zeros_and_checks_its_labels(rng):
    table, labels = rng.normal(size=(20, 3)), np.array([4, 0, 4, -1])
    table[7], table[4, 1] = np.nan, np.inf
    compared = lambda w, i: T.cast(T.eq(i[:, None], T.arange(20)), "float64") @ w  # noqa: E731
    f = compiled(lambda w, i: [T.one_hot(i, 20, "float64") @ w, compared(w, i + 3)], table, labels)
    assert_array_equal(f(table, labels)[0], table[labels])
    assert_array_equal(f(table, np.array([1, 18, -5, 2]))[1], [table[4], [0] * 3, [0] * 3, table[5]])
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        f(table, labels + 16)


def test_an_index_of_a_product_is_checked_only_where_it_is_used(rng):
    def build(a, i):
        h = T.tanh(a @ a)
        return [sg.ifelse(i < 30, h[i].sum(), 0.0), sg.ifelse(i < 20, h[i].max(), 0.0), (a.T @ a)[i - 99]]

    a = rng.normal(size=(30, 30))
    with pytest.raises(IndexError, match="index 30 is out of bounds"):
        checked(build, a, np.array(100))(a, 129)


def test_a_matmul_written_with_broadcasting_is_one(rng):
    a = rng.normal(size=(40, 40))
    summed = checked(with_slopes(lambda a, b: (a[:, :, None] * b).sum(1)), a, a)
    plain = checked(with_slopes(T.dot), a, a)
    assert summed.explain("loops").count(" @ ") == plain.explain("loops").count(" @ ") > 0


UPDATES = {
    "clipped": lambda w, s, g: [w - 0.1 * T.clip(g, -1, 1)],
    "by its norm": lambda w, s, g: [w - g / T.maximum(1, T.linalg.norm(g))],
    "by each row's": lambda w, s, g: [w - T.tanh(g) / (1 + T.sum(g * g, axis=1, keepdims=True))],
    "Adagrad": lambda w, s, g: [w - 0.1 * g / T.sqrt(s + g * g), s + g * g],
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_of_a_few_rows_stays_sparse(name, rng):
    start, rows, states = rng.normal(size=(4000, 16)), T.lvector(), []
    for mode in ["numpy", None]:
        w, s = sg.shared(start), sg.shared(np.ones_like(start))
        g = T.grad(T.sum(w[rows] ** 3) + T.sum(w[rows[:2] + 1, :3] ** 2), w)
        step = sg.function([rows], updates=zip([w, s], UPDATES[name](w, s, g), strict=False), mode=mode)
        step([7, -1, 7, 3999, 8])
        with pytest.raises(IndexError, match="index 4000 is out of bounds"):
            step([7, 1, 7, 4000, 8])
        states.append([w.get_value(), s.get_value()])
    assert_same(*states)
    assert step.stats.scratch_bytes < start.nbytes / 2


def test_an_update_that_moves_the_other_rows_is_dense(rng):
    start = rng.normal(size=(50, 2))
    forms = [
        lambda w, g: w - T.clip(g, 1, 2),
        lambda w, g: w - T.cos(g),
        lambda w, g: g - w,
        lambda w, g: w * g,
    ]
    tables, gradient = [sg.shared(start) for _ in forms], np.zeros_like(start)
    gradient[3] = 2
    updates = {w: form(w, T.grad(w[[3, 3]].sum(), w)) for w, form in zip(tables, forms, strict=True)}
    sg.function([], updates=updates)()
    for w, form in zip(tables, forms, strict=True):
        assert_allclose(w.get_value(), form(T.constant(start), T.constant(gradient)).eval(), rtol=1e-14)


def test_an_update_that_tells_a_nan_or_the_sign_of_a_zero_in_the_other_rows_is_dense(rng):
    start, states = rng.normal(size=(50, 2)), []
    forms = [
        lambda w, g: T.switch(T.isnan(g * (w / 0)), 0.9 * w, w - g),
        lambda w, g: w - 0.1 * T.neq(g / (w - w), 0),
        lambda w, g: w - (T.tanh(1 / (g * -abs(w))) - 1),
    ]
    for mode in ["numpy", None]:
        tables = [sg.shared(start) for _ in forms]
        updates = {w: form(w, T.grad(w[[3, 3]].sum(), w)) for w, form in zip(tables, forms, strict=True)}
        sg.function([], updates=updates, mode=mode)()
        states.append([w.get_value() for w in tables])
    assert_same(*states)


def test_a_part_whose_shape_alone_is_read_keeps_that_shape(rng):
    def build(a, i):
        return [T.tanh(a @ a)[3], T.zeros(T.tanh(a @ a)[i[1:]].shape)]

    checked(build, rng.normal(size=(50, 50)), np.arange(4), symbolic=True)


def test_a_triangle_has_no_element_in_each_row_of_another_axis():
    def build(x):
        i = T.arange(x.shape[0])
        return (i[None, :, None] <= i[None, None, :]).transpose(2, 0, 1).any(1)

    checked(build, np.ones(5))


def test_a_float16_matmul_rounds_once_however_it_is_spelled():
    def build(a, b):
        first, signs = a[0], b[:, 0]
        scaled = T.one_hot(T.zeros(2, "int64"), 20, "float16") * a[0, 0]
        joined = sg.scan(lambda x, h: T.concatenate([x, h]) @ b[:, :1], a[:1, :1], first[:1])[0]
        return [T.diag(a @ b), first[T.nonzero(first)] @ signs[T.nonzero(first)], scaled.T @ b, joined]

    a = np.full((40, 2), 300, "float16")  # its square is too large
    assert not any(x.any() for x in run(build, a, a.T * np.float16([[1], [-1]])))


def test_masks_under_totals_need_no_positions():
    def build(x, y):
        chosen = (abs(x) < 9) & (x != 0)
        cost = T.mean(T.log(abs(x[chosen])) * y[chosen]) + x[T.nonzero(chosen)] @ y[T.nonzero(chosen)]
        written = T.set_subtensor(y[chosen], x[chosen] - x[chosen].min())
        written = T.inc_subtensor(written[y > 9], y[y > 9])
        return [cost, T.grad(T.sum(T.sqrt(abs(x[chosen]))), x), written, T.flatnonzero(chosen).sum()]

    x = np.resize(AWKWARD, (3, 11))
    f = checked(build, x, np.arange(33.0).reshape(3, 11))
    assert not f._program.executables[-1].compilation.program.binders
    with pytest.raises(ValueError, match="empty"):
        f(np.zeros_like(x), x)


def test_positions_in_an_array_of_another_length_are_still_checked():
    f = compiled(lambda x, c: x[T.flatnonzero(c)].sum(), [1.0], [True])
    assert f([1.0, 2, 4], [False, True]) == 2
    with pytest.raises(IndexError):
        f([1.0, 2], [False, True, True])


def test_exponents_in_arrays_are_multiplications():
    exponents = np.array([0.0, 1, 2, 7, -3])
    f = compiled(
        lambda x: [
            x ** T.full_like(x, 2),
            x[:, None] ** exponents,
            T.grad(T.sum(x[:, None] ** T.arange(3)), x),
        ],
        AWKWARD,
    )
    squares, powers, slopes = f(AWKWARD)
    with np.errstate(all="ignore"):
        assert_array_equal(squares, AWKWARD**2)
        assert_allclose(powers, AWKWARD[:, None] ** exponents, rtol=1e-15)
    assert_array_equal(slopes, 1 + 2 * AWKWARD)
    assert "pow(" not in f.explain("loops")


def test_a_few_exponents_in_an_array_leave_no_select(rng):
    f = checked(lambda x, c: (x[:, None] ** np.arange(4)) @ c, rng.normal(size=5000), rng.normal(size=4))
    assert "select(" not in f.explain("loops")


@pytest.mark.parametrize("mode", ["llvm", "numba"])
def test_an_exponent_that_is_data_may_hold_any_number(mode):
    f = compiled(lambda x, y: [x**y, T.grad(T.sum(x**y), x)], AWKWARD, np.array(2.0), mode=mode)
    with np.errstate(all="ignore"):
        assert_array_equal(f(AWKWARD, 2), [AWKWARD**2, 2 * AWKWARD])
        for y in [1, 3, -2, 0.25, np.inf, np.nan]:
            assert_allclose(f(AWKWARD, y)[0], np.power(AWKWARD, np.full_like(AWKWARD, y)), rtol=3e-16)
    assert "likely_square(" in f.explain("stages")


def test_a_stack_of_small_products_is_unrolled_along_its_depth(rng):
    f = checked(with_slopes(T.matmul), *rng.normal(size=(2, 300, 5, 5)), slack=300)
    assert " add= mul(" not in f.explain("place")


def test_the_powers_of_one_number_and_those_in_float16_are_rounded_once(rng):
    x, exponents = rng.uniform(0.5, 2, (50, 1)).astype("float16"), np.float16([7, -8, 3])
    tens, halves = run(lambda ten, x: [ten ** T.arange(-4, 0), x**exponents], 10.0, x)
    assert_array_equal(tens, [1e-4, 1e-3, 1e-2, 1e-1])
    np.testing.assert_array_max_ulp(halves, (x.astype("float64") ** exponents).astype("float16"))


def test_the_ends_of_a_sort_keep_its_ties_and_its_nans(monkeypatch):
    def build(x):
        ends = [T.sort(x)[:, :3], T.sort(x)[:, -1], T.sort(x.T, 0)[::-1][1:4], T.argsort(x)[:, -3:]]
        return [*ends, T.argsort(x)[:, 0], T.grad(T.sum(ends[0] * [1, 2, 3]), x)]

    tune(monkeypatch, min_sorted_per_pick=4)
    x = np.stack([np.resize(AWKWARD, 22), np.resize([1.0, -1], 22), np.full(22, np.nan)])
    assert max(stage.fold.keep for stage in stages(checked(build, x)) if stage.fold) == 4


def test_the_gradient_of_a_python_loop_is_linear_in_its_length(rng):
    x = rng.normal(size=(14, 500))
    f = checked(with_slopes(lambda x: sum(k * x[k] ** 2 for k in range(1, 12))), x)
    assert f.stats.scratch_bytes < 3 * x.nbytes


def test_an_array_that_a_python_loop_fills_is_not_copied_at_each_write(rng):
    def build(x):
        y = 2 * x
        for k in [*range(1, 12), 3]:
            y = T.set_subtensor(y[k], T.sin(y[k - 1]) + x[k])
        return y

    x = rng.normal(size=(14, 500))
    whole = [stage for stage in stages(checked(build, x)) if stage.shape == x.shape and not stage.base]
    assert len(whole) <= 3
    checked(with_slopes(build), x)


def test_indices_in_steps_of_one_are_a_slice(rng):
    def build(x):
        return x[T.arange(2, 9)] * x[np.arange(6, -1, -1)]

    f = checked(with_slopes(build), rng.normal(size=9))
    assert not any(stage.base for stage in stages(f))
    with pytest.raises(IndexError):
        f(np.ones(8))


def test_a_loop_hoists_the_product_of_a_joined_input(rng):
    def build(xs, w):
        step = lambda x, h: T.tanh(T.concatenate([x, h]) @ w + w.T @ T.concatenate([h, 2 * x]))  # noqa: E731
        return sg.scan(step, xs, T.zeros(3, "float64"))[0]

    xs, w = rng.normal(size=(5, 40)), rng.normal(size=(43, 3)) / 9
    h, states = np.zeros(3), []
    for x in xs:
        states.append(h := np.tanh(np.r_[x, h] @ w + np.r_[h, 2 * x] @ w))
    f = compiled(build, xs, w)
    assert_allclose(f(xs, w), states)
    assert sum(sorted(loop.extent for loop in x.loops) == [3, 5, 40] for x in stages(f) if x.combine) == 2


def test_nested_gradients_share_their_passes(rng):
    def build(x, u, w):
        def net(z):
            return T.tanh(T.tanh(z @ u) @ w).sum(1)

        def slope(f, z):
            return T.grad(f(z := z + 0).sum(), z)

        second = slope(lambda z: slope(net, z)[:, 0], x)
        cost = T.mean((slope(net, x)[:, 1] + net(x) - second[:, 0]) ** 2)
        return [cost, *T.grad(cost, [u, w])]

    f = checked(build, rng.normal(size=(50, 2)), rng.normal(size=(2, 7)), rng.normal(size=(7, 7)))
    matmuls = [x for x in stages(f) if x.combine and volume(loop.extent for loop in x.loops) == 50 * 7 * 7]
    assert len(matmuls) == 12  # four for the derivatives in x, and two more in the gradient of each
    assert not any(x.dtype.name == "bool" and 50 in x.shape for x in stages(f))


def test_a_users_own_arithmetic_is_not_merged():
    def build(x, y, w):
        return [x @ w + y @ w, 1 / (x + 0), T.tanh(-0.0 * x + 0), T.arctan2(T.sin(x * 0 + 0), -1)]

    x = np.array([[1e308, -0.0], [1e308, -1]])
    results = run(build, x, x, np.full((2, 2), 1e-300))
    assert_allclose(results[0], 2e8)
    assert results[1][0, 1] == np.inf and not np.signbit(results[2:]).any()
