"""What is stored, fused and compiled, checked by counting."""

import subprocess
import sys

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.sizes import Symbol, atoms, estimate, free_in, stride, terms_of
from tests.helpers import assert_matches_oracle, assert_same, compiled, run, tune
from tests.loop_trees import expressions, find, loop_tree, parallel_kernels


def gram(x, y):
    return (x * x).sum(axis=1)[:, None] + (y * y).sum(axis=1) - 2 * x @ y.T


def difference(x, y):
    return ((x[:, None, :] - y[None, :, :]) ** 2).sum(axis=2)


def pairwise(form):
    def build(x, y=None):
        k = 1 / (1 + form(x, x if y is None else y))
        loss = T.sum((k / k.sum()) ** 2) + T.log(k).mean()
        return [loss, *T.grad(loss, [x] if y is None else [x, y])]

    return build


def sweeps(f):
    """Packing a matmul's operand is not a sweep over its result."""
    return sum(not find(loops.Pack, kernel) for kernel in parallel_kernels(loop_tree(f)))


@pytest.mark.parametrize("form", [gram, difference])
@pytest.mark.parametrize("square", [True, False])
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("d", [1, 2, 7, 12, 50])
def test_a_pairwise_gradient_stores_nothing_quadratic(form, square, symbolic, d, rng):
    def points(n):
        return [rng.standard_normal((rows, d)).astype("float32") for rows in [n, n - 37][: 2 - square]]

    assert_matches_oracle(pairwise(form), *points(450), symbolic=symbolic, slack=20)
    scratch = []
    for n in (3000, 6000):
        f = compiled(pairwise(form), *points(n), symbolic=symbolic)
        with sg.config.change_flags(num_threads=2):
            f(*points(n))
        scratch.append(f.stats.scratch_bytes)
    assert scratch[1] < 2.5 * scratch[0]


@pytest.mark.skipif(sys.platform == "darwin", reason="it reads the peak as Linux and Windows give it")
def test_40000_points_fit_in_400_mb():
    script = """
import sys, numpy as np
from tests.codegen.test_schedule import difference, gram, pairwise
from tests.helpers import run
x = np.random.default_rng(0).standard_normal((40_000, 3)).astype("float32")
print(run(pairwise(gram), x)[0], run(pairwise(difference), x, x[:39_999])[0])
if sys.platform == "win32":
    import psutil
    print(psutil.Process().memory_info().peak_wset // 1024)
else:
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    first, second, kilobytes = map(float, subprocess.check_output([sys.executable, "-c", script]).split())
    assert first == pytest.approx(second, rel=1e-3)
    assert kilobytes < 400_000


@pytest.mark.parametrize("form", [gram, difference])
def test_200_lengths_compile_at_most_3_variants(form, rng):
    f, oracle = (compiled(pairwise(form), np.ones((1, 2)), mode=mode) for mode in ("llvm", "numpy"))
    for n in range(1, 201):
        x = rng.standard_normal((n, 2))
        assert_same([1 + r for r in f(x)], [1 + r for r in oracle(x)], slack=100)
    assert f.stats.variants <= 3


@pytest.mark.parametrize("form", [gram, difference])
def test_the_tsne_gradient_is_three_sweeps(form, rng):
    def build(Y, P):
        k = (1 - T.eye(Y.shape[0], dtype="float32")) / (1 + form(Y, Y))
        loss = T.sum(P * T.log((P + 1e-12) / (k / k.sum() + 1e-12)))
        return [loss, T.grad(loss, Y)]

    arrays = rng.standard_normal((1000, 2), "float32"), rng.random((1000, 1000), "float32")
    f = compiled(build, *arrays)
    f(*arrays)
    assert sweeps(f) == 3
    assert f.stats.scratch_bytes < 1000 * 1000


@pytest.mark.parametrize("form", [gram, difference])
@pytest.mark.parametrize("masked", [False, True])
def test_a_normaliser_and_its_gradient_share_a_sweep(form, masked, rng):
    def build(Y):
        k = 1 / (1 + form(Y, Y))
        z = T.sum(T.switch(T.eye(Y.shape[0]), 0, k) if masked else k)
        return [T.log(z), T.grad(z, Y) / z]

    Y = rng.standard_normal((700, 2))
    f = compiled(build, Y)
    assert_same(f(Y), compiled(build, Y, mode="numpy")(Y), slack=10)
    assert sweeps(f) == 1


def test_factors_stay_in_a_sum_whose_terms_need_them():
    def build(x):
        k = T.exp(-(x[:, None] + x))
        return [T.sum((k / k.sum()) ** 2), T.sum(1e-30 * (1e-5 / k) * (1e-5 / k))]

    assert_matches_oracle(build, np.full(400, 30, "float32"), slack=10)


@pytest.mark.parametrize("symbolic", [False, True])
def test_an_empty_sum_is_zero_whatever_its_factor(symbolic):
    def build(x, y):
        return T.grad(T.log(T.exp(x[:, None] * y).sum()), x)

    assert_matches_oracle(build, np.ones(400), np.ones(0), symbolic=symbolic)


def test_a_pairwise_quotient_that_is_rounded_is_exact():
    x = np.arange(0.0, 49 * 400, 49)
    assert_matches_oracle(lambda x, width: T.floor((x[:, None] + x) / width).sum(), x, np.array(49.0))


@pytest.mark.parametrize("d", [1, 2, 3])
def test_forces_between_neighbours_are_one_sweep_in_registers(d, instruction_set, rng):
    def build(Y, anchors, neighbours):
        gaps = Y[:, None] - anchors[neighbours]
        return T.grad(T.log1p((gaps * gaps).sum(axis=2)).sum(), Y)

    arrays = *rng.standard_normal((2, 3000, d), "float32"), rng.integers(-3000, 3000, (3000, 45))
    f = compiled(build, *arrays)
    assert_same(f(*arrays), compiled(build, *arrays, mode="numpy")(*arrays), slack=5)
    assert sweeps(f) == 1
    stored_axes = {index.extent for x in find(loops.Store, loop_tree(f)) for index in free_in(x.offset)}
    assert 3000 in stored_axes and 45 not in stored_axes  # nothing is stored for each neighbour


def test_layer_norm_and_its_update_are_one_pass_over_the_rows(rng):
    X, gain = sg.shared(rng.standard_normal((2000, 500))), sg.shared(np.ones(500))
    centred = X - X.mean(axis=1, keepdims=True)
    loss = T.tanh(centred / T.sqrt((centred**2).mean(axis=1, keepdims=True)) * gain).sum()
    f = sg.function([], loss, updates={p: p - T.grad(loss, p) for p in (X, gain)})
    with sg.config.change_flags(num_threads=2):
        f()
    assert sweeps(f) == 1
    assert f.stats.scratch_bytes < X.get_value().nbytes / 10


def test_attention_scores_are_streamed(rng):
    def attention(q, k, v):
        return T.nnet.softmax(q @ k.T) @ v

    arrays = [rng.standard_normal((2000, 32), "float32") for _ in range(3)]
    f = compiled(attention, *arrays)
    with sg.config.change_flags(num_threads=2):
        assert_same(f(*arrays), compiled(attention, *arrays, mode="numpy")(*arrays), slack=10)
    assert sweeps(f) == 1
    assert f.stats.scratch_bytes < 2000 * 2000 * 4 / 3


@pytest.mark.parametrize("batch", [4, 8])
def test_a_short_batch_of_attention_is_divided_by_item(batch, rng):
    def slopes(q, k, v):
        return T.grad(T.sum((T.nnet.softmax(q @ k.transpose(0, 2, 1)) @ v) ** 2), [q, k, v])

    arrays = rng.standard_normal((3, batch, 300, 24))
    f = compiled(slopes, *arrays)
    assert_same(f(*arrays), compiled(slopes, *arrays, mode="numpy")(*arrays), slack=10)
    tree = loop_tree(f)
    assert [expr.op for expr in expressions(tree)].count("exp") == 1
    # One kernel gives each item to a thread, so no second one adds up the threads' partial sums.
    assert [kernel.chunks for kernel in find(loops.Kernel, tree)] == [batch]


def test_column_sums_take_several_rows_in_registers(rng):
    x = rng.standard_normal((500, 3000), "float32")
    f = compiled(lambda x: T.exp(x).sum(axis=0), x)
    assert_same(f(x), np.exp(x.astype("float64")).sum(axis=0).astype("float32"))
    sweep = parallel_kernels(loop_tree(f))[0]
    (over_rows,) = (inner for x in find(loops.Loop, sweep) if x.lanes > 1 for inner in find(loops.Loop, x))
    assert over_rows.counter.extent == 500
    assert find(loops.Accumulate, over_rows) and not find(loops.Store, over_rows)


def test_a_gather_and_its_gradient_share_one_bounds_check(rng):
    arrays = rng.standard_normal((50, 3)), np.array([4, -7, 4])
    f = compiled(lambda W, rows: T.grad(T.exp(W[rows]).sum(), W), *arrays)
    f(*arrays)
    assert len(find(loops.Fail, loop_tree(f))) == 1
    with pytest.raises(IndexError, match="50"):
        f(arrays[0], [4, 50, 4])


@pytest.mark.parametrize("dtype", ["uint8", "uint32"])
def test_unsigned_indices_are_checked_first_so_that_no_load_is_masked(rng, dtype):
    table, rows = rng.standard_normal((200, 2), "float32"), rng.integers(200, size=(70, 19)).astype(dtype)
    W, picks = T.fmatrix(shape=(None, 2)), T.matrix(dtype=dtype)
    f = sg.function([sg.In(x, symbolic_axes=[0]) for x in (W, picks)], (W[picks] ** 2).sum(axis=2))
    assert_same(f(table, rows), (table[rows] ** 2).sum(axis=2))
    assert not any(x.args for x in expressions(loop_tree(f)) if x.op == "read")
    assert f(table[:0], rows[:0]).shape == (0, 19)
    rows[69, 18] = largest = np.iinfo(dtype).max
    with pytest.raises(IndexError, match=str(largest)):
        f(table, rows)


@pytest.mark.parametrize("bound", [199, 200])
def test_unsigned_indices_that_are_clipped_to_the_table_need_no_check(rng, bound):
    arrays = rng.standard_normal((200, 2), "float32"), rng.integers(250, size=(70, 19), dtype="uint8")
    f = compiled(lambda W, rows: [y := (W[T.minimum(rows, bound)] ** 2).sum(2), T.grad(y.sum(), W)], *arrays)
    if bound == 200:
        with pytest.raises(IndexError, match="200"):
            f(*arrays)
        return
    table, rows = arrays[0], np.minimum(arrays[1], bound)
    uses = np.bincount(rows.ravel(), minlength=200).astype("float32")
    assert_same(f(*arrays), [(table[rows] ** 2).sum(2), 2 * table * uses[:, None]], slack=10)
    assert not find(loops.Fail, loop_tree(f))


def test_an_elementwise_update_needs_no_scratch():
    W, velocity = sg.shared(np.ones((500, 500))), sg.shared(np.ones((500, 500)))
    f = sg.function([], updates={W: W + velocity, velocity: 0.5 * velocity - W})
    f()
    assert (f.stats.kernels, f.stats.scratch_bytes) == (1, 0)
    assert (W.get_value()[-1, -1], velocity.get_value()[-1, -1]) == (2, -0.5)


def test_the_arena_is_reused_by_lifetime():
    def chain(x):
        for _ in range(12):
            x = T.tanh(x @ x.T)
        return x

    x = np.full((200, 200), 0.01)
    f = compiled(chain, x)
    with sg.config.change_flags(num_threads=2):
        f(x)
    assert f.stats.scratch_bytes < 4 * x.nbytes


@pytest.mark.parametrize("form", [gram, difference])
@pytest.mark.parametrize("d", [2, 40])
def test_the_thread_count_changes_no_bit(form, d, rng):
    x = rng.standard_normal((1500, d), "float32")
    f, results = compiled(pairwise(form), x), set()
    for threads in (1, 2, 5):
        with sg.config.change_flags(num_threads=threads):
            results.add(b"".join(result.tobytes() for result in f(x)))
    assert len(results) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_of_every_layout(dtype, instruction_set, rng):
    def products(a, b):
        return [a @ b, a.T @ a, b @ b.T, a[:, ::2] @ b[::2, ::2]]

    for rows, depth, columns in [(67, 300, 130), (5, 2100, 9)]:
        a, b = (rng.standard_normal(shape).astype(dtype) for shape in [(rows, depth), (depth, columns)])
        assert_matches_oracle(products, a, b, slack=3)


def test_a_varying_dimension_does_not_make_a_gram_matrix_stored(rng):
    f = compiled(pairwise(gram), np.ones((1, 1), "float32"))
    for shape in [(20, 3), (30, 100), (6000, 100), (6000, 2)]:
        with sg.config.change_flags(num_threads=2):
            f(rng.standard_normal(shape, "float32"))
        assert f.stats.scratch_bytes < 6000 * 6000 * 4 * 0.8


def test_the_same_arguments_keep_their_own_variant(rng):
    x = rng.standard_normal((300, 2), "float32")
    f = compiled(pairwise(difference), x)
    before = f(x)[1]
    f(rng.standard_normal((20, 3), "float32"))
    assert f(x)[1].tobytes() == before.tobytes()


def test_a_chain_of_reshapes_stays_small(rng):
    def shuffled(x):
        for _ in range(20):
            x = x.reshape((6, 35)).T.reshape((14, 15)).T
        return x

    x = rng.standard_normal((15, 14))
    f = compiled(shuffled, x)
    assert_same(f(x), shuffled(x))
    offsets = [expr.at[0] for expr in expressions(loop_tree(f)) if expr.op == "read"]
    assert max(len(atoms(offset)) for offset in offsets) < 20


@pytest.mark.parametrize(
    "update",
    [
        lambda W, rows, k: T.inc_subtensor(W[rows], -0.5),
        lambda W, rows, k: T.set_subtensor(W[rows], W[rows[::-1]] * 2),
        lambda W, rows, k: T.set_subtensor(W[k : k + 3], W[rows] + 1),
        lambda W, rows, k: T.inc_subtensor(T.set_subtensor(W[k], 7)[rows], W[k]),
        lambda W, rows, k: W - 0.1 * T.grad((W[rows] ** 2).sum(), W),
        lambda W, rows, k: W - T.grad((W[rows] * W[rows + 1]).sum() + W[k].sum(), W) / 3,
        lambda W, rows, k: W - T.grad(sg.foldl(lambda r, h: T.tanh(h + W[r]), rows, T.zeros(8))[0].sum(), W),
    ],
)
def test_updating_a_few_rows_costs_those_rows(update, rng):
    start, rows, k, results = rng.standard_normal((50_021, 8)), T.lvector(), T.lscalar(), []
    for mode in ("numpy", "llvm"):
        W = sg.shared(start)
        f = sg.function([rows, k], W[rows], mode, {W: update(W, rows, k)}, on_unused_input="ignore")
        results.append([f([5, 9, 5], 4), f([-2, 4, 1], 9), W.get_value()])
    assert_same(*results)
    assert f.stats.scratch_bytes < 10_000
    assert max(estimate(loop.stop) for loop in find(loops.Loop, loop_tree(f))) < len(start)


def test_convolution_needs_no_more_scratch_than_a_few_copies_of_its_operands(rng, monkeypatch):
    tune(monkeypatch, convolves_by_procedures=False)

    def gradients(x, w):
        return T.grad((T.nnet.conv2d(x, w, border_mode="half") ** 2).sum(), [x, w])

    for batch, channels in [(8, 32), (32, 96)]:
        x, w = (
            rng.standard_normal(s, "float32") for s in [(batch, channels, 20, 20), (channels, channels, 5, 5)]
        )
        f = compiled(gradients, x, w)
        with sg.config.change_flags(num_threads=2):
            f(x, w)
        assert len(find(loops.Matmul, loop_tree(f))) == 3
        assert f.stats.scratch_bytes < 7 * (x.nbytes + w.nbytes)  # unfolding the image would take 25 times


def test_einsum_contracts_the_cheapest_pair_first():
    A, B, v = sg.shared(np.ones((500, 500))), sg.shared(np.ones((500, 500))), sg.shared(np.ones(500))
    f = sg.function([], T.einsum("ij,jk,k->i", A, B, v))
    assert f()[0] == 250_000
    assert f.stats.scratch_bytes < 500 * 500


def test_a_conv_net_keeps_its_channels_last_between_layers(rng):
    def slopes(x, w, bias):
        h = x
        for _ in range(2):
            h = T.signal.pool.pool_2d(T.tanh(T.nnet.conv2d(h, w) + bias[:, None, None]), 2, True)
        return T.grad((h * h).sum(), [w, bias])

    arrays = [rng.standard_normal(shape, "float32") / 9 for shape in [(8, 32, 14, 14), (32, 32, 3, 3), (32,)]]
    f = compiled(slopes, *arrays)
    assert_same(f(*arrays), compiled(slopes, *arrays, mode="numpy")(*arrays), slack=10)
    offsets = [x.offset for x in find(loops.Store, loop_tree(f)) if x.value.op == "tanh"]
    channel_strides = [stride(at, index) for at in offsets for index in free_in(at) if index.extent == 32]
    assert channel_strides == [1, 1]


def test_a_symbolic_row_sum_puts_its_lanes_along_the_row(rng):
    """A block of long rows holds one, so lanes across the rows would all be idle but one."""
    x = rng.random(50)
    f = compiled(lambda x: T.tanh(x[:, None] - x).sum(axis=1), x, symbolic=True)
    f(x)
    (vector_loop,) = (loop for loop in find(loops.Loop, loop_tree(f)) if loop.lanes > 1)
    assert (vector_loop.counter.depth, vector_loop.start, type(vector_loop.stop)) == (1, 0, Symbol)


def test_a_recurrent_step_is_one_kernel_divided_by_its_batch(rng):
    def loss(x, U):
        states = sg.scan(lambda item, h: T.tanh(item + h @ U) * T.nnet.sigmoid(h), x, T.zeros_like(x[0]))[0]
        return T.grad(T.sum(states**2), U)

    for batch, width in [(32, 128), (45, 100)]:
        arrays = rng.normal(size=(3, batch, width)), rng.normal(size=(width, width)) / 10
        f = compiled(loss, *arrays)
        assert_same(f(*arrays), run(loss, *arrays, mode="numpy"))
        over_time = [loop for loop in loop_tree(f).body if isinstance(loop, loops.Loop)]
        assert [(len(find(loops.Kernel, x)), len(parallel_kernels(x))) for x in over_time] == [(1, 1), (1, 1)]


@pytest.mark.parametrize(
    ("build", "side"),
    [(lambda a: T.grad(T.sum((a @ a) ** 2), a), 17), (T.linalg.det, 12)],
    ids=["blocks of rows", "a procedure"],
)
def test_two_pages_lie_between_the_scratch_of_two_threads(build, side, rng):
    """Otherwise one core's prefetcher takes the lines that the other is writing."""
    a = rng.normal(size=(4000, side, side)) + 9 * np.eye(side)
    f = compiled(build, a)
    assert_same(f(a), run(build, a, mode="numpy"), 100)
    stores = [x for x in find(loops.Store, loop_tree(f)) if loops.WORKER in atoms(x.offset)]
    assert min(terms_of(x.offset)[loops.WORKER,] * x.buffer.dtype.itemsize for x in stores) > 8192
