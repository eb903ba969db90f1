"""One call of `fit`: its steps, and what happens between them."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symgraph import SharedVariable
from symgraph.nn import checkpoints
from symgraph.nn.arguments import whole
from symgraph.nn.batches import is_sparse
from symgraph.nn.checkpoints import Settings
from symgraph.nn.data import Item, Source, Stream, in_groups
from symgraph.nn.display import Display
from symgraph.nn.engine import Engine
from symgraph.nn.interrupts import deferred_signals
from symgraph.nn.objective import Kind
from symgraph.nn.progress import Progress, Row
from symgraph.nn.run_folder import RunFolder
from symgraph.nn.steps import NOT_FINITE
from symgraph.nn.storage import values_of
from symgraph.nn.tally import metrics_by_name

_LOWER_THE_RATE = "Try a lower rate, or clip_norm."


class DivergedError(FloatingPointError):
    """The loss, a gradient or a weight became NaN or infinite."""


@dataclass(frozen=True)
class Callback:
    """Calls `function(trainer)` after every `steps` steps, or after every `epochs` epochs."""

    function: Callable[[Any], Any]
    steps: int | None = field(default=None, kw_only=True)
    epochs: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"a callback is a function of the trainer, not {self.function!r}")
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("a Callback takes either steps= or epochs=")
        whole(*(("epochs", self.epochs) if self.steps is None else ("steps", self.steps)))


def as_callbacks(callbacks: Any) -> list[Callback]:
    """None, one or several. A plain function runs after each epoch."""
    listed = [] if callbacks is None else callbacks if isinstance(callbacks, Sequence) else [callbacks]
    return [x if isinstance(x, Callback) else Callback(x, epochs=1) for x in listed]


class Monitor(NamedTuple):
    """The figure by which epochs are compared."""

    name: str
    sign: int  # -1 if higher is better

    @staticmethod
    def of(name: str | None, kind: Kind, has_validation: bool) -> "Monitor":
        metrics = metrics_by_name(kind)
        if has_validation:
            metrics |= {f"validation_{key}": metric for key, metric in metrics.items()}
        if name is None:
            name = "validation_loss" if has_validation else "loss"
        elif name not in metrics and str(name).startswith("val_"):  # as Keras spells it
            name = "validation_" + name.removeprefix("val_")
        if name not in metrics:
            raise ValueError(f"there is no figure {name!r} to monitor; choose from {', '.join(metrics)}")
        if metrics[name].higher_is_better is None:
            raise ValueError(f"to monitor {name}, give its function as nn.Metric(f, higher_is_better=...)")
        return Monitor(name, -1 if metrics[name].higher_is_better else 1)


class Judging(NamedTuple):
    """How each epoch is judged."""

    validation: Source | None
    monitor: Monitor


@dataclass
class Loop:
    engine: Engine
    progress: Progress
    trainer: Any  # for the callbacks
    data: Source
    judging: Callable[[Kind], Judging]  # a stream's kind is known only once it has given a batch
    last_epoch: int
    accumulate: int
    shuffle: bool
    patience: int | None
    keep_best: bool
    callbacks: Sequence[Callback]
    folder: RunFolder | None
    checkpoint_every: int | None
    log_every: int
    initial: Settings
    stopped: str | None = None

    @property
    def _own_folder(self) -> RunFolder | None:
        """The first rank alone writes."""
        return self.folder if self.engine.ranks.is_first else None

    def run(self, shows_progress: bool) -> None:
        progress = self.progress
        self._start = time.monotonic() - progress.seconds
        self._saved = progress.step, progress.epoch
        if self._own_folder:
            self._own_folder.open(progress.log)
        self.display = Display(
            shows_progress, progress, self.last_epoch, self._steps_left(), self._metrics_so_far
        )
        with deferred_signals(defers_termination=self.folder is not None) as self.signals:
            try:
                self._run_epochs()
            finally:
                self.display.close()
                if self._own_folder:
                    self._own_folder.close(progress.log)
            # mpiexec kills every rank when one ends, so none may end before the first has written its files.
            self._share_termination()

    def _share_termination(self) -> bool:
        """If any rank got SIGTERM, then all act as if they had."""
        if any(self.engine.ranks.gathered(self.signals.terminated)):
            self.signals.terminated = True
            return True
        return False

    def _steps_left(self) -> int | None:
        in_this, in_each = self.data.batches_after(self.progress.position), self.data.batches_after(0)
        if in_this is None or in_each is None:
            return None
        epochs = self.last_epoch - self.progress.epoch
        in_this, in_each = math.ceil(in_this / self.accumulate), math.ceil(in_each / self.accumulate)
        return max(in_this + (epochs - 1) * in_each, 0)

    def _metrics_so_far(self) -> dict[str, float]:
        if not hasattr(self.data, "kind"):
            return {}
        figures = self.progress.tally.figures(self.data.kind, only_quick=True)
        return {name: x for name, x in figures.items() if name != "loss"}

    @cached_property
    def _judging(self) -> Judging:
        return self.judging(self.data.kind)

    def _run_epochs(self) -> None:
        progress = self.progress
        while progress.epoch < self.last_epoch and not self.stopped:
            if self.patience and progress.epoch - progress.best_epoch >= self.patience:
                self.stopped = "patience"
                self.display.say(f"stopped: no epoch has been better than epoch {progress.best_epoch}")
            else:
                self._run_epoch()
        self._require_finite_net()  # no later loss would show what the last step did
        self._checkpoint()
        if self.stopped == "interrupt":
            advice = "; resume=True goes on from its checkpoint" if self.folder else ""
            self.display.say(f"interrupted after step {progress.step}{advice}")
        elif self.keep_best and progress.best:
            for name, variable in self.engine.net._variables_by_path().items():
                variable.set_value(progress.best[name])

    def _run_epoch(self) -> None:
        progress, engine = self.progress, self.engine
        if progress.position == 0:
            engine.net.reset_state()
            if self.shuffle and progress.rows:
                progress.order = shuffled(progress.rows, progress.seed, progress.epoch + 1)
        batches = self.data.items(engine.ranks, progress.epoch, progress.position, progress.order)
        step_callbacks = [x for x in self.callbacks if x.steps]
        for items in in_groups(batches, self.accumulate, copies=isinstance(self.data, Stream)):
            self._judging  # noqa: B018 (a slip in the validation data shows before the first step)
            due = step_callbacks and [x for x in step_callbacks if (progress.step + 1) % (x.steps or 1) == 0]
            if not self._step(items, is_watched=bool(due)):
                continue
            if due or self.stopped:
                engine.note_updates()
            if progress.step % self.log_every == 0 and progress.position != progress.rows:
                self._log(progress.epoch + 1, {})
            if due:
                self._call(due)
            if self.stopped:
                return
            if self.checkpoint_every and progress.step % self.checkpoint_every == 0:
                self._checkpoint()
        self._end_epoch()

    def _step(self, items: Sequence[Item], is_watched: bool) -> bool:
        """Whether there was a step to take: there is none if every item is masked or ignored."""
        # A rank that was interrupted says so in the step's exchange, so that all stop after the same one.
        progress, engine, last, vote = self.progress, self.engine, items[-1], self.signals.ask_to_stop
        progress.usual_rows = progress.usual_rows or items[0].rows
        watched: Sequence[SharedVariable] = ()
        if is_watched or vote or last.is_last:
            watched = engine.weights
        elif last.is_last is None:  # copying a table in every step would cost more than stepping its rows
            watched = engine.dense_weights
        try:
            has_vote = engine.train(items, progress, self.accumulate > 1, vote, watched)
        except AssertionError as error:
            if not str(error).startswith(NOT_FINITE):
                raise
            advice = "Its batch holds NaN or inf." if self._holds_nan(items) else _LOWER_THE_RATE
            what = str(error).splitlines()[0].removeprefix(NOT_FINITE)
            raise self._diverged(f"{what} of step {self.progress.step + 1}", advice) from None
        progress.position = last.position
        if has_vote is None:
            return False
        self.display.advance(last.rows if len(items) == 1 else sum(item.rows for item in items))
        if has_vote:
            self.stopped = "interrupt"
        return True

    def _end_epoch(self) -> None:
        progress, engine, (validation, monitor) = self.progress, self.engine, self._judging
        engine.note_updates()
        figures = progress.tally.figures(self.data.kind)
        if math.isnan(figures["loss"]):
            raise ValueError("there is nothing to train on: every item of the epoch is masked or ignored")
        scores = self._validate(validation) if validation else {}
        if scores is None:  # a resumed run validates this epoch again
            self.stopped = "interrupt"
            return
        figures |= {f"validation_{name}": x for name, x in scores.items()}
        progress.start_epoch()
        progress.epoch += 1
        self.display.end_epoch(self._log(progress.epoch, figures))
        # A resumed run may watch another figure, or want the best weights where none were kept.
        has_lost_best = self.keep_best and not progress.best and progress.best_loss < math.inf
        if progress.monitored != monitor.name or has_lost_best:
            progress.best_loss, progress.best_epoch = math.inf, progress.epoch - 1
        progress.monitored = monitor.name
        watched = monitor.sign * figures[monitor.name]
        if math.isnan(watched) and (self.patience or self.keep_best):
            warnings.warn(f"{monitor.name} is NaN, so this epoch cannot be the best", stacklevel=1)
        if watched < progress.best_loss:
            progress.best_loss, progress.best_epoch = watched, progress.epoch
            progress.best = values_of(engine.net._variables_by_path()) if self.keep_best else {}
            if self.keep_best and self._own_folder:
                engine.net.save(self._own_folder.path / "best.safetensors")
        self._call([x for x in self.callbacks if x.epochs and progress.epoch % x.epochs == 0])
        if self.checkpoint_every is None:
            self._checkpoint()

    def _validate(self, data: Source) -> dict[str, float] | None:
        """SIGKILL may follow SIGTERM within seconds, so SIGTERM cancels validation, which gives None."""
        scores = self.engine.evaluate(data, self.engine.ranks, lambda: self.signals.terminated)
        if self._share_termination():
            return None
        if math.isnan(scores["loss"]):
            self._require_finite_net()
            self._checkpoint()  # the epoch's training was good, and a resumed run validates it again
            what = f"the validation loss after epoch {self.progress.epoch + 1}"
            raise self._diverged(what, "Does the validation data hold NaN or inf, or no item that counts?")
        return scores

    def _log(self, epoch: int, figures: dict[str, float]) -> Row:
        progress, speed = self.progress, self.display.samples_per_second
        seconds = time.monotonic() - self._start
        progress.log.append(
            Row(progress.step, epoch, progress.smoothed_loss, progress.rate, speed, seconds, figures)
        )
        if self._own_folder:
            self._own_folder.log_last(progress.log)
        return progress.log[-1]

    def _call(self, callbacks: Sequence[Callback]) -> None:
        """They run on the first rank, and the others take over whatever they changed."""
        if callbacks:
            ranks = self.engine.ranks
            if ranks.is_first:
                for callback in callbacks:
                    callback.function(self.trainer)
            self.stopped = ranks.from_first(self.stopped)
            self.engine.synchronise()

    def _checkpoint(self) -> None:
        progress, engine = self.progress, self.engine
        progress.seconds = time.monotonic() - self._start
        if self.folder is None or self._saved == (progress.step, progress.epoch):
            return
        self._require_finite_net()
        contents = checkpoints.capture(engine.net, engine.optimizer, progress, self.initial, engine.ranks)
        if self._own_folder:
            self._own_folder.save_checkpoint(contents, progress.step)
        self._saved = progress.step, progress.epoch

    def _require_finite_net(self) -> None:
        for name, value in values_of(self.engine.net.variables()).items():
            if not np.isfinite(value).all():
                raise self._diverged(f"{name} after step {self.progress.step}", _LOWER_THE_RATE)

    def _holds_nan(self, items: Sequence[Item]) -> bool:
        parts = [x.data if is_sparse(x) else x for item in items for x in item.shard.arrays]
        return any(self.engine.ranks.gathered(not all(np.isfinite(part).all() for part in parts)))

    def _diverged(self, what: str, advice: str) -> DivergedError:
        kept = list(self._own_folder.checkpoints().values()) if self._own_folder else []
        where = self.engine.ranks.from_first(f" The last good checkpoint is {kept[-1]}." if kept else "")
        return DivergedError(f"training stopped: {what} is NaN or infinite. {advice}{where}")


def shuffled(rows: int, seed: int, number: int) -> Any:
    return np.random.default_rng([seed, number]).permutation(rows)
