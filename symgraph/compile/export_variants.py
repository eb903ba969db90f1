"""The variants of a function that is to be exported.

The JIT compiles again when a call breaks a guard, and exported code cannot. So it has the variant that the
JIT would make for the examples, which is the fastest, and after that, variants that assume less of the sizes.
"""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from symgraph.compile import variant as variants
from symgraph.compile.backends import backend_for
from symgraph.compile.function import Function
from symgraph.compile.native import NativeProgram
from symgraph.compile.runtime_sizes import RuntimeSizes, indicator_of
from symgraph.configuration import config
from symgraph.graph.composite import Composite
from symgraph.graph.shared import converted_for
from symgraph.graph.sizes import PLAIN, UNKNOWN, Dim, Operand
from symgraph.graph.traversal import leaves, toposort
from symgraph.graph.variable import Apply, Array, Op, Variable
from symgraph.ops.base import as_size
from symgraph.ops.custom_scalar import ScalarCall
from symgraph.ops.fourier import Transform
from symgraph.ops.host import HostOp
from symgraph.ops.inference import infer
from symgraph.ops.sparsity.op import FindPattern
from symgraph.ops.special import ONLY_IN_SCIPY
from symgraph.ops.views import Iota
from symgraph_codegen import target
from symgraph_codegen.backends.interface import Compilation
from symgraph_codegen.backends.llvm.backend import LlvmBackend
from symgraph_codegen.backends.llvm.standalone.interface import Input, Interface, Shared, Variant
from symgraph_codegen.ir.sizes import MAX_ELEMENTS, Atom, Poly, Size, maximum, symbols_in
from symgraph_codegen.runtime.lock import compiling
from symgraph_codegen.runtime.routines import has_fft_loops


class _ExportedSizes(RuntimeSizes):
    """Messages are written before any call, so they show no size that a call gives.

    A general variant takes no shortcut that needs a guard, and does not assume the sign of an integer input.
    """

    def show(self, size: Dim) -> str:
        return str(size) if isinstance(size, int) else "?"

    def present(self, size: Size) -> Any:
        return super().present(size) if self.hints or isinstance(size, int) else UNKNOWN

    def surely_at_most(self, a: Dim, b: Dim) -> bool:
        return not (self.is_general and not isinstance(b - a, int)) and super().surely_at_most(a, b)

    def indicator(self, a: Dim, b: Dim) -> Dim:
        return indicator_of(a, b) if self._has_open_sign(b - a) else super().indicator(a, b)

    def select(self, indicator: Dim, a: Dim, b: Dim) -> Dim:
        if self._has_open_sign(indicator) and not self.is_runtime(indicator, a, b):
            return b + indicator * (a - b)
        return super().select(indicator, a, b)

    def _is_one(self, length: Dim) -> Dim:
        """One guard admits every length but 1. Two comparisons would keep to the example's side of it."""
        is_given = self.is_general and isinstance(length, Poly) and not self.is_runtime(length)
        if is_given and self.present(length) != 1 and self.at_most(1, maximum(length - 1, 1 - length)):
            return 0
        return super()._is_one(length)

    def _is_natural_atom(self, atom: Atom) -> bool:
        return not (self.is_general and atom in self.integers) and super()._is_natural_atom(atom)

    def _has_open_sign(self, size: Dim) -> bool:
        return self.is_general and isinstance(size, Poly) and not self.integers.isdisjoint(symbols_in([size]))


def describe(
    f: Function, name: str, examples: Sequence[Any], bounds: Mapping[Any, Any], spare_bytes: int
) -> Interface:
    program = _native_program(f)
    args, kwargs = f._packing.arguments(examples, {}) if f._packing else (tuple(examples), {})
    arrays, names = [np.asarray(x) for x in f._arguments(args, kwargs)], _output_names(f)
    inputs = [
        Input(
            option.name or option.variable.name,
            array,
            [axis for axis in range(x.ndim) if (x, axis) in program.declared],
        )
        for x, option, array in zip(program.definition.inputs, f._inputs, arrays, strict=True)
    ]
    lowerer = _Lowerer(program, inputs, names, bounds)
    first = lowerer.lower(arrays, is_general=False)
    general = list(lowerer.general_variants(arrays)) if first.conditions else [first]
    # The first variant is of use only if it assumes more than the one after it.
    if set(first.conditions) <= set(general[0].conditions):
        general[0] = first
    shared = [Shared(x.name, converted_for(x, x.get_value())) for x in program.shared]
    return Interface(
        name, inputs, names, shared, list(dict.fromkeys([first, *general])), general, spare_bytes
    )


def _native_program(f: Function) -> NativeProgram:
    """The function's rewritten graph, which it does not have in the NumPy mode."""
    if not isinstance(program := f._program, NativeProgram):
        with config.change_flags(flush_denormals=f._flushes):
            compiled = Function(f._definition, f._inputs, "list", "llvm", None, nan_guard=f._nan_guard)
        program = compiled._program
    assert isinstance(program, NativeProgram)
    return program


def _output_names(f: Function) -> list[str | None]:
    """The key of each output, or its variable's name. A sparse matrix is an output for each of its parts."""
    packing, updated = f._packing, [f._inputs[position] for position in f._updated]
    outputs = (
        packing.outputs if packing else f._definition.outputs[: len(f._definition.outputs) - len(updated)]
    )
    layout = packing.layout if packing else f._layout
    labels = layout if isinstance(layout, list) else [getattr(x, "name", None) for x in outputs]
    names: list[str | None] = []
    for x, label in zip(outputs, labels, strict=True):
        if isinstance(x, Composite):
            names += [f"{label or 'sparse'}.{part}" for part in x.returned_names]
        else:
            names.append(label)
    return [*names, *(f"next {x.name or x.variable.name or 'value of an input'}" for x in updated)]


def _refuse_python(nodes: Sequence[Apply]) -> None:
    for node in nodes:
        if needed := _runtime_of(node.op):
            name = "the pattern of a sparse derivative" if isinstance(node.op, FindPattern) else node.op
            raise NotImplementedError(
                f"cannot export {name}, which needs {needed}\n  built at {node.origin.with_source()}"
            )


def _runtime_of(op: Op) -> str | None:
    """What the op calls that exported code lacks."""
    if isinstance(op, Transform) and has_fft_loops():
        return None
    if isinstance(op, FindPattern):
        return "Python when it depends on a symbolic axis or on an input's values"
    return "Python" if isinstance(op, HostOp | ScalarCall) else "SciPy" if op in ONLY_IN_SCIPY else None


class _Lowerer:
    def __init__(
        self, program: NativeProgram, inputs: list[Input], names: list[str | None], bounds: Mapping[Any, Any]
    ) -> None:
        self.program, self.inputs, self.variables = program, inputs, program.definition.inputs
        self.bounds = {k: bound for key, bound in bounds.items() for k in _output_positions(key, names)}

    def general_variants(self, arrays: Sequence[Array]) -> Iterator[Variant]:
        """One that broadcasts as the examples do. If they broadcast a symbolic axis, one that does not."""
        yield (general := self.lower(arrays, is_general=True))
        stages = dict(zip(self.variables, general.compilation.signature.arguments, strict=True))
        free = [(x, k) for x, k in self.program.declared if x.type.shape[k] is None]
        pinned = {(x, k) for x, k in free if stages[x].shape[k] == 1}
        # The axes that were 1 must match some other length: of an input, a shared variable or a constant.
        shapes = [x.shape for x in (*arrays, *(y.storage.array for y in self.program.shared))]
        shapes += [x.type.shape for x in leaves(self.program.definition.results)]
        lengths = {n for shape in shapes for n in shape if n and n > 1}
        for length in sorted(lengths) if pinned else ():
            stretched = [
                np.broadcast_to(array, [length if (x, k) in pinned else n for k, n in enumerate(array.shape)])
                for x, array in zip(self.variables, arrays, strict=True)
            ]
            with suppress(ValueError, IndexError, TypeError, MemoryError):  # the axes need another length
                yield self.lower(stretched, is_general=True)
                return

    def lower(self, arrays: Sequence[Array], is_general: bool) -> Variant:
        program, host = self.program, target.host()
        given = {x: Operand.of(array) for x, array in zip(self.variables, arrays, strict=True)}
        # The caller may write to the state, so a shared integer that gives a size is read as data.
        given |= {x: Operand(x.storage.array.shape) for x in program.shared}
        # An error from this inference shows the examples' sizes.
        infer(toposort(program.definition.results), given, PLAIN)
        with compiling():
            lowered = variants.lower_variant(
                program.definition, program.optimized, given, program.declared, {}, is_general,
                host.heuristics, _ExportedSizes,
            )  # fmt: skip
            _refuse_python(lowered.computed)
            self._refuse_resizing(lowered)
            capacities = [
                self._capacity(lowered, position) for position in range(len(lowered.program.outputs))
            ]
            lowered.sizes.hints.clear()
            messages = [_without_source(str(failure(UNKNOWN))) for failure in lowered.failures]  # type: ignore[arg-type]
            options = program.options._replace(profile=False, check_memory=False)
            backend = backend_for("llvm")
            assert isinstance(backend, LlvmBackend)
            compilation = Compilation(backend, lowered.program, lowered.signature, options, host)
        return Variant(compilation, self.inputs, lowered.constants, messages, capacities)

    def _refuse_resizing(self, lowered: variants.Variant) -> None:
        for x, cell in zip(self.program.shared, lowered.signature.cells, strict=True):
            if cell in lowered.signature.resized:
                raise ValueError(
                    f"cannot export an update that may change the shape of {x}, since the state has a fixed "
                    f"layout\n  built at {self.program.definition.updates[x].origin.with_source()}"
                )

    def _capacity(self, lowered: variants.Variant, position: int) -> tuple[Size, ...]:
        """The output's shape, with the user's bound for each length that the program sets."""
        shape, output = lowered.program.outputs[position].shape, self.program.definition.outputs[position]
        if not lowered.sizes.is_runtime(*shape):
            return shape
        if position not in self.bounds:
            raise ValueError(
                f"the size of output {position}, {output}, depends on the data, so the caller cannot know "
                f"how much room it needs: pass bounds={{{position}: its greatest length}}"
                f"\n  built at {output.origin.with_source()}"
            )
        bound = self.bounds[position]
        limits = bound if isinstance(bound, tuple | list) else [bound] * output.ndim
        if len(limits) != output.ndim:
            raise ValueError(f"output {position} has {output.ndim} axes, but its bound has {len(limits)}")
        return tuple(
            self._limit(lowered, limits[axis], position) if lowered.sizes.is_runtime(size) else size
            for axis, size in enumerate(shape)
        )

    def _limit(self, lowered: variants.Variant, bound: Any, position: int) -> Size:
        if not isinstance(bound, Variable):
            if bound is None or not 0 <= operator.index(bound) <= MAX_ELEMENTS:
                raise ValueError(f"a length of output {position} cannot have the bound {bound}")
            return operator.index(bound)
        signature, sizes = lowered.signature, _ExportedSizes(True, lowered.sizes.heuristics)
        sizes.hints = lowered.sizes.hints
        supplied = zip(
            [*self.variables, *self.program.shared], [*signature.arguments, *signature.cells], strict=True
        )
        given = {x: Operand(signature.array_type(stage)[1]) for x, stage in supplied}
        positions = Iota()(as_size(bound))  # inference finds only the integers that some shape needs
        (limit,) = infer(toposort([positions]), given, sizes)[positions].shape
        if not symbols_in([limit]) <= set(signature.symbols):
            raise ValueError(f"the bound of output {position} must follow from the shapes of the inputs")
        return limit  # type: ignore[no-any-return]


def _output_positions(key: Any, names: Sequence[str | None]) -> list[int]:
    """The name of a sparse matrix stands for all its parts."""
    if isinstance(key, str):
        found = [k for k, name in enumerate(names) if name and f"{name}.".startswith(f"{key}.")]
    else:
        found = [k for k in range(len(names)) if k == key]
    if not found:
        raise ValueError(f"bounds has the key {key!r}, which is not the position or the name of an output")
    return found


def _without_source(message: str) -> str:
    """The message with its file and line number. The text of that line does not belong in a binary."""
    return re.sub(r"(\n  built at [^\n]*?:\d+):  [^\n]*\Z", r"\1", message)
