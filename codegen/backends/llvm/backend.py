"""mode="llvm": machine code behind the C ABI, kept in the disk cache and called through the CPython wrapper.

A hit in the cache skips the scheduler and the emitter, so those are imported only when they are needed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from symgraph_codegen.backends.interface import Bindings, Compilation, Compiler, Executable
from symgraph_codegen.backends.llvm import cpython, jit
from symgraph_codegen.backends.llvm.builder import Module
from symgraph_codegen.backends.llvm.linker import RUNTIME, Linker, ObjectCode
from symgraph_codegen.backends.llvm.matmul.builtin import BUILTIN
from symgraph_codegen.backends.llvm.threads import POOL, ThreadSettings
from symgraph_codegen.backends.llvm.wrapper import Dispatcher, Linked, Wrapper
from symgraph_codegen.ir.expr import Expr
from symgraph_codegen.ir.fingerprint import Fingerprint
from symgraph_codegen.runtime.cache import DiskCache
from symgraph_codegen.runtime.lock import COMPILE_LOCK, compiling
from symgraph_codegen.runtime.memory import HOST_MEMORY, Memory, Spare, keep_freed_pages
from symgraph_codegen.target import Target

if TYPE_CHECKING:
    from symgraph_codegen.backends.llvm.callback import Callback
    from symgraph_codegen.backends.llvm.pipeline import Pipeline
    from symgraph_codegen.passes.schedule import Schedule


class LlvmBackend(Compiler[Module]):
    name, can_profile, outlines, has_microkernel = "llvm", True, False, True
    memory: Memory = HOST_MEMORY

    def __init__(self, threads: ThreadSettings, blas_table: int = 0) -> None:
        """`blas_table` is the address of a BLAS back end's table, or 0 for the built-in microkernel."""
        self.threads, self.blas_table = threads, blas_table
        self.pipeline: Pipeline | None = None  # while `load` compiles a program

    def is_native(self, target: Target, expr: Expr) -> bool:
        from symgraph_codegen.backends.llvm.scalar import is_native

        return is_native(target, expr)

    def prepare(self, target: Target, cache: DiskCache) -> None:
        cpython.object_addresses()  # an unsupported interpreter is refused before any work is done
        Linker(target, cache).prepare(RUNTIME)

    def schedule(self, compilation: Compilation[Module]) -> "Schedule":
        from symgraph_codegen.passes.base import Context
        from symgraph_codegen.passes.schedule import PASSES, schedule

        options = compilation.options
        target = replace(compilation.target, has_blas=bool(self.blas_table))
        target = target.tuned(parallel_work=options.parallel_work)
        on_kernels = self.pipeline.scheduled if self.pipeline else None
        shares_memory = not options.check_memory
        context = Context(target, compilation.supplied, options.flush_denormals, shares_memory, on_kernels)
        return schedule(compilation.program, context, PASSES)

    def emit(self, compilation: Compilation[Module]) -> Module:
        from symgraph_codegen.backends.llvm.program import emit_module

        target = replace(compilation.target, has_blas=bool(self.blas_table))
        return emit_module(compilation, target, self.pipeline.emitted if self.pipeline else None)

    def load(self, compilation: Compilation[Module], bindings: Bindings) -> Executable:
        return LlvmExecutable(self, compilation, bindings)

    def dispatcher(self, variants: Sequence[Executable]) -> Callable[..., Any]:
        """In Python, trying one variant would take as long as a small step."""
        ours = cast(Sequence[LlvmExecutable], variants)
        owner = Dispatcher([x.wrapper for x in ours])
        return cpython.builtin_function(ours[0].dispatch_address, owner.method, owner)


class _Binary(NamedTuple):
    """An entry of the disk cache. Python's functions and symbols are positions in the fingerprint."""

    objects: list[bytes]
    imports: list[str]
    host_calls: list[tuple[int, list[tuple[str, int]]]]
    bound: list[int | None]
    is_sized: list[bool]
    size_count: int
    blocks: int
    kernels: int
    is_parallel: bool


def _compile(compilation: Compilation[Module], linker: Linker, fingerprint: Fingerprint) -> _Binary:
    from symgraph_codegen.backends.llvm.pipeline import Pipeline
    from symgraph_codegen.ir import loops

    backend = cast(LlvmBackend, compilation.backend)
    backend.pipeline = pipeline = Pipeline(linker, compilation.target, POOL.threads)
    try:
        tree, sizing, module = compilation.tree, compilation.sizing, compilation.code
    finally:
        backend.pipeline = None
    objects, statements = pipeline.finish(module), list(loops.walk(tree.body))
    kernels = [x for x in statements if isinstance(x, loops.Kernel)]
    functions = {id(x): position for position, x in enumerate(fingerprint.functions)}
    symbols = {x: position for position, x in enumerate(fingerprint.symbols)}
    return _Binary(
        objects=objects,
        imports=module.imports,
        host_calls=[
            (functions[id(x.function)], [(buffer.dtype.name, len(shape)) for buffer, _, shape in x.arrays])
            for x in statements
            if isinstance(x, loops.Call)
        ],
        bound=[symbols.get(x) for x in sizing.bound],
        is_sized=[shape is not None for shape in sizing.shapes],
        size_count=len(sizing.table),
        blocks=1 + len(sizing.blocks) if tree.slots or sizing.blocks else 0,
        kernels=len(kernels),
        is_parallel=any(x.chunks != 1 for x in kernels),
    )


class LlvmExecutable(Executable):
    def __init__(self, backend: LlvmBackend, compilation: Compilation[Module], bindings: Bindings) -> None:
        POOL.follow(backend.threads)  # the process may have been pinned to other cores meanwhile
        self.compilation = replace(compilation)  # without the loop tree and the source, which are large
        options, target, cache = compilation.options, compilation.target, bindings.cache
        linker, fingerprint = Linker(target, cache), Fingerprint(compilation.signature, compilation.program)
        key = jit.cache_key(f"{options}{bool(backend.blas_table)}{fingerprint.text}", target)
        # Guard pages need the loop tree that the code was made from, and the cache does not keep that.
        if not options.check_memory and (cached := cache.get(key)):
            binary = _Binary(*cached)
        else:
            cache.put(key, tuple(binary := _compile(compilation, linker, fingerprint)))
        self.kernels, self.host_calls, self.spare = binary.kernels, len(binary.host_calls), Spare(self)
        if options.profile:
            from symgraph_codegen.backends.llvm.timing import describe, timed_parts

            self.timed = [describe(part) for part in timed_parts(compilation.tree.body)]
        self.times = np.zeros((len(self.timed), 2), np.int64)
        known = {"kernel_times": self.times.ctypes.data, "blas_table": backend.blas_table}
        if "scipy_blas_table" in binary.imports:
            from symgraph_codegen.backends.llvm.matmul.blas import scipy_table_address

            known["scipy_blas_table"] = scipy_table_address()
        library = linker.link(ObjectCode(binary.objects, binary.imports), ["compute_sizes", "program"], known)
        BUILTIN.verify(linker, binary.imports)
        if binary.is_parallel:
            POOL.start(linker.routine("pool_worker"))
        linked = Linked(
            library,
            self.times,
            [(fingerprint.functions[position], types) for position, types in binary.host_calls],
            [None if position is None else fingerprint.symbols[position] for position in binary.bound],
            binary.is_sized,
            binary.size_count,
            binary.blocks,
        )
        self.wrapper = wrapper = Wrapper(compilation, bindings, linked, self.spare, backend.threads)
        self._entry = cpython.builtin_function(linker.routine("entry"), wrapper.method, wrapper)
        self.dispatch_address = linker.routine("dispatch")
        keep_freed_pages()

    @property
    def entry(self) -> Callable[..., Any]:
        return self._entry

    def callback(self, name: str, arguments: Sequence[Any]) -> "Callback":
        """This program, with these arguments after its first, as one of the C functions in `callback.py`."""
        from symgraph_codegen.backends.llvm.callback import Callback

        with COMPILE_LOCK:
            linker = Linker(self.compilation.target, self.wrapper.bindings.cache)
            return Callback(linker.routine, name, self.wrapper, self.compilation.signature, arguments)

    @cached_property
    def _sections(self) -> dict[str, str]:
        with compiling(self.compilation.interned):
            return replace(self.compilation).sections()

    def sections(self) -> Mapping[str, str]:
        return self._sections

    def assembly(self) -> str:
        return jit.assembly(self._sections["source"], self.compilation.target)
