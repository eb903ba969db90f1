"""mode="numpy": the graph as the user built it, one NumPy call a node. It is the oracle."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from symgraph.compile.definition import Definition
from symgraph.graph.evaluation import evaluate
from symgraph.graph.printing import format_graph
from symgraph.graph.shared import aligned_copy
from symgraph.graph.variable import Array


class NumpyProgram:
    def __init__(self, definition: Definition) -> None:
        self.definition, self.rewritten = definition, definition.results

    def run(self, arguments: Sequence[Array]) -> list[Any]:
        definition = self.definition
        results = evaluate(definition.results, dict(zip(definition.inputs, arguments, strict=True)))
        count = len(definition.outputs)
        outputs = [np.array(value, order="C") for value in results[:count]]
        states = [aligned_copy(value) for value in results[count:]]
        for variable, state in zip(definition.updates, states, strict=True):
            variable.cell[:] = state, False
        return outputs

    def sections(self) -> dict[str, str]:
        return {"graph": format_graph(self.rewritten)}
