"""Dropping the ops that only adapt shapes, and computing once what a broadcast would repeat.

A gradient is built before any shape is known, so it is full of sums that add nothing and of masks that select
everything. These rules move each broadcast towards the results, where constant folding can see through it.
"""

import numpy as np

from symgraph.compile.sized.local import sized
from symgraph.compile.sized.shapes import Shapes, applied, with_rank
from symgraph.graph.variable import FLOATS, Constant, Op, Variable, constant
from symgraph.ops.base import Cast
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.indexing import Gather, Pad, Scatter, Slice, Strided, is_sparse
from symgraph.ops.reductions import Dot, Max, Sum
from symgraph.ops.scalar import Add, Eq, Switch
from symgraph.ops.views import (
    Broadcast,
    DimShuffle,
    Iota,
    Reshape,
    Shape,
    SpecifyShape,
    SumTo,
    insert_axes,
    positions,
    shuffle,
)
from symgraph.rewrites.patterns import number


@sized(Shape)
def known_length(op: Shape, out: Variable, shapes: Shapes) -> Variable | None:
    """Equal lengths become one variable, so that CSE can merge the nodes that read them."""
    length = shapes.canonical_length(shapes[out.inputs[0]][op.axis])
    is_itself = length is not None and length.op == op and length.inputs[0] is out.inputs[0]
    return None if is_itself else length


@sized(Broadcast, SumTo, Reshape, SpecifyShape)
def same_shape(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """These are x if they keep the shape of x. Their requirements were checked on the graph as written."""
    return out.inputs[0] if shapes[out.inputs[0]] == shapes[out] else None


@sized(Reshape)
def reshape_of_reshape(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """Only the last of two reshapes matters."""
    x, *sizes = out.inputs
    return op(x.inputs[0], *sizes) if isinstance(x.op, Reshape) and shapes.are_known(x) else None


@sized(Slice, Pad)
def whole_slice(op: Strided, out: Variable, shapes: Shapes) -> Variable | None:
    """x[0:len(x)] = x."""
    x, step = out.inputs[0], out.inputs[-1]
    return x if number(step) == 1 and shapes[x] == shapes[out] else None


def is_whole_range(index: Variable, length: object, shapes: Shapes) -> bool:
    return isinstance(index.op, Iota) and shapes[index] == (length,)


@sized(Gather)
def whole_gather(op: Gather, out: Variable, shapes: Shapes) -> Variable | None:
    """x[arange(len(x))] = x."""
    x, index, *others = out.inputs
    return x if not others and is_whole_range(index, shapes[x][op.axis], shapes) else None


@sized(SumTo)
def sum_over_known_axes(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """SumTo is the sum over the axes that it shortens to 1."""
    x = out.inputs[0]
    wanted = shapes.padded(out, x.ndim)
    axes = tuple(axis for axis in range(x.ndim) if wanted[axis] != shapes[x][axis])
    if any(wanted[axis] != 1 for axis in axes):
        return None
    total = (Max(axes, allow_empty=True) if x.dtype == "bool" else Sum(axes))(x) if axes else x
    return shuffle(insert_axes(total, axes), range(x.ndim - out.ndim, x.ndim))


def _unrepeated(x: Variable) -> Variable:
    """What `x` is a broadcast of."""
    if isinstance(x.op, Broadcast):
        return x.inputs[0]
    return Constant(x.data.reshape(())) if isinstance(x, Constant) and x.ndim and x.data.size == 1 else x


@sized(Broadcast)
def broadcast_of_broadcast(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """Only the last of two broadcasts matters."""
    x, *sizes = out.inputs
    return None if (source := _unrepeated(x)) is x else op(source, *sizes)


@sized(Elemwise, Cast)
def elementwise_of_broadcast(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """f(broadcast(x), y) = broadcast(f(x, y)). So an array of one number, as an exponent, is that number."""
    sources = [_unrepeated(x) for x in out.inputs]
    if all(a is b for a, b in zip(sources, out.inputs, strict=True)) or (
        out.owner and op.may_fail(out.owner)
    ):
        return None
    return shapes.broadcast(applied(op, *sources), out)


@sized(Elemwise)
def constant_choice(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """switch(true, x, y) = x, and switch(false, x, y) = y."""
    condition = number(out.inputs[0]) if op is Switch else None
    return None if condition is None else shapes.broadcast(out.inputs[1 if condition else 2], out)


@sized(DimShuffle)
def shuffle_of_broadcast(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """shuffle(broadcast(x)) = broadcast(shuffle(x))."""
    (x,) = out.inputs
    if not isinstance(x.op, Broadcast):
        return None
    source = x.inputs[0]
    return shapes.broadcast(op(with_rank(source, x.ndim)) if source.ndim else source, out)


@sized(DimShuffle)
def transpose_of_sum(op: DimShuffle, out: Variable, shapes: Shapes) -> Variable | None:
    """(x.T + y).T = x + y.T, which leaves a gradient's matmuls as terms of one sum."""
    (x,) = out.inputs
    is_turned = x.op is Add and op.order == (1, 0) and any(y.op == op for y in x.inputs)
    return applied(Add, *map(op, x.inputs)) if is_turned and all(y.ndim == 2 for y in x.inputs) else None


@sized(Max)
def maximum_of_broadcast(op: Max, out: Variable, shapes: Shapes) -> Variable | None:
    """max(broadcast(x)) = broadcast(max(x)), if there is something to take it of."""
    (x,) = out.inputs
    if not isinstance(x.op, Broadcast):
        return None
    source, lengths = with_rank(x.inputs[0], x.ndim), shapes[x]
    repeats = [lengths[axis] for axis in op.axes if shapes[source][axis] != lengths[axis]]
    if not all(isinstance(count, int) and count > 0 for count in repeats):
        return None
    return shapes.broadcast(op(source), out)


@sized(Dot)
def product_of_broadcast(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """Equal rows of x give equal rows of x @ y, and likewise for columns of y and for a stack's matrices."""
    for position, x in enumerate(out.inputs):
        if isinstance(x.op, Broadcast) and x.ndim > 1:
            source, depth = with_rank(x.inputs[0], x.ndim), x.ndim - 1 - position
            if any(shapes[source][axis] != shapes[x][axis] for axis in range(x.ndim) if axis != depth):
                lengths = shapes.lengths(source)
                lengths[depth] = shapes.lengths(x)[depth]
                operands = list(out.inputs)
                operands[position] = Broadcast()(x.inputs[0], *lengths)
                return shapes.broadcast(op(*operands), out)
    return None


@sized(Scatter)
def one_item_of_a_few(op: Scatter, out: Variable, shapes: Shapes) -> Variable | None:
    """The gradient of x[:, 0] is a select, which fuses with its readers, if the axis is short."""
    zeros, values, index, *others = out.inputs
    length, place = shapes[out][op.axis], number(index)
    longest = shapes.heuristics.short_loop if out.dtype == "bool" else shapes.heuristics.max_fused_pieces
    is_short = isinstance(length, int) and length <= longest
    if others or place is None or not (is_short and -length <= place < length and is_sparse(out)):
        return None
    if out.dtype == "bool":  # as a constant, since a mask that selects a column selects a part of every row
        is_chosen = insert_axes(constant(np.arange(length) == place % length), range(1, out.ndim - op.axis))
    else:
        is_chosen = Eq(positions(constant(length), op.axis, out.ndim), place % length)
    zero, item = zeros.inputs[0], insert_axes(with_rank(values, out.ndim - 1), [op.axis])
    item = applied(Add, item, zero) if out.dtype in FLOATS else item
    return shapes.broadcast(applied(Switch, is_chosen, item, zero), out)
