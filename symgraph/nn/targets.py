"""Users' targets as a loss wants them: checked, with numbers for labels, and with their weights."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from symgraph.nn import losses
from symgraph.nn.arguments import number
from symgraph.nn.batches import as_array, as_numbers, as_weights
from symgraph.nn.columns import Names, listed
from symgraph.nn.heads import CROSS_ENTROPIES, LOSSES, Head, stands_for_missing
from symgraph.nn.parts import assembled, named_part, parts_of, users_parts
from symgraph.nn.tables import shape_text


class Target(NamedTuple):
    """One head's targets. The loss is the sum of weights * losses, divided by the sum of `counted`."""

    values: Any  # an array, or a tuple or a dict of them
    counted: Any  # the mask, less the ignored labels; None for all ones
    weights: Any  # `counted` times the sample and class weights; None if there are none
    items_per_row: float  # steps or pixels

    @property
    def arrays(self) -> list[Any]:
        return [*parts_of(self.values).values(), *(x for x in (self.counted, self.weights) if x is not None)]


class Given(NamedTuple):
    """What the user gave for one head."""

    name: str  # for messages
    y: Any
    rows: int
    mask: Any
    sample_weight: Any
    class_weight: Any
    classes: Names | None
    may_learn_classes: bool


def target_of(head: Head, given: Given) -> tuple[Target, Names | None]:
    """The target, and the classes, which are new if these are the first string labels."""
    parts = {
        key: _array(named_part(given.name, key), part, given.rows)
        for key, part in users_parts(given.name, given.y).items()
    }
    y, classes = next(iter(parts.values())), given.classes
    counted = _mask_for(head, y, given.mask)
    if None not in parts:
        if head.loss in LOSSES.values() or given.class_weight is not None:
            raise ValueError(f"{given.name} has several parts, where one array is needed")
        numbers = (_typed(head, as_numbers(named_part(given.name, key), x)) for key, x in parts.items())
        values, items = assembled(parts, numbers), 1.0
    else:
        y = _shaped(head, y, given.name)
        if head.ignore_label is not None:
            counted = _product(counted, ~_is_ignored(head, y))
        present = _present(head, y, counted)
        if y.dtype.kind in "UO":
            classes = classes or _learnt_classes(head, y[present], given)
            y = _numbered(y, present, classes, given.name)
        else:
            if classes and head.loss in CROSS_ENTROPIES and not _holds_distributions(head, y):
                _refuse_numerals(classes, f"{given.name} holds numbers")
            if counted is not None and (head.loss in LOSSES.values() or head.ignore_label is not None):
                y = np.where(present, y, 0)
        values, items = _checked(head, y, given.name), _items_per_row(head, y)
    if given.mask is not None and counted.ndim > 1 and given.mask.ndim > 1:
        items = max(items, given.mask.shape[1]) if counted.shape[:2] == given.mask.shape else items
    weights = None
    if given.sample_weight is not None:
        weights = _sample_weights(head, y, given.sample_weight)
    if given.class_weight is not None:
        weights = _product(weights, _class_weights(head, values, counted, classes, given.class_weight))
    dtype = head.dtype if "float" in head.dtype else "float64"
    weights = None if weights is None else _product(counted, weights).astype(dtype)
    return Target(values, None if counted is None else counted.astype(dtype), weights, items), classes


def _array(name: str, value: Any, rows: int) -> Any:
    """Numbers, or labels of which some are strings."""
    y = as_array(name, value)
    if len(y) != rows:
        raise ValueError(f"X has {rows} rows, but {name} has {len(y)}")
    if y.dtype.kind == "U" and isinstance(value, list | tuple):  # NumPy has made text of any NaN or number
        return np.array(value, object)
    if y.dtype.kind in "UST":
        return np.array(y.tolist(), str) if y.dtype.kind != "U" else y
    if y.dtype == object and any(isinstance(x, str) for x in y.flat):
        return y
    return as_numbers(name, y)


def _mask_for(head: Head, y: Any, mask: Any) -> Any:
    """One output for a whole sequence weighs as much as the mean of the steps that are present."""
    if mask is None or mask.ndim == 1:
        return mask
    has_steps = len(head.shape) > 2
    if len(head.shape) == 2:  # a last axis of a known size holds features
        is_free = head.shape[1] is None and y.shape[:2] == mask.shape
        has_steps = is_free and head.loss is not losses.cross_entropy
    return mask if has_steps else mask.sum(1, "float64") / np.maximum((mask > 0).sum(1), 1)


def _holds_labels(head: Head, y: Any) -> bool:
    return bool(y.ndim < len(head.shape))


def _holds_distributions(head: Head, y: Any) -> bool:
    return head.loss is losses.cross_entropy and not _holds_labels(head, y)


def _shaped(head: Head, y: Any, name: str) -> Any:
    if head.loss not in LOSSES.values():
        return y
    given, wanted, axis = y.shape, head.shape, head.class_axis
    if head.loss is losses.cross_entropy:
        if y.ndim == len(wanted) and y.shape[axis] == 1 != wanted[axis]:
            y = y.squeeze(axis)  # a column of labels
        if y.ndim == len(wanted) - 1:
            wanted = wanted[:axis] + wanted[axis + 1 :]
    elif y.ndim == len(wanted) - 1:
        y = np.expand_dims(y, axis if wanted[axis] == 1 else -1)
    if y.ndim != len(wanted) or any(size not in (None, n) for size, n in zip(wanted, y.shape, strict=True)):
        raise ValueError(f"{name} has shape {given}, but the net's output has shape {shape_text(head.shape)}")
    return y


def _is_ignored(head: Head, y: Any) -> Any:
    label = head.ignore_label
    y = y.argmax(head.class_axis) if _holds_distributions(head, y) else y
    is_missing = np.frompyfunc(stands_for_missing, 1, 1)(y).astype(bool) if y.dtype == object else y != y
    if stands_for_missing(label):
        return is_missing
    if y.dtype == object:  # pandas's NA cannot be compared
        y = np.where(is_missing, None, y)
    return y == (str(label) if y.dtype.kind == "U" else label)


def _padded(x: Any, axes: int) -> Any:
    return x.reshape(x.shape + (1,) * (axes - x.ndim))


def _product(a: Any, b: Any) -> Any:
    """Of two arrays of weights, of which one has the other's leading axes. `a` may be None."""
    if a is None:
        return b
    axes = min(a.ndim, b.ndim)
    if a.shape[:axes] != b.shape[:axes]:
        raise ValueError(f"a mask or weights of shape {a.shape} do not fit targets of shape {b.shape}")
    return _padded(a, b.ndim) * _padded(b, a.ndim)


def _present(head: Head, y: Any, counted: Any) -> Any:
    """Which elements of `y` count."""
    if counted is None:
        return np.broadcast_to(True, y.shape)
    present = counted > 0
    if _holds_distributions(head, y) and present.ndim > head.class_axis:
        present = np.expand_dims(present, head.class_axis)
    elif y.shape[: present.ndim] != present.shape:
        present = present.any(axis=1)
    return np.broadcast_to(_padded(present, y.ndim), y.shape)


def _learnt_classes(head: Head, labels: Any, given: Given) -> Names:
    if head.loss is losses.mean_squared_error:
        raise TypeError(f"{given.name} must hold numbers for mean_squared_error, but it holds strings")
    attribute = "net.classes" if head.key is None else f"net.classes, a dict, for {head.key!r}"
    if not given.may_learn_classes:
        raise ValueError(f"{given.name} holds strings, but the net has no classes: set {attribute}")
    classes = tuple(sorted(str(x) for x in set(labels.tolist()) if isinstance(x, str)))
    wanted = 2 if head.loss is losses.binary_cross_entropy else head.width
    if head.loss in LOSSES.values() and wanted not in (None, 1, len(classes)):
        raise ValueError(
            f"the net has {wanted} classes, but {given.name} has {len(classes)} labels: {listed(classes)}. "
            f"If others come later, list them all in {attribute}"
        )
    return classes


def _numbered(y: Any, present: Any, classes: Names, name: str) -> Any:
    positions = {label: position for position, label in enumerate(classes)}
    numbers = np.zeros(y.shape, "int64")
    numbers[present] = [positions.get(label, -1) for label in y[present].tolist()]
    _refuse(y, numbers < 0, f"the net's classes are {listed(classes)}", name)
    return numbers


def _refuse_numerals(classes: Names, what: str) -> None:
    """Among the classes "1" and "2", the number 1 could mean either."""
    if all(x.removeprefix("-").isdecimal() for x in classes) and classes != tuple(
        map(str, range(len(classes)))
    ):
        raise ValueError(
            f"{what}, which could be the names or the positions of the net's classes {listed(classes)}: "
            "pass the names as strings"
        )


def _typed(head: Head, y: Any) -> Any:
    return y.astype("int64" if y.dtype.kind in "iu" else head.dtype, copy=False)


def _checked(head: Head, y: Any, name: str) -> Any:
    if head.loss not in LOSSES.values():
        return _typed(head, y)
    if head.loss is losses.cross_entropy and _holds_labels(head, y):
        _require_labels(y, head.width, name)
        return y.astype("int64", copy=False)
    if head.loss is not losses.mean_squared_error:
        _refuse(y, (y < 0) | (y > 1), "cross-entropy takes targets from 0 to 1", name)
    return y.astype(head.dtype, copy=False)


def _require_labels(y: Any, classes: int | None, name: str) -> None:
    if y.dtype.kind == "f":
        _refuse(y, y != np.floor(y), "labels must be whole numbers", name)
    if classes is not None and classes > 1:
        rule = f"the net has {classes} classes, so labels run from 0 to {classes - 1}"
        _refuse(y, (y < 0) | (y >= classes), rule, name)


def _refuse(y: Any, is_wrong: Any, rule: str, name: str) -> None:
    if is_wrong.any():
        at = np.argwhere(is_wrong)[0]
        raise ValueError(f"{rule}, but {name}{at.tolist()} is {y.item(tuple(at))!r}")


def _items_per_row(head: Head, y: Any) -> float:
    if head.loss not in LOSSES.values():
        return math.prod(y.shape[1 : len(head.shape) - 1])
    size: int = math.prod(y.shape[1:])
    if head.loss is losses.cross_entropy:
        return size if _holds_labels(head, y) else size / max(int(y.shape[head.class_axis]), 1)
    return size / (head.shape[-1] or 1)


def _sample_weights(head: Head, y: Any, given: Any) -> Any:
    weights, shape = as_weights("sample_weight", given), y.shape
    if _holds_distributions(head, y):
        shape = shape[: head.class_axis] + shape[head.class_axis + 1 :]
    elif weights.ndim > 2 and shape[1:2] == (1,) and weights.shape[1] != 1:  # an image of one channel
        weights = weights[:, None]
    if weights.ndim > len(shape) and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.shape != shape[: weights.ndim]:
        raise ValueError(f"sample_weight has shape {weights.shape}, but needs the first axes of {shape}")
    return weights


def _class_weights(head: Head, y: Any, counted: Any, classes: Names | None, given: Any) -> Any:
    """Each item's weight. A class that `given` leaves out has the weight 1."""
    if head.loss is losses.mean_squared_error:
        raise ValueError("class_weight needs classes, which mean_squared_error has not; use sample_weight")
    reading = head.reading(y.ndim)
    if not reading.picks_one:
        labels, count = (y > 0.5).astype("int64"), 2
    else:
        labels = y if _holds_labels(head, y) else y.argmax(head.class_axis)
        _require_labels(labels, head.width, "y")
        labels, count = labels.astype("int64"), head.width or int(labels.max()) + 1
    if isinstance(given, str) and given == "balanced":
        totals = np.bincount(labels.ravel(), _product(counted, np.ones(labels.shape)).ravel(), count)
        return (totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, np.inf)))[labels]
    if not isinstance(given, Mapping):
        raise TypeError(f'class_weight is a dict from labels to weights, or "balanced", not {given!r}')
    table = np.ones(count)
    for label, weight in given.items():
        if classes and not isinstance(label, str):
            _refuse_numerals(classes, "class_weight has numbers for labels")
        position = classes.index(label) if classes and label in classes else label
        if position not in range(count):
            known = listed(classes) if classes else f"0 to {count - 1}"
            raise ValueError(f"class_weight has the label {label!r}, but the net's classes are {known}")
        table[int(position)] = number(f"the weight of the class {label!r}", weight)
    return table[labels]


def array_types(target: Target) -> tuple[Any, ...]:
    """All that code depends on: the key, rank and dtype of each part, and the same of the two weights."""
    values = tuple((key, x.ndim, x.dtype) for key, x in parts_of(target.values).items())
    return values, *(None if x is None else (x.ndim, x.dtype) for x in (target.counted, target.weights))
