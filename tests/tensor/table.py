"""The tensor functions, each with its NumPy twin. In a shape, `n` is the length that the tests vary."""

from collections import namedtuple

import numpy as np
import scipy.special

import symgraph.tensor as T

Case = namedtuple("Case", "build reference shapes shortest longest")
CASES = {}
n = "n"


def case(name, build, *shapes, reference=None, shortest=0, longest=40_001):
    """`build` takes the module first, so that one formula serves both T and NumPy."""
    twin = reference or (lambda *x: build(np, *x))
    CASES[name] = Case(lambda *x: build(T, *x), twin, shapes, shortest, longest)


case("broadcast row", lambda m, x, y: x * y, (n, 5), (5,))
case("broadcast column", lambda m, x, y: x / (2 + y * y), (3, n), (3, 1))
case("outer difference", lambda m, x, y: m.tanh(x[:, None] - y), (n,), (n,), longest=601)
case("clip", lambda m, x: m.clip(x, -0.5, 0.7) ** 2, (n,), longest=33)
case("where", lambda m, x, y: m.where(x > y, x * x, m.exp(y)), (n, 2), (2,), longest=33)
case("logaddexp", lambda m, x, y: m.logaddexp(x, y), (n,), (n,))
for axis in [None, 0, 1, -1, (0, 2)]:
    for keep in [False, True] if axis in (1, (0, 2)) else [False]:
        options = {"axis": axis, "keepdims": keep}
        case(f"sum {options}", lambda m, x, o=options: m.sum(m.sin(x), **o), (3, n, 10))
        case(f"max {options}", lambda m, x, o=options: m.max(x, **o) ** 2, (3, n, 10), shortest=1, longest=33)
case("sum of rows", lambda m, x: m.sum(x * x, axis=1), (n, 19))
case("sum of columns", lambda m, x: m.sum(x * x, axis=0), (n, 19))
case("mean", lambda m, x: m.mean(x * x, axis=0), (n, 2), shortest=1)
case("var", lambda m, x: m.var(x, axis=1, keepdims=True), (4, n), shortest=1)
case("std", lambda m, x: m.std(x, ddof=1), (n, 2), shortest=1)
case("min", lambda m, x: m.min(x * x, axis=0), (n, 3), shortest=1, longest=33)
case("long max", lambda m, x: m.max(x, axis=1), (2, n), shortest=1)
case("argmax", lambda m, x: m.argmax(x, axis=1), (5, n), shortest=1)
case("argmin", lambda m, x: m.argmin(x), (n, 3), shortest=1)
case("argmax of columns", lambda m, x: m.argmax(x, axis=0, keepdims=True), (n, 20), shortest=1)
case("any", lambda m, x: m.any(x > 1.5, axis=0), (n, 3))
case("all", lambda m, x: m.all(x > -1.5, axis=1), (3, n))
case("count", lambda m, x: m.sum(x > 0, axis=0), (n, 3))
case("dot vector vector", lambda m, x, y: m.dot(x, y), (n,), (n,))
case("dot matrix vector", lambda m, x, y: m.dot(x, y), (n, 13), (13,))
case("dot vector matrix", lambda m, x, y: m.dot(x, y), (n,), (n, 13))
case("dot rows", lambda m, x, y: m.tanh(x @ y), (n, 33), (33, 70), longest=1001)
case("dot depth", lambda m, x, y: x.T @ y, (n, 21), (n, 37), longest=5001)
case("dot columns", lambda m, x, y: x @ y.T, (23, 19), (n, 19), longest=5001)
case("dot narrow", lambda m, x, y: m.exp(x) @ y, (n, n), (n, 2), longest=601)
case("dot strided", lambda m, x, y: x[::2, ::-1] @ y[::2, ::3], (40, n), (2, 90), longest=1, shortest=1)
case("dot of rank 3", lambda m, x, y: m.dot(x, y), (2, n, 5), (3, 5, 4), longest=1001)
case("matmul batch", lambda m, x, y: x @ y, (n, 9, 17), (1, 17, 21), longest=301)
case("matmul vector batch", lambda m, x, y: x @ y, (6,), (n, 6, 3), longest=301)
case("tensordot", lambda m, x, y: m.tensordot(x, y, [[0, 2], [1, 0]]), (n, 4, 3), (3, n, 5), longest=5001)
case("outer", lambda m, x, y: m.outer(x, y), (n,), (7,))
case("transpose", lambda m, x: x.T * 2, (n, 18))
case("transpose axes", lambda m, x: x.transpose(2, 0, 1) ** 2, (n, 3, 5))
case("plus its transpose", lambda m, x: m.exp(x) + m.exp(x).T, (n, n), longest=601)
case("reshape merging", lambda m, x: m.exp(x).reshape((-1,)) ** 2, (n, 6))
case("reshape splitting", lambda m, x: (x * x).reshape((x.shape[0], 2, 3)).sum(axis=1), (n, 6))
case("reshape of a transpose", lambda m, x: x.T.reshape((2, x.shape[0], 3)) ** 2, (n, 6))
case("squeeze and expand", lambda m, x: m.expand_dims(m.squeeze(x, 1), (0, 2)) ** 2, (n, 1))
case("slice", lambda m, x: x[1:] * x[:-1], (n,))
case("slice steps", lambda m, x: x[::2, ::-1] ** 2, (n, 5))
case("slice backwards", lambda m, x: x[-2:1:-3] ** 2, (n,))
case("slice past the ends", lambda m, x: x[-100:100, None, 2:1] ** 2, (n, 3))
case("integer and new axes", lambda m, x: x[None, ..., -1, None] ** 2, (n, 3))
case("symbolic slice", lambda m, x: x[x.shape[0] // 3 : x.shape[0] - 1] ** 2, (n, 2))
case("gather rows", lambda m, x: x[[2, 0, -1, 2]] ** 2, (3, n))
case("gather pairs", lambda m, x: x[m.arange(x.shape[0]), m.arange(x.shape[0]) % 4] ** 2, (n, 4))
case("gather apart", lambda m, x: x[[[0], [1]], :, [2, 0, 1]] ** 2, (2, n, 3))
case("take", lambda m, x: m.take(x, [5, -9, 1], axis=1, mode="wrap") ** 2, (n, 4))
case("concatenate", lambda m, x, y: m.concatenate([x, m.exp(y), x[:2]]) ** 2, (n, 3), (2, 3))
case("stack", lambda m, x, y: m.stack([x * y, y], axis=1), (n,), (n,))
case("eye", lambda m, x: x * m.eye(x.shape[0], 20, 3, dtype=x.dtype), (n, 20))
case("arange", lambda m, x: x[::3] * m.arange(x.shape[0], 0, -3, dtype=x.dtype), (n,))
case("zeros and ones", lambda m, x: m.zeros((2, 1), x.dtype) + m.ones_like(x) * x**2, (n,))
for axis in (0, -1):
    for name in ("softmax", "log_softmax"):
        ours, theirs = getattr(T.nnet, name), getattr(scipy.special, name)
        build = lambda m, x, f=ours, a=axis: f(x, a)  # noqa: E731
        case(f"{name} {axis}", build, (n, 11), reference=lambda x, f=theirs, a=axis: f(x, a), shortest=1)
case(
    "logsumexp",
    lambda m, x: m.logsumexp(x, 1),
    (3, n),
    reference=lambda x: scipy.special.logsumexp(x, 1),
    shortest=1,
)


def written(x, key, y, add):
    x = x.copy()
    np.add.at(x, key, y) if add else x.__setitem__(key, y)
    return x


for label, key, shape in [
    ("slice", np.s_[1::2, :2], (2,)),
    ("column", np.s_[:, -1], (n,)),
    ("repeats", np.s_[:, [2, 2, 0]], (n, 3)),
    ("slice and list", np.s_[::-1, None, [1, 0]], ()),
]:
    for add, write in enumerate([T.set_subtensor, T.inc_subtensor]):
        build = lambda m, x, y, k=key, w=write: w(x[k], y) ** 2  # noqa: E731
        twin = lambda x, y, k=key, a=add: written(x, k, y, a) ** 2  # noqa: E731
        case(f"{write.__name__} {label}", build, (n, 3), shape, reference=twin)
