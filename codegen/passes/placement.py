"""Placement: whether each stage is inlined, streamed a block at a time, or stored.

A value is stored only when that is cheaper than rematerialising it. `_decide` holds the whole policy.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.combiners import COMBINERS, SORT
from symgraph_codegen.ir.expr import Rewriter
from symgraph_codegen.ir.sizes import Index, estimate, free_in, lookups_in
from symgraph_codegen.ir.stages import Stage, inline, is_view
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import (
    arithmetic_cycles,
    cost,
    elements,
    long_loops,
    traffic_cycles,
)
from symgraph_codegen.passes.dataflow import Dataflow, Placement, Strategy
from symgraph_codegen.passes.simplify import divides, reduced_loops, with_inlined
from symgraph_codegen.target import Target


@each_body
def find_expanding(flow: Dataflow, target: Target) -> Dataflow:
    """Mark the stages that are far larger than the stored arrays they come from, as n * n is than n * d."""
    heuristics = target.heuristics
    footprint: dict[Stage, int] = {}  # for each expanding stage, the size of the largest such array
    depth: Counter[Stage] = Counter()  # how many reductions rematerialising it would repeat
    stored_sums: set[Stage] = set()  # large reductions that do not expand, and what is made from them
    factor = heuristics.expansion_factor
    for stage, definition in flow.definitions.items():
        size, sources = elements(stage.shape), [load.source for load in definition.loads]
        must_be_stored = definition.base or stage.fold or stage.keeps_layout or stage in flow.required
        if size < heuristics.cached_elements or must_be_stored:
            continue
        loops = long_loops(definition.loops, heuristics)
        extents = sorted(estimate(loop.extent) for loop in loops if loop in definition.at)
        if len(extents) < 2:
            continue
        largest = max((footprint.get(x) or elements(x.shape) for x in sources), default=1)
        depth[stage] = max((depth[x] for x in sources if x in footprint), default=0)
        if definition.combine:
            depth[stage] += 1
            reduced = elements(loop.extent for loop in reduced_loops(definition))
            expands = factor * largest <= size and factor * reduced <= extents[-2]
        else:
            # Recomputing a sum of stored matmuls, such as a residual stream, would read every one of them.
            reads_stored = any(x in stored_sums and elements(x.shape) >= size for x in sources)
            expands = factor * largest <= size or (any(x in footprint for x in sources) and not reads_stored)
        if expands and depth[stage] <= heuristics.max_recomputed_reductions:
            footprint[stage] = largest
        elif definition.combine or not stored_sums.isdisjoint(sources):
            stored_sums.add(stage)
    return replace(flow, expanding=frozenset(footprint))


@dataclass
class _Uses:
    """How the other stages read one stage."""

    reads: float = 0  # of each element, by all readers together
    repeats: float = 0  # the most reads of each element by one load
    copies: int = 0  # the most loads of it in one reader
    needs_memory: str | None = None  # why it must be stored
    is_reshaped: bool = False  # a load merges its axes
    loads: int = 0
    feeds_matmul: bool = False
    is_right_operand: bool = False
    feeds_scalar_loop: bool = False  # a prefix reads it, one element after another
    is_guarded: bool = False  # a load under a condition may ask for positions outside it


@each_body
def place(flow: Dataflow, target: Target) -> Dataflow:
    """Give each stage a placement, and substitute the inlined ones into their readers."""
    heuristics = target.heuristics
    uses_of = _uses(flow, heuristics)
    definitions: dict[Stage, Stage] = {}
    placements: dict[Stage, Placement] = {}
    inlined: dict[Stage, Stage] = {}
    axis_orders: dict[Stage, Sequence[int]] = {}
    substitute = Rewriter(on_load=lambda x: inline(inlined[x.source], x) if x.source in inlined else x)
    for stage, definition in flow.definitions.items():
        if definition.body is None:
            if stage.region is not None:
                definitions[stage] = definition
            continue
        uses, loops = uses_of[stage], in_memory_order(definition, axis_orders, heuristics)
        sources = [inlined[load.source] for load in definition.loads if load.source in inlined]
        if sources:
            definition = with_inlined(definition, substitute, sources)
        placement = _decide(definition, uses, stage in flow.expanding, flow.most_unrolled, target)
        is_in_matmul = uses.feeds_matmul or stage in flow.contractions
        needs_c_order = uses.needs_memory or uses.is_reshaped or stage.keeps_layout or is_in_matmul
        if placement.strategy is Strategy.STORED and not needs_c_order:
            # A temporary keeps the order of its source, so a chain on a transposed array stays contiguous.
            layout = () if loops == definition.loops else _layout(definition, loops)
            placement = placement._replace(has_free_layout=True, layout=layout)
            if layout:
                axis_orders[stage] = layout
        placements[stage] = placement
        if placement.strategy is Strategy.INLINE:
            inlined[stage] = definition
            axis_orders[stage] = [definition.at.index(loop) for loop in loops]
        elif loops != definition.loops and (definition.combine or placement.layout):
            definitions[stage] = replace(definition, loops=loops)
        else:
            definitions[stage] = definition
    return replace(flow, definitions=definitions, placements=placements)


def _decide(
    definition: Stage, uses: _Uses, is_expanding: bool, most_unrolled: int, target: Target
) -> Placement:
    assert definition.body is not None
    heuristics = target.heuristics
    if uses.needs_memory:
        return Placement(Strategy.STORED, uses.needs_memory)
    is_large = elements(definition.shape) >= heuristics.min_packed_elements
    if definition.keeps_layout and is_large and uses.is_right_operand and uses.loads == 1:
        return Placement(Strategy.PACKED, "it is a rearranged copy for one matmul")
    if definition.keeps_layout:
        return Placement(Strategy.STORED, "a reader needs it in C order")
    if uses.is_reshaped:
        return Placement(Strategy.STORED, "a reshape merges its axes, which is free only in memory")
    if definition.combine and is_expanding:
        return Placement(Strategy.STREAMABLE, "it is a short reduction, far larger than its sources")
    if definition.combine:
        return Placement(Strategy.STORED, "it is a reduction")
    if uses.is_guarded and definition.body.op == "call":
        return Placement(Strategy.STORED, "inlining could call a user's function on masked-out elements")
    price = cost([definition.body])
    if price * uses.copies > heuristics.max_inline_cost and not is_view(definition):
        return Placement(Strategy.STORED, "its expression is too long to inline")
    kept = Strategy.STREAMABLE if is_expanding else Strategy.STORED
    # Such a copy is best made just before it is read, so that it never leaves the cache.
    is_masked_copy = definition.body.op == "select" and price <= heuristics.max_masked_copy_cost
    if uses.feeds_matmul and uses.loads == 1 and is_masked_copy and is_large and not is_expanding:
        return Placement(Strategy.PACKED, "it is a masked copy for one matmul")
    if uses.feeds_matmul:
        return Placement(kept, "it is an operand of a matmul")
    if uses.feeds_scalar_loop and price > target.processor.latency:  # which would hide that many operations
        return Placement(kept, "the prefix that reads it would compute it without vectors")
    if is_expanding:
        # Its readers in one nest share it, as do the copies of an unrolled loop.
        if uses.repeats > most_unrolled and not _is_cheaper_to_repeat(definition, uses.repeats, target):
            return Placement(kept, "it is far larger than its sources, and is read many times")
        return Placement(Strategy.INLINE, "it is far larger than its sources")
    if uses.reads <= 1:
        return Placement(Strategy.INLINE, "each element is read once")
    if not definition.loops and price <= heuristics.max_recomputed_scalar_cost:
        return Placement(Strategy.INLINE, "it is a cheap scalar, which is hoisted out of the loops")
    if _is_cheaper_to_repeat(definition, uses.reads, target):
        return Placement(Strategy.INLINE, "computing it again costs no more than storing and loading it")
    return Placement(Strategy.STORED, "each element is read more than once")


def _is_cheaper_to_repeat(definition: Stage, reads: float, target: Target) -> bool:
    """Whether rematerialising each element for that many reads takes less time than keeping it."""
    assert definition.body is not None
    processor, dtype, count = target.processor, definition.dtype, elements(definition.shape)

    def access(stage: Stage) -> float:
        """Fusion usually keeps a value in a block of scratch, so no further away than the second cache."""
        footprint = min(elements(stage.shape) * stage.dtype.itemsize, processor.caches[1].size)
        return traffic_cycles(stage.dtype.itemsize, footprint, target)

    computing = arithmetic_cycles(cost([definition.body]) - len(definition.loads), dtype, target)
    for load in definition.loads:
        is_gather = bool(definition.loops) and any(
            definition.loops[-1] in x.free for x in lookups_in(load.at)
        )
        share = min(
            elements(load.source.shape) / max(count, 1), 1
        )  # a broadcast operand is loaded less often
        computing += processor.insertion if is_gather else access(load.source) * share
    keeping = computing + (1 + reads) * access(definition)
    return reads * computing <= keeping * target.heuristics.recomputation_bias


def _uses(flow: Dataflow, heuristics: Heuristics) -> dict[Stage, _Uses]:
    found: dict[Stage, _Uses] = defaultdict(_Uses)
    for stage, definition in reversed(list(flow.definitions.items())):
        iterations = elements(loop.extent for loop in definition.loops)
        copies = Counter(load.source for load in definition.loads)
        for load in definition.loads:
            uses, reads = found[load.source], iterations / max(elements(load.source.shape), 1)
            if load.args and reads <= heuristics.max_padded_share:  # its extra iterations read nothing
                reads = min(reads, 1)
            uses.reads += reads
            uses.repeats = max(uses.repeats, reads)
            uses.copies = max(uses.copies, copies[load.source])
            uses.is_guarded |= bool(load.args) or (found[stage].is_guarded and not definition.combine)
            uses.loads += 1
            uses.feeds_matmul |= stage in flow.contractions
            uses.is_right_operand |= stage in flow.contractions and load is flow.contractions[stage].right
            uses.feeds_scalar_loop |= _goes_in_order(definition)
            if load.source.when not in (None, stage.when):
                uses.needs_memory = "it is computed under a condition that a reader does not share"
            uses.is_reshaped |= divides(load)
    for stage, reason in flow.required.items():
        found[stage].needs_memory = reason
    return found


def _goes_in_order(definition: Stage) -> bool:
    if not definition.fold or definition.combine not in COMBINERS:
        return False
    is_innermost = (
        definition.fold.axis is not None and definition.at[definition.fold.axis] is definition.loops[-1]
    )
    return is_innermost and not COMBINERS[definition.combine].may_regroup(definition.dtype)


def in_memory_order(
    definition: Stage, axis_orders: Mapping[Stage, Sequence[int]], heuristics: Heuristics
) -> tuple[Index, ...]:
    """The stage's loops, interchanged to walk its widest source contiguously.

    The row sums and the column sums of one value then have the same loops, and can share a nest.
    """
    # A tuple reduction relies on the order of its elements, and a sort works on whole rows.
    keeps_order = definition.fold and (definition.fold.axis is None or definition.combine == SORT)
    if len(definition.loops) < 2 or not definition.loads or keeps_order:
        return definition.loops
    widest = max(definition.loads, key=lambda load: len(long_loops(load.free, heuristics)))
    axes = axis_orders.get(widest.source, range(len(widest.at)))
    walked = {loop: None for axis in axes for loop in definition.loops if loop in free_in(widest.at[axis])}
    replacements = iter(walked)
    return tuple(next(replacements) if loop in walked else loop for loop in definition.loops)


def _layout(definition: Stage, loops: Sequence[Index]) -> tuple[int, ...]:
    """The order of axes in which these loops write the stage contiguously."""
    units = [axis for axis, position in enumerate(definition.at) if position not in loops]
    return (*units, *(definition.at.index(loop) for loop in loops if loop in definition.at))
