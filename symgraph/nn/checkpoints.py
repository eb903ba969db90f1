"""A checkpoint is a saved net, with all else that decides how training goes on."""

import math
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from symgraph.distributed.ranks import Ranks
from symgraph.nn.layer import Layer
from symgraph.nn.optimizers import Optimizer
from symgraph.nn.progress import USUAL_FIGURES, Progress, Row, figure_names
from symgraph.nn.storage import Contents, contents_of, values_of
from symgraph.nn.tally import Tally

_FIXED_COLUMNS = len(Row._fields) - 1


class Settings(NamedTuple):
    """What a program sets before `fit`, and a callback may change during it."""

    rate: float
    frozen: list[str]

    @staticmethod
    def of(net: Layer, optimizer: Optimizer) -> "Settings":
        return Settings(optimizer.rate, net._frozen_paths())

    def apply(self, net: Layer, optimizer: Optimizer) -> None:
        optimizer.rate = self.rate
        net._freeze_only(self.frozen)


def capture(
    net: Layer, optimizer: Optimizer, progress: Progress, initial: Settings, ranks: Ranks
) -> Contents:
    """Every rank must call this, since each holds its own rows of a stateful layer's state."""
    contents = contents_of(net)
    tensors, slots = contents.tensors, optimizer._slot_values()
    for name, weight in net._variables_by_path().items():
        tensors |= {f"slots/{name}/{slot}": value for slot, value in slots.get(weight, {}).items()}
    for name, rows in values_of(net._carried_variables()).items():
        tensors[f"carried/{name}"] = np.concatenate(ranks.gathered(rows))
    tensors |= {f"best/{name}": value for name, value in progress.best.items()}
    tensors |= progress.tally.tensors()
    names = contents.header["figures"] = figure_names(progress.log)
    log = [[*row[:-1], *(row.figures.get(name, math.nan) for name in names)] for row in progress.log]
    tensors["run/log"] = np.array(log, "float64").reshape(-1, _FIXED_COLUMNS + len(names))
    if progress.order is not None:
        tensors["run/order"] = progress.order
    values = {field.name: getattr(progress, field.name) for field in fields(progress)}
    # JSON has no NaN or inf, so floats are tensors.
    tensors |= {f"run/{name}": np.float64(x) for name, x in values.items() if isinstance(x, float)}
    contents.header["run"] = {name: x for name, x in values.items() if isinstance(x, int | str)}
    contents.header["optimizer"] = {
        "class": type(optimizer).__name__,
        "steps": int(optimizer.steps.get_value()),
        "rate": optimizer.rate,
    }
    contents.header["initial"] = initial._asdict()
    return contents


def step_in(contents: Contents) -> int:
    if "run" not in contents.header:
        raise ValueError(f"{contents.source} is a saved net and not a checkpoint; load_weights reads it")
    return int(contents.header["run"]["step"])


def progress_in(contents: Contents) -> Progress:
    run: dict[str, Any] = {name: x if x.ndim else float(x) for name, x in contents.part("run").items()}
    names = contents.header.get("figures", USUAL_FIGURES)
    run["log"] = []
    for values in contents.tensors["run/log"].tolist():
        figures = dict(zip(names, values[_FIXED_COLUMNS:], strict=True))
        ends_epoch = not math.isnan(figures["loss"])
        figures = {name: math.nan if math.isnan(x) else x for name, x in figures.items() if ends_epoch}
        run["log"].append(Row._make([*values[:_FIXED_COLUMNS], figures]))
    tally = Tally.of_tensors(contents.part("sums"), contents.part("rows"))
    if contents.version < 3:  # it had only these two figures
        count = run.pop("count")
        for name in ("loss", "accuracy"):
            tally.sums |= {name: run.pop(f"{name}_sum"), f"count of {name}": count}
        last: dict[str, float] = next((row.figures for row in reversed(run["log"]) if row.figures), {})
        run["monitored"] = "loss" if math.isnan(last.get("validation_loss", math.nan)) else "validation_loss"
    return Progress(**contents.header["run"], **run, tally=tally, best=contents.part("best"))


def restore(contents: Contents, net: Layer, optimizer: Optimizer, ranks: Ranks) -> None:
    """Nothing is changed until everything is known to fit."""
    header, saved = contents.header, contents.header["optimizer"]
    values = contents.matched(net, net._variables_by_path(), contents.part(""))
    contents.require_same_layers(net)
    carried = contents.matched(net, net._carried_variables(), contents.part("carried"))
    values |= {variable: rows[ranks.shard(len(rows))] for variable, rows in carried.items()}
    if saved["class"] != type(optimizer).__name__:
        raise ValueError(
            f"{contents.source} was trained with {saved['class']}, not {type(optimizer).__name__}; "
            "to change the optimiser, call load_weights and start a new run"
        )
    folders, own, slot_values = contents.folders(), {*optimizer.slot_names, *optimizer.scalar_slot_names}, {}
    for name, weight in net._variables_by_path().items():
        if slots := folders.get(f"slots/{name}"):
            slots = optimizer._slots_from_version_1(slots) if contents.version == 1 else slots
            if own != slots.keys():
                raise ValueError(
                    f"{contents.source} has the optimiser slots {sorted(slots)}, but this "
                    f"{saved['class']} has {sorted(own)}: its options differ"
                )
            slot_values[weight] = slots
    optimizer._set_slot_values(slot_values)
    for variable, value in (values | {optimizer.steps: saved["steps"]}).items():
        variable.set_value(value)
    for layer in net._walk():
        layer._unseeded.clear()
    # What callbacks changed is restored, unless the program now starts from something else on purpose.
    now, then = Settings.of(net, optimizer), Settings(**header["initial"])
    rate = saved["rate"] if now.rate == then.rate else now.rate
    Settings(rate, header["frozen"] if now.frozen == then.frozen else now.frozen).apply(net, optimizer)


def shared_state(net: Layer, optimizer: Optimizer) -> dict[str, Any]:
    """The values that every rank holds alike."""
    variables, values = net._variables_by_path(), optimizer._slot_values()
    slots = {name: values[x] for name, x in variables.items() if x in values}
    steps, settings = optimizer.steps.get_value(), Settings.of(net, optimizer)
    return {"net": values_of(variables), "slots": slots, "steps": steps, "settings": settings}


def adopt(state: dict[str, Any], net: Layer, optimizer: Optimizer) -> None:
    variables = net._variables_by_path()
    optimizer.steps.set_value(state["steps"])
    optimizer._set_slot_values({variables[name]: slots for name, slots in state["slots"].items()})
    state["settings"].apply(net, optimizer)
    for name, variable in variables.items():
        variable.set_value(state["net"][name])
