"""The loop tree: statements over flat buffers, with every scheduling decision made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from symgraph_codegen.dtypes import SAFE_ADDITIONS, DType
from symgraph_codegen.ir.expr import Expr, make
from symgraph_codegen.ir.sizes import Index, Size, Symbol
from symgraph_codegen.ir.stages import Stage
from symgraph_codegen.records import record

THREADS = Symbol("threads")  # how many threads may work on this call
WORKER = Symbol("worker")  # the thread that runs this chunk
CHUNK = Symbol("chunk")
MAX_LEVELS = 3  # of one axis of a `Matmul` or a `Transpose`
PANEL_DEPTH = SAFE_ADDITIONS  # the microkernel sums a slab of this depth in its registers
PANEL_ROUNDING = 16  # a panel has room for a multiple of this many rows, since they are packed in squares


@dataclass(eq=False)
class Buffer:
    name: str
    dtype: DType
    size: Size


class StackBuffer(Buffer):
    """A short array on the stack of the thread that runs a loop. Its size is a literal."""


@dataclass(eq=False)
class Register:
    """An accumulator of `lanes` values. If `combine` is "last", it is a plain variable.

    With "masked" it is a variable whose lanes past the end of a vector loop keep their values.
    """

    name: str
    dtype: DType
    lanes: int
    combine: str

    def value(self, across_lanes: bool) -> Expr:
        return make("total" if across_lanes else "register", self.dtype, source=self)


@record
class Loop:
    """With `lanes` above 1, each iteration works on that many values of the counter at once."""

    counter: Index | Symbol
    start: Size
    stop: Size
    body: tuple[Statement, ...]
    step: Size = 1
    lanes: int = 1
    stoppable: bool = False  # a StopIf inside ends this loop, and any loops between the two
    splits_lanes: bool = False  # a strided access is a scalar one for each lane, not a gather or a scatter
    has_no_tail: bool = False  # its length is a multiple of `lanes`, even if that does not show
    strip: int = 0  # a back end may run the body in parts, each on this many values of the counter at a time


@record
class ItemsLoop(Loop):
    """A loop around kernels, whose temporaries carry nothing from one iteration to the next."""


@record
class StopIf:
    condition: Expr


@record
class When:
    """Run the body if the bool in `buffer` is true."""

    buffer: Buffer
    body: tuple[Statement, ...]


@record
class If:
    """Run the body in the threads of a GPU's block for which the condition holds."""

    condition: Expr
    body: tuple[Statement, ...]


@record
class Define:
    """Give the counter one value, for the rest of the enclosing body: a GPU's threads stand in for a loop."""

    counter: Index | Symbol
    value: Size


@record
class Barrier:
    """Wait for every thread of a GPU's block, and see what they have written."""


@record
class Call:
    """Call a Python function on arrays, each a buffer, an offset and a shape."""

    function: Callable[..., None]
    arrays: tuple[tuple[Buffer, Size, tuple[Size, ...]], ...]
    origins: tuple[str, ...] = ()


@record
class Address:
    buffer: Buffer
    offset: Size


@record
class NativeCall:
    """Call a C function that returns nothing, from a kernel. It may write through any of its addresses.

    `routine` is a name that `runtime.routines` resolves at load time, so cached code holds no address.
    A name that starts with "conv." is instead that of a routine which the LLVM back end generates.
    """

    routine: str
    arguments: tuple[Address | Expr, ...]
    # This many of the last arguments are not passed, but stored in the first one, which is a `char **`.
    listed: int = 0


@record
class Scope:
    """Values computed inside are forgotten afterwards, since memory may change."""

    body: tuple[Statement, ...]
    is_nest: bool = True  # addresses are hoisted no further than the nest around them


@record
class Let:
    """Compute these values here, and keep them for the rest of the enclosing body."""

    values: tuple[Expr, ...]


@record
class Store:
    buffer: Buffer
    offset: Size
    value: Expr
    combine: str | None = None


@record
class Reset:
    register: Register


@record
class Accumulate:
    register: Register
    value: Expr


@record
class Matrix:
    buffer: Buffer
    offset: Size
    row_stride: Size
    column_stride: Size


@record
class Microkernel:
    """The shape of a GEMM microkernel: it keeps `rows` by `columns` accumulators in registers."""

    dtype: DType
    rows: int
    columns: int

    @property
    def short_rows(self) -> int:
        """The height of a second tile, for the last few rows."""
        return 4 if self.rows == 6 else self.rows


@record
class Level:
    """One of the loops that together make an axis of a routine, with its stride in each array."""

    extent: Size
    strides: tuple[Size, ...]


@record
class Block:
    """The place of one call in a matmul that is made a block of rows or columns at a time."""

    rows: Size  # these three are the extents of the whole
    columns: Size
    depth: Size
    first_column: Size  # a multiple of the microkernel's columns
    height: Size  # the most rows of one call


@record
class Matmul:
    """result = left @ right, or += unless `accumulate` is 0. The result's rows are contiguous.

    In a convolution, the rows and the depth each run over several loops. The extents and the matrices then
    describe the innermost ones. The right operand has one stride along the whole depth.
    """

    result: Matrix
    left: Matrix
    right: Matrix
    extents: tuple[Size, Size, Size]  # rows, columns, depth
    microkernel: Microkernel
    accumulate: Size
    outer_rows: tuple[Level, ...] = ()  # innermost first, with strides in the result and the left operand
    outer_depths: tuple[Level, ...] = ()  # with a stride in the left operand
    block: Block | None = None  # None if the call takes only part of the depth, or cuts through a panel
    is_packed: bool = False  # `right` is panels, and its strides lead only to the corner of each
    may_be_triangular: bool = False  # `left` is part of a square, so it is worth searching for zeros to skip

    @property
    def is_nested(self) -> bool:
        return bool(self.outer_rows or self.outer_depths)


@record
class Pack:
    """Copy a slab of a matmul's right operand into panels of `width` columns and room for `height` rows."""

    result: Address
    height: Size
    source: Matrix
    extents: tuple[Size, Size]  # rows, columns
    width: int


@record
class Transpose:
    """Copy a matrix whose rows are contiguous in the source, and whose columns are so in the result."""

    result: Address
    source: Address
    rows: tuple[Level, ...]  # innermost first, with a stride in the source
    columns: tuple[Level, ...]  # with a stride in the result


@record
class Sort:
    """Put the `keep` least of `length` integer keys in order, in place. The others may be lost.

    A key has a word in the row at each of `offsets`. A second word breaks ties.
    """

    buffer: Buffer
    offsets: tuple[Size, ...]
    length: Size
    keep: Size


@record
class Poll:
    """Stop here if the user has pressed Ctrl-C. `work` is roughly the operations since the last poll."""

    work: Size


@record
class Kernel:
    """One native function. The pool runs its body once for each value of CHUNK below `chunks`."""

    name: str
    body: tuple[Statement, ...]
    chunks: Size = 1
    flush_denormals: bool | None = None  # None if it computes no floats
    inline: bool = False  # emitted in the caller, with no function of its own
    origins: tuple[str, ...] = ()  # the user's lines, those with the most work first
    work: Size = 0  # without its matmuls, which are routines of their own
    threads: Size = THREADS  # WORKER stays below this


@record
class Fail:
    """End the call if the program's check `number`, whose value is in `buffer`, did not pass."""

    buffer: Buffer
    number: int


@record
class Bind:
    """Give `symbol` the value of an int64 expression, until the next Bind of it. Never inside a kernel."""

    symbol: Symbol
    value: Expr


@record
class Reserve:
    """Give memory to a temporary whose size is only known at run time. Never inside a kernel.

    Such a buffer has no slot in the workspace. Its memory is kept between steps and calls, and is replaced
    only when it is too small.
    """

    buffer: Buffer
    size: Size | None = None  # in elements; None means `buffer.size`
    keep: bool = False  # the contents survive, and the capacity at least doubles when it must grow

    @property
    def elements(self) -> Size:
        return self.buffer.size if self.size is None else self.size


@record
class Allocate:
    """Create the array of an output whose shape is only known at run time. It runs once in a call."""

    buffer: Buffer
    shape: tuple[Size, ...]


_Control: TypeAlias = Loop | StopIf | When | Scope | Poll | Kernel | Fail | Call | Bind | Reserve | Allocate
_Routine: TypeAlias = NativeCall | Matmul | Pack | Transpose | Sort
Statement: TypeAlias = _Control | _Routine | Let | Store | Reset | Accumulate | If | Define | Barrier


@record
class Loops:
    body: tuple[Statement, ...]
    external: dict[Stage, Buffer]  # the memory of the supplied stages and the outputs
    arena: dict[Buffer, int]  # each temporary's slot in the workspace
    slots: list[Size]  # each slot's bytes
    work: Size  # roughly the operations of one call


def read(buffer: Buffer, offset: Size, when: tuple[Expr, ...] = ()) -> Expr:
    return make("read", buffer.dtype, when, buffer, (offset,))


_WITH_BODIES = (Loop, Scope, Kernel, When, If)


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, _WITH_BODIES):
            yield from walk(statement.body)


def resizing_statements(body: Sequence[Statement]) -> Iterator[Statement]:
    """The statements that change a symbol or a buffer's address, and those that enclose one."""
    for statement in body:
        inside = (
            list(resizing_statements(statement.body)) if isinstance(statement, Loop | Scope | When) else []
        )
        if inside or isinstance(statement, Bind | Reserve | Allocate):
            yield from (statement, *inside)


def expressions(statement: Statement) -> tuple[Expr, ...]:
    """The expressions that this statement itself evaluates."""
    match statement:
        case Let(values):
            return values
        case Store(offset=offset, value=value):
            return (value,) if isinstance(offset, int) else (value, *offset.lookups)
        case Accumulate(value=value) | StopIf(value) | If(value) | Bind(value=value):
            return (value,)
        case NativeCall(arguments=arguments):
            return tuple(x for x in arguments if isinstance(x, Expr))
    return ()
