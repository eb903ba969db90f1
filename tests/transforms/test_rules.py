"""The JVP and batch rules of every op, from the tables of ops and of tensor functions."""

import itertools

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.arguments import as_list
from symgraph.graph.composite import Composite
from symgraph.graph.traversal import leaves
from symgraph.graph.variable import COMPLEX, FLOATS, Op
from tests.helpers import assert_same, like
from tests.ops.test_native import ARGUMENTS, matrices, public_functions, required_count
from tests.tensor.table import CASES

FUNCTIONS = public_functions()
each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def arrays(case, rng, *rows):
    length = max(case.shortest, min(4, case.longest))
    return [rng.standard_normal([*rows, *(length if n == "n" else n for n in s)]) for s in case.shapes]


def function(inputs, outputs, mode="numpy"):
    return sg.function(inputs, outputs, mode=mode, on_unused_input="ignore")


@each_case
def test_jvp_is_the_transpose_of_vjp(case, rng):
    point, along = arrays(case, rng), arrays(case, rng)
    xs, ts = [like(x) for x in point], [like(x) for x in point]
    y = case.build(*xs).astype("float64")
    weights = T.sin(T.arange(y.size) + 1.0).reshape(y.shape, ndim=y.ndim).astype("float64")
    pairs = zip(T.Lop(y, xs, weights, disconnected_inputs="ignore"), ts, strict=True)
    backward = [(g * t).sum() for g, t in pairs]
    forward = [(T.Rop(y, x, t, "ignore") * weights).sum() for x, t in zip(xs, ts, strict=True)]
    together = (T.Rop(y, xs, ts, "ignore") * weights).sum()
    found, wanted = function([*xs, *ts], [T.stack([*forward, together]), T.stack(backward)])(*point, *along)
    np.testing.assert_allclose(found, [*wanted, wanted.sum()], rtol=1e-9, atol=1e-11)


@each_case
def test_vmap_is_a_loop_over_the_rows_whichever_arguments_are_mapped(case, rng):
    batch = arrays(case, rng, 3)
    stacks, row = [like(x) for x in batch], [like(x[0]) for x in batch]
    one = function(row, case.build(*row))
    for axes in set(itertools.product([0, None], repeat=len(batch))) - {(None,) * len(batch)}:
        given = [x if a == 0 else x[0] for x, a in zip(stacks, axes, strict=True)]
        f = function(stacks, sg.vmap(case.build, axes)(*given))
        rows = [one(*(x[k if a == 0 else 0] for x, a in zip(batch, axes, strict=True))) for k in range(3)]
        if len({y.shape for y in rows}) == 1:
            assert_same(f(*batch), np.stack(rows), slack=1000)
        else:
            with pytest.raises(ValueError, match="changes a shape"):
                f(*batch)


def random_like(x, rng, *rows):
    """Floats between 0 and 1, and square matrices that are positive definite. Integers stay as they are."""
    value = np.broadcast_to(x.get_value(), rows + x.get_value().shape)
    if x.dtype not in FLOATS:
        return value
    value = rng.uniform(0.2, 0.4, value.shape)
    return (value + value.swapaxes(-1, -2)) / 4 + 0.5 * np.eye(3) if x.get_value().shape == (3, 3) else value


def call(name):
    """The tensors that a public function gives, and the shared floats that they depend on."""
    f = FUNCTIONS[name]
    result = f(*(ARGUMENTS[name]() if name in ARGUMENTS else matrices(required_count(f))))
    values = [x.data if isinstance(x, Composite) else x for x in as_list(result)]
    return values, [x for x in leaves(values) if isinstance(x, sg.SharedVariable) and x.dtype in FLOATS]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_public_function(name, rng):
    values, sources = call(name)
    if not sources:
        return
    cost = T.add(*(T.sin(y.real + 2 * y.imag if y.dtype in COMPLEX else y * 1.0).sum() for y in values))
    xs = [x.type() for x in sources]
    try:
        slopes = T.grad(cost, sources, disconnected_inputs="ignore")
    except NotImplementedError:  # the first argument is the order of a function
        sources[0].set_value(np.ones((3, 3)))
        sources, xs = sources[1:], xs[1:]
        slopes = T.grad(cost, sources, disconnected_inputs="ignore")
    along = [T.constant(rng.standard_normal(x.get_value().shape)) for x in sources]
    backward = T.add(*((g * t).sum() for g, t in zip(slopes, along, strict=True)))
    outputs = [T.Rop(cost, sources, along, "ignore"), backward, *values]

    def row(*xs):
        return sg.clone(outputs, dict(zip(sources, xs, strict=True)))

    batch = [random_like(x, rng, 2) for x in sources]
    stacks = [like(x) for x in batch]
    options = {"mode": "numpy", "on_unused_input": "ignore", "no_default_updates": True}
    one = sg.function(xs, row(*xs), **options)
    rows = [np.stack(ys) for ys in zip(*(one(*(x[k] for x in batch)) for k in range(2)), strict=True)]
    np.testing.assert_allclose(rows[0], rows[1], 1e-6, 1e-9)
    assert_same(sg.function(stacks, sg.vmap(row)(*stacks), **options)(*batch), rows, slack=1e4)


def kinds_of_op():
    kinds = [x for x in Op.constructors.values() if isinstance(x, type) and issubclass(x, Op)]
    kinds = [x for x in kinds if x.__module__.startswith("symgraph.") and "compat" not in x.__module__]
    # These are evaluated at once, and are in no user's graph.
    kinds = [x for x in kinds if x.__name__ not in ("Distinct", "Columns")]
    return [kind for kind in kinds if kind.compute is not Op.compute or kind.evaluate is not Op.evaluate]


def test_each_op_has_a_batch_rule_or_a_reason_for_a_loop():
    looped = {x.__name__ for x in kinds_of_op() if x.batch is Op.batch and x.batched is Op.batched}
    in_python = {"Print", "ArrayCall", "FindPattern", "PoissonQuantile"}
    of_sizes = {"Iota", "AtMost", "TruePositions"}  # the driver loops over all that reads a mapped size
    made_by_rewrites = {"AddTotals", "LastOccurrence"}
    solvers = {"Macro", "Solver", "_Implicit", "Root", "FixedPoint"}  # each row takes its own steps
    assert looped == in_python | of_sizes | made_by_rewrites | solvers


def test_each_op_with_a_vjp_has_a_jvp_rule_or_a_reason_for_transposing():
    def is_linear(kind):
        return slice(0) != (
            kind.copied_inputs if kind.linear_inputs is Op.linear_inputs else kind.linear_inputs
        )

    kinds = [x for x in kinds_of_op() if x.vjp is not Op.vjp or x.input_vjp is not Op.input_vjp]
    transposed = {
        x.__name__ for x in kinds if x.jvp is Op.jvp and x.input_jvp is Op.input_jvp and not is_linear(x)
    }
    given_only_a_vjp, of_optimisers = {"ArrayCall", "ReplacedGrad"}, {"Outlined"}
    assert transposed == given_only_a_vjp | of_optimisers
