"""The gradient of a loop is a loop that runs the other way."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from symgraph.graph.traversal import substitute, toposort
from symgraph.graph.variable import (
    INEXACT,
    BackwardPass,
    Batched,
    Constant,
    Cotangent,
    TensorType,
    Variable,
    constant,
)
from symgraph.ops import scalar
from symgraph.ops.bodies import Body, close, gains_from_batching, placeholder
from symgraph.ops.branches import eager_part
from symgraph.ops.cotangents import nothing_like, routed, selection_of, summed_by_key
from symgraph.ops.elemwise import selected_where
from symgraph.ops.indexing import Scatter, Slice, is_sparse
from symgraph.ops.inference import inputs_read
from symgraph.ops.views import Broadcast, SpecifyShape, sizes_of

Seed = tuple[str, Variable, Cotangent]  # the kind of a result, its value in the body, and its cotangent


class LoopResults(NamedTuple):
    histories: list[Variable]  # of the body's outputs
    finals: list[Variable]  # of its carries


class ForwardLoop(NamedTuple):
    body: Body
    inputs: Sequence[Variable]
    steps_run: Variable
    histories: Mapping[Variable, Variable]  # of the body's residuals


def scan_vjp(
    forward: ForwardLoop,
    cotangents: Sequence[Seed],
    backward: BackwardPass,
    apply_loop: Callable[[Body, Sequence[Variable]], LoopResults],
) -> list[Cotangent | None]:
    """The cotangent of each input of the loop.

    It differentiates one step, and runs that in a second loop that reads the forward loop's residuals.
    """
    body, steps = forward.body, forward.steps_run
    outer = dict(zip(body.placeholders, forward.inputs[1:], strict=True))
    sequences = {x: outer[x] for x in body.sequences}
    seeds, starts = _seeds(body, steps, cotangents, sequences)
    targets = [x for x in (*body.sequences, *body.invariants) if backward.wants(outer[x])]
    uses = _uses_to_postpone(body, set(targets))
    postponed = [(matrix, y) for matrix, ys in uses.items() for y in ys]
    targets = [*(x for x in targets if x not in uses), *(y for _, y in postponed)]
    adjoints, found = _step_vjp(body, seeds, starts, targets, backward)
    postponed = [(matrix, y) for matrix, y in postponed if y in found]

    # The backward loop carries each carry's cotangent and selection, and a running total for each invariant.
    carries: dict[Variable, tuple[Variable, Variable]] = {}
    for x, adjoint in adjoints.items():
        start, update = starts.get(x) or nothing_like(outer[x]), found.get(x) or nothing_like(adjoint.value)
        carries[adjoint.value] = start.value, update.value
        if adjoint.selected is not None:
            carries[adjoint.selected] = selection_of(start), selection_of(update)
    totals = {x: _placeholder_for(x, found[x].selected is None) for x in body.invariants if x in found}
    for x, total in totals.items():
        start, terms = nothing_like(outer[x]), _terms(found[x])
        carries[total.value] = start.value, _accumulated(total.value, [g.value for g in terms])
        if total.selected is not None:
            selections = [selection_of(g) for g in terms]
            carries[total.selected] = selection_of(start), _accumulated(total.selected, selections)
    stored = {x: placeholder(x) if x.owner else x for x in body.residuals}
    sequences |= {item: forward.histories[x] for x, item in stored.items()}
    items = {x: found[x] for x in body.sequences if x in found}
    stacked = [y for g in items.values() for y in g.parts]
    stacked += [x for matrix, y in postponed for x in (*y.inputs, *found[y].parts) if x is not matrix]

    # The backward loop covers the steps that ran, less the first ones if the gradient is truncated.
    swaps = stored | {x: outer[x] for x in body.invariants}
    skipped = constant(0) if body.gradient_steps is None else scalar.Maximum(steps - body.gradient_steps, 0)
    is_partial = bool(body.stops) or body.gradient_steps is not None
    covered = partial(_between, skipped, steps)
    if is_partial:
        steps, swaps = steps - skipped, swaps | {body.step: body.step + skipped}
        sequences = {x: SpecifyShape((0,))(covered(stack), steps) for x, stack in sequences.items()}
    results = substitute([*(update for _, update in carries.values()), *stacked], swaps)
    carries = {x: (start, update) for (x, (start, _)), update in zip(carries.items(), results, strict=False)}
    outputs = results[len(carries) :]
    outside = set(toposort(forward.inputs)) if any(x.op and x.op.is_lazy for x in body.order) else set()
    loop = apply_loop(
        *close(
            steps, body.step, sequences, carries, outputs, (), lambda x: x not in outside,
            reverse=not body.reverse,
        )
    )  # fmt: skip
    finals = dict(zip(carries, loop.finals, strict=True))
    stacks = [sequences.get(x, stack) for x, stack in zip(outputs, loop.histories, strict=True)]
    histories = dict(zip(stacked, stacks, strict=True))

    parts: list[tuple[Variable, Cotangent]] = []
    for x, adjoint in adjoints.items():
        part = adjoint.mapped(finals.__getitem__)
        parts.append(
            (x, part if body.gradient_steps is None else selected_where(part, scalar.Eq(skipped, 0)))
        )
    for x, g in items.items():
        part = g.mapped(histories.__getitem__)
        parts.append(
            (x, routed(part, partial(Slice(0).pad, sliced=covered(outer[x]))) if is_partial else part)
        )
    parts += [(x, total.mapped(finals.__getitem__)) for x, total in totals.items()]
    for matrix, y in postponed:
        values = {x: outer[x] if x is matrix else histories[x] for x in y.inputs}
        parts.append(
            (matrix, _vjp_of_batch(y, matrix, values, found[y].mapped(histories.__getitem__), backward))
        )
    return [None, *map(summed_by_key(parts).get, body.placeholders)]


def _placeholder_for(x: Variable, is_whole: bool) -> Cotangent:
    """A cotangent of `x` for the backward loop to carry. It has a selection unless all of it is selected."""
    return Cotangent(placeholder(x), None if is_whole else TensorType("bool", shape=x.type.shape)())


def _accumulated(total: Variable, terms: Sequence[Variable]) -> Variable:
    """The sum, or the union of selections. A step that reads one row of a table touches only that row."""
    for term in terms:
        if is_sparse(term):
            total = term.with_inputs([total, *term.inputs[1:]])
        else:
            total = total | term if total.dtype == "bool" else total + term
    return total


def _between(start: Variable, stop: Variable, stack: Variable) -> Variable:
    return Slice(0)(stack, start, stop, constant(1))


def _seeds(
    body: Body, steps: Variable, cotangents: Sequence[Seed], sequences: dict[Variable, Variable]
) -> tuple[list[tuple[Variable, Cotangent]], dict[Variable, Cotangent]]:
    """The cotangents that enter each step from outside the loop, and those of the final carries.

    The cotangent of each history is added to `sequences`, for the backward loop to read a row at a time.
    """

    def item_of(stack: Variable) -> Variable:
        item = placeholder(stack, item=True)
        sequences[item] = stack
        return item

    seeds: list[tuple[Variable, Cotangent]] = []
    starts, carry_of = [], dict(zip(body.updates, body.carries, strict=True))
    for kind, value, g in cotangents:
        if kind == "final":
            starts.append((value, g))
        elif kind == "last":
            seeds.append((value, selected_where(g, scalar.Eq(body.step, 0 if body.reverse else steps - 1))))
        elif value in carry_of and all(parts := [_of_last_step(x, body) for x in _terms(g)]):
            starts += [(carry_of[value], part) for part in parts if part]
        else:
            seeds.append((value, g.mapped(item_of)))
    return seeds, summed_by_key(starts)


def _of_last_step(g: Cotangent, body: Body) -> Cotangent | None:
    """If the cost reads only the last step of a history, the cotangent of that step.

    It can start the backward loop, which then needs no history of zeros, and often no selections.
    """

    def row(stack: Variable) -> Variable | None:
        if not (is_sparse(stack) and stack.op == Scatter(0) and len(stack.inputs) == 3):
            return None
        _, values, index = stack.inputs
        is_last = isinstance(index, Constant) and not index.ndim and index.data == (0 if body.reverse else -1)
        return values if is_last and values.ndim == stack.ndim - 1 else None

    if g.selected is None or (value := row(g.value)) is None or (selected := row(g.selected)) is None:
        return None
    fill = selected.inputs[0] if isinstance(selected.op, Broadcast) else selected
    return Cotangent(value, None if isinstance(fill, Constant) and fill.data.all() else selected)


def _step_vjp(
    body: Body,
    seeds: list[tuple[Variable, Cotangent]],
    starts: Mapping[Variable, Cotangent],
    targets: list[Variable],
    backward: BackwardPass,
) -> tuple[dict[Variable, Cotangent], dict[Variable, Cotangent]]:
    """Placeholders for the cotangent of each carry after a step, and the cotangents before it."""
    updates = {x: update for x, update in zip(body.carries, body.updates, strict=True) if x.dtype in INEXACT}
    # A carry that is wholly selected at the end, and stays so in each step, need not carry its selection.
    whole = {x for x, g in starts.items() if g.selected is None}
    while True:
        adjoints = {x: _placeholder_for(x, x in whole) for x in updates}
        terms = summed_by_key([*((updates[x], g) for x, g in adjoints.items()), *seeds])
        found = backward.through_body(terms, [*adjoints, *targets])
        if all(x in found and found[x].selected is None for x in whole):
            return adjoints, found
        whole = set()


def _terms(total: Cotangent) -> list[Cotangent]:
    """The cotangents that were added up to give `total`."""
    terms = []
    while total.addends:
        total, term = total.addends
        terms.append(term)
    return [total, *terms]


def _uses_to_postpone(body: Body, wanted: Container[Variable]) -> dict[Variable, list[Variable]]:
    """The invariants whose gradient is better found after the loop, each with the values that read it."""
    if body.has_varying_sizes:
        return {}
    results, shared = [*body.updates, *body.outputs, *body.stops], set(body.invariants)
    uses: dict[Variable, list[Variable]] = {x: [] for x in body.invariants if x in wanted}
    for y in body.order:
        for x in filter(uses.__contains__, inputs_read(y)):
            uses[x].append(y)
    eager, returned = eager_part(results), set(results)
    return {
        x: ys
        for x, ys in uses.items()
        if x not in returned and all(y in eager and gains_from_batching(y, shared.__contains__) for y in ys)
    }


def _vjp_of_batch(
    y: Variable, matrix: Variable, values: Mapping[Variable, Variable], g: Cotangent, backward: BackwardPass
) -> Cotangent:
    """The sum over the steps of the matrix's cotangent through `y`, which is the VJP of the batch of `y`.

    `values` has the matrix, and the history of the other input of `y`. `g` is the history of its cotangent.
    """
    inside = {x: placeholder(value) for x, value in values.items()}
    leaves = {x: Batched(new, x is not matrix) for x, new in inside.items()}
    seed = g.mapped(placeholder)
    batch = backward.for_all_rows(leaves, y, sizes_of(seed.value)[0])
    part = backward.through_body({batch: seed}, [inside[matrix]])[inside[matrix]]
    given = {inside[x]: value for x, value in values.items()} | dict(zip(seed.parts, g.parts, strict=True))
    return part.mapped(lambda x: substitute([x], given)[0])
