"""Sorts, prefixes and reductions over tuples, against NumPy, at the lengths where their code changes."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen import target
from symgraph_codegen.ir import loops
from tests.helpers import assert_same, compiled, like, run, tune
from tests.loop_trees import expressions, find, loop_tree, parallel_kernels

inf, nan = np.inf, np.nan


def with_ties(rng, shape, dtype):
    """Each row has many ties or few, and its dtype's extreme values."""
    values = (rng.standard_normal(shape) * rng.choice([2, 1000], (*shape[:-1], 1))).round()
    if np.dtype(dtype).kind == "f":
        values, odd = values.astype(dtype), [nan, -nan, inf, -inf, -0.0, np.finfo(dtype).smallest_subnormal]
    else:
        limits = [0, 1] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
        values, odd = values.astype("int64").astype(dtype), limits
    return np.where(rng.random(shape) < 0.1, rng.choice(np.array(odd, dtype), shape), values)


def check_ordering(dtype, lengths, rng):
    x, k = like(np.zeros((1, 1), dtype)), T.lscalar()
    rows = sg.In(x, symbolic_axes=[0, 1])
    values = sg.function([rows], T.sort(x))
    searches = [T.searchsorted(T.sort(x[0]), x, side) for side in ("left", "right")]
    orders, top = (
        sg.function([rows], [T.argsort(x), *searches]),
        sg.function([rows, k], T.argtopk(x, k)),
    )
    for length in lengths:
        a = with_ties(rng, (3, length), dtype)
        order, ordered = np.argsort(a, kind="stable"), np.sort(a, kind="stable")
        assert_array_equal(values(a), ordered, strict=True)
        assert_same(orders(a), [order, *(np.searchsorted(ordered[0], a, side) for side in ("left", "right"))])
        for count in (min(length, 3), length // 9):
            assert_array_equal(top(a, count), order[:, ::-1][:, :count])
            assert_array_equal(top(a, -count), order[:, :count])
    return values, orders, top


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ordering_at_every_length(dtype, rng):
    for f in check_ordering(dtype, [70_001, 4096, 1025, 513, *range(270, -1, -1)], rng):
        assert f.stats.host_calls == 0


@pytest.mark.parametrize("dtype", ["float16", "bool", "int8", "uint32", "int64", "uint64"])
def test_ordering_of_other_dtypes(dtype, rng):
    a = with_ties(rng, (7, 150), dtype)
    order, ordered = np.argsort(a, kind="stable"), np.sort(a, 0, kind="stable")

    def build(x):
        return [
            T.argsort(x),
            T.sort(x, 0),
            T.argtopk(x, 1),
            T.argtopk(x, -1),
            T.searchsorted(T.sort(x[0]), x),
        ]

    places = np.searchsorted(a[0, order[0]], a)
    assert_same(run(build, a), [order, ordered, order[:, -1:], order[:, :1], places])


@pytest.mark.parametrize("features", ["+avx2,+fma", "+sse2"])
def test_ordering_with_narrower_vectors(features, rng, monkeypatch):
    if not target.host().has("avx2"):
        pytest.skip("this machine cannot run that code")
    narrow = replace(target.host(), cpu="x86-64", features=features)
    monkeypatch.setattr(target, "host", lambda: narrow)
    a = with_ties(rng, (3, 1100), "float64")
    f = compiled(lambda x: [T.argsort(x), T.sort(T.cast(x, "float32")), T.argtopk(x, -2)], a, symbolic=True)
    for length in [1100, 257, *range(70, 1, -1)]:
        order = np.argsort(part := a[:, :length], kind="stable")
        assert_same(f(part), [order, np.sort(part.astype("float32")), order[:, :2]])


@pytest.mark.parametrize("length", [2, 3, 5, 8, 12])
def test_short_rows_are_sorted_in_line(length, rng):
    a = with_ties(rng, (3000, length), "float64")
    f = compiled(lambda x: [T.argsort(x), T.sort(T.cast(x, "float32"))], a)
    assert_same(f(a), [np.argsort(a, kind="stable"), np.sort(a.astype("float32"))])
    assert not find(loops.Sort, loop_tree(f))


def test_a_sort_and_its_gradient_share_one_threaded_sort(rng):
    a = rng.permuted(np.tile(np.arange(2000, dtype="float32"), (40, 1)), axis=1).T
    ranks = np.arange(2000, dtype="float32")[:, None]
    f = compiled(lambda x: [T.sort(x, 0), T.grad((T.sort(x, 0) * ranks).sum(), x)], a)
    assert_same(f(a), [np.sort(a, 0), a])
    tree = loop_tree(f)
    assert len(find(loops.Sort, tree)) == 1
    assert any(find(loops.Sort, kernel) for kernel in parallel_kernels(tree))


def test_top_k_of_pairwise_distances_stores_no_matrix(rng):
    points = rng.standard_normal((2000, 3))
    f = compiled(lambda x: T.argtopk(((x[:, None] - x) ** 2).sum(2), -5), points)
    assert_array_equal(f(points)[:100], np.argsort(((points[:100, None] - points) ** 2).sum(2))[:, :5])
    assert f.stats.scratch_bytes < 2000 * 2000


def test_top_k_of_a_rising_row_and_of_equal_values():
    a = np.stack([np.arange(5000.0), -np.arange(5000.0), np.ones(5000)])
    assert_array_equal(run(lambda x: T.argtopk(x, 40), a), np.argsort(a, kind="stable")[:, :-41:-1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_top_k_of_rows_that_end_before_and_after_the_first_contest(dtype, rng):
    x, k = T.matrix(dtype=dtype), T.lscalar()
    f = sg.function([sg.In(x, symbolic_axes=[1]), k], T.argtopk(x, -k))
    for count, length in [(2, 35), (3, 1500), (9, 73), (9, 2003), (41, 333), (41, 9001)]:
        a = with_ties(rng, (6, length), dtype)
        a[0].sort()
        a[0] = a[0, ::-1]
        assert_array_equal(f(a, count), np.argsort(a, kind="stable")[:, :count])


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_running_sums_and_products_have_numpys_bits(dtype, rng):
    a = (1 + rng.standard_normal((37, 300)) / (0.1 if dtype == "int8" else 20)).astype(dtype)
    f = compiled(lambda x: [op(x, axis) for op in (T.cumsum, T.cumprod) for axis in (0, 1)], a)
    for actual, expected in zip(
        f(a), [op(a, axis) for op in (np.cumsum, np.cumprod) for axis in (0, 1)], strict=True
    ):
        assert_array_equal(actual, expected, strict=True)


def test_the_gradient_of_cumprod_at_zeros():
    slopes = run(lambda x: T.grad(T.cumprod(x).sum(), x), np.array([2.0, 0, 3, 0, 5]))
    assert slopes.tolist() == [1, 8, 0, 0, 0]


def test_cumlogsumexp_with_infinities(mode):
    a = np.array([[-inf, -inf, 1000, -inf, 1000], [-inf] * 5, [0, inf, 1, inf, -inf], [1, nan, 2, inf, 3]])
    with np.errstate(invalid="ignore"):
        assert_same(run(lambda x: T.cumlogsumexp(x, 1), a), np.logaddexp.accumulate(a, 1))
    slopes = run(lambda x: T.grad(T.cumlogsumexp(x, 1)[:, 2:].sum(), x), a[:2])
    assert_allclose(slopes, [[0, 0, 2.5, 0, 0.5], [0] * 5], rtol=1e-12)
    assert_allclose(run(lambda x: T.grad(T.cumlogsumexp(x)[0], x), a[3]), [1, 0, 0, 0, 0])


@pytest.fixture
def one_pass(monkeypatch):
    tune(monkeypatch, min_one_pass_length=2, one_pass_cost=0)


def passes_over_the_input(f):
    """Counted as the nests that read it."""
    tree = loop_tree(f)
    source, scopes = next(iter(tree.external.values())), find(loops.Scope, tree)
    inner = {id(x) for scope in scopes for x in find(loops.Scope, scope)}
    return sum(any(x.source is source for x in expressions(nest)) for nest in scopes if id(nest) not in inner)


SHAPES = [
    ((40_001,), None),
    ((5, 301), 1),
    ((3000, 37), 0),
    ((50, 7, 90), (0, 2)),
    ((300, 70), None),
    ((17,), 0),
]


@pytest.mark.parametrize(("shape", "axis"), [x for x in SHAPES if x[1] != (0, 2)])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_argmax_in_one_pass(one_pass, shape, axis, dtype, rng):
    a = with_ties(rng, shape, dtype)
    f = compiled(lambda x: [x.max(axis), x.argmax(axis), x.argmin(axis), T.argtopk(x, 1, axis)], a)
    for data in (a, np.nan_to_num(a), np.full_like(a, np.nanmin(a))):
        last = np.take(np.argsort(data, axis, kind="stable"), [-1], axis)
        assert_same(f(data), [data.max(axis), data.argmax(axis), data.argmin(axis), last])
    g = compiled(lambda x: T.max_and_argmax(x, axis), a)
    assert_same(g(a), [a.max(axis), a.argmax(axis)])
    assert passes_over_the_input(g) == 1


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_logsumexp_and_variance_in_one_pass(one_pass, shape, axis, rng):
    a = 5 * rng.standard_normal(shape)
    f = compiled(lambda x: [T.logsumexp(x, axis), x.var(axis), x.mean(axis)], a, symbolic=True)
    with sg.config.change_flags(num_threads=1):
        alone = f(a)
    assert_same(alone, [scipy.special.logsumexp(a, axis), a.var(axis), a.mean(axis)], slack=10)
    assert passes_over_the_input(f) == 2
    with sg.config.change_flags(num_threads=3):
        assert all(np.array_equal(x, y) for x, y in zip(f(a), alone, strict=True))


def test_one_pass_agrees_with_two_at_infinities_and_on_nothing(one_pass):
    a = np.zeros((7, 40))
    a[0], a[1, :30], a[2, 7], a[3, [7, 9]], a[4, 33], a[5, :2], a[6] = (
        -inf,
        -inf,
        inf,
        inf,
        nan,
        (inf, -inf),
        2.0**996,  # its square overflows, and its sums are exact in any order
    )

    def build(x):
        return [T.logsumexp(x, 1), T.nnet.softmax(x), x.var(1), x.mean(1)]

    f = compiled(build, a, symbolic=True)
    for data in (a, a[:, :0]):
        assert_same(f(data), run(build, data, mode="numpy"))


def test_sums_of_exps_stay_accurate_on_a_slow_rise(one_pass):
    a = np.linspace(0, 3, 2_000_000, dtype="float32")
    exact = np.logaddexp.accumulate(a.astype("float64"))
    assert_allclose(run(T.logsumexp, a), exact[-1], rtol=2e-7)
    assert_allclose(run(T.cumlogsumexp, a), exact, rtol=3e-7)


@pytest.mark.parametrize(("dtype", "offset", "error"), [("float32", 1e4, 3e-7), ("float64", 1e9, 1e-13)])
def test_variance_in_one_pass_far_from_the_origin(one_pass, dtype, offset, error, rng):
    a = (offset + rng.standard_normal(100_000)).astype(dtype)
    a[0] += 100
    exact = np.var(a.astype("float64") - offset)
    assert_allclose(run(lambda x: T.var(x, corrected=True), a), exact, rtol=error)
    assert_allclose(run(T.var, a), exact, rtol=error, atol=np.spacing(a[1]) ** 2 * 4)


def test_two_passes_stay_where_a_row_is_in_the_cache(rng):
    a = rng.standard_normal((300, 1000))
    f = compiled(lambda x: x.var(1), a)
    assert_same(f(a), a.var(1))
    assert passes_over_the_input(f) == 2


def test_a_streamed_matmul_is_computed_once_for_a_logsumexp_down_its_columns(rng):
    a = rng.standard_normal((1000, 16))
    f = compiled(lambda x: T.logsumexp(x @ x.T, 0), a)
    assert_same(f(a), scipy.special.logsumexp(a @ a.T, 0))
    assert len(find(loops.Matmul, loop_tree(f))) == 1
    assert f.stats.scratch_bytes < 1000 * 1000 * 4
