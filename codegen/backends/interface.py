"""What a back end is, and what passes between it and the front end."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from symgraph_codegen.ir import interning
from symgraph_codegen.ir.expr import Expr
from symgraph_codegen.ir.sizes import Symbol
from symgraph_codegen.ir.sizing import Sizing
from symgraph_codegen.ir.stages import Program, Signature, Stage
from symgraph_codegen.options import Options
from symgraph_codegen.records import record
from symgraph_codegen.runtime.cache import DiskCache
from symgraph_codegen.runtime.lock import compiling
from symgraph_codegen.runtime.memory import Memory, Spare
from symgraph_codegen.target import Target

if TYPE_CHECKING:
    from symgraph_codegen.ir.loops import Loops
    from symgraph_codegen.passes.schedule import Schedule

Code = TypeVar("Code")  # what a back end emits; `str` of it is the source that `explain` shows


class Backend(Protocol):
    """One value of `mode`. A back end that is not also a `Compiler` interprets the graph."""

    name: str
    memory: Memory  # where its arrays live
    can_profile: bool


@runtime_checkable
class Compiler(Backend, Protocol[Code]):
    """A back end that generates code. Only `load` sees any arrays, or needs the machine that will run it."""

    outlines: bool  # an op that is not native becomes a function of its own, and is not expanded in line
    has_microkernel: bool  # and vectors, without which a convolution should not become a procedure

    def is_native(self, target: Target, expr: Expr) -> bool:
        """Whether `emit` takes this scalar op on these dtypes. The others are legalised away."""

    def prepare(self, target: Target, cache: DiskCache) -> None:
        """Start in the background whatever `load` will need, whichever the program is."""
        return None

    def schedule(self, compilation: Compilation[Code]) -> Schedule:
        """The loop tree for `compilation.program`."""

    def emit(self, compilation: Compilation[Code]) -> Code:
        """The code for `compilation.tree` and `compilation.sizing`."""

    def load(self, compilation: Compilation[Code], bindings: Bindings) -> Executable:
        """Make `compilation.code` callable from Python."""

    def dispatcher(self, variants: Sequence[Executable]) -> Callable[..., Any]:
        """An entry that runs the first of these to fit its arguments."""
        return partial(first_that_fits, [x.entry for x in variants])


def first_that_fits(entries: list[Callable[..., Any]], *arguments: Any) -> Any:
    for entry in entries:
        if (result := entry(*arguments)) is not None:
            return result
    return None


@record
class Compilation(Generic[Code]):
    """A program on its way through a back end.

    Each step runs on demand, so a hit in a cache skips both the step and its imports.
    """

    backend: Compiler[Code]
    program: Program
    signature: Signature
    options: Options
    target: Target
    interned: Mapping[Any, Any] = field(default_factory=interning.TABLE.copy)  # to resume `compiling` with

    @property
    def supplied(self) -> list[Stage]:
        return [*self.signature.arguments, *self.signature.cells, *self.signature.constants]

    @cached_property
    def schedule(self) -> Schedule:
        return self.backend.schedule(self)

    @cached_property
    def tree(self) -> Loops:
        from symgraph_codegen.passes.legalize import legalize

        return legalize(
            self.schedule.loops, partial(self.backend.is_native, self.target), self.backend.outlines
        )

    @cached_property
    def sizing(self) -> Sizing:
        from symgraph_codegen.passes.sizing import lower_sizing

        alignment, movable = self.backend.memory.alignment, self.options.check_memory
        return lower_sizing(self.program, self.signature, self.tree, alignment, movable)

    @cached_property
    def code(self) -> Code:
        return self.backend.emit(self)

    def sections(self) -> dict[str, str]:
        return self.schedule.sections(str(self.code))

    def listings(self) -> dict[str, str]:
        """The program as text after each pass, by the pass's name. This runs the passes again."""
        from symgraph_codegen.ir.printer import format_loops

        with compiling(self.interned):
            again = replace(self)
            return again.schedule.listings() | {"legalize": format_loops(again.tree.body)}


class Storage(Protocol):
    """Holds the array of a shared variable or a constant. Native code needs both attributes to be slots."""

    array: Any
    is_lent: bool  # the user may hold the array too, so it may overlap an argument

    def set(self, array: Any) -> None: ...

    def replace(self, held: Any, copy: Any) -> None: ...


class FailedCheck(NamedTuple):
    number: int
    value: int
    sizes: dict[Symbol, int]  # the call's symbols, and those that the program had bound by then


class Bindings(NamedTuple):
    """What ties compiled code to one function in this process."""

    storages: Sequence[Storage]  # for the signature's cells, then its constants
    single_output: bool  # return the one output itself, not a list
    error: Callable[[FailedCheck], Exception]
    cache: DiskCache


class TimedPart(NamedTuple):
    name: str  # as the loop tree prints it
    lines: tuple[str, ...]  # the user's


class Executable(Protocol):
    compilation: Compilation[Any]
    kernels: int
    host_calls: int
    spare: Spare
    timed: Sequence[TimedPart] = ()  # with `profile`, the kernels
    times: Any = None  # and an array with a row for each: its runs, then its nanoseconds

    @property
    def entry(self) -> Callable[..., Any]:
        """Takes the arguments, and returns the outputs, or None if this code does not fit them."""

    def sections(self) -> Mapping[str, str]: ...

    def assembly(self) -> str: ...
