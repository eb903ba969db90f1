"""Scatters with no atomics: one thread makes all the writes to an element, in a fixed order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from symgraph_codegen.backends.cuda.layout import Space
from symgraph_codegen.backends.cuda.nests import LaunchBuilder
from symgraph_codegen.dtypes import INT64
from symgraph_codegen.ir.expr import Expr, Rewriter, as_index, select, value_of
from symgraph_codegen.ir.loops import Buffer, Call, If, Let, Loop, Statement, StopIf, Store, read
from symgraph_codegen.ir.sizes import Call as SizeCall
from symgraph_codegen.ir.sizes import (
    Index,
    Size,
    atoms,
    estimate,
    free_in,
    lookups_in,
    maximum,
    minimum,
    stride,
    volume,
)
from symgraph_codegen.passes.storage import View
from symgraph_codegen.passes.vectorize import Range, Sink
from symgraph_codegen.records import record


@record
class Scatter:
    """At each step of `ranges`, element `at` of `view` takes `value`, or with `combine`, combines with it."""

    ranges: list[Range]
    view: View
    at: tuple[Size, ...]
    value: Expr
    combine: str | None

    @property
    def sink(self) -> Sink:
        return Sink(self.view.buffer, self.view.offset(self.at), self.value, self.combine, accumulates=True)

    def substituted(self, old: Range, new: Sequence[Range], position: Size) -> "Scatter":
        rewrite, place = Rewriter({old.counter: position}), self.ranges.index(old)
        ranges = [*self.ranges[:place], *new, *self.ranges[place + 1 :]]
        return replace(self, ranges=ranges, at=rewrite.sizes(self.at), value=rewrite(self.value))

    def colliding(self) -> list[Range]:
        """The loops whose iterations may write the same element. No other loop indexes the same axes."""
        independent = {loop for at in self.at if _is_injective(at) for loop in free_in(at)}
        while mixed := [at for at in self.at if free_in(at) - independent and free_in(at) & independent]:
            independent -= free_in(mixed[0])
        return [loop for loop in self.ranges if loop.counter not in independent]


def scatter_statements(scatter: Scatter, builder: LaunchBuilder) -> Sequence[Statement]:
    if any(loop.trips == 0 for loop in scatter.ranges):
        return []
    gather = scatter
    if scatter.combine == "add":
        gather = _with_loops_unmerged(scatter)
        for axis in range(len(gather.at)):
            gather = _with_window_inverted(gather, axis)
    moving = free_in(gather.sink.offset)
    if all(gather.combine and loop.counter not in moving for loop in gather.colliding()):
        ranges, sink = gather.ranges, gather.sink
        terms = volume(loop.trips for loop in scatter.ranges if loop.counter not in moving)
        if gather is scatter and not isinstance(terms, int):
            # A scatter of no elements has had no index checked, so it gets no thread.
            once = Index(-2, minimum(terms, 1))
            ranges, sink = [Range.whole(once), *ranges], replace(sink, offset=sink.offset + once)
        return builder.launches(ranges, [sink])
    return _by_sorting(scatter, builder)


def _strides(position: Size) -> list[tuple[int, Index]] | None:
    """Each loop's literal step, smallest first; None if the position is not of that form."""
    found = [(stride(position, loop), loop) for loop in free_in(position)]
    steps = [(step, loop) for step, loop in found if isinstance(step, int)]
    if len(steps) < len(found) or any(x.free for x in lookups_in([position])):
        return None
    return sorted(steps, key=lambda pair: (abs(pair[0]), pair[1].depth))


def _is_injective(position: Size) -> bool:
    match _strides(position):
        case [_]:
            return True
        case [(small, Index(extent=int(width))), (large, _)]:  # windows that do not overlap
            return abs(small) * (width - 1) < abs(large)
    return False


def _with_loops_unmerged(scatter: Scatter) -> Scatter:
    """A loop that two axes share, as `c // n` and `c % n`, becomes two."""
    for atom in dict.fromkeys(x for at in scatter.at for x in atoms(at)):
        if isinstance(atom, SizeCall) and atom.op == "//" and isinstance(merged := atom.left, Index):
            count, length = merged.extent // atom.right, atom.right
            if count * length == merged.extent and Range.whole(merged) in scatter.ranges:
                outer, inner = Index(merged.depth, count), Index(merged.depth, length)
                parts = [Range.whole(outer), Range.whole(inner)]
                scatter = scatter.substituted(Range.whole(merged), parts, outer * length + inner)
    return scatter


def _with_window_inverted(scatter: Scatter, axis: int) -> Scatter:
    """Turn a scatter to `s * p + k` into a gather: each position sums over the windows that cover it."""
    position, others = scatter.at[axis], scatter.at[:axis] + scatter.at[axis + 1 :]
    steps = _strides(position)
    if not steps or _is_injective(position):
        return scatter
    step, windows = max(steps, key=lambda pair: estimate(pair[1].extent))
    if step < 0 or Range.whole(windows) not in scatter.ranges or any(windows in free_in(x) for x in others):
        return scatter
    length = scatter.view.shape[axis]
    target = Index(windows.depth, length)
    distance = target - (position - step * windows)
    covers = (value_of(distance) >= 0) & (value_of(distance) < value_of(step * windows.extent))
    if step > 1:
        covers &= value_of(distance % step).apply("eq", 0)
    nearest = minimum(maximum(distance // step, 0), windows.extent - 1)  # so that every read is in bounds
    targets = Range(target, 0, minimum(length, length * windows.extent), length)  # none without a window
    scatter = scatter.substituted(Range.whole(windows), [targets], nearest)
    at = (*scatter.at[:axis], target, *scatter.at[axis + 1 :])
    return replace(scatter, at=at, value=select(covers, scatter.value, 0))


def _argsort(keys: Any, order: Any) -> None:
    order[...] = np.argsort(keys, kind="stable")  # NumPy hands a GPU's arrays to CuPy


def _by_sorting(scatter: Scatter, builder: LaunchBuilder) -> list[Statement]:
    """Sort the colliding iterations by target. One thread then makes all the writes to a target."""
    steps, sink = Space(scatter.colliding()), scatter.sink
    others = [loop for loop in scatter.ranges if loop not in steps.ranges]
    keys, order = (Buffer(f"{sink.buffer.name}_{name}", INT64, steps.most) for name in ("keys", "order"))
    (target,) = Rewriter({loop.counter: 0 for loop in others}).sizes([sink.offset])
    rank = Index(1, steps.most)

    def key(position: Size) -> Expr:
        return read(keys, as_index(read(order, position)))

    def walk(rewrite: Rewriter) -> list[Statement]:
        (head,) = rewrite.sizes([steps.counter])
        at_rank = Rewriter({steps.counter: as_index(read(order, rank))}).sizes(list(steps.positions.values()))
        step = Rewriter(rewrite.indices | dict(zip(steps.positions, at_rank, strict=True)))
        write = Store(sink.buffer, step.sizes([sink.offset])[0], step(sink.value), sink.combine)
        run = Loop(rank, head, steps.count, (StopIf(key(rank).apply("ne", key(head))), write))
        is_head = value_of(head).apply("eq", 0) | key(maximum(head - 1, 0)).apply("ne", key(head))
        return [Let((key(head),)), If(is_head, (run,))]

    return [
        *builder.launches(steps.ranges, [Sink(keys, steps.flat, value_of(target))]),
        Call(_argsort, ((keys, 0, (steps.count,)), (order, 0, (steps.count,))), ("a stable sort",)),
        builder.each([steps.range, *others], walk),
    ]
