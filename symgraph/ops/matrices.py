"""What the ops of linear algebra share: stacks of matrices, LAPACK, and the masks that gradients use."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from symgraph.graph.sizes import PLAIN, Dim, Dims, Operand, RuleError, Sizes
from symgraph.graph.variable import Array, Variable, constant
from symgraph.ops.host import JointOp
from symgraph.ops.scalar import Eq, Switch
from symgraph.ops.views import SumTo, mT, positions, sizes_of


class MatrixOp(JointOp):
    """It works on the last two axes of each input. The axes before those are a stack, and broadcast."""

    may_be_weak = False

    def cores(self, sizes: Sizes, *shapes: Dims) -> list[Dims]:
        """The shape of each result for one matrix of each input."""
        raise NotImplementedError(self.name)

    def dtypes(self, dtype: str) -> dict[int, str]:
        """The results that do not have the first input's dtype."""
        return {}

    def each(self, *matrices: Array) -> Sequence[Any]:
        """The results for one matrix of each input, none of which is empty."""
        raise NotImplementedError(self.name)

    def of_nothing(self, cores: Sequence[Dims]) -> Sequence[Any]:
        """The results for an empty matrix. One that is not empty itself is a full basis."""
        return [np.eye(*shape) if len(shape) == 2 else 0 for shape in cores]

    def dtype(self, *inputs: Variable) -> str:
        return self.dtypes(inputs[0].dtype).get(self.index, inputs[0].dtype)

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        stack = sizes.broadcast([x.shape[:-2] for x in inputs], "cannot broadcast the stacks {0} and {1}")
        return stack + self.cores(sizes, *(x.shape[-2:] for x in inputs))[self.index]

    def compute(self, *values: Array) -> Sequence[Any]:
        if all(x.ndim == 2 and x.size for x in values):
            return self.each(*values)
        stack = np.broadcast_shapes(*(x.shape[:-2] for x in values))
        cores, dtype = self.cores(PLAIN, *(x.shape[-2:] for x in values)), values[0].dtype.name
        results = [np.empty(stack + core, self.dtypes(dtype).get(n, dtype)) for n, core in enumerate(cores)]
        stacks = [np.broadcast_to(x, stack + x.shape[-2:]) for x in values]
        is_empty = not all(x.size for x in values)
        for at in np.ndindex(stack):
            found = self.of_nothing(cores) if is_empty else self.each(*(x[at] for x in stacks))
            for result, value in zip(results, found, strict=True):
                result[at] = value
        return results


@cache
def lapack(name: str, dtype: np.dtype[Any]) -> Any:
    """SciPy's bare wrapper: its friendlier functions cost more than a small factorisation does."""
    return import_module("scipy.linalg").get_lapack_funcs(name, dtype=dtype)


def failure(message: str) -> RuleError:
    return RuleError(message, np.linalg.LinAlgError)


def side(sizes: Sizes, shape: Dims) -> Dim:
    return sizes.same(shape[0], shape[1], "{0} must be square")


def summed_like(g: Variable, x: Variable) -> Variable:
    return SumTo()(g, *sizes_of(x)) if g.ndim > 2 else g


def _rows_and_columns(x: Variable) -> tuple[Variable, Variable]:
    return positions(sizes_of(x)[-2], 0, 2), positions(sizes_of(x)[-1], 1, 2)


def on_diagonal(x: Variable) -> Variable:
    return Eq(*_rows_and_columns(x))


def triangle(x: Variable, lower: bool, diagonal: float = 1) -> Variable:
    """One triangle of `x`, with its diagonal scaled."""
    rows, columns = _rows_and_columns(x)
    zero = constant(0, dtype=x.dtype)
    inside = Switch(rows > columns if lower else rows < columns, x, zero)
    return Switch(Eq(rows, columns), x * diagonal, inside) if diagonal else inside


def folded(g: Variable, lower: bool) -> Variable:
    """The gradient in the one triangle that was read as a symmetric matrix."""
    return triangle(g + mT(g), lower, 0.5)
