"""Each fault that the random programs found, made small."""

import mpmath
import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph.tensor.outlining import outlined
from symgraph_codegen import target
from tests.export.calling import exported, needs_linker
from tests.fuzz.conditions import Conditions
from tests.helpers import assert_matches_oracle, assert_same, run, tune


@pytest.fixture
def cold_kernels(instruction_set, monkeypatch):
    tune(monkeypatch, long_call_work=1, cold_share=2)


def test_a_cold_select_reads_only_its_own_float(cold_kernels):
    with sg.config.change_flags(check_memory=True):
        assert_matches_oracle(lambda c, x, y: T.minimum(y, T.switch(c > 0, x, c)), *np.float32([1, 2, 3]))


def test_a_cold_kernel_with_a_constant_mask_compiles(cold_kernels, rng):
    with sg.config.change_flags(parallel_work=128):
        assert_matches_oracle(lambda x: T.all(x > 0.001, (0, 2)), rng.random((40, 5, 301)))


def test_a_cold_kernel_that_carries_a_mask_compiles(cold_kernels, monkeypatch):
    tune(monkeypatch, block_elements=64, polled_work=1000)
    with sg.config.change_flags(parallel_work=128):
        assert_matches_oracle(T.all, np.ones((301, 64, 2, 2)))


def test_a_position_that_only_its_mask_ties_to_the_lanes_is_gathered(instruction_set, rng):
    def build(x, columns, rows):
        return T.exp(x - x[0])[:, columns][rows, -1]

    with Conditions("llvm", "host", "inline", False, 1, False, False).applied():
        assert_matches_oracle(build, rng.random((2, 63)), np.array([5, 9]), rng.integers(2, size=64))


def test_a_conditional_load_in_a_short_tail_reads_no_further(instruction_set, monkeypatch, rng):
    tune(monkeypatch, block_elements=64)
    with sg.config.change_flags(check_memory=True, parallel_work=128):
        x = rng.random((20, 289), "float32")
        assert_matches_oracle(lambda x: T.cast(T.concatenate([T.isinf(x)] * 3), "int32"), x)


@pytest.mark.parametrize("write", [T.inc_subtensor, T.set_subtensor])
def test_a_scatter_of_no_elements_ignores_its_one_index(write):
    table, row, count = T.dmatrix(), T.lscalar(), T.lscalar()
    rows = T.broadcast_to(row, [count])
    f = sg.function([table, row, count], [write(table[rows], 1), write(table[0][rows], 1)])
    assert not any(x.any() for x in f(np.zeros((3, 40)), 1 << 40, 0))
    assert [x.sum() for x in f(np.zeros((3, 40)), 2, 1)] == [40, 1]


@pytest.mark.parametrize("shape", [(3, 2), (3, 2, 1)])
def test_a_row_of_data_that_is_left_out_stays_out_of_a_batch_of_weights(shape, mode):
    def slope(data, weights):
        return T.grad(sg.vmap(lambda w: (data @ w)[0])(weights).sum(), weights)

    found = run(slope, np.array([[1, 2], [np.nan, np.inf]]), np.ones(shape))
    assert found.reshape(3, 2).tolist() == [[1, 2]] * 3


def test_an_update_that_scatters_into_one_row_of_a_matrix():
    table, w, at = T.dmatrix(), sg.shared(np.zeros(50)), T.lvector()
    sg.function([table, at], updates={w: T.inc_subtensor(table[1][at], 1)})(np.ones((2, 50)), [0, 0])
    assert w.get_value().tolist() == [3] + [1] * 49


def test_a_scatter_by_an_empty_mask_touches_no_memory():
    """The mask's positions fold to the constant 0, which an empty array does not have."""
    x, values, mask = T.dvector(), T.dvector(), T.tensor("bool", shape=(0,))
    with sg.config.change_flags(check_memory=True):
        inputs = [sg.In(y, symbolic_axes=[0]) for y in (x, values)]
        f = sg.function([*inputs, mask], T.inc_subtensor(x[T.flatnonzero(mask)], values))
        assert f([], [], np.zeros(0, bool)).shape == (0,)
        assert f([1.0, 2.0], [], np.zeros(0, bool)).tolist() == [1, 2]


@pytest.mark.parametrize("dtype", ["uint32", "int64"])
def test_a_gather_of_no_elements_reads_no_memory(dtype):
    """An index that is the same in every iteration could be looked up before a loop that never runs."""
    x, rows, fill = T.dmatrix(), T.vector(dtype=dtype), T.vector(dtype=dtype)
    repeated, zeros = T.maximum(rows.max(), T.zeros_like(fill)), T.zeros(fill.shape, "int64")
    with sg.config.change_flags(check_memory=True):
        inputs = [x, rows, sg.In(fill, symbolic_axes=[0])]
        f = sg.function(inputs, [x[0][repeated] + fill, x[rows[:, None], zeros] + fill])
        found = f(np.eye(3), np.array([1, 4_000_000_000], dtype), np.zeros(0, dtype))
        assert [y.shape for y in found] == [(0,), (2, 0)]
        found = f(np.eye(3), np.array([0, 0], dtype), np.ones(2, dtype))
        assert [y.tolist() for y in found] == [[2, 2], [[2, 2], [2, 2]]]


def test_many_results_may_each_read_one_value_in_a_branch():
    x, i = T.dvector(), T.lscalar()
    item = x[i]
    f = sg.function([x, i], [sg.ifelse(i < k, item, x.sum()) for k in range(20)])
    assert f([1.0, 2.0], 1) == [3, 3, *[2] * 18]


@needs_linker
def test_an_exported_workspace_has_room_for_the_gaps_between_large_arrays(tmp_path, rng):
    x, values = T.dvector(), rng.random(40_000)
    f = sg.function([x], T.cumsum(x) @ T.cumsum(x[::-1])[::-1])
    (found,) = exported(tmp_path, f, values)(values)
    np.testing.assert_allclose(found, np.cumsum(values) @ np.cumsum(values[::-1])[::-1])


def test_what_a_scalar_mask_selects_may_meet_a_vector_of_one():
    x = T.dscalar()
    selected = x.flatten()[T.flatnonzero(x > 0)]
    f = sg.function([x], T.sum(selected * x[None]))
    assert [f(3), f(-3)] == [9, 0]


@pytest.mark.skipif(not target.host().has("avx2"), reason="it runs a plan for AVX-512 with AVX2")
def test_a_long_chain_divides_no_integer_by_zero_in_its_tail():
    def build(x):
        y = T.cast(T.sqrt(abs(x)), "int16")
        return [y // y, (y // y > 0).sum()]

    with Conditions("llvm", "Zen 4's AVX-512", "free", True, 2, False, False).applied():
        assert_matches_oracle(build, np.arange(63, dtype="float32"))


def test_numba_compiles_a_minimum_over_short_rows(rng):
    """LLVM 22 would spend over ten minutes searching this loop for a CRC."""
    chosen, x, y = rng.normal(size=17), *rng.normal(size=(2, 40, 17))
    found = run(lambda c, x, y: T.switch(c > 0, x, y).min(), chosen, x, y, mode="numba")
    assert found == np.where(chosen > 0, x, y).min()


@pytest.mark.skipif(not target.host().has("avx2"), reason="it runs a plan for AVX-512 with AVX2")
def test_a_conditional_load_may_have_a_mask_of_128_lanes(rng):
    rows, halves = rng.integers(40, size=65), rng.random(65).astype("float16")

    def build(x):
        y = x[rows, 0] - 2 * x[rows, 1]
        wide = T.cast(y, "float64")
        return [wide, T.stack([T.cast(wide, "float16"), halves])[::-1], y]

    with Conditions("llvm", "Intel's AVX-512", "free", False, 1, True, False).applied():
        assert_matches_oracle(build, rng.random((40, 2), "float32"))


@pytest.mark.parametrize("chosen", [[1, 0, 1, 1, 0, 1], [[1, 0, 1], [1, 1, 0]], [[1, 1, 1], [1, 1, 1]]])
def test_what_a_constant_mask_selects_may_be_a_mask(chosen):
    chosen = np.array(chosen, bool)
    values, weights = np.reshape([2.0, 3, -1, 5, 7, -4], chosen.shape), np.arange(1.0, 1 + chosen.sum())
    found = run(lambda x, w: w[x[T.nonzero(T.constant(chosen))] > 0].sum(), values, weights)
    assert found == weights[values[chosen] > 0].sum()


def test_a_join_reads_no_further_where_its_tail_has_a_constant_condition(instruction_set, monkeypatch, rng):
    tune(monkeypatch, recomputation_bias=1 << 60)

    def build(x, counts, y):
        return T.concatenate([x, T.cast(T.cast(counts, "int8"), "float32") / y])

    with sg.config.change_flags(check_memory=True):
        assert_matches_oracle(build, rng.random(40, "float32"), np.arange(33), 1 + rng.random(33, "float32"))


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_padding_rows_to_one_vector_reads_no_further(instruction_set, monkeypatch, dtype):
    tune(monkeypatch, recomputation_bias=1 << 60)

    def build(x):
        return T.pad(T.cast(T.cast(x, "int8"), "float32"), ((1, 1), (0, 5)))

    with sg.config.change_flags(check_memory=True):
        assert_matches_oracle(build, np.arange(120, dtype=dtype).reshape(40, 3))


def test_a_call_passes_vectors_on_the_stack_after_a_scalar_op(instruction_set, rng):
    """Eight vectors fit in registers. The scalar op's 16 bytes of stack must not misalign the ninth."""
    formula = outlined(lambda *terms: [sum(T.sin(x) * (n + 2) for n, x in enumerate(terms))])
    halved = sg.scalar_op(lambda x: x / 2)

    def build(pair, first, *terms):
        return formula(first * halved(pair - first.sum())[::-1].max(), *terms)[0]

    assert_matches_oracle(build, rng.random(2), *rng.random((10, 40)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [3, 5, 7, 11, 17])
def test_a_sum_of_quotients_leaves_out_its_idle_lanes(instruction_set, length, dtype, rng):
    """They hold 0 / 0."""
    x, y = rng.uniform(1, 2, (2, 40, length)).astype(dtype)
    assert_same(run(lambda x, y: (x / y).sum(), x[0], y[0]), (x[0] / y[0]).sum())
    assert_same(run(lambda x, y: (x / y).sum(1), x, y), (x / y).sum(1))


@pytest.mark.parametrize("test", [T.gt, T.neq])
def test_a_second_derivative_of_a_stable_form_behind_a_switch(test):
    """The choice between the two forms of the gradient also chooses between their masks."""
    x = T.dscalar()
    slope = T.grad(T.log(1 - T.exp(T.switch(test(x, 0), x, 0) - 2)) * x, x)
    curvature = sg.function([x], T.grad(T.sin(slope), x))(0.5)
    expected = mpmath.diff(
        lambda v: mpmath.sin(mpmath.log(1 - mpmath.exp(v - 2)) - v / mpmath.expm1(2 - v)), 0.5
    )
    np.testing.assert_allclose(curvature, float(expected), rtol=1e-10)


@needs_linker
@pytest.mark.parametrize("example", [0, 3])
def test_an_exported_axis_that_meets_a_selection_may_be_empty_or_not(example, tmp_path):
    x, y = T.dvector(), T.dvector()
    f = sg.function([x, sg.In(y, symbolic_axes=[0])], x[x > 0] * y)
    library, one_picked = exported(tmp_path, f, np.array([-1.0, 2]), np.ones(example)), np.array([-1.0, 2])
    for length in (0, 2, 5):
        assert library(one_picked, np.arange(length) * 1.0)[0].tolist() == list(range(0, 2 * length, 2))


def test_a_short_load_of_halves_in_a_cold_kernel(cold_kernels, monkeypatch, rng):
    """Each of the three blocks has 15 elements."""
    tune(monkeypatch, block_elements=64, min_short_rows=4)
    x, y = rng.random((2, 9, 5), "float32")
    with sg.config.change_flags(parallel_work=128):
        found = run(lambda x, y: (half := T.cast(x, "float16")) * y - half, x, y.astype("float16"))
    np.testing.assert_array_equal(found, x.astype("float16") * y.astype("float16") - x.astype("float16"))


@pytest.mark.parametrize("mode", ["numpy", "llvm"])
def test_what_no_step_of_a_loop_reads_has_no_gradient_behind_an_infinite_slope(mode):
    """The root of 0 is finite, so its value does not show that the slope is not."""
    w, rows, masks = T.dvector(), T.lvector(), T.dmatrix()
    roots = T.sqrt(w)
    by_index, _ = sg.scan(lambda k: roots[k], rows)
    by_switch, _ = sg.scan(lambda mask: T.switch(mask > 0, roots, 0).sum(), masks)
    by_mask = sg.vmap(lambda mask: roots[mask > 0][:1].min())(masks)
    f = sg.function([w, rows, masks], [T.grad(y.sum(), w) for y in (by_index, by_switch, by_mask)], mode)
    for found in f([4, 0, 1], [0, 2, 0], np.eye(3)[[0, 2, 0]]):
        assert found.tolist() == [0.5, 0, 0.5]


def test_a_clipped_or_scaled_gradient_leaves_out_what_an_index_does():
    w = T.dvector()
    altered = sg.gradient.grad_clip(T.sqrt(w), -0.5, 0.5), sg.gradient.grad_scale(T.sqrt(w), 0.5)
    slopes = sg.function([w], [T.grad(y[0], w) for y in altered])([4, 0])
    assert [x.tolist() for x in slopes] == [[0.125, 0]] * 2
