"""The running totals of an epoch or of an evaluation, and the figures that follow from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self
from urllib.parse import quote, unquote

import numpy as np

from symgraph.nn.metrics import Counted, Items, Mean, Metric, items_of
from symgraph.nn.objective import Examples, Kind

LOSS = Metric(float, "loss", higher_is_better=False)


class Scores(tuple[float, ...]):
    """The loss and the metrics. Each can also be read by its name: `scores.auc` or `scores["auc"]`."""

    figures: dict[str, float]

    def __new__(cls, figures: Mapping[str, float]) -> Self:
        scores = super().__new__(cls, figures.values())
        scores.figures = dict(figures)
        return scores

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.figures,)

    def __getitem__(self, key: Any) -> Any:
        return self.figures[key] if isinstance(key, str) else super().__getitem__(key)

    def __getattr__(self, name: str) -> float:
        figures: dict[str, float] = vars(self).get("figures", {})
        if name not in figures:
            raise AttributeError(f"there is no figure {name!r}, only {', '.join(figures)}")
        return figures[name]

    def __repr__(self) -> str:
        return f"Scores({', '.join(f'{name}={x!r}' for name, x in self.figures.items())})"


def metrics_by_name(kind: Kind) -> dict[str, Metric]:
    """Every figure of an epoch, in the order in which it is shown."""
    found = {"loss": LOSS} | {f"{head.prefix}loss": LOSS for head in kind.heads}
    return found | {head.prefix + metric.name: metric for head in kind.heads for metric in head.metrics}


class Tally:
    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}  # for each figure; and under "count of" its name, what to divide by
        self.rows: dict[str, list[Any]] = {}  # pieces of the `Items` that some metrics need whole

    def add_sums(self, kind: Kind, sums: Sequence[float], counts: Sequence[float]) -> None:
        """`sums` are a `Graph`'s, over so many items for each head."""
        totals = self.sums
        for value, (head, name, count_name) in zip(sums, kind.sums, strict=True):
            totals[name] = totals.get(name, 0.0) + value
            totals[count_name] = totals.get(count_name, 0.0) + counts[head]

    def add_outputs(self, examples: Examples, outputs: Sequence[Any]) -> None:
        kind = examples.kind
        for n, output in zip(kind.reported, outputs, strict=True):
            head, reading = kind.heads[n], kind.readings[n]
            items = items_of(output, *examples.target(n), reading)
            for metric in head.metrics:
                if isinstance(metric, Counted):
                    self._add(head.prefix + metric.name, metric.function(items, reading))
            if not all(isinstance(metric, Mean | Counted) for metric in head.metrics):
                for name, rows in items._asdict().items():
                    self.rows.setdefault(head.prefix + name, []).append(rows)

    def _add(self, name: str, value: Any) -> None:
        self.sums[name] = self.sums.get(name, 0.0) + value

    def include(self, others: Sequence["Tally"]) -> Self:
        for other in others:
            for name, value in other.sums.items():
                self._add(name, value)
            for name, pieces in other.rows.items():
                self.rows.setdefault(name, []).extend(pieces)
        return self

    def figures(self, kind: Kind, only_quick: bool = False) -> dict[str, float]:
        """A figure of no items is NaN. `only_quick` leaves out those that read all the rows."""
        found = dict.fromkeys(metrics_by_name(kind), math.nan)
        losses = []
        for head, reading in zip(kind.heads, kind.readings, strict=True):
            if not self.sums.get(f"count of {head.prefix}loss"):
                continue
            for metric in (LOSS, *head.metrics):
                name = head.prefix + metric.name
                if count := self.sums.get(f"count of {name}"):
                    found[name] = self.sums[name] / count
                elif isinstance(metric, Counted):
                    found[name] = metric.result(self.sums[name], reading) if name in self.sums else math.nan
                elif f"{head.prefix}outputs" in self.rows and not (only_quick or isinstance(metric, Mean)):
                    items = Items(*(np.concatenate(self.rows[head.prefix + x]) for x in Items._fields))
                    found[name] = metric.of_items(items, reading)
            losses.append(head.weight * found[f"{head.prefix}loss"] if head.weight else 0.0)
        return found | {"loss": sum(losses) if losses else math.nan}

    def tensors(self) -> dict[str, Any]:
        """For a checkpoint."""
        sums = {f"sums/{quote(name, safe='')}": np.asarray(x, "float64") for name, x in self.sums.items()}
        return sums | {f"rows/{quote(name, safe='')}": np.concatenate(x) for name, x in self.rows.items()}

    @staticmethod
    def of_tensors(sums: Mapping[str, Any], rows: Mapping[str, Any]) -> "Tally":
        tally = Tally()
        tally.sums = {unquote(name): x if x.ndim else float(x) for name, x in sums.items()}
        tally.rows = {unquote(name): [x] for name, x in rows.items()}
        return tally
