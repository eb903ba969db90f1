"""The registry of back ends, and the program that runs a function's graph on one.

A back end is imported when it is first asked for, which keeps the code generator out of `import symgraph`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from symgraph.compile.definition import Definition
from symgraph.compile.program import Axis, Program
from symgraph.configuration import MODES, THREADS_CHANGED
from symgraph.cores import cores_before_binding, thread_count

if TYPE_CHECKING:
    from symgraph_codegen.backends.interface import Backend


def backend_for(mode: str) -> Backend:
    match mode:
        case "llvm":
            from symgraph_codegen.backends.llvm.preloading import preload_llvm

            preload_llvm()
            from symgraph.compile import providers
            from symgraph_codegen.backends.llvm.backend import LlvmBackend
            from symgraph_codegen.backends.llvm.threads import ThreadSettings

            threads = ThreadSettings(THREADS_CHANGED, thread_count, cores_before_binding)
            return LlvmBackend(threads, providers.choose().provider.table_address)
        case "numba":
            from symgraph_codegen.backends.numba.backend import NumbaBackend

            return NumbaBackend()
        case "cuda":
            from symgraph_codegen.backends.cuda.backend import CudaBackend

            return CudaBackend()
        case "numpy":
            from symgraph.compile.evaluator import NumpyBackend

            return NumpyBackend()
    raise ValueError(f"mode must be one of {MODES}, not {mode!r}")


def program_for(
    backend: Backend,
    definition: Definition,
    single_output: bool,
    varying: dict[Axis, int | None],
    profile: bool,
) -> Program:
    """`varying` has the axes that were declared symbolic, with their usual lengths."""
    from symgraph_codegen.backends.interface import Compiler
    from symgraph_codegen.runtime.lock import collector_paused

    if profile and not backend.can_profile:
        raise ValueError(f'profile=True times native kernels, so it needs mode="llvm", not {backend.name!r}')
    if isinstance(backend, Compiler):
        with collector_paused():
            from symgraph.compile.native import NativeProgram

            return NativeProgram(backend, definition, single_output, varying, profile)
    from symgraph.compile.evaluator import NumpyProgram

    return NumpyProgram(definition, single_output)
