import inspect

import numpy as np
import pytest
import sympy as S
from sympy.codegen.numpy_nodes import logaddexp

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.traversal import toposort
from symgraph.graph.variable import Constant
from symgraph.ops import scalar, softmax
from symgraph.ops.base import Cast
from symgraph.ops.elemwise import ROWS, Kind
from symgraph.ops.norms import Norm
from symgraph.ops.reductions import Max, Sum
from symgraph.rewrites import algebra, engine, expansion, stability
from symgraph.symbolic import writing
from tests.helpers import assert_same, op_names

a, b, c = S.symbols("a b c", real=True)
x, y, z = T.dscalars("xyz")
SYMBOLS = {x: a, y: b, z: c}
POINTS = np.array([0.3, 0.85]), np.array([1.7, 0.4])


def digits(expression, *point):
    """Its value at exact numbers, to far more digits than a float has."""
    return S.N(expression.subs(dict(zip((a, b, c), map(S.Rational, point), strict=False))), 30)


def between_steps(expression):
    """sympy leaves the derivative of a step function open. Between its steps, it is a constant."""
    expression = expression.replace(S.Mod, lambda p, q: p - q * S.floor(p / q))
    steps = {step: S.Dummy(real=True) for step in expression.atoms(S.floor, S.ceiling, S.sign)}
    back = {dummy: step for step, dummy in steps.items()}
    return lambda *symbols: expression.xreplace(steps).diff(*symbols).xreplace(back)


WRITABLE = {*writing._FUNCTIONS, *writing._COMPOSED, scalar.Switch}
SPECIAL = [
    op
    for op in ROWS.values()
    if op in WRITABLE and (op.name not in vars(scalar) or scalar.in_order in op.derivatives)
]
DIFFERENTIABLE = [
    op
    for op in ROWS.values()
    if op in WRITABLE and op not in SPECIAL and op.kind not in (Kind.TEST, Kind.BITS, Kind.SHIFT)
]


def test_no_scalar_op_has_lost_its_formula():
    """A new op may come without one, and `to_sympy` then refuses it."""
    assert len(DIFFERENTIABLE) >= 49


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=lambda op: op.name)
def test_sympy_agrees_with_every_scalar_op_and_its_derivatives(op, rng):
    inputs = [x, y, z][: len(op.derivatives)]
    result = op(x > 0, y, z) if op is scalar.Switch else op(*inputs)
    formula = sg.to_sympy(result, SYMBOLS)
    pairs = []
    for u in inputs:
        first = T.grad(result, u, disconnected_inputs="ignore")
        pairs.append((sg.to_sympy(first, SYMBOLS), between_steps(formula)(SYMBOLS[u])))
        second = T.grad(first, x, disconnected_inputs="ignore")
        pairs.append((sg.to_sympy(second, SYMBOLS), between_steps(formula)(SYMBOLS[u], a)))
    value = sg.function(inputs, result, mode="numpy")
    for point in rng.uniform(*op.domain, (3, len(inputs))):
        assert float(digits(formula, *point)) == pytest.approx(value(*point), rel=1e-13)
        for ours, theirs in pairs:
            assert float(digits(ours, *point)) == pytest.approx(float(digits(theirs, *point)), rel=1e-13)


@pytest.mark.parametrize("op", SPECIAL, ids=lambda op: op.name)
def test_sympy_agrees_with_every_special_function_and_its_derivative(op):
    first = [2.0 if op is scalar.Polygamma else 2.5, 1.5][: len(op.derivatives) - 1]
    result = op(x, 2.5, 2) if op is scalar.PowLog else op(*first, x)
    formula, ours = sg.to_sympy(result, SYMBOLS), sg.function([x], [result, T.grad(result, x)], mode="numpy")
    formula = formula.replace(S.erfcinv, lambda u: S.erfinv(1 - u))  # which sympy can evaluate
    assert ours(0.4) == pytest.approx([float(digits(e, 0.4)) for e in (formula, formula.diff(a))], rel=1e-13)


def test_ties_round_as_ours_do():
    for mode in ("half_to_even", "half_away_from_zero"):
        for tie in (-2.5, -1.5, 0.5, 1.5):
            assert digits(sg.to_sympy(T.round(x, mode), SYMBOLS), tie) - T.round(tie, mode).eval() == 0


n, v = T.lscalar("n"), T.tensor("float64", shape=(2,), name="v")
sigmoid = T.nnet.sigmoid
EXAMPLES = {
    "uniform_operand": [v * np.full(2, 3.0), np.full(2, 3.0) - v],
    "constant_choice": [scalar.Switch(True, x, y), scalar.Switch(False, x, y)],
    "times_one": [x * 1, 1 * x],
    "times_minus_one": [x * -1, -1 * x],
    "integer_plus_zero": [n + 0],
    "double_negation": [T.neg(-x)],
    "add_negation": [x + -y, -y + x],
    "add_to_itself": [x + x],
    "subtract_negation": [x - -y],
    "divide_by_power_of_two": [x / 8, x / -0.25],
    "constant_power": [x**k for k in (0.5, *range(-8, 9))],
    "drop_zero_guard": [scalar.ZeroMul(2, x), scalar.ZeroDiv(x, 3)],
    "cast_to_own_dtype": [Cast("float64")(x)],
    "spelled_out_sigmoid": [1 / (1 + T.exp(-x)), 1 / (T.exp(x) + 1)],
    "stable_log": [
        *(T.log(sigmoid(x)), T.log(1 / (1 + T.exp(x))), T.log(1 + x), T.log(1 - x), T.log(sigmoid(x) / 4)),
        *(T.log(softmax.Softmax((0,))(v)[::-1]), T.log(T.exp(v).sum()), T.log(T.exp(v)[::-1].sum())),
        *(T.log(T.exp(x) * sigmoid(y)), T.log(1 - sigmoid(x)), T.log(1 + T.exp(x))),
    ],
    "stable_log1p": [T.log1p(T.exp(x)), T.log1p(-T.exp(-x)), T.log1p(-sigmoid(v)[1:])],
    "exp_minus_one": [T.exp(x) - 1, -1 + T.exp(x)],
    "even_power_of_size": [abs(x) ** 4, T.sqr(abs(x))],
    "expand_by_definition": [Norm((0,), 1)(v, y)],
    "log_of_quotient": [T.log(x / y)],
    "expand_softmax": [softmax.Softmax((0,))(v), softmax.LogSoftmax((0,))(v)],
    "expand_logsumexp": [T.logsumexp(v)],
    "repeated_choice": [T.switch(larger := x > y, T.switch(larger, x, 0), y)],
    "redundant_logic": [larger & larger, larger | larger, larger & True, larger | False, larger & False],
}
RULES = {
    name: rule
    for module in (algebra, stability, expansion)
    for name, rule in inspect.getmembers(module, inspect.isfunction)
    if rule.__module__ == module.__name__ and any(rule in rules for rules in engine._RULES.values())
}


def elements(root):
    """Each element of a small tensor as an expression in positive symbols."""
    known, exp, log = {}, np.vectorize(S.exp, [object]), np.vectorize(S.log, [object])
    for node in toposort([root]):
        values, op = [known[u] for u in node.inputs], node.op
        if isinstance(node, Constant):
            value = np.vectorize(S.sympify if node.dtype == "bool" else S.nsimplify, [object])(node.data)
        elif op is None:
            value = np.reshape(
                S.symbols(f"{node}:{np.prod(node.type.shape, dtype=int)}", positive=True), node.type.shape
            )
        elif op in ROWS.values() or isinstance(op, Cast):
            holes = [T.TensorType(u.dtype, ())() for u in node.inputs]
            formula = lambda *terms: sg.to_sympy(op(*holes), dict(zip(holes, terms, strict=True)))  # noqa
            value = np.vectorize(formula, [object])(*values)
        elif isinstance(op, Max):  # a shift that must cancel, whatever it is
            value = S.Symbol("shift", positive=True)
        elif isinstance(op, Norm):
            value = ((values[0] ** op.order).sum(op.axes) / values[1]) ** S.nsimplify(1 / op.order)
        elif isinstance(op, Sum | softmax.LogSumExp):
            value = values[0].sum(op.axes) if isinstance(op, Sum) else log(exp(values[0]).sum(op.axes))
        elif isinstance(op, softmax.Softmax | softmax.LogSoftmax):
            value = exp(values[0]) / exp(values[0]).sum(op.axes, keepdims=True)
            value = log(value) if isinstance(op, softmax.LogSoftmax) else value
        else:
            value = op.evaluate(*values)
        known[node] = np.asarray(value, object)
    return known[root].ravel()


@pytest.mark.parametrize("name", RULES)
def test_sympy_proves_every_algebraic_rewrite(name):
    for before in EXAMPLES[name]:  # a new rule needs an example here
        after = RULES[name](before)
        assert after is not None
        for old, new in zip(elements(before), elements(after), strict=True):
            # Logarithms are equal if their exponentials are, and those sympy can cancel.
            assert old == new or S.cancel(S.expand(S.exp(old - new))) == 1 or S.simplify(old - new) == 0


FORMULAS = [
    a**2 / 3 - 2 * a * b + S.pi / b**3 - S.Rational(1, 7) + 2.5 * a ** (-b) * S.cbrt(b) / S.sqrt(a),
    S.sec(a) + 2 * S.csc(a) + 3 * S.cot(a) + 4 * S.sech(a) + 5 * S.csch(a) + 6 * S.coth(a) + S.sinc(b),
    S.asec(1 + a) + 2 * S.acsc(1 + b) + 3 * S.acot(-a) + 4 * S.asech(a) + 5 * S.acsch(b) + 6 * S.acoth(1 + b),
    S.Piecewise((a, (a < b) & (b > 1)), (S.log(b, 3), (a > 2) | ~(b > 1)), (0, True)) + S.Max(a, b, 0.5),
    S.atan2(a, b) * abs(a - b) + S.loggamma(a) + S.polygamma(1, b) + S.erf(a),
    S.gamma(a) + S.besselj(2, a * b) + S.LambertW(b) + S.beta(a, b),
    S.Derivative(S.sin(a * b), a) + S.Sum(a**c / S.factorial(c), (c, 0, 4)) + S.Integral(c * b, (c, 0, a)),
]


@pytest.mark.parametrize("formula", FORMULAS, ids=range(len(FORMULAS)))
def test_a_formula_compiles_and_differentiates(formula, mode):
    u, w = T.dvectors("uw")
    result = sg.from_sympy(formula, {a: u}, b=w)
    found = sg.function([u, w], [result, *T.grad(result.sum(), [u, w])])(*POINTS)
    exact = [formula.doit(), formula.doit().diff(a), formula.doit().diff(b)]
    assert_same(
        found, [np.array([float(digits(e, *p)) for p in zip(*POINTS, strict=True)]) for e in exact], 10
    )
    assert sg.from_sympy(formula, a=T.fvector(), b=T.fscalar()).dtype == "float32"


def test_steps_and_gaps():
    u = T.dvector()
    results = sg.from_sympy([S.Heaviside(a), S.Piecewise((1, a > 0)), S.sinc(a), S.LambertW(a)], a=u)
    expected = [[0, 0.5], [np.nan] * 2, [np.sin(1), 1], [np.nan, 0]]
    assert_same(sg.function([u], results)([-1, 0]), list(np.array(expected)))
    assert sg.from_sympy(a**-2 + 2**a, a=n).eval({n: -2}) == 0.5


@pytest.mark.parametrize(
    ("formula", "dtype", "point"),
    [
        (S.factorial(a), "float64", (-0.375, 0)),
        (S.factorial(a), "int8", (20, 0)),
        (S.binomial(a, b), "float64", (200, 3)),
        (S.binomial(a, b), "int64", (3, 5)),
        (S.ff(a, b), "float64", (-2.625, 0.375)),
        (S.ff(a, b), "int64", (3, -2)),
        (S.catalan(a), "int8", (20, 0)),
        (S.laguerre(a, b), "float64", (100, 40)),
        (S.assoc_laguerre(a, 40, b), "float64", (100, 40)),
        (S.legendre(a, b), "float64", (2.5, 0.25)),
        (S.assoc_legendre(a, S.floor(b / 10), b), "float64", (3, 7.5)),
        (logaddexp(a, b), "int8", (5, 3)),
        (S.KroneckerDelta(a, b) + S.KroneckerDelta(a, 2), "int64", (2, 2)),
        (a * S.Rational(10**50 + 1, 3 * 10**50), "float32", (6, 0)),
    ],
    ids=str,
)
def test_values_that_lambdify_gets_wrong(formula, dtype, point):
    found = sg.from_sympy(formula, a=np.array(point[0], dtype), b=np.array(point[1], dtype)).eval()
    rtol = 1e-12 if dtype.endswith("64") else 1e-6
    np.testing.assert_allclose(found, float(digits(formula, *point)), rtol)


@pytest.mark.parametrize(
    ("formula", "point"),
    [
        (S.factorial(a), (-2, 0)),
        (S.Ci(a), (-2, 0)),
        (S.laguerre(a, b), (-3, 2)),
        (S.assoc_legendre(a, S.floor(b / 10), b), (-2.625, 7.5)),
    ],
    ids=str,
)
def test_no_finite_number_comes_from_outside_scipys_domain(formula, point):
    assert not np.isfinite(sg.from_sympy(formula, a=np.array(point[0]), b=np.array(point[1])).eval())


def test_stable_forms_are_found():
    formulas = [S.log(1 + S.exp(a)), S.log(1 - S.exp(-a)), S.exp(a) - 1, 1 / (1 + S.exp(-a))]
    names = set(op_names(sg.function([x], sg.from_sympy(formulas, a=x))))
    assert names == {"input 'x' : float64[]", "Neg", "Softplus", "Log1mexp", "Expm1", "Sigmoid"}


def test_a_matrix_broadcasts_after_its_own_axes():
    u, f = T.dvector(), S.Function("f")
    result = sg.from_sympy(S.Matrix([[a, 1], [f(a), b]]), {f: T.cumsum}, a=u, b=7)
    assert result.eval({u: [1, 2]}).tolist() == [[[1, 2], [1, 1]], [[1, 3], [7, 7]]]
    assert sg.from_sympy(S.Matrix([a, 2]), a=x).eval({x: 5}).tolist() == [[5], [2]]


def test_an_elementwise_graph_and_its_gradient_read_as_formulas():
    u, w, (p, q) = T.fvector("u"), sg.shared(np.ones(3, "float32"), "w"), S.symbols("u w")
    result = T.sqrt(u) * w / 2 + 0.1 * (u > w)
    assert sg.to_sympy(result) == S.sqrt(p) * q / 2 + 0.1 * S.Piecewise((1, p > q), (0, True))
    assert S.latex(sg.to_sympy(T.grad(result.sum(), u))) == r"\frac{w}{4 \sqrt{u}}"
    assert len(sg.to_sympy(T.dscalar("x") + x + T.dscalar() + T.dscalar("x_1")).free_symbols) == 4
    total = u.sum()
    assert sg.to_sympy(u / total, {total: c}) == p / c
    with pytest.raises(NotImplementedError, match=r"(?s)no formula for an element of Sum.*built at"):
        sg.to_sympy(u / total)
    with pytest.raises(NotImplementedError, match="SumTo"):
        sg.to_sympy(T.grad((x * u).sum(), x))


@pytest.mark.parametrize(
    ("formula", "given", "kind", "message"),
    [
        (a + b, {a: x}, ValueError, "needs a value for b"),
        (a, {S.Symbol("a"): x}, ValueError, "other assumptions"),
        (S.zoo * a, {a: x}, ValueError, "no number for zoo"),
        ("a + 1", {a: x}, TypeError, "not text"),
        (S.euler(a), {a: x}, NotImplementedError, "euler"),
        (S.SingularityFunction(a, 1, 2), {a: x}, NotImplementedError, "SingularityFunction"),
        (S.DiracDelta(a), {a: x}, NotImplementedError, "DiracDelta"),
        (S.Derivative(S.Function("f")(a), a), {a: x}, NotImplementedError, "Derivative"),
    ],
)
def test_what_cannot_be_read_is_named(formula, given, kind, message):
    with pytest.raises(kind, match=message):
        sg.from_sympy(formula, given)


def test_complex_numbers_go_both_ways():
    s, z, value = S.Symbol("z"), T.zscalar("z"), 0.3 - 2j
    expression = S.exp(S.I * s) * S.conjugate(s) + S.re(s) * S.im(s) + 2 * S.I
    graph, expected = sg.from_sympy(expression, z=z), complex(expression.subs(s, value))
    np.testing.assert_allclose(graph.eval({z: value}), expected)
    np.testing.assert_allclose(complex(sg.to_sympy(graph).subs(s, value)), expected)
