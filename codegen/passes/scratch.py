"""Sharing a kernel's blocks of scratch by liveness, so that a softmax works in place in one array."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from symgraph_codegen.ir.sizes import Size, volume
from symgraph_codegen.ir.stages import Stage
from symgraph_codegen.passes.fusion import Nest, StorageClass
from symgraph_codegen.passes.items import ItemLoop, Items
from symgraph_codegen.passes.tasks import Task


def scratch_owners(
    items: Items, row_shape: Callable[[Task], Sequence[Size]], may_be_padded: Callable[[Task], bool]
) -> dict[Stage, Stage]:
    """For each stage in scratch, the first that uses its memory. `row_shape` is that of a block's row."""
    tasks = items.group.tasks
    owners = {x.stage: x.stage for x in tasks if items.group.storage[x.stage] is StorageClass.BLOCK}
    scattered = {stage for task in tasks if task.base for stage in (task.stage, task.base)}
    readers = _count_readers(tasks)

    def room(task: Task) -> Hashable:
        """Blocks that share must have one size, or a thread's part of one would overlap another thread's."""
        return task.stage.dtype, volume(row_shape(task)), may_be_padded(task)

    def address(task: Task, at: Sequence[Size]) -> list[tuple[Size, Size]]:
        shape = row_shape(task)
        return [
            (at[a], shape[a]) for a in task.layout or range(len(at)) if shape[a] != 1 or a == task.row_axis
        ]

    def may_overwrite(task: Task, old: Task, nest: Nest) -> bool:
        """Whether the nest reads each element of `old` only in the iteration where the task writes it."""
        if task.combine or len(task.writes) > 1 or all(x.source is not old.stage for x in task.loads):
            return False
        loads = (load for reader in nest for load in reader.loads if load.source is old.stage)
        return all(address(old, load.at) == address(task, task.writes[0].at) for load in loads)

    def share(parts: Sequence[Nest | ItemLoop]) -> None:
        """Inside an item loop, only the stages that live within one iteration share, and with each other."""
        live: list[Task] = []
        free: list[Task] = []
        unread = _count_readers(task for part in parts for task in _tasks_in(part))
        local = {x for x in owners if unread[x] == readers[x] and x not in scattered}
        for part in parts:
            unread.subtract(_count_readers(_tasks_in(part)))
            dying = [x for x in live if not unread[x.stage]]
            live = [x for x in live if unread[x.stage]]
            if isinstance(part, ItemLoop):
                share(part.body)
                free += dying
                continue
            for task in (x for x in part if x.stage in local):
                options = [x for x in dying if may_overwrite(task, x, part)] + free[::-1]
                old = next((x for x in options if room(x) == room(task)), None)
                if old:
                    (dying if old in dying else free).remove(old)
                    owners[task.stage] = owners[old.stage]
                live.append(task)
            free += dying

    share(items.parts)
    return owners


def _count_readers(tasks: Iterable[Task]) -> Counter[Stage]:
    return Counter(source for task in tasks for source in {load.source for load in task.loads})


def _tasks_in(part: Nest | ItemLoop) -> Iterator[Task]:
    if isinstance(part, ItemLoop):
        yield from (task for inner in part.body for task in _tasks_in(inner))
    else:
        yield from part
