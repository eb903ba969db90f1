"""A fused group as kernels: chunks for the threads, blocks for the cache, and sums that ignore both.

Chunks depend on sizes alone and their partial results are combined in order, so the thread count never
changes a bit.
"""

from collections.abc import Iterator
from dataclasses import replace

from codegen.ir import loops
from codegen.ir.expr import Expr, Rewriter, postorder
from codegen.ir.loops import CHUNK, THREADS, WORKER, Buffer, Kernel, Loop, Statement, read
from codegen.ir.sizes import Index, Size, Symbol, ceiling, estimate, indices, maximum, minimum, stride, volume
from codegen.ir.stages import Stage, identity, loops_of
from codegen.schedule.cost import PARALLEL_WORK, elements
from codegen.schedule.fusion import Group, Nest
from codegen.schedule.memory import Home, View, padded, whole
from codegen.schedule.tasks import Task
from codegen.schedule.tiles import product_block, tile_for
from codegen.schedule.vectorize import SAFE_ADDITIONS, Range, Sink, arrange, statements
from codegen.target import Target

_BLOCK_ELEMENTS = 4096  # a few arrays of this size stay in the first-level cache
_MAX_CHUNKS = 64
_MAX_PARTIALS, _MAX_PARTIAL_BYTES, _ROWS_PER_PARTIAL = 32, 96 << 20, 64
_FEW_VALUES = 16
_POLLED_WORK = 1 << 26


class KernelBuilder:
    def __init__(
        self, group: Group, homes: dict[Stage, Home], views: dict[Stage, View], target: Target
    ) -> None:
        """`views` holds the stages in memory so far, and gains this group's."""
        self.group, self.homes, self.views, self.target = group, homes, views, target
        self.work: Size = sum(task.work for task in group.tasks)
        self.chunk_start: list[Statement] = []
        self.span_start: list[Statement] = []
        self.span_end: list[Statement] = []
        self.totals: dict[Index, list[Sink]] = {}
        self.chunks: Size = 1
        if group.rows is not None:
            self.rows = group.rows
            self.first_row, self.block = Symbol("block"), self._block_rows()
            self.chunk_rows = self._chunk_rows()
            self.chunks = ceiling(self.rows, self.chunk_rows)
            self.each_chunk = Index(1, self.chunks)
        for task in group.tasks:
            if task.base is not None and not task.is_commit:
                views[task.stage] = views[task.base]
            elif homes[task.stage] is Home.BLOCK:
                views[task.stage] = self._block_view(task)
            elif homes[task.stage] is Home.MEMORY and task.stage not in views:
                views[task.stage] = whole(task.stage)

    def build(self, name: str, interruptible: bool, flush_denormals: bool) -> Iterator[Kernel]:
        flush = flush_denormals and self._is_single_precision()
        body = [statement for nest in self.group.nests for statement in self._nest(nest)]
        if self.group.rows is not None:
            if interruptible and (not isinstance(self.work, int) or self.work > _POLLED_WORK):
                body.insert(0, loops.Poll(self.work // maximum(self.rows, 1) * self.block))
            body = [*self.chunk_start, self._over_blocks(body)]
        yield Kernel(name, tuple(body), self.chunks, flush)
        if self.totals:
            ranges = {
                element: [Range.whole(element), Range.whole(self.each_chunk)] for element in self.totals
            }
            sums = [self._simple(ranges[element], sinks) for element, sinks in self.totals.items()]
            yield Kernel(f"{name}_totals", tuple(sums), 1, flush)

    def _block_rows(self) -> Size:
        products = [product_block(task, self.target) for task in self.group.tasks if task.is_product]
        widths = [volume(x.extent for x in task.loops if x is not task.row) for task in self.group.tasks]
        if products:
            return _at_most(max(products), self.rows)
        block = _BLOCK_ELEMENTS // maximum(max(widths, key=estimate), 1)
        walks_columns = any(len(task.loops) > 1 and task.row is task.loops[-1] for task in self.group.tasks)
        block = maximum(block, 64 if walks_columns else 1)
        return _at_most(1 << block.bit_length() - 1, self.rows) if isinstance(block, int) else block

    def _chunk_rows(self) -> Size:
        partials = [task.stage for task in self.group.tasks if task.row_axis is None]
        most: Size = _MAX_CHUNKS
        least = ceiling(PARALLEL_WORK // 2, maximum(self.work // maximum(self.rows, 1), 1))
        if sum(elements(stage.shape) for stage in partials) > 64 * _FEW_VALUES:
            size = sum(8 * volume(stage.shape) for stage in partials)
            most = minimum(_MAX_PARTIALS, maximum(_MAX_PARTIAL_BYTES // maximum(size, 1), 2))
            least = maximum(least, minimum(_ROWS_PER_PARTIAL, ceiling(self.rows, 4)))
        return ceiling(maximum(ceiling(self.rows, most), least), self.block) * self.block

    def _over_blocks(self, body: list[Statement]) -> Statement:
        start = 0 if self.chunks == 1 else CHUNK * self.chunk_rows
        stop = self.rows if self.chunks == 1 else minimum(start + self.chunk_rows, self.rows)
        if not self.span_start:
            return Loop(self.first_row, start, stop, tuple(body), self.block)
        span, length = Symbol("span"), maximum(SAFE_ADDITIONS // self.block, 1) * self.block
        blocks = Loop(self.first_row, span, minimum(span + length, stop), tuple(body), self.block)
        return Loop(span, start, stop, (*self.span_start, blocks, *self.span_end), length)

    def _block_view(self, task: Task) -> View:
        stage, axis = task.stage, task.row_axis
        assert axis is not None
        shape = (*stage.shape[:axis], self.block, *stage.shape[axis + 1 :])
        size = padded(volume(shape), stage.dtype)
        start = WORKER * size - self.first_row * volume(shape[axis + 1 :])
        return View(Buffer(f"{stage.name}_block", stage.dtype, THREADS * size), shape, start)

    def _range(self, counter: Index, row: Size | None) -> Range:
        if self.group.rows is None or counter is not row:
            return Range.whole(counter)
        stop = self.first_row + self.block
        is_even = self.block == 1 or self.rows % self.block == 0
        return Range(counter, self.first_row, stop if is_even else minimum(stop, self.rows), self.block)

    def _nest(self, nest: Nest) -> list[Statement]:
        first = nest.tasks[0]
        ranges = [self._range(counter, first.row) for counter in first.loops]
        if first.is_product:
            return self._product(first, ranges)
        forwarded: dict[Stage, Expr] = {}

        def to_read(load: Expr) -> Expr:
            if load.source in forwarded:
                return forwarded[load.source]
            view = self.views[load.source]
            return read(view.buffer, view.offset(load.at), load.args)

        rewrite, owners, sinks = Rewriter(on_load=to_read), [], []
        for task in nest.tasks:
            for at, value in task.rewritten(rewrite):
                if task.combine is None and not task.is_commit:
                    forwarded[task.stage] = value
                if self.homes[task.stage] is not Home.REGISTER:
                    view, combine = self.views[task.stage], None if task.combine == "last" else task.combine
                    sinks.append(Sink(view.buffer, view.offset(at), value, combine, task.base is not None))
                    owners.append(task)
        if not sinks or any(loop.trips == 0 for loop in ranges):
            return []
        arranged = arrange(ranges, sinks, self.target)
        before: list[Statement] = []
        after: list[Statement] = []
        destinations: dict[Task, tuple[Buffer, Size] | None] = {}
        sinks = []
        for task, sink in zip(owners, arranged.sinks, strict=True):
            if sink.combine and task.base is None and task not in destinations:
                additions = volume(loop.trips for loop in arranged.outer_reductions(sink))
                destinations[task] = self._accumulator(task, additions, before, after)
            if found := destinations.get(task):
                sink = replace(sink, buffer=found[0], offset=sink.offset + found[1], accumulates=True)
            sinks.append(sink)
        return [*before, statements(replace(arranged, sinks=tuple(sinks))), *after]

    def _accumulator(
        self, task: Task, additions: Size, before: list[Statement], after: list[Statement]
    ) -> tuple[Buffer, Size] | None:
        """The memory for a reduction that one pass combines `additions` times there; None if it needs none."""
        assert task.combine is not None
        view = self.views[task.stage]
        drifts = task.combine == "add" and task.stage.dtype == "float32"
        if self.group.rows is not None and task.row_axis is None:
            return self._partial(task, additions, drifts)
        if additions == 1:
            return None
        at = indices(task.stage.shape)
        ranges = [self._range(x, None if task.row_axis is None else at[task.row_axis]) for x in loops_of(at)]
        buffer, offset = view.buffer, view.offset(at)
        if drifts and not task.is_product and not _is_safe(additions):
            buffer = Buffer(f"{buffer.name}_wide", "float64", buffer.size)
            after.append(self._simple(ranges, [Sink(view.buffer, offset, read(buffer, offset))]))
        before.append(self._simple(ranges, [Sink(buffer, offset, identity(task.combine, buffer.dtype))]))
        return buffer, 0

    def _partial(self, task: Task, additions: Size, drifts: bool) -> tuple[Buffer, Size]:
        """A result for each chunk of a reduction across the rows."""
        assert task.combine is not None
        stage, count = task.stage, volume(task.stage.shape)
        element = next((x for x in self.totals if x.extent == count), None) or Index(0, count)
        each = [Range.whole(element)]
        is_wide = drifts and not _is_safe(additions * ceiling(self.chunk_rows, self.block))
        dtype = "float64" if is_wide else stage.dtype
        size = padded(count, stage.dtype)
        partials = Buffer(f"{stage.name}_partials", dtype, self.chunks * size)
        own = CHUNK * size + element
        self.chunk_start.append(self._simple(each, [Sink(partials, own, identity(task.combine, dtype))]))
        total = Sink(
            self.views[stage].buffer, element, read(partials, self.each_chunk * size + element), task.combine
        )
        self.totals.setdefault(element, []).append(replace(total, offset=element + self.views[stage].start))
        is_once_a_row = additions in (1, self.block)
        if not (is_wide and (task.is_product or (is_once_a_row and estimate(count) > _FEW_VALUES))):
            return partials, CHUNK * size - self.views[stage].start
        # Adding in float64 would halve the speed, so add a span of rows in float32 first.
        recent, mine = Buffer(f"{stage.name}_span", stage.dtype, THREADS * size), WORKER * size + element
        self.span_start.append(self._simple(each, [Sink(recent, mine, identity("add", stage.dtype))]))
        self.span_end.append(self._simple(each, [Sink(partials, own, read(recent, mine), "add", True)]))
        return recent, WORKER * size - self.views[stage].start

    def _product(self, task: Task, ranges: list[Range]) -> list[Statement]:
        product = task.product
        rows, columns, depth = (next(x for x in ranges if x.counter is role) for role in product[:3])
        repeats = [loop for loop in ranges if loop not in (rows, columns, depth)]
        at = task.writes[0].at
        to_corner = Rewriter({loop.counter: loop.start for loop in (rows, columns, depth)})

        def matrix(stage: Stage, position: tuple[Size, ...], down: Range, across: Range) -> loops.Matrix:
            offset = self.views[stage].offset(position)
            steps = [stride(offset, loop.counter) for loop in (down, across)]
            assert steps[0] is not None and steps[1] is not None
            return loops.Matrix(self.views[stage].buffer, to_corner.sizes([offset])[0], steps[0], steps[1])

        before: list[Statement] = []
        result = matrix(task.stage, at, rows, columns)
        found = self._accumulator(task, volume(x.trips for x in repeats if x.counter not in at), before, [])
        statement: Statement = loops.Product(
            replace(result, buffer=found[0], offset=result.offset + found[1]) if found else result,
            matrix(product.left.source, product.left.at, rows, depth),
            matrix(product.right.source, product.right.at, depth, columns),
            (rows.stop - rows.start, columns.stop - columns.start, depth.stop - depth.start),
            tile_for(task.stage.dtype, rows.trips, columns.trips, self.target),
            accumulate=found is not None,
        )
        for loop in reversed(repeats):
            statement = Loop(loop.counter, loop.start, loop.stop, (statement,))
        return [*before, statement]

    def _simple(self, ranges: list[Range], sinks: list[Sink]) -> Statement:
        return statements(arrange(ranges, sinks, self.target))

    def _is_single_precision(self) -> bool:
        """Flushing subnormals applies to both float types at once, so float64 work must rule it out."""
        tasks = self.group.tasks
        dtypes = {x.dtype for x in postorder(value for task in tasks for _, value in task.writes) if x.free}
        dtypes.update(task.stage.dtype for task in tasks)
        return "float32" in dtypes and "float64" not in dtypes


def _is_safe(additions: Size) -> bool:
    return isinstance(additions, int) and additions <= SAFE_ADDITIONS


def _at_most(block: int, rows: Size) -> int:
    return max(1, min(block, rows)) if isinstance(rows, int) else block
