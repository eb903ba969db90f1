import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.traversal import toposort
from symgraph.ops.scan import Scan
from tests.helpers import assert_same, compiled, run


def test_axes_and_nested_arguments(rng):
    def f(pair, options, label, *, shift):
        assert label == "text"
        return {"product": pair[0] * pair[1] + shift, "rest": (options["scale"] * 2, None, 7)}

    def build(x, y, shift, scale):
        mapped = sg.vmap(f, ((1, -2), {"scale": None}, None), {"product": -1, "rest": (None, None, 0)})
        found = mapped((x, y), {"scale": scale}, "text", shift=shift)
        assert found["rest"][1] is None
        return [found["product"], found["rest"][0], found["rest"][2]]

    x, y, shift = rng.standard_normal((2, 3)), rng.standard_normal((3, 2)), rng.standard_normal(3)
    assert_same(run(build, x, y, shift, 4.0, mode="numpy"), [x * y.T + shift, 8.0, np.full(3, 7)])


def test_it_composes_with_itself_and_with_derivatives_in_any_order(mode, rng):
    def build(x, w):
        def loss(row):
            return T.log(1 + T.exp(row @ w))

        each = sg.vmap(sg.vmap(lambda row: T.grad(loss(row), w)))(x)
        total = sg.vmap(sg.vmap(loss))(x).sum()
        return [each, T.grad(total, w), sg.vmap(lambda v: T.Rop(total, w, v))(T.eye(4, dtype="float64"))]

    x, w = 400 * rng.standard_normal((2, 3, 4)), rng.standard_normal(4)
    each = scipy.special.expit(x @ w)[..., None] * x
    assert_same(run(build, x, w), [each, each.sum((0, 1)), each.sum((0, 1))], slack=100)


def test_the_code_is_that_of_the_batch_written_by_hand():
    def row(x, label, w):
        return -T.log(T.nnet.softmax(x @ w))[label]

    def whole(x, labels, w):
        return -T.log(T.nnet.softmax(x @ w))[T.arange(x.shape[0]), labels]

    arrays = np.eye(200, 30), np.arange(200) % 10, np.eye(30, 10)
    mapped, by_hand = (compiled(f, *arrays) for f in (sg.vmap(row, (0, 0, None)), whole))
    assert_array_equal(mapped(*arrays), by_hand(*arrays))
    assert mapped.stats == by_hand.stats


def test_indices_that_differ_between_rows(mode, rng):
    def build(m, x, i, j, v):
        updates = [x[:, j], x[i, j], x[i : i + 2], x[1:, i]]
        written = [m.inc_subtensor(updates[0], v), *(m.set_subtensor(part, v) for part in updates[1:])]
        return [*updates, *written]

    batch = [rng.standard_normal((3, 4, 5)), np.array([0, 2, 1]), rng.integers(-5, 5, (3, 2)), np.arange(3.0)]
    one = compiled(lambda *x: build(T, *x), *(x[0] for x in batch), mode="numpy")
    for axes in [(0, 0, 0, 0), (None, 0, None, 0), (None, None, 0, None)]:
        given = [x if a == 0 else x[0] for x, a in zip(batch, axes, strict=True)]
        rows = [one(*(x[k if a == 0 else 0] for x, a in zip(batch, axes, strict=True))) for k in range(3)]
        found = run(sg.vmap(lambda *x: build(T, *x), axes), *given)
        assert_same(found, [np.stack(ys) for ys in zip(*rows, strict=True)])


def test_a_slice_that_depends_only_on_a_shape_is_clipped_as_usual():
    def tail(x):
        return x[x.shape[0] // 2 : x.shape[0] // 2 + 9]

    for mapped in (sg.vmap(tail), lambda x: sg.map(tail, x)[0]):
        assert run(mapped, [[1.0, 2], [3, 4]], mode="numpy").tolist() == [[2], [4]]


def test_no_rows_and_one_row(mode):
    f = compiled(
        sg.vmap(lambda x: x.reshape((-1, 2)).sum(0) + x[x > 0].sum()), np.ones((1, 1)), symbolic=True
    )
    assert f(np.ones((0, 6))).shape == (0, 2)
    assert f(np.ones((1, 6))).tolist() == [[9, 9]]


def test_shapes_may_differ_between_rows_until_they_are_reduced(mode):
    def build(x, counts):
        totals = sg.vmap(lambda row, k: (row[row > 0] ** 2).sum() + row[:k].sum())(x, counts)
        return [totals, T.grad(totals.sum(), x)]

    totals, slopes = run(build, [[1.0, -2, 3], [-1, -1, 2]], [0, 2])
    assert (totals.tolist(), slopes.tolist()) == ([10, 2], [[2, 0, 6], [1, 1, 4]])
    with pytest.raises(ValueError, match=r"\(2,\) to \(1,\).*row of a vmap"):
        run(sg.vmap(lambda row: row[row > 0]), [[1.0, 2], [1, -2]])


def test_a_stable_form_may_end_in_the_loop_over_rows(mode):
    x, w = T.dmatrix(), T.dvector()
    shared = T.nnet.softmax(w)
    total = sg.vmap(lambda row: T.log(T.nnet.softmax(row)[row < 0]).sum() + T.log(shared[row < 0]).sum())(
        x
    ).sum()
    f = sg.function([x, w], [total, *T.grad(total, [x, w])])
    assert_same(f([[999, -1], [-1, 999]], [0, 2000]), [-4000.0, [[-1.0, 1], [1, -1]], [1.0, -1]])
    assert_allclose(sg.function([x, w], total, givens={shared: w})([[999, -1], [-1, 999]], [1, np.e]), -1999)
    given = sg.function([x, shared], [total, T.grad(total, shared)])([[3, -1], [-1, 3]], [1, 2])
    assert_same(given, [np.log(2) - 2 * np.logaddexp(0, 4), [1, 0.5]])


def test_an_index_in_a_branch_needs_no_loop(mode):
    table, ks = T.dvector(), T.lvector()

    def row(k):
        return sg.ifelse(k < table.shape[0], T.inc_subtensor(table[k], T.sqrt(table[k])).sum(), -1.0)

    found = sg.vmap(row)(ks)
    outputs = [found, T.grad(found.sum(), table)]
    assert not any(isinstance(x.op, Scan) for x in toposort(outputs))
    f = sg.function([table, ks], outputs)
    assert_same(f([-1, 4], [1, 7, -1]), [[5.0, -1, 5], [2, 2.5]])
    assert_same(f([], [0, 1]), [[-1.0, -1], np.zeros(0)])
    with pytest.raises(IndexError):
        f([1, 4], [-3, 7])


def test_a_window_in_a_branch_needs_no_loop(mode):
    table, ks = T.dvector(), T.lvector()
    found = sg.vmap(lambda k: sg.ifelse(k < 9, table[k : k + 2].prod(), -1.0))(ks)
    assert not any(isinstance(x.op, Scan) for x in toposort([found]))
    f = sg.function([table, ks], [found, T.grad(found.sum(), table)])
    assert_same(f([2, 3, 5], [1, 9]), [[15.0, -1], [0.0, 5, 3]])
    with pytest.raises(IndexError):
        f([2, 3, 5], [2, 9])


def test_each_row_makes_its_own_draws_and_shares_those_from_outside(mode):
    def draws(seed):
        streams = T.random.RandomStreams(seed)
        outside = streams.normal((500,))

        def row(x):
            inner = sg.vmap(lambda y: streams.normal((500,)))(x)
            steps = sg.scan(lambda: streams.normal((500,)), n_steps=2)[0]
            return T.concatenate([inner, steps]), outside

        return sg.function([], sg.vmap(row)(np.zeros((3, 2))))

    f = draws(1)
    (own, shared), (later, _) = f(), f()
    assert_array_equal(own, draws(1)()[0])
    assert (shared == shared[0]).all()
    samples = np.concatenate([own.reshape(-1, 500), later.reshape(-1, 500), shared[:1]])
    assert abs(np.corrcoef(samples) - np.eye(25)).max() < 0.2
    assert scipy.stats.kstest(samples.ravel(), "norm").pvalue > 1e-3


def test_draws_by_rejection_and_their_gradients():
    streams, shapes = T.random.RandomStreams(0), T.dvector()
    draws = sg.vmap(lambda k: streams.gamma((4000,), k))(shapes)
    means, slopes = sg.function([shapes], [draws.mean(1), T.grad(draws.mean(1).sum(), shapes)], "numpy")(
        [2, 2, 9]
    )
    assert means[0] != means[1]
    assert_allclose([means, slopes], [[2, 2, 9], [1, 1, 1]], 0.05)


def test_users_ops_and_print_run_once_for_each_row(mode, capsys):
    flipped = sg.array_op(np.flip, grad=lambda g, x, out: g[::-1])

    def build(x):
        y = sg.vmap(lambda row: flipped(sg.Print("row")(row)) * [1, 2])(x)
        return [y, T.grad(y.sum(), x)]

    assert_same(run(build, [[1.0, 2], [3, 4]]), [[[2.0, 2], [4, 6]], [[2.0, 1], [2, 1]]])
    assert capsys.readouterr().out.count("row") == 2


def test_a_users_scalar_op_is_batched_as_any_elementwise_op():
    pytest.importorskip("numba")
    hypot = sg.scalar_op(
        lambda x, y: (x * x + y * y) ** 0.5, grad=lambda g, x, y, out: (g * x / out, g * y / out)
    )
    found = run(sg.vmap(lambda x, y: T.Rop(hypot(x, y), y, 1.0)), [[3.0, 0], [5, 0]], [4.0, 12], mode="numpy")
    assert_allclose(found, [[4 / 5, 1], [12 / 13, 1]])


def test_checks_hold_for_each_row_but_only_in_its_branch(mode):
    f = compiled(sg.vmap(lambda x: sg.Assert("negative")(1.0, x >= 0)), np.ones(2))
    assert f([1, 2]).tolist() == [1, 1]
    with pytest.raises(AssertionError, match="negative"):
        f([1, -2])
    looked_up = sg.vmap(lambda table, k: sg.ifelse(k < 2, table[k], -1.0), (None, 0))
    assert run(looked_up, [5.0, 6], [1, 99]).tolist() == [6, -1]


def test_rows_must_agree_in_number(mode):
    with pytest.raises(ValueError, match="1 != 3"):
        run(sg.vmap(T.add), np.ones(3), np.ones(1))


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"in_axes": None}, "names none"),
        ({"in_axes": (0, 0, 0)}, r"does not fit the structure \(\*, \*\)"),
        ({"in_axes": 0}, "cannot map over the scalar s"),
        ({"in_axes": (2, None)}, "out of range"),
        ({"in_axes": (0, None), "out_axes": 2}, "out of range"),
        ({"in_axes": (0, None), "out_axes": None}, "differs between the rows"),
    ],
)
def test_bad_axes(axes, message):
    with pytest.raises(ValueError, match=message):
        sg.vmap(lambda x, s: x * s, **axes)(T.matrix("x"), T.scalar("s"))


def test_the_gradient_of_a_shared_value_is_clipped_as_a_total(mode):
    def slopes(x, w):
        def term(row):
            return sg.gradient.grad_clip(w, -1, 1) * row

        return [T.grad(sg.vmap(term)(x).sum(), w), sg.vmap(lambda row: T.grad(term(row), w))(x)]

    assert [y.tolist() for y in run(slopes, [3.0, 0.5, 0.5], 1.0)] == [1, [1, 0.5, 0.5]]
