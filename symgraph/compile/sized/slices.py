"""Slices and items of what is sliced, sorted or joined, and the gradients of those."""

from typing import NamedTuple

import numpy as np

from symgraph.compile.sized.local import sized
from symgraph.compile.sized.parts import written_by
from symgraph.compile.sized.shapes import Graph, Shapes, applied, number_like, with_rank
from symgraph.graph.sizes import Dim, Operand
from symgraph.graph.variable import Constant, Op, Variable, constant
from symgraph.ops.cumulative import CumSum
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.indexing import Gather, Pad, Scatter, Slice, Strided, is_sparse
from symgraph.ops.scalar import Add, Or
from symgraph.ops.sorting import ArgSort, ArgTopK, Sort
from symgraph.ops.views import Broadcast, Concatenate, DimShuffle, Iota, insert_axes, positions, shuffle
from symgraph.rewrites.patterns import number

_MOST_TERMS = 16  # of a union of masks that one rule looks at, so that a long one takes linear time


def _range_of(x: Variable, shapes: Shapes) -> tuple[Dim, Dim, Dim] | None:
    """The first position, the step and the count of a slice, of a padded part, or of a constant index."""
    assert isinstance(x.op, Strided | Gather)
    length = shapes[x if isinstance(x.op, Pad) else x.inputs[0]][x.op.axis]
    if isinstance(x.op, Strided):
        return x.op.resolve(shapes.sizes, length, tuple(Operand((), shapes.value(y)) for y in x.inputs[-3:]))
    index = number(x.inputs[1]) if len(x.inputs) == 2 else None
    if index is None or not shapes.sizes.surely_at_most(-index if index < 0 else index + 1, length):
        return None
    return index + length if index < 0 else index, 1, 1


def _literal_range_of(x: Variable, shapes: Shapes) -> range | None:
    found = _range_of(x, shapes)
    if found is None or not all(isinstance(size, int) for size in found):
        return None
    first, step, count = found
    return range(first, first + step * count, step)


def _bounds(places: range) -> list[Variable]:
    """For a slice whose stop is open if it is negative."""
    return [constant(size) for size in (places.start, places.stop, places.step)]


def _taken(x: Variable, axis: int, places: range, out: Variable) -> Variable:
    """These places of `x`, without the axis if `out` drops it."""
    if isinstance(out.op, Gather):
        return Gather(axis)(x, constant(places.start))
    return Slice(axis, open_stop=places.stop < 0)(x, *_bounds(places))


def _within(outer: range, inner: range) -> range:
    """The elements of `outer` at the positions `inner`."""
    first, step = outer[inner.start], outer.step * inner.step
    return range(first, first + step * len(inner), step)


@sized(Slice, Gather)
def slice_of_slice(op: Slice | Gather, out: Variable, shapes: Shapes) -> Variable | None:
    """Two slices of one axis are one, as in sort(x)[::-1][:k]."""
    x = out.inputs[0]
    if not (isinstance(x.op, Slice) and x.op.axis == op.axis):
        return None
    outer, inner = _literal_range_of(x, shapes), _literal_range_of(out, shapes)
    return _taken(x.inputs[0], op.axis, _within(outer, inner), out) if outer and inner else None


@sized(Pad)
def pad_of_pad(op: Pad, out: Variable, shapes: Shapes) -> Variable | None:
    """The same for their gradient."""
    x, length, *_ = out.inputs
    if not (isinstance(x.op, Pad) and x.op.axis == op.axis):
        return None
    outer, inner = _literal_range_of(out, shapes), _literal_range_of(x, shapes)
    if not (outer and inner):
        return None
    places = _within(outer, inner)
    return Pad(op.axis, open_stop=places.stop < 0)(x.inputs[0], length, *_bounds(places))


@sized(Slice, Gather)
def end_of_sorted(op: Slice | Gather, out: Variable, shapes: Shapes) -> Variable | None:
    """A few elements at either end of a sort are a top-k, which breaks ties alike and has NaN last too."""
    view = out.inputs[0]
    x, order = (
        (view.inputs[0], view.op.order) if isinstance(view.op, DimShuffle) else (view, range(view.ndim))
    )
    is_sorted = type(x.op) in (Sort, ArgSort) and order[op.axis] == x.ndim - 1
    if not is_sorted or (found := _range_of(out, shapes)) is None:
        return None
    (first, step, count), length, (source,) = found, shapes[x][-1], x.inputs
    for sign, start, stride in [(-1, first, step), (1, length - 1 - first, -step)]:
        if not (all(isinstance(size, int) for size in (start, stride, count)) and count):
            continue
        places = range(start, start + stride * count, stride)
        k = max(places[0], places[-1]) + 1
        if shapes.sizes.surely_at_most(k * shapes.heuristics.min_sorted_per_pick, length):
            top = ArgTopK()(source, constant(sign * k))
            if isinstance(x.op, Sort):
                rows = [positions(n, axis, x.ndim) for axis, n in enumerate(shapes.lengths(x)[:-1])]
                top = Gather(0)(source, *rows, top)
            return _taken(shuffle(top, order), op.axis, places, out)
    return None


@sized(Slice, Gather)
def piece_of_joined(op: Slice | Gather, out: Variable, shapes: Shapes) -> Variable | None:
    """A slice or an item that lies within one piece of a concatenation is taken from that piece."""
    x, start = out.inputs[0], 0
    is_joined = isinstance(x.op, Concatenate) and x.op.axis == op.axis
    if not is_joined or not (places := _literal_range_of(out, shapes)):
        return None
    for piece in x.inputs:
        if not isinstance(length := shapes[piece][op.axis], int):
            break
        if all(start <= place < start + length for place in (places[0], places[-1])):
            return _taken(piece, op.axis, range(places.start - start, places.stop - start, places.step), out)
        start += length
    return None


@sized(Gather, Scatter)
def evenly_spaced_indices(op: Gather | Scatter, out: Variable, shapes: Shapes) -> Variable | None:
    """x[arange(a, b)] = x[a:b], which needs no check, and is read or written a vector at a time."""
    x, *values, index = out.inputs
    is_read = isinstance(op, Gather)
    if index.ndim != 1 or len(values) != (0 if is_read else 1) or not (is_read or is_sparse(out)):
        return None
    places, length = _progression(index, shapes), shapes[x][op.axis]
    if not (
        places
        and isinstance(length, int)
        and 0 <= min(places[0], places[-1]) <= max(places[0], places[-1]) < length
    ):
        return None
    if is_read:
        return Slice(op.axis, open_stop=places.stop < 0)(x, *_bounds(places))
    lengths = shapes.lengths(out)
    lengths[op.axis] = constant(len(places))
    part = Broadcast()(applied(Add, values[0], x.inputs[0]), *lengths)
    return Pad(op.axis, open_stop=places.stop < 0)(part, constant(length), *_bounds(places))


def _progression(index: Variable, shapes: Shapes) -> range | None:
    """The indices, if they are a constant that rises or falls in steps of 1, or `arange` with an offset."""
    (count,) = shapes[index]
    if isinstance(index, Constant) and count > 1 and abs(step := int(index.data[1] - index.data[0])) == 1:
        first = int(index.data[0])
        return range(first, first + step * count, step) if (np.diff(index.data) == step).all() else None
    terms = index.inputs if index.op is Add else (index, constant(0))
    for counter, offset in (terms, terms[::-1]):
        if isinstance(counter.op, Iota) and isinstance(count, int) and (start := number(offset)) is not None:
            return range(int(start), int(start) + count)
    return None


def _item_written(x: Variable, shapes: Shapes) -> int | None:
    """The k of set_subtensor(y[k], v), if it is a constant within bounds."""
    if not (isinstance(x.op, Scatter) and x.op.overwrite and len(x.inputs) == 3):
        return None
    index, length = number(x.inputs[2]), shapes[x][x.op.axis]
    return (
        int(index) % length
        if isinstance(length, int) and index is not None and -length <= index < length
        else None
    )


@sized(Gather)
def item_of_written(op: Gather, out: Variable, shapes: Shapes) -> Variable | None:
    """An item is read from the write that set it, or from before the writes of other items."""
    x, write = out.inputs[0], Scatter(op.axis, overwrite=True)
    places = _literal_range_of(out, shapes) if x.op == write else None
    while places and x.op == write and (place := _item_written(x, shapes)) is not None:
        if place == places.start:
            return shapes.broadcast(x.inputs[1], out)
        x = x.inputs[0]
    return None if x is out.inputs[0] else op(x, *out.inputs[1:])


@sized(CumSum)
def suffix_sums_of_last(op: CumSum, out: Variable, shapes: Shapes) -> Variable | None:
    """The gradient of cumsum(x)[-1] is the same for every element."""
    (x,) = out.inputs
    is_last = x.op == Scatter(op.axis) and is_sparse(x) and [number(y) for y in x.inputs[2:]] == [-1]
    if not (op.reverse and is_last and x.dtype == out.dtype and shapes.is_few(1, shapes[x][op.axis])):
        return None
    zeros, values, _ = x.inputs
    item = insert_axes(with_rank(values, x.ndim - 1), [op.axis])
    return shapes.broadcast(applied(Add, item, zeros.inputs[0]), out)


@sized(Elemwise)
def slices_that_select_everything(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """The gates of a recurrent cell are slices of one product, and together they read all of it."""
    if op is not Or or out.dtype != "bool":
        return None
    terms = list(out.inputs)
    for term in terms:  # which grows
        terms += term.inputs if term.op is Or and len(terms) < _MOST_TERMS else ()
    pads = (x for x in terms if isinstance(x.op, Pad) and shapes[x] == shapes[out])
    pieces = [piece for x in pads if (piece := _piece(x, shapes)) and _is_true(piece.values)]
    if len({piece.axis for piece in pieces}) != 1:
        return None
    end = 0
    for places in sorted((piece.places for piece in pieces), key=lambda places: places.start):
        end = max(end, places.stop) if places.start <= end else end
    return shapes.broadcast(constant(True), out) if end == shapes[out][pieces[0].axis] else None


def _is_true(x: Variable) -> bool:
    return number(x.inputs[0] if isinstance(x.op, Broadcast) else x) == 1


def with_pieces_joined(graph: Graph) -> list[Variable] | None:
    """A sum of many pieces in separate places, as the gradient of a Python loop over `x[k]` is, is a join.

    Otherwise each piece would cost as much as the whole.
    """
    shapes, terms = graph.shapes, dict[Variable, list[Variable]]()
    most = shapes.heuristics.max_fused_pieces
    if sum(written_by(x) is not None for x in graph.order) <= most:
        return None
    for x in graph.order:
        if x.op in (Add, Or) and x.ndim and x in graph.readers and shapes.are_known(x):
            is_inner = [y in terms and y.op is x.op and len(graph.readers[y]) == 1 for y in x.inputs]
            lists = [terms.pop(y) if flag else [y] for y, flag in zip(x.inputs, is_inner, strict=True)]
            shorter, terms[x] = sorted(lists, key=len)
            terms[x] += shorter
    terms = {x: xs for x, xs in terms.items() if sum(written_by(y) is not None for y in xs) > most}
    copies: dict[Variable, Variable] = {}

    def change(old: Variable, new: Variable) -> Variable:
        joined = _joined(new, [copies.get(y, y) for y in terms[old]], shapes) if old in terms else None
        copies[old] = new if joined is None else joined
        return copies[old]

    return graph.replaced(change) if terms else None


def _joined(total: Variable, terms: list[Variable], shapes: Shapes) -> Variable | None:
    """The order of adding cannot matter if the pieces are apart, and at most one term is not a piece."""
    assert total.op is not None
    found = {
        k: piece for k, x in enumerate(terms) if shapes[x] == shapes[total] and (piece := _piece(x, shapes))
    }
    axes, others = (
        {piece.axis for piece in found.values()},
        [x for k, x in enumerate(terms) if k not in found],
    )
    if len(axes) != 1 or len(others) > 1:
        return None
    (axis,), zero, lengths = axes, number_like(0, total), shapes.lengths(total)

    def zeros(count: int) -> list[Variable]:
        return [Broadcast()(zero, *lengths[:axis], constant(count), *lengths[axis + 1 :])] if count else []

    pieces, end = list[Variable](), 0
    for _, places, values in sorted(found.values(), key=lambda piece: piece.places.start):
        if places.start < end:
            return None
        pieces += [*zeros(places.start - end), applied(total.op, values, zero)]
        end = places.start + len(places)
    joined = Concatenate(axis)(*pieces, *zeros(shapes[total][axis] - end))
    return applied(total.op, joined, *others) if others else joined


class _Piece(NamedTuple):
    axis: int
    places: range
    values: Variable


def _piece(x: Variable, shapes: Shapes) -> _Piece | None:
    """What `x` holds, if it is zero but for some adjacent positions that are known."""
    if not (written := written_by(x)) or not isinstance(length := shapes[x][written[1]], int):
        return None
    (selection, axis), lengths = written, shapes.lengths(x)
    if isinstance(x.op, Pad):
        places = _literal_range_of(x, shapes)
        return _Piece(axis, places, x.inputs[0]) if places and places.step == 1 else None
    if (index := number(selection.operands[0])) is None or not -length <= index < length:
        return None
    item, lengths[axis] = insert_axes(with_rank(x.inputs[1], x.ndim - 1), [axis]), constant(1)
    return _Piece(axis, range(length)[int(index) :][:1], Broadcast()(item, *lengths))


def with_writes_joined(graph: Graph) -> list[Variable] | None:
    """An array that a Python loop fills item by item is a join. Otherwise each write would copy all of it."""
    shapes, items = graph.shapes, dict[Variable, dict[int, Variable]]()
    bases: dict[Variable, Variable] = {}
    for x in graph.order:
        is_write = isinstance(x.op, Scatter) and x in graph.readers and shapes.are_known(x)
        if is_write and (place := _item_written(x, shapes)) is not None:
            before = x.inputs[0]
            continues = before in items and before.op == x.op and len(graph.readers[before]) == 1
            items[x], bases[x] = (items.pop(before), bases[before]) if continues else ({}, before)
            items[x][place] = x.inputs[1]
    items = {x: found for x, found in items.items() if len(found) > shapes.heuristics.max_fused_pieces}
    copies: dict[Variable, Variable] = {}

    def change(old: Variable, new: Variable) -> Variable:
        if old in items and isinstance(old.op, Scatter) and 2 * len(items[old]) > shapes[old][old.op.axis]:
            axis, base = old.op.axis, copies.get(bases[old], bases[old])
            pieces = [Gather(axis)(base, constant(k)) for k in range(shapes[old][axis])]
            for place, values in items[old].items():
                pieces[place] = shapes.broadcast(copies.get(values, values), pieces[place])
            new = Concatenate(axis)(*(insert_axes(x, [axis]) for x in pieces))
        copies[old] = new
        return new

    return graph.replaced(change) if items else None
