"""Random variables. A draw depends on its key and its position alone, not on the thread count."""

import math
from typing import Any

import numpy as np

from symgraph.graph.shared import SharedVariable, shared
from symgraph.graph.variable import FLOATS, Variable, constant, dtype_name, rejection
from symgraph.ops import scalar
from symgraph.ops.base import Cast, as_size, as_variable, convert, promoted
from symgraph.ops.host import Assert
from symgraph.ops.random import Key, Threefry
from symgraph.ops.sorting import SearchSorted
from symgraph.ops.special import PoissonQuantile
from symgraph.ops.views import Broadcast, Iota, positions, sizes_of
from symgraph.tensor import reductions
from symgraph.tensor.creation import zeros
from symgraph.tensor.cumulative import cumsum
from symgraph.tensor.elementwise import add, as_float, cast
from symgraph.tensor.indexing import inc_subtensor
from symgraph.tensor.ordering import argsort, take_along_axis
from symgraph.tensor.shaping import as_sizes, specify_shape
from symgraph.tensor.special import erfinv

__all__ = ["RandomStreams"]

_KEY_STEP = 0x9E3779B97F4A7C15  # odd, so a key comes back only after 2**64 calls
_WITHIN_TWO = math.erf(math.sqrt(2))  # the chance that a standard normal variable lies between -2 and 2
TRUNCATED_DEVIATION = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / _WITHIN_TWO)


class RandomStreams:
    """Makes random variables. Each has a key, a shared variable that every call of a function advances.

    Everywhere, `size` defaults to the shape of the parameters, and `ndim` gives the length of a `size`
    that is a vector of unknown length.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.state_updates: list[tuple[SharedVariable, Variable]] = []
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Restart every variable of these streams, as if they had been made with this seed."""
        self.entropy = np.random.SeedSequence(seed).entropy
        for number, (key, _) in enumerate(self.state_updates):
            key.set_value(self._first_key(number))

    def updates(self) -> list[tuple[SharedVariable, Variable]]:
        return list(self.state_updates)

    def __reduce__(self) -> Any:
        return type(self), (0,), {"entropy": self.entropy, "state_updates": self.state_updates}

    def _first_key(self, number: int) -> Any:
        return np.random.SeedSequence(self.entropy, spawn_key=[number]).generate_state(1, np.uint64)[0]

    def _bits(self, sizes: list[Variable]) -> Variable:
        key = shared(self._first_key(len(self.state_updates)), f"key {len(self.state_updates)}")
        key.default_update = Key()(key + constant(_KEY_STEP, dtype="uint64"))
        self.state_updates.append((key, key.default_update))
        counter: Variable = constant(0, dtype="int64")
        for axis, size in enumerate(sizes):
            counter = counter * size + positions(size, axis, len(sizes))
        return Threefry()(Key()(key), convert(counter, "uint64"))

    def _unit(self, sizes: list[Variable], dtype: str) -> Variable:
        return _fraction(self._bits(sizes), dtype)

    def uniform(
        self, size: Any = None, low: Any = 0.0, high: Any = 1.0, ndim: int | None = None, dtype: Any = None
    ) -> Variable:
        dtype, sizes, (low, high) = _floats(dtype, size, ndim, low, high)
        result: Variable = low + (high - low) * self._unit(sizes, dtype)
        return result

    def normal(
        self, size: Any = None, avg: Any = 0.0, std: Any = 1.0, ndim: int | None = None, dtype: Any = None
    ) -> Variable:
        """By the Box-Muller transform."""
        dtype, sizes, (avg, std) = _floats(dtype, size, ndim, avg, std)
        bits = self._bits(sizes)
        key, counter = bits.inputs
        other = bits << 32 if dtype == "float32" else Threefry()(key, counter | 1 << 62)
        radius = scalar.Sqrt(-2 * scalar.Log(_fraction(bits, dtype)))
        result: Variable = avg + std * radius * _sine(math.pi * (_fraction(other, dtype) - 0.5))
        return result

    def truncated_normal(
        self, size: Any = None, avg: Any = 0.0, std: Any = 1.0, ndim: int | None = None, dtype: Any = None
    ) -> Variable:
        """A normal variable cut off at two of its deviations, then widened to have the deviation `std`."""
        dtype, sizes, (avg, std) = _floats(dtype, size, ndim, avg, std)
        standard = math.sqrt(2) * erfinv(_WITHIN_TWO * (2 * self._unit(sizes, dtype) - 1))
        result: Variable = avg + std * standard / TRUNCATED_DEVIATION
        return result

    def poisson(
        self, size: Any = None, lam: Any = 1.0, ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        _, sizes, (rate,) = _floats("float64", size, ndim, lam)
        rate = Assert("lam must be finite and not negative", "ValueError")(rate, rate >= 0, rate < math.inf)
        return cast(PoissonQuantile()(self._unit(sizes, "float64"), rate), dtype)

    def binomial(
        self, size: Any = None, n: Any = 1, p: Any = 0.5, ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        """The successes in `n` trials. It takes time in proportion to the largest `n`."""
        trials, chance = as_variable(n), as_float(p)
        sizes = _sizes(size, ndim, trials, chance)
        check = Assert("p must be from 0 to 1, and n not negative", "ValueError")
        chance = Broadcast()(check(chance, (chance >= 0) & (chance <= 1), trials >= 0), *sizes)
        working = "float32" if chance.dtype == "float32" else "float64"
        if trials.operand.value == 1:
            return cast(self._unit(sizes, working) < chance, dtype)
        most = as_size(trials if trials.ndim == 0 else reductions.max(trials))
        successes = (self._unit([*sizes, most], working) < chance[..., None]) & (
            Iota()(most) < trials[..., None]
        )
        return cast(reductions.sum(successes, axis=-1), dtype)

    def categorical(
        self, p: Any, size: Any = None, ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        """A position along the last axis of `p`, with chances in proportion to it."""
        weights = _chances(p)
        sizes = list(sizes_of(weights)[:-1]) if size is None else as_sizes(size, ndim)
        if weights.ndim == 1:
            edges = cumsum(weights, dtype="float64")
            return cast(SearchSorted()(edges, self._unit(sizes, "float64") * edges[-1]), dtype)
        # The first of several exponential clocks to ring, which needs no running sum and so fuses.
        sizes.append(sizes_of(weights)[-1])
        rates = Broadcast()(weights, *sizes) / -scalar.Log(self._unit(sizes, weights.dtype))
        return cast(reductions.argmax(rates, axis=-1), dtype)

    def multinomial(
        self,
        size: Any = None,
        n: Any = 1,
        pvals: Any = (0.5, 0.5),
        ndim: int | None = None,
        dtype: Any = "int64",
    ) -> Variable:
        """How often each position along the last axis of `pvals` comes up in `n` draws."""
        weights = as_float(pvals)
        sizes = list(sizes_of(weights)[:-1]) if size is None else as_sizes(size, ndim)
        picks = self.categorical(weights if weights.ndim == 1 else weights[..., None, :], [*sizes, n])
        rows = [positions(length, axis, picks.ndim) for axis, length in enumerate(sizes)]
        return inc_subtensor(zeros([*sizes, sizes_of(weights)[-1]], dtype)[*rows, picks], 1)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        """From `low` up to but not including `high`; with one bound, from 0."""
        low, high = promoted(*((0, low) if high is None else (low, high)))
        if low.dtype in FLOATS:
            raise rejection("the bounds {0} and {1} must be integers", low, high, kind=TypeError)
        sizes = _sizes(size, ndim, low, high)
        start, stop = (Broadcast()(Cast("uint64")(x), *sizes) for x in (low, high))
        span = Assert("low must be below high", "ValueError")(stop - start, low < high)
        return cast(start + self._bits(sizes) % span, dtype)

    def random_integers(
        self, size: Any = None, low: Any = 0, high: Any = 1, ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        """From `low` to `high`, both included."""
        return self.integers(low, high + 1, size, ndim, dtype)

    def permutation(
        self, size: Any = None, n: Any = 1, ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        """Random orders of 0 to n - 1, along a new last axis."""
        return cast(argsort(self._bits([*_sizes(size, ndim), as_size(n)])), dtype)

    def shuffle_row_elements(self, input: Any) -> Variable:
        """`input`, with each row along its last axis in a random order of its own."""
        x = as_variable(input)
        return take_along_axis(x, self.permutation(sizes_of(x)[:-1], sizes_of(x)[-1]))

    def choice(
        self, size: Any = None, a: Any = 2, replace: bool = True, p: Any = None, ndim: int | None = None
    ) -> Variable:
        """Items of `a`, or for an integer `a`, numbers below it."""
        items, sizes = as_variable(a), _sizes(size, ndim)
        count = as_size(items) if items.ndim == 0 else sizes_of(items)[0]
        p = None if p is None else specify_shape(_chances(p), [count])
        if replace:
            picks = self.integers(count, size=sizes) if p is None else self.categorical(p, sizes)
        else:
            waits = -scalar.Log(self._unit([count], "float64")) / (1 if p is None else p)
            enough = reductions.sum(waits < math.inf) >= math.prod(sizes)
            check = Assert("there are too few items to choose without replacement", "ValueError")
            picks = check(argsort(waits), enough)[Iota()(as_size(math.prod(sizes)))].reshape(sizes)
        return picks if items.ndim == 0 else items[picks]


def _chances(p: Any) -> Variable:
    weights = as_float(p)
    if weights.ndim == 0:
        raise rejection("the chances {0} need an axis", weights)
    check = Assert("chances must not be negative or NaN, nor all zero", "ValueError")
    return check(weights, weights >= 0, reductions.sum(weights, axis=-1) > 0)


def _sizes(size: Any, ndim: int | None, *parameters: Variable) -> list[Variable]:
    return as_sizes(size, ndim) if size is not None else list(sizes_of(add(0.0, *parameters)))


def _floats(
    dtype: Any, size: Any, ndim: int | None, *values: Any
) -> tuple[str, list[Variable], list[Variable]]:
    parameters = promoted(*values, 1.0)[:-1]
    name = dtype_name(dtype or parameters[0].dtype)
    if name not in FLOATS:
        raise TypeError(f"this distribution gives floats, not {name}")
    sizes = _sizes(size, ndim, *parameters)
    return name, sizes, [Broadcast()(cast(x, name), *sizes) if x.ndim else cast(x, name) for x in parameters]


def _fraction(bits: Variable, dtype: str) -> Variable:
    """The leading bits as a number strictly between 0 and 1, so that its log is finite."""
    if dtype == "float16":
        return convert(_fraction(bits, "float32"), dtype)
    digits, integer = (23, "int32") if dtype == "float32" else (52, "int64")
    return (convert(convert(bits >> 64 - digits, integer), dtype) + 0.5) * 2.0**-digits


def _sine(x: Variable) -> Variable:
    """Taylor's series, which within a quarter turn of 0 is exact to rounding, and which vectorises."""
    result: Variable = constant(1)
    for k in range(6 if x.dtype == "float32" else 10, 0, -1):
        result = 1 - x * x * (1 / (2 * k * (2 * k + 1))) * result
    return x * result
