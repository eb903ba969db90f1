"""The schedule of a gated recurrent cell: what it stores, and how its steps are divided."""

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen import target
from symgraph_codegen.ir import loops
from tests.helpers import assert_same, compiled, run
from tests.loop_trees import expressions, find, loop_tree


def lstm(item, h, memory, u):
    width, both = u.shape[0], item + h @ u
    write, keep, new, show = (both[:, k * width : (k + 1) * width] for k in range(4))
    memory = T.nnet.sigmoid(keep) * memory + T.nnet.sigmoid(write) * T.tanh(new)
    return [T.nnet.sigmoid(show) * T.tanh(memory), memory]


def gru(item, h, memory, u):
    width, recalled = u.shape[0], h @ u
    parts = [slice(k * width, (k + 1) * width) for k in range(3)]
    reset, keep = (T.nnet.sigmoid(item[:, x] + recalled[:, x]) for x in parts[:2])
    return [keep * h + (1 - keep) * T.tanh(item[:, parts[2]] + reset * recalled[:, parts[2]]), memory]


def steps_of(f):
    return [loop for loop in loop_tree(f).body if isinstance(loop, loops.Loop)]


@pytest.mark.parametrize(("cell", "gates", "batch", "width"), [(lstm, 4, 6, 128), (gru, 3, 9, 19)])
def test_the_gradient_of_a_cell_reads_its_gates_and_needs_no_masks(rng, cell, gates, batch, width):
    def loss(x, start, u):
        return T.sum(sg.scan(cell, [x], [start, start], [u])[0][0] ** 2)

    arrays = [rng.normal(size=x) for x in [(3, batch, gates * width), (batch, width), (width, gates * width)]]
    arrays[2] /= 10
    f = compiled(lambda *inputs: T.grad(loss(*inputs), list(inputs)), *arrays)
    directions, value = [rng.normal(size=x.shape) for x in arrays], compiled(loss, *arrays, mode="numpy")
    ends = [value(*(x + step * d for x, d in zip(arrays, directions, strict=True))) for step in (1e-6, -1e-6)]
    slope = sum(np.vdot(g, d) for g, d in zip(f(*arrays), directions, strict=True))
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6)
    forward, backward = steps_of(f)
    assert {"select", "sigmoid", "tanh"}.isdisjoint(x.op for x in expressions(backward))
    assert len(find(loops.Kernel, forward)) <= 2


@pytest.mark.parametrize(("batch", "width"), [(8, 256), (64, 512)])
def test_a_step_packs_its_weights_once_and_has_no_partial_results(batch, width):
    if batch == 8 and target.host().registers > 16:
        pytest.skip("these registers hold a plain sum of 8 rows")

    def loss(x, start, u):
        return T.grad(T.sum(sg.scan(lstm, [x], [start, start], [u])[0][0] ** 2), start)

    shapes = [(4, batch, 4 * width), (batch, width), (width, 4 * width)]
    arrays = [np.zeros(shape, "float32") for shape in shapes]
    f = compiled(loss, *arrays)
    assert not f(*arrays).any()
    steps = [(len(find(loops.Kernel, x)), [y.is_packed for y in find(loops.Matmul, x)]) for x in steps_of(f)]
    assert steps == [(2, [True])] * 2


def test_a_gate_under_a_logarithm_stays_stable():
    def build(x, weights, u):
        def step(item, weight, h):
            gate = T.nnet.sigmoid(item + h @ u)
            return [gate, weight * T.log(gate)]

        return T.grad(T.sum(sg.scan(step, [x, weights], [T.zeros_like(x[0]), None])[0][1]), weights)

    x = np.full((2, 3), -900.0)
    assert_same(run(build, x, np.ones((2, 3)), np.eye(3)), x)


def test_a_gate_in_a_branch_that_is_not_taken_is_not_computed():
    def build(rows, table, u):
        def step(row, h):
            product = h @ u
            return sg.ifelse(row < 2, T.tanh(product + table[row]), product)

        return T.grad(T.sum(sg.scan(step, [rows], [table[0]])[0]), table)

    assert_same(run(build, np.array([7, 7]), np.ones((2, 3)), np.eye(3)), np.array([[2.0] * 3, [0.0] * 3]))


@pytest.mark.parametrize("rows", [0, 1, 70])
def test_equal_pieces_are_written_side_by_side(rng, rows):
    def build(a, b, np=T):
        joined = np.concatenate([a * b, -b, np.concatenate([b, a], 1)], 1)
        return [joined, np.sum(joined, 0), joined[:, 17:34] * a]

    a, b = rng.normal(size=(2, rows, 17))
    b[:, :3] = [0.0, -0.0, np.inf]
    f = compiled(build, a, b)
    with np.errstate(invalid="ignore"):
        expected = build(a, b, np)
    assert_same(f(a, b), expected)
    assert f(a, b)[0].tobytes() == expected[0].tobytes()
    assert rows < 70 or all(x.op != "select" for x in expressions(loop_tree(f)))
