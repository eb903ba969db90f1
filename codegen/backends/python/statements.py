"""The statements of a loop tree as lines of Python."""

from collections.abc import Sequence

from symgraph_codegen.backends.python.scalar import INFIX
from symgraph_codegen.backends.python.values import Globals, ValueWriter, tidy
from symgraph_codegen.dtypes import INT64
from symgraph_codegen.ir import loops
from symgraph_codegen.ir.expr import Expr, make, postorder
from symgraph_codegen.ir.loops import Buffer, Matrix, Register, Statement
from symgraph_codegen.ir.sizes import Atom, Size
from symgraph_codegen.ir.stages import identity

_ACCUMULATORS = {"add": "total", "mul": "product", "maximum": "largest", "minimum": "smallest"}


class StatementWriter(ValueWriter):
    def __init__(self, module: Globals) -> None:
        super().__init__(module)
        self.written: set[Buffer] = set()

    def statements(self, body: Sequence[Statement]) -> None:
        for position, statement in enumerate(body):
            if isinstance(statement, loops.Let):
                soon = _needed_before_a_write(body[position + 1 :])
                for value in statement.values:
                    if value not in soon:
                        self.expr(value, is_named=True)
            else:
                self.statement(statement)

    def statement(self, statement: Statement) -> None:
        match statement:
            case loops.Scope(body):
                uses, inside = self.uses, [x for x in loops.walk(body) if not isinstance(x, loops.Let)]
                self.count_uses([expr for part in inside for expr in loops.expressions(part)])
                with self.scope():
                    self.statements(body)
                self.uses = uses
            case loops.Kernel(body=body):
                self.statements(body)
            case loops.Loop(counter, start, stop, body, step):
                self.loop(counter, start, stop, step, body)
            case loops.When(buffer, body):
                with self.scope(f"if {self.element(buffer, 0)}:"):
                    self.statements(body)
            case loops.StopIf(condition):
                with self.scope(f"if {self.expr(condition)}:"):
                    self.line("break")
            case loops.Fail(buffer, number):
                with self.scope(f"if {self.element(buffer, 0)} != PASSED:"):
                    self.line(f"raise Failed({number}, {self.element(buffer, 0)})")
            case loops.Store(buffer, offset, value, combine):
                self.written.add(buffer)
                self._assign(self.expr(value), self.element(buffer, offset), combine, value)
            case loops.Reset(Register(combine="last")):
                pass  # a variable needs no declaration
            case loops.Reset(register):
                self.line(
                    f"{self._register(register)} = {self.expr(identity(register.combine, register.dtype))}"
                )
            case loops.Accumulate(register, value):
                self._assign(self.expr(value), self._register(register), register.combine, value)
            case loops.Matmul(result, left, right, (rows, columns, depth), _, accumulate):
                self.written.add(result.buffer)
                self.line(f"left = matrix({self._matrix(left)}, {self.sizes([rows, depth])})")
                self.line(f"right = matrix({self._matrix(right)}, {self.sizes([depth, columns])})")
                adds = bool(accumulate) if isinstance(accumulate, int) else f"{self.size(accumulate)} != 0"
                self.line(f"put_matrix({self._matrix(result)}, left @ right, add={adds})")
            case loops.NativeCall(_, arguments, listed):
                texts = [self.expr(x) if isinstance(x, Expr) else self._address(x) for x in arguments]
                for position in reversed(range(listed)):
                    table = arguments[0]
                    assert isinstance(table, loops.Address)
                    self.written.add(table.buffer)
                    self.line(
                        f"{self.buffer(table.buffer)}[{self.size(table.offset + position)}] = {texts.pop()}"
                    )
                self.line(f"{self.module.native_function(statement)}({', '.join(texts)})")
            case loops.Sort(buffer, offsets, length, keep):
                self.written.add(buffer)
                row = f"{self.buffer(buffer)}, {self.sizes(offsets)}, {self.size(length)}"
                self.line(f"merge_sort({row}, keep={self.size(keep)})")
            case loops.Poll():
                pass  # Python sees Ctrl-C between kernels
            case _:
                raise AssertionError(f"a kernel cannot hold {statement}")

    def loop(self, counter: Atom, start: Size, stop: Size, step: Size, body: Sequence[Statement]) -> None:
        bounds = [start, stop, step] if step != 1 else [start, stop] if start != 0 else [stop]
        arguments = ", ".join(map(self.size, bounds))
        with self.scope():
            name = self.bind(counter, repr(counter))
            with self.scope(f"for {name} in range({arguments}):"):
                self.statements(body)

    def sizes(self, sizes: Sequence[Size]) -> str:
        return tidy(f"({''.join(f'{self.size(size)}, ' for size in sizes)})")

    def _address(self, x: loops.Address) -> str:
        offset = self.size(x.offset)  # numba is slow to compile a slice, so one from 0 is left out
        return f"{self.buffer(x.buffer)}{'' if offset == '0' else f'[{offset}:]'}.ctypes.data"

    def _matrix(self, matrix: Matrix) -> str:
        strides = self.sizes([matrix.row_stride, matrix.column_stride])
        return f"{self.buffer(matrix.buffer)}, {self.size(matrix.offset)}, {strides}"

    def _register(self, register: Register) -> str:
        if register not in self.registers:
            self.registers[register] = self.names.fresh(_ACCUMULATORS.get(register.combine, register.name))
        return self.registers[register]

    def _assign(self, text: str, place: str, combine: str | None, value: Expr) -> None:
        if combine in (None, "last"):
            self.line(f"{place} = {text}")
        elif combine in INFIX and (value.is_float or value.dtype == INT64):
            self.line(f"{place} {INFIX[combine]}= {text}")
        else:
            old = make("parameter", value.dtype, source="old")
            self.line(f"{place} = {self.applied(old.apply(combine, old), [place, text])}")


def _needed_before_a_write(body: Sequence[Statement]) -> set[Expr]:
    """The expressions that `body` computes before its first write to memory, which so need no Let."""
    roots: list[Expr] = []
    for statement in body:
        if not isinstance(statement, loops.Store | loops.Accumulate):
            break
        roots += loops.expressions(statement)
        if isinstance(statement, loops.Store) or statement.register.combine == "last":
            break
    return set(postorder(roots))
