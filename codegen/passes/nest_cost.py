"""The cost model of one loop nest, and the search for its fastest vector axis and loop order.

A nest is reduced to a `Profile`, which holds only numbers, so nests that are alike share one search. Loops
are named by their positions in the profile, and a set of loops is a bit mask of those.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import pairwise
from math import inf, prod
from typing import NamedTuple, TypeAlias

from symgraph_codegen.dtypes import SAFE_ADDITIONS
from symgraph_codegen.ir.expr import Expr
from symgraph_codegen.ir.sizes import Index, Size, estimate, stride
from symgraph_codegen.passes.cost import price
from symgraph_codegen.processors import Processor
from symgraph_codegen.target import CACHE_LINE, Target

Steps: TypeAlias = tuple[int | None, ...]  # for each loop, the elements that it moves by; None if that varies

_DIVISIONS = ("div", "zerodiv", "sqrt")
_FUNCTION_PRICE = 16  # the least in the table of scalar ops
_LOOP_ENTRY = 2  # cycles
_OVERLAP = 0.25  # a resource that is not the bottleneck still adds this share of its time
_MARGIN = 1.02  # by which another order must beat the one that was given
_INTERLEAVED_VECTORS = 16  # in a loop that takes two at once, so that its tail is a small part
_FAR_STEP = 1024  # bytes. A walk with longer steps starts a new stream for the prefetcher at each one.


class Kind(StrEnum):  # a plain Enum hashes in Python, and a profile is a key
    LOAD = "load"
    STORE = "store"
    COMBINE = "combine"  # a reduction or a scatter


class Access(NamedTuple):
    kind: Kind
    steps: Steps
    itemsize: int


class Operations(NamedTuple):
    loops: int  # that their values depend on
    simple: int
    divisions: int


class Profile(NamedTuple):
    trips: tuple[int, ...]
    ragged: int  # the loops whose lengths are symbols, so that their last vector needs a mask
    lanes: int
    operations: tuple[Operations, ...]
    accesses: tuple[tuple[Access, int], ...]  # each with how many there are


class Order(NamedTuple):
    cycles: float
    loops: tuple[int, ...]  # outermost first
    vector: int | None
    width: int  # how many vectors an iteration takes at once


class _Limits(NamedTuple):
    """All that a search needs of its target."""

    processor: Processor
    registers: int
    code: int  # the cost of the longest body that is emitted twice


def lanes_for(exprs: Iterable[Expr], target: Target) -> int:
    """A vector holds the widest float that the nest computes, or with no floats, the widest item it reads."""
    data = [x for x in exprs if x.free and (x.is_float or x.op in ("load", "read"))]
    floats = [x.dtype.itemsize for x in data if x.is_float]
    return target.vector_bytes // max(floats or [4, *(x.dtype.itemsize for x in data)])


def steps_of(offset: Size, loops: Sequence[Index]) -> Steps:
    steps = [stride(offset, loop) for loop in loops]
    return tuple([step if step is None or isinstance(step, int) else estimate(step) for step in steps])


def operations_of(exprs: Iterable[Expr], loops: Sequence[Index]) -> tuple[Operations, ...]:
    simple, divisions = Counter[frozenset[Index]](), Counter[frozenset[Index]]()
    for expr in exprs:
        if expr.op not in ("load", "read"):
            simple[expr.free] += 1 if expr.op in _DIVISIONS else _operations_in(expr)
            divisions[expr.free] += expr.op in _DIVISIONS
    return tuple(
        Operations(_mask(n for n, loop in enumerate(loops) if loop in free), count, divisions[free])
        for free, count in simple.items()
    )


def _operations_in(expr: Expr) -> int:
    """A function such as exp is one long chain, which keeps few units busy. It is longer in float64."""
    listed = price(expr)
    return listed if listed < _FUNCTION_PRICE else listed * (5 if expr.dtype.bits == 64 else 3) // 2


def profile_of(
    trips: Sequence[Size], lanes: int, operations: tuple[Operations, ...], accesses: Iterable[Access]
) -> Profile:
    ragged = _mask(n for n, count in enumerate(trips) if not isinstance(count, int))
    lengths = tuple(max(estimate(count), 1) for count in trips)
    return Profile(lengths, ragged, lanes, operations, tuple(Counter(accesses).items()))


def fastest(profile: Profile, target: Target, first_vector: int = 0, may_interchange: bool = True) -> Order:
    """The order with the least time, among those whose vector axis is no further out than `first_vector`."""
    first_vector = first_vector if target.vectorizes else len(profile.trips)
    budget = target.heuristics.max_interleaved_cost * target.registers
    return _fastest(
        profile, _Limits(target.processor, target.registers, budget), first_vector, may_interchange
    )


@lru_cache(maxsize=4096)
def _fastest(profile: Profile, limits: _Limits, first_vector: int, may_interchange: bool) -> Order:
    model, given = _Model(profile, limits), tuple(range(len(profile.trips)))

    def best(candidates: Iterable[tuple[tuple[int, ...], int | None]]) -> Order:
        found, least = None, inf
        for loops, vector in dict.fromkeys(candidates):
            cycles = model.cycles(loops, vector, least)
            if (score := cycles * (1 if loops == given else _MARGIN)) < least or found is None:
                found, least = Order(cycles, loops, vector, model.width(vector)), score
        assert found is not None
        return found

    vectors = given[first_vector:][::-1]
    if vectors and model.is_best_as_given():
        return best([(given, given[-1])])
    candidates = [*((given, vector) for vector in vectors), (given, None)]
    if not may_interchange:
        return best(candidates)
    found = best([*candidates, *((loops, x) for x in vectors for loops in model.orders_around(x))])
    if (
        found.vector is None or model.scatters
    ):  # the order of a scatter's other loops says which write is last
        return found
    # The loop just outside the vector loop decides which data stay in the cache.
    depth = found.loops.index(found.vector)
    outer, inner = found.loops[:depth], found.loops[depth:]
    others = (((*(y for y in outer if y != x), x, *inner), found.vector) for x in outer[:-1])
    return best([(found.loops, found.vector), *others]) if depth > 1 else found


def _mask(loops: Iterable[int]) -> int:
    return sum([1 << loop for loop in loops])


def _overlapped(*times: float) -> float:
    """The time of several resources that work at once."""
    longest = max(times)
    return longest + _OVERLAP * (sum(times) - longest)


class _Level:
    """What one iteration of a loop does, apart from the loops inside it."""

    divisions = loads = stores = lane_moves = stalls = 0.0

    def __init__(self, counting: float) -> None:
        self.operations = counting


class _Model:
    def __init__(self, profile: Profile, limits: _Limits) -> None:
        self.profile, self.processor, self.limits = profile, limits.processor, limits
        # Each access and its count, with the loops that move it.
        self.accesses = [
            (access, count, _mask(n for n, step in enumerate(access.steps) if step != 0))
            for access, count in profile.accesses
        ]
        self.sinks = [(access, moving) for access, _, moving in self.accesses if access.kind is not Kind.LOAD]
        self.scatters = any(None in access.steps for access, _ in self.sinks)
        self.footprints: dict[int, float] = {}
        self.widths: dict[int | None, int] = {None: 1}

    def is_best_as_given(self) -> bool:
        """The usual case needs no search: the last loop is long and contiguous, and no sum is outside it."""
        last = len(self.profile.trips) - 1
        return (
            self.profile.trips[last] >= _INTERLEAVED_VECTORS // 2 * self.profile.lanes
            and all(access.steps[last] in (0, 1) for access, _, _ in self.accesses)
            and all(
                moving & (moving + 1) == 0 for _, moving in self.sinks
            )  # the outermost loops, with no gap
            and self._is_legal(tuple(range(last + 1)), last)
        )

    def orders_around(self, vector: int) -> Iterator[tuple[int, ...]]:
        """The vector loop innermost, or around loops that are reduced and so can sum in registers."""
        others = [x for x in range(len(self.profile.trips)) if x != vector]
        reducers = {x: [not moving >> x & 1 for _, moving in self.sinks] for x in others}
        always = [x for x in others if all(reducers[x])]
        # The first of equals wins, and the innermost loop has the shortest steps.
        for inner in ([], always, *([x] for x in reversed(others) if any(reducers[x]))):
            yield (*(x for x in others if x not in inner), vector, *inner)

    def width(self, vector: int | None) -> int:
        """How many vectors to interleave. Their chains are independent, so only code size limits it."""
        if vector not in self.widths:
            assert vector is not None
            self.widths[vector] = self._width(vector)
        return self.widths[vector]

    def _width(self, vector: int) -> int:
        profile, vectors = self.profile, self._vectors(vector)
        code = sum(x.simple for x in profile.operations)
        code += sum(n * (1 if x.steps[vector] in (0, 1) else profile.lanes) for x, n in profile.accesses)
        # Functions of float64 are long chains on few lanes, which gain the most.
        budget = self.limits.code * (4 if profile.lanes <= 4 else 1)
        if vectors <= 4 and not profile.ragged >> vector & 1:  # the whole loop, which then needs no counter
            return 1 << (int(vectors) - 1).bit_length() if 2 * code <= self.limits.code else 1
        has_sums = any(access.kind is Kind.COMBINE for access, _ in self.sinks)
        if vectors >= 4 * _INTERLEAVED_VECTORS and has_sums and 8 * code <= self.limits.code:
            return 4
        return 2 if vectors >= _INTERLEAVED_VECTORS and code <= budget else 1

    def _is_legal(self, order: tuple[int, ...], vector: int) -> bool:
        inside = _mask(order[order.index(vector) + 1 :])
        for access, moving in self.sinks:
            step = access.steps[vector]
            # Two lanes could write one element. A scatter that combines can take its lanes in turn.
            if step is None and (access.kind is Kind.STORE or len(order) > 1):
                return False
            # Lanes that share an element are combined after the vector loop.
            if step == 0 and (access.kind is Kind.STORE or moving & inside):
                return False
        return True

    def cycles(self, order: tuple[int, ...], vector: int | None, limit: float) -> float:
        """The estimate, or inf as soon as that is sure to be over the limit."""
        if vector is not None and not self._is_legal(order, vector):
            return inf
        profile, processor = self.profile, self.processor
        runs = [1.0]  # how often the code at each depth runs
        for loop in order:
            runs.append(runs[-1] * (self._vectors(loop) if loop == vector else profile.trips[loop]))

        def depth_of(loops: int) -> int:
            """Each value is hoisted out of the loops that it does not depend on."""
            depth = len(order)
            while depth and not loops >> order[depth - 1] & 1:
                depth -= 1
            return depth

        # Interleaved vectors share their loops' counters, and the values that are the same in every lane.
        vector_depth = len(order) if vector is None else order.index(vector)
        shared = 1 if vector is None else min(self.width(vector), self._vectors(vector))

        def share(loops: int, depth: int) -> float:
            return 1 / shared if depth > vector_depth and not loops >> order[vector_depth] & 1 else 1

        levels = [_Level(share(0, depth)) for depth in range(len(runs))]
        innermost, held = levels[-1], 0  # the values that stay in registers while the innermost loop runs
        for loops, simple, divisions in profile.operations:
            level = levels[depth := depth_of(loops)]
            level.operations += simple * share(loops, depth)
            level.divisions += divisions
        if runs[-1] * (innermost.operations / processor.operations) > limit:
            return inf
        waiting = 0.0
        for access, count, moving in self.accesses:
            depth = len(order) if access.kind is Kind.STORE else depth_of(moving)
            self._add_access(levels[depth], access, count * share(moving, depth), vector)
            held += count if depth < len(order) else 0
            if depth == len(order) > 0 and self._outruns_prefetcher(access, order[-1]):
                innermost.stalls += count * processor.latency / 2
            if access.kind is Kind.COMBINE:
                self._add_combining(levels, access, count, order, depth, vector)
                waiting = max(waiting, self._waiting(moving, order, vector, runs, innermost))
        innermost.loads += max(held - self.limits.registers * 3 // 4, 0)  # those that were spilled
        entering = _LOOP_ENTRY * sum(count * share(0, depth) for depth, count in enumerate(runs[:-1]))
        issuing = sum(count * self._issuing(level) for count, level in zip(runs, levels, strict=True))
        computing = max(issuing, waiting) + entering
        return inf if computing > limit else _overlapped(computing, self._traffic(order))

    def _vectors(self, loop: int) -> float:
        trips, lanes = self.profile.trips[loop], self.profile.lanes
        return trips / lanes + 0.5 if self.profile.ragged >> loop & 1 else -(-trips // lanes)

    def _issuing(self, level: _Level) -> float:
        processor = self.processor
        if not (level.loads or level.stores or level.divisions or level.lane_moves):  # as in most outer loops
            return level.stalls + level.operations / processor.operations
        return level.stalls + _overlapped(
            level.operations / processor.operations,
            level.divisions * processor.division,
            level.loads / processor.loads,
            level.stores / processor.stores,
            level.lane_moves * processor.insertion,
        )

    def _add_access(self, level: _Level, access: Access, count: float, vector: int | None) -> None:
        step, processor = 0 if vector is None else access.steps[vector], self.processor
        is_load = access.kind is Kind.LOAD
        if vector is None or step in (0, 1):
            level.loads += count * (access.kind is not Kind.STORE)
            level.stores += count * (not is_load)
            if vector is not None and step == 1 and not is_load and self.profile.ragged >> vector & 1:
                level.stalls += count * processor.masked_store / self._vectors(vector)
        elif is_load and step in (-1, 2):  # whole vectors, and a shuffle
            level.loads += count * abs(step)
            level.operations += count * 2
        else:
            lanes = self.profile.trips[vector] / self._vectors(vector)
            level.lane_moves += count * lanes * (1.5 if step is None else 1)
            level.loads += count * lanes * (access.kind is not Kind.STORE)
            level.stores += count * lanes * (not is_load)

    def _outruns_prefetcher(self, access: Access, loop: int) -> bool:
        is_far = abs(access.steps[loop] or 0) * access.itemsize >= _FAR_STEP
        return is_far and self.profile.trips[loop] > self.processor.streams

    def _add_combining(
        self,
        levels: list[_Level],
        access: Access,
        count: int,
        order: tuple[int, ...],
        depth: int,
        vector: int | None,
    ) -> None:
        """A sink that is stored at `depth`, with a register for the loops inside that."""
        if vector in order[depth:]:  # a shuffle and an operation for each halving
            levels[depth].operations += count * 3 * (self.profile.lanes.bit_length() - 1)
        additions = prod(self.profile.trips[x] for x in order[:depth] if access.steps[x] == 0)
        if additions > 1:  # it combines in memory, and for a long sum of float32, in float64
            levels[depth].operations += count * (
                5 if access.itemsize == 4 and additions > SAFE_ADDITIONS else 1
            )

    def _waiting(
        self, moving: int, order: tuple[int, ...], vector: int | None, runs: list[float], innermost: _Level
    ) -> float:
        """The time of a reduction's chain, in which each term waits for the one before it."""
        depth = next((n for n in range(len(order), 0, -1) if not moving >> order[n - 1] & 1), 0)
        if depth == 0:
            return 0
        # Through memory a term takes longer. A chain that is short overlaps with the next one.
        latency = self.processor.latency * (1 if depth == len(order) else 2.5)
        length = runs[-1] / runs[depth - 1] * (innermost.operations + innermost.loads + 1)
        chains = self.width(vector) if vector in order[:depth] else 1
        return runs[depth] / chains * latency * min(length / self.processor.window, 1)

    def _traffic(self, order: tuple[int, ...]) -> float:
        """The time to refill each cache. It keeps what is used again, if the loops inside fit in it."""
        longest = 0.0
        for cache, source in pairwise(self.processor.caches):
            if self._footprint(_mask(order)) <= cache.size:
                break
            depth = len(order)
            while self._footprint(_mask(order[depth:])) <= cache.size:
                depth -= 1
            moved = prod(self.profile.trips[x] for x in order[:depth]) * self._footprint(_mask(order[depth:]))
            longest = max(longest, moved / source.bandwidth)
        return longest

    def _footprint(self, loops: int) -> float:
        """The bytes of the cache lines that one run of these loops touches."""
        if loops not in self.footprints:
            self.footprints[loops] = sum(self._touched(x, count, loops) for x, count, _ in self.accesses)
        return self.footprints[loops]

    def _touched(self, access: Access, count: int, loops: int) -> float:
        moves = sorted(
            (inf if step is None else abs(step), trips)
            for n, (step, trips) in enumerate(zip(access.steps, self.profile.trips, strict=True))
            if step != 0 and loops >> n & 1
        )
        run, pieces = float(access.itemsize), 1
        for step, trips in moves:
            if step * access.itemsize <= max(run, CACHE_LINE):
                run += step * access.itemsize * (trips - 1)
            else:
                pieces *= trips
        # Accesses that skip elements are taken to be the fields of one record, which share their lines.
        return pieces * max(run, CACHE_LINE) * max(count / moves[0][0] if moves else 1, 1)
