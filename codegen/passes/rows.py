"""Choosing each task's rows: the loop that is divided into chunks for threads and blocks for the cache.

Streaming is decided here too, since a stage can be streamed only along the rows of its readers.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import Expr, Rewriter
from symgraph_codegen.ir.sizes import Index, Size, estimate
from symgraph_codegen.ir.stages import Stage
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import elements, long_loops
from symgraph_codegen.passes.dataflow import Contraction, Shapes, stack_shapes
from symgraph_codegen.passes.tasks import Task, TaskList
from symgraph_codegen.target import Target


@each_body
def choose_rows(given: TaskList, target: Target) -> TaskList:
    streamable = {task.stage for task in given.tasks if task.is_streamable}
    packed = {task.stage for task in given.tasks if task.is_packed}
    stacks = stack_shapes({task.stage: task.contraction for task in given.tasks if task.contraction})
    tasks: list[Task] = []  # readers first
    readers: dict[Stage, list[int]] = defaultdict(list)  # the positions in `tasks` of each one's readers
    for task in reversed(given.tasks):
        sources = [load for load in task.loads if load.source in streamable] if streamable else []
        streams = _streams(task, [tasks[n] for n in readers[task.stage]]) if task.is_streamable else {}
        if len(streams) > 1:
            for n in readers[task.stage]:
                redirect = partial(_from_stream, task.stage, streams, tasks[n].row)
                tasks[n] = tasks[n].rewritten(Rewriter(on_load=redirect))
        steering = [load for load in sources if load.source not in packed]
        for version in streams.values() or [_with_own_row(task, steering, stacks, target.heuristics)]:
            for source in dict.fromkeys(load.source for load in sources):
                readers[source].append(len(tasks))
            tasks.append(version)
    tasks = _following_sources(tasks[::-1], target)
    batch = _recurrent_batch(tasks, target.heuristics) if given.body.is_step else None
    if batch is not None:
        tasks = [
            replace(x, row=x.contraction.rows) if x.contraction and len(x.loops) == 3 else x for x in tasks
        ]
    elif given.body.is_step:
        batch = _divided_rows(tasks, target.heuristics)
        if not any(task.is_streamed for task in tasks):
            tasks = [replace(x, row=_row_in_step(x, batch, target.heuristics)) for x in tasks]
    return replace(given, tasks=tuple(tasks), batch=batch)


def _following_sources(tasks: Sequence[Task], target: Target) -> list[Task]:
    """Give a reduction the rows of a temporary that overflows the cache, so that one kernel can hold both."""
    makers: dict[Stage, Task] = {}
    of_matmuls: set[Stage] = set()  # their results, and their epilogues
    followers = []
    for task in tasks:
        sources = [(makers[load.source], load) for load in task.loads if load.source in makers]
        is_plain = not (task.base or task.fold or task.is_streamed or any(x.is_streamed for x, _ in sources))
        # A matmul's own loops were chosen with its operands in mind. A loop over a stack of them was not.
        is_matmul_loop = (x := task.contraction) and task.row in (*x.row_loops, x.columns, *x.depth_loops)
        if task.combine and is_plain and not is_matmul_loop:
            rows = [row for maker, load in sources if (row := _row_to_follow(task, maker, load, target))]
            task = replace(task, row=rows[0]) if rows and task.row not in rows else task
        # An elementwise task joins the matmul that it reads, whatever rows it would have had alone.
        alike = (x for x, _ in sources if x.stage.shape == task.stage.shape and x.stage in of_matmuls)
        if task.contraction:
            of_matmuls.add(task.stage)
        if task.writes and not task.is_commit:
            makers[task.stage] = task
            if not task.combine and (maker := next(alike, None)) and maker.row_axis is not None:
                of_matmuls.add(task.stage)
                if isinstance(shared := task.writes[0].at[maker.row_axis], Index):
                    makers[task.stage] = replace(task, row=shared)
        followers.append(task)
    return followers


def _row_to_follow(task: Task, maker: Task, load: Expr, target: Target) -> Index | None:
    size, heuristics = elements(load.source.shape), target.heuristics
    if maker.row_axis is None or size * load.dtype.itemsize <= target.processor.caches[1].size:
        return None
    row = load.at[maker.row_axis]
    if not isinstance(row, Index) or row.extent != load.source.shape[maker.row_axis]:
        return None
    has_small_partials = (
        elements(task.stage.shape) * heuristics.max_chunks * heuristics.partial_result_factor <= size
    )
    return row if row in task.writes[0].at or has_small_partials else None


def _with_own_row(task: Task, streamable: Sequence[Expr], stacks: Shapes, heuristics: Heuristics) -> Task:
    """A task that is not streamed, with its row. `streamable` holds its loads of stages that could be."""
    if task.stage.region is not None:
        return task
    row = (
        _row_for_streaming(task, streamable[0], stacks, heuristics)
        if streamable and task.base is None
        else None
    )
    reason = "its readers do not take it row by row" if task.is_streamable else task.reason
    return replace(task, row=row or default_row(task, heuristics), reason=reason)


def default_row(task: Task, heuristics: Heuristics) -> Index | None:
    at = task.writes[0].at
    if task.base is not None:
        # Threads must not scatter to one element, so only a loop that is an axis of the result will do.
        preferred = [_matmul_row(task, task.contraction, heuristics)] if task.contraction else []
        return next((loop for loop in (*preferred, *task.loops[:1]) if loop in at), None)
    if task.contraction:
        return _matmul_row(task, task.contraction, heuristics)
    divisible = [loop for loop in task.loops if loop is not task.along]
    candidates = long_loops(divisible, heuristics) or divisible
    if not candidates:
        return None
    first = candidates[0]
    if first in at or estimate(first.extent) > heuristics.few_rows:
        return first
    return next((x for x in candidates if x in at and estimate(x.extent) >= heuristics.many_rows), first)


def _matmul_row(task: Task, contraction: Contraction, heuristics: Heuristics) -> Index:
    def is_long(loop: Index) -> bool:
        return estimate(loop.extent) >= heuristics.min_batch_items

    inside = (*contraction.row_loops, contraction.columns, *contraction.depth_loops)
    if batches := [loop for loop in task.loops if loop not in inside and is_long(loop)]:
        return min(batches, key=lambda loop: loop not in task.writes[0].at)
    rows, depth = (
        elements(x.extent for x in axis) for axis in (contraction.row_loops, contraction.depth_loops)
    )
    columns = estimate(contraction.columns.extent)
    if len(inside) == 3:
        # Each part of the depth has a partial result, which must cost far less traffic than its operands.
        operands = heuristics.depth_per_partial * (rows + columns)
        is_cheap = heuristics.min_operand_traffic * rows * columns <= operands
        has_small_result = is_cheap and depth >= 2 * max(rows, columns, heuristics.depth_per_partial)
        has_few_rows = rows <= min(heuristics.few_rows, columns // 2)
        # With a small batch, dividing the columns needs no partial results, and keeps the epilogue.
        has_small_result &= rows > 2 * heuristics.min_matmul_block_rows or columns < heuristics.many_columns
    else:  # The windows of a convolution overlap, so its left operand is far smaller than rows times depth.
        is_narrow = columns < heuristics.many_columns or depth >= heuristics.depth_per_column * columns
        has_small_result = is_narrow and depth >= max(rows, heuristics.long_depth)
        has_few_rows = rows <= columns
    if has_small_result:
        return next(filter(is_long, contraction.depth_loops), contraction.depth)
    # With few rows, each thread should read only its own columns of the large right operand.
    if has_few_rows and columns >= heuristics.many_columns:
        return contraction.columns
    return next(filter(is_long, contraction.row_loops), contraction.rows)


def _row_for_streaming(reader: Task, load: Expr, stacks: Shapes, heuristics: Heuristics) -> Index | None:
    """The reader's loop along the slowest axis of the streamable stage that `load` reads."""
    read = elements(loop.extent for loop in load.free)
    if read * heuristics.expansion_factor < elements(load.source.shape):
        return None  # it reads a small part, such as the last row, and every block would compute the rest
    if reader.contraction and 2 * elements(load.source.shape) <= elements(reader.stage.shape):
        return None  # storing it costs little beside the result, which keeps the rows that suit it
    loops = long_loops((loop for loop in reader.loops if loop is not reader.along), heuristics)
    # A short outer batch will do too, if a whole item fits in scratch.
    if len(loops) > 1 and (batch := reader.loops[0]) not in (*loops, reader.along):
        item = elements(sorted(estimate(loop.extent) for loop in loops)[-2:])
        if estimate(batch.extent) >= heuristics.min_batch_items and item <= heuristics.max_item_elements:
            loops = [batch, *loops]
    # A large matrix of a stack is divided itself. The kernel then takes the stack an item at a time.
    if load.source.shape in stacks and elements(load.source.shape[-2:]) > heuristics.max_item_elements:
        loops = [loop for loop in loops if loop in load.at[-2:]] or loops
    # Dividing a matmul's depth gives each chunk a whole result, which must be far smaller than the stream.
    most = min(
        elements(load.source.shape) // heuristics.partial_result_factor, heuristics.max_partial_elements
    )
    if reader.contraction and elements(reader.stage.shape) > most:
        loops = [loop for loop in loops if loop is not reader.contraction.depth]
    return min((loop for loop in loops if loop in load.at), key=load.at.index, default=None)


def _streams(task: Task, readers: Sequence[Task]) -> dict[int, Task]:
    """A streamed copy of the task for each axis that a reader divides, or none if it must be stored."""
    axes = {_axis_of(load, x.row) for x in readers for load in x.loads if load.source is task.stage}
    rows = {axis: loop for axis, at in enumerate(task.writes[0].at) for loop in task.loops if loop is at}
    if not axes <= rows.keys():
        return {}
    wanted = [axis for axis in rows if axis in axes]
    stages = {axis: task.stage if axis == wanted[0] else replace(task.stage) for axis in wanted}
    return {axis: replace(task, stage=x, row=rows[axis], is_streamed=True) for axis, x in stages.items()}


def _axis_of(load: Expr, row: Index | None) -> int | None:
    matches = (axis for axis, at in enumerate(load.at) if at is row and load.source.shape[axis] == row.extent)
    return next(matches, None)


def _from_stream(stage: Stage, streams: Mapping[int, Task], row: Index | None, load: Expr) -> Expr:
    axis = _axis_of(load, row) if load.source is stage else None
    return load if axis is None else streams[axis].stage.load(load.at, *load.args)


def _recurrent_batch(tasks: Sequence[Task], heuristics: Heuristics) -> Size | None:
    """The batch size of a step that should be one kernel, in which each thread keeps its rows of the state.

    Dividing each matmul by its columns would move the whole state between the cores several times a step.
    """
    matmuls = {task: task.contraction for task in tasks if task.contraction and len(task.loops) == 3}
    batches = {x.rows.extent for x in matmuls.values()}
    weights = sum(elements(x.right.source.shape) * x.right.dtype.itemsize for x in matmuls.values())
    if (
        len(batches) != 1
        or estimate(batch := batches.pop()) < heuristics.min_recurrent_batch
        or weights > heuristics.cached_weight_bytes
        or sum(estimate(task.work) for task in matmuls) < heuristics.parallel_work
        or any(task.is_streamed or task.base for task in tasks)
    ):
        return None
    return batch


def _row_in_step(task: Task, batch: Size | None, heuristics: Heuristics) -> Index | None:
    """The task's row, given that a step runs often. Cheap work follows the batch, however short that is."""
    if (matmul := task.contraction) and len(task.loops) == 3 and task.row is matmul.depth:
        # Divided by its columns, it has no partial results, and its weights are packed once for all steps.
        columns = estimate(matmul.columns.extent)
        is_wide = columns >= max(heuristics.many_columns, 2 * estimate(matmul.rows.extent))
        return matmul.columns if is_wide else task.row
    is_cheap = not (task.combine or task.fold) and estimate(task.work) < heuristics.parallel_work
    return task.loops[0] if is_cheap and len(task.loops) == 2 and task.loops[0].extent == batch else task.row


def _divided_rows(tasks: Sequence[Task], heuristics: Heuristics) -> Size | None:
    """The rows of a step's largest task, if threads divide it and it is elementwise or a matmul.

    The step's cheap tasks are then divided alike, or they would pull every thread's rows into one cache.
    """
    largest = max(tasks, key=lambda task: estimate(task.work), default=None)
    if largest is None or largest.row is None or estimate(largest.work) < heuristics.parallel_work:
        return None
    if largest.contraction and len(largest.loops) == 3:
        return largest.contraction.rows.extent
    return None if largest.combine else largest.row.extent
