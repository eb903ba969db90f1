"""Convolution by Winograd's minimal filtering, which takes 16 multiplications for 2 by 2 results, not 36.

Two neighbouring results along each axis are a *tile*. Their sum over image, filters and result is rewritten
as a few *products*, each of three short signed sums: one of pixels, one of taps and one of results. So two of
the tensors are transformed into a *plane* for each product, each pair of planes is a matmul, and the
transposed transform of those matmuls gives the third tensor.

With tiles of two, a product joins a result only with pixels of its own window, so no pixel disturbs a result
that does not read it. Larger tiles would lose that. The taps of one window do mix, so a part is done again by
the direct sum if it meets a weight of zero, gives a number that is not finite, or gives gradients of taps
that are mostly rounding error.

This module holds the products, and divides the work into parts. A shared routine runs each part.
"""

import math
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import value_of
from symgraph_codegen.ir.loops import NativeCall
from symgraph_codegen.ir.procedures import Array, Code
from symgraph_codegen.ir.sizes import Size, ceiling, estimate, maximum, minimum, round_up, volume
from symgraph_codegen.ir.stages import Algorithm
from symgraph_codegen.records import record

IMAGE, FILTERS, RESULT = range(3)
MOST_ROWS = 256  # of a plane
T = TypeVar("T")
_LINE = 16  # elements in a cache line, and in the widest vector

Combination: TypeAlias = Mapping[int, float]  # a weighted sum: the weight of each position
# The products for one, two or three taps: a combination of pixels, one of taps and one of results.
_PRODUCTS: dict[int, list[tuple[Combination, Combination, Combination]]] = {
    1: [({0: 1}, {0: 1}, {0: 1}), ({1: 1}, {0: 1}, {1: 1})],
    2: [
        ({0: 1, 1: -1}, {0: 1}, {0: 1}),
        ({1: 1}, {0: 1, 1: 1}, {0: 1, 1: 1}),
        ({2: 1, 1: -1}, {1: 1}, {1: 1}),
    ],
    3: [
        ({0: 1, 2: -1}, {0: 1}, {0: 1}),
        ({1: 1, 2: 1}, {0: 0.5, 2: 0.5, 1: 0.5}, {0: 1, 1: 1}),
        ({2: 1, 1: -1}, {0: 0.5, 2: 0.5, 1: -0.5}, {0: 1, 1: -1}),
        ({3: 1, 1: -1}, {2: 1}, {1: 1}),
    ],
}


def products_along(width: int, stride: int) -> list[tuple[Combination, ...]]:
    """Taps that lie a stride apart meet the same pixels. They are taken three at a time."""
    firsts = [first for phase in range(stride) for first in range(phase, width, 3 * stride)]

    def placed(combination: Combination, first: int) -> Combination:
        return {first + position * stride: weight for position, weight in combination.items()}

    return [
        (placed(pixels, first), placed(taps, first), results)
        for first in firsts
        for pixels, taps, results in _PRODUCTS[min(len(range(first, width, stride)), 3)]
    ]


class Part(NamedTuple, Generic[T]):
    """The sizes that the routine takes. In the direct sum, a tile is one result."""

    height: T  # of the padded image
    width: T
    rows: T  # of the result, without its padding
    columns: T
    groups: T
    channels: T  # these two are of one group
    outputs: T
    is_flipped: T
    first_tile: T
    stop_tile: T
    first_direct_tile: T
    stop_direct_tile: T
    first_pixel: T  # of those that the part clears before it adds to them
    stop_pixel: T
    first_channel: T
    first_output: T
    tile_block: T  # these three are how much of each axis a plane holds
    channel_block: T
    output_block: T
    image_pitch: T  # these three are the distances between a tensor's planes
    filters_pitch: T
    result_pitch: T


@record
class Winograd(Algorithm):
    """Takes the two tensors other than `gives`, in the order of image, filters and result.

    The image and the result have their channels last, and are padded with zeros to whole tiles. The filters
    are (groups, outputs, channels, *window). If they are wanted, each of `splits` gives a term of their sum.
    """

    gives: int
    batch: Size
    lengths: tuple[Size, ...]  # of the image, without the padding
    counts: tuple[Size, ...]  # the same of the result
    window: tuple[int, ...]
    strides: tuple[int, ...]
    groups: int
    channels: int  # these two are of one group
    outputs: int
    is_flipped: bool = False  # the given filters hold their taps in reverse

    @property
    def products(self) -> int:
        down, across = map(products_along, self.window, self.strides)
        return len(down) * len(across)

    @property
    def grid(self) -> tuple[Size, ...]:
        """The tiles of one image."""
        return tuple(ceiling(count, 2) for count in self.counts)

    @property
    def tiles(self) -> Size:
        return self.batch * volume(self.grid)

    @property
    def padded_lengths(self) -> tuple[Size, ...]:
        axes = zip(self.lengths, self.grid, self.window, self.strides, strict=True)
        return tuple(maximum(n, (2 * tiles - 1) * stride + width) for n, tiles, width, stride in axes)

    def pays(self, heuristics: Heuristics) -> bool:
        """Whether it is clearly faster than the direct sum."""
        if self.gives == FILTERS and min(self.window) == 1:
            return False  # each small tap would be a whole row or column, so most parts would be done again
        pairs, tiles = self.channels * self.outputs, estimate(self.tiles)
        direct = estimate(self.batch * volume((*self.counts, *self.window))) * pairs
        transformed = (self.channels + self.outputs) * tiles + pairs
        own = self.products * (pairs * tiles + heuristics.winograd_transform_cost * transformed)
        return (
            direct * self.groups >= heuristics.min_winograd_work
            and min(self.channels, self.outputs) >= heuristics.min_winograd_channels
            and self.products <= heuristics.max_winograd_products
            and own <= heuristics.max_winograd_share * direct
        )

    def work(self, *shapes: tuple[Size, ...]) -> Size:
        return self.tiles * self.products * self.groups * self.channels * self.outputs

    def parts(self, heuristics: Any, *shapes: tuple[Size, ...]) -> Size:
        return self.splits(heuristics) * self._parts_of_split(heuristics)

    def splits(self, heuristics: Heuristics) -> Size:
        """Into how many parts the tiles are divided. An even number keeps two threads busy to the end."""
        others, (fewest, most) = self._parts_of_split(heuristics), heuristics.winograd_split
        each = minimum(maximum(self.tiles * others // heuristics.winograd_parts, fewest), most)
        count = minimum(self.tiles // (2 * each) * 2, self._bands)
        if self.gives == FILTERS:
            count = minimum(count, heuristics.max_partials // others)
        return maximum(count, 1)

    @property
    def _bands(self) -> Size:
        """The units in which tiles are divided: rows of tiles, or images if tiles add to shared pixels."""
        return self.batch if self.gives == IMAGE else self.batch * self.grid[0]

    def _channel_blocks(self, heuristics: Heuristics) -> tuple[int, int]:
        most = heuristics.winograd_channels
        counts = [round(self.channels / most), round(self.outputs / most)]
        if self.gives == IMAGE:  # with few images, only its channels can keep the threads busy
            counts[0] = max(
                counts[0], heuristics.min_batch_items // max(estimate(self.batch * self.groups), 1)
            )
        channels, outputs = (
            min(-(-extent // (max(count, 1) * _LINE)) * _LINE, extent)
            for extent, count in zip((self.channels, self.outputs), counts, strict=True)
        )
        return channels, outputs

    def _channel_parts(self, heuristics: Heuristics) -> tuple[int, int]:
        """Into how many parts the channels and the outputs are divided. A part takes all that it sums."""
        channels, outputs = self._channel_blocks(heuristics)
        return (
            1 if self.gives == RESULT else -(-self.channels // channels),
            1 if self.gives == IMAGE else -(-self.outputs // outputs),
        )

    def _parts_of_split(self, heuristics: Heuristics) -> int:
        return self.groups * math.prod(self._channel_parts(heuristics))

    def _tile_block(self, heuristics: Heuristics) -> int:
        """Filters that take several blocks are transformed again for each block of tiles, so that is long."""
        channels, outputs = self._channel_blocks(heuristics)
        is_long = {IMAGE: outputs < self.outputs, FILTERS: False, RESULT: channels < self.channels}
        tiles = heuristics.winograd_tiles * (2 if is_long[self.gives] else 1)
        return min(tiles + tiles % 2, MOST_ROWS)

    def _first_tiles(self, band: Size) -> tuple[Size, Size]:
        """The first tile of a band, and its first result."""
        (rows, columns), (down, across) = self.counts, self.grid
        if self.gives == IMAGE:
            return band * down * across, band * rows * columns
        return band * across, (band // down * rows + band % down * 2) * columns

    def write(self, code: Code, /, *arrays: Array) -> None:
        heuristics, wanted = code.heuristics, arrays[2]
        (channel_parts, output_parts), splits = self._channel_parts(heuristics), self.splits(heuristics)
        (channels, outputs), tiles = self._channel_blocks(heuristics), self._tile_block(heuristics)
        split = 0 if splits == 1 else code.part // self._parts_of_split(heuristics)
        group = code.part // (channel_parts * output_parts) % self.groups
        bands = [n * self._bands // splits for n in (split, split + 1)]
        (first, first_direct), (stop, stop_direct) = map(self._first_tiles, bands)
        area = volume(self.padded_lengths) if self.gives == IMAGE else 0
        # A plane's rows are whole vectors. Planes start an odd number of cache lines apart, in other sets.
        wide_channels, wide_outputs = round_up(channels, _LINE), round_up(outputs, _LINE)
        sizes = (tiles * wide_channels, wide_channels * wide_outputs, tiles * wide_outputs)
        pitches = [round_up(size, 2 * _LINE) + _LINE for size in sizes]
        (height, width), (rows, columns) = self.padded_lengths, self.counts
        part = Part[Size](
            *(height, width, rows, columns, self.groups, self.channels, self.outputs, int(self.is_flipped)),
            *(first, stop, first_direct, stop_direct, bands[0] * area, bands[1] * area),
            code.part // output_parts % channel_parts * channels,
            code.part % output_parts * outputs,
            *(tiles, channels, outputs, pitches[IMAGE], pitches[FILTERS], pitches[RESULT]),
        )
        tensors = list(arrays[:2])
        tensors.insert(self.gives, wanted)
        term = split if self.gives == FILTERS else 0
        filters = (term * self.groups + group) * self.outputs * self.channels * math.prod(self.window)
        starts = (group * self.channels, filters, group * self.outputs)
        tensors = [
            Array(code, x.memory, [0]).part(start, ()) for x, start in zip(tensors, starts, strict=True)
        ]
        scratch = [code.array("planes", wanted.dtype, self.products * pitch) for pitch in pitches]
        scratch.append(code.array("taps", wanted.dtype, channels, outputs, *self.window))
        is_ragged = int(any(n % _LINE for n in (self.channels, self.outputs)))
        widest, whole = (channels, self.channels) if self.gives == IMAGE else (outputs, self.outputs)
        form = Form._make(
            [self.gives, *self.window, *self.strides, widest, math.gcd(widest, whole), is_ragged]
        )
        code.add(NativeCall(form.name, (*(x.address for x in (*tensors, *scratch)), *map(value_of, part))))


class Form(NamedTuple):
    """What decides the code of a call. It travels as the routine's name."""

    gives: int
    window_height: int
    window_width: int
    stride_down: int
    stride_across: int
    matmul_columns: int
    column_multiple: int  # this divides the columns of every block
    is_ragged: int  # the channels or the outputs may end inside a vector

    @property
    def name(self) -> str:
        return ".".join(map(str, ("conv.winograd", *self)))

    @staticmethod
    def named(name: str) -> "Form":
        return Form(*map(int, name.split(".")[2:]))
