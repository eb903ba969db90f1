"""Activation functions, by name and as layers."""

import math
from collections.abc import Callable
from typing import Any

import symgraph.tensor as T
from symgraph import Variable
from symgraph.nn.arguments import named, number, refuse_class, whole
from symgraph.nn.context import Context
from symgraph.nn.layer import Layer

Function = Callable[[Variable], Variable]

ACTIVATIONS: dict[str, Function] = {
    "linear": lambda x: x,
    "relu": T.nnet.relu,
    "leaky_relu": lambda x: T.nnet.relu(x, 0.01),
    "elu": T.nnet.elu,
    "selu": T.nnet.selu,
    "gelu": lambda x: 0.5 * x * (1 + T.erf(x * math.sqrt(0.5))),
    "silu": lambda x: x * T.nnet.sigmoid(x),
    "sigmoid": T.nnet.sigmoid,
    "tanh": T.tanh,
    "softplus": T.nnet.softplus,
    "softsign": T.nnet.softsign,
    "softmax": T.nnet.softmax,
}


class Activated(Layer):
    """A layer that ends in an activation: a name, None, or a function of a variable."""

    def __init__(self, activation: str | Function | None, **options: Any) -> None:
        super().__init__(**options)
        refuse_class("the activation", activation)
        self._activation = activation or "linear"  # a name stays one, so that the layer pickles
        if not callable(self._activation):
            named("activation", self._activation, ACTIVATIONS)

    def activation(self, x: Variable) -> Variable:
        chosen = self._activation
        return (chosen if callable(chosen) else named("activation", chosen, ACTIVATIONS))(x)


class Activation(Activated):
    """An activation alone: a name, or a function of a variable."""

    def forward(self, x: Variable, context: Context) -> Variable:
        return self.activation(x)


class _Fixed(Activation):
    _function: str

    def __init__(self, **options: Any) -> None:
        super().__init__(self._function, **options)


class ReLU(_Fixed):
    _function = "relu"


class ELU(_Fixed):
    _function = "elu"


class SELU(_Fixed):
    _function = "selu"


class GELU(_Fixed):
    _function = "gelu"


class SiLU(_Fixed):
    _function = "silu"


class Sigmoid(_Fixed):
    _function = "sigmoid"


class Tanh(_Fixed):
    _function = "tanh"


class Softplus(_Fixed):
    _function = "softplus"


class Softmax(_Fixed):
    """Over the last axis."""

    _function = "softmax"


class LeakyReLU(Layer):
    def __init__(self, slope: float = 0.01, **options: Any) -> None:
        super().__init__(**options)
        self.slope = number("slope", slope)

    def forward(self, x: Variable, context: Context) -> Variable:
        return T.nnet.relu(x, self.slope)


class Maxout(Layer):
    """The largest of each `pieces` adjacent features, or of an image's channels."""

    def __init__(self, pieces: int = 2, **options: Any) -> None:
        super().__init__(**options)
        self.pieces = whole("pieces", pieces)

    def forward(self, x: Variable, context: Context) -> Variable:
        axis, sizes = feature_axis(x), list(x.shape)
        width = x.type.shape[axis]
        if width is not None and width % self.pieces:
            raise ValueError(f"{self.name} cannot split {width} features into groups of {self.pieces}")
        sizes[axis : axis + 1] = [(width or sizes[axis]) // self.pieces, self.pieces]
        return T.max(x.reshape(sizes), axis + 1)

    def example(self, rng: Any) -> Any:
        return rng.standard_normal((5, 3 * self.pieces))


def feature_axis(x: Variable) -> int:
    """Images have their channels second; vectors and sequences have their features last."""
    return 1 if x.ndim > 3 else x.ndim - 1
