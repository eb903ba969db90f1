"""Tiling a group's rows into chunks for the threads, and each chunk into blocks for the cache.

A reduction across the rows keeps a partial result for each chunk. Chunks depend on sizes alone and their
partial results are combined in order, so the thread count never changes a bit of the result.
"""

import math
from collections import defaultdict
from dataclasses import replace

from symgraph_codegen.dtypes import FLOAT32, FLOAT64, SAFE_ADDITIONS, DType
from symgraph_codegen.ir.loops import (
    CHUNK,
    THREADS,
    Buffer,
    Loop,
    Matmul,
    Poll,
    Scope,
    Statement,
    read,
    walk,
)
from symgraph_codegen.ir.sizes import (
    Index,
    Size,
    Symbol,
    ceiling,
    estimate,
    index,
    indices,
    maximum,
    minimum,
    round_up,
    volume,
)
from symgraph_codegen.ir.stages import Stage, identity, loops_of
from symgraph_codegen.passes.contractions import matmul_block
from symgraph_codegen.passes.cost import elements
from symgraph_codegen.passes.fusion import StorageClass
from symgraph_codegen.passes.items import Items
from symgraph_codegen.passes.scratch import scratch_owners
from symgraph_codegen.passes.storage import View, thread_blocks
from symgraph_codegen.passes.tasks import Task
from symgraph_codegen.passes.vectorize import Range, Sink, fits_float32, simple_nest
from symgraph_codegen.target import CACHE_LINE, Target

_PART_MULTIPLE = 32  # whole vectors and whole cache lines


def padded(count: Size, dtype: DType) -> Size:
    """`count` rounded up to whole cache lines, which avoids false sharing between threads."""
    return round_up(count, CACHE_LINE // dtype.itemsize)


class Tiling:
    """The loops around one group's nests. It collects the code that starts and finishes partial results."""

    def __init__(self, items: Items, rows: Size, target: Target, is_step: bool) -> None:
        self.rows, self.target, self.heuristics, self.is_step = rows, target, target.heuristics, is_step
        self.items, tasks = items, items.group.tasks
        self.has_streams = any(task.is_streamed and not task.is_packed for task in tasks)
        self.owners = scratch_owners(items, lambda task: self._scratch_shape(task, 1), self._may_be_padded)
        self.scratch_buffers: dict[Stage, Buffer] = {}
        self.threads = self._threads(tasks)
        self.work: Size = sum(task.work for task in tasks)
        self.row_work = maximum(self.work // maximum(rows, 1), 1)
        self.first_row, self.block = Symbol("block"), self._block_rows(tasks)
        self.chunk_rows, most_chunks = self._chunk_rows(tasks)
        self.chunks = ceiling(rows, self.chunk_rows)
        self.partial_count = minimum(
            self.chunks, most_chunks
        )  # the same number, in a form that shows its limit
        self.each_chunk = Index(5, self.chunks)
        self.chunk_start: list[Statement] = []
        self.overwritten: set[Buffer] = set()  # partial results that a chunk's first block must start
        self.span_start: list[Statement] = []
        self.span_end: list[Statement] = []
        self.totals: dict[tuple[Index, ...], list[Sink]] = defaultdict(list)
        self.endings: list[Statement] = []  # these merge the chunks' states of folds

    def _block_rows(self, tasks: list[Task]) -> Size:
        matmuls = [matmul_block(x.contraction, x.row, self.target) for x in tasks if x.contraction and x.row]
        block = self._within_scratch(max(matmuls), tasks) if matmuls else self._cached_rows(tasks)
        if isinstance(block, int) and isinstance(self.rows, int):
            return max(1, min(block, self.rows))
        if any(task.along is not None for task in tasks):  # its rows may be few and very long
            return maximum(minimum(block, self.rows), 1)
        return block

    def _within_scratch(self, block: int, tasks: list[Task]) -> Size:
        """Fewer rows than a matmul would like, if its streams are so wide that they take much memory."""
        fewest = self.heuristics.min_matmul_block_rows
        if not self.has_streams or block <= fewest:
            return block
        multiples = self.heuristics.max_block_bytes // fewest // maximum(self._row_bytes(tasks), 1)
        return minimum(block, maximum(multiples, 1) * fewest)

    def _threads(self, tasks: list[Task]) -> Size:
        """Fewer than there are, if even the smallest blocks of a streamed matmul would take much memory."""
        streams, limits = [x for x in tasks if x.is_streamed and x.contraction], self.heuristics
        each = limits.min_matmul_block_rows * self._row_bytes(tasks)
        if not streams or estimate(each) < limits.max_streamed_bytes // limits.max_chunks:
            return THREADS
        task = streams[0]
        whole = self.rows * volume(self._scratch_shape(task, 1)) * task.stage.dtype.itemsize
        budget = maximum(whole // limits.min_streaming_saving, limits.max_streamed_bytes)
        return minimum(THREADS, maximum(budget // maximum(each, 1), limits.min_streaming_threads))

    def _row_bytes(self, tasks: list[Task]) -> Size:
        """The scratch that each row of a block takes."""
        kept = [task for task in tasks if self.owners.get(task.stage) is task.stage]
        return sum(volume(self._scratch_shape(x, 1)) * x.stage.dtype.itemsize for x in kept)

    def _cached_rows(self, tasks: list[Task]) -> Size:
        """As many rows as stay in the cache, rounded down to a power of two where that is known."""
        widths = (volume(maximum(x.extent, 1) for x in t.loops if x is not t.row) for t in tasks)
        widest = max(widths, key=estimate)
        fewest = 1
        if turned := [task for task in tasks if len(task.loops) > 1 and task.row is task.loops[-1]]:
            is_far = any(map(self._walks_memory_by_row, turned))
            fewest = (
                self.heuristics.min_contiguous_rows
                if is_far
                else 2 * self.target.lanes(turned[0].stage.dtype)
            )
        elif any(task.row in task.transposed_loops(self.heuristics) for task in tasks):
            fewest = self.heuristics.min_transposed_rows
        elif any(map(self._sums_only_rows, tasks)):
            fewest = self.heuristics.min_summed_rows
        block = self.heuristics.block_elements // widest
        if (
            isinstance(block, int)
            and isinstance(self.row_work, int)
            and block > self.heuristics.min_short_rows
        ):
            # Short rows may still be costly, or pass many values between nests.
            shared = self.heuristics.parallel_work // self.row_work
            cached = self.target.processor.caches[0].size // max(estimate(self._row_bytes(tasks)), 1)
            block = min(block, max(min(shared, cached), self.heuristics.min_short_rows))
        block = maximum(block, fewest)
        if not isinstance(block, int):
            return block
        block = 1 << block.bit_length() - 1
        if fewest == 1 and isinstance(self.rows, int) and block < self.rows < self.heuristics.few_uneven_rows:
            return ceiling(self.rows, round_up(ceiling(self.rows, block), 2))  # 10 + 10 rows, not 16 + 4
        return block

    def _sums_only_rows(self, task: Task) -> bool:
        """Whether its column sums need several rows to stay in registers. An image has pixels enough."""
        others = [x.extent for x in task.loops if x is not task.row and x not in task.writes[0].at]
        is_column_sum = task.row_axis is None and bool(task.stage.shape)
        return is_column_sum and elements(others) < self.heuristics.min_summed_rows**2

    def _walks_memory_by_row(self, task: Task) -> bool:
        """Whether its rows are the columns of an array in memory, so that a short block wastes lines."""
        storage = self.items.group.storage
        accesses = [(task.stage, task.writes[0].at), *((load.source, load.at) for load in task.loads)]
        return any(
            storage.get(stage, StorageClass.MEMORY) is StorageClass.MEMORY and task.row in at[1:]
            for stage, at in accesses
        )

    def _chunk_rows(self, tasks: list[Task]) -> tuple[Size, Size]:
        """The rows of a chunk, and the most chunks that there can be."""
        partials, limits = [task.stage for task in tasks if task.row_axis is None], self.heuristics
        most_chunks: Size = limits.max_chunks
        # Threads keep their rows in their caches from step to step, so less work is worth dividing.
        is_cheap_step = self.is_step and estimate(self.work) < limits.parallel_work
        fewest_rows = ceiling(max(limits.parallel_work // (8 if is_cheap_step else 2), 1), self.row_work)
        if sum(elements(stage.shape) for stage in partials) > limits.small_partials:
            size = sum(FLOAT64.itemsize * volume(stage.shape) for stage in partials)
            most_bytes = limits.max_streamed_partial_bytes if self.has_streams else limits.max_partial_bytes
            most_chunks = minimum(limits.max_partials, maximum(most_bytes // maximum(size, 1), 2))
            sums_matmul = any(task.contraction and task.row_axis is None for task in tasks)
            each = (
                limits.depth_per_partial if sums_matmul and not self.has_streams else limits.rows_per_partial
            )
            worthwhile = minimum(each, ceiling(self.rows, limits.min_partials))
            fewest_rows = maximum(fewest_rows, worthwhile)
        for task in tasks:
            if task.tables:
                most_chunks = minimum(most_chunks, task.tables)
        blocks = ceiling(maximum(ceiling(self.rows, most_chunks), fewest_rows), self.block)
        return blocks * self.block, most_chunks

    @property
    def rows_done(self) -> Size:
        """Those of the current chunk that come before the current block."""
        return 0 if self.chunk_rows == self.block else self.first_row - CHUNK * self.chunk_rows

    def range(self, counter: Index) -> Range:
        """The rows of the current block."""
        stop = self.first_row + self.block
        is_even = self.block == 1 or self.rows % self.block == 0
        multiple = math.gcd(*(x if isinstance(x, int) else 1 for x in (self.block, self.rows)))
        return Range(
            counter, self.first_row, stop if is_even else minimum(stop, self.rows), self.block, multiple
        )

    def scratch(self, task: Task) -> View:
        """Room for one block of the task's result, for each thread."""
        stage, shape = task.stage, self._scratch_shape(task, self.block)
        conflicts = self.block * stage.dtype.itemsize % self.heuristics.conflicting_stride == 0
        if conflicts and self._may_be_padded(task):
            shape = self._scratch_shape(task, self.block + CACHE_LINE // stage.dtype.itemsize)
        corner = self.items.positions[stage] | {task.row_axis: self.first_row}
        buffer, start = self._for_each_thread(f"{stage.name}_block", stage.dtype, volume(shape))
        view = View(self.scratch_buffers.setdefault(self.owners[stage], buffer), shape, 0, task.layout)
        first = view.offset([corner.get(axis, 0) for axis in range(len(shape))])
        return replace(view, start=start - first)

    def _for_each_thread(self, name: str, dtype: DType, count: Size) -> tuple[Buffer, Size]:
        gap = 0 if self.chunks == 1 else self.heuristics.thread_gap_bytes
        return thread_blocks(name, dtype, padded(count, dtype), self.threads, gap)

    def _may_be_padded(self, task: Task) -> bool:
        """Whether its scratch has the rows last, in several lines whose distance is ours to choose."""
        shape = self._scratch_shape(task, 1)
        is_turned = task.row_axis == (task.layout or range(len(shape)))[-1]
        return is_turned and volume(shape) != 1 and task.has_free_layout

    def _scratch_shape(self, task: Task, rows: Size) -> tuple[Size, ...]:
        lengths = dict.fromkeys(self.items.positions[task.stage], 1) | {task.row_axis: rows}
        return tuple(lengths.get(axis, length) for axis, length in enumerate(task.stage.shape))

    @staticmethod
    def partial_layout(task: Task, result: View) -> View:
        """The layout of a partial result follows the loops, so that whole vectors are added to it."""
        at, loops = task.writes[0].at, () if task.contraction else task.loops  # a matmul's is in C order
        order = sorted(range(len(at)), key=lambda axis: loops.index(at[axis]) if at[axis] in loops else -1)
        return View(result.buffer, result.shape, 0, tuple(order))

    def partial(self, task: Task, result: View, additions: Size) -> tuple[Buffer, Size]:
        """Where a reduction across the rows accumulates, if each block adds to an element that many times."""
        assert task.combine is not None
        stage, count = task.stage, volume(task.stage.shape)
        # A scatter's dtype is already wide enough for the terms that an element gets.
        is_float32_sum = task.combine == "add" and stage.dtype == FLOAT32 and not task.is_indexed
        is_wide = is_float32_sum and not fits_float32(additions * ceiling(self.chunk_rows, self.block))
        size, element = padded(count, stage.dtype), index(0, count)
        partials = Buffer(
            f"{stage.name}_partials", FLOAT64 if is_wide else stage.dtype, self.partial_count * size
        )
        own = CHUNK * size + element

        def each_element(sink: Sink) -> Statement:
            return simple_nest([Range.whole(element)], [sink], self.target)

        if task.contraction and additions == 1 and not is_wide:
            self.overwritten.add(partials)  # a pass of zeros would only wait for lines from other cores
        else:
            self.chunk_start.append(each_element(Sink(partials, own, identity(task.combine, partials.dtype))))
        layout, at = self.partial_layout(task, result), indices(stage.shape)
        term = read(partials, self.each_chunk * size + layout.offset(at))
        loops = loops_of(at[axis] for axis in layout.order)
        self.totals[loops].append(Sink(result.buffer, result.offset(at), term, task.combine))
        is_column_sum = additions in (1, self.block) and estimate(count) > self.heuristics.few_accumulators
        if not (is_wide and (task.contraction or is_column_sum)):
            return partials, CHUNK * size
        # Adding in float64 would halve the speed, so add a span of rows in float32 first.
        recent, start = self._for_each_thread(f"{stage.name}_span", stage.dtype, count)
        mine = start + element
        self.span_start.append(each_element(Sink(recent, mine, identity("add", stage.dtype))))
        self.span_end.append(each_element(Sink(partials, own, read(recent, mine), "add", accumulates=True)))
        return recent, start

    def over_chunk(self, body: list[Statement], interruptible: bool) -> list[Statement]:
        """Run `body` on each block of the current chunk."""
        if interruptible and (not isinstance(self.work, int) or self.work > self.heuristics.polled_work):
            work = self.row_work * self.block
            body = [Poll(work), *(self._with_polls(statement, work) for statement in body)]
        start = 0 if self.chunks == 1 else CHUNK * self.chunk_rows
        stop = self.rows if self.chunks == 1 else minimum(start + self.chunk_rows, self.rows)
        if not self.span_start:
            return [*self.chunk_start, Loop(self.first_row, start, stop, tuple(body), self.block)]
        span, length = Symbol("span"), maximum(SAFE_ADDITIONS // self.block, 1) * self.block
        blocks = Loop(self.first_row, span, minimum(span + length, stop), tuple(body), self.block)
        return [
            *self.chunk_start,
            Loop(span, start, stop, (*self.span_start, blocks, *self.span_end), length),
        ]

    def _with_polls(self, statement: Statement, work: Size) -> Statement:
        """Poll in a block's outer loops too. A block can take minutes, if each row is a pairwise sum."""
        strip_work = self.heuristics.strip_work
        if estimate(work) <= strip_work:
            return statement
        if isinstance(statement, Scope):
            return Scope(tuple(self._with_polls(x, work) for x in statement.body))
        if not (
            isinstance(statement, Loop) and any(isinstance(x, Loop | Matmul) for x in walk(statement.body))
        ):
            return statement
        extent, step = statement.stop if statement.start == 0 else self.block, statement.step
        each = maximum(work // maximum(ceiling(extent, step), 1), 1)
        loop = replace(statement, body=tuple(self._with_polls(x, each) for x in statement.body))
        if loop.start != 0 or step != loop.lanes:
            return loop
        first, length = Symbol("strip"), maximum(strip_work // each, 1) * step
        strip = replace(loop, start=first, stop=minimum(first + length, extent))
        return Loop(first, 0, extent, (Poll(minimum(work, each + strip_work)), strip), length)

    def combine_partials(self, work: Size) -> tuple[list[Statement], int]:
        """The nests that reduce the chunks' partial results in order, and their own number of chunks."""
        parts = 1 if self.endings else estimate(work) // max(self.heuristics.parallel_work // 2, 1)
        parts = max(min(parts, self.heuristics.max_chunks), 1)
        nests = list(self.endings)
        for loops, sinks in self.totals.items():
            ranges = [Range.whole(loop) for loop in (*loops, self.each_chunk)]
            if parts == 1:
                nests.append(simple_nest(ranges, sinks, self.target))
            elif loops:
                longest = max(loops, key=lambda loop: estimate(loop.extent))
                ranges[loops.index(longest)] = _part_of(longest, parts)
                nests.append(simple_nest(ranges, sinks, self.target))
            else:
                nests.append(
                    Loop(Symbol("first_chunk"), CHUNK, 1, (simple_nest(ranges, sinks, self.target),))
                )
        return nests, parts


def _part_of(loop: Index, parts: int) -> Range:
    """The current chunk's share of the loop."""
    length = round_up(ceiling(loop.extent, parts), _PART_MULTIPLE)
    start, stop = (minimum(x * length, loop.extent) for x in (CHUNK, CHUNK + 1))
    return Range(loop, start, stop, length, math.gcd(_PART_MULTIPLE, Range.whole(loop).multiple))
