"""The loss, KL(P || Q), in its two parts: sum(P * -log(kernel)) attracts, and log(sum(kernel)) repels."""

from collections.abc import Callable

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.gradient import disconnected_grad, grad_scale
from symgraph.manifold.affinities import Segments
from symgraph.manifold.arrays import Array

# Subtracting each point's pair with itself is faster than masking it, but a small map's Z can be far below n.
_MOST_TO_MASK = 1000


def squared_distances(points: sg.Variable, others: sg.Variable) -> sg.Variable:
    """From each of n points to each of its m `others`, whose shape is (n, m, d) or (m, d)."""
    return squared_gaps(points[..., None, :], others, axis=-1)


def squared_gaps(points: sg.Variable, others: sg.Variable, axis: int) -> sg.Variable:
    """The squared distances between two arrays that broadcast, with their coordinates along `axis`.

    Only the points get a gradient. The slope of a square is doubled for each point, and not for each pair.
    """
    gaps = grad_scale(points, 2) - disconnected_grad(others)
    return T.sum(gaps * disconnected_grad(gaps), axis=axis)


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


def clipped(indices: sg.Variable, length: int) -> sg.Variable:
    """Unsigned indices, in a form that spares each call a pass to check that they are below `length`."""
    return T.minimum(indices, length - 1)


def attraction(points: sg.Variable, joint: Array | Segments, size: int, dimensions: int) -> sg.Variable:
    """`joint` is P, dense or sparse."""
    if not isinstance(joint, Segments):
        P = sg.shared(joint, "P", borrow=True)
        return over_pairs(lambda a, b: T.sum(P * surprise(squared_distances(a, b), dimensions)), points)
    rows, columns, values = (sg.shared(x, borrow=True) for x in joint)
    owners, partners = clipped(rows, size), clipped(columns.mT, size)
    return over_pairs(
        lambda a, b: T.sum(values.mT * surprise(squared_distances(a[owners], b[partners]), dimensions)),
        points,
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


def entropy(joint: Array | Segments) -> float:
    """The part of the divergence that the map cannot change."""
    values = (joint.values if isinstance(joint, Segments) else joint).ravel()
    blocks = (values[start : start + (1 << 16)] for start in range(0, len(values), 1 << 16))
    return -sum(float(np.sum(p * np.log(np.maximum(p, 1e-37)), dtype="float64")) for p in blocks)
