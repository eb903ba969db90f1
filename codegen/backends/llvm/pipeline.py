"""Handing work to LLVM as early as it is known, so that other cores compile while Python goes on."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from symgraph_codegen.backends.llvm import jit
from symgraph_codegen.backends.llvm.builder import Module
from symgraph_codegen.backends.llvm.linker import RUNTIME, Linker
from symgraph_codegen.backends.llvm.microkernel import microkernel_name
from symgraph_codegen.backends.llvm.packing import packer_name
from symgraph_codegen.backends.llvm.sorting import sorter_name
from symgraph_codegen.backends.llvm.triangles import triangle_finder_name
from symgraph_codegen.ir import loops
from symgraph_codegen.target import Target


class Pipeline:
    """One program on its way to machine code."""

    def __init__(self, linker: Linker, target: Target, threads: int) -> None:
        self.linker, self.target, self.threads = linker, target, threads
        self.translations: list[jit.Translation] = []
        self.waiting: list[str] = []  # the functions that are complete, and that LLVM has not been given
        self.started: set[str] = set()

    def scheduled(self, body: Sequence[loops.Statement]) -> None:
        """Start on the shared routines that these statements call."""
        self.linker.prepare([name for x in loops.walk(body) for name in self._routines_of(x)])

    def _routines_of(self, statement: loops.Statement) -> Iterator[str]:
        match statement:
            case loops.Matmul(microkernel=microkernel):
                yield microkernel_name(statement)
                if not statement.is_packed:
                    yield packer_name(microkernel.columns, statement.right)
                if statement.may_be_triangular:
                    yield triangle_finder_name(microkernel.dtype)
            case loops.Pack():
                yield packer_name(statement.width, statement.source)
            case loops.Transpose():
                yield f"transpose.{statement.result.buffer.dtype}"
            case loops.Sort():
                yield sorter_name(statement)
            case loops.NativeCall(routine) if routine.startswith("conv."):
                from symgraph_codegen.backends.llvm.convolution import routines_of

                yield from routines_of(routine, self.target)

    def emitted(self, module: Module, names: Sequence[str]) -> None:
        """Keep two small modules on each other core. A large one could end long after all the rest."""
        self.waiting += names
        if jit.running_translations() >= 2 * (self.threads - 1):
            return
        for count, values in enumerate(accumulate(module.functions[x].count for x in self.waiting), 1):
            if values >= self.target.heuristics.min_early_values:
                self._start(module, self.waiting[:count], 1)
                del self.waiting[:count]
                return

    def _start(self, module: Module, names: Sequence[str], most: int) -> None:
        self.started.update(names)
        self.translations += [jit.Translation(piece, self.target) for piece in module.pieces(most, names)]

    def finish(self, module: Module) -> list[bytes]:
        """The objects of the whole module. The shared routines are linked while LLVM works on the rest."""
        self._start(module, [name for name in module.functions if name not in self.started], self.threads)
        self.linker.addresses([*module.imports, *RUNTIME])
        return [x.result() for x in self.translations]
