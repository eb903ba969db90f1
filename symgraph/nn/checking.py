"""`check_layer`: what every layer must get right, for people who write their own."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.nn.architecture import NotRebuildable
from symgraph.nn.arguments import refuse_class
from symgraph.nn.batches import Batch, Signature, as_batch
from symgraph.nn.component import FORCED_DTYPE
from symgraph.nn.layer import Layer, load
from symgraph.nn.optimizers import SGD
from symgraph.nn.parts import mapped, named_part, parts_of
from symgraph.nn.storage import values_of


def check_layer(
    layer: Layer, x: Any = None, *, mask: Any = None, seed: int = 0, mode: str | None = None
) -> None:
    """Raise AssertionError, with the reason, unless the layer passes on the batch `x` or on its `example`.

    The checks are finite differences, batch invariance, freezing and a save round trip. They run on a float64
    twin that is built from the same arguments, so the layer itself is left alone.
    """
    refuse_class("the layer", layer)
    rng = np.random.default_rng(seed)
    batch = as_batch(layer.example(rng) if x is None else x, mask)
    batch = batch._replace(x=mapped(lambda x: x.astype("float64") if x.dtype.kind == "f" else x, batch.x))
    forced = FORCED_DTYPE.set("float64")
    try:
        twin = _rebuilt(layer, {})
        twin.initialize(seed)
        for weight in twin.unfreeze().parameters:  # first weights of 0 and 1 would hide mistakes
            value = weight.get_value()
            weight.set_value(value + 0.1 * rng.standard_normal(value.shape))
        checker = _Checker(twin, batch, rng, mode)
        checker.check_gradients(training=False)
        checker.check_gradients(training=True)
        checker.check_batch_invariance()
        checker.check_round_trip()
        checker.check_freezing()
    finally:
        FORCED_DTYPE.reset(forced)


def _rebuilt(value: Any, made: dict[Layer, Layer]) -> Any:
    if isinstance(value, Layer):
        if value not in made:
            args, kwargs = _rebuilt(value._arguments, made)
            made[value] = type(value)(*args, **kwargs)
        return made[value]
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(item, made) for item in value)
    return {key: _rebuilt(item, made) for key, item in value.items()} if type(value) is dict else value


class _Checker:
    def __init__(self, layer: Layer, batch: Batch, rng: np.random.Generator, mode: str | None) -> None:
        self.layer, self.batch, self.rng, self.mode = layer, batch, rng, mode
        self.signature = Signature.of(batch, layer._walk())
        self.arguments = self.signature.arguments(batch)
        self.outputs = self.predict(batch)
        is_double = all(y.dtype == "float64" for y in self.outputs if y.dtype.kind == "f")
        self.step, self.tolerance = (1e-6, 1e-5) if is_double else (1e-3, 2e-2)
        self.projections = [rng.uniform(0.5, 1.5, y.shape) for y in self.outputs]

    def require(self, holds: Any, problem: str) -> None:
        if not holds:
            raise AssertionError(f"{type(self.layer).__name__} fails its check of {problem}")

    def predict(self, batch: Batch, layer: Layer | None = None) -> list[Any]:
        layer = self.layer if layer is None else layer
        with layer.fresh_state():
            output = layer.predict(batch.x, batch.rows, mask=batch.mask, mode=self.mode)
        return list(parts_of(output).values())

    def are_close(self, first: list[Any], second: list[Any]) -> bool:
        pairs = zip(first, second, strict=True)
        return all(
            np.shape(a) == np.shape(b) and np.allclose(a, b, self.tolerance, self.tolerance) for a, b in pairs
        )

    def cost(self, training: bool) -> tuple[list[sg.In], Any, Any]:
        """The inputs, a number that depends on every output, and the layer's own updates."""
        inputs, output, context = self.layer._graph(self.signature, training=training)
        pairs = zip(parts_of(output).values(), self.projections, strict=True)
        return inputs, sum(T.sum(y * projection) for y, projection in pairs), context.updates

    def real_inputs(self, inputs: list[sg.In]) -> dict[str, Any]:
        """Those that have a gradient, by name."""
        parts = zip(self.signature.parts, inputs, strict=False)  # the mask comes after them
        return {named_part("the input", x.key): given.variable for x, given in parts if "float" in x.dtype}

    def check_gradients(self, training: bool) -> None:
        """Along a random direction in each weight and in each input. No state moves, so draws repeat."""
        inputs, cost, _ = self.cost(training)
        trained = set(self.layer.parameters)
        named = {name: w for name, w in self.layer.variables().items() if w in trained}
        named |= self.real_inputs(inputs)
        gradients = sg.grad(cost, list(named.values()), disconnected_inputs="ignore")
        run = sg.function(
            inputs, [cost, *gradients], self.mode, no_default_updates=True, on_unused_input="ignore"
        )
        given = {x.variable: value for x, value in zip(inputs, self.arguments, strict=True)}
        for (name, variable), gradient in zip(named.items(), run(*self.arguments)[1:], strict=True):
            centre = given[variable] if variable in given else variable.get_value()
            direction, costs = self.rng.normal(size=gradient.shape), []
            for offset in (self.step, -self.step, 0):
                moved = np.asarray(centre + offset * direction, centre.dtype)
                if variable in given:
                    given[variable] = moved
                else:
                    variable.set_value(moved)
                costs.append(run(*given.values())[0])
            measured, derived = (costs[0] - costs[1]) / (2 * self.step), np.sum(gradient * direction)
            self.require(
                self.are_close([derived], [measured]),
                f"finite differences: in {'training' if training else 'inference'}, the gradient in {name} "
                f"gives a slope of {derived:.6g}, but the values give {measured:.6g}",
            )

    def check_batch_invariance(self) -> None:
        for row in range(self.batch.rows):
            alone = slice(row, row + 1)
            self.require(
                self.are_close(self.predict(self.batch.take(alone)), [y[alone] for y in self.outputs]),
                f"batch invariance: in inference, row {row} gives another output alone than in the batch",
            )

    def train(self) -> None:
        inputs, cost, updates = self.cost(training=True)
        if weights := self.layer.parameters:
            updates |= SGD(1e-3).updates(sg.grad(cost, weights, disconnected_inputs="ignore"), weights)
        with self.layer.fresh_state():
            sg.function(inputs, cost, self.mode, updates, on_unused_input="ignore")(*self.arguments)

    def check_round_trip(self) -> None:
        self.train()  # so that there are statistics to lose
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "layer.safetensors")
            self.layer.save(path)
            try:
                loaded = load(path)
            except NotRebuildable:
                loaded = _rebuilt(self.layer, {})
                loaded.load_weights(path)
        pairs = zip(self.predict(self.batch, loaded), self.predict(self.batch), strict=True)
        self.require(
            all(np.array_equal(a, b, equal_nan=True) for a, b in pairs),
            "a save round trip: the loaded layer gives other outputs. "
            "Is every value made by add_weight or add_state?",
        )

    def check_freezing(self) -> None:
        def input_gradient() -> Any:
            inputs, cost, _ = self.cost(training=False)
            gradients = sg.grad(cost, list(self.real_inputs(inputs).values()), disconnected_inputs="ignore")
            return sg.function(inputs, gradients, self.mode, on_unused_input="ignore")(*self.arguments)

        before, flowing = values_of(self.layer.variables()), input_gradient()
        self.layer.freeze()
        self.train()
        for name, value in values_of(self.layer.variables()).items():
            is_key = value.dtype == "uint64"  # a frozen Dropout still draws
            self.require(is_key or np.array_equal(value, before[name]), f"freezing: training changed {name}")
        self.require(self.are_close(input_gradient(), flowing), "freezing: the input's gradient changed")
