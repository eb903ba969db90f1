"""No built-in op or public function, nor its gradient, calls back into Python, but for a short list."""

import inspect
from contextlib import suppress

import numpy as np
import pytest
import scipy.sparse

import symgraph as sg
import symgraph.tensor as T
from symgraph import sparse
from symgraph.compile.lowering import rule_for
from symgraph.compile.rules.host import HostRule
from symgraph.compile.variant import lower_variant
from symgraph.graph.composite import Composite
from symgraph.graph.sizes import Operand
from symgraph.graph.traversal import leaves
from symgraph.graph.variable import COMPLEX, FLOATS, Op
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.host import HostOp
from symgraph_codegen.ir.stages import HostCall
from symgraph_codegen.runtime.lock import compiling
from symgraph_codegen.target import host
from tests.tensor.table import CASES
from tests.tensor.test_table import arrays

# docs/semantics.md has this list, under "What calls back into Python". AllReduce has a rule of its own.
PYTHON_OPS = {"Print", "ArrayCall", "SparseSolve", "PoissonQuantile", "FindPattern"}
PYTHON_FUNCTIONS = {"sparse.solve"}


def test_each_op_that_python_computes_is_listed():
    kinds = [
        x for x in Op.constructors.values() if isinstance(x, type) and x.__module__.startswith("symgraph")
    ]
    in_python = [kind for kind in kinds if kind is not HostOp and rule_for(kind) is HostRule]
    assert {kind.__name__ for kind in in_python} == PYTHON_OPS


def host_calls(results):
    """What `stats.host_calls` would be. Generating the code would take minutes."""
    f = sg.function([], results, "llvm")
    definition = f._definition
    given = {
        x: Operand.of(x.get_value()) for x in leaves(definition.results) if isinstance(x, sg.SharedVariable)
    }
    with compiling():
        variant = lower_variant(definition, f._program.optimized, given, {}, {}, False, host().heuristics)
    return count_in(variant.program)


def count_in(program):
    regions = {stage.region for stage in program.stages}
    calls = [x for x in regions if isinstance(x, HostCall)]
    return len(calls) + sum(count_in(loop.step) for loop in program.loops)


def with_gradients(result):
    """The tensors in `result`, then their gradients in each float that has one."""
    parts = result if isinstance(result, list | tuple) else [result]
    values = [x.data if isinstance(x, Composite) else x for x in parts]
    costs = [abs(x).sum() for x in values if x.dtype in COMPLEX]
    costs += [x.sum() for x in values if x.dtype in FLOATS]
    sources = [x for x in leaves(costs) if isinstance(x, sg.SharedVariable) and x.dtype in FLOATS]
    for wrt in [sources, sources[-1:]] if sources else []:
        with suppress(NotImplementedError):  # as for the order of a Bessel function
            return [*values, *T.grad(T.add(*costs), wrt, disconnected_inputs="ignore")]
    return values


def test_the_count_agrees_with_the_compiled_function():
    x = floats(3)
    looped = sg.scan(sg.array_op(np.flip, shape=lambda v: v.shape), outputs_info=x, n_steps=2)[0]
    f = sg.function([], results := [looped, sparse.solve(csr(), x), T.exp(x)], "llvm")
    f()
    assert host_calls(results) == f.stats.host_calls == 2


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_the_table_of_tensor_functions(case, rng):
    inputs = map(sg.shared, arrays(case, min(7, case.longest), "float64", rng))
    assert host_calls(with_gradients(case.build(*inputs))) == 0


def floats(*shape):
    return sg.shared(np.ones(shape))


def ints(*shape):
    return sg.shared(np.ones(shape, "int64"))


def matrices(count):
    return [floats(3, 3) for _ in range(count)]


def images(rank):
    return floats(2, 2, *[4] * rank), floats(2, 2, *[2] * rank)


def separable(rank):
    return floats(2, 2, *[4] * rank), floats(2, 1, *[2] * rank), floats(3, 2, *[1] * rank), 2


def csr():
    return sparse.shared(scipy.sparse.eye_array(3))


# The arguments of each function that does not take a matrix for every required parameter.
ARGUMENTS = {
    "T.add T.mul T.largest T.smallest T.horizontal_stack T.vertical_stack": lambda: matrices(2),
    "T.concatenate T.stack T.stacklists": lambda: [matrices(2)],
    "T.and_ T.or_ T.xor T.bitwise_and T.bitwise_or T.bitwise_xor": lambda: (ints(3), ints(3)),
    "T.left_shift T.right_shift nnet.confusion_matrix": lambda: (ints(3), ints(3)),
    "T.invert T.bitwise_not T.bincount T.inverse_permutation": lambda: [ints(3)],
    "T.arange T.bartlett T.eye T.tri T.ones T.zeros T.tril_indices T.triu_indices": lambda: [ints()],
    "T.polygamma": lambda: (2, floats(3)),
    "T.alloc T.full": lambda: (ints(), ints()),
    "T.repeat T.roll T.tile T.pad T.argtopk T.topk T.topk_and_argtopk": lambda: (floats(3, 3), ints()),
    "T.expand_dims T.shape_padaxis T.addbroadcast T.unbroadcast": lambda: (floats(1, 3), 0),
    "T.broadcast_to T.reshape T.specify_shape": lambda: (floats(3, 3), (3, 3)),
    "T.moveaxis T.swapaxes": lambda: (floats(3, 3), 0, 1),
    "T.take T.take_along_axis T.permute_row_elements": lambda: (floats(3, 3), ints(3, 3)),
    "T.choose T.compress": lambda: (ints(3), floats(3, 3)),
    "T.inc_subtensor T.set_subtensor": lambda: (floats(3, 3)[ints(2)], floats(3)),
    "T.searchsorted": lambda: (floats(3), floats(3)),
    "T.interp": lambda: (floats(3), floats(3), floats(3), None, None, 2),
    "T.cast": lambda: (floats(3), "float32"),
    "T.join": lambda: (0, *matrices(2)),
    "T.patternbroadcast": lambda: (floats(1), [True]),
    "T.split": lambda: (floats(3), [1, 2]),
    "T.fill_diagonal": lambda: (floats(3, 3), floats()),
    "T.one_hot": lambda: (ints(3), 4),
    "T.einsum": lambda: ("ij,jk", *matrices(2)),
    "T.batched_tensordot": lambda: (*matrices(2), 1),
    "T.ravel_multi_index": lambda: ([ints(3), ints(3)], (2, 2)),
    "T.unravel_index": lambda: (ints(3), (2, 2)),
    "T.grad T.jacobian T.hessian": lambda: (T.exp(x := floats(3)).sum(), x),
    "T.Lop T.Rop": lambda: (T.exp(x := floats(3)), x, floats(3)),
    "nnet.conv1d nnet.conv1d_transpose nnet.causal_conv1d": lambda: images(1),
    "nnet.conv2d nnet.conv2d_transpose": lambda: images(2),
    "nnet.conv3d nnet.conv3d_transpose": lambda: images(3),
    "nnet.separable_conv2d": lambda: separable(2),
    "nnet.separable_conv3d": lambda: separable(3),
    "nnet.unshared_conv2d": lambda: (floats(2, 2, 4, 4), floats(2, 3, 3, 2, 2, 2)),
    "nnet.bilinear_upsampling": lambda: (floats(2, 2, 4, 4), 2),
    "nnet.images2neibs pool.pool_2d": lambda: (floats(2, 2, 4, 4), (2, 2)),
    "pool.pool_1d pool.pool_3d": lambda: (floats(4, 4, 4), 2, True),
    "nnet.neibs2images": lambda: (floats(4, 4), (2, 2), (1, 1, 4, 4)),
    "nnet.batch_normalization_train": lambda: (floats(3, 3), floats(3), floats(3)),
    "nnet.batch_normalization_test": lambda: (floats(3, 3), *(floats(3) for _ in range(4))),
    "nnet.ctc": lambda: (floats(4, 2, 3), ints(2, 2), ints(2)),
    "nnet.h_softmax": lambda: (
        floats(2, 3),
        2,
        4,
        2,
        2,
        floats(3, 2),
        floats(2),
        floats(2, 3, 2),
        floats(2, 2),
    ),
    "nnet.sparse_block_dot": lambda: (
        floats(2, 2, 3, 4),
        floats(1, 2, 3),
        ints(1, 2),
        floats(2, 4),
        ints(1, 2),
    ),
    "fft.fft fft.ifft fft.fft2 fft.ifft2 fft.fftn fft.ifftn fft.conj": lambda: [floats(3, 4, 2)],
    "fft.irfft fft.irfft2 fft.irfftn": lambda: [floats(3, 4, 2)],
    "fft.from_pairs fft.rfft": lambda: [floats(3, 2)],
    "fft.fftfreq fft.rfftfreq": lambda: [ints()],
    "fft.multiply": lambda: (floats(3, 2), floats(3, 2)),
    "linalg.cho_solve": lambda: ((floats(3, 3), True), floats(3)),
    "linalg.matrix_power": lambda: (floats(3, 3), -3),
    "linalg.norm": lambda: (floats(3, 3), "nuc"),
    "sparse.csm_data sparse.csm_properties sparse.dense_from_sparse": lambda: [csr()],
    "sparse.sp_sum sparse.transpose sparse.as_sparse_variable": lambda: [csr()],
    "sparse.dot sparse.structured_dot sparse.solve": lambda: (csr(), floats(3, 3)),
    "sparse.sampling_dot": lambda: (*matrices(2), csr()),
    "sparse.from_coo": lambda: (floats(3), ints(3), ints(3), (3, 3)),
    "sparse.CSR": lambda: (floats(3), ints(3), sg.shared(np.arange(4)), (3, 3)),
    "streams.uniform streams.normal streams.truncated_normal streams.gamma": lambda: (None, *matrices(2)),
    "streams.beta streams.negative_binomial streams.multivariate_normal": lambda: (None, *matrices(2)),
    "streams.exponential streams.student_t streams.poisson streams.dirichlet": lambda: (None, floats(3)),
    "streams.binomial streams.multinomial": lambda: (None, ints(), floats(3)),
    "streams.categorical": lambda: (floats(3), (5,)),
    "streams.integers": lambda: [ints(3)],
    "streams.choice": lambda: ((2,), floats(3), False, floats(3)),
}
ARGUMENTS = {name: make for names, make in ARGUMENTS.items() for name in names.split()}
# These declare variables, give no graph, or are other spellings.
LEFT_OUT = {
    *(f"T.{name}" for name in (*T.constructors.__all__, *T.aliases.__all__)),
    *("T.constant", "T.get_vector_length", "T.get_scalar_constant_value"),
    *("sparse.csr_matrix", "sparse.csr_fmatrix", "sparse.csr_dmatrix", "sparse.shared"),
    *("streams.seed", "streams.updates", "streams.spawn", "streams.reseed"),
}


def public_functions():
    modules = {
        "T": T,
        "nnet": T.nnet,
        "pool": T.signal.pool,
        "fft": T.fft,
        "linalg": T.linalg,
        "sparse": sparse,
    }
    found = {f"{prefix}.{name}": getattr(x, name) for prefix, x in modules.items() for name in x.__all__}
    streams = T.random.RandomStreams(0)
    found |= {f"streams.{name}": getattr(streams, name) for name in dir(streams) if not name.startswith("_")}
    return {
        name: f
        for name, f in found.items()
        if callable(f) and not isinstance(f, type) and name not in LEFT_OUT
    }


def required_count(f):
    if isinstance(f, Elemwise):
        return len(f.derivatives)
    return sum(x.default is x.empty for x in inspect.signature(f).parameters.values())


@pytest.mark.parametrize(("name", "f"), public_functions().items(), ids=list(public_functions()))
def test_each_public_function(name, f):
    arguments = ARGUMENTS[name]() if name in ARGUMENTS else matrices(required_count(f))
    assert (host_calls(with_gradients(f(*arguments))) > 0) == (name in PYTHON_FUNCTIONS)


def test_the_operators_of_sparse_matrices():
    a, b, x = csr(), csr(), floats(3, 3)
    for result in [
        a + b,
        a - b,
        a * b,
        a * x,
        a / x,
        a + x,
        a @ b,
        x @ a,
        a[1:],
        a[ints(2)],
        a[:, 1:],
        a.sum(0),
    ]:
        assert host_calls(with_gradients(result)) == 0
