"""Ops that programs define."""

import numpy as np
import pytest
from numpy.testing import assert_allclose


def value_and_slope(theano, op, point):
    x = theano.tensor.dvector()
    y = op(x)
    return [result.tolist() for result in theano.function([x], [y, theano.grad(y.sum(), x)])(point)]


def test_an_op_with_perform_and_grad(theano, T):
    class Power(theano.Op):
        __props__ = ("k",)

        def __init__(self, k):
            self.k = k

        def make_node(self, x):
            return theano.Apply(self, [x], [x.type()])

        def perform(self, node, inputs, storage):
            storage[0][0] = inputs[0] ** self.k

        def grad(self, inputs, gs):
            return [self.k * Power(self.k - 1)(*inputs) * gs[0]]

    assert value_and_slope(theano, Power(3), [1, 2]) == [[1, 8], [3, 12]]
    assert len({Power(2), Power(2), Power(3)}) == 2
    theano.gradient.verify_grad(Power(2), [np.array([0.5, 2])], rng=np.random)


def test_as_op_checks_its_types_and_finds_its_shape(theano, T):
    @theano.compile.ops.as_op(itypes=[T.dvector], otypes=[T.dvector])
    def positives(x):
        return x[x > 0]

    assert positives(np.array([1.0, -1, 2])).eval().tolist() == [1, 2]
    with pytest.raises(TypeError, match="positives takes"):
        positives(T.fvector())


def test_an_op_with_only_c_code_is_refused(theano, T):
    class InC(theano.Op):
        itypes = otypes = (T.dvector,)

    with pytest.raises(NotImplementedError, match="no perform method"):
        InC()(T.dvector())


def test_a_view_with_another_gradient(theano, T):
    class Reversed(theano.compile.ViewOp):
        def grad(self, args, gs):
            return [-gs[0]]

    T.opt.register_canonicalize(theano.gof.OpRemove(Reversed()), name="reversed")
    assert value_and_slope(theano, Reversed(), [1, 2]) == [[1, 2], [-1, -1]]


def test_a_graph_with_another_gradient(theano, T):
    inner = T.dvector()
    guided = theano.OpFromGraph([inner], [inner**2], grad_overrides=lambda xs, gs: [gs[0] * (xs[0] > 0)])
    assert value_and_slope(theano, guided, [-3, 2]) == [[9, 4], [0, 1]]
    assert value_and_slope(theano, theano.OpFromGraph([inner], [inner**2]), [-3, 2]) == [[9, 4], [-6, 4]]


def test_scalar_ops_from_python_or_from_a_rounding_in_c(theano, T):
    class Straight(theano.scalar.UnaryScalarOp):
        def grad(self, inputs, gs):
            return gs

    class Rounded(Straight):
        def c_code(self, node, name, inputs, outputs, sub):
            return f"{outputs[0]} = round({inputs[0]});"

    class Halved(Straight):
        def impl(self, x):
            return x / 2

    for kind, expected in [(Rounded, [1, -3]), (Halved, [0.25, -1.3])]:
        value, slope = value_and_slope(theano, T.Elemwise(kind(theano.scalar.same_out)), [0.5, -2.6])
        assert_allclose([value, slope], [expected, [1, 1]])


def test_an_undefined_gradient_raises_when_it_is_computed(theano, T):
    x = T.dvector()
    with pytest.raises(AssertionError, match="no gradient in its input 0"):
        theano.gradient.grad_undefined("mine", 0, x).eval({x: [1]})
