"""Scalar expressions. They are interned, which gives CSE, and know the loop indices that they depend on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from symgraph_codegen.dtypes import BOOL, INT32, INT64, DType
from symgraph_codegen.ir import sizes
from symgraph_codegen.ir.interning import TABLE
from symgraph_codegen.ir.sizes import Atom, Index, Lookup, Size

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_WITH_IDENTITY = ("add", "mul", "and", "or", "maximum", "minimum")


class Expr:
    """One of:

    - "const": `source` is the number
    - "undefined": any number, so a store of it is skipped
    - "index": the int64 value of `at[0]`
    - "load": element `at` of the stage `source`. With an argument, it reads only where that mask is true
    - "read": a load in the loop tree, from the flat offset `at[0]` of the buffer `source`
    - "register", "total": the lanes of the accumulator `source`, and those lanes combined
    - "call": a user's function at the address `args[0]`, applied to int64 words; `source` is its numba cfunc
    - "tuple": `args` together, as the body of a fold
    - "shuffle": `source` is a number of lanes, and which lanes to pick from two such vectors in `args`
    - "subroutine": the `Subroutine` in `source` applied to `args`
    - "outlined": where `args[0]` holds, `source` applied to `args[2:]`, and elsewhere `args[1]`. `source` is
      a Python function in a decomposition, and its `Subroutine` after legalisation
    - "parameter": in the body of a subroutine, its parameter named `source`
    - "variable": in the loop of a subroutine, the variable named `source`, which starts as `args[0]`
    - the opcode of a row of `scalar_ops.SCALAR_OPS`, applied to `args`
    """

    __slots__ = ("args", "at", "children", "dtype", "free", "op", "source")

    def __init__(
        self, op: str, dtype: DType, args: tuple[Expr, ...], source: Any, at: tuple[Size, ...]
    ) -> None:
        self.op, self.dtype, self.args, self.source, self.at = op, dtype, args, source, at
        self.children: tuple[Expr, ...] = args + sizes.lookups_in(at) if at else args
        free = sizes.NO_INDICES
        for part in args + at:
            if not isinstance(part, int) and not part.free <= free:
                free = part.free if free <= part.free else free | part.free
        self.free: frozenset[Index] = free

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    def like(self, value: Expr | float) -> Expr:
        """A number as a constant of this dtype. An expression stays as it is."""
        return value if isinstance(value, Expr) else const(value, self.dtype)

    def apply(self, op: str, *others: Expr | float) -> Expr:
        dtype = BOOL if op in COMPARISONS else self.dtype
        return make(op, dtype, (self, *map(self.like, others)))

    def cast(self, dtype: DType) -> Expr:
        return self if dtype == self.dtype else make("cast", dtype, (self,))

    def bitcast(self, dtype: DType) -> Expr:
        """The same bits as another type of equal width."""
        return self if dtype == self.dtype else make("bitcast", dtype, (self,))

    def __add__(self, other: Expr | float) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self.apply("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self.apply("div", other)

    def __rsub__(self, other: float) -> Expr:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Expr:
        return self.like(other) / self

    def __and__(self, other: Expr | int) -> Expr:
        return self.apply("and", other)

    def __or__(self, other: Expr | int) -> Expr:
        return self.apply("or", other)

    def __xor__(self, other: Expr | int) -> Expr:
        return self.apply("xor", other)

    def __lshift__(self, bits: Expr | int) -> Expr:
        return self.apply("shl", bits)

    def __rshift__(self, bits: Expr | int) -> Expr:
        return self.apply("shr", bits)

    def __lt__(self, other: Expr | float) -> Expr:
        return self.apply("lt", other)

    def __gt__(self, other: Expr | float) -> Expr:
        return self.apply("gt", other)

    def __le__(self, other: Expr | float) -> Expr:
        return self.apply("le", other)

    def __ge__(self, other: Expr | float) -> Expr:
        return self.apply("ge", other)

    def __neg__(self) -> Expr:
        return self.apply("neg")

    def __invert__(self) -> Expr:
        return self.apply("invert")

    def __abs__(self) -> Expr:
        return self.apply("abs")

    def format(self, name_of: Callable[[Expr], str]) -> str:
        """This node as text, with `name_of` for its children."""
        arguments = ", ".join(map(name_of, self.args))
        if self.op == "undefined":
            return self.op
        if self.op in ("const", "index"):
            return str(self.at[0] if self.at else self.source)
        if self.op in ("load", "read"):
            element = f"{self.source.name}[{', '.join(map(str, self.at))}]"
            return f"{element} if {arguments}" if self.args else element
        return f"{self.dtype if self.op == 'cast' else self.op}({arguments or self.source.name})"

    def __repr__(self) -> str:
        return self.format(lambda child: "..." if child.children else repr(child))


def make(
    op: str, dtype: DType, args: tuple[Expr, ...] = (), source: Any = None, at: tuple[Size, ...] = ()
) -> Expr:
    """The interned expression, after a few folds that are exact."""
    key = (op, dtype, args, source, at)
    expr: Expr | None = TABLE.get(key)
    if expr is None:
        expr = TABLE[key] = _folded(op, dtype, args, source, at) or Expr(op, dtype, args, source, at)
    return expr


def _folded(op: str, dtype: DType, args: tuple[Expr, ...], source: Any, at: tuple[Size, ...]) -> Expr | None:
    if op == "index" and isinstance(at[0], int):
        return const((at[0] + 2**63) % 2**64 - 2**63, INT64)
    if not args:
        return None
    first = args[0]
    if op == "select" and (first.op == "const" or args[1] is args[2]):
        return args[1] if first.op != "const" or first.source else args[2]
    if op == "select" and args[2].op == "select" and args[2].args[0] is first:
        return make(op, dtype, (first, args[1], args[2].args[2]))
    if op in ("load", "read") and first.op == "const" and first.source:
        return make(op, dtype, (), source, at)
    if op == "cast" and first.op == "select" and all(x.op == "const" for x in first.args[1:]):
        # Cast the constants, so that `switch(c, inf, 0)` on float32 does not select in float64.
        return make("select", dtype, (first.args[0], *(x.cast(dtype) for x in first.args[1:])))
    if op == "abs" and first.op == "neg" and dtype.is_float:
        return make(op, dtype, first.args)  # so sigmoid and softplus of x and of -x share exp(-|x|)
    if op in ("invert", "neg") and first.op == op:
        return first.args[0]
    if op == "invert" and first.op == "const" and dtype == BOOL:
        return const(not first.source, BOOL)
    if op in COMPARISONS and not first.is_float and first.op == args[1].op == "const":
        is_exact = all(x.dtype.lowest <= x.source <= x.dtype.highest for x in args)
        return const(getattr(operator, op)(first.source, args[1].source), BOOL) if is_exact else None
    if op == "cast" and first.op == "cast" and first.dtype == INT64 and first.args[0].dtype == dtype == INT32:
        return first.args[0]
    if len(args) == 2 and op in _WITH_IDENTITY:
        return _with_constant(op, *args) or _with_constant(op, *args[::-1])
    return None


def _with_constant(op: str, x: Expr, constant: Expr) -> Expr | None:
    """The result, if one operand is a constant that leaves the other as it is, or that decides alone."""
    if constant.op != "const":
        return None
    if x.dtype == BOOL:
        decides = bool(constant.source) == (op in ("or", "add", "maximum"))
        return constant if decides else x
    if op == "add" and constant is const(0, x.dtype) and (not x.is_float or _adds_zero(x, depth=3)):
        return x
    return x if op == "mul" and constant.source == 1 else None


def _adds_zero(x: Expr, depth: int) -> bool:
    """Whether `x` is a sum with a term of +0.0. It is then not -0.0, which adding 0.0 would change."""
    if x.op == "add" and depth:
        return any(_adds_zero(term, depth - 1) for term in x.args)
    return x is const(0, x.dtype)


def const(value: Any, dtype: DType) -> Expr:
    value = float(value) if dtype.is_float else int(value)
    key = (dtype, repr(value))  # keyed by its text, since 0.0 == -0.0 and nan != nan
    expr: Expr | None = TABLE.get(key)
    if expr is None:
        expr = TABLE[key] = Expr("const", dtype, (), value, ())
    return expr


def undefined(dtype: DType) -> Expr:
    return make("undefined", dtype)


def value_of(size: Size) -> Expr:
    return make("index", INT64, at=(size,))


def select(condition: Expr, chosen: Expr, otherwise: Expr | float) -> Expr:
    return make("select", chosen.dtype, (condition, chosen, chosen.like(otherwise)))


def equal(x: Expr, y: Expr | float) -> Expr:
    return x.apply("eq", y)


def fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return a.apply("fma", b, c)


def postorder(roots: Iterable[Expr], skip: Container[Expr] = ()) -> list[Expr]:
    """Each distinct subexpression, children first. The search does not enter those in `skip`."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    path: list[Expr] = []
    pending = [iter(roots)]  # what is left of the roots, and of the children of each expression on the path
    while pending:
        for expr in pending[-1]:
            if expr not in seen and expr not in skip:
                seen.add(expr)
                if expr.children:
                    path.append(expr)
                    pending.append(iter(expr.children))
                    break
                order.append(expr)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def loads_in(roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in postorder(roots) if expr.op == "load"]


class Rewriter:
    """Copies expressions, replacing indices by `indices` and passing each load through `on_load`.

    It remembers its results, so shared subexpressions stay shared and the work stays linear.
    """

    def __init__(
        self,
        indices: Mapping[Index, Size] | None = None,
        on_load: Callable[[Expr], Expr] | None = None,
        known: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self.indices = {old: new for old, new in (indices or {}).items() if new is not old}
        self.on_load = on_load
        self.results = dict(known or {})

    def __call__(self, root: Expr) -> Expr:
        results = self.results
        if not (self.indices or self.on_load or results):
            return root
        if root in results:
            return results[root]
        for expr in postorder([root], results):
            new = expr
            if expr.args or expr.at:
                args = tuple([results[arg] for arg in expr.args])
                at = self.sizes(expr.at) if expr.at else ()
                if args != expr.args or at != expr.at:
                    new = make(expr.op, expr.dtype, args, expr.source, at)
            results[expr] = self.on_load(new) if self.on_load and new.op == "load" else new
        return results[root]

    def sizes(self, at: Sequence[Size]) -> tuple[Size, ...]:
        found = list(at)
        for n, size in enumerate(at):
            if not isinstance(size, int) and (size.lookups or not size.free.isdisjoint(self.indices)):
                found[n] = sizes.replace(size, self._atom)
        return tuple(found)

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Lookup):
            return as_index(self(atom.expr))
        return self.indices.get(atom, atom) if isinstance(atom, Index) else atom


def as_index(expr: Expr) -> Size:
    """An int64 expression as an index."""
    return expr.source if expr.op == "const" else expr.at[0] if expr.op == "index" else sizes.lookup(expr)
