"""Planning the caller's workspace, which holds the outputs' shapes, the program's slots and an arena.

The arena is for the buffers whose size the program sets. The plan never shrinks when a size grows, so a
workspace for the largest sizes serves all calls. Each call checks its needs against the plan.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from symgraph_codegen.backends.llvm.standalone.interface import ALIGNMENT, Variant
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.loops import THREADS, Loops, Reserve, Statement
from symgraph_codegen.ir.sizes import Size, maximum, round_up
from symgraph_codegen.passes.bounds import Range
from symgraph_codegen.passes.sizing import gap_after

_REGROWTH = 4  # the arena frees nothing, and the sizes of a block that doubles add up to this times its need


def shape_bytes(variant: Variant) -> int:
    return -(-8 * sum(map(len, variant.capacities)) // ALIGNMENT) * ALIGNMENT


def planned_bytes(variant: Variant, tree: Loops, spare_bytes: int) -> Size:
    """The size of the workspace, in terms of the symbols of the axes and `THREADS`."""
    always, at_examples = variant.bounds(), variant.bounds(at_examples=True)
    always.ranges[THREADS] = at_examples.ranges[THREADS] = Range(1, THREADS)
    total: Size = ALIGNMENT + shape_bytes(variant)  # the caller's pointer may need aligning
    total += sum(gap_after(x, ALIGNMENT) for x in tree.slots)
    needs_spare = False
    for size, copies in [*((x, 1) for x in tree.slots), *_blocks(tree.body)]:
        if (most := always.of(size).high) is None:
            most, needs_spare = at_examples.of(size).high or 0, True
        total += copies * (round_up(maximum(most, 0), ALIGNMENT) + ALIGNMENT * (copies > 1))
    return total + spare_bytes if needs_spare else total


def _blocks(body: Sequence[Statement]) -> Iterator[tuple[Size, int]]:
    """The bytes of each request to the arena, and how many times that it may take in all."""
    statements = list(loops.walk(body))
    reserves = [x for x in statements if isinstance(x, Reserve) and x.elements != 0]
    counts = Counter(x.buffer for x in reserves)
    repeated = {x.buffer for x in _in_loops(body) if isinstance(x, Reserve)}
    for buffer, elements in dict.fromkeys((x.buffer, x.elements) for x in reserves):
        yield elements * buffer.dtype.itemsize, _REGROWTH if counts[buffer] > 1 or buffer in repeated else 1


def _in_loops(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, loops.Loop):
            yield from loops.walk(statement.body)
        elif isinstance(statement, loops.When | loops.Scope):
            yield from _in_loops(statement.body)
