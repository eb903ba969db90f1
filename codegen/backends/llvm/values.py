"""Emitting sizes, addresses and scalar expressions, each once and as far outside the loops as it can go."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from symgraph_codegen.backends.llvm.builder import POINTER, Builder, Value, constant, sequence, type_of
from symgraph_codegen.backends.llvm.frame import Frame
from symgraph_codegen.backends.llvm.scalar import INSTRUCTIONS, across_lanes, cast
from symgraph_codegen.backends.llvm.subroutines import call_outlined, call_subroutine
from symgraph_codegen.dtypes import BOOL, FLOAT64, INT8, INT32, INT64, UINT8, DType
from symgraph_codegen.ir.expr import COMPARISONS, Expr, postorder
from symgraph_codegen.ir.loops import THREADS, Buffer, Register, StackBuffer
from symgraph_codegen.ir.sizes import (
    Atom,
    Call,
    Index,
    Lookup,
    Poly,
    Size,
    Symbol,
    atoms,
    estimate,
    from_terms,
    replace,
    stride,
    terms_of,
)


@dataclass
class _Level:
    keys: list[Any] = field(default_factory=list)  # what was computed at this level
    lines: list[str] = field(default_factory=list)  # its code before the level inside it


class ValueEmitter:
    def __init__(self, b: Builder, frame: Frame, frame_pointer: Value) -> None:
        self.b, self.frame, self.frame_pointer = b, frame, frame_pointer
        self.known: dict[Any, Value] = {}
        self.levels = [_Level()]
        self.bound_at: dict[Atom, int] = {}
        self.defined_at: dict[str, int] = {}  # the level of each hoisted value
        self.nest_level = 0  # hoisting further than the nest would hold registers across its neighbours
        self.hoist_limit = 0  # the innermost level in which a symbol or a buffer's address changes
        self.registers: dict[Register, Value] = {}
        self.vector: Index | None = None
        self.lanes = 1
        self.mask: Value | None = None
        self.split_lanes = 0  # the lanes in use, if a strided access is to take them one at a time
        self.unchanged: dict[str, Value] = {}  # the address of each whole vector loaded since the last store

    @contextmanager
    def level(self) -> Iterator[None]:
        self.levels[-1].lines = self.b.cut()
        self.levels.append(_Level())
        self.unchanged.clear()
        yield
        self.unchanged.clear()
        for key in self.levels.pop().keys:
            self.known.pop(key, None)

    def forget(self) -> None:
        """Drop all but the loops' counters, since what was computed from the frame may be stale."""
        self.known = {key: value for key, value in self.known.items() if key in self.bound_at}

    def bind(self, atom: Atom, value: Value) -> None:
        self.bound_at[atom] = len(self.levels) - 1
        self._remember(atom, value, -1)

    def _remember(self, key: Any, value: Value, level: int) -> Value:
        if key not in self.known:
            self.levels[level].keys.append(key)
        self.known[key] = value
        return value

    def _hoisted(self, key: Any, level: int, emit: Callable[[], Value]) -> Value:
        if key in self.known:
            return self.known[key]
        outer = self.b.lines
        if level < len(self.levels) - 1:
            self.b.lines = self.levels[level].lines
        value = emit()
        if level < len(self.levels) - 1:
            self.b.lines = outer
        if not value.is_constant:
            self.defined_at[value.ref] = level
        return self._remember(key, value, level)

    def _level_of(self, size: Size) -> int:
        if isinstance(size, Poly) and size.lookups:
            return len(self.levels) - 1
        level = 0
        for x in atoms(size):
            if self.bound_at.get(x, 0) > level and x in self.known:
                level = self.bound_at[x]
        return level

    def size(self, size: Size) -> Value:
        """A size or an offset; in a vector loop, that of the first lane."""
        if isinstance(size, int):
            return constant(size)
        if size in self.known:
            return self.known[size]
        operands = self._operands(size, self.size)
        floor = max(self.hoist_limit, 0 if isinstance(size, Atom) else self.nest_level)
        level = max(floor, self._level_of(size), *(self.defined_at.get(x.ref, 0) for x in operands))
        return self._hoisted(size, level, lambda: self._combine(size, operands))

    def _operands(self, size: Poly, evaluate: Callable[[Size], Value]) -> list[Value]:
        if isinstance(size, Call):
            return [self._anywhere(side, evaluate) for side in (size.left, size.right)]
        if isinstance(size, Atom):
            return []
        return [evaluate(part) for part in self._parts(size)]

    def _anywhere(self, size: Size, evaluate: Callable[[Size], Value]) -> Value:
        """A division is worth hoisting out of the nest too, so its operands must go as far."""
        nest_level, self.nest_level = self.nest_level, 0
        value = evaluate(size)
        self.nest_level = nest_level
        return value

    def _parts(self, size: Poly) -> tuple[Size, Size]:
        """Two addends, or for a single term two factors, the second of which varies fastest."""
        if len(size.terms) > 1:
            terms = dict(size.terms)
            monomial = max(terms, key=lambda m: max(map(self._level_of, m)) if m else -1)
            last = from_terms({monomial: terms.pop(monomial)})
            return from_terms(terms), last
        (monomial,) = size.terms
        atom = max(monomial, key=self._level_of)
        rest = list(monomial)
        rest.remove(atom)
        return from_terms({tuple(rest): size.terms[monomial]}), atom

    def _combine(self, size: Poly, operands: list[Value]) -> Value:
        b = self.b
        if isinstance(size, Symbol):
            return b.item(self.frame_pointer, self.frame.word_of(size))
        if isinstance(size, Lookup):
            return self.expr(size.expr)
        if not isinstance(size, Call):
            return (b.add if len(size.terms) > 1 else b.mul)(*operands)
        x, y = operands
        if size.op != "//":
            return (b.min if size.op == "min" else b.max)(x, y)
        if isinstance(size.right, int) and size.right > 0 and size.right.bit_count() == 1:
            return b.op("ashr", x, size.right.bit_length() - 1)
        # Divisors are positive wherever the result is used, but hoisting can bring a 0 here.
        sign = b.op("ashr", x, 63)
        return b.op("xor", b.op("udiv", b.op("xor", x, sign), b.max(y, 1)), sign)

    def each_lane(self, size: Size) -> Value:
        """A size or an offset, as a vector if it varies across the lanes."""
        if self.vector is None or not isinstance(size, Poly) or self.vector not in size.free:
            return self.size(size)
        if size is self.vector:
            return self.b.add(self.size(size), sequence(range(self.lanes), INT64))
        return self._combine(size, self._operands(size, self.each_lane))

    def pointer(self, buffer: Buffer, offset: Size) -> Value:
        """The address of an element; in a vector loop, that of the first lane."""
        if isinstance(buffer, StackBuffer):
            return self.b.element(self._on_stack(buffer), self.size(offset), _in_memory(buffer.dtype))
        word, start = self.frame.buffers[buffer]
        level = max(self.hoist_limit, self.nest_level)
        base = self._hoisted(("word", word), level, lambda: self.b.pointer_at(self.frame_pointer, word))
        # Addresses that differ by a constant share one register, and the instruction holds the constant.
        shift, dtype = terms_of(offset).get((), 0), _in_memory(buffer.dtype)
        if isinstance(offset, Poly):
            base = self.b.element(base, self.size(offset - shift), dtype)
        shift += start // buffer.dtype.itemsize
        return self.b.element(base, shift, dtype)

    def _addresses(self, buffer: Buffer, offset: Size, step: Size | None) -> Value:
        if step in (0, 1):
            return self.pointer(buffer, offset)
        if step is None:
            # It may be one number, if only the mask of a lookup varies across the lanes.
            offsets = self.b.splat(self.each_lane(offset), self.lanes)
            return self.b.element(self.pointer(buffer, 0), offsets, _in_memory(buffer.dtype))
        if isinstance(step, int) and abs(step) * self.lanes < 1 << 28:
            steps = sequence([lane * step for lane in range(self.lanes)])
        else:
            steps = self.b.mul(sequence(range(self.lanes), INT64), self.size(step))
        return self.b.element(self.pointer(buffer, offset), steps, _in_memory(buffer.dtype))

    def _lane_pointers(self, buffer: Buffer, offset: Size, step: Size | None) -> list[Value]:
        """Each lane's address, or none if the access is to be one instruction."""
        if not self.split_lanes or step == 1:
            return []
        if step is None:
            return self._looked_up_pointers(buffer, offset)
        first, dtype = self.pointer(buffer, offset), _in_memory(buffer.dtype)
        return [self.b.element(first, self.size(lane * step), dtype) for lane in range(self.split_lanes)]

    def _step(self, offset: Size) -> Size | None:
        return 0 if self.vector is None else stride(offset, self.vector)

    def read(self, buffer: Buffer, offset: Size, when: Value | None = None) -> Value:
        b, step, dtype = self.b, self._step(offset), _in_memory(buffer.dtype)
        mask = when
        if when and self.mask and (step != 0 or when.lanes > 1):
            mask = b.all(when, self.mask)
        if mask and mask.lanes > 1 and step != 0 and self._must_hide_conditions():
            mask = b.hidden(mask)
        if step == 0:
            pointer = self.pointer(buffer, offset)
            if mask:
                pointer = b.select(b.any(mask), pointer, self.frame_pointer)
            value = b.load(pointer, dtype)
        elif step == 2 and self.b.target.free_masks:
            wanted = b.splat(mask or self.mask or constant(True, BOOL), self.lanes)
            unwanted = b.splat(constant(False, BOOL), self.lanes)
            even = b.shuffle(wanted, unwanted, [k // 2 + k % 2 * self.lanes for k in range(2 * self.lanes)])
            pairs = b.load(self.pointer(buffer, offset), dtype, 2 * self.lanes, even)
            value = b.shuffle(pairs, pairs, range(0, 2 * self.lanes, 2))
        elif step in (-1, 2) and not (mask or self.mask):
            value = self._shuffled(buffer, offset, step == 2)
        elif step is None and (pair := _pair_around(buffer, offset)) is not None:
            value = self._half_of_pair(buffer, *pair, mask or self.mask, when)
        elif pointers := self._lane_pointers(buffer, offset, step):
            if when:
                pointers = [b.select(b.lane(when, n), x, self.frame_pointer) for n, x in enumerate(pointers)]
            value = self._load_each_lane(pointers, dtype)
        elif step == 1 and when and when.lanes == 1 and not self.mask:
            pointer = b.select(when, self.pointer(buffer, offset), self._stack_words(self.lanes))
            value = b.load(pointer, dtype, self.lanes)
        elif step is None and not (mask or self.mask):
            value = self._load_each_lane(self._looked_up_pointers(buffer, offset), dtype)
        else:
            pointer = self._addresses(buffer, offset, step)
            if step == 1 and not when and self._misses_cache(buffer):
                self._prefetch(pointer, dtype.itemsize * self.lanes)
            if mask and step == 1:  # even with no lane to load, an unmapped address costs hundreds of cycles
                pointer = b.select(b.any(mask), pointer, self.frame_pointer)
            value = b.load(pointer, dtype, self.lanes, mask or self.mask)
            if step == 1 and not (mask or self.mask):
                self.unchanged[value.ref] = pointer
        return cast(b, value, BOOL) if buffer.dtype == BOOL else value

    def _must_hide_conditions(self) -> bool:
        """For AVX2, LLVM 22 may abort, or load a whole half-vector, if only part of a mask is constant.

        That part is a tail's mask, or a test of the position where the loop's counter is a constant.
        """
        if self.vector is None or not self.b.target.has("avx2") or self.b.target.has("avx512vl"):
            return False
        return bool(self.mask and self.mask.is_constant) or self.size(self.vector).is_constant

    def _shuffled(self, buffer: Buffer, offset: Size, skips: bool) -> Value:
        """Every other element if `skips`, and otherwise elements in reverse. Nothing further is read."""
        b, lanes, dtype = self.b, self.lanes, _in_memory(buffer.dtype)
        if not skips:
            backwards = b.load(self.pointer(buffer, offset - (lanes - 1)), dtype, lanes)
            return b.shuffle(backwards, backwards, range(lanes)[::-1])
        low, high = (b.load(self.pointer(buffer, offset + x), dtype, lanes) for x in (0, lanes - 1))
        return b.shuffle(low, high, [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)])

    def _stack_words(self, count: int) -> Value:
        return self.b.slot(f"[{count} x i64]", name=f"words.of.{count}")

    def _on_stack(self, buffer: StackBuffer) -> Value:
        """Buffers of one name and length share their memory."""
        length = estimate(buffer.size) * buffer.dtype.itemsize
        return self.b.slot(f"[{length} x i8]", self.b.target.vector_bytes, f"{buffer.name}.{length}")

    def _looked_up_pointers(self, buffer: Buffer, offset: Size) -> list[Value]:
        """Each lane's address. LLVM then loads each index as a scalar, and keeps it out of the vectors."""
        start, dtype = self.pointer(buffer, 0), _in_memory(buffer.dtype)
        lanes = range(self.split_lanes or self.lanes)
        return [self.b.element(start, self._in_lane(lane, offset), dtype) for lane in lanes]

    def _in_lane(self, lane: int, size: Size) -> Value:
        """An offset in one lane. An index leaves its vector before it is widened or scaled."""
        if not (isinstance(size, Poly) and size.lookups and self.vector in size.free):
            return self.b.lane(self.each_lane(size), lane)
        if not isinstance(size, Lookup):
            if (size, lane) not in self.known:
                operands = self._operands(size, partial(self._in_lane, lane))
                self._remember((size, lane), self._combine(size, operands), -1)
            return self.known[size, lane]
        return self._lane_of(size.expr, lane)

    def _lane_of(self, index: Expr, lane: int) -> Value:
        """Loading a lane again, and widening or clipping it as a scalar, is faster than extracting it."""
        b, key = self.b, (index, "lane", lane)
        if key in self.known:
            return self.known[key]
        if index.op == "cast" and index.dtype == INT64 and _is_clipped_read(narrow := index.args[0]):
            parts = (cast(b, self._lane_of(x, lane), index.dtype) for x in narrow.args)
            value = INSTRUCTIONS["minimum"](b, *parts)
        elif index.op == "cast":
            value = cast(b, self._lane_of(index.args[0], lane), index.dtype)
        elif address := self.unchanged.get((vector := self.expr(index)).ref):
            value = b.load(b.element(address, lane, index.dtype), index.dtype)
        else:
            value = b.lane(vector, lane)
        return self._remember(key, value, -1)

    def _load_each_lane(self, pointers: Sequence[Value], dtype: DType) -> Value:
        value = Value("poison" if len(pointers) == self.lanes else "zeroinitializer", dtype, self.lanes)
        for lane, pointer in enumerate(pointers):
            value = self.b.emit(
                f"insertelement {value}, {self.b.load(pointer, dtype)}, i64 {lane}", dtype, self.lanes
            )
        return value

    def _half_of_pair(
        self, buffer: Buffer, first: Size, half: int, mask: Value | None, when: Value | None
    ) -> Value:
        """A gather's cost is per lane, so one 64-bit gather loads both columns of a table of pairs."""
        b, key, order = self.b, (buffer, first, when), list(range(self.lanes))
        is_by_lane = not mask
        if is_by_lane:  # AVX2 shuffles fastest within each 16 bytes, which this order of the loads allows
            order.sort(key=lambda lane: (lane // 8, lane // 2 % 2))
        if key not in self.known:
            if is_by_lane:
                pointers = self._looked_up_pointers(buffer, first)
                pairs = self._load_each_lane([pointers[lane] for lane in order], FLOAT64)
            else:
                pairs = b.load(self._addresses(buffer, first, None), INT64, self.lanes, mask)
            halves = b.emit(
                f"bitcast {pairs} to {type_of(buffer.dtype, 2 * self.lanes)}", buffer.dtype, 2 * self.lanes
            )
            self._remember(key, halves, -1)
        picks = [2 * order.index(lane) + half for lane in range(self.lanes)]
        return b.shuffle(self.known[key], self.known[key], picks)

    def _misses_cache(self, buffer: Buffer) -> bool:
        """Of scratch with a part for each thread, only one part counts."""
        size = replace(buffer.size, lambda atom: 1 if atom is THREADS else atom)
        return estimate(size) * _in_memory(buffer.dtype).itemsize >= self.b.target.heuristics.prefetched_bytes

    def _prefetch(self, pointer: Value, length: int) -> None:
        """A long loop body fills the reorder buffer, so the processor does not load far enough ahead."""
        for line in range(0, length, 64):
            ahead = self.b.element(pointer, self.b.target.heuristics.prefetch_distance + line, INT8)
            self.b.prefetch(ahead, level=1)

    def write(self, buffer: Buffer, offset: Size, value: Value) -> None:
        self.unchanged.clear()
        step = self._step(offset)
        value = cast(self.b, value, UINT8) if buffer.dtype == BOOL else value
        if step == 0:
            self.b.store(self.pointer(buffer, offset), value)
        elif pointers := self._lane_pointers(buffer, offset, step):
            for lane, pointer in enumerate(pointers):
                self.b.store(pointer, self.b.lane(value, lane))
        else:
            self.b.store(self._addresses(buffer, offset, step), self.b.splat(value, self.lanes), self.mask)

    def combine_each_lane(self, buffer: Buffer, offset: Size, value: Value, combine: str) -> None:
        """A scatter. The lanes take turns, since several may name one element."""
        b, dtype = self.b, _in_memory(buffer.dtype)
        pointers = self._looked_up_pointers(buffer, offset)
        self.unchanged.clear()
        for lane, pointer in enumerate(pointers):
            with b.when(b.lane(self.mask, lane)) if self.mask and not self.split_lanes else nullcontext():
                old = cast(b, b.load(pointer, dtype), buffer.dtype)
                b.store(pointer, cast(b, INSTRUCTIONS[combine](b, old, b.lane(value, lane)), dtype))

    def expr(self, root: Expr) -> Value:
        if root in self.known:
            return self.known[root]
        for expr in postorder([root], self.known):
            if expr not in self.known:
                self._remember(expr, self._compute(expr), -1)
        return self.known[root]

    def _compute(self, expr: Expr) -> Value:
        op, b = expr.op, self.b
        args = [self.known[arg] for arg in expr.args]
        match op:
            case "const":
                return constant(expr.source, expr.dtype)
            case "index":
                return self.each_lane(expr.at[0])
            case "read":
                return self.read(expr.source, expr.at[0], *args)
            case "register":
                return self.registers[expr.source]
            case "total":
                return across_lanes(b, expr.source.combine, self.registers[expr.source])
            case "shuffle":
                lanes, picks = expr.source
                return b.shuffle(b.splat(args[0], lanes), b.splat(args[1], lanes), picks)
            case "cast":
                return cast(b, args[0], expr.dtype)
            case "bitcast":
                return b.convert("bitcast", args[0], expr.dtype)
            case "call":
                return self._call_each_lane(*args)
            case "outlined":
                return call_outlined(b, expr, args, self.mask)
            case "subroutine":
                return call_subroutine(b, expr, args, self.mask)
        lanes = max(arg.lanes for arg in args)
        if op in COMPARISONS and lanes > 1 and (narrow := self._compare_positions(expr)):
            return narrow
        return INSTRUCTIONS[op](b, *(self._splat(arg, lanes) for arg in args))

    def _call_each_lane(self, address: Value, *words: Value) -> Value:
        """Call a user's function on the active lanes only. On junk from the others it might not return."""
        b, lanes = self.b, max(word.lanes for word in words)
        function = b.convert("inttoptr", address, POINTER)
        if lanes == 1:
            return b.call(function, INT64, *words)
        # Taking a lane by a variable position goes through memory anyway, so do that once.
        spill = self._stack_words(lanes * len(words))
        for n, word in enumerate(words):
            b.store(b.element(spill, n * lanes), b.splat(word, lanes))
        count: Value | int = lanes
        if self.mask:
            flags = b.convert("zext", self.mask, INT64)
            count = b.call(f"llvm.vector.reduce.add.{flags.suffix}", INT64, flags)
        with b.loop(0, count) as lane:
            first = b.element(spill, lane.counter)
            b.store(first, b.call(function, INT64, *(b.item(first, n * lanes) for n in range(len(words)))))
        return b.load(spill, INT64, lanes)

    def _splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes or value.is_constant:
            return self.b.splat(value, lanes)
        return self._hoisted((value, lanes), len(self.levels) - 1, lambda: self.b.splat(value, lanes))

    def _compare_positions(self, expr: Expr) -> Value | None:
        """A diagonal or a border: compare the lane numbers with one scalar, not two vectors of int64."""
        if expr.args[0].dtype != INT64 or not all(arg.op in ("index", "const") for arg in expr.args):
            return None
        left, right = (arg.at[0] if arg.at else arg.source for arg in expr.args)
        step = self._step(left - right)
        if step not in (1, -1) or any(isinstance(x, int) and abs(x) > 1 << 62 for x in (left, right)):
            return None
        assert isinstance(step, int)
        gap = self.b.convert("trunc", self.b.max(self.b.min(self.size(right - left), 256), -256), INT32)
        return INSTRUCTIONS[expr.op](self.b, sequence([step * lane for lane in range(self.lanes)]), gap)


def _is_clipped_read(x: Expr) -> bool:
    """Whether it is the lesser of an element and a constant, in a dtype that widens to int64 with no loss."""
    return (
        x.op == "minimum"
        and x.dtype.bits < 64
        and not x.is_float
        and [y.op for y in x.args] == ["read", "const"]
    )


def _pair_around(buffer: Buffer, offset: Size) -> tuple[Size, int] | None:
    """The even offset of the pair of 4-byte items that holds this one, and which of the two it is."""
    half = terms_of(offset).get((), 0) % 2
    is_even = all(c % 2 == 0 for size in (offset - half, buffer.size) for c in terms_of(size).values())
    return (offset - half, half) if is_even and buffer.dtype.itemsize == 4 else None


def _in_memory(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype.legal
