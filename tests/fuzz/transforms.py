"""Forward mode, reverse mode and vmap of one random program, against each other."""

import numpy as np

import symgraph as sg
from symgraph.graph.evaluation import observing
from symgraph.graph.traversal import leaves, toposort
from symgraph.ops.gradients import GradClip
from symgraph.ops.scan import Scan, with_bodies
from tests.fuzz.checking import REFUSALS
from tests.fuzz.conditions import Conditions
from tests.fuzz.rounding import Rounding
from tests.fuzz.steps import program
from tests.fuzz.values import FLOATS, LENGTHS, Builder
from tests.helpers import like


class _SmallBuilder(Builder):
    """A rule's mistakes show on short axes, and in float64."""

    def __post_init__(self):
        super().__post_init__()
        self.lengths = [self.pick([n for n in LENGTHS if n < 10]) for _ in self.lengths]
        self.float = self.pick(["float64", "float64", self.float])


class Transformed:
    """A program, a tangent for some of its leaves, a cotangent for its outputs, and a batch of all those.

    Each row's outputs, JVP and VJP in the NumPy mode are the reference. The last two must be transposes. The
    batch must give all three, with the derivatives taken inside `vmap` and outside it.
    """

    def __init__(self, choices, mode):
        b = _SmallBuilder(choices)
        self.conditions = Conditions.drawn(b, mode if b.one_in(5) else "numpy")
        outputs = program(b, most_steps=25)[0]
        self.outputs, shapes = [x.variable for x in outputs], {x.variable: x.shape for x in outputs}
        self.graph = sg.dprint(self.outputs, "str")
        self.leaves = [x for x in leaves(self.outputs) if x in b.recipes]
        self.mapped = [x for x in self.leaves if b.one_in(2)] or self.leaves[:1]
        floats = [x for x in self.leaves if x.dtype in FLOATS]
        self.wrt = [x for x in floats if not b.one_in(3)]
        self.floats = [y for y in self.outputs if y.dtype in FLOATS and self.wrt]
        self.rows = [
            {x: b.recipes[x]() if n and x in self.mapped else b.arrays[x] for x in self.leaves}
            for n in range(b.pick([3, 3, 2, 1]))
        ]
        self.seed, self.shapes = b.between(0, 99), [shapes[y] for y in self.floats]

    def __str__(self):
        places = [[self.leaves.index(x) for x in part] for part in (self.mapped, self.wrt)]
        shapes = [self.rows[0][x].shape for x in self.leaves]
        summary = f"{len(self.rows)} rows; mapped, then differentiated in: {places}; shapes: {shapes}"
        return "\n".join([str(self.conditions), self.graph, summary])

    def check(self):
        rng, count = np.random.default_rng(self.seed), len(self.rows)
        tangents = [_uniform(rng, (count, *self.rows[0][x].shape), x) for x in self.wrt]
        for x, t in zip(self.wrt, tangents, strict=True):
            if x not in self.mapped:  # outside vmap, it has one tangent for all the rows
                t[1:] = t[0]
        cotangents = [_uniform(rng, (count, *n), y) for n, y in zip(self.shapes, self.floats, strict=True)]
        try:
            with observing(rounding := Rounding()):
                expected = self._by_rows(tangents, cotangents)
        except (*REFUSALS, NotImplementedError):
            if self._runs_in_reverse(cotangents):
                raise
            return
        if not self.mapped or expected is None:
            return
        values, pushed, pulled = expected
        if not any(_alters_reverse_mode_only(x.op) for x in with_bodies(toposort(self.outputs))):
            _check_transposes(rounding, [*cotangents, *tangents], [*pushed, *(-g for g in pulled)])
        if rounding.may_select_others and self.conditions.mode != "numpy":
            return
        inside, outside = self._by_vmap(tangents, cotangents)
        if rounding.is_no_reference and self.conditions.mode != "numpy":
            return
        for name, found in (("inside vmap", inside), ("outside vmap", outside)):
            pairs = list(zip(found, [*values, *pushed, *pulled], strict=True))
            if found is outside and self._clips_a_shared_value():
                del pairs[len(values) + len(pushed) :]
            for position, (ours, theirs) in enumerate(pairs):
                is_derivative = position >= len(values)
                if is_derivative and found is outside and ours.ndim == theirs.ndim:
                    theirs = _with_spread_nans(rounding, ours, theirs)
                _compare(rounding, ours, theirs, f"result {position}, {name}", is_derivative)

    def _clips_a_shared_value(self):
        """Outside vmap, its gradient is summed over the rows and then clipped, so no row is a reference."""
        clipped = (x for x in toposort(self.outputs) if isinstance(x.op, GradClip))
        return any(set(self.mapped).isdisjoint(leaves([x])) for x in clipped)

    def _on(self, values):
        """The outputs, and the float ones among them, for these leaves."""
        found = sg.clone([*self.outputs, *self.floats], dict(zip(self.leaves, values, strict=True)))
        return found[: len(self.outputs)], found[len(self.outputs) :]

    def _wrt_among(self, values):
        given = dict(zip(self.leaves, values, strict=True))
        return [given[x] for x in self.wrt]

    def _with_derivatives(self, values, tangents, cotangents):
        outputs, floats = self._on(values)
        return outputs, *_derivatives(floats, self._wrt_among(values), tangents, cotangents)

    def _by_rows(self, tangents, cotangents):
        """The stacked results, or None if their shapes differ between rows."""
        groups = [[like(a) for a in arrays] for arrays in self._row(0, tangents, cotangents)]
        f = _function(groups, self._with_derivatives(*groups), "numpy")
        rows = [f(self._row(n, tangents, cotangents)) for n in range(len(self.rows))]
        if len({tuple(y.shape for y in row[0]) for row in rows}) > 1:
            return None
        return [
            [np.stack(column) for column in zip(*group, strict=True)] for group in zip(*rows, strict=True)
        ]

    def _row(self, n, tangents, cotangents):
        return [list(self.rows[n].values()), [t[n] for t in tangents], [g[n] for g in cotangents]]

    def _runs_in_reverse(self, cotangents):
        """Whether all but forward mode works. A row may hold a bad index, or an op have no derivative."""
        try:
            values, gs = groups = [[like(a) for a in arrays] for arrays in self._row(0, [], cotangents)[::2]]
            outputs, floats = self._on(values)
            pulled = sg.Lop(floats, self._wrt_among(values), gs, disconnected_inputs="ignore") if gs else []
            f = _function(groups, [outputs, pulled], "numpy")
            for n in range(len(self.rows)):
                f(self._row(n, [], cotangents)[::2])
        except (*REFUSALS, NotImplementedError):
            return False
        return True

    def _by_vmap(self, tangents, cotangents):
        is_mapped = [x in self.mapped for x in self.leaves]
        stacks = [
            np.stack([row[x] for row in self.rows]) if mapped else self.rows[0][x]
            for x, mapped in zip(self.leaves, is_mapped, strict=True)
        ]
        values, ts, gs = groups = [[like(a) for a in arrays] for arrays in (stacks, tangents, cotangents)]
        axes = [0 if mapped else None for mapped in is_mapped]
        inside = sg.vmap(self._with_derivatives, (axes, 0, 0))(values, ts, gs)
        outputs, floats = sg.vmap(self._on, (axes,))(values)
        directions = [t if x in self.mapped else t[0] for x, t in zip(self.wrt, ts, strict=True)]
        outside = outputs, *_derivatives(floats, self._wrt_among(values), directions, gs)
        with self.conditions.applied():
            f = _function(groups, [*inside, *outside], self.conditions.mode, self.conditions.is_symbolic)
            found = f([stacks, tangents, cotangents])
        return ([y for group in groups for y in group] for groups in (found[:3], found[3:]))


def _alters_reverse_mode_only(op):
    return isinstance(op, GradClip) or (isinstance(op, Scan) and op.body.gradient_steps is not None)


def _uniform(rng, shape, x):
    return rng.uniform(-1, 1, shape).astype(x.dtype)


def _derivatives(floats, wrt, tangents, cotangents):
    if not floats:
        return [], []
    pushed = sg.Rop(floats, wrt, tangents, disconnected_outputs="ignore")
    return pushed, sg.Lop(floats, wrt, cotangents, disconnected_inputs="ignore")


def _function(inputs, outputs, mode, is_symbolic=False):
    """A function from groups of arrays to groups of arrays. Its draws are the same in each call."""
    options = [sg.In(x, symbolic_axes=range(x.ndim * is_symbolic)) for group in inputs for x in group]
    results = [y for group in outputs for y in group]
    f = sg.function(options, results, mode, no_default_updates=True, on_unused_input="ignore")

    def call(arrays):
        found = iter(f(*(a for group in arrays for a in group)))
        return [[next(found) for _ in group] for group in outputs]

    return call


def _check_transposes(rounding, lefts, rights):
    """cotangent . JVP = VJP . tangent, for each row in which both are finite."""
    if not rights:
        return
    pairs = zip(lefts, rights, strict=True)
    with np.errstate(all="ignore"):
        terms = np.hstack([(a.astype(float) * b).reshape(len(a), a[0].size) for a, b in pairs])
    terms = terms[np.isfinite(terms).all(axis=1)]
    allowed = rounding.precision * (abs(terms).sum(axis=1) + rounding.largest)
    assert (abs(terms.sum(axis=1)) <= allowed).all(), f"the JVP and VJP differ by {terms.sum(axis=1)}"


def _with_spread_nans(rounding, ours, theirs):
    """The batch is one matmul, so an inf or a NaN that one row selects may reach the rows that do not."""
    if rounding.multiplies_non_finite and not np.isfinite(theirs).all():
        return np.where(np.isnan(ours), ours, theirs)
    return theirs


def _compare(rounding, ours, theirs, name, is_derivative):
    if ours.ndim < theirs.ndim:  # the gradient of a leaf that the rows share
        with np.errstate(all="ignore"):
            theirs = np.asarray(theirs.sum(axis=0))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
    if ours.dtype.kind != "f":
        np.testing.assert_array_equal(ours, theirs, name)
    else:
        # Where a row alone has no finite derivative, the batch need not have the same infinity or NaN.
        kept = np.isfinite(theirs) if is_derivative else ...
        rounding.compare(ours[kept], theirs[kept], name)
