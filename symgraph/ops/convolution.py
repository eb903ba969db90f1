"""Convolution and sliding windows, over any number of spatial axes, with the channels last."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from symgraph.graph.sizes import PLAIN, Dim, Dims, Operand, Sizes
from symgraph.graph.variable import (
    Array,
    Batched,
    BatchPass,
    Cotangent,
    Op,
    Tangent,
    Variable,
)
from symgraph.ops.cotangents import routed
from symgraph.ops.elemwise import masked
from symgraph.ops.reductions import reached, spread, wide
from symgraph.ops.row_merging import merged_rows, split_rows
from symgraph.ops.views import sizes_of

IMAGE, FILTERS, RESULT = range(3)
# The axes of the sum in `Conv`: for each, the tensors that have it and where.
_SHARED_AXES = [
    {IMAGE: 0, RESULT: 0},
    {IMAGE: -1, FILTERS: -2},
    {FILTERS: -1, RESULT: -1},
    {IMAGE: -2, FILTERS: 0, RESULT: -2},
]


def _positions(sizes: Sizes, length: Dim, width: Dim, stride: int, dilation: int = 1) -> Dim:
    """How many windows fit."""
    reach = (width - 1) * dilation + 1
    problem = f"a window that spans {sizes.show(reach)} does not fit a length of {sizes.show(length)}"
    sizes.require_at_most(1, width, problem)
    sizes.require_at_most(reach, length, problem)
    return (length - reach) // stride + 1


def at_offset(
    offset: tuple[int, ...], counts: Dims, strides: tuple[int, ...], dilations: tuple[int, ...]
) -> Any:
    """The elements of an image that lie at `offset` in their windows."""
    axes = zip(offset, counts, strides, dilations, strict=True)
    return (slice(None), *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in axes))


class Conv(Op):
    """A derivative of the sum of image[n, p*s + k*d, g, c] filters[g, k, c, o] result[n, p, g, o].

    It takes the other two in that order, and for the image or the filters, their spatial sizes. The
    derivative in the result is the correlation itself, and each gradient is another Conv.
    """

    gives: int
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    size_inputs = slice(2, None)
    is_costly = True

    def all_shapes(self, sizes: Sizes, *inputs: Operand) -> list[Dims]:
        a, b, spatial = inputs[0].shape, inputs[1].shape, [sizes.natural(x.value) for x in inputs[2:]]
        image = (b[0], *spatial, a[0], a[-2]) if self.gives == IMAGE else a
        filters = (
            (a[-2], *spatial, a[-1], b[-1]) if self.gives == FILTERS else a if self.gives == IMAGE else b
        )
        sizes.same(image[-1], filters[-2], "the image and the filters differ in their input channels")
        axes = zip(image[1:-2], filters[1:-2], self.strides, self.dilations, strict=True)
        result = (image[0], *(_positions(sizes, *axis) for axis in axes), image[-2], filters[-1])
        if self.gives != RESULT:
            for size, given in zip(result, b, strict=True):
                sizes.same(size, given, "these sizes are not those of a convolution")
        return [image, filters, result]

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return self.all_shapes(sizes, *inputs)[self.gives]

    def evaluate(self, *values: Array) -> Any:
        shapes = self.all_shapes(PLAIN, *map(Operand.of, values))
        arrays = [wide(x) for x in values[:2]]
        arrays.insert(self.gives, np.zeros(shapes[self.gives]))
        image, filters, result = arrays
        for offset in np.ndindex(filters.shape[1:-2]):
            x, w = (
                image[at_offset(offset, result.shape[1:-2], self.strides, self.dilations)],
                filters[:, *offset],
            )
            if self.gives == IMAGE:
                x += np.einsum("gco,...go->...gc", w, result)
            elif self.gives == FILTERS:
                points = tuple(range(x.ndim - 2))
                w += np.stack(
                    [np.tensordot(x[..., g, :], result[..., g, :], (points, points)) for g in range(len(w))]
                )
            else:
                result += np.einsum("...gc,gco->...go", x, w)
        return arrays[self.gives]

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        operands = list(out.inputs[:2])
        operands.insert(self.gives, g.value)
        wanted = self.roles[position]
        x = operands.pop(wanted)
        spatial = sizes_of(x)[1:-2] if wanted != RESULT else ()
        batch = {} if FILTERS in (self.gives, wanted) else {0: 0}  # the items of a batch are independent
        part = Conv(wanted, self.strides, self.dilations)(*operands, *spatial)
        return Cotangent(part, spread(g.selected, batch, x))

    def input_jvp(self, t: Tangent, out: Variable, position: int) -> Tangent | None:
        inputs = list(out.inputs)
        inputs[position] = t.value
        batch = {} if FILTERS in (self.gives, self.roles[position]) else {0: 0}
        return masked(self(*inputs), reached(t.selected, batch, out))

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        """The rows join the axis that only the mapped inputs and the result have."""
        mapped = {role: x.value for role, x in zip(self.roles, xs, strict=False) if x.is_mapped}
        axes = next(axes for axes in _SHARED_AXES if axes.keys() == {*mapped, self.gives})
        inputs = [x.value for x in xs]
        for role, x in mapped.items():
            inputs[self.roles.index(role)] = merged_rows(x, axes[role])
        return split_rows(self(*inputs), axes[self.gives], x, axes[role])

    @property
    def roles(self) -> list[int]:
        """Which tensor each of the first two inputs is."""
        return [role for role in (IMAGE, FILTERS, RESULT) if role != self.gives]


class _Windowed(Op):
    """A linear op between a batch of images and their windows."""

    widths: tuple[int, ...]
    strides: tuple[int, ...]
    linear_inputs = slice(1)

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        x, *lengths = (y.value for y in xs)
        return split_rows(self(merged_rows(x, 0), *lengths), 0, x)


class Windows(_Windowed):
    """A view: result[n, p, k, c] = x[n, p*s + k, c], where p and k each stand for all the spatial axes."""

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        batch, *lengths, channels = inputs[0].shape
        counts = (_positions(sizes, *axis) for axis in zip(lengths, self.widths, self.strides, strict=True))
        return (batch, *counts, *self.widths, channels)

    def evaluate(self, *values: Array) -> Any:
        spatial = tuple(range(1, len(self.widths) + 1))
        every = np.lib.stride_tricks.sliding_window_view(values[0], self.widths, spatial)
        return np.moveaxis(every[:, *(slice(None, None, s) for s in self.strides)], len(spatial) + 1, -1)

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return routed(g, lambda y: Fold(self.widths, self.strides)(y, *sizes_of(out.inputs[0])[1:-1]))


class Fold(_Windowed):
    """Fold(windows, *lengths) adds each window back where it came from: the adjoint of Windows."""

    size_inputs = slice(1, None)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        shape = (inputs[0].shape[0], *(x.value for x in inputs[1:]), inputs[0].shape[-1])
        expected = Windows(self.widths, self.strides).shape(sizes, Operand(shape))
        for size, given in zip(expected, inputs[0].shape, strict=True):
            sizes.same(size, given, "{0} does not hold the windows of an image of these sizes")
        return shape

    def evaluate(self, *values: Array) -> Any:
        windows, rank = values[0], len(self.widths)
        image = np.zeros((len(windows), *map(int, values[1:]), windows.shape[-1]))
        for offset in np.ndindex(self.widths):
            image[at_offset(offset, windows.shape[1 : rank + 1], self.strides, (1,) * rank)] += windows[
                ..., *offset, :
            ]
        return image

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return g.mapped(Windows(self.widths, self.strides))
