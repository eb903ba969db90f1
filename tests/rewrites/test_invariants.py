"""Partial evaluation on data, and the scheduling that a hierarchical model's gradient relies on."""

import numpy as np
import pytest
from scipy import special

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.evaluation import evaluate
from symgraph.graph.traversal import substitute, toposort
from symgraph.rewrites import invariants, optimize
from symgraph_codegen.ir import loops

x, index = T.tensor("float64", shape=(4,), name="x"), T.lvector("index")


def names(outputs):
    return [y.op.name for y in toposort(outputs) if y.op]


def split(outputs, first):
    """A function of x and index that evaluates the invariant terms apart, and the graph that is left."""
    data = {index: first}
    outputs = optimize(invariants.with_early_bounds_checks(outputs, data))
    outputs = optimize(invariants.with_constants_folded(invariants.with_lookup_tables(outputs, data)))
    terms = [*invariants.invariant_terms(outputs, data), index]
    inputs = {term: T.tensor(term.dtype, shape=term.type.shape) for term in terms}
    f = sg.function([x, *inputs.values()], substitute(outputs, inputs), on_unused_input="ignore")
    return lambda point, given: f(point, *invariants.values_of(terms, {index: np.array(given)})), f


def test_terms_of_the_data_leave_the_function_and_follow_new_data(rng):
    cost = (T.sin(x[index]) * T.cos(index) + T.gammaln(abs(index) + T.exp(x[0]))).sum()
    outputs, point = [cost, T.grad(cost, x)], rng.normal(size=4)
    call, f = split(outputs, np.arange(40) % 4)
    plain = sg.function([x, index], outputs, mode="numpy")
    for given in (np.arange(40) % 4, rng.integers(-4, 4, 101), [3], np.zeros(0, "int64")):
        for found, expected in zip(call(point, given), plain(point, given), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-13)
    assert names(f.rewritten).count("Cos") == 1  # the slope of the sine
    assert not f._program.executables[0].compilation.program.checks
    with pytest.raises(IndexError):
        call(point, [0, 4])


def test_tall_data_are_read_from_one_transposed_copy(rng):
    rows, kept = rng.normal(size=(40, 4)), np.arange(40) > 0
    for first, copies in [(1.0, 1), (np.nan, 2)]:  # a row of NaN that is left out must be masked
        rows[0] = first
        (cost,) = invariants.with_tall_data_transposed([T.switch(kept, T.sin(T.dot(rows, x)), 0).sum()], {})
        f = sg.function([x], invariants.with_constants_folded([cost, T.grad(cost, x)]))
        scores = rows[1:].sum(1)
        np.testing.assert_allclose(
            np.append(*f(np.ones(4))), [np.sin(scores).sum(), *np.cos(scores) @ rows[1:]]
        )
        assert [y.type.shape for y in toposort(f.rewritten) if y.ndim == 2] == [(4, 40)] * copies


def test_a_tall_matrix_that_may_be_replaced_stays_masked():
    rows, kept = T.dmatrix("rows"), np.arange(40) > 0
    cost, first = T.switch(kept, T.dot(rows, x), 0).sum(), {rows: np.ones((40, 4))}
    gradient = T.grad(*invariants.with_tall_data_transposed([cost], first), x)
    later = {rows: np.where(kept[:, None], first[rows], np.nan), x: np.ones(4)}
    assert evaluate([gradient], later)[0].tolist() == [39] * 4


def test_a_special_function_is_computed_once_for_each_distinct_count():
    counts = np.arange(60.0).reshape(20, 3) % 5
    (y,) = invariants.with_constants_folded(invariants.with_lookup_tables([T.digamma(counts + x[0])], {}))
    f = sg.function([x], y)
    np.testing.assert_allclose(f(np.full(4, 0.5)), special.digamma(counts + 0.5), rtol=1e-14)
    assert [z.inputs[0].type.shape for z in toposort([y]) if z.op is T.digamma] == [(None,)]


def test_a_branch_that_is_not_taken_checks_no_index():
    call, _ = split([sg.ifelse(x[0] > 0, x[index].sum() + index[9], x[1])], np.array([7]))
    assert call(np.array([-1.0, 5, 0, 0]), [7]) == [5]


@pytest.mark.parametrize("power", [-1.5, -0.5, 1.5, 2.0])
def test_an_exponent_in_an_array_is_a_constant(power):
    values = np.array([0.0, -0.0, 5e-324, 1e-200, 0.3, 4, 1e300, np.inf, -np.inf, -1, np.nan])
    v = T.tensor("float64", shape=values.shape)
    f = sg.function([v], v ** np.full(values.shape, power))
    assert "Pow" not in names(f.rewritten)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(f(values), np.power(values, np.full(values.shape, power)), rtol=5e-16)


@pytest.mark.parametrize("count", [3, 203])
def test_a_gather_and_its_gradient_share_a_loop(count, rng, instruction_set):
    places, weights = rng.integers(4, size=count), rng.normal(size=count)
    cost = T.exp(x[places] * weights).sum()
    f, point = sg.function([x], [cost, T.grad(cost, x)]), rng.normal(size=4)
    slopes = np.bincount(places, weights * np.exp(point[places] * weights), 4)
    np.testing.assert_allclose(f(point)[1], slopes, rtol=1e-12)
    tree = f._program.executables[0].compilation.tree
    assert count < 9 or [s.stop for s in loops.walk(tree.body) if isinstance(s, loops.Loop)].count(count) == 1
