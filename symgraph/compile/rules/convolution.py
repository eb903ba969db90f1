"""Convolutions as stages that the scheduler recognises as matrix products, read straight from the image."""

from collections.abc import Sequence
from dataclasses import replace

from symgraph.compile.lowering import At, Lowering, dtype_of, lowers
from symgraph.compile.rules.depthwise import lower_depthwise
from symgraph.compile.rules.layouts import fastest_axis, viewed
from symgraph.graph.variable import Variable
from symgraph.ops.convolution import FILTERS, IMAGE, Conv, Fold, Windows
from symgraph_codegen.dtypes import DType
from symgraph_codegen.ir.expr import Expr, const
from symgraph_codegen.ir.float16 import with_wide_accumulator
from symgraph_codegen.ir.sizes import Size, estimate, indices
from symgraph_codegen.ir.stages import Stage, elementwise, loops_of


def _zeros(name: str, shape: At, dtype: DType) -> Stage:
    return elementwise(name, shape, const(0, dtype))


@lowers(Conv)
def _conv(lowering: Lowering, op: Conv, node: Variable, result_at: At) -> Expr | Stage:
    image, filters, result = op.all_shapes(lowering.sizes, *(lowering.operands[x] for x in node.inputs))
    for special in (_by_procedure, lower_depthwise):
        if found := special(lowering, op, node, result_at, (image, filters, result)):
            return found
    (batch, *counts, groups, outputs), (_, *widths, channels, _) = result, filters
    # With the channels last, one row of a window is contiguous: its last axis and the channels are one loop.
    merges = bool(widths) and groups == 1 and op.dilations[-1] == 1
    # Merged windows overlap, which leaves the image's gradient fewer rows. Only few channels repay that.
    merges &= op.gives != IMAGE or (estimate(batch) >= 8 and estimate(channels) < 16)
    window = [*widths[:-1], widths[-1] * channels] if merges else [*widths, channels]
    n, *rest = indices([batch, *counts, groups, *window, outputs])
    p, g, (*k, c), o = rest[: len(counts)], rest[len(counts)], rest[len(counts) + 1 : -1], rest[-1]
    flat = (g, *k, c, o)
    if merges:
        k, c = [*k, c // channels], c % channels
    spatial = (pi * s + ki * d for pi, s, ki, d in zip(p, op.strides, k, op.dilations, strict=True))
    positions: list[tuple[Size, ...]] = [(n, *spatial, g, c), (g, *k, c, o), (n, *p, g, o)]
    at = positions.pop(op.gives)
    left, right = (
        _contiguous(lowering, lowering.stages[x]).load(where)
        for x, where in zip(node.inputs, positions, strict=False)
    )
    stage = Stage(
        lowering.name(node),
        dtype_of(node),
        lowering.shape(node),
        loops_of([n, *rest]),
        at,
        left * right,
        "add",
    )
    stage = replace(stage, origin=str(node.origin))
    if op.gives == IMAGE and {*widths, *op.strides} != {1}:  # otherwise each pixel has one window
        stage = replace(stage, base=_zeros(stage.name, image, dtype_of(node)))
    if op.gives != FILTERS:
        return stage
    sums = with_wide_accumulator(replace(stage, shape=(groups, *window, outputs), at=flat))
    # Users keep filters as (outputs, channels, *window). One copy in that order spares each reader a gather.
    shape = (groups, outputs, channels, *widths)
    g, o, c, *k = indices(shape)
    element = sums.load([g, *k[:-1], k[-1] * channels + c, o] if merges else [g, *k, c, o])
    copy = replace(elementwise(f"{sums.name}'", shape, element, sums.origin), keeps_layout=True)
    g, *k, c, o = result_at
    return copy.load([g, o, c, *k])


def _by_procedure(lowering: Lowering, op: Conv, node: Variable, at: At, shapes: Sequence[At]) -> Expr | None:
    is_literal = all(isinstance(size, int) and size > 0 for size in shapes[FILTERS])
    if not (lowering.sizes.heuristics.convolves_by_procedures and is_literal and node.dtype != "float16"):
        return None
    from symgraph.compile.rules.convolution_procedures import Convolution

    convolution = Convolution(lowering, op, node, shapes)
    return convolution.by_winograd(at) or convolution.by_planes(at)


def _contiguous(lowering: Lowering, stage: Stage) -> Stage:
    return stage if viewed(stage) else lowering.in_c_order(stage)


def _in_image(op: Windows | Fold, at: At) -> At:
    n, *rest, c = at
    p, k = rest[: len(op.widths)], rest[len(op.widths) :]
    return (n, *(pi * s + ki for pi, s, ki in zip(p, op.strides, k, strict=True)), c)


@lowers(Windows)
def _windows(lowering: Lowering, op: Windows, node: Variable, at: At) -> Expr:
    image, limits = lowering.stages[node.inputs[0]], lowering.sizes.heuristics
    overlaps = any(1 < stride < width for stride, width in zip(op.strides, op.widths, strict=True))
    # Along the rows of a planar image, these windows are strided loads, and their gradient strided stores.
    if (
        overlaps
        and estimate(image.shape[-1]) >= limits.typical_lanes
        and fastest_axis(image) == len(op.widths)
    ):
        image = lowering.in_c_order(image)
    return image.load(_in_image(op, at))


@lowers(Fold)
def _fold(lowering: Lowering, op: Fold, node: Variable, _: At) -> Stage:
    windows, shape = node.inputs[0], lowering.shape(node)
    at, zeros = indices(lowering.shape(windows)), _zeros(lowering.name(node), shape, dtype_of(node))
    return Stage(
        "", dtype_of(node), shape, loops_of(at), _in_image(op, at), lowering.load(windows, at), "add", zeros
    )
