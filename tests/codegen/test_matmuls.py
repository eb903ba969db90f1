"""The microkernel's edges and nested loops, copies that transpose, and attention in linear memory."""

from types import SimpleNamespace

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen import target
from symgraph_codegen.backends.llvm.builder import Value
from symgraph_codegen.backends.llvm.transposing import transposed
from symgraph_codegen.dtypes import FLOAT32, FLOAT64
from symgraph_codegen.ir import loops, sizes
from tests.helpers import assert_matches_oracle, assert_same, compiled, like, run, tune
from tests.loop_trees import find, loop_tree, parallel_kernels


@pytest.fixture
def guarded():
    with sg.config.change_flags(check_memory=True):
        yield


def random(rng, *shapes, dtype="float32"):
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def test_every_count_of_rows_fills_its_bands(rng, guarded):
    (w,) = random(rng, (300, 37))
    x = T.fmatrix()
    f = sg.function([sg.In(x, symbolic_axes=[0])], x @ w)
    for rows in [*range(21), 97]:
        (given,) = random(rng, (rows, 300))
        assert_same(f(given), (given.astype("float64") @ w).astype("float32"), slack=4)
    assert find(loops.Matmul, loop_tree(f))


def test_a_few_rows_by_an_operand_that_exceeds_the_cache(rng, guarded):
    (w,), x = random(rng, (600, 501)), T.fmatrix()
    f = sg.function([sg.In(x, symbolic_axes={0: 8})], x @ sg.shared(w))
    for rows in range(1, 20):
        (given,) = random(rng, (rows, 600))
        assert_same(f(given), (given.astype("float64") @ w).astype("float32"), slack=8)


@pytest.mark.parametrize(("dtype", "counts"), [("float32", (17, 20)), ("float64", (9, 10))])
def test_a_tile_may_end_in_half_a_vector(rng, guarded, dtype, counts):
    def build(x, *weights):
        return [y for w in weights for y in (x @ w[:300], x.T @ w[:131], x @ w.reshape((-1, 600))[:, :300].T)]

    arrays = random(rng, (131, 300), *((600, count) for count in counts), dtype=dtype)
    f = compiled(build, *arrays)
    assert_same(f(*arrays), [x.astype(dtype) for x in build(*(x.astype("float64") for x in arrays))], slack=4)
    if target.host().vector_bytes == 32:
        assert {x.microkernel.columns for x in find(loops.Matmul, loop_tree(f))} == {counts[-1]}


@pytest.mark.parametrize("mode", ["llvm", "numba"])
def test_the_first_block_of_a_chunk_starts_its_partial_result(rng, monkeypatch, mode):
    monkeypatch.setattr("numba.config.DISABLE_JIT", True)
    x, w = random(rng, (128, 784), (784, 20))
    f = compiled(lambda x, w: x @ w, x, w, mode=mode)
    assert_same(f(x, w), (x.astype("float64") @ w).astype("float32"), slack=4)
    assert_same(f(2 * x, w), (2 * x.astype("float64") @ w).astype("float32"), slack=4)
    if mode == "llvm":
        kernel = parallel_kernels(loop_tree(f))[0]
        assert not find(loops.Store, kernel) and find(loops.Matmul, kernel)[0].accumulate != 0


def test_every_count_of_columns_is_stored(rng, guarded):
    x, w = T.dmatrix(), T.dmatrix()
    f = sg.function([x, sg.In(w, symbolic_axes=[1])], x @ w)
    for columns in range(2, 35):
        left, right = random(rng, (23, 300), (300, columns), dtype="float64")
        assert_same(f(left, right), left @ right, slack=4)


@pytest.mark.parametrize(("dtype", "symbolic"), [("float32", False), ("float64", True)])
def test_the_blocks_of_a_matmul_share_its_panels(dtype, symbolic, rng, guarded):
    def build(x, w, v):
        return [x @ w, x @ v.T, x.T @ x[:, :270], x @ w[:, ::2]]

    arrays = random(rng, (401, 299), (299, 171), (171, 299), dtype=dtype)
    f = compiled(build, *arrays, symbolic=symbolic)
    for given in [arrays, *([random(rng, (5, 0), (0, 3), (2, 0), dtype=dtype)] if symbolic else [])]:
        assert_same(f(*given), [x.astype(dtype) for x in build(*(x.astype(float) for x in given))], slack=8)
    assert sum(matmul.is_packed for matmul in find(loops.Matmul, loop_tree(f))) == 4


def test_a_loop_packs_its_weights_once_unless_it_changes_them(rng, guarded):
    def build(h, fixed, changing):
        def step(h, w):
            return T.tanh(h @ fixed / 16 + h @ w / 16), w * 0.9

        return sg.scan(step, outputs_info=[h, changing], n_steps=9)[0][0][-1]

    arrays = random(rng, (20, 260), (260, 260), (260, 260))
    f = compiled(build, *arrays)
    assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=100)
    tree = loop_tree(f)
    assert sorted(matmul.is_packed for matmul in find(loops.Matmul, tree)) == [False, True]
    assert not any(find(loops.Pack, x) for x in tree.body if isinstance(x, loops.Loop))


@pytest.mark.parametrize(
    ("image", "filters", "options", "symbolic"),
    [
        ((5, 17, 23, 21), (19, 17, 3, 3), {"border_mode": 1}, False),  # over one window of rows and of depth
        ((9, 3, 15, 14), (20, 3, 5, 4), {"subsample": 2}, True),
        ((2, 36, 8, 7), (26, 18, 2, 3), {"num_groups": 2, "filter_dilation": 2}, False),
        ((3, 130, 4, 5), (137, 130, 3, 2), {"border_mode": 1, "subsample": (1, 2)}, False),  # by columns
        ((2, 16, 4, 5, 6), (9, 16, 2, 3, 2), {"filter_dilation": (1, 1, 2)}, False),  # more loops than levels
    ],
)
def test_a_convolution_and_its_gradients_are_nested_matmuls(
    image, filters, options, symbolic, rng, guarded, monkeypatch
):
    tune(monkeypatch, convolves_by_procedures=False)

    def build(x, w):
        y = (T.nnet.conv2d if x.ndim == 4 else T.nnet.conv3d)(x, w, **options)
        return [y, *T.grad(T.sum(y * y), [x, w])]

    arrays = random(rng, image, filters)
    f = compiled(build, *arrays, symbolic=symbolic)
    assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=8)
    assert sum(matmul.is_nested for matmul in find(loops.Matmul, loop_tree(f))) == 3


def test_large_filters_are_rearranged_a_block_at_a_time(rng):
    def build(x, w):
        return T.nnet.conv2d(x, w, border_mode=1, filter_flip=False)

    x, w = random(rng, (1, 70, 5, 5), (500, 70, 3, 3))
    with sg.config.change_flags(num_threads=2):
        f = compiled(build, x, w)
        assert_same(f(x, w), run(build, x, w, mode="numpy"), slack=8)
    assert f.stats.scratch_bytes < w.nbytes / 2 and find(loops.Transpose, loop_tree(f))


def test_an_update_of_filters_reads_their_gradient_from_a_transposed_copy(rng):
    x, start = random(rng, (2, 40, 6, 6), (70, 40, 3, 3))
    found = []
    for mode in ("numpy", None):
        w = sg.shared(start)
        gradient = T.grad(T.sum(T.nnet.conv2d(x, w, filter_flip=False) ** 2), w)
        (step := sg.function([], updates={w: w - gradient / (1000 + abs(gradient))}, mode=mode))()
        found.append(w.get_value())
    assert_same(found[1], found[0], slack=4)
    assert len(find(loops.Transpose, loop_tree(step))) >= 2  # of the filters, and of their gradient


@pytest.mark.parametrize(("dtype", "symbolic"), [("float32", False), ("float64", True)])
def test_copies_that_transpose(dtype, symbolic, rng, guarded):
    def build(matrix, array):
        return [
            matrix.T,
            array.transpose(2, 3, 1, 0),
            array.transpose(0, 2, 3, 1),
            array.transpose(3, 2, 0, 1),
        ]

    arrays = random(rng, (261, 300), (19, 41, 5, 13), dtype=dtype)
    f = compiled(build, *arrays, symbolic=symbolic)
    others = [random(rng, (1, 3), (2, 0, 9, 3), dtype=dtype)] if symbolic else []
    for given in [arrays, *others]:
        for found, expected in zip(f(*given), build(*given), strict=True):
            np.testing.assert_array_equal(found, expected)
    assert len(find(loops.Transpose, loop_tree(f))) >= 3


@pytest.mark.parametrize(("dtype", "side"), [(FLOAT32, 4), (FLOAT32, 16), (FLOAT64, 2), (FLOAT64, 8)])
def test_a_square_of_registers_is_transposed_at_other_vector_widths(dtype, side):
    """A lane here is its position in the square."""

    def shuffle(a, b, picks):
        return Value([(a.ref + b.ref)[n] for n in picks], dtype, side)

    square = np.arange(side * side).reshape(side, side)
    rows = transposed(SimpleNamespace(shuffle=shuffle), [Value(row, dtype, side) for row in square.tolist()])
    assert [row.ref for row in rows] == square.T.tolist()


def plain_attention(q, k, v):
    return T.nnet.softmax(q @ T.swapaxes(k, -1, -2)) @ v


def masked_attention(q, k, v):
    return T.nnet.attention(q, k, v, v[..., :1, None, :, 0] < 1, causal=True)


def with_gradients(attention):
    def build(*inputs):
        y = attention(*inputs)
        return [y, *T.grad(T.sum(y * y), list(inputs))]

    return build


def with_loss(attention):
    def build(*inputs):
        loss = T.sum(attention(*inputs) ** 2)
        return [loss, *T.grad(loss, list(inputs))]

    return build


@pytest.mark.parametrize(
    ("build", "shape", "symbolic"),
    [
        (with_gradients(plain_attention), (16384, 64), False),
        (with_gradients(plain_attention), (16384, 64), True),
        (with_gradients(masked_attention), (1, 8, 16384, 64), True),
        (with_loss(masked_attention), (2, 12, 16384, 64), False),
    ],
)
def test_attention_over_16384_positions_needs_under_64_mb(build, shape, symbolic):
    arrays = [np.broadcast_to(np.float32(0), shape)] * 3
    inputs = [like(x) for x in arrays]
    options = [sg.In(x, symbolic_axes=[-2] if symbolic else []) for x in inputs]
    f = sg.function(options, build(*inputs))
    f._program._compile(f._program._arrays(arrays))
    assert sizes.replace(sum(loop_tree(f).slots), lambda x: 64 if x is loops.THREADS else 16384) < 64e6


@pytest.mark.parametrize(("partials", "symbolic"), [(1 << 18, False), (1000, True)])
def test_several_kernels_take_one_head_at_a_time(partials, symbolic, rng, monkeypatch, guarded):
    limits = {"max_item_elements": 1000, "max_partial_elements": partials, "min_item_run_bytes": 0}
    small = target.host().tuned(**limits, max_streamed_bytes=1000, min_streaming_threads=2)
    monkeypatch.setattr(target, "host", lambda: small)
    arrays = random(rng, (2, 3, 170, 10), *[(2, 3, 181, 10)] * 2)
    build, inputs = with_loss(masked_attention), [like(x) for x in arrays]
    f = sg.function([sg.In(x, symbolic_axes=[-2] if symbolic else []) for x in inputs], build(*inputs))
    with sg.config.change_flags(num_threads=3):
        assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=10)
    assert find(loops.ItemsLoop, loop_tree(f))


def test_scratch_is_not_shared_between_one_head_and_all_heads(rng):
    """Here the scores of one head are as many as the results of all heads."""

    def build(q, k, v):
        return T.tanh(T.swapaxes(plain_attention(q, k, v), 1, 2))

    assert_matches_oracle(build, *random(rng, *[(5, 4, 64, 16)] * 3), slack=10)


def test_scratch_is_not_shared_between_a_padded_block_and_a_plain_one(rng, guarded):
    """The sorted rows are in C order. The others are turned, and need more room."""

    def build(x, w):
        p = T.nnet.softmax(T.sort(T.sin(x @ w), 1))
        return T.nnet.softmax(T.sin(T.cumsum(T.nnet.softmax(p * x[:, :1]), 1))).max(1)

    with sg.config.change_flags(num_threads=1):
        assert_matches_oracle(build, *random(rng, (8192, 32), (32, 6)), slack=10)


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_matmul_over_batch_and_time_fuses_with_its_neighbours(symbolic, rng, guarded):
    def build(x, places, up, bias, down):
        h = x + places
        h = (h - h.mean(-1, keepdims=True)) / h.std(-1, keepdims=True)
        loss = T.sum((h + T.tanh(h @ up / 8 + bias) @ down) ** 2)
        return [loss, T.grad(loss, bias)]

    arrays = random(rng, (7, 90, 48), (90, 48), (48, 96), (96,), (96, 48))
    inputs = [like(x) for x in arrays]
    options = [sg.In(inputs[0], symbolic_axes=[0] if symbolic else []), *inputs[1:]]
    f = sg.function(options, build(*inputs))
    assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=20)
    sweeps = [x for x in parallel_kernels(loop_tree(f)) if not find(loops.Pack, x)]
    assert len(sweeps) == 1 and len(find(loops.Matmul, sweeps[0])) >= 3


def test_labels_and_a_causal_mask_leave_no_row_to_hide(rng):
    """So the gradient of the weights needs no masked copy of its operand."""

    def build(x, w, labels):
        h = x @ w
        scores = T.nnet.attention(h, h, h, causal=True).reshape((-1, 7))
        return T.grad(T.nnet.categorical_crossentropy(T.nnet.softmax(scores), labels).mean(), w)

    arrays = [*random(rng, (2, 5, 7), (7, 7)), rng.integers(7, size=10)]
    f = compiled(build, *arrays)
    assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=20)
    stages = f._program.executables[-1].compilation.program.stages
    assert not [x for x in stages if x.dtype.name == "bool" and x.combine]


def test_a_lookup_that_leaves_rows_out_still_hides_them():
    x, w = T.dmatrix(), T.dmatrix()
    scores = T.nnet.log_softmax(x @ w)
    gradients = [T.grad(scores[rows, [0, 1]].sum(), w) for rows in (T.arange(2), T.arange(1))]
    found = sg.function([x, w], gradients)([[1, 2], [3, 4], [np.nan, 0]], np.eye(2))
    assert np.isfinite(found).all()


@pytest.mark.parametrize(
    ("attention", "key_heads", "symbolic"), [(masked_attention, 3, False), (plain_attention, 1, True)]
)
def test_long_attention_takes_one_head_at_a_time(attention, key_heads, symbolic, rng, monkeypatch, guarded):
    small = target.host().tuned(max_item_elements=1000, max_partial_elements=1000, max_block_bytes=100_000)
    monkeypatch.setattr(target, "host", lambda: small)
    arrays = random(rng, (2, 3, 170, 10), *[(2, key_heads, 181, 10)] * 2)
    assert_matches_oracle(with_gradients(attention), *arrays, symbolic=symbolic, slack=10)


def test_thin_matmuls_are_plain_reductions_and_others_call_the_microkernel(rng):
    def build(x, *weights):
        return [x @ w for w in weights]

    arrays = random(rng, (300, 200), (200, 2), (200, 24))
    f = compiled(build, *arrays)
    assert_same(f(*arrays), build(*arrays), slack=8)
    assert [matmul.extents[1] for matmul in find(loops.Matmul, loop_tree(f))] == [24]


def test_a_gated_cell_stores_its_cotangent_once_and_no_mask(rng):
    def build(xs, h, w, u):
        def step(x, h):
            gates = x @ w + h @ u
            return T.nnet.sigmoid(gates[:, :3]) * T.tanh(gates[:, 3:])

        return T.grad(T.sum(sg.scan(step, [xs], [h])[0] ** 2), [w, u])

    arrays = random(rng, (5, 4, 2), (4, 3), (2, 6), (3, 6))
    f = compiled(build, *arrays)
    assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=8)
    backward = f._program.executables[-1].compilation.program.loops[-1]
    assert [history.shape for history in backward.writes] == [(5, 4, 6)]


def test_the_gradient_of_one_third_of_a_product_multiplies_that_third(rng):
    def build(x, w):
        q, k = (T.transpose((x @ w).reshape((6, 50, 3, 2, 16)), (2, 0, 3, 1, 4))[i] for i in (0, -1))
        return T.grad(T.sum(T.sin(q * k / 70)), [x, w])

    arrays = random(rng, (6, 50, 70), (70, 96))
    f = compiled(build, *arrays)
    assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=20)
    sums = [x for x in f._program.executables[-1].compilation.program.stages if x.combine == "add"]
    assert sum(96 in [loop.extent for loop in x.loops] for x in sums) == 1  # the product itself


def test_attention_over_a_short_batch_is_one_kernel(rng):
    arrays = random(rng, *[(5, 4, 100, 24)] * 3)
    f = compiled(plain_attention, *arrays)
    assert_same(f(*arrays), run(plain_attention, *arrays, mode="numpy"), slack=10)
    assert f.stats.kernels == 1


def test_matmuls_that_read_the_same_rows_share_a_kernel(rng):
    arrays = random(rng, (500, 40), (40, 30), (40, 50))
    f = compiled(lambda x, v, w: [x @ v, x @ w], *arrays)
    assert_same(f(*arrays), [arrays[0] @ w for w in arrays[1:]], slack=8)
    assert f.stats.kernels == 1


@pytest.mark.parametrize(("n", "products"), [(600, 1), (1500, 2)])
def test_a_deep_product_that_fits_the_cache_is_not_streamed_twice(n, products, rng):
    def build(x, y):
        scores = x @ y.T / 72
        return T.grad((T.logsumexp(scores, axis=0) + T.logsumexp(scores, axis=1)).sum(), x)

    arrays = random(rng, (n, 72), (n, 72))
    f = compiled(build, *arrays)
    assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=20)
    assert sum(x.extents[1:] == (n, 72) for x in find(loops.Matmul, loop_tree(f))) == products


def test_the_gradient_of_a_label_for_each_row_is_not_stored(rng):
    def build(x, labels, weights):
        rows, square = T.arange(x.shape[0]), x[:, :300]
        picked = x[rows, labels] + square.T[rows, labels % 300] * square.diagonal()
        marked = T.set_subtensor(T.ones_like(x)[rows[:-1], labels[1:]], 3)
        return [T.grad((weights * picked).sum(), x) + T.sin(x), (marked * x).sum(axis=0)]

    arrays = [*random(rng, (300, 333)), rng.integers(-333, 333, 300), *random(rng, (300,))]
    arrays[2][:2] = np.inf, np.nan
    f = compiled(build, *arrays)
    with np.errstate(invalid="ignore"):
        assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=8)
    arrays[1][7] = 333
    with pytest.raises(IndexError):
        f(*arrays)
    g = compiled(
        lambda x, labels: T.grad(T.sin(x)[T.arange(300), labels].sum() + (x * x).sum(), x), *arrays[:2]
    )
    g(arrays[0], arrays[1] % 333)
    assert g.stats.scratch_bytes < arrays[0].size


def test_a_product_whose_thirds_are_all_read_masks_no_row(rng):
    def build(x, w):
        parts = (x @ w).reshape((6, 50, 3, 32))
        return T.grad((parts[:, :, 0] * T.sin(parts[:, :, 1]) * parts[:, :, 2]).sum(), w)

    arrays = random(rng, (300, 20), (20, 96))
    f = compiled(build, *arrays)
    assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=40)
    assert not any(
        x.dtype.name == "bool" for x in f._program.executables[-1].compilation.program.stages if x.combine
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_skipping_the_zeros_of_a_triangle_changes_no_result(dtype, rng, guarded):
    def build(a, narrow, wide):
        return [a @ narrow, a.T @ narrow, a @ wide.T, a.T @ wide.T]  # the wide operand is packed beforehand

    full, narrow, wide = random(rng, (301, 301), (301, 37), (140, 301), dtype=dtype)
    f = compiled(build, full, narrow, wide)
    stray, hidden_nan = np.tril(full), np.triu(full)
    stray[40, 200], hidden_nan[290, 3] = 1, np.nan
    bands = [np.triu(np.tril(full, 20), -3), np.tril(full, -270), np.triu(full, 1), 0 * full]
    spoilt = narrow.copy(), wide.copy()
    spoilt[0][300, 36], spoilt[1][139, 0], spoilt[1][0, 255] = np.inf, np.nan, -np.inf
    cases = [(a, narrow, wide) for a in (full, np.tril(full), stray, hidden_nan, *bands)]
    for arrays in [*cases, (np.tril(full), *spoilt)]:
        with np.errstate(invalid="ignore"):
            expected = [x.astype(dtype) for x in build(*(x.astype("float64") for x in arrays))]
        assert_same(f(*arrays), expected, slack=8)
    matmuls = find(loops.Matmul, loop_tree(f))
    assert all(x.may_be_triangular for x in matmuls) and {x.is_packed for x in matmuls} == {False, True}


def test_the_gradient_of_transposed_weights_is_not_transposed_again(rng):
    def build(x, w, q, k):
        return T.grad(T.sin(x @ w.T).sum() + T.sin(q @ k.mT).sum(), [w, k])

    arrays = random(rng, (90, 70), (80, 70), (3, 50, 40), (3, 60, 40))
    f = compiled(build, *arrays)
    assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=200)
    assert not find(loops.Transpose, loop_tree(f))
