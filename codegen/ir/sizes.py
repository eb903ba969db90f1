"""Sizes, indices and addresses: ints, or canonical polynomials over atoms.

Being canonical is what makes `(i // n) * n + i % n` come out as `i`, so a reshape of stored data is free.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from symgraph_codegen.ir.interning import TABLE

Monomial: TypeAlias = "tuple[Atom, ...]"

MAX_ELEMENTS = 1 << 50  # far past any memory, and low enough that no byte count overflows
LARGE = 1 << 14  # what the scheduler assumes of a size that only the call knows
_LONGEST_TEXT = 400
_serials = itertools.count()
NO_INDICES: frozenset[Index] = frozenset()


class Poly:
    """A sum of products of atoms. Equal polynomials are the same object."""

    __slots__ = ("cached_atoms", "free", "lookups", "terms")
    cached_atoms: tuple[Atom, ...]  # set by the first call of `atoms`
    terms: dict[Monomial, int]
    free: frozenset[Index]
    lookups: tuple[Any, ...]  # the expressions that its `Lookup` atoms read

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else from_terms({m: c * other for m, c in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for (a, c), (b, d) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(a + b, key=lambda atom: atom.serial))
            terms[monomial] = terms.get(monomial, 0) + c * d
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return 0 if other is self else self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return quotient(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return quotient(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - quotient(self, other) * other

    def __rmod__(self, other: Size) -> Size:
        return other - quotient(other, self) * self

    def __repr__(self) -> str:
        parts = ["*".join(map(repr, m if m and c == 1 else (c, *m))) for m, c in self.terms.items()]
        return " + ".join(parts).replace("-1*", "-").replace("+ -", "- ")


Size: TypeAlias = int | Poly


class Atom(Poly):
    __slots__ = ("serial",)

    def __init__(self, free: frozenset[Index] = NO_INDICES, lookups: tuple[Any, ...] = ()) -> None:
        self.terms, self.free, self.lookups, self.serial = {(self,): 1}, free, lookups, next(_serials)


class Symbol(Atom):
    """An integer that is fixed while a kernel runs. `typical` guides the schedule, never the result."""

    __slots__ = ("name", "typical")

    def __init__(self, name: str, typical: int = LARGE) -> None:
        super().__init__()
        self.name, self.typical = name, typical

    def __repr__(self) -> str:
        return self.name


class Index(Atom):
    """The counter of the loop at `depth`. Loops over the same space share their indices."""

    __slots__ = ("depth", "extent")

    def __init__(self, depth: int, extent: Size) -> None:
        super().__init__(frozenset([self]))
        self.depth, self.extent = depth, extent

    def __repr__(self) -> str:
        return "ijklmn"[self.depth] if 0 <= self.depth < 6 else f"i{self.depth}"


class Call(Atom):
    """Floor division (0 where the divisor is), "min" or "max"."""

    __slots__ = ("left", "name", "op", "right")

    def __init__(self, op: str, left: Size, right: Size) -> None:
        super().__init__(free_in(left) | free_in(right), lookups_in((left, right)))
        self.op, self.left, self.right, self.name = op, left, right, ""

    def __repr__(self) -> str:
        """A long operand is left out: where operands share parts, the text doubles with each level."""
        if not self.name:
            left, right = (
                x if len(x) <= _LONGEST_TEXT else "..." for x in map(repr, (self.left, self.right))
            )
            self.name = f"(({left}) // ({right}))" if self.op == "//" else f"{self.op}({left}, {right})"
        return self.name


class Lookup(Atom):
    """An index that comes from data: the value of an int64 expression."""

    __slots__ = ("expr",)

    def __init__(self, expr: Any) -> None:
        super().__init__(expr.free, (expr,))
        self.expr = expr

    def __repr__(self) -> str:
        return f"<{self.expr}>"


def _atom(kind: Callable[..., Any], *fields: Any) -> Any:
    key = (kind, *fields)
    return TABLE.get(key) or TABLE.setdefault(key, kind(*fields))


def index(depth: int, extent: Size) -> Index:
    result: Index = _atom(Index, depth, extent)
    return result


def lookup(expr: Any) -> Size:
    result: Size = _atom(Lookup, expr)
    return result


def indices(shape: Sequence[Size]) -> tuple[Size, ...]:
    """An index for each axis. A unit axis needs no loop, so its index is 0."""
    depths = itertools.count()
    return tuple(0 if extent == 1 else index(next(depths), extent) for extent in shape)


def terms_of(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Poly) else {(): size}


def from_terms(terms: dict[Monomial, int]) -> Size:
    kept = (terms if all(terms.values()) else {m: c for m, c in terms.items() if c}).items()
    if not kept:
        return 0
    if len(kept) == 1:
        ((monomial, coefficient),) = kept
        if not monomial:
            return coefficient
        if len(monomial) == coefficient == 1:
            return monomial[0]
    key = frozenset(kept)
    poly: Poly | None = TABLE.get(key)
    if poly is None:
        poly = TABLE[key] = Poly()
        poly.terms = dict(sorted(kept, key=lambda term: [atom.serial for atom in term[0]] or [math.inf]))
        used = [atom for monomial in poly.terms for atom in monomial]
        poly.free, poly.lookups = NO_INDICES.union(*[atom.free for atom in used]), lookups_in(used)
    return poly


def free_in(size: Size) -> frozenset[Index]:
    return size.free if isinstance(size, Poly) else NO_INDICES


def lookups_in(sizes: Iterable[Size]) -> tuple[Any, ...]:
    found: list[Any] = []
    for size in sizes:
        if isinstance(size, Poly):
            found += size.lookups
    return tuple(dict.fromkeys(found)) if found else ()


def atoms(size: Size) -> tuple[Atom, ...]:
    """Each atom once, those in the operands of calls included."""
    if isinstance(size, int):
        return ()
    if not hasattr(size, "cached_atoms"):
        size.cached_atoms = tuple(_walk_atoms(size))
    return size.cached_atoms


def symbols_in(sizes: Iterable[Size]) -> frozenset[Symbol]:
    return frozenset(atom for size in sizes for atom in atoms(size) if isinstance(atom, Symbol))


def _walk_atoms(size: Poly) -> Iterator[Atom]:
    seen: set[Atom] = set()
    stack = [itertools.chain(*terms_of(size))]
    while stack:
        if (atom := next(stack[-1], None)) is None:
            stack.pop()
        elif atom not in seen:
            seen.add(atom)
            yield atom
            if isinstance(atom, Call):
                stack.append(itertools.chain(*terms_of(atom.left), *terms_of(atom.right)))


def quotient(a: Size, b: Size) -> Size:
    """`a // b`. Terms that `b` divides are divided out, which assumes a symbolic `b` is not 0."""
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if a is b:
        return 1
    whole: dict[Monomial, int] = {}
    rest = dict(terms_of(a))
    if len(terms_of(b)) == 1:
        ((divisor, scale),) = terms_of(b).items()
        for monomial, coefficient in terms_of(a).items():
            if coefficient % scale == 0 and all(monomial.count(x) >= divisor.count(x) for x in divisor):
                remaining = list(monomial)
                for atom in divisor:
                    remaining.remove(atom)
                whole[tuple(remaining)] = rest.pop(monomial) // scale
    remainder = from_terms(rest)
    if isinstance(remainder, int) and isinstance(b, int):
        return from_terms(whole) + remainder // b
    if _is_below(remainder, b):
        return from_terms(whole)
    if isinstance(remainder, Call) and remainder.op == "//" and _are_positive_ints(remainder.right, b):
        return from_terms(whole) + quotient(remainder.left, remainder.right * b)  # which may be below
    call: Call = _atom(Call, "//", remainder, b)
    return from_terms(whole) + call


def _are_positive_ints(*sizes: Size) -> bool:
    return all(isinstance(size, int) and size > 0 for size in sizes)


def _is_below(size: Size, bound: Size) -> bool:
    """Whether 0 <= size < bound follows from the extents of the indices."""
    terms = terms_of(size)
    if size == 0 or not all(c > 0 and all(isinstance(atom, Index) for atom in m) for m, c in terms.items()):
        return size == 0
    slack = bound - replace(size, lambda atom: atom.extent - 1 if isinstance(atom, Index) else atom)
    return isinstance(slack, int) and slack > 0


def minimum(a: Size, b: Size) -> Size:
    difference = a - b
    return (a if difference < 0 else b) if isinstance(difference, int) else _atom(Call, "min", a, b)


def maximum(a: Size, b: Size) -> Size:
    difference = a - b
    return (a if difference > 0 else b) if isinstance(difference, int) else _atom(Call, "max", a, b)


def ceiling(a: Size, b: Size) -> Size:
    """`a / b`, rounded up."""
    return (a + b - 1) // b


def round_up(size: Size, multiple: int) -> Size:
    return ceiling(size, multiple) * multiple


def volume(shape: Iterable[Size]) -> Size:
    result: Size = 1
    for extent in shape:
        result = extent * result
    return result


def flatten(at: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The offset of element `at` in a C-ordered array."""
    offset: Size = 0
    for position, extent in zip(at, shape, strict=True):
        offset = offset * extent + position
    return offset


_CALLS = {"//": quotient, "min": minimum, "max": maximum}


def replace(size: Size, value_of: Callable[[Atom], Size]) -> Size:
    """`size` with each symbol, index and lookup replaced."""
    return size if isinstance(size, int) else _replace(size, value_of, {})


def _replace(size: Size, value_of: Callable[[Atom], Size], memo: dict[Call, Size]) -> Size:
    """Calls share operands, so without the memo the time is exponential in their depth."""
    if isinstance(size, int):
        return size
    if isinstance(size, Call):
        if size not in memo:
            left, right = _replace(size.left, value_of, memo), _replace(size.right, value_of, memo)
            memo[size] = _CALLS[size.op](left, right)
        return memo[size]
    if isinstance(size, Atom):
        return value_of(size)
    result: Size = 0
    for monomial, coefficient in size.terms.items():
        result = volume([coefficient, *(_replace(atom, value_of, memo) for atom in monomial)]) + result
    return result


def estimate(size: Size) -> int:
    """A typical value of a size, for decisions that only affect speed."""
    if isinstance(size, int):
        return size
    guess = replace(size, lambda atom: atom.typical if isinstance(atom, Symbol) else LARGE)
    assert isinstance(guess, int)
    # Equal guesses for two symbols make their difference look tiny, so a tiny result is not believed. The
    # exception is max(..., 1), which is how many long rows fit in a block.
    is_at_least_one = guess == 1 and isinstance(size, Call) and size.op == "max"
    return guess if guess > 1 or is_at_least_one else LARGE


def stride(size: Size, along: Index) -> Size | None:
    """How much `size` grows with each step of `along`, or None if that is not constant."""
    if size is along:
        return 1
    if isinstance(size, int) or along not in size.free:
        return 0
    terms: dict[Monomial, int] = {}
    for monomial, coefficient in size.terms.items():
        if len(monomial) == 1:  # the usual case
            if monomial[0] is along:
                terms[()] = coefficient
            elif along in monomial[0].free:
                return None
        elif any(along in atom.free for atom in monomial):
            others = tuple(atom for atom in monomial if atom is not along)
            if len(others) != len(monomial) - 1 or any(along in atom.free for atom in others):
                return None
            terms[others] = coefficient
    return from_terms(terms)
