"""A net, its losses and its metrics as one graph, for each kind of batch."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph import Variable
from symgraph.nn import losses
from symgraph.nn.batches import Batch, Signature, free, rows_of
from symgraph.nn.columns import in_order, names_in, of_part
from symgraph.nn.context import Context
from symgraph.nn.heads import LOSSES, Head, HeadOptions, for_output, require_outputs
from symgraph.nn.layer import Layer
from symgraph.nn.measures import Losses, binary_losses, categorical_losses
from symgraph.nn.metrics import Mean
from symgraph.nn.parts import Key, assembled, described, named_part, parts_of, users_parts
from symgraph.nn.targets import Given, Target, array_types, target_of

PerHead = tuple[float, ...]


class Places(NamedTuple):
    """Where the arrays of a `Target` are among those of `Examples`."""

    values: dict[Key, int]
    counted: int | None
    weights: int | None


class Kind:
    """All that the code for a batch with targets depends on. Each kind is made once."""

    def __init__(self, signature: Signature, heads: Sequence[Head], targets: Sequence[Target]) -> None:
        self.signature, self.heads = signature, heads
        self.target_types = [array_types(target) for target in targets]
        self.readings = [
            head.reading(values[0][1]) for head, (values, *_) in zip(heads, self.target_types, strict=True)
        ]
        self.means = [[x for x in head.metrics if isinstance(x, Mean)] for head in heads]
        # For each of `Graph.sums`: its head's position, its figure's name, and the name of its count.
        self.sums = [
            (n, head.prefix + name, f"count of {head.prefix}{name}")
            for n, head in enumerate(heads)
            for name in ("loss", *(metric.name for metric in self.means[n]))
        ]
        self.loss_weights, owners = tuple(head.weight for head in heads), [x[0] for x in self.sums]
        # For each head that adds to the loss: its position, that of its loss in `sums`, and its weight.
        self.weighted_losses = [(n, owners.index(n), x) for n, x in enumerate(self.loss_weights) if x]
        # The heads with a metric that is computed outside the graph, from the output.
        self.reported = [n for n, head in enumerate(heads) if len(self.means[n]) < len(head.metrics)]
        self.has_weights = any(counted or weights for _, counted, weights in self.target_types)
        self.input_dtypes = list(enumerate(map(np.dtype, signature.dtypes)))
        places = itertools.count(len(self.input_dtypes))
        self.places = [
            Places(
                {key: next(places) for key, *_ in values}, counted and next(places), weights and next(places)
            )
            for values, counted, weights in self.target_types
        ]


class Examples(NamedTuple):
    """A batch with its targets, as one flat list, since a tiny net's whole step takes a few microseconds."""

    kind: Kind
    arrays: list[Any]  # those of the batch, and then those of each target
    items_per_row: PerHead
    rows: int

    def target(self, head: int) -> tuple[Any, Any]:
        """That head's `Target.values` and `Target.counted`."""
        (values, counted, _), arrays = self.kind.places[head], self.arrays
        return assembled(values, (arrays[n] for n in values.values())), counted and arrays[counted]

    def take(self, rows: Any) -> "Examples":
        arrays = [rows_of(x, rows) for x in self.arrays]
        return Examples(self.kind, arrays, self.items_per_row, arrays[0].shape[0])

    def without_inputs(self) -> "Examples":
        """With rows of no width in their place, for counting the items in rows that another rank reads."""
        count = len(self.kind.input_dtypes)
        return self._replace(arrays=[np.empty((self.rows, 0))] * count + self.arrays[count:])

    def counts(self) -> PerHead:
        """For each head, the number of items that count."""
        counts = _all_items(self.rows, self.items_per_row)
        if not self.kind.has_weights:
            return counts
        return tuple(
            [self._total(x.counted, count) for x, count in zip(self.kind.places, counts, strict=True)]
        )

    def _total(self, place: int | None, items: float) -> float:
        """The sum of the items' weights, which are in the array at `place`, or else are ones."""
        if place is None or not items:
            return items
        weights = self.arrays[place]  # `mean` would take several times as long on a small batch
        return items * (float(np.add.reduce(weights, None, np.float64)) / int(weights.size))

    def arguments(self, counts: PerHead, step_counts: PerHead) -> list[Any]:
        """The arguments of a `Graph`, given its own `counts`, and those of a step's batches and shards."""
        kind, arguments = self.kind, self.arrays.copy()
        for n, dtype in kind.input_dtypes:
            if arguments[n].dtype is not dtype:
                arguments[n] = arguments[n].astype(dtype, copy=False)
        weights = counts
        if kind.has_weights:
            pairs = zip(kind.places, counts, self.items_per_row, strict=True)
            weights = tuple(
                [self._total(x.weights, self.rows * n) if x.weights else count for x, count, n in pairs]
            )
        arguments.append(_totals(kind.loss_weights, weights, counts, step_counts))
        return arguments


# Most steps have the same figures as the one before.


@lru_cache(16)
def _all_items(rows: int, items_per_row: PerHead) -> PerHead:
    return tuple(rows * items for items in items_per_row)


@lru_cache(16)
def _totals(loss_weights: PerHead, weights: PerHead, counts: PerHead, step_counts: PerHead) -> Any:
    """For each head: the batch's sum of weights, its count of items, and its share of the step's loss."""
    heads = zip(loss_weights, weights, counts, step_counts, strict=True)
    rows = [(weight, count, x * weight / whole if whole else 0) for x, weight, count, whole in heads]
    return np.array(rows, "float64")


class Graph(NamedTuple):
    inputs: list[sg.In]
    context: Context
    loss: Variable  # this batch's share of the step's loss. The shares' gradients add up to the step's.
    plain_loss: Variable  # the same, but computed through the nodes that `loss` has `skipped`
    skipped: Collection[Variable]
    sums: list[Variable]  # over the items: for each head, of its loss and of each of its `Kind.means`
    outputs: list[Variable]  # of the heads in `Kind.reported`


class Objective:
    def __init__(self, net: Layer, options: HeadOptions) -> None:
        if not isinstance(net, Layer):
            raise TypeError(f"a net is a Layer, such as Sequential([...]), not {type(net).__name__}")
        self.net, self.options = net, options
        self.forget()

    def forget(self) -> None:
        """Drop what was read from the net's graph."""
        self._signatures: dict[Any, Signature] = {}
        self._heads: dict[Any, list[Head]] = {}
        self._kinds: dict[Any, Kind] = {}

    def examples(
        self,
        X: Any,
        y: Any,
        mask: Any = None,
        sample_weight: Any = None,
        *,
        class_weight: Any = None,
        is_trained_on: bool = False,
    ) -> Examples:
        """Users' data, if it fits the net. Training data teaches the net its columns and classes."""
        if y is None:
            raise ValueError("a batch needs targets: it is (x, y) or (x, y, mask)")
        net = self.net
        batch, y = net._batch_of(X, mask), in_order("y", y, net.target_columns)
        given = users_parts("y", y)
        problem = self._signature(batch), tuple(given)
        if problem not in self._heads:
            _, output, context = net._graph(problem[0])
            self._heads[problem] = self.options.heads(output, context.mask, list(given))
        heads = self._heads[problem]
        keys = [head.key for head in heads]
        given = {None: y} if keys == [None] else _targets_by_output(given, keys)
        sample_weights = users_parts("sample_weight", sample_weight)
        class_weights = _class_weights_by_output(class_weight, heads)
        require_outputs("sample_weight", sample_weights, list(given))
        targets, classes = [], {}
        for head in heads:
            data = Given(
                name=named_part("y", None if None in problem[1] else head.key),
                y=given[head.key],
                rows=batch.rows,
                mask=batch.mask,
                sample_weight=for_output(sample_weights, head.key),
                class_weight=class_weights.get(head.key),
                classes=of_part(net._classes, None if _is_one_list(net._classes, heads) else head.key),
                may_learn_classes=is_trained_on,
            )
            target, classes[head.key] = target_of(head, data)
            targets.append(target)
        if is_trained_on:
            self._learn_names(X, y, classes)
        key = problem, *map(array_types, targets)
        if key not in self._kinds:
            self._kinds[key] = Kind(problem[0], heads, targets)
        arrays = [*problem[0].arrays(batch), *(x for target in targets for x in target.arrays)]
        return Examples(self._kinds[key], arrays, tuple(x.items_per_row for x in targets), batch.rows)

    def _signature(self, batch: Batch) -> Signature:
        parts = ((key, type(x), x.shape[1:], x.dtype) for key, x in parts_of(batch.x).items())
        key = *parts, None if batch.mask is None else batch.mask.ndim
        if key not in self._signatures:
            self._signatures[key] = Signature.of(batch, self.net._walk())
        return self._signatures[key]

    def _learn_names(self, X: Any, y: Any, classes: dict[Key, Any]) -> None:
        """A net keeps those of the first data that has any. A single target column needs no name."""
        net = self.net
        net.input_columns = net.input_columns or names_in("X", X)
        net.target_columns = net.target_columns or names_in("y", y, least=2)
        if learnt := {str(key): x for key, x in classes.items() if x}:
            if len(classes) == 1 and not isinstance(net._classes, dict):
                (net.classes,) = learnt.values()
            else:
                net.classes = (net._classes if isinstance(net._classes, dict) else {}) | learnt

    def graph(self, kind: Kind, usual_rows: int = 256, **options: Any) -> Graph:
        inputs, output, context = self.net._graph(kind.signature._replace(usual_rows=usual_rows), **options)
        totals = T.tensor("float64", shape=(len(kind.heads), 3), name="totals")

        def given(name: str, axes: int, dtype: Any) -> Variable:
            inputs.append(free(T.tensor(dtype.name, shape=(None,) * axes, name=name)))
            variable: Variable = inputs[-1].variable
            return variable

        shares, plain_shares, sums, outputs = [], [], [], []
        skipped: set[Variable] = set()
        for n, (head, (values, counted, weights)) in enumerate(
            zip(kind.heads, kind.target_types, strict=True)
        ):
            own = output if head.key is None else output[head.key]
            target = assembled((x[0] for x in values), [given("y", *x[1:]) for x in values])
            counted = counted and given("counted", *counted)
            found = _losses(head, own, target, given("weights", *weights) if weights else counted)
            weight, count, share = (totals[n, column] for column in range(3))
            # A user's loss may divide by a sum of weights that is 0. Selecting costs a mask in every layer.
            is_guarded = head.loss not in LOSSES.values() and bool(counted or weights)
            shares.append(_times(found.loss, share, is_guarded))
            plain_shares.append(_times(found.plain_loss, share, is_guarded))
            skipped.update(found.skipped)
            sums.append(_times(T.cast(found.loss, "float64"), weight))
            for metric in kind.means[n]:
                sums.append(
                    _times(T.cast(metric.graph(own, target, counted, kind.readings[n]), "float64"), count)
                )
            outputs += [own] if n in kind.reported else []
        loss, plain_loss = (sum(x[1:], x[0]) for x in (shares, plain_shares))
        return Graph([*inputs, sg.In(totals)], context, loss, plain_loss, skipped, sums, outputs)


def _times(mean: Variable, factor: Variable, is_guarded: bool = True) -> Variable:
    """The mean of no items may be NaN, which a guard turns into 0."""
    product: Variable = mean * T.cast(factor, mean.dtype)
    return T.switch(factor > 0, product, 0) if is_guarded else product


def _losses(head: Head, output: Any, target: Any, weights: Variable | None) -> Losses:
    if head.loss in (losses.cross_entropy, losses.binary_cross_entropy):
        build = categorical_losses if head.loss is losses.cross_entropy else binary_losses
        return build(output, target, weights, head.bounds, head.from_logits, head.label_smoothing)
    try:
        loss = head.loss(output, target) if weights is None else head.loss(output, target, weights)
    except TypeError as error:
        if weights is not None:
            error.add_note("With a mask, weights or ignore_label, a loss takes (output, target, weights).")
        raise
    if not isinstance(loss, Variable) or loss.ndim:
        raise TypeError("a loss function must return a scalar variable: the mean over the batch")
    return Losses(loss, loss, ())


def _is_one_list(classes: Any, heads: Sequence[Head]) -> bool:
    return len(heads) == 1 and not isinstance(classes, dict)


def _targets_by_output(given: dict[Key, Any], keys: list[Key]) -> dict[Key, Any]:
    """If only one output has a loss, `y` may be its array alone."""
    if len(keys) == 1 and None in given:
        return {keys[0]: given[None]}
    if missing := [key for key in keys if key not in given]:
        raise ValueError(
            f"the output {missing[0]!r} has a loss and needs targets, but y is {described(given)}"
        )
    return given


def _class_weights_by_output(given: Any, heads: Sequence[Head]) -> Mapping[Key, Any]:
    """One dict of labels, or "balanced", goes to each output that has classes."""
    if given is None:
        return {}
    options = dict(enumerate(given)) if isinstance(given, tuple) else given
    if isinstance(options, Mapping) and all(isinstance(x, Mapping | str | None) for x in options.values()):
        if strays := [key for key, x in options.items() if x and key not in [head.key for head in heads]]:
            raise ValueError(f"class_weight is given for {strays[0]!r}, which is no output with a loss")
        return options
    classifiers = [head for head in heads if head.loss is not losses.mean_squared_error]
    return {head.key: given for head in classifiers or heads}
