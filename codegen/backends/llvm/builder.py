"""Writing LLVM IR as text, with structured control flow.

Values are in SSA form from the start, so the result goes to the back end with no optimisation pass.
"""

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from symgraph_codegen.dtypes import BOOL, DTYPES, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType
from symgraph_codegen.target import Target

POINTER, VOID = DType("pointer", 64), DType("void", 0)  # LLVM has these two besides the types of scalars
_TYPES = {dtype: f"i{dtype.bits}" for dtype in DTYPES}
_TYPES |= {FLOAT16: "half", FLOAT32: "float", FLOAT64: "double", POINTER: "ptr", VOID: "void"}


@cache
def type_of(dtype: DType, lanes: int = 1) -> str:
    return _TYPES[dtype] if lanes == 1 else f"<{lanes} x {_TYPES[dtype]}>"


class Value(NamedTuple):
    ref: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    @property
    def is_signed(self) -> bool:
        return self.dtype.is_signed

    @property
    def is_constant(self) -> bool:
        return self.ref[0] != "%"

    @property
    def suffix(self) -> str:
        """How this type is spelled in the name of an intrinsic."""
        scalar = {FLOAT32: "f32", FLOAT64: "f64", POINTER: "p0"}.get(self.dtype, _TYPES[self.dtype])
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def __str__(self) -> str:
        return f"{type_of(self.dtype, self.lanes)} {self.ref}"


def constant(number: float, dtype: DType = INT64) -> Value:
    if dtype.is_float:
        return _float_constant(struct.pack(">d", number), dtype)  # by its bits, since 0.0 == -0.0
    return Value("true" if number else "false", dtype) if dtype == BOOL else _int_constant(int(number), dtype)


@lru_cache(maxsize=1024)
def _float_constant(bits: bytes, dtype: DType) -> Value:
    with np.errstate(over="ignore"):
        rounded = float(np.dtype(dtype.name).type(*struct.unpack(">d", bits)))
    return Value("0x" + struct.pack(">d", rounded).hex().upper(), dtype)


@lru_cache(maxsize=1024)
def _int_constant(number: int, dtype: DType) -> Value:
    half = 1 << dtype.bits - 1
    return Value(str((number + half) % (2 * half) - half), dtype)


def sequence(numbers: Sequence[int], dtype: DType = INT32) -> Value:
    kind = _TYPES[dtype]
    return Value(f"<{', '.join([f'{kind} {n}' for n in numbers])}>", dtype, len(numbers))


@cache
def _constant_mask(count: int, lanes: int) -> Value:
    return sequence([int(lane < count) for lane in range(lanes)], BOOL)


NULL, TRUE, FALSE = Value("null", POINTER), constant(True, BOOL), constant(False, BOOL)


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, Builder] = {}
        self.declarations: dict[str, str] = {}
        self.globals: list[str] = []
        self.attributes = ""  # for every function, besides the usual ones

    def function(self, name: str, returns: DType, /, **parameters: DType) -> "Builder":
        self.functions[name] = Builder(self, name, returns, parameters)
        return self.functions[name]

    def text(self, content: str) -> Value:
        """A C string, whose characters must be those of an identifier."""
        definition = f'@text.{content} = private constant [{len(content) + 1} x i8] c"{content}\\00"'
        if definition not in self.globals:
            self.globals.append(definition)
        return Value(f"@text.{content}", POINTER)

    def address_of(self, function: str) -> Value:
        self.declarations.setdefault(function, f"declare void @{function}()")
        return Value(f"@{function}", POINTER)

    @property
    def imports(self) -> list[str]:
        return [
            name for name in self.declarations if name not in self.functions and not name.startswith("llvm.")
        ]

    def pieces(self, most: int, names: Sequence[str] = ()) -> list[str]:
        """These functions, or all, as at most that many modules of like size. They link into one library."""
        texts = {name: str(self.functions[name]) for name in names or self.functions}
        effort = {
            name: len(text) // (2 if self.functions[name].is_cold else 1) for name, text in texts.items()
        }
        count = max(1, min(most, len(texts), sum(effort.values()) // self.target.heuristics.min_module_text))
        pieces: list[dict[str, str]] = [{} for _ in range(count)]
        totals = [0] * count
        for name in sorted(texts, key=lambda name: -effort[name]):
            lightest = totals.index(min(totals))
            pieces[lightest][name] = texts[name]
            totals[lightest] += effort[name]
        return [self._source(piece) for piece in pieces]

    def __str__(self) -> str:
        return self._source({name: str(function) for name, function in self.functions.items()})

    def _source(self, functions: dict[str, str]) -> str:
        bits = 8 * self.target.vector_bytes
        usual = f'nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        attributes = f"attributes #0 = {{ {usual} {self.attributes} }}"
        declarations = [text for name, text in self.declarations.items() if name not in functions]
        triple = f'target triple = "{self.target.triple}"'
        return "\n".join([triple, *self.globals, *functions.values(), *declarations, attributes])


class Iteration:
    def __init__(self, counter: Value, carried: list[Value]) -> None:
        self.counter = counter
        self.carried = carried  # assign the next values in the body; after the loop it holds the final ones
        self.stop: Value | None = None  # assign a condition in the body to end the loop early


class Builder:
    """One function. Python ints stand for constants of the other operand's type, or of int64."""

    def __init__(
        self, module: Module, name: str, returns: DType, parameters: dict[str, DType], lanes: int = 1
    ) -> None:
        """The parameters and the result are vectors of `lanes`."""
        self.module, self.target = module, module.target
        self.parameters = [Value(f"%{parameter}", dtype, lanes) for parameter, dtype in parameters.items()]
        listed = ", ".join(map(str, self.parameters))
        self.header = f"define {type_of(returns, lanes)} @{name}({listed}) #0"
        self.is_cold = (
            False  # takes so little of a call that it may be compiled as `optnone`, which is faster
        )
        self.lines: list[str] = []
        self.slots: dict[Value, str] = {}  # the type of each array on the stack
        self.pieces = [self.lines]
        self.tables: list[str] = []
        self.block, self.count = "start", 0
        self.has_short_accesses = False

    def __str__(self) -> str:
        slots = [f"  {slot.ref} = alloca {kind}" for slot, kind in self.slots.items()]
        body = "\n".join(chain(["start:"], slots, *self.pieces))
        # In `optnone` functions, LLVM 22 aborts on some vector masks, and on some of the short accesses that
        # replace them. Without AVX-512, it also reads 16 bytes there to select one float.
        unsafe = " x i1>" if self.target.has("avx512vl") else r"float|double|<\d"
        needs_optimising = self.has_short_accesses or re.search(unsafe, body)
        attributes = " noinline optnone" if self.is_cold and not needs_optimising else ""
        return "\n".join([*self.tables, f"{self.header}{attributes} {{", body, "}"])

    def table(self, name: str, words: Sequence[int]) -> Value:
        """A constant array of 64-bit words, for this function alone."""
        items = ", ".join(f"i64 {word}" for word in words)
        self.tables.append(f"@{name} = private constant [{len(words)} x i64] [{items}], align 8")
        return Value(f"@{name}", POINTER)

    def cut(self) -> list[str]:
        """The lines so far. Appending to them later puts an instruction at this point."""
        piece, self.lines = self.lines, []
        self.pieces.append(self.lines)
        return piece

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        self.count += 1
        ref = f"%v{self.count}"
        self.lines.append(f"  {ref} = {instruction}")
        return Value(ref, dtype, lanes)

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def call(self, callee: str | Value, returns: DType, *arguments: Value | int, lanes: int = 1) -> Value:
        values = [constant(x) if isinstance(x, int) else x for x in arguments]
        result = type_of(returns, lanes)
        if isinstance(callee, str):
            self.module.declarations[callee] = (
                f"declare {result} @{callee}({', '.join(x.type for x in values)})"
            )
        name = f"@{callee}" if isinstance(callee, str) else callee.ref
        text = f"call {result} {name}({', '.join(map(str, values))})"
        if returns == VOID:
            self.do(text)
            return NULL
        return self.emit(text, returns, lanes)

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """An intrinsic whose operands and result have one type."""
        first = arguments[0]
        return self.call(f"llvm.{name}.{first.suffix}", first.dtype, *arguments, lanes=first.lanes)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.is_constant:
            return Value(f"splat ({value})", value.dtype, lanes)
        vector = type_of(value.dtype, lanes)
        first = self.emit(f"insertelement {vector} poison, {value}, i64 0", value.dtype, lanes)
        spread = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.emit(spread, value.dtype, lanes)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        if len(picks) == 1:
            return self.emit(f"extractelement {a}, i64 {picks[0]}", a.dtype)
        return self.emit(f"shufflevector {a}, {b}, {sequence(picks)}", a.dtype, len(picks))

    def lane(self, value: Value, number: int) -> Value:
        """One element of a vector. A scalar is the same in every lane."""
        return value if value.lanes == 1 else self.shuffle(value, value, [number])

    def _pair(self, a: Value | int, b: Value | int) -> tuple[Value, Value]:
        if isinstance(a, int):
            a = constant(a, INT64 if isinstance(b, int) else b.dtype)
        if isinstance(b, int):
            b = constant(b, a.dtype)
        if a.lanes == b.lanes:
            return a, b
        lanes = max(a.lanes, b.lanes)
        return self.splat(a, lanes), self.splat(b, lanes)

    def op(self, opcode: str, a: Value | int, b: Value | int) -> Value:
        a, b = self._pair(a, b)
        return self.emit(f"{opcode} {a}, {b.ref}", a.dtype, a.lanes)

    def add(self, a: Value | int, b: Value | int) -> Value:
        return self.op("add", a, b)

    def sub(self, a: Value | int, b: Value | int) -> Value:
        return self.op("sub", a, b)

    def mul(self, a: Value | int, b: Value | int) -> Value:
        return self.op("mul", a, b)

    def min(self, a: Value | int, b: Value | int) -> Value:
        return self.intrinsic("smin", *self._pair(a, b))

    def max(self, a: Value | int, b: Value | int) -> Value:
        return self.intrinsic("smax", *self._pair(a, b))

    def compare(self, a: Value | int, predicate: str, b: Value | int) -> Value:
        a, b = self._pair(a, b)
        return self.emit(f"{'fcmp' if a.is_float else 'icmp'} {predicate} {a}, {b.ref}", BOOL, a.lanes)

    def all(self, first: Value, *others: Value) -> Value:
        for other in others:
            first = self.op("and", first, other)
        return first

    def any(self, mask: Value) -> Value:
        return mask if mask.lanes == 1 else self.call(f"llvm.vector.reduce.or.{mask.suffix}", BOOL, mask)

    def negate(self, condition: Value) -> Value:
        return self.op("xor", condition, 1)

    def select(self, condition: Value, a: Value | int, b: Value | int) -> Value:
        a, b = self._pair(a, b)
        lanes = max(a.lanes, condition.lanes)
        condition, a, b = (self.splat(x, lanes) for x in (condition, a, b))
        return self.emit(f"select {condition}, {a}, {b}", a.dtype, lanes)

    def convert(self, opcode: str, value: Value, dtype: DType) -> Value:
        return self.emit(f"{opcode} {value} to {type_of(dtype, value.lanes)}", dtype, value.lanes)

    def element(self, pointer: Value, position: Value | int, dtype: DType = INT64) -> Value:
        """The address of item `position` in an array of `dtype`."""
        if position == 0:
            return pointer
        position = constant(position) if isinstance(position, int) else position
        return self.emit(f"getelementptr {type_of(dtype)}, {pointer}, {position}", POINTER, position.lanes)

    def load(self, pointer: Value, dtype: DType = INT64, lanes: int = 1, mask: Value | None = None) -> Value:
        """A scalar, a vector, or for a vector of pointers a gather. Lanes outside `mask` read as 0."""
        alignment = dtype.itemsize
        if mask is None and pointer.lanes == 1:
            return self.emit(f"load {type_of(dtype, lanes)}, {pointer}, align {alignment}", dtype, lanes)
        zeros = Value("zeroinitializer", dtype, lanes)
        if count := self._plain_lanes(pointer, mask):
            part = self.splat(self.load(pointer, dtype, count), max(count, 2))
            picks = [lane if lane < count else part.lanes for lane in range(lanes)]
            return self.shuffle(part, zeros._replace(lanes=part.lanes), picks)
        name = f"llvm.masked.{'load' if pointer.lanes == 1 else 'gather'}.{zeros.suffix}.{pointer.suffix}"
        mask = self.splat(mask or TRUE, lanes)
        return self.call(name, dtype, pointer, constant(alignment, INT32), mask, zeros, lanes=lanes)

    def store(self, pointer: Value, value: Value | int, mask: Value | None = None) -> None:
        value = constant(value) if isinstance(value, int) else value
        alignment = value.dtype.itemsize
        if mask is None and pointer.lanes == 1:
            self.do(f"store {value}, {pointer}, align {alignment}")
        elif count := self._plain_lanes(pointer, mask):
            self.store(pointer, self.shuffle(value, value, range(count)))
        else:
            name = (
                f"llvm.masked.{'store' if pointer.lanes == 1 else 'scatter'}.{value.suffix}.{pointer.suffix}"
            )
            self.call(
                name, VOID, value, pointer, constant(alignment, INT32), self.splat(mask or TRUE, value.lanes)
            )

    def _plain_lanes(self, pointer: Value, mask: Value | None) -> int:
        """How many first lanes a constant mask keeps, if a shorter plain access should take its place.

        A load must wait until a masked store that overlaps it has finished, even where the mask is off.
        Before AVX-512, that store also takes tens of cycles.
        """
        if mask is None or pointer.lanes > 1 or not mask.is_constant:
            return 0
        count = mask.ref.count("i1 1")
        is_short = count < mask.lanes and mask == _constant_mask(count, mask.lanes)
        self.has_short_accesses |= is_short
        return count if is_short else 0

    def prefetch(self, pointer: Value, level: int) -> None:
        """Start to read a line into this level of the cache. Any address is allowed."""
        self.call("llvm.prefetch.p0", VOID, pointer, *(constant(flag, INT32) for flag in (0, 4 - level, 1)))

    def item(self, pointer: Value, position: Value | int, dtype: DType = INT64) -> Value:
        return self.load(self.element(pointer, position, dtype), dtype)

    def pointer_at(self, words: Value, position: Value | int) -> Value:
        return self.item(words, position, POINTER)

    def set_item(self, words: Value, position: Value | int, value: Value | int) -> None:
        self.store(self.element(words, position), value)

    def atomic_load(self, pointer: Value) -> Value:
        return self.emit(f"load atomic i64, {pointer} seq_cst, align 8", INT64)

    def atomic(self, operation: str, pointer: Value, value: Value | int) -> Value:
        """An atomic read-modify-write of a word, which gives the old value."""
        value = constant(value) if isinstance(value, int) else value
        return self.emit(f"atomicrmw {operation} {pointer}, {value} seq_cst", INT64)

    def slot(self, kind: str, alignment: int = 8, name: str = "") -> Value:
        """Memory on the stack for a value of that LLVM type. Slots of one name are the same memory.

        It is allocated in the first block. Anywhere else it would move the stack pointer, and LLVM 22 would
        then misalign the vectors that a call passes on the stack.
        """
        slot = Value(f"%{name or f'slot{len(self.slots)}'}", POINTER)
        self.slots[slot] = f"{kind}, align {alignment}"
        return slot

    def alloca(self, words: Value | int) -> Value:
        """That many 64-bit words on the stack. A function that passes vectors must give an int."""
        if isinstance(words, int):
            return self.slot(f"[{words} x i64]")
        return self.emit(f"alloca i64, {words}", POINTER)

    def first_lanes(self, count: Value | int, lanes: int) -> Value:
        """The mask of the lanes below `count`, which is not negative."""
        if isinstance(count, int):
            return _constant_mask(min(count, lanes), lanes)
        count = self.min(count, lanes)
        if self.target.free_masks and lanes < 64:
            bits = self.emit(f"trunc {self.sub(self.op('shl', 1, count), 1)} to i{lanes}", INT64)
            return self.emit(f"bitcast i{lanes} {bits.ref} to <{lanes} x i1>", BOOL, lanes)
        return self.compare(sequence(range(lanes)), "slt", self.convert("trunc", count, INT32))

    def hidden(self, mask: Value) -> Value:
        """The same mask, behind an empty instruction that LLVM cannot see through."""
        if mask.lanes > 64:  # more than a register holds
            lanes, half = range(mask.lanes), mask.lanes // 2
            low, high = (self.hidden(self.shuffle(mask, mask, x)) for x in (lanes[:half], lanes[half:]))
            return self.shuffle(low, high, lanes)
        bits, flags = f"i{mask.lanes}", mask.type
        narrow = self.emit(f"bitcast {mask} to {bits}", INT64)
        widen, shorten = ("zext", "trunc") if mask.lanes < 64 else ("bitcast", "bitcast")
        wide = self.emit(f"{widen} {bits} {narrow.ref} to i64", INT64)
        opaque = self.emit(f'call i64 asm "", "=r,0"({wide})', INT64)
        narrow = self.emit(f"{shorten} {opaque} to {bits}", INT64)
        return self.emit(f"bitcast {bits} {narrow.ref} to {flags}", BOOL, mask.lanes)

    def in_register(self, pointer: Value) -> Value:
        """A copy that is made here. It lives briefly, so the register allocator spills other values first."""
        return self.emit(f'call ptr asm sideeffect "", "=r,0"({pointer})', POINTER)

    def label(self, name: str) -> str:
        self.count += 1
        return f"{name}{self.count}"

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, condition: Value, taken: str, otherwise: str) -> None:
        self.do(f"br {condition}, label %{taken}, label %{otherwise}")

    def ret(self, value: Value | int | None = None) -> None:
        self.do(f"ret {'void' if value is None else constant(value) if isinstance(value, int) else value}")

    def return_if(self, condition: Value, value: Value | int | None = None) -> None:
        with self.when(condition, returns=True):
            self.ret(value)

    @contextmanager
    def when(self, condition: Value, returns: bool = False) -> Iterator[None]:
        taken, done = self.label("then"), self.label("next")
        self.branch(condition, taken, done)
        self.begin(taken)
        yield
        if not returns:
            self.jump(done)
        self.begin(done)

    @contextmanager
    def loop(
        self,
        start: Value | int,
        stop: Value | int,
        step: Value | int = 1,
        carried: Sequence[Value] = (),
        *,
        is_opaque: bool = False,
    ) -> Iterator[Iteration]:
        """LLVM does not recognise an opaque loop's counter, and so skips loop strength reduction."""
        body, done, before = self.label("loop"), self.label("done"), self.block
        surely_runs = isinstance(start, int) and isinstance(stop, int) and start < stop
        if surely_runs:
            self.jump(body)
        else:
            self.branch(self.compare(start, "slt", stop), body, done)
        self.begin(body)
        phis = self.cut()
        initial = [constant(start) if isinstance(start, int) else start, *carried]
        current = [Value(f"%{self.label('p')}", value.dtype, value.lanes) for value in initial]
        counter = self.emit(f"freeze {current[0]}", current[0].dtype) if is_opaque else current[0]
        iteration = Iteration(counter, current[1:])
        yield iteration
        following = [self.op("add nsw", counter, step), *iteration.carried]
        more = self.compare(following[0], "slt", stop)
        self.branch(self.all(more, self.negate(iteration.stop)) if iteration.stop else more, body, done)
        merges = [
            f"phi {a.type} [{a.ref}, %{before}], [{b.ref}, %{self.block}]"
            for a, b in zip(initial, following, strict=True)
        ]
        phis += [f"  {value.ref} = {merge}" for value, merge in zip(current, merges, strict=True)]
        self.begin(done)
        if not surely_runs:
            iteration.carried = [
                self.emit(m, x.dtype, x.lanes) for m, x in zip(merges[1:], carried, strict=True)
            ]
