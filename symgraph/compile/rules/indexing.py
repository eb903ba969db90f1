"""Slices, gathers and scatters as index stages, with their bounds checks."""

from functools import partial, reduce

from codegen.ir.expr import Expr, as_index, const, select, value_of
from codegen.ir.sizes import Size, indices
from codegen.ir.stages import Stage, copy_of, loops_of, through_views
from symgraph.compile.lowering import At, Lowering, lowers
from symgraph.graph.sizes import UNKNOWN
from symgraph.graph.variable import Variable
from symgraph.ops.indexing import Gather, Indexed, Pad, Scatter, Slice, is_range, out_of_bounds
from symgraph.ops.views import Iota


@lowers(Slice)
def _slice(lowering: Lowering, op: Slice, node: Variable, at: At) -> Expr:
    x, *bounds = (lowering.operands[y] for y in node.inputs)
    first, step, _ = op.resolve(lowering.sizes, x.shape[op.axis], tuple(bounds))
    return lowering.load(node.inputs[0], (*at[: op.axis], first + at[op.axis] * step, *at[op.axis + 1 :]))


@lowers(Pad)
def _pad(lowering: Lowering, op: Pad, node: Variable, at: At) -> Expr:
    _, length, *bounds = (lowering.operands[y] for y in node.inputs)
    first, step, count = op.resolve(lowering.sizes, length.value, tuple(bounds))
    direction = 1 if lowering.sizes.at_most(1, step) else -1
    distance, stride = (at[op.axis] - first) * direction, step * direction
    inside = (value_of(distance) >= 0) & (value_of(distance) < value_of(count * stride))
    if stride != 1:
        inside &= value_of(distance % stride).apply("eq", 0)
    position = (*at[: op.axis], distance // stride, *at[op.axis + 1 :])
    return select(inside, lowering.load(node.inputs[0], position, inside), 0)


def _positions(
    lowering: Lowering, op: Indexed, node: Variable, index_nodes: tuple[Variable, ...], at: At, shape: At
) -> tuple[At, list[Expr], tuple[Stage, ...]]:
    """Where element `at` of the selection lies in the source, when that is in bounds, and the checks."""
    source, sizes = lowering.shape(node.inputs[0]), lowering.sizes
    after = len(at) - (len(source) - op.axis - len(index_nodes))
    common, common_shape = at[op.axis : after], shape[op.axis : after]
    positions: list[Size] = []
    conditions, checks = [], []
    for axis, x in enumerate(index_nodes, op.axis):
        length, known = source[axis], lowering.operands[x].value
        if known is not UNKNOWN:
            position = known + length if sizes.at_most(known, -1) else known
            if sizes.at_most(0, position) and sizes.at_most(position, length - 1):
                positions.append(position)
                continue
        index = lowering.broadcast_load(x, common, common_shape)
        if is_range(x) and sizes.at_most(
            lowering.shape(x if isinstance(x.op, Iota) else x.inputs[0])[0], length
        ):
            positions.append(as_index(through_views(index)))
            continue
        wrapped = select(index < 0, index + value_of(length), index)
        conditions.append(wrapped.cast("uint64") < value_of(length).cast("uint64"))
        # A gather and its gradient's scatter need only one check between them.
        key = (x, length, common_shape, lowering.when)
        if key not in lowering.helpers:
            problem = partial(out_of_bounds, axis=axis)
            lowering.helpers[key] = lowering.check(node, common, conditions[-1], index, problem)
        checks.append(lowering.helpers[key])
        positions.append(as_index(wrapped))
    return (*at[: op.axis], *positions, *at[after:]), conditions, tuple(checks)


@lowers(Gather)
def _gather(lowering: Lowering, op: Gather, node: Variable, at: At) -> Expr:
    position, conditions, _ = _positions(lowering, op, node, node.inputs[1:], at, lowering.shape(node))
    if 0 in lowering.shape(node.inputs[0]):
        return const(0, node.dtype)
    return lowering.load(node.inputs[0], position, reduce(Expr.__and__, conditions) if conditions else None)


@lowers(Scatter)
def _scatter(lowering: Lowering, op: Scatter, node: Variable, _: At) -> Stage:
    x, values, *index_nodes = node.inputs
    shape = op.selected(lowering.sizes, lowering.shape(x), tuple(lowering.operands[y] for y in index_nodes))
    at, base = indices(shape), lowering.stages[x]
    position, _conditions, checks = _positions(lowering, op, node, tuple(index_nodes), at, shape)
    body, combine = lowering.broadcast_load(values, at, shape), "last" if op.overwrite else "add"
    return Stage(
        "", node.dtype, base.shape, loops_of(at), position, body, combine, copy_of(base), checks=checks
    )
