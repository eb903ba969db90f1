"""Preparing a step of `scan`: work on the items of a sequence alone is done for all of them before the loop.

This happens as the loop is built, so that its gradient gains too.
"""

from collections.abc import Sequence
from itertools import takewhile

from symgraph.graph.traversal import rebuild, substitute, toposort
from symgraph.graph.variable import Batched, Variable
from symgraph.ops.base import added
from symgraph.ops.bodies import dependents, gains_from_batching
from symgraph.ops.indexing import Gather
from symgraph.ops.inference import inputs_read, is_size_arithmetic
from symgraph.ops.reductions import Dot
from symgraph.ops.scalar import Log, Log1p, Neg
from symgraph.ops.views import Concatenate, Shape, sizes_of
from symgraph.rewrites.commuting import through_copies
from symgraph.rewrites.engine import Phase, apply_rules
from symgraph.rewrites.stability import past_one
from symgraph.transforms.batching import Batching


def hoist_from_step(
    steps: Variable,
    step: Variable,
    items: dict[Variable, Variable],
    carries: Sequence[Variable],
    results: Sequence[Variable],
    may_stop: bool,
) -> tuple[dict[Variable, Variable], list[Variable]]:
    """The sequences, with new ones for the hoisted work, and the step's results in terms of those."""
    sources, items = [step, *items, *carries], dict(items)
    # Work that a branch or an early stop would skip must stay in the step: it may be an index out of bounds.
    if not may_stop and not any(x.op and x.op.is_lazy for x in dependents(toposort(results), sources)):
        results = _with_joins_split(steps, sources, items, results)
        results = _with_batched_work(steps, sources, items, results)
    order = toposort(results)
    varying = dependents(order, [*sources, *items])
    outer = set(order) - varying

    def stabilised(old: Variable, new: Variable) -> Variable:
        is_logarithm = old in varying and new.op in (Log, Log1p)
        return (is_logarithm and _logarithm_taken_outside(new, items, outer)) or new

    return items, rebuild(results, stabilised)


def _with_joins_split(
    steps: Variable, sources: Sequence[Variable], items: dict[Variable, Variable], results: Sequence[Variable]
) -> list[Variable]:
    """concatenate([x, h]) @ w = x @ w[:n] + h @ w[n:]. If `x` reads no carry, its product can be hoisted."""
    order = toposort(results)
    if not any(isinstance(x.op, Concatenate) for x in order):
        return list(results)
    varying, of_items = dependents(order, sources), set(items)
    for x in order:
        if x not in varying or x.op is None or not x.op.folds or x.op.sets_sizes:
            continue
        has_one_shape = varying.isdisjoint(x.op.size_operands(x.inputs))
        if has_one_shape and all(y in of_items or y not in varying for y in x.inputs):
            of_items.add(x)

    def split(old: Variable, new: Variable) -> Variable:
        if not (
            isinstance(old.op, Dot)
            and old in varying
            and old.dtype != "float16"  # which is rounded only once
            and gains_from_batching(old, lambda y: y not in varying)
        ):
            return new
        position = int(old.inputs[1] in varying)
        joined, matrix = old.inputs[position], old.inputs[1 - position]
        if joined.op != Concatenate(joined.ndim - 1) or joined in of_items:
            return new
        first, last = (
            list(takewhile(of_items.__contains__, xs)) for xs in (joined.inputs, joined.inputs[::-1])
        )
        if not (first or last):
            return new
        leaves = {x: Batched(whole, True) for x, whole in items.items()}
        length = added([sizes_of(x.value)[-1] for x in Batching(steps).run(leaves, first or last)])
        count, cut = (len(first), length) if first else (-len(last), sizes_of(matrix)[position] - length)
        pieces, terms = new.inputs[position].inputs, []
        for xs, rows in [(pieces[:count], slice(cut)), (pieces[count:], slice(cut, None))]:
            x = joined.op(*xs) if len(xs) > 1 else xs[0]
            terms.append(old.op(matrix[:, rows], x) if position else old.op(x, matrix[rows]))
        return added(terms)

    return rebuild(results, split)


def _with_batched_work(
    steps: Variable, sources: Sequence[Variable], items: dict[Variable, Variable], results: Sequence[Variable]
) -> list[Variable]:
    """`results`, reading new `items` in place of the work that is better done for all the steps at once.

    That is work which reads no carry, and applies a shared matrix. It is stored for every step, and sizes are
    not known yet. So it may have no more axes than what it is computed from, only one layer of a deep step is
    hoisted, and a product that the step only reduces, such as a block of a kernel matrix, stays in the step.
    """
    order = toposort(results)
    varying, unreduced = dependents(order, sources), _unreduced(order, results)
    ranks = {x: _long_axes(x) for x in items}  # of the variables that may be batched
    lengths: set[Variable] = set()  # sizes that come from those, and so are the same in every step
    hoisted: list[Variable] = []

    def is_shared(x: Variable) -> bool:
        return x not in varying or x in lengths

    for x in order:
        if x.op is None or x not in varying or not all(y in ranks or is_shared(y) for y in x.inputs):
            continue
        mapped = [y for y in x.inputs if y in ranks]
        if isinstance(x.op, Shape) or (is_size_arithmetic(x) and not mapped):
            lengths.add(x)
        elif mapped and x.op.folds and ranks.keys().isdisjoint(x.op.size_operands(x.inputs)):
            is_lookup = isinstance(x.op, Gather) and is_shared(x.inputs[0]) and x.inputs[0].ndim > 1
            if _long_axes(x) > max(ranks[y] for y in mapped) + is_lookup:
                continue
            if is_lookup or gains_from_batching(x, is_shared):
                hoisted += [x] if is_lookup or x in unreduced else []
            elif x.op.is_costly or any(y.op and y.op.is_costly for y in mapped):
                continue
            ranks[x] = _long_axes(x)
    if not hoisted:
        return list(results)
    leaves = {x: Batched(whole, True) for x, whole in items.items()}
    stand_ins = {x: x.type(x.name) for x in hoisted}
    batches = Batching(steps).run(leaves, hoisted)
    items |= {stand_ins[x]: batch.value for x, batch in zip(hoisted, batches, strict=True)}
    return substitute(results, stand_ins)


def _unreduced(order: Sequence[Variable], results: Sequence[Variable]) -> set[Variable]:
    """The variables that reach a result of the step with all their axes, and through no costly op."""
    found = set(results)
    for x in reversed(order):
        if x in found and x.op and not x.op.is_costly:
            found.update(y for y in inputs_read(x) if _long_axes(y) <= _long_axes(x))
    return found


def _long_axes(x: Variable) -> int:
    return sum(size != 1 for size in x.type.shape)


def _logarithm_taken_outside(
    out: Variable, items: dict[Variable, Variable], outer: set[Variable]
) -> Variable | None:
    """Hoist the log of a value from before the loop, such as a softmax, if that gives a stable form."""
    term = out.inputs[0] if out.op is Log1p else past_one(out.inputs[0])
    negates = term is not None and term.op is Neg

    def logarithm(x: Variable) -> Variable:
        return Log(x) if term is None else Log1p(-x if negates else x)

    def outside(x: Variable) -> Variable | None:
        whole = items.get(x, x if x in outer else None)
        if whole is None or apply_rules(result := logarithm(whole), [Phase.STABILIZE]) is None:
            return None
        if whole is x:
            return result
        items[item := x.type()] = result
        return item

    source = out.inputs[0] if term is None else term.inputs[0] if negates else term
    return through_copies(source, outside, logarithm)
