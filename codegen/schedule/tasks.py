"""A task is a stage that was not inlined: one loop nest's worth of work, ready to be fused with others."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from codegen.ir.expr import Expr, Rewriter, loads_in
from codegen.ir.sizes import Index, Size, free_in, lookups_in, stride, volume
from codegen.ir.stages import Stage
from codegen.schedule.cost import cost


class Write(NamedTuple):
    at: tuple[Size, ...]
    value: Expr


class ProductLoops(NamedTuple):
    """result[rows, columns] sums left[rows, depth] * right[depth, columns]. Other loops repeat that."""

    rows: Index
    columns: Index
    depth: Index
    left: Expr
    right: Expr


@dataclass(eq=False)
class Task:
    stage: Stage
    loops: tuple[Index, ...]
    writes: tuple[Write, ...]  # several, where a short axis is unrolled
    combine: str | None = None
    base: Stage | None = None  # a scatter continues in this stage's memory
    row: Index | None = None  # the loop that blocks and threads divide
    is_product: bool = False
    is_streamed: bool = False  # computed again, a block of rows at a time, by each kernel that needs it
    is_commit: bool = False  # overwrites a supplied stage
    checks: tuple[Stage, ...] = ()

    @cached_property
    def loads(self) -> list[Expr]:
        loads = loads_in(expr for at, value in self.writes for expr in (value, *lookups_in(at)))
        is_own = self.base is None or self.is_commit
        return loads if is_own or self.base is None else [*loads, self.base.load(self.writes[0].at)]

    @cached_property
    def cost(self) -> int:
        return 1 if self.is_product else cost(value for _, value in self.writes) + len(self.writes)

    @cached_property
    def work(self) -> Size:
        return volume(loop.extent for loop in self.loops) * self.cost

    @cached_property
    def row_axis(self) -> int | None:
        """The axis of the result that `row` runs along; None if rows are reduced away."""
        at = self.writes[0].at
        return next((axis for axis, position in enumerate(at) if position is self.row), None)

    @property
    def product(self) -> ProductLoops:
        product = product_loops(self.loops, *self.writes[0])
        assert product is not None
        return product

    def rewritten(self, rewrite: Rewriter) -> tuple[Write, ...]:
        return tuple(Write(rewrite.sizes(at), rewrite(value)) for at, value in self.writes)


def product_loops(loops: tuple[Index, ...], at: tuple[Size, ...], body: Expr) -> ProductLoops | None:
    """The roles of the loops, if summing `body` into `at` is a product of two strided matrices."""
    if body.op != "mul" or not body.is_float or not all(x.op == "load" and not x.children for x in body.args):
        return None
    kept = [position for position in at if free_in(position)]
    if len(kept) < 2 or not isinstance(columns := kept[-1], Index):
        return None
    left, right = body.args if columns in body.args[1].free else body.args[::-1]
    rows = [loop for loop in loops if loop in kept and loop in left.free - right.free]
    depths = [loop for loop in loops if loop not in kept and loop in left.free & right.free]
    if columns not in right.free - left.free or not rows or not depths:
        return None
    roles = (rows[-1], columns, depths[-1])
    if any(stride(position, loop) is None for position in left.at + right.at for loop in roles):
        return None
    return ProductLoops(*roles, left, right)
