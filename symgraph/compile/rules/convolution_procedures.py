"""The convolutions that run as procedures: by Winograd's algorithm, or with vectors along rows of pixels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from symgraph.compile.lowering import At, Lowering, dtype_of
from symgraph.compile.rules.layouts import fastest_axis, viewed
from symgraph.compile.rules.reductions import reduction
from symgraph.graph.variable import Variable
from symgraph.ops.convolution import FILTERS, IMAGE, RESULT, Conv
from symgraph_codegen.algorithms.planar import Planar
from symgraph_codegen.algorithms.winograd import Winograd
from symgraph_codegen.ir.expr import Expr, const, select, value_of
from symgraph_codegen.ir.sizes import Size, estimate, flatten, indices, volume
from symgraph_codegen.ir.stages import Algorithm, Procedure, Stage, elementwise


class Convolution:
    """A `Conv` node whose filters have literal sizes. A `by_` method gives an element, if it applies."""

    def __init__(self, lowering: Lowering, op: Conv, node: Variable, shapes: Sequence[At]) -> None:
        self.lowering, self.op, self.heuristics = lowering, op, lowering.sizes.heuristics
        self.name, self.dtype, self.origin = lowering.name(node), dtype_of(node), str(node.origin)
        self.given = {role: lowering.stages[x] for role, x in zip(op.roles, node.inputs, strict=False)}
        self.batch, self.lengths, self.counts = shapes[IMAGE][0], shapes[IMAGE][1:-2], shapes[RESULT][1:-2]
        self.groups, *window, self.channels, self.outputs = map(estimate, shapes[FILTERS])
        self.window = tuple(window)

    def by_winograd(self, at: At) -> Expr | None:
        op, batch, groups, channels, outputs = self.op, self.batch, self.groups, self.channels, self.outputs
        if self.dtype.name != "float32" or op.dilations != (1, 1):
            return None
        conv = Winograd(
            op.gives, batch, self.lengths, self.counts, self.window, op.strides, groups, channels, outputs
        )
        if not conv.pays(self.heuristics):
            return None
        shapes = {
            IMAGE: (batch, *conv.padded_lengths, groups, channels),
            FILTERS: (conv.splits(self.heuristics), groups, outputs, channels, *self.window),
            RESULT: (batch, *(2 * n for n in conv.grid), groups, outputs),
        }
        inputs = []
        for role, stage in self.given.items():
            if role == FILTERS:
                forward, flipped = (self._as_users_keep_filters(x) for x in (False, True))
                conv = replace(conv, is_flipped=not viewed(forward) and bool(viewed(flipped)))
                inputs.append(
                    viewed(forward) or viewed(flipped) or self.lowering.reused((stage, conv.window), forward)
                )
            else:
                inputs.append(self._stored(stage, range(len(stage.shape)), shapes[role]))
        result = self._result(conv, inputs, shapes[op.gives])
        if op.gives != FILTERS:
            return result.load(at)
        g, *k, c, o = at
        return self._total(result).load([g, o, c, *k])

    def _as_users_keep_filters(self, is_flipped: bool) -> Stage:
        g, o, c, *k = indices(shape := (self.groups, self.outputs, self.channels, *self.window))
        taps = [width - 1 - i for width, i in zip(self.window, k, strict=True)] if is_flipped else k
        return elementwise(
            f"{self.name}_filters", shape, self.given[FILTERS].load([g, *taps, c, o]), self.origin
        )

    def by_planes(self, at: At) -> Expr | None:
        """The image's gradient is a correlation too: of the padded result, with the filters flipped."""
        gives, rank = self.op.gives, len(self.window)
        reaches = [(width - 1) * d for width, d in zip(self.window, self.op.dilations, strict=True)]
        channels, outputs, lengths, counts = self.channels, self.outputs, self.lengths, self.counts
        if gives == IMAGE:
            channels, outputs, counts = outputs, channels, lengths
            lengths = tuple(n + reach for n, reach in zip(counts, reaches, strict=True))
        if not (self._suits_planes() and (least := self._least_columns(counts[-1]))):
            return None
        depth, units = channels * estimate(volume(self.window)), (1,) * (3 - rank)
        conv = Planar(
            gives == FILTERS,
            self.batch,
            self.groups,
            channels,
            outputs,
            depth,
            units + lengths,
            units + counts,
            least,
        )
        order = (0, rank + 1, rank + 2, *range(1, rank + 1))
        image_shape = (self.batch, self.groups, channels, *lengths)
        result_shape = (self.batch, self.groups, outputs, *counts)
        c, *k = indices(shape := (channels, *self.window))
        offset = flatten([c, *(i * d for i, d in zip(k, self.op.dilations, strict=True))], image_shape[2:])
        offsets = elementwise(f"{self.name}_offsets", shape, value_of(offset), self.origin)
        offsets = self.lowering.reused((shape, offset), offsets)
        if gives == IMAGE:
            image = self._stored(self.given[RESULT], order, image_shape, [0, 0, 0, *reaches])
            inputs = [image, offsets, self._by_depth(), self._are_filters_finite()]
        else:
            other = (
                self._by_depth() if gives == RESULT else self._stored(self.given[RESULT], order, result_shape)
            )
            inputs = [self._stored(self.given[IMAGE], order, image_shape), offsets, other]
        if gives != FILTERS:
            return self._result(conv, inputs, result_shape).load([at[axis] for axis in order])
        terms = self.batch * volume(conv.patches(self.heuristics))
        g, *k, c, o = at
        return self._total(self._result(conv, inputs, (terms, self.groups, *shape, outputs))).load(
            [g, c, *k, o]
        )

    def _suits_planes(self) -> bool:
        """Whether it is faster than a sum with the channels last. Costs are for one pixel of one group."""
        limits, gives = self.heuristics, self.op.gives
        pixels, work = (
            estimate(volume(self.counts)),
            estimate(volume(self.window)) * self.channels * self.outputs,
        )
        is_large = estimate(self.batch) * pixels * self.groups * work >= limits.min_planar_work
        if set(self.op.strides) != {1} or len(self.window) > 3 or not is_large:
            return False
        *rows, row = map(estimate, self.lengths if gives == IMAGE else self.counts)
        columns, lanes = self.channels if gives == IMAGE else self.outputs, limits.typical_lanes
        # With few outputs in a tile, either form waits for its loads.
        planar = work * (1 + 1 / columns) * math.prod(rows) * -(-row // lanes) * lanes / pixels
        if self.channels == self.outputs == 1:
            last = work * limits.depthwise_cost * max(lanes / self.groups, 1)
        elif columns <= limits.narrow_matmul:
            last = work * limits.narrow_convolution_cost
        else:
            last = work * (1 + 2 / columns) * -(-columns // lanes) * lanes / columns
            last *= 1 + lanes / self.outputs if gives == IMAGE else 1  # it adds to memory for each tap
        # A tensor in the other layout must be transposed. The readers of many channels will want them last.
        layouts = {x: fastest_axis(self.given[x]) == len(self.window) for x in self.given.keys() - {FILTERS}}
        for role, count in ((IMAGE, self.channels), (RESULT, self.outputs)):
            is_planar = layouts.get(role, count < limits.min_winograd_channels and all(layouts.values()))
            planar += 0 if is_planar else count * limits.transposition_cost
            last += count * limits.transposition_cost if is_planar else 0
        return planar < last

    def _least_columns(self, columns: Size) -> int | None:
        """Vectors must not be longer than a row."""
        return next((n for n in (16, 8, 4) if self.lowering.sizes.surely_at_most(n, columns)), None)

    def _by_depth(self) -> Stage:
        """The filters as a planar correlation reads them."""
        is_adjoint = self.op.gives == IMAGE
        ends = (self.outputs, self.channels) if is_adjoint else (self.channels, self.outputs)
        g, summed, *k, kept = indices(shape := (self.groups, ends[0], *self.window, ends[1]))
        flipped = [width - 1 - i for width, i in zip(self.window, k, strict=True)]
        element = self.given[FILTERS].load(
            [g, *flipped, kept, summed] if is_adjoint else [g, *k, summed, kept]
        )
        return elementwise(f"{self.name}_filters", shape, element, self.origin)

    def _are_filters_finite(self) -> Stage:
        filters = self.given[FILTERS]
        at = indices(filters.shape)
        each = abs(filters.load(at)) < float("inf")
        stage = reduction(each, at, filters.shape, range(len(at)), "minimum")
        return replace(stage, name=f"{self.name}_is_finite", origin=self.origin)

    def _stored(self, stage: Stage, order: Sequence[int], shape: At, margins: Sequence[int] = ()) -> Stage:
        """A stage that holds `stage` with its axes in this order, padded with zeros to this shape.

        With `margins`, that much padding comes first too. It is then -0.0, and no other element is.
        """
        at, own = indices(shape), [stage.shape[axis] for axis in order]
        inner = [i - margin for i, margin in zip(at, margins or [0] * len(at), strict=True)]
        bounds = [value_of(i) >= 0 for i, margin in zip(inner, margins, strict=False) if margin]
        bounds += [value_of(i) < value_of(n) for i, n, m in zip(inner, own, shape, strict=True) if n != m]
        inside = reduce(Expr.__and__, bounds) if bounds else None
        element = stage.load([inner[order.index(axis)] for axis in range(len(at))], inside)
        element = element + 0 if margins else element
        if inside:
            element = select(inside, element, const(-0.0 if margins else 0.0, self.dtype))
        copy = elementwise(f"{stage.name}'", shape, element, stage.origin)
        return viewed(copy) or self.lowering.reused(element, copy)

    def _result(self, algorithm: Algorithm, inputs: list[Stage], shape: At) -> Stage:
        result = Stage(self.name, self.dtype, shape, origin=self.origin)
        Procedure(algorithm, (), inputs, [result])
        return result

    def _total(self, terms: Stage) -> Stage:
        """The sum along the first axis."""
        at = indices(terms.shape)
        if terms.shape[0] == 1:
            return elementwise(self.name, terms.shape[1:], terms.load(at), self.origin)
        total = reduction(terms.load(at), at, terms.shape, [0], "add")
        return replace(total, name=f"{self.name}_total", origin=self.origin)
