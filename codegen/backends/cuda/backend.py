"""mode="cuda": a program as launches on a GPU, with its state kept there between calls."""

from functools import partial

from symgraph_codegen.backends.cuda import machine
from symgraph_codegen.backends.cuda.devices import device
from symgraph_codegen.backends.cuda.module import DIALECT, CudaModule
from symgraph_codegen.backends.cuda.schedule import PASSES
from symgraph_codegen.backends.interface import Bindings, Compilation, Compiler, Executable
from symgraph_codegen.backends.python.executable import PythonExecutable
from symgraph_codegen.backends.python.module import Module, load
from symgraph_codegen.ir.expr import Expr
from symgraph_codegen.passes.base import Context
from symgraph_codegen.passes.schedule import Schedule, schedule
from symgraph_codegen.target import Target


class CudaBackend(Compiler[Module]):
    name, can_profile, outlines, has_microkernel = "cuda", False, True, False

    def __init__(self) -> None:
        self.memory = self.device = device()

    def is_native(self, target: Target, expr: Expr) -> bool:
        return DIALECT.is_native(expr)

    def schedule(self, compilation: Compilation[Module]) -> Schedule:
        return schedule(compilation.program, Context(machine.TARGET, compilation.supplied), PASSES)

    def emit(self, compilation: Compilation[Module]) -> Module:
        return CudaModule(compilation, machine.gpu_heuristics(machine.TARGET).threads)

    def load(self, compilation: Compilation[Module], bindings: Bindings) -> Executable:
        from symgraph_codegen.backends.cuda.library import DeviceKernel  # needs what `device` has checked for

        namespace = load(compilation.code.source, compilation.code.objects)
        kernels = [x for x in namespace.values() if isinstance(x, DeviceKernel)]
        with self.device.current():
            self.device.load(compilation.code.source, kernels, bindings.cache)
        return PythonExecutable(compilation, bindings, namespace, partial(self.device.assembly, kernels))
