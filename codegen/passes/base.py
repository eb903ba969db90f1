"""What every pass shares: its context, and the split of a program into bodies that are scheduled apart."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from textwrap import indent
from typing import Any, Generic, TypeAlias, TypeVar

from symgraph_codegen.ir.expr import value_of
from symgraph_codegen.ir.loops import Statement
from symgraph_codegen.ir.printer import format_stages
from symgraph_codegen.ir.sizes import Symbol
from symgraph_codegen.ir.stages import Program, Repeat, Stage, copy_of, elementwise
from symgraph_codegen.ir.verifier import verify
from symgraph_codegen.records import record
from symgraph_codegen.target import Target

A = TypeVar("A")
B = TypeVar("B")


@record
class Context:
    target: Target
    supplied: Sequence[Stage]  # the stages whose memory the caller provides, apart from the outputs
    flush_denormals: bool = False
    shares_memory: bool = True  # if not, each temporary gets memory of its own, of its exact size
    on_kernels: Callable[[Sequence[Statement]], None] | None = None  # sees them as soon as they are built


Pass: TypeAlias = Callable[[Any, Context], Any]


@record
class Body:
    """Straight-line code: the top level of the program, or the step of one loop."""

    program: Program
    outputs: Mapping[Stage, Stage]  # each declared output, and the output of `program` that stands for it
    is_step: bool
    run_time_symbols: frozenset[Symbol]  # those that any part of the whole program sets
    step_count: Stage | None = None  # an extra output, where the loop must report how many steps it ran

    def __str__(self) -> str:
        return format_stages(self.program, with_steps=False)


@record
class PerBody(Generic[A]):
    """A value for each body. Until the loop tree is built, a pass treats each of them on its own."""

    main: A
    steps: Mapping[Repeat, A]

    def __iter__(self) -> Iterator[A]:
        return iter((self.main, *self.steps.values()))

    def __str__(self) -> str:
        steps = (f"step of loop {x.counter}:\n{indent(str(y), '    ')}" for x, y in self.steps.items())
        return "\n".join([str(self.main), *steps])


def each_body(function: Callable[[A, Target], B]) -> Callable[[PerBody[A], Context], PerBody[B]]:
    """Make a pass from a function of one body."""

    @wraps(function)
    def run(values: PerBody[A], context: Context) -> PerBody[B]:
        steps = {loop: function(value, context.target) for loop, value in values.steps.items()}
        return PerBody(function(values.main, context.target), steps)

    return run


def split_bodies(program: Program, context: Context) -> PerBody[Body]:
    """Verify the program, and list its loops' steps beside it, however deeply they are nested."""
    symbols = program.bound_symbols

    def body_of(program: Program, loop: Repeat | None) -> Body:
        verify(program)
        # A growing history moves when it grows, so it cannot be written in an output's memory.
        outputs = {
            x: copy_of(x) if isinstance(x.region, Repeat) and x in x.region.growing else x
            for x in program.outputs
        }
        count = elementwise("steps_run", (), value_of(loop.counter + 1)) if loop and loop.steps_run else None
        program = replace(program, outputs=[*outputs.values(), *filter(None, [count])])
        return Body(program, outputs, loop is not None, symbols, count)

    return PerBody(body_of(program, None), {x: body_of(x.step, x) for x in program.loops})
