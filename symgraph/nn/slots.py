"""An optimiser's slots. Like weights keep theirs as rows of the same arrays, so one formula updates all."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph import SharedVariable, Variable

Weights = tuple[SharedVariable, ...]  # one, or several of one type that are updated together
Values = Mapping[SharedVariable, Mapping[str, Any]]  # each weight's arrays, by the names of its slots


def stacked(values: Sequence[Variable], like: Variable) -> Variable:
    """One value as it is, and several along a new first axis. `T.stack` would take a node for each."""
    return values[0] if len(values) == 1 else T.concatenate(values).reshape([len(values), *like.type.shape])


class SlotKeeper:
    """Internal: subclass `Optimizer`. Slots never move, since compiled functions may be using them."""

    slot_names: tuple[str, ...] = ()  # each of the weight's shape
    scalar_slot_names: tuple[str, ...] = ()
    slots: dict[SharedVariable, dict[str, SharedVariable]]  # the weights of a stack have the same dict
    _rows: Mapping[SharedVariable, int] = {}  # of each weight that is in a stack
    _waiting: Mapping[SharedVariable, Mapping[str, Any]] = {}  # set for weights that have no slots yet

    def slots_of(self, weight: SharedVariable) -> dict[str, SharedVariable]:
        if weight not in self.slots:
            self._add_slots((weight,))
        return self.slots[weight]

    def _add_slots(self, weights: Weights) -> None:
        first, added = weights[0], set(weights)
        shapes = dict.fromkeys(self.slot_names, first.get_value().shape)
        shapes |= dict.fromkeys(self.scalar_slot_names, ())
        slots = {}
        for name, shape in shapes.items():
            value = np.zeros((len(weights), *shape), first.dtype)
            for row, weight in enumerate(weights):
                if weight in self._waiting:
                    value[row] = self._waiting[weight][name]
            value = value if len(weights) > 1 else value[0, ...]
            slots[name] = sg.shared(value, f"{first.name}.{name}", shape=value.shape)
        if self._waiting:
            self._waiting = {x: y for x, y in self._waiting.items() if x not in added}
        self.slots |= dict.fromkeys(weights, slots)
        if len(weights) > 1:
            self._rows = {**self._rows, **{weight: row for row, weight in enumerate(weights)}}

    def _by_home(self, weights: Weights) -> list[list[int]]:
        """The positions of the weights that have the same slots. Those that have none get a new stack."""
        if new := tuple(x for x in weights if x not in self.slots):
            self._add_slots(new)
        homes: dict[int, list[int]] = defaultdict(list)
        for position, weight in enumerate(weights):
            homes[id(self.slots[weight])].append(position)
        return list(homes.values())

    def _update_stack(
        self,
        weights: Sequence[SharedVariable],
        gradients: Variable,
        formula: Callable[..., Sequence[Variable]],
        decays: bool,
        updates: dict[Variable, Variable],
    ) -> None:
        """Add the `updates` of weights whose slots are some or all of the rows of one stack.

        `formula` takes the gradients, the weights and the slots, and gives the next weights and slots.
        """
        first, rows = weights[0], [self._rows[x] for x in weights]
        slots = list(self.slots[first].values())
        is_whole = all(rows == list(range(x.type.shape[0] or 0)) for x in slots)
        old = [T.shape_padright(x if is_whole else x[rows], gradients.ndim - x.ndim) for x in slots]
        # Only decay reads the weights. Without it, a start of -0.0 gives the changes, and spares a copy.
        start = stacked(weights, first) if decays else T.constant(-0.0, dtype=first.dtype)
        result, *new = formula(gradients, start, *old)
        for x, value in zip(slots, new, strict=True):
            value = value.flatten() if x.ndim == 1 else value
            updates[x] = value if is_whole else T.set_subtensor(updates.get(x, x)[rows], value)
        for n, weight in enumerate(weights):
            updates[weight] = result[n] if decays else weight + result[n]

    def _slot_values(self) -> Values:
        whole, found = cache(SharedVariable.get_value), dict(self._waiting)
        for weight, slots in self.slots.items():
            found[weight] = {name: whole(x)[self._rows.get(weight, ...)] for name, x in slots.items()}
        return found

    def _set_slot_values(self, values: Values) -> None:
        """The slots of any other weight are set to zero."""
        variables = dict.fromkeys(x for slots in self.slots.values() for x in slots.values())
        arrays = {x: np.zeros_like(x.get_value()) for x in variables}
        for weight in values.keys() & self.slots.keys():
            for name, variable in self.slots[weight].items():
                arrays[variable][self._rows.get(weight, ...)] = values[weight][name]
        for variable, array in arrays.items():
            variable.set_value(array)
        self._waiting = {weight: x for weight, x in values.items() if weight not in self.slots}
