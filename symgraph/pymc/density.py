"""A model's log density, and the values that a trace records, as functions of one flat vector."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import SharedVariable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.utils import rewrite_graph

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.evaluation import evaluate
from symgraph.graph.sizes import PLAIN, Operand
from symgraph.graph.traversal import substitute, toposort
from symgraph.graph.variable import Array, Constant, TensorType, Variable
from symgraph.ops.bodies import dependents
from symgraph.ops.inference import infer, size_nodes
from symgraph.ops.views import Shape
from symgraph.pymc.simplifying import with_exponentials_merged, without_supports
from symgraph.pymc.translation import Checks, is_generator, translate, translating, type_of
from symgraph.rewrites import optimize
from symgraph.rewrites.invariants import (
    invariant_terms,
    values_of,
    with_constants_folded,
    with_early_bounds_checks,
    with_lookup_tables,
    with_tall_data_transposed,
)

# A chain has one core, so only the cache can gain from dividing a loop. An undivided one fuses with more.
_WORK_WORTH_BLOCKS = 1 << 22

Shapes = tuple[tuple[int, ...], ...]


class NotForNutsError(NotImplementedError):
    """The model needs other step methods than NUTS."""


Data = dict[Any, Variable]  # the input that stands for each of PyTensor's shared variables


def _lowered(expressions: Sequence[Any]) -> tuple[Any, Data]:
    """A copy of a graph without named dimensions, and its data."""
    graph = FunctionGraph(outputs=list(expressions), clone=True, copy_inputs=False)
    rewrite_graph(graph, include=["lower_xtensor"])
    return graph, {x: type_of(x)(x.name) for x in graph.inputs if isinstance(x, SharedVariable)}


def _values(data: Data) -> dict[Variable, Array]:
    """A random generator is in a graph only for the shapes of its draws, so any key will do."""
    return {
        x: np.zeros((), x.dtype) if is_generator(shared) else np.asarray(shared.get_value(borrow=True))
        for shared, x in data.items()
    }


def shapes_of(variables: Sequence[Variable], data: Data) -> Shapes | None:
    """For the data as they are now. None if a shape is known only from a draw."""
    order, values = toposort(variables), _values(data)
    fixed = {x for shared, x in data.items() if not is_generator(shared)}
    varying = dependents(order, [x for x in order if not (x.op or x in fixed or isinstance(x, Constant))])
    sizes = [x for x in size_nodes(order) if x not in varying]
    with suppress(Exception):  # a size may fail in a branch that is not taken
        values |= zip(sizes, evaluate(sizes, values), strict=True)
    found = infer(order, {x: Operand.of(value) for x, value in values.items()}, PLAIN)
    shapes = tuple(found[x].shape for x in variables)
    return shapes if all(isinstance(size, int) for shape in shapes for size in shape) else None


def unconstrained(model: Any) -> tuple[list[Variable], Data]:
    """The free variables as the sampler sees them. They are of use for their shapes."""
    transforms = model.rvs_to_transforms
    values = [transforms[x].forward(x, *x.owner.inputs) if transforms.get(x) else x for x in model.free_RVs]
    graph, data = _lowered(values)
    return translate(graph.outputs, data), data


class Translated:
    """Some of a model's PyTensor expressions, in terms of the flat vector of its free variables."""

    def __init__(self, model: Any, expressions: Sequence[Any], shapes: Shapes) -> None:
        bounds = list(accumulate(map(math.prod, shapes), initial=0))
        self.flat = T.tensor("float64", shape=(bounds[-1],), name="x")
        self.parts = [
            self.flat[start:stop].reshape(shape) if shape else self.flat[start]
            for (start, stop), shape in zip(pairwise(bounds), shapes, strict=True)
        ]
        known = {x: T.cast(part, x.dtype) for x, part in zip(model.value_vars, self.parts, strict=True)}
        graph, self.data = _lowered(expressions)
        rewrite_pregrad(graph)
        with translating(Checks.MINUS_INFINITY if model.check_bounds else Checks.NOTHING) as context:
            self.results: list[Variable] = translate(graph.outputs, known | self.data)
        self.lacking = context.lacking
        read = set(toposort(self.results, inputs_of=lambda x: () if isinstance(x.op, Shape) else x.inputs))
        if any(is_generator(x) and key in read for x, key in self.data.items()):
            raise NotForNutsError("the model's density, or one of its Deterministics, draws random numbers")


class FunctionOfData:
    """A compiled function of the flat vector. What depends on the data alone is computed once, outside it."""

    def __init__(self, translated: Translated, outputs: Sequence[Variable]) -> None:
        self.flat, self.data = translated.flat, translated.data
        values = _values(self.data)
        outputs = with_lookup_tables(optimize(with_early_bounds_checks(outputs, values)), values)
        outputs = with_constants_folded(outputs)
        outputs = optimize(outputs) if self.data else outputs
        self.terms = invariant_terms(outputs, values) if self.data else []
        self.terms += self.data.values()
        inputs = {term: TensorType(term.dtype, shape=term.type.shape)(term.name) for term in self.terms}
        # The data may get more or fewer rows later, and the code must still fit.
        shapes = [value.shape for value in values.values() if value.ndim]
        widths = {n for shape in shapes for n in shape[1:]} - {shape[0] for shape in shapes}
        options = [
            sg.In(inputs[term], symbolic_axes=_open_axes(term, array, widths))
            for term, array in zip(self.terms, self.arguments(), strict=True)
        ]
        with sg.config.change_flags(parallel_work=_WORK_WORTH_BLOCKS):
            outputs = substitute(outputs, inputs)
            self.function = sg.function([self.flat, *options], outputs, "llvm", on_unused_input="ignore")

    def arguments(self) -> list[Array]:
        """The function's arguments after the flat vector, for the data as they are now."""
        return values_of(self.terms, _values(self.data))


class Record:
    """The values of one draw, as one vector: the free variables, and then the results of `translated`."""

    def __init__(self, translated: Translated) -> None:
        self.translated = translated
        self.function: FunctionOfData | None = None

    def at(self, point: Array) -> tuple[Shapes, FunctionOfData]:
        """The results' shapes, and the function. A shape that depends on values must stay as at `point`."""
        translated, results = self.translated, self.translated.results
        if (shapes := shapes_of(results, translated.data)) is not None:
            self.function = self.function or self._function_of(results)
            return shapes, self.function
        shapes = tuple(
            x.shape for x in evaluate(results, _values(translated.data) | {translated.flat: point})
        )
        pairs = zip(results, shapes, strict=True)
        return shapes, self._function_of([T.specify_shape(x, shape).reshape(shape) for x, shape in pairs])

    def fallback(self, names: Sequence[str], shapes: Shapes) -> Callable[[Array], Array]:
        """For a draw at which the function fails. A result that raises or changes its shape is NaN there."""
        translated, data, reported = self.translated, _values(self.translated.data), set()

        def value(name: str, result: Variable, shape: tuple[int, ...], point: Array) -> Array:
            try:
                (found,) = evaluate([result], data | {translated.flat: point})
                if found.shape != shape:
                    raise ValueError(f"its shape changed from {shape} to {found.shape}")
            except Exception as error:  # a user's op may raise anything
                if name not in reported:
                    reported.add(name)
                    logging.getLogger("pymc").warning(
                        f"{name} is NaN in the draws at which it fails: {error}"
                    )
                return np.full(shape, np.nan)
            return found

        results = list(zip(names, translated.results, shapes, strict=True))
        return lambda point: np.concatenate([point, *(value(*x, point).ravel() for x in results)])

    def _function_of(self, results: Sequence[Variable]) -> FunctionOfData:
        return FunctionOfData(self.translated, [flat_vector([self.translated.flat, *results])])


def _open_axes(term: Variable, array: Array, widths: set[int]) -> Mapping[int, int]:
    lengths = enumerate(zip(term.type.shape, array.shape, strict=True))
    return {axis: max(n, 1) for axis, (static, n) in lengths if static is None and n not in widths}


def density_and_gradient(translated: Translated) -> list[Variable]:
    """Outside the support, the density is -inf and the gradient is 0."""
    (density,) = with_tall_data_transposed(translated.results, _values(translated.data))
    total, conditions = without_supports(with_exponentials_merged(density))
    try:
        slopes = T.grad(total, translated.parts, disconnected_inputs="ignore")
    except NotImplementedError as error:
        raise NotForNutsError(f"the model's density has no gradient: {error}") from error
    total, gradient = T.cast(total, "float64"), flat_vector(slopes)
    if not conditions:
        return [total, gradient]
    is_inside = functools.reduce(T.and_, map(T.all, conditions))
    return [T.switch(is_inside, total, -math.inf), T.switch(is_inside, gradient, 0)]


def flat_vector(values: Sequence[Variable]) -> Variable:
    return T.concatenate([T.cast(x, "float64").ravel() for x in values])
