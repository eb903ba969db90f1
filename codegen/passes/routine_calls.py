"""The nests that become calls of a shared routine: matmuls, and copies that transpose."""

from collections.abc import Sequence

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.expr import Rewriter
from symgraph_codegen.ir.loops import MAX_LEVELS, Address, Level, Loop, Statement
from symgraph_codegen.ir.sizes import Index, Size, estimate, stride, volume
from symgraph_codegen.passes.contractions import microkernel_for
from symgraph_codegen.passes.dataflow import Contraction
from symgraph_codegen.passes.vectorize import Range, Sink
from symgraph_codegen.records import record
from symgraph_codegen.target import Target


@record
class MatmulNest:
    """A matmul's loops, by their roles in one call of the microkernel. Each list is innermost first."""

    rows: list[Range]
    columns: Range
    depths: list[Range]
    repeats: list[Range]  # around the call, outermost first

    @staticmethod
    def of(contraction: Contraction, ranges: Sequence[Range], right: Size) -> "MatmulNest":
        """`right` is the offset in the right operand, in which the whole depth must have one stride."""
        by_counter = {x.counter: x for x in ranges}
        rows = [by_counter[x] for x in reversed(contraction.row_loops)]
        rows = [x for x in rows if x.trips != 1] or rows[:1]
        innermost, *outer = (by_counter[x] for x in reversed(contraction.depth_loops))
        depths, columns = _evenly_spaced(innermost, outer, right), by_counter[contraction.columns]
        return MatmulNest(rows, columns, depths, [x for x in ranges if x not in (*rows, columns, *depths)])

    def call(
        self, result: Address, left: Address, right: Address, accumulate: Size, target: Target
    ) -> Statement:
        rows, *outer_rows = _levels(self.rows, result.offset, left.offset)
        depth, *outer_depths = _levels(self.depths, left.offset)
        down, across = _stride(right.offset, self.depths[0]), _stride(right.offset, self.columns)
        inside = (*self.rows, self.columns, *self.depths)
        height = volume(x.trips for x in self.rows)
        tile = microkernel_for(result.buffer.dtype, height, self.columns.trips, target)
        matmul = loops.Matmul(
            loops.Matrix(result.buffer, _corner(result.offset, inside), rows.strides[0], 1),
            loops.Matrix(left.buffer, _corner(left.offset, inside), rows.strides[1], depth.strides[0]),
            loops.Matrix(right.buffer, _corner(right.offset, inside), down, across),
            (rows.extent, _length(self.columns), depth.extent),
            tile,
            accumulate,
            tuple(outer_rows),
            tuple(outer_depths),
            self._block(tile),
            may_be_triangular=not (outer_rows or outer_depths) and self._is_square(target.heuristics),
        )
        return _repeated(matmul, self.repeats)

    def _is_square(self, heuristics: Heuristics) -> bool:
        """Whether the whole left operand is a large square."""
        side = self.rows[0].counter.extent
        return side == self.depths[0].counter.extent and estimate(side) >= heuristics.min_triangle_side

    def _block(self, tile: loops.Microkernel) -> loops.Block | None:
        columns = self.columns
        if any(x.start != 0 for x in self.depths) or (
            columns.start != 0 and columns.trips % tile.columns != 0
        ):
            return None
        rows, depth = (volume(x.counter.extent for x in axis) for axis in (self.rows, self.depths))
        return loops.Block(
            rows, columns.counter.extent, depth, columns.start, volume(x.trips for x in self.rows)
        )


def transposition(sink: Sink, ranges: Sequence[Range], heuristics: Heuristics) -> Statement | None:
    """The sink as a `Transpose`, if it is a large copy whose sides are contiguous along different loops."""
    value = sink.value
    if value.op != "read" or value.children or sink.combine or value.dtype.name not in ("float32", "float64"):
        return None
    result, source = sink.offset, value.at[0]
    if any(stride(offset, x.counter) in (None, 0) for offset in (result, source) for x in ranges):
        return None
    row, column = (next((x for x in ranges if stride(at, x.counter) == 1), None) for at in (result, source))
    if row is None or column is None or row is column:
        return None
    others = [x for x in ranges if x not in (row, column)]

    def contiguous(first: Range, offset: Size) -> list[Range]:
        """It takes no more loops than it needs, since the other side may need them."""
        found = _evenly_spaced(first, others, offset)[:MAX_LEVELS]
        while len(found) > 1 and _trips(found[:-1]) >= heuristics.long_transposed_side:
            found.pop()
        others[:] = [x for x in others if x not in found]
        return found

    rows, columns = contiguous(row, result), contiguous(column, source)
    sides = _trips(rows), _trips(columns)
    if (
        min(sides) < heuristics.min_transposed_side
        or sides[0] * sides[1] < heuristics.min_transposed_elements
    ):
        return None
    transpose = loops.Transpose(
        Address(sink.buffer, _corner(result, rows + columns)),
        Address(value.source, _corner(source, rows + columns)),
        tuple(_levels(rows, source)),
        tuple(_levels(columns, result)),
    )
    return _repeated(transpose, others)


def _evenly_spaced(innermost: Range, candidates: Sequence[Range], offset: Size) -> list[Range]:
    """`innermost`, then each candidate that continues where the loops so far end, as if all were one."""
    found, left = [innermost], list(candidates)
    while left:
        end = _stride(offset, found[-1]) * _length(found[-1])
        if (following := next((x for x in left if stride(offset, x.counter) == end), None)) is None:
            break
        found.append(following)
        left.remove(following)
    return found


def _levels(ranges: Sequence[Range], *offsets: Size) -> list[Level]:
    """The loops with their strides in these offsets. Neighbours that act as one loop are joined."""
    levels: list[Level] = []
    for loop in ranges:
        strides = tuple(_stride(offset, loop) for offset in offsets)
        if levels and strides == tuple(x * levels[-1].extent for x in levels[-1].strides):
            levels[-1] = Level(levels[-1].extent * _length(loop), levels[-1].strides)
        else:
            levels.append(Level(_length(loop), strides))
    return levels


def _length(loop: Range) -> Size:
    return loop.stop - loop.start


def _trips(ranges: Sequence[Range]) -> int:
    return estimate(volume(x.trips for x in ranges))


def _stride(offset: Size, loop: Range) -> Size:
    step = stride(offset, loop.counter)
    assert step is not None
    return step


def _corner(offset: Size, ranges: Sequence[Range]) -> Size:
    starts: dict[Index, Size] = {loop.counter: loop.start for loop in ranges}
    return Rewriter(starts).sizes([offset])[0]


def _repeated(statement: Statement, ranges: Sequence[Range]) -> Statement:
    for loop in reversed(ranges):
        statement = Loop(loop.counter, loop.start, loop.stop, (statement,))
    return statement
