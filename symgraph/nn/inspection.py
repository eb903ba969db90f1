"""Looking inside a net: what flows through each layer, and how long it takes."""

import statistics
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph import SharedVariable, Variable
from symgraph.nn.batches import Signature
from symgraph.nn.context import Context
from symgraph.nn.layer import Layer
from symgraph.nn.nodes import variables_behind
from symgraph.nn.objective import Examples, Objective
from symgraph.nn.parts import mapped, parts_of
from symgraph.nn.storage import values_of
from symgraph.nn.tables import shape_text, table


@dataclass(frozen=True)
class LayerValues:
    output: Any  # an array, or a tuple or a dict of them
    output_gradient: Any
    weights: dict[str, Any]
    gradients: dict[str, Any]
    updates: dict[str, Any]  # what the last step added to each weight that it trained


class Inspection(dict[str, LayerValues]):
    """Each layer's values, by its name. It prints as a table of their statistics."""

    loss: float

    def arrays(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for layer, values in self.items():
            for key, output in parts_of(values.output).items():
                name = f"{layer}.output" + ("" if key is None else f".{quote(str(key), safe='')}")
                found |= {name: output, f"{name}.gradient": parts_of(values.output_gradient)[key]}
            for suffix, part in (
                ("", values.weights),
                (".gradient", values.gradients),
                (".update", values.updates),
            ):
                found |= {f"{layer}.{name}{suffix}": array for name, array in part.items()}
        return {name: array for name, array in found.items() if array is not None}

    def dump(self, directory: Any) -> None:
        """One .npy file for each array, and the table as summary.txt."""
        folder = Path(directory).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in self.arrays().items():
            np.save(folder / f"{name}.npy", array)
        (folder / "summary.txt").write_text(f"{self}\n", encoding="utf-8")

    def __repr__(self) -> str:
        rows = [[name, shape_text(x.shape), *_statistics(x)] for name, x in self.arrays().items()]
        return f"loss {self.loss:.6g}\n{table(['array', 'shape', 'mean', 'std', 'min', 'max'], rows)}"


def _statistics(x: Any) -> list[float | None]:
    """The mean, the standard deviation, the minimum and the maximum."""
    if not x.size:
        return [None] * 4
    x = np.asarray(x, "float64")
    unit = float(np.max(abs(x), initial=0, where=np.isfinite(x))) or 1.0  # keeps the squares in range
    with np.errstate(all="ignore"):
        return [
            float(np.mean(x / unit)) * unit,
            float(np.std(x / unit)) * unit,
            float(x.min()),
            float(x.max()),
        ]


def _listed(value: Any) -> list[Any]:
    return list(parts_of(value).values())


def _called_layers(net: Layer, context: Context, inputs: Sequence[sg.In]) -> dict[str, Layer]:
    """The listed layers that ran, but for those in a step of `scan`, whose values exist only inside it."""
    given = variables_behind(*_listed(context.calls[net][1])) | {x.variable for x in inputs}

    def is_outside_scan(output: Any) -> bool:
        return all(isinstance(x, SharedVariable) for x in variables_behind(*_listed(output)) - given)

    layers, calls = net._listed_layers().items(), context.calls
    return {name: layer for name, layer in layers if layer in calls and is_outside_scan(calls[layer][1])}


def inspect(
    objective: Objective,
    batch: Examples,
    updates: Mapping[SharedVariable, Any],
    training: bool,
    mode: str | None,
) -> Inspection:
    net = objective.net
    graph = objective.graph(batch.kind, training=training)
    calls = graph.context.calls
    layers = _called_layers(net, graph.context, graph.inputs)
    outputs = [x for layer in layers.values() for x in _listed(calls[layer][1])]
    weights = [weight for layer in layers.values() for weight in layer.weights.values()]
    # Asking for the gradient of a softmax's output turns off the stable form, so that one is asked apart.
    last = [x for x in _listed(calls[net][1]) if "float" in x.dtype]
    gradients: dict[Variable, Variable] = {}
    others = [x for x in (*outputs, *weights) if x not in set(last) and "float" in x.dtype]
    for loss, targets in (
        (graph.plain_loss, last),
        (graph.plain_loss, [x for x in others if x in graph.skipped]),
        (graph.loss, [x for x in others if x not in graph.skipped]),
    ):
        if targets:
            gradients.update(zip(targets, sg.grad(loss, targets, disconnected_inputs="ignore"), strict=True))
    wanted = [graph.loss, *outputs, *gradients.values()]
    function = sg.function(graph.inputs, wanted, mode, no_default_updates=True, on_unused_input="ignore")
    with net.fresh_state():
        value = dict(zip(wanted, function(*batch.arguments(batch.counts(), batch.counts())), strict=True))
    found = Inspection()
    found.loss = float(value[graph.loss])
    for name, layer in layers.items():
        output = calls[layer][1]
        found[name] = LayerValues(
            mapped(value.__getitem__, output),
            mapped(lambda x: value[gradients[x]] if x in gradients else None, output),
            values_of(layer.weights),
            {key: value[gradients[x]] for key, x in layer.weights.items()},
            {key: updates[x].copy() for key, x in layer.weights.items() if x in updates},
        )
    return found


class LayerTime(NamedTuple):
    forward: float  # seconds
    backward: float


class Timings(dict[str, LayerTime]):
    """Each layer's times, by its name. It prints as a table."""

    total: float  # an inner layer counts once, as a part of the one that holds it

    def __repr__(self) -> str:
        rows = [
            [name, round(x.forward * 1e6), round(x.backward * 1e6), round(100 * sum(x) / self.total)]
            for name, x in self.items()
        ]
        return table(["layer", "forward, us", "backward, us", "share, %"], rows)


def time_layers(
    net: Layer, x: Any, *, mask: Any = None, repeats: int = 9, mode: str | None = None
) -> Timings:
    """The median time of each layer's two passes over the batch `x`, in training mode.

    Each layer is compiled alone. In a real step neighbours fuse, so that takes less than the sum.
    """
    batch = net._batch_of(x, mask)
    signature = Signature.of(batch, net._walk())
    arguments = signature.arguments(batch)
    inputs, _, context = net._graph(signature, training=True)

    def compiled(extra: list[Variable], outputs: Any) -> sg.Function:
        return sg.function(
            [*inputs, *extra], outputs, mode, no_default_updates=True, on_unused_input="ignore"
        )

    def seconds(function: sg.Function, *extra: Any) -> float:
        function(*arguments, *extra)
        return statistics.median(
            timeit.repeat(lambda: function(*arguments, *extra), repeat=repeats, number=1)
        )

    layers = _called_layers(net, context, inputs)
    inner = {part for layer in layers.values() for part in layer._walk()[1:]}
    timings = Timings()
    with net.fresh_state():
        for name, layer in layers.items():
            sources, outputs = map(_listed, context.calls[layer])
            data = set(_listed(context.calls[net][0]))  # it needs no gradient
            cut = list(dict.fromkeys(x for x in sources if x not in data and getattr(x, "op", None)))
            outputs = [x for x in outputs if "float" in x.dtype]
            values = compiled([], [*cut, *outputs])(*arguments)
            forward, backward = seconds(compiled(cut, outputs), *values[: len(cut)]), 0.0
            if outputs and (targets := [*layer.parameters, *(x for x in cut if "float" in x.dtype)]):
                cotangents = [x.type() for x in outputs]
                cost = T.sum([T.sum(x * g) for x, g in zip(outputs, cotangents, strict=True)])
                gradients = sg.grad(cost, targets, disconnected_inputs="ignore")
                backward = seconds(compiled([*cut, *cotangents], [*outputs, *gradients]), *values) - forward
            timings[name] = LayerTime(forward, max(backward, 0.0))
    timings.total = sum(sum(timings[name]) for name, layer in layers.items() if layer not in inner)
    return timings
