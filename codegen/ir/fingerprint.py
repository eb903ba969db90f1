"""A text that two programs share only if the same machine code runs both."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

from symgraph_codegen.dtypes import DType
from symgraph_codegen.ir.expr import Expr, postorder
from symgraph_codegen.ir.sizes import Atom, Poly, Symbol
from symgraph_codegen.ir.stages import Program

_LABELS = ("name", "origin")  # these are for people, and never reach the code
_PLAIN = {type(None), bool, int, float, str}


class Fingerprint:
    """The walk visits every field of every dataclass, so a field that is added later cannot be forgotten."""

    def __init__(self, *parts: Any) -> None:
        """`parts` are a signature and its program, or statements of the loop tree."""
        self.references: dict[int, tuple[int]] = {}  # by each object's id: the position of its line
        self.lines: list[Any] = []  # each object's type and fields
        self.functions: list[Callable[..., Any]] = []  # cached code refers to these by their positions
        self.symbols: list[Atom] = []  # and to these
        self.text = repr([self._each(parts), self.lines])

    def _each(self, items: Iterable[Any]) -> list[Any]:
        known = self.references
        return [x if type(x) in _PLAIN else known.get(id(x)) or self._show(x) for x in items]

    def _show(self, x: Any) -> Any:
        """What stands for a value that has no line yet."""
        kind = type(x)
        if kind is Expr:
            for part in postorder(x.children, self):  # these go first, so that the recursion stays shallow
                self._define(part)
        elif kind is DType:
            return x.name
        elif isinstance(x, tuple | list):
            return self._each(x)
        elif isinstance(x, dict):
            return self._each(x.items())
        elif isinstance(x, int | float | str):
            return x
        elif kind is Program:
            self._each(x.stages)
        return self._define(x)

    def _define(self, x: Any) -> tuple[int]:
        reference = self.references[id(x)] = (len(self.lines),)
        self.lines.append(line := [type(x).__name__])
        line += self._fields(x)
        return reference

    def __contains__(self, x: object) -> bool:
        return id(x) in self.references

    def _fields(self, x: Any) -> list[Any]:
        kind: Any = type(x)
        if kind is Expr:
            return [x.op, x.dtype.name, self._each(x.args), *self._each((x.source, *x.at))]
        if isinstance(x, Atom):
            self.symbols.append(x)
        elif isinstance(x, Poly):
            return self._each(x.terms.items())
        if (names := field_names(kind)) is None:
            assert callable(x)
            self.functions.append(x)
            return []
        return self._each([getattr(x, name) for name in names])


@cache
def field_names(kind: Any) -> Sequence[str] | None:
    """Those that the code depends on, or None for a type that is not of the IR."""
    if issubclass(kind, Atom):
        # A front end may subclass Symbol, but what it adds never reaches the code.
        names = (Symbol if issubclass(kind, Symbol) else kind).__slots__
    elif is_dataclass(kind):
        names = [x.name for x in fields(kind)]
    else:
        return None
    return [name for name in names if name not in _LABELS]
