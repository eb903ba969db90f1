"""One variant of a function: its graph, specialised to a call's sizes and lowered to stages."""

from collections.abc import Mapping, Set

from symgraph.compile import rules  # noqa: F401  (registers them)
from symgraph.compile.definition import Definition
from symgraph.compile.lowering import Failure, Lowering, dtype_of, stage_shape
from symgraph.compile.patterns import with_constant_patterns
from symgraph.compile.program import Axis
from symgraph.compile.runtime_sizes import RuntimeSizes
from symgraph.compile.settling import settled
from symgraph.compile.size_classes import assign_size_classes
from symgraph.compile.sized import rewrite_for_sizes
from symgraph.graph.sizes import UNKNOWN, Dims, Operand
from symgraph.graph.traversal import toposort
from symgraph.graph.variable import COMPLEX, Apply, Array, Variable
from symgraph.ops.inference import infer, size_nodes
from symgraph.ops.scan import Scan
from symgraph.rewrites import optimize
from symgraph_codegen.backends.interface import FailedCheck
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.sizes import LARGE, Size, Symbol, estimate, volume
from symgraph_codegen.ir.stages import Program, Signature, Stage, distinct
from symgraph_codegen.records import record
from symgraph_codegen.runtime.lock import compiling

_LARGEST_SYMBOL = 1 << 40  # so that no guard overflows; a larger integer is compiled as a literal


@record
class Variant:
    program: Program
    signature: Signature
    constants: list[Array]  # the arrays for `signature.constants`
    failures: list[Failure]
    sizes: RuntimeSizes
    computed: list[Apply]  # the nodes that the program computes

    def error(self, check: FailedCheck) -> Exception:
        """The exception for a failed check, with the sizes of the call that failed it."""
        sizes = self.sizes
        with compiling():
            sizes.hints.update(check.sizes.items())
            sizes.hints.update({x: sizes.present(sizes.canonical(x)) for x in sizes.solved})
            return self.failures[check.number](check.value)


def lower_variant(
    original: Definition,
    rewritten: Definition,
    given: Mapping[Variable, Operand],
    varying: Mapping[Axis, int | None],
    longest: Mapping[Axis, int],
    is_general: bool,
    heuristics: Heuristics,
    kind_of_sizes: type[RuntimeSizes] = RuntimeSizes,
) -> Variant:
    """Specialise a function to the sizes in `given`, and lower it. Call this inside `compiling`.

    `given` has the inputs, then the shared variables. The axes in `varying` become symbols, each with its
    usual length or None. `longest` has the greatest length so far of each axis that was seen to change.
    """
    # Rewrites rely on a length that is in a variable's type, so no call may have another.
    varying = {(x, axis): usual for (x, axis), usual in varying.items() if x.type.shape[axis] is None}
    # The first few variants give up a size that has changed, in return for unrolled loops over the few
    # coordinates of many points, or for a pattern that needs no Python.
    if not is_general:
        fields = {axis for axis in longest if _is_few_fields(given[axis[0]].shape, axis[1], heuristics)}
        varying = {axis: usual for axis, usual in varying.items() if axis not in fields}
        longest = {axis: length for axis, length in longest.items() if axis not in fields}
    symbolic = varying if is_general else varying.keys() - longest.keys()
    written = original.results
    original, literal = with_constant_patterns(original, given, symbolic)
    varying = {axis: usual for axis, usual in varying.items() if axis not in literal}
    sizes, symbols = kind_of_sizes(is_general, heuristics), dict[Axis | Variable, Symbol]()
    orders = toposort(original.results), toposort(rewritten.results)
    integers = size_nodes(orders[0]) | size_nodes(orders[1])

    def size_of(source: Axis | Variable, value: int) -> Size:
        if source in varying or (source in integers and abs(value) <= _LARGEST_SYMBOL):
            symbols[source] = sizes.symbol(f"n{len(symbols)}", value)
        if source in integers and source in symbols:
            sizes.integers.add(symbols[source])
            sizes.at_most(-_LARGEST_SYMBOL, symbols[source])
            sizes.at_most(symbols[source], _LARGEST_SYMBOL)
        return symbols.get(source, value)

    leaves = {
        x: Operand(
            tuple(size_of((x, axis), length) for axis, length in enumerate(shape)),
            size_of(x, value) if x in integers and value is not UNKNOWN else UNKNOWN,
        )
        for x, (shape, value, _) in given.items()
    }
    simpler = settled(original.results, leaves, sizes)
    if any(new is not old for new, old in zip(simpler, written, strict=True)):
        rewritten = original.with_results(optimize(simpler))
        orders = toposort(simpler), toposort(rewritten.results)
    # The graph as it was written goes first, since a rewrite may have deleted a node with a requirement.
    as_written = infer(orders[0], leaves, sizes.for_body())
    sizes.solve()
    lengths = {axis: sizes.canonical(symbols[axis]) for axis in varying}
    free = set(lengths.values()) - {lengths[axis] for axis, usual in varying.items() if usual}
    classified = assign_size_classes(as_written, free, sizes) if free else set()
    for x, (shape, value, _) in leaves.items():
        leaves[x] = Operand(
            tuple(map(sizes.canonical, shape)), value if value is UNKNOWN else sizes.canonical(value)
        )
    _mark_short_axes(leaves, classified, sizes)
    for (x, axis), usual in varying.items():
        if usual and isinstance(length := leaves[x].shape[axis], Symbol):
            length.typical = usual
    cells = [*(None for _ in rewritten.outputs), *rewritten.updates]
    respelled, operands = rewrite_for_sizes(rewritten.results, cells, leaves, sizes)
    rewritten = rewritten.with_results(respelled)
    _mark_batch(longest, leaves, operands, heuristics)
    supplied = {
        x: Stage(x.name or f"input_{n}", dtype_of(x), stage_shape(x, leaves[x].shape))
        for n, x in enumerate(leaves)
    }
    lowering = Lowering(operands, sizes, dict(supplied), [])
    results = distinct(lowering.lower(rewritten.results))
    program, resized = _program(rewritten, results, lowering)
    exposed = [*supplied.items(), *zip(rewritten.results, results, strict=True)]
    signature = Signature(
        arguments=[supplied[x] for x in rewritten.inputs],
        cells=list(supplied.values())[len(rewritten.inputs) :],
        constants=list(lowering.constants),
        values={supplied[x]: value for x, (_, value, _) in leaves.items() if value is not UNKNOWN},
        guards=list(sizes.guards),
        extents=list(sizes.extents),
        resized=resized,
        complex=[stage for x, stage in exposed if x.dtype in COMPLEX],
    )
    constants = list(lowering.constants.values())
    return Variant(program, signature, constants, lowering.failures, sizes, lowering.computed)


def _is_few_fields(shape: Dims, axis: int, heuristics: Heuristics) -> bool:
    """Whether the axis and those after it are short, in an array with many rows."""
    has_many_rows = estimate(volume(shape[:axis])) >= heuristics.min_rows_to_unroll
    return has_many_rows and all(estimate(size) <= heuristics.max_unrolled_length for size in shape[axis:])


def _mark_short_axes(
    leaves: Mapping[Variable, Operand], classified: Set[Symbol], sizes: RuntimeSizes
) -> None:
    """A symbol is assumed large, except for one that is only a last axis: the d of n points."""
    heuristics = sizes.heuristics
    long = {size for shape, *_ in leaves.values() for size in shape[:-1]} | classified
    for shape, *_ in leaves.values():
        last = shape[-1] if len(shape) > 1 else None
        if isinstance(last, Symbol) and last not in long:
            is_short = sizes.surely_at_most(last, heuristics.short_axis)
            last.typical = heuristics.typical_short_axis if is_short else heuristics.typical_last_axis


def _mark_batch(
    longest: Mapping[Axis, int],
    leaves: Mapping[Variable, Operand],
    operands: Mapping[Variable, Operand],
    heuristics: Heuristics,
) -> None:
    """Plan for a batch like those seen, if storing every value would take little memory for each item."""
    shapes = {x.shape for x in operands.values() if not all(isinstance(size, int) for size in x.shape)}
    has_hidden_values = any(isinstance(x.op, Scan) for x in operands)
    if has_hidden_values or any(
        estimate(volume(shape)) > heuristics.max_batch_item * LARGE for shape in shapes
    ):
        return
    for (x, axis), length in longest.items():
        if isinstance(size := leaves[x].shape[axis], Symbol) and size.typical == LARGE:
            size.typical = min(max(1 << length.bit_length(), heuristics.min_planned_batch), LARGE)


def _program(definition: Definition, results: list[Stage], lowering: Lowering) -> tuple[Program, list[Stage]]:
    """The program, and the cells whose new values have another shape and so are allocated as outputs."""
    program, resized = Program(results[: len(definition.outputs)], checks=lowering.checks), []
    for variable, value in zip(definition.updates, results[len(definition.outputs) :], strict=True):
        cell = lowering.stages[variable]
        if all(lowering.sizes.equal(a, b) for a, b in zip(cell.shape, value.shape, strict=True)):
            program.updates[cell] = value
        else:
            program.outputs.append(value)
            resized.append(cell)
    return program, resized
