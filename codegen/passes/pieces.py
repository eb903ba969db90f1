"""Writing the equal pieces of a joined array side by side, as the gradients of a recurrent cell's gates are.

A concatenation, or a sum of padded slices, tests at every element which piece it is in. A loop over the width
of one piece needs no tests. It is also the loop of the pieces' own tasks, so they pass on in registers.
"""

import math
from dataclasses import replace

from symgraph_codegen.dtypes import BOOL
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import COMPARISONS, Rewriter, const, postorder
from symgraph_codegen.ir.sizes import index
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.borders import as_test
from symgraph_codegen.passes.tasks import Task, TaskList, Write
from symgraph_codegen.target import Target


@each_body
def split_joins(given: TaskList, target: Target) -> TaskList:
    if not target.vectorizes:
        return given
    return replace(given, tasks=tuple(_in_pieces(task, target.heuristics) or task for task in given.tasks))


def _in_pieces(task: Task, heuristics: Heuristics) -> Task | None:
    """The task with a write for each piece of its last axis, if its loads' guards cut that evenly."""
    is_plain = not (task.combine or task.base or task.fold or task.is_commit or task.is_streamed)
    if not (is_plain and task.loops and len(task.writes) == 1):
        return None
    loop, length = task.loops[-1], task.loops[-1].extent
    if loop is task.row or task.writes[0].at[-1] is not loop or not isinstance(length, int):
        return None
    guards = postorder(load.args[0] for load in task.loads if load.args)
    tests = [
        (x, test.start, test.below)  # each has that answer below this edge, and the other from there on
        for x in guards
        if x.op in COMPARISONS and (test := as_test(x)) and test.counter is loop
        if isinstance(test.start, int) and test.below != test.above
    ]
    width = math.gcd(length, *(edge for _, edge, _ in tests if 0 < edge < length))
    if width < heuristics.min_piece_width or not 1 < length // width <= heuristics.max_fused_pieces:
        return None
    inner, writes = index(loop.depth, width), list[Write]()
    # Later passes take a loop that is a position of the first write to cover that whole axis. So the piece
    # at offset 0 comes last.
    for start in reversed(range(0, length, width)):
        answers = {x: const(below == (start < edge), BOOL) for x, edge, below in tests}
        writes += task.rewritten_writes(Rewriter({loop: inner + start}, known=answers))
    split = replace(task, loops=(*task.loops[:-1], inner), writes=tuple(writes))
    return split if split.cost <= 2 * task.cost else None  # each piece has a copy of the code that they share
