"""Stable forms are found however they are spelled, and their gradients follow every replacement."""

import pickle

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import symgraph as sg
import symgraph.tensor as T
from tests.helpers import derivative_checker, op_names, run

sigmoid, softmax = T.nnet.sigmoid, T.nnet.softmax

COPIES = {
    "times one": lambda p: 1 * p / 1,
    "plus zero": lambda p: (p + 0 - 0.0) ** 1,
    "negated twice": lambda p: -1 * -p,
    "copy": lambda p: p.copy(),
    "checked": lambda p: sg.Assert()(T.specify_shape(p, [2, 2]), p.size > 0),
    "cast": lambda p: p.astype("float32").astype("float64"),
    "views": lambda p: p.flatten()[::-1].reshape((2, 2))[[1, 0]][:, ::-1],
    "joined": lambda p: T.concatenate([p[:1], T.ones_like(p), p[1:]])[::3],
    "stacked": lambda p: T.stack([p[0], p[1]]),
    "switch": lambda p: T.switch(p >= 0, p, 0.5),
    "ifelse": lambda p: sg.ifelse(p.size > 0, p, p / 2 + 0.25),
    "overwritten": lambda p: T.set_subtensor(T.zeros_like(p)[:2], p),
    "scaled gradient": lambda p: sg.gradient.grad_scale(p, 1),
    "map": lambda p: sg.map(lambda row: row * 1, p)[0],
    "map by number": lambda p: sg.map(lambda t: p[t], T.arange(2))[0],
}
LOGITS = np.array([[900.0, -900], [0.5, -0.5]])
LOG_SIGMOID, SIGMOID = -np.logaddexp(0, -LOGITS), np.exp(-np.logaddexp(0, -LOGITS))
LOG_SOFTMAX = LOGITS - np.logaddexp(*LOGITS.T)[:, None]

# The inner function, the outer one, and the value and the gradient of its sum at LOGITS.
FORMS = {
    "sigmoid": (sigmoid, T.log, LOG_SIGMOID, 1 - SIGMOID),
    "1 - sigmoid": (sigmoid, lambda p: T.log(1 - p), LOG_SIGMOID - LOGITS, -SIGMOID),
    "softmax": (softmax, T.log, LOG_SOFTMAX, 1 - 2 * np.exp(LOG_SOFTMAX)),
}


def check(build, value, slope, tolerance=1e-6):
    found = run(lambda x: [build(x), T.grad(build(x).sum(), x)], LOGITS)
    assert_allclose(found, [value, slope], rtol=tolerance, atol=1e-12)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_does_not_hide_a_stable_form(form, copy):
    inner, outer, value, slope = FORMS[form]
    check(lambda x: outer(COPIES[copy](inner(x))), value, slope)


LOOPS = {
    "log after the loop": lambda inner, outer, x: outer(sg.map(inner, x)[0]),
    "log in the loop": lambda inner, outer, x: sg.map(outer, inner(x))[0],
    "log of a row": lambda inner, outer, x: sg.map(lambda t, p: outer(p[t]), T.arange(2), inner(x))[0],
    "state": lambda inner, outer, x: outer(sg.scan(lambda row, p: inner(row + 0 * p), x, x[0])[0]),
    "final state": lambda inner, outer, x: outer(sg.foldl(lambda _, p: inner(x + 0 * p), x, x)[0]),
    "nested": lambda inner, outer, x: outer(sg.map(lambda row: sg.map(inner, row[None])[0][0], x)[0]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_does_not_hide_a_stable_form(form, loop):
    inner, outer, value, slope = FORMS[form]
    check(lambda x: LOOPS[loop](inner, outer, x), value, slope)


def test_the_logs_of_a_loops_result_add_no_loop():
    x, w = T.dmatrix(), T.dvector()
    (states, p), _ = sg.scan(lambda row, h: (T.tanh(row + h * w), sigmoid(h)), x, [w, None])
    cost = T.nnet.binary_crossentropy(p, x).sum() + states.sum()
    f = sg.function([x, w], [cost, T.grad(cost, w)])
    assert (
        len(
            {(y.op.body, y.inputs) for y in sg.graph.traversal.toposort(f.rewritten) if hasattr(y.op, "body")}
        )
        == 2
    )
    point = np.full((3, 2), 0.3), np.array([0.2, -0.4])
    derivative_checker(lambda a, b: sg.clone(cost, {x: a, w: b}), *point)(*point)
    assert_allclose(pickle.loads(pickle.dumps(f))(*point)[1], f(*point)[1])


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: T.log((1 + T.exp(-x)) ** -1),
        lambda x: T.log(T.inv(T.exp(-1 * x).copy() + 1)),
        lambda x: T.log(T.exp(x) / (1 + T.exp(x))),
        lambda x: T.log(-sigmoid(-x) + 1),
        lambda x: T.log(-(sigmoid(-x) - 1)),
        lambda x: T.log(T.ones_like(x) - sigmoid(-x)),
        lambda x: T.log((1 - sigmoid(-x).copy()).copy()),
        lambda x: T.log1p(-1 * sigmoid(-x)),
        lambda x: T.log(sigmoid(x) * sigmoid(x)) / 2,
        lambda x: -T.log(1 + T.exp(-x) * 1),
    ],
)
def test_spellings_of_log_sigmoid(spelling):
    check(spelling, *FORMS["sigmoid"][2:], tolerance=1e-12)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: T.log(T.exp(x) / T.exp(x).sum(1, keepdims=True)),
        lambda x: T.log((e := T.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True)),
        lambda x: T.log(2 * (e := T.exp(x - x.max(1)[:, None])) / e.sum(1)[:, None]) - np.log(2),
        lambda x: x - T.log(T.exp(x).copy().sum(1))[:, None],
        lambda x: x - T.log(T.exp(x).mean(1))[:, None] - np.log(2),
    ],
)
def test_spellings_of_log_softmax(spelling):
    check(spelling, *FORMS["softmax"][2:], tolerance=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
@pytest.mark.parametrize(
    "tail", [lambda x: 0.5 * T.erfc(x), lambda x: (1 - T.erf(x)) / 2, lambda x: (1 + T.erf(-x)) * 0.5]
)
def test_the_log_of_a_normal_tail(tail, dtype, tolerance):
    points = np.array([-1, 0, 3, 8, 8.5, 30, 1e6], dtype)
    found = run(lambda x: [T.log(tail(x)), T.grad(T.log(tail(x)).sum(), x)], points)
    with mpmath.workdps(40):
        xs = [mpmath.mpf(x) for x in points.tolist()]
        value = [mpmath.log(mpmath.erfc(x) / 2) for x in xs]
        slope = [-2 * mpmath.exp(-x * x) / mpmath.sqrt(mpmath.pi) / mpmath.erfc(x) for x in xs]
    assert_allclose(found, np.array([value, slope], float), rtol=tolerance)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_log_of_a_determinant_that_is_out_of_range(scale):
    def build(a):
        logarithm = T.log(T.linalg.det(a))
        return [
            logarithm,
            T.log(abs(T.linalg.det(a[::-1]))),
            T.log(T.linalg.det(a[::-1])),
            T.grad(logarithm, a),
        ]

    *values, slope = run(build, scale * np.eye(150))
    assert_allclose(values, [150 * np.log(scale)] * 2 + [np.nan])
    assert_allclose(slope, np.eye(150) / scale)


def test_the_log_of_a_singular_determinant_can_be_left_out():
    stack = np.array([np.ones((2, 2)), 2 * np.eye(2)])
    assert_allclose(
        run(lambda a: T.grad(T.log(T.linalg.det(a))[1], a), stack), [np.zeros((2, 2)), np.eye(2) / 2]
    )


W = sg.shared(np.array([0.3, -0.2]))
NEW = np.array([0.9, 0.6])
OLD = 1 / (1 + np.exp(-2 * W.get_value()))

REPLACEMENTS = {
    "input": lambda y, node: sg.function([node], y)(NEW),
    "givens": lambda y, node: sg.function([], y, givens={node: NEW})(),
    "clone": lambda y, node: sg.clone(y, {node: NEW}).eval(),
    "after pickling": lambda y, node: REPLACEMENTS["input"](*pickle.loads(pickle.dumps((y, node)))),
    "in a loop": lambda y, node: sg.map(lambda row: sg.clone(y, {node: row}), NEW[None])[0].eval()[0],
}


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_stable_gradient_follows_any_node_that_it_skips(how, mode):
    p = sigmoid(2 * W)
    rest = 1 - p
    slope = T.grad(T.log(rest).sum(), W)
    assert_allclose(REPLACEMENTS[how](slope, p), -2 * NEW)
    assert_allclose(REPLACEMENTS[how](slope, rest), -2 * OLD * (1 - OLD) / NEW)


def test_a_jacobian_follows_a_replaced_softmax(mode):
    p = softmax(W)
    assert_allclose(sg.function([p], T.jacobian(T.log(p), W))([0.9, 0.1]), [[0.1, -0.1], [-0.9, 0.9]])


def test_replacing_one_node_leaves_the_other_forms_stable(mode):
    x, y = T.dvectors("xy")
    p = sigmoid(x)
    slope = T.grad(T.log(p).sum() + T.log(sigmoid(x + y)).sum(), x)
    assert_allclose(sg.function([x, p], slope, givens={y: x - 900})([0.0], [0.75]), [1.25])


def test_asking_for_a_skipped_node_leaves_the_gradient_behind_it_stable(mode):
    def slopes(x):
        p = sigmoid(x)
        return T.grad(T.log(p).sum() + p.sum(), [p, x])

    assert_allclose(run(slopes, [-900.0, 0]), [[np.inf, 3], [1, 0.75]])


def test_the_fallback_leaves_nothing_in_the_compiled_graph():
    x = T.dvector()
    plain, stable = (
        sg.function([x], T.grad(f(x).sum(), x)) for f in (T.nnet.log_softmax, lambda v: T.log(softmax(v)))
    )
    assert op_names(stable) == op_names(plain)
