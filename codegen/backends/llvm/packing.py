"""The shared routines that copy a slab of a matmul's right operand into panels for the microkernel.

A panel holds `width` columns, row after row. Each has room for `height` rows, and the next one follows it.
"""

from symgraph_codegen.backends.llvm.builder import POINTER, VOID, Builder, Module, Value
from symgraph_codegen.backends.llvm.transposing import transposed
from symgraph_codegen.dtypes import INT64, DType
from symgraph_codegen.ir.loops import Matrix

_ROWS_AT_ONCE = 16  # few enough for the processor to prefetch each, and enough to fill lines of each panel


def packer_name(width: int, source: Matrix) -> str:
    layout = "rows" if source.column_stride == 1 else "columns" if source.row_stride == 1 else "elements"
    return f"pack.{source.buffer.dtype}.{width}.{layout}"


def define_packer(module: Module, name: str, dtype: DType, width: int, layout: str) -> None:
    sizes = dict.fromkeys(["down", "across", "depth", "n"], INT64)
    b = module.function(name, VOID, panels=POINTER, height=INT64, source=POINTER, **sizes)
    {"rows": _pack_rows, "columns": _pack_columns, "elements": _pack_elements}[layout](b, dtype, width)
    b.ret()


def vectors_across(width: int, lanes: int) -> list[tuple[int, int]]:
    """The first column and the lanes of each vector in a row of a panel. The last may be half a vector."""
    return [(first, min(lanes, width - first)) for first in range(0, width, lanes)]


def first_lanes_of_vectors(b: Builder, count: Value, width: int, dtype: DType) -> list[Value]:
    """The masks that keep the first `count` of `width` elements, one for each vector."""
    vectors = vectors_across(width, b.target.lanes(dtype))
    return [b.first_lanes(b.max(b.sub(count, first), 0), lanes) for first, lanes in vectors]


def _pack_rows(b: Builder, dtype: DType, width: int) -> None:
    panels, height, source, down, _, depth, n = b.parameters
    with b.loop(0, depth, _ROWS_AT_ONCE) as top, b.loop(0, n, width) as strip:
        masks = first_lanes_of_vectors(b, b.sub(n, strip.counter), width, dtype)
        with b.loop(top.counter, b.min(b.add(top.counter, _ROWS_AT_ONCE), depth)) as k:
            row = b.element(source, b.add(b.mul(k.counter, down), strip.counter), dtype)
            copy = b.element(panels, b.add(b.mul(k.counter, width), b.mul(strip.counter, height)), dtype)
            for number, mask in enumerate(masks):
                first = number * masks[0].lanes
                vector = b.load(b.element(row, first, dtype), dtype, mask.lanes, mask)
                b.store(b.element(copy, first, dtype), vector)


def _pack_columns(b: Builder, dtype: DType, width: int) -> None:
    """The source is column-major: load a square of it, and transpose that in registers."""
    panels, height, source, _, across, depth, n = b.parameters
    side = b.target.lanes(dtype)
    with b.loop(0, n, width) as strip, b.loop(0, width, side) as j:
        column = b.min(j.counter, width - side)  # the last square may overlap the one before it
        first = b.add(strip.counter, column)
        starts = [
            b.element(source, b.mul(b.min(b.add(first, r), b.sub(n, 1)), across), dtype) for r in range(side)
        ]
        top = b.element(panels, b.add(b.mul(strip.counter, height), column), dtype)
        with b.loop(0, depth, side) as k:
            inside = b.first_lanes(b.sub(depth, k.counter), side)
            square = [b.load(b.element(start, k.counter, dtype), dtype, side, inside) for start in starts]
            corner = b.element(top, b.mul(k.counter, width), dtype)
            for r, row in enumerate(transposed(b, square)):
                b.store(b.element(corner, r * width, dtype), row)


def _pack_elements(b: Builder, dtype: DType, width: int) -> None:
    panels, height, source, down, across, depth, n = b.parameters
    with b.loop(0, n, width) as strip, b.loop(0, depth) as k, b.loop(0, width) as j:
        column = b.min(b.add(strip.counter, j.counter), b.sub(n, 1))
        element = b.item(source, b.add(b.mul(k.counter, down), b.mul(column, across)), dtype)
        place = b.add(b.add(b.mul(k.counter, width), j.counter), b.mul(strip.counter, height))
        b.store(b.element(panels, place, dtype), element)
