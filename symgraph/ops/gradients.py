"""The identity, with an altered gradient."""

from dataclasses import dataclass

from symgraph.graph.variable import Variable
from symgraph.ops.scalar import Maximum, Minimum
from symgraph.ops.views import Identity


@dataclass(frozen=True)
class ZeroGrad(Identity):
    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        return None


@dataclass(frozen=True)
class DisconnectedGrad(ZeroGrad):
    """What lies behind it also counts as disconnected."""


@dataclass(frozen=True)
class GradClip(Identity):
    low: float
    high: float

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        return Minimum(Maximum(g, self.low), self.high)


@dataclass(frozen=True)
class GradScale(Identity):
    factor: float

    def grad(self, g: Variable, node: Variable, position: int) -> Variable | None:
        return g * self.factor
