"""Choosing layouts by estimated cost, so that vectors run along long axes.

An array is *thin* if its last axis fills vectors badly, as the d of n points does. The tasks that pass thin
arrays to each other are a *family*, and take the cheapest of three plans together:

- as written;
- *turned*: each temporary has its long axis last, and vectors run along that;
- turned, and with the short loops unrolled, so that a row's values stay in registers.

An operand whose layout is fixed is *repacked*, if a task reads it often enough to repay a transposed copy.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from symgraph_codegen.ir.expr import Expr, Rewriter
from symgraph_codegen.ir.sizes import Index, estimate, free_in, indices, stride, symbols_in
from symgraph_codegen.ir.stages import Stage, elementwise
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import elements, is_short, is_thin, long_loops
from symgraph_codegen.passes.dataflow import stack_shapes
from symgraph_codegen.passes.rows import default_row
from symgraph_codegen.passes.task_cost import Layouts, NestModel, first_vector, nest_overhead
from symgraph_codegen.passes.tasks import Task, TaskList, Write
from symgraph_codegen.target import Target

_NEGLIGIBLE = 50  # times less than a task's time


class _Plan(NamedTuple):
    """One way to run one task."""

    cycles: float
    task: Task
    vector: Index | None = None  # the loop to make innermost
    repacked: tuple[tuple[Stage, int], ...] = ()  # operands, each with the axis that its copy has last


@each_body
def choose_layouts(given: TaskList, target: Target) -> TaskList:
    planner = _Planner(given, target)
    plans: dict[Task, _Plan] = {}
    for family in planner.families():
        plans.update(zip(family, planner.cheapest(family), strict=True))
    copies = _Copies(given, target)
    tasks: list[Task] = []
    for task in given.tasks:
        if plan := plans.get(task):
            task = copies.read_by(plan, tasks)
            if plan.vector and plan.vector is not task.loops[-1] and _may_turn(task, target):
                task = task.with_loops([*(x for x in task.loops if x is not plan.vector), plan.vector])
        tasks.append(task)
    return replace(given, tasks=tuple(tasks))


def _with_last(layout: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*(x for x in layout if x != axis), axis)


def _may_turn(task: Task, target: Target) -> bool:
    return target.vectorizes and not (task.base or task.is_indexed or task.fold or task.is_commit)


def _unrolled(task: Task, loops: list[Index]) -> Task:
    return task.with_loops([x for x in task.loops if x not in loops]) if loops else task


class _Planner:
    def __init__(self, given: TaskList, target: Target) -> None:
        self.target, self.heuristics, self.is_step = target, target.heuristics, given.body.is_step
        self.tasks = [x for x in given.tasks if x.loops and not x.contraction]
        self.layouts = {x.stage: x.layout for x in given.tasks if x.layout}
        self.streamed = {x.stage for x in given.tasks if x.is_streamed}
        self.stacks = stack_shapes({x.stage: x.contraction for x in given.tasks if x.contraction})
        self.models: dict[Task, NestModel] = {}
        self.turned = {x.stage: layout for x in self.tasks if (layout := self._turned_layout(x))}

    def _axes(self, stage: Stage) -> list[int]:
        """The axes that are longer than 1, slowest first."""
        return [x for x in self.layouts.get(stage) or range(len(stage.shape)) if stage.shape[x] != 1]

    def _turned_layout(self, task: Task) -> tuple[int, ...]:
        """A thin temporary's layout with a long axis last, or () if it must or need not change."""
        stage, axes = task.stage, self._axes(task.stage)
        if not task.has_free_layout or task.fold or len(axes) < 2:
            return ()
        wide = [x for x in axes if not is_thin(stage.shape[x], stage.dtype, self.target)]
        last = wide[-1] if wide else max(reversed(axes), key=lambda x: estimate(stage.shape[x]))
        return () if last == axes[-1] else _with_last(task.layout or range(len(stage.shape)), last)

    def _is_thin(self, task: Task) -> bool:
        if task.stage in self.turned or is_thin(task.loops[-1].extent, task.stage.dtype, self.target):
            return True
        return first_vector(task, self.target) < len(task.loops) - 1

    def _walks_across(self, task: Task) -> bool:
        """Whether the innermost loop reads some operand along an axis that is not its last."""
        last = task.loops[-1]
        return len(task.loops) > 1 and any(
            last in free_in(load.at[axis]) for load in task.loads for axis in self._axes(load.source)[:-1]
        )

    def families(self) -> Iterator[list[Task]]:
        """Those with enough work to be worth planning. A task with a strided operand may be one by itself."""
        thin = {x.stage: x for x in self.tasks if self._is_thin(x) and not x.is_commit}
        neighbours: dict[Task, list[Task]] = defaultdict(list)
        for task in self.tasks:
            for maker in (thin[load.source] for load in task.loads if load.source in thin):
                if maker.stage in self.turned or (self._is_thin(task) and maker.stage is not task.base):
                    neighbours[task].append(maker)
                    neighbours[maker].append(task)
        seen: set[Task] = set()
        least = 0 if self.is_step else self.heuristics.min_planned_work
        for task in self.tasks:
            if task in seen or not (task in neighbours or self._is_thin(task) or self._walks_across(task)):
                continue
            family = [task]
            seen.add(task)
            for member in family:  # which grows
                found = [x for x in dict.fromkeys(neighbours[member]) if x not in seen]
                family += found
                seen.update(found)
            if sum(estimate(x.work) for x in family) >= least:
                yield family

    def cheapest(self, family: list[Task]) -> list[_Plan]:
        """A plan for each task. The more code a choice adds, the more it must gain."""
        turned = {x.stage: self.turned[x.stage] for x in family if x.stage in self.turned}
        best, gain = [self._plan(task, {}) for task in family], self.heuristics.min_layout_gain
        if turned and self.target.vectorizes:
            best = self._if_faster(family, turned, best, gain)
        short, most = [self._unrollable(task) for task in family], self.heuristics.max_unrolled_cost
        added = sum(self._model(task).added_code(loops) for task, loops in zip(family, short, strict=True))
        if any(short) and added <= most:
            gain *= 1 + added / max(2 * most, 1)
            best = self._if_faster(map(_unrolled, family, short), turned, best, gain)
        return best

    def _if_faster(
        self, tasks: Iterable[Task], turned: Layouts, best: list[_Plan], gain: float
    ) -> list[_Plan]:
        plans, allowed = [], sum(plan.cycles for plan in best) / gain
        for task in tasks:
            plans.append(self._plan(task, turned))
            if (allowed := allowed - plans[-1].cycles) <= 0:
                return best
        return plans

    def _model(self, task: Task) -> NestModel:
        if task not in self.models:
            self.models[task] = NestModel([task], self.target)
        return self.models[task]

    def _unrollable(self, task: Task) -> list[Index]:
        adds_rows = task.is_indexed and task.combine == "add" and self.heuristics.fuses_scatters
        if task.fold or (task.base and (task.is_commit or not adds_rows)):
            return []
        # The matrices of a matmul's stack stay apart, so that a kernel can take them one at a time.
        items = {x for load in task.loads if load.source.shape in self.stacks for x in load.at[:-2]}
        longest = self.heuristics.max_unrolled_length
        short = [
            x for x in task.loops if isinstance(x.extent, int) and 0 < x.extent <= longest and x not in items
        ]
        if len(task.loops) - len(short) >= 2:
            return []  # those that the registers can hold are unrolled already
        has_streams = task.is_streamed or any(load.source in self.streamed for load in task.loads)
        if has_streams or long_loops(task.loops, self.heuristics):
            short = [x for x in short if x is not task.row]
        if elements(x.extent for x in short) > self.heuristics.max_unrolled_copies:
            short = [x for x in short if is_short(x.extent, self.heuristics)]
        # An axis of the result gives sums that are independent and share loads. The reduced loops come next.
        results = [x for x in reversed(short) if x in task.writes[0].at]
        chosen: list[Index] = []
        for loop in (*results[:1], *(x for x in reversed(short) if x not in results), *results[1:]):
            if elements(x.extent for x in (*chosen, loop)) <= self.heuristics.max_unrolled_copies:
                chosen.append(loop)
        return chosen

    def _plan(self, task: Task, turned: Layouts) -> _Plan:
        """The cheapest way to run the task when those temporaries are turned."""
        model = self._model(task)
        if task.stage in turned:
            task = replace(task, layout=turned[task.stage])
        layouts = {x: turned.get(x) or self.layouts.get(x, ()) for x in model.stages}
        may_turn = _may_turn(task, self.target)
        cycles, vector = model.fastest(layouts)
        best = _Plan(cycles, task, None if turned.keys().isdisjoint(layouts) else vector)
        for loop in () if task.base or task.is_commit else task.loops[model.first_vector :][::-1]:
            if not may_turn and any(x in task.writes[0].at for x in task.loops[task.loops.index(loop) + 1 :]):
                break
            repacked = tuple(self._strided_operands(task, loop, layouts))
            moved = list(repacked)
            # The partial results of a sum across the rows follow the loops, whatever its own layout.
            if may_turn and task.row and task.row_axis is None and loop in task.writes[0].at:
                moved.append((task.stage, task.writes[0].at.index(loop)))
            changed = {x: _with_last(layouts[x] or range(len(x.shape)), axis) for x, axis in moved}
            if any(layout != (layouts[x] or tuple(sorted(layout))) for x, layout in changed.items()):
                copying = sum(self._copying(x) for x, _ in repacked)
                plan = _Plan(model.fastest(layouts | changed).cycles + copying, task, loop, repacked)
                # A copy that costs next to nothing is made even if this task alone would not miss it. Tasks
                # that fuse then read the same one, and can share the values that they compute from it.
                is_free = repacked and vector in (loop, None) and copying * _NEGLIGIBLE < cycles
                if is_free or plan.cycles * self.heuristics.min_layout_gain < best.cycles:
                    best = plan
        return best

    def _strided_operands(self, task: Task, loop: Index, layouts: Layouts) -> Iterator[tuple[Stage, int]]:
        """The operands that `loop` would read contiguously from a copy, if that might repay the copy."""
        axes: dict[Stage, list[int | None]] = defaultdict(list)
        for load in task.loads:
            moving = [axis for axis, position in enumerate(load.at) if loop in free_in(position)]
            if moving and load.source not in self.streamed:
                is_regular = len(moving) == 1 and stride(load.at[moving[0]], loop) == 1
                axes[load.source].append(moving[0] if is_regular else None)
        iterations = elements(x.extent for x in task.loops)
        for source, (axis, *others) in axes.items():
            layout = [x for x in layouts[source] or range(len(source.shape)) if source.shape[x] != 1]
            is_reused = iterations * (1 + len(others)) >= 2 * elements(source.shape)
            if axis is None or set(others) - {axis} or axis == layout[-1]:
                continue
            # Even for one read, the routine that transposes whole squares beats a gather under a mask.
            sides = [estimate(source.shape[x]) for x in (axis, layout[-1])]
            is_square = min(sides) >= self.heuristics.min_transposed_side
            if is_reused or (is_square and iterations >= elements(source.shape)):
                yield source, axis

    def _copying(self, stage: Stage) -> float:
        return elements(stage.shape) * self.target.processor.insertion + nest_overhead(self.target)


class _Copies:
    """The transposed copies of operands. Tasks that need the same one share it."""

    def __init__(self, given: TaskList, target: Target) -> None:
        self.heuristics, self.run_time_symbols = target.heuristics, given.body.run_time_symbols
        self.made: dict[object, Stage] = {}

    def read_by(self, plan: _Plan, tasks: list[Task]) -> Task:
        """The plan's task, with its strided loads taken from copies. New copies are added to `tasks`."""
        axes = dict(plan.repacked)

        def from_copy(load: Expr) -> Expr:
            if load.source not in axes or plan.vector not in load.free:
                return load
            order = _with_last(range(len(load.at)), axes[load.source])
            copy = self._copy(load, order, plan.task, tasks)
            return copy.load([load.at[axis] for axis in order], *load.args)

        return plan.task.rewritten(Rewriter(on_load=from_copy)) if axes else plan.task

    def _copy(self, load: Expr, order: tuple[int, ...], reader: Task, tasks: list[Task]) -> Stage:
        source, row_axis = load.source, self._streamed_axis(load, reader)
        when = source.when if row_axis is None else reader.stage.when
        key = source, order, row_axis, when
        if key not in self.made:
            shape = [source.shape[axis] for axis in order]
            at = indices(shape)
            after = reader.after if symbols_in(shape) & self.run_time_symbols else ()
            body = source.load([at[order.index(axis)] for axis in range(len(order))])
            stage = replace(elementwise(f"{source.name}.T", shape, body, source.origin, after), when=when)
            reason = "it is a transposed copy that vectors can load"
            task = Task(stage, stage.loops, (Write(at, body),), after=after, reason=reason)
            if row_axis is None:
                tasks.append(replace(task, row=default_row(task, self.heuristics)))
            else:
                tasks.append(replace(task, row=body.at[row_axis], is_streamed=True, is_packed=True))
            self.made[key] = stage
        return self.made[key]

    def _streamed_axis(self, load: Expr, reader: Task) -> int | None:
        """The axis along which the copy can be made a block at a time, if it is large enough for that."""
        is_guarded = load.source.when not in (None, reader.stage.when) or load.args
        if reader.row is None or is_guarded or estimate(reader.work) < self.heuristics.parallel_work // 4:
            return None
        axes = (n for n, size in enumerate(load.source.shape) if size == reader.row.extent)
        return next((n for n in axes if load.at[n] is reader.row), None)
