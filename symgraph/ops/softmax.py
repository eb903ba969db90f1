"""Ops that rewrites must recognise by name. They expand into primitives before lowering."""

from importlib import import_module
from typing import Any

import numpy as np

from symgraph.graph.variable import Array, Op, Variable
from symgraph.ops.reductions import Reduction, Sum, wide
from symgraph.ops.views import insert_axes


def total(x: Variable, axes: tuple[int, ...]) -> Variable:
    """The sum over `axes`, which stay as unit axes."""
    return insert_axes(Sum(axes)(x), axes)


def _shifted(x: Array, axes: tuple[int, ...]) -> Any:
    return wide(x) - x.max(axes, keepdims=True, initial=-np.inf)


class Softmax(Op):
    axes: tuple[int, ...]

    def evaluate(self, *values: Array) -> Any:
        weights = np.exp(_shifted(values[0], self.axes))
        return weights / weights.sum(self.axes, keepdims=True)

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        return node * (g - total(g * node, self.axes))


class LogSoftmax(Op):
    axes: tuple[int, ...]

    def evaluate(self, *values: Array) -> Any:
        shifted = _shifted(values[0], self.axes)
        return shifted - np.log(np.exp(shifted).sum(self.axes, keepdims=True))

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        return g - Softmax(self.axes)(node.inputs[0]) * total(g, self.axes)


class LogSumExp(Reduction):
    def evaluate(self, *values: Array) -> Any:
        (x,) = values
        if x.size == 0:
            return np.log(x.sum(self.axes))
        return import_module("scipy.special").logsumexp(wide(x), self.axes)

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        return insert_axes(g, self.axes) * Softmax(self.axes)(node.inputs[0])
