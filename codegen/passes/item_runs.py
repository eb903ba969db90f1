"""Running several kernels on one long item of a batch at a time, such as a head of attention.

The values that pass between those kernels are then stored for one item only.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import field, replace

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import Expr, Rewriter
from symgraph_codegen.ir.sizes import Index, Size, Symbol, estimate, indices
from symgraph_codegen.ir.stages import Stage, loops_of
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import elements
from symgraph_codegen.passes.fusion import Group, GroupList, Nest
from symgraph_codegen.passes.tasks import Task, Write
from symgraph_codegen.records import record
from symgraph_codegen.target import Target

_MAX_EARLIER_GROUPS = 4  # that join a run before its first stream
_MAX_REPEATED_SHARE = 0.25  # of a run's work, in tasks that are the same for every item


@record
class ItemGroup(Group):
    """Neighbouring groups with the same counters run inside one nest of loops over them."""

    counters: tuple[tuple[Symbol, Size], ...] = field(kw_only=True)  # outermost first, with their extents


@each_body
def loop_over_items(given: GroupList, target: Target) -> GroupList:
    groups, done, position = list(given.groups), 0, 0
    while position < len(groups) and not given.body.run_time_symbols:
        batch = _batch_of_long_items(groups[position], target.heuristics)
        for start in range(max(done, position - _MAX_EARLIER_GROUPS), position + 1) if batch else ():
            run = _Run(batch)
            while start + len(run.groups) < len(groups):
                following = groups[start + len(run.groups)]
                if not (start + len(run.groups) <= position or run.is_read_by(following)) or not run.add(
                    following
                ):
                    break
            stop = start + len(run.groups)
            needed = _needed_by([*groups[:start], *groups[stop:]]) | {*given.body.program.results()}
            if stop > position and run.pays(needed, given.body.program.checks.keys(), target.heuristics):
                groups[start:stop] = new = run.finished(needed)
                done = start + len(new)
                break
        position = max(position + 1, done)
    return replace(given, groups=tuple(groups))


def _batch_of_long_items(group: Group, heuristics: Heuristics) -> tuple[Size, ...]:
    """The batch axes of a matmul that the group streams, if its matrices are too large to take whole."""
    shapes = (x.stage.shape for x in group.tasks if x.is_streamed and x.contraction)
    shape = next((x for x in shapes if elements(x[-2:]) > heuristics.max_item_elements), ())
    return tuple(length for length in shape[:-2] if length != 1)


def _needed_by(groups: Sequence[Group]) -> set[Stage]:
    """The stages that these groups take from others."""
    needed: set[Stage] = set()
    for group in groups:
        needed.update(filter(None, [group.when]), (x for task in group.tasks for x in task.after))
        needed |= {x.source for task in group.tasks for x in task.loads} - {
            task.stage for task in group.tasks
        }
    return needed


class _Run:
    """Neighbouring groups in which no item depends on another."""

    def __init__(self, batch: tuple[Size, ...]) -> None:
        self.batch = batch
        self.groups: list[Group] = []
        self.loops: dict[
            Task, tuple[Index, ...]
        ] = {}  # over the batch; none if it is the same for every item
        self.axes: dict[Stage, list[int]] = {}  # of the batch, in each stage that is made an item at a time
        self.totals: dict[
            Stage, Task
        ] = {}  # reductions across the items, which are complete only after the run

    def is_read_by(self, group: Group) -> bool:
        return any(load.source in self.axes for task in group.tasks for load in task.loads)

    def add(self, group: Group) -> bool:
        """Add the group, if it can run an item at a time."""
        if group.region or group.when:
            return False
        before = self.loops.copy(), self.axes.copy(), self.totals.copy()
        if all(map(self._add_task, group.tasks)) and not (
            self._divides_batch(group)
            and any(x.is_streamed or x.contraction or x.is_indexed for x in group.tasks)
        ):
            self.groups.append(group)
            return True
        self.loops, self.axes, self.totals = before
        return False

    def _divides_batch(self, group: Group) -> bool:
        return group.rows is not None and any(task.row in self.loops[task] for task in group.tasks)

    def _add_task(self, task: Task) -> bool:
        if (
            task.is_commit
            or task.base
            or (task.fold and task.row_axis is None)
            or any(load.source in self.totals for load in task.loads)
        ):
            return False
        items = {
            tuple(x.at[axis] for axis in self.axes[x.source]) for x in task.loads if x.source in self.axes
        }
        leading = tuple(x for x in task.writes[0].at if x != 0)[: len(self.batch)]
        if not items and not self._runs_over_batch(leading):
            self.loops[task] = ()
            return True
        if len(items) > 1 or not self._runs_over_batch(item := next(iter(items), leading)):
            return False
        loops = self.loops[task] = loops_of(item)
        if task.along in loops or (task.contraction and not set(loops).isdisjoint(task.contraction.loops)):
            return False
        if all(loop in task.writes[0].at for loop in loops):
            self.axes[task.stage] = [task.writes[0].at.index(loop) for loop in loops]
            return True
        self.totals[task.stage] = task
        return bool(task.combine) and not (task.fold or task.is_streamed or task.is_indexed)

    def _runs_over_batch(self, at: Sequence[Size]) -> bool:
        return tuple(loop.extent for loop in dict.fromkeys(loops_of(at))) == self.batch

    def pays(self, needed: Set[Stage], checks: Set[Stage], heuristics: Heuristics) -> bool:
        """Whether it saves much memory, and repeats little work. `needed` holds what other code reads."""
        repeated = [task for task, loops in self.loops.items() if not loops]
        # With no items, a repeated task would never run.
        if any(task.stage in needed for task in repeated) or any(task.stage in checks for task in self.loops):
            return False
        work = sum(estimate(task.work) for group in self.groups for task in group.tasks)
        if sum(estimate(task.work) for task in repeated) * elements(self.batch) > _MAX_REPEATED_SHARE * work:
            return False
        private = (_needed_by(self.groups) & self.axes.keys()) - needed
        return sum(elements(x.shape) * x.dtype.itemsize for x in private) >= heuristics.min_item_run_bytes

    def finished(self, needed: Set[Stage]) -> list[Group]:
        """The groups for one item, and then those that combine the items' totals."""
        counters = [Symbol(f"item{axis}") for axis in range(len(self.batch))]
        around = tuple(zip(counters, self.batch, strict=True))
        needed = {*needed, *(x for task in self.loops for x in task.after)}
        one_item: dict[Stage, Stage] = {}  # each stage that is kept for one item, and the stage that does so

        def redirect(load: Expr) -> Expr:
            return one_item[load.source].load(load.at, *load.args) if load.source in one_item else load

        groups: list[Group] = []
        endings: list[Group] = []
        for group in self.groups:
            rows = None if self._divides_batch(group) else group.rows
            nests: list[Nest] = []
            copies: list[Task] = []
            for nest in group.nests:
                nests.append(())
                for task in nest:
                    item: dict[Index, Size] = dict(zip(self.loops[task], counters, strict=False))
                    stage, at = task.stage, task.writes[0].at
                    # A kernel finishes the whole of a reduction across its rows, so that gets one item only.
                    is_copied = stage in self.totals or (stage in needed and task.row_axis is None)
                    if item and (is_copied or stage not in needed):
                        shape = tuple(1 if x in item else n for x, n in zip(at, stage.shape, strict=True))
                        one_item.setdefault(stage, replace(stage, shape=shape))
                    if is_copied:
                        copy, ending = _into_all_items(task, one_item[stage], item)
                        copies.append(copy)
                        endings += ending
                    new, stage = task.rewritten(Rewriter(item, redirect)), one_item.get(stage, stage)
                    writes = tuple(Write(stage.load(at).at, value) for at, value in new.writes)
                    loops, row = (
                        tuple(x for x in task.loops if x not in item),
                        None if rows is None else task.row,
                    )
                    nests[-1] += (replace(new, stage=stage, loops=loops, writes=writes, row=row),)
            groups.append(ItemGroup(tuple(nests), rows, None, counters=around))
            if copies:
                groups.append(ItemGroup(tuple((x,) for x in copies), None, None, counters=around))
        return groups + endings


def _into_all_items(task: Task, source: Stage, item: Mapping[Index, Size]) -> tuple[Task, list[Group]]:
    """The task that copies one item's result into place, and any group that then reduces across the items."""
    own = indices(source.shape)
    at = [item.get(x, y) if isinstance(x, Index) else y for x, y in zip(task.writes[0].at, own, strict=True)]
    summed = [loop for loop in item if loop not in task.writes[0].at]
    write = Write((*(item[loop] for loop in summed), *at), source.load(own))
    if not summed:
        return Task(task.stage, loops_of(own), (write,), layout=task.layout, reason=task.reason), []
    shape = (*(loop.extent for loop in summed), *task.stage.shape)
    items, each = replace(task.stage, name=f"{task.stage.name}_items", shape=shape), indices(shape)
    across, kept = each[: len(summed)], each[len(summed) :]
    total = Task(
        task.stage,
        loops_of([*kept, *across]),
        (Write(kept, items.load(each)),),
        task.combine,
        layout=task.layout,
        reason=task.reason,
    )
    return Task(items, loops_of(own), (write,), reason=task.reason), [Group(((total,),), None, None)]
