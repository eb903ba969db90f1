"""Reading and writing parts of a tensor: Slice and its adjoint Pad, Gather and its adjoint Scatter."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from symgraph.graph.sizes import UNKNOWN, Dim, Dims, Operand, RuleError, Sizes
from symgraph.graph.variable import (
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
from symgraph.ops.base import added, convert
from symgraph.ops.batching import shifted
from symgraph.ops.branches import IfElse
from symgraph.ops.cotangents import routed
from symgraph.ops.elemwise import ROWS
from symgraph.ops.reductions import Max
from symgraph.ops.scalar import Eq, Switch
from symgraph.ops.views import (
    Broadcast,
    Identity,
    Iota,
    SumTo,
    aligned,
    broadcast_like,
    filled_like,
    insert_axes,
    move_axis,
    positions,
    reshape,
    sizes_of,
    stacked,
)

_LONGEST_STEP = 1 << 51  # longer than any axis, and too short to overflow


class Strided(Op):
    """An op whose last inputs are the start, stop and step of a slice. An open end ignores its input."""

    axis: int
    open_start: bool = False
    open_stop: bool = False
    takes_complex = True
    size_inputs = slice(1, None)

    def resolve(self, sizes: Sizes, length: Dim, bounds: tuple[Operand, ...]) -> tuple[Dim, Dim, Dim]:
        """The first position, the step and the count, by Python's rules for slices."""
        start, stop, step = (bound.value for bound in bounds)
        if step is UNKNOWN:
            return UNKNOWN, step, UNKNOWN
        if isinstance(step, int):
            step = max(-_LONGEST_STEP, min(step, _LONGEST_STEP))
        forward = sizes.indicator(1, step)
        direction = 2 * forward - 1
        stride = step * direction
        sizes.require_at_most(1, stride, "the step of a slice of {0} cannot be zero")
        if length is UNKNOWN:
            return UNKNOWN, step, UNKNOWN
        low, high = forward - 1, length + forward - 1
        first = high - forward * length if self.open_start else sizes.clipped(start, length, low, high)
        end = low + forward * length if self.open_stop else sizes.clipped(stop, length, low, high)
        return first, step, (sizes.maximum((end - first) * direction, 0) + stride - 1) // stride

    def key(self, bounds: tuple[Array, ...]) -> tuple[slice, ...]:
        start, stop, step = map(int, bounds)
        part = slice(None if self.open_start else start, None if self.open_stop else stop, step)
        return (slice(None),) * self.axis + (part,)

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        return shifted(self)(*(x.value for x in xs))


def _with_axis(shape: Dims, axis: int, size: Dim) -> Dims:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Slice(Strided):
    """Slice(x, start, stop, step) along one axis."""

    copied_inputs = slice(1)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        shape = inputs[0].shape
        return _with_axis(shape, self.axis, self.resolve(sizes, shape[self.axis], inputs[1:])[2])

    def evaluate(self, *values: Array) -> Any:
        return values[0][self.key(values[1:])]

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return routed(g, lambda y: self.pad(y, out))

    def pad(self, part: Variable, sliced: Variable) -> Variable:
        """Zeros shaped like the input of the slice `sliced`, with `part` in the slice's place."""
        whole, *bounds = sliced.inputs
        return Pad(self.axis, self.open_start, self.open_stop)(part, sizes_of(whole)[self.axis], *bounds)


class Pad(Strided):
    """Pad(x, length, start, stop, step): zeros of that length along one axis, with `x` in the slice."""

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        shape, length = inputs[0].shape, sizes.natural(inputs[1].value)
        count = self.resolve(sizes, length, inputs[2:])[2]
        sizes.same(shape[self.axis], count, "cannot write {0} into this slice")
        return _with_axis(shape, self.axis, length)

    def evaluate(self, *values: Array) -> Any:
        x = values[0]
        result = np.zeros(_with_axis(x.shape, self.axis, int(values[1])), x.dtype)
        result[self.key(values[2:])] = x
        return result

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return g.mapped(lambda y: Slice(self.axis, self.open_start, self.open_stop)(y, *out.inputs[2:]))

    def input_jvp(self, t: Tangent, out: Variable, position: int) -> Tangent | None:
        return routed(t, lambda y: self(y, *out.inputs[1:]))


class Indexed(Op):
    """An op whose integer arrays broadcast together and index consecutive axes, from `axis` on."""

    axis: int

    def selected(self, sizes: Sizes, shape: Dims, indices: tuple[Operand, ...]) -> Dims:
        try:
            common = sizes.broadcast(
                [x.shape for x in indices], "cannot broadcast the indices of {0} together"
            )
        except RuleError as error:
            raise RuleError(error.message, IndexError) from None
        return shape[: self.axis] + common + shape[self.axis + len(indices) :]

    def key(self, x: Array, indices: tuple[Array, ...]) -> tuple[Any, ...]:
        for axis, index in enumerate(np.broadcast_arrays(*indices), self.axis):
            outside = index[(index < -x.shape[axis]) | (index >= x.shape[axis])]
            if outside.size:
                raise out_of_bounds(int(outside.max()), axis)
        return (slice(None),) * self.axis + indices

    def may_fail(self, node: Apply) -> bool:
        indices = node.inputs[self.linear_inputs.stop :]
        return not all(isinstance(index, Constant) or is_range(index) for index in indices)

    def batch_some(
        self, node: Apply, xs: Sequence[Batched], rows: BatchPass, taken: Variable
    ) -> Sequence[Batched] | None:
        """The other rows use position 0. Nothing is read if no row is taken, since the axis may be empty."""
        first = self.linear_inputs.stop
        indices = [
            Batched(Switch(aligned(Batched(taken, True), index.ndim), x.value, 0), True)
            for index, x in zip(node.inputs[first:], xs[first:], strict=True)
        ]
        if (result := self.batched(node.outputs[0], [*xs[:first], *indices], rows)) is None:
            return None
        is_read = Max((0,), allow_empty=True)(taken)
        return [Batched(IfElse()(is_read, result, self._unread(xs[0], indices, rows)), True)]

    def _unread(self, x: Batched, indices: Sequence[Batched], rows: BatchPass) -> Variable:
        """Any value with the type and the shape of the batch's result."""
        return stacked(x, rows)

    def _with_row_index(self, indices: Sequence[Batched], rows: BatchPass) -> list[Variable]:
        """The number of each row, and then the indices, all ready to broadcast together."""
        rank = max(index.value.ndim - index.is_mapped for index in indices)
        return [positions(rows.size, 0, rank + 1), *(aligned(index, rank) for index in indices)]


def is_range(index: Variable) -> bool:
    """Whether `index` is `arange(n)` or a slice of that."""
    return isinstance((index.inputs[0] if isinstance(index.op, Slice) else index).op, Iota)


def may_repeat(indices: Sequence[Variable]) -> bool:
    """Whether these indices could name one element twice."""
    arrays = [index for index in indices if index.ndim]
    return len(arrays) > 1 or (len(arrays) == 1 and not is_range(arrays[0]))


def out_of_bounds(index: int, axis: int) -> RuleError:
    return RuleError(f"index {index} is out of bounds for axis {axis} of {{0}}", IndexError)


class InBounds(Identity):
    """InBounds(index, length) promises that each index is from 0 to length - 1. Only rewrites make it."""

    size_inputs = slice(1, None)


class Gather(Indexed):
    """Gather(x, *indices)."""

    copied_inputs = slice(1)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return self.selected(sizes, inputs[0].shape, inputs[1:])

    def evaluate(self, *values: Array) -> Any:
        return values[0][self.key(values[0], values[1:])]

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        x, *indices = out.inputs
        return routed(g, lambda y: Scatter(self.axis)(filled_like(0, x, y.dtype), y, *indices))

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        x, *indices = xs
        if not any(index.is_mapped for index in indices):
            return shifted(self)(*(y.value for y in xs))
        row, *others = self._with_row_index(indices, rows)
        inputs = [stacked(x, rows, self.axis), row] if x.is_mapped else [x.value]
        return move_axis(self(*inputs, *others), self.axis, 0)

    def _unread(self, x: Batched, indices: Sequence[Batched], rows: BatchPass) -> Variable:
        sizes = sizes_of(x.value)[int(x.is_mapped) :]
        common = sizes_of(added(self._with_row_index(indices, rows)))[1:]
        shape = [rows.size, *sizes[: self.axis], *common, *sizes[self.axis + len(indices) :]]
        return Broadcast()(convert(constant(0), x.value.dtype, x.value.type.weak), *shape)


class Scatter(Indexed):
    """Scatter(x, values, *indices): `x` with `values` added there. With `overwrite`, the last wins."""

    overwrite: bool = False
    linear_inputs = slice(2)
    takes_complex = True

    @property
    def copied_inputs(self) -> slice:  # type: ignore[override]
        return slice(2) if self.overwrite else slice(0)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        x, values = inputs[0].shape, inputs[1].shape
        sizes.stretch(values, self.selected(sizes, x, inputs[2:]), "cannot write {1} into this part of {0}")
        return x

    def evaluate(self, *values: Array) -> Any:
        x, key = values[0], self.key(values[0], values[2:])
        if self.overwrite:
            result = x.copy()
            result[key] = values[1]
        else:
            result = x.astype(np.result_type(x, np.float64) if x.dtype.kind in "fc" else x.dtype)
            np.add.at(result, key, values[1])
        return result

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        move = partial(self._part_of_values if position else self._part_of_base, out)
        return routed(g, move) if self.overwrite else g.mapped(move)

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        x, values, *indices = xs
        rank = out.ndim - len(indices) + max(index.ndim for index in out.inputs[2:])  # of the part written
        part = aligned(values, rank)
        if not any(index.is_mapped for index in indices):
            return shifted(self)(stacked(x, rows), part, *(index.value for index in indices))
        part = move_axis(insert_axes(part, range(rank + 1 - part.ndim)), 0, self.axis)
        whole = self(stacked(x, rows, self.axis), part, *self._with_row_index(indices, rows))
        return move_axis(whole, self.axis, 0)

    def _part_of_base(self, out: Variable, g: Variable) -> Variable:
        return self(g, constant(0, dtype=g.dtype), *out.inputs[2:]) if self.overwrite else g

    def _part_of_values(self, out: Variable, g: Variable) -> Variable:
        x, values, *indices = out.inputs
        part = Gather(self.axis)(g, *indices)
        if self.overwrite and may_repeat(indices):
            # Of several writes to one element only the last survives, so number them to find it.
            number = reshape(Iota()(part.size), sizes_of(part))
            survivor = self(broadcast_like(constant(0, dtype="int64"), x), number, *indices)
            part = Switch(Eq(Gather(self.axis)(survivor, *indices), number), part, constant(0, dtype=g.dtype))
        return SumTo()(part, *sizes_of(values))


def is_zeros(x: Variable) -> bool:
    fill = x.inputs[0] if isinstance(x.op, Broadcast) else None
    return isinstance(fill, Constant) and fill.ndim == 0 and fill.data.item() == 0


def is_sparse(x: Variable) -> bool:
    """Whether `x` is values added into zeros, as the gradient of an index is."""
    return isinstance(x.op, Scatter) and not x.op.overwrite and is_zeros(x.inputs[0])


class AddTotals(Indexed):
    """AddTotals(x, *scalars, values, *indices, values, *indices, ...) is x + scaled(totals).

    `totals` is all the values, scattered into zeros. Each has `index_count` indices. `scalings` names the ops
    that scale it in turn: "Neg", or "Mul" or "Div" by the next scalar. Only rewrites make this op.
    """

    index_count: int
    scalings: tuple[str, ...] = ()
    folds = False

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], list[Sequence[Any]]]:
        """The scalars, and each term's values and indices."""
        first, width = 1 + sum(name != "Neg" for name in self.scalings), 1 + self.index_count
        return inputs[1:first], [inputs[k : k + width] for k in range(first, len(inputs), width)]

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        for term in self.split(inputs)[1]:
            Scatter(self.axis).shape(sizes, inputs[0], *term)
        return inputs[0].shape

    def evaluate(self, *values: Array) -> Any:
        (scalars, terms), x = self.split(values), values[0]
        totals = np.zeros(x.shape)
        for term in terms:
            totals = Scatter(self.axis).evaluate(totals, *term)
        totals, rest = totals.astype(x.dtype), iter(scalars)
        for name in self.scalings:
            totals = -totals if name == "Neg" else ROWS[name].evaluate(totals, next(rest))
        return x + totals


class LastOccurrence(Op):
    """LastOccurrence(keys, limit): for each key, the last position of a vector that holds the same one.

    The keys are from 0 to limit - 1, or else a check fails elsewhere. Only rewrites make this op.
    """

    size_inputs = slice(1, None)

    def evaluate(self, *values: Array) -> Any:
        _, from_end, groups = np.unique(values[0][::-1], return_index=True, return_inverse=True)
        return len(groups) - 1 - from_end[groups][::-1]


class Subtensor(Identity):
    """Marks its input as one `x[key]`, built by `depth` nodes, so that `set_subtensor` can find `x`."""

    depth: int

    def input_jvp(self, t: Tangent, out: Variable, position: int) -> Tangent | None:
        return t

    def batch(self, node: Apply, xs: Sequence[Batched], rows: BatchPass) -> Sequence[Batched] | None:
        return xs
