"""Lowering a program's guards, output shapes and workspace layout to a `Sizing`, for every back end."""

import math
from collections.abc import Sequence

from symgraph_codegen.ir import loops, sizes
from symgraph_codegen.ir.loops import THREADS, Loops
from symgraph_codegen.ir.sizes import Size, Symbol
from symgraph_codegen.ir.sizing import Sizing, given_sizes, headroom
from symgraph_codegen.ir.stages import Guard, Program, Signature

_UNBOUNDED_WORK = 1 << 62
# Large arrays are often whole pages long. Without a gap, a loop over many would use one set of the cache.
_GAP_BYTES, _MIN_STAGGERED_BYTES = 17 * 64, 256 << 10


def lower_sizing(
    program: Program, signature: Signature, tree: Loops, alignment: int, movable: bool
) -> Sizing:
    """With `movable`, every slot's offset is in the table, so that a caller can put the slot anywhere."""
    given, guards = {THREADS: None}, list(signature.guards)
    for _, _, size in given_sizes(signature):
        symbol = size if isinstance(size, Symbol) and size not in given else Symbol("given")
        given[symbol] = None
        if symbol is not size:
            guards.append(Guard(symbol - size, is_equality=True))

    def is_given(size: Size) -> bool:
        return all(x in given for x in sizes.atoms(size) if isinstance(x, Symbol))

    guards += _overflow_guards([shape for shape in signature.extents if all(map(is_given, shape))])
    derived: dict[Symbol, Size] = {Symbol("work"): tree.work if is_given(tree.work) else _UNBOUNDED_WORK}

    def define(name: str, size: Size) -> Symbol:
        derived[symbol := Symbol(name)] = size
        return symbol

    statements = list(loops.walk(tree.body))
    allocated = {x.buffer for x in statements if isinstance(x, loops.Allocate)}
    shapes = [
        None if tree.external[x] in allocated else tuple(define("length", size) for size in x.shape)
        for x in program.outputs
    ]
    # Slots of literal size go first, so that their offsets are literal too.
    offsets: dict[int, int | Symbol] = {}
    end: Size = 0
    gap: Size = 0
    for slot, size in sorted(enumerate(tree.slots), key=lambda item: not isinstance(item[1], int)):
        end += gap
        gap = gap_after(size, alignment)
        offsets[slot] = end if isinstance(end, int) and not movable else define("offset", end)
        end = offsets[slot] + sizes.round_up(size, alignment)
    reserved = dict.fromkeys(x.buffer for x in statements if isinstance(x, loops.Reserve))
    return Sizing(
        given=list(given),
        guards=guards,
        derived=derived,
        shapes=shapes,
        offsets=[offsets[slot] for slot in range(len(offsets))],
        workspace=define("workspace", end),
        bound=list(dict.fromkeys(x.symbol for x in statements if isinstance(x, loops.Bind))),
        blocks={buffer: number for number, buffer in enumerate(reserved, 1)},
    )


def gap_after(slot_bytes: Size, alignment: int) -> Size:
    """The unused bytes between a slot of the workspace and the next."""
    return sizes.round_up(_GAP_BYTES, alignment) if sizes.estimate(slot_bytes) >= _MIN_STAGGERED_BYTES else 0


def _overflow_guards(shapes: Sequence[Sequence[Size]]) -> list[Guard]:
    """Of shapes that have the same symbolic sizes, only the largest needs a guard."""
    largest: dict[tuple[Size, ...], int] = {}
    for shape in shapes:
        symbolic = tuple(x for x in shape if not isinstance(x, int))
        literal = math.prod(max(x, 1) for x in shape if isinstance(x, int))
        largest[symbolic] = max(literal, largest.get(symbolic, 1))
    return [Guard(headroom([n, *symbolic]), is_equality=False) for symbolic, n in largest.items()]
