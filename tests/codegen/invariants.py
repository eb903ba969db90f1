"""What must hold after each pass of the scheduler. Each holds after later passes of the same form too."""

from collections import Counter

from symgraph_codegen.backends.cuda.machine import SharedBuffer
from symgraph_codegen.ir import loops, sizes
from symgraph_codegen.ir.expr import postorder
from symgraph_codegen.ir.sizes import Poly, flatten, stride, symbols_in
from symgraph_codegen.ir.stages import Repeat, is_view
from symgraph_codegen.passes.base import PerBody
from symgraph_codegen.passes.dataflow import Strategy
from symgraph_codegen.passes.fusion import StorageClass
from symgraph_codegen.passes.simplify import divides


def check_schedule(schedule):
    """Every pass must have an entry in `CHECKS`, so that a new one is not left out."""
    active, form = [], None
    for name, result in schedule.results.items():
        values = list(result) if isinstance(result, PerBody) else [result]
        if type(values[0]) is not form:
            active, form = [], type(values[0])
        active += CHECKS[name]
        for check in active:
            for value in values:
                check(value)


def is_supplied(stage):
    return stage.body is None and stage.region is None


def no_output_grows(body):
    assert not any(isinstance(x.region, Repeat) and x in x.region.growing for x in body.program.outputs)


def sources_come_first(flow):
    defined = set()
    for stage, definition in flow.definitions.items():
        assert all(x in defined or is_supplied(x) for x in definition.sources())
        defined.add(stage)
    assert all(x in defined or is_supplied(x) for x in flow.required)


def each_cell_is_updated(flow):
    assert Counter([*flow.copies, *{x.base for x in flow.scatters}]) == Counter(
        flow.body.program.updates.keys()
    )


def views_are_inlined(flow):
    for definition in flow.definitions.values():
        for load in definition.loads:
            source = flow.definitions.get(load.source)
            if source is not None and not flow.placements and is_view(source):
                assert divides(load) and divides(source.body)


def nothing_is_dead(flow):
    read = {x for definition in flow.definitions.values() for x in definition.sources()}
    assert flow.placements or flow.definitions.keys() <= read | flow.required.keys()


def no_required_stage_expands(flow):
    assert flow.expanding.isdisjoint(flow.required)


def contractions_are_matmuls(flow):
    for stage, (rows, columns, depth, left, right, *_) in flow.contractions.items():
        definition = flow.definitions[stage]
        assert definition.combine == "add" and {left, right} == set(definition.body.args)
        result = flatten(definition.at, definition.shape)
        assert (stride(result, columns), stride(result, depth)) == (1, 0)
        assert {rows, depth} <= left.free and {depth, columns} <= right.free and rows not in right.free


def inlined_stages_are_gone(flow):
    for stage, placement in flow.placements.items():
        assert (stage in flow.definitions) == (placement.strategy is not Strategy.INLINE)
        assert stage not in flow.required or placement.strategy is Strategy.STORED
        assert not placement.layout or sorted(placement.layout) == list(range(len(stage.shape)))


def tasks_follow_their_sources(given):
    made = set()
    for task in given.tasks:
        assert all(x in made or is_supplied(x) for x in (*task.after, *(load.source for load in task.loads)))
        assert all(value.free <= set(task.loops) for _, value in task.writes)
        if task.contraction:
            assert set(task.contraction.loops) <= set(task.loops)
            assert {task.contraction.left, task.contraction.right} == set(task.writes[0].value.args)
        made.update(task.results)


def streams_are_read_by_row(given):
    streams = {task.stage: task for task in given.tasks if task.is_streamed}
    for task in given.tasks:
        assert task.row is None or (task.row in task.loops and task.row is not task.along)
        assert all(x.at[streams[x.source].row_axis] is task.row for x in task.loads if x.source in streams)


def groups_respect_dependencies(given):
    earlier, committed = set(), set()
    for group in given.groups:
        assert len(group.tasks) == 1 or not any(task.stage.region for task in group.tasks)
        own = {}
        for task in group.tasks:
            assert task.stage.when is group.when and earlier.issuperset(task.after)
            assert group.rows is None or task.row.extent == group.rows
            for load in task.loads:
                assert load.source not in committed
                if writer := own.get(load.source):
                    assert group.rows is None or load.at[writer.row_axis] is task.row
                else:
                    assert (
                        load.source in earlier
                        or is_supplied(load.source)
                        or load.source.name.startswith("kept")
                    )
            if task.is_commit:
                assert earlier.issuperset(given.body.program.checks)
            else:
                own.update(dict.fromkeys(task.results, task))
        assert not (committed and group.region)
        committed.update(task.stage for task in group.tasks if task.is_commit)
        earlier.update(stage for stage, task in own.items() if not task.is_streamed)
    assert committed == given.body.program.updates.keys()
    assert all(task.loops == nest[0].loops for group in given.groups for nest in group.nests for task in nest)


def readers_reach_their_storage(given):
    in_memory = set()
    for group in given.groups:
        for nest in group.nests:
            for load in (load for task in nest for load in task.loads if not is_supplied(load.source)):
                if group.storage.get(load.source) is StorageClass.REGISTER:
                    assert any(task.stage is load.source for task in nest)
                else:
                    assert load.source in group.storage or load.source in in_memory
        in_memory.update(x for x, storage in group.storage.items() if storage is StorageClass.MEMORY)
        in_memory.update(group.region.results if group.region else ())
    assert in_memory.issuperset(given.body.program.outputs)


def kernels_have_names(given):
    assert all(bool(group.name) == group.has_kernels for group in given.groups)


def _sizes(statement):
    """The sizes that a statement evaluates itself."""
    exprs = postorder(loops.expressions(statement))
    own = [
        getattr(statement, name, 0)
        for name in ("start", "stop", "step", "offset", "chunks", "elements", "length", "keep")
    ]
    own += [*getattr(statement, "shape", ()), *getattr(statement, "extents", ())]
    own += [statement.work] if isinstance(statement, loops.Poll) else []
    return [x for x in (*own, *(size for expr in exprs for size in expr.at)) if isinstance(x, Poly)]


def _buffers(statement):
    """The buffers that a statement accesses itself."""
    found = [x.source for x in postorder(loops.expressions(statement)) if x.op == "read"]
    match statement:
        case loops.Store() | loops.Sort() | loops.Fail() | loops.When():
            found.append(statement.buffer)
        case loops.Call():
            found += [buffer for buffer, _, _ in statement.arrays]
        case loops.NativeCall():
            found += [x.buffer for x in statement.arguments if isinstance(x, loops.Address)]
        case loops.Transpose() | loops.Pack():
            found += [statement.result.buffer, statement.source.buffer]
        case loops.Matmul():
            found += [x.buffer for x in (statement.result, statement.left, statement.right)]
    return found


def sizes_are_bound_before_use(tree):
    statements = list(loops.walk(tree.body))
    unbound = {x.symbol for x in statements if isinstance(x, loops.Bind)}
    for statement in statements:
        assert symbols_in(_sizes(statement)).isdisjoint(unbound)
        if isinstance(statement, loops.Bind):
            unbound.discard(statement.symbol)
        if isinstance(statement, loops.Kernel):
            assert not list(loops.resizing_statements(statement.body))


def memory_is_reserved_before_use(tree):
    statements = list(loops.walk(tree.body))
    symbols = {x.symbol for x in statements if isinstance(x, loops.Bind)}
    reserved = set()
    for statement in statements:
        if isinstance(statement, loops.Reserve | loops.Allocate):
            reserved.add(statement.buffer)
        assert all(x in reserved for x in _buffers(statement) if symbols_in([x.size]) & symbols)


def _with_items_unrolled(body):
    for statement in body:
        yield from (
            _with_items_unrolled(statement.body) if isinstance(statement, loops.ItemsLoop) else [statement]
        )


def live_buffers_have_slots_of_their_own(tree):
    statements = list(loops.walk(tree.body))
    assert not symbols_in(tree.slots) & {x.symbol for x in statements if isinstance(x, loops.Bind)}
    elsewhere = {*tree.external.values(), *(x.buffer for x in statements if isinstance(x, loops.Reserve))}
    tenants, evicted = {}, set()
    for statement in _with_items_unrolled(tree.body):
        used = {x for part in loops.walk([statement]) for x in _buffers(part)} - elsewhere
        used = {x for x in used if not isinstance(x, SharedBuffer)}
        assert len({tree.arena[x] for x in used}) == len(used) and used.isdisjoint(evicted)
        for buffer in used:
            slot = tree.arena[buffer]
            spare = tree.slots[slot] - buffer.size * buffer.dtype.itemsize
            assert all(sizes.replace(spare, lambda _, n=n: n) >= 0 for n in (1, 70, 5000))
            evicted.update({tenants.get(slot, buffer)} - {buffer})
            tenants[slot] = buffer


# A pass with no check of its own must keep those of the passes before it true.
CHECKS = {
    "split_bodies": [no_output_grows],
    "plan_updates": [sources_come_first, each_cell_is_updated],
    "simplify": [views_are_inlined],
    "eliminate_dead_stages": [nothing_is_dead],
    "find_expanding": [no_required_stage_expands],
    "merge_reductions": [],
    "match_contractions": [contractions_are_matmuls],
    "place": [inlined_stages_are_gone],
    "merge_rows": [],
    "unroll": [tasks_follow_their_sources],
    "choose_rows": [streams_are_read_by_row],
    "privatize_scatters": [],
    "choose_layouts": [],
    "split_joins": [],
    "fuse": [groups_respect_dependencies],
    "keep_streams": [],
    "cache_costly_values": [],
    "loop_over_items": [],
    "assign_storage": [readers_reach_their_storage],
    "name_kernels": [kernels_have_names],
    "tile_and_vectorize": [sizes_are_bound_before_use],
    "map_to_threads": [sizes_are_bound_before_use],
    "share_panels": [],
    "poll_between_steps": [],
    "promote_scalars": [],
    "grow_between_strips": [],
    "outline_loops": [],
    "join_launches": [],
    "reserve": [memory_is_reserved_before_use],
    "share_reserved": [],
    "allocate": [live_buffers_have_slots_of_their_own],
}
