"""Linear algebra: each factorisation or solve is a procedure, and what follows from it is ordinary stages."""

import math
from collections.abc import Callable, Sequence

from symgraph.compile.lowering import At, NodeRule, dtype_of, lowers
from symgraph.graph.variable import Variable
from symgraph.ops import decompositions, solvers
from symgraph.ops.matrices import failure
from symgraph_codegen import algorithms
from symgraph_codegen.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import Expr, const, equal, select, value_of
from symgraph_codegen.ir.sizes import estimate, indices, volume
from symgraph_codegen.ir.stages import Algorithm, Procedure, Stage, elementwise, loops_of, through_views


class MatrixRule(NodeRule):
    """Its stages have the stack's axes first, as the graph does. float16 is computed in float32."""

    def lower(self, wanted: Sequence[Variable]) -> list[Stage]:
        lowering, inputs, self.wanted = self.lowering, self.node.inputs, wanted
        first, rank = self.node.outputs[0], max(x.ndim for x in inputs) - 2
        self.name, self.origin, self.stack = (
            lowering.name(first),
            str(first.origin),
            lowering.shape(first)[:rank],
        )
        self.dtype = FLOAT32 if (dtype := dtype_of(inputs[0])) == FLOAT16 else dtype
        self.cores = [lowering.shape(y)[rank:] for y in self.node.outputs]
        results = self.results(*(lowering.stages[x] for x in self.reads(wanted)))
        return [self.cast(results[y.index - len(self.cores)], dtype_of(y)) for y in wanted]

    def results(self, *inputs: Stage) -> Sequence[Stage]:
        """A stage for each of the node's results. Leading ones that are not wanted may be left out."""
        raise NotImplementedError

    def lockstep_side(self, heuristics: Heuristics) -> int:
        return heuristics.max_lockstep_side

    def stage(self, shape: At, element: Callable[[At], Expr]) -> Stage:
        return elementwise(self.name, shape, element(indices(shape)), self.origin)

    def cast(self, x: Stage, dtype: DType) -> Stage:
        return x if x.dtype == dtype else self.stage(x.shape, lambda at: x.load(at).cast(dtype))

    def run(self, algorithm: Algorithm, inputs: Sequence[Stage], *results: tuple[DType, At]) -> list[Stage]:
        """The results of the algorithm on each matrix, given the dtype and the shape of each for one."""
        stack, heuristics = self.stack, self.lowering.sizes.heuristics
        stack_last = estimate(volume(stack)) >= heuristics.min_lockstep_items and all(
            estimate(volume(x.shape[-2:])) <= self.lockstep_side(heuristics) ** 2 for x in inputs
        )
        operands = [self._operand(x, stack_last) for x in inputs]
        made = [
            Stage(
                self.name + "'" * n, dtype, core + stack if stack_last else stack + core, origin=self.origin
            )
            for n, (dtype, core) in enumerate(results)
        ]
        Procedure(algorithm, stack, operands, made, stack_last)
        return [self._rotated(x, len(x.shape) - len(stack)) if stack_last else x for x in made]

    def _rotated(self, x: Stage, count: int) -> Stage:
        """The view with this many axes moved from the front to the back."""
        kept = len(x.shape) - count
        return self.stage(x.shape[count:] + x.shape[:count], lambda at: x.load(at[kept:] + at[:kept]))

    def _operand(self, x: Stage, stack_last: bool) -> Stage:
        """`x` as the procedure takes it. It is copied only if it is not in memory that way already."""
        lowering, stack, own, core = self.lowering, self.stack, x.shape[:-2], x.shape[-2:]
        # An axis is spread only if it is not known until run time whether it broadcasts.
        spread = tuple(
            1 if size == 1 or lowering.sizes.equal(size, n) is False else n
            for size, n in zip((1,) * (len(stack) - len(own)) + own, stack, strict=True)
        )
        shape = core + spread if stack_last else spread + core
        at = indices(shape)
        item, inside = (at[2:], at[:2]) if stack_last else (at[:-2], at[-2:])
        element = x.load(lowering.broadcast_index(own, item, spread) + inside)
        element = element.cast(self.dtype) if element.is_float else element
        source = through_views(element).source
        if isinstance(source, Stage) and source.shape == shape and through_views(element) is source.load(at):
            return source
        return lowering.reused((element, shape), elementwise(f"{x.name}'", shape, element, self.origin))

    def require(self, status: Stage, message: Callable[[int], str]) -> None:
        """Raise LinAlgError with the message for a matrix's status, unless every status is 0."""
        at = indices(status.shape)
        number = status.load(at)
        self.lowering.check(self.node, at, equal(number, 0), number, lambda x: failure(message(x)))

    def require_regular(self, triangular: Stage) -> None:
        """A pivot that is NaN excuses one that is 0, since NaN in a matrix gives NaN."""
        at = indices(triangular.shape[:-2])
        passes = self.smallest_pivot(triangular).load(at).apply("ne", 0)
        if not isinstance(size := volume(self.stack + self.cores[0]), int) or size == 0:
            passes |= equal(value_of(size), 0)  # there is nothing to solve for
        self.lowering.check(self.node, at, passes, const(0, INT64), lambda _: failure(solvers.SINGULAR))

    def smallest_pivot(self, factors: Stage) -> Stage:
        smallest = self.along_diagonal(factors, "minimum", lambda pivot, _: abs(pivot))
        return self.lowering.reused((factors, "smallest pivot"), smallest)

    def along_diagonal(self, factors: Stage, combine: str, term: Callable[[Expr, At], Expr]) -> Stage:
        """For each matrix, a reduction of a function of each pivot and its position."""
        at = indices(factors.shape[:-1])
        body = term(factors.load((*at, at[-1])).cast(FLOAT64), at)
        return Stage(
            self.name,
            body.dtype,
            factors.shape[:-2],
            loops_of(at),
            at[:-1],
            body,
            combine,
            origin=self.origin,
        )


class _Solver(MatrixRule):
    def lockstep_side(self, heuristics: Heuristics) -> int:
        return heuristics.max_lockstep_solver


@lowers(solvers.LU)
class _LU(_Solver):
    def results(self, *inputs: Stage) -> Sequence[Stage]:
        return self.run(algorithms.LU(), inputs, (self.dtype, self.cores[0]), (INT32, self.cores[1]))


class _ReadsLU(_Solver):
    """The matrix itself is an input only for the sake of gradients and messages."""

    def reads(self, wanted: Sequence[Variable]) -> Sequence[Variable]:
        return self.node.inputs[1:]

    def inverse(self, factors: Stage, pivots: Stage) -> Stage:
        identity = self.stage(self.cores[0], lambda at: equal(*map(value_of, at)).cast(self.dtype))
        solve = algorithms.Solve(transposed=False)
        (result,) = self.run(solve, [factors, pivots, identity], (self.dtype, self.cores[0]))
        return self.lowering.reused((factors, "inverse"), result)

    def determinant(self, factors: Stage, pivots: Stage) -> list[Stage]:
        """Its value, its sign and the logarithm of its magnitude, in float64."""
        signs = self.along_diagonal(factors, "mul", lambda x, at: x.apply("sign") * _swap_sign(pivots, at))
        logarithm = self.along_diagonal(factors, "add", lambda x, _: abs(x).apply("log"))
        product = self.along_diagonal(factors, "mul", lambda x, _: abs(x))
        sign = self.stage(self.stack, lambda at: signs.load(at) + 0)

        def value(at: At) -> Expr:
            """The plain product is exact for small integers, but can overflow on the way."""
            plain = product.load(at)
            return sign.load(at) * select(_is_in_range(plain), plain, logarithm.load(at).apply("exp"))

        return [self.stage(self.stack, value), sign, logarithm]


def _swap_sign(pivots: Stage, at: At) -> Expr:
    stays = equal(pivots.load((*at[:-1], 0, at[-1])), value_of(at[-1]).cast(INT32))
    return select(stays, const(1, FLOAT64), -1)


def _is_in_range(size: Expr) -> Expr:
    return (size > solvers.SMALLEST_PRODUCT) & (size < math.inf)


@lowers(solvers.Solve)
class _Solve(_ReadsLU):
    def results(self, *inputs: Stage) -> Sequence[Stage]:
        (b, factors, pivots), op = inputs, self.node.op
        assert isinstance(op, solvers.Solve)
        self.require_regular(factors)
        return self.run(algorithms.Solve(op.transposed), [factors, pivots, b], (self.dtype, self.cores[0]))


@lowers(solvers.Inverse)
class _Inverse(_ReadsLU):
    def results(self, *inputs: Stage) -> Sequence[Stage]:
        inverse, op = self.inverse(*inputs), self.node.op
        assert isinstance(op, solvers.Inverse)
        if op.raises:
            self.require_regular(inputs[0])
            return [inverse]
        smallest = self.smallest_pivot(inputs[0])
        return [
            self.stage(
                inverse.shape, lambda at: select(smallest.load(at[:-2]) > 0, inverse.load(at), math.nan)
            )
        ]


@lowers(solvers.Determinant)
class _Determinant(_ReadsLU):
    def results(self, *inputs: Stage) -> Sequence[Stage]:
        return self.determinant(*inputs)


@lowers(solvers.Cofactors)
class _Cofactors(_ReadsLU):
    def results(self, *inputs: Stage) -> Sequence[Stage]:
        (factors, pivots), inverse = inputs, self.inverse(*inputs)
        (value, sign, logarithm), smallest = self.determinant(*inputs), self.smallest_pivot(factors)
        (singular,) = self.run(algorithms.SingularCofactors(), inputs, (self.dtype, self.cores[0]))
        parity = self.along_diagonal(factors, "mul", lambda _, at: _swap_sign(pivots, at))

        def element(at: At) -> Expr:
            item, x = at[:-2], inverse.load((*at[:-2], at[-1], at[-2])).cast(FLOAT64)
            by_logs = (
                sign.load(item) * x.apply("sign") * (logarithm.load(item) + abs(x).apply("log")).apply("exp")
            )
            regular = select(_is_in_range(abs(value.load(item))), value.load(item) * x, by_logs)
            return select(
                equal(smallest.load(item), 0), parity.load(item) * singular.load(at).cast(FLOAT64), regular
            )

        return [self.stage(inverse.shape, element)]


@lowers(solvers.SolveTriangular)
class _SolveTriangular(_Solver):
    def results(self, *inputs: Stage) -> Sequence[Stage]:
        op = self.node.op
        assert isinstance(op, solvers.SolveTriangular)
        if not op.unit_diagonal:
            self.require_regular(inputs[0])
        algorithm = algorithms.SolveTriangular(op.lower, op.transposed, op.unit_diagonal)
        return self.run(algorithm, inputs, (self.dtype, self.cores[0]))


@lowers(solvers.Cholesky)
class _Cholesky(_Solver):
    def results(self, *inputs: Stage) -> Sequence[Stage]:
        assert isinstance(self.node.op, solvers.Cholesky)
        factor, order = self.run(algorithms.Cholesky(), inputs, (self.dtype, self.cores[0]), (INT32, ()))
        if self.node.op.raises:
            self.require(order, solvers.indefinite)
        return [factor]


@lowers(solvers.CholeskyAdjoint)
class _CholeskyAdjoint(_Solver):
    def results(self, *inputs: Stage) -> Sequence[Stage]:
        return self.run(algorithms.CholeskyAdjoint(), inputs, (self.dtype, self.cores[0]))


@lowers(decompositions.Eigh, decompositions.SVD)
class _Iteration(MatrixRule):
    @property
    def signs_of(self) -> str:
        assert isinstance(self.node.op, decompositions.Eigh | decompositions.SVD)
        return self.node.op.signs_of

    def lockstep_side(self, heuristics: Heuristics) -> int:
        return 0 if self.signs_of else heuristics.max_lockstep_rotated

    def results(self, *inputs: Stage) -> Sequence[Stage]:
        op, signs_of = self.node.op, self.signs_of
        algorithm = (
            algorithms.SVD(op.full, bool(signs_of))
            if isinstance(op, decompositions.SVD)
            else algorithms.Eigh(signs_of)
        )
        status, *results = self.run(algorithm, inputs, (INT32, ()), *((self.dtype, x) for x in self.cores))
        self.require(status, lambda _: "cannot decompose {0}: the iteration did not converge")
        return results


@lowers(decompositions.QR)
class _QR(MatrixRule):
    def results(self, *inputs: Stage) -> Sequence[Stage]:
        cores = self.cores[::-1] if self.node.outputs[0] in self.wanted else self.cores[1:]
        r, *q = self.run(algorithms.QR(), inputs, *((self.dtype, core) for core in cores))
        return [*q, r]


@lowers(decompositions.Expm)
class _Expm(MatrixRule):
    def results(self, *inputs: Stage) -> Sequence[Stage]:
        self.dtype = FLOAT64
        return self.run(algorithms.Expm(), inputs, (FLOAT64, self.cores[0]))
