"""Depthwise convolutions, in which each channel has a filter of its own, with vectors along the channels.

A tap is too little work for a loop, so the taps are unrolled.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from symgraph.compile.lowering import At, Lowering, dtype_of
from symgraph.compile.rules.layouts import fastest_axis
from symgraph.graph.variable import Variable
from symgraph.ops.convolution import FILTERS, IMAGE, RESULT, Conv
from symgraph_codegen.ir.expr import Expr, const, equal, fma, select, value_of
from symgraph_codegen.ir.sizes import Size, estimate, indices, volume
from symgraph_codegen.ir.stages import Stage, elementwise, loops_of


def lower_depthwise(
    lowering: Lowering, op: Conv, node: Variable, at: At, shapes: Sequence[At]
) -> Expr | Stage | None:
    """None if the convolution is not depthwise, or has too many taps or too little work to unroll them."""
    limits, (_, *window, channels, outputs) = lowering.sizes.heuristics, shapes[FILTERS]
    taps = volume(window)
    if not (channels == outputs == 1 and isinstance(taps, int) and 1 < taps <= limits.max_unrolled_taps):
        return None
    if node.dtype == "float16" or estimate(volume(shapes[RESULT])) * taps < limits.min_planar_work:
        return None
    conv = _Depthwise(lowering, op, node, shapes)
    if op.gives == RESULT:
        return conv.result(at)
    if op.gives == FILTERS:
        return conv.filters(at)
    return conv.gathered_image(at) if set(op.strides) == {1} else conv.scattered_image()


class _Depthwise:
    def __init__(self, lowering: Lowering, op: Conv, node: Variable, shapes: Sequence[At]) -> None:
        self.op, self.shapes, self.zero = op, shapes, const(0, dtype_of(node))
        self.name, self.origin = lowering.name(node), str(node.origin)
        self.groups, self.window = shapes[FILTERS][0], shapes[FILTERS][1:-2]
        self.taps = list(itertools.product(*(range(estimate(width)) for width in self.window)))
        self.given: dict[int, Stage] = {}
        for role, x in zip(op.roles, node.inputs, strict=False):
            stage = lowering.stages[x]
            if role == FILTERS:
                *k, g = indices(shape := (*self.window, self.groups))
                copy = elementwise(f"{stage.name}'", shape, stage.load([g, *k, 0, 0]), stage.origin)
                stage = lowering.reused((stage, "by taps"), replace(copy, keeps_layout=True))
            elif estimate(self.groups) >= lowering.sizes.heuristics.typical_lanes:
                stage = stage if fastest_axis(stage) == len(self.window) + 1 else lowering.in_c_order(stage)
            self.given[role] = stage

    def _in_image(self, at: At, tap: Sequence[Size]) -> At:
        n, *position, g, _ = at
        axes = zip(position, self.op.strides, tap, self.op.dilations, strict=True)
        return (n, *(p * s + k * d for p, s, k, d in axes), g, 0)

    def result(self, at: At) -> Expr:
        image, filters, total = self.given[IMAGE], self.given[FILTERS], self.zero
        for tap in self.taps:
            total = fma(image.load(self._in_image(at, tap)), filters.load([*tap, at[-2]]), total)
        return total

    def gathered_image(self, at: At) -> Expr:
        """A tap that leads outside the result is left out, since it might be infinite."""
        (n, *pixel, g, _), result, total = at, self.given[RESULT], self.zero
        for tap in self.taps:
            position = [i - k * d for i, k, d in zip(pixel, tap, self.op.dilations, strict=True)]
            ends = zip(map(value_of, position), map(value_of, result.shape[1:-2]), strict=True)
            inside = reduce(Expr.__and__, ((p >= 0) & (p < count) for p, count in ends))
            term = result.load([n, *position, g, 0], inside)
            total = select(inside, fma(term, self.given[FILTERS].load([*tap, g]), total), total)
        return total

    def scattered_image(self) -> Stage:
        (n, *rest, g), rank = (
            indices((*self.shapes[RESULT][:-2], *self.window, self.groups)),
            len(self.window),
        )
        at, tap = (n, *rest[:rank], g, 0), rest[rank:]
        term = self.given[RESULT].load(at) * self.given[FILTERS].load([*tap, g])
        zeros = elementwise(self.name, self.shapes[IMAGE], self.zero)
        loops = loops_of([n, *rest, g])
        return Stage(self.name, zeros.dtype, zeros.shape, loops, self._in_image(at, tap), term, "add", zeros)

    def filters(self, wanted: At) -> Expr:
        """Each tap of a window's last axis has a sum of its own. They share a nest, and so their loads."""
        rank, (batch, *counts, _, _) = len(self.window), self.shapes[RESULT]
        n, *rest, g = indices((batch, *counts[:-1], *self.window[:-1], counts[-1], self.groups))
        at, outer = (n, *rest[: rank - 1], rest[-1], g, 0), rest[rank - 1 : -1]
        shape, element = (*self.window[:-1], self.groups), self.zero
        for k in range(estimate(self.window[-1])):
            term = self.given[IMAGE].load(self._in_image(at, [*outer, k])) * self.given[RESULT].load(at)
            loops, name = loops_of([n, *rest, g]), f"{self.name}_{k}"
            total = Stage(name, term.dtype, shape, loops, (*outer, g), term, "add", origin=self.origin)
            element = select(
                equal(value_of(wanted[rank]), k), total.load([*wanted[1:rank], wanted[0]]), element
            )
        return element
