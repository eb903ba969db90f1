"""Writing an `Algorithm` in Python's own syntax: `for i in code.range(n): x[i] = a[i, i] * 2`.

One text gives three kinds of code. For one item, it gives loops whose independent iterations are vectorised.
For a stack, it gives the same loops with an item in each lane. For a tiny item, it gives straight-line code.

An element such as `a[i, j]` is read by the statement that uses it. Take it with `code.let` if it must
survive a store.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from symgraph_codegen.dtypes import INT32, INT64, DType
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.expr import Expr, as_index, const, fma, value_of
from symgraph_codegen.ir.loops import Address, Buffer, Register, Statement
from symgraph_codegen.ir.sizes import Index, Size, estimate, maximum, minimum, volume
from symgraph_codegen.ir.stages import identity

Key: TypeAlias = Size | tuple[Size, ...]


class Memory(NamedTuple):
    """Where an item's elements lie: the first at `start`, and the others `step` apart."""

    buffer: Buffer
    start: Size
    step: Size = 1


class Machine(NamedTuple):
    """What the target offers to the code of one item."""

    heuristics: Heuristics
    allocate: Callable[[str, DType, Size], Memory]  # scratch that no other running item shares
    vector_bytes: int = 0  # of a vector inside the item; 0 if there are none
    stack_lanes: int = 1  # how many items run in lockstep
    has_routines: bool = False  # whether `Code.call` works
    is_standalone: bool = False  # if so, it reaches only LAPACK and the BLAS


class Array:
    """An item of an input or a result, or scratch. It starts in C order, and `T` and `part` give views."""

    def __init__(
        self, code: Code, memory: Memory, shape: Sequence[Size], strides: Sequence[Size] = ()
    ) -> None:
        self.code, self.memory, self.dtype, self.shape = code, memory, memory.buffer.dtype, tuple(shape)
        self.strides = strides or [memory.step * volume(shape[axis + 1 :]) for axis in range(len(shape))]

    def _offset(self, key: Key) -> Size:
        at = key if isinstance(key, tuple) else (key,)
        return self.memory.start + sum(i * step for i, step in zip(at, self.strides, strict=True))

    def __getitem__(self, key: Key) -> Expr:
        return self.code.load(self.memory.buffer, self._offset(key))

    def __setitem__(self, key: Key, value: Expr | float) -> None:
        stored = value if isinstance(value, Expr) else const(value, self.dtype)
        assert stored.dtype == self.dtype
        self.code.store(self.memory.buffer, self._offset(key), stored)

    @property
    def T(self) -> Array:
        return Array(self.code, self.memory, self.shape[::-1], self.strides[::-1])

    def part(self, corner: Key, shape: Sequence[Size]) -> Array:
        """The view of this shape whose first element is at `corner`. With fewer axes, it keeps the last."""
        memory = self.memory._replace(start=self._offset(corner))
        return Array(self.code, memory, shape, self.strides[len(self.shape) - len(shape) :])

    def row(self, i: Size) -> Array:
        return self.part((i, 0), self.shape[1:])

    @property
    def address(self) -> Address:
        return Address(self.memory.buffer, self.memory.start)


class Variable:
    """A scalar that `set` changes. It lives until the end of the loop's body in which it was made."""

    def __init__(self, code: Code, initial: Expr) -> None:
        self.code, self.value = code, initial
        if not code.is_unrolled:
            self.register = Register("value", initial.dtype, code.lanes, "last")
            self.value = self.register.value(False)
            if code.lanes > 1:  # a vector loop's tail is a second copy of the body, with its own variables
                code.add(loops.Reset(self.register))
            self.set(initial)

    def set(self, value: Expr) -> None:
        if self.code.is_unrolled:
            self.value = value
        else:
            self.code.add(loops.Accumulate(self.register, value))


class Code:
    def __init__(self, machine: Machine, is_unrolled: bool, part: Size, parts: Size) -> None:
        self.machine, self.heuristics, self.is_unrolled = machine, machine.heuristics, is_unrolled
        self.part, self.parts = part, parts  # this code does one part of its item; see `Algorithm.parts`
        self.lanes = machine.stack_lanes
        # In lockstep, no index may depend on data, and the body of `when` runs if any item needs it.
        self.is_lockstep = is_unrolled or self.lanes > 1
        self._body: list[Statement] = []
        self._depth = 0
        self._elements: dict[tuple[Buffer, Size], Expr] = {}  # what unrolled code has stored
        self._scratch: set[Buffer] = set()
        self._arguments: dict[tuple[int, DType], Array] = {}  # all calls of Fortran share these cells

    def statements(self) -> tuple[Statement, ...]:
        stores = [
            loops.Store(x, at, value) for (x, at), value in self._elements.items() if x not in self._scratch
        ]
        return (loops.Scope((*self._body, *stores)),)

    def add(self, statement: Statement) -> None:
        self._body.append(loops.Scope((statement,), is_nest=False))

    def load(self, buffer: Buffer, offset: Size) -> Expr:
        return self._elements.get((buffer, offset)) or loops.read(buffer, offset)

    def store(self, buffer: Buffer, offset: Size, value: Expr) -> None:
        if self.is_unrolled:
            self._elements[buffer, offset] = value
        else:
            self.add(loops.Store(buffer, offset, value))

    def array(self, name: str, dtype: DType, *shape: Size) -> Array:
        """Scratch, which starts with any contents."""
        memory = self.machine.allocate(name, dtype, volume(shape))
        self._scratch.add(memory.buffer)
        return Array(self, memory, shape)

    def padded(self, name: str, dtype: DType, rows: Size, columns: Size, vectors: int) -> Array:
        """A matrix of scratch for `each_padded`. Zeros follow each row, where its last vectors may run on."""
        lanes = self._lanes_for(dtype, columns, vectors)
        if lanes == 1:
            return self.array(name, dtype, rows, columns)
        whole = self.array(name, dtype, rows, columns + lanes)
        for i in self.range(0, rows):
            for j in self._loop(columns, columns + lanes, 1, lanes):
                whole[i, j] = 0
        return whole.part((0, 0), (rows, columns))

    def variable(self, initial: Expr) -> Variable:
        return Variable(self, initial)

    def let(self, value: Expr) -> Expr:
        """The value as it is now."""
        return self.variable(value).value

    def index(self, value: Expr) -> Size:
        """An integer that comes from data, as an index or a loop's bound. Not in lockstep."""
        assert not self.is_lockstep
        return as_index(self.let(value.cast(INT64)))

    def range(self, start: Size, stop: Size, step: Size = 1) -> Iterator[Size]:
        return self._loop(start, stop, step, 1)

    def backwards(self, start: Size, stop: Size) -> Iterator[Size]:
        """From `stop - 1` down to `start`."""
        return (stop - 1 - i for i in self.range(0, stop - start))

    def each(self, start: Size, stop: Size, along: Array, vectors: int = 1) -> Iterator[Size]:
        """A loop whose iterations are independent. It is vectorised if the rows of `along` are contiguous.

        With several `vectors` at a time, the reductions in its body do not wait for one another.
        """
        return self._loop(start, stop, 1, self._lanes_along(along, vectors))

    def each_padded(self, start: Size, stop: Size, along: Array, vectors: int) -> Iterator[Size]:
        """As `each`, along a `padded` matrix. It may run a little past `stop`, so it needs no masked tail."""
        lanes = self._lanes_along(along, vectors)
        for first in self.range(start, stop, lanes):
            yield from self._loop(first, first + lanes, 1, lanes)

    def reduce(
        self, combine: str, start: Size, stop: Size, term: Callable[[Size], Expr], along: Array
    ) -> Expr:
        """The reduction of `term(i)`, in any order. `along` gives the dtype, and is as in `each`."""
        if self.is_unrolled:
            total, *terms = [term(i) for i in self.range(start, stop)] or [identity(combine, along.dtype)]
            for x in terms:
                fuses = combine == "add" and x.op == "mul" and x.is_float
                total = fma(x.args[0], x.args[1], total) if fuses else total.apply(combine, x)
            return total
        lanes = self._lanes_along(along, 1)
        register = Register("total", along.dtype, lanes * self.lanes, combine)
        self.add(loops.Reset(register))
        for i in self._loop(start, stop, 1, lanes):
            self.add(loops.Accumulate(register, term(i)))
        return self.let(register.value(across_lanes=lanes > 1))

    def repeat(self, count: Expr) -> Iterator[Size]:
        """A loop whose count comes from data. In lockstep it runs for the largest count among the items."""
        if self.lanes == 1:
            return self.range(0, as_index(self.let(count.cast(INT64))))
        trips = Register("trips", INT64, self.lanes, "maximum")
        self.add(loops.Reset(trips))
        self.add(loops.Accumulate(trips, count.cast(INT64)))
        return self.range(0, as_index(trips.value(across_lanes=True)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """A branch on data. In lockstep it is a shortcut: its body must leave the other items alone."""
        for _ in [0] if self.is_unrolled else self.repeat(condition):
            yield

    def if_below(self, size: Size, bound: Size) -> Iterator[Size]:
        """A loop that runs once if `size < bound`. Where the sizes are literal, no loop is written."""
        return self.range(0, maximum(minimum(bound - size, 1), 0))

    def call(self, routine: str, *arguments: Array | Expr, listed: Sequence[Array] = ()) -> None:
        """Call a C function: an array is passed by its address, and an expression by value.

        The addresses of the `listed` arrays are first stored in the first argument, an array of int64.
        """
        assert self.machine.has_routines and not self.is_lockstep
        passed = tuple(x.address if isinstance(x, Array) else x for x in (*arguments, *listed))
        self.add(loops.NativeCall(routine, passed, len(listed)))

    def call_fortran(self, routine: str, *arguments: Array | Expr | Size | str) -> None:
        """As `call`, but all is passed by address. A size becomes a 32-bit integer, and so does a letter."""
        cells = []
        for position, x in enumerate(arguments):
            if not isinstance(x, Array):
                value = (
                    x if isinstance(x, Expr) else value_of(ord(x) if isinstance(x, str) else x).cast(INT32)
                )
                if (key := (position, value.dtype)) not in self._arguments:
                    self._arguments[key] = self.array("argument", value.dtype)
                x = self._arguments[key]
                x[()] = value
            cells.append(x)
        self.call(routine, *cells)

    def _lanes_along(self, along: Array, vectors: int) -> int:
        return self._lanes_for(along.dtype, along.shape[-1], vectors) if along.strides[-1] == 1 else 1

    def _lanes_for(self, dtype: DType, length: Size, vectors: int) -> int:
        if self.lanes > 1 or self.is_unrolled:
            return 1
        lanes, trips = max(vectors * self.machine.vector_bytes // dtype.itemsize, 1), estimate(length)
        while lanes >= 2 * max(trips, 1):
            lanes //= 2
        return lanes

    def _loop(self, start: Size, stop: Size, step: Size, lanes: int) -> Iterator[Size]:
        length = stop - start
        if self.is_unrolled:
            assert isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
            yield from range(start, stop, step)
        elif isinstance(length, int) and length <= 1:
            yield from [start] if length == 1 else []
        else:
            counter, outer, outer_lanes = Index(self._depth, stop), self._body, self.lanes
            self._body, self._depth, self.lanes = [], self._depth + 1, lanes * outer_lanes
            yield counter
            loop = loops.Loop(counter, start, stop, tuple(self._body), step * lanes, lanes)
            self._body, self._depth, self.lanes = outer, self._depth - 1, outer_lanes
            self.add(loop)
