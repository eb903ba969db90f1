"""The processor's floating-point control register, which says whether subnormals are flushed to zero."""

from symgraph_codegen.backends.llvm.builder import VOID, Builder, Value
from symgraph_codegen.dtypes import INT32, INT64


def scratch_word(b: Builder) -> Value:
    """x86 reaches the register only through memory."""
    return b.slot("i32")


def get_mode(b: Builder, scratch: Value) -> Value:
    if not b.target.is_x86:
        return b.call("llvm.aarch64.get.fpcr", INT64)
    b.call("llvm.x86.sse.stmxcsr", VOID, scratch)
    return b.convert("zext", b.load(scratch, INT32), INT64)


def set_mode(b: Builder, scratch: Value, mode: Value) -> None:
    if b.target.is_x86:
        b.store(scratch, b.convert("trunc", mode, INT32))
        b.call("llvm.x86.sse.ldmxcsr", VOID, scratch)
    else:
        b.call("llvm.aarch64.set.fpcr", VOID, mode)


def with_flushing(b: Builder, mode: Value, flush: bool) -> Value:
    bits = 0x8040 if b.target.is_x86 else 1 << 24
    return b.op("or", mode, bits) if flush else b.op("and", mode, ~bits)
