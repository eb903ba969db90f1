"""Slices, gathers and scatters as index stages, with their bounds checks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple

from symgraph.compile.lowering import At, Lowering, dtype_of, lowers
from symgraph.graph.sizes import UNKNOWN, RuleError
from symgraph.graph.variable import Constant, Op, Variable
from symgraph.ops.base import Cast
from symgraph.ops.elemwise import ROWS
from symgraph.ops.indexing import (
    AddTotals,
    Gather,
    InBounds,
    Indexed,
    LastOccurrence,
    Pad,
    Scatter,
    Slice,
    is_zeros,
    may_repeat,
    out_of_bounds,
)
from symgraph.ops.scalar import Minimum
from symgraph.ops.sorting import ArgSort, ArgTopK
from symgraph.ops.views import DimShuffle, Iota, SpecifyShape
from symgraph_codegen.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, SAFE_ADDITIONS, UINT64
from symgraph_codegen.ir.expr import Expr, Rewriter, as_index, const, equal, select, undefined, value_of
from symgraph_codegen.ir.sizes import Index, Size, flatten, indices, lookups_in, volume
from symgraph_codegen.ir.stages import Stage, copy_of, elementwise, loops_of, through_views

_NARROW_UNSIGNED = ("uint8", "uint16", "uint32")


@lowers(Slice)
def _slice(lowering: Lowering, op: Slice, node: Variable, at: At) -> Expr:
    x, *bounds = (lowering.operands[y] for y in node.inputs)
    first, step, _ = op.resolve(lowering.sizes, x.shape[op.axis], tuple(bounds))
    return lowering.load(node.inputs[0], (*at[: op.axis], first + at[op.axis] * step, *at[op.axis + 1 :]))


@lowers(Pad)
def _pad(lowering: Lowering, op: Pad, node: Variable, at: At) -> Expr:
    _, length, *bounds = (lowering.operands[y] for y in node.inputs)
    first, step, count = op.resolve(lowering.sizes, length.value, tuple(bounds))
    direction = 2 * lowering.sizes.indicator(1, step) - 1
    distance, stride = (at[op.axis] - first) * direction, step * direction
    inside = (value_of(distance) >= 0) & (value_of(distance) < value_of(count * stride))
    if stride != 1:
        inside &= value_of(distance % stride).apply("eq", 0)
    position = (*at[: op.axis], distance // stride, *at[op.axis + 1 :])
    return select(inside, lowering.load(node.inputs[0], position, inside), 0)


def _limit_of(lowering: Lowering, index: Variable) -> Size | None:
    """A length within which these indices surely lie, so that they need no check."""
    while isinstance(index.op, DimShuffle | Slice | SpecifyShape) or index.op == Cast("int64"):
        index = index.inputs[0]
    if isinstance(index, Constant) and index.ndim and index.data.size and index.data.dtype.kind == "i":
        return int(index.data.max()) + 1 if index.data.min() >= 0 else None
    if isinstance(index.op, InBounds):
        limit: Size = lowering.operands[index.inputs[1]].value
        return limit
    if isinstance(index.op, Iota | LastOccurrence):
        return lowering.shape(index)[0]
    return lowering.shape(index.inputs[0])[-1] if type(index.op) in (ArgSort, ArgTopK) else None


def _as_unsigned(index: Variable, element: Expr) -> Expr | None:
    """This element of `index` in the dtype that it was widened from, if that is unsigned."""
    while isinstance(index.op, DimShuffle | Slice | SpecifyShape):
        index = index.inputs[0]
    if index.op != Cast("int64") or index.inputs[0].dtype not in _NARROW_UNSIGNED:
        return None
    return element.cast(dtype_of(index.inputs[0]))


def _clipped(lowering: Lowering, index: Variable, length: Size, at: At, shape: At) -> Expr | None:
    """An element of `minimum(unsigned, constant)`, if that surely lies within `length`."""
    if index.op != Cast("int64") or index.inputs[0].op is not Minimum:
        return None
    (narrow,), (x, bound) = index.inputs, index.inputs[0].inputs
    if not (x.dtype == narrow.dtype and x.dtype in _NARROW_UNSIGNED and isinstance(bound, Constant)):
        return None
    if bound.ndim or not lowering.sizes.surely_at_most(int(bound.data) + 1, length):
        return None
    return lowering.broadcast_load(x, at, shape).apply("minimum", int(bound.data)).cast(INT64)


def _check_largest(
    lowering: Lowering, node: Variable, at: At, index: Expr, length: Size, problem: Callable[[int], RuleError]
) -> Stage:
    """Unsigned indices are in bounds if the largest is, and their narrow dtype fills many lanes."""
    name, loops = f"{lowering.name(node)}_largest", loops_of(at)
    largest = Stage(name, index.dtype, (), loops, (), index, "maximum", origin=str(node.origin))
    value = largest.load(()).cast(INT64)
    return lowering.check(node, (), value < value_of(length), value, problem)


class _Positions(NamedTuple):
    """Where an element of a selection lies in its source."""

    at: At
    checks: tuple[Stage, ...]
    conditions: list[Expr]  # under which it may be loaded before the checks have run...
    awaited: tuple[Stage, ...]  # ...apart from these


def _positions(
    lowering: Lowering, op: Indexed, node: Variable, index_nodes: tuple[Variable, ...], at: At, shape: At
) -> _Positions:
    source, sizes = lowering.shape(node.inputs[0]), lowering.sizes
    after = len(at) - (len(source) - op.axis - len(index_nodes))
    common, common_shape = at[op.axis : after], shape[op.axis : after]
    positions: list[Size] = []
    conditions, checks, awaited = [], [], []
    for axis, x in enumerate(index_nodes, op.axis):
        length, known = source[axis], lowering.operands[x].exact_value
        if known is not UNKNOWN and not sizes.is_runtime(known):
            position = known + length if sizes.surely_at_most(known, -1) else known
            if sizes.surely_at_most(0, position) and sizes.surely_at_most(position, length - 1):
                positions.append(position)
                continue
        index = lowering.broadcast_load(x, common, common_shape)
        if (limit := _limit_of(lowering, x)) is not None and sizes.surely_at_most(limit, length):
            positions.append(as_index(through_views(index)))
            continue
        if (clipped := _clipped(lowering, x, length, common, common_shape)) is not None:
            positions.append(as_index(clipped))
            continue
        # A gather and its gradient's scatter need only one check between them.
        key, problem = (x, length, common_shape, lowering.when), partial(out_of_bounds, axis=axis)
        unsigned = _as_unsigned(x, index)
        # An empty selection checks no index, yet a load may move out of its loop, so that needs the mask.
        if unsigned is not None and all(sizes.surely_at_most(1, extent) for extent in common_shape):
            if key not in lowering.helpers:
                lowering.helpers[key] = _check_largest(lowering, node, common, unsigned, length, problem)
            awaited.append(lowering.helpers[key])
            positions.append(as_index(index))
        else:
            wrapped = select(index < 0, index + value_of(length), index)
            is_inside = wrapped.cast(UINT64) < value_of(length).cast(UINT64)
            if key not in lowering.helpers:
                lowering.helpers[key] = lowering.check(node, common, is_inside, index, problem)
            if isinstance(length, int) and length > 0:
                # Element 0 stands in until the check fails, so the access needs no mask and need not wait.
                positions.append(as_index(select(is_inside, wrapped, 0)))
                continue
            conditions.append(is_inside)
            positions.append(as_index(wrapped))
        checks.append(lowering.helpers[key])
    return _Positions((*at[: op.axis], *positions, *at[after:]), tuple(checks), conditions, tuple(awaited))


@lowers(Gather)
def _gather(lowering: Lowering, op: Gather, node: Variable, at: At) -> Expr | Stage:
    shape = lowering.shape(node)
    position, _, conditions, awaited = _positions(lowering, op, node, node.inputs[1:], at, shape)
    if 0 in lowering.shape(node.inputs[0]):
        return const(0, dtype_of(node))
    body = lowering.load(node.inputs[0], position, reduce(Expr.__and__, conditions) if conditions else None)
    return elementwise("", shape, body, after=awaited) if awaited else body


class _Term(NamedTuple):
    """Values to scatter: for each `at`, `body` goes to `position`."""

    at: At
    position: At
    body: Expr
    checks: tuple[Stage, ...]
    number: Size  # which of the `items` of the broadcast indices `at` lies in
    items: Size


def _term(lowering: Lowering, op: Indexed, node: Variable, operands: Sequence[Variable]) -> _Term:
    values, *index_nodes = operands
    source = lowering.shape(node.inputs[0])
    shape = op.selected(lowering.sizes, source, tuple(lowering.operands[y] for y in index_nodes))
    at, items = indices(shape), slice(op.axis, len(shape) - (len(source) - op.axis - len(index_nodes)))
    position, checks, _, _ = _positions(lowering, op, node, tuple(index_nodes), at, shape)
    body = lowering.broadcast_load(values, at, shape)
    return _Term(at, position, body, checks, flatten(at[items], shape[items]), volume(shape[items]))


def _scattered(base: Stage, terms: Sequence[_Term], combine: str) -> Stage:
    for term in terms:
        body = term.body.cast(base.dtype)
        base = Stage(
            base.name, base.dtype, base.shape, loops_of(term.at), term.position, body, combine, base,
            origin=base.origin, after=term.checks,
        )  # fmt: skip
    return base


def _totals(lowering: Lowering, node: Variable, shape: At, terms: Sequence[_Term], places: Size) -> Stage:
    """The terms added into zeros. As in any float32 sum, a place with many terms adds them in float64."""
    count = sum(term.items for term in terms)
    is_long = dtype_of(node) == FLOAT32 and not lowering.sizes.surely_at_most(count, SAFE_ADDITIONS * places)
    zero = const(0, FLOAT64 if is_long or dtype_of(node) == FLOAT16 else dtype_of(node))
    return _scattered(
        elementwise(f"{lowering.name(node)}_totals", shape, zero, str(node.origin)), terms, "add"
    )


def _ignored_loops(term: _Term, indexed: slice) -> set[Index]:
    """The loops over whole axes of the result on which the values do not depend."""
    whole = set(loops_of(term.position[: indexed.start] + term.position[indexed.stop :]))
    return whole - through_views(term.body).free


def _without(term: _Term, loops: set[Index]) -> _Term:
    first = Rewriter(dict.fromkeys(loops, 0))
    return term._replace(at=first.sizes(term.at), position=first.sizes(term.position), body=first(term.body))


def _whole_loops(term: _Term, shape: At) -> dict[Index, int]:
    """Each loop of the term that runs along a whole axis of the result, with the first such axis."""
    axes = reversed(list(enumerate(term.position)))
    return {x: axis for axis, x in axes if isinstance(x, Index) and x.extent == shape[axis]}


def _has_own_places(term: _Term, shape: At, indexed: slice) -> bool:
    """Whether a place tells which value may go there, as in x[0], a diagonal or x[arange(n), labels]."""
    if term.items == 1 and lookups_in(term.position[indexed]):
        return False  # one row of a large table is written faster than every row is tested
    return _whole_loops(term, shape).keys() >= set(loops_of(term.at))


def _written_at(lowering: Lowering, node: Variable, term: _Term, at: At) -> tuple[Expr, Expr]:
    """Whether such a term writes the element `at`, and with which value."""
    shape, name = lowering.shape(node), f"{lowering.name(node)}_places"
    whole, is_written = _whole_loops(term, shape), const(True, BOOL)
    rename = Rewriter({loop: at[axis] for loop, axis in whole.items()})
    for axis, (place, length) in enumerate(zip(term.position, shape, strict=True)):
        if axis in whole.values():
            continue
        # Narrow positions take fewer vectors to compare. One that does not fit fails its bounds check.
        is_narrow = isinstance(length, int) and 0 < length <= INT32.highest and term.items != 1
        wanted = value_of(place).cast(INT32 if is_narrow else INT64)
        if lookups_in([place]):  # a stage of its own, so that it may be found once for each row
            extents = [x.extent if isinstance(x, Index) else 1 for x in term.at]
            wanted = elementwise(name, extents, wanted, str(node.origin)).load(term.at)
        is_written &= equal(value_of(at[axis]).cast(wanted.dtype), rename(wanted))
    return is_written, rename(term.body)


@lowers(Scatter)
def _scatter(lowering: Lowering, op: Scatter, node: Variable, at: At) -> Expr | Stage:
    base, term = lowering.stages[node.inputs[0]], _term(lowering, op, node, node.inputs[1:])
    indexed = slice(op.axis, op.axis + len(node.inputs) - 2)
    if _has_own_places(term, base.shape, indexed) and (fill := through_views(base.load(at))).op == "const":
        is_written, value = _written_at(lowering, node, term, at)  # a select fuses with its readers
        value = value.cast(base.dtype)
        return select(is_written, value if op.overwrite else fill + value, fill)
    if is_zeros(node.inputs[0]) and not op.overwrite and may_repeat(node.inputs[2:]):
        places = volume(base.shape[indexed])
        # Where the values are the same along a whole axis, as in a mask of selected rows, so are the totals.
        ignored = _ignored_loops(term, indexed)
        shape = [1 if x in ignored else size for x, size in zip(term.position, base.shape, strict=True)]
        totals = _totals(lowering, node, tuple(shape), [_without(term, ignored)], places)
        return (
            totals if totals.dtype == dtype_of(node) and not ignored else totals.load(at).cast(dtype_of(node))
        )
    result = _scattered(copy_of(base), [term], "last" if op.overwrite else "add")
    return replace(result, name="", origin="")


@lowers(AddTotals)
def _add_totals(lowering: Lowering, op: AddTotals, node: Variable, at: At) -> Expr | Stage:
    base, (scalars, groups) = lowering.stages[node.inputs[0]], op.split(node.inputs)
    terms = [_term(lowering, op, node, operands) for operands in groups]
    indexed = slice(op.axis, op.axis + op.index_count)
    count, places = sum(term.items for term in terms), volume(base.shape[indexed])

    def scaled(total: Expr) -> Expr:
        total, rest = total.cast(dtype_of(node)), iter(scalars)
        for name in op.scalings:
            total = -total if name == "Neg" else total.apply(ROWS[name].opcode, lowering.load(next(rest), ()))
        return total

    if len(terms) == 1 and not may_repeat(groups[0][1:]):
        changes = [terms[0]._replace(body=scaled(terms[0].body))]
    elif lowering.sizes.surely_at_most(places, lowering.sizes.heuristics.dense_update_factor * count):
        return base.load(at) + scaled(_totals(lowering, node, base.shape, terms, places).load(at))
    else:
        # Number the items. Those that share a place add up in the last one's slot, and the others stay zero.
        starts = accumulate((term.items for term in terms), initial=0)
        terms = [x._replace(number=start + x.number) for x, start in zip(terms, starts, strict=False)]
        keys = elementwise(f"{lowering.name(node)}_places", [count], undefined(INT64), str(node.origin))
        keys = _scattered(keys, [_place_numbers(term, indexed, base.shape) for term in terms], "last")
        slots = _last_with_same_key(lowering, keys, places)

        def in_slot(position: At, slot: Size) -> At:
            return (*position[: indexed.start], slot, *position[indexed.stop :])

        moved = [x._replace(position=in_slot(x.position, as_index(slots.load([x.number])))) for x in terms]
        totals = _totals(lowering, node, in_slot(base.shape, count), moved, count)
        changes = [x._replace(body=scaled(totals.load(in_slot(x.position, x.number)))) for x in terms]
    return replace(_scattered(copy_of(base), changes, "add"), name="", origin="")


def _place_numbers(term: _Term, indexed: slice, shape: At) -> _Term:
    """The term that writes, at each item's number, its place counted in C order."""
    items = slice(indexed.start, len(term.at) - (len(shape) - indexed.stop))
    place = value_of(flatten(term.position[indexed], shape[indexed]))
    return term._replace(at=term.at[items], position=(term.number,), body=place)


@lowers(LastOccurrence)
def _last_occurrence(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    """The keys are clipped, since this may run before their bounds are checked."""
    keys, limit = node.inputs[0], lowering.operands[node.inputs[1]].value
    key = lowering.load(keys, at).apply("minimum", value_of(limit - 1)).apply("maximum", 0)
    clipped = elementwise(f"{lowering.name(node)}_places", lowering.shape(node), key, str(node.origin))
    return _last_with_same_key(lowering, clipped, limit).load(at)


def _last_with_same_key(lowering: Lowering, keys: Stage, limit: Size) -> Stage:
    """For each of `keys`, which are below `limit`, the last position that holds the same key."""
    name, (count,) = f"{keys.name}_slots", keys.shape
    i, j = indices([count, count])
    if lowering.sizes.surely_at_most(count * count, limit):
        later = select(keys.load([i]).apply("eq", keys.load([j])), value_of(j), 0)
        return Stage(name, INT64, (count,), loops_of([i, j]), (i,), later, "maximum", origin=keys.origin)
    # This table is read only where it was written, so it needs no fill.
    table, key = elementwise(name, [limit], undefined(INT64), keys.origin), as_index(keys.load([i]))
    table = _scattered(table, [_Term((i,), (key,), value_of(i), (), i, count)], "last")
    return replace(elementwise(name, [count], table.load([key]), keys.origin), keeps_layout=True)
