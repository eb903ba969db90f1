"""A long kernel as several functions, so that LLVM can compile them at once, and equal nests only once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from symgraph_codegen.backends.llvm.builder import POINTER, VOID, Builder, Module, Value
from symgraph_codegen.backends.llvm.emitter import KernelEmitter
from symgraph_codegen.backends.llvm.frame import Frame
from symgraph_codegen.backends.llvm.sharing import BodyText, Copy, is_self_contained
from symgraph_codegen.dtypes import INT64
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.expr import postorder
from symgraph_codegen.ir.loops import CHUNK, WORKER, Kernel, Statement
from symgraph_codegen.ir.sizes import Atom

Counters = tuple[Atom, ...]  # those that have values where a nest starts


def define_kernel(module: Module, frame: Frame, kernel: Kernel) -> None:
    b = module.function(kernel.name, VOID, frame=POINTER, chunk=INT64, worker=INT64)
    emitter = _OutliningEmitter(b, frame, kernel)
    emitter.statements(kernel.body)
    for function in (b, *emitter.callees):
        function.ret()


def _movable(body: Sequence[Statement], counters: Counters) -> Iterator[tuple[Statement, Counters] | None]:
    """The nests of a kernel, in its loops over blocks and items. None stands for anything else."""
    for x in body:
        if isinstance(x, loops.Loop) and x.lanes == 1:
            yield from _movable(x.body, (*counters, x.counter))
        elif not isinstance(x, loops.Poll):
            yield (x, counters) if is_self_contained(x) else None


class _OutliningEmitter(KernelEmitter):
    def __init__(self, b: Builder, frame: Frame, kernel: Kernel) -> None:
        super().__init__(b, frame, b.parameters[0])
        self.name, self.heuristics = kernel.name, b.target.heuristics
        self.bind(CHUNK, b.parameters[1])
        self.bind(WORKER, b.parameters[2])
        found = list(_movable(kernel.body, (CHUNK, WORKER)))
        # Any other statement may leave a value for later ones, which another function could not use.
        nests = [x for x in found if x] if all(found) else []
        self.counters = {id(nest): counters for nest, counters in nests}
        self.copies = self._equal_nests([x for x, counters in nests if len(counters) > 2])
        self.callees: list[Builder] = []

    def _equal_nests(self, nests: Sequence[Statement]) -> dict[int, Copy]:
        """By their ids. Those that no loop encloses were `sharing`'s to find."""
        alike: dict[Hashable, list[Statement]] = defaultdict(list)  # a quick test comes first
        for nest in nests:
            alike[self.counters[id(nest)], *map(type, loops.walk([nest]))].append(nest)
        equal: dict[Hashable, list[tuple[Statement, BodyText]]] = defaultdict(list)
        for kinds, members in alike.items():
            sizes = [_operations(x) for x in members] if len(members) > 1 else []
            for nest, size in zip(members, sizes, strict=False):
                if size >= self.heuristics.min_shared_operations and sizes.count(size) > 1:
                    text = BodyText([nest])
                    equal[kinds, text.key].append((nest, text))
        return {
            id(nest): Copy(f"{self.name}.nest{number}", text.operands)
            for number, copies in enumerate(equal.values())
            if len(copies) > 1
            for nest, text in copies
        }

    def statements(self, body: Sequence[Statement]) -> None:
        most, callee = self.heuristics.max_function_values, None
        for x in body:
            if id(x) in self.copies:
                self._call_shared(x, self.copies[id(x)])
                callee = None
            elif id(x) not in self.counters or self.b.count < most:
                self.statement(x)
                callee = None
            elif callee and callee.b.count < most:
                callee.statement(x)
            elif isinstance(x, loops.Scope):
                name = f"{self.name}.part{len(self.callees)}"
                self._call(name, x)
                callee = self._define(name, x)
                callee.statement(x)
            else:  # a call of a routine is no longer than a call of a part
                self.statement(x)
                callee = None

    def _call_shared(self, nest: Statement, copy: Copy) -> None:
        """The operands are arguments, and not words of the frame, which all threads share."""
        self._call(copy.original, nest, *(self.pointer(x, start) for x, start in copy.operands.items()))
        if copy.original not in self.b.module.functions:
            words = range(-len(copy.operands), 0)
            with self.frame.as_operands(copy.operands, words):
                self._define(copy.original, nest, words).statement(nest)

    def _call(self, name: str, nest: Statement, *operands: Value) -> None:
        self.b.call(name, VOID, self.frame_pointer, *map(self.size, self.counters[id(nest)]), *operands)

    def _define(self, name: str, nest: Statement, words: Sequence[int] = ()) -> KernelEmitter:
        """A function that `_call` fits. Its last parameters stand for these words of the frame."""
        counters = {f"counter{n}": x for n, x in enumerate(self.counters[id(nest)])}
        operands = {f"operand{n}": word for n, word in enumerate(words)}
        parameters = dict.fromkeys(counters, INT64) | dict.fromkeys(operands, POINTER)
        self.callees.append(b := self.b.module.function(name, VOID, frame=POINTER, **parameters))
        emitter = KernelEmitter(b, self.frame, b.parameters[0])
        for parameter, counter in counters.items():
            emitter.bind(counter, Value(f"%{parameter}", INT64))
        for parameter, word in operands.items():
            emitter.known["word", word] = Value(f"%{parameter}", POINTER)
        return emitter


def _operations(nest: Statement) -> int:
    return len(postorder(x for statement in loops.walk([nest]) for x in loops.expressions(statement)))
