"""The built-in GEMM: a microkernel that runs over packed panels of the right operand.

These routines take sizes and strides at run time, so each is compiled once for the whole process.
A routine's name holds all that is needed to generate it.
"""

from collections.abc import Sequence

from symgraph_codegen.backends.llvm.builder import (
    FALSE,
    NULL,
    POINTER,
    VOID,
    Builder,
    Module,
    Value,
    constant,
)
from symgraph_codegen.backends.llvm.offsets import Offsets, level_parameters
from symgraph_codegen.backends.llvm.packing import define_packer, first_lanes_of_vectors, vectors_across
from symgraph_codegen.dtypes import INT8, INT32, INT64, dtype_named
from symgraph_codegen.ir.loops import MAX_LEVELS, PANEL_DEPTH, PANEL_ROUNDING, Matmul, Microkernel
from symgraph_codegen.target import CACHE_LINE

_STACK_BYTES = 96 << 10  # for the packed part of an operand, which stays in the second-level cache
_COPIED_DEPTH = PANEL_DEPTH + 2  # so that the panels of a left operand start in different sets of the cache
_WINDOW_ROWS = 396  # that share a panel
_DIRECT_ROWS = 16  # so few do not repay packing
_FAR_ELEMENTS = 1 << 18  # a right operand this large is not in the second-level cache
_MIN_STRIPS_TO_COPY = 4  # that must read a transposed left operand to repay copying it
_STEPS_AHEAD = 8  # of that copy, at which it prefetches
_MOST_PREFETCHING_ROWS = 6  # the rows of a taller tile leave no register for another address
# The parameters for c = a @ b: the extents, then each matrix with its strides.
PARAMETERS = dict.fromkeys(["m", "n", "depth"], INT64) | {
    f"{matrix}{part}": INT64 if part else POINTER for matrix in "cab" for part in ("", "_down", "_across")
}
OUTER_LEVELS = MAX_LEVELS - 1


def microkernel_name(matmul: Matmul) -> str:
    """The kind "contract" also takes outer levels of rows and of depth."""
    kind, kernel = "contract" if matmul.is_nested else "matmul", matmul.microkernel
    return f"{kind}.{kernel.dtype}.{kernel.columns}.{kernel.rows}"


def define_routine(module: Module, name: str) -> None:
    kind, dtype_name, width, variant = name.split(".")
    dtype = dtype_named(dtype_name)
    if kind == "pack":
        define_packer(module, name, dtype, int(width), variant)
        return
    levels = OUTER_LEVELS if kind == "contract" else 0
    outer = level_parameters("rows", levels, 2) | level_parameters("depth", levels, 1)
    b = module.function(
        name, VOID, **PARAMETERS, pack=POINTER, find_triangle=POINTER, accumulate=INT64, **outer
    )
    kernel, store_row = Microkernel(dtype, int(variant), int(width)), f"{name}.store_row"
    _Gemm(b, kernel, levels, store_row).emit()
    b.ret()
    if not module.target.free_masks:
        _define_store_row(module, store_row, kernel)


class _Gemm:
    """The loops around the register tile, from the outside in:

    - a *window* of the rows, and a *slab* of the depth;
    - a *group* of the columns, whose panels fit the second-level cache;
    - a *band* of rows as tall as the tile, which stays in the first-level cache;
    - a *strip* of the group's columns as wide as the tile, which is one panel.

    `pack` is the routine that packs a group, or null if the whole right operand has been packed.
    `find_triangle` is null, or the routine that says which steps of each band multiply only zeros.
    Only the tile's loop gains from strength reduction, so the others are opaque, which compiles sooner.
    """

    def __init__(self, b: Builder, kernel: Microkernel, outer_levels: int, store_row: str) -> None:
        self.b, self.kernel, self.dtype, self.width = b, kernel, kernel.dtype, kernel.columns
        self.lanes, self.store_row = b.target.lanes(self.dtype), store_row
        self.lines = -(-self.width * self.dtype.itemsize // CACHE_LINE)  # in a row of a strip
        m, self.n, k, self.result, c_down, _, self.left, a_down, self.a_across, *rest = b.parameters
        (
            self.right,
            self.b_down,
            self.b_across,
            self.pack,
            self.find_triangle,
            self.accumulate,
            *outer_words,
        ) = rest
        self.stack = b.slot(f"[{_STACK_BYTES // PANEL_DEPTH * _COPIED_DEPTH} x i8]", 64)
        self.edge = b.slot(f"[{kernel.rows * self.width * self.dtype.itemsize} x i8]", 64)
        self.diagonals, self.a_down = None if outer_levels else b.alloca(2), a_down
        self.is_packed = b.compare(self.pack, "eq", NULL)
        is_transposed = b.all(b.compare(a_down, "eq", 1), b.compare(self.a_across, "ne", 1))
        # The rows of a transposed operand's storage lie far apart, and often share a few sets of the cache.
        # So it is copied, if the right operand leaves the stack free.
        self.copied_rows = _STACK_BYTES // PANEL_DEPTH // self.dtype.itemsize
        self.copies_left, self.copied_lanes, a_across = FALSE, 32 // self.dtype.itemsize, self.a_across
        if not outer_levels:
            is_worthwhile = b.compare(self.n, "sge", _MIN_STRIPS_TO_COPY * self.width)
            self.copies_left = b.all(self.is_packed, is_transposed, is_worthwhile)
            a_across = b.select(self.copies_left, self.copied_lanes, a_across)
        self.reads_transposed = b.all(is_transposed, b.negate(self.copies_left))
        self.rows = Offsets(b, [m, c_down, a_down, *outer_words[: 3 * outer_levels]], 2, _WINDOW_ROWS)
        self.depth = Offsets(b, [k, a_across, *outer_words[3 * outer_levels :]], 1, PANEL_DEPTH)

    def emit(self) -> None:
        b = self.b
        height = b.select(self.copies_left, self.copied_rows, _WINDOW_ROWS)
        with b.loop(0, self.rows.length, height, is_opaque=True) as window:
            self.row_count = b.min(self.rows.move_window(window.counter), height)
            self.tall_rows = _rows_in_tall_bands(b, self.row_count, self.kernel)
            if self.lines > 1 and self.kernel.short_rows < self.kernel.rows <= _MOST_PREFETCHING_ROWS:
                self.tall_rows = b.select(self._waits_for_memory(), 0, self.tall_rows)
            self.share_of_row = b.op(
                "udiv", b.add(self.row_count, self.width * self.kernel.rows - 1), self.row_count
            )
            # An empty contraction still makes one pass, to write its zeros.
            with b.loop(0, b.max(self.depth.length, 1), PANEL_DEPTH, is_opaque=True) as slab:
                self.steps = self.depth.move_window(slab.counter)
                self.adds = b.min(b.op("or", slab.counter, self.accumulate), 1)
                if self.diagonals:
                    self._find_diagonals(self.diagonals, slab.counter)
                if self.copies_left != FALSE:
                    with b.when(self.copies_left):
                        self._copy_left(window.counter, slab.counter)
                self._slab(slab.counter)

    def _waits_for_memory(self) -> Value:
        """Whether a few rows read a large operand. Short bands suit that, as they prefetch more of it."""
        b = self.b
        is_large = b.compare(b.mul(self.depth.length, self.b_down), "sge", _FAR_ELEMENTS)
        return b.all(b.negate(self.is_packed), is_large, b.compare(self.row_count, "sle", _DIRECT_ROWS))

    def _find_diagonals(self, diagonals: Value, first_step: Value) -> None:
        """The least and the greatest of a step less a row, at which this slab of the window is not zero."""
        b = self.b
        b.set_item(diagonals, 0, -_WINDOW_ROWS)
        b.set_item(diagonals, 1, PANEL_DEPTH)
        with b.when(b.compare(self.find_triangle, "ne", NULL)):
            offset = b.add(self.rows.at(constant(0), 1), b.mul(first_step, self.a_across))
            left = b.element(self.left, offset, self.dtype), self.a_down, self.a_across
            right = self._corner(first_step, 0), self.b_down, self.b_across
            sizes, width = (self.row_count, self.steps, self.n), b.select(self.is_packed, self.width, 0)
            b.call(self.find_triangle, VOID, diagonals, *sizes, *left, *right, width)

    def _steps_of(self, first_row: Value, height: int) -> tuple[Value | int, Value]:
        """The first and the end of the steps that a band must take."""
        if not self.diagonals:
            return 0, self.steps
        b = self.b
        first, last = (b.add(b.item(self.diagonals, side), first_row) for side in (0, 1))
        return b.max(first, 0), b.min(b.add(last, height), self.steps)

    def _copy_left(self, first_row: Value, first_step: Value) -> None:
        """Copy the slab of the window into panels of a few rows."""
        b, dtype, lanes = self.b, self.dtype, self.copied_lanes
        with b.loop(0, self.steps) as step:
            start = b.add(first_row, b.mul(b.add(first_step, step.counter), self.a_across))
            with b.loop(0, self.row_count, lanes, is_opaque=True) as row:
                inside = b.first_lanes(b.sub(self.row_count, row.counter), lanes)
                source = b.element(self.left, b.add(start, row.counter), dtype)
                b.prefetch(b.element(source, b.mul(self.a_across, _STEPS_AHEAD), dtype), level=2)
                values = b.load(source, dtype, lanes, inside)
                place = b.add(b.mul(row.counter, _COPIED_DEPTH), b.mul(step.counter, lanes))
                b.store(b.element(self.stack, place, dtype), values)

    def _left_row(self, row: Value) -> Value:
        """The address that the offsets of `depth` start from, for this row of the window."""
        b, dtype, lanes = self.b, self.dtype, self.copied_lanes
        original = b.element(self.left, self.rows.at(row, 1), dtype)
        if self.copies_left == FALSE:
            return original
        place = b.add(row, b.mul(b.op("and", row, -lanes), _COPIED_DEPTH - 1))
        copy = b.element(self.stack, b.sub(place, b.mul(self.depth.first, lanes)), dtype)
        return b.select(self.copies_left, copy, original)

    def _corner(self, step: Value | int, column: Value | int) -> Value:
        b = self.b
        return b.element(
            self.right, b.add(b.mul(step, self.b_down), b.mul(column, self.b_across)), self.dtype
        )

    def _slab(self, first_step: Value) -> None:
        b, width = self.b, self.width
        # A full strip is read in place if it is a panel already, or too few rows would share it.
        needs_no_panel = b.op(
            "or", b.compare(self.row_count, "sle", _DIRECT_ROWS), b.compare(self.b_down, "eq", width)
        )
        is_direct = b.all(b.negate(self.is_packed), needs_no_panel, b.compare(self.b_across, "eq", 1))
        height = b.op("and", b.add(b.max(self.steps, 1), PANEL_ROUNDING - 1), -PANEL_ROUNDING)
        strips = b.op("udiv", _STACK_BYTES // self.dtype.itemsize // width, height)
        # A band of a transposed operand has a cache line for each step, so it is the strip that stays cached.
        group_width = b.mul(b.select(b.op("or", is_direct, self.reads_transposed), 1, strips), width)
        with b.loop(0, self.n, group_width, is_opaque=True) as group:
            self.first_column, corner = group.counter, self._corner(first_step, group.counter)
            self.columns = b.min(b.sub(self.n, group.counter), group_width)
            is_unpacked = b.all(is_direct, b.compare(self.columns, "eq", width))
            is_in_place = b.op("or", self.is_packed, is_unpacked)
            with b.when(b.negate(is_in_place)):
                sizes = self.b_down, self.b_across, self.steps, self.columns
                b.call(self.pack, VOID, self.stack, height, corner, *sizes)
            self.panels = b.select(is_in_place, corner, self.stack)
            self.panel_height = b.select(self.is_packed, self.b_across, height)
            self.pitch = b.select(is_unpacked, self.b_down, width)
            # After the last slab, the next call probably takes the columns that follow.
            next_column, next_step = b.add(group.counter, self.columns), b.add(first_step, PANEL_DEPTH)
            has_columns, has_steps = (
                b.compare(next_column, "slt", self.n),
                b.compare(next_step, "slt", self.depth.length),
            )
            self.next_group = self._corner(
                b.select(has_columns, first_step, b.select(has_steps, next_step, 0)),
                b.select(b.all(has_steps, b.negate(has_columns)), 0, next_column),
            )
            self._bands(0, self.tall_rows, self.kernel.rows)
            if self.kernel.short_rows < self.kernel.rows:
                self._bands(self.tall_rows, self.row_count, self.kernel.short_rows)

    def _bands(self, first: Value | int, stop: Value, height: int) -> None:
        b, dtype = self.b, self.dtype
        with b.loop(first, stop, height, is_opaque=True) as band:
            # Rows past the end repeat the last one, which may then be stored more than once.
            own = [b.min(b.add(band.counter, r), b.sub(self.row_count, 1)) for r in range(height)]
            starts = [self._left_row(row) for row in own]
            results = [b.element(self.result, self.rows.at(row), dtype) for row in own]
            prefetch_from, prefetch_step = self._to_prefetch(band.counter)
            with b.loop(0, self.columns, self.width, is_opaque=True) as strip:
                column, count = b.add(self.first_column, strip.counter), b.sub(self.columns, strip.counter)
                corners = [b.element(row, column, dtype) for row in results]
                ahead = b.element(prefetch_from, b.mul(strip.counter, self.b_across), dtype)
                self._claim_lines(corners)
                totals = self._tile(
                    starts, self._steps_of(band.counter, height), strip.counter, ahead, prefetch_step
                )
                if b.target.free_masks:
                    self._store(totals, corners, first_lanes_of_vectors(b, count, self.width, dtype))
                else:
                    with b.when(b.compare(count, "sge", self.width)):
                        self._store(totals, corners, [None] * len(vectors_across(self.width, self.lanes)))
                    with b.when(b.compare(count, "slt", self.width)):
                        self._store_edge(totals, band.counter, column, count)

    def _claim_lines(self, corners: list[Value]) -> None:
        """Prefetch a tile of the result for writing. Another core's copy takes long to invalidate."""
        b, flags = self.b, [constant(flag, INT32) for flag in (1, 3, 1)]
        for corner in corners:
            for line in range(0, self.width * self.dtype.itemsize, CACHE_LINE):
                b.call("llvm.prefetch.p0", VOID, b.element(corner, line, INT8), *flags)

    def _to_prefetch(self, first_row: Value) -> tuple[Value, Value]:
        """Where this band starts to prefetch each strip of the next group, and how far it goes at each step.

        Packed panels are contiguous, so each band takes a share, and memory has all that time to answer.
        Other rows lie far apart, and each of the first few tall bands takes one cache line of them.
        To prefetch them in many bands would evict what is in use.
        """
        b, line = self.b, CACHE_LINE // self.dtype.itemsize
        own_line = b.mul(b.min(first_row, self.tall_rows), line if self.lines > 1 else 0)
        start = b.select(self.is_packed, b.mul(b.mul(first_row, self.steps), self.share_of_row), own_line)
        ahead = b.element(self.next_group, b.op("udiv", start, self.kernel.rows), self.dtype)
        stride = b.select(
            b.compare(first_row, "slt", max(self.kernel.rows * self.lines, _DIRECT_ROWS)), self.b_down, 0
        )
        return ahead, b.select(self.is_packed, self.share_of_row, stride)

    def _tile(
        self,
        starts: list[Value],
        steps: tuple[Value | int, Value],
        strip: Value,
        ahead: Value,
        prefetch_step: Value,
    ) -> list[Value]:
        """The sums over the slab for these rows of the left operand: each row's vectors in turn.

        If a row ends in half a vector, two rows share an accumulator for it.
        """
        b, dtype, lanes = self.b, self.dtype, self.lanes
        panel = b.element(self.panels, b.mul(strip, self.panel_height), dtype)
        zeros = [b.splat(constant(0, dtype), lanes)] * (len(starts) * self.width // lanes)
        whole, half = divmod(self.width, lanes)
        starts = [b.in_register(start) for start in starts]  # LLVM would reload most of them at each step
        with b.loop(*steps, carried=zeros) as step:
            row = b.element(panel, b.mul(step.counter, self.pitch), dtype)
            vectors = [
                b.load(b.element(row, j, dtype), dtype, n) for j, n in vectors_across(self.width, lanes)
            ]
            if self.kernel.rows <= _MOST_PREFETCHING_ROWS and not half:  # whose loads leave it no time
                later = b.element(ahead, b.mul(step.counter, prefetch_step), dtype)
                # A tall tile has time for one prefetch. Four would slow it by a twentieth.
                for line in range(self.lines if len(starts) == self.kernel.short_rows else 1):
                    b.prefetch(b.element(later, line * CACHE_LINE, INT8), level=2)
            along, totals, step.carried = self.depth.at(step.counter), iter(step.carried), []
            factors = []
            for start in starts:
                factors.append(b.splat(b.item(start, along, dtype), lanes))
                terms = [(factors[-1], vector) for vector in vectors[:whole]]
                if half and len(factors) % 2 == 0:
                    both = b.shuffle(
                        factors[-2], factors[-1], [*range(half), *range(lanes + half, 2 * lanes)]
                    )
                    terms.append((both, b.shuffle(vectors[-1], vectors[-1], [*range(half)] * 2)))
                step.carried += [b.intrinsic("fmuladd", *term, next(totals)) for term in terms]
        return self._with_halves_apart(step.carried) if half else step.carried

    def _with_halves_apart(self, totals: list[Value]) -> list[Value]:
        whole, half = divmod(self.width, self.lanes)
        apart = []
        for first in range(0, len(totals), 2 * whole + 1):
            *own, shared = totals[first : first + 2 * whole + 1]
            apart += [*own[:whole], self.b.shuffle(shared, shared, range(half))]
            apart += [*own[whole:], self.b.shuffle(shared, shared, range(half, 2 * half))]
        return apart

    def _store(self, totals: list[Value], corners: list[Value], masks: Sequence[Value | None]) -> None:
        b, dtype, lanes = self.b, self.dtype, self.lanes
        places = [(b.element(x, j * lanes, dtype), mask) for x in corners for j, mask in enumerate(masks)]
        with b.when(b.compare(self.adds, "eq", 0)):
            for total, (place, mask) in zip(totals, places, strict=True):
                b.store(place, total, mask)
        with b.when(b.compare(self.adds, "ne", 0)):
            # A repeated row must not be added twice, so every load comes before the first store.
            sums = [
                b.op("fadd", x, b.load(place, dtype, x.lanes, mask))
                for x, (place, mask) in zip(totals, places, strict=True)
            ]
            for total, (place, mask) in zip(sums, places, strict=True):
                b.store(place, total, mask)

    def _store_edge(self, totals: list[Value], first_row: Value, column: Value, count: Value) -> None:
        """Store the first `count` columns. Without AVX-512 a masked store can take over ten cycles."""
        b, dtype = self.b, self.dtype
        filled = 0
        for total in totals:
            b.store(b.element(self.edge, filled, dtype), total)
            filled += total.lanes
        height = filled // self.width
        with b.loop(0, b.min(b.sub(self.row_count, first_row), height), is_opaque=True) as row:
            source = b.element(self.edge, b.mul(row.counter, self.width), dtype)
            corner = b.element(self.result, b.add(self.rows.at(b.add(first_row, row.counter)), column), dtype)
            b.call(self.store_row, VOID, corner, source, count, self.adds)


def _define_store_row(module: Module, name: str, kernel: Microkernel) -> None:
    """Copy or add fewer elements than the tile is wide, in one piece for each bit of their count."""
    b = module.function(name, VOID, result=POINTER, source=POINTER, count=INT64, adds=INT64)
    (result, source, count, adds), dtype = b.parameters, kernel.dtype
    for bit in range((kernel.columns - 1).bit_length()):
        with b.when(b.compare(b.op("and", count, 1 << bit), "ne", 0)):
            first = b.op("and", count, -2 << bit)
            places = [b.element(x, first, dtype) for x in (source, result)]
            total, old = (b.load(place, dtype, 1 << bit) for place in places)
            b.store(places[1], b.select(b.compare(adds, "ne", 0), b.op("fadd", total, old), total))
    b.ret()


def _rows_in_tall_bands(b: Builder, count: Value, kernel: Microkernel) -> Value:
    """The rest go in one or two short bands if that wastes less: 16 rows are 6 + 6 + 4, and 8 are 4 + 4."""
    tall, short = kernel.rows, kernel.short_rows
    if short == tall:
        return count
    rest = b.op("urem", count, tall)
    takes_two = b.all(b.compare(rest, "sgt", 0), b.compare(rest, "sle", 2 * short - tall))
    in_short_bands = b.select(takes_two, b.add(rest, tall), b.select(b.compare(rest, "sle", short), rest, 0))
    return b.max(b.sub(count, in_short_bands), 0)
