"""Privatising scatters: a long scatter into zeros becomes a reduction across its items.

Threads must not add to one table at once, so a scatter runs on one thread. As a reduction it has a private
table for each chunk of items. It can then use every thread, and share a kernel with the work that feeds it.

A scatter whose rows are rows of its result, as in a convolution's gradient, needs no such table. Each block
writes its own zeros just before it adds to them.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from symgraph_codegen.dtypes import FLOAT32, SAFE_ADDITIONS
from symgraph_codegen.ir.expr import Expr, Rewriter, const, postorder
from symgraph_codegen.ir.sizes import Index, estimate
from symgraph_codegen.ir.stages import Stage
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import elements, long_loops
from symgraph_codegen.passes.tasks import Task, TaskList
from symgraph_codegen.target import CACHE_LINE, Target

_SCALAR_TERM = 16  # takes this many times as long as zeroing and adding up an element of a cached table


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
    fills: dict[Stage, Task] = {}  # the zeros of each scatter that may share its table
    for task in scatters:
        fill = makers.get(task.base) if task.base else None
        is_own = fill and readers[fill.stage] == 1 and fill.stage not in needed
        if not (fill and is_own and task.combine == "add" and _is_zeros(fill)):
            continue
        is_large = estimate(task.work) >= heuristics.parallel_work
        has_large_table = elements(task.stage.shape) >= heuristics.cached_elements
        if task.is_indexed and task.row is None and (is_large or has_large_table):
            fills[task.stage] = fill
        if not is_large:
            continue
        if task.row is not None and task.row_axis is not None:
            row = fill.writes[0].at[task.row_axis]
            if isinstance(row, Index) and row.extent == task.row.extent and len(fill.writes) == 1:
                changed[fill] = replace(fill, row=row, is_streamed=True, is_packed=True)
            continue
        items = [x for x in long_loops(task.loops, heuristics) if x not in task.writes[0].at]
        tables = _affordable_tables(task, target)
        if task.is_indexed and task.row is None and items and tables >= heuristics.min_private_tables:
            after = tuple(dict.fromkeys([*task.after, *fill.after]))
            changed |= {fill: None, task: replace(task, base=None, row=items[0], after=after, tables=tables)}
    tasks = _replaced(given.tasks, changed)
    terms = {
        x.stage: x for x in tasks if x.stage in fills and readers[x.stage] == 1 and x.stage not in needed
    }
    return replace(given, tasks=tuple(_with_sums_merged(tasks, terms, fills) if len(terms) > 1 else tasks))


def _replaced(tasks: Sequence[Task], changes: Mapping[Task, Task | None]) -> list[Task]:
    return [new for task in tasks if (new := changes.get(task, task))]


def _affordable_tables(task: Task, target: Target) -> int:
    """About the p that minimises the scatter's time over p plus that of p tables, as a power of two."""
    size = max(elements(task.stage.shape), 1)
    is_cached = 2 * size * task.stage.dtype.itemsize <= target.processor.caches[1].size
    width = elements(loop.extent for loop in task.loops if loop in task.writes[0].at)
    is_scalar = width * task.stage.dtype.itemsize < min(target.vector_bytes, CACHE_LINE // 2)
    terms = elements(loop.extent for loop in task.loops) * (_SCALAR_TERM if is_cached and is_scalar else 1)
    return 1 << max(math.isqrt(2 * terms // size), 1).bit_length() - 1


def _with_sums_merged(
    tasks: list[Task], terms: Mapping[Stage, Task], fills: Mapping[Stage, Task]
) -> list[Task]:
    """Scatters that are only added together, as the gradients of several gathers are, share one table."""
    merged: dict[Task, Task | None] = {}
    for reader in (x for x in tasks if not (x.combine or x.stage.region) and len(x.writes) == 1):
        exprs = postorder([reader.writes[0].value])
        uses = Counter(child for x in exprs for child in x.children)
        sums: dict[Expr, list[Task]] = {}  # each sum of scatters that nothing else needs a part of
        for x in exprs:
            if x.op == "load" and x.source in terms and x.at == reader.writes[0].at and not x.args:
                sums[x] = [terms[x.source]]
            elif x.op == "add" and all(y in sums and uses[y] == 1 for y in x.args):
                parts = [*sums[x.args[0]], *sums[x.args[1]]]
                if _can_share_table(parts):
                    del sums[x.args[0]], sums[x.args[1]]
                    sums[x] = parts
        known = {}
        for total, parts in ((x, y) for x, y in sums.items() if len(y) > 1):
            last = max(parts, key=tasks.index)
            writes = tuple(write for part in parts for write in part.writes)
            after = tuple(dict.fromkeys(x for part in parts for x in part.after))
            merged |= dict.fromkeys(parts) | {
                last: replace(last, writes=writes, after=after).with_loops(last.loops)
            }
            merged |= dict.fromkeys(fills[x.stage] for x in parts if x is not last)
            known[total] = last.stage.load(reader.writes[0].at)
        if known:
            merged[reader] = reader.rewritten(Rewriter(known=known))
    return _replaced(tasks, merged)


def _can_share_table(parts: Sequence[Task]) -> bool:
    first = parts[0]
    terms = len(parts) * elements(loop.extent for loop in first.loops)
    if first.stage.dtype == FLOAT32 and not (
        all(isinstance(x.extent, int) for x in first.loops)
        and all(isinstance(x, int) for x in first.stage.shape)
        and terms <= SAFE_ADDITIONS * elements(first.stage.shape)
    ):
        return False
    return len({(x.loops, x.row, x.stage.shape, x.stage.when, x.layout) for x in parts}) == 1


def _is_zeros(task: Task) -> bool:
    is_plain = task.writes and not (task.combine or task.base)
    return bool(is_plain) and all(value is const(0, task.stage.dtype) for _, value in task.writes)
