"""Theano's two kinds of random stream. The distributions are theirs, and the draws are symgraph's."""

from collections.abc import Callable
from typing import Any

import symgraph.tensor as T
from symgraph.compat.errors import unsupported
from symgraph.graph.variable import Variable, rejection
from symgraph.ops.base import as_variable
from symgraph.ops.host import Assert
from symgraph.tensor.random import TRUNCATED_DEVIATION

_Streams = T.random.RandomStreams


def _drawing(draw: Callable[..., Variable]) -> Any:
    def method(
        self: _Streams, *more: Any, nstreams: Any = None, target: Any = None, **named: Any
    ) -> Variable:
        result = draw(self, *more, **named)
        vars(result).update(update=self.state_updates[-1], rng=self.state_updates[-1][0])
        return result

    return method


class RandomStreams(_Streams):
    uniform, normal, poisson = (
        _drawing(_Streams.uniform),
        _drawing(_Streams.normal),
        _drawing(_Streams.poisson),
    )
    multinomial, permutation = _drawing(_Streams.multinomial), _drawing(_Streams.permutation)
    random_integers, truncated_normal = (
        _drawing(_Streams.random_integers),
        _drawing(_Streams.truncated_normal),
    )

    @_drawing
    def binomial(
        self, size: Any = None, n: Any = 1, p: Any = 0.5, *more: Any, prob: Any = None, **named: Any
    ) -> Variable:
        return super().binomial(size, n, p if prob is None else prob, *more, **named)

    @_drawing
    def choice(
        self,
        size: Any = None,
        a: Any = 2,
        replace: bool = True,
        p: Any = None,
        ndim: Any = None,
        dtype: Any = "int64",
    ) -> Variable:
        return T.cast(super().choice(size, a, replace, p, ndim), dtype)


class MRG_RandomStreams(RandomStreams):
    def __init__(self, seed: Any = 12345, use_cuda: Any = None) -> None:
        super().__init__(seed)

    def seed(self, seed: Any = None) -> None:
        """With no seed, the last one."""
        super().seed(getattr(self, "entropy", None) if seed is None else seed)

    @_drawing
    def normal(
        self,
        size: Any = None,
        avg: Any = 0.0,
        std: Any = 1.0,
        *more: Any,
        truncate: bool = False,
        **named: Any,
    ) -> Variable:
        if truncate:
            return _Streams.truncated_normal(self, size, avg, std * TRUNCATED_DEVIATION, *more, **named)
        return _Streams.normal(self, size, avg, std, *more, **named)

    @_drawing
    def choice(
        self,
        size: Any = 1,
        a: Any = None,
        replace: bool = True,
        p: Any = None,
        ndim: Any = None,
        dtype: Any = "int64",
    ) -> Variable:
        """For each row of `p`, `size` distinct positions in it."""
        if replace or a is not None:
            raise unsupported("MRG_RandomStreams.choice with a, or with replacement,")
        chances = as_variable(p)
        if chances.ndim != 2:
            raise rejection("the chances {0} must be a matrix", chances)
        check = Assert("there are too few items to choose without replacement", "ValueError")
        chances = check(chances, T.sum(chances > 0, axis=1) >= size)
        waits = -T.log(self.uniform(chances.shape, dtype="float64")) / chances
        return T.cast(T.argsort(waits)[:, :size], dtype)

    def multinomial_wo_replacement(
        self, size: Any = None, n: Any = 1, pvals: Any = None, *more: Any, **named: Any
    ) -> Any:
        return self.choice(n, None, False, pvals, *more, **named)
