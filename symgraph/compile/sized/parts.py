"""Computing only the part of a value that is read: the rows of `tanh(x @ w)[rows]`, or `diag(a @ b)`.

Lowering already inlines elementwise work into a slice or a gather. But it stores the whole of a product, a
reduction or a scatter, so this pass moves the selection to their operands.
"""

from dataclasses import replace
from functools import reduce
from operator import mul
from typing import NamedTuple

from symgraph.compile.sized.shapes import Graph, Shapes, applied, with_rank
from symgraph.graph.sizes import Dim, Dims
from symgraph.graph.variable import COMPLEX, Variable, constant
from symgraph.ops.base import Cast
from symgraph.ops.branches import eager_part
from symgraph.ops.cumulative import CumSum
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.indexing import Gather, LastOccurrence, Pad, Scatter, Slice, is_sparse, may_repeat
from symgraph.ops.reductions import Dot, Reduction, Sum
from symgraph.ops.scalar import Add, Mul
from symgraph.ops.views import (
    Broadcast,
    Concatenate,
    DimShuffle,
    Iota,
    Reshape,
    Shape,
    insert_axes,
    mT,
    reshape,
    sizes_of,
)
from symgraph.rewrites.patterns import number
from symgraph_codegen.ir.sizes import estimate, volume


class Selection(NamedTuple):
    """A slice, an index, or a pair of index vectors, apart from the axes that it is applied to."""

    op: Slice | Gather
    operands: tuple[Variable, ...]

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.op, Gather) and self.operands[0].ndim == 0

    def of(self, x: Variable, *axes: int) -> Variable:
        """The selected part of `x`. A scalar index leaves an axis of length 1."""
        operands = self.operands[::-1] if axes == (1, 0) else self.operands
        part = replace(self.op, axis=min(axes))(x, *operands)
        return insert_axes(part, axes) if self.is_scalar else part

    def indices(self, length: Variable) -> Variable:
        """The selected positions of an axis, from 0 to `length` - 1. Computing them checks their bounds."""
        return reshape(self.of(Iota()(length), 0), [-1])


def by_index(index: Variable) -> Selection:
    return Selection(Gather(0), (index,))


def written_by(x: Variable) -> tuple[Selection, int] | None:
    """Where a Pad, or a Scatter into zeros along one axis, puts its values, and that axis."""
    if isinstance(x.op, Pad):
        return Selection(Slice(0, x.op.open_start, x.op.open_stop), x.inputs[2:]), x.op.axis
    if isinstance(x.op, Scatter) and is_sparse(x) and len(x.inputs) == 3:
        return by_index(x.inputs[2]), x.op.axis
    return None


def merges_rows(stack: Variable, matrix: Variable, shapes: Shapes) -> bool:
    """For the two sides of a Reshape: whether `matrix` has the rows of `stack`, as around a matmul."""
    if not stack.ndim > matrix.ndim == 2 or (shape := shapes.find(stack)) is None:
        return False
    return shapes.find(matrix) == (volume(shape[:-1]), shape[-1])


def row_numbers(stack: Variable, selection: Selection, axis: int, shapes: Shapes) -> Variable:
    """For each selected row of `stack`, its position when the rows are merged."""
    lengths = shapes.lengths(stack)[:-1]
    return selection.of(Reshape()(Iota()(reduce(mul, lengths)), *lengths), axis)


def may_be_few(count: Dim, length: Dim, is_slice: bool, shapes: Shapes) -> bool:
    """As `Shapes.is_few`, but it leaves no guard. Nothing is assumed of how many indices a call brings."""
    is_open = not (is_slice or isinstance(count, int))
    return is_open or estimate(count) * shapes.heuristics.min_sparsity < estimate(length)


def input_axes(x: Variable, axis: int, shapes: Shapes) -> list[int | None] | None:
    """If the op works separately at each position along `axis`: that axis in each input that has it."""
    op, others = x.op, [None] * (len(x.inputs) - 1)
    found: list[int | None]
    if x.dtype in COMPLEX or shapes[x][axis] == 1:
        return None
    if isinstance(op, Elemwise | Cast) and x.owner and not op.may_fail(x.owner):
        found = [own if (own := axis - x.ndim + y.ndim) >= 0 else None for y in x.inputs]
    elif isinstance(op, Dot):
        left, right = x.inputs
        is_row, is_column = left.ndim > 1 and axis == left.ndim - 2, right.ndim > 1 and axis == x.ndim - 1
        found = [axis, None] if is_row else [None, right.ndim - 1] if is_column else [axis, axis]
    elif isinstance(op, DimShuffle):
        found = [int(op.order[axis])]
    elif isinstance(op, Reduction) and not others:
        found = [[own for own in range(x.inputs[0].ndim) if own not in op.axes][axis]]
    elif isinstance(op, Slice | Pad) and op.axis != axis:
        found = [axis, *others]
    elif isinstance(op, Concatenate) and op.axis != axis:
        found = [axis] * len(x.inputs)
    else:
        return None
    lengths = [1 if own is None else shapes[y][own] for y, own in zip(x.inputs, found, strict=True)]
    if not set(lengths) <= {1, shapes[x][axis]}:
        return None
    return [None if length == 1 else own for own, length in zip(found, lengths, strict=True)]


class _Part(NamedTuple):
    selection: Selection
    axes: tuple[int, ...]


def with_only_parts_computed(graph: Graph) -> list[Variable] | None:
    """f(x, y)[key] = f(x[key], y[key]), where nothing else reads the whole of f(x, y)."""
    shapes = graph.shapes
    taken = {x: part for x in graph.order if (part := _part_taken(x, shapes))}
    if not taken:
        return None
    # An index in a branch that is not taken may be out of bounds, so it must stay in that branch.
    eager = eager_part(graph.results)
    taken = {x: part for x, part in taken.items() if x in eager and x in graph.readers}
    wanted, needs = _demands(graph, taken)
    paying = {part.selection for x, part in wanted.items() if part and x in needs and _is_stored_whole(x)}
    # The rows of a matrix and that part of the stack which they form are computed in part together, or not.
    links = [
        {part.selection, need.selection}
        for x, (need, *_) in needs.items()
        if isinstance(x.op, Reshape) and need and (part := wanted[x])
    ]
    paying |= {y.selection for x, parts in needs.items() if isinstance(x.op, Dot) for y in parts if y}
    for link in links * 2:
        paying |= link if link & paying else set()
    partial: dict[Variable, Variable] = {}

    def change(old: Variable, new: Variable) -> Variable | None:
        if old in needs and (part := wanted[old]) and part.selection in paying:
            inputs = [
                y if need is None else partial[x] if x in partial else need.selection.of(y, *need.axes)
                for x, y, need in zip(old.inputs, new.inputs, needs[old], strict=True)
            ]
            partial[old] = _computed(new, part, inputs, shapes)
        if old in taken and (source := old.inputs[0]) in partial and _is_small_part(old, taken[old], shapes):
            selection, axes = taken[old]
            kept = [axis for axis in range(source.ndim) if axis not in axes]
            return DimShuffle(tuple(kept))(partial[source]) if selection.is_scalar else partial[source]
        return None

    return graph.replaced(change) if paying else None


def _part_taken(x: Variable, shapes: Shapes) -> _Part | None:
    """What `x` takes of its input, if it is a slice or a gather of what may be a small part."""
    if not (isinstance(x.op, Slice | Gather) and x.inputs[0].op and shapes.are_known(x)):
        return None
    source, *operands = x.inputs
    if isinstance(x.op, Slice) or (len(operands) == 1 and operands[0].ndim <= 1):
        axes: tuple[int, ...] = (x.op.axis,)
    elif (source.ndim, x.ndim) == (2, 1) and all(shapes[index] == shapes[x] for index in operands):
        axes = (0, 1)
    else:
        return None
    part = _Part(Selection(replace(x.op, axis=0), tuple(operands)), axes)
    return part if may_be_few(*_count_and_length(x, part, shapes), isinstance(x.op, Slice), shapes) else None


def _count_and_length(x: Variable, part: _Part, shapes: Shapes) -> tuple[Dim, Dim]:
    count = 1 if part.selection.is_scalar else shapes[x][min(part.axes)]
    return count, volume(shapes[x.inputs[0]][axis] for axis in part.axes)


def _is_small_part(x: Variable, part: _Part, shapes: Shapes) -> bool:
    return shapes.is_few(*_count_and_length(x, part, shapes))


def _is_stored_whole(x: Variable) -> bool:
    return isinstance(x.op, Dot | Reduction | CumSum | Scatter | Pad)


def _demands(
    graph: Graph, taken: dict[Variable, _Part]
) -> tuple[dict[Variable, _Part | None], dict[Variable, list[_Part | None]]]:
    """The part of each variable that all its readers want, and what it then needs of its inputs.

    In both, None is the whole. A variable that cannot be computed in part is left out of the second.
    """
    wanted: dict[Variable, _Part | None] = dict.fromkeys(graph.results)
    needs: dict[Variable, list[_Part | None]] = {}
    merged = _MergedRows(graph.shapes)
    for x in reversed(graph.order):
        if x not in wanted or isinstance(x.op, Shape):
            continue
        parts: list[_Part | None] = [taken.get(x), *[None] * len(x.inputs)]
        if x not in taken and (part := wanted[x]):
            found = merged.needs(x, part) if isinstance(x.op, Reshape) else _needs(x, part, graph.shapes)
            if found:
                parts = needs[x] = found
        for y, need in zip(x.inputs, parts, strict=False):
            wanted[y] = need if wanted.setdefault(y, need) == need else None
    return wanted, needs


class _MergedRows:
    """A matmul merges the rows of a stack, and splits them again. Between the two, a part is some rows."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.rows: dict[tuple[Dims, _Part], _Part] = {}  # by the leading lengths of a stack, and its part
        self.origins: dict[tuple[Dims, _Part], _Part] = {}  # the inverse

    def needs(self, x: Variable, part: _Part) -> list[_Part | None] | None:
        """As `_needs`, for a Reshape."""
        (source, *sizes), shapes, need = x.inputs, self.shapes, None
        if merges_rows(source, x, shapes):
            need = self.origins.get((shapes[source][:-1], part))
        elif merges_rows(x, source, shapes) and len(part.axes) == 1 and part.axes[0] < x.ndim - 1:
            lengths = shapes[x][:-1]
            if (lengths, part) not in self.rows:
                numbers = reshape(row_numbers(x, part.selection, part.axes[0], shapes), [-1])
                self.rows[lengths, part] = _Part(by_index(numbers), (0,))
            need = self.rows[lengths, part]
            self.origins[lengths, need] = part
        return None if need is None else [need, *[None] * len(sizes)]


def _needs(x: Variable, part: _Part, shapes: Shapes) -> list[_Part | None] | None:
    selection, axes = part
    if len(axes) == 2:
        return _needs_of_entries(x, part, shapes)
    if (written := written_by(x)) and written[1] == axes[0]:
        is_found = written[0] == selection if isinstance(x.op, Pad) else isinstance(selection.op, Gather)
        return [None] * len(x.inputs) if is_found else None
    if (
        isinstance(x.op, CumSum)
        and x.op == CumSum(axes[0])
        and selection.is_scalar
        and number(selection.operands[0]) == -1
    ):
        return [None] if x.dtype == x.inputs[0].dtype else None
    found = input_axes(x, axes[0], shapes)
    return [None if axis is None else _Part(selection, (axis,)) for axis in found] if found else None


def _needs_of_entries(x: Variable, part: _Part, shapes: Shapes) -> list[_Part | None] | None:
    selection, axes = part
    if x.op == DimShuffle((1, 0)):
        return [_Part(selection, axes[::-1])]
    if isinstance(x.op, Dot) and x.dtype != "float16":  # whose products would each be rounded
        return [_Part(by_index(selection.operands[axes.index(axis)]), (axis,)) for axis in (0, 1)]
    if isinstance(x.op, Elemwise | Cast) and input_axes(x, 0, shapes):
        return [part if shapes[y] == shapes[x] else None for y in x.inputs]
    return None


def _computed(x: Variable, part: _Part, inputs: list[Variable], shapes: Shapes) -> Variable:
    """That part of `x`, from the parts of its inputs that `_needs` gave."""
    assert x.op is not None
    selection, axes = part
    if len(axes) == 2:
        if isinstance(x.op, Dot):
            return Sum((1,))(applied(Mul, inputs[0], mT(inputs[1])))
        stretched = (
            y if y is not whole or not y.ndim else selection.of(shapes.broadcast(y, x), *axes)
            for y, whole in zip(inputs, x.inputs, strict=True)
        )
        return inputs[0] if isinstance(x.op, DimShuffle) else applied(x.op, *stretched)
    if isinstance(x.op, Reshape):
        if x.ndim == 2:
            rows = [reduce(mul, sizes_of(inputs[0])[:-1])]
        else:
            rows = [*sizes_of(row_numbers(x, selection, axes[0], shapes))]
        return Reshape()(inputs[0], *rows, shapes.lengths(x)[-1])
    if isinstance(x.op, CumSum):
        return insert_axes(Sum(axes)(*inputs), axes)
    if isinstance(x.op, Pad) and x.op.axis == axes[0]:
        return inputs[0]
    return _totals_at(x, selection, shapes) if isinstance(x.op, Scatter) else applied(x.op, *inputs)


def _totals_at(x: Variable, selection: Selection, shapes: Shapes) -> Variable:
    """A part of a Scatter into zeros. The values are summed in a slot for each index, not in the whole."""
    assert isinstance(x.op, Scatter) and x.owner
    (zeros, values, written), axis, lengths = x.inputs, x.op.axis, shapes.lengths(x)
    is_same = selection.operands[0] is written
    if is_same and not (may_repeat([written]) or x.op.may_fail(x.owner)):
        values = values if written.ndim else insert_axes(with_rank(values, x.ndim - 1), [axis])
        return shapes.broadcast(applied(Add, values, zeros.inputs[0]), selection.of(x, axis))
    keys = [y.indices(lengths[axis]) for y in ([selection] if is_same else [by_index(written), selection])]
    slots = LastOccurrence()(keys[0] if is_same else Concatenate(0)(*keys), lengths[axis])
    count, one = Shape(0)(keys[0]), constant(1)
    sources = Slice(0, open_start=True)(slots, count, count, one)
    targets = slots if is_same else Slice(0, open_stop=True)(slots, count, count, one)
    lengths[axis] = Shape(0)(slots)
    totals = x.op(Broadcast()(zeros.inputs[0], *lengths), values, shapes.reshaped(sources, written))
    return Gather(axis)(totals, targets)
