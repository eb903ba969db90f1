"""The points at which chains start."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import convert_str_to_rv_dict, make_initial_point_expression
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.compile.mode import FAST_COMPILE, Mode
from pytensor.conditional.op import IfElse
from pytensor.graph.traversal import toposort

from symgraph.graph.variable import Array

Start = Callable[[int], list[Array]]


def start_function(model: Any, initvals: Mapping[Any, Any] | None) -> Start:
    """From a seed to the values of `model.value_vars`: PyMC's initial values, each moved by up to 1."""
    values = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies={**model.rvs_to_initial_values, **convert_str_to_rv_dict(model, initvals or {})},
        jitter_rvs=set(model.free_RVs),
        return_transformed=True,
    )
    # PyMC's own linker for this first spends a second on building a C module. Only `ifelse` needs that one.
    is_lazy = any(isinstance(node.op, IfElse) for node in toposort(values))
    mode = FAST_COMPILE if is_lazy else Mode("py", FAST_COMPILE.provided_optimizer)
    function = pm.compile([], replace_rng_nodes(values), mode=mode)
    generators = find_rng_nodes(function.maker.fgraph.outputs)

    def start(seed: int) -> list[Array]:
        reseed_rngs(generators, seed)
        return [np.asarray(x) for x in function()]

    return start
