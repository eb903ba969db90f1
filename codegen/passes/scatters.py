"""Privatising scatters: a long scatter into zeros becomes a reduction across its items.

Threads must not add to one table at once, so a scatter runs on one thread. As a reduction it has a private
table for each chunk of items. It can then use every thread, and share a kernel with the work that feeds it.
"""

from collections import Counter
from dataclasses import replace

from symgraph_codegen.ir.expr import const
from symgraph_codegen.ir.sizes import estimate
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import elements, long_loops
from symgraph_codegen.passes.tasks import Task, TaskList
from symgraph_codegen.target import Target


@each_body
def privatize_scatters(given: TaskList, target: Target) -> TaskList:
    heuristics = target.heuristics
    scatters = [x for x in given.tasks if x.base and x.is_indexed and not x.is_commit and x.row is None]
    if not (scatters and heuristics.fuses_scatters):
        return given
    makers = {task.stage: task for task in given.tasks if not task.is_commit}
    readers = Counter(x for task in given.tasks for x in (*(load.source for load in task.loads), *task.after))
    changed: dict[Task, Task | None] = {}
    for task in scatters:
        fill = makers.get(task.base) if task.base else None
        if not (fill and task.combine == "add" and _is_zeros(fill) and readers[fill.stage] == 1):
            continue
        items = [x for x in long_loops(task.loops, heuristics) if x not in task.writes[0].at]
        terms = elements(loop.extent for loop in task.loops)
        if (
            items
            and terms >= heuristics.min_private_terms * elements(task.stage.shape)
            and estimate(task.work) >= heuristics.parallel_work
            and fill.stage not in (*given.body.program.results(), *given.copies.values())
        ):
            after = tuple(dict.fromkeys([*task.after, *fill.after]))
            changed |= {fill: None, task: replace(task, base=None, row=items[0], after=after)}
    return replace(given, tasks=tuple(filter(None, (changed.get(x, x) for x in given.tasks))))


def _is_zeros(task: Task) -> bool:
    is_plain = task.writes and not (task.combine or task.base)
    return bool(is_plain) and all(value is const(0, task.stage.dtype) for _, value in task.writes)
