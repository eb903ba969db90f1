"""Kernels that are equal but for the arrays that they work on, as those of like layers are, share a function.

A kernel with no rows is a list of small nests, and two such lists are seldom equal. So it is cut into parts
where its nests repeat, and each part is a kernel.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.expr import Expr
from symgraph_codegen.ir.fingerprint import Fingerprint, field_names
from symgraph_codegen.ir.loops import Buffer, Kernel, Statement
from symgraph_codegen.ir.sizes import Atom, Poly, Size, Symbol, terms_of


class Copy(NamedTuple):
    """A kernel is the kernel named `original`, run on `operands` in place of the original's own."""

    original: str
    operands: dict[Buffer, int]  # each buffer, with the element from which the kernel counts in it


class Sharing(NamedTuple):
    copies: dict[str, Copy]  # by name, each kernel or part that shares its function, originals included
    parts: dict[str, list[Kernel]]  # of each kernel that is cut, by its name

    def parts_of(self, kernel: Kernel) -> list[Kernel]:
        return self.parts.get(kernel.name, [kernel])

    def function_of(self, part: Kernel) -> str:
        return self.copies[part.name].original if part.name in self.copies else part.name


def share_functions(body: Sequence[Statement], heuristics: Heuristics) -> Sharing:
    kernels = [x for x in loops.walk(body) if isinstance(x, Kernel) and not x.inline]
    copies = _copies(kernels, 1)
    nests = {
        kernel.name: [
            replace(kernel, name=f"{kernel.name}_{n}", body=(x,)) for n, x in enumerate(kernel.body)
        ]
        for kernel in kernels
        if kernel.name not in copies and _can_be_cut(kernel)
    }
    copies |= _copies(list(itertools.chain(*nests.values())), heuristics.min_shared_statements)
    parts = {name: list(_joined(x, copies)) for name, x in nests.items() if any(y.name in copies for y in x)}
    return Sharing(copies, parts)


def _can_be_cut(kernel: Kernel) -> bool:
    """Whether it runs once, to its end, and its statements pass nothing to each other but through memory."""
    return kernel.chunks == 1 and all(map(is_self_contained, kernel.body))


def is_self_contained(statement: Statement) -> bool:
    """Whether it is a nest that starts all its own accumulators, and runs to its end."""
    if not isinstance(statement, loops.Scope | loops.Matmul | loops.Transpose):
        return False
    inside = list(loops.walk([statement]))
    started = {x.register for x in inside if isinstance(x, loops.Reset)}
    return not any(
        isinstance(x, loops.Poll) or (isinstance(x, loops.Accumulate) and x.register not in started)
        for x in inside
    )


def _joined(nests: Sequence[Kernel], copies: dict[str, Copy]) -> Iterator[Kernel]:
    """Neighbours that share nothing stay one function."""
    for is_shared, run in itertools.groupby(nests, lambda x: x.name in copies):
        parts = list(run)
        yield from parts if is_shared else [replace(parts[0], body=tuple(x.body[0] for x in parts))]


def _copies(kernels: Sequence[Kernel], least_saving: int) -> dict[str, Copy]:
    """The kernels in each set of equal ones that saves at least so many statements."""
    kinds = {x.name: tuple(map(type, loops.walk(x.body))) for x in kernels}  # a quick test comes first
    counts = Counter(kinds.values())
    equal: dict[Hashable, dict[str, dict[Buffer, int]]] = defaultdict(dict)
    for kernel in kernels:
        if (counts[kinds[kernel.name]] - 1) * len(kinds[kernel.name]) >= least_saving:
            text = BodyText(kernel.body)
            equal[text.key][kernel.name] = text.operands
    copies: dict[str, Copy] = {}
    for members in equal.values():
        if (len(members) - 1) * len(kinds[first := next(iter(members))]) >= least_saving:
            copies |= {name: Copy(first, operands) for name, operands in members.items()}
    return copies


class BodyText(Fingerprint):
    """It counts each buffer's elements from the first one used, so the rows of a stack are alike too."""

    def __init__(self, body: Sequence[Statement]) -> None:
        self.operands: dict[Buffer, int] = {}
        self.numbers: dict[Buffer, int] = {}
        self.counters: set[Atom] = set()
        super().__init__(body)
        # The text numbers symbols as it does buffers, but only a loop's own counter may differ.
        symbols = (None if x in self.counters else x for x in self.symbols if isinstance(x, Symbol))
        self.key = self.text, *symbols

    def _show(self, x: Any) -> Any:
        return self._place(x, 0) if type(x) is Buffer else super()._show(x)

    def _fields(self, x: Any) -> list[Any]:
        kind: Any = type(x)
        if kind is Expr:
            if x.op == "read":
                return [x.op, self._each(x.args), *self._place(x.source, x.at[0])]
        elif kind is Poly:
            return self._terms(x, 0)
        elif kind is loops.Loop:
            self.counters.add(x.counter)
        elif "buffer" in (names := field_names(kind) or ()) and "offset" in names:
            rest = self._each([getattr(x, name) for name in names if name not in ("buffer", "offset")])
            return [*self._place(x.buffer, x.offset), *rest]
        return super()._fields(x)

    def _place(self, buffer: Buffer, offset: Size) -> list[Any]:
        if (start := self.operands.get(buffer)) is None:
            # It is even, since a load of every second element may read whole pairs.
            start = self.operands[buffer] = terms_of(offset).get((), 0) // 2 * 2
        number = self.numbers.setdefault(buffer, len(self.numbers))
        return [number, buffer.dtype.name, *self._each([buffer.size]), self._terms(offset, start)]

    def _terms(self, size: Size, less: int) -> list[Any]:
        """Sorted, since a polynomial's own order depends on which of its atoms was made first."""
        terms = terms_of(size)
        shown = [(sorted(self._each(atoms)), factor) for atoms, factor in terms.items() if atoms]
        return [terms.get((), 0) - less, *sorted(shown)]
