"""Simplifications that always pay: inline views, unroll short reductions, factor out broadcasts, and DCE."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from symgraph_codegen.dtypes import BOOL, FLOAT64, INT64
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import Expr, Rewriter, const, fma, postorder, select, value_of
from symgraph_codegen.ir.sizes import Call, Index, Size, atoms, estimate, free_in, indices, volume
from symgraph_codegen.ir.stages import Stage, elementwise, identity, inline, is_view, loops_of
from symgraph_codegen.passes.base import each_body
from symgraph_codegen.passes.cost import cost, is_short, long_loops
from symgraph_codegen.passes.dataflow import Dataflow
from symgraph_codegen.target import Target

_PATTERN_COST = 32
_REGISTERS_PER_DIMENSION = 4  # the two coordinates, their difference, and an accumulator


@each_body
def simplify(flow: Dataflow, target: Target) -> Dataflow:
    definitions: dict[Stage, Stage] = {}
    binders, most = flow.body.program.binders, max(flow.most_unrolled, _most_unrolled(flow, target))

    def through_view(load: Expr) -> Expr:
        source = definitions[load.source]
        # Divisions within divisions would grow without bound along a chain of reshapes.
        nests_divisions = source.body is not None and divides(load) and divides(source.body)
        return inline(source, load) if _is_free(source) and not nests_divisions else load

    inline_views = Rewriter(on_load=through_view)
    for stage, definition in flow.definitions.items():
        if binders:
            # Wait for each run-time size directly, since a load that implies the wait may be folded away.
            waits = [binders[x] for x in sorted(stage.symbols & binders.keys(), key=lambda x: x.serial)]
            definition = replace(definition, after=tuple(dict.fromkeys([*definition.after, *waits])))
        if definition.body is not None:
            views = [x for load in definition.loads if (x := definitions[load.source]).after and _is_free(x)]
            definition = _unrolled(with_inlined(definition, inline_views, views), most, target)
            if _is_pattern(definition):
                definition = _if_uniform(definition, target.heuristics)
            elif _is_broadcast(definition):
                core, definition = _split_broadcast(definition, stage.when)
                definitions[core] = core
        definitions[stage] = definition
    return replace(flow, definitions=definitions, most_unrolled=most)


def _most_unrolled(flow: Dataflow, target: Target) -> int:
    """As many dimensions as the registers hold, since streaming is faster for more.

    A value that is sliced or scattered cannot be streamed. More are then unrolled, so that it is not stored.
    """
    heuristics = target.heuristics
    for definition in flow.definitions.values():
        for load in (x for x in definition.loads if x.source.body is not None and len(x.at) > 1):
            pairs = zip(load.at, load.source.shape, strict=True)
            long = [(at, size) for at, size in pairs if not is_short(size, heuristics)]
            is_whole = all(isinstance(at, Index) and at.extent == size for at, size in long)
            if len(long) > 1 and (definition.base or not is_whole):
                return heuristics.short_loop
    return min(target.registers // _REGISTERS_PER_DIMENSION, heuristics.short_loop)


@each_body
def eliminate_dead_stages(flow: Dataflow, target: Target) -> Dataflow:
    live = set(flow.required)
    for stage, definition in reversed(list(flow.definitions.items())):
        if stage in live:
            live.update(definition.sources())
    return replace(flow, definitions={x: y for x, y in flow.definitions.items() if x in live})


def with_inlined(stage: Stage, rewrite: Rewriter, inlined: Iterable[Stage]) -> Stage:
    """`stage` after `rewrite` has inlined these definitions. It then waits for whatever they waited for."""
    assert stage.body is not None
    after = tuple(dict.fromkeys([*stage.after, *(x for source in inlined for x in source.after)]))
    return replace(stage, body=rewrite(stage.body), at=rewrite.sizes(stage.at), after=after)


def unrollings(loops: Sequence[Index]) -> Iterator[dict[Index, Size]]:
    """Every assignment of values to these literal loops."""
    extents = [range(loop.extent) for loop in loops if isinstance(loop.extent, int)]
    return (dict(zip(loops, values, strict=True)) for values in itertools.product(*extents))


def combined(combine: str, values: Sequence[Expr]) -> Expr:
    """The unrolled reduction of `values`. Like any accumulator, a float sum uses fused multiply-adds."""
    result = values[0]
    for value in values[1:]:
        fuses = combine == "add" and value.op == "mul" and value.is_float
        result = fma(value.args[0], value.args[1], result) if fuses else result.apply(combine, value)
    return result


def divides(load: Expr) -> bool:
    """Whether a position is a quotient of indices, as when a reshape merges axes."""
    return any(isinstance(atom, Call) and atom.free for position in load.at for atom in atoms(position))


def reduced_loops(stage: Stage) -> list[Index]:
    kept = frozenset().union(*map(free_in, stage.at))
    return [loop for loop in stage.loops if loop not in kept]


def _unrolled(stage: Stage, most: int, target: Target) -> Stage:
    """A reduction over a few elements becomes elementwise work, and an empty stage becomes a constant."""
    assert stage.body is not None
    if 0 in stage.shape:
        return elementwise(stage.name, stage.shape, const(0, stage.dtype), after=stage.after)
    if stage.combine is None or stage.base or stage.fold:
        return stage
    reduced = reduced_loops(stage)
    count = volume(loop.extent for loop in reduced)
    kept = dict(zip(loops_of(stage.at), loops_of(indices(stage.shape)), strict=True))
    if stage.body.free.isdisjoint(reduced) and (total := _of_equal_terms(stage, count)):
        return elementwise(stage.name, stage.shape, Rewriter(kept)(total), stage.origin, stage.after)
    heuristics = target.heuristics
    limit = heuristics.unrolled_reduction
    if len(long_loops(stage.loops, heuristics)) >= 2:
        is_matmul = stage.body.op == "mul" and stage.body.args[0].free != stage.body.args[1].free
        limit = heuristics.short_loop if is_matmul else most
    elif long_loops(stage.loops, heuristics) and _stack_loops(stage):
        limit = max(limit, heuristics.short_loop)
    if target.vectorizes and target.vector_bytes == 64 and _fits_registers(stage, target):
        limit = target.registers // 2
    if not isinstance(count, int) or count > limit:
        return stage
    terms = [Rewriter(kept | values)(stage.body) for values in unrollings(reduced)] if count else []
    body = combined(stage.combine, terms) if terms else identity(stage.combine, stage.dtype)
    return elementwise(stage.name, stage.shape, body, stage.origin, stage.after)


def _stack_loops(stage: Stage) -> frozenset[Index]:
    """If it multiplies two stacks of matrices, the loops along which neither operand is shared."""
    assert stage.body is not None
    if stage.body.op != "mul" or stage.combine != "add":
        return frozenset()
    left, right = (x.free.difference(reduced_loops(stage)) for x in stage.body.args)
    return left & right if left - right and right - left else frozenset()


def _fits_registers(stage: Stage, target: Target) -> bool:
    """Whether it is a long stack of products, whose right matrix has at most a row for every two registers.

    A matrix with a short side is left out. Its vectors would be mostly empty, or would be used too few times.
    """
    stack, most = _stack_loops(stage), target.registers // 2
    sides = [x.extent for x in stage.loops if x not in stack]
    return any(estimate(x.extent) > most for x in stack) and all(
        isinstance(side, int) and target.heuristics.short_loop < side <= most for side in sides
    )


def _is_pattern(stage: Stage) -> bool:
    """Whether it is a simple mask that depends only on positions, as that of a slice does."""
    if stage.dtype != BOOL or stage.body is None or stage.combine or stage.keeps_layout or stage.loads:
        return False
    return (
        all(x.dtype in (BOOL, INT64) for x in postorder([stage.body])) and cost([stage.body]) <= _PATTERN_COST
    )


def _is_free(stage: Stage) -> bool:
    return is_view(stage) or _is_pattern(stage)


def _if_uniform(pattern: Stage, heuristics: Heuristics) -> Stage:
    """A constant, if the pattern has few positions and one value at all of them."""
    assert pattern.body is not None
    loops = [loop for loop in pattern.loops if loop in pattern.body.free]
    count = volume(loop.extent for loop in loops)
    if not isinstance(count, int) or count > heuristics.max_unrolled_copies:
        return pattern
    values = {Rewriter(position)(pattern.body) for position in unrollings(loops)}
    return replace(pattern, body=values.pop()) if len(values) == 1 else pattern


def _of_equal_terms(stage: Stage, count: Size) -> Expr | None:
    """A sum or an extreme of `count` copies of the body needs no loop."""
    term, terms = stage.body, value_of(count)
    assert term is not None and stage.combine is not None
    if count == 1 or term.dtype != stage.dtype or stage.combine not in ("add", "maximum", "minimum"):
        return None
    if stage.combine == "add":
        if term.dtype != FLOAT64:
            return None
        term = term * terms.cast(FLOAT64) + 0
    is_positive = isinstance(count, int) and count > 0
    return term if is_positive else select(terms > 0, term, identity(stage.combine, stage.dtype))


def _is_broadcast(stage: Stage) -> bool:
    """Whether the stage repeats a computation along loops that its body ignores."""
    assert stage.body is not None
    return len(stage.body.free) < len(stage.loops) and not (
        stage.combine or stage.keeps_layout or is_view(stage)
    )


def _split_broadcast(stage: Stage, when: Stage | None) -> tuple[Stage, Stage]:
    """A smaller stage that does the computation, and a view that broadcasts it."""
    assert stage.body is not None
    used = [loop for loop in stage.loops if loop in stage.body.free]
    shape = [loop.extent for loop in used]
    body = Rewriter(dict(zip(used, indices(shape), strict=True)))(stage.body)
    core = replace(elementwise(stage.name, shape, body, stage.origin, stage.after), when=when)
    return core, elementwise(f"{stage.name}'", stage.shape, core.load(used), stage.origin, stage.after)
