"""Generated kernels compile to PTX for sm_90 and assemble, which needs no GPU."""

import re

import numpy as np
import pytest

import symgraph.tensor as T
from benchmarks import programs, systems
from symgraph.ops.elemwise import ROWS
from symgraph.ops.special import ONLY_IN_SCIPY
from tests.backends import test_tables
from tests.backends.conftest import every
from tests.helpers import compiled
from tests.ops.test_scalar_table import COSTLY, sample
from tests.science.test_factorisations import decompositions, solvers, system
from tests.tensor.table import CASES
from tests.tensor.test_table import arrays


def ptx_of(assembled, build, *operands, **options):
    f = compiled(build, *operands, **options)
    f(*operands)
    return "\n".join(assembled(f))


@pytest.mark.parametrize("dtype", every(["float32"], ["float64"]))
def test_every_op_on_floats(assembled, dtype, rng):
    build, operands = test_tables.together(test_tables.float_calls(dtype, rng))
    assert ".entry" in ptx_of(assembled, build, *operands)


@pytest.mark.parametrize("name", every(["Gamma"], [op.name for op in COSTLY if op not in ONLY_IN_SCIPY]))
def test_the_ops_that_loop(assembled, name, rng):
    assert ".entry" in ptx_of(assembled, ROWS[name], *sample(ROWS[name], 9, "float64", rng))


@pytest.mark.parametrize("dtype", every(["bool"], ["int8", "uint8", "int32", "int64", "uint64"]))
def test_every_op_on_integers(assembled, dtype):
    build, operands = test_tables.together(test_tables.integer_calls(dtype))
    assert ".entry" in ptx_of(assembled, build, *operands)


@pytest.mark.parametrize("name", every(list(CASES)[::50], CASES))
def test_every_tensor_function(assembled, name, rng):
    case = CASES[name]
    ptx_of(assembled, case.build, *arrays(case, min(11, case.longest), "float32", rng), symbolic=True)


@pytest.mark.parametrize("name", every(["tsne", "mlp_wide", "lenet", "gru"], ["kernel", "attention"]))
def test_a_training_step_at_full_size(assembled, name):
    step = systems.symgraph()(programs.make(name))
    step()
    for ptx in assembled(step.func):
        assert ".local" not in ptx  # every value of a thread is in a register
        assert not re.search(r"(mul|div|fma)\.\w+\.f64", ptx)  # and float32 stays float32


@pytest.mark.parametrize("build", every([solvers], [decompositions]))
def test_factorisations(assembled, build, rng):
    assert ".entry" in ptx_of(assembled, build, *system(rng, (500,), 2))


def test_only_the_schedule_fuses_a_multiply_into_an_add(assembled):
    def shared_product(x, y):
        product = x * y
        return [product, product + x]

    ptx = ptx_of(assembled, shared_product, *np.ones((2, 9), "float32"))
    assert "mul.rn.f32" in ptx  # with a rounding mode, the assembler leaves it alone too
    assert "fma" not in ptx


def test_casts_draws_scatters_and_sums_of_bools(assembled):
    def build(x, positions):
        draws = T.random.RandomStreams(0).normal(x.shape, dtype="float32")
        casts = [x.astype(dtype) for dtype in ("bool", "int8", "uint64")]
        return [T.inc_subtensor(x[positions], draws), (x > 0).any(), *casts]

    assert "bar.sync" in ptx_of(assembled, build, np.ones(99, "float32"), np.zeros(99, int))
