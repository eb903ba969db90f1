"""The plans that the cost model chooses, checked by counting, and their results."""

import re
from itertools import pairwise

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen import target
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.sizes import estimate, lookups_in
from symgraph_codegen.passes.nest_cost import Access, Kind, Operations, Profile, fastest
from tests.helpers import assert_same, compiled
from tests.loop_trees import expressions, find, loop_tree, parallel_kernels

ZEN3 = target.Target("x86_64-unknown-linux-gnu", "znver3", "+avx2,+fma")
SKYLAKE = target.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+fma,+avx512bw")


def checked(build, *arrays, **options):
    """The loop tree of a function whose results agree with NumPy's."""
    f = compiled(build, *arrays, **options)
    assert_same(f(*arrays), compiled(build, *arrays, mode="numpy")(*arrays), slack=10)
    return f, loop_tree(f)


def vector_axes(tree, op):
    """The lengths of the axes that vectors run along, in the loops that compute `op`."""
    vector_loops = [x for x in find(loops.Loop, tree) if x.lanes > 1]
    return {estimate(x.counter.extent) for x in vector_loops if op in (y.op for y in expressions(x))}


@pytest.mark.parametrize("machine", [ZEN3, SKYLAKE])
def test_the_vector_axis_of_a_row_sum_follows_the_length_of_a_row(machine):
    def row_sums(width):
        accesses = (Access(Kind.LOAD, (width, 1), 4), 1), (Access(Kind.COMBINE, (1, 0), 4), 1)
        lanes = machine.vector_bytes // 4
        return fastest(Profile((256, width), 0, lanes, (Operations(0b11, 20, 0),), accesses), machine)

    assert [row_sums(width).vector for width in (2, 3, 64, 500)] == [0, 0, 1, 1]
    each = [row_sums(width).cycles / width for width in range(2, 130)]
    assert max(max(a / b, b / a) for a, b in pairwise(each)) < 2


def test_a_vector_never_stores_two_lanes_to_one_element():
    accesses = (Access(Kind.LOAD, (1, 0), 4), 1), (Access(Kind.STORE, (None, 1), 4), 1)
    assert fastest(Profile((1000, 2), 0, 8, (Operations(0b11, 50, 0),), accesses), ZEN3).vector != 0


@pytest.mark.parametrize(("components", "symbolic"), [(3, False), (5, True)])
def test_a_mixture_is_vectorised_along_its_data(components, symbolic, rng):
    def density(x, means):
        total = T.logsumexp(-((x[:, None] - means) ** 2), axis=1).sum()
        return [total, T.grad(total, means)]

    x, means = rng.standard_normal(2001), rng.standard_normal(components)
    given = sg.In(data := T.dvector(), symbolic_axes=[0] if symbolic else [])
    f = sg.function([given], density(data, sg.shared(means)))
    assert_same(f(x), compiled(density, x, means, mode="numpy")(x, means), slack=10)
    assert min(vector_axes(loop_tree(f), "exp")) >= 2001


@pytest.mark.parametrize("d", [5, 9])
def test_distances_are_vectorised_along_the_points(d, rng):
    def slopes(x):
        return T.grad(T.exp(-((x[:, None] - x) ** 2).sum(2)).sum(), x)

    _, tree = checked(slopes, rng.standard_normal((403, d), "float32") / 3)
    assert min(vector_axes(parallel_kernels(tree)[0], "sub")) >= 403


def test_sliced_distances_in_a_few_dimensions_are_not_stored(rng):
    def slopes(x):
        return T.grad(T.exp(-((x[:, None] - x) ** 2).sum(2))[1:, :-1].sum(), x)

    f, _ = checked(slopes, rng.standard_normal((900, 6), "float32") / 3)
    assert f.stats.scratch_bytes < 900 * 900 * 2


def test_a_stack_of_small_products_is_vectorised_across_the_stack(rng):
    _, tree = checked(lambda a, b: T.tanh(a @ b).sum(), *rng.standard_normal((2, 1003, 5, 5)) / 3)
    assert not find(loops.Matmul, tree)
    assert min(vector_axes(tree, "tanh")) >= 1003


@pytest.mark.parametrize("shape", [(9, 9, 9), (16, 13, 10)])
def test_avx512_unrolls_a_stack_of_products_of_up_to_16_rows(shape, rng):
    rows, depth, columns = shape
    a, b = rng.uniform(size=(203, rows, depth)), rng.uniform(size=(203, depth, columns))
    _, tree = checked(lambda a, b: T.grad(((a @ b) ** 2).sum(), [a, b]), a, b)
    if target.host().vector_bytes == 64:
        assert sum(x.op == "fma" for x in expressions(tree)) >= rows + depth + columns - 3


def test_strided_and_indexed_vectors_take_their_lanes_one_at_a_time(rng):
    def build(x, rows):
        return [T.tanh(x[:, 0]), T.tanh(x[:, 1][rows]), T.set_subtensor(x[:, 2], T.exp(x[:, 3]))]

    f, _ = checked(build, rng.standard_normal((128, 21), "float32"), rng.integers(128, size=256))
    assert not re.findall(r"masked\.(gather|scatter)", f.explain("source"))


def test_a_scatter_of_half_vectors_takes_few_private_tables(rng):
    def totals(values, rows):
        return T.inc_subtensor(T.zeros((4000, 8), "float32")[rows], T.tanh(values))

    f, _ = checked(totals, rng.uniform(size=(40_000, 8)).astype("float32"), rng.integers(4000, size=40_000))
    assert f.stats.scratch_bytes < 5 * 4000 * 8 * 8


def test_the_fields_of_gathered_records_stay_in_registers(rng):
    def slopes(table, points, rows):
        turn, shift = table[rows][:, :3], table[rows][:, 3:]
        moved = T.stack([turn[:, n - 1] * points[:, n] for n in range(3)], 1) + shift
        return T.grad(T.sqrt((moved * moved).sum(1) + 1).sum(), table)

    arrays = rng.standard_normal((20, 6)), rng.standard_normal((20_001, 3)), rng.integers(-20, 20, 20_001)
    f, tree = checked(slopes, *arrays)
    assert f.stats.scratch_bytes < 20_001 * 8
    assert len(parallel_kernels(tree)) == 1


def test_a_long_scatter_shares_its_gathers_kernel_and_the_threads(rng):
    def messages(x, senders, receivers):
        gate = T.nnet.sigmoid((x[senders] * x[receivers]).sum(1, keepdims=True))
        return T.inc_subtensor(T.zeros_like(x)[receivers], x[senders] * gate)

    arrays = rng.standard_normal((100, 40), "float32") / 3, *rng.integers(-100, 100, (2, 9000))
    f, tree = checked(messages, *arrays)
    (scatter,) = (
        x for x in find(loops.Kernel, tree) if any(y.combine == "add" for y in find(loops.Store, x))
    )
    assert scatter.chunks >= 4 and "sigmoid" in (x.op for x in expressions(scatter))
    results = set()
    for threads in (1, 2, 3):
        with sg.config.change_flags(num_threads=threads):
            results.add(f(*arrays).tobytes())
    assert len(results) == 1
    arrays[2][-1] = 100
    with pytest.raises(IndexError, match="100"):
        f(*arrays)


def test_the_gradients_of_several_gathers_share_one_table(rng):
    def slopes(x, senders, receivers):
        return T.grad(T.tanh((x[senders] * x[receivers]).sum(1)).sum() + (x[senders[::-1]] ** 3).sum(), x)

    _, tree = checked(slopes, rng.standard_normal((300, 40)) / 3, *rng.integers(300, size=(2, 4000)))
    scatters = [x for x in find(loops.Store, tree) if lookups_in([x.offset])]
    assert len(scatters) == 3 and len({x.buffer for x in scatters}) == 1


def test_a_few_lookups_in_a_large_table_share_one_table_too(rng):
    def slopes(x, heads, tails):
        return T.grad(T.sum(T.tanh(x[heads] - x[tails]) * x[heads]), x)

    table = rng.standard_normal((7000, 11))
    f, _ = checked(slopes, table, *rng.integers(50, size=(2, 90)))
    assert f.stats.scratch_bytes < 1.5 * table.nbytes


@pytest.mark.parametrize("symbolic", [False, True])
def test_the_interior_of_a_stencil_has_no_masks(symbolic, rng):
    def smoothed(u):
        around = sum(T.roll(u, shift, axis) for shift in (-2, 1) for axis in (0, 1))
        return [around, (around * u).sum()]

    _, tree = checked(smoothed, rng.standard_normal((23, 139), "float32"), symbolic=symbolic)
    reads = [[y for y in expressions(x) if y.op == "read"] for x in find(loops.Loop, tree) if x.lanes > 1]
    assert any(len(x) >= 5 and not any(y.args for y in x) for x in reads)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_stencil_on_a_colour_image_takes_its_rows_whole(dtype, rng):
    def stencils(image):
        column = T.arange(image.shape[1])[:, None]
        result = T.grad(((image[:, 2:] - image[:, :-2]) ** 2).sum(), image)
        for test in (T.eq(column, 5), T.neq(column, 7), column > 2**45, column <= 3):
            result = T.switch(test, result + image, result)
        return [result]

    _, tree = checked(stencils, rng.standard_normal((9, 139, 3), dtype))
    assert vector_axes(tree, "select") == {139 * 3}
    image = T.tensor3(dtype=dtype)
    f = sg.function([sg.In(image, symbolic_axes=[0, 1])], stencils(image))
    for width in (70, 6, 3):
        pixels = rng.standard_normal((4, width, 3), dtype)
        assert_same(f(pixels), compiled(stencils, pixels, mode="numpy")(pixels))


def test_the_gradient_of_a_square_doubles_its_sum_and_not_each_term(rng):
    def gradient(x, centre, weights):
        return T.grad((weights * (x - centre) ** 2).sum(), centre)

    arrays = rng.standard_normal(300), np.array(0.5), rng.standard_normal(300)
    f, tree = checked(gradient, *arrays)
    assert not any(y.op == "const" and y.source == 2 for y in expressions(tree))
    # Doubling these weights first would overflow.
    np.testing.assert_allclose(f(np.full(300, 1e-9), 0, np.full(300, 1e308)), -6e301)


def test_a_loop_over_a_short_state_is_scalar_code_with_no_call_of_pow(rng):
    def slopes(rates, start):
        def step(y):
            return y + 0.01 * T.stack([rates[0] * y[0] - y[0] * y[1], y[0] ** 2 - rates[1] * y[1]])

        return T.grad((sg.scan(step, outputs_info=start, n_steps=50)[0] ** 2).sum(), [rates, start])

    _, tree = checked(slopes, *rng.random((2, 2)))
    steps = [x for x in find(loops.Kernel, tree) if x.inline]
    assert len(steps) == 2 and not find(loops.Loop, steps[0]) + find(loops.Loop, steps[1])
    assert "pow" not in (x.op for x in expressions(tree))


def test_every_kernel_of_a_large_stencils_step_is_divided_alike(rng):
    def waves(u):
        def step(now, before):
            return [2 * now - before + 0.1 * (T.roll(now, 1, 0) + T.roll(now, -1, 1) - 2 * now), now]

        return sg.scan(step, outputs_info=[u, u], n_steps=3)[0][0][-1]

    _, tree = checked(waves, rng.standard_normal((200, 200), "float32"))
    (over_time,) = (x for x in tree.body if isinstance(x, loops.Loop))
    assert all(x.chunks > 1 for x in find(loops.Kernel, over_time))


def test_a_gradient_at_one_position_adds_to_zero_as_numpy_does():
    def placed(x):
        return [T.inc_subtensor(T.zeros((3, 2))[1], x), T.set_subtensor(T.zeros((3, 2))[:, -1], x[0])]

    x = np.array([-0.0, np.inf])
    expected = compiled(placed, x, mode="numpy")(x)
    assert [y.tobytes() for y in compiled(placed, x)(x)] == [y.tobytes() for y in expected]
