"""Reductions over some axes, and the matrix product."""

from typing import Any

import numpy as np

from symgraph.graph.sizes import Dims, Operand, RuleError, Sizes
from symgraph.graph.variable import Array, Op, TensorType, Variable, constant
from symgraph.ops.control import Body, Scan
from symgraph.ops.promotion import lowest
from symgraph.ops.scalar import Eq, Mul, Switch
from symgraph.ops.views import Broadcast, SumTo, broadcast_like, insert_axes, mT, positions, shuffle, sizes_of


def wide(x: Array) -> Array:
    """The oracle accumulates floats in float64."""
    return x.astype(np.float64, copy=False) if x.dtype.kind == "f" else x


class Reduction(Op):
    axes: tuple[int, ...]

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return tuple(size for axis, size in enumerate(inputs[0].shape) if axis not in self.axes)

    def _require_elements(self, sizes: Sizes, x: Operand) -> None:
        for axis in self.axes:
            if sizes.at_most(x.shape[axis], 0):
                raise RuleError(f"cannot take the {self.name.lower()} of {{0}}: axis {axis} is empty")


class Sum(Reduction):
    def evaluate(self, *values: Array) -> Any:
        return wide(values[0]).sum(self.axes)

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        return broadcast_like(insert_axes(g, self.axes), node.inputs[0])


class Prod(Reduction):
    """Along one axis."""

    def evaluate(self, *values: Array) -> Any:
        return wide(values[0]).prod(self.axes)

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        # The product of the others, from both sides: dividing the result by x would fail at zero.
        (x,), (axis,) = node.inputs, self.axes
        left, right = (running(Mul, 1, x, axis, inclusive=False, reverse=flag) for flag in (False, True))
        return insert_axes(g, self.axes) * left * right


def running(
    op: Op, start: int, x: Variable, axis: int, inclusive: bool = True, reverse: bool = False
) -> Variable:
    """The running sums or products along an axis, as a loop."""
    items = shuffle(x, [axis, *(a for a in range(x.ndim) if a != axis)])
    item, total = (TensorType(x.dtype, shape=items.type.shape[1:])() for _ in range(2))
    body = Body(TensorType("int64", ())(), (item,), (total,), (), (op(total, item),), (), reverse=reverse)
    first = Broadcast()(constant(start, dtype=x.dtype), *sizes_of(items)[1:])
    history = Scan(body, "history", body.updates[0] if inclusive else total)(sizes_of(x)[axis], items, first)
    return shuffle(history, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])


class Max(Reduction):
    """With `allow_empty`, the maximum of nothing is the dtype's lowest value."""

    allow_empty: bool = False

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        if not self.allow_empty:
            self._require_elements(sizes, inputs[0])
        return super().shape(sizes, *inputs)

    def evaluate(self, *values: Array) -> Any:
        (x,) = values
        return x.max(self.axes, initial=lowest(x.dtype.name))

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        return _to_winner(g, node.inputs[0], ArgMax(self.axes))


class Min(Reduction):
    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        self._require_elements(sizes, inputs[0])
        return super().shape(sizes, *inputs)

    def evaluate(self, *values: Array) -> Any:
        return values[0].min(self.axes)

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        return _to_winner(g, node.inputs[0], ArgMin(self.axes))


class ArgMax(Reduction):
    """The first position of the maximum, counted in C order over `axes`. NaN wins."""

    may_be_weak = False

    def dtype(self, *inputs: Variable) -> str:
        return "int64"

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        self._require_elements(sizes, inputs[0])
        return super().shape(sizes, *inputs)

    def evaluate(self, *values: Array) -> Any:
        return self._rows(values[0]).argmax(-1)

    def _rows(self, x: Array) -> Array:
        moved = np.moveaxis(x, self.axes, range(-len(self.axes), 0))
        kept = x.ndim - len(self.axes)
        return moved.reshape(*moved.shape[:kept], np.prod(moved.shape[kept:], dtype=int))


class ArgMin(ArgMax):
    def evaluate(self, *values: Array) -> Any:
        return self._rows(values[0]).argmin(-1)


def _to_winner(g: Variable, x: Variable, winner: ArgMax) -> Variable:
    """Send `g` to one element of each group, so that ties share a total of 1."""
    sizes, (first, *others) = sizes_of(x), winner.axes
    flat = positions(sizes[first], first, x.ndim)
    for axis in others:
        flat = flat * sizes[axis] + positions(sizes[axis], axis, x.ndim)
    return Switch(Eq(flat, insert_axes(winner(x), winner.axes)), insert_axes(g, winner.axes), 0)


class Dot(Op):
    """`numpy.matmul` on operands of rank 1 and 2, or on stacks of matrices of equal rank."""

    def weak(self, *inputs: Variable) -> bool:
        return all(x.type.weak for x in inputs)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        x, y = (operand.shape for operand in inputs)
        problem = "cannot multiply {0} by {1}"
        sizes.same(x[-1], y[-2:][0], problem)
        return sizes.broadcast([x[:-2], y[:-2]], problem) + x[-2:-1] + y[1:][-1:]

    def evaluate(self, *values: Array) -> Any:
        return np.matmul(*map(wide, values))

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        x, y = node.inputs
        if node.inputs[1 - position].ndim == 1:
            outer = g.ndim > 0
            return (g[:, None] if outer else g) * y if position == 0 else (x[:, None] if outer else x) * g
        if node.inputs[position].ndim == 1:
            return self(y, g) if position == 0 else self(g, x)
        result = self(g, mT(y)) if position == 0 else self(mT(x), g)
        return SumTo()(result, *sizes_of(node.inputs[position])) if x.ndim > 2 else result
