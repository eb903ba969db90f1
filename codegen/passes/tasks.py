"""Tasks: each stage that was not inlined, as one loop nest's worth of work that can fuse with others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import Expr, Rewriter, loads_in, postorder
from symgraph_codegen.ir.printer import format_writes
from symgraph_codegen.ir.sizes import (
    Index,
    Size,
    free_in,
    index,
    indices,
    lookups_in,
    volume,
)
from symgraph_codegen.ir.stages import Fold, Repeat, Stage, copy_of, loops_of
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
    has_free_layout: bool = False  # no reader needs it in C order
    reason: str = ""  # why it is not inlined
    is_commit: bool = False  # it overwrites a cell, which is its `stage`
    is_streamable: bool = False
    is_packed: bool = False  # it is streamable, but does not steer its reader's choice of rows
    is_streamed: bool = False  # each kernel that reads it computes it again, a block of rows at a time
    tables: int = 0  # the most chunks of a scatter in which each chunk adds to a private table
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
        return cost(x for at, value in self.writes for x in (value, *lookups_in(at))) + combining

    @property
    def along(self) -> Size | None:
        """The loop of a prefix or a sort. One thread takes all of it, so it cannot be the task's row."""
        return None if self.fold is None or self.fold.axis is None else self.writes[0].at[self.fold.axis]

    @cached_property
    def is_indexed(self) -> bool:
        """Whether it writes at places that it looks up."""
        return bool(self.writes and lookups_in(self.writes[0].at))

    @property
    def sinks(self) -> int:
        """The accumulators and streams of stores that it adds to a nest. A temporary seldom needs one."""
        if self.is_indexed:
            return 1
        return 0 if self.has_free_layout and not self.combine else len(self.writes)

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

    def with_loops(self, kept: Sequence[Index]) -> Task:
        """The task with these of its loops, in this order, and with the others unrolled."""
        # Numbering loops by depth gives tasks over one space the same indices, so interning gives CSE.
        renamed = {loop: index(depth, loop.extent) for depth, loop in enumerate(kept)}
        fuses_multiply = self.combine == "add" and not (self.base or self.is_indexed)
        terms: dict[tuple[Size, ...], list[Expr]] = defaultdict(list)
        for assignment in unrollings([loop for loop in self.loops if loop not in kept]):
            for at, value in self.rewritten_writes(Rewriter(renamed | assignment)):
                terms[at].append(_with_sign_inside(value) if fuses_multiply else value)
        # A reduction whose loops are all unrolled is elementwise, and can pass its values on in registers.
        is_finished = len(kept) < len(self.loops) and set(kept) <= set(self.writes[0].at)
        is_finished &= not (self.base or self.is_indexed)
        return replace(
            self,
            combine=None if is_finished and self.writes[0].value.dtype == self.stage.dtype else self.combine,
            loops=tuple(renamed.values()),
            writes=tuple(Write(at, combined(self.combine or "", values)) for at, values in terms.items()),
            contraction=self.contraction and self.contraction.rewritten(Rewriter(renamed)),
            row=self.row and renamed.get(self.row),
        )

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
    """Make the tasks, unrolling short loops that lie among two or more long ones.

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
        streams = (flow.placements.get(x) for x in (stage, *(load.source for load in definition.loads)))
        has_stream = any(x and x.strategy is Strategy.STREAMABLE for x in streams)
        most = flow.most_unrolled if has_stream else heuristics.short_loop
        unrolled = _loops_to_unroll(definition, stacks, most, heuristics) if may_unroll else []
        layout = placement.layout
        if readers_unroll and any(loop in definition.at for loop in unrolled):
            layout = tuple(sorted(layout or range(len(stage.shape)), key=lambda axis: axis not in short))
        task = _task(
            stage,
            definition,
            unrolled,
            contraction,
            layout=layout,
            has_free_layout=placement.has_free_layout,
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


def _loops_to_unroll(stage: Stage, stacks: Shapes, most: int, heuristics: Heuristics) -> list[Index]:
    # The matrices of a matmul's stack stay apart, so that a kernel can take them one at a time.
    items = {position for load in stage.loads if load.source.shape in stacks for position in load.at[:-2]}
    short = [x for x in stage.loops if is_short(x.extent, heuristics) and not _is_batch(x, stage, heuristics)]
    short = [x for x in short if x not in items]
    fits = elements(loop.extent for loop in short) <= most
    # A total of arrays that have all its loops shares no work, and its loops collapse into one long one.
    is_flat = not loops_of(stage.at) and all(len(x.free) in (0, len(stage.loops)) for x in stage.loads)
    return short if fits and len(stage.loops) - len(short) >= 2 and not is_flat else []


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
    writes = (Write(definition.at, definition.body),)
    more |= {"base": definition.base, "after": definition.after, "fold": definition.fold}
    task = Task(stage, definition.loops, writes, definition.combine, contraction=contraction, **more)
    return task.with_loops([loop for loop in definition.loops if loop not in unrolled])


def _with_sign_inside(term: Expr) -> Expr:
    """Write a sum's term -(a * b) as (-a) * b, which the accumulator takes in one fused multiply-add."""
    if not term.is_float:
        return term
    sign, product = 1, term
    while product.op == "neg":
        sign, product = -sign, product.args[0]
    if product.op != "mul":
        return term
    return product if sign > 0 else -product.args[0] * product.args[1]
