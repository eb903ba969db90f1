"""Steps in the spellings that the sized rewrites match. Half are differentiated too."""

from functools import reduce

import numpy as np

import symgraph.tensor as T
from tests.fuzz.values import Unfit


def matrix(b, x):
    if x.ndim != 2 or not x.is_float or max(x.shape) > 301:
        return b.leaf((b.pick([17, 5, 33, 2]), b.pick([9, 40, 3])), b.float)
    return x


def with_slope(b, y, *sources):
    """`y`, or the gradient of a weighted total of it."""
    if b.one_in(2) or not y.is_float:
        return y
    slope = lambda v, w, s: T.grad(T.sum(v * w), s, disconnected_inputs="ignore")  # noqa: E731
    return b.apply(slope, y, b.operand(y.shape, y.dtype), b.pick(sources), rounds=True)


def chain(b, x):
    x = matrix(b, x)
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
    return with_slope(b, b.apply(b.pick(forms), x, y, v, rounds=True), x, y, v)


def stacked_products(b, x):
    sides = b.pick([(2, 8), (2, 8), (9, 17)])
    count, (rows, depth, columns) = b.pick([9, 37]), (b.between(*sides) for _ in range(3))
    p = b.leaf((count, rows, depth), b.float)
    q = b.operand((count, depth, columns), p.dtype)
    return with_slope(b, b.apply(T.matmul, p, q, rounds=True), p, q)


def given_power(b, x):
    """The exponent is data that holds small integers."""
    x = b.floating(x)
    exponent = b.leaf(b.pick([(), x.shape[-1:]]), "int64", 3)
    power = lambda v, k: (1.5 + T.sin(v)) ** k.astype(v.dtype)  # noqa: E731
    return with_slope(b, b.apply(power, x, exponent, rounds=True), x)


def one_hot(b, x):
    x = matrix(b, x)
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
    return with_slope(b, b.apply(b.pick(forms), x, labels, v), x, v)


def _next_row(x, k):
    return T.set_subtensor(x[k], T.sin(x[k - 1]))


def part(b, x):
    """A small part of what is stored whole."""
    x = matrix(b, x)
    if not x.shape[0]:
        raise Unfit
    y, rows = b.operand(x.shape[::-1], x.dtype), b.leaf(b.pick([(2,), ()]), "int64", x.shape[0])
    key = b.pick([lambda i: i, lambda i: (slice(None), i), lambda i: slice(2), lambda i: slice(None, -3, -1)])
    forms = [
        lambda p, q, i: T.tanh(p @ q)[key(i)],
        lambda p, q, i: (T.nnet.softmax(p) @ q - p.sum(1))[key(i)],
        lambda p, q, i: T.diag(2 - (p @ q).T * p.sum(1)),
        lambda p, q, i: T.trace(p @ q),
        lambda p, q, i: (T.tanh(T.stack([p, -p, p * p], 1) @ q) @ p)[i],
        lambda p, q, i: T.sin(T.stack([p, p * p]) @ q)[:, b.pick([i, -1, slice(None, -3, -1)])],
        lambda p, q, i: (p @ q)[i.flatten(), i.flatten()[::-1]],
        lambda p, q, i: T.cumsum(p, 0)[-1],
        lambda p, q, i: p[T.arange(1, p.shape[0])] + p[np.arange(x.shape[0] - 1)[::-1]],
        lambda p, q, i: reduce(_next_row, range(min(x.shape[0], 9)), p),
        lambda p, q, i: T.concatenate([p, q.T, p])[b.pick([1, slice(1, 2), slice(None, -3, -1)])],
        lambda p, q, i: T.stack([T.sin(p[k]) for k in range(min(x.shape[0], 6))]),
        lambda p, q, i: p[..., None] ** np.array([0, 3, 1, 2], x.dtype),
    ]
    return with_slope(b, b.apply(b.pick(forms), x, y, rows, rounds=True), x, y)


def end_of_sort(b, x):
    x = b.bitwise(x)
    axis, sort = b.axis(x), b.pick([T.sort, T.argsort])
    keys = [
        b.pick([slice(None), slice(None, None, -1)]),
        b.pick([0, -1, slice(2), slice(-2, None), slice(1, 3)]),
    ]
    before = (slice(None),) * axis
    return with_slope(b, b.apply(lambda v: sort(v, axis)[*before, keys[0]][*before, keys[1]], x), x)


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
    form = b.pick(forms)  # a mean may be exact by chance, and not so in the next call
    return with_slope(b, b.apply(form, x, y, rounds=form is forms[3]), x)


def nested_slopes(b, x):
    """A net that is written twice, each time on its own `x + 0`."""
    x = matrix(b, x)
    w = b.operand((x.shape[1],) * 2, x.dtype)

    def residuals(p, q):
        first, second = p + 0, p + 0
        net = lambda z: T.sin(T.tanh(z @ q / 8) @ q / 8)  # noqa: E731
        return net(first) * T.grad(net(second).sum(), second)[:, :1]

    return with_slope(b, b.apply(residuals, x, w, rounds=True), w, x)


def _attention(h, q, is_causal):
    """Two heads, whose queries, keys and values are blocks of one product."""
    projected = (h @ T.concatenate([q, -q, q / 2, q / 4, -q / 2, q / 3], 1)).reshape((*h.shape[:2], 3, 2, -1))
    query, key, value = (projected.transpose(2, 0, 3, 1, 4)[k] for k in range(3))
    return T.nnet.attention(query, key, value, causal=is_causal)


def _gates(y):
    return T.tanh(y[..., :2]) * T.nnet.sigmoid(y[..., 2:4]) + y[..., 4:].sum(-1, keepdims=True)


def _normalised(y):
    centred = y - y.mean(-1, keepdims=True)
    return centred / T.sqrt((centred * centred).mean(-1, keepdims=True) + 1)


def _totals(v, index):
    return T.inc_subtensor(T.zeros_like(v)[index], T.sin(v[index]) / 8)


def layer(b, x):
    """A part of a net, on (batch, time, features)."""
    x = matrix(b, x)
    if 0 in x.shape or max(x.shape) > 40:
        raise Unfit
    width = b.pick([6, 9, 16])
    w, rows = b.operand((x.shape[1], width), x.dtype), b.leaf((2, 70), "int64", x.shape[0])
    labels = b.leaf(x.shape[:1], "int64", width)
    softmax, places = T.nnet.softmax, T.arange(x.shape[0])
    forms = [
        lambda h, q, i, k: _attention(h, q, b.one_in(2)),
        lambda h, q, i, k: _gates(h @ q),
        lambda h, q, i, k: _normalised(T.tanh(_normalised(h) @ q)) @ q.T + h,
        lambda h, q, i, k: softmax(T.sin(T.cumsum(softmax(h @ q), -1))),
        lambda h, q, i, k: T.log(softmax(h[0] @ q))[places, k],
        lambda h, q, i, k: T.log(softmax(h @ q))[T.arange(2)[:, None], places, k],
        lambda h, q, i, k: _totals(h[0, :, 0], i[0]) + _totals(h[1, :, -1], i[1]),
        lambda h, q, i, k: h[0][T.minimum(i.astype("uint8"), np.uint8(x.shape[0] - 1))],
        lambda h, q, i, k: T.diag(h[0, :, 0]) @ h[1] + h[0][places],
        lambda h, q, i, k: T.nnet.conv1d(h.mT, q[:, None, :3], border_mode="half", num_groups=x.shape[1]),
        lambda h, q, i, k: T.tanh((h @ q[:, :6]).reshape((2, x.shape[0], 3, 2))[:, :, 1]),
    ]
    form = b.pick(forms)
    y = b.apply(lambda p, q, *ints: form(T.stack([p, -p / 2]), q / 8, *ints), x, w, rows, labels, rounds=True)
    return with_slope(b, y, x, w)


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


STEPS = [chain, stacked_products, given_power, one_hot, part, end_of_sort, masked, nested_slopes, layer]
