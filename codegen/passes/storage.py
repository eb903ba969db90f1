"""Each task's storage class, and the views through which kernels address arrays in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from symgraph_codegen.dtypes import DType
from symgraph_codegen.ir.expr import Expr, Rewriter
from symgraph_codegen.ir.loops import WORKER, Buffer, read
from symgraph_codegen.ir.sizes import Size, flatten, volume
from symgraph_codegen.ir.stages import Stage
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.fusion import Group, GroupList, Nest, StorageClass
from symgraph_codegen.passes.tasks import Task
from symgraph_codegen.records import record
from symgraph_codegen.target import Target


@each_body
def assign_storage(given: GroupList, target: Target) -> GroupList:
    """Escape analysis: give each task the nearest storage that all of its readers can reach."""
    program = given.body.program
    escapes = {*program.outputs, *program.checks, *program.updates}
    for group in given.groups:
        escapes.update(filter(None, [group.when]), _read_from_outside(group.tasks))
    # A scatter and its base share their storage.
    for task in reversed([task for group in given.groups for task in group.tasks]):
        if task.base and (task.stage in escapes or task.base in escapes):
            escapes.update([task.stage, task.base])

    def with_storage(group: Group) -> Group:
        leaves_nest = set[Stage]().union(*map(_read_from_outside, group.nests))
        storage = {}
        for task in group.tasks:
            if task.stage in escapes:
                storage[task.stage] = StorageClass.MEMORY
            elif task.stage not in leaves_nest and task.combine is None:
                storage[task.stage] = StorageClass.REGISTER
            elif group.rows is None or task.row_axis is None:
                storage[task.stage] = StorageClass.MEMORY
            else:
                storage[task.stage] = StorageClass.BLOCK
        return replace(group, storage=storage)

    return replace(given, groups=tuple(x if x.region else with_storage(x) for x in given.groups))


def _read_from_outside(tasks: Sequence[Task]) -> set[Stage]:
    return {load.source for task in tasks for load in task.loads} - {task.stage for task in tasks}


@record
class View:
    """An array inside a buffer. `order` lists its axes, slowest first; empty means C order."""

    buffer: Buffer
    shape: tuple[Size, ...]
    start: Size = 0
    order: tuple[int, ...] = ()

    def offset(self, at: Sequence[Size]) -> Size:
        axes = self.order or range(len(at))
        return flatten([at[axis] for axis in axes], [self.shape[axis] for axis in axes]) + self.start


def new_array(stage: Stage, order: tuple[int, ...] = ()) -> View:
    """A new buffer that holds the whole stage."""
    return View(Buffer(stage.name, stage.dtype, volume(stage.shape)), stage.shape, 0, order)


def thread_blocks(name: str, dtype: DType, count: Size, threads: Size, gap_bytes: int) -> tuple[Buffer, Size]:
    """A new buffer with `count` elements for each thread, and where those of the running thread start.

    A core's prefetcher runs on past the end of what it accesses. Without a gap before each block, it would
    take lines from the core that is writing them, though no line is shared.
    """
    gap = gap_bytes // dtype.itemsize
    return Buffer(name, dtype, threads * (gap + count)), WORKER * (gap + count) + gap


def declare_results(group: Group, views: dict[Stage, View], scratch: Callable[[Task], View]) -> None:
    """Add the group's results to `views`. `scratch` gives the room for one block of a task."""
    for task in group.tasks:
        if task.base is not None and not task.is_commit:
            views[task.stage] = views[task.base]
        elif group.storage[task.stage] is StorageClass.BLOCK:
            views[task.stage] = scratch(task)
        elif group.storage[task.stage] is StorageClass.MEMORY and task.stage not in views:
            views[task.stage] = new_array(task.stage, task.layout)


def stored_writes(
    nest: Nest, group: Group, views: dict[Stage, View]
) -> Iterator[tuple[Task, tuple[Size, ...], Expr]]:
    """What a nest stores, with loads turned into reads of buffers. Its own values are forwarded."""
    forwarded: dict[tuple[Stage, tuple[Size, ...]], Expr] = {}

    def to_read(load: Expr) -> Expr:
        if (load.source, load.at) in forwarded:
            return forwarded[load.source, load.at]
        view = views[load.source]
        return read(view.buffer, view.offset(load.at), load.args)

    rewrite = Rewriter(on_load=to_read)
    for task in nest:
        for at, value in task.rewritten_writes(rewrite):
            if task.combine is None and not task.is_commit:
                forwarded[task.stage, at] = value
            if group.storage[task.stage] is not StorageClass.REGISTER and value.op != "undefined":
                yield task, at, value
