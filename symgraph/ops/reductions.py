"""Reductions over some axes, and the matrix product."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any

import numpy as np

from symgraph.graph.sizes import Dims, Operand, Sizes
from symgraph.graph.variable import (
    INEXACT,
    Apply,
    Array,
    Batched,
    BatchPass,
    Constant,
    Cotangent,
    Op,
    Tangent,
    Variable,
    constant,
)
from symgraph.ops.base import convert
from symgraph.ops.batching import shifted
from symgraph.ops.branches import IfElse
from symgraph.ops.cotangents import routed
from symgraph.ops.elemwise import Pointwise, masked
from symgraph.ops.promotion import lowest
from symgraph.ops.scalar import Eq, Switch
from symgraph.ops.views import (
    Broadcast,
    SumTo,
    broadcast_like,
    insert_axes,
    mT,
    positions,
    reshape,
    shuffle,
    sizes_of,
    stacked,
)

_INT32_END = 1 << 31


def wide(x: Array) -> Array:
    """The oracle accumulates floats in float64."""
    return x.astype(np.result_type(x, np.float64), copy=False) if x.dtype.kind in "fc" else x


class Reduction(Op):
    axes: tuple[int, ...]

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return tuple(size for axis, size in enumerate(inputs[0].shape) if axis not in self.axes)

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        return None if any(y.is_mapped for y in xs[1:]) else shifted(self)(*(y.value for y in xs))

    def _require_elements(self, sizes: Sizes, x: Operand) -> None:
        for axis in self.axes:
            problem = f"cannot take the {self.name.lower()} of {{0}}: axis {axis} is empty"
            sizes.require_at_most(1, x.shape[axis], problem)


class Sum(Reduction):
    linear_inputs = slice(1)
    takes_complex = True

    def evaluate(self, *values: Array) -> Any:
        return wide(values[0]).sum(self.axes)

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return g.mapped(lambda y: broadcast_like(insert_axes(y, self.axes), out.inputs[0]))

    def linear_selection(self, out: Variable, inputs: Sequence[Variable]) -> Variable | None:
        return Max(self.axes, allow_empty=True)(*inputs)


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

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return routed(g, partial(_to_winner, out.inputs[0], ArgMax(self.axes)))

    def input_jvp(self, t: Tangent, out: Variable, position: int) -> Tangent | None:
        return t.mapped(partial(_of_winner, out.inputs[0], ArgMax(self.axes)))


class Min(Reduction):
    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        self._require_elements(sizes, inputs[0])
        return super().shape(sizes, *inputs)

    def evaluate(self, *values: Array) -> Any:
        return values[0].min(self.axes)

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return routed(g, partial(_to_winner, out.inputs[0], ArgMin(self.axes)))

    def input_jvp(self, t: Tangent, out: Variable, position: int) -> Tangent | None:
        return t.mapped(partial(_of_winner, out.inputs[0], ArgMin(self.axes)))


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


def _to_winner(x: Variable, winner: ArgMax, g: Variable) -> Variable:
    """Send `g` to one element of each group, so that ties share a total of 1."""
    return _at_winner(x, winner, insert_axes(g, winner.axes))


def _at_winner(x: Variable, winner: ArgMax, values: Variable) -> Variable:
    """`values` in the place of each group's winner, and zero elsewhere."""
    sizes, (first, *others) = sizes_of(x), winner.axes
    flat = positions(sizes[first], first, x.ndim)
    for axis in others:
        flat = flat * sizes[axis] + positions(sizes[axis], axis, x.ndim)
    found, lengths = (
        insert_axes(winner(x), winner.axes),
        [x.type.shape[axis] or _INT32_END for axis in winner.axes],
    )
    if (
        math.prod(lengths) < _INT32_END
    ):  # as in a pooling's windows, whose positions then fill half the vectors
        flat, found = convert(flat, "int32"), convert(found, "int32")
    return Switch(Eq(flat, found), values, constant(0, dtype=values.dtype))


def _of_winner(x: Variable, winner: ArgMax, t: Variable) -> Variable:
    """The element of `t` in the place of each group's winner."""
    return (Max(winner.axes, True) if t.dtype == "bool" else Sum(winner.axes))(_at_winner(x, winner, t))


# A sum of so few products is elementwise work anyway, and two branches around it would only stop its fusion.
_SHORT_PRODUCT = 8


class Dot(Op):
    """`numpy.matmul` on operands of rank 1 and 2, or on stacks of matrices of equal rank."""

    is_swapped: bool = False  # it stands for the transposed product, so the user's rows are columns of `y`
    is_costly = True
    takes_complex = True

    def weak(self, *inputs: Variable) -> bool:
        return all(x.type.weak for x in inputs)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        x, y = (operand.shape for operand in inputs)
        problem = "cannot multiply {0} by {1}"
        sizes.same(x[-1], y[-2:][0], problem)
        return sizes.broadcast([x[:-2], y[:-2]], problem) + x[-2:-1] + y[1:][-1:]

    def evaluate(self, *values: Array) -> Any:
        return np.matmul(*map(wide, values))

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        x, y = out.inputs
        if position == 1 and x.ndim > 1:
            # A NaN in a row of data that was left out must not reach the weights.
            x = masked(x, self._selected_in(g, out, 0)).value
        if position == 0 and y.ndim > 1 and self.is_swapped:
            y = masked(y, self._selected_in(g, out, 1)).value
        part = self._adjoint(g.value, x, y, position)
        if x.ndim > 2:  # likewise for a matrix of the stack that was left out
            if position == 0:
                part = masked(part, reached(g.selected, self._shared_axes(out, 0), part)).value
            part = SumTo()(part, *sizes_of(out.inputs[position]))
        return Cotangent(part, self._selected_in(g, out, position))

    def input_jvp(self, t: Tangent, out: Variable, position: int) -> Tangent | None:
        other = out.inputs[1 - position]
        depths = out.inputs[0].ndim - 1, max(out.inputs[1].ndim - 2, 0)  # the axes that are summed over

        def times(other: Variable) -> Variable:
            return self(other, t.value) if position else self(t.value, other)

        value = times(other)
        if t.selected is not None and not _is_constant_along(t.selected, depths[position]):
            meets = _along(t.selected, {depths[position]: depths[1 - position]}, other.ndim)
            depth = other.type.shape[depths[1 - position]]
            is_short = depth is not None and depth <= _SHORT_PRODUCT
            value = (
                times(masked(other, meets).value) if is_short else _with_mask_if_needed(times, other, meets)
            )
        axes = {own: axis for axis, own in self._shared_axes(out, position).items()}
        return masked(value, reached(t.selected, axes, out))

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        (x, y), (left, right) = out.inputs, xs
        if not right.is_mapped and y.ndim <= 2:  # all the rows together are one matrix
            return (self if x.ndim == 1 else self._by_one_matrix)(left.value, right.value)
        if not left.is_mapped and y.ndim == 1:
            return Dot(is_swapped=True)(right.value, left.value.T)
        if not left.is_mapped and x.ndim == 2:  # likewise, so the gradient stacks no copies of the left one
            return mT(Dot(is_swapped=True)._by_one_matrix(mT(right.value), left.value.T))
        a, b = (z.value if z.is_mapped else insert_axes(z.value, [0]) for z in xs)
        product = self(insert_axes(a, [1]) if x.ndim == 1 else a, insert_axes(b, [2]) if y.ndim == 1 else b)
        result = shuffle(product, [0, 1 if x.ndim > 1 else 2][: out.ndim + 1]) if out.ndim < 2 else product
        if x.ndim == 1 and y.ndim == 2 and (found := _mask_of_shared_matrix(right.value)):
            # The rows of a Jacobian each mask the matrix. It is one matmul if the vectors take the masks.
            mask, matrix = found
            vectors = Switch(mask, stacked(left, rows), 0)
            return IfElse()(_is_finite(matrix), self(vectors, matrix), result)
        return result

    def _by_one_matrix(self, stack: Variable, y: Variable) -> Variable:
        count, height, width = sizes_of(stack)
        product = self(reshape(stack, [count * height, width]), y)
        return reshape(product, [count, height, *sizes_of(product)[1:]])

    def _adjoint(self, g: Variable, x: Variable, y: Variable, position: int) -> Variable:
        own, other = (y, x) if position else (x, y)
        if other.ndim == 1:
            outer = g.ndim > 0
            return (g[:, None] if outer else g) * y if position == 0 else (x[:, None] if outer else x) * g
        if own.ndim == 1:
            return self(y, g) if position == 0 else self(g, x)
        return self(g, mT(y)) if position == 0 else self(mT(x), g)

    def _selected_in(self, g: Cotangent, out: Variable, position: int) -> Variable | None:
        return spread(g.selected, self._shared_axes(out, position), out.inputs[position])

    def _shared_axes(self, out: Variable, position: int) -> dict[int, int]:
        """Each axis of the result that is not summed over in this operand, with its place there."""
        x = out.inputs[position]
        axes = {axis: axis for axis in range(x.ndim - 2)}
        if x.ndim > 1:
            axes |= {x.ndim - 2: x.ndim - 2} if position == 0 else {out.ndim - 1: x.ndim - 1}
        return axes


def _before_broadcasting(x: Variable) -> Variable:
    while isinstance(x.op, Broadcast):
        x = x.inputs[0]
    return x


def _is_constant_along(x: Variable, axis: int) -> bool:
    back, source = axis - x.ndim, _before_broadcasting(x)
    return source.ndim < -back or source.type.shape[back] == 1


def _mask_of_shared_matrix(stack: Variable) -> tuple[Variable, Variable] | None:
    """If each of `stack` is the same matrix with some rows zeroed: which rows each keeps, and the matrix."""
    if stack.op is not Switch:
        return None
    mask, matrix, fill = stack.inputs
    source = _before_broadcasting(mask)
    is_by_rows = source.ndim == 3 and source.type.shape[2] == 1
    # `Dot.input_vjp` broadcasts its mask to the matrix, so the matrix has the stack's own lengths.
    has_lengths = (
        mask is not source and matrix.ndim == 2 and all(map(is_, mask.inputs[-2:], sizes_of(matrix)))
    )
    is_zero = isinstance(fill, Constant) and fill.ndim == 0 and fill.data == 0
    return (shuffle(source, [0, 1]), matrix) if is_by_rows and has_lengths and is_zero else None


def _is_finite(x: Variable) -> Variable:
    return Max(tuple(range(x.ndim)), allow_empty=True)(abs(x)) < np.inf


def _with_mask_if_needed(times: Callable[[Variable], Variable], x: Variable, meets: Variable) -> Variable:
    """`times(x)`, where the other factor is zero unless `meets`, and must then give zero even for inf or NaN.

    A batch has a mask for each row, and is a plain matmul only without it. So a finite `x` gets no mask.
    """
    return IfElse()(_is_finite(x), times(x), times(masked(x, meets).value))


def _along(selected: Variable, axes: Mapping[int, int], rank: int) -> Variable:
    """Whether any element is selected at each position along the keys of `axes`, laid along its values."""
    if others := tuple(axis for axis in range(selected.ndim) if axis not in axes):
        selected = Max(others, allow_empty=True)(selected)
    sources = {axes[axis]: position for position, axis in enumerate(sorted(axes))}
    return shuffle(selected, [sources.get(axis, "x") for axis in range(rank)])


def reached(selected: Variable | None, axes: Mapping[int, int], out: Variable) -> Variable | None:
    """The selection in `out`'s tangent, for an op that is applied separately along some axes.

    `axes` maps each of those axes in the input to the same one in `out`.
    """
    return None if selected is None else broadcast_like(_along(selected, axes, out.ndim), out)


def spread(selected: Variable | None, axes: Mapping[int, int], x: Variable) -> Variable | None:
    """The selection in `x`, for an op that is applied separately at each position along some axes.

    `axes` maps each of those axes in the result to the same one in `x`.
    """
    if selected is None:
        return None
    sizes = [size if axis in axes.values() else constant(1) for axis, size in enumerate(sizes_of(x))]
    return broadcast_like(SumTo()(_along(selected, axes, x.ndim), *sizes), x)


def along_axes(part: Variable, x: Variable, g: Cotangent, axes: tuple[int, ...]) -> Cotangent:
    """The cotangent `part` of `x`, for an op that mixes elements along `axes` only."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    in_result = range(len(kept)) if g.value.ndim < x.ndim else kept
    return masked(part, spread(g.selected, dict(zip(in_result, kept, strict=True)), x))


def weighted_total(t: Tangent, slopes: Variable, axes: tuple[int, ...]) -> Tangent:
    """The tangent of a reduction over `axes` that has these slopes in its elements."""
    selected = None if t.selected is None else Max(axes, allow_empty=True)(t.selected)
    return Tangent(Sum(axes)(masked(slopes * t.value, t.selected).value), selected)


def tracks_selection(node: Apply) -> bool:
    """Whether the gradient of a row that is not selected is exactly zero, whatever the row holds."""
    has_gradient = any(y.dtype in INEXACT for y in node.outputs)
    return not has_gradient or isinstance(node.op, Pointwise | Reduction) or node.op.copied_inputs != slice(0)
