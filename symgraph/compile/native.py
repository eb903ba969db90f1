"""The compiled modes: choosing, or compiling, the variant that fits a call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symgraph.compile.definition import Definition
from symgraph.compile.gpu import require_gpu_for
from symgraph.compile.limits import check_size
from symgraph.compile.program import Axis, Program, Stats
from symgraph.compile.resources import disk_cache
from symgraph.configuration import config
from symgraph.graph.shared import SharedVariable, converted_for
from symgraph.graph.sizes import Operand
from symgraph.graph.storage import Storage, aligned_copy, is_on_gpu
from symgraph.graph.traversal import leaves
from symgraph.graph.variable import Array, Variable
from symgraph.rewrites import optimize
from symgraph_codegen import target
from symgraph_codegen.backends.interface import Bindings, Compilation, Compiler, Executable, first_that_fits
from symgraph_codegen.options import Options
from symgraph_codegen.runtime.lock import COMPILE_LOCK, collector_paused, compiling

MAX_VARIANTS = 64  # past this, the oldest is dropped
_MAX_ATTEMPTS = 200  # of one call to find a variant that fits


class NativeProgram(Program):
    is_optimized = True

    def __init__(
        self,
        backend: Compiler[Any],
        definition: Definition,
        single_output: bool,
        varying: dict[Axis, int | None],
        profile: bool,
    ) -> None:
        check_size(definition)
        self.backend, self.single_output, self.declared = backend, single_output, varying
        self.options = Options(config.flush_denormals, config.parallel_work, profile, config.check_memory)
        self.definition = definition
        self.optimized = self.definition.with_results(optimize(self.definition.results))
        self.rewritten = self.optimized.results
        if not backend.memory.is_host:
            require_gpu_for(backend.name, self.rewritten)
        used = leaves([*self.definition.results, *definition.updates])
        self.shared = [x for x in used if isinstance(x, SharedVariable)]
        self.first_seen: dict[Axis, int] = {}
        self.longest: dict[Axis, int] = {}  # of the axes that were seen to change
        self.variants: list[Executable] = []  # oldest first: those are the most specialised, and so fastest
        self.compilations = 0

    @property
    def fast_entry(self) -> Callable[..., Any]:
        variants = self.variants
        return variants[0].entry if len(variants) == 1 else self.backend.dispatcher(variants)

    @property
    def executables(self) -> list[Executable]:
        return self.variants

    @property
    def stats(self) -> Stats:
        if not self.variants:
            return Stats()
        newest = self.variants[-1]
        return Stats(self.compilations, newest.kernels, newest.spare.nbytes, newest.host_calls)

    def run(self, arguments: Sequence[Array]) -> Any:
        compiled_for = None
        # Other threads may compile variants, or change the shapes of shared variables, between attempts.
        for _ in range(_MAX_ATTEMPTS):
            known = self.variants
            if (result := first_that_fits([x.entry for x in known], *arguments)) is not None:
                return result
            with COMPILE_LOCK, collector_paused():
                if self._repair_storage(arguments) or self.variants is not known:
                    continue
                arrays = self._arrays(arguments)
                sizes = [Operand.of(array) for array in arrays.values()]
                if compiled_for != (sizes, self.compilations):
                    self._compile(arrays)
                    compiled_for = sizes, self.compilations
        raise RuntimeError("no code fits this call: a size overflows int64")

    def _arrays(self, arguments: Sequence[Array]) -> dict[Variable, Array]:
        given = dict(zip(self.definition.inputs, arguments, strict=True))
        return given | {variable: variable.storage.array for variable in self.shared}

    def _compile(self, arrays: dict[Variable, Array]) -> None:
        for x, array in arrays.items():
            for axis, length in enumerate(array.shape):
                first = self.first_seen.setdefault((x, axis), length)
                if first != length and (x, axis) not in self.declared:
                    self.longest[x, axis] = max(first, length, self.longest.get((x, axis), 0))
        machine = target.host()
        if not self.backend.has_microkernel:
            machine = machine.tuned(convolves_by_procedures=False)
        cache = disk_cache()
        self.backend.prepare(machine, cache)
        from symgraph.compile.variant import lower_variant  # only now, so that the back end works meanwhile

        with compiling():
            variant = lower_variant(
                self.definition,
                self.optimized,
                {x: Operand.of(array) for x, array in arrays.items()},
                dict.fromkeys(self.longest) | self.declared,
                self.longest,
                self.compilations >= machine.heuristics.variants_before_general,
                machine.heuristics,
            )
            compilation = Compilation(self.backend, variant.program, variant.signature, self.options, machine)
            storages = [*(x.storage for x in self.shared), *map(Storage, variant.constants)]
            bindings = Bindings(storages, self.single_output, variant.error, cache)
            executable = self.backend.load(compilation, bindings)
        self.variants = [*self.variants[1 - MAX_VARIANTS :], executable]
        self.compilations += 1

    def _repair_storage(self, arguments: Sequence[Array]) -> bool:
        """Copy each shared array that this back end's code cannot use as it is. True if there was any."""
        repaired = False
        for variable in self.shared:
            array, is_lent = variable.storage.array, variable.storage.is_lent
            if is_on_gpu(array) and self.backend.memory.is_host:
                variable.storage.replace(array, aligned_copy(np.asarray(array)))
                repaired = True
            elif is_lent and not is_on_gpu(array):
                held = [other.storage.array for other in self.shared if other is not variable]
                others = [x for x in (*arguments, *held) if not is_on_gpu(x)]
                unwritable = not array.flags.writeable or any(np.may_share_memory(array, x) for x in others)
                altered = (
                    array.ndim != variable.ndim
                    or array.dtype != variable.dtype
                    or not array.flags.c_contiguous
                )
                if altered or (unwritable and variable in self.definition.updates):
                    variable.storage.replace(array, aligned_copy(converted_for(variable, array)))
                    repaired = True
        return repaired
