"""A head is one output of a net, with the loss and the metrics that the trainer takes of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from symgraph import Variable
from symgraph.nn import losses
from symgraph.nn.arguments import named, number
from symgraph.nn.axes import class_axis
from symgraph.nn.measures import class_scores_are_logits
from symgraph.nn.metrics import ACCURACY, Metric, Reading, as_metrics
from symgraph.nn.nodes import behind_selections, kind_of
from symgraph.nn.parts import Key, described, parts_of
from symgraph.nn.probabilities import Range, range_of

Loss = Callable[..., Variable]

LOSSES: dict[str, Loss] = {
    "cross_entropy": losses.cross_entropy,
    "categorical_cross_entropy": losses.cross_entropy,
    "sparse_categorical_cross_entropy": losses.cross_entropy,
    "binary_cross_entropy": losses.binary_cross_entropy,
    "mean_squared_error": losses.mean_squared_error,
    "mse": losses.mean_squared_error,
}
CROSS_ENTROPIES = losses.cross_entropy, losses.binary_cross_entropy


class Head(NamedTuple):
    key: Key  # None for a net's only output, or for all its outputs if one function takes them together
    loss: Loss
    weight: float
    metrics: tuple[Metric, ...]
    ignore_label: Any
    label_smoothing: float
    from_logits: bool | None
    shape: tuple[int | None, ...]
    dtype: str
    class_axis: int
    bounds: Range
    ends_in_sigmoid: bool

    @property
    def prefix(self) -> str:
        """What the names of its figures start with."""
        if self.key is None:
            return ""
        return f"output_{self.key}_" if isinstance(self.key, int) else f"{self.key}_"

    @property
    def width(self) -> int | None:
        """The number of classes or features, if the output has an axis for them."""
        return self.shape[self.class_axis] if len(self.shape) > 1 else None

    def reading(self, target_axes: int) -> Reading:
        """How metrics read the output, given targets with so many axes."""
        has_labels = target_axes == len(self.shape) - 1 and self.width != 1
        if self.loss in CROSS_ENTROPIES:
            picks_one = self.loss is losses.cross_entropy
        else:
            picks_one = has_labels or not (self.width in (1, None) or self.ends_in_sigmoid)
        if self.loss is losses.mean_squared_error:
            are_logits = False
        elif picks_one:
            are_logits = class_scores_are_logits(self.bounds, self.from_logits)
        else:
            are_logits = not self.bounds.is_squashed if self.from_logits is None else self.from_logits
        return Reading(
            axis=self.class_axis if picks_one or self.width else None,
            picks_one=picks_one,
            are_logits=are_logits,
            weighs_positions=self.loss is losses.cross_entropy or target_axes < len(self.shape),
        )


class HeadOptions:
    """The trainer's arguments of these names. Each is one value, or a dict or tuple with one per output."""

    def __init__(
        self,
        loss: Any,
        loss_weights: Any = None,
        metrics: Any = None,
        ignore_label: Any = None,
        label_smoothing: Any = 0.0,
        from_logits: Any = None,
    ) -> None:
        self.loss = _each(lambda x: x if x is None or callable(x) else named("loss", x, LOSSES), loss)
        self.loss_weights = _each(
            lambda x: number("a loss weight", x), 1.0 if loss_weights is None else loss_weights
        )
        self.label_smoothing = _each(lambda x: number("label_smoothing", x, below=1), label_smoothing)
        is_by_output = isinstance(metrics, Mapping) or (
            isinstance(metrics, list | tuple) and any(isinstance(x, list | tuple) for x in metrics)
        )
        self.has_default_metrics = metrics is None
        self.metrics: dict[Key, Any] = (
            _each(as_metrics, metrics) if is_by_output else {None: as_metrics(metrics)}
        )
        self.ignore_label, self.from_logits = (
            _each(lambda x: x, ignore_label),
            _each(lambda x: x, from_logits),
        )
        if not any(self.loss.values()):
            raise ValueError("there is no loss to train on")
        if not any(x in CROSS_ENTROPIES for x in self.loss.values()):
            for name, is_given in (
                ("from_logits", from_logits is not None),
                ("label_smoothing", label_smoothing),
            ):
                if is_given:
                    raise ValueError(f"{name} applies only to cross_entropy and binary_cross_entropy")

    def heads(self, output: Any, mask: Variable | None, target_keys: Sequence[Key]) -> list[Head]:
        outputs = parts_of(output)
        is_users = None in self.loss and self.loss[None] not in LOSSES.values()
        if is_users and set(target_keys) != set(outputs):  # the function takes all that there is
            if any(self.metrics.values()) or self.ignore_label != {None: None}:
                raise ValueError("metrics and ignore_label need an output and a target that pair off")
            first = next(iter(outputs.values()))
            head = self._head(None, first, mask, is_alone=True)
            return [head if None in outputs else head._replace(shape=(None,))]
        for name in ("loss", "loss_weights", "metrics", "ignore_label", "label_smoothing", "from_logits"):
            require_outputs(name, getattr(self, name), list(outputs))
        trained = [key for key in outputs if for_output(self.loss, key)]
        return [self._head(key, outputs[key], mask, is_alone=len(trained) == 1) for key in trained]

    def _head(self, key: Key, output: Variable, mask: Variable | None, is_alone: bool) -> Head:
        loss = for_output(self.loss, key)
        is_cross_entropy = loss in CROSS_ENTROPIES
        metrics = for_output(self.metrics, key, ())
        if self.has_default_metrics and is_cross_entropy:
            metrics = (ACCURACY,)
        ignored = for_output(self.ignore_label, key)
        is_nan = ignored is not None and stands_for_missing(ignored)
        if loss is losses.mean_squared_error and not (is_alone or is_nan or key in self.ignore_label):
            ignored = None  # the classifiers' label, such as -1, is an ordinary number to a regression
        return Head(
            key=key,
            loss=loss,
            weight=for_output(self.loss_weights, key, 1.0),
            metrics=metrics,
            ignore_label=ignored,
            label_smoothing=for_output(self.label_smoothing, key, 0.0),
            from_logits=for_output(self.from_logits, key),
            shape=output.type.shape,
            dtype=output.dtype,
            class_axis=class_axis(output),
            bounds=range_of(output, mask),
            ends_in_sigmoid=kind_of(behind_selections(output)) == "Sigmoid",
        )


def stands_for_missing(label: Any) -> bool:
    """Whether it is None, NaN or pandas's NA."""
    if isinstance(label, float | np.floating):
        return math.isnan(label)
    return label is None or type(label).__name__ == "NAType"


def for_output(option: Mapping[Key, Any], key: Key, default: Any = None) -> Any:
    return option.get(key, option.get(None, default))


def require_outputs(name: str, option: Mapping[Key, Any], outputs: Sequence[Key]) -> None:
    """A dict may leave outputs out, and a tuple may not."""
    if None not in option and (set(option) - set(outputs) or (0 in option and len(option) != len(outputs))):
        raise ValueError(f"{name} is {described(option)}, but the net gives {described(outputs)}")


def _each(convert: Callable[[Any], Any], option: Any) -> dict[Key, Any]:
    if isinstance(option, Mapping):
        return {key: convert(x) for key, x in option.items()}
    return (
        dict(enumerate(map(convert, option))) if isinstance(option, list | tuple) else {None: convert(option)}
    )
