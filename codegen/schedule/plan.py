"""The whole schedule, from a program of stages to a loop tree."""

from dataclasses import dataclass, replace

from codegen.ir.loops import Fail, Loops, Statement
from codegen.ir.sizes import Size
from codegen.ir.stages import Program, Stage, in_order
from codegen.ir.verifier import verify
from codegen.schedule.fusion import fuse
from codegen.schedule.kernels import KernelBuilder
from codegen.schedule.memory import View, homes, plan_arena, whole
from codegen.schedule.placement import place
from codegen.schedule.shaping import commit, shape_tasks
from codegen.target import Target


@dataclass(frozen=True)
class Schedule:
    loops: Loops
    reasons: dict[Stage, str]


def schedule(program: Program, supplied: list[Stage], target: Target, flush_denormals: bool) -> Schedule:
    views = {stage: whole(stage) for stage in [*supplied, *program.outputs]}
    external = {stage: view.buffer for stage, view in views.items()}
    scheduler = _Scheduler(target, flush_denormals)
    body = scheduler.statements(program, views)
    arena, slots = plan_arena(body, set(external.values()))
    return Schedule(Loops(tuple(body), external, arena, slots, scheduler.work), scheduler.reasons)


class _Scheduler:
    def __init__(self, target: Target, flush_denormals: bool) -> None:
        self.target, self.flush_denormals = target, flush_denormals
        self.reasons: dict[Stage, str] = {}
        self.work: Size = 0
        self.kernels = 0

    def statements(self, program: Program, views: dict[Stage, View]) -> list[Statement]:
        stages = in_order(program.results())
        for stage in stages:
            verify(stage)
        scatters = [stage for stage in stages if stage.base is not None]
        stored = {stage.base: "a scatter starts from it" for stage in scatters if stage.base}
        stored |= dict.fromkeys(scatters, "a scatter")
        stored |= dict.fromkeys(program.updates.values(), "an update")
        stored |= dict.fromkeys(program.checks, "a check") | dict.fromkeys(program.outputs, "an output")
        placement = place(program, stored)
        tasks = shape_tasks(placement)
        tasks += [
            replace(commit(cell, value), checks=tuple(program.checks))
            for cell, value in program.updates.items()
        ]
        groups = fuse(tasks, program)
        # A scatter into an output starts there.
        for stage in reversed(scatters):
            if stage in views and stage.base is not None:
                views[stage.base] = views[stage]
        body: list[Statement] = []
        interruptible = True
        self.reasons |= placement.reasons
        for group, places in zip(groups, homes(groups, {*views, *program.checks}), strict=True):
            interruptible &= not any(task.is_commit for task in group.tasks)
            builder = KernelBuilder(group, places, views, self.target)
            name, self.kernels = f"k{self.kernels}", self.kernels + 1
            body += builder.build(name, interruptible, self.flush_denormals)
            body += [
                Fail(views[check].buffer, n) for n, check in enumerate(program.checks) if check in places
            ]
            self.work += sum(task.work for task in group.tasks)
            for stage, home in places.items():
                if stage in self.reasons:
                    self.reasons[stage] += f"; {name} has it {home.value}"
        return body
