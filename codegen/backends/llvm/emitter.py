"""The statements of a kernel as LLVM IR."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from symgraph_codegen.backends.llvm.abi import NATIVE, Hook, call_hook
from symgraph_codegen.backends.llvm.builder import NULL, VOID, Iteration, Value
from symgraph_codegen.backends.llvm.fission import split_chain
from symgraph_codegen.backends.llvm.microkernel import OUTER_LEVELS, microkernel_name
from symgraph_codegen.backends.llvm.offsets import level_arguments
from symgraph_codegen.backends.llvm.packing import packer_name
from symgraph_codegen.backends.llvm.scalar import INSTRUCTIONS
from symgraph_codegen.backends.llvm.sorting import sorter_name
from symgraph_codegen.backends.llvm.triangles import triangle_finder_name
from symgraph_codegen.backends.llvm.values import ValueEmitter
from symgraph_codegen.dtypes import BOOL, INT64, DType
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.expr import Expr
from symgraph_codegen.ir.loops import WORKER, Statement
from symgraph_codegen.ir.sizes import Index, Size
from symgraph_codegen.ir.stages import identity
from symgraph_codegen.runtime.routines import uses_blas

_MOST_LETTERS = 4  # among the arguments of a routine of LAPACK or the BLAS


class KernelEmitter(ValueEmitter):
    def statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        b = self.b
        match statement:
            case loops.Scope(body, is_nest):
                with self.level():
                    outer = self.nest_level
                    self.nest_level = len(self.levels) - 1 if is_nest else outer
                    self.statements(body)
                    self.nest_level = outer
            case loops.Loop():
                self.loop(statement)
            case loops.Let(values):
                for value in values:
                    self.expr(value)
            case loops.Store(buffer, offset, value, str(combine)) if not isinstance(self._step(offset), int):
                # A symbolic step counts too: it is 0 where a length that the program sets is broadcast.
                self.combine_each_lane(buffer, offset, self.expr(value), combine)
            case loops.Store(buffer, offset, value, combine):
                result = self.expr(value)
                if combine:  # with no fused multiply-add, since this may be a scatter's one addition
                    old = self.read(buffer, offset)
                    result = INSTRUCTIONS[combine](b, old, b.splat(result, old.lanes))
                self.write(buffer, offset, result)
            case loops.Reset(register):
                start = self.expr(identity(register.combine, register.dtype))
                self.registers[register] = b.splat(start, register.lanes)
            case loops.Accumulate(register, value):
                if register.combine == "last":
                    self.registers[register] = b.splat(self.expr(value), register.lanes)
                    return
                old = self.registers[register]
                new = self._combined(register.combine, old, value)
                self.registers[register] = (
                    b.select(self.mask, new, old) if self.mask and old.lanes > 1 else new
                )
            case loops.Matmul():
                self._matmul(statement)
            case loops.Pack(panels, height, matrix, extents, width):
                to, corner = (self.pointer(x.buffer, x.offset) for x in (panels, matrix))
                sizes = map(self.size, (matrix.row_stride, matrix.column_stride, *extents))
                b.call(packer_name(width, matrix), VOID, to, self.size(height), corner, *sizes)
            case loops.Transpose(copy, source, down, across):
                pointers = [self.pointer(x.buffer, x.offset) for x in (copy, source)]
                sides = [x for side in (down, across) for x in level_arguments(side, loops.MAX_LEVELS, 1)]
                b.call(f"transpose.{copy.buffer.dtype}", VOID, *pointers, *map(self.size, sides))
            case loops.NativeCall(routine, arguments, listed):
                passed = [
                    self.expr(x) if isinstance(x, Expr) else self.pointer(x.buffer, x.offset)
                    for x in arguments
                ]
                if routine.startswith("conv."):
                    from symgraph_codegen.backends.llvm.convolution import call_convolution

                    call_convolution(b, routine, passed)
                    return
                for position in reversed(range(listed)):
                    b.set_item(passed[0], position, passed.pop())
                if b.target.is_standalone:  # Fortran takes the length of each letter after all the arguments
                    b.call(f"{routine.rpartition('.')[2]}_", VOID, *passed, *[1] * _MOST_LETTERS)
                    return
                with self._on_one_thread() if uses_blas(routine) else nullcontext():
                    b.call(NATIVE + routine, VOID, *passed)
            case loops.Sort(buffer, offsets, length, keep):
                rows = [self.pointer(buffer, offset) for offset in offsets]
                b.call(sorter_name(statement), VOID, *rows, self.size(length), self.size(keep))
            case loops.Poll(work):
                b.return_if(self.is_cancelled(WORKER, work))
            case _:
                raise AssertionError(f"a kernel cannot hold {statement}")

    def _matmul(self, matmul: loops.Matmul) -> None:
        b, name, adds = self.b, microkernel_name(matmul), self.size(matmul.accumulate)
        operands = [self.size(extent) for extent in matmul.extents]
        for matrix in (matmul.result, matmul.left, matmul.right):
            operands.append(self.pointer(matrix.buffer, matrix.offset))
            operands += [self.size(matrix.row_stride), self.size(matrix.column_stride)]
        packer = (
            NULL
            if matmul.is_packed
            else b.module.address_of(packer_name(matmul.microkernel.columns, matmul.right))
        )
        if matmul.is_nested:  # a BLAS has no such routine
            outer = [*level_arguments(matmul.outer_rows, OUTER_LEVELS, 2)]
            outer += level_arguments(matmul.outer_depths, OUTER_LEVELS, 1)
            b.call(name, VOID, *operands, packer, NULL, adds, *map(self.size, outer))
            return
        dtype = matmul.microkernel.dtype
        finder = b.module.address_of(triangle_finder_name(dtype)) if matmul.may_be_triangular else NULL
        with self._unless_blas_takes(dtype, *operands, adds):
            b.call(name, VOID, *operands, packer, finder, adds)

    def is_cancelled(self, worker: Size, work: Size) -> Value:
        b, hooks = self.b, self.b.pointer_at(self.frame_pointer, self.frame.hooks)
        return b.compare(call_hook(b, hooks, Hook.POLL, INT64, self.size(worker), self.size(work)), "ne", 0)

    def _combined(self, combine: str, old: Value, value: Expr) -> Value:
        b = self.b
        if combine == "masked":
            return b.splat(self.expr(value), old.lanes)
        if combine == "add" and value.op == "mul" and value.is_float:
            return INSTRUCTIONS["fma"](b, *(b.splat(self.expr(x), old.lanes) for x in value.args), old)
        return INSTRUCTIONS[combine](b, old, b.splat(self.expr(value), old.lanes))

    @contextmanager
    def _on_one_thread(self) -> Iterator[None]:
        """SciPy's BLAS runs on our pool, so it must not use its own."""
        table = self.b.module.address_of("scipy_blas_table")
        self.b.call("blas.enter", VOID, table)
        yield
        self.b.call("blas.leave", VOID, table)

    def _unless_blas_takes(self, dtype: DType, *arguments: Value | int) -> AbstractContextManager[None]:
        b = self.b
        if not b.target.has_blas:
            return nullcontext()
        return b.when(b.negate(b.call(f"gemm.{dtype}", BOOL, b.module.address_of("blas_table"), *arguments)))

    def loop(self, loop: loops.Loop) -> None:
        length, lanes = loop.stop - loop.start, loop.lanes
        if lanes == 1 or loop.has_no_tail or (isinstance(length, int) and length % lanes == 0):
            self._in_parts(replace(loop, has_no_tail=True))
        elif (self.b.target.free_masks and not loop.splits_lanes) or (
            isinstance(length, int) and length < lanes
        ):
            self._in_parts(loop)
        else:
            tail = loop.start + length // lanes * lanes
            self._in_parts(replace(loop, stop=tail, has_no_tail=True))
            # Before AVX-512, a mask that varies makes each lane's access a branch, so take one at a time.
            is_by_lane = loop.splits_lanes and not (isinstance(length, int) or self.b.target.free_masks)
            self._iterations(replace(loop, step=1) if is_by_lane else loop, tail, loop.stop, masked=True)

    def _in_parts(self, loop: loops.Loop) -> None:
        """All of a loop, under a mask unless it has no tail. Its body is split if that is faster."""
        if loop.strip and (strips := split_chain(loop, self.known, self.b.target)):
            self.loop(strips)
        else:
            self._iterations(loop, loop.start, loop.stop, masked=not loop.has_no_tail)

    def _iterations(self, loop: loops.Loop, start: Size, stop: Size, masked: bool) -> None:
        length = stop - start
        first, last, step = (x if isinstance(x, int) else self.size(x) for x in (start, stop, loop.step))
        if isinstance(length, int) and isinstance(step, int) and 0 < length <= step:
            with self.level():
                self._body(loop, self.size(start), length if masked else None)
            return
        inside = list(loops.walk(loop.body))
        reset = {s.register for s in inside if isinstance(s, loops.Reset)}
        changed = dict.fromkeys(s.register for s in inside if isinstance(s, loops.Accumulate))
        carried = [register for register in changed if register in self.registers and register not in reset]
        initial = [self.registers[register] for register in carried]
        # Offsets are already hoisted and shared, so strength reduction gains 1%, for a third of LLVM's time.
        with self.level(), self.b.loop(first, last, step, initial, is_opaque=True) as iteration:
            self.registers.update(zip(carried, iteration.carried, strict=True))
            active = None if not masked else 1 if step == 1 else self.b.sub(last, iteration.counter)
            self._body(loop, iteration.counter, active)
            iteration.carried = [self.registers[register] for register in carried]
            self._end_iteration(loop, iteration)
        self.registers.update(zip(carried, iteration.carried, strict=True))

    def _body(self, loop: loops.Loop, counter: Value, active: Value | int | None) -> None:
        """`active` is how many lanes are inside the loop's range, or None if all are."""
        self.bind(loop.counter, counter)
        outer = self.vector, self.lanes, self.mask, self.split_lanes
        if loop.lanes > 1:
            assert isinstance(loop.counter, Index)
            self.vector, self.lanes = loop.counter, loop.lanes
            self.mask = None if active is None else self.b.first_lanes(active, loop.lanes)
            self.split_lanes = (
                (active or loop.lanes) if loop.splits_lanes and not isinstance(active, Value) else 0
            )
        self.statements(loop.body)
        self.vector, self.lanes, self.mask, self.split_lanes = outer

    def _end_iteration(self, loop: loops.Loop, iteration: Iteration) -> None:
        """The emitter of `program` overrides this, to end a loop early."""
