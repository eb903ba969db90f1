"""Ops that rearrange or measure a tensor without computing on its elements."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from symgraph.graph.sizes import UNKNOWN, Dims, Operand, RuleError, Sizes, padded
from symgraph.graph.variable import (
    Apply,
    Array,
    BackwardPass,
    Batched,
    BatchPass,
    Constant,
    Cotangent,
    Op,
    Variable,
    constant,
)
from symgraph.ops.base import as_size
from symgraph.ops.batching import shifted


class Shape(Op):
    """The length of one axis. It needs its input's shape only, so it keeps no value alive."""

    axis: int
    takes_complex = True

    def dtype(self, *inputs: Variable) -> str:
        return "int64"

    def weak(self, *inputs: Variable) -> bool:
        return True

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return ()

    def evaluate(self, *values: Array) -> Any:
        return values[0].shape[self.axis]

    def batch(self, node: Apply, xs: Sequence[Batched], rows: BatchPass) -> Sequence[Batched] | None:
        return [Batched(sizes_of(xs[0].value)[self.axis + 1], False)]


def sizes_of(x: Variable) -> tuple[Variable, ...]:
    """The length of each axis of `x`, as integer scalars."""
    if "_sizes" not in x.__dict__:
        shape = enumerate(x.type.shape)
        x.__dict__["_sizes"] = tuple(Shape(axis)(x) if n is None else constant(n) for axis, n in shape)
    sizes: tuple[Variable, ...] = x.__dict__["_sizes"]
    return sizes


class Vector(Op):
    """A vector of its scalar inputs. `x.shape` is one, so that its items stay sizes."""

    copied_inputs = slice(None)

    def dtype(self, *inputs: Variable) -> str:
        return inputs[0].dtype if inputs else "int64"

    def weak(self, *inputs: Variable) -> bool:
        return all(x.type.weak for x in inputs)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return (len(inputs),)

    def evaluate(self, *values: Array) -> Any:
        return np.array(values)

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return g.mapped(itemgetter(position))

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        return Concatenate(1)(*(insert_axes(stacked(x, rows), [1]) for x in xs))


class Identity(Op):
    """An op that gives its first input. Subclasses add a requirement, or change the gradient."""

    copied_inputs = slice(1)
    takes_complex = True

    def evaluate(self, *values: Array) -> Any:
        return values[0]

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return g if position == 0 else None

    def batch(self, node: Apply, xs: Sequence[Batched], rows: BatchPass) -> Sequence[Batched] | None:
        if self.copied_inputs == slice(0):  # it has a gradient of its own, which is written for one row
            return None
        return [Batched(self(*(x.value for x in xs)), xs[0].is_mapped)]


class SpecifyShape(Identity):
    """SpecifyShape(x, *sizes) requires the lengths of `axes` to be those."""

    axes: tuple[int, ...]
    is_mask: bool = False
    size_inputs = slice(1, None)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        shape = list(inputs[0].shape)
        for axis, size in zip(self.axes, inputs[1:], strict=True):
            problem = f"axis {axis} of {'the mask ' if self.is_mask else ''}{{0}} has the wrong length"
            shape[axis] = sizes.same(
                shape[axis], size.value, problem, IndexError if self.is_mask else ValueError
            )
        return tuple(shape)

    def batch(self, node: Apply, xs: Sequence[Batched], rows: BatchPass) -> Sequence[Batched] | None:
        return [Batched(shifted(self)(*(x.value for x in xs)), True)]


def with_static_shape(x: Variable, shape: Sequence[int | None]) -> Variable:
    """`x`, checked against the lengths in `shape` that its own type does not already promise."""
    axes = tuple(axis for axis, size in enumerate(shape) if size not in (None, x.type.shape[axis]))
    return SpecifyShape(axes)(x, *(constant(shape[axis]) for axis in axes)) if axes else x


class DimShuffle(Op):
    """Result axis k is input axis `order[k]`, or a new unit axis for "x". Only unit axes may be left out."""

    order: tuple[int | str, ...]
    copied_inputs = slice(1)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        shape = inputs[0].shape
        for axis, size in enumerate(shape):
            if axis not in self.order:
                sizes.same(size, 1, f"cannot drop axis {axis} of {{0}}")
        return tuple(shape[axis] if isinstance(axis, int) else 1 for axis in self.order)

    def evaluate(self, *values: Array) -> Any:
        (x,) = values
        kept = [axis for axis in self.order if isinstance(axis, int)]
        moved = x.transpose(kept + [axis for axis in range(x.ndim) if axis not in kept])
        return moved.reshape([x.shape[axis] if isinstance(axis, int) else 1 for axis in self.order])

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return g.mapped(self.inverse(out.inputs[0].ndim))

    def inverse(self, rank: int) -> "DimShuffle":
        return DimShuffle(
            tuple(self.order.index(axis) if axis in self.order else "x" for axis in range(rank))
        )

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        return shuffle(xs[0].value, [0, *(a + 1 if isinstance(a, int) else a for a in self.order)])


def shuffle(x: Variable, order: Sequence[int | str]) -> Variable:
    return x if tuple(order) == tuple(range(x.ndim)) else DimShuffle(tuple(order))(x)


def mT(x: Variable) -> Variable:
    """Each matrix of a stack, transposed."""
    return shuffle(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def insert_axes(x: Variable, axes: Sequence[int]) -> Variable:
    """`x` with unit axes at these positions of the result."""
    old = iter(range(x.ndim))
    return shuffle(x, ["x" if axis in axes else next(old) for axis in range(x.ndim + len(axes))])


def move_axis(x: Variable, source: int, destination: int) -> Variable:
    order = [axis for axis in range(x.ndim) if axis != source]
    return shuffle(x, [*order[:destination], source, *order[destination:]])


def aligned(x: Batched, rank: int) -> Variable:
    """The value, ready to broadcast against a batch whose rows have `rank` axes."""
    return insert_axes(x.value, range(1, rank + 2 - x.value.ndim)) if x.is_mapped else x.value


def stacked(x: Batched, rows: BatchPass, axis: int = 0) -> Variable:
    """The value with the rows along `axis`. One that they share is repeated."""
    value = x.value
    if x.is_mapped:
        return move_axis(value, 0, axis)
    sizes = [*sizes_of(value)[:axis], rows.size, *sizes_of(value)[axis:]]
    if isinstance(value.op, Broadcast) and value.inputs[0].ndim == 0:  # zeros stay recognisable as such
        return Broadcast()(value.inputs[0], *sizes)
    return Broadcast()(insert_axes(value, [axis]) if axis else value, *sizes)


def for_each_row(x: Batched, size: Variable) -> Variable:
    """As `stacked`, inside a body, which reads the number of rows as `size`."""
    return x.value if x.is_mapped else Broadcast()(x.value, size, *sizes_of(x.value))


class Broadcast(Op):
    """Broadcast(x, *sizes) repeats `x` up to that shape."""

    size_inputs = slice(1, None)
    copied_inputs = slice(1)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        target = tuple(sizes.natural(size.value) for size in inputs[1:])
        sizes.stretch(inputs[0].shape, target, f"cannot broadcast {{0}} to {_show(sizes, target)}")
        return target

    def evaluate(self, *values: Array) -> Any:
        return np.broadcast_to(values[0], [int(size) for size in values[1:]])

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return summed_to(g, out.inputs[0])

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        return self(aligned(xs[0], out.ndim), rows.size, *(size.value for size in xs[1:]))


class SumTo(Op):
    """The adjoint of Broadcast. Once sizes are known it is a sum, or nothing."""

    size_inputs = slice(1, None)
    linear_inputs = slice(1)
    takes_complex = True

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        target = tuple(size.value for size in inputs[1:])
        sizes.stretch(target, inputs[0].shape, f"cannot sum {{0}} down to {_show(sizes, target)}")
        return target

    def evaluate(self, *values: Array) -> Any:
        x, target = values[0], tuple(int(size) for size in values[1:])
        axes = tuple(axis for axis, size in enumerate(padded(target, x.ndim)) if size != x.shape[axis])
        return (x.sum(axes, np.result_type(x, np.float64)) if axes else x).reshape(target)

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return g.mapped(lambda y: broadcast_like(y, out.inputs[0]))

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        x, *sizes = (y.value for y in xs)
        lost = x.ndim - 1 - out.ndim
        total = self(x, rows.size, *[constant(1)] * lost, *sizes)
        return shuffle(total, [0, *range(1 + lost, x.ndim)])


def summed_to(g: Cotangent, x: Variable) -> Cotangent:
    """The cotangent of `x`, given that of `x` once it is broadcast."""
    return g.mapped(lambda y: SumTo()(y, *sizes_of(x)))


def broadcast_like(value: Variable, like: Variable) -> Variable:
    return Broadcast()(value, *sizes_of(like)) if like.ndim else value


def filled_like(value: float, like: Variable, dtype: str | None = None) -> Variable:
    return broadcast_like(constant(value, dtype=dtype or like.dtype), like)


class Reshape(Op):
    """Reshape(x, *sizes), where one size may be -1."""

    size_inputs = slice(1, None)
    copied_inputs = slice(1)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        target = [size.value for size in inputs[1:]]
        problem = f"cannot reshape {{0}} to {_show(sizes, target)}"
        total = math.prod(inputs[0].shape)
        # For each size, 1 if it is the -1. While the graph is built, an unknown size stays unknown anyway.
        free = [0 if size is UNKNOWN else sizes.indicator(size, -1) for size in target]
        sizes.require_at_most(sum(free), 1, f"{problem}: only one size may be -1")
        for size in target:
            sizes.require_at_most(-1, size, problem)
        if any(flag != 0 for flag in free):
            rest = math.prod(sizes.select(flag, 1, size) for flag, size in zip(free, target, strict=True))
            sizes.require_at_most(sum(free), rest, problem)
            missing = 0 if rest == 0 else total // rest
            target = [sizes.select(flag, missing, size) for flag, size in zip(free, target, strict=True)]
        sizes.require_equal(math.prod(target), total, problem)
        return tuple(target)

    def evaluate(self, *values: Array) -> Any:
        return values[0].reshape([int(size) for size in values[1:]])

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return g.mapped(lambda y: Reshape()(y, *sizes_of(out.inputs[0])))

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        x, *sizes = (y.value for y in xs)
        if not all(isinstance(n.op, Shape) or (isinstance(n, Constant) and n.data >= 0) for n in sizes):
            # Find the -1 from the shape of one row, since a batch of no rows would not tell it.
            sizes = list(sizes_of(self(Broadcast()(constant(0), *sizes_of(x)[1:]), *sizes)))
        return self(x, rows.size, *sizes)


def reshape(x: Variable, sizes: Sequence[Any]) -> Variable:
    return Reshape()(x, *map(as_size, sizes))


class Iota(Op):
    """Iota(n) is 0, 1, ... n - 1, and is never stored."""

    size_inputs = slice(None)
    may_be_weak = False

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return (sizes.natural(inputs[0].value),)

    def evaluate(self, *values: Array) -> Any:
        return np.arange(int(values[0]))


def positions(size: Variable, axis: int, rank: int) -> Variable:
    """Iota laid along `axis` of a tensor with `rank` axes."""
    return shuffle(Iota()(size), [0 if k == axis else "x" for k in range(rank)])


class Concatenate(Op):
    axis: int
    copied_inputs = slice(None)

    def weak(self, *inputs: Variable) -> bool:
        return all(x.type.weak for x in inputs)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        shape = list(inputs[0].shape)
        for position, x in enumerate(inputs[1:], 1):
            problem = f"cannot join {{0}} and {{{position}}} along axis {self.axis}"
            if len(x.shape) != len(shape):
                raise RuleError(f"{problem}: their ranks differ")
            for axis, size in enumerate(x.shape):
                shape[axis] = (
                    shape[axis] + size if axis == self.axis else sizes.same(shape[axis], size, problem)
                )
        return tuple(shape)

    def evaluate(self, *values: Array) -> Any:
        return np.concatenate(values, self.axis)

    def vjp(
        self, node: Apply, gs: Sequence[Cotangent | None], backward: BackwardPass
    ) -> Sequence[Cotangent | None]:
        (g,), lengths = gs, [sizes_of(x)[self.axis] for x in node.inputs]
        bounds = pairwise(accumulate(lengths, initial=constant(0)))
        keys = [(slice(None),) * self.axis + (slice(*pair),) for pair in bounds]
        return [
            g.mapped(itemgetter(key)) if g and backward.wants(x) else None
            for x, key in zip(node.inputs, keys, strict=True)
        ]

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        return shifted(self)(*(stacked(x, rows) for x in xs))


def _show(sizes: Sizes, shape: Sequence[Any]) -> str:
    return f"({', '.join('?' if size is UNKNOWN else sizes.show(size) for size in shape)})"
