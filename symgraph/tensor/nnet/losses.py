"""Cross-entropies. Given a softmax or a sigmoid, each is stable in value and gradient."""

from typing import Any

from symgraph.graph.variable import FLOATS, Variable, rejection
from symgraph.ops.base import as_variable
from symgraph.ops.host import Assert
from symgraph.ops.scalar import Log, Softplus
from symgraph.ops.views import Iota, SpecifyShape, positions, sizes_of
from symgraph.tensor import reductions
from symgraph.tensor.elementwise import cast


def binary_crossentropy(output: Any, target: Any) -> Variable:
    p = as_variable(output)
    t = cast(target, p.dtype) if as_variable(target).dtype not in FLOATS else as_variable(target)
    return -(t * Log(p) + (1 - t) * Log(1 - p))


def sigmoid_binary_crossentropy(output: Any, target: Any) -> Variable:
    """The same, from logits."""
    x = as_variable(output)
    t = cast(target, x.dtype) if as_variable(target).dtype not in FLOATS else as_variable(target)
    return t * Softplus(-x) + (1 - t) * Softplus(x)


def categorical_crossentropy(coding_dist: Any, true_dist: Any) -> Variable:
    """Along the last axis. `true_dist` is distributions of the same shape, or integer labels."""
    p, t = as_variable(coding_dist), as_variable(true_dist)
    if t.ndim == p.ndim:
        return -reductions.sum((t if t.dtype in FLOATS else cast(t, p.dtype)) * Log(p), axis=-1)
    if t.ndim != p.ndim - 1 or t.dtype in FLOATS:
        raise rejection(
            "{1} is neither distributions like {0} nor integer labels for it", p, t, kind=TypeError
        )
    sizes = sizes_of(p)[:-1]
    labels = SpecifyShape(tuple(range(t.ndim)))(cast(t, "int64"), *sizes)
    labels = Assert("a label is negative", "IndexError")(labels, labels >= 0)
    rows = [Iota()(size) if t.ndim == 1 else positions(size, axis, t.ndim) for axis, size in enumerate(sizes)]
    return -Log(p[*rows, labels])
