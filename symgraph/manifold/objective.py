"""The loss, KL(P || Q), in its two parts: sum(P * -log(kernel)) attracts, and log(sum(kernel)) repels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

import symgraph as sg
import symgraph.tensor as T
from symgraph.gradient import disconnected_grad, grad_scale
from symgraph.manifold.arrays import Array, row_blocks, segments

_SEGMENT = 32  # neighbours: whole vectors, yet little padding for a row of about 130
# Subtracting each point's pair with itself is faster than masking it, but a small map's Z can be far below n.
_MOST_TO_MASK = 1000


def squared_distances(points: sg.Variable, others: sg.Variable) -> sg.Variable:
    """From each of n points to each of its m `others`, whose shape is (n, m, d) or (m, d).

    Only the points get a gradient. The slope of a square is doubled for each point, and not for each pair.
    """
    gaps = grad_scale(points, 2)[..., None, :] - disconnected_grad(others)
    return T.sum(gaps * disconnected_grad(gaps), axis=-1)


def kernel(squares: sg.Variable, dimensions: int) -> sg.Variable:
    """Student's t, with scikit-learn's degrees of freedom: one fewer than the map has dimensions."""
    freedom = max(dimensions - 1, 1)

    def base(x: sg.Variable) -> sg.Variable:
        return 1 / (1 + x * (1 / freedom))

    def value(x: sg.Variable) -> sg.Variable:
        whole = base(x) ** ((freedom + 1) // 2)
        return whole if freedom % 2 else whole * T.sqrt(base(x))

    def vjp(g: sg.Variable, x: sg.Variable, out: sg.Variable) -> sg.Variable:
        """The chain rule would divide again."""
        return -(g * out * base(x) * ((freedom + 1) / (2 * freedom)))

    result: sg.Variable = sg.custom_gradient(value, vjp)(squares)
    return result


def surprise(squares: sg.Variable, dimensions: int) -> sg.Variable:
    """-log(kernel)."""
    if (freedom := dimensions - 1) <= 1:
        return T.log1p(squares)
    return T.log1p(squares * (1 / freedom)) * (dimensions / 2)


def over_pairs(total: Callable[[sg.Variable, sg.Variable], sg.Variable], points: sg.Variable) -> sg.Variable:
    """total(points, points), for a symmetric `total`.

    Both arguments have the same derivative, so twice the first one's will do. Each point then sums its own
    gradient, and nothing is scattered to its partners.
    """
    return total(grad_scale(points, 2), disconnected_grad(points))


def attraction(points: sg.Variable, joint: Any, dimensions: int) -> sg.Variable:
    """`joint` is P, dense or sparse."""
    if not sparse.issparse(joint):
        P = sg.shared(joint, "P", borrow=True)
        return over_pairs(lambda a, b: T.sum(P * surprise(squared_distances(a, b), dimensions)), points)
    owners, partners, P = (sg.shared(array, borrow=True) for array in _segments(joint))
    return over_pairs(
        lambda a, b: T.sum(P * surprise(squared_distances(a[owners], b[partners]), dimensions)), points
    )


def exact_normaliser(points: sg.Variable, size: int, dimensions: int) -> sg.Variable:
    """Z, the kernel's sum over all pairs of different points. The compiler stores nothing for a pair."""

    def total(a: sg.Variable, b: sg.Variable) -> sg.Variable:
        pairs = kernel(squared_distances(a, b), dimensions)
        if size > _MOST_TO_MASK:
            return without_own_pairs(T.sum(pairs), size)
        return _with_gradient_of(T.sum(pairs), T.sum(T.switch(T.eye(size, dtype="bool"), 0, pairs)))

    return over_pairs(total, points)


def without_own_pairs(whole: sg.Variable, size: int) -> sg.Variable:
    """Z, from a sum in which each point has counted itself."""
    return _with_gradient_of(whole, T.maximum(whole - size, 1e-6 * size))


def _with_gradient_of(whole: sg.Variable, value: sg.Variable) -> sg.Variable:
    """A point does not repel itself, so the gradient of the whole sum will do. It need not wait for Z."""
    return T.add(disconnected_grad(value), whole - disconnected_grad(whole))


def entropy(joint: Any) -> float:
    """The part of the divergence that the map cannot change."""
    values = joint.data if sparse.issparse(joint) else joint.ravel()
    blocks = (values[start : start + (1 << 16)] for start in range(0, len(values), 1 << 16))
    return -sum(float(np.sum(p * np.log(np.maximum(p, 1e-37)), dtype="float64")) for p in blocks)


def _segments(joint: Any) -> tuple[Array, Array, Array]:
    """The rows of a sparse matrix, cut to one length: each piece's row, its columns and its values."""
    lengths = np.diff(joint.indptr)
    index = "uint16" if len(lengths) <= 1 << 16 else "uint32"  # a step is bound by reading these
    shape = (np.sum(-(-lengths // _SEGMENT)), _SEGMENT)
    owners, columns, values = np.empty(shape[0], index), np.zeros(shape, index), np.zeros(shape, "float32")
    span = slice(0)
    for rows in row_blocks(len(lengths), lengths.max()):
        own, is_filled = segments(lengths[rows], _SEGMENT)
        span, entries = slice(span.stop, span.stop + len(own)), slice(*joint.indptr[[rows.start, rows.stop]])
        owners[span] = own + rows.start
        columns[span][is_filled], values[span][is_filled] = joint.indices[entries], joint.data[entries]
    return owners, columns, values
