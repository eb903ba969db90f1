"""Selections that are sure to take something from every row.

A matmul's gradient zeroes the rows of which nothing was selected, in a copy of its operand. After a lookup of
labels or under a causal mask there is no such row, and these rules say so.
"""

from symgraph.compile.sized.local import sized
from symgraph.compile.sized.shapes import Shapes
from symgraph.graph.variable import Op, Variable, constant
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.indexing import Scatter
from symgraph.ops.reductions import Max
from symgraph.ops.scalar import Ge, Le
from symgraph.ops.views import Broadcast, DimShuffle, Iota, Reshape
from symgraph.rewrites.patterns import number


def counted_axis(x: Variable) -> int | None:
    """If `x` is 0, 1, 2, ... along one axis: that axis, counted from the end as a negative number."""
    if isinstance(x.op, DimShuffle) and isinstance(x.inputs[0].op, Iota) and 0 in x.op.order:
        return x.op.order.index(0) - x.ndim
    return -1 if isinstance(x.op, Iota) else None


def _unrepeated(x: Variable) -> Variable:
    return x.inputs[0] if isinstance(x.op, Broadcast) else x


@sized(Elemwise)
def position_is_not_negative(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """arange(n) >= 0."""
    is_true = op is Ge and number(out.inputs[1]) == 0 and counted_axis(out.inputs[0]) is not None
    return shapes.broadcast(constant(True), out) if is_true else None


@sized(Reshape)
def reshape_of_one_value(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """reshape(broadcast(scalar)) = broadcast(scalar)."""
    (x, *_), value = out.inputs, _unrepeated(out.inputs[0])
    return shapes.broadcast(value, out) if value is not x and value.ndim == 0 else None


@sized(Max)
def any_of_a_triangle(op: Max, out: Variable, shapes: Shapes) -> Variable | None:
    """Each row and each column of the square i <= j has its element on the diagonal."""
    (x,) = out.inputs
    axis = op.axes[0] - x.ndim if len(op.axes) == 1 else None
    if isinstance(x.op, DimShuffle) and x.op.order[-2:] == (0, 1) and x.inputs[0].ndim == 2:
        (x,) = x.inputs
    if x.op not in (Le, Ge):
        return None
    first, second = (counted_axis(y) for y in x.inputs)
    if first is None or second is None or first == second or axis not in (first, second):
        return None
    return shapes.broadcast(constant(True), out) if shapes[x][first] == shapes[x][second] else None


@sized(Max)
def any_of_a_lookup(op: Max, out: Variable, shapes: Shapes) -> Variable | None:
    """x[arange(n), labels] selects an element of each row."""
    (x,) = out.inputs
    if x.dtype != "bool" or not isinstance(x.op, Scatter) or x.op.axis != 0 or op.axes != (x.ndim - 1,):
        return None
    _, values, *indices = x.inputs
    rank, lengths = x.ndim - 1, shapes[x][:-1]
    if number(_unrepeated(values)) != 1 or len(indices) != x.ndim or indices[-1].ndim > rank:
        return None
    counts_rows = all(
        counted_axis(index) == axis - rank and shapes[index][axis - rank] == length
        for axis, (index, length) in enumerate(zip(indices, lengths, strict=False))
    )
    has_a_label_each = 1 not in lengths or shapes.padded(indices[-1], rank) == lengths
    return shapes.broadcast(constant(True), out) if rank and counts_rows and has_a_label_each else None
