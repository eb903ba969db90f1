"""Elementwise ops and views as index stages."""

import numpy as np

from symgraph.compile.lowering import At, Lowering, dtype_of, lowers
from symgraph.graph.sizes import RuleError
from symgraph.graph.variable import Constant, Op, Variable
from symgraph.ops import scalar, views
from symgraph.ops.base import Cast
from symgraph.ops.complex import Contiguous, FromPairs, ToPairs
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.host import Assert, shown_as
from symgraph.ops.outlined import Outlined
from symgraph.ops.random import QuarterSine, Threefry
from symgraph_codegen.dtypes import BOOL, FLOAT64, INT64, DType, dtype_named
from symgraph_codegen.ir.expr import Expr, const, equal, fma, make, select, undefined, value_of
from symgraph_codegen.ir.sizes import Size, flatten, indices, stride
from symgraph_codegen.ir.stages import Stage, copy_of, elementwise, loops_of, through_views
from symgraph_codegen.ir.subroutines import called


@lowers(Elemwise)
def _elemwise(lowering: Lowering, op: Elemwise, node: Variable, at: At) -> Expr:
    args = tuple(lowering.broadcast_load(x, at, lowering.shape(node)) for x in node.inputs)
    if op is scalar.Pow and dtype_of(node).is_signed:
        exponent = node.inputs[1]
        if not (isinstance(exponent, Constant) and (exponent.data >= 0).all()):
            lowering.check(node, at, args[1] >= 0, args[1], scalar.negative_power)
    if op is scalar.Pow and node.dtype in ("float32", "float64") and _is_setting(node.inputs[1], lowering):
        return args[0].apply("likely_square", args[1])
    return _applied(op, dtype_of(node), args)


def _is_setting(exponent: Variable, lowering: Lowering) -> bool:
    """Whether it is an input or a shared variable that is not being fitted, perhaps minus a constant.

    Such an exponent often holds 2. Testing for that slows other powers, which then share no logarithm.
    """
    while isinstance(exponent.op, Cast | views.DimShuffle) or (
        exponent.op is scalar.Sub and isinstance(exponent.inputs[1], Constant)
    ):
        exponent = exponent.inputs[0]
    is_leaf = exponent.op is None and not isinstance(exponent, Constant)
    return is_leaf and not lowering.fits_exponents


def _applied(op: Elemwise, dtype: DType, args: tuple[Expr, ...]) -> Expr:
    if op is scalar.Sqr:
        # As a plain multiply, it can fuse into a sum.
        return args[0] * args[0]
    return make(op.opcode, dtype, args)


@lowers(Outlined)
def _outlined(lowering: Lowering, op: Outlined, node: Variable, at: At) -> Expr:
    def formula(*parameters: Expr) -> Expr:
        known = list(parameters)
        for step in op.steps:
            args, dtype = tuple(known[n] for n in step.operands), dtype_named(step.dtype)
            if not args:
                known.append(const(step.constant.item(), dtype))
            elif isinstance(step.op, Elemwise):
                known.append(_applied(step.op, dtype, args))
            else:
                known.append(args[0].cast(dtype))
        return known[-1]

    args = [lowering.broadcast_load(x, at, lowering.shape(node)) for x in node.inputs]
    is_short = len(op.formula) <= lowering.sizes.heuristics.max_inlined_formula
    return formula(*args) if is_short else called(op, formula, args)


@lowers(Cast, views.Identity)
def _cast(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    return lowering.load(node.inputs[0], at).cast(dtype_of(node))


@lowers(ToPairs, FromPairs)
def _same_bytes(lowering: Lowering, op: Op, node: Variable, at: At) -> Stage:
    return copy_of(lowering.stages[node.inputs[0]])


@lowers(Contiguous)
def _contiguous(lowering: Lowering, op: Op, node: Variable, at: At) -> Stage:
    return lowering.in_c_order(lowering.stages[node.inputs[0]])


@lowers(views.Iota)
def _iota(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    return value_of(at[0])


@lowers(views.DimShuffle)
def _shuffle(lowering: Lowering, op: views.DimShuffle, node: Variable, at: At) -> Expr:
    (x,) = node.inputs
    return lowering.load(x, [at[op.order.index(axis)] if axis in op.order else 0 for axis in range(x.ndim)])


@lowers(views.Broadcast)
def _broadcast(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    return lowering.broadcast_load(node.inputs[0], at, lowering.shape(node))


@lowers(views.SumTo)
def _sum_to(lowering: Lowering, op: Op, node: Variable, result_at: At) -> Expr | Stage:
    x, shape = node.inputs[0], lowering.shape(node)
    source = lowering.shape(x)
    at, extra = indices(source), len(source) - len(shape)
    kept, combine = lowering.broadcast_index(shape, at, source), "maximum" if node.dtype == "bool" else "add"
    if all(
        i == 0 or lowering.sizes.equal(*sizes) for i, *sizes in zip(kept, shape, source[extra:], strict=True)
    ):
        if kept == at:
            return lowering.stages[x]
        shape = tuple(1 if i == 0 else size for i, size in zip(kept, source[extra:], strict=True))
        return Stage("", dtype_of(node), shape, loops_of(at), kept, lowering.load(x, at), combine)
    # Only the running program knows which axes are summed, so this is a scatter, in float64 as a sum is.
    name, dtype = lowering.name(node), FLOAT64 if dtype_of(node).is_float else dtype_of(node)
    zeros, term = elementwise(name, shape, const(0, dtype)), lowering.load(x, at).cast(dtype)
    total = Stage(name, dtype, shape, loops_of(at), kept, term, combine, zeros, str(node.origin))
    return total.load(result_at).cast(dtype_of(node))


@lowers(views.Reshape)
def _reshape(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    x, shape = node.inputs[0], lowering.shape(node)
    source = lowering.shape(x)
    if 0 in source:
        return const(0, dtype_of(node))
    # Axes that are unchanged at either end keep their own index. The rest go through a flat position.
    common = min(len(source), len(shape))
    front = next((k for k in range(common) if source[k] != shape[k]), common)
    back = next((k for k in range(common - front) if source[-1 - k] != shape[-1 - k]), common - front)
    flat = flatten(at[front : len(at) - back], shape[front : len(at) - back])
    middle: list[Size] = []
    for size in reversed(source[front + 1 : len(source) - back]):
        flat, position = flat // size, flat % size
        middle.insert(0, position)
    middle = [flat, *middle][: len(source) - back - front]
    load = lowering.load(x, [*at[:front], *middle, *at[len(at) - back :]])
    element = through_views(load)
    offset = flatten(element.at, element.source.shape) if element.op == "load" else 0
    if all(stride(offset, loop) is not None for loop in load.free):
        return load
    # Merging the axes of a transpose or a broadcast would divide at every element, so copy it first.
    return lowering.in_c_order(lowering.stages[x]).load(load.at)


@lowers(views.Vector)
def _vector(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    result = const(0, dtype_of(node))
    for position, x in enumerate(node.inputs):
        result = select(value_of(at[0]).apply("eq", position), lowering.load(x, ()), result)
    return result


@lowers(views.Concatenate)
def _concatenate(lowering: Lowering, op: views.Concatenate, node: Variable, at: At) -> Expr | Stage:
    if len(node.inputs) > lowering.sizes.heuristics.max_fused_pieces:
        return _piece_by_piece(lowering, op.axis, node)
    result, along = const(0, dtype_of(node)), at[op.axis]
    start: Size = 0
    for x in node.inputs:
        stop = start + lowering.shape(x)[op.axis]
        inside = (value_of(along) >= value_of(start)) & (value_of(along) < value_of(stop))
        shifted = (*at[: op.axis], along - start, *at[op.axis + 1 :])
        result, start = select(inside, lowering.load(x, shifted, inside), result), stop
    return result


def _piece_by_piece(lowering: Lowering, axis: int, node: Variable) -> Stage:
    name, shape = lowering.name(node), lowering.shape(node)
    stage = elementwise(name, shape, undefined(dtype_of(node)))  # the pieces cover it
    start: Size = 0
    for x in node.inputs:
        at = indices(lowering.shape(x))
        position = (*at[:axis], start + at[axis], *at[axis + 1 :])
        stage = Stage(
            name, dtype_of(node), shape, loops_of(at), position, lowering.load(x, at), "last", stage
        )
        start += lowering.shape(x)[axis]
    return stage


@lowers(Threefry)
def _threefry(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    key, counter = (lowering.broadcast_load(x, at, lowering.shape(node)) for x in node.inputs)
    return key.apply("threefry", counter)


@lowers(QuarterSine)
def _quarter_sine(lowering: Lowering, op: QuarterSine, node: Variable, at: At) -> Expr:
    x = lowering.load(node.inputs[0], at)
    first, *ratios = op.ratios(node.dtype)
    series = fma(-(x * x), x.like(first), 1)
    for ratio in ratios:
        series = fma(-(x * x * ratio), series, 1)
    return x * series


@lowers(Assert)
def _assert(lowering: Lowering, op: Assert, node: Variable, at: At) -> Expr:
    """A failed check reports one integer, so a value to show travels as its bits."""
    shown = lowering.load(node.inputs[-1], ()).cast(FLOAT64) if op.shows_value else None
    bits = (
        const(0, INT64) if shown is None else select(equal(shown, 0), const(0, INT64), shown.bitcast(INT64))
    )

    def failure(reported: int) -> RuleError:
        is_known = isinstance(reported, int)  # an export writes its messages before any call
        return op.failure(shown_as(np.int64(reported).view(np.float64))) if is_known else op.failure()

    for condition in op.conditions(node.inputs):
        each = indices(lowering.shape(condition))
        lowering.check(node, each, lowering.load(condition, each).cast(BOOL), bits, failure)
    return lowering.load(node.inputs[0], at)
