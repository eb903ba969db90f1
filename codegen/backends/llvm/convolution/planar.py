"""The shared routines that convolve one patch of planar images. `algorithms/planar.py` gives the layout.

No load or store is masked: the last vector of a row overlaps the one before it, as the last tile of outputs
does.
"""

from collections.abc import Sequence
from functools import partial

from symgraph_codegen.algorithms.planar import Patch
from symgraph_codegen.backends.llvm.builder import POINTER, VOID, Module, Value, constant, sequence
from symgraph_codegen.backends.llvm.scalar import across_lanes
from symgraph_codegen.dtypes import INT32, INT64, SAFE_ADDITIONS, dtype_named

_AHEAD = 4  # vectors


def define_planar(module: Module, name: str) -> None:
    _, kind, *_ = name.split(".")
    routine = _Routine(module, name)
    if kind == "filters":
        routine.sum_filters()
    else:
        routine.sum_results(skips_padding=kind == "unpadded_results")
    routine.b.ret()


class _Routine:
    """A tile of sums stays in registers. It is `height` outputs by `length` vectors or steps of the depth."""

    def __init__(self, module: Module, name: str) -> None:
        _, _, dtype, *numbers = name.split(".")
        pointers = dict.fromkeys(["image", "offsets", "filters", "result"], POINTER)
        self.b = b = module.function(name, VOID, **pointers, **dict.fromkeys(Patch._fields, INT64))
        self.image, self.offsets, self.filters, self.result, *sizes = b.parameters
        self.patch, self.dtype = Patch(*sizes), dtype_named(dtype)
        least_columns, self.height, self.length = map(int, numbers)
        self.lanes = min(b.target.lanes(self.dtype), least_columns)
        self.zeros = b.splat(constant(0, self.dtype), self.lanes)
        self.last_column = b.sub(self.patch.columns, self.lanes)
        self.at, self.load = (
            partial(b.element, dtype=self.dtype),
            partial(b.load, dtype=self.dtype, lanes=self.lanes),
        )

    def sum_results(self, skips_padding: bool) -> None:
        b, patch = self.b, self.patch
        vectors = b.mul(patch.rows, b.op("udiv", b.add(patch.columns, self.lanes - 1), self.lanes))
        with b.loop(0, vectors, self.length, carried=[constant(0)] * 2) as tile:
            (row, column), reads, writes = tile.carried, [], []
            for _ in range(self.length):  # past the last row, vectors of that row are computed again
                y, x = b.min(row, b.sub(patch.rows, 1)), b.min(column, self.last_column)
                reads.append(self.at(self.image, b.add(b.mul(y, patch.image_pitch), x)))
                writes.append(b.add(b.mul(y, patch.result_pitch), x))
                ends_row = b.compare(column, "sge", self.last_column)
                row, column = (
                    b.select(ends_row, b.add(row, 1), row),
                    b.select(ends_row, 0, b.add(column, self.lanes)),
                )
            with (
                b.loop(0, patch.outputs, self.height) as band,
                b.loop(0, patch.depth, SAFE_ADDITIONS) as slab,
            ):
                first = self._first_output(band.counter)
                totals = self._correlate(reads, first, slab.counter, skips_padding)
                places = [self.at(plane, offset) for plane in self._planes(first) for offset in writes]
                with b.loop(0, b.min(slab.counter, 1), carried=totals) as once:
                    once.carried = [
                        b.op("fadd", x, self.load(at)) for x, at in zip(once.carried, places, strict=True)
                    ]
                for place, total in zip(places, once.carried, strict=True):
                    b.store(place, total)
            tile.carried = [row, column]

    def _correlate(
        self, reads: Sequence[Value], output: Value, first: Value, skips_padding: bool
    ) -> list[Value]:
        """A tile's sums over one slab of the depth."""
        b, patch = self.b, self.patch
        stop, zeros = (
            b.min(b.add(first, SAFE_ADDITIONS), patch.depth),
            [self.zeros] * self.height * self.length,
        )
        with b.loop(first, stop, carried=zeros) as step:
            offset = b.item(self.offsets, step.counter)
            pixels = [self.load(self.at(corner, offset)) for corner in reads]
            # The processor does not follow so many planes by itself.
            b.prefetch(self.at(self.at(reads[-1], offset), _AHEAD * self.lanes), level=1)
            taps = self.at(self.filters, b.add(b.mul(step.counter, patch.outputs), output))
            weights = [b.splat(b.item(taps, r, self.dtype), self.lanes) for r in range(self.height)]
            if skips_padding:
                bits = b.convert("bitcast", pixels[0], INT32 if self.dtype.bits == 32 else INT64)
                weights = [b.select(b.compare(bits, "eq", 1 << self.dtype.bits - 1), self.zeros, *weights)]
            step.carried = self._multiply_add(weights, pixels, step.carried)
        return step.carried

    def sum_filters(self) -> None:
        b, patch = self.b, self.patch
        overlap = b.convert("trunc", b.op("and", b.sub(0, patch.columns), self.lanes - 1), INT32)
        is_new = b.compare(sequence(range(self.lanes)), "sge", overlap)  # in the last vector of a row
        with b.loop(0, patch.outputs, self.height) as band, b.loop(0, patch.depth, self.length) as tile:
            output, first = (
                self._first_output(band.counter),
                b.min(tile.counter, b.sub(patch.depth, self.length)),
            )
            corners = [self.at(self.image, b.item(self.offsets, b.add(first, n))) for n in range(self.length)]
            planes = self._planes(output)
            with b.loop(0, patch.rows, carried=[self.zeros] * self.height * self.length) as row:
                starts = [b.mul(row.counter, pitch) for pitch in (patch.result_pitch, patch.image_pitch)]
                with b.loop(0, self.last_column, self.lanes, row.carried) as column:
                    factors = self._vectors((planes, corners), starts, column.counter)
                    column.carried = self._multiply_add(factors[0], factors[1], column.carried)
                factors = self._vectors((planes, corners), starts, self.last_column)
                factors = [[b.select(is_new, x, self.zeros) for x in side] for side in factors]
                row.carried = self._multiply_add(factors[0], factors[1], column.carried)
            rows = [
                self.at(self.filters, b.add(b.mul(b.add(first, n), patch.outputs), output))
                for n in range(self.length)
            ]
            for number, total in enumerate(row.carried):
                b.store(
                    self.at(rows[number % self.length], number // self.length), across_lanes(b, "add", total)
                )

    def _vectors(
        self, sides: Sequence[Sequence[Value]], starts: Sequence[Value], column: Value
    ) -> list[list[Value]]:
        offsets = [self.b.add(start, column) for start in starts]
        return [[self.load(self.at(x, at)) for x in side] for side, at in zip(sides, offsets, strict=True)]

    def _first_output(self, counter: Value) -> Value:
        return self.b.min(counter, self.b.sub(self.patch.outputs, self.height))

    def _planes(self, first: Value) -> list[Value]:
        b = self.b
        return [
            self.at(self.result, b.mul(b.add(first, r), self.patch.result_plane)) for r in range(self.height)
        ]

    def _multiply_add(
        self, column: Sequence[Value], row: Sequence[Value], totals: Sequence[Value]
    ) -> list[Value]:
        """Add the outer product to the tile."""
        pairs = [(x, y) for x in column for y in row]
        return [self.b.intrinsic("fmuladd", *pair, total) for pair, total in zip(pairs, totals, strict=True)]
