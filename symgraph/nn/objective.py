"""A net and its loss as one graph, and the compiled functions that train and evaluate it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph import Variable
from symgraph.nn import losses
from symgraph.nn.arguments import named
from symgraph.nn.batches import Batch, Signature, free
from symgraph.nn.context import Context
from symgraph.nn.layer import Layer
from symgraph.nn.optimizers import Optimizer
from symgraph.nn.tables import shape_text

Loss = Callable[..., Variable]

LOSSES: dict[str, Loss] = {
    "cross_entropy": losses.cross_entropy,
    "categorical_cross_entropy": losses.cross_entropy,
    "binary_cross_entropy": losses.binary_cross_entropy,
    "mean_squared_error": losses.mean_squared_error,
    "mse": losses.mean_squared_error,
}
NOT_FINITE = "the loss is not finite"
_VIEWS = ("Reshape", "DimShuffle", "Subtensor", "Slice", "SpecifyShape", "Cast")


class Kind(NamedTuple):
    """All that the code for a batch with targets depends on."""

    signature: Signature
    target_axes: int
    target_dtype: str

    def arguments(self, batch: Batch) -> list[Any]:
        return [*self.signature.arguments(batch), batch.y.astype(self.target_dtype, copy=False)]


class Graph(NamedTuple):
    inputs: list[sg.In]
    context: Context
    loss: Variable  # the mean
    items: Variable  # the number of rows, or of steps of sequences, that it is a mean over
    accuracy: Variable  # NaN, unless the loss is a cross-entropy

    def summed(self, mean: Variable) -> Variable:
        return T.switch(self.items > 0, mean * self.items, 0)


class Objective:
    def __init__(self, net: Layer, loss: str | Loss) -> None:
        if not isinstance(net, Layer):
            raise TypeError(f"a net is a Layer, such as Sequential([...]), not {type(net).__name__}")
        self.net, self.loss = net, loss if callable(loss) else named("loss", loss, LOSSES)
        self._outputs: dict[Any, tuple[Signature, Any]] = {}

    def checked(self, batch: Batch) -> tuple[Batch, Kind]:
        """The batch with targets as the loss wants them, if they fit the net."""
        if batch.y is None:
            raise ValueError("a batch needs targets: it is (x, y) or (x, y, mask)")
        key = type(batch.x), batch.x.shape[1:], batch.x.dtype, None if batch.mask is None else batch.mask.ndim
        if key not in self._outputs:
            signature = Signature.of(batch, self.net)
            known = [known for known in self._outputs.values() if known[0] == signature]
            self._outputs[key] = known[0] if known else (signature, self.net._graph(signature)[1].type)
        (signature, output), y = self._outputs[key], batch.y
        if self.loss is losses.cross_entropy:
            if y.ndim == output.ndim and y.shape[-1] == 1 != output.shape[-1]:
                y = y[..., 0]  # a column of labels
            if y.ndim == output.ndim - 1:
                _require_shape(y, output.shape[:-1], output.shape)
                labels = _labels(y, _present(y, batch.mask), output.shape[-1])
                return batch._replace(y=labels), Kind(signature, y.ndim, "int64")
        if self.loss not in LOSSES.values():
            return batch, Kind(signature, y.ndim, "int64" if y.dtype.kind in "iu" else output.dtype)
        y = y[..., None] if y.ndim == output.ndim - 1 else y
        _require_shape(y, output.shape, output.shape, batch.y.shape)
        if self.loss is not losses.mean_squared_error:
            _refuse(
                y, ((y < 0) | (y > 1)) & _present(y, batch.mask), "cross-entropy takes targets from 0 to 1"
            )
        return batch._replace(y=y), Kind(signature, y.ndim, output.dtype)

    def graph(self, kind: Kind, **options: Any) -> Graph:
        inputs, output, context = self.net._graph(kind.signature, **options)
        target, mask = T.tensor(kind.target_dtype, shape=(None,) * kind.target_axes, name="y"), context.mask
        items = list(output.shape)[: max(output.ndim - 1, 1)]
        if mask is not None and mask.ndim > len(items):  # one output for a whole sequence
            mask = T.any(mask > 0, axis=1)
        count = math.prod(items) if mask is None else T.sum(mask) * math.prod(items[mask.ndim :])
        loss, accuracy = self._measures(output, target, mask)
        if not isinstance(loss, Variable) or loss.ndim:
            raise TypeError("a loss function must return a scalar variable: the mean over the batch")
        count, accuracy = T.cast(count, loss.dtype), T.cast(accuracy, loss.dtype)
        return Graph([*inputs, free(target)], context, loss, count, accuracy)

    def _measures(self, output: Variable, target: Variable, mask: Variable | None) -> tuple[Any, Any]:
        last = output
        while last.op is not None and last.op.name in _VIEWS:
            last = last.inputs[0]
        ending = last.op.name if last.op is not None else None
        from_logits = ending not in ("Softmax", "Sigmoid")
        if self.loss is losses.cross_entropy:
            if ending == "Sigmoid" or output.type.shape[-1] == 1:
                raise ValueError(
                    "cross_entropy needs an output for each class, from a softmax or as logits; "
                    'for a sigmoid or a single output, use loss="binary_cross_entropy"'
                )
            labels = target if target.ndim < output.ndim else T.argmax(target, -1)
            right = T.eq(T.argmax(output, -1), labels)
        elif self.loss is losses.binary_cross_entropy:
            right = T.eq(output > (0 if from_logits else 0.5), target > 0.5)
        else:
            return self.loss(output, target, *[mask] * (mask is not None)), math.nan
        loss = self.loss(output, target, mask, from_logits=from_logits)
        return loss, losses.masked_mean(T.cast(right, output.dtype), mask)

    def evaluator(self, kind: Kind, mode: str | None) -> sg.Function:
        """Gives the sums of the loss and of the right answers, and what to divide them by."""
        graph = self.graph(kind)
        sums = [graph.summed(graph.loss), graph.summed(graph.accuracy), graph.items]
        return sg.function(graph.inputs, sums, mode, graph.context.updates, on_unused_input="ignore")

    def step(self, kind: Kind, optimizer: Optimizer, mode: str | None, comm: Any) -> sg.Function:
        """Forward, backward and update. It gives the loss, the accuracy, the count and the rate.

        With `comm` it also takes the shard's first row and a vote to stop, and gives the number of votes.
        """
        first_row = None if comm is None else T.lscalar("first_row")
        graph = self.graph(kind, training=True, comm=comm, first_row=first_row)
        inputs, weights = graph.inputs, self.net.parameters
        if first_row is None:
            gradients = sg.grad(graph.loss, weights, disconnected_inputs="ignore")
            loss, others = graph.loss, [graph.accuracy, graph.items, optimizer.scheduled_rate()]
        else:
            # Ranks exchange sums and divide afterwards, so that each shard weighs as much as it has items.
            total, vote = graph.summed(graph.loss), T.scalar("vote", graph.loss.dtype)
            gradients = sg.grad(total, weights, disconnected_inputs="ignore")
            total, right, count, votes, *gradients = graph.context.total(
                total, graph.summed(graph.accuracy), graph.items, vote, *gradients
            )
            share = T.switch(count > 0, 1 / count, 0)
            gradients = [gradient * T.cast(share, gradient.dtype) for gradient in gradients]
            inputs = [*inputs, sg.In(first_row), sg.In(vote)]
            loss, others = total * share, [right * share, count, optimizer.scheduled_rate(), votes]
        # A call that raises changes nothing, so a bad batch does not reach the weights.
        loss = sg.Assert(NOT_FINITE)(loss, T.isfinite(loss))
        updates = graph.context.updates | optimizer.updates(gradients, weights)
        report = T.stack([T.cast(value, "float64") for value in (loss, *others)])
        return sg.function(inputs, report, mode, updates, on_unused_input="ignore")


def _require_shape(y: Any, wanted: Any, output: Any, given: Any = None) -> None:
    if y.ndim != len(wanted) or any(size not in (None, n) for size, n in zip(wanted, y.shape, strict=True)):
        raise ValueError(
            f"y has shape {given or y.shape}, but the net's output has shape {shape_text(output)}"
        )


def _present(y: Any, mask: Any) -> Any:
    if mask is None:
        return True
    if y.shape[: mask.ndim] != mask.shape:
        mask = mask.any(axis=1)
    return (mask > 0).reshape(mask.shape + (1,) * (y.ndim - mask.ndim))


def _labels(y: Any, present: Any, classes: int | None) -> Any:
    y = y if present is True else np.where(present, y, 0)
    if y.dtype.kind == "f":
        _refuse(y, y != np.floor(y), "labels must be whole numbers")
    if classes is not None and classes > 1:
        _refuse(
            y,
            (y < 0) | (y >= classes),
            f"the net has {classes} classes, so labels run from 0 to {classes - 1}",
        )
    return y.astype("int64", copy=False)


def _refuse(y: Any, is_wrong: Any, rule: str) -> None:
    if is_wrong.any():
        at = np.argwhere(is_wrong)[0]
        raise ValueError(f"{rule}, but y{at.tolist()} is {y[tuple(at)]}")
