"""The shared routines that run one part of a convolution. `algorithms/winograd.py` explains the method.

One driver serves every shape. It is given the microkernel, and a small routine for each tensor's transform.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

from symgraph_codegen.algorithms.winograd import (
    FILTERS,
    IMAGE,
    MOST_ROWS,
    RESULT,
    Combination,
    Form,
    Part,
    products_along,
)
from symgraph_codegen.backends.llvm.builder import NULL, POINTER, VOID, Builder, Module, Value, constant
from symgraph_codegen.backends.llvm.offsets import Offsets
from symgraph_codegen.backends.llvm.transposing import store_first_lanes
from symgraph_codegen.dtypes import FLOAT32, INT64
from symgraph_codegen.ir.loops import Microkernel
from symgraph_codegen.passes.contractions import microkernel_for
from symgraph_codegen.target import CACHE_LINE, Target

_DRIVER = "conv.winograd.driver"
_TENSORS = ("image", "filters", "result")
_ARRAYS = (*_TENSORS, *(f"{x}_planes" for x in _TENSORS), "taps")
_ROUTINES = (*(f"transform_{x}" for x in _TENSORS), "matmul", "pack", "transpose")
_TYPICAL_ROWS = 48
# Below these fractions of its window's largest product, a tap's gradient is small, or tiny.
_SMALL, _TINY = 2.0**-10, 2.0**-15
_TAPS_PER_TINY, _SPARE_TINY = 4096, 4  # a block may have this many tiny taps, well above what chance gives
_FEWEST_TERMS = 4  # that are not zero, for the average tap's gradient. With fewer, many taps have none.
_SAMPLE_STEP = 3  # tiles
_Words: TypeAlias = tuple[Value | int, ...]
_RIGHT, _LEFT, _WANTED = range(3)  # the order in which a block visits the tensors


def winograd_routines(name: str, target: Target) -> list[str]:
    """The driver, and then the routines that it is given."""
    form = Form.named(name)
    geometry, tile = ".".join(map(str, form[1:5])), _tile(form, target)
    return [
        _DRIVER,
        *(f"conv.winograd.{role}.{int(role == form.gives)}.{form.is_ragged}.{geometry}" for role in range(3)),
        f"matmul.float32.{tile.columns}.{tile.rows}",
        f"pack.float32.{tile.columns}.rows",
        "transpose.float32",
    ]


def call_winograd(b: Builder, name: str, arguments: Sequence[Value]) -> None:
    form, (driver, *routines) = Form.named(name), winograd_routines(name, b.target)
    (down, across), width = _products(*form[1:5]), _tile(form, b.target).columns
    # Where whole panels fill the right operand, its transform writes them, and the microkernel packs nothing.
    panel = width if width.bit_count() == 1 and form.column_multiple % width == 0 else 0
    words = (*form[:5], len(down) * len(across), panel)
    b.call(driver, VOID, *arguments, *map(b.module.address_of, routines), *words)


def _tile(form: Form, target: Target) -> Microkernel:
    return microkernel_for(FLOAT32, _TYPICAL_ROWS, form.matmul_columns, target)


def define_winograd(module: Module, name: str) -> None:
    if name == _DRIVER:
        _Driver(module).emit()
    else:
        role, is_wanted, is_ragged, *geometry = map(int, name.split(".")[2:])
        axes = [[product[role] for product in axis] for axis in _products(*geometry)]
        _define_transform(module, name, role, bool(is_wanted), bool(is_ragged), axes)


def _products(height: int, width: int, down: int, across: int) -> list[list[tuple[Combination, ...]]]:
    return [products_along(height, down), products_along(width, across)]


class _Block(NamedTuple):
    """The arguments of a transform. Each row of the planes belongs to one tile, or to one row of filters."""

    planes: Value
    plane_pitch: Value
    row_pitch: Value
    tensor: Value
    corners: Value  # a table of where each row's window starts in the tensor
    down: Value  # these two are the strides within a window
    across: Value
    rows: Value
    columns: Value
    panel: Value  # if not 0, a plane is panels of this many columns, a power of two


class _Driver:
    """Takes a block of tiles at a time, and within that, a slab of the channels that are summed over.

    The second attempt is the direct sum. Its tiles are single results, and it has a plane for each tap. Those
    planes lie side by side along the channels, so one matmul covers them all.
    """

    def __init__(self, module: Module) -> None:
        words = (*Form._fields[:5], "products", "panel")
        parameters = dict.fromkeys(_ARRAYS, POINTER) | dict.fromkeys(Part._fields, INT64)
        parameters |= dict.fromkeys(_ROUTINES, POINTER) | dict.fromkeys(words, INT64)
        self.b = b = module.function(_DRIVER, VOID, **parameters)
        self.given = dict(zip(parameters, b.parameters, strict=True))
        self.part = Part(*(self.given[name] for name in Part._fields))
        self.gives = [b.compare(self.given["gives"], "eq", role) for role in range(3)]
        self.taps = b.mul(self.given["window_height"], self.given["window_width"])
        self.failed, self.terms = b.alloca(1), b.alloca(1)
        self.corners = Offsets(b, [constant(1)] * 6, 1, MOST_ROWS)

    def emit(self) -> None:
        b, part, gives = self.b, self.part, self.gives
        depth = self._choose(gives, part.outputs, 1, part.channels)
        slab_depth = self._choose(gives, part.output_block, 1, part.channel_block)
        has_one_slab = b.all(b.compare(depth, "sle", slab_depth), b.negate(gives[FILTERS]))
        # The direct sum has fewer planes, so they can be longer.
        direct_block = b.op("udiv", b.mul(part.tile_block, self.given["products"]), self.taps)
        direct_block = b.min(b.op("and", direct_block, -2), MOST_ROWS)
        b.store(self.terms, b.sub(part.stop_direct_tile, part.first_direct_tile))
        with b.loop(0, 2) as attempt:
            self.is_direct, self.side = b.compare(attempt.counter, "eq", 1), b.sub(2, attempt.counter)
            self.panel = b.select(self.is_direct, 0, self.given["panel"])
            b.store(self.failed, 0)
            self._clear_image()
            first = b.select(self.is_direct, part.first_direct_tile, part.first_tile)
            stop = b.select(self.is_direct, part.stop_direct_tile, part.stop_tile)
            # The blocks have like lengths. A sum over no tiles still has one, which writes its zeros.
            count, most = (
                b.max(b.sub(stop, first), 1),
                b.select(self.is_direct, direct_block, part.tile_block),
            )
            length = b.op("and", b.add(self._ceiling(count, self._ceiling(count, most)), 1), -2)
            with b.loop(first, b.add(first, count), length) as block:
                self.first_tile, self.tiles = block.counter, b.min(b.sub(stop, block.counter), length)
                earlier_tiles, later_tiles = b.sub(block.counter, first), b.sub(stop, block.counter)
                with b.loop(0, depth, slab_depth) as slab:
                    is_last = b.select(
                        gives[FILTERS],
                        b.compare(later_tiles, "sle", length),
                        b.compare(b.sub(depth, slab.counter), "sle", slab_depth),
                    )
                    keeps_filters = b.all(has_one_slab, b.compare(earlier_tiles, "sgt", 0))
                    earlier = b.select(gives[FILTERS], earlier_tiles, slab.counter)
                    self._slab(slab.counter, earlier, keeps_filters, is_last)
                    slab.stop = self._has_failed()
                block.stop = self._has_failed()
            attempt.stop = b.negate(self._has_failed())
        b.ret()

    def _slab(self, start: Value, earlier: Value, keeps_filters: Value, is_last: Value) -> None:
        """Transform the operands and multiply their planes. The last slab transforms the result back."""
        b, part, gives = self.b, self.part, self.gives
        self.first_channel = b.add(part.first_channel, b.select(gives[RESULT], start, 0))
        self.first_output = b.add(part.first_output, b.select(gives[IMAGE], start, 0))
        self.channels = b.min(b.sub(part.channels, self.first_channel), part.channel_block)
        self.outputs = b.min(b.sub(part.outputs, self.first_output), part.output_block)
        roles = [self._choose(gives, *x) for x in ((FILTERS, RESULT, FILTERS), (RESULT, IMAGE, IMAGE))]
        roles.append(self.given["gives"])
        steps = b.select(keeps_filters, _LEFT, _RIGHT), b.select(is_last, _WANTED + 1, _WANTED)
        with b.loop(*steps) as step:
            now = [b.compare(step.counter, "eq", x) for x in (_RIGHT, _LEFT, _WANTED)]
            is_sample = b.all(gives[FILTERS], b.compare(earlier, "eq", 0), b.negate(now[_WANTED]))
            self._transform(self._flags(self._choose(now, *roles)), now, is_sample)
            with b.when(now[_LEFT]):
                self._multiply([self._flags(role) for role in roles], earlier)
            step.stop = self._has_failed()

    def _multiply(self, roles: Sequence[Sequence[Value]], earlier: Value) -> None:
        b, gives = self.b, self.gives
        right, left, result = map(self._planes, roles)
        channels = b.mul(self.channels, b.select(self.is_direct, self.taps, 1))
        rows = b.select(gives[FILTERS], channels, self.tiles)
        columns = b.select(gives[IMAGE], channels, self.outputs)
        depth = self._choose(gives, self.outputs, self.tiles, channels)
        left_strides = b.select(gives[FILTERS], 1, left[2]), b.select(gives[FILTERS], left[2], 1)
        is_packed = b.compare(self.panel, "ne", 0)
        right_strides = b.select(is_packed, self.panel, right[2]), b.select(is_packed, depth, 1)
        pack = b.select(is_packed, NULL, self.given["pack"])
        with b.loop(0, b.select(self.is_direct, 1, self.given["products"])) as plane:
            c, x, y = (
                b.element(at, b.mul(plane.counter, pitch), FLOAT32) for at, pitch, _ in (result, left, right)
            )
            matrices = (c, result[2], 1, x, *left_strides, y, *right_strides)
            b.call(self.given["matmul"], VOID, rows, columns, depth, *matrices, pack, NULL, earlier)

    def _planes(self, role: Sequence[Value]) -> tuple[Value, Value, Value]:
        """A tensor's planes, their pitch, and that of their rows."""
        b, part, line = self.b, self.part, CACHE_LINE // FLOAT32.itemsize
        planes = self._choose(role, *(self.given[f"{x}_planes"] for x in _TENSORS))
        pitch = self._choose(role, part.image_pitch, part.filters_pitch, part.result_pitch)
        has_channels_last = self._has_channels_last(role)
        columns = b.select(has_channels_last, part.channel_block, part.output_block)
        row_pitch = b.op("and", b.add(columns, line - 1), -line)
        direct_pitch = b.mul(self.channels, b.select(has_channels_last, 1, row_pitch))
        return (
            planes,
            b.select(self.is_direct, direct_pitch, pitch),
            b.select(b.all(self.is_direct, has_channels_last), b.mul(self.taps, self.channels), row_pitch),
        )

    def _has_channels_last(self, role: Sequence[Value]) -> Value:
        return self.b.op("or", role[IMAGE], self.b.all(role[FILTERS], self.gives[IMAGE]))

    def _transform(self, role: Sequence[Value], step: Sequence[Value], is_sample: Value) -> None:
        b, is_wanted = self.b, step[_WANTED]
        block = self._block(role, b.select(step[_RIGHT], self.panel, 0))
        with b.when(b.all(role[FILTERS], b.negate(is_wanted))):
            self._move_filters(to_taps=True)
        with b.when(self.is_direct):
            self._copy(block, role, is_wanted)
        with b.when(b.negate(self.is_direct)):
            routine = self._choose(role, *(self.given[f"transform_{x}"] for x in _TENSORS))
            b.store(self.failed, b.call(routine, INT64, *block))
            with b.when(is_sample):
                self._fail_if_sparse(block, role)
        with b.when(b.all(role[FILTERS], is_wanted)):
            self._move_filters(to_taps=False)

    def _fail_if_sparse(self, block: _Block, role: Sequence[Value]) -> None:
        """Sparse data would fail the test of the filters' gradient, but only once all the work is done.

        So the first block of each operand estimates how many terms are not zero, from a sample of pixels.
        """
        b = self.b
        i, j = (b.op("lshr", self.given[f"window_{x}"], 1) for x in ("height", "width"))
        middle = b.select(role[IMAGE], b.add(b.mul(i, block.down), b.mul(j, block.across)), 0)
        with b.loop(0, block.rows, _SAMPLE_STEP, [constant(0)], is_opaque=True) as row:
            pixel = b.element(block.tensor, b.add(b.item(block.corners, row.counter), middle), FLOAT32)
            with b.loop(0, block.columns, 1, row.carried, is_opaque=True) as column:
                is_term = b.compare(b.item(pixel, column.counter, FLOAT32), "une", 0)
                column.carried = [b.add(column.carried[0], b.convert("zext", is_term, INT64))]
            row.carried = column.carried
        seen = b.max(b.mul(self._ceiling(block.rows, constant(_SAMPLE_STEP)), block.columns), 1)
        terms = b.op("udiv", b.mul(b.load(self.terms), row.carried[0]), seen)
        b.store(self.terms, terms)
        b.store(self.failed, b.convert("zext", b.compare(terms, "slt", _FEWEST_TERMS), INT64))

    def _block(self, role: Sequence[Value], panel: Value) -> _Block:
        b, part, given = self.b, self.part, self.given
        has_channels_last = self._has_channels_last(role)
        columns = b.select(has_channels_last, self.channels, self.outputs)
        rows = b.select(role[FILTERS], b.select(has_channels_last, self.outputs, self.channels), self.tiles)
        # The filters are read from `taps`, whose axes are in the order that `_move_filters` gives them.
        tap = b.select(self.gives[IMAGE], b.mul(rows, columns), columns)
        row = b.select(self.gives[IMAGE], columns, b.mul(self.taps, columns))
        is_flipped = b.compare(part.is_flipped, "ne", 0)
        first_tap = b.select(is_flipped, b.mul(b.sub(self.taps, 1), tap), 0)
        pixel = b.mul(part.groups, b.select(role[IMAGE], part.channels, part.outputs))
        across = b.select(role[FILTERS], b.select(is_flipped, b.sub(0, tap), tap), pixel)
        even_rows, even_columns = (b.op("and", b.add(n, 1), -2) for n in (part.rows, part.columns))
        down = b.mul(across, self._choose(role, part.width, given["window_width"], even_columns))
        steps = [b.mul(self.side, b.select(role[IMAGE], given[f"stride_{x}"], 1)) for x in ("across", "down")]
        grid = [self._ceiling(n, self.side) for n in (part.columns, part.rows)]
        first = b.select(role[FILTERS], 0, self.first_tile)
        self.corners.extents = [b.select(role[FILTERS], rows, grid[0]), grid[1], constant(1)]
        self.corners.length, height = b.add(first, rows), b.select(role[IMAGE], part.height, even_rows)
        along = b.select(role[FILTERS], row, b.mul(steps[0], across))
        self.corners.strides = [[along, b.mul(steps[1], down), b.mul(height, down)]]
        self.corners.move_window(first)
        tensor = b.element(
            self._choose(role, given["image"], given["taps"], given["result"]),
            self._choose(role, self.first_channel, first_tap, self.first_output),
            FLOAT32,
        )
        planes, pitch, row_pitch = self._planes(role)
        row_pitch = b.select(b.compare(panel, "ne", 0), panel, row_pitch)
        return _Block(
            planes, pitch, row_pitch, tensor, self.corners.tables[0], down, across, rows, columns, panel
        )

    def _move_filters(self, to_taps: bool) -> None:
        """Copy a block of the filters to or from `taps`, which has the columns of their planes last.

        It is (channels, taps, outputs), or for the image's gradient (taps, outputs, channels).
        """
        b, taps, pitch = self.b, self.given["taps"], self.b.mul(self.part.channels, self.taps)
        corner = b.add(b.mul(self.first_output, pitch), b.mul(self.first_channel, self.taps))
        block, none = b.element(self.given["filters"], corner, FLOAT32), (1, 0)
        outputs, rest = (self.outputs, pitch), (b.mul(self.channels, self.taps), self.outputs)
        if not to_taps:
            b.call(self.given["transpose"], VOID, block, taps, *rest, *none * 2, *outputs, *none * 2)
            return
        usual: _Words = (*outputs, *none, *none, *rest)
        for_image: _Words = (
            self.channels,
            self.taps,
            *outputs,
            *none,
            self.taps,
            b.mul(self.channels, self.outputs),
        )
        levels = (b.select(self.gives[IMAGE], *pair) for pair in zip(for_image, usual, strict=True))
        b.call(self.given["transpose"], VOID, taps, block, *levels, *none * 2)

    def _copy(self, block: _Block, role: Sequence[Value], is_wanted: Value) -> None:
        """The direct sum's transform: each element of a window goes to its own plane, or comes from it."""
        b, lanes, adds = self.b, self.b.target.lanes(FLOAT32), self.b.all(is_wanted, role[IMAGE])
        height, width = (b.select(role[RESULT], 1, self.given[f"window_{x}"]) for x in ("height", "width"))
        # Where the pixels of a window's row are adjacent, as they are in the planes, they are one run.
        is_run = b.all(*(b.compare(x, "eq", block.columns) for x in (block.across, block.plane_pitch)))
        run = b.select(is_run, width, 1)
        count = b.mul(run, block.columns)
        whole = b.op("and", count, -lanes)
        inside = b.first_lanes(b.sub(count, whole), lanes)

        def move(sides: Sequence[Value], column: Value, mask: Value | None, is_added: bool) -> None:
            source, target = (b.element(x, column, FLOAT32) for x in sides)
            new = b.load(source, FLOAT32, lanes, mask)
            if is_added:
                new = b.select(adds, b.op("fadd", b.load(target, FLOAT32, lanes, mask), new), new)
            b.store(target, new, mask)

        with (
            b.loop(0, block.rows, is_opaque=True) as row,
            b.loop(0, height, is_opaque=True) as i,
            b.loop(0, width, run, is_opaque=True) as j,
        ):
            offset = b.add(b.mul(i.counter, block.down), b.mul(j.counter, block.across))
            tensor = b.element(block.tensor, b.add(b.item(block.corners, row.counter), offset), FLOAT32)
            own = b.mul(b.add(b.mul(i.counter, width), j.counter), block.plane_pitch)
            plane = b.element(block.planes, b.add(own, b.mul(row.counter, block.row_pitch)), FLOAT32)
            sides = b.select(is_wanted, plane, tensor), b.select(is_wanted, tensor, plane)
            for is_added, applies in ((True, adds), (False, b.negate(adds))):
                with b.loop(0, b.select(applies, whole, 0), lanes) as column:
                    move(sides, column.counter, None, is_added)
            with b.when(b.compare(whole, "slt", count)):
                move(sides, whole, inside, is_added=True)

    def _clear_image(self) -> None:
        b, part, lanes = self.b, self.part, self.b.target.lanes(FLOAT32)
        count = b.min(b.sub(part.channels, part.first_channel), part.channel_block)
        pitch = b.mul(part.groups, part.channels)
        with b.loop(part.first_pixel, part.stop_pixel) as pixel, b.loop(0, count, lanes) as column:
            offset = b.add(b.add(b.mul(pixel.counter, pitch), part.first_channel), column.counter)
            place, zeros = (
                b.element(self.given["image"], offset, FLOAT32),
                b.splat(constant(0, FLOAT32), lanes),
            )
            store_first_lanes(b, [place], [zeros], b.sub(count, column.counter))

    def _flags(self, role: Value) -> list[Value]:
        return [self.b.compare(role, "eq", x) for x in range(3)]

    def _choose(
        self, flags: Sequence[Value], first: Value | int, second: Value | int, third: Value | int
    ) -> Value:
        return self.b.select(flags[0], first, self.b.select(flags[1], second, third))

    def _ceiling(self, a: Value, divisor: Value) -> Value:
        return self.b.op("udiv", self.b.add(a, self.b.sub(divisor, 1)), divisor)

    def _has_failed(self) -> Value:
        return self.b.compare(self.b.load(self.failed), "ne", 0)


def _define_transform(
    module: Module, name: str, role: int, is_wanted: bool, is_ragged: bool, axes: list[list[Combination]]
) -> None:
    """The routine gives 1 if the block must be done by the direct sum."""
    parameters = {x: POINTER if x in ("planes", "tensor", "corners") else INT64 for x in _Block._fields}
    b, lanes = module.function(name, INT64, **parameters), module.target.lanes(FLOAT32)
    block, zeros = _Block(*b.parameters), b.splat(constant(0, FLOAT32), lanes)
    products = list(itertools.product(*(range(len(axis)) for axis in axes)))

    def place(window: Value, at: Sequence[int]) -> Value:
        line = b.element(window, b.mul(block.down, at[0]), FLOAT32)
        return b.element(line, b.mul(block.across, at[1]), FLOAT32)

    with b.loop(0, block.rows, carried=[zeros], is_opaque=True) as row:
        corner, own = b.item(block.corners, row.counter), b.mul(row.counter, block.row_pitch)
        with b.loop(0, block.columns, lanes, row.carried, is_opaque=True) as column:
            inside = b.first_lanes(b.sub(block.columns, column.counter), lanes) if is_ragged else None
            window = b.element(block.tensor, b.add(corner, column.counter), FLOAT32)
            earlier_panels = b.mul(b.op("and", column.counter, b.sub(0, block.panel)), b.sub(block.rows, 1))
            planes = [b.element(block.planes, b.add(b.add(own, column.counter), earlier_panels), FLOAT32)]
            for _ in products[1:]:
                planes.append(b.element(planes[-1], block.plane_pitch, FLOAT32))

            fault = zeros  # NaN in the lanes that have one, and 1 in those that have a tiny tap
            if is_wanted:
                loaded = {
                    at: b.load(plane, FLOAT32, lanes) for at, plane in zip(products, planes, strict=True)
                }
                values = _transformed(b, loaded, [*map(_transposed, axes)])
                for at, value in values.items():
                    target = place(window, at)
                    old = b.load(target, FLOAT32, lanes, inside) if role == IMAGE else None
                    b.store(target, b.op("fadd", old, value) if old else value, inside)
                fault = b.op("fmul", _weighted_sum(b, [(1, x) for x in values.values()]), zeros)
                if role == FILTERS:
                    fault = b.op("fadd", fault, _cancellation(b, values, loaded.values()))
            else:
                positions = itertools.product(*map(_transposed, axes))
                loaded = {at: b.load(place(window, at), FLOAT32, lanes, inside) for at in positions}
                if role == FILTERS:
                    any_zero = reduce(
                        lambda x, y: b.op("or", x, y), (b.compare(x, "oeq", zeros) for x in loaded.values())
                    )
                    fault = b.select(any_zero, constant(float("nan"), FLOAT32), zeros)
                values = _transformed(b, loaded, [dict(enumerate(axis)) for axis in axes])
                for plane, value in zip(planes, values.values(), strict=True):
                    b.store(plane, value)
            if fault is not zeros:
                column.carried = [
                    b.op("fadd", column.carried[0], b.select(inside, fault, zeros) if inside else fault)
                ]
        row.carried = column.carried
    if is_wanted and role == FILTERS:
        taps = b.mul(b.mul(block.rows, block.columns), len(values))
        most = b.convert("sitofp", b.add(b.op("udiv", taps, _TAPS_PER_TINY), _SPARE_TINY), FLOAT32)
        total = _weighted_sum(b, [(1, b.lane(row.carried[0], n)) for n in range(lanes)])
        has_failed = b.compare(total, "ugt", most)  # or is NaN
    else:
        has_failed = b.any(b.compare(row.carried[0], "uno", zeros))
    b.ret(b.convert("zext", has_failed, INT64))


def _cancellation(b: Builder, taps: Mapping[tuple[int, ...], Value], products: Iterable[Value]) -> Value:
    """NaN for a window with a row or column of small taps, or two tiny ones. 1 for one tiny tap, else 0.

    Taps that miss an outlier, or meet only zeros, are the difference of much larger products. So is one tap
    here and there in any data, which is why single ones are only counted.
    """

    def smaller(x: Value, y: Value) -> Value:
        return b.select(b.compare(x, "olt", y), x, y)

    def larger(x: Value, y: Value) -> Value:
        return b.select(b.compare(x, "ogt", y), x, y)

    magnitude = partial(b.intrinsic, "fabs")
    scale, sizes = reduce(larger, map(magnitude, products)), {at: magnitude(x) for at, x in taps.items()}
    lines = sorted({line for at in sizes for line in enumerate(at)})
    peaks = [reduce(larger, (x for at, x in sizes.items() if at[axis] == n)) for axis, n in lines]
    least = second_least = scale
    for size in sizes.values():
        least, second_least = smaller(least, size), smaller(second_least, larger(least, size))
    small, tiny = (b.op("fmul", scale, constant(fraction, FLOAT32)) for fraction in (_SMALL, _TINY))
    has_small_line = b.compare(reduce(smaller, peaks), "olt", small)
    is_spoiled = b.op("or", has_small_line, b.compare(second_least, "olt", tiny))
    count = b.select(b.compare(least, "olt", tiny), constant(1, FLOAT32), constant(0, FLOAT32))
    return b.select(is_spoiled, constant(float("nan"), FLOAT32), count)


def _transposed(combinations: Sequence[Combination]) -> dict[int, Combination]:
    positions = sorted({x for each in combinations for x in each})
    return {x: {n: each[x] for n, each in enumerate(combinations) if x in each} for x in positions}


def _transformed(
    b: Builder, values: Mapping[tuple[int, ...], Value], matrices: Sequence[Mapping[int, Combination]]
) -> dict[tuple[int, ...], Value]:
    """A small matrix of vectors, multiplied by a constant matrix on each side. The result is in C order."""
    down, across = matrices
    columns = sorted({j for _, j in values})
    result: dict[tuple[int, ...], Value] = {}
    for i, rows in down.items():
        line = {j: _weighted_sum(b, [(w, values[n, j]) for n, w in rows.items()]) for j in columns}
        result |= {(i, j): _weighted_sum(b, [(w, line[n]) for n, w in x.items()]) for j, x in across.items()}
    return result


def _weighted_sum(b: Builder, terms: Sequence[tuple[float, Value]]) -> Value:
    """Terms whose weights have one magnitude share a multiplication. One of each such set is positive."""
    sums: dict[float, Value] = {}
    for weight, term in sorted(terms, key=lambda term: term[0] < 0):
        size = abs(weight)
        sums[size] = b.op("fsub" if weight < 0 else "fadd", sums[size], term) if size in sums else term
    scaled = (x if size == 1 else b.op("fmul", x, constant(size, FLOAT32)) for size, x in sums.items())
    return reduce(lambda x, y: b.op("fadd", x, y), scaled)
