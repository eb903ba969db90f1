"""The rarer tensor functions, each against NumPy, SciPy or a plain loop."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import scipy.signal
import scipy.special
import scipy.stats

import symgraph as sg
import symgraph.tensor as T
from tests.helpers import derivative_checker, run

random = np.random.default_rng(0)
A, B, IMAGES = random.normal(size=(3, 5)), random.normal(size=(3, 5, 2)), random.normal(size=(2, 2, 4, 6))
LABELS, UNIT = np.array([3, 0, 3, 5, 1, 0]), np.array([0.1, 0.5, 0.9])
ORDERS = np.array([[2, 0, 1, 4, 3], [0, 1, 2, 3, 4], [4, 3, 0, 1, 2]])


def assert_close(actual, expected):
    if isinstance(actual, list):
        for one, other in zip(actual, expected, strict=True):
            assert_close(one, other)
        return
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


LIKE_NUMPY = {
    "ptp": (lambda m, x: m.ptp(x, axis=1), A),
    "cov": (lambda m, x: [m.cov(x), m.cov(x, rowvar=False, bias=True), m.cov(x[0], x[1]), m.cov(x[0])], A),
    "bincount": (lambda m, x: [m.bincount(x), m.bincount(x, x * 0.5, 9), m.bincount(x[:0])], LABELS),
    "unique": (lambda m, x: list(m.unique(x, True, True, True)), LABELS),
    "unique with NaN": (lambda m, x: [m.unique(x), m.unique(x[:0])], [np.nan, 2, np.nan, 2]),
    "compress": (lambda m, x: m.compress(x[0] > 0, x, 1), A),
    "choose": (lambda m, x: [m.choose(x % 2, [x, 7]), m.choose(x, [x, -x], mode="wrap")], LABELS),
    "searchsorted": (lambda m, x: [m.searchsorted(m.sort(x), x, side) for side in ("left", "right")], LABELS),
    "unravel": (lambda m, x: [*m.unravel_index(x, (2, 3)), *m.unravel_index(x, (2, 3), order="F")], LABELS),
    "ravel": (lambda m, x: m.ravel_multi_index((x, x[::-1]), (4, 5), mode="clip"), LABELS),
    "grids": (lambda m, x: [*m.mgrid[0 : x.shape[0], 1:6:2], *m.ogrid[0:2, 0:1:0.25]], A),
    "bartlett": (lambda m, x: [m.bartlett(x.shape[1]), m.bartlett(1)], A),
}


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_like_numpy(name, mode):
    build, value = LIKE_NUMPY[name]
    assert_close(run(lambda x: build(T, x), value), build(np, np.asarray(value)))


def patches(x, height, width, down, across):
    views = np.lib.stride_tricks.sliding_window_view(x, (height, width), axis=(2, 3))
    return views[:, :, ::down, ::across].reshape(-1, height * width)


def upsampled(x, ratio):
    for axis in (2, 3):
        known = np.arange(x.shape[axis]) * ratio + (ratio - 1) // 2
        x = np.apply_along_axis(lambda v, k=known: np.interp(np.arange(len(k) * ratio), k, v), axis, x)
    return x


RANKED = np.sort(A)
OTHERS = {
    "largest": (lambda x: [T.largest(x, 0, -x), T.smallest(x, 0, -x)], A, [abs(A), -abs(A)]),
    "ceil_intdiv": (lambda x: T.ceil_intdiv(x - 3, 2), LABELS, np.ceil((LABELS - 3) / 2)),
    "xlogy": (lambda x: T.xlogy(x, x * 2), LABELS, scipy.special.xlogy(LABELS, LABELS * 2)),
    "fill": (lambda x: T.fill(x[:, :1], x[0]), A, np.tile(A[0], (3, 1))),
    "topk": (lambda x: [T.topk(x, 2), T.topk(x, -2)], A, [RANKED[:, :-3:-1], RANKED[:, :2]]),
    "argtopk": (lambda x: T.argtopk(x, 1, axis=0), A, A.argmax(0)[None]),
    "inverse_permutation": (T.inverse_permutation, ORDERS, np.argsort(ORDERS)),
    "permute": (lambda x: T.permute_row_elements(x[0], ORDERS), A, A[0][ORDERS]),
    "batched_tensordot": (lambda x: T.batched_tensordot(x, B, 1), A, np.einsum("bi,bij->bj", A, B)),
    "stacks": (
        lambda x: [T.horizontal_stack(x, x), T.vertical_stack(x, x), T.stacklists([[x[0], x[1]]])],
        A,
        [np.hstack([A, A]), np.vstack([A, A]), A[None, :2]],
    ),
    "corrected variance": (lambda x: x.var(1, corrected=True), A, A.var(1)),
    "fill_diagonal": (lambda x: T.fill_diagonal(x, 9, 1), A, np.where(np.eye(3, 5, 1), 9, A)),
    "an item of a shape is set": (lambda x: T.set_subtensor(x.shape[0], 7), A, [7, 5]),
    "arithmetic on a shape": (lambda x: T.zeros(x.shape * 2), A, np.zeros((6, 10))),
    "confusion": (lambda x: T.nnet.confusion_matrix(x, [5, 2, 2]), [5, 5, 2], [[[1, 0], [1, 1]], [2, 5]]),
    "patches": (lambda x: T.nnet.images2neibs(x, (2, 3), (1, 3)), IMAGES, patches(IMAGES, 2, 3, 1, 3)),
    "patches and back": (
        lambda x: T.nnet.neibs2images(T.nnet.images2neibs(x, (2, 3)), (2, 3), x.shape),
        IMAGES,
        IMAGES,
    ),
    "upsampling": (
        lambda x: [T.nnet.bilinear_upsampling(x, ratio) for ratio in (2, 3)],
        IMAGES,
        [upsampled(IMAGES, 2), upsampled(IMAGES, 3)],
    ),
    "plain images": (
        lambda x: T.signal.conv.conv2d(x, A[:2, :2], border_mode="full"),
        A,
        scipy.signal.convolve2d(A, A[:2, :2]),
    ),
    "causal": (
        lambda x: T.nnet.causal_conv1d(x[:, None], UNIT[None, None])[:, 0],
        A,
        [np.convolve(row, UNIT)[:5] for row in A],
    ),
    "separable": (
        lambda x: T.nnet.separable_conv2d(x, IMAGES[:, :1, :2, :2], A[:, :2, None, None], 2),
        IMAGES,
        np.einsum(
            "oc,ncij->noij",
            A[:, :2],
            [[scipy.signal.convolve2d(x[c], IMAGES[c, 0, :2, :2], "valid") for c in (0, 1)] for x in IMAGES],
        ),
    ),
    "sparse blocks": (
        lambda h: T.nnet.sparse_block_dot(IMAGES, h, [1, 0], IMAGES[0, :, 0], [1]),
        A[:2, :4],
        [[A[0, :4] @ IMAGES[1, 1] + A[1, :4] @ IMAGES[0, 1] + IMAGES[0, 1, 0]]],
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_against_a_formula(name, mode):
    build, value, expected = OTHERS[name]
    assert_close(run(build, value), expected)


def test_special_functions_and_their_slopes():
    special = scipy.special
    names = ["erfcx", "erfinv", "erfcinv", "gamma", "j0", "j1", "i0", "i1"]

    def build(x):
        others = [T.tri_gamma(x), T.gammal(2.5, x), T.gammau(2.5, x), T.chi2sf(x, 3), T.jv(0.5, x)]
        return T.stack([getattr(T, name)(x) for name in names] + others)

    lower = special.gammainc(2.5, UNIT) * special.gamma(2.5)
    others = [special.polygamma(1, UNIT), lower, special.gamma(2.5) - lower, scipy.stats.chi2.sf(UNIT, 3)]
    expected = [getattr(special, name)(UNIT) for name in names] + others + [special.jv(0.5, UNIT)]
    assert_close(run(build, UNIT), np.array(expected))
    derivative_checker(build, UNIT)(UNIT)


def test_an_unshared_convolution_has_a_filter_for_each_place(rng):
    filters, padded = rng.normal(size=(4, 2, 3, 1, 2, 3)), np.pad(IMAGES, [(0, 0)] * 3 + [(1, 1)])
    expected = np.zeros((2, 4, 2, 3))
    for o, r, c in np.ndindex(4, 2, 3):
        window = padded[:, o // 2, r : r + 3 : 2, 2 * c : 2 * c + 3]
        expected[:, o, r, c] = (window * filters[o, r, c, 0, ::-1, ::-1]).sum(axis=(1, 2))
    found = run(lambda x, w: T.nnet.unshared_conv2d(x, w, (0, 1), (1, 2), True, (2, 1), 2), IMAGES, filters)
    assert_close(found, expected)


def test_a_hierarchical_softmax_gives_a_distribution_or_its_targets(rng):
    weights = rng.normal(size=(5, 2)), rng.normal(size=2), rng.normal(size=(2, 5, 3)), rng.normal(size=(2, 3))
    whole, picked = run(
        lambda x: [T.nnet.h_softmax(x, 3, 6, 2, 3, *weights, t) for t in (None, [4, 0, 2])], A
    )
    assert_close(whole.reshape(3, 2, 3).sum(2), scipy.special.softmax(A @ weights[0] + weights[1], 1))
    assert_close(picked, whole[[0, 1, 2], [4, 0, 2]])


def test_ctc_sums_over_every_alignment(rng):
    scores, lengths = rng.normal(size=(4, 4, 3)), [4, 3, 2, 2]
    labels = [[1, 1], [2, -1], [-1, -1], [2, 2]]
    chances, totals = scipy.special.softmax(scores, 2), np.zeros(4)
    for example, (row, length) in enumerate(zip(labels, lengths, strict=True)):
        for path in itertools.product(range(3), repeat=length):
            if [k for k, _ in itertools.groupby(path) if k] == [k for k in row if k > 0]:
                totals[example] += chances[range(length), example, path].prod()
    assert_close(np.exp(-run(lambda x: T.nnet.ctc(x, labels, lengths), scores)), totals)
    sg.verify_grad(lambda x: T.nnet.ctc(x, labels, lengths)[:3], [scores], n_tests=1)


def test_the_rarer_draws():
    streams = T.random.RandomStreams(0)
    draws = [streams.truncated_normal((20_000,), 1, 2), streams.poisson((5000,), 3.0)]
    normal, counts, rows = sg.function(
        [], [*draws, streams.shuffle_row_elements(np.tile(range(9), (4, 1)))]
    )()
    assert scipy.stats.kstest(normal, scipy.stats.truncnorm(-2, 2, 1, 2 / 0.8796256610).cdf).pvalue > 0.01
    assert (counts.mean(), counts.var()) == pytest.approx((3, 3), rel=0.06)
    assert (np.sort(rows) == range(9)).all()
    assert len(np.unique(rows, axis=0)) == 4


def test_a_broadcast_pattern_is_checked_by_the_call():
    x = T.dmatrix("x")
    row = T.addbroadcast(x, 0)
    assert (row.broadcastable, T.unbroadcast(row, 0).broadcastable) == ((True, False), (False, False))
    assert T.unbroadcast(row, 0).eval({x: A[:1]}).shape == (1, 5)
    with pytest.raises(ValueError, match="3 != 1"):
        row.eval({x: A})


def test_a_mask_with_a_python_int_widens_no_float():
    x = T.fvector()
    assert ((1 - (x > 0)) * x).dtype == ((2 * (x > 0) - 1) * x).dtype == "float32"
    assert ((x > 0) * 1000).eval({x: [1, -1]}).tolist() == [1000, 0]


def test_owners_tags_and_constant_values():
    x = T.dvector("x")
    y = T.exp(x)
    assert (x.owner, y.owner.inputs, y.owner.outputs, y.owner is y.owner) == (None, [x], [y], True)
    assert not hasattr(y.tag, "test_value")
    x.tag.test_value, x.tag.role, x.unit = [0.0], "input", "metres"
    assert y.tag.test_value.tolist() == [1]
    loaded = pickle.loads(pickle.dumps(y)).owner.inputs[0]
    y.tag = copy.copy(x.tag)
    assert (loaded.tag.role, loaded.unit, y.tag.role) == ("input", "metres", "input")
    assert T.get_scalar_constant_value(T.ones_like(x)) == 1
    with pytest.raises(T.NotScalarConstantError):
        T.get_scalar_constant_value(y)


def test_functions_of_the_language_pickle():
    held = [T.tanh, T.nnet.sigmoid, T.nnet.conv2d, T.nnet.separable_conv2d, T.signal.pool.pool_2d, T.fmatrix]
    assert pickle.loads(pickle.dumps(held)) == held


@pytest.mark.parametrize("through", [lambda x: x, copy.deepcopy], ids=["built", "copied"])
def test_a_clone_of_a_shared_variable_updates_its_storage(through, mode):
    w = sg.shared(np.arange(3.0))
    alias = sg.clone(w, share_inputs=False)
    alias.default_update = alias[::-1] + 1
    w, y = through([w, w * 2 + 0 * alias])
    assert sg.function([], y)().tolist() == [0, 2, 4]
    assert (w.eval().tolist(), w.get_value().tolist()) == ([3, 2, 1], [3, 2, 1])
    sg.function([], y, updates={w: w * 10})()
    assert w.get_value().tolist() == [30, 20, 10]


def test_gradients_of_part_of_a_graph():
    a, b = T.dscalars("ab")
    hidden = a * a
    (in_b,), (in_hidden,) = sg.gradient.subgraph_grad([b], [hidden], cost=hidden * b)
    (in_a,), _ = sg.gradient.subgraph_grad([a], [], start={hidden: in_hidden}, cost=a)
    assert sg.function([a, b], [in_a, in_b])(3, 5) == [31, 9]
    with pytest.raises(TypeError, match="undefined"):
        T.grad(sg.gradient.undefined_grad(hidden), a)


def test_checkpoints_give_every_third_step_and_the_same_gradient():
    def build(x):
        step = lambda item, h: T.tanh(h + item)  # noqa: E731
        whole = sg.scan(step, x, x[0])[0][2::3]
        sparse = sg.scan_checkpoints(step, x, x[0], save_every_N=3)[0]
        return [whole, sparse, T.grad(whole.sum(), x), T.grad(sparse.sum(), x)]

    whole, sparse, slope, sparse_slope = run(build, B.reshape(6, 5))
    assert_close([sparse, sparse_slope], [whole, slope])


@pytest.mark.parametrize("steps", [2, 7])
def test_checkpoints_end_with_a_shorter_block(steps):
    x, count = T.dvector(), sg.shared(0)

    def step(item, h):
        return [h * item + 1, h - item], {count: count + 1}

    (whole, other), _ = sg.scan(step, x, [x[0], None])
    (kept, kept_other), updates = sg.scan_checkpoints(step, x, [x[0], None], save_every_N=3)
    ends = [*range(2, steps - 1, 3), steps - 1]
    f = sg.function(
        [x],
        [whole[ends], other[ends], T.grad(whole[-1], x), kept, kept_other, T.grad(kept[-1], x)],
        updates=updates,
    )
    results = f(np.linspace(0.5, 1.5, steps))
    assert_close(results[3:], results[:3])
    assert count.get_value() == steps
    assert (
        sg.scan_checkpoints(lambda h: 2 * h, None, 1.0, n_steps=steps, save_every_N=3)[0][-1].eval()
        == 2**steps
    )


def test_the_diagonal_of_a_cube_has_all_indices_equal():
    cube = np.zeros((3, 3, 3))
    filled = run(lambda x: T.fill_diagonal(x, 9), cube)
    np.fill_diagonal(cube, 9)
    assert_close(filled, cube)


def test_known_lengths_survive_merging_axes():
    x = T.tensor("float64", shape=(1, 3, None, 2))
    assert T.tensordot(x, T.dtensor4(), 3).type.shape == (1, None)
    assert x.dimshuffle(2, 0, 1, 3).flatten(2).type.shape == (None, 6)


def attention(x, w):
    def step(t, item, h):
        seen = T.tanh(x[: t + 1] @ w).mean(axis=0) * h + item
        return seen, seen[: 1 + t % 2].sum() * item

    (states, others), _ = sg.scan(step, [T.arange(x.shape[0]), x], [x[0], None], varying_shapes=True)
    return states + others


def test_a_loop_whose_shapes_vary_by_step(mode, rng):
    x, w = rng.normal(size=(4, 3)), rng.normal(size=(3, 3))
    h, expected = x[0], []
    for t, item in enumerate(x):
        h = np.tanh(x[: t + 1] @ w).mean(axis=0) * h + item
        expected.append(h + h[: 1 + t % 2].sum() * item)
    assert_close(run(attention, x, w), np.array(expected))
    sg.verify_grad(attention, [x, w], n_tests=1, order=1 if mode == "llvm" else 2)


def test_an_inner_loop_may_have_a_length_for_each_step():
    def collatz(start):
        def step(n):
            return (new := T.switch(n % 2, 3 * n + 1, n // 2)), sg.until(T.eq(new, 1))

        return sg.scan(step, outputs_info=start, n_steps=200)[0].shape[0]

    assert sg.map(collatz, np.array([2, 6, 27]), varying_shapes=True)[0].eval().tolist() == [1, 8, 111]
    growing, _ = sg.map(T.arange, np.array([1, 2]), varying_shapes=True)
    with pytest.raises(ValueError, match=r"step 1 of scan changes a shape from \(1,\) to \(2,\)"):
        growing.eval()
