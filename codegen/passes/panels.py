"""Packing a matmul's right operand once, where many calls of the microkernel would each pack it again.

The blocks of a kernel then share its panels. So do the steps of a loop that leaves the operand alone.
"""

import itertools
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.loops import (
    CHUNK,
    PANEL_DEPTH,
    PANEL_ROUNDING,
    THREADS,
    WORKER,
    Address,
    Block,
    Buffer,
    Kernel,
    Loop,
    Loops,
    Matmul,
    Matrix,
    Scope,
    Statement,
    When,
)
from symgraph_codegen.ir.sizes import (
    Atom,
    Size,
    Symbol,
    atoms,
    ceiling,
    estimate,
    lookups_in,
    maximum,
    minimum,
    round_up,
)
from symgraph_codegen.passes.base import Context

_PIECE_STRIPS = 16  # a thread packs this many panels of one slab at a time


class _Operand(NamedTuple):
    """A whole right operand, and the width of its panels."""

    matrix: Matrix
    depth: Size
    columns: Size
    width: int
    pays: Size  # 1 or 0: whether it is packed, which symbolic sizes decide in each call

    @property
    def height(self) -> Size:
        """The rows that each panel has room for."""
        return minimum(round_up(self.depth, PANEL_ROUNDING), PANEL_DEPTH)


class _Region:
    """A kernel or a sequential loop, and the operands that are packed just before it."""

    def __init__(self, statement: Kernel | Loop) -> None:
        inside = list(loops.walk([statement]))
        self.written = {buffer for x in inside for buffer in _may_write(x)}
        self.counters: set[Atom] = {CHUNK, WORKER, *(x.counter for x in inside if isinstance(x, Loop))}
        self.steps = estimate(statement.stop) if isinstance(statement, Loop) else 1
        self.saves_memory = isinstance(statement, Kernel) and statement.threads is not THREADS
        self.packed: dict[_Operand, Buffer] = {}

    def leaves_alone(self, buffer: Buffer, sizes: Sequence[Size]) -> bool:
        return buffer not in self.written and not _mention(sizes, self.counters)


def share_panels(tree: Loops, context: Context) -> Loops:
    target, statements = context.target, list(loops.walk(tree.body))
    if target.has_blas or not any(isinstance(x, Matmul) for x in statements):
        return tree
    run_time = {x.symbol for x in statements if isinstance(x, loops.Bind)}
    numbers = itertools.count()

    def rebuilt(body: Sequence[Statement], regions: list[_Region], in_kernel: bool) -> Iterator[Statement]:
        for x in body:
            if isinstance(x, Matmul):
                yield from _with_shared_panels(x, regions, run_time, target.heuristics)
            elif not isinstance(x, Kernel | Loop | When | Scope) or not any(
                isinstance(part, Matmul) for part in loops.walk(x.body)
            ):
                yield x
            elif in_kernel or isinstance(x, When | Scope):
                yield replace(x, body=tuple(rebuilt(x.body, regions, in_kernel)))
            else:
                region = _Region(x)
                inside = tuple(rebuilt(x.body, [region, *regions], isinstance(x, Kernel)))
                for operand, panels in region.packed.items():
                    yield _packing_kernel(f"panels{next(numbers)}", operand, panels, target.heuristics)
                yield replace(x, body=inside)

    return replace(tree, body=tuple(rebuilt(tree.body, [], False)))


def _with_shared_panels(
    matmul: Matmul, regions: Sequence[_Region], run_time: Set[Atom], limits: Heuristics
) -> list[Statement]:
    """`regions` enclose the call, innermost first. The outermost that can takes the packing."""
    block, right, width = matmul.block, matmul.right, matmul.microkernel.columns
    if block is None or (right.row_stride, right.column_stride) == (width, 1):
        return [matmul]
    whole = replace(right, offset=right.offset - block.first_column * right.column_stride)
    sizes = whole.offset, right.row_stride, right.column_stride, block.rows, block.columns, block.depth
    around = list(itertools.takewhile(lambda region: region.leaves_alone(right.buffer, sizes), regions))
    if not around or lookups_in(sizes) or _mention([*sizes, right.buffer.size], run_time):
        return [matmul]
    size_in_bytes = block.depth * block.columns * right.buffer.dtype.itemsize
    if isinstance(size_in_bytes, int) and size_in_bytes > limits.max_kept_panel_bytes:
        del around[1:]
    is_kept = len(around) > 1 or around[0].saves_memory
    is_small = _is_positive(
        (limits.max_kept_panel_bytes if is_kept else limits.max_panel_bytes) + 1 - size_in_bytes
    )
    pays = is_small * _is_reused(matmul, block, math.prod(region.steps for region in around), limits)
    if pays == 0:
        return [matmul]
    operand = _Operand(whole, block.depth, block.columns, width, pays)
    columns, height = round_up(block.columns, width), operand.height
    size = pays * ceiling(block.depth, PANEL_DEPTH) * height * columns
    panels = Buffer(f"{right.buffer.name}_panels", right.buffer.dtype, size)
    panels = around[-1].packed.setdefault(operand, panels)
    packed = replace(
        matmul, right=Matrix(panels, block.first_column * height, columns, height), is_packed=True
    )
    if pays == 1:
        return [packed]
    return [Loop(Symbol("if_packed"), 0, pays, (packed,)), Loop(Symbol("otherwise"), pays, 1, (matmul,))]


def _is_positive(size: Size) -> Size:
    return minimum(maximum(size, 0), 1)


def _is_reused(matmul: Matmul, block: Block, steps: int, limits: Heuristics) -> Size:
    """1 if enough rows read the right operand in that many steps to repay packing it, and otherwise 0."""
    # With the right operand packed, the microkernel has room to copy a transposed left one.
    fewest_calls = 2 if matmul.left.row_stride == 1 else limits.min_panel_reuse
    fewest_rows = -(-limits.min_panel_work // max(steps * estimate(block.depth * block.columns), 1))
    if steps < fewest_calls:
        if block.height == block.rows:
            return 0
        fewest_rows = max(fewest_rows, (fewest_calls - 1) * estimate(block.height) + 1)
    if estimate(block.rows) * limits.max_unplanned_rows < fewest_rows:
        return 0
    return _is_positive(block.rows + 1 - fewest_rows)


def _packing_kernel(name: str, operand: _Operand, panels: Buffer, limits: Heuristics) -> Kernel:
    matrix, depth, columns, width, pays = operand
    piece, piece_columns = Symbol("piece"), _PIECE_STRIPS * width
    across = ceiling(columns, piece_columns)
    pieces = pays * ceiling(depth, PANEL_DEPTH) * across
    top, left = piece // across * PANEL_DEPTH, piece % across * piece_columns
    pack = loops.Pack(
        Address(panels, top * round_up(columns, width) + left * operand.height),
        operand.height,
        replace(matrix, offset=matrix.offset + top * matrix.row_stride + left * matrix.column_stride),
        (minimum(depth - top, PANEL_DEPTH), minimum(columns - left, piece_columns)),
        width,
    )
    each = maximum(ceiling(pieces, limits.max_chunks), 1)
    chunks = ceiling(pieces, each)
    first = 0 if chunks == 1 else CHUNK * each
    return Kernel(name, (Loop(piece, first, minimum(first + each, pieces), (pack,)),), chunks)


def _mention(sizes: Sequence[Size], these: Set[Atom]) -> bool:
    return any(not these.isdisjoint(atoms(size)) for size in sizes)


def _may_write(statement: Statement) -> Iterator[Buffer]:
    match statement:
        case loops.Store() | loops.Sort() | loops.Reserve():
            yield statement.buffer
        case Matmul() | loops.Transpose():
            yield statement.result.buffer
        case loops.Call():
            yield from (buffer for buffer, _, _ in statement.arrays)
        case loops.NativeCall():
            yield from (x.buffer for x in statement.arguments if isinstance(x, Address))
