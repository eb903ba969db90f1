"""Stages and loop trees as text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from symgraph_codegen.ir import loops
from symgraph_codegen.ir.expr import Expr, postorder
from symgraph_codegen.ir.sizes import Index, Size
from symgraph_codegen.ir.stages import Bind, Program, Repeat, Stage

_WIDEST_INLINE = 60


class _Names:
    """Writes expressions as nested calls, naming the parts that are long or used twice."""

    def __init__(self, roots: Sequence[Expr]) -> None:
        self.uses = Counter([*roots, *(child for expr in postorder(roots) for child in expr.children)])
        self.text: dict[Expr, str] = {}
        self.count = 0

    def define(self, roots: Sequence[Expr], name_roots: bool = False) -> Iterator[str]:
        for expr in postorder(roots, self.text):
            text = self.text[expr] = expr.format(self.text.__getitem__)
            repeated = self.uses[expr] > 1 and expr.args
            if repeated or len(text) > _WIDEST_INLINE or (name_roots and expr in roots):
                self.text[expr], self.count = f"t{self.count}", self.count + 1
                yield f"{self.text[expr]} = {text}"


def format_stages(program: Program, with_steps: bool = True) -> str:
    lines, shown = [], set()
    for stage in program.stages:
        if with_steps and isinstance(loop := stage.region, Repeat) and loop not in shown:
            shown.add(loop)
            until = f" until {loop.stop.name}" if loop.stop else ""
            counted = f", counted in {loop.steps_run}" if loop.steps_run else ""
            lines.append(f"for {loop.counter} < {loop.count}{until}{counted}:")
            lines += ["    " + line for line in format_stages(loop.step).splitlines()]
        lines.append(format_stage(stage))
    return "\n".join(lines)


def format_stage(stage: Stage) -> str:
    heading = f"{stage.name}: {stage.dtype}{list(stage.shape)}"
    heading += f" if {stage.when.name}" if stage.when else ""
    heading += f" after {', '.join(x.name for x in stage.after)}" if stage.after else ""
    heading += f" from {stage.base.name}" if stage.base else ""
    heading += f" along axis {stage.fold.axis}" if stage.fold and stage.fold.axis is not None else ""
    if isinstance(stage.region, Bind):
        return f"{heading}  bind {stage.region.symbol} = {stage.region.value.name}"
    if stage.body is None:
        return heading
    return f"{heading}  {format_writes([(stage.at, stage.body)], stage.combine, stage.loops)}"


def format_writes(
    writes: Sequence[tuple[Sequence[Size], Expr]], combine: str | None, counters: Sequence[Index]
) -> str:
    """One loop nest on one line: its shared values, its assignments, then its loops."""
    values = [value for _, value in writes]
    names = _Names(values)
    parts = [*names.define(values), *(f"{list(at)} {combine or ''}= {names.text[x]}" for at, x in writes)]
    ranges = ", ".join(f"{index} < {index.extent}" for index in counters)
    return "; ".join(parts) + (f"  for {ranges}" if ranges else "")


def format_loops(body: Sequence[loops.Statement]) -> str:
    return "\n".join(_statements(body, _Names([])))


def _statements(body: Sequence[loops.Statement], names: _Names) -> Iterator[str]:
    for statement in body:
        yield from names.define(loops.expressions(statement), isinstance(statement, loops.Let))
        match statement:
            case loops.Scope(inner):
                roots = [expr for part in loops.walk(inner) for expr in loops.expressions(part)]
                yield from _statements(inner, _Names(roots))
            case loops.Kernel(name, inner, chunks):
                yield f"kernel {name}" + (":" if chunks == 1 else f", for chunk < {chunks} in parallel:")
                yield from ("    " + line for line in _statements(inner, names))
            case loops.Loop(counter, start, stop, inner, step, lanes):
                pace = f", {lanes} lanes" if lanes > 1 else "" if step == 1 else f" by {step}"
                yield f"for {counter} in {start} .. {stop}{pace}:"
                yield from ("    " + line for line in _statements(inner, names))
            case loops.Store(buffer, offset, value, combine):
                yield f"{buffer.name}[{offset}] {combine or ''}= {names.text[value]}"
            case loops.Reset(register):
                yield f"reset {register.name}"
            case loops.Accumulate(register, value):
                yield f"{register.name} {register.combine}= {names.text[value]}"
            case loops.Matmul(result, left, right, (height, columns, length), tile, accumulate):
                c, a, b = (f"{matrix.buffer.name}[{matrix.offset}:]" for matrix in (result, left, right))
                rows, depth = _nested(statement.outer_rows, height), _nested(statement.outer_depths, length)
                shapes = f"({rows} x {depth}) @ ({depth} x {columns}), {tile.rows} x {tile.columns} tile"
                shapes += "" if isinstance(accumulate, int) else f", with = where {accumulate} is 0"
                yield f"{c} {'' if accumulate == 0 else 'add'}= {a} @ {b}  # {shapes}"
            case loops.Pack(to, _, matrix, (length, columns)):
                c, a = (f"{x.buffer.name}[{x.offset}:]" for x in (to, matrix))
                yield f"{c} = pack({a})  # {length} x {columns}"
            case loops.Transpose(to, source, down, across):
                c, a = (f"{x.buffer.name}[{x.offset}:]" for x in (to, source))
                yield f"{c} = transpose({a})  # {_nested(down)} x {_nested(across)}"
            case loops.Sort(buffer, offsets, length, keep):
                words = ", ".join(f"{buffer.name}[{offset}:]" for offset in offsets)
                yield f"sort the {keep} least of {length} in {words}"
            case loops.When(buffer, inner):
                yield f"if {buffer.name}:"
                yield from ("    " + line for line in _statements(inner, names))
            case loops.If(condition, inner):
                yield f"if {names.text[condition]}:"
                yield from ("    " + line for line in _statements(inner, names))
            case loops.Define(counter, value):
                yield f"{counter} = {value}"
            case loops.Barrier():
                yield "barrier"
            case loops.StopIf(condition):
                yield f"stop if {names.text[condition]}"
            case loops.Call(_, arrays):
                yield f"call Python on {', '.join(buffer.name for buffer, _, _ in arrays)}"
            case loops.NativeCall(routine, arguments):
                texts = (
                    names.text[x] if isinstance(x, Expr) else f"&{x.buffer.name}[{x.offset}]"
                    for x in arguments
                )
                yield f"call {routine}({', '.join(texts)})"
            case loops.Bind(symbol, value):
                yield f"bind {symbol} = {names.text[value]}"
            case loops.Reserve(buffer, keep=keep):
                yield f"{'grow' if keep else 'reserve'} {buffer.name}[{statement.elements}]"
            case loops.Allocate(buffer, shape):
                yield f"allocate {buffer.name}{list(shape)}"
            case loops.Poll():
                yield "poll for Ctrl-C"
            case loops.Fail(buffer, _):
                yield f"fail unless {buffer.name} passed"


def _nested(levels: Sequence[loops.Level], *innermost: Size) -> str:
    """The extents of an axis that runs over several loops, outermost first."""
    return " by ".join(map(str, [*(level.extent for level in reversed(levels)), *innermost]))
