"""Reductions, prefixes and products as index stages."""

from collections.abc import Sequence
from dataclasses import replace

from symgraph.compile.lowering import At, Lowering, dtype_of, lowers
from symgraph.graph.sizes import padded
from symgraph.graph.variable import Op, Variable
from symgraph.ops import cumulative, reductions
from symgraph.ops.scalar import Mul
from symgraph_codegen.dtypes import INT32, INT64
from symgraph_codegen.ir.expr import Expr, as_index, const, select, undefined, value_of
from symgraph_codegen.ir.sizes import flatten, indices, volume
from symgraph_codegen.ir.stages import Fold, Stage, annotate, elementwise, folded, inline, loops_of


def reduction(body: Expr, at: At, shape: At, axes: Sequence[int], combine: str) -> Stage:
    kept = [axis for axis in range(len(at)) if axis not in axes]
    kept_shape, kept_at = (tuple(items[axis] for axis in kept) for items in (shape, at))
    return Stage("", body.dtype, kept_shape, loops_of(at), kept_at, body, combine)


@lowers(reductions.Sum, cumulative.Prod)
def _sum(lowering: Lowering, op: reductions.Reduction, node: Variable, _: At) -> Stage:
    shape = lowering.shape(node.inputs[0])
    at, terms = indices(shape), lowering.stages[node.inputs[0]]
    if not isinstance(op, reductions.Sum):
        return reduction(terms.load(at), at, shape, op.axes, "mul")
    # A matmul that is written with broadcasting gets the stage of a Dot, so the scheduler can recognise it.
    is_matmul = node.inputs[0].op is Mul and _is_matmul(node.inputs[0], op.axes, lowering)
    return reduction(
        inline(terms, terms.load(at)) if is_matmul else terms.load(at), at, shape, op.axes, "add"
    )


def _is_matmul(product: Variable, summed: Sequence[int], lowering: Lowering) -> bool:
    """Whether both factors have the summed axes, and each lacks an axis of the other."""
    left, right = (
        {axis for axis, size in enumerate(padded(lowering.shape(x), product.ndim)) if size != 1}
        for x in product.inputs
    )
    return bool(left - right and right - left) and left & right >= set(summed)


def _extreme_of(lowering: Lowering, x: Stage, axes: tuple[int, ...], combine: str) -> Stage:
    at = indices(x.shape)
    return lowering.reused((x, axes, combine), reduction(x.load(at), at, x.shape, axes, combine))


@lowers(reductions.Max, reductions.Min)
def _extreme(lowering: Lowering, op: reductions.Reduction, node: Variable, _: At) -> Stage:
    combine = "minimum" if isinstance(op, reductions.Min) else "maximum"
    return _extreme_of(lowering, lowering.stages[node.inputs[0]], op.axes, combine)


def position_of_extreme(
    lowering: Lowering, node: Variable, x: Stage, axes: tuple[int, ...], extreme: str, which: str
) -> Stage:
    """The least or greatest position that holds the extreme, as `which` is "minimum" or "maximum".

    Recomputed values round alike, so equality finds it. The scheduler may make the two passes one.
    """
    best = _extreme_of(lowering, x, axes, extreme)
    annotate(best, name=best.name or f"extreme_{len(lowering.stages)}")
    at, extents = indices(x.shape), [x.shape[axis] for axis in axes]
    wins = x.load(at).apply("eq", best.load(best.at)) | x.load(at).apply("ne", x.load(at))
    other = value_of(volume(extents) - 1 if which == "minimum" else 0)
    # A short group is never merged into one pass, and its positions need only half the vectors of an int64.
    count, longest = volume(extents), min(lowering.sizes.heuristics.min_one_pass_length, INT32.highest)
    is_short = isinstance(count, int) and count < longest
    own, dtype = value_of(flatten([at[axis] for axis in axes], extents)), INT32 if is_short else INT64
    stage = reduction(select(wins, own.cast(dtype), other.cast(dtype)), at, x.shape, axes, which)
    annotate(stage, name=lowering.name(node), origin=str(node.origin))
    if not is_short:
        return stage
    return elementwise(stage.name, stage.shape, stage.load(indices(stage.shape)).cast(INT64), stage.origin)


@lowers(reductions.ArgMax)
def _arg_extreme(lowering: Lowering, op: reductions.ArgMax, node: Variable, _: At) -> Stage:
    extreme = "minimum" if isinstance(op, reductions.ArgMin) else "maximum"
    return position_of_extreme(lowering, node, lowering.stages[node.inputs[0]], op.axes, extreme, "minimum")


_PREFIXES = {"CumSum": "add", "CumProd": "mul", "CumMax": "maximum", "Recurrence": "recurrence"}


@lowers(cumulative.Prefix)
def _prefix(lowering: Lowering, op: cumulative.Prefix, node: Variable, at: At) -> Expr | Stage:
    element, fold = (
        [lowering.load(x, at).cast(dtype_of(node)) for x in node.inputs],
        Fold(op.axis, op.reverse),
    )
    if lowering.shape(node)[op.axis] == 1:
        return element[-1]
    if op.name in _PREFIXES:
        return folded("", _PREFIXES[op.name], element, at, fold)
    sums = folded(f"{lowering.name(node)}_sums", "sum of exps", element, at, fold, results=2)
    annotate(sums, origin=str(node.origin))
    return sums.load((0, *at)) + sums.load((1, *at)).apply("log")


@lowers(cumulative.TruePositions)
def _true_positions(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    """Each position goes to the slot of its running count, from last to first, so the true one stays."""
    mask, name, origin = lowering.stages[node.inputs[0]], lowering.name(node), str(node.origin)
    (length,), each = mask.shape, indices(mask.shape)
    if length in (0, 1):
        return const(0, INT64)
    one = mask.load(each).cast(INT32 if isinstance(length, int) and length <= INT32.highest else INT64)
    ranks = replace(folded(f"{name}_ranks", "add", [one], each, Fold(0)), origin=origin)
    # The limit matters only if another thread changes the mask after it has been counted.
    (count,), position = lowering.shape(node), length - 1 - each[0]
    slot = as_index(ranks.load([position]).cast(INT64).apply("minimum", value_of(count)))
    empty = elementwise(name, [count + 1], undefined(INT64), origin)
    slots = Stage(
        name, INT64, empty.shape, loops_of(each), (slot,), value_of(position), "last", empty, origin
    )
    return slots.load([at[0] + 1])


@lowers(reductions.Dot)
def _dot(lowering: Lowering, op: Op, node: Variable, _: At) -> Stage:
    (x, y), shape = node.inputs, lowering.shape(node)
    axis = len(shape) - (y.ndim > 1)
    space = (*shape[:axis], lowering.shape(x)[-1], *shape[axis:])
    at, batch = indices(space), max(x.ndim - 2, 0)
    left = lowering.broadcast_load(x, at[: axis + 1], space[: axis + 1])
    right = lowering.broadcast_load(y, at[:batch] + at[axis:], space[:batch] + space[axis:])
    return reduction(left * right, at, space, [axis], "add")
