"""From a program of stages to a Python callable."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from codegen import target as targets
from codegen.ir import interning, loops, printer
from codegen.ir.stages import Program, Signature
from codegen.llvm import cpython
from codegen.llvm.builder import Module
from codegen.llvm.entry import emit_entry
from codegen.runtime import jit
from codegen.runtime.host import host_dispatcher
from codegen.runtime.linker import link
from codegen.schedule.plan import Schedule, schedule


@contextmanager
def compiling() -> Iterator[None]:
    """Stages must be built and compiled inside this block."""
    with jit.COMPILE_LOCK, interning.compilation():
        yield


@dataclass(frozen=True)
class Executable:
    entry: Callable[..., Any]  # see codegen.llvm.entry for what it returns
    bound: list[Any]
    program: Program
    schedule: Schedule
    source: str
    target: targets.Target

    @property
    def kernels(self) -> int:
        return sum(isinstance(statement, loops.Kernel) for statement in loops.walk(self.schedule.loops.body))

    @property
    def scratch_bytes(self) -> int:
        return 0 if self.bound[0] is None else int(self.bound[0].nbytes)

    def sections(self) -> Mapping[str, str]:
        placements = (
            f"{stage.name} ({stage.origin}): {reason}" for stage, reason in self.schedule.reasons.items()
        )
        return {
            "stages": printer.format_stages(self.program),
            "placements": "\n".join(placements),
            "loops": printer.format_loops(self.schedule.loops.body),
            "source": self.source,
        }

    def assembly(self) -> str:
        return jit.assembly(self.source, self.target)


def build(
    program: Program, signature: Signature, cells: list[list[Any]], single_output: bool, flush_denormals: bool
) -> Executable:
    """`cells` has an [array, is lent] pair for each of the signature's cells, then for each constant."""
    target = targets.host()
    supplied = [*signature.arguments, *signature.cells, *signature.constants]
    plan = schedule(program, supplied, target, flush_denormals)
    module = Module(target)
    emit_entry(module, program, signature, plan.loops, single_output)
    library = link(module, ["entry"])
    bound = [None, *cells, host_dispatcher(plan.loops), library]
    return Executable(
        cpython.builtin_function(library["entry"], bound), bound, program, plan, str(module), target
    )
