"""The one file format, for nets and checkpoints: safetensors, with JSON in its header."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from symgraph import SharedVariable
from symgraph.nn import architecture
from symgraph.nn.component import Component

FORMAT, VERSION = "symgraph.nn", 1


@dataclass
class Contents:
    """A net's tensors have names such as "dense_1.W". Those of a checkpoint's other parts have a slash."""

    tensors: dict[str, Any]
    header: dict[str, Any]
    source: str = ""

    def write(self, path: Any) -> None:
        text = json.dumps(self.header, allow_nan=False)
        metadata = {"format": FORMAT, "version": str(VERSION), "header": text}
        tensors = {name: np.asarray(value, order="C") for name, value in self.tensors.items()}
        write_atomically(
            path, safetensors.numpy.save(tensors, metadata | {"crc32": _checksum(text, tensors)})
        )

    @staticmethod
    def read(path: Any) -> "Contents":
        path = Path(path).expanduser()
        with open(path, "rb"):  # for Python's own errors about folders, permissions and absent files
            pass
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise ValueError(f"{path} is a safetensors file, but not one that symgraph.nn saved")
                if metadata.get("version") != str(VERSION):
                    raise ValueError(
                        f"{path} has format version {metadata.get('version')}, and this symgraph reads "
                        f"version {VERSION}: upgrade symgraph"
                    )
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, TypeError) as error:
            raise ValueError(
                f"{path} is truncated, or is not a file that symgraph.nn saved ({error})"
            ) from None
        if metadata.get("crc32") != _checksum(metadata.get("header", ""), tensors):
            raise ValueError(f"{path} is damaged: its contents do not match its checksum")
        return Contents(tensors, json.loads(metadata["header"]), str(path))

    def part(self, folder: str) -> dict[str, Any]:
        """The tensors named "folder/...", or for "" the net's own."""
        split = ((*name.rpartition("/")[::2], value) for name, value in self.tensors.items())
        return {name: value for place, name, value in split if place == folder}

    def build(self) -> Any:
        try:
            net = architecture.build(self.header["layers"])
        except architecture.NotRebuildable as error:
            raise architecture.NotRebuildable(f"cannot load {self.source}: {error}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"cannot build the net in {self.source}: {error}") from error
        self.fill(net)
        net._freeze_only(self.header["frozen"])
        return net

    def fill(self, net: Component) -> None:
        for variable, value in self.matched(net.variables(), self.part("")).items():
            variable.set_value(value)
        for layer in net._walk():
            layer._unseeded.clear()

    def matched(
        self, variables: Mapping[str, SharedVariable], values: Mapping[str, Any]
    ) -> dict[SharedVariable, Any]:
        """The value of each variable, if there is exactly one that fits."""
        for name, variable in variables.items():
            layer, _, key = name.partition(".")
            if name not in values:
                held = ", ".join(dict.fromkeys(x.partition(".")[0] for x in values)) or "no weights"
                raise ValueError(f"layer {layer} has {key}, which {self.source} lacks; it holds {held}")
            if not variable.type.admits(values[name].shape):
                raise ValueError(
                    f"layer {layer} has {key} of shape {variable.type.shape}, "
                    f"but in {self.source} its shape is {values[name].shape}"
                )
        if extra := [name for name in values if name not in variables]:
            raise ValueError(
                f"{self.source} has {extra[0]} of shape {values[extra[0]].shape}, which the net lacks"
            )
        return {variable: values[name].astype(variable.dtype) for name, variable in variables.items()}


def values_of(variables: Mapping[str, SharedVariable]) -> dict[str, Any]:
    return {name: variable.get_value() for name, variable in variables.items()}


def contents_of(net: Component) -> Contents:
    header = {"layers": architecture.describe(net), "frozen": net._frozen_names()}
    return Contents(values_of(net.variables()), header)


def _checksum(header: str, tensors: Mapping[str, Any]) -> str:
    """safetensors notices a truncated file, but not an altered byte."""
    checksum = zlib.crc32(header.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name], checksum)
    return f"{checksum:08x}"


def write_atomically(path: Any, data: bytes) -> None:
    """After a crash at any moment, `path` is wholly old or wholly new."""
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
