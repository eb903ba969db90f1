"""Schedules. Each is a function from the number of steps taken, a variable, to a factor for the rate."""

import math
from collections.abc import Callable

import symgraph.tensor as T
from symgraph import Variable
from symgraph.nn.arguments import number, whole

Schedule = Callable[[Variable], Variable]


def inverse_time_decay(factor: float, every: int = 1) -> Schedule:
    """rate / (1 + k * factor), where k goes up by one every `every` steps."""
    factor, every = number("factor", factor), whole("every", every)
    return lambda steps: 1 / (1 + T.floor(steps / every) * factor)


def exponential_decay(factor: float, every: int = 1) -> Schedule:
    """rate * factor ** k, where k goes up by one every `every` steps."""
    if number("factor", factor) == 0:
        raise ValueError("factor must be above 0")
    # Through the log, since float32 cannot tell 0.9999999 from its neighbours.
    exponent, every = math.log(factor), whole("every", every)
    return lambda steps: T.exp(T.floor(steps / every) * exponent)


def cosine_decay(steps: int, floor: float = 0.0) -> Schedule:
    """Half a cosine, from the rate down to `floor` times the rate, where it stays after `steps`."""
    length, floor = whole("steps", steps), number("floor", floor)
    return lambda taken: floor + (1 - floor) * (1 + T.cos(math.pi * T.minimum(taken / length, 1))) / 2


def warmup(steps: int, then: Schedule | None = None) -> Schedule:
    """A straight rise to the rate over `steps`, after which the schedule `then` begins."""
    length = whole("steps", steps)
    return lambda taken: T.switch(taken < length, (taken + 1) / length, then(taken - length) if then else 1)
