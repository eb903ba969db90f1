"""Each pass keeps its invariants and leaves its input alone, and no heuristic decides a result."""

import dataclasses
import random
from itertools import pairwise

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph.compile.backends import backend_for
from symgraph_codegen import target
from symgraph_codegen.backends.cuda import machine
from symgraph_codegen.backends.cuda import schedule as cuda
from symgraph_codegen.backends.numba import schedule as numba
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.loops import Loops
from symgraph_codegen.ir.printer import format_loops, format_stages
from symgraph_codegen.ir.stages import Program
from symgraph_codegen.passes.base import Context
from symgraph_codegen.passes.schedule import PASSES, schedule
from symgraph_codegen.runtime.lock import compiling
from tests.codegen.invariants import check_schedule
from tests.compile.test_runtime_sizes import PROGRAMS
from tests.fuzz.checking import Case
from tests.fuzz.values import Builder, Choices
from tests.helpers import assert_same, like, tune

SMALL_IS_LARGE = {"cached_elements": 32, "expansion_factor": 2, "min_matmul_work": 64, "parallel_work": 128}
SMALL_IS_LARGE |= {
    "min_panel_work": 200,
    "min_panel_reuse": 1,
    "max_item_elements": 64,
    "min_item_run_bytes": 0,
    "min_private_tables": 0,
    "min_planned_work": 0,
    "min_piece_width": 2,
    "kept_stream_passes": 0.01,
}


def pairwise_kernel(x, w, table, rows):
    k = T.exp(-((x[:, None, :3] - x[:, :3]) ** 2).sum(2))
    return T.sum(T.log1p(k / k.sum(1, keepdims=True)) * k), [x]


def attention(x, w, table, rows):
    return T.sum((T.nnet.softmax(x @ w @ x.T) @ x) ** 2), [x, w]


def recurrence(x, w, table, rows):
    def step(row, h):
        gates = h @ T.concatenate([w, w.T], 1)
        return T.tanh(gates[:, :12] + table[row]) * T.nnet.sigmoid(gates[:, 12:])

    states = sg.scan(step, rows, x)[0]
    return T.sum(states**2), [w, table]


def convolution(x, w, table, rows):
    image, filters = x.reshape((4, 2, 10, 6)), w.reshape((8, 2, 3, 3))
    return T.sum(T.tanh(T.nnet.conv2d(image, filters))), [x, w]


def embedding(x, w, table, rows):
    cost = T.sum(T.cumsum(T.sort(table[rows], axis=1), axis=0) ** 2)
    return sg.ifelse(cost > 0, cost * T.exp(x).mean(), x.sum()), [table]


def thin_points(x, w, table, rows):
    points = T.tanh(x @ w[:, :2])
    spread = T.exp(-((points[:, None] - points) ** 2).sum(2)).sum()
    average, _ = sg.foldl(lambda item, total: 0.5 * total + item, x[0], spread)
    return average * table.argmax() + T.sum(w[table.argmax(1) % 12] ** 3), [x, w]


def heads(x, w, table, rows):
    h = T.tanh(T.sin(x.reshape((2, 20, 12))) @ w + 1).reshape((40, 12))
    q = T.stack([h, x])
    return T.sum(T.nnet.attention(q, T.sin(q), q) ** 2), [w]


def contrastive(x, w, table, rows):
    scores = x @ w @ x.T
    return T.sum(T.logsumexp(scores, axis=0) + T.logsumexp(scores, axis=1)), [w]


MODELS = [pairwise_kernel, heads, attention, contrastive, recurrence, convolution, embedding, thin_points]


def training_step(model, mode, symbolic=False):
    """A function that has taken one step, then its loss and the new state."""
    rng = np.random.default_rng(0)
    state = [sg.shared(rng.normal(size=shape) / 3) for shape in [(40, 12), (12, 12), (50, 12)]]
    rows = like(values := np.array([4, 9, 4, -1, 7]))
    cost, wrt = model(*state, rows)
    updates = {x: x - g / 10 for x, g in zip(wrt, T.grad(cost, wrt), strict=True)}
    given = sg.In(rows, symbolic_axes=[0] if symbolic else [])
    f = sg.function([given], cost, mode, updates, on_unused_input="ignore")
    return f, [f(values), *(x.get_value() for x in state)]


def pipelines(**heuristics):
    host = target.host().tuned(**heuristics)
    gpu = machine.TARGET.tuned(**heuristics, threads=4, warp=2, slab_elements=64)
    return [(host, PASSES), (dataclasses.replace(host, vectorizes=False), numba.PASSES), (gpu, cuda.PASSES)]


def check_every_back_end(compilation, has_fft=False, **heuristics):
    with compiling(compilation.interned):
        for processor, passes in pipelines(**heuristics):
            if not (has_fft and passes is cuda.PASSES):  # that mode refuses FFTs before it schedules
                context = Context(processor, compilation.supplied)
                check_schedule(schedule(compilation.program, context, passes))


class Lowered(Exception):
    pass


@pytest.fixture
def compilation_of(monkeypatch):
    """Gives the compilation that a call starts, with no code generated."""

    def refuse(backend, compilation, bindings):
        raise Lowered(compilation)

    def intercept(call, *arguments):
        with pytest.raises(Lowered) as caught:
            call(*arguments)
        return caught.value.args[0]

    monkeypatch.setattr(type(backend_for("llvm")), "load", refuse)
    return intercept


def as_text(value):
    if isinstance(value, Loops):
        return format_loops(value.body), dict(value.arena)
    return format_stages(value) if isinstance(value, Program) else str(value)


@pytest.mark.parametrize("heuristics", [{}, SMALL_IS_LARGE], ids=["default", "small is large"])
@pytest.mark.parametrize("model", MODELS)
def test_each_pass_keeps_its_invariants(model, heuristics, compilation_of):
    compilation = compilation_of(training_step, model, "llvm", True)
    check_every_back_end(compilation, **heuristics)


def test_each_pass_keeps_its_invariants_on_random_programs(compilation_of):
    for seed in range(60):
        case = Case(Builder(Choices(seed)), "llvm")
        f = sg.function(case.inputs, case.outputs, "llvm", case.updates, on_unused_input="ignore")
        compilation = compilation_of(f, *(case.calls[0][x] for x in case.inputs))
        check_every_back_end(compilation, "FFT" in case.graph, **SMALL_IS_LARGE)


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_pass_keeps_its_invariants_with_run_time_sizes(name, compilation_of):
    x = T.dvector()
    compilation = compilation_of(sg.function([x], PROGRAMS[name](x, T), "llvm"), np.ones(6))
    check_every_back_end(compilation)


@pytest.mark.parametrize("model", MODELS)
def test_no_pass_changes_an_earlier_value(model, compilation_of):
    compilation = compilation_of(training_step, model, "llvm")
    with compiling(compilation.interned):
        for processor, passes in pipelines(**SMALL_IS_LARGE):
            values, texts = [compilation.program], [as_text(compilation.program)]
            for run in passes:
                values.append(run(values[-1], Context(processor, compilation.supplied)))
                texts.append(as_text(values[-1]))
            assert [as_text(value) for value in values] == texts


def test_the_models_give_every_pass_work_to_do(compilation_of):
    """Otherwise the tests above would say nothing of that pass. Run-time sizes have tests of their own."""
    idle = {run.__name__ for run in PASSES}
    for model in MODELS:
        compilation = compilation_of(training_step, model, "llvm")
        with compiling(compilation.interned):
            context = Context(target.host().tuned(**SMALL_IS_LARGE), compilation.supplied)
            results = {"": compilation.program, **schedule(compilation.program, context, PASSES).results}
            texts = {name: as_text(value) for name, value in results.items()}
        idle -= {name for before, name in pairwise(texts) if texts[before] != texts[name]}
    assert idle == {"reserve", "share_reserved"}


@pytest.mark.parametrize(("mode", "passes"), [("llvm", PASSES), ("numba", numba.PASSES)])
def test_explain_prints_the_program_after_any_pass(mode, passes, monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", True)
    x = T.dvector("unusual_name")
    f = sg.function([x], T.exp(x).sum(), mode)
    f(np.ones(20))
    for name in [*(run.__name__ for run in passes), "legalize"]:
        assert "unusual_name" in f.explain(name)
    assert f.explain("allocate").splitlines()[1:] == f.explain("loops").splitlines()[1:]


def drawn_heuristics(choices):
    """Each number is tiny, huge or left alone. Those that size code or scratch are kept affordable."""
    drawn = {}
    for field in dataclasses.fields(Heuristics):
        if isinstance(field.default, int | float):
            is_size = field.name.endswith(("_rows", "_columns", "_block", "block_elements", "strip_bytes"))
            largest = 1024 if is_size else 1 << 30
            largest = (
                16 if field.name in ("short_loop", "unrolled_reduction", "max_size_expansions") else largest
            )
            drawn[field.name] = choices.choice([1, 3, field.default, largest])
    return drawn


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("model", MODELS)
def test_no_heuristic_decides_a_result(model, seed, monkeypatch):
    heuristics = drawn_heuristics(random.Random(f"{model.__name__}{seed}"))
    tune(monkeypatch, **heuristics)
    with sg.config.change_flags(parallel_work=heuristics["parallel_work"], check_memory=seed % 2 == 0):
        _, actual = training_step(model, "llvm", symbolic=seed % 3 == 0)
    assert_same(actual, training_step(model, "numpy")[1], slack=100)
