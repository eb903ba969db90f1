"""Giving the stages around a matmul the same rows as it has.

`x @ w` on (batch, time, features) is one matmul with batch * time rows. The stages before and after it run
over batch and time, and so could not share its blocks. Here they take those two axes as one.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import Expr, Rewriter, postorder
from symgraph_codegen.ir.sizes import Call, Index, Size, atoms, flatten, free_in, index, volume
from symgraph_codegen.ir.stages import Stage
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import long_loops
from symgraph_codegen.passes.dataflow import Dataflow, Strategy
from symgraph_codegen.target import Target

Space: TypeAlias = tuple[Size, ...]  # the extents of the axes to merge, without those of length 1


@each_body
def merge_rows(flow: Dataflow, target: Target) -> Dataflow:
    for space in dict.fromkeys(_merged_by_matmuls(flow)):
        stages = _around_matmuls(flow, space)
        merged = {x: _merged(flow, x, space, target.heuristics) for x in stages}
        flow = _with_merged(flow, {x: y for x, y in merged.items() if y}, space)
    return flow


def _merged_by_matmuls(flow: Dataflow) -> Iterator[Space]:
    """The leading axes of an operand, where one loop of a matmul runs over several."""
    for matmul in flow.contractions.values():
        for load in (matmul.left, matmul.right):
            shape = load.source.shape
            for count in range(2, len(shape)):
                space = tuple(x for x in shape[:count] if x != 1)
                if len(space) > 1 and flatten(load.at[:count], shape[:count]) in matmul.loops:
                    yield space


def _axes_in(shape: Sequence[Size], space: Space) -> int:
    """How many leading axes of the shape make up the space, or 0 if it does not start with it."""
    axes = [axis for axis, length in enumerate(shape) if length != 1][: len(space)]
    return axes[-1] + 1 if tuple(shape[axis] for axis in axes) == space else 0


def _around_matmuls(flow: Dataflow, space: Space) -> list[Stage]:
    """The stages over this space that are connected to a matmul over its volume.

    Those connected to a matmul that keeps the axes apart, or to a stream, fuse better as they are.
    """
    inside = {x for x, y in flow.definitions.items() if _axes_in([loop.extent for loop in y.loops], space)}
    neighbours: dict[Stage, list[Stage]] = defaultdict(list)
    for stage, definition in flow.definitions.items():
        for source in (load.source for load in definition.loads):
            if _axes_in(source.shape, space) or source in flow.contractions:
                neighbours[stage].append(source)
                neighbours[source].append(stage)

    def connected(starts: list[Stage]) -> set[Stage]:
        found = set(starts)
        while starts:
            new = inside.intersection(neighbours[starts.pop()]) - found
            found |= new
            starts += new
        return found

    rows = volume(space)
    matmuls = [x for x, y in flow.contractions.items() if any(loop.extent == rows for loop in y.loops)]
    apart = [
        x for x in inside if x in flow.contractions or flow.placements[x].strategy is Strategy.STREAMABLE
    ]
    chosen = connected(matmuls) - connected(apart)
    return [x for x in flow.definitions if x in chosen and x in inside]


def _merged(flow: Dataflow, stage: Stage, space: Space, heuristics: Heuristics) -> Stage | None:
    """The stage's definition with one loop over the space, or None if it must stay as it is."""
    definition = flow.definitions[stage]
    outer, inner = definition.loops[: len(space)], definition.loops[len(space) :]
    is_summed = frozenset().union(*map(free_in, definition.at)).isdisjoint(outer)
    count = 0 if is_summed else _axes_in(stage.shape, space)
    if (
        definition.body is None
        or definition.base
        or (definition.fold and (is_summed or definition.fold.axis is not None))
    ):
        return None
    if not is_summed and (
        stage in flow.required
        or flow.placements[stage].layout
        or tuple(x for x in definition.at[:count] if x != 0) != outer
    ):
        return None
    row = index(0, volume(space))
    renamed = {loop: index(depth, loop.extent) for depth, loop in enumerate(inner, 1)}
    positions: dict[Index, Size] = dict(renamed)
    rest: Size = row
    for loop in reversed(outer[1:]):
        rest, positions[loop] = rest // loop.extent, rest % loop.extent
    rewrite = Rewriter(positions | {outer[0]: rest})

    def is_cheap(expr: Expr) -> bool:
        """A division is cheap once for each long row, as for a table that is broadcast along the batch."""
        new = rewrite(expr)
        offsets = [flatten(new.at, new.source.shape)] if new.op == "load" else new.at
        divides = any(isinstance(x, Call) and x.free == {row} for size in offsets for x in atoms(size))
        return not divides or (not expr.free.issuperset(outer) and bool(long_loops(inner, heuristics)))

    if not all(is_cheap(expr) for expr in postorder([definition.body]) if expr.at):
        return None
    shape, at = stage.shape, rewrite.sizes(definition.at)
    if count:
        shape, at = (row.extent, *shape[count:]), (row, *at[count:])
    return replace(
        definition, shape=shape, loops=(row, *renamed.values()), at=at, body=rewrite(definition.body)
    )


def _with_merged(flow: Dataflow, merged: dict[Stage, Stage], space: Space) -> Dataflow:
    """A stage whose shape has changed is a new stage, so its readers change too."""
    new: dict[Stage, Stage] = {x: y for x, y in merged.items() if y.shape != x.shape}

    def redirect(load: Expr) -> Expr:
        if load.source not in new:
            return load
        count = _axes_in(load.source.shape, space)
        row = flatten(load.at[:count], load.source.shape[:count])
        return new[load.source].load([row, *load.at[count:]], *load.args)

    rewrite, definitions = Rewriter(on_load=redirect), {}
    for stage, old in flow.definitions.items():
        definition = merged.get(stage, old)
        if definition.body is not None and any(load.source in new for load in definition.loads):
            definition = replace(definition, at=rewrite.sizes(definition.at), body=rewrite(definition.body))
        definitions[new.get(stage, stage)] = definition
    return replace(
        flow,
        definitions=definitions,
        contractions={x: y.rewritten(rewrite) for x, y in flow.contractions.items()},
        placements={new.get(x, x): y for x, y in flow.placements.items()},
    )
