"""A body as a graph of stage definitions: the form that the passes up to placement work on."""

from collections.abc import Mapping, Set
from dataclasses import field
from enum import Enum
from typing import NamedTuple, TypeAlias

from symgraph_codegen.ir.expr import Expr, Rewriter
from symgraph_codegen.ir.printer import format_stage
from symgraph_codegen.ir.sizes import Index, Size
from symgraph_codegen.ir.stages import Stage, loops_of
from symgraph_codegen.passes.base import Body
from symgraph_codegen.records import record


class Contraction(NamedTuple):
    """A matmul: result[rows, columns] sums left[rows, depth] * right[depth, columns].

    Any other loop of its stage repeats that matmul, as a batch or as the window of a convolution. Some of
    those only add rows or depth, and the microkernel can take them in the same call.
    """

    rows: Index
    columns: Index
    depth: Index
    left: Expr
    right: Expr
    row_loops: tuple[Index, ...]  # all that one call can take as its rows, outermost first
    depth_loops: tuple[Index, ...]

    @property
    def loops(self) -> tuple[Index, Index, Index]:
        return self.rows, self.columns, self.depth

    @property
    def operands(self) -> tuple[Stage, Stage]:
        return self.left.source, self.right.source

    def rewritten(self, rewrite: Rewriter) -> "Contraction":
        """`rewrite` may rename loops and redirect loads, but must not unroll a loop."""
        rows, columns, depth = rewrite.sizes(self.loops)
        assert isinstance(rows, Index) and isinstance(columns, Index) and isinstance(depth, Index)
        row_loops, depth_loops = (loops_of(rewrite.sizes(x)) for x in (self.row_loops, self.depth_loops))
        return Contraction(
            rows, columns, depth, rewrite(self.left), rewrite(self.right), row_loops, depth_loops
        )

    def __str__(self) -> str:
        return f"matmul with rows {self.rows}, columns {self.columns} and depth {self.depth}"


Shapes: TypeAlias = Set[tuple[Size, ...]]


def stack_shapes(contractions: Mapping[Stage, Contraction]) -> Shapes:
    """The shapes of the stacks of matrices that batched matmuls read or write."""
    shapes = (x.shape for result, matmul in contractions.items() for x in (result, *matmul.operands))
    return {shape for shape in shapes if 1 not in shape[-2:] and any(size != 1 for size in shape[:-2])}


class Strategy(Enum):
    INLINE = "inline"  # computed again at each use
    STREAMABLE = "streamable"  # streamed if its readers take it row by row, and otherwise stored
    PACKED = "packed"  # the same, but its reader chooses its rows without regard to it
    STORED = "stored"  # computed once


class Placement(NamedTuple):
    strategy: Strategy
    reason: str
    has_free_layout: bool = False  # no reader needs it in C order
    layout: tuple[int, ...] = ()  # its axes, slowest first; empty means C order


@record
class Dataflow:
    """Loads refer to stages by identity, so a pass rewrites a stage by giving it a new definition."""

    body: Body
    copies: Mapping[Stage, Stage]  # each cell that is updated by a copy, and its new value
    scatters: tuple[Stage, ...]  # updates in place, in order; the base of each is its cell
    required: Mapping[Stage, str]  # the stages that must be in memory, each with the reason
    definitions: Mapping[Stage, Stage]  # sources first
    most_unrolled: int = 0  # dimensions of a pair of points; with more, their distance is streamed
    expanding: frozenset[Stage] = frozenset()
    contractions: Mapping[Stage, Contraction] = field(default_factory=dict)
    placements: Mapping[Stage, Placement] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for stage, definition in self.definitions.items():
            placement = self.placements.get(stage)
            notes = [
                "expanding" if stage in self.expanding else None,
                self.contractions.get(stage),
                f"{placement.strategy.value}: {placement.reason}" if placement else self.required.get(stage),
            ]
            lines.append("  # ".join([format_stage(definition), *map(str, filter(None, notes))]))
        lines += [f"commit {cell.name} = {value.name}" for cell, value in self.copies.items()]
        return "\n".join([*lines, *(f"commit {format_stage(scatter)}" for scatter in self.scatters)])
