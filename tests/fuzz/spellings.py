"""Steps in the spellings that the sized rewrites match. Half are differentiated too."""

from functools import reduce

import numpy as np

import symgraph.tensor as T
from tests.fuzz.values import Unfit


def _matrix(b, x):
    if x.ndim != 2 or not x.is_float or max(x.shape) > 301:
        return b.leaf((b.pick([17, 5, 33, 2]), b.pick([9, 40, 3])), b.float)
    return x


def _with_slope(b, y, *sources):
    """`y`, or the gradient of a weighted total of it."""
    if b.one_in(2) or not y.is_float:
        return y
    slope = lambda v, w, s: T.grad(T.sum(v * w), s, disconnected_inputs="ignore")  # noqa: E731
    return b.apply(slope, y, b.operand(y.shape, y.dtype), b.pick(sources), rounds=True)


def chain(b, x):
    x = _matrix(b, x)
    width = b.pick([17, 33, 9])
    y, v = b.operand((x.shape[1], width), x.dtype), b.operand((width,), x.dtype)
    forms = [
        lambda p, q, u: p @ q @ u,
        lambda p, q, u: u @ (p @ q).T,
        lambda p, q, u: -(p @ q / 3) @ u,
        lambda p, q, u: (p @ q).sum(b.pick([0, 1, None])),
        lambda p, q, u: p @ (T.outer(q @ u, u) @ q.T),
        lambda p, q, u: (p[None] @ q[None]) @ T.stack([u, -u])[:, :, None],
        lambda p, q, u: T.sum(p[:, :, None] * q, axis=1),
        lambda p, q, u: (
            p @ q @ T.linalg.inv(T.eye(u.shape[0], dtype=u.dtype) + T.tanh(T.outer(u, u[::-1])) / 64) @ u
        ),
    ]
    return _with_slope(b, b.apply(b.pick(forms), x, y, v, rounds=True), x, y, v)


def one_hot(b, x):
    x = _matrix(b, x)
    if not x.shape[0]:
        raise Unfit
    labels, v = b.leaf(b.pick([(7,), (3, 2)]), "int64", x.shape[0]), b.operand(x.shape[:1], x.dtype)
    hot = lambda p, i: T.one_hot(i, p.shape[0], p.dtype)  # noqa: E731
    forms = [
        lambda p, i, u: hot(p, i) @ p,
        lambda p, i, u: hot(p, i.flatten()).T @ p[i.flatten()],
        lambda p, i, u: T.cast(T.eq(T.arange(p.shape[0])[:, None], i.flatten()), p.dtype).T @ p,
        lambda p, i, u: T.eye(p.shape[0], dtype=p.dtype)[i] @ u,
        lambda p, i, u: p.T @ T.diag(u),
        lambda p, i, u: T.eye(3, p.shape[0], b.between(-1, 1), p.dtype) @ p,
        lambda p, i, u: np.eye(x.shape[0], dtype=x.dtype)[::-1] @ p,
    ]
    return _with_slope(b, b.apply(b.pick(forms), x, labels, v), x, v)


def _next_row(x, k):
    return T.set_subtensor(x[k], T.sin(x[k - 1]))


def part(b, x):
    """A small part of what is stored whole."""
    x = _matrix(b, x)
    if not x.shape[0]:
        raise Unfit
    y, rows = b.operand(x.shape[::-1], x.dtype), b.leaf(b.pick([(2,), ()]), "int64", x.shape[0])
    key = b.pick([lambda i: i, lambda i: (slice(None), i), lambda i: slice(2), lambda i: slice(None, -3, -1)])
    forms = [
        lambda p, q, i: T.tanh(p @ q)[key(i)],
        lambda p, q, i: (T.nnet.softmax(p) @ q - p.sum(1))[key(i)],
        lambda p, q, i: T.diag(2 - (p @ q).T * p.sum(1)),
        lambda p, q, i: T.trace(p @ q),
        lambda p, q, i: (p @ q)[i.flatten(), i.flatten()[::-1]],
        lambda p, q, i: T.cumsum(p, 0)[-1],
        lambda p, q, i: p[T.arange(1, p.shape[0])] + p[np.arange(x.shape[0] - 1)[::-1]],
        lambda p, q, i: reduce(_next_row, range(min(x.shape[0], 9)), p),
        lambda p, q, i: T.concatenate([p, q.T, p])[b.pick([1, slice(1, 2), slice(None, -3, -1)])],
        lambda p, q, i: T.stack([T.sin(p[k]) for k in range(min(x.shape[0], 6))]),
        lambda p, q, i: p[..., None] ** np.array([0, 3, 1, 2], x.dtype),
    ]
    return _with_slope(b, b.apply(b.pick(forms), x, y, rows, rounds=True), x, y)


def end_of_sort(b, x):
    x = b.bitwise(x)
    axis, sort = b.axis(x), b.pick([T.sort, T.argsort])
    keys = [
        b.pick([slice(None), slice(None, None, -1)]),
        b.pick([0, -1, slice(2), slice(-2, None), slice(1, 3)]),
    ]
    before = (slice(None),) * axis
    return _with_slope(b, b.apply(lambda v: sort(v, axis)[*before, keys[0]][*before, keys[1]], x), x)


def masked(b, x):
    x = b.bitwise(b.floating(x))
    y = b.operand(x.shape, x.dtype)
    forms = [
        lambda u, v: T.sum(u[u > 0] * v[u > 0]),
        lambda u, v: u[T.nonzero(u > 0)] @ v[T.nonzero(u > 0)],
        lambda u, v: T.nonzero_values(u).max() + v[u > 0].min(),
        lambda u, v: T.sum((v[u > 0] - v[u > 0].mean()) ** 2),
        lambda u, v: b.pick([T.set_subtensor, T.inc_subtensor])(v[u > 0], 2 * u[u > 0]),
    ]
    return _with_slope(b, b.apply(b.pick(forms), x, y), x)


def nested_slopes(b, x):
    """A net that is written twice, each time on its own `x + 0`."""
    x = _matrix(b, x)
    w = b.operand((x.shape[1],) * 2, x.dtype)

    def residuals(p, q):
        first, second = p + 0, p + 0
        net = lambda z: T.sin(T.tanh(z @ q / 8) @ q / 8)  # noqa: E731
        return net(first) * T.grad(net(second).sum(), second)[:, :1]

    return _with_slope(b, b.apply(residuals, x, w, rounds=True), w, x)


def changed_rows(b, cell):
    """The next value of a table, after a step along a function of the gradient of some of its rows."""
    axis = b.axis(cell)
    if not (cell.is_float and cell.shape[axis]) or b.is_wide or b.oddity is not None:
        raise Unfit
    first, second = (b.leaf(b.pick([(3,), (2, 1), ()]), "int64", cell.shape[axis]) for _ in range(2))
    forms = [
        lambda w, g: T.clip(g, -1, 1),
        lambda w, g: T.tanh(g) / (1 + w * w),
        lambda w, g: g / (1 + T.sqrt(T.sum(g * g))),
        lambda w, g: g / (1 + T.linalg.norm(g)),
        lambda w, g: g / (1 + abs(g).max(-1, keepdims=True)),
    ]

    def step(w, i, j):
        others = T.sum(T.take(w, j, axis) ** 2) if b.one_in(2) else 0
        return w - 0.25 * b.pick(forms)(w, T.grad(T.sum(T.sin(T.take(w, i, axis))) + others, w))

    return b.apply(step, cell, first, second, rounds=True)


STEPS = [chain, one_hot, part, end_of_sort, masked, nested_slopes]
