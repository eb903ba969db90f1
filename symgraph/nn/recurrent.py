"""GRU and LSTM, on sequences of shape (batch, time, features)."""

from typing import Any

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph import Variable
from symgraph.nn.arguments import whole
from symgraph.nn.context import Context
from symgraph.nn.layer import Layer

sigmoid = T.nnet.sigmoid


class Recurrent(Layer):
    """`layers` cells, each of which reads the sequence that the one below gives.

    Where the mask is zero, a step leaves the state as it was. With `stateful`, each row starts where that
    row of the previous batch ended, until `reset_state()`; gradients stop at the start of the batch.
    """

    _gates: int
    _states: tuple[str, ...]  # the first is the output

    def __init__(
        self,
        inputs: int,
        size: int,
        layers: int = 1,
        *,
        return_sequences: bool = True,
        stateful: bool = False,
        init: Any = "glorot_uniform",
        recurrent_init: Any = "orthogonal",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.inputs, self.size = whole("inputs", inputs), whole("size", size)
        self.layers = whole("layers", layers)
        self.return_sequences, self.stateful = return_sequences, stateful
        for depth in range(self.layers):
            self.add_weight(f"W{depth}", (self.size if depth else self.inputs, self._gates * self.size), init)
            self.add_weight(f"U{depth}", (self.size, self._gates * self.size), recurrent_init)
            self._add_biases(depth)
        if stateful:
            empty = np.zeros((0, self.size), self.dtype)
            names = [f"{name}{depth}" for depth in range(self.layers) for name in self._states]
            self._carried |= {name: sg.shared(empty, name, shape=(None, self.size)) for name in names}

    def _add_biases(self, depth: int) -> None:
        raise NotImplementedError

    def _step(self, depth: int, driven: Variable, *states: Variable) -> list[Variable]:
        """The next states, given `driven`, the step's x @ W + b."""
        raise NotImplementedError

    def _split(self, gates: Variable) -> list[Variable]:
        return [gates[:, n * self.size : (n + 1) * self.size] for n in range(self._gates)]

    def forward(self, x: Variable, context: Context) -> Variable:
        self._require_axes(x, "batch", "time", "features")
        x = self._input(x, self.inputs)
        sequence, present = T.swapaxes(x, 0, 1), None
        if context.mask is not None and context.mask.ndim == 2:
            present = (T.specify_shape(context.mask, [x.shape[0], x.shape[1]]) > 0).T[:, :, None]
            sequence = T.switch(present, sequence, 0)  # NaN in the padding would reach the gradient of W
        for depth in range(self.layers):
            sequence = self._run(depth, sequence, present, context)
        result = T.swapaxes(sequence, 0, 1) if self.return_sequences else sequence[-1]
        return T.specify_shape(result, [*[None] * (result.ndim - 1), self.size])

    def _run(self, depth: int, sequence: Variable, present: Variable | None, context: Context) -> Variable:
        def step(driven: Variable, *states: Variable) -> list[Variable]:
            return self._step(depth, driven, *states)

        def masked_step(driven: Variable, is_present: Variable, *states: Variable) -> list[Variable]:
            return [T.switch(is_present, *pair) for pair in zip(step(driven, *states), states, strict=True)]

        names = [f"{name}{depth}" for name in self._states]
        driven = T.dot(sequence, self.weights[f"W{depth}"]) + self.weights[f"b{depth}"]
        histories, _ = sg.scan(
            step if present is None else masked_step,
            sequences=[driven] if present is None else [driven, present],
            outputs_info=[self._start(name, sequence.shape[1], context) for name in names],
            return_list=True,
        )
        if self.stateful:
            context.updates |= {self._carried[name]: x[-1] for name, x in zip(names, histories, strict=True)}
        outputs: Variable = histories[0]
        return outputs

    def _start(self, name: str, rows: Variable, context: Context) -> Variable:
        if not self.stateful:
            return T.zeros([rows, self.size], self.dtype)
        state = context.current(self._carried[name])
        held = state.shape[0]
        fits = sg.Assert(f"the batch size of {self.name} changed; call reset_state() first", "ValueError")
        padded = T.pad(state, [(0, T.maximum(rows - held, 0)), (0, 0)])[:rows]  # a reset state has no rows
        return fits(padded, T.eq(held, 0) | T.eq(held, rows))

    def example(self, rng: Any) -> Any:
        return rng.standard_normal((3, 4, self.inputs))


class GRU(Recurrent):
    """The gates are in the order reset, update, candidate. The reset gate multiplies h @ U + d."""

    _gates, _states = 3, ("h",)

    def _add_biases(self, depth: int) -> None:
        self.add_weight(f"b{depth}", (3 * self.size,), "zeros")
        self.add_weight(f"d{depth}", (3 * self.size,), "zeros")

    def _step(self, depth: int, driven: Variable, *states: Variable) -> list[Variable]:
        (h,) = states
        x_reset, x_update, x_candidate = self._split(driven)
        h_reset, h_update, h_candidate = self._split(
            h @ self.weights[f"U{depth}"] + self.weights[f"d{depth}"]
        )
        candidate = T.tanh(x_candidate + sigmoid(x_reset + h_reset) * h_candidate)
        return [candidate + sigmoid(x_update + h_update) * (h - candidate)]


class LSTM(Recurrent):
    """The gates are in the order input, forget, candidate, output. The forget gate starts mostly open."""

    _gates, _states = 4, ("h", "c")

    def _add_biases(self, depth: int) -> None:
        self.add_weight(f"b{depth}", (4 * self.size,), np.repeat([0, 1, 0, 0], self.size))

    def _step(self, depth: int, driven: Variable, *states: Variable) -> list[Variable]:
        h, c = states
        write, keep, candidate, read = self._split(driven + h @ self.weights[f"U{depth}"])
        c = sigmoid(keep) * c + sigmoid(write) * T.tanh(candidate)
        return [sigmoid(read) * T.tanh(c), c]
