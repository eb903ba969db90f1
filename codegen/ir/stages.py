"""Index stages: each says what element [i, j, ...] of a tensor is, and nothing about storage."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from codegen.ir.expr import ITEMSIZE, Expr, const, loads_in, make
from codegen.ir.sizes import Index, Size, Symbol, indices, lookups_in


@dataclass(eq=False)
class Stage:
    """For every value of `loops`, element `at` is `body`, or with `combine`, is combined with `body`.

    That covers elementwise work (`at` is the loops), reductions (`at` is some of them) and scatters (`at`
    is anything, and the result starts as `base`). A stage with no body is supplied from outside.
    """

    name: str
    dtype: str
    shape: tuple[Size, ...]
    loops: tuple[Index, ...] = ()
    at: tuple[Size, ...] = ()
    body: Expr | None = None
    combine: str | None = None  # "add", "mul", "maximum", "minimum", or "last" for a scatter
    base: Stage | None = None
    origin: str = ""
    checks: tuple[Stage, ...] = ()  # must have passed before this runs

    def load(self, at: Sequence[Size], when: Expr | None = None) -> Expr:
        at = tuple(0 if extent == 1 else position for position, extent in zip(at, self.shape, strict=True))
        return make("load", self.dtype, () if when is None else (when,), self, at)

    def sources(self) -> list[Stage]:
        if self.body is None:
            return []
        loaded = [load.source for load in loads_in([self.body, *lookups_in(self.at)])]
        return [*self.checks, *filter(None, [self.base]), *loaded]


def loops_of(at: Iterable[Size]) -> tuple[Index, ...]:
    return tuple(position for position in at if isinstance(position, Index))


def elementwise(name: str, shape: Sequence[Size], body: Expr, origin: str = "") -> Stage:
    """The stage whose element `indices(shape)` is `body`."""
    at = indices(shape)
    return Stage(name, body.dtype, tuple(shape), loops_of(at), at, body, origin=origin)


def copy_of(stage: Stage) -> Stage:
    return elementwise(f"{stage.name}'", stage.shape, stage.load(indices(stage.shape)), stage.origin)


def identity(combine: str, dtype: str) -> Expr:
    """The value that a reduction starts from."""
    if combine in ("add", "mul"):
        return const(combine == "mul", dtype)
    bits = 1 if dtype == "bool" else 8 * ITEMSIZE[dtype]
    low = -math.inf if dtype[0] == "f" else -(1 << bits - 1) if dtype[0] == "i" else 0
    high = math.inf if dtype[0] == "f" else low + (1 << bits) - 1
    return const(low if combine == "maximum" else high, dtype)


@dataclass(eq=False)
class Program:
    """`outputs` and `updates` all see the old state. If a check fails, nothing is updated."""

    outputs: list[Stage]
    updates: dict[Stage, Stage] = field(
        default_factory=dict
    )  # supplied stage: its next value, of equal shape
    checks: list[Stage] = field(default_factory=list)  # int64 scalars; any value but PASSED is a failure

    def results(self) -> list[Stage]:
        return [*self.checks, *self.outputs, *self.updates.values()]


PASSED = -(1 << 63)


def in_order(roots: Iterable[Stage]) -> list[Stage]:
    """`roots` and all that they read, sources first."""
    order: list[Stage] = []
    seen: set[Stage] = set()
    stack = [(stage, False) for stage in reversed(list(roots))]
    while stack:
        stage, finished = stack.pop()
        if finished:
            order.append(stage)
        elif stage not in seen:
            seen.add(stage)
            stack.append((stage, True))
            stack.extend((source, False) for source in reversed(stage.sources()))
    return order


@dataclass(frozen=True)
class Guard:
    """What the code assumes of its symbols: `size == 0`, or `size >= 0`."""

    size: Size
    is_equality: bool

    def __str__(self) -> str:
        return f"{self.size} {'==' if self.is_equality else '>='} 0"


@dataclass(frozen=True)
class Signature:
    """How a call from Python binds the program. The supplied stages are arguments, cells or constants."""

    arguments: list[Stage]
    cells: list[Stage]
    constants: list[Stage]
    values: dict[Stage, Size]  # what each integer scalar that gives a size must be
    guards: list[Guard]
    extents: list[tuple[Size, ...]]  # every symbolic shape, so that the entry can refuse one that overflows
    resized: list[Stage]  # the cells that the last outputs replace

    @property
    def symbols(self) -> list[Symbol]:
        sizes = [size for stage in self.arguments + self.cells for size in stage.shape]
        return [size for size in dict.fromkeys([*sizes, *self.values.values()]) if isinstance(size, Symbol)]
