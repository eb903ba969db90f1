"""The batches of an epoch, from arrays or from an iterable, starting at any position."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from symgraph.distributed.ranks import Ranks
from symgraph.nn.arguments import whole
from symgraph.nn.batches import is_sparse
from symgraph.nn.objective import Examples, Kind, Objective, PerHead

READ_ONCE = "A generator is read only once: pass a list, or a function from the epoch's number to a new one"
_FORMS = "(x, y), (x, y, mask) or (x, y, mask, sample_weight)"


class Item(NamedTuple):
    shard: Examples  # this rank's rows of the batch
    first_row: int
    rows: int  # in the whole batch
    counts: PerHead  # of the items in the whole batch
    position: int  # where the epoch stands after it
    is_last: bool | None  # of the epoch; None if that is not known


class Arrays:
    """A position is a number of rows, so a run may resume with another batch size."""

    def __init__(self, examples: Examples, batch_size: int) -> None:
        if examples.rows == 0:
            raise ValueError("X has no rows")
        self.examples, self.batch_size = examples, whole("batch_size", batch_size)
        self.rows, self.kind = examples.rows, examples.kind

    def batches_after(self, position: int) -> int | None:
        return len(range(position, self.rows, self.batch_size))

    def items(self, ranks: Ranks, epoch: int = 0, position: int = 0, order: Any = None) -> Iterator[Item]:
        def chosen(start: int, stop: int) -> Any:
            return slice(start, stop) if order is None else order[start:stop]

        examples, targets = self.examples, self.examples.without_inputs()
        for start in range(position, self.rows, self.batch_size):
            stop = min(start + self.batch_size, self.rows)
            if ranks.size == 1:
                shard = batch = examples.take(chosen(start, stop))
                first = 0
            else:
                own, batch = ranks.shard(stop - start), targets.take(chosen(start, stop))
                shard, first = examples.take(chosen(start + own.start, start + own.stop)), own.start
            yield Item(shard, first, stop - start, batch.counts(), stop, stop == self.rows)


class Stream:
    """An iterable of batches, or a function from an epoch's number to one. A position counts batches."""

    rows = None
    kind: Kind  # of the batch last read

    def __init__(self, convert: Callable[..., Examples], batches: Any) -> None:
        if not (callable(batches) or isinstance(batches, Iterable)) or _is_input(batches):
            raise TypeError("pass the targets y too, or else an iterable of (x, y) batches")
        self.convert, self.batches = convert, batches
        self.length = len(batches) if isinstance(batches, Sized) else None

    def batches_after(self, position: int) -> int | None:
        return None if self.length is None else self.length - position

    def items(self, ranks: Ranks, epoch: int = 0, position: int = 0, order: Any = None) -> Iterator[Item]:
        batches = self.batches if isinstance(self.batches, Iterable) else self.batches(epoch)
        number = skipped = max(position - 1, 0)  # the last batch that was used is read too, for its kind
        for number, parts in enumerate(itertools.islice(batches, skipped, None), skipped + 1):
            if (
                not isinstance(parts, tuple | list)
                or not 2 <= len(parts) <= 4
                or any(map(np.isscalar, parts))
            ):
                raise TypeError(
                    f"a batch is {_FORMS}, each with a row for each item, but batch {number} is {parts!r:.80}"
                )
            examples = self.convert(*parts)
            self.kind, own = examples.kind, ranks.shard(examples.rows)
            if examples.rows and number > position:
                shard = examples if ranks.size == 1 else examples.take(own)
                is_last = None if self.length is None else number == self.length
                yield Item(shard, own.start, examples.rows, examples.counts(), number, is_last)
        if number == 0 or not hasattr(self, "kind"):
            raise ValueError(f"there are no batches. {READ_ONCE}")


Source = Arrays | Stream


def in_groups(items: Iterator[Item], size: int, copies: bool) -> Iterator[list[Item]]:
    """The batches of each step. A generator may write each batch over the last one, so those are copied."""
    if size == 1:
        return ([item] for item in items)
    if copies:
        items = (x._replace(shard=x.shard.take(np.arange(x.shard.rows))) for x in items)
    return iter(lambda: list(itertools.islice(items, size)), [])


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or is_sparse(value)


def _is_input(value: Any) -> bool:
    return is_array(value) or isinstance(value, Mapping)


def source_of(objective: Objective, parts: Sequence[Any], batch_size: int, **options: Any) -> Source:
    """`parts` are X, y, the mask and the sample weights. `options` go to `Objective.examples`."""
    X, y, *weights = parts
    if y is not None:
        return Arrays(objective.examples(*parts, **options), batch_size)
    if any(x is not None for x in weights):
        raise ValueError(
            "with an iterable, each batch has its own mask and weights: (x, y, mask, sample_weight)"
        )
    given = options.get("class_weight")
    each = given.values() if isinstance(given, Mapping) else given if isinstance(given, tuple) else [given]
    if any(isinstance(x, str) for x in each):
        raise ValueError('class_weight="balanced" needs arrays; with batches, pass a dict of the weights')
    return Stream(partial(objective.examples, **options), X)


def validation_of(objective: Objective, validation: Any, batch_size: int, trained: Kind) -> Source:
    """One batch of any size, or an iterable of batches. `trained` is the kind of the training data."""
    if isinstance(validation, tuple | list) and 2 <= len(validation) <= 4:
        first = validation[0]
        if trained.signature.parts[0].key == 0:  # x is a tuple, so a batch starts with one
            is_one_batch = isinstance(first, tuple) and not any(isinstance(x, tuple) for x in first[:1])
        else:
            is_one_batch = not (
                isinstance(first, tuple) or (isinstance(first, list) and any(map(_is_input, first)))
            )
        if is_one_batch:
            return Arrays(objective.examples(*validation), batch_size)
    if _is_input(validation) or not (callable(validation) or isinstance(validation, Iterable)):
        raise TypeError(f"validation is {_FORMS}, an iterable of those, or a fraction below 1")
    return Stream(objective.examples, list(validation) if isinstance(validation, Iterator) else validation)


def held_out(fraction: float, order: Any) -> tuple[Any, Any]:
    """The rows to train on, and the last `fraction` of them in this order."""
    count = round(len(order) * fraction)
    if not 0 < count < len(order):
        raise ValueError(f"validation={fraction} of {len(order)} rows leaves none to train or to validate on")
    return np.sort(order[:-count]), np.sort(order[-count:])
