"""Every kind of code that a factorisation can become, on hard matrices, against LAPACK and mpmath."""

import threading

import mpmath
import numpy as np
import pytest
import scipy.linalg

import symgraph as sg
import symgraph.tensor as T
from symgraph.tensor import linalg as L
from symgraph_codegen.ir import loops
from tests.helpers import assert_same, compiled, derivative_checker, run, tune
from tests.loop_trees import find, loop_tree, parallel_kernels

N = np.linalg
KINDS = ["lu", "cholesky", "substitution", "qr", "eigh", "svd", "product"]
# With these, a small matrix takes every path of a large one.
AS_IF_LARGE = {f"max_generated_{kind}": 3 for kind in KINDS} | {
    "diagonal_block": 2,
    "adjoint_block": 2,
    "panel_columns": 2,
}
# The stack, the side, and whether the sizes are symbolic.
FORMS = {
    "unrolled": ((), 3, False),
    "loops": ((), 7, False),
    "unrolled in lockstep": ((11,), 2, False),
    "loops in lockstep": ((3, 3), 7, False),
    "lapack": ((2,), 7, False),
    "symbolic": ((2,), 7, True),
}


@pytest.fixture(params=[name for name in FORMS if name != "symbolic"])
def form(request, monkeypatch):
    if request.param in ("lapack", "symbolic"):
        tune(monkeypatch, **AS_IF_LARGE)
    return FORMS[request.param]


def solvers(a, b):
    factor = L.cholesky(a @ a.swapaxes(-1, -2) + T.eye(a.shape[-1], dtype=a.dtype))
    results = [L.solve(a, b), *L.slogdet(a), L.solve_triangular(factor, b[..., :1], "T", lower=True)]
    return [*results, T.grad(L.det(a).sum() + results[0].sum() + (factor**3).sum(), a)]


def decompositions(a, b):
    return [*L.eigh(a), *L.svd(b), *L.qr(b.swapaxes(-1, -2)), L.expm(a)]


def system(rng, stack, n, dtype="float64"):
    return [rng.standard_normal((*stack, n, columns)).astype(dtype) for columns in (n, n + 2)]


@pytest.mark.parametrize("form", FORMS, indirect=True)
@pytest.mark.parametrize("build", [solvers, decompositions])
def test_each_form_agrees_with_lapack(build, form, rng):
    stack, n, symbolic = form
    arrays = system(rng, stack, n)
    f, reference = compiled(build, *arrays, symbolic=symbolic), compiled(build, *arrays, mode="numpy")
    for side in [n, 2, 3, 4] if symbolic else [n]:  # a symbolic side crosses over while the program runs
        arrays = system(rng, stack, side)
        assert_same(f(*arrays), reference(*arrays), slack=1000)
    assert f.stats.host_calls == 0
    if not symbolic:
        assert bool(find(loops.NativeCall, loop_tree(f))) == (stack == (2,))


@pytest.mark.parametrize("instruction_set", ["avx2"], indirect=True)
@pytest.mark.parametrize("stack", [(), (11,)])
def test_float32_with_the_tails_of_narrow_vectors(instruction_set, stack, rng):
    def build(a, b):
        return [L.solve(a + 4 * T.eye(7, dtype="float32"), b), L.svd(b, compute_uv=False), *L.qr(b)]

    arrays = system(rng, stack, 7, "float32")
    assert_same(run(build, *arrays), run(build, *arrays, mode="numpy"), slack=50)


@pytest.mark.parametrize("mode", ["numba", "cuda"])
@pytest.mark.parametrize("stack", [(), (5,)])
def test_other_back_ends(mode, stack, monkeypatch, rng):
    pytest.importorskip("numba_cuda" if mode == "cuda" else "numba")
    monkeypatch.setattr("numba.config.DISABLE_JIT", True)
    if mode == "cuda":
        from symgraph_codegen.backends.cuda import machine
        from tests.backends.conftest import TINY

        monkeypatch.setattr(machine, "TARGET", TINY.tuned(threads=2))
    tune(monkeypatch, **AS_IF_LARGE)
    arrays = system(rng, stack, 2 if stack else 4)
    for build in (solvers, decompositions):
        assert_same(run(build, *arrays, mode=mode), run(build, *arrays, mode="numpy"), slack=1000)


def hard_matrices(rng, n):
    """Ill-conditioned, graded, near the ends of the float range, and in need of pivoting."""
    u, v = (N.qr(rng.standard_normal((n, n)))[0] for _ in range(2))
    plain, grades = rng.standard_normal((n, n)), np.logspace(-60, 60, n)
    return [
        scipy.linalg.hilbert(n),
        (u * np.logspace(0, -14, n)) @ v,
        plain * grades,
        plain * grades[:, None],
        plain * 1e290,
        plain * 1e-290,
        np.roll(np.eye(n), 1, 0) + 1e-18 * np.eye(n),
    ]


def test_backward_errors_are_rounding_errors(form, rng):
    stack, n, _ = form
    b, eps = rng.standard_normal((n, 2)), 8 * n * np.finfo(float).eps
    hard = hard_matrices(rng, n)
    deficient = [np.zeros((n, n)), np.ones((n, n)), np.eye(n, k=1), np.outer(*rng.standard_normal((2, n)))]
    example = np.zeros((*stack, n, n))
    solve = compiled(lambda a: L.solve(a, b), example)
    decompose = compiled(lambda a: [*L.eigh(a), *L.svd(a), *L.qr(a)], example)
    for a in hard:
        x = solve(example + a)
        assert (abs(a @ x - b).max((-2, -1)) <= eps * (abs(a) @ abs(x)).max((-2, -1))).all()
    for a in hard + deficient:
        values, vectors, u, s, vt, q, r = decompose(example + a)
        symmetric = np.tril(a) + np.tril(a, -1).T
        assert (
            abs((vectors * values[..., None, :]) @ vectors.mT - symmetric).max() <= eps * abs(symmetric).max()
        )
        for product in [(u * s[..., None, :]) @ vt, q @ r]:
            assert abs(product - a).max() <= eps * abs(a).max()
        for basis in (vectors, u, vt, q):
            assert abs(basis.mT @ basis - np.eye(n)).max() <= eps
        assert (np.diff(values) >= 0).all() and (np.diff(s) <= 0).all() and (s >= 0).all()


def test_exponentials_of_hard_matrices(rng):
    plain = rng.standard_normal((3, 3))
    stack = np.array([
        np.zeros((3, 3)), plain * 1e-9, plain, 30 * (plain - plain.T), np.diag([1e-3, -1e9, 2]),
        [[1, 1e8, 0], [0, -1, 0], [0, 0, 0]], [[-49, 24, 0], [-64, 31, 0], [0, 0, 1]], np.eye(3, k=1) * 1e100,
    ])  # fmt: skip
    with mpmath.workdps(40):
        exact = np.array([mpmath.expm(mpmath.matrix(a.tolist())).tolist() for a in stack], float)
    single = compiled(L.expm, stack[0])
    for found in (run(L.expm, stack), map(single, stack)):
        for actual, expected in zip(found, exact, strict=True):
            assert_same(actual, expected, slack=10)


def test_bad_matrices_spoil_only_themselves(form, rng):
    stack, n, _ = form

    def build(a):
        factor = L.cholesky(a, on_error="nan")
        return [L.inv(a), L.det(a), factor, L.eigh(a)[1], L.svd(a)[0], L.qr(a)[0], L.expm(a)]

    good = rng.uniform(-0.1, 0.1, (*stack, n, n)) + np.eye(n)
    f, first = compiled(build, good), (0,) * len(stack)
    for value, spoiled in [(np.nan, 0), (np.inf, 2)]:
        a = good.copy()
        a[(*first, -1, 0)] = value
        for number, (actual, expected) in enumerate(zip(f(a), f(good), strict=True)):
            assert number < spoiled or np.isnan(actual[first]).all()
            np.testing.assert_array_equal(
                *(x.reshape(np.prod(stack, dtype=int), -1)[1:] for x in (actual, expected))
            )


def test_singular_and_indefinite_matrices(form, rng):
    stack, n, _ = form
    a = np.broadcast_to(np.eye(n), (*stack, n, n)).copy()
    last = a.reshape(-1, n, n)[-1]
    last[...] = rng.integers(1, 9, (n, n))
    last[:, 0] = 0
    gradients = run(lambda a: [T.grad(y.sum(), a) for y in (L.det(a), L.slogdet(a)[1])], a)
    minors = [
        [N.det(np.delete(np.delete(last, i, 0), j, 1)) * (-1) ** (i + j) for j in range(n)] for i in range(n)
    ]
    assert_same(gradients[0].reshape(-1, n, n)[-1], minors, slack=100)
    assert np.isnan(gradients[1]).sum() == n * n
    with pytest.raises(N.LinAlgError, match="is singular"):
        run(L.inv, a)
    last[...] = np.diag([1, *[-1] * (n - 1)])
    with pytest.raises(N.LinAlgError, match="leading minor of order 2 "):
        run(L.cholesky, a)


def test_cofactors_with_two_zero_pivots():
    assert_same(run(lambda a: T.grad(L.det(a), a), np.eye(3, k=1) * 2), np.eye(3, k=-2) * 4)


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (5, 0, 0)])
def test_empty_matrices(shape):
    def build(a):
        b = T.ones((*a.shape[:-1], 2))
        return [
            L.solve(a, b),
            L.det(a),
            L.cholesky(a),
            *L.eigh(a),
            *L.svd(b),
            *L.qr(b, "complete"),
            L.pinv(b),
        ]

    a = np.zeros(shape)
    assert_same(run(build, a), run(build, a, mode="numpy"))


def test_sizes_that_the_program_sets(rng):
    def build(a, keep):
        square = a[keep][:, keep]
        return [L.solve(square, a[keep]), L.svd(a[keep], compute_uv=False)]

    a = rng.standard_normal((20, 20))
    f, reference = (compiled(build, a, a[0] > 0, mode=mode) for mode in ("llvm", "numpy"))
    for count in (3, 0, 19, 1):
        assert_same(f(a, np.arange(20) < count), reference(a, np.arange(20) < count), slack=1000)


def test_stacks_broadcast(rng):
    a, b = rng.standard_normal((5, 1, 3, 3)), rng.standard_normal((2, 3, 2))
    assert_same(run(L.solve, a, b), N.solve(a, b), slack=100)


@pytest.mark.parametrize("shape", [(6, 3), (3, 5), (3, 3)])
def test_least_squares_is_numpy_s(shape, mode, rng):
    a, b = rng.standard_normal(shape), rng.standard_normal((shape[0], 2))
    deficient = np.outer(a[:, 0], a[0])
    f = compiled(lambda a, b: [*L.lstsq(a, b), *L.lstsq(a, b[:, 0], 0.5)], a, b)
    for matrix in (a, deficient):
        assert_same(f(matrix, b), [*N.lstsq(matrix, b), *N.lstsq(matrix, b[:, 0], 0.5)], slack=100)
    if mode == "numpy":
        derivative_checker(lambda a, b: L.lstsq(a, b)[0], a, b, symbolic=False)(a, b)


def test_least_squares_keeps_a_small_residual():
    a = np.vander(np.linspace(0, 1, 40), 14)
    b = a.sum(1)
    assert abs(a @ run(lambda a, b: L.lstsq(a, b)[0], a, b) - b).max() < 1e-13


def test_a_stack_uses_our_threads_and_gives_the_same_bits_on_any_number(rng):
    threadpoolctl = pytest.importorskip("threadpoolctl")
    a, counts = rng.standard_normal((6, 150, 150)), threadpoolctl.threadpool_info()
    with sg.config.change_flags(num_threads=1):
        expected = run(L.inv, a)
    with sg.config.change_flags(num_threads=2):
        f, found = compiled(L.inv, a), []
        callers = [threading.Thread(target=lambda: found.append(f(a))) for _ in range(3)]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
    np.testing.assert_array_equal(found, [expected] * 3)
    assert_same(expected, N.inv(a), slack=1e4)
    assert any(find(loops.NativeCall, kernel) for kernel in parallel_kernels(loop_tree(f)))
    assert threadpoolctl.threadpool_info()[: len(counts)] == counts


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_long_stack_of_small_products(dtype, rng):
    a, b = rng.standard_normal((2, 301, 3, 3)).astype(dtype)
    f = compiled(lambda a, b: [a @ b, T.tensordot(a, b, [[0, 1], [0, 1]])], a, b)
    assert_same(f(a, b), [a @ b, np.tensordot(a, b, [[0, 1], [0, 1]])], slack=4)


def test_a_step_does_not_repack_a_whole_sequence(rng):
    def build(points):
        return sg.scan(lambda x: T.exp(-T.sum((x[:, None] - x) ** 2, axis=2)).sum(), sequences=points)[0]

    points = rng.standard_normal((200, 40, 3))
    f = compiled(build, points)
    assert_same(f(points), run(build, points, mode="numpy"))
    assert f.stats.scratch_bytes < points.nbytes / 4


@pytest.mark.parametrize("n", [2, 20])
def test_nan_where_the_pivot_should_be_is_not_singular(n, mode):
    a = np.roll(np.eye(n), 1, 1)
    a[-1, 0] = np.nan
    assert np.isnan(run(lambda a: L.solve(a, np.ones(n)), a)).all()
