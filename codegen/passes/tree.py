"""Building the loop tree: the kernels of each group, with the loops, branches and checks around them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, replace
from typing import NamedTuple, TypeAlias

from symgraph_codegen.ir import loops
from symgraph_codegen.ir.expr import select, value_of
from symgraph_codegen.ir.loops import Loop, Loops, Reserve, Statement, read
from symgraph_codegen.ir.sizes import LARGE, MAX_ELEMENTS, Size, Symbol, estimate, symbols_in, volume
from symgraph_codegen.ir.stages import Bind, HostCall, Procedure, Repeat, Stage
from symgraph_codegen.passes.base import Context, PerBody
from symgraph_codegen.passes.fusion import Group, GroupList
from symgraph_codegen.passes.item_runs import ItemGroup
from symgraph_codegen.passes.procedures import total_work
from symgraph_codegen.passes.storage import View, new_array
from symgraph_codegen.records import record

_MAX_COUNTED_STEPS = 1 << 32  # a larger bound on a loop that can stop would overflow the count of its work


@record
class StepLoop(Loop):
    """The sequential loop of a `Repeat`. A later pass decides how the target runs it."""

    work: Size = field(kw_only=True)  # of one step; it mentions no symbol that the step sets
    is_interruptible: bool = field(kw_only=True)


class Site(NamedTuple):
    """Where in the program a group runs."""

    views: dict[Stage, View]  # the stages in memory so far; building a group adds its results
    is_step: bool
    is_interruptible: bool  # no shared variable has been written yet


BuildKernels: TypeAlias = Callable[[Group, Site], Sequence[Statement]]


def name_kernels(given: PerBody[GroupList], context: Context) -> PerBody[GroupList]:
    """Number the kernels in the order that they first run, and drop the steps of dead loops."""
    numbers, steps = itertools.count(), dict[Repeat, GroupList]()

    def named(group: Group) -> Group:
        if isinstance(loop := group.region, Repeat):
            steps[loop] = all_named(given.steps[loop])
        return replace(group, name=f"k{next(numbers)}") if group.has_kernels else group

    def all_named(body: GroupList) -> GroupList:
        return replace(body, groups=tuple(map(named, body.groups)))

    return PerBody(all_named(given.main), steps)


def build_tree(bodies: PerBody[GroupList], context: Context, build_kernels: BuildKernels) -> Loops:
    """The tree, with no memory allocated yet. `build_kernels` is the target's way of running a group."""

    def shown_kernels(group: Group, site: Site) -> Sequence[Statement]:
        kernels = build_kernels(group, site)
        if context.on_kernels:
            context.on_kernels(kernels)
        return kernels

    body = bodies.main.body
    supplied = {stage: new_array(stage) for stage in context.supplied}
    outputs = {stage: new_array(stage) for stage in body.outputs}
    external = {stage: view.buffer for stage, view in (supplied | outputs).items()}
    views = supplied | {body.outputs[stage]: view for stage, view in outputs.items()}
    builder = _TreeBuilder(bodies, shown_kernels, context.target.heuristics.step_overhead)
    statements, work = builder.body(bodies.main, Site(views, is_step=False, is_interruptible=True), {})
    return Loops(tuple(statements), external, {}, [], work)


@record
class _TreeBuilder:
    bodies: PerBody[GroupList]
    build_kernels: BuildKernels
    step_overhead: int

    def body(self, given: GroupList, site: Site, grow: dict[Stage, Reserve]) -> tuple[list[Statement], Size]:
        """A body's statements and their work. `grow` makes room for each output that is a growing row."""
        views, checks = site.views, given.body.program.checks
        for task in reversed([task for group in given.groups for task in group.tasks]):
            for result, start in task.aliases.items():
                if result in views:
                    views[start] = views[result]  # work that ends in an output starts in its memory
                if result in grow:
                    grow[start] = grow.pop(result)
        statements: list[Statement] = []
        work: Size = 0
        for group in given.groups:
            if not site.is_step and any(task.is_commit for task in group.tasks):
                site = site._replace(is_interruptible=False)
            if grow:
                statements += [grow[x] for task in group.tasks for x in task.results if x in grow]
            part: list[Statement]
            match group.region:
                case Repeat() as loop:
                    part, cost = self._loop(loop, site)
                    statements += _before_first_step(loop, views)
                case HostCall() as call:
                    part, cost = [_host_call(call, views)], 0
                case Procedure() as procedure:
                    views.update({x: new_array(x) for x in procedure.results if x not in views})
                    part, cost = list(self.build_kernels(group, site)), total_work(procedure)
                case Bind(symbol, value):
                    part, cost = [loops.Bind(symbol, read(views[value].buffer, views[value].start))], 0
                case _:
                    part, cost = list(self.build_kernels(group, site)), sum(x.work for x in group.tasks)
                    failing = sorted((x for x in group.storage if x in checks), key=checks.__getitem__)
                    part += [loops.Fail(views[x].buffer, checks[x]) for x in failing]
            if isinstance(group, ItemGroup):
                statements = _with_item_kernels(statements, part, group.counters)
                cost *= volume(extent for _, extent in group.counters)
            else:
                statements += (
                    part if group.when is None else [loops.When(views[group.when].buffer, tuple(part))]
                )
            work += cost
        return statements, work

    def _loop(self, loop: Repeat, site: Site) -> tuple[list[Statement], Size]:
        views, step = site.views, self.bodies.steps[loop]
        inner = {stage: views[outer] for stage, outer in loop.reads.items()}
        grow: dict[Stage, Reserve] = {}
        for result, row in loop.writes.items():
            view, size = views.setdefault(result, new_array(result)), volume(row.shape)
            is_history, output = len(result.shape) > len(row.shape), step.body.outputs[row]
            inner[output] = View(
                view.buffer, row.shape, view.start + (loop.position * size if is_history else 0)
            )
            if result in loop.growing:
                rows = loop.counter + 1 if loop.steps_run else loop.count
                grow[output] = Reserve(view.buffer, rows * size if is_history else size, keep=True)
        views.update({result: inner[carry] for result, carry in loop.finals.items()})
        inner.update({x: new_array(x) for x in (loop.stop, step.body.step_count) if x is not None})
        body, work = self.body(step, Site(inner, True, site.is_interruptible), grow)
        if loop.stop is not None:
            body.append(loops.Scope((loops.StopIf(read(inner[loop.stop].buffer, 0)),)))
        work += self.step_overhead
        if step.body.run_time_symbols and symbols_in([work]) & loop.step.bound_symbols:
            work = min(estimate(work), MAX_ELEMENTS)  # it is needed before the step has set those symbols
        statements: list[Statement] = [
            StepLoop(
                loop.counter, 0, loop.count, tuple(body), work=work, is_interruptible=site.is_interruptible
            )
        ]
        if loop.steps_run and step.body.step_count:
            count = select(value_of(loop.count) > 0, read(inner[step.body.step_count].buffer, 0), 0)
            return [*statements, loops.Bind(loop.steps_run, count)], work * loop.steps_run
        is_unbounded = (
            loop.stop is not None and isinstance(loop.count, int) and loop.count > _MAX_COUNTED_STEPS
        )
        return statements, work * (LARGE if is_unbounded else loop.count)


def _with_item_kernels(
    body: Sequence[Statement], kernels: list[Statement], counters: Sequence[tuple[Symbol, Size]]
) -> list[Statement]:
    """The body with the kernels added inside loops over these counters, which it may end with already."""
    if not counters:
        return [*body, *kernels]
    (counter, extent), inside = counters[0], tuple[Statement, ...]()
    if body and isinstance(last := body[-1], Loop) and last.counter is counter:
        body, inside = body[:-1], last.body
    return [
        *body,
        loops.ItemsLoop(counter, 0, extent, tuple(_with_item_kernels(inside, kernels, counters[1:]))),
    ]


def _before_first_step(loop: Repeat, views: dict[Stage, View]) -> Iterator[Statement]:
    """These run even if a branch skips the loop, so that later code finds empty histories."""
    if loop.steps_run:
        yield loops.Bind(loop.steps_run, value_of(0))
    yield from (Reserve(views[result].buffer, 0) for result in loop.growing)


def _host_call(call: HostCall, views: dict[Stage, View]) -> Statement:
    for stage in call.results:
        views.setdefault(stage, new_array(stage))
    arrays = [(views[x].buffer, views[x].start, x.shape) for x in (*call.inputs, *call.results)]
    return loops.Call(call.function, tuple(arrays), (call.results[0].origin,))
