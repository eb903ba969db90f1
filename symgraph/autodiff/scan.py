"""The gradient of a loop is a loop that runs the other way."""

from collections.abc import Callable, Mapping, Set
from typing import Any

from symgraph.graph.traversal import substitute, toposort
from symgraph.graph.variable import FLOATS, Variable, constant
from symgraph.ops import scalar
from symgraph.ops.base import added_by_key
from symgraph.ops.control import Body, Scan
from symgraph.ops.convolution import Conv
from symgraph.ops.indexing import Slice
from symgraph.ops.loops import Loop, placeholder
from symgraph.ops.reductions import Dot
from symgraph.ops.views import DimShuffle, filled_like, reshape, sizes_of
from symgraph.rewrites.sparse import plus_sparse

_KEPT = (Dot, Conv)  # the forward loop stores these results; the backward one recomputes the rest


def scan_gradient(
    cotangents: Mapping[Variable, Variable],
    wanted: Set[Variable],
    is_masked: bool,
    backpropagate: Callable[..., Any],
) -> list[tuple[Variable, Variable]]:
    """Given the cotangents of some results of one loop, those of its wanted inputs."""
    first = next(iter(cotangents))
    assert isinstance(first.op, Scan)
    body, (steps, *values) = first.op.body, first.inputs
    outer = dict(zip(body.placeholders, values, strict=True))
    sequences = {x: outer[x] for x in body.sequences}
    seeds, adjoints, starts = _seeds(body, steps, cotangents, sequences)
    targets = [*adjoints, *(x for x in (*body.sequences, *body.invariants) if outer[x] in wanted)]
    found = backpropagate(seeds, targets, is_masked=is_masked)

    def history(value: Variable) -> Variable:
        return Scan(body, "history", value).apply(first.inputs)

    # The backward loop carries each carry's cotangent, and a running total for each invariant.
    carries = {
        adjoint: (starts.get(x) or filled_like(0, outer[x]), found.get(x) or filled_like(0, adjoint))
        for x, adjoint in adjoints.items()
    }
    owners, outputs, factors = list(adjoints), [found[x] for x in body.sequences if x in found], []
    for x in (x for x in body.invariants if x in found):
        total = updated = placeholder(x)
        for term in _terms(found[x]):
            if pair := _outer_product(term):
                factors.append((x, *pair))
            else:
                updated = plus_sparse(updated, term) or updated + term
        if updated is not total:
            carries[total] = filled_like(0, outer[x]), updated
            owners.append(x)
    kept = {node: placeholder(node) for node in body.order if isinstance(node.op, _KEPT)}
    sequences |= {x: history(x) for x in body.carries} | {item: history(node) for node, item in kept.items()}
    outputs += [factor for _, *pair in factors for factor in pair]

    skipped = scalar.Maximum(steps - body.gradient_steps, 0) if body.gradient_steps is not None else None
    swaps = kept | {x: outer[x] for x in body.invariants}
    if skipped is not None:
        sequences = {x: items[skipped:] for x, items in sequences.items()}
        steps, swaps = steps - skipped, swaps | {body.step: body.step + skipped}
    results = substitute([*(update for _, update in carries.values()), *outputs], swaps)
    carries = {x: (start, update) for (x, (start, _)), update in zip(carries.items(), results, strict=False)}
    outputs = results[len(carries) :]
    outside = set(toposort(first.inputs)) if any(x.op and x.op.is_lazy for x in body.order) else set()
    loop = Loop(
        steps,
        body.step,
        sequences,
        carries,
        outputs,
        (),
        lambda x: x not in outside,
        reverse=not body.reverse,
    )
    histories = iter([sequences.get(x) or stack for x, stack in zip(outputs, loop.histories(), strict=True)])

    parts = []
    for x, final in zip(owners, loop.finals(), strict=True):
        is_cut = skipped is not None and x in adjoints
        parts.append((outer[x], scalar.Switch(scalar.Eq(skipped, 0), final, 0) if is_cut else final))
    for x in (x for x in body.sequences if x in found):
        part = next(histories)
        if skipped is not None:
            tail = Slice(0, open_stop=True)
            part = tail.pad(part, tail(outer[x], skipped, constant(0), constant(1)))
        parts.append((outer[x], part))
    return parts + [
        (outer[x], Dot()(_rows(next(histories)).T, _rows(next(histories)))) for x, _, _ in factors
    ]


def _seeds(
    body: Body, steps: Variable, cotangents: Mapping[Variable, Variable], sequences: dict[Variable, Variable]
) -> tuple[dict[Variable, Variable], dict[Variable, Variable], dict[Variable, Variable]]:
    """The cotangents within a step; the placeholder of each carry's; and those of the final carries."""
    adjoints = {carry: placeholder(carry) for carry in body.carries if carry.dtype in FLOATS}
    terms = [
        (update, adjoints[x]) for x, update in zip(body.carries, body.updates, strict=True) if x in adjoints
    ]
    starts = []
    for node, g in cotangents.items():
        assert isinstance(node.op, Scan)
        value = node.op.value
        if node.op.kind == "final":
            starts.append((value, g))
        elif node.op.kind == "last":
            terms.append((value, scalar.Switch(scalar.Eq(body.step, 0 if body.reverse else steps - 1), g, 0)))
        else:
            terms.append((value, placeholder(g, item=True)))
            sequences[terms[-1][1]] = g
    return added_by_key(terms), adjoints, added_by_key(starts)


def _terms(total: Variable) -> list[Variable]:
    """The addends of a cotangent. Each has the shape of the whole, since `backpropagate` made the sum."""
    terms = []
    while total.op is scalar.Add and total.__dict__.get("_accumulates"):
        total, term = total.inputs
        terms.append(term)
    return [total, *terms]


def _outer_product(term: Variable) -> tuple[Variable, Variable] | None:
    """x and g, if `term` is x.T @ g. Summed over the steps, that is one large product after the loop."""
    match term:
        case Variable(op=Dot(), inputs=[Variable(op=DimShuffle(order=(1, 0)), inputs=[x]), g]) if g.ndim == 2:
            return x, g
    return None


def _rows(history: Variable) -> Variable:
    steps, rows, columns = sizes_of(history)
    return reshape(history, [steps * rows, columns])
