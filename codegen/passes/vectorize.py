"""Vectorising one nest: collapse contiguous loops, choose the vector axis, hoist, and place accumulators."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from symgraph_codegen.dtypes import FLOAT32, FLOAT64, SAFE_ADDITIONS
from symgraph_codegen.ir.expr import Expr, Rewriter, postorder
from symgraph_codegen.ir.loops import Accumulate, Buffer, Let, Loop, Register, Reset, Scope, Statement, Store
from symgraph_codegen.ir.sizes import (
    Index,
    Size,
    Symbol,
    free_in,
    lookups_in,
    minimum,
    stride,
    volume,
)
from symgraph_codegen.passes.borders import Interior, find_interior, flattened_tests, split_at_borders
from symgraph_codegen.passes.cost import elements
from symgraph_codegen.passes.nest_cost import (
    Access,
    Kind,
    fastest,
    lanes_for,
    operations_of,
    profile_of,
    steps_of,
)
from symgraph_codegen.records import record
from symgraph_codegen.target import Target


@record
class Range:
    """The part of a loop that one nest runs. It has at most `trips` iterations."""

    counter: Index
    start: Size
    stop: Size
    trips: Size
    multiple: int = 1  # its start and its stop are known to be multiples of this

    @staticmethod
    def whole(counter: Index) -> Range:
        extent = counter.extent
        return Range(counter, 0, extent, extent, extent if isinstance(extent, int) else 1)


@record
class Sink:
    """A store that each iteration of a nest makes, or with `combine`, a reduction that it contributes to."""

    buffer: Buffer
    offset: Size
    value: Expr
    combine: str | None = None
    accumulates: bool = False  # whether it combines with what the buffer holds, or replaces it
    is_scatter: bool = False  # its offset is valid only if there is an iteration, even if it is a constant

    @property
    def is_float32_sum(self) -> bool:
        return self.combine == "add" and self.value.dtype == FLOAT32


@record
class Arrangement:
    """A nest with its loop order and vector axis chosen."""

    ranges: tuple[Range, ...]
    sinks: tuple[Sink, ...]
    vector: Index | None
    lanes: int
    splits_lanes: bool = False  # see `Loop`
    interior: Interior | None = None  # where the innermost loop needs no tests for borders
    strip: int = 0  # of the innermost loop; see `Loop`

    def register_depth(self, sink: Sink) -> int:
        """The loops from this depth inwards are all reduced, so a register can hold the sink's value."""
        depth = len(self.ranges)
        while sink.combine and depth and self.ranges[depth - 1].counter not in free_in(sink.offset):
            depth -= 1
        return depth

    def outer_reductions(self, sink: Sink) -> list[Range]:
        """The reduced loops that the register does not cover: they must combine in memory."""
        outer = self.ranges[: self.register_depth(sink)]
        return [loop for loop in outer if loop.counter not in free_in(sink.offset)]


def arrange(
    ranges: Sequence[Range], sinks: Sequence[Sink], target: Target, keep_order: bool = False
) -> Arrangement:
    heuristics = target.heuristics
    single = {loop.counter: loop.start for loop in ranges if loop.trips == 1}
    loops = [loop for loop in ranges if loop.trips != 1]
    loops, sinks = _collapsed(loops, _rewritten(sinks, Rewriter(single)), target)
    exprs = _expressions(sinks)
    lanes, counters = lanes_for(exprs, target), [loop.counter for loop in loops]
    accesses = [
        Access(Kind.LOAD, steps_of(x.at[0], counters), x.dtype.itemsize) for x in exprs if x.op == "read"
    ]
    accesses += [
        Access(
            Kind.COMBINE if x.combine else Kind.STORE, steps_of(x.offset, counters), x.buffer.dtype.itemsize
        )
        for x in sinks
    ]
    profile = profile_of([loop.trips for loop in loops], lanes, operations_of(exprs, counters), accesses)
    order = fastest(profile, target, may_interchange=not keep_order)
    if order.vector is None:
        return Arrangement(tuple(loops), tuple(sinks), None, 1)
    vector, trips = loops[order.vector], profile.trips[order.vector]
    loops = [loops[position] for position in order.loops]
    # Even with AVX-512, a gather or a scatter is slower than its lanes one at a time, on Intel and AMD alike.
    splits_lanes = any(access.steps[order.vector] not in (-1, 0, 1, 2) for access in accesses)
    interior = find_interior(exprs, counters, heuristics) if vector is loops[-1] else None
    if trips < heuristics.min_split_vectors * lanes:
        interior = None
    is_whole = trips <= lanes * order.width
    if not interior and (isinstance(vector.stop - vector.start, int) or not is_whole):
        lanes *= order.width
    while lanes >= 2 * trips and lanes > 2:
        lanes //= 2
    is_large = elements(loop.counter.extent for loop in ranges) >= heuristics.min_fission_elements
    is_long = vector is loops[-1] and trips >= heuristics.min_fission_iterations * lanes
    iterations = max(heuristics.strip_bytes // target.vector_bytes * profile.lanes // lanes, 1)
    strip = iterations * lanes if is_large and is_long else 0
    return Arrangement(tuple(loops), tuple(sinks), vector.counter, lanes, splits_lanes, interior, strip)


def _expressions(sinks: Sequence[Sink]) -> list[Expr]:
    return postorder(expr for sink in sinks for expr in (sink.value, *lookups_in([sink.offset])))


def _rewritten(sinks: Sequence[Sink], rewrite: Rewriter) -> list[Sink]:
    return [
        replace(sink, offset=rewrite.sizes([sink.offset])[0], value=rewrite(sink.value)) for sink in sinks
    ]


def _collapsed(loops: list[Range], sinks: list[Sink], target: Target) -> tuple[list[Range], list[Sink]]:
    """Join neighbouring loops that every address walks as if they were one."""
    for depth in reversed(range(len(loops) - 1)):
        outer, inner = loops[depth : depth + 2]
        exprs, flat = _expressions(sinks), sinks
        is_whole_row = inner is loops[-1] and inner.stop == inner.counter.extent
        if is_whole_row and (tests := flattened_tests(exprs, outer.counter, inner.counter, target)):
            flat = _rewritten(sinks, Rewriter(known=tests))
            exprs = _expressions(flat)
        addresses = {sink.offset for sink in flat} | {at for expr in exprs for at in expr.at}
        steps = [(stride(at, outer.counter), stride(at, inner.counter)) for at in addresses]
        length = inner.stop
        if inner.start == 0 and all(a is not None and b is not None and a == b * length for a, b in steps):
            counter = Index(outer.counter.depth, outer.counter.extent * length)
            multiple = outer.multiple * (length if isinstance(length, int) else 1)
            loops[depth : depth + 2] = [
                Range(counter, outer.start * length, outer.stop * length, outer.trips * length, multiple)
            ]
            sinks = _rewritten(flat, Rewriter({outer.counter: 0, inner.counter: counter}))
    return loops, sinks


def statements(nest: Arrangement) -> Statement:
    ranges, innermost = nest.ranges, len(nest.ranges)
    halves = [_half_of_term(nest, sink) for sink in nest.sinks]
    if any(halves):
        pairs = zip(nest.sinks, halves, strict=True)
        nest = replace(nest, sinks=tuple(replace(x, value=half) if half else x for x, half in pairs))
    before: list[list[Statement]] = [[Let(values)] if values else [] for values in hoisted(nest)]
    after: list[list[Statement]] = [[] for _ in before]
    span_depth, span_length = _span(nest)
    span_start: list[Statement] = []
    span_end: list[Statement] = []
    for number, sink in enumerate(nest.sinks):
        depth, value = nest.register_depth(sink), sink.value
        if sink.combine and depth < innermost:
            across = any(loop.counter is nest.vector for loop in ranges[depth:])
            register = Register(f"acc{number}", value.dtype, nest.lanes, sink.combine)
            after[innermost].append(Accumulate(register, value))
            value = register.value(across)
            if sink.is_float32_sum and depth <= span_depth:
                wide = Register(f"wide{number}", FLOAT64, 1 if across else nest.lanes, "add")
                span_start.append(Reset(register))
                span_end.append(Accumulate(wide, value.cast(FLOAT64)))
                register, value = wide, wide.value(False)
            before[depth].append(Reset(register))
            value = value + value if halves[number] else value
        combine = sink.combine if sink.accumulates else None
        store: Statement = Store(sink.buffer, sink.offset, value.cast(sink.buffer.dtype), combine)
        terms = volume(loop.stop - loop.start for loop in ranges[depth:]) if sink.is_scatter else 1
        if not isinstance(terms, int):
            # A scatter of no elements has had no index checked, so it must not touch memory.
            store = Loop(Symbol("unless_empty"), 0, minimum(terms, 1), (store,))
        after[depth].append(store)
    body = before[innermost] + after[innermost]
    for depth, loop in reversed(list(enumerate(ranges))):
        lanes = nest.lanes if loop.counter is nest.vector else 1
        inner = Loop(
            loop.counter, loop.start, loop.stop, tuple(body), lanes, lanes,
            splits_lanes=nest.splits_lanes, has_no_tail=loop.multiple % lanes == 0,
            strip=nest.strip if lanes > 1 else 0,
        )  # fmt: skip
        is_spanned, first, step = depth == span_depth and span_start, Symbol("span"), span_length * lanes
        if is_spanned:
            inner = replace(inner, start=first, stop=minimum(first + step, loop.stop))
        parts = split_at_borders(inner, nest.interior) if nest.interior and lanes > 1 else [inner]
        if is_spanned:
            parts = [Loop(first, loop.start, loop.stop, (*span_start, *parts, *span_end), step)]
        body = [*before[depth], *parts, *after[depth]]
    return Scope(tuple(body))


def _half_of_term(nest: Arrangement, sink: Sink) -> Expr | None:
    """a * b, if the sink sums a * (2 * b) in a register, as the gradient of a square does.

    Doubling the total instead saves an operation for each term. It is exact, and cannot overflow sooner.
    """
    term = sink.value
    is_sum_of_products = sink.combine == "add" and term.op == "mul" and term.dtype in (FLOAT32, FLOAT64)
    if not is_sum_of_products or nest.register_depth(sink) == len(nest.ranges):
        return None
    for factor, other in itertools.permutations(term.args):
        if factor.op == "mul" and nest.ranges[-1].counter in factor.free:
            for two, single in itertools.permutations(factor.args):
                if two is term.like(2):
                    return other * single
    return None


def simple_nest(ranges: Sequence[Range], sinks: Sequence[Sink], target: Target) -> Statement:
    """A nest whose reductions, if any, are in its innermost loops."""
    return statements(arrange(ranges, sinks, target, keep_order=True))


def fits_float32(additions: Size) -> bool:
    """Whether a sum of this many terms needs no wide accumulator."""
    return isinstance(additions, int) and additions <= SAFE_ADDITIONS


def _span(nest: Arrangement) -> tuple[int, int]:
    """The depth of the loop to strip-mine into spans, and their length, so that `SAFE_ADDITIONS` holds."""
    additions = 1
    for depth, loop in reversed(list(enumerate(nest.ranges))):
        lanes = nest.lanes if loop.counter is nest.vector else 1
        if not isinstance(loop.trips, int) or additions * -(-loop.trips // lanes) > SAFE_ADDITIONS:
            return depth, SAFE_ADDITIONS // additions
        additions *= max(1, -(-loop.trips // lanes))
    return -1, 0


def hoisted(nest: Arrangement) -> list[tuple[Expr, ...]]:
    """Loop-invariant code motion: the values to compute at each depth, each as far out as it can go.

    The sinks' values are among them, so every read of an iteration comes before its first store.
    """
    depths = {loop.counter: depth for depth, loop in enumerate(nest.ranges, 1)}
    levels = {
        expr: max((depths.get(loop, 0) for loop in expr.free), default=0) for expr in _expressions(nest.sinks)
    }
    needed = [x for x in lookups_in(sink.offset for sink in nest.sinks) if levels[x] < len(depths)]
    needed += [child for expr, level in levels.items() for child in expr.children if levels[child] < level]
    # A product that is only summed is left to the accumulator, which fuses the multiply.
    roots = [s.value.args if s.combine == "add" and s.value.op == "mul" else [s.value] for s in nest.sinks]
    values = dict.fromkeys(itertools.chain(needed, *roots))
    return [
        tuple(x for x in values if levels[x] == depth and x.op != "const") for depth in range(len(depths) + 1)
    ]
