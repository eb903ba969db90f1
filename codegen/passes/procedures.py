"""A `Procedure` as a kernel: its items are divided among threads, and among lanes if the stack comes last."""

from collections.abc import Mapping

from symgraph_codegen.dtypes import DType
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.loops import CHUNK, THREADS, Buffer, Kernel, Loop, Statement
from symgraph_codegen.ir.procedures import Array, Code, Machine, Memory
from symgraph_codegen.ir.sizes import (
    Index,
    Size,
    Symbol,
    ceiling,
    flatten,
    maximum,
    minimum,
    round_up,
    volume,
)
from symgraph_codegen.ir.stages import Procedure, Stage
from symgraph_codegen.passes.storage import View, thread_blocks
from symgraph_codegen.target import Target

_PADDING = 16  # each thread's scratch is a multiple of this many elements, which keeps it aligned


def _split(procedure: Procedure, stage: Stage) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    """The stage's part of the stack, and the shape of one item."""
    rank, shape = len(procedure.stack), stage.shape
    if procedure.stack_last:
        return shape[len(shape) - rank :], shape[: len(shape) - rank]
    return shape[:rank], shape[rank:]


def _item_shapes(procedure: Procedure) -> list[tuple[Size, ...]]:
    return [_split(procedure, x)[1] for x in (*procedure.inputs, *procedure.results)]


def _parts(procedure: Procedure, heuristics: Heuristics) -> Size:
    return 1 if procedure.stack_last else procedure.algorithm.parts(heuristics, *_item_shapes(procedure))


def total_work(procedure: Procedure) -> Size:
    return volume(procedure.stack) * procedure.algorithm.work(*_item_shapes(procedure))


def item_count(procedure: Procedure, heuristics: Heuristics) -> Size:
    """How many times the algorithm runs: once for each part of each item."""
    return volume(procedure.stack) * _parts(procedure, heuristics)


def item_code(
    procedure: Procedure, number: Size, views: Mapping[Stage, View], machine: Machine
) -> tuple[Statement, ...]:
    """The statements of the run with this number."""
    algorithm, parts = procedure.algorithm, _parts(procedure, machine.heuristics)
    work, item = algorithm.work(*_item_shapes(procedure)), number // parts
    is_literal = all(isinstance(size, int) for shape in _item_shapes(procedure) for size in shape)
    is_tiny = is_literal and isinstance(work, int) and work <= machine.heuristics.max_unrolled_work
    code = Code(machine, is_tiny and algorithm.can_unroll() and parts == 1, number % parts, parts)

    def array(stage: Stage) -> Array:
        (own, shape), view, stack = _split(procedure, stage), views[stage], procedure.stack
        at = [0 if n == 1 else item // volume(stack[axis + 1 :]) % n for axis, n in enumerate(own)]
        position = item if own == stack else flatten(at, own)
        if procedure.stack_last:
            return Array(code, Memory(view.buffer, view.start + position, volume(own)), shape)
        return Array(code, Memory(view.buffer, view.start + position * volume(shape)), shape)

    inputs, results = ([array(x) for x in stages] for stages in (procedure.inputs, procedure.results))
    if code.is_unrolled or machine.stack_lanes == 1:
        algorithm.write(code, *inputs, *results)
        return code.statements()
    # An item's elements lie a whole stack apart, often in one set of the cache. So loops work on copies.
    copies = [code.array("own", x.dtype, *x.shape) for x in (*inputs, *results)]
    for own, x in zip(copies, inputs, strict=False):
        _copy(code, own, x)
    algorithm.write(code, *copies)
    for own, x in zip(copies[len(inputs) :], results, strict=True):
        _copy(code, x, own)
    return code.statements()


def _copy(code: Code, target: Array, source: Array) -> None:
    flat_target, flat_source = (Array(code, x.memory, [volume(x.shape)]) for x in (target, source))
    for i in code.range(0, flat_target.shape[0]):
        flat_target[i] = flat_source[i]


def procedure_kernel(
    name: str, procedure: Procedure, views: Mapping[Stage, View], target: Target, is_step: bool, polls: bool
) -> Kernel:
    heuristics, work = target.heuristics, total_work(procedure)
    count = item_count(procedure, heuristics)
    vector_bytes = target.vector_bytes if target.vectorizes else 0
    widest = max(x.dtype.itemsize for x in (*procedure.inputs, *procedure.results))
    lanes = max(vector_bytes // widest, 1) if procedure.stack_last and count != 1 else 1
    each = maximum(work // maximum(count, 1), 1)
    fewest = ceiling(max(heuristics.parallel_work // 2, 1), each)
    length = round_up(maximum(ceiling(count, heuristics.max_chunks), fewest), lanes)
    chunks = 1 if count == 1 else ceiling(count, length)
    first, item = Symbol("first"), Index(5, count)
    lane = item - first if lanes > 1 else 0

    def allocate(buffer: str, dtype: DType, size: Size) -> Memory:
        if chunks == 1:
            return Memory(Buffer(buffer, dtype, size * lanes), lane, lanes)
        room = round_up(size * lanes, _PADDING)
        blocks, start = thread_blocks(buffer, dtype, room, THREADS, heuristics.thread_gap_bytes)
        return Memory(blocks, start + lane, lanes)

    has_routines, item_vector_bytes = (
        target.has_lapack and not procedure.stack_last,
        vector_bytes if lanes == 1 else 0,
    )
    machine = Machine(heuristics, allocate, item_vector_bytes, lanes, has_routines, target.is_standalone)
    body = item_code(procedure, 0 if count == 1 else item if lanes > 1 else first, views, machine)
    inline = is_step and chunks == 1 and isinstance(work, int) and work < heuristics.parallel_work
    if count != 1:
        start = 0 if chunks == 1 else CHUNK * length
        stop = count if chunks == 1 else minimum(start + length, count)
        if lanes > 1:
            end = first + lanes if count % lanes == 0 else minimum(first + lanes, count)
            body = (Loop(item, first, end, body, lanes, lanes),)
        strip, items = Symbol("strip"), maximum(heuristics.strip_work // (each * lanes), 1) * lanes
        if polls and not (isinstance(work, int) and work <= heuristics.polled_work):
            inner = Loop(first, strip, minimum(strip + items, stop), body, lanes)
            body = (Loop(strip, start, stop, (loops.Poll(each * items), inner), items),)
        else:
            body = (Loop(first, start, stop, body, lanes),)
    return Kernel(name, body, chunks, False, inline, (procedure.results[0].origin,), work)
