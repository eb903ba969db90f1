"""Values that are zero outside a few rows, as the gradient of an index or a slice is.

A forward analysis finds what each value holds outside those rows. A total, a product or an update then reads
only the rows, and the pass in `parts` moves that selection back to where the zeros came from.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symgraph.compile.sized.parts import (
    Selection,
    by_index,
    input_axes,
    may_be_few,
    merges_rows,
    row_numbers,
    written_by,
)
from symgraph.compile.sized.shapes import Graph, Shapes, applied, number_like
from symgraph.graph.origin import inheriting
from symgraph.graph.sizes import Dim
from symgraph.graph.variable import FLOATS, Array, Constant, Variable
from symgraph.ops.base import Cast
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.indexing import LastOccurrence, Pad, Scatter, Slice, may_repeat
from symgraph.ops.reductions import Dot, Max, Sum
from symgraph.ops.scalar import Add, And, Div, Eq, Maximum, Mul, Sub, Switch
from symgraph.ops.sorting import ArgSort
from symgraph.ops.views import (
    Broadcast,
    Concatenate,
    DimShuffle,
    Iota,
    Reshape,
    Shape,
    insert_axes,
    reshape,
    shuffle,
)
from symgraph.rewrites.patterns import number
from symgraph_codegen.ir.sizes import estimate, volume

_MAX_SELECTIONS = 8


class Sparse(NamedTuple):
    """Outside some positions along `axis`, the value equals `fill`: a number, or another variable."""

    axis: int
    counts: Mapping[Selection, Dim]  # those positions, and how many each selection has
    fill: Variable
    is_exact: bool = True  # False if that takes 0 * inf or 0 / 0 for 0, or -0.0 + 0 for -0.0


def with_zeros_skipped(graph: Graph) -> list[Variable] | None:
    """Totals, products and updates of sparse values cost the rows that are not zero."""
    shapes = graph.shapes
    if not any(_source(x, shapes) for x in graph.order):
        return None
    found: dict[Variable, Sparse] = {}

    def change(old: Variable, new: Variable) -> Variable:
        if any(y in found for y in new.inputs) and shapes.are_known(new):
            if (compact := _compacted(new, found, shapes)) is not None:
                new = compact
            elif sparse := _propagated(new, found, shapes):
                found[new] = sparse
        if new not in found and (sparse := _source(new, shapes)):
            found[new] = sparse
        return new

    results = graph.replaced(change) or graph.results
    updated = [
        _in_place(x, found[x], shapes) if x in found and found[x].fill is cell else x
        for x, cell in zip(results, graph.cells, strict=True)
    ]
    return None if all(new is old for new, old in zip(updated, graph.results, strict=True)) else updated


def _source(x: Variable, shapes: Shapes) -> Sparse | None:
    if not ((written := written_by(x)) and shapes.are_known(x)):
        return None
    (selection, axis), is_slice = written, isinstance(x.op, Pad)
    count = shapes[x.inputs[0]][axis] if is_slice else volume(shapes[x.inputs[2]])
    is_few = may_be_few(count, shapes[x][axis], is_slice, shapes)
    return Sparse(axis, {selection: count}, number_like(0, x)) if is_few else None


def _propagated(x: Variable, found: Mapping[Variable, Sparse], shapes: Shapes) -> Sparse | None:
    if isinstance(x.op, Reshape) and x.inputs[0] in found:
        return _with_rows_merged(x, found[x.inputs[0]], shapes)
    for axis in range(x.ndim):
        pairs = zip(x.inputs, input_axes(x, axis, shapes) or (), strict=False)
        sparse = {y: found[y] for y, own in pairs if y in found and found[y].axis == own}
        if x.op is Switch and (condition := sparse.get(x.inputs[0])) and number(condition.fill) is not None:
            chosen = x.inputs[1 if number(condition.fill) else 2]  # the other one does not matter
            sparse = {y: z for y, z in sparse.items() if y is chosen or y is x.inputs[0]}
        fills = [sparse[y].fill if y in sparse else y for y in x.inputs]
        if sparse and (result := _fill_of(x, fills, sparse)):
            counts = {key: count for y in sparse.values() for key, count in y.counts.items()}
            is_exact = result[1] and all(y.is_exact for y in sparse.values())
            return Sparse(axis, counts, result[0], is_exact) if len(counts) <= _MAX_SELECTIONS else None
    return None


def _with_rows_merged(x: Variable, sparse: Sparse, shapes: Shapes) -> Sparse | None:
    """The matrix that a matmul makes of a stack, as in the gradient of `(x @ w)[:, -1]`."""
    stack, axis = x.inputs[0], sparse.axis
    if not merges_rows(stack, x, shapes) or axis == stack.ndim - 1 or number(sparse.fill) is None:
        return None
    each = volume(size for other, size in enumerate(shapes[stack][:-1]) if other != axis)
    counts = {
        by_index(reshape(row_numbers(stack, selection, axis, shapes), [-1])): count * each
        for selection, count in sparse.counts.items()
    }
    return sparse._replace(axis=0, counts=counts)


def _fill_of(
    x: Variable, fills: Sequence[Variable], sparse: Mapping[Variable, Sparse]
) -> tuple[Variable, bool] | None:
    """What `x` is where its inputs are `fills`, and whether that is exact."""
    op, numbers = x.op, [number(y) for y in fills]
    constants = [y.data for y in fills if isinstance(y, Constant) and not y.ndim]
    if isinstance(op, Elemwise | Cast) and len(constants) == len(fills):
        # An op such as `isnan` can tell a fill from a value that it stands for. Then there is no one answer.
        cases = itertools.product(*map(_values_behind, constants, map(sparse.get, x.inputs)))
        with np.errstate(all="ignore"):
            fill, *others = (np.array(op.evaluate(*case), x.dtype) for case in cases)
        return (Constant(fill), True) if all(y == fill or np.isnan(y) for y in others) else None
    if op is Switch and numbers[0] is not None:
        return fills[1 if numbers[0] else 2], True
    if op is Switch and (fills[1] is fills[2] or numbers[1] == numbers[2] == 0):
        return fills[1], True
    if (op in (Mul, And) and 0 in numbers) or (op is Div and numbers[0] == 0):
        return number_like(0, x), op is And or (op is Mul and all(map(_is_surely_finite, fills)))
    if op in (Add, Sub) and numbers[1] == 0:
        return fills[0], False
    if op is Add and numbers[0] == 0:
        return fills[1], False
    is_zero_if_empty = isinstance(op, Max) and (x.dtype == "bool" or not op.allow_empty)
    keeps_zeros = isinstance(op, DimShuffle | Slice | Pad | Sum) or is_zero_if_empty
    return (fills[0], True) if keeps_zeros and numbers[0] == 0 else None


def _values_behind(fill: Array, sparse: Sparse | None) -> list[Array]:
    """What the program as written may hold where the analysis has this number. That number comes first."""
    if sparse is None or fill.dtype.name not in FLOATS:
        return [fill]
    others = [-fill] * bool(fill == 0) + [np.nan] * (not sparse.is_exact)
    return [fill, *(np.array(value, fill.dtype) for value in others)]


def _is_surely_finite(x: Variable, depth: int = 4) -> bool:
    """As is the power of two by which a norm scales its elements."""
    if isinstance(x.op, DimShuffle) or x.op is Switch:
        return depth > 0 and all(_is_surely_finite(y, depth - 1) for y in x.inputs[x.op.copied_inputs])
    return isinstance(x, Constant) and bool(np.isfinite(x.data).all())


def _compacted(x: Variable, found: Mapping[Variable, Sparse], shapes: Shapes) -> Variable | None:
    """`x`, computed from the rows of an input that is zero elsewhere."""
    for position, y in enumerate(x.inputs):
        if not ((sparse := found.get(y)) and sparse.is_exact and number(sparse.fill) == 0):
            continue
        if isinstance(x.op, Sum | Max) and sparse.axis in x.op.axes:
            return _total(x, x.op, sparse, shapes)
        if isinstance(x.op, Dot) and (product := _product(x, position, sparse, shapes)) is not None:
            return product
        if isinstance(x.op, Scatter) and position == 1:
            return _unsorted(x, x.op, sparse, shapes)
    return None


def _rows(x: Variable, sparse: Sparse, shapes: Shapes) -> Selection | None:
    """One selection of all the positions outside which `x` is its fill, if they are few."""
    if not shapes.is_few(sum(sparse.counts.values()), shapes[x][sparse.axis]):
        return None
    first, *others = sparse.counts
    if not others and first.operands[0].ndim <= 1:
        return first
    indices = [y.indices(shapes.lengths(x)[sparse.axis]) for y in sparse.counts]
    return by_index(Concatenate(0)(*indices) if others else indices[0])


def _each_once(x: Variable, axis: int, rows: Selection, shapes: Shapes) -> Variable:
    """These rows of `x`. Of a row that is selected several times, all but the last copy are zero."""
    part = rows.of(x, axis)
    if isinstance(rows.op, Slice) or not may_repeat(rows.operands):
        return part
    length = shapes.lengths(x)[axis]
    slots = LastOccurrence()(rows.indices(length), length)
    is_last = insert_axes(Eq(slots, Iota()(Shape(0)(slots))), range(1, x.ndim - axis))
    return applied(Switch, is_last, part, number_like(0, x))


def _written(whole: Variable, part: Variable, axis: int, rows: Selection, overwrite: bool) -> Variable:
    """`whole`, with `part` added to these rows or written over them."""
    index = rows.indices(Shape(axis)(whole)) if isinstance(rows.op, Slice) else rows.operands[0]
    part = shuffle(part, [other for other in range(part.ndim) if other != axis]) if rows.is_scalar else part
    return Scatter(axis, overwrite)(whole, part, index)


def _total(x: Variable, op: Sum | Max, sparse: Sparse, shapes: Shapes) -> Variable | None:
    """sum(y) = sum(y[rows]), and max(y) = maximum(max(y[rows]), 0)."""
    (y,) = x.inputs
    if (rows := _rows(y, sparse, shapes)) is None:
        return None
    if isinstance(op, Sum):
        return op(_each_once(y, sparse.axis, rows, shapes))
    if not all(shapes.sizes.surely_at_most(1, shapes[y][axis]) for axis in op.axes):
        return None
    return applied(Maximum, replace(op, allow_empty=True)(rows.of(y, sparse.axis)), sparse.fill)


def _product(x: Variable, position: int, sparse: Sparse, shapes: Shapes) -> Variable | None:
    """A matmul skips the zeros of an operand, whether it sums over them or they give zero results."""
    assert x.op is not None
    operands, y = list(x.inputs), x.inputs[position]
    depths = operands[0].ndim - 1, max(operands[1].ndim - 2, 0)
    work = estimate(volume(shapes[x])) * estimate(shapes[y][depths[position]])
    if sparse.axis < y.ndim - 2 or work < shapes.heuristics.min_saved_work:
        return None
    if (rows := _rows(y, sparse, shapes)) is None:
        return None
    operands[position] = _each_once(y, sparse.axis, rows, shapes)
    if sparse.axis == depths[position]:
        operands[1 - position] = rows.of(operands[1 - position], depths[1 - position])
        return x.op(*operands)
    axis, lengths = x.ndim - 1 if position else sparse.axis, shapes.lengths(x)
    if isinstance(rows.op, Slice):
        return Pad(axis, rows.op.open_start, rows.op.open_stop)(
            x.op(*operands), lengths[axis], *rows.operands
        )
    return _written(Broadcast()(number_like(0, x), *lengths), x.op(*operands), axis, rows, overwrite=False)


def _unsorted(x: Variable, op: Scatter, sparse: Sparse, shapes: Shapes) -> Variable | None:
    """The gradient of a few sorted elements needs the positions of only those."""
    base, values, *others, order = x.inputs
    last = x.ndim - 1
    if op.overwrite or order.op != ArgSort() or sparse.axis != last or shapes[order] != shapes[values]:
        return None
    if any(shapes[index][-1:] != (1,) for index in others) or len(others) != last:
        return None
    rows = _rows(values, sparse, shapes)
    return rows and op(base, _each_once(values, last, rows, shapes), *others, rows.of(order, last))


def _in_place(x: Variable, sparse: Sparse, shapes: Shapes) -> Variable:
    """An update that changes only some rows writes only those. A repeated row gets one value each time."""
    with inheriting(x.origin):
        rows = _rows(x, sparse, shapes) if shapes.find(sparse.fill) == shapes[x] else None
        return x if rows is None else _written(sparse.fill, rows.of(x, sparse.axis), sparse.axis, rows, True)
