"""Fusing tasks into groups, and the tasks of a group into loop nests with many sinks.

A group becomes one kernel. It runs all of its nests on one block of rows before the next block, so its
tasks may depend on each other only within a row. A group of small tasks has no rows and no such limit.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple, TypeAlias

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import Expr, Rewriter, postorder
from symgraph_codegen.ir.sizes import Index, Size, estimate
from symgraph_codegen.ir.stages import Procedure, Region, Stage, elementwise
from symgraph_codegen.passes.base import Body, each_body
from symgraph_codegen.passes.cost import price
from symgraph_codegen.passes.task_cost import NestModel
from symgraph_codegen.passes.tasks import Task, TaskList, Write
from symgraph_codegen.records import record
from symgraph_codegen.target import Target

Nest: TypeAlias = tuple[Task, ...]  # tasks with the same loops, which run as one loop nest

_MINOR_SHARE = 16  # a task with this many times too little work for threads gains nothing from joining them


class StorageClass(Enum):
    REGISTER = "a register"  # only its own nest reads it
    BLOCK = "a block of scratch"  # only the same rows of its own group read it
    MEMORY = "memory"


@record
class Group:
    """A region is always alone in its group."""

    nests: tuple[Nest, ...]
    rows: Size | None
    when: Stage | None
    storage: Mapping[Stage, StorageClass] = field(default_factory=dict)
    name: str = ""  # of its kernel

    @cached_property
    def tasks(self) -> list[Task]:
        return [task for nest in self.nests for task in nest]

    @property
    def region(self) -> Region | None:
        return self.nests[0][0].stage.region

    @property
    def has_kernels(self) -> bool:
        return self.region is None or isinstance(self.region, Procedure)

    def __str__(self) -> str:
        rows = "" if self.rows is None else f" over {self.rows} rows"
        lines = [f"{self.name or 'group'}{rows}{f' if {self.when.name}' if self.when else ''}:"]
        for nest in self.nests:
            lines.append("    nest:")
            for task in nest:
                storage = self.storage.get(task.stage)
                lines.append(f"        {task}{f'  # in {storage.value}' if storage else ''}")
        return "\n".join(lines)


@record
class GroupList:
    body: Body
    groups: tuple[Group, ...]  # in the order that they run

    def __str__(self) -> str:
        return "\n".join(map(str, self.groups))


@each_body
def fuse(given: TaskList, target: Target) -> GroupList:
    """Greedy list scheduling: fill a group with every ready task that fits, then open the next."""
    heuristics = target.heuristics
    graph = _Dependencies(given, heuristics)
    backlog = sorted(graph.priority(task) for task, count in graph.waiting_for.items() if count == 0)
    groups: list[Group] = []
    while backlog:
        ready = [heapq.heappop(backlog) for _ in range(min(len(backlog), heuristics.max_fusion_candidates))]
        group = _OpenGroup(ready[0].task, graph, target)
        refused: list[_Priority] = []
        while ready and len(group.nests) < heuristics.max_nests:
            entry = heapq.heappop(ready)
            if not group.try_to_add(entry.task):
                refused.append(entry)
                continue
            for dependent in graph.release(entry.task):
                heapq.heappush(ready, graph.priority(dependent))
        for entry in (*ready, *refused):
            heapq.heappush(backlog, entry)
        groups.append(Group(tuple(map(tuple, group.nests)), group.rows, group.when))
    assert not any(graph.waiting_for.values())
    return GroupList(given.body, tuple(groups))


class _Priority(NamedTuple):
    """The least goes first. Running light tasks early leaves more heavy ones ready to fuse together."""

    is_commit: bool
    is_final: bool
    is_history: bool  # of a carry. It is best copied in the nest that overwrites the carry.
    weight: int
    is_pass: bool  # over data. A scalar or a fill that came between two such loops would keep them apart.
    position: int
    task: Task


class _Dependencies:
    """What each task waits for. A streamed task is never scheduled alone: it comes with each reader."""

    def __init__(self, given: TaskList, heuristics: Heuristics) -> None:
        tasks = given.tasks
        self.parallel_work, self.batch = heuristics.parallel_work, given.batch
        self.layouts = {task.stage: task.layout for task in tasks if task.layout}
        self.large_together = _large_together(tasks, heuristics)
        self.position = {task: position for position, task in enumerate(tasks)}
        self.overwrites = {value: cell for cell, value in given.copies.items()}
        values = {x: x.writes[0].value for x in tasks if given.body.is_step and x.writes and not x.combine}
        self.histories = {task for task, x in values.items() if x.op == "load" and x.source in given.copies}
        self.streams: dict[Task, list[Task]] = {}
        needs: dict[Task, dict[Task, None]] = {}
        makers = {stage: task for task in tasks if not task.is_commit for stage in task.results}
        readers: dict[Stage, dict[Task, None]] = defaultdict(dict)
        for task in tasks:
            direct = [makers[load.source] for load in task.loads if load.source in makers]
            streams = [x for source in direct if source.is_streamed for x in (*self.streams[source], source)]
            self.streams[task] = list(dict.fromkeys(streams))
            if not task.is_streamed:
                sources = [load.source for member in (*streams, task) for load in member.loads]
                sources += [x for member in (*streams, task) for x in member.after]
                sources += filter(None, [task.stage.when])
                needs[task] = {makers[x]: None for x in sources if x in makers and not makers[x].is_streamed}
                for source in sources:
                    readers[source][task] = None

        def precedes_commits(task: Task) -> bool:
            """Whatever can fail or be interrupted must. A branch reserves its own memory, which can fail."""
            may_reserve = task.stage.when is not None and bool(given.body.run_time_symbols)
            return bool(task.stage.region) or may_reserve or self.work(task) >= heuristics.interruptible_work

        self.checks = {makers[check] for check in given.body.program.checks}
        self.before_commits = {x for x in needs if not x.is_commit and precedes_commits(x)} | self.checks
        self.commits = [task for task in tasks if task.is_commit]
        previous: dict[Stage, Task] = {}
        self.dependents: dict[Task, list[Task]] = defaultdict(list)
        for task, sources_of_task in needs.items():
            if task.is_commit:  # it follows the readers of the old value, and earlier commits to its cell
                sources_of_task.update(dict.fromkeys([*readers[task.stage], previous.get(task.stage, task)]))
                sources_of_task.pop(task, None)
                previous[task.stage] = task
            for maker in sources_of_task:
                self.dependents[maker].append(task)
        self.waiting_for = {task: len(sources_of_task) for task, sources_of_task in needs.items()}
        for task in self.commits if self.before_commits else ():
            self.waiting_for[task] += 1
        # A final task feeds only results. It waits, to find others to fuse with and to write in place.
        self.is_final: dict[Task, bool] = {}
        for task in reversed(needs):
            users = [user for stage in task.results for user in readers[stage] if not task.is_commit]
            self.is_final[task] = all(self.is_final[x] and not (x.combine or x.stage.region) for x in users)
        self.is_final.update(dict.fromkeys(self.checks, False))

    def release(self, task: Task) -> Iterator[Task]:
        """Record that `task` is scheduled, and yield the tasks that become ready."""
        opens_commits = self.before_commits == {task}
        self.before_commits.discard(task)
        for dependent in (*self.dependents[task], *(self.commits if opens_commits else ())):
            self.waiting_for[dependent] -= 1
            if self.waiting_for[dependent] == 0:
                yield dependent

    def work(self, task: Task) -> int:
        return sum(estimate(member.work) for member in (*self.streams[task], task))

    def is_batched(self, task: Task) -> bool:
        is_array = len(task.loops) > 1 or self.work(task) * _MINOR_SHARE >= self.parallel_work
        return is_array and task.row is not None and task.row.extent == self.batch

    def is_small(self, task: Task) -> bool:
        needs_rows = self.streams[task] or self.is_batched(task) or task.tables
        return not (needs_rows or task in self.large_together) and self.work(task) < self.parallel_work

    def priority(self, task: Task) -> _Priority:
        weight = 0 if self.is_small(task) else self.work(task).bit_length()
        is_pass = bool(task.loops and task.loads)
        is_history, position = task in self.histories, self.position[task]
        return _Priority(task.is_commit, self.is_final[task], is_history, weight, is_pass, position, task)


def _large_together(tasks: Sequence[Task], heuristics: Heuristics) -> set[Task]:
    """The tasks that could run in one pass over the same rows, and whose work together is worth threads."""
    makers: dict[Stage, Task] = {}
    passes: dict[Task, int] = {}  # how many whole passes over other rows must come before each task
    runs: dict[tuple[int, Size], list[Task]] = defaultdict(list)
    linked: set[Task] = set()  # those that read another's rows, or whose rows another reads
    for task in (x for x in tasks if not x.is_commit):
        sources = [(makers[load.source], load) for load in task.loads if load.source in makers]
        passes[task] = max((passes[x] + (not _is_same_row(x, task, load)) for x, load in sources), default=0)
        linked.update(
            y for x, load in sources if _is_same_row(x, task, load) and not task.base for y in (x, task)
        )
        makers.update(dict.fromkeys(task.results, task))
        if task.row and task.loads and estimate(task.work) * _MINOR_SHARE >= heuristics.parallel_work:
            runs[passes[task], task.row.extent].append(task)
    least = 2 * heuristics.parallel_work
    # A matmul shares no nest, so only such a link brings it into a kernel with others.
    fusing = ([x for x in run if x in linked or not x.contraction] for run in runs.values())
    return {x for run in fusing if sum(estimate(x.work) for x in run) >= least for x in run}


def _is_same_row(writer: Task, reader: Task, load: Expr) -> bool:
    return bool(writer.writes) and writer.row_axis is not None and load.at[writer.row_axis] is reader.row


class _OpenGroup:
    """The group that is being filled. Its first task sets its rows and its condition."""

    def __init__(self, first: Task, graph: _Dependencies, target: Target) -> None:
        self.graph, self.target, self.heuristics, self.when = (
            graph,
            target,
            target.heuristics,
            first.stage.when,
        )
        self.rows = None if graph.is_small(first) or first.row is None else first.row.extent
        self.nests: list[list[Task]] = []
        self.writers: dict[Stage, tuple[int, Task]] = {}  # each with the position of its nest
        self.readers: dict[Stage, list[tuple[int, Task, Expr]]] = defaultdict(list)
        self.committed: set[Stage] = set()
        self.can_fail = False  # it computes a check, so it must not commit

    def try_to_add(self, task: Task) -> bool:
        """Add the task and the streams that it reads, if that is both legal and profitable."""
        members = [*self.graph.streams[task], task]
        if self.nests and not self._should_fuse(task, members):
            return False
        aligned = [self._aligned(member) for member in members if member.stage not in self.writers]
        if None in aligned or (len(members) > 1 and aligned[-1] is not task):
            return False
        for member in filter(None, aligned):
            self._add(member)
        self.can_fail |= task in self.graph.checks
        return True

    def _should_fuse(self, task: Task, members: list[Task]) -> bool:
        if task.stage.region or self.nests[0][0].stage.region or task.stage.when is not self.when:
            return False
        if self.rows is None:
            may_be_large = task.is_commit or self._is_plain_scatter(task)
            return self.graph.is_small(task) or (may_be_large and self._shares_work(task))
        if 0 < task.tables < self.heuristics.min_shared_tables:
            # Its few tables would leave as few chunks, and so as few threads, for far more work than its own.
            others = sum(estimate(x.work) for nest in self.nests for x in nest)
            if others > _MINOR_SHARE * estimate(task.work):
                return False
        return self.graph.is_batched(task) or any(map(self._shares_work, members))

    def _shares_work(self, task: Task) -> bool:
        reads_group = any(load.source in self.writers for load in task.loads)
        if reads_group or task.stage in self.writers:
            return True
        return self._shares_operand(task) or any(self._fits(task, x) for x in self.nests)

    def _shares_operand(self, task: Task) -> bool:
        """Whether it is a matmul that reads the same block of an operand as another does."""
        loads = [load for load in task.loads if task.contraction and task.row in load.free]
        return any(
            other.contraction and other.row in theirs.free
            for load in loads
            for _, other, theirs in self.readers.get(load.source, ())
        )

    def _aligned(self, task: Task) -> Task | None:
        """The task with a row that depends on no other row of this group, or None if it cannot join."""
        if any(stage in self.writers for stage in task.after):
            return None
        if task.is_commit and (self.can_fail or task.stage in self.committed):
            return None
        if self.rows is None:
            return task
        rows = [task.row]
        is_flexible = not (task.contraction or task.is_streamed or task.base or task.is_indexed or task.fold)
        if is_flexible and any(nest[0].contraction for nest in self.nests):
            rows += [loop for loop in task.loops if loop in task.writes[0].at]  # as the matmul's epilogue
        for row in rows:
            if row is not None and row.extent == self.rows:
                candidate = task if row is task.row else replace(task, row=row)
                if self._is_row_local(candidate):
                    return candidate
        return None

    def _is_row_local(self, task: Task) -> bool:
        pairs = [(self.writers[x.source][1], task, x) for x in task.loads if x.source in self.writers]
        if task.is_commit:
            pairs += [(task, reader, load) for _, reader, load in self.readers[task.stage]]
        return all(_is_same_row(*pair) for pair in pairs)

    def _fits(self, task: Task, nest: list[Task]) -> bool:
        first, limits = nest[0], self.heuristics
        if task.loops != first.loops or len(nest) >= limits.max_nest_tasks:
            return False
        others = [x for x in (task, first) if not self._is_plain_scatter(x)]
        if len({x.row for x in others}) > 1 or any(x.contraction or x.base or x.fold for x in others):
            return False
        return task.is_commit or (
            sum(member.sinks for member in nest) + task.sinks <= limits.max_sinks
            and sum(member.cost for member in nest) + task.cost <= limits.max_nest_cost
            and self._is_faster_together(task, nest)
        )

    def _is_faster_together(self, task: Task, nest: list[Task]) -> bool:
        """Sums over different loops cannot all stay in registers, which only shared work makes up for."""
        if len(task.loops) < 3 or not task.combine or estimate(task.work) < self.heuristics.parallel_work:
            return True
        if all(x.combine is None or set(x.writes[0].at) == set(task.writes[0].at) for x in nest):
            return True
        together, *apart = (
            NestModel(tasks, self.target).fastest(self.graph.layouts).cycles
            for tasks in ([*nest, task], nest, [task])
        )
        return together * self.heuristics.min_layout_gain <= sum(apart)

    def _is_plain_scatter(self, task: Task) -> bool:
        """Whether it adds at looked-up places on one thread. It can then share a pass with its gather."""
        is_serial = self.rows is None and self.heuristics.fuses_scatters and task.base is not None
        return is_serial and task.is_indexed and task.combine == "add" and not task.is_commit

    def _transposes(self, task: Task) -> bool:
        return task.stage.keeps_layout and bool(task.transposed_loops(self.heuristics))

    def _add(self, task: Task) -> None:
        """Put the task in the earliest nest after its sources and the readers of what it overwrites."""
        earliest = 0
        for load in task.loads:
            if load.source in self.writers:
                position, writer = self.writers[load.source]
                # In the nest of a transposing copy, a reader would gather each element from the source.
                may_share = _is_pointwise(writer, load) and (task.is_commit or not self._transposes(writer))
                may_share &= load.source is not task.base
                earliest = max(earliest, position if may_share else position + 1)
        if cell := task.stage if task.is_commit else self.graph.overwrites.get(task.stage):
            for position, _, load in self.readers[cell]:
                earliest = max(earliest, position if _is_pointwise(task, load) else position + 1)
        count = len(self.nests)
        position = next((n for n in range(earliest, count) if self._fits(task, self.nests[n])), count)
        if position == count:
            self.nests.append([])
        self.nests[position].append(task)
        if task.is_commit:
            self.committed.add(task.stage)
        else:
            self.writers[task.stage] = position, task
        for load in task.loads:
            self.readers[load.source].append((position, task, load))


def _is_pointwise(writer: Task, load: Expr) -> bool:
    """Whether the load reads an element that the writer finishes in the same iteration."""
    return writer.combine is None and any(load.at == at for at, _ in writer.writes)


@each_body
def cache_costly_values(given: GroupList, target: Target) -> GroupList:
    """CSE across a group: if two nests compute one costly value, the first stores it for the second."""
    groups = (x if x.rows is None else _with_cached_values(x, target.heuristics) for x in given.groups)
    return replace(given, groups=tuple(groups))


def _with_cached_values(group: Group, heuristics: Heuristics) -> Group:
    nests = list(group.nests)
    first_computed: dict[tuple[tuple[Index, ...], Expr], int] = {}
    cached: dict[Expr, Expr] = {}
    for position, nest in enumerate(group.nests):
        loops, row = nest[0].loops, nest[0].row
        if nest[0].contraction or len(loops) < 2:
            continue
        reused: dict[Expr, Expr] = {}
        for expr in postorder(value for task in nest for _, value in task.writes):
            if price(expr) < heuristics.min_cached_cost or len(expr.free) != len(loops):
                continue
            earlier = first_computed.setdefault((loops, expr), position)
            if earlier != position and nests[earlier][0].row is row and not nests[earlier][0].fold:
                if expr not in cached:
                    stage = elementwise(f"kept_{expr.op}", [loop.extent for loop in loops], expr)
                    stage = replace(stage, when=group.when)
                    task = Task(stage, loops, (Write(loops, expr),), reason="two nests need it", row=row)
                    nests[earlier] += (task,)
                    cached[expr] = stage.load(loops)
                reused[expr] = cached[expr]
        if reused:
            rewrite = Rewriter(known=reused)
            nests[position] = tuple(task.rewritten(rewrite) for task in nest)
    return replace(group, nests=tuple(nests))
