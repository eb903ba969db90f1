"""Exported functions against the JIT and NumPy, through their C ABI."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen.backends.llvm.standalone.interface import Error
from tests.export.calling import assert_refused, exported, guarded, needs_linker, pointers
from tests.helpers import assert_same, compiled

pytestmark = needs_linker


def free(x, *axes):
    return sg.In(x, symbolic_axes=axes or range(x.ndim))


def assert_bits(actual, expected):
    assert [(x.dtype, x.shape, x.tobytes()) for x in actual] == [
        (x.dtype, x.shape, x.tobytes()) for x in expected
    ]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """A step with matmuls, random draws, a check and updates; its shared variables; and its export."""
    rng, X, y = np.random.default_rng(0), T.fmatrix("X"), T.lvector("y")
    W, V = (sg.shared(rng.normal(size=shape).astype("float32") / 4) for shape in [(24, 64), (64, 10)])
    hidden = T.tanh(X @ W) * (T.random.RandomStreams(1).uniform((X.shape[0], 64)) > 0.2)
    loss = -T.log(T.nnet.softmax(hidden @ V))[T.arange(y.shape[0]), y].mean()
    f = sg.function([free(X, 0), free(y)], [loss], updates={w: w - 0.1 * T.grad(loss, w) for w in (W, V)})
    return f, f._program.shared, exported(tmp_path_factory.mktemp("training"), f, *batch(1))


def batch(rows):
    rng = np.random.default_rng(rows)
    return rng.normal(size=(rows, 24)).astype("float32"), rng.integers(10, size=rows)


def test_training_has_the_bits_of_the_jit_at_any_batch_size_and_thread_count(training):
    f, shared, library = training
    for held, x in zip(library.shared, shared, strict=True):
        x.set_value(held)
    for rows, threads in [(1, 1), (37, 1), (5000, 1), (5000, 3)]:
        assert_bits(library(*batch(rows), threads=threads), f(*batch(rows)))
        assert_bits(library.shared, [x.get_value() for x in shared])


def test_the_callers_threads_get_the_work(training):
    counts = []

    def parallel_for(context, task, job, count):
        counts.append(count)
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda worker: task(job, worker), range(count)))

    library, before = training[2], training[2].state.copy()
    expected, after = library(*batch(5000)), library.state.copy()
    library.state[:] = before
    assert_bits(
        [*library(*batch(5000), threads=3, parallel_for=parallel_for), library.state], [*expected, after]
    )
    assert max(counts) == 3  # a kernel with fewer chunks asks for fewer


def test_a_failed_check_gives_its_message_and_changes_nothing(training):
    X, y = batch(9)
    assert_refused("index ? is out of bounds for axis 1", training[2], X, y + 10)
    assert_refused("built at test_calls.py", training[2], X, y + 10)
    assert_refused("index ? is out of bounds for axis 0", training[2], X[:5], y)
    assert_refused(Error.WORKSPACE, training[2], X, y, workspace_bytes=200)


def test_bad_arguments_get_error_codes(training):
    library, (X, y), loss, workspace = training[2], batch(4), np.zeros(1, "float32"), guarded(1 << 20)
    good = [np.array([4, 4]), pointers([X, y]), pointers([loss]), library.state.copy(), workspace]

    def code(position, value):
        return library.c("", np.ctypeslib.ctypes.c_int, *good[:position], value, *good[position + 1 :])

    assert code(0, good[0]) == 0
    assert [code(position, None) for position in range(5)] == [Error.NULL] * 5
    assert [code(0, np.array([n, n])) for n in (-1, 2**49, 2**63 - 1)] == [Error.SIZES] * 3
    assert [code(2, pointers([x])) for x in (X[3, 23:], good[3][64:])] == [Error.OVERLAP] * 2
    assert code(1, pointers([good[3], y])) == Error.OVERLAP


def test_a_workspace_serves_all_smaller_sizes(training, tmp_path):
    x = T.fmatrix()
    pairs = T.nnet.softmax(((x[:, None] - x) ** 2).sum(2)) @ x
    pairwise = exported(tmp_path, sg.function([free(x)], pairs), np.ones((3, 2), "float32"))
    lengths = np.unique(np.geomspace(1, 10**6, 500).astype(int))
    for sizes in (
        [training[2].workspace_bytes([n, n]) for n in lengths],
        [pairwise.workspace_bytes([n, 3]) for n in lengths],
    ):
        assert sizes == sorted(sizes)
        assert sizes[-1] < 1500 * lengths[-1]  # a row of the net has four vectors of 64 floats


def test_the_examples_sizes_are_not_assumed(tmp_path):
    """They are equal, 1, short and within the slices by accident."""
    A, x, y, k = T.dmatrix(), T.dvector(), T.dvector(), T.lscalar()
    outputs = [A.sum(0), T.linalg.qr(A)[1], x[:4] * 2, x[1:] - x[:-1], x[:k].sum(), T.outer(x, y)]
    outputs.append(T.roll(x, 2))
    outputs.append(sg.ifelse(y.shape[0] > 2, y[2], 0.0))
    inputs, rng = [free(A), free(x), free(y), k], np.random.default_rng(0)
    library = exported(tmp_path, sg.function(inputs, outputs), np.ones((1, 1)), [1.0], [1.0], 1)
    oracle = sg.function(inputs, outputs, "numpy")
    for m, n, a, b, count in [(1, 1, 1, 1, 1), (3, 70, 9, 3, -2), (9, 2, 0, 5, 40)]:
        arguments = rng.normal(size=(m, n)), rng.normal(size=a), rng.normal(size=b), count
        assert_same(library(*arguments), oracle(*arguments), slack=10)


def test_the_sign_of_an_integer_input_is_not_assumed(tmp_path):
    x, k, m = T.dvector(), T.lscalar(), T.lscalar()
    outputs = [x[::k], T.topk(x, k), x.reshape((m, 2)), x[x > 1][:k].sum(), T.grad((x[::k] ** 2).sum(), x)]
    values, oracle = np.arange(6.0), sg.function([x, k, m], outputs, "numpy")
    library = exported(tmp_path, sg.function([x, k, m], outputs), values, 2, 3)
    for integers in [(2, 3), (-4, -1)]:
        assert_same(library(values, *integers), oracle(values, *integers))
    assert_refused(Error.SIZES, library, values, 0, 3)
    assert_refused(Error.SIZES, library, values, 1, 4)


def test_axes_that_must_agree_are_checked_and_listed(tmp_path):
    x, y, z = T.dvectors("x", "y", "z")
    f = sg.function([free(x), free(y), free(z)], [x + y, z @ np.ones(3)])
    library = exported(tmp_path, f, [1.0], [1.0, 2.0], np.ones(3))
    assert_same(library([1], [1, 2, 3], np.ones(3))[0], [2.0, 3.0, 4.0])
    assert_same(library([1, 2, 3], [1, 2, 3], np.ones(3))[0], [2.0, 4.0, 6.0])
    assert_refused(Error.SIZES, library, [1, 2], [1, 2, 3], np.ones(3))
    assert_refused("sizes[2] == 3", library, [1], [1], np.ones(4))


def test_an_output_whose_size_the_program_sets(tmp_path):
    x, calls = T.dvector("x"), sg.shared(0)
    outputs = {"positive": x[x > 0], "table": T.outer(x[x < 0], x[:2])}
    f = sg.function([free(x)], outputs, updates={calls: calls + 1})
    with pytest.raises(ValueError, match=r"(?s)output 0.*bounds=.*x\[x > 0\]"):
        sg.export(f, tmp_path / "f", [1.0])
    library = exported(tmp_path, f, [1.0], bounds={"positive": x.shape[0], 1: 3})
    assert "double[at most sizes[0]]" in library.header
    for values in [[1, -2, 3, -4, 5], [], np.arange(-3.0, 5000)]:
        assert_bits(library(values), list(f(values).values()))
    assert_refused(Error.BOUND, library, [-1, -2, -3, -4])
    assert library.shared == [3]
    assert library.workspace_bytes([1000]) < 100_000


def test_memory_that_nothing_bounds_comes_from_the_spare_bytes(tmp_path):
    x, limit, steps = T.dvector(), T.dscalar(), T.lscalar()
    _, end = sg.while_loop(
        lambda s: s[0] < limit, lambda s: (s[0] + 1, T.sin(s[1]) + x), (T.constant(0.0, dtype="float64"), x)
    )
    history = sg.scan(lambda h: T.cos(h) * x, outputs_info=x, n_steps=steps)[0]
    f = sg.function([x, limit, steps], [T.grad(end.sum(), x), T.grad(history[-1].sum(), x), history])
    values = np.linspace(0, 1, 8)
    library = exported(tmp_path, f, values, 3.0, 2, spare_bytes=1 << 16)
    for arguments in [(0.0, 1), (100.0, 70)]:
        assert_same(library(values, *arguments), f(values, *arguments))
    for arguments in [(2000.0, 2), (3.0, 2000)]:
        assert_refused(Error.WORKSPACE, library, values, *arguments)
        assert_same(library(values, *arguments, workspace_bytes=1 << 21), f(values, *arguments))


def test_buffers_that_grow_in_a_loop_fit_the_plan(tmp_path):
    x = T.dvector()
    medians = sg.scan(lambda t: T.sort(x[: t + 1])[t // 2], T.arange(x.shape[0]))[0]
    f, values = sg.function([free(x)], [medians]), np.random.default_rng(0).normal(size=700)
    library = exported(tmp_path, f, [1.0], spare_bytes=0)
    assert_bits(library(values), f(values))


def test_every_kind_of_array(tmp_path):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=19).astype("float16"), rng.normal(size=(3, 2)) * 1j, np.arange(5) > 2]
    f = compiled(
        lambda h, z, b: [h * h, T.sort(h), z @ z.T, ~b, b.astype("int8") - 1], *arrays, symbolic=True
    )
    assert_bits(exported(tmp_path, f, *arrays)(*arrays), f(*arrays))


def test_sparse_matrices_are_their_parts(tmp_path):
    A, x, matrix = (
        sg.sparse.csr_dmatrix("A"),
        T.dvector(),
        sparse.csr_array(np.array([[0, 2.0, 0], [3, 0, 4]])),
    )
    library = exported(tmp_path, sg.function([x, A], [sg.sparse.dot(A, x)]), np.ones(3), matrix)
    assert 'inputs[1] "A.rows": int64_t[sizes[1]]' in library.header
    assert_same(library([5], [1], [2], np.empty((2, 0)), np.empty((3, 0)), [1, 2, 3])[0], [0.0, 15.0])


def factorisations(A):
    square, linalg = A @ A.T + T.eye(A.shape[0]), T.linalg
    value = linalg.cholesky(square).sum()
    return [
        linalg.solve(square, A),
        T.grad(value, A),
        linalg.eigh(square)[0],
        linalg.svd(A, compute_uv=False),
    ]


def test_large_factorisations_are_generated(tmp_path):
    A = np.random.default_rng(0).normal(size=(130, 14))
    library = exported(tmp_path, compiled(factorisations, A), A)
    assert_same(library(A), compiled(factorisations, A, mode="numpy")(A), slack=1000)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_factorisations_by_panels_take_any_side(tmp_path, dtype):
    A, B, rng = T.matrix(dtype=dtype), T.matrix(dtype=dtype), np.random.default_rng(0)
    f = sg.function([free(A), free(B)], [T.linalg.inv(A), T.linalg.cholesky(B)])
    library, tolerance = exported(tmp_path, f, *[np.eye(2, dtype=dtype)] * 2), 300 * np.finfo(dtype).eps
    for n in (0, 1, 16, 17, 24, 128, 129, 141):
        orthogonal = np.linalg.qr(rng.normal(size=(n, n)))[0]
        positive = orthogonal * rng.uniform(1, 2, n) @ orthogonal.T
        inverse, factor = library(orthogonal, np.tril(positive))
        np.testing.assert_allclose(inverse, orthogonal.T, atol=tolerance)
        np.testing.assert_allclose(factor, np.linalg.cholesky(positive), atol=tolerance)
    assert_refused("singular", library, orthogonal * (np.arange(n) != 100), positive)
    assert_refused("positive definite", library, orthogonal, positive - 3 * np.diag(np.arange(n) == 135))


@pytest.mark.parametrize("symbolic", [False, True])
def test_fourier_transforms_are_generated(tmp_path, symbolic):
    def transforms(z):
        along_rows = [T.fft.rfft(z.real, pairs=False), T.fft.irfft(z, z.shape[1], norm="ortho")]
        return [*along_rows, T.fft.ifft(z, axis=0)]

    rng, shapes = np.random.default_rng(0), [(11, 42), (1, 1), (64, 6), (3, 257)]
    arrays = [
        rng.normal(size=shape) + 1j * rng.normal(size=shape) for shape in shapes[: 4 if symbolic else 1]
    ]
    library = exported(tmp_path, compiled(transforms, arrays[0], symbolic=symbolic), arrays[0])
    for z in arrays:
        expected = [np.fft.rfft(z.real), np.fft.irfft(z, z.shape[1], norm="ortho"), np.fft.ifft(z, axis=0)]
        assert_same(library(z), expected)


def test_a_jit_function_takes_and_gives_its_containers_arrays_in_order(tmp_path):
    def loss(parameters, x):
        return np.sum(np.tanh(x @ parameters["W"] + parameters["b"]) ** 2)

    f, W, x = sg.jit(sg.value_and_grad(loss)), np.arange(6.0).reshape(3, 2) / 9, np.ones((4, 3))
    value, slopes = f({"W": W, "b": 0.5}, x)
    library = exported(tmp_path, f, {"W": 0 * W, "b": 0.0}, x)
    assert_bits(library(W, 0.5, x), [np.asarray(y) for y in (value, slopes["W"], slopes["b"])])


def test_a_sparse_jacobian(tmp_path):
    x, values = T.dvector("x"), np.linspace(1, 2, 30)
    jacobian = T.jacobian(x[1:] * T.sin(x[:-1]), x, sparse=True)
    data, columns, starts, _ = exported(tmp_path, f := sg.function([x], jacobian), values)(values)
    assert_same(sparse.csr_array((data, columns, starts)).toarray(), f(values).toarray())
    with pytest.raises(NotImplementedError, match=r"sparse derivative.*symbolic axis"):
        sg.export(sg.function([free(x)], jacobian), tmp_path / "f", values)


def test_solvers_and_their_gradients(tmp_path):
    rate, times = T.dscalar("rate"), T.dvector("times")
    path = sg.odeint(lambda y, t: -rate * y**2, np.ones(2), times)
    root = sg.root(lambda z: z * z - rate, T.ones_like(rate))
    f = sg.function([rate, free(times)], [path, root, T.grad(path[-1].sum() + root, rate)])
    library, points = exported(tmp_path, f, 1.0, [0.0, 1.0]), np.linspace(0, 3, 7)
    expected = [np.outer(1 / (1 + 4 * points), [1, 1]), 2, -2 * 3 / 13**2 + 1 / 4]
    for ours, exact in zip(library(4.0, points), expected, strict=True):
        np.testing.assert_allclose(ours, exact, rtol=1e-4)
    assert_refused("root", library, -0.01, points)
