"""The machine that code is generated for."""

from dataclasses import field, replace
from functools import cache, cached_property
from typing import Any

from symgraph_codegen.dtypes import DType
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.processors import Processor, processor_for
from symgraph_codegen.records import record

# Ends the triple of code to be loaded into a Windows process: Windows's calling convention in an ELF object.
# The JIT maps an object's sections anywhere, and COFF's 32-bit offsets between them would overflow.
WINDOWS_JIT = "-elf"
CACHE_LINE = 64  # bytes


@record
class Target:
    triple: str
    cpu: str
    features: str
    heuristics: Heuristics = field(default_factory=Heuristics)
    has_blas: bool = False  # a matmul is offered to a BLAS before the microkernel
    vectorizes: bool = True  # if not, every loop takes one element at a time
    is_standalone: bool = False  # the code is exported, so it cannot call the routines of NumPy and SciPy
    has_lapack: bool = True  # if not, matrices of every size are factored by generated code
    tuning: str = ""  # the processor to plan for, where `cpu` only names a level of the instruction set

    def tuned(self, **changes: Any) -> "Target":
        """The same target with these fields of its heuristics changed."""
        return replace(self, heuristics=replace(self.heuristics, **changes))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def is_macos(self) -> bool:
        return "-apple-" in self.triple

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    @cached_property
    def processor(self) -> Processor:
        return processor_for(self.tuning or self.cpu, self.is_x86, self.vector_bytes)

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def free_masks(self) -> bool:
        """Whether a masked operation costs no more than a plain one, so that loops need no separate tail."""
        return self.vector_bytes == 64


@cache
def host() -> Target:
    from llvmlite import binding

    target = Target(
        binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    )
    return replace(target, triple=target.triple + WINDOWS_JIT) if target.is_windows else target
