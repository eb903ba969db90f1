"""The estimated time of tasks that share a nest, before their arrays have addresses."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from symgraph_codegen.ir.expr import Expr, postorder
from symgraph_codegen.ir.sizes import Index, Size, estimate, lookups_in
from symgraph_codegen.ir.stages import Stage
from symgraph_codegen.passes.borders import flattened_tests
from symgraph_codegen.passes.cost import elements, is_thin
from symgraph_codegen.passes.nest_cost import (
    Access,
    Kind,
    Steps,
    fastest,
    lanes_for,
    operations_of,
    profile_of,
    steps_of,
)
from symgraph_codegen.passes.tasks import Task
from symgraph_codegen.target import Target

Layouts: TypeAlias = Mapping[Stage, tuple[int, ...]]  # axes, slowest first; missing or empty means C order

_DWARFING = 4  # times longer
_TYPICAL_BLOCK = 32  # rows; the real number depends on the group that the tasks join


class Estimate(NamedTuple):
    cycles: float
    vector: Index | None


def nest_overhead(target: Target) -> float:
    """The wait between two nests, while a store reaches the load that needs it."""
    return 3 * target.processor.latency


def first_vector(task: Task, target: Target) -> int:
    """The depth of the innermost wide loop. Vectors go no further out, so that tasks agree and can fuse."""
    lengths = [estimate(loop.extent) for loop in task.loops]
    for depth in reversed(range(1, len(lengths))):
        # Inside a sum over pairs of points, even a wide axis of dimensions may be the worse one.
        is_dwarfed = depth > 1 and task.combine and lengths[depth - 1] >= _DWARFING * lengths[depth]
        is_pairwise = is_dwarfed and lengths[depth - 2] >= _DWARFING * lengths[depth]
        if not (is_pairwise or is_thin(lengths[depth], task.stage.dtype, target)):
            return depth
    return 0


class NestModel:
    """Tasks with the same loops, which can be priced in any layouts of the stages that they use."""

    def __init__(self, tasks: Sequence[Task], target: Target) -> None:
        self.loops, self.row, self.target = tasks[0].loops, tasks[0].row, target
        exprs = postorder(x for task in tasks for at, value in task.writes for x in (value, *lookups_in(at)))
        self.operations, self.lanes = operations_of(exprs, self.loops), lanes_for(exprs, target)
        own = {task.stage for task in tasks if not task.is_commit}  # these are passed on in registers
        accesses = [(Kind.LOAD, x.source, x.at) for x in exprs if x.op == "load" and x.source not in own]
        for task in tasks:
            kind = Kind.STORE if task.combine in (None, "last") or task.along is not None else Kind.COMBINE
            accesses += [(kind, task.stage, at) for at, _ in task.writes]
        # For each access, the steps of the loops along each axis.
        self.accesses = [(kind, x, [steps_of(y, self.loops) for y in at]) for kind, x, at in accesses]
        self.stages = {stage for _, stage, _ in accesses}
        self.collapsible = self._collapsible(exprs)
        self.first_vector = first_vector(tasks[0], target)

    def _collapsible(self, exprs: Sequence[Expr]) -> range:
        """The loops that no use of a position keeps from joining the next one."""
        last, positions = len(self.loops) - 1, {x for x in exprs if x.op == "index" and x.free}
        if not positions or last < 1:
            return range(last)
        outer, inner = self.loops[-2:]
        tests = flattened_tests(exprs, outer, inner, self.target)
        used = (arg for x in exprs if x not in tests for arg in x.args if arg in positions)
        is_flat = tests and all(x.free.isdisjoint((outer, inner)) for x in used)
        return range(last - 1, last) if is_flat else range(0)

    def added_code(self, unrolled: Sequence[Index]) -> int:
        """How many operations and accesses unrolling these loops would add."""

        def extra_copies(loops: Iterable[int]) -> int:
            return elements(self.loops[n].extent for n in loops if self.loops[n] in unrolled) - 1

        every = range(len(self.loops))
        added = sum(x.simple * extra_copies(n for n in every if x.loops >> n & 1) for x in self.operations)
        moving = ((n for n in every if any(x[n] != 0 for x in along)) for _, _, along in self.accesses)
        return added + sum(map(extra_copies, moving))

    def fastest(self, layouts: Layouts) -> Estimate:
        loops = self.loops
        accesses = [
            Access(kind, self._steps(stage, along, layouts.get(stage, ())), stage.dtype.itemsize)
            for kind, stage, along in self.accesses
        ]
        trips: list[Size] = [loop.extent for loop in loops]
        # Where a loop continues the one inside it, the two are collapsed into that one.
        for n in self.collapsible:
            length = estimate(trips[n + 1])
            if all((x := a.steps[n + 1]) is not None and a.steps[n] == x * length for a in accesses):
                trips[n : n + 2] = 1, trips[n] * trips[n + 1]
        blocks = 1.0
        if self.row in loops and (rows := estimate(trips[row := loops.index(self.row)])) > _TYPICAL_BLOCK:
            trips[row], blocks = _TYPICAL_BLOCK, rows / _TYPICAL_BLOCK
        order = fastest(
            profile_of(trips, self.lanes, self.operations, accesses), self.target, self.first_vector
        )
        cycles = order.cycles * blocks + (nest_overhead(self.target) if loops else 0)
        return Estimate(cycles, None if order.vector is None else loops[order.vector])

    def _steps(self, stage: Stage, along: list[Steps], layout: tuple[int, ...]) -> Steps:
        steps: Steps = (0,) * len(self.loops)
        length = 1
        for axis in reversed(layout or range(len(along))):
            pairs = zip(steps, along[axis], strict=True)
            steps = tuple(None if x is None or y is None else x + y * length for x, y in pairs)
            length *= estimate(stage.shape[axis])
        return steps
