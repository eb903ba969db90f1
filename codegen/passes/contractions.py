"""Recognising the sums that are matmuls, and choosing a microkernel for each."""

import math
from dataclasses import replace

from symgraph_codegen.dtypes import DType
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.loops import Microkernel
from symgraph_codegen.ir.sizes import (
    Index,
    Size,
    estimate,
    flatten,
    free_in,
    lookups_in,
    round_up,
    stride,
    volume,
)
from symgraph_codegen.ir.stages import Stage
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import elements, is_short, is_thin, lane_use, multiply_add_cycles
from symgraph_codegen.passes.dataflow import Contraction, Dataflow
from symgraph_codegen.passes.placement import in_memory_order
from symgraph_codegen.target import Target

_FUSION_BIAS = 1.2  # in favour of a plain reduction, which shares a nest and needs no routine
_STALLED = 1.5  # how much slower than its limit a loop with few independent sums runs
_STREAMING_CYCLES = 3  # to pass a vector through scratch, and to lose what its readers would have shared
_TRANSPOSING_CYCLES = 2.5  # for each vector of a right operand that is packed from columns
_EDGE_CYCLES = 6  # to store the ragged end of a row
_CALL_ROWS = 5  # a call of the microkernel costs as much as this many more rows
_STRAGGLING = 0.125  # the share of a block by which threads typically finish apart


@each_body
def match_contractions(flow: Dataflow, target: Target) -> Dataflow:
    """Find the matmuls that are large and wide enough for the microkernel. The rest stay reductions."""
    found = {}
    for stage, definition in flow.definitions.items():
        contraction = _match(definition, target.heuristics) if definition.combine == "add" else None
        if contraction and _is_stack_of_small(contraction, definition, target):
            continue
        if contraction and _suits_microkernel(contraction, definition, flow, target):
            found[stage] = contraction
    return replace(flow, contractions=found)


def _match(stage: Stage, heuristics: Heuristics) -> Contraction | None:
    """The roles of the loops, if the stage sums a product of two strided matrices."""
    body = stage.body
    assert body is not None
    if body.op != "mul" or not body.is_float or not all(x.op == "load" and not x.children for x in body.args):
        return None
    loops, result = in_memory_order(stage, {}, heuristics), flatten(stage.at, stage.shape)
    columns = next((loop for loop in loops if stride(result, loop) == 1), None)
    if columns is None or lookups_in([result]):
        return None
    left, right = body.args if columns in body.args[1].free else body.args[::-1]
    offsets = [result, *(flatten(load.at, load.source.shape) for load in (left, right))]

    def moving(*moves: bool) -> list[Index]:
        """The loops that move exactly these of the result, the left operand and the right one."""
        steps = {loop: [stride(offset, loop) for offset in offsets] for loop in stage.loops}
        return [loop for loop, s in steps.items() if None not in s and tuple(x != 0 for x in s) == moves]

    def longest(candidates: list[Index]) -> Index:
        return max((x for x in reversed(loops) if x in candidates), key=lambda loop: estimate(loop.extent))

    def taken_with(chosen: Index, candidates: list[Index]) -> tuple[Index, ...]:
        innermost = [x for x in reversed(candidates) if x is not chosen][: heuristics.max_matmul_levels - 1]
        return tuple(x for x in candidates if x is chosen or x in innermost)

    # The rows of a scatter must not overlap, since the microkernel adds to several at once.
    all_rows = [x for x in moving(True, True, False) if x in stage.at or columns in stage.at]
    all_depths = moving(False, True, True)
    is_strided = stride(offsets[1], columns) == 0 and stride(offsets[2], columns) not in (None, 0)
    if not (all_rows and all_depths and is_strided):
        return None
    rows, depth = longest(all_rows), longest(all_depths)
    if any(len(free_in(position).intersection(all_rows)) > 1 for position in stage.at):
        all_rows = [rows]
    return Contraction(
        rows, columns, depth, left, right, taken_with(rows, all_rows), taken_with(depth, all_depths)
    )


def _is_stack_of_small(contraction: Contraction, stage: Stage, target: Target) -> bool:
    """Whether plain loops over a stack of matrices beat a call of the microkernel for each of them."""
    inside = (*contraction.row_loops, contraction.columns, *contraction.depth_loops)
    stack = [estimate(x.extent) for x in stage.loops if x in stage.at and x not in inside]
    if not target.vectorizes or len(inside) > 3 or is_thin(max(stack, default=1), stage.dtype, target):
        return False
    processor, lanes = target.processor, target.lanes(stage.dtype)
    rows, columns, depth = (estimate(loop.extent) for loop in contraction.loops)
    # Across the stack, each multiply-add loads both operands, and each element is transposed once.
    across = rows * columns * depth / lanes * 2 / processor.loads
    across += (rows * depth + depth * columns + rows * columns) * processor.insertion
    is_small = max(columns, depth) <= 4 * lanes
    # Along a row of a few vectors, which are interleaved, each element of the left operand is loaded once.
    along = rows * depth * (-(-columns // lanes) + 2) / processor.loads if is_small else math.inf
    tile = microkernel_for(stage.dtype, rows, columns, target)
    padded = round_up(rows, tile.short_rows) * round_up(columns, tile.columns) * depth
    assert isinstance(padded, int)
    packing = depth * columns * processor.insertion
    return min(across, along) < target.heuristics.matmul_call_cycles + packing + multiply_add_cycles(
        padded, stage.dtype, target
    )


def _suits_microkernel(contraction: Contraction, stage: Stage, flow: Dataflow, target: Target) -> bool:
    heuristics = target.heuristics
    least = heuristics.min_matmul_work
    if flow.body.is_step and len(stage.loops) == 3:
        least = min(least, heuristics.min_step_matmul_work)
    if elements(loop.extent for loop in stage.loops) < least:
        return False
    rows, columns = estimate(contraction.rows.extent), estimate(contraction.columns.extent)
    if len(stage.loops) > heuristics.max_plain_loops:
        return columns > heuristics.narrow_matmul
    # A plain reduction could compute these in its own nest, and would not have to store them.
    expanding = [x for x in contraction.operands if x in flow.expanding]
    if len(stage.loops) > 3 or not target.vectorizes:
        return min(rows, columns) > (heuristics.short_loop if expanding else heuristics.narrow_matmul)
    streaming = _STREAMING_CYCLES * sum(elements(x.shape) for x in expanding) / target.lanes(stage.dtype)
    return _FUSION_BIAS * _microkernel_cycles(contraction, target) + streaming < _plain_cycles(
        contraction, target
    )


def _microkernel_cycles(contraction: Contraction, target: Target) -> float:
    """The time of a matmul of three loops, as calls of the microkernel."""
    processor, dtype, right = target.processor, contraction.left.dtype, contraction.right
    rows, columns, depth = (estimate(loop.extent) for loop in contraction.loops)
    tile = microkernel_for(dtype, rows, columns, target)
    step = multiply_add_cycles(tile.rows * tile.columns, dtype, target)
    tiles = -(-rows // tile.rows) * -(-columns // tile.columns)
    cycles = tiles * depth * max(step, _STALLED * processor.latency)
    if stride(flatten(right.at, right.source.shape), contraction.columns) != 1:
        cycles += _TRANSPOSING_CYCLES * depth * columns / target.lanes(dtype)
    edges = rows * _EDGE_CYCLES if columns % tile.columns and not target.free_masks else 0
    return target.heuristics.matmul_call_cycles + cycles + edges


def _plain_cycles(contraction: Contraction, target: Target) -> float:
    """The time of a matmul of three loops, as a reduction with vectors along its larger operand."""
    processor, dtype, depth = target.processor, contraction.left.dtype, contraction.depth
    thin, wide = sorted(contraction.loops[:2], key=lambda loop: estimate(loop.extent))
    large = contraction.left if wide is contraction.rows else contraction.right
    is_along_depth = stride(flatten(large.at, large.source.shape), depth) == 1
    vectors = elements([wide.extent, depth.extent]) / target.lanes(dtype)
    vectors /= lane_use((depth if is_along_depth else wide).extent, dtype, target)
    # Unrolled, the thin side shares each vector, and its sums do not wait for each other.
    is_unrolled = is_short(thin.extent, target.heuristics) and not is_short(wide.extent, target.heuristics)
    each = _STALLED / processor.multiply_adds if is_unrolled else processor.latency / _STALLED
    if is_unrolled and 2 * estimate(thin.extent) + 4 > target.registers:  # two vectors of each sum spill
        each *= _STALLED
    totals = elements([wide.extent, thin.extent]) * processor.latency / _STALLED if is_along_depth else 0
    return vectors * (1 + each * estimate(thin.extent)) + totals


def microkernel_for(dtype: DType, rows: Size, columns: Size, target: Target) -> Microkernel:
    """The register tile that fits the target and wastes least on these extents."""
    lanes = target.vector_bytes // dtype.itemsize
    shapes = [(6, 4), (8, 3), (8, 2), (8, 1)] if target.registers == 32 else [(6, 2), (4, 3), (8, 1)]

    def time(shape: tuple[int, int]) -> float:
        height, vectors = shape
        step = math.gcd(height, Microkernel(dtype, height, lanes).short_rows)
        tiles = -(-estimate(rows) // step) * step / height * -(-estimate(columns) // (vectors * lanes))
        tiles *= 1 if shape == shapes[0] else target.heuristics.rare_tile_penalty
        return tiles * (height * vectors + target.heuristics.microkernel_load_cost * (height + vectors))

    height, vectors = min(shapes, key=time)
    # Two rows then share their last vector. With AVX-512, merging them would cost as much as that saves.
    if vectors == 3 and target.vector_bytes == 32 and isinstance(columns, int) and columns <= 2.5 * lanes:
        return Microkernel(dtype, height, 5 * lanes // 2)
    return Microkernel(dtype, height, vectors * lanes)


def matmul_block(contraction: Contraction, divided: Index, target: Target) -> int:
    """How many iterations of the divided loop one call of the microkernel should cover."""
    heuristics, columns = target.heuristics, contraction.columns
    if divided is columns:
        rows = volume(loop.extent for loop in contraction.row_loops)
        tile = microkernel_for(contraction.left.dtype, rows, columns.extent, target)
        is_convolution = len(contraction.row_loops) > 1  # whose packed filters are then a panel already
        return tile.columns if is_convolution else _balanced_block(columns.extent, tile.columns, heuristics)
    axis = next((x for x in (contraction.row_loops, contraction.depth_loops) if divided in x), None)
    if axis is None:
        return 1
    if each := [loop.extent for loop in axis if loop is not divided]:
        most = estimate(divided.extent) // heuristics.min_batch_items
        return max(min(-(-heuristics.nested_block_rows // max(elements(each), 1)), most), 1)
    return _balanced_block(divided.extent, 2, heuristics)


def _balanced_block(extent: Size, multiple: int, heuristics: Heuristics) -> int:
    """The length of block with which two threads would finish soonest.

    Each call packs or loads the other operand again, which a long block amortises. But one thread may end
    with a block more than the other.
    """
    length = max(estimate(extent), 1)
    longest = heuristics.max_matmul_block if isinstance(extent, int) else heuristics.symbolic_matmul_block

    def time(block: int) -> float:
        whole, rest = divmod(length, block)
        each = block + _CALL_ROWS + (block % 8 > 0)  # a loop along the block then ends in part of a vector
        last = each if whole % 2 else rest and rest + _CALL_ROWS
        return whole // 2 * each + last + _STRAGGLING * block

    shortest = -(-heuristics.min_matmul_block_rows // multiple) * multiple
    return min(range(shortest, max(longest, shortest) + 1, multiple), key=time)
