"""The Python half of the CPython wrapper: a program's description, and the slow paths of `entry.py`."""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from symgraph_codegen.backends.interface import Bindings, Compilation, FailedCheck
from symgraph_codegen.backends.llvm import cpython
from symgraph_codegen.backends.llvm.abi import Status
from symgraph_codegen.backends.llvm.threads import POOL, ThreadSettings
from symgraph_codegen.ir.sizes import Atom, Symbol
from symgraph_codegen.ir.sizing import TOO_LARGE, given_sizes
from symgraph_codegen.runtime.memory import HOST_MEMORY, Spare, Workspace

_NEVER_LENT = ctypes.py_object(False)


class Header(IntEnum):
    """The first words of a description. An `InputRow` follows for each argument and each item of state."""

    COMPUTE_SIZES, PROGRAM, THREADS_CHANGED, SPARE_SLOT, OUTPUT_ROWS = range(5)  # addresses
    ARGUMENT_COUNT, STATE_COUNT, OUTPUT_COUNT, RETURNED_COUNT, SIZE_COUNT, REPORT_COUNT = range(5, 11)
    NEEDS_WORKSPACE, SINGLE_OUTPUT, CHECKS_MEMORY = range(11, 14)


class InputRow(IntEnum):
    """The array's shape follows these words, with -1 for each symbolic axis."""

    RANK, KIND, ITEMSIZE, FLAGS, GIVES_SIZE = range(5)
    ARRAY_SLOT, LENT_SLOT = range(5, 7)  # addresses in its storage; lending matters only if it is written


class OutputRow(IntEnum):
    RANK, TYPE_NUMBER, IS_SIZED = range(3)  # the program allocates an output that is not sized beforehand
    ARRAY_SLOT = 3  # in the storage that it goes to, if it is not returned
    SHAPE_WORDS = 4  # that it takes in the table of sizes


class Linked(NamedTuple):
    """A program's machine code in this process, and what its caller must know of it."""

    library: Any
    times: Any  # the array that a profiled program writes to
    host_calls: Sequence[tuple[Callable[..., None], Sequence[tuple[str, int]]]]  # with dtypes and ranks
    bound: Sequence[Atom | None]  # None for a symbol that the scheduler made
    is_sized: Sequence[bool]  # for each output
    size_count: int
    blocks: int  # of a workspace; 0 if it needs none


class Wrapper:
    """The `self` of the native entry, which keeps alive all that the description points to."""

    __slots__ = (
        "bindings",
        "description",
        "given",
        "guard_pages",
        "linked",
        "method",
        "rows",
        "spare",
        "threads",
    )

    def __init__(
        self,
        compilation: Compilation[Any],
        bindings: Bindings,
        linked: Linked,
        spare: Spare,
        threads: ThreadSettings,
    ) -> None:
        program, signature = compilation.program, compilation.signature
        self.bindings, self.linked, self.spare, self.threads = bindings, linked, spare, threads
        self.given = [x.size for x in given_sizes(signature)]
        self.method = cpython.MethodDefinition()
        if compilation.options.check_memory:
            from symgraph_codegen.backends.llvm.guard_pages import GuardPages

            self.guard_pages = GuardPages(compilation)
        storages = dict(zip([*signature.cells, *signature.constants], bindings.storages, strict=True))
        inputs: list[int] = []
        for stage in compilation.supplied:
            name, shape = signature.array_type(stage)
            dtype, flags = np.dtype(name), cpython.CONTIGUOUS_AND_ALIGNED
            array_slot = cpython.slot_address(storages[stage], "array") if stage in storages else 0
            lent_slot = ctypes.addressof(_NEVER_LENT)
            if stage in program.updates:
                flags, lent_slot = flags | cpython.WRITEABLE, cpython.slot_address(storages[stage], "is_lent")
            inputs += [len(shape), ord(dtype.kind), dtype.itemsize, flags, stage in signature.values]
            inputs += [array_slot, lent_slot, *(x if isinstance(x, int) else -1 for x in shape)]
        returned = len(program.outputs) - len(signature.resized)
        slots = [0] * returned + [cpython.slot_address(storages[x], "array") for x in signature.resized]
        rows = []
        for stage, is_sized, slot in zip(program.outputs, linked.is_sized, slots, strict=True):
            name, shape = signature.array_type(stage)
            rows.append([len(shape), np.dtype(name).num, is_sized, slot, len(stage.shape) if is_sized else 0])
        self.rows = np.array(rows, np.int64)
        header = {
            Header.COMPUTE_SIZES: linked.library["compute_sizes"],
            Header.PROGRAM: linked.library["program"],
            Header.THREADS_CHANGED: ctypes.addressof(threads.changed),
            Header.SPARE_SLOT: cpython.slot_address(spare, "workspace"),
            Header.OUTPUT_ROWS: self.rows.ctypes.data,
            Header.ARGUMENT_COUNT: len(signature.arguments),
            Header.STATE_COUNT: len(storages),
            Header.OUTPUT_COUNT: len(program.outputs),
            Header.RETURNED_COUNT: returned,
            Header.SIZE_COUNT: linked.size_count,
            Header.REPORT_COUNT: 1 + len(linked.bound),
            Header.NEEDS_WORKSPACE: linked.blocks > 0,
            Header.SINGLE_OUTPUT: bindings.single_output,
            Header.CHECKS_MEMORY: compilation.options.check_memory,
        }
        self.description = np.array([*(header[word] for word in Header), *inputs], np.int64)

    def resize_pool(self) -> None:
        POOL.follow(self.threads)

    def make_workspace(self) -> None:
        self.spare.workspace = Workspace(HOST_MEMORY, self.linked.blocks)

    def host_call(self, number: int, address: int) -> None:
        (function, types), words, arrays = self.linked.host_calls[number], _words_at(address), []
        for dtype, rank in types:
            data, *shape = itertools.islice(words, 1 + rank)
            memory = (ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)).from_address(data)
            arrays.append(np.ndarray(shape, dtype, memoryview(memory)))
        function(*arrays)

    def raise_for(self, status: int, sizes: int, report: int) -> None:
        if status == Status.NO_MEMORY:
            raise MemoryError(TOO_LARGE)
        words = _words_at(report)
        value = next(words)
        found = [
            *zip(self.given, _words_at(sizes + 8), strict=False),
            *zip(self.linked.bound, words, strict=False),
        ]
        symbols = {size: length for size, length in found if isinstance(size, Symbol)}
        raise self.bindings.error(FailedCheck(status - 1, value, symbols))

    def enter_guard_pages(self, hooks: int, sizes: int, data: int, workspace: int) -> None:
        self.guard_pages.enter(hooks, sizes, data, workspace)

    def leave_guard_pages(self, hooks: int) -> None:
        self.guard_pages.leave(hooks)


class Dispatcher:
    """The `self` of the native entry that tries several variants."""

    __slots__ = ("method", "wrappers")

    def __init__(self, wrappers: list[Wrapper]) -> None:
        self.wrappers, self.method = wrappers, cpython.MethodDefinition()


def _words_at(address: int) -> Iterator[int]:
    return (ctypes.c_int64.from_address(address + 8 * position).value for position in itertools.count())
