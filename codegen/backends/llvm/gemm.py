"""Calling a BLAS's GEMM on one block of a matmul. The BLAS is held to one thread, as it runs on our pool."""

from collections.abc import Iterator
from contextlib import contextmanager

from symgraph_codegen.backends.llvm import float_mode
from symgraph_codegen.backends.llvm.builder import (
    FALSE,
    POINTER,
    TRUE,
    VOID,
    Builder,
    Module,
    Value,
    constant,
)
from symgraph_codegen.backends.llvm.microkernel import PARAMETERS
from symgraph_codegen.dtypes import BOOL, FLOAT32, INT32, INT64, dtype_named

# The words of a BLAS back end's table. SET_THREADS takes a count. If that is per thread, it returns the one
# before. If it is for the whole process, GET_THREADS gives it.
SGEMM, DGEMM, SET_THREADS, GET_THREADS, IS_PER_THREAD, LOCK, CALLERS, SAVED_THREADS = range(8)
TABLE_WORDS = 8
_LARGEST_SIZE = (1 << 31) - 1


def define_gemm(module: Module, name: str) -> None:
    """The routine returns false, having done nothing, for strides that a BLAS cannot take."""
    dtype = dtype_named(name.split(".")[1])
    b = module.function(name, BOOL, table=POINTER, **PARAMETERS, accumulate=INT64)
    table, m, n, depth, result, c_down, _, left, a_down, a_across, right, b_down, b_across, adds = (
        b.parameters
    )

    scratch = float_mode.scratch_word(b)

    def within(size: Value, least: Value | int) -> Value:
        return b.all(b.compare(size, "sge", least), b.compare(size, "sle", _LARGEST_SIZE))

    def layout(rows: Value, columns: Value, down: Value, across: Value) -> tuple[Value, Value, Value]:
        """Fortran sees our rows as columns, so it computes the transposed product, right times left."""
        by_rows = b.all(b.compare(across, "eq", 1), within(down, columns))
        by_columns = b.all(b.compare(down, "eq", 1), within(across, rows))
        flag = b.select(by_rows, constant(ord("N")), ord("T"))
        return b.op("or", by_rows, by_columns), flag, b.select(by_rows, down, across)

    def by_reference(value: Value) -> Value:
        """A little-endian int64 also reads as a 32-bit integer and as a character."""
        b.store(slot := b.slot(value.type), value)
        return slot

    a_fits, a_flag, a_step = layout(m, depth, a_down, a_across)
    b_fits, b_flag, b_step = layout(depth, n, b_down, b_across)
    one = constant(1, dtype)
    beta = b.select(b.compare(adds, "ne", 0), one, constant(0, dtype))
    listed = [b_flag, a_flag, n, m, depth, one, right, b_step, left, a_step, beta, result, c_down]
    arguments = [x if x.dtype == POINTER else by_reference(x) for x in listed]
    fits = b.all(a_fits, b_fits, within(c_down, n), *(within(size, 1) for size in (m, n, depth)))
    b.return_if(b.negate(fits), FALSE)
    gemm = b.item(table, SGEMM if dtype == FLOAT32 else DGEMM, POINTER)
    single = constant(1, INT32)
    with b.when(b.compare(b.item(table, IS_PER_THREAD), "ne", 0), returns=True):
        before = _set_threads(b, table, scratch, single)
        b.call(gemm, VOID, *arguments)
        _set_threads(b, table, scratch, before)
        b.ret(TRUE)
    _enter(b, table, scratch)
    b.call(gemm, VOID, *arguments)
    _leave(b, table, scratch)
    b.ret(TRUE)


def define_thread_limit(module: Module, name: str) -> None:
    """`blas.enter` and `blas.leave` go around a call of LAPACK. A BLAS that has no limit is left alone."""
    b = module.function(name, VOID, table=POINTER)
    (table,), scratch = b.parameters, float_mode.scratch_word(b)
    b.return_if(b.compare(b.item(table, SET_THREADS), "eq", 0))
    (_enter if name == "blas.enter" else _leave)(b, table, scratch)
    b.ret()


def _set_threads(b: Builder, table: Value, scratch: Value, count: Value) -> Value:
    """After a fork, this restarts OpenBLAS's threads, which keep the caller's float mode for good."""
    mode = float_mode.get_mode(b, scratch)
    float_mode.set_mode(b, scratch, float_mode.with_flushing(b, mode, False))
    before = b.call(b.item(table, SET_THREADS, POINTER), INT32, count)
    float_mode.set_mode(b, scratch, mode)
    return before


def _enter(b: Builder, table: Value, scratch: Value) -> None:
    """The thread count is global, so the first caller lowers it and the last one restores it."""
    with _counting_callers(b, table, 1):
        b.store(b.element(table, SAVED_THREADS), b.call(b.item(table, GET_THREADS, POINTER), INT32))
        _set_threads(b, table, scratch, constant(1, INT32))


def _leave(b: Builder, table: Value, scratch: Value) -> None:
    with _counting_callers(b, table, -1):
        _set_threads(b, table, scratch, b.load(b.element(table, SAVED_THREADS), INT32))


@contextmanager
def _counting_callers(b: Builder, table: Value, change: int) -> Iterator[None]:
    """Change the count under the lock, and run the block too if no other caller is inside."""
    lock = b.element(table, LOCK)
    with b.loop(0, 1 << 62) as attempt:
        attempt.stop = b.compare(b.emit(f"atomicrmw xchg {lock}, i64 1 acquire", INT64), "eq", 0)
    before = b.item(table, CALLERS)
    b.store(b.element(table, CALLERS), after := b.add(before, change))
    with b.when(b.compare(b.min(before, after), "eq", 0)):
        yield
    b.emit(f"atomicrmw xchg {lock}, i64 0 release", INT64)
