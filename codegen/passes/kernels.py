"""A group as a CPU kernel: its rows are tiled, its nests vectorised, and its matmuls call the microkernel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from symgraph_codegen.dtypes import FLOAT32, FLOAT64
from symgraph_codegen.ir.expr import postorder
from symgraph_codegen.ir.loops import Address, Buffer, Kernel, Loop, Loops, Statement, read
from symgraph_codegen.ir.sizes import Index, Size, Symbol, estimate, indices, volume
from symgraph_codegen.ir.stages import Procedure, identity, loops_of
from symgraph_codegen.passes.base import Context, PerBody
from symgraph_codegen.passes.dataflow import Contraction
from symgraph_codegen.passes.folds import FoldSite, fold_statements
from symgraph_codegen.passes.fusion import Group, GroupList, Nest
from symgraph_codegen.passes.items import ItemLoop, Items
from symgraph_codegen.passes.procedures import procedure_kernel
from symgraph_codegen.passes.routine_calls import MatmulNest, transposition
from symgraph_codegen.passes.storage import View, declare_results, stored_writes
from symgraph_codegen.passes.tasks import Task
from symgraph_codegen.passes.tiling import Tiling
from symgraph_codegen.passes.tree import Site, build_tree
from symgraph_codegen.passes.vectorize import Range, Sink, arrange, fits_float32, simple_nest, statements


def tile_and_vectorize(bodies: PerBody[GroupList], context: Context) -> Loops:
    def kernels(group: Group, site: Site) -> list[Kernel]:
        if isinstance(group.region, Procedure):
            return [
                procedure_kernel(
                    group.name, group.region, site.views, context.target, site.is_step, site.is_interruptible
                )
            ]
        return list(_KernelBuilder(group, site, context).kernels())

    return build_tree(bodies, context, kernels)


class _KernelBuilder:
    def __init__(self, group: Group, site: Site, context: Context) -> None:
        self.group, self.site, self.views, self.target = group, site, site.views, context.target
        if site.is_step:  # its nests run many times, so even a short one repays a body for its interior
            self.target = self.target.tuned(min_split_elements=0)
        self.flush = _flush_mode(group, context.flush_denormals)
        self.items = Items(group)
        self.tiling = (
            None if group.rows is None else Tiling(self.items, group.rows, self.target, site.is_step)
        )
        declare_results(group, self.views, self._scratch)

    def kernels(self) -> Iterator[Kernel]:
        """The group's kernel; then, if it reduces across its rows, one that combines the chunks' results."""
        name, flush = self.group.name, self.flush
        body = list(self._statements(self.items.parts))
        heaviest = sorted(self.group.tasks, key=lambda task: -estimate(task.work))
        origins = tuple(dict.fromkeys(x.stage.origin for x in heaviest if x.stage.origin))
        work = sum(task.work for task in heaviest if not task.contraction)
        if self.tiling is None:
            yield Kernel(name, tuple(body), 1, flush, inline=self.site.is_step, origins=origins, work=work)
            return
        body = self.tiling.over_chunk(body, self.site.is_interruptible)
        yield Kernel(
            name,
            tuple(body),
            self.tiling.chunks,
            flush,
            origins=origins,
            work=work,
            threads=self.tiling.threads,
        )
        work = self.tiling.chunks * sum(volume(x.stage.shape) for x in heaviest if x.row_axis is None)
        totals, parts = self.tiling.combine_partials(work)
        if totals:
            yield Kernel(f"{name}_totals", tuple(totals), parts, flush, origins=origins, work=work)

    def _statements(self, parts: Sequence[Nest | ItemLoop]) -> Iterator[Statement]:
        for part in parts:
            if isinstance(part, ItemLoop):
                yield Loop(part.counter, 0, part.extent, tuple(self._statements(part.body)))
            else:
                yield from self._nest(part)

    def _scratch(self, task: Task) -> View:
        assert self.tiling is not None
        return self.tiling.scratch(task)

    def _range(self, counter: Index, row: Size | None) -> Range:
        return self.tiling.range(counter) if self.tiling and counter is row else Range.whole(counter)

    def _written(self, task: Task) -> View:
        view = self.views[task.stage]
        return self.tiling.partial_layout(task, view) if self.tiling and task.row_axis is None else view

    def _nest(self, nest: Nest) -> list[Statement]:
        first = nest[0]
        ranges = [self._range(counter, first.row) for counter in first.loops]
        if first.contraction:
            return self._matmul(first, first.contraction, ranges)
        if first.fold:
            ((_, _, body),) = stored_writes(nest, self.group, self.views)
            site = FoldSite(first, self.views[first.stage], body.args, ranges)
            return fold_statements(site, self.tiling, self.target)
        if any(loop.trips == 0 for loop in ranges):
            return []
        before: list[Statement] = []
        owners, sinks = [], []
        for task, at, value in stored_writes(nest, self.group, self.views):
            view, combine = self._written(task), None if task.combine == "last" else task.combine
            has_base = task.base is not None
            is_scatter = has_base or task.stage.base is not None  # a private table starts from no base
            sink = Sink(view.buffer, view.offset(at), value, combine, has_base, is_scatter)
            # A copy into new memory can go ahead of the rest of the nest.
            may_go_ahead = self.target.vectorizes and not (task.is_commit or task.base)
            if may_go_ahead and (transpose := transposition(sink, ranges, self.target.heuristics)):
                before.append(transpose)
            else:
                sinks.append(sink)
                owners.append(task)
        if not sinks:
            return before
        arranged = arrange(ranges, sinks, self.target)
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
        """The buffer and offset where a reduction accumulates, given a block's additions to each element.

        None means that each element is stored once. Its set-up and finish go in `before` and `after`.
        """
        assert task.combine is not None
        view = self.views[task.stage]
        if self.tiling and task.row_axis is None:
            return self.tiling.partial(task, view, additions)
        if additions == 1:
            return None
        # Inside an item loop, only that item is started. Its counter is a symbol.
        pairs = zip(task.writes[0].at, indices(task.stage.shape), strict=True)
        at = [own if isinstance(own, Symbol) else every for own, every in pairs]
        ranges = [self._range(x, None if task.row_axis is None else at[task.row_axis]) for x in loops_of(at)]
        buffer, offset = view.buffer, view.offset(at)
        if (
            task.combine == "add"
            and buffer.dtype == FLOAT32
            and not (task.contraction or fits_float32(additions))
        ):
            buffer = Buffer(f"{buffer.name}_wide", FLOAT64, buffer.size)
            after.append(simple_nest(ranges, [Sink(view.buffer, offset, read(buffer, offset))], self.target))
        start = Sink(buffer, offset, identity(task.combine, buffer.dtype))
        before.append(simple_nest(ranges, [start], self.target))
        return buffer, 0

    def _matmul(self, task: Task, contraction: Contraction, ranges: list[Range]) -> list[Statement]:
        left, right = (
            Address(self.views[x.source].buffer, self.views[x.source].offset(x.at))
            for x in (contraction.left, contraction.right)
        )
        nest, at, view = (
            MatmulNest.of(contraction, ranges, right.offset),
            task.writes[0].at,
            self._written(task),
        )
        before: list[Statement] = []
        additions = volume(x.trips for x in nest.repeats if x.counter not in at)
        found = (view.buffer, 0) if task.base else self._accumulator(task, additions, before, [])
        buffer, start = found or (view.buffer, 0)
        result = Address(buffer, view.offset(at) + start)
        adds: Size = int(found is not None)
        if self.tiling and buffer in self.tiling.overwritten:
            adds = self.tiling.rows_done
        return [*before, nest.call(result, left, right, adds, self.target)]


def _flush_mode(group: Group, wanted: bool) -> bool | None:
    """Whether the kernel flushes subnormals, or None if it has no floats.

    The processor flushes both float types at once, so float64 work rules it out.
    """
    exprs = postorder(value for task in group.tasks for _, value in task.writes)
    dtypes = {x.dtype for x in exprs if x.free} | {task.stage.dtype for task in group.tasks}
    if FLOAT64 in dtypes or FLOAT32 in dtypes:
        return wanted and FLOAT64 not in dtypes
    return False if any(expr.is_float for expr in exprs) else None
