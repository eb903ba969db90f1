import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg

import symgraph as sg
import symgraph.tensor as T
from symgraph.tensor import linalg as L
from tests.helpers import assert_same, compiled, derivative_checker, op_names, run
from tests.process.programs import python

N = np.linalg


def matrix(rng, *shape):
    """Well conditioned and not symmetric, with both of its triangles positive definite."""
    return rng.uniform(-0.3, 0.3, shape) + np.eye(*shape[-2:]) * np.arange(2, 2 + shape[-1])


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def signs(rows):
    """Of each row's largest entry, which the documented convention makes positive."""
    return np.sign(np.take_along_axis(rows, abs(rows).argmax(-1)[..., None], -1))


def eigh(a):
    values, vectors = N.eigh(a)
    return values, vectors * signs(vectors.mT).mT if a.size else vectors


def svd(a):
    u, s, vt = N.svd(a, False)
    return (u * signs(vt).mT, s, vt * signs(vt)) if a.size else (u, s, vt)


SQUARE = {
    "inv": (L.inv, N.inv),
    "det": (lambda a: L.det(a[..., ::-1]), lambda a: N.det(a[..., ::-1])),
    "slogdet": (lambda a: L.slogdet(-a), lambda a: N.slogdet(-a)),
    "cholesky": (L.cholesky, N.cholesky),
    "cholesky upper": (lambda a: L.cholesky(a, lower=False), lambda a: N.cholesky(a, upper=True)),
    "eigh": (L.eigh, eigh),
    "eigvalsh upper": (lambda a: L.eigvalsh(a, "U"), lambda a: N.eigvalsh(a, "U")),
    "svd full": (L.svd, svd),
    "qr complete": (lambda a: L.qr(a, "complete"), lambda a: N.qr(a, "complete")),
    "expm": (L.expm, scipy.linalg.expm),
    "powers": (lambda a: tuple(L.matrix_power(a, n) for n in (0, 5, -2)),
               lambda a: tuple(N.matrix_power(a, n) for n in (0, 5, -2))),
}  # fmt: skip
ANY_SHAPE = {
    "svd": (lambda a: L.svd(a, False), svd),
    "singular values": (lambda a: L.svd(a, compute_uv=False), N.svdvals),
    "qr": (L.qr, N.qr),
    "pinv": (L.pinv, N.pinv),
    "trace": (L.trace, N.trace),
}
SYSTEMS = {
    "solve": (L.solve, N.solve),
    "upper": (L.solve_triangular, lambda a, b: N.solve(np.triu(a), b)),
    "lower transposed": (
        lambda a, b: L.solve_triangular(a, b, "T", lower=True),
        lambda a, b: N.solve(np.tril(a).mT, b),
    ),
    "unit": (
        lambda a, b: L.solve_triangular(a, b, lower=True, unit_diagonal=True),
        lambda a, b: N.solve(np.tril(a, -1) + np.eye(a.shape[-1], dtype=a.dtype), b),
    ),
    "cho_solve": (
        lambda a, b: L.cho_solve((a, True), b),
        lambda a, b: N.solve(np.tril(a) @ np.tril(a).mT, b),
    ),
}
CASES = [(name, *pair, [[(4, 4)], [(2, 3, 3)]]) for name, pair in SQUARE.items()]
CASES += [(name, *pair, [[(5, 3)], [(2, 2, 4)]]) for name, pair in ANY_SHAPE.items()]
CASES += [(name, *pair, [[(2, 4, 4), (4,)], [(3, 3), (2, 3, 2)]]) for name, pair in SYSTEMS.items()]
every_case = pytest.mark.parametrize(
    ("ours", "theirs", "shapes"), [x[1:] for x in CASES], ids=[x[0] for x in CASES]
)


def arguments(rng, shapes, dtype="float64"):
    return [x.astype(dtype) for x in (matrix(rng, *shapes[0]), *map(rng.random, shapes[1:]))]


@every_case
def test_values_are_numpy_s(ours, theirs, shapes, mode, rng):
    for each, dtype in zip(shapes, ["float64", "float32"], strict=True):
        arrays = arguments(rng, each, dtype)
        assert_same(run(lambda *xs: listed(ours(*xs)), *arrays), listed(theirs(*arrays)), slack=20)


@every_case
def test_gradients_to_the_second_order(ours, theirs, shapes, rng):
    def build(*xs):
        return T.concatenate([y.flatten() for y in listed(ours(*xs))])

    for each, mode in zip(shapes, ["llvm", "numpy"], strict=True):
        arrays = arguments(rng, each)
        derivative_checker(build, *arrays, mode=mode, symbolic=False)(*arrays)


@every_case
def test_empty_matrices_and_stacks(ours, theirs, shapes):
    for shape in [(0, 0), (0, 2, 2)]:
        arrays = [np.zeros(shape)] * len(shapes[0])
        if ours is not L.expm:
            assert_same(run(lambda *xs: listed(ours(*xs)), *arrays, mode="numpy"), listed(theirs(*arrays)))
        else:
            assert run(ours, *arrays).shape == shape


@every_case
def test_nan_comes_through(ours, theirs, shapes, rng):
    arrays = arguments(rng, shapes[0])
    arrays[0][...] = np.nan
    assert np.isnan(run(lambda *xs: listed(ours(*xs))[-1], *arrays, mode="numpy")).any()


def test_one_variant_serves_every_size(rng):
    f = compiled(lambda a: [*L.qr(a), L.svd(a, compute_uv=False)], np.eye(2), symbolic=True)
    for shape in [(5, 3), (40, 17), (4, 4), (2, 6)]:
        a = matrix(rng, *shape)
        assert_same(f(a), [*N.qr(a), N.svdvals(a)], slack=20)
    assert f.stats.variants == 2  # tall, and wide


def test_one_factorisation_serves_a_solve_a_determinant_and_their_gradients():
    a, b = T.dmatrix(), T.dvector()
    cost = b @ L.solve(a, b) + L.slogdet(a)[1]
    assert op_names(sg.function([a, b], [cost, *T.grad(cost, [a, b])])).count("LU.0") == 1


def test_a_singular_matrix_has_a_determinant_with_a_gradient(mode):
    a = np.array([[1.0, 2], [2, 4]])
    assert_same(run(lambda x: [L.det(x), T.grad(L.det(x), x)], a), [0.0, np.array([[4.0, -2], [-2, 1]])], 10)
    assert run(lambda x: list(L.slogdet(x)), a) == [0, -np.inf]
    assert run(L.det, np.diag([1e200, 1e200, 1e-200, 1e-200])) == pytest.approx(1)
    assert run(L.det, np.array([[2, 1], [0, 3]])) == 6


def test_equal_eigenvalues_leave_the_values_differentiable(mode):
    def gradients(a):
        return [T.grad(L.eigh(a)[0].sum(), a), T.grad(L.svd(a)[1].sum(), a)]

    assert_same(run(gradients, np.eye(3)), [np.eye(3)] * 2)


def test_full_bases_are_differentiable_only_in_their_leading_columns(mode, rng):
    a = matrix(rng, 4, 2)
    sg.verify_grad(lambda x: L.svd(x)[0][:, :2] + L.qr(x, "complete")[0][:, :2], [a])
    with pytest.raises(ValueError, match="pass full_matrices=False"):
        run(lambda x: T.grad(L.svd(x)[0].sum(), x), a)


def test_inside_scan(mode, rng):
    sg.verify_grad(
        lambda a, b: sg.scan(lambda x: L.solve(a, x) * L.eigh(a * x)[0], outputs_info=b, n_steps=2)[0],
        [matrix(rng, 3, 3), rng.random(3)],
    )


def test_failures_name_the_matrix_and_update_nothing(mode):
    K, b, steps = T.dmatrix("K"), T.dvector("b"), sg.shared(0)
    cases = [
        (L.solve(K, b), np.ones((2, 2)), N.LinAlgError, r"K \(2, 2\) is singular"),
        (L.inv(K), np.ones((2, 2)), N.LinAlgError, "singular"),
        (L.solve_triangular(K, b), np.zeros((2, 2)), N.LinAlgError, "singular"),
        (L.cholesky(K), -np.eye(2), N.LinAlgError, r"K \(2, 2\) is not positive definite"),
        (L.det(K), np.ones((2, 3)), ValueError, r"K \(2, 3\) must be square"),
        (L.solve(K, b), np.eye(3), ValueError, r"cannot solve K \(3, 3\) for b"),
    ]
    for result, value, kind, message in cases:
        f = sg.function([K, b], result, updates={steps: steps + 1}, on_unused_input="ignore")
        with pytest.raises(kind, match=f"(?s){message}.*built at test_linalg.py"):
            f(value, [1, 2])
    assert steps.get_value() == 0
    assert np.isnan(L.cholesky(K, on_error="nan").eval({K: -np.eye(2)})).all()
    with pytest.raises(ValueError, match="is not a matrix"):
        L.inv(b)


def every_op():
    a = T.dmatrix("a")
    results = [y for ours, _ in (SQUARE | ANY_SHAPE).values() for y in listed(ours(a))]
    return sg.function([a], [*results, L.solve(a, a), T.grad(L.det(a), a)], mode="numpy")


def test_format_1_opens(rng):
    stored, a = (Path(__file__).parents[1] / "fixtures/linalg_v1.pickle").read_bytes(), matrix(rng, 3, 3)
    assert_same(pickle.loads(stored)(a), every_op()(a))


def test_a_square_product_of_a_streamed_operand_keeps_no_result_for_each_chunk(rng):
    a, v = rng.random((600, 600)), rng.random(600)
    f = compiled(lambda a, v: a.T @ T.tril(T.outer(v, v)), a, v)
    assert_same(f(a, v), a.T @ np.tril(np.outer(v, v)))
    assert f.stats.scratch_bytes < 1.5 * a.nbytes


def test_lapack_is_called_without_scipy_linalg_which_still_imports_whole():
    script = """
        import sys
        a = T.dmatrix()
        factor = sg.function([a], T.linalg.cholesky(a))(4 * np.eye(300))
        print(factor.trace(), "scipy" in sys.modules, "scipy.linalg" in sys.modules)
        from scipy import linalg
        print(linalg.cholesky(4 * np.eye(3)).trace(), "dpotrf" in linalg.cython_lapack.__pyx_capi__)
    """
    assert python(script).split() == ["600.0", "True", "False", "6.0", "True"]


def test_lapack_is_imported_in_the_usual_way_if_another_thread_could_import_it_too():
    script = """
        import sys, threading
        from symgraph_codegen.runtime.routines import cython_module
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        print(cython_module("scipy.linalg.cython_lapack") is sys.modules["scipy.linalg"].cython_lapack)
    """
    assert python(script).split() == ["True"]
