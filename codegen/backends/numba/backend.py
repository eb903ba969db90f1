"""mode="numba": the loop tree as Python with scalar loops, whose kernels numba compiles."""

from dataclasses import replace
from functools import partial
from typing import Any

from symgraph_codegen.backends.interface import Bindings, Compilation, Compiler, Executable
from symgraph_codegen.backends.numba.schedule import PASSES
from symgraph_codegen.backends.python.executable import PythonExecutable
from symgraph_codegen.backends.python.module import Module, load
from symgraph_codegen.backends.python.scalar import Dialect
from symgraph_codegen.ir.expr import Expr
from symgraph_codegen.passes.base import Context
from symgraph_codegen.passes.schedule import Schedule, schedule
from symgraph_codegen.runtime.memory import HOST_MEMORY, Memory
from symgraph_codegen.target import Target

DIALECT = Dialect("symgraph_codegen.backends.numba.library", {"pow": "{} ** {}"})


class NumbaBackend(Compiler[Module]):
    name, can_profile, outlines, has_microkernel = "numba", False, True, False
    memory: Memory = HOST_MEMORY

    def is_native(self, target: Target, expr: Expr) -> bool:
        return DIALECT.is_native(expr)

    def schedule(self, compilation: Compilation[Module]) -> Schedule:
        target = replace(compilation.target, vectorizes=False).tuned(
            max_matmul_levels=1, min_packed_elements=1 << 62, parallel_work=compilation.options.parallel_work
        )
        return schedule(compilation.program, Context(target, compilation.supplied), PASSES)

    def emit(self, compilation: Compilation[Module]) -> Module:
        return Module(compilation, DIALECT)

    def load(self, compilation: Compilation[Module], bindings: Bindings) -> Executable:
        namespace = load(compilation.code.source, compilation.code.objects)
        return PythonExecutable(compilation, bindings, namespace, partial(_assembly, namespace))


def _assembly(namespace: dict[str, Any]) -> str:
    kernels = [x for x in namespace.values() if getattr(x, "signatures", None)]
    return "\n".join(text for x in kernels for text in x.inspect_asm().values())
