"""Tasks: each stage that was not inlined, as one loop nest's worth of work that can fuse with others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import Expr, Rewriter, loads_in, postorder
from symgraph_codegen.ir.printer import format_writes
from symgraph_codegen.ir.sizes import (
    Index,
    Size,
    estimate,
    free_in,
    index,
    indices,
    lookups_in,
    symbols_in,
    volume,
)
from symgraph_codegen.ir.stages import Fold, Repeat, Stage, copy_of, elementwise
from symgraph_codegen.passes.base import Body, each_body
from symgraph_codegen.passes.cost import cost, elements, fold_cost, is_short, long_loops
from symgraph_codegen.passes.dataflow import Contraction, Dataflow, Shapes, Strategy, stack_shapes
from symgraph_codegen.passes.simplify import combined, unrollings
from symgraph_codegen.records import record
from symgraph_codegen.target import Target


class Write(NamedTuple):
    at: tuple[Size, ...]
    value: Expr


@record(eq=False)
class Task:
    """A region is one task, which has no loops or writes."""

    stage: Stage
    loops: tuple[Index, ...] = ()
    writes: tuple[Write, ...] = ()  # several, where a short axis is unrolled
    combine: str | None = None
    base: Stage | None = None  # a scatter continues in this stage's memory
    after: tuple[Stage, ...] = ()  # these must come from an earlier kernel
    contraction: Contraction | None = None
    fold: Fold | None = None
    layout: tuple[int, ...] = ()  # the result's axes, slowest first; empty means C order
    reason: str = ""  # why it is not inlined
    is_commit: bool = False  # it overwrites a cell, which is its `stage`
    is_streamable: bool = False
    is_packed: bool = False  # it is streamable, but does not steer its reader's choice of rows
    is_streamed: bool = False  # each kernel that reads it computes it again, a block of rows at a time
    row: Index | None = None  # the loop that blocks and threads divide

    @cached_property
    def loads(self) -> list[Expr]:
        if self.stage.region:
            return [source.load(indices(source.shape)) for source in self.stage.region.inputs]
        loads = loads_in(expr for at, value in self.writes for expr in (value, *lookups_in(at)))
        return loads if self.base is None or self.is_commit else [*loads, self.base.load(self.writes[0].at)]

    @cached_property
    def cost(self) -> int:
        if self.contraction:
            return 1
        combining = fold_cost(self.combine, self.stage.dtype) if self.fold else len(self.writes)
        return cost(value for _, value in self.writes) + combining

    @property
    def along(self) -> Size | None:
        """The loop of a prefix or a sort. One thread takes all of it, so it cannot be the task's row."""
        return None if self.fold is None or self.fold.axis is None else self.writes[0].at[self.fold.axis]

    @cached_property
    def work(self) -> Size:
        return volume(loop.extent for loop in self.loops) * self.cost

    @cached_property
    def row_axis(self) -> int | None:
        """The axis of the result that `row` runs along; None if the task reduces over its rows."""
        at = self.writes[0].at
        return next((axis for axis, position in enumerate(at) if position is self.row), None)

    def transposed_loops(self, heuristics: Heuristics) -> list[Index]:
        """For a large copy, the last long loop of its result and that of its source, if they differ."""
        if len(self.writes) != 1 or self.combine or self.writes[0].value.op != "load":
            return []
        (at, value), long = self.writes[0], long_loops(self.loops, heuristics)
        sides = [[x for position in side for x in long if x in free_in(position)] for side in (at, value.at)]
        is_large = elements(self.stage.shape) >= heuristics.min_transposed_elements
        last = list(dict.fromkeys(side[-1] for side in sides if side))
        return last if is_large and len(last) == 2 else []

    @property
    def results(self) -> list[Stage]:
        return self.stage.region.results if self.stage.region else [self.stage]

    @property
    def aliases(self) -> dict[Stage, Stage]:
        """Each result that is computed in the memory of another stage, and that stage."""
        if isinstance(region := self.stage.region, Repeat):
            return {final: region.reads[carry] for final, carry in region.finals.items()}
        return {self.stage: self.base} if self.base and not self.is_commit else {}

    def rewritten_writes(self, rewrite: Rewriter) -> tuple[Write, ...]:
        return tuple(Write(rewrite.sizes(at), rewrite(value)) for at, value in self.writes)

    def rewritten(self, rewrite: Rewriter) -> Task:
        contraction = self.contraction and self.contraction.rewritten(rewrite)
        return replace(self, writes=self.rewritten_writes(rewrite), contraction=contraction)

    def __str__(self) -> str:
        if region := self.stage.region:
            results, inputs = (", ".join(x.name for x in part) for part in (region.results, region.inputs))
            return f"{results} = {type(region).__name__}({inputs})"
        kind = "commit " if self.is_commit else "stream " if self.is_streamed else ""
        line = f"{kind}{self.stage.name}  {format_writes(self.writes, self.combine, self.loops)}"
        notes = [self.contraction, self.layout and f"axes {self.layout}", self.row and f"rows {self.row}"]
        return "  # ".join([line, *map(str, filter(None, notes))])


@record
class TaskList:
    body: Body
    tasks: tuple[Task, ...]  # sources first, and commits last
    copies: Mapping[Stage, Stage]  # each cell that a commit copies to, and its new value
    batch: Size | None = None  # tasks with this many rows are fused, however small they are

    def __str__(self) -> str:
        return "\n".join(map(str, self.tasks))


@each_body
def unroll(flow: Dataflow, target: Target) -> TaskList:
    """Make the tasks, unrolling short loops that lie among long ones.

    Where every reader unrolls a temporary's short axes, so does its own task, and those axes come first.
    """
    heuristics = target.heuristics
    tasks: list[Task] = []
    backwards = list(flow.definitions.items())[::-1]
    regions = {x.region: x for x, _ in backwards if x.region}  # the first result of each
    stacks = stack_shapes(flow.contractions)
    looped: set[tuple[Stage, int]] = set()  # the axes that some reader does not unroll
    for stage, definition in backwards:
        if stage.region is not None:
            if regions[stage.region] is stage:
                tasks.append(Task(stage, after=(*definition.after, *stage.region.after)))
            continue
        placement, contraction = flow.placements[stage], flow.contractions.get(stage)
        axes = [axis for axis, position in enumerate(definition.at) if position in definition.loops]
        short = [axis for axis in axes if is_short(stage.shape[axis], heuristics)]
        readers_unroll = placement.has_free_layout and not any((stage, axis) in looped for axis in short)
        may_unroll = (definition.combine or readers_unroll) and not (
            definition.base or contraction or definition.fold
        )
        unrolled, layout = (
            _loops_to_unroll(definition, stacks, heuristics) if may_unroll else [],
            placement.layout,
        )
        if not (unrolled or definition.base or contraction or definition.fold):
            unrolled = _small_matrix_loops(definition, heuristics)
        # A sum over the outer loop adds whole vectors to memory many times, which outweighs its readers.
        sums_in_memory = (
            placement.has_free_layout
            and bool(unrolled)
            and definition.loops[0] not in (*definition.at, *unrolled)
        )
        if (readers_unroll or sums_in_memory) and any(loop in definition.at for loop in unrolled):
            layout = tuple(sorted(layout or range(len(stage.shape)), key=lambda axis: axis not in short))
        task = _task(
            stage,
            definition,
            unrolled,
            contraction,
            layout=layout,
            reason=placement.reason,
            is_streamable=placement.strategy in (Strategy.STREAMABLE, Strategy.PACKED),
            is_packed=placement.strategy is Strategy.PACKED,
        )
        looped.update((x.source, axis) for x in task.loads for axis, at in enumerate(x.at) if free_in(at))
        tasks.append(task)
    # A copy that later fuses with the task of its value becomes an update in place.
    commits = [_task(cell, copy_of(value), [], is_commit=True) for cell, value in flow.copies.items()]
    commits += [_task(x.base, x, [], is_commit=True) for x in flow.scatters if x.base]
    return TaskList(flow.body, (*reversed(tasks), *commits), flow.copies)


def _loops_to_unroll(stage: Stage, stacks: Shapes, heuristics: Heuristics) -> list[Index]:
    # The matrices of a matmul's stack stay apart, so that a kernel can take them one at a time.
    items = {position for load in stage.loads if load.source.shape in stacks for position in load.at[:-2]}
    short = [x for x in stage.loops if is_short(x.extent, heuristics) and not _is_batch(x, stage, heuristics)]
    short = [x for x in short if x not in items]
    fits = elements(loop.extent for loop in short) <= heuristics.short_loop
    return short if fits and len(stage.loops) - len(short) >= 2 else []


def _small_matrix_loops(stage: Stage, heuristics: Heuristics) -> list[Index]:
    """The short loops of a product of small matrices, if its one long loop runs over a stack of them.

    Unrolled, it loads each operand once and keeps its sums in registers.
    """
    stack = long_loops(stage.loops, heuristics)
    short = [x for x in stage.loops if x not in stack]
    if len(stack) != 1 or elements(loop.extent for loop in short) > heuristics.max_unrolled_matrix:
        return []
    reuse = {frozenset(short) - load.free for load in stage.loads if stack[0] in load.free}
    return short if len(reuse - {frozenset(), frozenset(short)}) >= 2 else []


def _is_batch(loop: Index, stage: Stage, heuristics: Heuristics) -> bool:
    """Whether the loop is outermost, and its iterations share no pairwise work that unrolling would save."""
    assert stage.body is not None
    return loop is stage.loops[0] and not any(
        loop not in x.free and len(long_loops(x.free, heuristics)) >= 2 for x in postorder([stage.body])
    )


def _task(
    stage: Stage,
    definition: Stage,
    unrolled: list[Index],
    contraction: Contraction | None = None,
    **more: Any,
) -> Task:
    assert definition.body is not None
    # Numbering loops by depth gives tasks over one space the same indices, so interning gives CSE.
    kept = [loop for loop in definition.loops if loop not in unrolled]
    renamed = {loop: index(depth, loop.extent) for depth, loop in enumerate(kept)}
    terms: dict[tuple[Size, ...], list[Expr]] = defaultdict(list)
    for assignment in unrollings(unrolled):
        rewrite = Rewriter(renamed | assignment)
        terms[rewrite.sizes(definition.at)].append(_with_sign_inside(rewrite(definition.body), definition))
    combine, base, after = definition.combine, definition.base, definition.after
    writes = tuple(Write(at, combined(combine or "", values)) for at, values in terms.items())
    contraction = contraction and contraction.rewritten(Rewriter(renamed))
    return Task(
        stage, tuple(renamed.values()), writes, combine, base, after, contraction, definition.fold, **more
    )


def _with_sign_inside(term: Expr, definition: Stage) -> Expr:
    """Write a sum's term -(a * b) as (-a) * b, which the accumulator takes in one fused multiply-add."""
    if definition.combine != "add" or definition.base or not term.is_float:
        return term
    sign, product = 1, term
    while product.op == "neg":
        sign, product = -sign, product.args[0]
    if product.op != "mul":
        return term
    return product if sign > 0 else -product.args[0] * product.args[1]


@each_body
def repack_operands(given: TaskList, target: Target) -> TaskList:
    """In a nest over (i, j), read `y[j, k]` from a copy laid out as `[k, j]`, so that vectors can load it."""
    heuristics = target.heuristics
    makers = {task.stage: task for task in given.tasks if not task.is_commit}
    copies: dict[tuple[Stage, int], Stage] = {}
    tasks: list[Task] = []

    def repack(task: Task, loops: list[Index], vector: Index, load: Expr) -> Expr:
        source: Stage = load.source
        axes = [axis for axis, position in enumerate(load.at) if vector in free_in(position)]
        reuse, maker = elements(loop.extent for loop in loops if loop not in load.free), makers.get(source)
        # A step may read one row of a history, and the copy would take all of it.
        reuse = min(reuse, elements(loop.extent for loop in task.loops) // max(elements(source.shape), 1))
        if len(axes) != 1 or reuse < heuristics.min_repack_reuse or (maker and maker.is_streamable):
            return load
        axis, layout = axes[0], maker.layout if maker and maker.layout else range(len(source.shape))
        if all(source.shape[faster] == 1 for faster in layout[layout.index(axis) + 1 :]):
            return load
        order = [*(other for other in range(len(source.shape)) if other != axis), axis]
        if (source, axis) not in copies:
            after = task.after if symbols_in(source.shape) & given.body.run_time_symbols else ()
            copy = copies[source, axis] = replace(_transposed(source, order), when=source.when, after=after)
            tasks.append(_task(copy, copy, [], reason="it is a transposed copy that vectors can load"))
        return copies[source, axis].load([load.at[other] for other in order], *load.args)

    for task in given.tasks:
        loops = long_loops(task.loops, heuristics)
        if len(loops) >= 2 and not (task.base or task.contraction or task.is_commit):
            rewrite = Rewriter(on_load=partial(repack, task, loops, _likely_vector(task, loops, heuristics)))
            if (repacked := task.rewritten(rewrite)).writes != task.writes:
                task = repacked
        tasks.append(task)
    return replace(given, tasks=tuple(tasks))


def _likely_vector(task: Task, loops: list[Index], heuristics: Heuristics) -> Index:
    """The innermost long loop, unless that is a short reduction just inside an axis of the result."""
    at, last = task.writes[0].at, loops[-1]
    is_short_reduction = last not in at and estimate(last.extent) <= heuristics.short_reduction
    return loops[-2] if len(loops) > 2 and is_short_reduction and loops[-2] in at else last


def _transposed(source: Stage, order: list[int]) -> Stage:
    shape = [source.shape[axis] for axis in order]
    body = source.load([indices(shape)[order.index(axis)] for axis in range(len(order))])
    return elementwise(f"{source.name}.T", shape, body, source.origin)
