"""What the cost model knows of a processor.

The figures are round numbers for a whole family, chosen by the processor's name. Nothing is measured while
compiling, so one target always gets one plan, and so the same bits.
"""

from typing import NamedTuple

KB, MB = 1 << 10, 1 << 20


class Cache(NamedTuple):
    size: int  # the bytes that one core can count on
    bandwidth: float  # bytes a cycle, for one core


class Processor(NamedTuple):
    """One core. Rates are whole vectors a cycle, and times are in cycles."""

    operations: float = 2.5  # the rate of a mix of additions, multiplications, comparisons and selects
    multiply_adds: float = 2
    loads: float = 2
    stores: float = 1
    latency: float = 4  # from one operation on floats to the next that needs its result
    window: int = 64  # operations that can wait to run, among which the processor finds independent ones
    division: float = 5  # the time for which a vector division or square root keeps the divider busy
    insertion: float = 1  # to load or store one lane of a vector at an address of its own
    masked_store: float = 1.5
    streams: int = 32  # walks through memory that the prefetcher follows at once
    caches: tuple[Cache, ...] = (Cache(32 * KB, 64), Cache(256 * KB, 24), Cache(8 * MB, 10))
    memory_bandwidth: float = 4
    fork: float = 5000  # to hand a kernel to the other threads and wait for them


_ZEN = Processor(
    operations=3,
    division=4,
    insertion=0.75,
    masked_store=12,
    caches=(Cache(32 * KB, 64), Cache(512 * KB, 28), Cache(16 * MB, 14)),
)
_ZEN_AVX512 = _ZEN._replace(  # Zen 4 takes a 64-byte vector in two halves
    operations=2,
    multiply_adds=1.5,
    loads=1.5,
    stores=0.75,
    division=7,
    masked_store=1.5,
    caches=(Cache(32 * KB, 96), Cache(1 * MB, 32), Cache(16 * MB, 16)),
)
_INTEL_AVX512 = Processor(
    operations=2,
    division=12,
    caches=(Cache(32 * KB, 128), Cache(1 * MB, 32), Cache(8 * MB, 6)),
)
_ARM = Processor(
    operations=3,
    division=3,
    masked_store=4,
    caches=(Cache(64 * KB, 32), Cache(1 * MB, 20), Cache(8 * MB, 12)),
)
_SSE = Processor(multiply_adds=1, masked_store=4)


def processor_for(cpu: str, is_x86: bool, vector_bytes: int) -> Processor:
    """The description of the family of `cpu`, which is LLVM's name for it."""
    if not is_x86:
        return _ARM
    if vector_bytes == 16:
        return _SSE
    if cpu.startswith("znver"):
        return _ZEN_AVX512 if vector_bytes == 64 else _ZEN
    return _INTEL_AVX512 if vector_bytes == 64 else Processor()
