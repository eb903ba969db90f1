import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import symgraph as sg
import symgraph.tensor as T
from symgraph import sparse
from tests.helpers import assert_same, derivative_checker

FIXTURES = Path(__file__).parents[1] / "fixtures"


def random(rng, shape, density=0.4, dtype="float64"):
    return sp.random_array(shape, density=density, dtype=dtype, format="csr", rng=rng)


def dense(x):
    if sp.issparse(x):
        assert x.format == "csr" and x.has_canonical_format
        return x.toarray()
    return x


# Each runs on sparse variables and, as the oracle, on dense arrays.
EXPRESSIONS = {
    "products": lambda a, b, d: [a @ d.T, d.T @ a, a @ d.sum(0), d.sum(1) @ a, a.T @ d, a @ b.T],
    "sums": lambda a, b, d: [a.sum(), a.sum(0), a.T.sum(-2), a + d, d - a, a - d],
    "scaling": lambda a, b, d: [2 * a, a * d, d.sum(0) * a, a / (d + 1), abs(-a), a.T * d.T],
    "same pattern": lambda a, b, d: [a + a * 2, a * a, a.T.T - a / 2],
    "two patterns": lambda a, b, d: [a + b, a * b, (a.T - b.T) @ d, a.T * b.T],
    "slices": lambda a, b, d: [a[1:3], a[-2:], a[3:1], a[:100], a[1:, :2], a[::-2]],
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions_match_dense_arrays(name, mode, rng):
    a, b, d = sparse.csr_dmatrix("a"), sparse.csr_dmatrix("b"), T.dmatrix("d")
    inputs = [sg.In(x, symbolic_axes=[0, 1]) for x in (a, b, d)]
    f = sg.function(inputs, EXPRESSIONS[name](a, b, d), on_unused_input="ignore")
    for shape, density in [((5, 4), 0.5), ((37, 19), 0.1), ((5, 4), 0)] + [((0, 3), 0)] * (mode == "numpy"):
        x, y, z = random(rng, shape, density), random(rng, shape, density), rng.random(shape)
        assert_same([dense(v) for v in f(x, y, z)], EXPRESSIONS[name](x.toarray(), y.toarray(), z), slack=10)


def test_rows_by_position_and_mask(mode, rng):
    x, a, rows = random(rng, (6, 5)), sparse.csr_dmatrix(), T.lvector()
    f = sg.function([a, rows], a[rows])
    for picks in ([3, 0, 3, -1], [5, 2, 1, 1]):
        assert_same(dense(f(x, picks)), x.toarray()[picks])
    with pytest.raises(IndexError):
        f(x, [6, 0, 0, 0])
    mask = np.arange(5) % 2 == 0
    assert_same(dense(a[:, mask].eval({a: x})), x.toarray()[:, mask])


def test_batches_of_any_density_compile_once(rng):
    x, W = sparse.csr_fmatrix("x"), sg.shared(rng.random((50, 20), "float32"))
    f = sg.function([x], T.tanh(x @ W))
    for density in (0.1, 0.3, 0.02):
        batch = random(rng, (16, 50), density, "float32")
        assert_same(f(batch), np.tanh(batch @ W.get_value()))
    assert f.stats.variants == 1


def test_a_step_touches_only_the_rows_in_use(rng):
    x, W = sparse.csr_dmatrix("x"), sg.shared(np.ones((100_000, 16)))
    f = sg.function([x], updates={W: W - 0.5 * T.grad(((x @ W) ** 2).sum(), W)})
    batch = random(rng, (8, 100_000), 0.01)
    f(batch)
    assert_same(W.get_value(), 1 - batch.T @ (batch @ np.ones((100_000, 16))))
    assert f.stats.scratch_bytes < W.get_value().nbytes / 4


@pytest.mark.parametrize(
    "build",
    [
        lambda a, d: T.tanh(a @ d),
        lambda a, d: T.tanh(d[:, 0] @ a) + a.sum(0),
        lambda a, d: (a * a.T + a[::-1]).toarray() @ d,
        lambda a, d: sparse.sampling_dot(d, d**2, a).data,
        lambda a, d: sparse.solve(a, d),
        lambda a, d: sparse.solve(a.T, d[:, 0]),
    ],
)
def test_gradients_to_the_second_order(build, rng):
    x = random(rng, (5, 5)) + 3 * sp.eye_array(5)
    point = x.data, rng.random((5, 3))
    a = sparse.as_sparse_variable(x)
    derivative_checker(lambda data, d: build(a.with_data(data), d), *point, symbolic=False)(*point)


def test_a_gradient_has_its_matrix_s_pattern_and_trains_it(mode, rng):
    start, v = random(rng, (4, 6)), rng.random(6)
    W = sg.shared(start, "W")
    g, gT = T.grad((W @ v).sum(), [W, (t := W.T)], disconnected_inputs="ignore")
    assert gT.eval().count_nonzero() == 0
    assert_same(dense(T.grad((v @ t).sum(), t).eval()), ((start != 0) * v).toarray().T)
    sg.function([], updates={W: W - 0.5 * g})()
    assert_same(dense(W.get_value()), (start - 0.5 * (start != 0) * v).toarray())


def test_an_update_may_change_the_pattern(mode, rng):
    total, x = sg.shared(sp.csr_array((4, 5))), sparse.csr_dmatrix()
    f, terms = sg.function([x], updates={total: total + x}), [random(rng, (4, 5)) for _ in range(3)]
    for term in terms:
        f(term)
    assert_same(dense(total.get_value()), sum(terms).toarray())


def test_givens_slice_shared_data(mode, rng):
    data, x, i = sg.shared(random(rng, (7, 3))), sparse.csr_dmatrix(), T.lscalar()
    f = sg.function([i], x.sum(0), givens={x: data[3 * i : 3 * i + 3]})
    for value in (data.get_value(), random(rng, (8, 3))):
        data.set_value(value)
        for n in range(3):
            assert_same(f(n), value.toarray()[3 * n : 3 * n + 3].sum(0))


@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.csc_array, sp.coo_array, sp.lil_matrix, sp.dok_array])
def test_any_format_comes_in_and_is_left_alone(kind):
    untidy = sp.csr_array(([1.0, 2, 4, 8], [2, 0, 2, 1], [0, 3, 3, 4]), (3, 3))
    value, x = kind(untidy.copy()), sparse.csr_dmatrix()
    stored = value.nnz
    assert dense((x * x).eval({x: value})).tolist() == [[4, 0, 25], [0, 0, 0], [0, 64, 0]]
    assert value.nnz == stored


def test_keywords_defaults_and_dicts(mode):
    v, x, s = T.dvector("v"), sparse.csr_dmatrix("x"), T.dscalar("s")
    f = sg.function([v, sg.In(x, value=sp.eye_array(2)), sg.In(s, value=1)], {"y": s * (x @ v), "x": x * s})
    assert f([1, 2])["y"].tolist() == [1, 2]
    assert f(s=2, x=3 * sp.eye_array(2), v=[1, 2])["y"].tolist() == [6, 12]
    assert dense(f([1, 2], sp.eye_array(2), 5)["x"]).tolist() == [[5, 0], [0, 5]]


def test_building_from_arrays(mode, rng):
    x, d = random(rng, (4, 3)), T.dmatrix()
    made = sparse.csr_from_dense(d)
    assert sparse.CSR(*sparse.csm_properties(made.T)).eval({d: x.toarray()}).T.tocsr().data.tolist() == list(
        x.data
    )
    assert dense(sparse.from_coo([1, 2, 4], [1, 0, 1], [0, 1, 0], (2, 2)).eval()).tolist() == [[0, 2], [5, 0]]
    assert T.dot(x, T.ones(3)).eval().tolist() == pytest.approx(x.sum(1))


def test_solve_matches_a_dense_solve_and_factorises_once(mode, rng, monkeypatch):
    import scipy.sparse.linalg

    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda x: calls.append(x) or splu(x))
    a, b = sparse.csr_fmatrix("a"), T.fvector("b")
    f = sg.function([a, b], [sparse.solve(a, b), T.grad(sparse.solve(a, b).sum(), b)])
    for _ in range(2):
        sg.free_resources()
        x, y = (random(rng, (30, 30)) + 9 * sp.eye_array(30)).astype("float32"), rng.random(30, "float32")
        assert_same(f(x, y), [np.linalg.solve(x.toarray(), y), np.linalg.solve(x.toarray().T, y**0)])
    assert_same(f(2 * x, y)[0], np.linalg.solve(2 * x.toarray(), y))
    assert len(calls) == 3
    with pytest.raises(np.linalg.LinAlgError, match=r"(?s)singular.*built at"):
        f(0 * x, y)


def test_errors_speak_of_the_matrices(mode):
    x, y, W = sparse.csr_fmatrix("x"), sparse.csr_fmatrix("y", shape=(None, 2)), T.fmatrix("W")
    eye, ones = sp.eye_array(3, dtype="float32"), np.ones((4, 2), "float32")
    cases = [
        (lambda: (x @ W).eval({x: eye, W: ones}), ValueError, "cannot multiply x by W: 3 != 4"),
        (lambda: (x + y).eval({x: eye, y: eye.tocsr()[:, :2]}), ValueError, "x and y must have one shape"),
        (lambda: sparse.solve(y, W).eval({y: sp.csr_array(ones), W: ones}), ValueError, "y must be square"),
        (lambda: x.eval({x: ones}), TypeError, "x takes a SciPy sparse matrix, not ndarray"),
        (lambda: x.eval({x: sp.eye_array(3)}), TypeError, "could lose data"),
        (lambda: y.eval({y: eye}), ValueError, r"y has shape \(None, 2\)"),
        (lambda: T.tanh(x), TypeError, "x is sparse"),
        (lambda: x[0], IndexError, "for one row"),
        (lambda: sg.function([x, W], W + 1), sg.UnusedInputError, "x.data"),
        (lambda: sg.function([x, W], x.data), sg.UnusedInputError, "W"),
        (lambda: sparse.from_coo([1.0], [0], [2], (2, 2)).eval(), IndexError, "outside"),
        (lambda: sparse.CSR([1.0], [0], [0, 2], (1, 2)).eval(), ValueError, "indptr must rise"),
    ]
    for attempt, kind, message in cases:
        with pytest.raises(kind, match=message):
            attempt()


def model():
    W, x = sg.shared(sp.csr_array([[2.0, 0], [1, 4]]), "W"), sparse.csr_dmatrix("x")
    return W, sg.function([x], [sparse.solve(W, x.sum(0)), x.T], updates={W: W * 2})


@pytest.mark.parametrize(
    "stored", [lambda: pickle.dumps(model()), (FIXTURES / "sparse_v1.pickle").read_bytes]
)
def test_pickles_open(stored):
    W, f = pickle.loads(stored())
    solution, transposed = f(sp.csr_array([[2.0, 5]]))
    assert (solution.tolist(), dense(transposed).tolist()) == ([1, 1], [[2], [5]])
    assert dense(W.get_value()).tolist() == [[4, 0], [2, 8]]


def test_a_sparse_matrix_for_a_dense_input_says_what_to_do():
    x = T.dmatrix("x")
    with pytest.raises(TypeError, match=r"x is dense: pass matrix.toarray\(\)"):
        sg.function([x], x + 1)(sp.eye_array(2))
