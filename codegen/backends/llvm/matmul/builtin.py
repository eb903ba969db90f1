"""The built-in microkernel as a matmul back end. Its panel is on the stack, so it keeps no memory."""

import ctypes
from collections.abc import Sequence
from typing import Any

from symgraph_codegen import target as targets
from symgraph_codegen.backends.llvm import jit
from symgraph_codegen.backends.llvm.linker import Linker
from symgraph_codegen.backends.llvm.matmul.base import MatmulBackend, Version, self_test
from symgraph_codegen.ir.loops import MAX_LEVELS
from symgraph_codegen.runtime.cache import DiskCache


class Builtin(MatmulBackend):
    name, oldest = "tile", (20,)

    def __init__(self) -> None:
        self._passed: set[Any] = set()

    def verify(self, linker: Linker, imports: Sequence[str]) -> None:
        """Test each microkernel when it is first linked, so that a program with no matmul pays nothing."""
        for routine in (name for name in imports if name.startswith(("matmul.", "contract."))):
            _, dtype, width, _ = routine.split(".")
            packer = next(name for name in imports if name.startswith(f"pack.{dtype}.{width}."))
            if (routine, linker.target) not in self._passed:
                self._require_version(self._load())
                _try(dtype, packer, linker.routine(routine), linker.routine(packer))
                self._passed.add((routine, linker.target))

    def _load(self) -> Version:
        return tuple(jit.llvm_version())

    def _self_test(self) -> None:
        linker = Linker(targets.host(), DiskCache(None, 0))
        for dtype, size in (("float32", 4), ("float64", 8)):
            width = linker.target.vector_bytes // size
            linker.prepare(names := [f"matmul.{dtype}.{width}.8", f"pack.{dtype}.{width}.rows"])
            self.verify(linker, names)

    def _details(self) -> str:
        return f"generated for {8 * targets.host().vector_bytes}-bit vectors by LLVM {self._load()[0]}"


def _try(dtype: str, packer: str, kernel_address: Any, packer_address: Any) -> None:
    def multiply(*matrices: Any) -> None:
        (rows, columns), depth = matrices[0].shape, len(matrices[2])
        words = [word for x in matrices for word in (x.ctypes.data, *(s // x.itemsize for s in x.strides))]
        # A microkernel that takes outer levels gets ones for them, and any other ignores those.
        words = [rows, columns, depth, *words, packer_address, 0, 0, *[1] * 5 * (MAX_LEVELS - 1)]
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(kernel_address)(*words)

    self_test("the built-in microkernel", dtype, "F" if packer.endswith("columns") else "C", multiply)


BUILTIN = Builtin()
