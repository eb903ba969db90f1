import numpy as np
import pytest
from numpy.testing import assert_allclose

import symgraph as sg
import symgraph.tensor as T
from symgraph_codegen.ir import loops
from tests.helpers import assert_same, compiled, derivative_checker, run
from tests.loop_trees import find, loop_tree
from tests.platforms import press_ctrl_c_in


def taps(x, h):
    def step(before, after, third, last):
        return T.tanh(before * third - after * last)

    return sg.scan(step, {"input": x, "taps": [-1, 1]}, {"initial": h, "taps": [-3, -1]})[0]


def taps_in_python(x, h):
    states = list(h)
    for t in range(1, len(x) - 1):
        states.append(np.tanh(x[t - 1] * states[-3] - x[t + 1] * states[-1]))
    return np.array(states[3:])


def backwards(x, h):
    (squares, totals), _ = sg.scan(
        lambda item, total, scale: (item**2, total * scale + item), x, [None, h[0]], h[1], go_backwards=True
    )
    return squares * totals


def backwards_in_python(x, h):
    total = h[0]
    return np.array([item**2 * (total := total * h[1] + item) for item in x[::-1]])


def nested(x, h):
    def outer(row, state):
        return sg.foldl(lambda item, inner: T.sin(inner * item + state), row, state)[0]

    return sg.scan(outer, x, h[0])[0]


def nested_in_python(x, h):
    states = [h[0]]
    for row in x:
        inner = states[-1]
        for item in row:
            inner = np.sin(inner * item + states[-1])
        states.append(inner)
    return np.array(states[1:])


def descent(x, h):
    def step(state):
        return state - 0.1 * T.grad(T.sin(x @ state).mean(), state)

    return sg.scan(step, outputs_info=h[0], n_steps=4)[0][-1]


def descent_in_python(x, h):
    state = h[0]
    for _ in range(4):
        state = state - 0.1 * np.cos(x @ state) @ x / len(x)
    return state


def stopping(x, h):
    def step(item, total):
        return total + item**2, sg.until((total + item**2).sum() > 9)

    return sg.scan(step, x, h[0] ** 2)[0]


def stopping_in_python(x, h):
    totals = h[0] ** 2 + np.cumsum(x**2, 0)
    return totals[: 1 + (totals.sum(1) <= 9).sum()]


def windows(x, h):
    def step(i, table):
        return T.inc_subtensor(table[i % 3], (x[2 * i : 2 * (i + 1)] * table[:2]).sum(0) * x[i])

    return sg.scan(step, T.arange(x.shape[0] // 2), h)[0]


def windows_in_python(x, h):
    tables = [h]
    for i in range(len(x) // 2):
        tables.append(tables[-1].copy())
        tables[-1][i % 3] += (x[2 * i : 2 * i + 2] * tables[-1][:2]).sum(0) * x[i]
    return np.array(tables[1:])


def branching(x, h):
    return sg.scan(
        lambda item, state: sg.ifelse(item[0] > 0, state * T.sqrt(item[0]), state + item), x, h[0]
    )[0]


def branching_in_python(x, h):
    state = h[0]
    return np.array([state := state * np.sqrt(item[0]) if item[0] > 0 else state + item for item in x])


def swapping(x, h):
    (first, second), _ = sg.scan(lambda item, a, b: (b, T.tanh(a[::-1] + item)), x, [h[0], h[1]])
    return first * second[-1]


def swapping_in_python(x, h):
    pairs = [(h[0], h[1])]
    for item in x:
        pairs.append((pairs[-1][1], np.tanh(pairs[-1][0][::-1] + item)))
    return np.array(pairs)[1:, 0] * pairs[-1][1]


def shorter(x, h):
    return sg.map(lambda a, b: a * T.exp(b), [x, h])[0] + sg.foldr(lambda a, b: a * b, h, x[0])[0]


def shorter_in_python(x, h):
    return x[:3] * np.exp(h) + x[0] * h.prod(0)


LOOPS = [taps, backwards, nested, descent, stopping, windows, branching, swapping, shorter]


@pytest.mark.parametrize("build", LOOPS)
def test_against_a_python_loop_and_finite_differences(build, mode, rng):
    f, check = (
        compiled(build, np.ones((1, 1)), np.ones((1, 1))),
        derivative_checker(build, *np.ones((2, 1, 1))),
    )
    for shape in [(7, 2), (4, 19), (11, 1)]:
        x, h = rng.standard_normal(shape), rng.standard_normal((3, shape[1]))
        assert_same(f(x, h), globals()[f"{build.__name__}_in_python"](x, h), slack=10)
        check(x, h)


def test_truncate_gradient(mode):
    def slopes(x, start, w):
        totals, _ = sg.scan(lambda item, total: w * total + item, x, start, truncate_gradient=2)
        return T.grad(totals[-1], [x, start, w])

    assert [r.tolist() for r in run(slopes, [1.0, 1, 1, 1], 0.0, 2.0)] == [[0, 0, 2, 1], 0, 7 + 2 * 3]
    assert [r.tolist() for r in run(slopes, [1.0, 1], 0.0, 2.0)] == [[2, 1], 4, 1]


def test_updates_of_shared_variables(mode):
    total, calls, n = sg.shared(1.0), sg.shared(0), T.iscalar()
    calls.default_update = calls + 1
    values, updates = sg.scan(lambda: (total + calls, {total: total * 2}), n_steps=n)
    f = sg.function([n], values, updates=updates)
    assert [f(3).tolist(), f(1).tolist(), total.get_value(), calls.get_value()] == [[1, 3, 6], [11], 16, 4]
    nothing, updates = sg.scan(lambda: {total: total + 1}, n_steps=5)
    assert (nothing, updates[total].eval()) == (None, 21)


def test_until_does_not_allocate_for_its_bound(mode):
    limit = T.dscalar()
    powers, _ = sg.scan(lambda x: (2 * x, sg.until(2 * x > limit)), outputs_info=1.0, n_steps=10**12)
    f = sg.function([limit], powers)
    assert [f(5).tolist(), f(0).tolist(), len(f(1e30))] == [[2, 4, 8], [2], 100]


def test_only_the_history_that_is_used_is_kept():
    start = np.ones(1000)
    f = compiled(
        lambda h: sg.scan(lambda a, b: (a + b, b), outputs_info=[h, h], n_steps=5000)[0][0][-1], start
    )
    assert f(start)[0] == 5001
    assert f.stats.scratch_bytes < 5 * start.nbytes


@pytest.mark.parametrize("kept", [slice(None), slice(0, None, 2)])
def test_the_gradient_of_the_last_step_keeps_no_history_of_cotangents(kept):
    def slope(h):
        states, _ = sg.scan(lambda u: u + T.sqrt(u) / 100, outputs_info=h, n_steps=200)
        return [states[-1][kept], T.grad(T.sum(3 * states[-1][kept] - 2 * states[-1][kept]), h)]

    start = np.tile([1.0, 2 if kept.step is None else -1], 500)  # an element that is left out may be NaN
    states, expected = start[kept], np.zeros(1000)
    expected[kept] = 1
    for _ in range(200):
        expected[kept] *= 1 + 1 / (200 * np.sqrt(states))
        states = states + np.sqrt(states) / 100
    f = compiled(slope, start)
    assert_same(f(start), [states, expected], slack=200)
    assert f.stats.scratch_bytes < 1.1 * 200 * start.nbytes


def test_a_short_stencil_in_a_step_has_an_interior_without_masks(rng):
    def smoothed(u):
        return (np.roll(u, 1) + np.roll(u, -1)) / 2

    start = rng.standard_normal(203)
    f = compiled(lambda h: sg.scan(smoothed, outputs_info=h, n_steps=2)[0][-1], start)
    assert_same(f(start), smoothed(smoothed(start)), slack=0)
    assert any(x.has_no_tail and x.start != 0 for x in find(loops.Loop, loop_tree(f)))


def test_a_scalar_loop_keeps_its_state_in_a_register():
    x = np.ones(1_000_000)
    f = compiled(lambda x: sg.foldl(lambda item, total: 0.5 * total + item, x, T.zeros(()))[0], x)
    assert f(x) == 2
    (steps,) = (x for x in loop_tree(f).body if isinstance(x, loops.Loop))
    assert len(find(loops.Accumulate, steps)) == 1 and not find(loops.Store, steps)


def test_products_with_the_sequence_and_for_the_weights_leave_the_loop(rng):
    def slopes(x, W, U):
        states, _ = sg.scan(lambda item, h: T.tanh(item @ W + h @ U), x, T.zeros((x.shape[1], U.shape[0])))
        return T.grad(states.sum(), [W, U])

    arrays = [rng.standard_normal(shape) / 5 for shape in [(10, 16, 20), (20, 40), (40, 40)]]
    f = compiled(slopes, *arrays)
    assert_same(f(*arrays), run(slopes, *arrays, mode="numpy"), slack=10)
    tree = loop_tree(f)
    in_steps = [
        x.extents for loop in tree.body if isinstance(loop, loops.Loop) for x in find(loops.Matmul, loop)
    ]
    assert in_steps == [(16, 40, 40)] * 2  # one in a forward step, and one in a backward step
    assert len(find(loops.Matmul, tree)) == 5


def test_sequence_lengths_compile_at_most_3_variants(rng):
    def slope(x, w):
        return T.grad(sg.scan(lambda item, h: T.tanh(item @ w + h), x, T.zeros((4, 6)))[0][-1].sum(), w)

    w = rng.standard_normal((5, 6))
    f, oracle = (compiled(slope, np.ones((1, 4, 5)), w, mode=mode) for mode in ("llvm", "numpy"))
    for length in range(1, 60):
        x = rng.standard_normal((length, 4, 5))
        assert_allclose(f(x, w), oracle(x, w), atol=1e-12)
    assert f.stats.variants <= 3


def test_a_bad_index_in_a_step_changes_nothing(mode):
    table, total, rows = sg.shared(np.arange(3.0), "table"), sg.shared(0.0), T.lvector()
    _, updates = sg.scan(lambda row: {total: total + table[row]}, rows)
    f = sg.function([rows], updates=updates)
    f([1, 2])
    with pytest.raises(IndexError, match="index 3 is out of bounds for axis 0 of table"):
        f([1, 3, 1])
    assert total.get_value() == 3


def test_ctrl_c_stops_a_long_loop_and_keeps_the_state():
    state, n = sg.shared(0.0), T.lscalar()
    f = sg.function([n], updates=sg.scan(lambda: {state: state + 1}, n_steps=n)[1])
    f(5)
    press_ctrl_c_in(0.2)
    with pytest.raises(KeyboardInterrupt):
        f(10**12)
    assert state.get_value() == 5


x = T.dvector("x")


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda: sg.scan(lambda: x), ValueError, "sequences or n_steps"),
        (lambda: sg.scan(lambda a, b: [a, b], x, [x[0]]), ValueError, "2 outputs, but outputs_info has 1"),
        (lambda: sg.scan(lambda a, b: a + b, x, 0), TypeError, "cast the one or the other"),
        (
            lambda: sg.scan(lambda i: x[:i], T.arange(3))[0].eval({x: [1, 2]}),
            ValueError,
            r"step 1 of scan changes a shape from \(0,\) to \(1,\).*\n.*test_scan.py",
        ),
        (
            lambda: sg.scan(lambda h: h[1:], None, x, n_steps=2)[0].eval({x: [1, 2]}),
            ValueError,
            "changes the shape",
        ),
        (lambda: sg.scan(lambda a: a, x, n_steps=3)[0].eval({x: [1, 2]}), ValueError, "2 != 3"),
        (lambda: sg.scan(lambda a: a, x)[0][-1].eval({x: []}), IndexError, "out of bounds"),
        (lambda: sg.ifelse(x > 0, x, x), TypeError, "must be a scalar"),
        (lambda: sg.ifelse(x[0] > 0, x, x[1:]).eval({x: [1, 2]}), ValueError, "must have one shape"),
    ],
)
def test_errors(action, kind, message):
    with pytest.raises(kind, match=message):
        action()


def test_ifelse_computes_only_the_branch_taken(mode, capsys):
    x, k, inner = T.dvector(), T.lscalar(), T.iscalar()
    picked = sg.ifelse(inner, sg.Print("a")(x[k] ** 2), sg.foldl(lambda a, b: b * x[k], x, x[0])[0])
    y = sg.ifelse(k < x.shape[0], picked, sg.Print("b")(-x[0]))
    f = sg.function([x, k, inner], [y, T.grad(y, x)])
    for arguments, value, slope, printed in [
        ((1, 1), 9, [0, 6], "a"),
        ((1, 0), 18, [9, 12], ""),
        ((5, 1), -2, [-1, 0], "b"),
    ]:
        assert [r.tolist() for r in f([2, 3], *arguments)] == [value, slope]
        assert capsys.readouterr().out[:1] == printed


def test_ifelse_of_lists_and_as_an_update(mode):
    a, b, flag = sg.shared(np.ones(100_000)), sg.shared(np.zeros(100_000)), T.iscalar()
    f = sg.function([flag], updates=zip([a, b], sg.ifelse(flag, [b, T.exp(a)], [a, b]), strict=True))
    for value in (0, 1, 0):
        f(value)
    assert_allclose([a.get_value(), b.get_value()], [[0] * 100_000, [np.e] * 100_000])


def test_the_invariant_part_of_a_branch_not_taken(mode):
    def slopes(x, s, k):
        steps = [
            lambda a: T.switch(a > 0, a * T.log(s), a),
            lambda a: sg.ifelse(a > 0, a * T.log(s) * x[k], a),
        ]
        return [g for step in steps for g in T.grad(sg.scan(step, x)[0].sum(), [s, x])]

    assert [r.sum() for r in run(slopes, [-1.0, -2.0], 0.0, 99)] == [0, 2, 0, 2]


def test_a_size_in_a_branch_not_taken_is_not_computed(mode):
    s = T.dscalar()
    halves, _ = sg.scan(lambda h: (sg.Assert()(h, h > 0) / 2, sg.until(h < 1)), None, s, n_steps=10**12)
    f = sg.function([s], sg.ifelse(s > 0, halves[-1], s))
    assert [f(-3), f(3)] == [-3, 0.375]


def test_windows(mode):
    def each(step):
        return run(lambda x: sg.scan(lambda i: step(x, i), T.arange(1, 3))[0], [1.0, 2, 3, 4, 5, 6]).tolist()

    assert each(lambda x, i: x[i : i + 4 : 2]) == [[2, 4], [3, 5]]
    assert each(lambda x, i: x[-i - 2 : -i]) == [[4, 5], [3, 4]]
    assert each(lambda x, i: T.grad((x[i : i + 2] ** 2).sum(), x)[:4]) == [[0, 4, 6, 0], [0, 0, 6, 8]]
    assert each(lambda x, i: T.set_subtensor(x[x > i], 0)[:3]) == [[1, 0, 0], [1, 2, 0]]
    for outside in (lambda x, i: x[i - 2 : i], lambda x, i: x[3 * i : 3 * i + 2]):
        with pytest.raises(IndexError, match="wholly within"):
            each(outside)


def test_a_python_float_as_the_state_widens_nothing(mode):
    def totals(x):
        return [sg.scan(lambda a, h: h + a, x, 0.0)[0], sg.foldl(lambda a, h: h + a, x, 0.5)[0]]

    assert_same(run(totals, np.float32([1, 2])), [np.float32([1, 3]), np.float32(3.5)])
    assert_same(run(totals, np.float32([])), [np.float32([]), np.float32(0.5)])


@pytest.mark.parametrize("loop", [sg.map, lambda fn, x: sg.reduce(lambda a, h: a + h, x, x[0])])
@pytest.mark.parametrize(
    "use",
    [
        lambda pair, x: T.sum(pair),
        lambda pair, x: pair.sum(),
        lambda pair, x: pair * 2,
        lambda pair, x: pair + 1,
        lambda pair, x: x - pair,
        lambda pair, x: pair[:, 0],
        lambda pair, x: pair[-1] + x,
        lambda pair, x: np.exp(pair),
        lambda pair, x: T.grad(pair, x),
        lambda pair, x: sg.function([x], pair),
    ],
)
def test_the_pair_that_a_loop_returns_is_not_taken_for_a_variable(loop, use):
    x = T.dvector()
    with pytest.raises((TypeError, AttributeError), match="outputs, updates = "):
        use(loop(T.exp, x), x)
