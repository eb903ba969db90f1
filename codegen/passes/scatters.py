"""Privatising scatters: a long scatter into zeros becomes a reduction across its items.

Threads must not add to one table at once, so a scatter runs on one thread. As a reduction it has a private
table for each chunk of items. It can then use every thread, and share a kernel with the work that feeds it.

A scatter whose rows are rows of its result, as in a convolution's gradient, needs no such table. Each block
writes its own zeros just before it adds to them.
"""

from collections import Counter
from dataclasses import replace

from symgraph_codegen.ir.expr import const
from symgraph_codegen.ir.sizes import Index, estimate
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import elements, long_loops
from symgraph_codegen.passes.tasks import Task, TaskList
from symgraph_codegen.target import Target


@each_body
def privatize_scatters(given: TaskList, target: Target) -> TaskList:
    heuristics = target.heuristics
    scatters = [x for x in given.tasks if x.base and not x.is_commit]
    if not (scatters and heuristics.fuses_scatters):
        return given
    makers = {task.stage: task for task in given.tasks if not task.is_commit}
    readers = Counter(x for task in given.tasks for x in (*(load.source for load in task.loads), *task.after))
    needed = {*given.body.program.results(), *given.copies.values()}
    changed: dict[Task, Task | None] = {}
    for task in scatters:
        fill = makers.get(task.base) if task.base else None
        if not (fill and task.combine == "add" and _is_zeros(fill) and readers[fill.stage] == 1):
            continue
        if estimate(task.work) < heuristics.parallel_work or fill.stage in needed:
            continue
        if task.row is not None and task.row_axis is not None:
            row = fill.writes[0].at[task.row_axis]
            if isinstance(row, Index) and row.extent == task.row.extent and len(fill.writes) == 1:
                changed[fill] = replace(fill, row=row, is_streamed=True, is_packed=True)
            continue
        items = [x for x in long_loops(task.loops, heuristics) if x not in task.writes[0].at]
        terms = elements(loop.extent for loop in task.loops)
        is_long = terms >= heuristics.min_private_terms * elements(task.stage.shape)
        if task.is_indexed and task.row is None and items and is_long:
            after = tuple(dict.fromkeys([*task.after, *fill.after]))
            changed |= {fill: None, task: replace(task, base=None, row=items[0], after=after)}
    return replace(given, tasks=tuple(filter(None, (changed.get(x, x) for x in given.tasks))))


def _is_zeros(task: Task) -> bool:
    is_plain = task.writes and not (task.combine or task.base)
    return bool(is_plain) and all(value is const(0, task.stage.dtype) for _, value in task.writes)
