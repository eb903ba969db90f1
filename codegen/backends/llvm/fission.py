"""Loop fission: a vector loop whose body is a long chain of operations runs as several short loops.

A processor overlaps iterations only while the operations that wait for their operands fit its window. When
a division feeds a logarithm, the last of them wait for over a hundred cycles, and most units stay idle. So
the loop takes a *strip* of its range at a time, and runs each part of the chain over the whole strip. The
parts pass values on through arrays on the stack. No operation changes, so no bit of a result does.

This follows legalisation, because the best place for a cut is often inside a function's polynomial.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import hypot, inf

from symgraph_codegen.dtypes import BOOL
from symgraph_codegen.ir.expr import Expr, Rewriter, postorder
from symgraph_codegen.ir.loops import Accumulate, Let, Loop, StackBuffer, Store, read
from symgraph_codegen.ir.sizes import Index, Symbol, lookups_in, minimum, stride
from symgraph_codegen.passes.borders import rewritten
from symgraph_codegen.target import Target

# In cycles. Any other operation takes one.
_LATENCIES = {"sqrt": 14, "div": 11, "fma": 4, "add": 3, "sub": 3, "mul": 3, "cast": 3, "bitcast": 0}
# A passed value reads as 0 in the unused lanes of a tail, where a division of integers would then trap.
_IMMOVABLE = ("register", "total", "call", "quotient")
_MOST_PARTS = 8
_USEFUL_WINDOW = 0.55  # the share of it that is left by the loads of constants and of spilled registers
_PASSING = 3  # operations, to store a value and to load it again


def split_chain(loop: Loop, hoisted: Container[Expr], target: Target) -> Loop | None:
    """The loop over strips, if that is estimated to be faster. The `hoisted` values come before it."""
    let, *rest = loop.body
    sinks = [x for x in rest if isinstance(x, Accumulate | Store)]
    if not isinstance(let, Let) or len(sinks) < len(rest):
        return None
    results = [*let.values, *lookups_in(x.offset for x in sinks if isinstance(x, Store))]
    exprs = postorder(results, hoisted)
    if any(x.op in _IMMOVABLE for x in exprs):
        return None
    cuts = _Chain(exprs, results, loop, target).best_cuts()
    if not cuts:
        return None
    first, length = Symbol("first"), loop.strip
    part = replace(loop, start=first, stop=minimum(first + length, loop.stop), strip=0)
    parts = []
    passed: dict[Expr, Expr] = {}  # the read that takes the place of each value from an earlier part
    for cut in cuts:
        rewrite, stores = Rewriter(known=passed), []
        for value in (x for x in cut if x not in passed):
            buffer = StackBuffer(f"passed{len(passed)}", value.dtype, length)
            stores.append(Store(buffer, loop.counter - first, rewrite(value)))
            passed[value] = read(buffer, loop.counter - first)
        parts.append(replace(part, body=(Let(tuple(x.value for x in stores)), *stores)))
    # Every sink is in the last part, so an update in place still follows the reads of its element.
    rewrite = Rewriter(known=passed)
    last = Let(tuple(map(rewrite, results))), *(rewritten(x, rewrite) for x in sinks)
    return Loop(first, loop.start, loop.stop, (*parts, replace(part, body=last)), length)


def _weight(passed: Expr) -> int:
    """A mask counts as several values, since it must be packed into bytes and widened again."""
    return 3 if passed.dtype == BOOL else 1


class _Chain:
    """The operations of a loop's body. The *height* of one is the latency from its result to the sinks.

    A cut at some height puts the operations that are at least that high into the earlier part.
    """

    def __init__(self, exprs: Sequence[Expr], results: Sequence[Expr], loop: Loop, target: Target) -> None:
        self.processor, self.heuristics = target.processor, target.heuristics
        # A part repeats whatever it needs of the others: contiguous reads, and values of positions alone.
        self.heights: dict[Expr, int] = {}
        assert isinstance(loop.counter, Index)
        for x in exprs:
            is_gather = x.op == "read" and stride(x.at[0], loop.counter) not in (0, 1)
            is_computed = x.op != "read" and any(y.op == "read" or y in self.heights for y in x.args)
            if loop.counter in x.free and (is_gather or is_computed):
                self.heights[x] = 0
        self.lowest_reader = {x: 0 for x in results if x in self.heights}
        for x in reversed(self.heights):
            for arg in (y for y in x.children if y in self.heights):
                self.heights[arg] = max(self.heights[arg], self.heights[x] + _LATENCIES.get(x.op, 1))
                self.lowest_reader[arg] = min(self.lowest_reader.get(arg, self.heights[x]), self.heights[x])
        self.top = max(self.heights.values(), default=0)

    def best_cuts(self) -> list[list[Expr]]:
        """For each part but the last, the values that later parts need of it and of those before it."""
        best: list[list[Expr]] = []
        most_parts = min(self.top // self.heuristics.min_part_latency, _MOST_PARTS)
        if most_parts < 2:
            return best
        least, widths = self._cycles([], 0), self._widths()
        for parts in range(2, most_parts + 1):
            heights = list(self._narrow_heights(parts, widths))
            cuts = [self._crossing(height) for height in heights]
            passed = sum(map(_weight, {x for cut in cuts for x in cut}))
            cycles = self._cycles(heights, passed) if passed <= self.heuristics.max_passed_values else inf
            if cycles * self.heuristics.min_fission_gain < least:
                best, least = cuts, cycles
        return best

    def _crossing(self, cut: int) -> list[Expr]:
        return [x for x, lowest in self.lowest_reader.items() if lowest < cut <= self.heights[x]]

    def _widths(self) -> list[int]:
        """How many values a cut at each height would pass on."""
        changes = [0] * (self.top + 2)
        for x, low in self.lowest_reader.items():
            changes[low + 1] += _weight(x)
            changes[self.heights[x] + 1] -= _weight(x)
        return list(accumulate(changes))

    def _narrow_heights(self, parts: int, widths: Sequence[int]) -> Iterator[int]:
        """Where to cut, highest first: near equal distances, at places that few values cross."""
        slack = self.top // parts // 3
        for even in (self.top * n // parts for n in range(parts - 1, 0, -1)):
            near = range(even - slack, even + slack + 1)
            yield min((6 * widths[height] + abs(height - even), height) for height in near)[1]

    def _cycles(self, cuts: Sequence[int], passed: int) -> float:
        """The time for one vector. By Little's law, it is at least the total wait over the window's size."""
        processor = self.processor
        part_of = {x: sum(height < cut for cut in cuts) for x, height in self.heights.items()}
        counts, divisions, waits = ([0] * (len(cuts) + 1) for _ in range(3))
        ready: dict[Expr, int] = {}
        for x, part in part_of.items():
            start = max((ready[arg] for arg in x.children if part_of.get(arg) == part), default=0)
            ready[x] = start + _LATENCIES.get(x.op, 1)
            if x.op != "bitcast":
                counts[part] += 1
                divisions[part] += x.op in ("div", "sqrt")
                waits[part] += start
        window = processor.window * _USEFUL_WINDOW
        return passed * _PASSING / processor.operations + sum(
            hypot(max(count / processor.operations, divided * processor.division), wait / window)
            for count, divided, wait in zip(counts, divisions, waits, strict=True)
        )
