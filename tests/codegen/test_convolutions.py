"""The forms that a convolution takes in native code, against the NumPy mode's sums in float64."""

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen.algorithms.winograd import products_along
from symgraph_codegen.ir import loops
from tests.export.calling import exported, needs_linker
from tests.helpers import assert_same, compiled, run, tune
from tests.loop_trees import expressions, find, loop_tree, parallel_kernels

# Small tensors take Winograd's algorithm, in several parts, blocks and slabs.
SMALL_WINOGRAD = {
    "min_winograd_work": 0,
    "min_winograd_channels": 1,
    "max_winograd_share": 1e9,
    "winograd_channels": 16,
    "winograd_tiles": 4,
    "winograd_split": (6, 6),
}


@pytest.fixture(autouse=True)
def guarded():
    with sg.config.change_flags(check_memory=True):
        yield


def all_three(**options):
    """A convolution, and its gradients for a given cotangent."""

    def build(x, w, g):
        y = getattr(T.nnet, f"conv{x.ndim - 2}d")(x, w, **options)
        return [y, *T.grad(None, [x, w], known_grads={y: g})]

    return build


def operands(rng, image, filters, dtype="float32", **options):
    x, w = (rng.standard_normal(shape).astype(dtype) for shape in (image, filters))
    shape = run(lambda x, w: getattr(T.nnet, f"conv{x.ndim - 2}d")(x, w, **options).shape, x, w, mode="numpy")
    return [x, w, rng.standard_normal(shape).astype(dtype)]


def winograd_calls(f):
    return sum(x.routine.startswith("conv.winograd") for x in find(loops.NativeCall, loop_tree(f)))


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("width", range(1, 8))
def test_the_products_of_a_tile_are_exact_and_stay_within_each_window(width, stride):
    found, expected = np.zeros((2, width + stride, width, 2))
    for tap, result in np.ndindex(width, 2):
        expected[tap + result * stride, tap, result] = 1
    for pixels, taps, results in products_along(width, stride):
        assert all(0 <= pixel - result * stride < width for pixel in pixels for result in results)
        weights = np.einsum("i,j,k", *([*x.values()] for x in (pixels, taps, results)))
        found[np.ix_([*pixels], [*taps], [*results])] += weights
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((3, 32, 8, 6), (16, 32, 3, 3), {"border_mode": 1, "filter_flip": False}),
        ((5, 74, 9, 8), (70, 37, 3, 3), {"num_groups": 2}),
        ((2, 3, 12, 11), (21, 3, 5, 2), {"subsample": (2, 1), "border_mode": (1, 0)}),
    ],
)
def test_winograd_agrees_with_the_direct_sum_on_any_values(image, filters, options, rng, monkeypatch):
    tune(monkeypatch, **SMALL_WINOGRAD, parallel_work=1)
    build, arrays = all_three(**options), operands(rng, image, filters, **options)
    f, oracle = compiled(build, *arrays), compiled(build, *arrays, mode="numpy")
    with sg.config.change_flags(num_threads=1):
        alone = f(*arrays)
    assert_same(alone, oracle(*arrays), slack=2)
    assert winograd_calls(f) == 3
    with sg.config.change_flags(num_threads=2):
        assert_same(f(*arrays), alone, slack=0)
    for which in range(3):
        for odd, at in [(np.inf, (-1,) * 4), (np.nan, (0, 1, 1, 1)), (-np.inf, (1, 0, 0, 0)), (0, (1,) * 4)]:
            changed = [x.copy() for x in arrays]
            changed[which][at] = odd
            assert_same(f(*changed), oracle(*changed), slack=2)
    # Here the sums of the transforms overflow, and the direct sum does not.
    x, w, g = arrays
    extreme = [np.sign(x) * np.float32(3e38), w * np.float32(1e-9), g * np.float32(1e-9)]
    assert all(np.isfinite(y).all() for y in oracle(*extreme))
    assert_same(f(*extreme), oracle(*extreme), slack=2)


def test_winograd_keeps_pixels_out_of_results_that_do_not_weigh_them(rng, monkeypatch):
    tune(monkeypatch, **SMALL_WINOGRAD)
    options = {"border_mode": 1, "filter_flip": False}
    x, w, g = operands(rng, (2, 16, 9, 9), (16, 16, 3, 3), **options)
    f = compiled(all_three(**options), x, w, g)
    for row, column in np.ndindex(2, 2):  # each place in a tile
        at, near = np.s_[0, :, 4 + row, 4 + column], np.zeros(x.shape, bool)
        near[0, :, 3 + row : 6 + row, 3 + column : 6 + column] = True
        spiked, single = x.copy(), np.zeros_like(g)
        spiked[at], single[at] = 1e30, 1
        result, slopes, _ = f(spiked, w, single)
        np.testing.assert_array_equal(result[~near], f(x, w, g)[0][~near])
        np.testing.assert_array_equal(slopes != 0, near)
        # As in an autoregressive net, the filters hide each pixel from itself and from those before it.
        causal = w * (np.arange(9) < 4).reshape(3, 3)
        result, slopes, _ = f(spiked, causal, single)
        np.testing.assert_array_equal(result[at], f(x, causal, g)[0][at])
        assert not slopes[at].any()


def filter_gradient(x, w, g):
    return all_three(border_mode=1, filter_flip=False)(x, w, g)[2]


def assert_each_tap_is_accurate(f, x, w, g):
    """The error is a few ulp of the sum of the tap's own terms, which are all positive."""
    expected = run(filter_gradient, *(a.astype("float64") for a in (x, w, g)), mode="numpy")
    np.testing.assert_allclose(f(x, w, g), expected, rtol=2e-6, atol=0)


def test_winograd_keeps_outliers_out_of_the_gradients_of_taps_that_miss_them(rng, monkeypatch):
    tune(monkeypatch, **SMALL_WINOGRAD)
    x, w, g = map(np.abs, operands(rng, (2, 19, 6, 6), (16, 19, 3, 3), border_mode=1))
    f = compiled(filter_gradient, x, w, g)
    for which, scale in [(0, 1e4), (0, 1e8), (2, 1e4), (2, 1e8)]:
        for row, column in [(0, 0), (5, 5), (0, 3), (2, 5)]:
            changed = [x.copy(), w, g.copy()]
            changed[which][1, :, row, column] *= scale
            assert_each_tap_is_accurate(f, *changed)
    corners = x.copy()
    corners[0, 18, [0, 5], [0, 5]] = 1e8  # only two taps of a window miss both
    assert_each_tap_is_accurate(f, corners, w, g)
    x[0, 0, 2, 2], g[0, :, 2, 2] = 1e8, 0  # only one misses this
    assert_each_tap_is_accurate(f, x, w, g)
    assert winograd_calls(f) == 1


@pytest.mark.parametrize("height", [1, 2])
def test_winograd_gives_no_gradient_to_taps_that_meet_only_padding_or_zeros(height, rng, monkeypatch):
    tune(monkeypatch, **SMALL_WINOGRAD)
    x, w, g = map(np.abs, operands(rng, (2, 16, height, 12), (16, 16, 3, 3), border_mode=1))
    x[:, :, :-1] = 0
    f = compiled(filter_gradient, x, w, g)
    assert_each_tap_is_accurate(f, x, w, g)
    assert winograd_calls(f) == 1 and not f(x, w, g)[:, :, 0].any()


def test_the_gradient_of_filters_on_sparse_data_is_accurate(rng, monkeypatch):
    tune(monkeypatch, **SMALL_WINOGRAD)
    x, w, g = map(np.abs, operands(rng, (2, 19, 6, 6), (16, 19, 3, 3), border_mode=1))
    f = compiled(filter_gradient, x, w, g)
    for in_image, in_result in [(0.01, 1), (1, 0.01), (0.1, 0.1), (0, 1)]:
        assert_each_tap_is_accurate(
            f, x * (rng.random(x.shape) < in_image), w, g * (rng.random(g.shape) < in_result)
        )


def test_ordinary_gradients_of_filters_are_not_done_again(rng, monkeypatch):
    tune(monkeypatch, min_winograd_work=0)
    x, w, g = operands(rng, (2, 64, 12, 12), (64, 64, 3, 3), border_mode=1)  # one block
    f = compiled(filter_gradient, x, w, g)
    rectified, masked = np.maximum(x, 0), g * (rng.random(g.shape) < 0.5)
    rectified[:, 1] = masked[:, 2] = 0  # dead units
    for image, slopes in [(x, g), (rectified, masked)]:
        poisoned = image.copy()
        poisoned[:, 0] = np.nan  # so the block takes the plain sum, which rounds differently
        assert np.mean(f(image, w, slopes)[:, 1:] != f(poisoned, w, slopes)[:, 1:]) > 0.5


def test_winograd_takes_symbolic_sizes(rng, monkeypatch):
    tune(monkeypatch, **SMALL_WINOGRAD)
    build, x, w, g = all_three(border_mode=1), T.ftensor4(), T.ftensor4(), T.ftensor4()
    f = sg.function([sg.In(x, symbolic_axes=[0, 2, 3]), w, sg.In(g, symbolic_axes=[0, 2, 3])], build(x, w, g))
    for batch, height, width in [(3, 7, 4), (0, 5, 5), (2, 2, 3), (7, 6, 9)]:
        arrays = operands(rng, (batch, 16, height, width), (32, 16, 3, 3), border_mode=1)
        assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=2)
        assert winograd_calls(f) == 3


def test_a_layer_of_a_residual_net_takes_winograd_and_reads_its_filters_in_place(rng):
    x, w, _ = operands(rng, (1, 256, 14, 14), (256, 256, 3, 3), border_mode=1)
    f = compiled(lambda x, w: T.nnet.conv2d(x, w, border_mode=1), x, w)
    f(x, w)
    assert winograd_calls(f) == 1
    assert all(x.source.buffer.size != w.size for x in find(loops.Transpose, loop_tree(f)))


# Small tensors get vectors along their rows, in several patches.
SMALL_PLANES = {"min_planar_work": 0, "planar_patch": 40, "narrow_matmul": 99, "narrow_convolution_cost": 1e9}


def planar_calls(f):
    return sum(
        x.routine.split(".")[1] in ("results", "filters") for x in find(loops.NativeCall, loop_tree(f))
    )


@pytest.mark.parametrize(
    ("image", "filters", "dtype", "options"),
    [
        ((2, 31, 7, 21), (7, 31, 3, 3), "float32", {"border_mode": (1, 0)}),  # over one slab of depth
        ((2, 6, 130), (4, 3, 4), "float64", {"num_groups": 2, "filter_dilation": 3}),
        ((2, 2, 3, 4, 6), (2, 2, 2, 3, 2), "float32", {"filter_flip": False}),
    ],
)
def test_planar_convolutions_agree_with_the_plain_sum_on_any_values(
    image, filters, dtype, options, rng, monkeypatch
):
    tune(monkeypatch, **SMALL_PLANES, parallel_work=1)
    build, arrays = all_three(**options), operands(rng, image, filters, dtype, **options)
    arrays[2][..., -1] = -0.0  # the padding has this value too, but these must give NaN with an infinite tap
    f, oracle = compiled(build, *arrays), compiled(build, *arrays, mode="numpy")
    assert_same(f(*arrays), oracle(*arrays), slack=2)
    assert planar_calls(f) == 3
    for which, corner in np.ndindex(3, 2):
        changed = [x.copy() for x in arrays]
        changed[which].flat[-corner] = np.inf
        assert_same(f(*changed), oracle(*changed), slack=2)


def test_planar_convolutions_take_symbolic_sizes(rng, monkeypatch):
    tune(monkeypatch, **SMALL_PLANES)
    build, x, w, g = all_three(border_mode=1), T.ftensor4(), T.ftensor4(), T.ftensor4()
    f = sg.function([sg.In(x, symbolic_axes=[0, 2, 3]), w, sg.In(g, symbolic_axes=[0, 2, 3])], build(x, w, g))
    for batch, height, width in [(3, 7, 16), (0, 5, 23), (2, 2, 131)]:
        arrays = operands(rng, (batch, 2, height, width), (3, 2, 3, 3), border_mode=1)
        assert_same(f(*arrays), run(build, *arrays, mode="numpy"), slack=2)
        assert planar_calls(f) == 3


def test_few_filters_read_a_planar_image_in_place(rng):
    x, w, _ = operands(rng, (8, 8, 48, 48), (3, 8, 3, 3))
    f = compiled(T.nnet.conv2d, x, w)
    f(x, w)
    assert planar_calls(f) == 1 and f.stats.scratch_bytes < x.nbytes / 2


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((2, 19, 6, 7), (19, 1, 3, 2), {"border_mode": 1, "filter_dilation": (1, 2)}),
        ((2, 9, 12), (9, 1, 3), {"subsample": 2}),
    ],
)
def test_depthwise_convolutions_agree_with_the_plain_sum_on_any_values(
    image, filters, options, rng, monkeypatch
):
    tune(monkeypatch, min_planar_work=0, convolves_by_procedures=False)
    options = options | {"num_groups": image[1]}
    build, arrays = all_three(**options), operands(rng, image, filters, **options)
    f, oracle = compiled(build, *arrays), compiled(build, *arrays, mode="numpy")
    for which, corner in np.ndindex(3, 2):
        changed = [x.copy() for x in arrays]
        changed[which].flat[-corner] = np.inf
        assert_same(f(*changed), oracle(*changed), slack=2)


def test_a_separable_block_and_its_gradients_keep_only_a_few_images(rng):
    def slopes(x, wide, taps, narrow):
        h = T.nnet.conv2d(T.tanh(T.nnet.conv2d(x, wide)), taps, border_mode=1, num_groups=64)
        return T.grad(T.sum(T.nnet.conv2d(T.nnet.relu(h), narrow) ** 2), [wide, taps, narrow])

    shapes = [(128, 16, 8, 8), (64, 16, 1, 1), (64, 1, 3, 3), (16, 64, 1, 1)]
    arrays = [rng.standard_normal(shape, "float32") / 4 for shape in shapes]
    with sg.config.change_flags(num_threads=2):
        f = compiled(slopes, *arrays)
        assert_same(f(*arrays), run(slopes, *arrays, mode="numpy"), slack=8)
    assert f.stats.scratch_bytes < 4 * arrays[0].nbytes  # the size of one wide tensor


@needs_linker
def test_convolutions_that_call_routines_are_exported(rng, monkeypatch, tmp_path):
    tune(monkeypatch, **SMALL_PLANES, min_winograd_work=0)
    x, wide, narrow = T.ftensor4(), *(rng.standard_normal((n, 16, 3, 3), "float32") for n in (16, 2))
    y = T.nnet.conv2d(T.nnet.conv2d(x, wide), narrow)
    f, images = (
        sg.function([sg.In(x, symbolic_axes=[0])], [y]),
        rng.standard_normal((5, 16, 12, 12), "float32"),
    )
    library = exported(tmp_path, f, images[:2])
    assert_same(library(images, threads=2), f(images))
    assert winograd_calls(f) == planar_calls(f) == 1


def test_the_gradient_of_a_normalisation_keeps_one_mask_for_its_activation(rng):
    def slopes(x):
        h = x - x.mean((0, 2), keepdims=True)
        return T.grad(T.nnet.relu(h / T.sqrt((h * h).mean((0, 2), keepdims=True))).sum(), x)

    x = rng.standard_normal((64, 20, 100))
    f = compiled(slopes, x)
    assert_same(f(x), run(slopes, x, mode="numpy"), slack=100)
    assert not any(x.op == "or" and len(x.free) > 1 for x in expressions(loop_tree(f)))


def test_the_gradient_of_a_pooling_is_one_kernel_that_keeps_one_image(rng):
    def slopes(x):
        y = T.signal.pool.pool_2d(T.tanh(x.transpose(0, 3, 1, 2)), 3, True, 2, 1)
        return T.grad(T.sum(y * y), x)

    x = rng.standard_normal((64, 20, 20, 16), "float32")
    with sg.config.change_flags(num_threads=2):
        f = compiled(slopes, x)
        assert_same(f(x), run(slopes, x, mode="numpy"), slack=2)
    assert len(parallel_kernels(loop_tree(f))) == 1 and f.stats.scratch_bytes < x.nbytes / 2
    assert not any(x.op == "read" and x.dtype.bits == 64 for x in expressions(loop_tree(f)))
