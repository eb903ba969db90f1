"""Giving buffers their memory. Buffers whose live ranges do not overlap share it.

A temporary whose size is known when the call starts gets a slot in the arena. One whose size the program
sets is reserved where it is first used, and so is an output.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from functools import cache, reduce
from typing import TypeVar

from symgraph_codegen.ir import loops
from symgraph_codegen.ir.expr import Rewriter
from symgraph_codegen.ir.loops import Allocate, Buffer, Loop, Loops, Reserve, Statement, When, read
from symgraph_codegen.ir.sizes import Size, atoms, estimate, maximum, symbols_in
from symgraph_codegen.passes.base import Context
from symgraph_codegen.passes.rewriting import reads_in, substitute

S = TypeVar("S")


def reserve(tree: Loops, context: Context) -> Loops:
    """Insert a Reserve or an Allocate for each buffer whose size the program sets."""
    statements = list(loops.walk(tree.body))
    symbols = {x.symbol for x in statements if isinstance(x, loops.Bind)}
    if not symbols:
        return tree
    shapes = {buffer: stage.shape for stage, buffer in tree.external.items()}
    outputs = {buffer: shape for buffer, shape in shapes.items() if symbols_in(shape) & symbols}
    growing = {x.buffer for x in statements if isinstance(x, Reserve)}
    temporaries = (
        {x for x in _buffers_in(tree.body) if symbols_in([x.size]) & symbols} - growing - set(shapes)
    )
    body = _with_reserves(tree.body, temporaries, set())
    # An allocation can fail, so each comes before the first commit. Every Bind and every branch already does.
    cells = {tree.external[stage] for stage in context.supplied}
    commit = next((n for n, x in enumerate(body) if not cells.isdisjoint(_stored_by(x))), len(body))
    first_uses = _live_ranges(_uses(body[:commit], outputs.__contains__))
    allocations: dict[int, list[Statement]] = defaultdict(list)
    for buffer, shape in outputs.items():
        allocations[first_uses[buffer].start if buffer in first_uses else commit].append(
            Allocate(buffer, shape)
        )
    early = [x for n, statement in enumerate(body[:commit]) for x in (*allocations[n], statement)]
    late = sorted(body[commit:], key=lambda x: not isinstance(x, Reserve))
    return replace(tree, body=(*early, *allocations[commit], *late))


def _with_reserves(body: Sequence[Statement], buffers: Set[Buffer], live_out: Set[Buffer]) -> list[Statement]:
    """Reserve each of `buffers` before its first use. Those in `live_out` are used after the body too."""
    starting: dict[int, dict[Buffer, bool]] = defaultdict(dict)
    for buffer, live in _live_ranges(_uses(body, buffers.__contains__)).items():
        starting[live.start][buffer] = len(live) > 1 or buffer in live_out
    result: list[Statement] = []
    for position, statement in enumerate(body):
        new = starting[position]
        escaping = [buffer for buffer, escapes in new.items() if escapes]
        if new and isinstance(statement, When):
            # A size may be nonsense in a branch that is skipped, but later code still needs an address.
            result += [Reserve(buffer, 0) for buffer in escaping]
            statement = replace(
                statement, body=tuple(_with_reserves(statement.body, new.keys(), {*escaping}))
            )
        elif new and isinstance(statement, Loop) and _sizes_may_vary(statement):
            result += map(Reserve, escaping)
            statement = replace(
                statement, body=tuple(_with_reserves(statement.body, new.keys() - escaping, set()))
            )
        else:
            result += map(Reserve, new)
        result.append(statement)
    return result


def _sizes_may_vary(loop: Loop) -> bool:
    """If not, the temporaries of all the steps are reserved once, before the loop."""
    return any(isinstance(x, loops.Bind | When) for x in loops.walk(loop.body))


def share_reserved(tree: Loops, context: Context) -> Loops:
    """Merge reserved buffers of equal size and dtype whose live ranges do not overlap."""
    if not (context.shares_memory and any(isinstance(x, Reserve) for x in loops.walk(tree.body))):
        return tree
    merged = dict(_merged_buffers(tree.body, set()))
    if not merged:
        return tree
    rewrite = Rewriter()
    for old in reads_in(list(loops.walk(tree.body))):
        if old.source in merged:
            new = rewrite(old)  # its address may read other merged buffers
            rewrite.results[old] = read(merged[old.source], new.at[0], new.args)
    return replace(tree, body=substitute(tree.body, rewrite, merged))


def _merged_buffers(body: Sequence[Statement], outer: Set[Buffer]) -> Iterator[tuple[Buffer, Buffer]]:
    """Each buffer that can reuse another, and that one. A buffer lives in the body that first reserves it."""
    own = {x.buffer for x in body if isinstance(x, Reserve)} - outer
    uses = _uses(body, own.__contains__)
    owners: list[Buffer] = []
    for buffer, slot in _assign_slots(uses, lambda x: (x.dtype, x.size), lambda a, b: a == b).items():
        if slot < len(owners):
            yield buffer, owners[slot]
        else:
            owners.append(buffer)
    for statement in body:
        if isinstance(statement, Loop | When):
            yield from _merged_buffers(statement.body, own | outer)


def allocate(tree: Loops, context: Context, is_exempt: Callable[[Buffer], bool] = lambda _: False) -> Loops:
    """Give each remaining temporary a slot in the arena, unless the target provides its memory."""
    placed = {*tree.external.values(), *(x.buffer for x in loops.walk(tree.body) if isinstance(x, Reserve))}
    uses = _uses_by_kernel(tree.body, lambda x: x not in placed and not is_exempt(x))
    waste = context.target.heuristics.max_slot_waste

    def bytes_of(buffer: Buffer) -> Size:
        return buffer.size * buffer.dtype.itemsize

    @cache
    def block_bytes(size: Size) -> int | None:
        """The typical size of the threads' blocks of scratch, unless it is a literal for each thread."""
        is_varied = loops.THREADS in symbols_in([size]) and len(atoms(size)) > 1
        return estimate(size) if is_varied else None

    def holds(slot: Size, size: Size) -> bool:
        is_roomy = isinstance(slot, int) and isinstance(size, int) and size <= slot <= waste * size
        # Two kernels' blocks seldom have the same formula, so their slot takes the larger at run time.
        old, new = block_bytes(slot), block_bytes(size)
        is_alike = old is not None and new is not None and max(old, new) <= waste * min(old, new)
        return context.shares_memory and (slot == size or is_roomy or is_alike)

    arena, held = _assign_slots(uses, bytes_of, holds), defaultdict[int, dict[Size, None]](dict)
    for buffer, slot in arena.items():
        held[slot][bytes_of(buffer)] = None
    return replace(tree, arena=arena, slots=[reduce(maximum, sizes) for sizes in held.values()])


def _assign_slots(
    uses: list[list[Buffer]], size_of: Callable[[Buffer], S], holds: Callable[[S, S], bool]
) -> dict[Buffer, int]:
    """Linear scan: each buffer takes a free slot that holds it, or else opens a new one of its size."""
    live, slot_of, sizes = _live_ranges(uses), dict[Buffer, int](), list[S]()
    free: dict[S, list[int]] = defaultdict(list)
    for position, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in slot_of:
                size = size_of(buffer)
                fitting = next((slots for other, slots in free.items() if slots and holds(other, size)), None)
                if fitting is None:
                    sizes.append(size)
                slot_of[buffer] = len(sizes) - 1 if fitting is None else fitting.pop()
        for buffer in buffers:
            if live[buffer][-1] == position:
                free[sizes[slot_of[buffer]]].append(slot_of[buffer])
    return slot_of


def _uses(body: Sequence[Statement], is_wanted: Callable[[Buffer], bool]) -> list[list[Buffer]]:
    """The wanted buffers that each statement uses."""
    return [list(filter(is_wanted, dict.fromkeys(_buffers_in([statement])))) for statement in body]


def _uses_by_kernel(body: Sequence[Statement], is_wanted: Callable[[Buffer], bool]) -> list[list[Buffer]]:
    """As `_uses`, but a buffer that lives inside one iteration of a loop over items is used only there."""
    uses = _uses(body, is_wanted)
    live, found = _live_ranges(uses), list[list[Buffer]]()
    for statement, buffers in zip(body, uses, strict=True):
        if isinstance(statement, loops.ItemsLoop):
            outer = [buffer for buffer in buffers if len(live[buffer]) > 1]
            found += [outer, *_uses_by_kernel(statement.body, is_wanted), outer]
        else:
            found.append(buffers)
    return found


def _live_ranges(uses: list[list[Buffer]]) -> dict[Buffer, range]:
    """The positions from each buffer's first use to its last."""
    live: dict[Buffer, range] = {}
    for position, buffers in enumerate(uses):
        live |= {x: range(live[x].start if x in live else position, position + 1) for x in buffers}
    return live


def _stored_by(statement: Statement) -> Iterator[Buffer]:
    return (x.buffer for x in loops.walk([statement]) if isinstance(x, loops.Store))


def _buffers_in(body: Sequence[Statement]) -> Iterator[Buffer]:
    statements = list(loops.walk(body))
    yield from (expr.source for expr in reads_in(statements))
    for statement in statements:
        if isinstance(statement, loops.Store | loops.Sort | loops.Fail | When | Reserve):
            yield statement.buffer
        elif isinstance(statement, loops.Call):
            yield from (buffer for buffer, _, _ in statement.arrays)
        elif isinstance(statement, loops.NativeCall):
            yield from (x.buffer for x in statement.arguments if isinstance(x, loops.Address))
        elif isinstance(statement, loops.Transpose | loops.Pack):
            yield from (statement.result.buffer, statement.source.buffer)
        elif isinstance(statement, loops.Matmul):
            yield from (matrix.buffer for matrix in (statement.result, statement.left, statement.right))
