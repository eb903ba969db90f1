"""Optimisers. Each turns a loss into the `updates` of a function."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph import SharedVariable, Variable
from symgraph.nn.arguments import number
from symgraph.nn.component import Component
from symgraph.nn.gradients import Gradient, by_rows, is_of_lookups
from symgraph.nn.magnitudes import (
    clipped_to_norm,
    flushed,
    flushed_product,
    root_of_square_plus,
    smallest_normal,
    weighted_hypot,
)
from symgraph.nn.schedules import Schedule
from symgraph.nn.slots import SlotKeeper, Weights, stacked
from symgraph.tensor.outlining import outlined

Slots = dict[str, Variable]


_MOST_INLINED, _LARGEST_OUTLINED = 48, 1 << 16  # weights, and elements of one
# A stack saves compiling for each weight, and costs a copy of each element in every step.
_FEWEST_STACKED, _ELEMENTS_FOR_EACH_STACKED = 4, 2048
_FEWEST_ROWS = 1024  # a smaller table is updated whole, which is quicker than sorting the rows used


class Group:
    """Layers or weights with their own `rate` or `weight_decay`, for an optimiser's `groups`.

    The rate stays in proportion to the optimiser's, so it follows the schedule and any later change.
    """

    def __init__(self, members: Any, rate: float | None = None, weight_decay: float | None = None) -> None:
        self.weights: list[SharedVariable] = []
        for member in [members] if isinstance(members, Component | Variable | str) else members:
            if isinstance(member, Component):
                self.weights += [x for layer in member._walk() for x in layer.weights.values()]
            elif isinstance(member, SharedVariable):
                self.weights.append(member)
            else:
                raise TypeError(f"a group holds layers or their weights, not {member!r}")
        self.rate = None if rate is None else number("rate", rate)
        self.weight_decay = None if weight_decay is None else number("weight_decay", weight_decay)


class Optimizer(SlotKeeper):
    """A subclass names its slots, which start at zero, and defines `change`.

    Gradients are clipped to `clip_value`, then together to `clip_norm`, and then gain `weight_decay` times
    the weight. A slot is set to zero where it would be subnormal, since some processors are slow on those.
    Where `groups` overlap, each setting comes from the last group that gives it.
    """

    decouples_decay: ClassVar[bool] = False
    _is_lazy: ClassVar[bool] = False  # whether it leaves alone each row of a table whose gradient is zero
    _rate_factors: Mapping[Variable, float] = {}  # of the weights in groups
    _decays: Mapping[Variable, float] = {}

    def __init__(
        self,
        rate: float,
        *,
        schedule: Schedule | None = None,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        groups: Iterable[Group] = (),
    ) -> None:
        if schedule is not None and not callable(schedule):
            raise TypeError(f"a schedule is a function, such as inverse_time_decay(0.01), not {schedule!r}")
        self.schedule, self.weight_decay = schedule, number("weight_decay", weight_decay)
        self.clip_norm = None if clip_norm is None else number("clip_norm", clip_norm)
        self.clip_value = None if clip_value is None else number("clip_value", clip_value)
        self.steps = sg.shared(np.int64(0), "steps")
        self.slots = {}
        # One for each dtype, so that the update of a float32 weight does no float64 work.
        self._rates = {dtype: sg.shared(np.zeros((), dtype), "rate") for dtype in ("float32", "float64")}
        self.rate = rate
        factors: dict[Variable, float] = {}
        decays: dict[Variable, float] = {}
        for group in [groups] if isinstance(groups, Group) else groups:
            if not isinstance(group, Group):
                raise TypeError(f"groups are such as nn.Group(layer, rate=1e-4), not {group!r}")
            if group.rate is not None:
                if not self.rate:
                    raise ValueError(
                        "a group's rate is kept in proportion to the optimiser's, which cannot be 0"
                    )
                factors |= dict.fromkeys(group.weights, group.rate / self.rate)
            if group.weight_decay is not None:
                decays |= dict.fromkeys(group.weights, group.weight_decay)
        self._rate_factors, self._decays = factors, decays

    def _require_groups_within(self, weights: Iterable[Variable]) -> None:
        known = set(weights)
        if strays := [x for x in (*self._rate_factors, *self._decays) if x not in known]:
            raise ValueError(f"a group of the optimiser has {strays[0].name}, which is not of this net")

    def change(self, gradient: Variable, slots: Slots, rate: Variable) -> tuple[Variable, Slots]:
        """What to add to a weight, and the next values of its slots."""
        raise NotImplementedError

    @property
    def rate(self) -> float:
        """The learning rate, before the schedule. Setting it recompiles nothing."""
        return float(self._rates["float64"].get_value())

    @rate.setter
    def rate(self, rate: float) -> None:
        for variable in self._rates.values():
            variable.set_value(number("rate", rate))

    def scheduled_rate(self, dtype: str = "float64") -> Variable:
        """The rate of the coming step."""
        rate = self._rates[dtype]
        return (
            rate if self.schedule is None else rate * T.cast(self.schedule(self.steps.astype(dtype)), dtype)
        )

    def updates(
        self, loss: Variable | Sequence[Variable], parameters: Iterable[SharedVariable] | SharedVariable
    ) -> dict[Variable, Variable]:
        """One step down `loss`, which is a scalar, or else its gradients in the parameters' order."""
        weights = [parameters] if isinstance(parameters, SharedVariable) else list(parameters)
        if strays := [x for x in weights if not isinstance(x, SharedVariable)]:
            raise TypeError(f"parameters are shared variables, such as net.parameters, not {strays[0]!r}")
        if isinstance(loss, Variable):
            weights = list(dict.fromkeys(weights))  # one that two nets share counts once in the norm
        gradients = sg.grad(loss, weights) if isinstance(loss, Variable) else list(loss)
        if len(gradients) != len(weights):
            raise ValueError(f"there are {len(gradients)} gradients for {len(weights)} parameters")
        given = dict(zip(weights, map(T.as_tensor_variable, gradients), strict=True))
        return self._updates({xs: self._gradient(xs[0], g) for xs, g in self._stacks(given).items()})

    def _stacks(self, gradients: Mapping[SharedVariable, Variable]) -> dict[Weights, Variable]:
        """The gradients, with those of many small weights of one type and the same settings as one."""
        alike: dict[Hashable, list[SharedVariable]] = defaultdict(list)
        for x, g in gradients.items():
            is_plain = x.ndim and all(x.type.shape) and x.type.admits(g.type.shape) and not is_of_lookups(g)
            key = x.type, g.dtype, self._rate_factors.get(x), self._decay_of(x)
            alike[key if is_plain and self._has_own_formula else x].append(x)
        found: list[Weights] = []
        for weights in alike.values():
            fewest = max(_FEWEST_STACKED, _size(weights[0]) / _ELEMENTS_FOR_EACH_STACKED)
            found += [tuple(weights)] if len(weights) >= fewest else [(x,) for x in weights]
        return {xs: stacked([gradients[x] for x in xs], xs[0]) for xs in found}

    @property
    def _has_own_formula(self) -> bool:
        """A user's may draw numbers, or differ for each weight."""
        return type(self).change.__module__ == __name__

    def _gradient(self, weight: SharedVariable, gradient: Variable) -> Gradient:
        """Only the rows that were looked up, if the step leaves the others as they are."""
        if not is_of_lookups(gradient):
            return Gradient(gradient)
        return by_rows(gradient) if self._steps_by_rows(weight) else Gradient(gradient, is_of_table=True)

    def _steps_by_rows(self, table: SharedVariable) -> bool:
        skips_zeros = self._is_lazy or (self._rests_at_zero() and not self._decay_of(table))
        is_large = (table.type.shape[0] or _FEWEST_ROWS) >= _FEWEST_ROWS
        return skips_zeros and is_large and table not in self._rows  # another function may have stacked it

    def _rests_at_zero(self) -> bool:
        """Whether a gradient of zero changes neither the weight nor its slots."""
        return False

    def _decay_of(self, weight: Variable) -> float:
        return self._decays.get(weight, self.weight_decay)

    def _updates(self, gradients: Mapping[Weights, Gradient]) -> dict[Variable, Variable]:
        if not gradients:
            raise ValueError("there are no parameters to train: is every layer frozen?")
        rates = {dtype: self.scheduled_rate(dtype) for dtype in self._rates}
        updates: dict[Variable, Variable] = {self.steps: self.steps + 1}
        clipped = self._clipped([gradient.values for gradient in gradients.values()])
        shared = self._sharing_code([weights[0] for weights in gradients if len(weights) == 1])
        shared_formula = cache(lambda *settings: outlined(partial(self._next_values, *settings)))
        for (weights, gradient), values in zip(gradients.items(), clipped, strict=True):
            first, homes = weights[0], self._by_home(weights)
            rate = rates[first.dtype]
            rate = rate * self._rate_factors[first] if first in self._rate_factors else rate
            is_lazy = self._is_lazy and gradient.is_of_table and first not in self._rows
            settings = tuple(self.slots[first]), (decay := self._decay_of(first)), is_lazy
            formula = shared_formula(*settings) if first in shared else partial(self._next_values, *settings)
            # Weights that are stacked now may have been stacked otherwise when they got their slots.
            for positions in homes:
                own = [weights[n] for n in positions]
                if own[0] in self._rows:
                    stack = values[None] if len(weights) == 1 else values
                    stack = stack[positions] if len(homes) > 1 else stack
                    self._update_stack(own, stack, partial(formula, rate), bool(decay), updates)
                else:
                    one = gradient._replace(values=values if len(weights) == 1 else values[positions[0]])
                    variables = [*own, *self.slots[own[0]].values()]
                    new = formula(rate, one.of_part(), *map(one.part_of, variables))
                    updates |= {x: one.written(x, value) for x, value in zip(variables, new, strict=True)}
        return updates

    def _sharing_code(self, weights: Sequence[SharedVariable]) -> set[SharedVariable]:
        """The weights whose formula is compiled once and called: the small ones, if they are many."""
        small = {x for x in weights if _size(x) <= _LARGEST_OUTLINED}
        return small if len(small) > _MOST_INLINED and self._has_own_formula else set()

    def _next_values(
        self,
        names: Sequence[str],
        decay: float,
        is_lazy: bool,
        rate: Variable,
        gradient: Variable,
        *old: Variable,
    ) -> list[Variable]:
        """The next values of a weight and then of its slots, which have these `names`."""
        start, slope, slots = old[0], gradient, dict(zip(names, old[1:], strict=True))
        if decay and self.decouples_decay:
            start = start * (1 - rate * decay)
        elif decay:
            slope = gradient + flushed_product(decay, start)
        change, changed = self.change(slope, dict(slots), rate)
        if strays := changed.keys() - slots.keys():
            raise KeyError(f"change gives the slot {strays.pop()!r}, which is not among slot_names")
        slots |= {name: flushed(T.as_tensor_variable(x)) for name, x in changed.items()}
        # Decay takes a weight that has no gradient down to the subnormal numbers too.
        new = [flushed(start + change) if decay else start + change, *slots.values()]
        if not is_lazy:
            return new
        is_used = T.any(T.neq(gradient, 0), list(range(1, gradient.ndim)), keepdims=True)
        return [T.switch(is_used, x, before) if x.ndim else x for x, before in zip(new, old, strict=True)]

    def _clipped(self, gradients: list[Variable]) -> list[Variable]:
        if self.clip_value is not None:
            gradients = [T.clip(g, -self.clip_value, self.clip_value) for g in gradients]
        return gradients if self.clip_norm is None else clipped_to_norm(gradients, self.clip_norm)

    def _slots_from_version_1(self, slots: dict[str, Any]) -> dict[str, Any]:
        """A weight's slots, given the arrays that a checkpoint of format version 1 holds for it."""
        return slots

    def reset(self) -> None:
        """Forget every slot and restart the schedule."""
        self.steps.set_value(0)
        self._set_slot_values({})


class SGD(Optimizer):
    """velocity = momentum * velocity + g. The step is along that, or with `nesterov` one step further on."""

    def __init__(
        self, rate: float = 0.01, momentum: float = 0.0, nesterov: bool = False, **options: Any
    ) -> None:
        super().__init__(rate, **options)
        self.momentum, self.nesterov = number("momentum", momentum, below=1), nesterov
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0")
        self.slot_names = ("velocity",) if momentum else ()

    def change(self, gradient: Variable, slots: Slots, rate: Variable) -> tuple[Variable, Slots]:
        if not self.momentum:
            return -rate * gradient, {}
        velocity = self.momentum * slots["velocity"] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return flushed_product(-rate, direction), {"velocity": velocity}

    def _rests_at_zero(self) -> bool:
        return not self.momentum and type(self).change is SGD.change


# The optimisers below keep the root of a sum of squares, which is in range whenever the gradients are.


class Adagrad(Optimizer):
    slot_names = ("root",)

    def __init__(self, rate: float = 0.01, eps: float = 1e-10, **options: Any) -> None:
        super().__init__(rate, **options)
        self.eps = number("eps", eps)

    def change(self, gradient: Variable, slots: Slots, rate: Variable) -> tuple[Variable, Slots]:
        root = weighted_hypot(slots["root"], 1, gradient, 1)
        eps = max(self.eps, smallest_normal(root.dtype))  # so that a gradient of 0 never gives 0 / 0
        return flushed_product(-rate, gradient / (root + eps)), {"root": root}

    def _rests_at_zero(self) -> bool:
        return type(self).change is Adagrad.change

    def _slots_from_version_1(self, slots: dict[str, Any]) -> dict[str, Any]:
        return _with_root(slots, "squares")


class Adam(Optimizer):
    # Averages that start at zero are too small at first, by as much as the same average of ones.
    slot_names, scalar_slot_names = ("mean", "root"), ("mean_of_ones", "square_of_ones")

    def __init__(
        self, rate: float = 1e-3, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, **options: Any
    ) -> None:
        super().__init__(rate, **options)
        self.beta1, self.beta2 = number("beta1", beta1, below=1), number("beta2", beta2, below=1)
        self.eps = number("eps", eps)

    def change(self, gradient: Variable, slots: Slots, rate: Variable) -> tuple[Variable, Slots]:
        new = {
            "mean": _average(slots["mean"], gradient, self.beta1),
            "root": weighted_hypot(slots["root"], self.beta2, gradient, 1 - self.beta2),
            "mean_of_ones": _average(slots["mean_of_ones"], 1, self.beta1),
            "square_of_ones": _average(slots["square_of_ones"], 1, self.beta2),
        }
        # The corrections are applied to scalars, which leaves one division for each element.
        correction = T.sqrt(new["square_of_ones"])
        size = rate * correction / new["mean_of_ones"]
        eps = T.maximum(self.eps * correction, smallest_normal(gradient.dtype))
        return flushed_product(-size, new["mean"] / (new["root"] + eps)), new

    def _slots_from_version_1(self, slots: dict[str, Any]) -> dict[str, Any]:
        return _with_root(slots, "square")


class AdamW(Adam):
    """Adam, with the weights shrunk by rate * weight_decay directly and not through the gradient."""

    decouples_decay = True

    def __init__(self, *args: Any, weight_decay: float = 0.01, **options: Any) -> None:
        super().__init__(*args, weight_decay=weight_decay, **options)


class LazyAdam(Adam):
    """Adam, but an Embedding's rows and their averages change only in the steps that give them a gradient.

    A step then costs the rows used, however large the table is.
    """

    _is_lazy = True


class RMSProp(Optimizer):
    """Graves's form: step = momentum * step - rate * g / sqrt(n - m**2 + eps).

    n and m are running averages of g**2 and g. Without `centered`, m is 0. The slot "root" is
    sqrt(n - m**2).
    """

    def __init__(
        self,
        rate: float = 1e-3,
        decay: float = 0.95,
        momentum: float = 0.0,
        eps: float = 1e-4,
        centered: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(rate, **options)
        self.decay, self.momentum = number("decay", decay, below=1), number("momentum", momentum, below=1)
        self.eps, self.centered = number("eps", eps), centered
        self.slot_names = ("root", *(["mean"] if centered else []), *(["step"] if momentum else []))

    def change(self, gradient: Variable, slots: Slots, rate: Variable) -> tuple[Variable, Slots]:
        new, deviation, weight = {}, gradient, 1 - self.decay
        if self.centered:  # Welford's update of n - m**2, in which nothing cancels
            new["mean"] = _average(slots["mean"], gradient, self.decay)
            deviation, weight = gradient - slots["mean"], weight * self.decay
        root = new["root"] = weighted_hypot(slots["root"], self.decay, deviation, weight)
        step = flushed_product(-rate, gradient / root_of_square_plus(root, self.eps))
        if self.momentum:
            step = new["step"] = self.momentum * slots["step"] + step
        return step, new

    def _slots_from_version_1(self, slots: dict[str, Any]) -> dict[str, Any]:
        if "square" in slots and "mean" in slots:
            variance = slots["square"] - np.square(slots["mean"], dtype="float64")
            slots = slots | {"square": np.maximum(variance, 0)}
        return _with_root(slots, "square")


OPTIMIZERS = {cls.__name__.lower(): cls for cls in (SGD, Adagrad, Adam, AdamW, LazyAdam, RMSProp)}


def _size(weight: Variable) -> int:
    return math.prod(size or _LARGEST_OUTLINED for size in weight.type.shape)


def _average(old: Variable, value: Variable | int, decay: float) -> Variable:
    weight = 1 - decay
    return decay * old + (weight * value if isinstance(value, int) else flushed_product(weight, value))


def _with_root(slots: dict[str, Any], name: str) -> dict[str, Any]:
    """A square that had overflowed is taken to be the largest float32, so that its weight trains again."""
    if name not in slots:
        return slots
    root = np.sqrt(np.nan_to_num(slots[name], posinf=float(np.finfo("float32").max)))
    return {key: x for key, x in slots.items() if key != name} | {"root": root}
