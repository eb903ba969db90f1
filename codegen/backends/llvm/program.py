"""The two functions of the C ABI. `program` runs the kernels, with the loops and checks around them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import TypeAlias

from symgraph_codegen.backends.interface import Compilation
from symgraph_codegen.backends.llvm import float_mode
from symgraph_codegen.backends.llvm.abi import Hook, Status, call_hook
from symgraph_codegen.backends.llvm.builder import (
    FALSE,
    NULL,
    POINTER,
    TRUE,
    VOID,
    Builder,
    Iteration,
    Module,
    Value,
)
from symgraph_codegen.backends.llvm.emitter import KernelEmitter
from symgraph_codegen.backends.llvm.frame import Frame
from symgraph_codegen.backends.llvm.outlining import define_kernel
from symgraph_codegen.backends.llvm.sharing import Sharing, share_functions
from symgraph_codegen.backends.llvm.timing import timed_parts, timing
from symgraph_codegen.backends.llvm.values import ValueEmitter
from symgraph_codegen.dtypes import BOOL, INT8, INT64
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.loops import Statement
from symgraph_codegen.ir.sizes import Symbol, estimate, maximum
from symgraph_codegen.ir.sizing import Sizing, headroom
from symgraph_codegen.ir.stages import PASSED
from symgraph_codegen.target import Target

_PARAMETERS = dict.fromkeys(["sizes", "inputs", "outputs", "state", "workspace", "hooks", "report"], POINTER)
_SET_OPERANDS = "set_operands"

OnFunctions: TypeAlias = Callable[[Module, Sequence[str]], None]


def emit_module(
    compilation: Compilation[Module], target: Target, on_functions: OnFunctions | None = None
) -> Module:
    """`on_functions` is told the names of each kernel's functions, as soon as those are complete."""
    tree, module = compilation.tree, Module(target)
    frame = Frame(tree, compilation.sizing, [*compilation.supplied, *compilation.program.outputs])
    _define_compute_sizes(module, frame, compilation.sizing)
    b = module.function("program", INT64, **_PARAMETERS)
    emitter = _ProgramEmitter(b, frame, compilation, on_functions)
    emitter.program()
    is_large = max(len(tree.slots), len(emitter.sharing.copies)) > target.heuristics.max_optimized_slots
    if is_large or _is_long_call(tree, target):
        module.functions["compute_sizes"].is_cold = True
        b.is_cold = not any(isinstance(x, loops.Loop) for x in _top_level(tree.body))
    return module


def _is_long_call(tree: loops.Loops, target: Target) -> bool:
    return (tree.work if isinstance(tree.work, int) else 0) >= target.heuristics.long_call_work


def _cold_kernels(tree: loops.Loops, sharing: Sharing, target: Target) -> set[str]:
    """The functions that have a minor share of a long call's work."""
    if not _is_long_call(tree, target):
        return set()
    whole, work, at_top = estimate(tree.work), Counter[str](), set(map(id, _top_level(tree.body)))
    for kernel in loops.walk(tree.body):
        if isinstance(kernel, loops.Kernel) and not kernel.inline:
            for name in set(map(sharing.function_of, sharing.parts_of(kernel))):
                work[name] += estimate(kernel.work) if id(kernel) in at_top else whole
    return {name for name, total in work.items() if total < target.heuristics.cold_share * whole}


def _top_level(body: Sequence[Statement]) -> Iterator[Statement]:
    """The statements that run at most once in a call."""
    for statement in body:
        yield from _top_level(statement.body) if isinstance(statement, loops.When) else [statement]


def _define_compute_sizes(module: Module, frame: Frame, sizing: Sizing) -> None:
    b = module.function("compute_sizes", INT64, sizes=POINTER)
    values = ValueEmitter(b, frame, table := b.parameters[0])
    holds = [b.compare(values.size(x.size), "eq" if x.is_equality else "sge", 0) for x in sizing.guards]
    for word, (symbol, size) in enumerate(sizing.derived.items(), len(sizing.given)):
        values.bind(symbol, value := values.size(size))
        b.set_item(table, word, value)
    b.ret(b.convert("zext", b.all(TRUE, *holds), INT64))


class _ProgramEmitter(KernelEmitter):
    def __init__(
        self, b: Builder, frame: Frame, compilation: Compilation[Module], on_functions: OnFunctions | None
    ) -> None:
        super().__init__(b, frame, Value("%frame", POINTER))
        self.compilation, self.tree, self.sizing = compilation, compilation.tree, compilation.sizing
        self.hooks = Value("%hooks", POINTER)
        statements = list(loops.walk(self.tree.body))
        calls = [x for x in statements if isinstance(x, loops.Call)]
        timed = list(timed_parts(self.tree.body)) if compilation.options.profile else []
        self.call_numbers = {id(call): number for number, call in enumerate(calls)}
        self.timed_rows = {id(statement): row for row, statement in enumerate(timed)}
        self.resizing = {id(x) for x in loops.resizing_statements(self.tree.body)}
        self.sharing = share_functions(self.tree.body, b.target.heuristics)
        self.cold, self.on_functions = _cold_kernels(self.tree, self.sharing, b.target), on_functions
        frame.reserve_operands(max((len(x.operands) for x in self.sharing.copies.values()), default=0))
        self.flushing: bool | None = None  # the float mode that the code so far has surely set
        self.stopped: list[Value] = []  # a flag for each enclosing loop that can end early
        self.exits: dict[str, int] = {}  # each block that jumps to the end, and its status
        self.scratch = float_mode.scratch_word(b)
        self.timespec = b.alloca(2) if timed else NULL
        lengths = [sum(1 + len(shape) for _, _, shape in call.arrays) for call in calls]
        lengths += [len(x.shape) for x in statements if isinstance(x, loops.Allocate)]
        self.hook_words = b.alloca(max(lengths)) if lengths else NULL
        self.callers_mode = float_mode.get_mode(b, self.scratch)

    def program(self) -> None:
        b, report = self.b, Value("%report", POINTER)
        self._fill_frame()
        self.statements(self.tree.body)
        self.exits[b.block] = Status.SUCCESS
        b.jump("exit")
        b.begin("exit")
        status = b.emit("phi i64 " + ", ".join(f"[{x}, %{block}]" for block, x in self.exits.items()), INT64)
        for word, symbol in enumerate(self.sizing.bound, 1):
            b.set_item(report, word, b.item(self.frame_pointer, self.frame.word_of(symbol)))
        float_mode.set_mode(b, self.scratch, self.callers_mode)
        b.ret(status)
        b.slot(f"[{self.frame.size} x i64]", name="frame")  # only now is its size known

    def _fill_frame(self) -> None:
        b, frame, words, signature = self.b, self.frame, self.frame_pointer, self.compilation.signature
        sizes, inputs, outputs, state, workspace, hooks, _ = b.parameters

        def copy(first: int, source: Value, count: int) -> None:
            b.call("llvm.memcpy.p0.p0.i64", VOID, b.element(words, first), source, 8 * count, FALSE)

        copy(0, sizes, len(self.sizing.given))
        for table, stages in [
            (inputs, signature.arguments),
            (state, [*signature.cells, *signature.constants]),
            (outputs, self.compilation.program.outputs),
        ]:
            if stages:
                copy(frame.buffers[self.tree.external[stages[0]]][0], table, len(stages))
        b.set_item(words, frame.hooks, hooks)
        b.set_item(words, frame.workspace, workspace)
        positions = {symbol: position for position, symbol in enumerate(self.sizing.table)}
        for offset, (word, _) in zip(self.sizing.offsets, frame.slots, strict=True):
            if isinstance(offset, Symbol):
                b.set_item(words, word, b.element(workspace, b.item(sizes, positions[offset]), INT8))
        for symbol in self.sizing.bound:
            b.set_item(words, frame.word_of(symbol), 0)
        for word in frame.capacities.values():
            b.set_item(words, word, -1)

    def _exit_if(self, condition: Value, status: int, value: Value | None = None) -> None:
        with self.b.when(condition, returns=True):
            if value:
                self.b.store(Value("%report", POINTER), value)
            self.exits[self.b.block] = status
            self.b.jump("exit")

    def statements(self, body: Sequence[Statement]) -> None:
        outer_limit = self.hoist_limit
        if any(id(statement) in self.resizing for statement in body):
            self.hoist_limit = len(self.levels) - 1
            self.forget()
        for statement in body:
            row = self.timed_rows.get(id(statement))
            with nullcontext() if row is None else timing(self.b, row, self.timespec):
                self.statement(statement)
            if id(statement) in self.resizing:
                self.forget()
        self.hoist_limit = outer_limit

    def statement(self, statement: Statement) -> None:
        b = self.b
        match statement:
            case loops.Kernel():
                self._kernel(statement)
            case loops.Fail(buffer, number):
                value = self.read(buffer, 0)
                self._exit_if(b.compare(value, "ne", PASSED), number + 1, value)
            case loops.When(buffer, body):
                condition, before = self.read(buffer, 0), self.flushing
                with self.level(), b.when(condition):
                    self.statements(body)
                self.flushing = before if self.flushing == before else None
            case loops.StopIf(condition):
                b.store(self.stopped[-1], self.expr(condition))
            case loops.Poll(work):
                self._exit_if(self.is_cancelled(0, work), Status.CANCELLED)
            case loops.Call(_, arrays):
                words = [(self.pointer(x, start), *map(self.size, shape)) for x, start, shape in arrays]
                described = self._in_memory([word for array in words for word in array])
                number = self.call_numbers[id(statement)]
                failed = call_hook(b, self.hooks, Hook.HOST_CALL, INT64, number, described)
                self._exit_if(b.compare(failed, "ne", 0), Status.CANCELLED)
            case loops.Bind(symbol, value):
                b.set_item(self.frame_pointer, self.frame.word_of(symbol), self.expr(value))
            case loops.Reserve():
                self._reserve(statement)
            case loops.Allocate(buffer, shape):
                self._exit_if(b.compare(self.size(headroom(shape)), "slt", 0), Status.NO_MEMORY)
                number = [self.tree.external[x] for x in self.compilation.program.outputs].index(buffer)
                lengths = self._in_memory([self.size(maximum(size, 0)) for size in shape])
                self._set_address(buffer, call_hook(b, self.hooks, Hook.ALLOCATE, POINTER, number, lengths))
            case _:
                super().statement(statement)

    def _in_memory(self, words: Sequence[Value]) -> Value:
        for position, word in enumerate(words):
            self.b.set_item(self.hook_words, position, word)
        return self.hook_words

    def _reserve(self, reserve: loops.Reserve) -> None:
        """The hook is called only when the buffer is too small, which it always is at first."""
        b, buffer = self.b, reserve.buffer
        needed, room = self.size(maximum(reserve.elements, 0)), self.size(headroom([reserve.elements]))
        capacity = b.item(self.frame_pointer, word := self.frame.capacities[buffer])
        with b.when(b.compare(needed, "sgt", capacity)):
            self._exit_if(b.compare(room, "slt", 0), Status.NO_MEMORY)
            wanted = b.max(needed, b.mul(capacity, 2)) if reserve.keep else needed
            b.set_item(self.frame_pointer, word, wanted)
            request = self.sizing.blocks[buffer], b.mul(wanted, buffer.dtype.itemsize), int(reserve.keep)
            self._set_address(buffer, call_hook(b, self.hooks, Hook.RESERVE, POINTER, *request))

    def _set_address(self, buffer: loops.Buffer, address: Value) -> None:
        self._exit_if(self.b.compare(address, "eq", NULL), Status.NO_MEMORY)
        self.b.set_item(self.frame_pointer, self.frame.buffers[buffer][0], address)

    def loop(self, loop: loops.Loop) -> None:
        if not loop.stoppable:
            super().loop(loop)
            return
        # Setting the float mode is slow beside a scalar step, so do it once, before the loop.
        modes = [s.flush_denormals for s in loops.walk(loop.body) if isinstance(s, loops.Kernel)]
        self._set_flushing(next((mode for mode in modes if mode is not None), None))
        self.stopped.append(self.b.slot("i1"))
        self.b.store(self.stopped[-1], FALSE)
        super().loop(loop)
        self.stopped.pop()

    def _body(self, loop: loops.Loop, counter: Value, active: Value | int | None) -> None:
        before = self.flushing
        if isinstance(loop.counter, Symbol):
            self.b.set_item(self.frame_pointer, self.frame.word_of(loop.counter), counter)
        super()._body(loop, counter, active)
        self._set_flushing(before)
        self.flushing = before

    def _end_iteration(self, loop: loops.Loop, iteration: Iteration) -> None:
        if self.stopped and _can_stop(loop.body):
            iteration.stop = self.b.load(self.stopped[-1], BOOL)

    def _set_flushing(self, flush: bool | None) -> None:
        if flush is not None and flush != self.flushing:
            self.flushing = flush
            mode = float_mode.with_flushing(self.b, self.callers_mode, flush)
            float_mode.set_mode(self.b, self.scratch, mode)

    def _kernel(self, kernel: loops.Kernel) -> None:
        self._set_flushing(kernel.flush_denormals)
        if kernel.inline:
            self.statements(kernel.body)
            return
        for part in self.sharing.parts_of(kernel):
            self._call_kernel(part)

    def _call_kernel(self, kernel: loops.Kernel) -> None:
        b, words = self.b, self.frame_pointer
        name, copy = self.sharing.function_of(kernel), self.sharing.copies.get(kernel.name)
        if name == kernel.name:
            functions, before = b.module.functions, len(b.module.functions)
            with self.frame.as_operands(copy.operands if copy else {}, self.frame.operands):
                define_kernel(b.module, self.frame, kernel)
            functions[name].is_cold = name in self.cold
            if self.on_functions:
                self.on_functions(b.module, list(islice(functions, before, None)))
        if copy and copy.operands:
            self._set_operands(kernel.name, copy.operands)
        polls = any(isinstance(statement, loops.Poll) for statement in loops.walk(kernel.body))
        if kernel.chunks == 1:
            b.call(name, VOID, words, 0, 0)
        else:
            job = b.module.address_of(name), words, self.size(kernel.chunks), self.size(kernel.threads)
            call_hook(b, self.hooks, Hook.PARALLEL_FOR, VOID, *job, int(polls))
        if polls:  # a cancelled kernel has returned with its work unfinished
            self._exit_if(self.is_cancelled(0, 0), Status.CANCELLED)

    def _set_operands(self, name: str, operands: Mapping[loops.Buffer, int]) -> None:
        """A call with a table of words and offsets, which LLVM compiles sooner than a store for each."""
        entries: list[int] = []
        for buffer, start in operands.items():
            word, offset = self.frame.buffers[buffer]
            entries += word, offset + start * buffer.dtype.itemsize
        if _SET_OPERANDS not in self.b.module.functions:
            _define_set_operands(self.b.module, self.frame)
        table = self.b.table(f"{name}.operands", entries)
        self.b.call(_SET_OPERANDS, VOID, self.frame_pointer, table, len(operands))


def _define_set_operands(module: Module, frame: Frame) -> None:
    b = module.function(_SET_OPERANDS, VOID, frame=POINTER, table=POINTER, count=INT64)
    words, table, count = b.parameters
    with b.loop(0, count) as each:
        entry = b.element(table, b.mul(each.counter, 2))
        address = b.element(b.pointer_at(words, b.item(entry, 0)), b.item(entry, 1), INT8)
        b.set_item(words, b.add(each.counter, frame.operands.start), address)
    b.ret()


def _can_stop(body: Sequence[Statement]) -> bool:
    """Whether `body` has a StopIf that no stoppable loop inside it catches."""
    for statement in body:
        match statement:
            case loops.StopIf():
                return True
            case loops.Scope(inner) | loops.Loop(body=inner, stoppable=False) if _can_stop(inner):
                return True
    return False
