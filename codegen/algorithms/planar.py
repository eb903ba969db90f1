"""Convolution of images that keep each channel in a plane of its own, with vectors along the rows of pixels.

It suits few channels, which would leave idle the lanes of a matmul. The channels and the taps together are
the *depth*, and a table says how far each step of it lies from a window's corner. So the routines that do
the work know nothing of windows or dilation.
"""

from typing import Any, Generic, NamedTuple, TypeVar

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import value_of
from symgraph_codegen.ir.loops import NativeCall
from symgraph_codegen.ir.procedures import Array, Code
from symgraph_codegen.ir.sizes import Size, ceiling, maximum, volume
from symgraph_codegen.ir.stages import Algorithm
from symgraph_codegen.records import record

T = TypeVar("T")
# For a tile of this many outputs: the most vectors of pixels, or steps of the depth, that fit 16 registers.
_TILE_LENGTHS = {1: 6, 2: 4, 3: 3, 4: 3}


class Patch(NamedTuple, Generic[T]):
    """The sizes that a routine takes: a rectangle of results, for all the outputs of one group."""

    rows: T
    columns: T
    depth: T
    outputs: T
    image_pitch: T  # these two lead from one row to the next
    result_pitch: T
    result_plane: T  # from one output to the next


@record
class Planar(Algorithm):
    """Takes an image, the table of offsets, and filters or a result. It gives the other of those two.

    The image and the result are (batch, groups, channels or outputs, *space), and the filters are (groups,
    depth, outputs). When those are wanted, each item and patch gives one term of their sum.

    A fourth input may say whether the filters are all finite. If they are not, each -0.0 in the image is
    taken for padding, which no tap multiplies.
    """

    gives_filters: bool
    batch: Size
    groups: int
    channels: int  # these two are of one group
    outputs: int
    depth: int
    lengths: tuple[Size, ...]  # of the image, along three axes
    counts: tuple[Size, ...]  # of the result
    least_columns: int  # a power of two that the result's rows surely reach

    def patches(self, heuristics: Heuristics) -> tuple[Size, Size, Size]:
        """Into how many pieces each axis of a result is divided."""
        (layers, rows, columns), most = self.counts, max(heuristics.planar_patch, self.least_columns)
        return layers, ceiling(rows, maximum(most // maximum(columns, 1), 1)), maximum(columns // most, 1)

    def work(self, *shapes: tuple[Size, ...]) -> Size:
        return self.batch * self.groups * self.outputs * self.depth * volume(self.counts)

    def parts(self, heuristics: Any, *shapes: tuple[Size, ...]) -> Size:
        return self.batch * self.groups * volume(self.patches(heuristics))

    def write(self, code: Code, /, *arrays: Array) -> None:
        image, offsets, given, *are_finite, wanted = arrays
        filters, result = (wanted, given) if self.gives_filters else (given, wanted)
        pieces = self.patches(code.heuristics)
        plane, piece = code.part // volume(pieces), code.part % volume(pieces)
        corner, shape = list[Size](), list[Size]()
        for axis, (count, length) in enumerate(zip(pieces, self.counts, strict=True)):
            number = 0 if count == 1 else piece // volume(pieces[axis + 1 :]) % count
            corner.append(number * length // count)
            shape.append((number + 1) * length // count - corner[-1])
        planes, group = self.batch * self.groups, plane % self.groups
        term = plane // self.groups * volume(pieces) + piece if self.gives_filters else 0
        addresses = (
            Array(code, image.memory, (planes, self.channels, *self.lengths)).part((plane, 0, *corner), ()),
            offsets,
            Array(code, filters.memory, (1, self.groups, self.depth * self.outputs)).part(
                (term, group, 0), ()
            ),
            Array(code, result.memory, (planes, self.outputs, *self.counts)).part((plane, 0, *corner), ()),
        )
        pitches = self.lengths[2], self.counts[2], volume(self.counts)
        patch = Patch[Size](shape[1], shape[2], self.depth, self.outputs, *pitches)

        def call(kind: str, outputs: int, length: int) -> None:
            name = f"conv.{kind}.{image.dtype}.{self.least_columns}.{outputs}.{length}"
            code.add(NativeCall(name, (*(x.address for x in addresses), *map(value_of, patch))))

        outputs = min(self.outputs, min(4, 3, key=lambda tile: -self.outputs % tile))
        length = _TILE_LENGTHS[outputs]
        if self.gives_filters:
            call("filters", outputs, -(-self.depth // -(-self.depth // length)))
        elif not are_finite:
            call("results", outputs, length)
        else:
            with code.when(are_finite[0][()]):
                call("results", outputs, length)
            with code.when(~are_finite[0][()]):
                call("unpadded_results", 1, 1)
