"""The compiled functions that train and evaluate a net.

Each takes `Examples.arguments`, and gives a vector of `Graph.sums` and then `Graph.outputs`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph import SharedVariable, Variable
from symgraph.distributed.ranks import Ranks
from symgraph.nn.batches import free
from symgraph.nn.context import Context
from symgraph.nn.gradients import Gradient, by_rows, is_of_lookups, summed_rows
from symgraph.nn.layer import Layer
from symgraph.nn.magnitudes import largest
from symgraph.nn.objective import Graph, Kind, Objective
from symgraph.nn.optimizers import Optimizer
from symgraph.nn.slots import Weights, stacked

NOT_FINITE = "not finite: "  # the start of a failed check's message, which goes on to name the value
_USUAL_ROWS = 256  # used of a table. An update that is planned for most of its rows passes over them all.


def evaluator(objective: Objective, kind: Kind, mode: str | None) -> sg.Function:
    graph = objective.graph(kind)
    outputs = [T.stack(graph.sums), *graph.outputs]
    return sg.function(graph.inputs, outputs, mode, graph.context.updates, on_unused_input="ignore")


class Pass:
    """The forward and backward passes over one batch.

    Its functions' vectors end in the rate and the number of votes to stop. With `comm` they also take the
    shard's first row and this rank's vote, and their sums are over all the ranks.
    """

    def __init__(self, objective: Objective, kind: Kind, usual_rows: int, comm: Any) -> None:
        first_row = None if comm is None else T.lscalar("first_row")
        self.net, weights = objective.net, objective.net.parameters
        self.graph: Graph = objective.graph(kind, usual_rows, training=True, comm=comm, first_row=first_row)
        _refuse_stray_layers(self.net, self.graph.context)
        gradients = sg.grad(self.graph.loss, weights, disconnected_inputs="ignore")
        self.gradients = dict(zip(weights, gradients, strict=True))
        self.tables = {x for x, g in self.gradients.items() if is_of_lookups(g)}
        self.inputs = self.graph.inputs
        self.vote: Variable = T.constant(0.0, dtype="float64")
        if first_row is not None:
            self.vote = T.dscalar("vote")
            self.inputs = [*self.inputs, sg.In(first_row), sg.In(self.vote)]

    def step(self, optimizer: Optimizer, mode: str | None) -> sg.Function:
        """A whole step: the two passes and the update."""
        stacks = optimizer._stacks(self.gradients)
        figures, gradients = self._summed_over_ranks(list(stacks.values()))
        compact = {
            xs: optimizer._gradient(xs[0], gradient)._replace(is_of_table=xs[0] in self.tables)
            for xs, gradient in zip(stacks, gradients, strict=True)
        }
        report, is_finite = self._report(figures, optimizer, {"a gradient": _steepest(compact, optimizer)})
        return self._function(report, _updates(optimizer, compact, is_finite), mode)

    def accumulation(
        self, sums: Mapping[Weights, SharedVariable], optimizer: Optimizer, mode: str | None
    ) -> sg.Function:
        """Adds this rank's gradients to `sums`. For each other weight, it gives the rows and their values."""
        report, is_finite = self._report(self._summed_over_ranks([])[0], optimizer, {})
        gradients = dict(self.gradients)
        updates = {
            total: total + T.switch(is_finite, stacked([gradients.pop(x) for x in xs], xs[0]), 0)
            for xs, total in sums.items()
        }
        rest = [part for g in map(by_rows, gradients.values()) for part in (g.rows, g.values)]
        return self._function(report, updates, mode, *rest)

    def _summed_over_ranks(self, gradients: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        """The sums and the votes; and the gradients. They travel together."""
        figures, context = [*self.graph.sums, self.vote], self.graph.context
        if context.comm is not None:  # one float64 would double the size of the whole message
            dtype = next((x.dtype for x in self.gradients), "float64")
            figures = [T.cast(x, dtype) for x in figures]
        totals = list(context.total(*figures, *gradients))
        return totals[: len(figures)], totals[len(figures) :]

    def _report(
        self, figures: list[Variable], optimizer: Optimizer, sizes: dict[str, Variable]
    ) -> tuple[Variable, Variable]:
        """The vector, with checks that the loss, `sizes` and the statistics are finite; and their result."""
        (*sums, votes), updates = figures, self.graph.context.updates
        states = [updates[x] for x in self.net.variables().values() if x in updates and "float" in x.dtype]
        report = T.stack([T.cast(x, "float64") for x in (*sums, optimizer.scheduled_rate(), votes)])
        return _checked_finite(
            report, {"the loss": largest(*sums), **sizes, "a running statistic": largest(*states)}
        )

    def _function(
        self, report: Variable, updates: Mapping[Any, Variable], mode: str | None, *more: Any
    ) -> sg.Function:
        outputs, updates = [report, *self.graph.outputs, *more], self.graph.context.updates | dict(updates)
        return sg.function(self.inputs, outputs, mode, updates, on_unused_input="ignore")


class Accumulator:
    """The end of a step that takes several calls: it totals the gradients of `Pass.accumulation`s.

    Those of the `sparse` tables travel as the rows used. The others are added up in `sums`.
    """

    def __init__(
        self,
        first: Pass,
        sparse: Collection[SharedVariable],
        optimizer: Optimizer,
        mode: str | None,
        ranks: Ranks,
    ) -> None:
        stacks = optimizer._stacks(first.gradients)
        self.ranks, self.sums = ranks, {xs: _zeros_for(xs) for xs in stacks if xs[0] not in sparse}
        totals = Context(comm=ranks.comm).total(*self.sums.values()) if self.sums else []
        found = {
            xs: Gradient(g, None, xs[0] in first.tables) for xs, g in zip(self.sums, totals, strict=True)
        }
        self.inputs: list[sg.In] = []
        for table in (x for x in first.gradients if x in sparse):
            rows, terms = T.lvector("rows"), T.tensor(table.dtype, shape=(None, *table.type.shape[1:]))
            found[(table,)] = summed_rows(rows, terms)
            self.inputs += free(rows, _USUAL_ROWS), free(terms, _USUAL_ROWS)
        checked, is_finite = _checked_finite(T.constant(0), {"a gradient": _steepest(found, optimizer)})
        updates = _updates(optimizer, found, is_finite)
        updates |= {x: T.zeros_like(x) for x in self.sums.values()}
        self.update = sg.function(self.inputs, checked, mode, updates)

    def finish(self, results: Sequence[list[Any]]) -> list[list[Any]]:
        """Update the weights. It takes the accumulations' results, and gives them without the rows."""
        end = len(results[0]) - len(self.inputs)
        pieces = [list(_without_repeats(result[end:])) for result in results]
        if self.inputs:
            pieces = [piece for own in self.ranks.gathered(pieces) for piece in own]
        self.update(*map(np.concatenate, zip(*pieces, strict=True)))
        return [result[:end] for result in results]

    def clear(self) -> None:
        for total in self.sums.values():
            total.set_value(np.zeros_like(total.get_value()))


def _zeros_for(weights: Weights) -> SharedVariable:
    first = weights[0]
    shape = first.get_value().shape if len(weights) == 1 else (len(weights), *first.type.shape)
    return sg.shared(np.zeros(shape, first.dtype), f"{first.name}.gradient", shape=shape)


def _without_repeats(arrays: Sequence[Any]) -> Iterator[Any]:
    """`arrays` are the rows and then the values of each `Gradient`, which are zero where a row repeats."""
    for rows, values in zip(arrays[::2], arrays[1::2], strict=True):
        is_first = np.diff(rows, prepend=-1) > 0
        yield from (rows[is_first], values[is_first])


def _steepest(gradients: Mapping[Weights, Gradient], optimizer: Optimizer) -> Variable:
    steepest = largest(*(gradient.values for gradient in gradients.values()))
    return steepest if optimizer.clip_value is None else T.minimum(steepest, optimizer.clip_value)


def _checked_finite(value: Variable, sizes: Mapping[str, Variable]) -> tuple[Variable, Variable]:
    """A call that raises changes nothing, so a bad batch does not reach the weights."""
    is_finite: Variable = T.constant(True)
    for name, size in sizes.items():  # only the first that fails raises, in whatever order they run
        value = sg.Assert(NOT_FINITE + name)(value, T.isfinite(size) | ~is_finite)
        is_finite = is_finite & T.isfinite(size)
    return value, is_finite


def _updates(
    optimizer: Optimizer,
    gradients: Mapping[Weights, Gradient],
    is_finite: Variable,
) -> dict[Variable, Variable]:
    """Updates that wait for the checks are made in place. Others would be stored, and copied afterwards."""
    return optimizer._updates(
        {xs: g._replace(values=T.switch(is_finite, g.values, 0)) for xs, g in gradients.items()}
    )


def _refuse_stray_layers(net: Layer, context: Context) -> None:
    held = {x for layer in net._walk() for x in layer.weights.values()}
    for layer in context.calls:
        if not layer.frozen and not held.issuperset(layer.weights.values()):
            raise TypeError(
                f"the net's forward calls {layer!r}, which is not a part of the net and would never be "
                "trained or saved: keep it in an attribute, a list or a dict of a layer, or freeze it"
            )
