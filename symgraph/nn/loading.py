"""`load_weights`: matching named tensors, ours or another program's, to the variables of a net."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from symgraph import SharedVariable
from symgraph.nn import storage
from symgraph.nn.component import Component, Slot, joined
from symgraph.nn.tensor_files import located, metadata_of, read_tensors

Rename = Mapping[str, str | None] | Callable[[str], str | None]


class Unmatched(NamedTuple):
    """What `load_weights` left over."""

    missing: list[str]  # the net's variables that were given no value, by path
    unused: list[str]  # the tensors that have no place in the net, by their names before renaming


def load_weights(
    net: Component, path: Any, strict: bool, layout: str | None, rename: Rename | None
) -> Unmatched:
    if layout not in (None, "torch"):
        raise ValueError(f'layout must be None or "torch", not {layout!r}')
    if isinstance(path, Mapping):
        return _fill(
            net, {name: np.asarray(x) for name, x in path.items()}, "the dict", strict, layout, rename
        )
    file = located(path)
    if file.suffix == ".json" or metadata_of(file).get("format") != storage.FORMAT:
        return _fill(net, read_tensors(file), str(file), strict, layout, rename)
    if layout is not None:
        raise ValueError(f"symgraph.nn saved {file}, so it is not in the layout {layout!r}")
    contents = storage.Contents.read(file)
    if strict and rename is None:
        contents.fill(net)
        return Unmatched([], [])
    left = _fill(net, contents.for_net(net).part(""), str(file), strict, layout, rename)
    first = next((path for path, layer in net._layers_by_path().items() if layer.weights), "")
    if rename is None and not left.missing and not left.unused:
        contents.give_data_names(net)
    elif not any(name.rpartition(".")[0] == first for name in left.missing):  # its weights suit those columns
        net.input_columns = contents.header.get("input_columns") or net.input_columns
    return left


def _fill(
    net: Component,
    tensors: dict[str, Any],
    source: str,
    strict: bool,
    layout: str | None,
    rename: Rename | None,
) -> Unmatched:
    """Every check comes before the first change."""
    slots, renamed = _slots_of(net, layout), _as_function(rename)
    paths = {x: path for path, x in net._variables_by_path().items()}
    terms: dict[SharedVariable, list[tuple[str, Slot, Any]]] = defaultdict(list)
    unused = []
    for name, tensor in sorted(tensors.items()):
        if (ours := renamed(name)) in slots:
            for variable, value in _pieces(slots[ours], tensor, f"{name} in {source}", paths):
                terms[variable].append((name, slots[ours], value))
        elif ours is not None:
            unused.append(name)
    values = {variable: _total(given, paths[variable], source) for variable, given in terms.items()}
    # Dropout's key is no weight, and other programs have none.
    left = Unmatched([path for x, path in paths.items() if x not in values and x.dtype != "uint64"], unused)
    if (strict and (left.missing or left.unused)) or (left.missing and not values):
        raise ValueError(_misfit(left, source, layout, has_match=bool(values)))
    for layer in net._walk():
        for key, variable in (layer.weights | layer.state).items():
            if variable in values:
                variable.set_value(values.pop(variable))
                layer._unseeded.pop(key, None)
    return left


def _slots_of(net: Component, layout: str | None) -> dict[str, Slot]:
    """By each name that a tensor may have. Where two names are alike, a path goes before a layer's name."""
    layers = net._layers_by_path()
    short_paths = {_without_chain_steps(path, layers): layer for path, layer in layers.items()}
    slots: dict[str, Slot] = {}
    for prefixes in (net.named_layers(), short_paths, layers):
        for prefix, layer in prefixes.items():
            own = layer._torch_slots() if layout == "torch" else layer._slots()
            slots |= {joined(prefix, key): slot for key, slot in own.items()}
    return slots


def _without_chain_steps(path: str, layers: Mapping[str, Component]) -> str:
    """PyTorch calls the first item of a Sequential "0", where we say "layers.0"."""
    steps = path.split(".")
    holders = (layers.get(".".join(steps[:n])) for n in range(len(steps)))
    pairs = zip(steps, holders, strict=True)
    return ".".join(step for step, holder in pairs if not (step == "layers" and holder and holder._is_chain))


def _as_function(rename: Rename | None) -> Callable[[str], str | None]:
    """A dict replaces runs of whole steps, such as "attention.self": from the left, the longest."""
    if callable(rename):
        return rename
    table = {old.strip("."): new for old, new in (rename or {}).items()}
    runs = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^.])(?:{runs})(?![^.])")

    def renamed(name: str) -> str | None:
        if any(table[run] is None for run in pattern.findall(name)):
            return None
        return joined(*pattern.sub(lambda run: table[run[0]] or "", name).split("."))

    return renamed if table else str


def _pieces(
    slot: Slot, tensor: Any, name: str, paths: Mapping[SharedVariable, str]
) -> list[tuple[SharedVariable, Any]]:
    if not slot.variables:
        return []
    first, count = slot.variables[0], len(slot.variables)
    shape: Any = first.type.shape[::-1] if slot.is_transposed else first.type.shape
    shape = (count * shape[0], *shape[1:]) if count > 1 else shape
    needs = " and ".join(paths[x] for x in slot.variables)
    if tensor.shape != shape:
        raise ValueError(f"{name} has the shape {tensor.shape}, but for {needs} it must have {shape}")
    if tensor.dtype.kind != np.dtype(first.dtype).kind:  # quantised weights mean nothing without their scales
        raise ValueError(f"{name} is {tensor.dtype}, but {needs} is {first.dtype}")
    try:
        with np.errstate(over="raise"):
            tensor = tensor.astype(first.dtype, copy=False)
    except FloatingPointError:
        raise ValueError(f"{name} holds a number that is too large for {needs}, of {first.dtype}") from None
    if np.isnan(tensor.min(initial=0)):
        raise ValueError(f"{name} holds NaN: the file is damaged, or its training had diverged")
    parts = np.split(tensor, count) if count > 1 else [tensor]
    return [
        (x, part.T if slot.is_transposed else part) for x, part in zip(slot.variables, parts, strict=True)
    ]


def _total(given: list[tuple[str, Slot, Any]], path: str, source: str) -> Any:
    names, slots, values = zip(*given, strict=True)
    if len({slot.term for slot in slots}) < len(slots) or any(slot.terms < len(slots) for slot in slots):
        raise ValueError(f"{' and '.join(names)} in {source} would each fill {path}")
    if len(slots) < slots[0].terms:
        raise ValueError(f"{path} is a sum of {slots[0].terms} tensors, but {source} has only {names[0]}")
    return sum(values[1:], values[0])


def _misfit(left: Unmatched, source: str, layout: str | None, has_match: bool) -> str:
    def listed(names: list[str]) -> str:
        return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

    problems = [f"it lacks {listed(left.missing)}"] if left.missing else []
    problems += [f"the net has no place for {listed(left.unused)}"] if left.unused else []
    advice = "rename= maps its names" + (", and strict=False takes what fits" if has_match else "")
    if layout is None and any(name.rpartition(".")[2].startswith("weight") for name in left.unused):
        advice = 'for a PyTorch state_dict, pass layout="torch"'
    return f"{source} does not fit the net: {'; '.join(problems)} ({advice})"
