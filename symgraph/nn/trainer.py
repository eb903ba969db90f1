"""`Trainer`: fitting a net to data, and stopping, resuming and inspecting that."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from symgraph.distributed.ranks import Ranks
from symgraph.nn import checkpoints, inspection
from symgraph.nn.arguments import named, refuse_class, whole
from symgraph.nn.checkpoints import Settings
from symgraph.nn.data import READ_ONCE, Arrays, Source, held_out, source_of, validation_of
from symgraph.nn.engine import Engine
from symgraph.nn.heads import HeadOptions
from symgraph.nn.inspection import Inspection
from symgraph.nn.layer import Layer
from symgraph.nn.loop import Callback, DivergedError, Judging, Loop, Monitor, as_callbacks, shuffled
from symgraph.nn.objective import Kind, Objective
from symgraph.nn.optimizers import OPTIMIZERS, Optimizer
from symgraph.nn.progress import History, Progress
from symgraph.nn.run_folder import RunFolder
from symgraph.nn.storage import Contents
from symgraph.nn.tally import Scores


class Trainer:
    """Trains `net`, with the forward pass, the backward pass and the optimiser as one compiled function.

    `loss` is a name, or a function of the output, the target and, if there is one, the mask. `seed` fixes the
    order of the data. `run_dir` gets a log, a plot and the last `keep_checkpoints` checkpoints, of which one
    is written after each epoch, or else every `checkpoint_every` steps. With an MPI communicator `comm`, its
    ranks share out each batch. A cross-entropy finds out from the net's graph whether its output holds
    probabilities or logits, unless `from_logits` says which.

    `metrics` are names, such as "accuracy", "top_5", "auc", "f1" and "mae", or functions of (y_true, y_pred).
    Items labelled `ignore_label` count for nothing. For a net with several outputs, `loss`, `loss_weights`,
    `metrics`, `ignore_label`, `label_smoothing` and `from_logits` may each be a dict or a tuple.
    """

    def __init__(
        self,
        net: Layer,
        loss: Any = "cross_entropy",
        optimizer: Optimizer | str = "adam",
        run_dir: Any = None,
        seed: int | None = 0,
        *,
        mode: str | None = None,
        comm: Any = None,
        progress: bool = True,
        checkpoint_every: int | None = None,
        keep_checkpoints: int = 3,
        log_every: int = 100,
        from_logits: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        ignore_label: Any = None,
        label_smoothing: Any = 0.0,
    ) -> None:
        refuse_class("the optimiser", optimizer)
        if not isinstance(optimizer, Optimizer):
            optimizer = named("optimiser", optimizer, OPTIMIZERS)()
        options = HeadOptions(loss, loss_weights, metrics, ignore_label, label_smoothing, from_logits)
        self._engine = Engine(Objective(net, options), optimizer, mode, Ranks(comm))
        optimizer._require_groups_within(net.variables().values())
        seed = int(np.random.default_rng().integers(1 << 53)) if seed is None else seed
        self._progress = Progress(whole("seed", seed, least=0))
        self._shows_progress = progress and self._engine.ranks.is_first
        keep = whole("keep_checkpoints", keep_checkpoints)
        self._folder = None if run_dir is None else RunFolder(Path(run_dir).expanduser(), keep)
        if checkpoint_every is not None:
            checkpoint_every = whole("checkpoint_every", checkpoint_every)
            if run_dir is None:
                raise ValueError("checkpoint_every needs a run_dir to write to")
        self._checkpoint_every, self._log_every = checkpoint_every, whole("log_every", log_every)
        self._loop: Loop | None = None

    @property
    def net(self) -> Layer:
        return self._engine.net

    @property
    def optimizer(self) -> Optimizer:
        return self._engine.optimizer

    @property
    def run_dir(self) -> Path | None:
        return self._folder.path if self._folder else None

    @property
    def step(self) -> int:
        """How many steps are complete."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """How many epochs are complete."""
        return self._progress.epoch

    @property
    def smoothed_loss(self) -> float:
        return self._progress.smoothed_loss

    @property
    def history(self) -> History:
        return History.of(self._progress, self._loop.stopped if self._loop else None)

    def stop(self) -> None:
        """For a callback: end `fit` here, at a checkpoint."""
        if self._loop:
            self._loop.stopped = self._loop.stopped or "callback"

    def fit(
        self,
        X: Any,
        y: Any = None,
        epochs: int = 1,
        batch_size: int = 32,
        validation: Any = None,
        resume: Any = False,
        *,
        mask: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        accumulate: int = 1,
        shuffle: bool | None = None,
        monitor: str | None = None,
        patience: int | None = None,
        keep_best: bool = False,
        callbacks: Sequence[Callback | Callable[["Trainer"], Any]] | None = None,
    ) -> History:
        """Train on arrays, or without `y` on an iterable of batches: (x, y), and then any mask and weights.

        `X` and `y` may be dicts or tuples of arrays. `sample_weight` and `class_weight` multiply the items'
        losses. A step is taken for every `accumulate` batches, as if they were one.

        `resume` is True, for the run folder's newest checkpoint if it has one, or a checkpoint's path;
        `epochs` then counts those done before. `validation` is one batch, batches, or a fraction of the rows.
        `patience` and `keep_best` watch the figure `monitor`: by default the validation loss, or else the
        training loss. Arrays are shuffled unless the net is stateful. A callback that is a plain function
        runs after each epoch.
        """
        ranks = self._engine.ranks
        with ranks.failing_together(DivergedError), ranks.sharing_cores(), self._names_kept_if_refused():
            epochs, listed = whole("epochs", epochs), as_callbacks(callbacks)
            self._engine.follow_edits()
            accumulate = whole("accumulate", accumulate)
            patience = None if patience is None else whole("patience", patience)
            if isinstance(X, Iterator) and epochs > 1 and not resume:
                raise ValueError(f"there are no batches for a second epoch. {READ_ONCE}")
            shuffle = not self.net._carried_variables() if shuffle is None else shuffle
            saved = ranks.from_first(self._checkpoint_to_resume(resume) if ranks.is_first else None)
            if saved:
                saved = saved.for_net(self.net)
                saved.give_data_names(self.net)
            elif ranks.size > 1:
                self.net._data_names = ranks.from_first(self.net._data_names)
            progress = checkpoints.progress_in(saved) if saved else ranks.from_first(self._continued())
            parts, seed = (X, y, mask, sample_weight), progress.seed if shuffle else None
            data, held = self._sources(parts, class_weight, batch_size, validation, seed)

            @functools.cache
            def judging(kind: Kind) -> Judging:
                source = held
                if not (held is None or isinstance(held, Arrays)):
                    source = validation_of(self._engine.objective, held, batch_size, kind)
                return Judging(source, Monitor.of(monitor, kind, held is not None))

            if isinstance(data, Arrays):
                judging(data.kind)  # so that a slip is refused before anything is written
            ranks.require_equal(
                rows=data.rows,
                columns=self.net._data_names,
                batches=data.batches_after(0),
                accumulate=accumulate,
                monitor=monitor,
                epochs=epochs,
                validation=held is not None,
                patience=patience,
                shuffle=shuffle,
                callbacks=[(x.steps, x.epochs) for x in listed],
                run_dir=self._folder is not None,
                checkpoint_every=self._checkpoint_every,
            )
            initial = Settings.of(self.net, self.optimizer)
            self._start_from(progress, saved, data)
            self._loop = Loop(
                engine=self._engine,
                progress=progress,
                trainer=self,
                data=data,
                judging=judging,
                accumulate=accumulate,
                last_epoch=epochs if resume else progress.epoch + epochs,
                shuffle=shuffle,
                patience=patience,
                keep_best=keep_best,
                callbacks=listed,
                folder=self._folder,
                checkpoint_every=self._checkpoint_every,
                log_every=self._log_every,
                initial=initial,
            )
            self._loop.run(self._shows_progress)
        return self.history

    @contextmanager
    def _names_kept_if_refused(self) -> Iterator[None]:
        """The net takes no columns or classes from data or a checkpoint that is refused before training."""
        names, loop = self.net._data_names, self._loop
        try:
            yield
        finally:
            if self._loop is loop:
                self.net._data_names = names

    def _start_from(self, progress: Progress, saved: Contents | None, data: Source) -> None:
        if progress.position and progress.rows != data.rows:
            was, now = (f"{rows} rows" if rows else "batches" for rows in (progress.rows, data.rows))
            raise ValueError(f"the checkpoint is in the middle of an epoch of {was}, but the data is {now}")
        if saved:
            checkpoints.restore(saved, self.net, self.optimizer, self._engine.ranks)
            if self._shows_progress:
                print(f"resuming from {saved.source}; epochs done: {progress.epoch}", file=sys.stderr)
        self._engine.synchronise()
        self._progress, progress.rows = progress, data.rows
        if isinstance(data, Arrays):
            progress.usual_rows = min(data.batch_size, data.rows)

    def _checkpoint_to_resume(self, resume: Any) -> Contents | None:
        if self._folder:
            self._folder.check_is_ours()
        found = self._folder.checkpoints() if self._folder else {}
        newest = max(found, default=0)
        if resume is True:
            if self._folder is None:
                raise ValueError("resume=True needs a run_dir; or pass the path of a checkpoint")
            try:
                saved = Contents.read(found[newest]) if found else None
            except ValueError as error:
                raise ValueError(f"{error}. Remove it to resume from the checkpoint before it.") from None
        else:
            saved = Contents.read(resume) if resume else None
        step = checkpoints.step_in(saved) if saved else self.step
        if resume is not True and newest > step:
            raise FileExistsError(
                f"{self.run_dir} holds a run that has reached step {newest}: "
                "pass resume=True to go on with it, or choose another run_dir"
            )
        return saved

    def _continued(self) -> Progress:
        """A later `fit` goes on counting, but its data may be other data, with a best loss of its own."""
        progress = replace(self._progress, best_loss=math.inf, best_epoch=self.epoch, best={}, usual_rows=0)
        progress.start_epoch()
        return progress

    def _sources(
        self, parts: Sequence[Any], class_weight: Any, batch_size: int, validation: Any, seed: int | None
    ) -> tuple[Source, Any]:
        """The training data; and the validation, which is `Arrays` if it was held out of that."""
        objective = self._engine.objective
        data = source_of(objective, parts, batch_size, class_weight=class_weight, is_trained_on=True)
        if isinstance(validation, Real) and validation == 0:
            validation = None
        elif isinstance(validation, float | np.floating):
            if not isinstance(data, Arrays):
                raise ValueError("a fraction can be held out only of arrays; pass batches for validation")
            order = np.arange(data.rows) if seed is None else shuffled(data.rows, seed, 0)
            kept, held = held_out(float(validation), order)
            without_class_weights = data.examples if class_weight is None else objective.examples(*parts)
            validation = Arrays(without_class_weights.take(held), batch_size)
            data = Arrays(data.examples.take(kept), batch_size)
        is_stateful = bool(self.net._carried_variables())
        if is_stateful and data.rows and data.rows > batch_size and data.rows % batch_size:
            raise ValueError(
                f"a stateful net needs batches of one size, but {batch_size} does not divide {data.rows} rows"
            )
        return data, validation

    def evaluate(
        self, X: Any, y: Any = None, batch_size: int = 256, *, mask: Any = None, sample_weight: Any = None
    ) -> Scores:
        """The mean loss and the metrics, by default the accuracy, in inference mode.

        Any one rank may call it alone.
        """
        self._engine.follow_edits()
        objective = self._engine.objective
        figures = self._engine.evaluate(
            source_of(objective, (X, y, mask, sample_weight), batch_size), Ranks(None)
        )
        if objective.options.has_default_metrics and len(figures) == 1:
            figures["accuracy"] = math.nan  # so that it is the same pair for every loss
        return Scores(figures)

    def inspect(self, x: Any = None, y: Any = None, mask: Any = None, *, training: bool = True) -> Inspection:
        """Each layer's output, gradients, weights and last updates. It changes nothing.

        By default the batch is the one last trained on or inspected.
        """
        engine = self._engine
        engine.follow_edits()
        batch = engine.last_batch if x is None else engine.objective.examples(x, y, mask)
        if batch is None:
            raise ValueError("there is no batch to inspect yet: pass x and y")
        found = inspection.inspect(engine.objective, batch, engine.last_updates, training, engine.mode)
        engine.last_batch = batch
        return found

    def dump(self, directory: Any, x: Any = None, y: Any = None, mask: Any = None) -> None:
        """Write what `inspect` finds, as .npy files and a summary."""
        self.inspect(x, y, mask).dump(directory)
