"""Running a trainer's compiled functions on batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

import symgraph as sg
from symgraph import SharedVariable
from symgraph.distributed.ranks import Ranks
from symgraph.nn import checkpoints, steps
from symgraph.nn.data import Item, Source
from symgraph.nn.objective import Examples, Kind, Objective, PerHead
from symgraph.nn.optimizers import Optimizer
from symgraph.nn.progress import Progress
from symgraph.nn.tally import Tally

_FEWEST_PLANNED_ROWS = 32


class Engine:
    def __init__(self, objective: Objective, optimizer: Optimizer, mode: str | None, ranks: Ranks) -> None:
        self.objective, self.net, self.optimizer = objective, objective.net, optimizer
        self.mode, self.ranks = mode, ranks
        self.last_batch: Examples | None = None
        self.last_updates: dict[SharedVariable, Any] = {}
        self._before: dict[SharedVariable, Any] = {}
        self._makeup: dict[Any, int] = {}
        self.follow_edits()

    def follow_edits(self) -> None:
        """Compile anew if the program has replaced or changed a layer."""
        if self._makeup != (makeup := self.net._makeup()):
            self._makeup, self._carried = makeup, list(self.net._carried_variables().values())
            self.evaluators: dict[Kind, sg.Function] = {}
            self.objective.forget()
            self._forget_steps()

    def _forget_steps(self) -> None:
        self._frozen, self.weights = self.net._frozen_paths(), self.net.parameters
        self.dense_weights = self.weights  # those that a step passes over whole
        self.steps: dict[tuple[Kind, int, bool], sg.Function] = {}
        self._accumulator: steps.Accumulator | None = None
        self._sends_rows = False  # to other ranks, which it does between two calls

    def synchronise(self) -> None:
        """Follow what the program has changed: on the first rank, in the layers, and in which are frozen."""
        if self.ranks.size > 1:
            state = checkpoints.shared_state(self.net, self.optimizer)
            if not self.ranks.hold_alike(state):
                state = self.ranks.from_first(state)
                if not self.ranks.is_first:
                    checkpoints.adopt(state, self.net, self.optimizer)
        self.follow_edits()
        if self._frozen != self.net._frozen_paths():
            self._forget_steps()

    def train(
        self,
        items: Sequence[Item],
        progress: Progress,
        accumulates: bool,
        vote: bool,
        watched: Sequence[SharedVariable],
    ) -> bool | None:
        """Take a step on these batches, and record it. The result is whether any rank has voted to stop.

        If no item of theirs counts, there is no step, and the result is None. Knowing what a step has added
        to a weight costs a copy, which is made only of the `watched` ones.
        """
        counts = items[0].counts
        if len(items) > 1:
            counts = tuple(map(sum, zip(*(item.counts for item in items), strict=True)))
        if not any(counts):
            for item in items if self._carried else ():  # the sequences go on
                self._evaluate(item)
            return None
        before = {weight: weight.get_value() for weight in watched} if watched else {}
        planned = _planned_rows(progress.usual_rows, self.ranks.size)
        function = self._function(items[0].shard.kind, planned, accumulates)
        if accumulates or self._sends_rows:
            assert self._accumulator is not None
            with self._undone_on_error(self._accumulator):
                results = self._accumulator.finish(
                    [
                        self._run(self._function(x.shard.kind, planned, accumulates), x, counts, vote)
                        for x in items
                    ]
                )
        else:
            results = [self._run(function, items[0], counts, vote)]
        self.last_batch, self.last_updates, self._before = items[-1].shard, {}, before
        loss, tally = 0.0, progress.tally
        for n, item in enumerate(items):
            *sums, rate, votes = results[n][0].tolist()
            kind = item.shard.kind
            for head, position, weight in kind.weighted_losses:
                loss += weight * sums[position] / counts[head] if counts[head] else 0.0
            tally.add_sums(kind, sums, item.counts)
            if kind.reported:
                own = Tally()
                own.add_outputs(item.shard, results[n][1:])
                tally.include(self.ranks.gathered(own))
        progress.record_step(loss, rate)
        return vote or votes > 0

    def _run(self, function: sg.Function, item: Item, counts: PerHead, vote: bool) -> Any:
        if self.ranks.comm is None:
            arguments = item.shard.arguments(item.counts, counts)
        else:
            arguments = item.shard.arguments(item.shard.counts(), counts)
            arguments += [np.array(item.first_row, "int64"), np.array(vote, "float64")]
        if self._carried:
            self._size_state(item.shard.rows)
        return function(*arguments)

    def _function(self, kind: Kind, planned: int, accumulates: bool) -> sg.Function:
        if (function := self.steps.get((kind, planned, accumulates))) is None:
            function = self.steps[kind, planned, accumulates] = self._compile(kind, planned, accumulates)
        return function

    def _compile(self, kind: Kind, planned: int, accumulates: bool) -> sg.Function:
        passes = steps.Pass(self.objective, kind, planned, self.ranks.comm)
        sparse = set(filter(self.optimizer._steps_by_rows, passes.tables))
        if not self.steps:
            self.dense_weights = [x for x in self.weights if x not in sparse]
            self._sends_rows = bool(sparse) and self.ranks.size > 1
        if not (accumulates or self._sends_rows):
            return passes.step(self.optimizer, self.mode)
        if self._accumulator is None:
            self._accumulator = steps.Accumulator(passes, sparse, self.optimizer, self.mode, self.ranks)
        return passes.accumulation(self._accumulator.sums, self.optimizer, self.mode)

    @contextmanager
    def _undone_on_error(self, accumulator: steps.Accumulator) -> Iterator[None]:
        """A step of several calls changes nothing if one of them fails."""
        states = [x for layer in self._makeup for x in layer.state.values()]
        kept = {x: x.get_value() for x in (*states, *self._carried)}
        try:
            yield
        except BaseException:
            accumulator.clear()
            for variable, value in kept.items():
                variable.set_value(value)
            raise

    def note_updates(self) -> None:
        """Work out what the last step added, before anything else can change the weights."""
        self.last_updates |= {weight: weight.get_value() - value for weight, value in self._before.items()}
        self._before = {}

    def _size_state(self, rows: int) -> None:
        """A reset state has no rows. With them, the first step of an epoch runs the others' code."""
        for variable in self._carried:
            if len(state := variable.get_value()) == 0:
                variable.set_value(np.zeros((rows, *state.shape[1:]), state.dtype))

    def _evaluate(self, item: Item) -> Any:
        kind = item.shard.kind
        if kind not in self.evaluators:
            self.evaluators[kind] = steps.evaluator(self.objective, kind, self.mode)
        self._size_state(item.shard.rows)
        return self.evaluators[kind](*item.shard.arguments(item.shard.counts(), item.counts))

    def evaluate(
        self, data: Source, ranks: Ranks, is_cancelled: Callable[[], bool] = bool
    ) -> dict[str, float]:
        """Each figure by its name. Once any rank `is_cancelled`, there are none."""
        tally, rows, kind = Tally(), None, None
        with self.net.fresh_state():
            for item in data.items(ranks):
                if is_cancelled():
                    break
                if self._carried and item.rows != rows:  # a shorter last batch continues no other
                    self.net.reset_state()
                (sums, *outputs), kind, rows = self._evaluate(item), item.shard.kind, item.rows
                tally.add_sums(kind, sums.tolist(), item.shard.counts())
                tally.add_outputs(item.shard, outputs)
        if any(ranks.gathered(is_cancelled())):
            return {}
        return Tally().include(ranks.gathered(tally)).figures(kind) if kind else {"loss": math.nan}


@cache
def _planned_rows(rows: int, ranks: int) -> int:
    """A rank's rows, rounded up to a power of two so that like batch sizes share their code."""
    return max(1 << (math.ceil(rows / ranks) - 1).bit_length(), _FEWEST_PLANNED_ROWS)
