"""A product with a one-hot, identity or diagonal matrix is a gather or a scatter."""

from typing import NamedTuple

import numpy as np

from symgraph.compile.sized.broadcasts import is_whole_range
from symgraph.compile.sized.local import sized
from symgraph.compile.sized.shapes import Shapes, applied, number_like
from symgraph.graph.variable import INTEGERS, Constant, Variable, constant
from symgraph.ops.base import Cast
from symgraph.ops.indexing import Gather, Scatter, is_sparse
from symgraph.ops.reductions import Dot, Max, Sum
from symgraph.ops.scalar import Add, Eq, Maximum, Minimum, Mul, Neg, Switch
from symgraph.ops.views import Broadcast, DimShuffle, Iota, Reshape, insert_axes, shuffle
from symgraph.rewrites.patterns import number

_MAX_DEPTH = 5  # of ops between a product and the comparison that makes its zeros


class _OneHot(NamedTuple):
    """A tensor that is zero along `axis`, except at `labels`, where it has `values`. Both lack that axis."""

    axis: int
    labels: Variable
    values: Variable


@sized(Dot)
def product_with_one_hot(op: Dot, out: Variable, shapes: Shapes) -> Variable | None:
    """one_hot(i) @ w = w[i], and one_hot(i).T @ w adds each row of w to the row that i names."""
    for position, x in enumerate(out.inputs):
        found = _one_hot(x, shapes, _MAX_DEPTH) if x.ndim == 2 else None
        if not (found and _is_long(x, found, shapes)):
            continue
        other = out.inputs[1 - position]
        axis = other.ndim - 1 if position else 0  # of the other operand, which the product sums over
        weights = insert_axes(found.values, range(1, other.ndim - axis))
        if found.axis == 1 - position:
            return applied(Mul, weights, Gather(axis)(other, found.labels))
        terms = applied(Mul, weights, other)
        if is_whole_range(found.labels, shapes[out][axis], shapes):
            return terms
        if out.dtype == "float16":  # each term would be rounded before the sum
            continue
        return Scatter(axis)(Broadcast()(number_like(0, out), *shapes.lengths(out)), terms, found.labels)
    return None


@sized(Sum)
def total_of_one_hot(op: Sum, out: Variable, shapes: Shapes) -> Variable | None:
    """A row's sum is its one element. In the gradient of diag(v) @ a, that is the diagonal of a product."""
    (x,) = out.inputs
    found = (
        _of_scaled(x, shapes, 1) if x.op is Switch and x.inputs[0].op is Eq and len(op.axes) == 1 else None
    )
    if not (found and _is_long(x, found, shapes)):
        return None
    is_diagonal = is_whole_range(found.labels, shapes[x][found.axis], shapes)
    return found.values if is_diagonal or op.axes == (found.axis,) else None


def _is_long(x: Variable, found: _OneHot, shapes: Shapes) -> bool:
    return shapes.sizes.surely_at_most(shapes.heuristics.min_one_hot, shapes[x][found.axis])


@sized(Max)
def rows_selected_by_labels(op: Max, out: Variable, shapes: Shapes) -> Variable | None:
    """y[arange(n), labels] selects an element of every row, so its gradient need not mask any."""
    is_any = out.dtype == "bool" and len(op.axes) == 1
    found = _of_scatter(out.inputs[0], op.axes[0], shapes) if is_any else None
    return found and found.values


def _one_hot(x: Variable, shapes: Shapes, depth: int) -> _OneHot | None:
    if isinstance(x, Constant):
        return _of_constant(x)
    if x.op is None or not depth:
        return None
    if x.op is Eq:
        left, right = x.inputs
        return _of_comparison(x, left, right, shapes) or _of_comparison(x, right, left, shapes)
    if isinstance(x.op, Scatter):
        return _of_scatter(x, 1, shapes) or _of_scatter(x, 0, shapes)
    if x.op in (Mul, Switch):
        return _of_scaled(x, shapes, depth - 1)
    if not (isinstance(x.op, Cast | DimShuffle | Gather | Reshape) or x.op is Neg):
        return None
    source, *others = x.inputs
    if source.ndim < 2 or not (found := _one_hot(source, shapes, depth - 1)):
        return None
    if isinstance(x.op, Cast) or x.op is Neg:
        return found._replace(values=applied(x.op, found.values))
    if isinstance(x.op, DimShuffle):
        return found._replace(axis=1 - found.axis) if source.ndim == 2 and x.op.order == (1, 0) else None
    if found.axis != source.ndim - 1 or x.ndim < 2 or shapes[x][-1] != shapes[source][-1]:
        return None
    if isinstance(x.op, Gather):
        is_of_rows = x.op.axis + len(others) < source.ndim
        return _OneHot(x.ndim - 1, *(x.op(y, *others) for y in found[1:])) if is_of_rows else None
    return _OneHot(x.ndim - 1, *(x.op(y, *shapes.lengths(x)[:-1]) for y in found[1:]))


def _of_constant(x: Constant) -> _OneHot | None:
    if x.ndim != 2 or not x.data.size or np.count_nonzero(x.data[0]) > 1:
        return None
    is_set = x.data != 0
    if is_set.sum(1).max() > 1:
        return None
    labels, rows = is_set.argmax(1), np.arange(len(is_set))
    index = Iota()(constant(len(rows))) if (labels == rows).all() else constant(labels, dtype="int64")
    return _OneHot(1, index, constant(x.data[rows, labels]))


def _of_comparison(x: Variable, labels: Variable, classes: Variable, shapes: Shapes) -> _OneHot | None:
    """labels[..., None] == arange(k)."""
    order = classes.op.order if isinstance(classes.op, DimShuffle) else (0,)
    source = classes.inputs[0] if isinstance(classes.op, DimShuffle) else classes
    if not isinstance(source.op, Iota) or 0 not in order or labels.dtype not in INTEGERS:
        return None
    axis, (count,) = x.ndim - len(order) + order.index(0), shapes[source]
    if shapes[labels] != (*shapes[x][:axis], 1, *shapes[x][axis + 1 :]) or count != shapes[x][axis]:
        return None
    rest = tuple(other for other in range(x.ndim) if other != axis)
    is_view = isinstance(labels.op, DimShuffle) and labels.op == DimShuffle(rest).inverse(x.ndim)
    labels = labels.inputs[0] if is_view and labels.inputs[0].ndim == len(rest) else shuffle(labels, rest)
    if is_whole_range(labels.inputs[0] if isinstance(labels.op, Gather) else labels, count, shapes):
        return _OneHot(axis, labels, shapes.broadcast(constant(True), labels))
    clipped = Minimum(Maximum(labels, 0), source.inputs[0] - 1)
    return _OneHot(axis, clipped, Eq(labels, clipped))


def _of_scatter(x: Variable, axis: int, shapes: Shapes) -> _OneHot | None:
    """The gradient of y[arange(n), labels], or of a diagonal."""
    if not (is_sparse(x) and x.ndim == len(x.inputs) - 2 == 2):
        return None
    zeros, values, *indices = x.inputs
    rows, labels = indices[1 - axis], indices[axis]
    if not (is_whole_range(rows, shapes[x][1 - axis], shapes) and shapes[labels] == shapes[rows]):
        return None
    return _OneHot(axis, labels, shapes.broadcast(applied(Add, values, zeros.inputs[0]), rows))


def _of_scaled(x: Variable, shapes: Shapes, depth: int) -> _OneHot | None:
    """A one-hot matrix times anything, or a switch that gives zero where one is zero, as `diag` does."""
    assert x.op is not None
    if x.ndim != 2 or (x.op is Switch and number(x.inputs[2]) != 0):
        return None
    for y in x.inputs[:2]:
        if shapes[y] == shapes[x] and (found := _one_hot(y, shapes, depth)):
            rows = Iota()(shapes.lengths(x)[1 - found.axis])
            entries = (rows, found.labels) if found.axis else (found.labels, rows)
            inputs = (
                found.values if z is y else Gather(0)(shapes.broadcast(z, x), *entries) if z.ndim else z
                for z in x.inputs
            )
            return found._replace(values=applied(x.op, *inputs))
    return None
