"""Where a run stands, and its log."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_SMOOTHING = 0.02  # the weight of a step in the smoothed loss, which so remembers about 50


class Row(NamedTuple):
    """A line of the log. NaN is a figure that was not measured. Checkpoints store these in this order."""

    step: float
    epoch: float
    smoothed_loss: float
    rate: float
    samples_per_second: float
    seconds: float
    loss: float = math.nan  # from here on, only at the end of an epoch
    accuracy: float = math.nan
    validation_loss: float = math.nan
    validation_accuracy: float = math.nan


@dataclass
class Progress:
    """Checkpoints store these fields by name."""

    seed: int
    step: int = 0
    epoch: int = 0  # how many are complete
    position: int = 0  # in the present one
    order: Any = None  # of its rows, if they are shuffled
    rows: int | None = None  # in the training arrays
    usual_rows: int = 0  # in a batch. The step is planned for it, so its rounding depends on it.
    loss_sum: float = 0.0
    accuracy_sum: float = 0.0
    count: float = 0.0
    smoothed_loss: float = math.nan
    rate: float = math.nan
    seconds: float = 0.0
    best_loss: float = math.inf
    best_epoch: int = 0
    best: dict[str, Any] = field(default_factory=dict)  # the net's values then
    log: list[Row] = field(default_factory=list)

    def record_step(self, loss: float, accuracy: float, count: float, rate: float, position: int) -> None:
        self.step, self.position, self.rate = self.step + 1, position, rate
        if count:
            self.loss_sum += loss * count
            self.accuracy_sum += accuracy * count
            self.count += count
            before = loss if math.isnan(self.smoothed_loss) else self.smoothed_loss
            self.smoothed_loss = before + max(_SMOOTHING, 1 / self.step) * (loss - before)

    def epoch_means(self) -> tuple[float, float]:
        return (self.loss_sum / self.count, self.accuracy_sum / self.count) if self.count else (0.0, math.nan)

    def start_epoch(self) -> None:
        self.position, self.order = 0, None
        self.loss_sum = self.accuracy_sum = self.count = 0.0


@dataclass(frozen=True)
class History:
    """A figure for each epoch so far. A list is empty if its figure was never measured."""

    loss: list[float]
    accuracy: list[float]
    validation_loss: list[float]
    validation_accuracy: list[float]
    best_epoch: int  # counted from 1
    stopped: str | None  # "patience", "callback", "interrupt", or None if every epoch ran

    @staticmethod
    def of(progress: Progress, stopped: str | None) -> "History":
        rows = [row for row in progress.log if not math.isnan(row.loss)]

        def column(name: str) -> list[float]:
            values = [getattr(row, name) for row in rows]
            return [] if all(map(math.isnan, values)) else values

        loss, accuracy, validation_loss, validation_accuracy = map(column, Row._fields[-4:])
        return History(loss, accuracy, validation_loss, validation_accuracy, progress.best_epoch, stopped)


class Scores(NamedTuple):
    loss: float
    accuracy: float  # NaN, unless the loss is a cross-entropy
