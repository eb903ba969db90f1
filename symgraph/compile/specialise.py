"""Sizes that may change between calls: symbols, and guards that record what was assumed of them."""

import math

import numpy as np

from codegen.ir import sizes as polynomials
from codegen.ir.sizes import MAX_ELEMENTS, Size, Symbol
from codegen.ir.stages import Guard
from symgraph.graph.sizes import Dim, Dims, RuleError, Sizes


class SymbolicSizes(Sizes):
    """Answers each question from the symbols' present values, and leaves a guard that the answer holds."""

    def __init__(self, is_general: bool) -> None:
        """With `is_general`, slices are clipped at run time. That fuses less, but needs no guards."""
        self.is_general = is_general
        self.hints: dict[polynomials.Atom, int] = {}
        self.guards: dict[Guard, None] = {}
        self.extents: dict[Dims, None] = {}  # the symbolic shapes
        self.solved: dict[polynomials.Atom, Size] = {}  # symbols that an equality gave in terms of others

    def symbol(self, name: str, value: int) -> Symbol:
        symbol = Symbol(name)
        self.hints[symbol] = value
        return symbol

    def present(self, size: Size) -> int:
        value = polynomials.replace(size, self.hints.__getitem__)
        assert isinstance(value, int)
        return value

    def show(self, size: Dim) -> str:
        return str(self.present(size))

    def equal(self, a: Dim, b: Dim) -> bool:
        # No guard for False: the rule then either fails, or relies on another answer that was True.
        if a is b or isinstance(difference := a - b, int):
            return bool(a == b)
        if self.present(difference) != 0:
            return False
        self.guards[Guard(difference, is_equality=True)] = None
        return True

    def at_most(self, a: Dim, b: Dim) -> bool:
        holds = self.present(slack := b - a) >= 0
        if not isinstance(slack, int):
            self.guards[Guard(slack if holds else -slack - 1, is_equality=False)] = None
        return holds

    def minimum(self, a: Dim, b: Dim) -> Dim:
        return polynomials.minimum(a, b) if self.is_general else super().minimum(a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return polynomials.maximum(a, b) if self.is_general else super().maximum(a, b)

    def clipped(self, bound: Dim, length: Dim, low: Dim, high: Dim) -> Dim:
        if not self.is_general:
            return super().clipped(bound, length, low, high)
        is_negative = -self.minimum(self.maximum(bound, -1), 0)
        return self.minimum(self.maximum(bound + is_negative * length, low), high)

    def limited(self, shape: Dims) -> Dims:
        if math.prod(max(self.present(size), 1) for size in shape) > MAX_ELEMENTS:
            raise RuleError(f"a result of shape {tuple(map(self.present, shape))} is too large", MemoryError)
        if not all(isinstance(size, int) for size in shape):
            self.extents[shape] = None
        return shape

    def fitted(self, size: Dim, dtype: str) -> Dim:
        limits = np.iinfo(dtype)
        low, high = max(limits.min, -(1 << 62)), min(limits.max, 1 << 62)
        is_sure = dtype == "int64" and low <= self.present(size) <= high
        if not (is_sure or (self.at_most(low, size) and self.at_most(size, high))):
            raise RuleError(f"the size {self.show(size)} overflows {dtype}", OverflowError)
        return size

    def canonical(self, size: Size) -> Size:
        return polynomials.replace(size, lambda x: self.canonical(self.solved[x]) if x in self.solved else x)

    def solve(self) -> None:
        """Eliminate symbols by the equalities, so that equal extents are identical and their loops fuse."""
        for guard in (guard for guard in self.guards if guard.is_equality):
            difference = self.canonical(guard.size)
            for monomial, sign in reversed(polynomials.terms_of(difference).items()):
                if len(monomial) == abs(sign) == 1 and isinstance(symbol := monomial[0], Symbol):
                    value = symbol - difference * sign
                    if symbol not in polynomials.atoms(value):
                        self.solved[symbol] = value
                        break
        guards = (Guard(self.canonical(guard.size), guard.is_equality) for guard in self.guards)
        self.guards = {guard: None for guard in guards if not isinstance(guard.size, int)}
        self.extents = {}
