"""Merging two reductions of one value into a reduction over a tuple, where the second waits for the first.

The pairs are an extreme and its position, a maximum and a sum of exps, and a mean and a sum of squares. For
the sums, two passes are simpler vector code, and stay unless the second misses the cache or repeats work.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from symgraph_codegen.dtypes import FLOAT16, INT32, INT64, DType
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.combiners import COMBINERS, value_from_bits
from symgraph_codegen.ir.expr import Expr, Rewriter, equal, loads_in, make, select, value_of
from symgraph_codegen.ir.sizes import flatten, indices, volume
from symgraph_codegen.ir.stages import Fold, Stage, elementwise, inline, loops_of
from symgraph_codegen.passes.base import Context, PerBody, each_body
from symgraph_codegen.passes.cost import cost, elements, long_loops
from symgraph_codegen.passes.dataflow import Dataflow
from symgraph_codegen.passes.placement import find_expanding, in_memory_order
from symgraph_codegen.passes.simplify import eliminate_dead_stages, reduced_loops, simplify
from symgraph_codegen.target import Target

_DEEPEST_SEARCH = 4  # elementwise stages between the first reduction and the second


class _Pair(NamedTuple):
    first: Stage
    combine: str
    element: tuple[Expr, ...]
    dtype: DType  # of the fold's results
    results: Callable[..., tuple[Expr, Expr]]  # both reductions, given those results


def merge_reductions(flows: PerBody[Dataflow], context: Context) -> PerBody[Dataflow]:
    merged = _merge_pairs(flows, context)
    if all(new is old for new, old in zip(merged, flows, strict=True)):
        return flows
    return find_expanding(eliminate_dead_stages(simplify(merged, context), context), context)


@each_body
def _merge_pairs(flow: Dataflow, target: Target) -> Dataflow:
    folds: dict[Stage, Stage] = {}  # for each first reduction, the fold that now gives it
    changed: dict[Stage, Stage] = {}
    for stage, second in flow.definitions.items():
        if second.combine is None or second.base or second.fold or stage in flow.expanding:
            continue
        matcher = _Matcher(flow, second)
        pair = matcher.position_of_extreme() or matcher.sum_of_exps() or matcher.sum_of_squares()
        if not pair or pair.first in changed or not _is_worthwhile(pair, flow, target.heuristics):
            continue
        first, combiner = flow.definitions[pair.first], COMBINERS[pair.combine]
        loops = in_memory_order(first, {}, target.heuristics)
        if [loop for loop in loops if loop not in first.at] != reduced_loops(first):
            continue  # a fold takes its elements in order, which here is across memory
        count = len(combiner.finish(combiner.start(pair.element), pair.dtype))
        fold = folds[pair.first] = replace(
            first,
            name=f"{first.name}_and_{second.name}",
            dtype=pair.dtype,
            shape=(count, *first.shape),
            loops=loops,
            at=(0, *first.at),
            body=make("tuple", pair.dtype, pair.element),
            combine=pair.combine,
            fold=Fold(),
        )
        values = pair.results(*(fold.load((n, *first.at)) for n in range(count)))
        rename = Rewriter(dict(zip(loops_of(first.at), loops_of(indices(first.shape)), strict=True)))
        for old, value, waits in zip((pair.first, stage), values, (first.after, matcher.after), strict=True):
            new = elementwise(old.name, old.shape, rename(value), old.origin, tuple(waits))
            changed[old] = replace(new, when=old.when)
    if not changed:
        return flow
    definitions = {}
    for stage, definition in flow.definitions.items():
        if stage in folds:
            definitions[folds[stage]] = folds[stage]
        definitions[stage] = changed.get(stage, definition)
    return replace(flow, definitions=definitions)


class _Matcher:
    """Recognises the second reduction of a pair, through the elementwise stages that it reads."""

    def __init__(self, flow: Dataflow, second: Stage) -> None:
        assert second.body is not None
        self.flow, self.second, self.reduced = flow, second, reduced_loops(second)
        self.after = dict.fromkeys(second.after)
        self.term = self._opened(second.body)

    def _opened(self, expr: Expr) -> Expr:
        """A load of an elementwise stage as that stage's body."""
        definition = self.flow.definitions[expr.source] if expr.op == "load" and not expr.args else None
        if not definition or definition.body is None or definition.combine:
            return expr
        if definition.when not in (None, self.second.when):
            return expr
        self.after |= dict.fromkeys(definition.after)
        return inline(definition, expr)

    def _first(self, centre: Expr, x: Expr, *combines: str) -> Stage | None:
        """A reduction of `x` over the same loops, from which `centre` is computed."""
        second, loads = self.second, loads_in([centre])
        if not centre.free.isdisjoint(self.reduced) or x.dtype == FLOAT16:
            return None
        for _ in range(_DEEPEST_SEARCH):
            for load in loads:
                first = self.flow.definitions[load.source]
                is_alike = (first.body, first.loops, first.at, first.when) == (
                    x,
                    second.loops,
                    second.at,
                    second.when,
                )
                if is_alike and first.combine in combines and not first.base and load.at == first.at:
                    stage: Stage = load.source
                    return stage
            loads = loads_in(map(self._opened, loads))
        return None

    def position_of_extreme(self) -> _Pair | None:
        which, extents = self.second.combine, [loop.extent for loop in self.reduced]
        match self.term:
            case Expr(op="select", args=(Expr(op="or", args=(Expr(op="eq", args=(x, best)), _)), *_)):
                first = self._first(best, x, "maximum", "minimum")
            case _:
                return None
        if first is None or best.source is not first or which not in ("maximum", "minimum"):
            return None
        position, last = value_of(flatten(self.reduced, extents)), volume(extents) - 1
        other = value_of(last if which == "minimum" else 0)
        if self.term is not select(equal(x, best) | x.apply("ne", x), position, other):
            return None
        if isinstance(last, int) and last <= INT32.highest and x.dtype.bits <= INT32.bits:
            position = position.cast(INT32)  # so that it takes no more registers than the value
        combine = f"{which} position of {self.flow.definitions[first].combine}"
        return _Pair(
            first, combine, (x, position), INT64, lambda bits, at: (value_from_bits(bits, x.dtype), at)
        )

    def _centred(self, difference: Expr, combine: str) -> tuple[Stage, Expr, Expr] | None:
        """For a summed term of x - centre: the first reduction, x and the centre."""
        difference = self._opened(difference)
        if self.second.combine != "add" or difference.op != "sub" or not difference.is_float:
            return None
        x, centre = difference.args
        first = self._first(centre, x, combine)
        return None if first is None else (first, x, centre)

    def sum_of_exps(self) -> _Pair | None:
        if self.term.op != "exp" or not (found := self._centred(self.term.args[0], "maximum")):
            return None
        first, x, centre = found

        def results(peak: Expr, total: Expr) -> tuple[Expr, Expr]:
            return peak, select(equal(total, 0), total, total * (peak - centre).apply("exp"))

        return _Pair(first, "softmax", (x,), x.dtype, results)

    def sum_of_squares(self) -> _Pair | None:
        is_square = self.term.op == "mul" and self.term.args[0] is self.term.args[1]
        if not is_square or not (found := self._centred(self.term.args[0], "add")):
            return None
        first, x, centre = found
        count = value_of(volume(loop.extent for loop in self.reduced)).cast(x.dtype)

        def results(total: Expr, origin: Expr, mean: Expr, squares: Expr) -> tuple[Expr, Expr]:
            gap = (origin - centre) + mean
            return total, select(count > 0, squares + count * (gap * gap), 0)

        return _Pair(first, "moments", (x,), x.dtype, results)


def _is_worthwhile(pair: _Pair, flow: Dataflow, heuristics: Heuristics) -> bool:
    first, (x, *position) = flow.definitions[pair.first], pair.element
    reduced, loops = reduced_loops(first), long_loops(in_memory_order(first, {}, heuristics), heuristics)
    length, size = elements(loop.extent for loop in reduced), volume(loop.extent for loop in first.loops)
    if length < heuristics.min_one_pass_length:
        return False
    if position:  # keeping it costs less than a second pass, even in the cache
        return True
    # If so, both passes take one block of rows at a time, and the second finds it in the cache.
    is_blocked = bool(loops) and loops[0] not in reduced and length * x.dtype.itemsize < heuristics.far_bytes
    recomputed = list(_recomputed(x, flow))
    if any(stage.combine for stage in recomputed):  # it is streamed
        return not is_blocked
    saved = sum(cost([stage.body]) for stage in recomputed if stage.body)
    # A symbolic size is often small, where one pass would take twice as long.
    is_far = isinstance(size, int) and size * x.dtype.itemsize >= heuristics.far_bytes
    if is_far and not (recomputed or is_blocked):
        saved = heuristics.far_byte_cost * x.dtype.itemsize
    return saved >= heuristics.one_pass_cost


def _recomputed(x: Expr, flow: Dataflow) -> Iterator[Stage]:
    """The expanding stages that `x` is computed from. Each pass would compute them again."""
    pending, seen = loads_in([x]), set[Stage]()
    while pending:
        stage = pending.pop().source
        if stage in flow.expanding and stage not in seen:
            seen.add(stage)
            yield flow.definitions[stage]
            pending += flow.definitions[stage].loads
