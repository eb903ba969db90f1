"""Keeping a streamed matmul for a later kernel, where that is faster than computing it again.

Streaming bounds the memory of an n-by-n product. One that fits the last cache needs no such bound.
"""

from collections import Counter
from dataclasses import replace

from symgraph_codegen.ir.sizes import volume
from symgraph_codegen.ir.stages import Stage
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import elements, multiply_add_cycles, traffic_cycles
from symgraph_codegen.passes.fusion import Group, GroupList
from symgraph_codegen.passes.tasks import Task
from symgraph_codegen.target import Target


@each_body
def keep_streams(given: GroupList, target: Target) -> GroupList:
    """The first kernel that streams such a product stores it, and the others read that."""
    streams = Counter(task.stage for group in given.groups for task in group.tasks if task.is_streamed)
    room = target.processor.caches[-1].size // 2
    first_group: dict[Stage, Group] = {}
    for group in (x for x in given.groups if x.when is None):
        for task in group.tasks:
            is_repeated = streams[task.stage] > 1 and task.stage not in first_group
            if is_repeated and task.contraction and streams.keys().isdisjoint(task.contraction.operands):
                size = volume(task.stage.shape) * task.stage.dtype.itemsize
                if isinstance(size, int) and size <= room and _is_faster_to_keep(task, target):
                    first_group[task.stage], room = group, room - size
    if not first_group:
        return given
    stored: set[Stage] = set()

    def rebuilt(group: Group) -> Group:
        nests = [nest for nest in group.nests if nest[0].stage not in stored]
        for position, (task, *_) in enumerate(nests):
            if first_group.get(task.stage) is group:
                stored.add(task.stage)
                nests[position] = (replace(task, is_streamed=False, reason="a later kernel needs it too"),)
        return replace(group, nests=tuple(nests))

    return replace(given, groups=tuple(map(rebuilt, given.groups)))


def _is_faster_to_keep(task: Task, target: Target) -> bool:
    dtype, size = task.stage.dtype, elements(task.stage.shape) * task.stage.dtype.itemsize
    computing = multiply_add_cycles(elements(loop.extent for loop in task.loops), dtype, target)
    return target.heuristics.kept_stream_passes * traffic_cycles(size, size, target) < computing
